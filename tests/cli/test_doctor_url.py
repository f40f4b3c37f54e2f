import asyncio
import json

import pytest

from tests.support.backend import Backend, reserve_unreachable_url, respond
from tests.support.issuer import APP, CLIENT, TENANT, Issuer
from tests.support.server import serve
from toolcrib.cli import main
from toolcrib.config.settings import MCP_PATH
from toolcrib.doctor.server import check_server
from toolcrib.release.endpoint import Endpoint

KEY = "the-planted-key"
METADATA_PATH = f"/.well-known/oauth-protected-resource{MCP_PATH}"
GRAPH_APP_ID = "00000003-0000-0000-c000-000000000000"


@pytest.fixture
def run_doctor(capsys, monkeypatch):
    def run(url, *options, token=""):
        monkeypatch.setenv("TOOLCRIB_TOKEN", token)
        status = main(["doctor", url, "--json", *options])
        output = capsys.readouterr()
        assert not any(secret in output.out + output.err for secret in [KEY, *filter(None, token.split("."))])
        findings = json.loads(output.out)["findings"]
        problems = [finding for finding in findings if finding["status"] == "problem"]
        assert status == bool(problems)
        assert all(finding["fix"] for finding in problems)
        return {finding["check"]: "{status}: {detail} {fix}".format(**finding) for finding in findings}

    return run


@pytest.fixture(scope="module")
def issuer():
    with Issuer() as issuer:
        yield issuer


@pytest.fixture(scope="module")
def entra_url(shipped_app, issuer):
    with serve(shipped_app, env=issuer.get_environment()) as server:
        yield server.url


@pytest.fixture(scope="module")
def key_url(shipped_app):
    with serve(shipped_app, "--key", KEY) as server:
        yield server.url


def list_problems(results):
    return [name for name, text in results.items() if text.startswith("problem")]


def build_list_handler(*tools):
    def handler(request):
        initialize_result = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}}
        result = {"tools": list(tools)} if request.json()["method"] == "tools/list" else initialize_result
        respond({"jsonrpc": "2.0", "id": request.json().get("id"), "result": result})(request)

    return handler


def publish_oauth_metadata(backend, *, challenge=None, resource=None, scope=None):
    url = backend.url + MCP_PATH
    challenge = challenge or f'Bearer realm="shop", resource_metadata="{backend.url}{METADATA_PATH}"'
    backend.on(f"POST {MCP_PATH}", respond(status=401, headers={"WWW-Authenticate": challenge}))
    document = {
        "resource": resource or url,
        "authorization_servers": [f"{backend.url}/{TENANT}/v2.0"],
        "scopes_supported": [scope or f"{url}/user_impersonation", "offline_access"],
    }
    backend.on(f"GET {METADATA_PATH}", respond(document))


def test_the_shipped_app_passes_with_its_key(run_doctor, key_url):
    for results in (run_doctor(key_url, "--key", KEY), run_doctor(f"{key_url}?code={KEY}")):
        assert [name for name, text in results.items() if not text.startswith("ok")] == ["store"]
        assert results["store"].startswith("not_checked")


def test_no_check_passes_without_the_correct_key(run_doctor, key_url):
    assert {text.split(":")[0] for text in run_doctor(key_url).values()} == {"not_checked"}
    assert "systemKeys.mcp_extension" in run_doctor(key_url, "--key", "another-key")["access"]


def test_a_token_for_an_app_with_a_key_finds_no_challenge(run_doctor, key_url, issuer):
    results = run_doctor(key_url, token=issuer.issue_access_token())
    assert list_problems(results) == ["challenge"]
    assert "takes only a key" in results["challenge"]


def test_warns_about_a_token_without_roles(run_doctor, entra_url, issuer):
    results = run_doctor(entra_url, token=issuer.issue_access_token(roles=None))
    assert results["roles"].startswith("warning")
    assert "has no app role" in results["roles"]
    assert "toolcrib.use" in results["roles"]
    assert "has no app role" not in run_doctor(entra_url, token=issuer.issue_access_token())["roles"]


def test_explains_a_token_that_is_accepted(run_doctor, entra_url, issuer):
    results = run_doctor(entra_url, token=issuer.issue_access_token(roles=["orders.read"]))
    assert list_problems(results) == []
    assert f"Audience: {APP}. Client: {CLIENT}. Roles: orders.read." in results["token"]
    assert "orders.write" in results["roles"]
    assert results["scope"].startswith("warning")
    assert "AADSTS9010010" in results["scope"]
    assert results["schemas"].startswith("ok")


@pytest.mark.parametrize(
    ("claims", "expected_text"),
    [
        ({"aud": GRAPH_APP_ID}, "for a Microsoft service"),
        ({"aud": "https://management.azure.com/"}, "for a Microsoft service"),
        ({"aud": CLIENT}, f"not for api://{APP}"),
        ({"azp": "unknown-client"}, "Add unknown-client to TOOLCRIB_ALLOWED_CLIENTS"),
        ({"exp": 1}, "expired"),
        ({"tid": "other"}, "from the tenant other"),
        ({"azp": None}, "ID token"),
        ({"oid": None}, "no oid claim"),
        (None, "not a JWT"),
    ],
)
def test_explains_a_token_that_is_rejected(run_doctor, entra_url, issuer, claims, expected_text):
    results = run_doctor(entra_url, token=issuer.issue_access_token(**claims) if claims else "an-opaque-text")
    assert list_problems(results) == ["token"]
    assert expected_text in results["token"]
    assert results["schemas"].startswith("not_checked")


