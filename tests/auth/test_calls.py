"""The app's own authentication, with the platform's authentication disabled."""

import json
import logging
from base64 import b64encode

import azure.functions as func
import pytest

from tests.support.issuer import USER
from toolcrib import Caller, Server, Suite
from toolcrib.config import settings
from toolcrib.emulator.app import index_app
from toolcrib.emulator.extension import Extension
from toolcrib.functions.limits import HostLimits
from toolcrib.functions.register import bind_definitions

pytestmark = pytest.mark.anyio

PRINCIPAL = {"claims": [{"typ": "oid", "val": "admin"}, {"typ": "roles", "val": "staff"}]}
FORGED_HEADERS = {
    "X-MS-CLIENT-PRINCIPAL": b64encode(json.dumps(PRINCIPAL).encode()).decode(),
    "X-MS-CLIENT-PRINCIPAL-ID": "admin",
}
REQUESTS = [
    ("tools/call", {"name": "secret"}),
    ("resources/read", {"uri": "staff://secret"}),
    ("prompts/get", {"name": "secret_prompt"}),
]

suite = Suite("staff")


@suite.tool(effect="read")
async def describe_caller(caller: Caller) -> str:
    """Describe the caller."""
    return f"{caller.kind} {caller.object_id} {sorted(caller.roles)}"


@suite.tool(effect="read", roles=["staff"])
async def secret() -> str:
    """Secret."""
    return "swordfish"


@suite.resource("staff://secret", roles=["staff"])
async def secret_resource() -> str:
    """Secret."""
    return "swordfish"


@suite.prompt(roles=["staff"])
async def secret_prompt() -> str:
    """Secret."""
    return "swordfish"


@pytest.fixture
def send_request(tmp_path):
    async def send_request(environment, headers, method="tools/call", params=None):
        app = func.FunctionApp()
        server = Server(settings=settings.load_settings(environment, tmp_path))
        bind_definitions(app, server, suite.definitions, HostLimits(app, "", None), search=False)
        return json.dumps(
            await Extension(index_app(app)).request(method, params or {"name": "describe_caller"}, headers)
        )

    return send_request


def build_bearer_header(token):
    return {"Authorization": f"Bearer {token}"}


async def test_a_forged_principal_header_is_ignored(issuer, send_request):
    assert "UNAUTHENTICATED" in await send_request(issuer.get_environment(), FORGED_HEADERS)
    response = await send_request(
        issuer.get_environment(), FORGED_HEADERS | build_bearer_header(issuer.issue_access_token())
    )
    assert f"user {USER} ['toolcrib.use']" in response
    assert "FORBIDDEN" in await send_request(
        issuer.get_environment(), FORGED_HEADERS | build_bearer_header(issuer.issue_access_token(roles=None))
    )
    assert "key  []" in await send_request({}, FORGED_HEADERS)


async def test_with_key_authentication_a_token_is_ignored(issuer, send_request):
    assert "key  []" in await send_request(
        {}, build_bearer_header(issuer.issue_access_token(roles=["staff"]))
    )


@pytest.mark.parametrize("mcp_request", REQUESTS, ids=lambda mcp_request: mcp_request[0])
async def test_roles_guard_tools_resources_and_prompts(issuer, send_request, mcp_request):
    entra_environment = issuer.get_environment() | {"TOOLCRIB_KEY_ROLES": "staff"}
    assert "swordfish" in await send_request(
        entra_environment, build_bearer_header(issuer.issue_access_token(roles=["staff"])), *mcp_request
    )
    assert "swordfish" not in await send_request(
        entra_environment, build_bearer_header(issuer.issue_access_token(roles=["other"])), *mcp_request
    )
    assert "swordfish" not in await send_request(
        entra_environment, build_bearer_header(issuer.issue_id_token(roles=["staff"])), *mcp_request
    )
    assert "swordfish" in await send_request({"TOOLCRIB_KEY_ROLES": "staff"}, {}, *mcp_request)
    assert "swordfish" not in await send_request({}, {}, *mcp_request)


async def test_a_forbidden_error_names_the_missing_role(send_request):
    assert "secret needs the role staff" in await send_request({}, {}, *REQUESTS[0])


@pytest.mark.parametrize("mcp_request", REQUESTS, ids=lambda mcp_request: mcp_request[0])
async def test_an_anonymous_webhook_on_azure_rejects_every_call(send_request, tmp_path, mcp_request):
    host_json = {"extensions": {"mcp": {"system": {"webhookAuthorizationLevel": "Anonymous"}}}}
    (tmp_path / "host.json").write_text(json.dumps(host_json))
    environment = {"WEBSITE_SITE_NAME": "app", "TOOLCRIB_KEY_ROLES": "staff"}
    assert "swordfish" not in await send_request(environment, FORGED_HEADERS, *mcp_request)
    assert "UNAUTHENTICATED" in await send_request(environment, FORGED_HEADERS)


async def test_an_unreachable_issuer_fails_closed(issuer, send_request):
    issuer.is_down = True
    assert "UNAVAILABLE" in await send_request(
        issuer.get_environment(), build_bearer_header(issuer.issue_access_token())
    )


@pytest.mark.parametrize("claims", [{}, {"roles": ["staff"]}, {"exp": 1000}, {"azp": "other"}])
async def test_the_token_is_in_no_response_and_no_log(issuer, send_request, caplog, claims):
    caplog.set_level(logging.DEBUG)
    token = issuer.issue_access_token(**claims)
    responses = [
        await send_request(issuer.get_environment(), build_bearer_header(token), *mcp_request)
        for mcp_request in REQUESTS
    ]
    assert token[-40:] not in "".join(responses) + caplog.text
