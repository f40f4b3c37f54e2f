"""The azd hooks, against a loopback Graph and Resource Manager and a fake azd."""

import copy
import importlib
import json
import os
import re
import sys
from types import SimpleNamespace

import pytest

from tests.support import ROOT
from tests.support.backend import Backend, respond, throttle
from toolcrib.config.settings import BASE_ROLE
from toolcrib.storage.encryption import MIN_KEY_LENGTH

CLIENT = "33333333-3333-3333-3333-333333333333"
VS_CODE = "aebc6443-996d-45c2-90f0-388ff96faa56"
KEY = "the-extension-key"
PROJECT = "/subscriptions/s/resourceGroups/g/providers/Microsoft.CognitiveServices/accounts/a/projects/p"
LIST_KEYS = "POST /sites/app/host/default/listkeys"
CONNECTION = f"PUT {PROJECT}/connections/func-main"
SECRET = "/vaults/kv/secrets/toolcrib-encryption-key"
REFERENCES = "/sites/app/config/configreferences/appsettings"
FUNCTIONS = "GET /sites/app/functions"
GRAPH_APP_ID = "00000003-0000-0000-c000-000000000000"
ENVIRONMENT = {
    "ENCRYPTION_KEY_RESOURCE_ID": SECRET,
    "AZURE_CLIENT_ID": "",
    "DEPLOY_NETWORK": "",
    "AZURE_ENV_NAME": "shop",
    "AZURE_SUBSCRIPTION_ID": "s",
    "AZURE_TENANT_ID": "t",
    "AZURE_FUNCTION_NAME": "func-main",
    "APP_ID": "/sites/app",
    "APP_URL": "https://main.example",
    "APP_PRINCIPAL_ID": "principal",
    "MCP_URL": "https://main.example/runtime/webhooks/mcp",
    "TOOLCRIB_AUTH": "entra",
    "ENTRA_CLIENT_ID": "",
    "FOUNDRY_CLIENT_ID": "",
    "DEPLOY_FOUNDRY_PROJECT_ID": "",
    "no_proxy": "127.0.0.1",
}
NEW_APP = {
    "id": "object",
    "appId": CLIENT,
    "identifierUris": [],
    "appRoles": [],
    "optionalClaims": None,
    "api": {
        "requestedAccessTokenVersion": None,
        "oauth2PermissionScopes": [],
        "preAuthorizedApplications": [],
    },
    "web": {"redirectUris": [], "implicitGrantSettings": {"enableAccessTokenIssuance": False}},
}


class FakeGraph:
    """Upserts by key, with the errors that Graph documents. Request number `fails_at` returns 401."""

    def __init__(self):
        self.objects, self.count, self.fails_at = {}, 0, None
        self.directory = {
            "me": {"id": "deployer"},
            f"servicePrincipals(appId='{GRAPH_APP_ID}')": {"id": "graph"},
        }

    @property
    def app(self):
        return self.objects["app"]

    def __call__(self, request):
        self.count += 1
        status, body = (401, {}) if self.count == self.fails_at else self.handle_request(request)
        respond(body, status)(request)

    def handle_request(self, request):
        name = request.path.removeprefix("/v1.0/")
        if re.fullmatch(r"applications(/object|\(\w+='[\w-]+'\))", name):
            name = "app"
        if collection := re.search("appRoleAssignedTo|oauth2PermissionGrants", name):
            return self.handle_collection_request(request, self.objects.setdefault(collection[0], []))
        if request.method == "GET":
            objects = self.directory | self.objects
            return (200, objects[name]) if name in objects else (404, {})
        changes = request.json()
        if name not in self.objects:
            if request.headers.get("prefer") != "create-if-missing":
                return 404, {}
            defaults = {"app": NEW_APP, f"servicePrincipals(appId='{CLIENT}')": {"id": "sp", "appId": CLIENT}}
            self.objects[name] = copy.deepcopy(defaults.get(name, {})) | changes
            return 201, self.objects[name]
        saved_scope_ids = {scope["id"] for scope in self.app["api"]["oauth2PermissionScopes"]}
        clients = changes.get("api", {}).get("preAuthorizedApplications", [])
        roles = changes.get("appRoles", [])
        if any(set(item["delegatedPermissionIds"]) - saved_scope_ids for item in clients):
            return 400, {"error": "unknown permission id"}
        if any("origin" in role for role in roles):
            return 400, {"error": "origin is read-only"}
        if roles and {role["id"] for role in self.app["appRoles"]} - {role["id"] for role in roles}:
            return 400, {"error": "an enabled role cannot be deleted"}
        self.objects[name] |= changes
        for role in roles:
            role["origin"] = "Application"
        return 204, b""

    def handle_collection_request(self, request, items):
        """Serve one item per page, and reject duplicates."""
        if request.method == "GET":
            index = int(request.query.get("index", [0])[0])
            page = {"value": items[index : index + 1]}
            if index + 1 < len(items):
                page["@odata.nextLink"] = f"{request.handler.server.url}{request.path}?index={index + 1}"
            return 200, page
        body = request.json()
        if request.method == "PATCH":
            items[int(request.path.rpartition("/")[2])] |= body
            return 204, b""
        if any(body.items() <= item.items() for item in items):
            return 400, {"error": "already exists"}
        items.append(body | {"id": str(len(items))})
        return 201, items[-1]


