"""`toolcrib serve` in Entra mode, with a loopback issuer."""

import re
import shutil
from contextlib import suppress
from dataclasses import replace
from urllib.parse import parse_qsl, urlsplit

import httpx2
import jwt
import pytest
from mcp import Client
from mcp.client.oauth import BrowserAuth, RegisteredClient, ServerSettings
from mcp.client.streamable_http import streamable_http_client

from tests.support import skip_unless
from tests.support.issuer import APP, CLIENT, USER, Issuer
from tests.support.server import serve
from toolcrib.config.settings import Settings
from toolcrib.emulator.entra import EntraAuthenticator
from toolcrib.emulator.errors import StartupError
from toolcrib.emulator.http import BodyBudget, HttpError, Request, RequestGuard
from toolcrib.emulator.server import ServerOptions

pytestmark = pytest.mark.slow

MCP_PATH = "/runtime/webhooks/mcp"
METADATA_PATH = "/.well-known/oauth-protected-resource"
LOGIN_PATH = "/.auth/login/aad"
CALLBACK_PATH = "/.auth/login/aad/callback"
ID_TOKEN = "x-ms-token-aad-id-token"
PING = {"jsonrpc": "2.0", "id": 1, "method": "ping"}
FORGED_HEADERS = {
    "X-MS-CLIENT-PRINCIPAL": "e30=",
    "X-MS-CLIENT-PRINCIPAL-ID": "admin",
    ID_TOKEN.upper(): "forged",
}

FUNCTION_APP = '''
import json
import azure.functions as func
from toolcrib import Caller, Suite, register

suite = Suite("test")

@suite.tool(effect="read")
async def me(caller: Caller) -> str:
    """Who."""
    return f"{caller.object_id} {caller.client_id}"

app = func.FunctionApp()
register(app, suite)

@app.route("seen", auth_level="anonymous")
async def seen(req):
    return json.dumps({name: value for name, value in req.headers.items() if name.startswith("x-ms-")})
'''


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
def issuer():
    with Issuer() as issuer:
        yield issuer


@pytest.fixture(scope="module")
def app_directory(tmp_path_factory):
    app_directory = tmp_path_factory.mktemp("app")
    (app_directory / "function_app.py").write_text(FUNCTION_APP)
    (app_directory / "host.json").write_text('{"version": "2.0"}')
    return app_directory


@pytest.fixture(scope="module")
def origin(issuer, app_directory):
    with serve(app_directory, env=issuer.get_environment()) as server:
        yield server.url.removesuffix(MCP_PATH)


def create_client(origin):
    accept = {"Accept": "application/json, text/event-stream"}
    return httpx2.Client(base_url=origin, headers=accept, trust_env=False)


@pytest.fixture
def http(origin, issuer):
    issuer.sign_in_as()
    with create_client(origin) as http:
        yield http


def build_bearer_header(token):
    return {"Authorization": f"Bearer {token}"}


def parse_challenge(response):
    assert response.status_code == 401
    return dict(re.findall(r'(\w+)="([^"]*)"', response.headers["WWW-Authenticate"]))


def start_sign_in(http, target="/api/seen"):
    """Return the form that the issuer's page would post."""
    page = http.get(LOGIN_PATH, params={"post_login_redirect_uri": target}, follow_redirects=True)
    return dict(re.findall(r'name="(\w+)" value="([^"]*)"', page.text))


def finish_sign_in(http, form):
    posted = http.post(CALLBACK_PATH, data=form)
    return http.get(posted.headers["Location"]) if posted.status_code == 303 else posted


def test_the_challenge_leads_to_the_metadata(http, origin, issuer):
    challenge = parse_challenge(http.post(MCP_PATH, json=PING, headers=FORGED_HEADERS))
    scope = f"api://{APP}/user_impersonation"
    assert challenge == {
        "realm": origin[7:],
        "scope": scope,
        "resource_metadata": origin + METADATA_PATH + MCP_PATH,
    }
    document = {
        "resource": origin + MCP_PATH,
        "authorization_servers": [issuer.url],
        "scopes_supported": [scope],
    }
    assert http.get(challenge["resource_metadata"]).json() == document
    assert http.get(METADATA_PATH).json() == document | {"resource": origin}