def test_detects_a_valid_token_rejected_for_a_missing_key(run_doctor, shipped_app, issuer):
    with serve(shipped_app, "--key", KEY, env=issuer.get_environment()) as server:
        token_only = run_doctor(server.url, token=issuer.issue_access_token())
        with_both = run_doctor(server.url, "--key", KEY, token=issuer.issue_access_token())
    assert "rejected without the key" in token_only["token"]
    assert "rejected without the key" in with_both["token"]
    assert with_both["schemas"].startswith("ok")


def test_anonymous_access_is_a_problem_unless_the_server_is_local(run_doctor):
    with Backend(build_list_handler({"name": "a.b"})) as backend:
        local = run_doctor(backend.url)
        deployed = asyncio.run(check_server(Endpoint(backend.url, is_local=False), KEY, None))

    assert list_problems(local) == ["names", "schemas"]
    assert local["bundle"].startswith("not_checked")
    assert (deployed[0].status, "Anyone can connect" in deployed[0].detail) == ("failed", True)
    methods = {request.json()["method"] for request in backend.requests}
    assert methods == {"initialize", "notifications/initialized", "tools/list"}


@pytest.mark.parametrize(
    ("overrides", "expected", "expected_text"),
    [
        ({}, [], ""),
        ({"challenge": 'Bearer realm="shop"'}, ["challenge"], "WEBSITE_AUTH_PRM_DEFAULT_WITH_SCOPES"),
        ({"resource": "https://backend.example.com"}, ["metadata", "scope"], "gateway"),
        ({"scope": "{url}//user_impersonation"}, ["scope"], "AADSTS9010010"),
        ({"scope": "https://graph.microsoft.com/User.Read"}, ["scope", "audience"], "own app registration"),
        ({"scope": "openid"}, ["scope"], "No scope"),
    ],
)
def test_explains_invalid_oauth_metadata(run_doctor, overrides, expected, expected_text):
    with Backend() as backend:
        publish_oauth_metadata(
            backend, **{name: text.format(url=backend.url + MCP_PATH) for name, text in overrides.items()}
        )
        results = run_doctor(backend.url)
    assert list_problems(results) == expected
    assert expected_text in "".join(results.values())


@pytest.mark.parametrize("handler", [respond(status=404), respond("<html>"), respond({"resource": "x"})])
def test_finds_missing_metadata(run_doctor, handler):
    with Backend() as backend:
        publish_oauth_metadata(backend)
        backend.on(f"GET {METADATA_PATH}", handler)
        results = run_doctor(backend.url)
    assert list_problems(results) == ["metadata"]
    assert results["scope"].startswith("not_checked")


def test_fetches_nothing_from_another_origin(run_doctor):
    with Backend() as backend, Backend() as other:
        redirect = respond(status=302, headers={"Location": other.url})
        publish_oauth_metadata(backend, challenge=f'Bearer resource_metadata="{other.url}{METADATA_PATH}"')
        assert "was not fetched" in run_doctor(backend.url)["metadata"]
        publish_oauth_metadata(backend)
        backend.on(f"GET {METADATA_PATH}", redirect)
        assert "HTTP 302" in run_doctor(backend.url)["metadata"]
        backend.on(f"POST {MCP_PATH}", redirect)
        assert "Return401" in run_doctor(backend.url, "--key", KEY)["endpoint"]
    assert other.requests == []


def test_a_token_that_the_server_echoes_is_not_printed(run_doctor, issuer):
    def echo_token(request):
        challenge = {"WWW-Authenticate": 'Bearer realm="shop"'}
        respond(f"Refused {request.headers.get('authorization')}", 401, challenge)(request)

    with Backend(echo_token) as backend:
        assert "Refused" in run_doctor(backend.url, token=issuer.issue_access_token())["token"]


@pytest.mark.parametrize(
    ("status", "expected_text"), [(404, MCP_PATH), (403, "network rules"), (503, "storage")]
)
def test_explains_an_endpoint_that_fails(run_doctor, status, expected_text):
    with Backend(respond(status=status)) as backend:
        assert expected_text in run_doctor(backend.url)["endpoint"]


def test_explains_an_unreachable_endpoint(run_doctor):
    with reserve_unreachable_url() as url:
        assert list_problems(run_doctor(url)) == ["endpoint"]


@pytest.mark.parametrize("source", [f"shop.example.com?code={KEY}", f"https://?code={KEY}", "a" * 5000])
def test_invalid_input_exits_with_2(capsys, source):
    assert main(["doctor", source]) == 2
    assert KEY not in capsys.readouterr().err