class FakeVault:
    """One secret as Resource Manager exposes it: a PUT adds a version, and a GET omits the value."""

    def __init__(self):
        self.versions = []

    def __call__(self, request):
        if request.method == "PUT":
            self.versions.append(request.json()["properties"]["value"])
        respond({"properties": {}}, 200 if self.versions else 404)(request)


def build_functions_response(tool_names):
    bindings = [{"type": "mcpToolTrigger", "toolName": name} for name in tool_names]
    bindings.append({"type": "httpTrigger"})
    return respond({"value": [{"properties": {"config": {"bindings": [item]}}} for item in bindings]})


def read_shipped_tool_names():
    return [tool["name"] for tool in json.loads((ROOT / "schemas" / "contract.json").read_bytes())["tools"]]


def install_fake_program(directory, name, output):
    """Create an executable that logs its arguments and prints `output` as JSON."""
    script = directory / f"{name}-program.py"
    script.write_text(
        f"import sys\nprint(*sys.argv[1:], file=open({str(directory / 'calls')!r}, 'a'))\n"
        f"print({json.dumps(output)!r})"
    )
    launcher = directory / (f"{name}.cmd" if os.name == "nt" else name)
    line = f'"{sys.executable}" -S "{script}"'
    launcher.write_text(f"@{line} %*" if os.name == "nt" else f'#!/bin/sh\nexec {line} "$@"')
    launcher.chmod(0o700)
    return launcher


@pytest.fixture
def azure(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "infra" / "hooks")
    cloud = importlib.import_module("cloud")
    graph = FakeGraph()

    def run_hook(hook, **settings):
        for name, value in (ENVIRONMENT | settings).items():
            monkeypatch.setenv(name, value)
        cloud.run_hook(importlib.import_module(hook).main)

    with Backend(graph) as entra, Backend() as arm:
        monkeypatch.setattr(cloud, "GRAPH", entra.url)
        monkeypatch.setattr(cloud, "RESOURCE_MANAGER", arm.url)
        monkeypatch.setattr(cloud, "RETRY_DELAYS", (0, 0, 0))
        monkeypatch.setenv("PATH", str(tmp_path))
        azd = install_fake_program(tmp_path, "azd", {"token": "from-azd"})
        read_calls = (tmp_path / "calls").read_text
        vault = FakeVault()
        arm.on(SECRET, vault)
        arm.on(f"POST {REFERENCES}/refresh", respond({}))
        arm.on(f"GET {REFERENCES}/TOOLCRIB_ENCRYPTION_KEY", respond({"properties": {"status": "Resolved"}}))
        arm.on(FUNCTIONS, build_functions_response(read_shipped_tool_names()))
        yield SimpleNamespace(
            run_hook=run_hook, graph=graph, entra=entra, arm=arm, vault=vault, azd=azd, read_calls=read_calls
        )


def get_member_types(app):
    return {role["value"]: role["allowedMemberTypes"] for role in app["appRoles"]}


def get_base_role_assignees(azure):
    [role_id] = [role["id"] for role in azure.graph.app["appRoles"] if role["value"] == BASE_ROLE]
    assignments = azure.graph.objects.get("appRoleAssignedTo", [])
    assert all((item["resourceId"], item["appRoleId"]) == ("sp", role_id) for item in assignments)
    return [item["principalId"] for item in assignments]