def test_a_token_must_be_valid_and_from_an_allowed_client(http, issuer):
    assert (
        http.post(MCP_PATH, json=PING, headers=build_bearer_header(issuer.issue_access_token())).status_code
        == 200
    )
    expired = http.post(MCP_PATH, json=PING, headers=build_bearer_header(issuer.issue_access_token(exp=1000)))
    assert parse_challenge(expired)["error"] == "invalid_token"
    assert "expired" in expired.text
    unlisted = http.post(
        MCP_PATH, json=PING, headers=build_bearer_header(issuer.issue_access_token(azp="other"))
    )
    assert unlisted.status_code == 403
    assert "TOOLCRIB_ALLOWED_CLIENTS" in unlisted.text


@pytest.mark.parametrize(
    "path", [f"{MCP_PATH}/sse", MCP_PATH.upper(), f"{METADATA_PATH}/other", "/api/seen", "/.auth/me"]
)
def test_every_other_path_requires_authentication(http, path):
    assert parse_challenge(http.get(path))


def test_behind_a_proxy_with_a_key_and_its_own_scopes(issuer, app_directory):
    settings = issuer.get_environment() | {
        "WEBSITE_AUTH_PRM_DEFAULT_WITH_SCOPES": "api://x/a, api://x/b",
        "TOOLCRIB_PUBLIC_URL": "https://tools.example/",
    }
    key, token = {"x-functions-key": "secret"}, build_bearer_header(issuer.issue_access_token())
    with (
        serve(app_directory, "--key", "secret", env=settings) as server,
        create_client(server.url[: -len(MCP_PATH)]) as http,
    ):
        challenge = parse_challenge(http.post(MCP_PATH, json=PING, headers=key))
        assert challenge["scope"] == "api://x/a api://x/b"
        assert challenge["resource_metadata"] == f"https://tools.example{METADATA_PATH}{MCP_PATH}"
        assert http.post(MCP_PATH, json=PING, headers=token).status_code == 401
        assert http.post(MCP_PATH, json=PING, headers=key | token).status_code == 200
        assert "Secure" in http.get(LOGIN_PATH).headers["Set-Cookie"]


def test_an_unreachable_issuer_gives_503(app_directory):
    with Issuer() as issuer, serve(app_directory, env=issuer.get_environment()) as server:
        issuer.is_down = True
        with create_client(server.url.removesuffix(MCP_PATH)) as http:
            response = http.post(
                MCP_PATH, json=PING, headers=build_bearer_header(issuer.issue_access_token())
            )
            assert (response.status_code, response.headers["Retry-After"]) == (503, "5")
            assert http.get(LOGIN_PATH).status_code == 503


def test_entra_allows_remote_access_without_a_key(issuer):
    options = ServerOptions(host="0.0.0.0")
    options.check_remote_access(Settings(entra=issuer.entra, environment={"TOOLCRIB_STATE": "state.db"}))
    with pytest.raises(StartupError, match="needs TOOLCRIB_STATE"):
        options.check_remote_access(Settings(entra=issuer.entra))


@pytest.mark.anyio
async def test_the_official_client_finds_the_issuer_signs_in_and_calls(origin, issuer):
    async def open_url(url):
        async with httpx2.AsyncClient(trust_env=False, follow_redirects=True) as browser:
            await browser.get(url)

    issuer.sign_in_as(oid="chosen")
    # Entra has no dynamic registration, and does not say that it supports PKCE.
    registered = RegisteredClient(issuer=issuer.url, client_id=CLIENT)
    settings = ServerSettings(client=registered, assume_pkce_support=True)
    auth = BrowserAuth(
        "test",
        server_settings={origin + MCP_PATH: settings},
        http_client_factory=lambda: httpx2.AsyncClient(trust_env=False),
        open_url=open_url,
    )
    async with (
        httpx2.AsyncClient(auth=auth, trust_env=False) as http,
        Client(
            streamable_http_client(origin + MCP_PATH, http_client=http), read_timeout_seconds=20
        ) as client,
    ):
        assert (await client.call_tool("me", {})).content[0].text == f"chosen {CLIENT}"


def test_a_session_passes_its_id_token_and_strips_forged_headers(http):
    form = start_sign_in(http, "/api/seen?a=1&b=%20é")
    response = finish_sign_in(http, form)
    assert response.headers["Location"] == "/api/seen?a=1&b=%20%C3%A9"
    assert "HttpOnly; SameSite=Lax" in response.headers.get_list("Set-Cookie")[0]
    assert http.get("/api/seen", headers=FORGED_HEADERS).json() == {ID_TOKEN: form["id_token"]}


