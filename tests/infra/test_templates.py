import json
import re
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.support import ROOT
from tests.support.bicep import (
    IDENTITY_CLIENT,
    IDENTITY_PRINCIPAL,
    SUBSCRIPTION,
    compile_template,
    simulate_deployment,
)
from tests.support.node import build_node_command
from toolcrib.config.settings import load_settings
from toolcrib.storage.store import get_table_name

ENTRA = {"auth": "entra", "entraClientId": "33333333-3333-3333-3333-333333333333"}
PARAMETERS = json.loads((ROOT / "infra" / "main.parameters.json").read_bytes())["parameters"]
TABLE_CONTRIBUTOR = "0a9a7e1f-b9d0-4cc4-a60d-0319b160aaa3"
# From Microsoft's documentation.
PLATFORM_SETTINGS = {
    "APPLICATIONINSIGHTS_AUTHENTICATION_STRING",
    "APPLICATIONINSIGHTS_CONNECTION_STRING",
    "AzureFunctionsJobHost__extensions__mcp__system__webhookAuthorizationLevel",
    "AzureWebJobsStorage__blobServiceUri",
    "AzureWebJobsStorage__clientId",
    "AzureWebJobsStorage__credential",
    "AzureWebJobsStorage__queueServiceUri",
    "AzureWebJobsStorage__tableServiceUri",
    "PYTHON_APPLICATIONINSIGHTS_ENABLE_TELEMETRY",
    "WEBSITE_AUTH_AAD_ALLOWED_TENANTS",
}
# The app needs none of these on Azure.
UNSET_SETTINGS = {
    "TOOLCRIB_OPEN_TO_TENANT",
    *("TOOLCRIB_DEV", "TOOLCRIB_DEV_SECRET", "TOOLCRIB_KEY", "TOOLCRIB_TOKEN", "TOOLCRIB_CLIENT_SECRET"),
    *("TOOLCRIB_ISSUER", "TOOLCRIB_STATE", "TOOLCRIB_PUBLIC_URL", "TOOLCRIB_ESCALATION_WEBHOOK"),
    *("TOOLCRIB_SEARCH", "TOOLCRIB_EMBEDDING_MODEL", "TOOLCRIB_EMBEDDING_ENDPOINT", "TOOLCRIB_EMBEDDING_KEY"),
}


def get_app_settings(deployment):
    return deployment.find_one("config", "appsettings").properties


def list_role_assignments(deployment, principal):
    """Return the role id and resource type of each assignment to `principal`."""
    return {
        (item.properties["roleDefinitionId"].rpartition("/")[2], item.body["scope"].split("/")[-2])
        for item in deployment.find_all("roleAssignments")
        if item.properties["principalId"] == principal
    }


def test_the_compiler_has_no_diagnostic():
    assert compile_template()[1] == ""


def test_azd_passes_every_parameter_with_the_templates_default():
    declared = compile_template()[0]["parameters"]
    documentation = (ROOT / "docs" / "deploy.md").read_text("utf-8")

    assert PARAMETERS.keys() == declared.keys()
    literal_names = {"appSettings", "healthResourceIds", "searchServiceIds"}
    for name in literal_names:
        assert PARAMETERS[name]["value"] == declared[name]["defaultValue"]
        assert f"`{name}`" in documentation
    for name in declared.keys() - literal_names:
        variable, _, default = PARAMETERS[name]["value"].strip("${}").partition("=")
        assert default == str(declared[name].get("defaultValue", "")).lower()
        assert f"`{variable}`" in documentation


def test_azure_yaml_and_the_hooks_use_only_existing_outputs():
    project = yaml.safe_load((ROOT / "azure.yaml").read_bytes())
    hooks = "".join((ROOT / hook["run"]).read_text("utf-8") for hook in project["hooks"].values())
    outputs = compile_template()[0]["outputs"].keys()
    azd_variables = {"AZURE_ENV_NAME", "AZURE_SUBSCRIPTION_ID", "ENTRA_CLIENT_ID"}

    assert project["services"]["mcp"]["resourceName"].strip("${}") in outputs
    assert {"MCP_URL"} <= set(re.findall(r"require_setting\(.(\w+)", hooks)) - azd_variables <= outputs