def test_the_registration_has_what_clients_and_the_app_need(azure):
    azure.run_hook("preprovision")
    azure.run_hook("postprovision", ENTRA_CLIENT_ID=CLIENT)
    app = azure.graph.app
    [scope] = app["api"]["oauth2PermissionScopes"]

    assert f"env set ENTRA_CLIENT_ID {CLIENT} --environment shop" in azure.read_calls()
    assert {item.headers["authorization"] for item in azure.entra.requests} == {"Bearer from-azd"}
    assert (app["identifierUris"], app["api"]["requestedAccessTokenVersion"]) == ([f"api://{CLIENT}"], 2)
    assert app["api"]["preAuthorizedApplications"] == [
        {"appId": VS_CODE, "delegatedPermissionIds": [scope["id"]]}
    ]
    assert get_member_types(app)["orders.write"] == ["Application", "User"]
    assert get_member_types(app)["orders.approve"] == get_member_types(app)["toolcrib.settle"] == ["User"]
    for token in ("accessToken", "idToken"):
        claims = {item["name"]: item["additionalProperties"] for item in app["optionalClaims"][token]}
        assert claims == {"idtyp": ["include_user_token"], "xms_act_fct": [], "xms_sub_fct": []}
    assert app["web"] == {
        "redirectUris": ["https://main.example/.auth/login/aad/callback"],
        "implicitGrantSettings": {"enableAccessTokenIssuance": False, "enableIdTokenIssuance": True},
    }
    assert f"servicePrincipals(appId='{CLIENT}')" in azure.graph.objects
    assert azure.graph.objects["applications/object/federatedIdentityCredentials(name='function-app')"] == {
        "issuer": "https://login.microsoftonline.com/t/v2.0",
        "subject": "principal",
        "audiences": ["api://AzureADTokenExchange"],
    }


def test_a_rerun_finishes_a_run_that_failed_at_any_request(azure):
    azure.run_hook("preprovision")
    expected_objects, requests = azure.graph.objects, azure.graph.count

    for number in range(1, requests + 1):
        azure.graph.objects, azure.graph.count, azure.graph.fails_at = {}, 0, number
        with pytest.raises(SystemExit, match="returned 401"):
            azure.run_hook("preprovision")
        azure.run_hook("preprovision")
        assert azure.graph.objects == expected_objects
    assert len({item.path for item in azure.entra.requests if "uniqueName" in item.path}) == 1


def test_a_new_release_keeps_existing_registration_entries(azure):
    azure.run_hook("preprovision")
    azure.run_hook("postprovision", ENTRA_CLIENT_ID=CLIENT)
    app = azure.graph.app
    app["appRoles"].append(
        {"id": "1", "value": "old", "allowedMemberTypes": ["User"], "origin": "Application"}
    )
    app["identifierUris"].append("https://tools.example.com/mcp")
    app["api"]["preAuthorizedApplications"].append({"appId": "other", "delegatedPermissionIds": []})
    expected = copy.deepcopy(azure.graph.objects)
    expected["app"]["web"]["redirectUris"].append("https://r2.example/.auth/login/aad/callback")

    for hook in ("preprovision", "postprovision", "postprovision"):
        azure.run_hook(hook, ENTRA_CLIENT_ID=CLIENT, APP_URL="https://r2.example")

    assert azure.graph.objects == expected


def test_throttling_and_replication_lag_are_retried(azure):
    azure.entra.on("PATCH /v1.0/applications/object", respond(status=404), throttle(), azure.graph)
    azure.run_hook("preprovision")

    assert azure.graph.app["appRoles"]


def test_roles_come_from_every_part_of_a_contract_and_approvers_are_people(azure, monkeypatch, tmp_path):
    monkeypatch.setattr("cloud.APP_DIRECTORY", tmp_path)
    with pytest.raises(SystemExit, match="toolcrib freeze"):
        azure.run_hook("preprovision")

    tools = [{"name": "plain"}, {"_meta": {"toolcrib": {"roles": ["manager"], "approval": "manager"}}}]
    contract = {"tools": tools, "prompts": [{"_meta": {"toolcrib": {"roles": ["reader"]}}}]}
    (tmp_path / "schemas").mkdir()
    (tmp_path / "schemas" / "contract.json").write_text(json.dumps(contract), "utf-8-sig")
    azure.run_hook("preprovision")

    assert get_member_types(azure.graph.app) == {
        "manager": ["User"],
        "reader": ["Application", "User"],
        "toolcrib.settle": ["User"],
        "toolcrib.use": ["Application", "User"],
    }