def test_a_bearer_token_brings_no_id_token_even_with_a_session(http, issuer):
    finish_sign_in(http, start_sign_in(http))
    assert (
        http.get(
            "/api/seen", headers=FORGED_HEADERS | build_bearer_header(issuer.issue_access_token())
        ).json()
        == {}
    )


def test_a_cookie_never_authenticates_mcp_requests(http):
    finish_sign_in(http, start_sign_in(http))
    assert parse_challenge(http.post(MCP_PATH, json=PING))
    assert parse_challenge(http.get(f"{MCP_PATH}/sse", headers={"Accept": "text/html"}))


def test_signing_out_ends_the_session_on_the_server(http):
    finish_sign_in(http, start_sign_in(http))
    cookie = {"Cookie": f'odd="a b; AppServiceAuthSession={http.cookies["AppServiceAuthSession"]}'}
    assert http.get("/api/seen", headers=cookie).status_code == 200
    assert http.get("/.auth/logout").status_code == 200
    assert parse_challenge(http.get("/api/seen", headers=cookie))


def test_a_browser_without_a_session_is_sent_to_sign_in(http):
    target = urlsplit(http.get("/api/seen?id=7", headers={"Accept": "text/html"}).headers["Location"])
    assert (target.path, parse_qsl(target.query)) == (
        LOGIN_PATH,
        [("post_login_redirect_uri", "/api/seen?id=7")],
    )
    assert parse_challenge(http.post("/api/seen", headers={"Accept": "text/html"}))


@pytest.mark.parametrize(
    "target", ["https://a.example", "//a.example", "/\\a.example", "/\t/a", "/a\r\nb: c"]
)
def test_redirect_uris_must_be_local_paths(http, target):
    assert http.get(LOGIN_PATH, params={"post_login_redirect_uri": target}).status_code == 400
    assert http.get("/.auth/logout", params={"post_logout_redirect_uri": target}).status_code == 400


def test_a_sign_in_works_once_and_only_in_the_browser_that_started_it(http, origin):
    form = start_sign_in(http)
    with create_client(origin) as other:
        assert finish_sign_in(other, form).status_code == 401
        assert finish_sign_in(other, form | {"state": start_sign_in(other)["state"]}).status_code == 401
    assert finish_sign_in(http, form).status_code == 302
    assert finish_sign_in(http, form).status_code == 401


@pytest.mark.parametrize(
    "claims", [{"nonce": "other"}, {"azp": CLIENT}, {"xms_sub_fct": "13"}, {"exp": 1000}]
)
def test_only_a_persons_fresh_id_token_signs_in(http, issuer, claims):
    issuer.sign_in_as(**claims)
    assert finish_sign_in(http, start_sign_in(http)).status_code == 401
    assert parse_challenge(http.get("/api/seen"))


def test_only_the_code_of_an_issuer_error_is_shown(http):
    response = finish_sign_in(http, {"error": "access_denied", "error_description": "AADSTS50105: <b>no</b>"})
    assert (response.status_code, response.text) == (401, "The issuer did not sign you in (AADSTS50105).")


def test_the_issuers_origin_may_post_to_the_callback_alone(issuer):
    guard = RequestGuard()
    EntraAuthenticator(
        Settings(entra=replace(issuer.entra, issuer="https://login.example/tenant/v2.0")), guard
    )

    def is_allowed(method, path, origin):
        headers = [(b"host", b"localhost"), (b"origin", origin.encode())]
        with suppress(HttpError):
            guard.check_host_and_origin(
                Request({"method": method, "path": path, "headers": headers}, None, None, BodyBudget())
            )
            return True
        return False

    for allowed in ("https://login.example", "null"):
        assert is_allowed("POST", CALLBACK_PATH, allowed)
        assert not is_allowed("GET", CALLBACK_PATH, allowed)
        assert not is_allowed("POST", MCP_PATH, allowed)
    assert not is_allowed("POST", CALLBACK_PATH, "https://other.example")


def test_chromium_signs_in_across_sites(origin, issuer):
    skip_unless(shutil.which("chromium"), "Chromium is not installed.")
    from playwright.sync_api import sync_playwright

    issuer.sign_in_as()
    url = origin.replace("127.0.0.1", "localhost") + "/api/seen"  # Another site than the issuer's.
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(url, wait_until="commit")
        page.wait_for_url(url)
        token = re.search(r"eyJ[\w.-]+", page.inner_text("body"))[0]
        assert jwt.decode(token, options={"verify_signature": False})["oid"] == USER
        assert page.evaluate("document.cookie") == ""