def test_the_settings_written_are_the_settings_read():
    source = "".join(path.read_text("utf-8") for path in (ROOT / "toolcrib").rglob("*.py"))
    read_names = set(re.findall(r'"([A-Z][A-Z_]+)"', source))
    written_names = (
        get_app_settings(simulate_deployment()).keys() | get_app_settings(simulate_deployment(**ENTRA)).keys()
    )

    assert PLATFORM_SETTINGS <= written_names <= read_names | PLATFORM_SETTINGS
    assert {name for name in read_names if name.startswith("TOOLCRIB_")} - written_names == UNSET_SETTINGS


def test_the_app_uses_its_identity_for_state_and_telemetry():
    deployment = simulate_deployment(appSettings={"CRM_URL": "https://example.com"})
    settings = get_app_settings(deployment)

    assert load_settings(settings | {"WEBSITE_SITE_NAME": "app"}, ROOT).state == "azure"
    assert deployment.find_one("tables", get_table_name(settings))
    assert settings["AZURE_CLIENT_ID"] == settings["AzureWebJobsStorage__clientId"] == IDENTITY_CLIENT
    assert (
        settings["APPLICATIONINSIGHTS_AUTHENTICATION_STRING"]
        == f"ClientId={IDENTITY_CLIENT};Authorization=AAD"
    )
    assert deployment.find_one("components").properties["DisableLocalAuth"]
    assert "azure-monitor-opentelemetry==" in (ROOT / "requirements.txt").read_text("utf-8")
    assert settings["CRM_URL"] == "https://example.com"


def test_nothing_uses_or_reveals_a_key():
    storage = simulate_deployment().find_one("storageAccounts").properties

    assert (storage["allowSharedKeyAccess"], storage["allowBlobPublicAccess"]) == (False, False)
    assert not re.search(r"\blist[A-Z]\w*\(", json.dumps(compile_template()[0]))


def test_flex_consumption_runs_concurrent_calls_on_an_instance():
    app = simulate_deployment().find_one("sites").properties
    scale = app["functionAppConfig"]["scaleAndConcurrency"]
    always_ready_scale = (
        simulate_deployment(alwaysReady=2)
        .find_one("sites")
        .properties["functionAppConfig"]["scaleAndConcurrency"]
    )

    assert app["httpsOnly"]
    assert app["functionAppConfig"]["runtime"] == {"name": "python", "version": "3.14"}
    assert (scale["triggers"]["http"]["perInstanceConcurrency"], scale["alwaysReady"]) == (32, [])
    assert always_ready_scale["alwaysReady"] == [{"name": "http", "instanceCount": 2}]


def test_each_principal_has_least_privilege():
    deployment = simulate_deployment(administratorIds="admin", releaserIds="pipeline")
    scopes = {
        item.properties["principalId"]: item.body["scope"] for item in deployment.find_all("roleAssignments")
    }

    assert list_role_assignments(deployment, IDENTITY_PRINCIPAL) == {
        ("b7e6dc6d-f1e8-4753-8033-0f276bb0955b", "storageAccounts"),
        ("974c5e8b-45b9-4653-ba55-5f855dd0fb88", "storageAccounts"),
        (TABLE_CONTRIBUTOR, "storageAccounts"),
        ("3913510d-42f4-4e42-8a64-420c390055eb", "components"),
        ("4633458b-17de-408a-b874-0445c86b69e6", "vaults"),
    }
    assert (
        list_role_assignments(deployment, "admin")
        == list_role_assignments(deployment, "pipeline")
        == {(TABLE_CONTRIBUTOR, "tables")}
    )
    assert scopes["admin"].endswith("/toolcrib")
    assert scopes["pipeline"].endswith("/releases")


def test_the_app_may_start_only_the_listed_jobs():
    deployment = simulate_deployment(
        jobIds=f"{SUBSCRIPTION}/resourceGroups/batch/providers/Microsoft.App/jobs/export"
    )
    role = deployment.find_one("roleDefinitions")
    [grant] = [
        item
        for item in deployment.find_all("roleAssignments")
        if item.properties["roleDefinitionId"] == role.id
    ]

    actions = [f"Microsoft.App/jobs/{item}" for item in ("read", "start/action", "executions/read")]
    assert role.properties["permissions"] == [{"actions": actions}]
    assert "/resourceGroups/batch/" in grant.id
    assert grant.body["scope"] == "Microsoft.App/jobs/export"