def test_key_auth_needs_no_request_to_graph(azure):
    for hook in ("preprovision", "postprovision", "postdeploy"):
        azure.run_hook(hook, TOOLCRIB_AUTH="")

    assert azure.entra.requests == []


@pytest.mark.parametrize(
    "name",
    [
        "TOOLCRIB_AUTH",
        "DEPLOY_RELEASE",
        "TOOLCRIB_ALLOWED_CLIENTS",
        "DEPLOY_JOB_IDS",
        "DEPLOY_NETWORK",
        "DEPLOY_FOUNDRY_PROJECT_ID",
    ],
)
def test_an_invalid_parameter_is_reported_before_any_graph_request(azure, name):
    with pytest.raises(SystemExit, match=name):
        azure.run_hook("preprovision", **{name: "V1.2 <x>"})

    assert azure.entra.requests == []


def test_foundry_is_allowed_and_connects_with_its_own_identity(azure):
    azure.arm.on(f"GET {PROJECT}", respond({"identity": {"principalId": "project"}}))
    azure.arm.on(CONNECTION, respond({}))
    azure.graph.objects["servicePrincipals/project"] = {"appId": "project-client"}
    azure.run_hook("preprovision", DEPLOY_FOUNDRY_PROJECT_ID=PROJECT)
    azure.run_hook("postdeploy", DEPLOY_FOUNDRY_PROJECT_ID=PROJECT, ENTRA_CLIENT_ID=CLIENT)
    properties = azure.arm.requests[-1].json()["properties"]

    assert "env set FOUNDRY_CLIENT_ID project-client" in azure.read_calls()
    assert get_base_role_assignees(azure) == ["deployer", "project"]
    assert (properties["authType"], properties["audience"]) == ("ProjectManagedIdentity", f"api://{CLIENT}")


def test_the_key_goes_to_the_connection_and_is_never_printed(azure, capfd):
    key_settings = {"TOOLCRIB_AUTH": "key", "DEPLOY_FOUNDRY_PROJECT_ID": PROJECT}
    ready = respond({"systemKeys": {"mcp_extension": KEY}, "masterKey": "the-master-key"})
    azure.arm.on(LIST_KEYS, respond(status=400), respond({"systemKeys": {}}), ready)
    azure.arm.on(CONNECTION, lambda request: respond(request.body, 400)(request), respond({}))

    with pytest.raises(SystemExit, match="returned 400") as exit_info:
        azure.run_hook("postdeploy", **key_settings)
    azure.run_hook("postdeploy", **key_settings)

    assert azure.arm.requests[-1].json()["properties"] == {
        "category": "RemoteTool",
        "target": ENVIRONMENT["MCP_URL"],
        "authType": "CustomKeys",
        "credentials": {"keys": {"x-functions-key": KEY}},
    }
    assert not re.search(
        f"{KEY}|the-master-key|from-azd", f"{exit_info.value}{capfd.readouterr()}{azure.read_calls()}"
    )


def test_an_app_that_never_starts_is_reported(azure):
    azure.arm.on(LIST_KEYS, respond({"systemKeys": {}}))

    with pytest.raises(SystemExit, match="has not started"):
        azure.run_hook("postdeploy", TOOLCRIB_AUTH="key", DEPLOY_FOUNDRY_PROJECT_ID=PROJECT)


def test_without_azd_the_token_comes_from_az_and_follows_no_redirect(azure, tmp_path):
    azure.azd.unlink()
    with pytest.raises(SystemExit, match="azd auth login"):
        azure.run_hook("preprovision")

    install_fake_program(tmp_path, "az", {"accessToken": "from-az"})
    azure.entra.on("*", respond(status=302, headers={"Location": azure.arm.url}))
    with pytest.raises(SystemExit, match="returned 302"):
        azure.run_hook("preprovision")

    assert [item.headers["authorization"] for item in azure.entra.requests] == ["Bearer from-az"]
    assert [item for item in azure.arm.requests if item.path == "/"] == []


def test_the_deployer_gets_the_base_role_once(azure):
    azure.run_hook("preprovision")
    azure.graph.directory["me"] = {"id": "colleague"}
    azure.run_hook("preprovision")
    azure.run_hook("preprovision")

    assert get_base_role_assignees(azure) == ["deployer", "colleague"]


