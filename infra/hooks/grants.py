"""Role assignments and admin consent.

Both need directory permissions that a deployer may lack. Then the step is printed for an administrator.
"""

import json
from typing import Any
from urllib.parse import quote

import cloud
from cloud import ApiClient, HookError, get_setting
from roles import BASE_ROLE

GRAPH_APP_ID = "00000003-0000-0000-c000-000000000000"
SIGN_IN_SCOPES = {
    "openid": "37f7f235-527c-4136-accd-4a02d197296e",
    "profile": "14dad69e-099b-42c9-810b-d002981feec1",
    "email": "64a6cdd6-aab1-4aaf-94b8-3cc8405e90d0",
}
"""The scopes that built-in authentication requests for the console, with their ids in Microsoft Graph."""

Json = dict[str, Any]


def find_deployer_id(graph: ApiClient) -> str | None:
    """Return the object id of the user or application that azd is signed in as."""
    paths = ["/me"]  # Graph returns 400 to an application.
    if client_id := get_setting("AZURE_CLIENT_ID"):
        paths.append(f"/servicePrincipals(appId='{quote(client_id)}')")
    for path in paths:
        try:
            return str(graph.send("GET", path)["id"])
        except HookError as error:
            if error.status not in (400, 403, 404):
                raise
    return None


def assign_base_role(graph: ApiClient, app_principal: Json, assignee_id: str | None, label: str) -> None:
    role_id = next(role["id"] for role in app_principal["appRoles"] if role["value"] == BASE_ROLE)
    path = f"/servicePrincipals/{app_principal['id']}/appRoleAssignedTo"
    assignment = {
        "principalId": assignee_id or "OBJECT_ID",
        "resourceId": app_principal["id"],
        "appRoleId": role_id,
    }
    cause = "Graph did not report its object id."
    if assignee_id:
        try:
            _create_assignment(graph, path, assignment)
        except HookError as error:
            if error.status != 403:
                raise
            cause = "You may not assign app roles."
        else:
            print(f"The role {BASE_ROLE} is assigned to {label}.")
            return
    print(
        f"ACTION NEEDED: {BASE_ROLE} was not assigned to {label}, and a token with no role gets "
        f"FORBIDDEN. {cause} An administrator can run:\n"
        f"  az rest --method POST --url {cloud.GRAPH}/v1.0{path} --body '{json.dumps(assignment)}'"
    )


def grant_sign_in_consent(graph: ApiClient, app_principal: Json) -> None:
    """Consent for the whole tenant, since users cannot consent to an app that requires assignment."""
    try:
        graph_principal = graph.send("GET", f"/servicePrincipals(appId='{GRAPH_APP_ID}')")
        _create_consent(graph, app_principal["id"], graph_principal["id"])
    except HookError as error:
        if error.status != 403:
            raise
        print(
            "ACTION NEEDED: you may not read or grant admin consent. Without it, approvers cannot sign in if "
            "the app requires assignment or the tenant forbids user consent. An administrator can run:\n"
            f"  az ad app permission admin-consent --id {app_principal['appId']}"
        )


def _create_assignment(graph: ApiClient, path: str, assignment: Json) -> None:
    for _ in cloud.poll_with_backoff():
        if any(assignment.items() <= item.items() for item in graph.list_all(path)):
            return
        try:
            graph.send("POST", path, assignment)
        except HookError as error:
            # Either the new role has not replicated yet, or the assignment exists and the list was stale.
            if error.status not in (400, 404, 409):
                raise
            last_error = error
        else:
            return
    raise last_error


def _create_consent(graph: ApiClient, client_id: str, resource_id: str) -> None:
    grant = {"clientId": client_id, "consentType": "AllPrincipals", "resourceId": resource_id}
    for existing in graph.list_all(f"/servicePrincipals/{client_id}/oauth2PermissionGrants"):
        if not grant.items() <= existing.items():
            continue
        scopes = (existing["scope"] or "").split()
        if missing_scopes := [scope for scope in SIGN_IN_SCOPES if scope not in scopes]:
            changes = {"scope": " ".join(scopes + missing_scopes)}
            graph.send("PATCH", f"/oauth2PermissionGrants/{existing['id']}", changes)
        return
    grant["scope"] = " ".join(SIGN_IN_SCOPES)
    try:
        graph.send("POST", "/oauth2PermissionGrants", grant, retry_statuses=[400, 404])
    except HookError as error:
        if error.status != 409:  # A retry of a request that had succeeded.
            raise