@pytest.mark.parametrize(
    ("network", "storage", "app", "endpoints"),
    [
        ("public", "Enabled", "Enabled", set()),
        ("private-storage", "Disabled", "Enabled", {"blob", "queue", "table"}),
        ("private", "Disabled", "Disabled", {"blob", "queue", "table", "sites"}),
    ],
)
def test_a_resource_without_public_access_gets_a_private_endpoint(network, storage, app, endpoints):
    deployment = simulate_deployment(network=network, gatewayEmail="ops@example.com")
    site = deployment.find_one("sites").properties
    groups = [
        item.properties["privateDnsZoneConfigs"][0] for item in deployment.find_all("privateDnsZoneGroups")
    ]

    assert deployment.find_one("storageAccounts").properties["publicNetworkAccess"] == storage
    assert site["publicNetworkAccess"] == app
    assert bool(site["virtualNetworkSubnetId"]) == bool(endpoints)
    assert bool(deployment.find_one("service").properties["virtualNetworkConfiguration"]) == (
        app == "Disabled"
    )
    assert {item["name"] for item in groups} == endpoints
    zones = {item.id for item in deployment.find_all("privateDnsZones")}
    assert {item["properties"]["privateDnsZoneId"] for item in groups} <= zones


def test_a_new_release_shares_the_store_and_changes_nothing_of_the_old_one():
    options = ENTRA | {"gatewayEmail": "ops@example.com", "apiCenter": True, "network": "private"}
    old, new = (
        simulate_deployment(**options, release="x" * 11 + "1"),
        simulate_deployment(**options, release="x" * 11 + "2"),
    )
    old_bodies = {item.id: item.body for item in old.resources}

    assert [item.id for item in new.resources if old_bodies.get(item.id, item.body) != item.body] == []
    assert (
        get_app_settings(old) | {"TOOLCRIB_RELEASE": "xxxxxxxxxxx2"}
        == get_app_settings(new)
        != get_app_settings(old)
    )
    assert old.outputs["AZURE_FUNCTION_NAME"][:32] != new.outputs["AZURE_FUNCTION_NAME"][:32]
    assert new.find_one("apis/deployments").properties["server"]["runtimeUri"] == [new.outputs["MCP_URL"]]


def test_every_alert_has_a_receiver():
    deployment = simulate_deployment()
    group = deployment.find_one("actionGroups")
    rules = {
        item.body["name"]: item.properties["actions"] for item in deployment.find_all("scheduledQueryRules")
    }
    email_group = (
        simulate_deployment(alertEmails="a@example.com, b@example.com").find_one("actionGroups").properties
    )

    names = ["success-rate", "approval-bypass", "unknown-outcomes", "poison-messages"]
    assert rules == {name: {"actionGroups": [group.id]} for name in names}
    assert group.properties["armRoleReceivers"]
    assert [item["emailAddress"] for item in email_group["emailReceivers"]] == [
        "a@example.com",
        "b@example.com",
    ]


def test_the_workbook_shows_every_query():
    workbook = json.loads(simulate_deployment().find_one("workbooks").properties["serializedData"])
    files = [path.read_bytes().decode() for path in (ROOT / "infra" / "kql").glob("*.kql")]

    assert sorted(item["content"]["query"] for item in workbook["items"]) == sorted(files)


def test_microsofts_parser_accepts_the_alerts_as_deployed():
    rules = simulate_deployment().find_all("scheduledQueryRules")
    queries = {item.body["name"]: item.properties["criteria"]["allOf"][0]["query"] for item in rules}
    node, _parser = build_node_command("@kusto/language-service-next/bridge.min.js")
    command = [node, Path(__file__).with_name("check_kql.cjs")]
    process = subprocess.run(command, input=json.dumps(queries), capture_output=True, text=True, timeout=100)

    assert json.loads(process.stdout) == {name: [] for name in queries}
    assert queries["success-rate"].rstrip().endswith("< 95")