def test_an_application_that_deploys_gets_the_base_role(azure):
    azure.entra.on("GET /v1.0/me", respond(status=400))
    azure.graph.directory["servicePrincipals(appId='workflow')"] = {"id": "workflow-principal"}
    azure.run_hook("preprovision", AZURE_CLIENT_ID="workflow")

    assert get_base_role_assignees(azure) == ["workflow-principal"]


def test_an_assignment_is_retried_until_the_role_has_replicated(azure):
    azure.entra.on("POST /v1.0/servicePrincipals/sp/appRoleAssignedTo", respond(status=400), azure.graph)
    azure.run_hook("preprovision")

    assert get_base_role_assignees(azure) == ["deployer"]


def test_sign_in_scopes_are_declared_and_consented_for_the_tenant(azure, capfd):
    azure.run_hook("preprovision")
    [resource] = azure.graph.app["requiredResourceAccess"]
    [grant] = azure.graph.objects["oauth2PermissionGrants"]

    assert resource["resourceAppId"] == GRAPH_APP_ID
    assert [scope["type"] for scope in resource["resourceAccess"]] == ["Scope"] * 3
    assert (grant["clientId"], grant["resourceId"], grant["consentType"]) == ("sp", "graph", "AllPrincipals")
    assert grant["scope"] == "openid profile email"
    assert "ACTION NEEDED" not in capfd.readouterr().out


def test_consent_keeps_the_scopes_that_an_administrator_added(azure):
    azure.run_hook("preprovision")
    [grant] = azure.graph.objects["oauth2PermissionGrants"]
    grant["scope"] = "User.Read openid"
    user_read = {"id": "user-read", "type": "Scope"}
    azure.graph.app["requiredResourceAccess"][0]["resourceAccess"].append(user_read)
    azure.run_hook("preprovision")

    assert grant["scope"] == "User.Read openid profile email"
    assert user_read in azure.graph.app["requiredResourceAccess"][0]["resourceAccess"]


def test_a_deployer_without_directory_permissions_gets_the_exact_steps(azure, capfd):
    azure.entra.on("POST /v1.0/oauth2PermissionGrants", respond(status=403))
    azure.entra.on("POST /v1.0/servicePrincipals/sp/appRoleAssignedTo", respond(status=403))
    azure.run_hook("preprovision")
    output = capfd.readouterr().out
    url, body = re.search(r"az rest --method POST --url (\S+) --body '(.+)'", output).groups()
    rejected_request = azure.entra.requests[-1]

    assert f"az ad app permission admin-consent --id {CLIENT}" in output
    assert (url, json.loads(body)) == (azure.entra.url + rejected_request.path, rejected_request.json())
    assert f"env set ENTRA_CLIENT_ID {CLIENT}" in azure.read_calls()


def test_the_encryption_key_is_generated_once_and_never_printed(azure, capfd):
    for _ in range(2):
        azure.run_hook("postprovision", TOOLCRIB_AUTH="key")
    azure.run_hook("postprovision", TOOLCRIB_AUTH="key", AZURE_FUNCTION_NAME="func-r2")
    [key] = azure.vault.versions

    assert len(key) >= MIN_KEY_LENGTH
    assert "," not in key
    assert key not in f"{capfd.readouterr()}{azure.read_calls()}"


@pytest.mark.parametrize("status", [403, 503])
def test_an_encryption_key_that_cannot_be_read_is_not_replaced(azure, status):
    azure.arm.on(f"GET {SECRET}", respond(status=status))

    with pytest.raises(SystemExit, match=f"returned {status}"):
        azure.run_hook("postprovision", TOOLCRIB_AUTH="key")
    assert azure.vault.versions == []


def test_an_error_that_quotes_the_encryption_key_is_masked(azure):
    azure.arm.on(f"PUT {SECRET}", lambda request: respond(request.body, 400)(request))

    with pytest.raises(SystemExit, match="returned 400") as exit_info:
        azure.run_hook("postprovision", TOOLCRIB_AUTH="key")
    assert azure.arm.requests[-1].json()["properties"]["value"] not in str(exit_info.value)


