import json

import pytest

from toolcrib.config.settings import SettingsError, load_settings

ENTRA = {"TOOLCRIB_AUTH": "Entra", "TOOLCRIB_TENANT_ID": "T", "TOOLCRIB_AUDIENCE": "api://a"}
AZURE = {"WEBSITE_SITE_NAME": "app", "WEBSITE_HOSTNAME": "app.example.net"}


def test_defaults_off_and_on_azure(tmp_path):
    local, deployed = load_settings({}, tmp_path), load_settings(AZURE, tmp_path)
    assert (local.entra, local.key_roles, local.state) == (None, set(), str(tmp_path / ".toolcrib/state.db"))
    assert (deployed.state, deployed.approvals_url) == ("azure", "https://app.example.net/api/approvals")


@pytest.mark.parametrize("value", ["a,b", " a, b ", "a b", '["a", "b"]'])
def test_lists_accept_commas_spaces_and_json(tmp_path, value):
    settings = load_settings(
        ENTRA | {"TOOLCRIB_ALLOWED_CLIENTS": value, "TOOLCRIB_KEY_ROLES": value}, tmp_path
    )
    assert settings.key_roles == settings.entra.allowed_clients == {"a", "b"}


@pytest.mark.parametrize(
    ("timeout", "expected_seconds"),
    [("00:10:00", 600), ("1.02:00:00", 93600), ("24:00:00", 24 * 86400), ("-1", 86400)],
)
def test_host_json_sets_the_lease_and_the_approvals_url(tmp_path, timeout, expected_seconds):
    host = {"functionTimeout": timeout, "extensions": {"http": {"routePrefix": ""}}}
    (tmp_path / "host.json").write_text(json.dumps(host))
    settings = load_settings({"WEBSITE_HOSTNAME": "127.0.0.1:9"}, tmp_path)
    assert (settings.lease_seconds, settings.approvals_url) == (
        expected_seconds,
        "http://127.0.0.1:9/approvals",
    )


@pytest.mark.parametrize(
    ("environment", "expected_message"),
    [
        ({"TOOLCRIB_AUTH": "none"}, "TOOLCRIB_AUTH"),
        (ENTRA, "TOOLCRIB_ALLOWED_CLIENTS"),
        (ENTRA | {"TOOLCRIB_ALLOWED_CLIENTS": "c", "TOOLCRIB_TENANT_ID": "common"}, "TOOLCRIB_TENANT_ID"),
        (ENTRA | {"TOOLCRIB_ALLOWED_CLIENTS": "c", "TOOLCRIB_ISSUER": "http://localhost.example"}, "https"),
        (AZURE | {"TOOLCRIB_STATE": "state.db"}, "share no disk"),
        (AZURE | {"TOOLCRIB_DEV": "1"}, "TOOLCRIB_DEV"),
        ({"TOOLCRIB_STATE": "postgres://db"}, "TOOLCRIB_STATE"),
        ({"TOOLCRIB_PUBLIC_URL": "tools.example.com"}, "TOOLCRIB_PUBLIC_URL"),
    ],
)
def test_an_unsafe_or_invalid_setting_is_named(tmp_path, environment, expected_message):
    with pytest.raises(SettingsError, match=expected_message):
        load_settings(environment, tmp_path)
