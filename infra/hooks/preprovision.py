"""Before provisioning: check the parameters, and prepare the subscription and the app registration."""

import json
import os
import re
from urllib.parse import quote

import cloud
import foundry
import grants
import registration
import roles
from cloud import ApiClient, HookError, get_setting, require_setting, save_setting

_GUID = r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"
_JOB = r"(?i:/subscriptions/[\w-]+/resourceGroups/[\w.()-]+/providers/Microsoft\.App/jobs/[\w-]+)"


def _build_list_pattern(pattern: str) -> str:
    return rf"({pattern}([, ]+|$))+"


# Formats that a template cannot validate, or would reject without naming the setting.
_SETTING_FORMATS = {
    "TOOLCRIB_AUTH": ("key|entra", "key or entra"),
    "DEPLOY_RELEASE": ("[a-z0-9]{1,12}", "up to 12 lower-case letters and digits"),
    "DEPLOY_NETWORK": ("public|private-storage|private", "public, private-storage or private"),
    "ENTRA_CLIENT_ID": (_GUID, "a client id"),
    "TOOLCRIB_ALLOWED_CLIENTS": (_build_list_pattern(_GUID), "client ids, separated by commas"),
    "DEPLOY_ADMINISTRATOR_IDS": (_build_list_pattern(_GUID), "object ids, separated by commas"),
    "DEPLOY_RELEASER_IDS": (_build_list_pattern(_GUID), "object ids, separated by commas"),
    "DEPLOY_JOB_IDS": (_build_list_pattern(_JOB), "resource ids of Container Apps jobs, separated by commas"),
}
_GROUP = r"/subscriptions/[\w-]+/resourceGroups/[\w.()-]+"
_RESOURCE_ID_PARAMETERS = {
    "healthResourceIds": (rf"{_GROUP}/providers/.+", "resource ids"),
    "searchServiceIds": (
        rf"{_GROUP}/providers/Microsoft\.Search/searchServices/[\w-]+",
        "resource ids of AI Search services",
    ),
}
_TAGGED_DEFAULTS = {"TOOLCRIB_AUTH": "key", "DEPLOY_NETWORK": "public"}


def main() -> None:
    for name, (pattern, description) in _SETTING_FORMATS.items():
        if (value := get_setting(name)) and not re.fullmatch(pattern, value):
            raise HookError(f"{name} is {value!r}. It must be {description}.")
    _validate_resource_ids()
    project = foundry.get_project_id()
    arm = cloud.create_arm_client()
    _reject_implicit_defaults(arm)
    if get_setting("DEPLOY_NETWORK", "public") != "public":
        # The apps' subnet is delegated to it. A deployment registers only the providers of its own resources.
        _register_provider(arm, "Microsoft.App")
    if cloud.uses_entra():
        _prepare_registration(arm, project)


def _validate_resource_ids() -> None:
    path = cloud.APP_DIRECTORY / "infra" / "main.parameters.json"
    try:
        parameters = json.loads(path.read_bytes())["parameters"]
    except OSError, ValueError, KeyError:
        return  # azd reports a file that it cannot use.
    for name, (pattern, description) in _RESOURCE_ID_PARAMETERS.items():
        resource_ids = parameters.get(name, {}).get("value", [])
        if not isinstance(resource_ids, list):
            raise HookError(f"{name} in {path.name} must be a JSON array of {description}.")
        for resource_id in resource_ids:
            expanded_id = os.path.expandvars(str(resource_id))  # As azd will.
            if not re.fullmatch(pattern, expanded_id, re.IGNORECASE):
                raise HookError(f"{name} in {path.name} has {resource_id!r}. It must list {description}.")


def _reject_implicit_defaults(arm: ApiClient) -> None:
    """A new azd environment, as in the release workflow, has none of the values that were deployed."""
    group_name = f"rg-{require_setting('AZURE_ENV_NAME')}"
    path = f"/subscriptions/{require_setting('AZURE_SUBSCRIPTION_ID')}/resourceGroups/{quote(group_name)}"
    group = arm.find(f"{path}?api-version=2022-09-01") or {}
    tags = group.get("tags") or {}
    for name, default in _TAGGED_DEFAULTS.items():
        deployed_value = tags.get(name, default)
        if not get_setting(name) and deployed_value != default:
            raise HookError(
                f"{group_name} was provisioned with {name}={deployed_value}, and {name} is not set now. "
                f"Set it to {deployed_value} to keep that, or to {default} to change it."
            )


def _register_provider(arm: ApiClient, namespace: str) -> None:
    path = f"/subscriptions/{require_setting('AZURE_SUBSCRIPTION_ID')}/providers/{namespace}"
    for _ in cloud.poll_with_backoff():
        state = arm.send("GET", f"{path}?api-version=2022-09-01")["registrationState"]
        if state == "Registered":
            return
        if state != "Registering":
            arm.send("POST", f"{path}/register?api-version=2022-09-01")
    raise HookError(
        f"The resource provider {namespace} is still {state}. DEPLOY_NETWORK needs it Registered."
    )


def _prepare_registration(arm: ApiClient, project: str) -> None:
    expected_roles = roles.read_roles(cloud.APP_DIRECTORY / "schemas" / "contract.json")
    graph = cloud.create_graph_client()
    if client_id := get_setting("ENTRA_CLIENT_ID"):
        app = registration.get_by_client_id(graph, client_id)
    else:
        app = registration.find_or_create_app(
            graph, require_setting("AZURE_SUBSCRIPTION_ID"), require_setting("AZURE_ENV_NAME")
        )
    app_principal = registration.configure_app(graph, app, expected_roles)
    save_setting("ENTRA_CLIENT_ID", app["appId"])
    print(f"The app registration {app['appId']} has the roles {', '.join(sorted(expected_roles))}.")

    grants.grant_sign_in_consent(graph, app_principal)
    grants.assign_base_role(graph, app_principal, grants.find_deployer_id(graph), "the deployer")
    foundry_client_id = ""
    if project:
        principal_id = foundry.get_principal_id(arm, project)
        foundry_client_id = foundry.get_client_id(graph, principal_id)
        # Before its first call: a managed identity's token is cached, with its roles, for about 24 hours.
        grants.assign_base_role(graph, app_principal, principal_id, "the Foundry project")
    save_setting("FOUNDRY_CLIENT_ID", foundry_client_id)


if __name__ == "__main__":
    cloud.run_hook(main)