def test_the_key_reference_is_refreshed_until_it_resolves(azure, capfd):
    route = f"GET {REFERENCES}/TOOLCRIB_ENCRYPTION_KEY"
    denied = respond({"properties": {"status": "AccessToKeyVaultDenied"}})
    azure.arm.on(route, denied, respond({"properties": {"status": "Resolved"}}))
    azure.run_hook("postprovision", TOOLCRIB_AUTH="key")
    assert [item.path for item in azure.arm.requests].count(f"{REFERENCES}/refresh") == 2
    assert "ACTION NEEDED" not in capfd.readouterr().out

    azure.arm.on(route, denied)
    azure.run_hook("postprovision", TOOLCRIB_AUTH="key")
    assert "AccessToKeyVaultDenied" in capfd.readouterr().out


@pytest.mark.parametrize("auth", ["key", "entra"])
def test_a_deployment_that_lists_no_tools_fails(azure, auth):
    azure.arm.on(FUNCTIONS, build_functions_response([]))

    with pytest.raises(SystemExit, match=r"(?s)lists no tool.*Python 3\.14"):
        azure.run_hook("postdeploy", TOOLCRIB_AUTH=auth)


def test_a_deployment_that_lacks_a_tool_fails_before_foundry_is_connected(azure):
    missing_name, *tool_names = read_shipped_tool_names()
    azure.arm.on(FUNCTIONS, build_functions_response(tool_names))

    with pytest.raises(SystemExit, match=f"does not list {missing_name}\\."):
        azure.run_hook("postdeploy", DEPLOY_FOUNDRY_PROJECT_ID=PROJECT, ENTRA_CLIENT_ID=CLIENT)
    assert {item.method for item in azure.arm.requests} == {"GET"}


def test_the_tool_check_waits_for_the_host_and_allows_for_tool_search(azure, monkeypatch, tmp_path, capfd):
    monkeypatch.setattr("cloud.APP_DIRECTORY", tmp_path)
    search_tool = {"name": "tool_search", "_meta": {"toolcrib": {"catalog": "toolcrib://catalog"}}}
    (tmp_path / "schemas").mkdir()
    contract = json.dumps({"tools": [search_tool, {"name": "unlisted"}]})
    (tmp_path / "schemas" / "contract.json").write_text(contract, "utf-8-sig")
    azure.arm.on(
        FUNCTIONS,
        respond(status=400),
        build_functions_response([]),
        build_functions_response(["tool_search", "pinned"]),
    )
    azure.run_hook("postdeploy")

    assert "lists 2 tools" in capfd.readouterr().out


def test_a_private_network_registers_the_provider_of_its_subnet(azure):
    path = "/subscriptions/s/providers/Microsoft.App"
    states = ["NotRegistered", "Registering", "Registered"]
    azure.arm.on(f"GET {path}", *(respond({"registrationState": state}) for state in states))
    azure.arm.on(f"POST {path}/register", respond({}))
    for _ in range(2):
        azure.run_hook("preprovision", TOOLCRIB_AUTH="key", DEPLOY_NETWORK="private-storage")

    assert [item.path for item in azure.arm.requests if item.method == "POST"] == [f"{path}/register"]


@pytest.mark.parametrize(
    ("name", "deployed_value", "default"),
    [("TOOLCRIB_AUTH", "entra", "key"), ("DEPLOY_NETWORK", "private", "public")],
)
def test_an_unset_variable_does_not_revert_the_deployed_value(azure, name, deployed_value, default):
    azure.arm.on("GET /subscriptions/s/resourceGroups/rg-shop", respond({"tags": {name: deployed_value}}))

    with pytest.raises(SystemExit, match=f"{name}={deployed_value}, and {name} is not set"):
        azure.run_hook("preprovision", **{name: ""})
    azure.run_hook("preprovision", **{name: default})


@pytest.mark.parametrize("name", ["healthResourceIds", "searchServiceIds"])
@pytest.mark.parametrize("value", [["runbooks"], PROJECT])
def test_a_malformed_resource_id_is_reported(azure, monkeypatch, tmp_path, name, value):
    monkeypatch.setattr("cloud.APP_DIRECTORY", tmp_path)
    (tmp_path / "infra").mkdir()
    parameters = json.dumps({"parameters": {name: {"value": value}}})
    (tmp_path / "infra" / "main.parameters.json").write_text(parameters, "utf-8-sig")

    with pytest.raises(SystemExit, match=f"{name} in main.parameters.json"):
        azure.run_hook("preprovision", TOOLCRIB_AUTH="key")
