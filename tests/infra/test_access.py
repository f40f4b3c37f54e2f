"""No combination of parameters, and no partial deployment, leaves the endpoint unauthenticated."""

import itertools

import pytest

from tests.support import ROOT
from tests.support.bicep import TENANT, InvalidParameterError, simulate_deployment
from toolcrib.config.files import read_host_json
from toolcrib.config.settings import load_settings

CLIENT = "33333333-3333-3333-3333-333333333333"
VS_CODE = "aebc6443-996d-45c2-90f0-388ff96faa56"
AUTH_LEVEL_SETTING = "AzureFunctionsJobHost__extensions__mcp__system__webhookAuthorizationLevel"
ENTRA = {"auth": "entra", "entraClientId": CLIENT}
CHOICES = {
    "auth": ["key", "entra"],
    "entraClientId": ["", CLIENT],
    "allowedClients": ["", " , "],
    "network": ["public", "private-storage", "private"],
    "gatewayEmail": ["", "ops@example.com"],
    "appSettings": [{"CRM_URL": "https://example.com"}, {AUTH_LEVEL_SETTING: "Anonymous"}],
}


def try_deployment(parameters):
    try:
        return simulate_deployment(**parameters)
    except InvalidParameterError as error:
        return error.deployment


def iter_states(before, deployment):
    """Yield each configuration that a partial deployment can leave, and the complete one last."""
    writes = deployment.find_all("sites/config")
    for count in range(len(writes) + 1):
        for applied in itertools.combinations(writes, count):
            missing = {item.id for item in writes if item not in applied}
            if not any(item.dependencies & missing for item in applied):
                yield before | {item.id.rpartition("/")[2]: item.properties for item in applied}


def requires_authentication(state):
    """The app's own check is not enough: the extension lists tools without invoking the app."""
    settings = state.get("appsettings", {})
    default_level = read_host_json(ROOT)["extensions"]["mcp"]["system"]["webhookAuthorizationLevel"]
    if settings.get(AUTH_LEVEL_SETTING, default_level) == "System":
        return True
    auth_settings = state.get("authsettingsV2")
    if not auth_settings or not auth_settings["platform"]["enabled"]:
        return False
    global_validation = auth_settings["globalValidation"]
    provider = auth_settings["identityProviders"]["azureActiveDirectory"]
    return bool(
        global_validation["requireAuthentication"]
        and global_validation["unauthenticatedClientAction"] == "Return401"
        and not global_validation.get("excludedPaths")
        and provider["registration"]["clientId"]
        and provider["validation"]["defaultAuthorizationPolicy"]["allowedApplications"]
        and load_settings(settings, ROOT).entra
    )


def test_no_sequence_of_complete_or_partial_deployments_opens_the_endpoint():
    combinations = [dict(zip(CHOICES, item, strict=True)) for item in itertools.product(*CHOICES.values())]
    deployments = [try_deployment(item) for item in combinations]
    reachable_states = [{}]
    for before in reachable_states:  # A breadth-first search, which appends new states.
        for parameters, deployment in zip(combinations, deployments, strict=True):
            for state in iter_states(before, deployment):
                assert requires_authentication(state), (before, parameters)
                if state not in reachable_states:
                    reachable_states.append(state)

    levels = {
        state["appsettings"][AUTH_LEVEL_SETTING] for state in reachable_states if "appsettings" in state
    }
    assert levels == {"System", "Anonymous"}


@pytest.mark.parametrize(("first", "second"), [({}, ENTRA), (ENTRA, {})])
def test_the_check_detects_unordered_writes(first, second):
    *_, before = iter_states({}, simulate_deployment(**first))
    unordered = simulate_deployment(**second)
    for item in unordered.resources:
        item.dependencies = frozenset()

    assert not all(map(requires_authentication, iter_states(before, unordered)))


def test_reverting_to_key_auth_disables_sign_in():
    *_, before = iter_states({}, simulate_deployment(**ENTRA))
    *_, after = iter_states(before, simulate_deployment(entraClientId=CLIENT, keyRoles="orders.write"))

    assert after["authsettingsV2"]["platform"] == {"enabled": False}
    assert not [name for name in after["appsettings"] if name.startswith("WEBSITE_AUTH")]
    settings = load_settings(after["appsettings"], ROOT)
    assert (settings.entra, settings.key_roles) == (None, {"orders.write"})


def test_entra_without_a_client_id_stops_before_any_setting_changes():
    with pytest.raises(InvalidParameterError, match="entraClientId") as error_info:
        simulate_deployment(auth="entra")

    assert error_info.value.deployment.find_all("sites/config") == []


@pytest.mark.parametrize(
    "name",
    [
        AUTH_LEVEL_SETTING.upper(),
        AUTH_LEVEL_SETTING.replace("__", ":"),
        "WEBSITE_AUTH_ENABLED",
        "toolcrib_auth",
        "TOOLCRIB_ISSUER",
    ],
)
def test_extra_settings_cannot_change_authentication(name):
    with pytest.raises(InvalidParameterError, match=name):
        simulate_deployment(appSettings={name: "x"})


def test_the_platform_and_the_app_accept_the_same_tokens():
    deployment = simulate_deployment(**ENTRA, foundryClientId="f", allowedClients=f"A, b,{VS_CODE}")
    settings = deployment.find_one("config", "appsettings").properties
    auth_settings = deployment.find_one("config", "authsettingsV2").properties
    provider = auth_settings["identityProviders"]["azureActiveDirectory"]
    entra = load_settings(settings, ROOT).entra

    assert (entra.tenant_id, entra.issuer) == (TENANT, provider["registration"]["openIdIssuer"])
    assert list(entra.audiences) == provider["validation"]["allowedAudiences"] == [CLIENT, f"api://{CLIENT}"]
    clients = provider["validation"]["defaultAuthorizationPolicy"]["allowedApplications"]
    assert clients == [CLIENT, VS_CODE, "f", "a", "b"]
    assert entra.allowed_clients == set(clients)
    assert settings["WEBSITE_AUTH_PRM_DEFAULT_WITH_SCOPES"] == f"api://{CLIENT}/user_impersonation"
    assert settings[provider["registration"]["clientSecretSettingName"]] == settings["AZURE_CLIENT_ID"]
    assert auth_settings["login"]["tokenStore"]["enabled"]
