import asyncio
import os
import subprocess
import sys
import time
from functools import partial

import jwt
import pytest
from azure.core.credentials import AccessToken
from azure.core.pipeline.transport import AioHttpTransport
from azure.identity import aio

from tests.support import build_python_command
from tests.support.issuer import APP, USER
from toolcrib import ApiKey, Caller, DefinitionError, ManagedIdentity, OnBehalfOf, ToolError
from toolcrib.config.settings import Settings, SettingsError, load_settings
from toolcrib.context import CallContext, current_context
from toolcrib.http import credentials
from toolcrib.http.credentials import build_azure_credential

pytestmark = pytest.mark.anyio

SCOPE = "api://crm/.default"


@pytest.fixture(autouse=True)
def managed_identity(monkeypatch):
    """Replaces ManagedIdentityCredential, on a machine with no Azure identity of its own."""

    class FakeCredential:
        requests = []  # noqa: RUF012
        lifetime = 3600
        error = None

        def __init__(self, client_id):
            self.client_id = client_id

        async def __aenter__(self):
            return self

        async def __aexit__(self, *_):
            pass

        async def get_token(self, scope):
            self.requests.append((self.client_id, scope))
            if self.error:
                raise self.error
            return AccessToken(f"managed-{len(self.requests)}", int(time.time()) + self.lifetime)

    for name in [name for name in os.environ if name.startswith(("AZURE_", "IDENTITY_", "MSI_", "IMDS_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(aio, "ManagedIdentityCredential", FakeCredential)
    monkeypatch.setattr(credentials.shutil, "which", lambda _: None)
    return FakeCredential


@pytest.fixture
def on_azure(monkeypatch):
    monkeypatch.setenv("IDENTITY_ENDPOINT", "never-called")
    monkeypatch.setenv("IDENTITY_HEADER", "never-sent")


@pytest.fixture
def entra(issuer, monkeypatch):
    """The credential_class OnBehalfOfCredential, which requires https, on a plain http transport."""

    class PlainHttpTransport(AioHttpTransport):
        async def send(self, request, **options):
            request.url = request.url.replace("https://", "http://", 1)
            assert request.url.startswith(f"{issuer.origin}/")
            return await super().send(request, **options)

    def build_credential(credential_class, *arguments, **options):
        return credential_class(*arguments, transport=PlainHttpTransport(use_env_settings=False), **options)

    monkeypatch.setattr(aio, "OnBehalfOfCredential", partial(build_credential, aio.OnBehalfOfCredential))
    for name, value in issuer.get_environment().items():
        monkeypatch.setenv(name, value)
    return issuer


async def run_in_call(operation, token, kind="user", environment=None):
    context = CallContext(tool_name="probe", token=token, caller=Caller(kind=kind))
    context.resources.set(Settings, load_settings(environment))
    reset_token = current_context.set(context)
    try:
        return await operation()
    finally:
        current_context.reset(reset_token)


async def catch_error(operation):
    with pytest.raises(ToolError) as caught:
        await operation
    assert caught.value.no_effect
    return caught.value


def test_declaring_credentials_loads_no_sdk():
    program = (
        "import sys; from toolcrib import ManagedIdentity, OnBehalfOf; ManagedIdentity('a'); OnBehalfOf('a');"
        "print({'azure.core', 'jwt', 'aiohttp'} & sys.modules.keys())"
    )
    assert (
        subprocess.check_output(build_python_command("-c", program), text=True, timeout=60).strip() == "set()"
    )


async def test_racing_calls_share_one_managed_token(on_azure, managed_identity, monkeypatch):
    monkeypatch.setenv("AZURE_CLIENT_ID", "assigned")
    identity = ManagedIdentity("api://crm/")
    headers = [*await asyncio.gather(*(identity.headers() for _ in range(10))), await identity.headers()]
    assert headers == [{"Authorization": "Bearer managed-1"}] * 11
    assert managed_identity.requests == [("assigned", SCOPE)]


async def test_a_nearly_expired_token_is_renewed(on_azure, managed_identity):
    managed_identity.lifetime = 60
    identity = ManagedIdentity(SCOPE, client_id="chosen")
    assert [await identity.token(), await identity.token()] == ["managed-1", "managed-2"]
    assert managed_identity.requests == [("chosen", SCOPE)] * 2


async def test_a_failure_hides_the_sdks_text_and_is_not_cached(on_azure, managed_identity):
    identity = ManagedIdentity(SCOPE)
    managed_identity.error = OSError("private detail")
    error = await catch_error(identity.token())
    assert (error.code, error.retryable, "private" in error.message) == ("UNAVAILABLE", True, False)
    managed_identity.error = None
    assert await identity.token() == "managed-2"


async def test_with_no_identity_the_error_names_the_ways_to_get_one(managed_identity):
    error = await catch_error(ManagedIdentity(SCOPE).token())
    assert "az login" in error.message
    assert not error.retryable
    assert managed_identity.requests == []


def test_outside_azure_a_service_principal_comes_before_the_cli(monkeypatch):
    monkeypatch.setattr(credentials.shutil, "which", lambda _: "az")
    monkeypatch.setenv("AZURE_CLIENT_ID", APP)
    assert isinstance(build_azure_credential(), aio.AzureCliCredential)
    monkeypatch.setenv("AZURE_TENANT_ID", "tenant")
    monkeypatch.setenv("AZURE_CLIENT_SECRET", "secret")
    assert isinstance(build_azure_credential(), aio.EnvironmentCredential)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "azure.identity", None)
    with pytest.raises(SettingsError, match=r"pip install .*azure-identity"):
        build_azure_credential()


async def test_each_users_token_is_exchanged_once_and_never_forwarded(entra, monkeypatch):
    monkeypatch.setenv("TOOLCRIB_CLIENT_SECRET", "secret")
    credential = OnBehalfOf(SCOPE)
    first, second = entra.issue_access_token(), entra.issue_access_token(oid="second")
    sent = [await run_in_call(credential.headers, token) for token in (first, second, first)]
    claims = [jwt.decode(each["Authorization"][7:], options={"verify_signature": False}) for each in sent]
    assert [(each["aud"], each["oid"]) for each in claims] == [
        ("api://crm", user) for user in (USER, "second", USER)
    ]
    assert [(form["assertion"], form["client_id"], form["client_secret"]) for form in entra.exchanges] == [
        (token, APP, "secret") for token in (first, second)
    ]


async def test_on_azure_the_managed_identity_replaces_a_secret(
    entra, on_azure, managed_identity, monkeypatch
):
    monkeypatch.setenv("OVERRIDE_USE_MI_FIC_ASSERTION_CLIENTID", "federated")
    await run_in_call(OnBehalfOf(SCOPE).token, entra.issue_access_token(), "agent_for_user")
    assert managed_identity.requests == [("federated", "api://AzureADTokenExchange/.default")]
    assert entra.exchanges[0]["client_assertion"] == "managed-1"


@pytest.mark.parametrize(
    ("entra_code", "code"),
    [
        (65001, "CONSENT_REQUIRED"),
        (50076, "CONSENT_REQUIRED"),
        (500133, "UNAUTHENTICATED"),
        (7000215, "UNAVAILABLE"),
    ],
)
async def test_entra_errors_become_errors_that_an_agent_can_act_on(entra, on_azure, entra_code, code):
    entra.exchange_error = {"error": "invalid_grant", "error_description": f"AADSTS{entra_code}: private"}
    error = await catch_error(run_in_call(OnBehalfOf(SCOPE).token, entra.issue_access_token()))
    assert (error.code, error.retryable) == (code, False)
    assert f"(AADSTS{entra_code})" in error.message
    assert "private" not in error.message


@pytest.mark.parametrize(("token", "kind"), [(None, "key"), (None, "user"), ("t", "app"), ("t", "agent")])
async def test_only_a_users_token_is_exchanged(entra, on_azure, token, kind):
    assert (await catch_error(run_in_call(OnBehalfOf(SCOPE).token, token, kind))).code == "FORBIDDEN"
    assert entra.exchanges == []


async def test_outside_azure_the_exchange_asks_for_a_secret(entra):
    error = await catch_error(run_in_call(OnBehalfOf(SCOPE).token, entra.issue_access_token()))
    assert "TOOLCRIB_CLIENT_SECRET" in error.message


async def test_credentials_use_the_settings_of_the_app_that_runs_the_call(entra, monkeypatch):
    environment = entra.get_environment() | {"TOOLCRIB_CLIENT_SECRET": "app secret", "CRM_KEY": "app-key"}
    for name in entra.get_environment():
        monkeypatch.delenv(name)
    monkeypatch.setenv("TOOLCRIB_CLIENT_SECRET", "process secret")
    await run_in_call(OnBehalfOf(SCOPE).token, entra.issue_access_token(), environment=environment)
    assert entra.exchanges[0]["client_secret"] == "app secret"
    assert await run_in_call(ApiKey("CRM_KEY").headers, None, environment=environment) == {
        "X-API-Key": "app-key"
    }


async def test_a_key_comes_from_its_setting(monkeypatch):
    monkeypatch.setenv("CRM_KEY", "abc\r\n")
    assert await ApiKey("CRM_KEY").headers() == {"X-API-Key": "abc"}
    bearer = ApiKey("CRM_KEY", header="Authorization", scheme="Bearer ")
    assert await bearer.headers() == {"Authorization": "Bearer abc"}


@pytest.mark.parametrize("value", ["", "private\nmore", "@Microsoft.KeyVault(SecretUri=private)"])
async def test_an_unusable_key_is_named_but_not_shown(monkeypatch, value):
    monkeypatch.setenv("CRM_KEY", value)
    error = await catch_error(ApiKey("CRM_KEY").headers())
    assert "CRM_KEY" in error.message
    assert "private" not in error.message


def test_a_key_given_in_place_of_its_setting_is_rejected():
    with pytest.raises(DefinitionError, match="not the key itself"):
        ApiKey("sk-123/abc=")
