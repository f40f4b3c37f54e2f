"""The Foundry project that DEPLOY_FOUNDRY_PROJECT_ID names."""

import re
from typing import Any

from cloud import ApiClient, HookError, get_setting

_API_VERSION = "?api-version=2025-04-01-preview"
_PROJECT_ID_PATTERN = (
    r"/subscriptions/[\w-]+/resourceGroups/[\w.()-]+"
    r"/providers/Microsoft\.CognitiveServices/accounts/[\w.-]+/projects/[\w.-]+"
)


def get_project_id() -> str:
    """Return the project's resource id, or an empty string if none is configured."""
    project_id = get_setting("DEPLOY_FOUNDRY_PROJECT_ID").rstrip("/")
    if project_id and not re.fullmatch(_PROJECT_ID_PATTERN, project_id, re.IGNORECASE | re.ASCII):
        raise HookError(
            "DEPLOY_FOUNDRY_PROJECT_ID must be a resource id: /subscriptions/ID/resourceGroups/GROUP"
            "/providers/Microsoft.CognitiveServices/accounts/ACCOUNT/projects/PROJECT."
        )
    return project_id


def get_principal_id(arm: ApiClient, project: str) -> str:
    """Return the object id of the project's managed identity."""
    identity = arm.send("GET", project + _API_VERSION).get("identity") or {}
    if not (principal := identity.get("principalId")):
        raise HookError("The Foundry project has no system-assigned identity. Enable it under Identity.")
    return str(principal)


def get_client_id(graph: ApiClient, principal_id: str) -> str:
    """Return the client id that appears in the tokens of `principal_id`."""
    return str(graph.send("GET", f"/servicePrincipals/{principal_id}")["appId"])


def connect_with_key(arm: ApiClient, project: str, name: str, url: str, key: str) -> None:
    auth = {"authType": "CustomKeys", "credentials": {"keys": {"x-functions-key": key}}}
    _put_connection(arm, project, name, url, auth, secret=key)


def connect_with_identity(arm: ApiClient, project: str, name: str, url: str, audience: str) -> None:
    # Microsoft's examples disagree on where the audience goes.
    auth = {"authType": "ProjectManagedIdentity", "audience": audience, "metadata": {"audience": audience}}
    _put_connection(arm, project, name, url, auth)


def _put_connection(
    arm: ApiClient, project: str, name: str, url: str, auth: dict[str, Any], secret: str = ""
) -> None:
    properties = {"category": "RemoteTool", "target": url, **auth}
    arm.send("PUT", f"{project}/connections/{name}{_API_VERSION}", {"properties": properties}, secret=secret)