def test_each_incident_notifies_and_the_success_rate_is_tracked_by_tool():
    rules = {
        item.body["name"]: item.properties for item in simulate_deployment().find_all("scheduledQueryRules")
    }
    success_rate = rules.pop("success-rate")

    assert [rule["autoMitigate"] for rule in rules.values()] == [False, False, False]
    assert not [rule for rule in rules.values() if "muteActionsDuration" in rule]
    assert success_rate["autoMitigate"]
    assert success_rate["criteria"]["allOf"][0]["dimensions"] == [
        {"name": "tool", "operator": "Include", "values": ["*"]}
    ]


def test_a_deployment_drains_running_executions():
    configuration = simulate_deployment().find_one("sites").properties["functionAppConfig"]

    assert configuration["siteUpdateStrategy"] == {"type": "RollingUpdate"}


def test_every_release_refers_to_one_encryption_key_that_no_template_writes():
    first, second = simulate_deployment(release="r1"), simulate_deployment(**ENTRA, release="r2")
    vault = first.find_one("vaults")
    secret_id = first.outputs["ENCRYPTION_KEY_RESOURCE_ID"]
    secret_name = secret_id.removeprefix(f"{vault.id}/secrets/")
    expected = f"@Microsoft.KeyVault(VaultName={vault.body['name']};SecretName={secret_name})"

    assert get_app_settings(first)["TOOLCRIB_ENCRYPTION_KEY"] == expected
    assert get_app_settings(second)["TOOLCRIB_ENCRYPTION_KEY"] == expected
    assert second.outputs["ENCRYPTION_KEY_RESOURCE_ID"] == secret_id
    assert first.find_all("secrets") == []
    assert vault.properties["enableRbacAuthorization"]
    assert (
        first.find_one("sites").properties["keyVaultReferenceIdentity"]
        == first.find_one("userAssignedIdentities").id
    )


def test_the_app_may_read_the_health_and_indexes_of_the_listed_resources():
    group = f"{SUBSCRIPTION}/resourceGroups/shop"
    deployment = simulate_deployment(
        healthResourceIds=[
            f"{group}/providers/Microsoft.Web/sites/api",
            f"{group.upper()}/providers/Microsoft.Sql/servers/sql/databases/orders",
        ],
        searchServiceIds=[f"{group}/providers/Microsoft.Search/searchServices/runbooks"],
    )
    role = deployment.find_one("roleDefinitions")
    assignments = [item for item in deployment.find_all("roleAssignments") if item.id.startswith(group)]
    scopes = {
        item.properties["roleDefinitionId"].rpartition("/")[2]: item.body.get("scope") for item in assignments
    }

    actions = [f"Microsoft.ResourceHealth/availabilityStatuses/{item}" for item in ("read", "current/read")]
    assert role.properties["permissions"] == [{"actions": actions}]
    assert [item.properties["principalId"] for item in assignments] == [IDENTITY_PRINCIPAL] * 2
    assert scopes == {
        role.body["name"]: None,
        "1407120a-92aa-4202-b7e9-c0e197c71c8f": "Microsoft.Search/searchServices/runbooks",
    }


def test_no_resource_name_has_a_word_that_azd_reserves():
    deployment = simulate_deployment(**ENTRA, apiCenter=True, gatewayEmail="ops@example.com")
    names = {part.lower() for item in deployment.resources for part in item.body["name"].split("/")}

    assert deployment.find_one("environments")
    assert [name for name in names if re.search("azure|microsoft|windows|^login", name)] == []


def test_azure_yaml_requires_an_azd_that_reads_hook_configuration():
    project = yaml.safe_load((ROOT / "azure.yaml").read_bytes())

    assert project["requiredVersions"] == {"azd": ">= 1.24.0"}


def test_the_resource_group_records_the_authentication_and_the_network():
    tags = simulate_deployment(**ENTRA, network="private").find_one("resourceGroups").body["tags"]

    assert (tags["TOOLCRIB_AUTH"], tags["DEPLOY_NETWORK"]) == ("entra", "private")
