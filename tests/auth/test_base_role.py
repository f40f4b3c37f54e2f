"""Under Entra, a token with no app role is rejected unless a definition or the app opts in."""

import json
from contextlib import contextmanager

import httpx2
import pytest

from tests.support import wait_until
from tests.support.issuer import Issuer
from tests.support.server import serve
from toolcrib.config import settings

pytestmark = pytest.mark.slow

APP_SOURCE = '''
import os

import azure.functions as func
from toolcrib import Suite, register

closed, optional = Suite("closed"), Suite("optional")
is_open = os.environ["OPEN_DEFINITIONS"] == "true"

def declare(suite, name, **options):
    async def read_order() -> str:
        """Read an order."""
        return "order-data"

    suite.tool(name=f"{name}_read", effect="read", pinned=True, **options)(read_order)
    suite.tool(name=f"{name}_hidden", effect="read", **options)(read_order)
    suite.tool(name=f"{name}_write", effect="idempotent", **options)(read_order)
    suite.tool(name=f"{name}_export", effect="read", background=True, pinned=True, **options)(read_order)
    suite.resource(f"orders://{name}", name=f"{name}_resource", **options)(read_order)
    suite.prompt(name=f"{name}_prompt", **options)(read_order)

declare(closed, "closed")
declare(closed, "staff", roles=["staff"])
declare(optional, "optional", open_to_tenant=is_open)
app = func.FunctionApp()
register(app, closed, search=True)
register(app, optional, search=True)  # After the built-in tools exist.
'''
CATALOG_REQUEST = ("resources/read", {"uri": "toolcrib://catalog"})


def build_call(tool_name, /, **arguments):
    return "tools/call", {"name": tool_name, "arguments": arguments}


def build_requests(prefix):
    return [
        build_call(f"{prefix}_read"),
        build_call("call_tool", name=f"{prefix}_hidden"),
        build_call("call_write_tool", name=f"{prefix}_write"),
        ("resources/read", {"uri": f"orders://{prefix}"}),
        ("prompts/get", {"name": f"{prefix}_prompt"}),
    ]


class EntraClient:
    def __init__(self, server, issuer):
        self.server, self.issuer = server, issuer

    def send(self, request, roles=None, **claims):
        method, params = request
        headers = {
            "Authorization": f"Bearer {self.issuer.issue_access_token(roles=roles, **claims)}",
            "Accept": "application/json, text/event-stream",
        }
        body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        text = httpx2.post(self.server.url, json=body, headers=headers, trust_env=False, timeout=30).text
        return text[text.index("{") :]

    def get_data(self, request, **claims):
        return json.loads(self.send(request, **claims))["result"]["structuredContent"]


@contextmanager
def start_app(directory, *arguments, **environment):
    (directory / "function_app.py").write_text(APP_SOURCE)
    host = {"version": "2.0", "extensions": {"queues": {"maxPollingInterval": "00:00:01"}}}
    (directory / "host.json").write_text(json.dumps(host))
    with Issuer() as issuer:
        environment = issuer.get_environment() | {"OPEN_DEFINITIONS": "false"} | environment
        with serve(directory, *arguments, env=environment) as server:
            yield EntraClient(server, issuer)


@pytest.fixture(scope="module")
def default_app(tmp_path_factory):
    with start_app(tmp_path_factory.mktemp("default")) as client:
        yield client


@pytest.fixture(scope="module")
def partly_open_app(tmp_path_factory):
    with start_app(tmp_path_factory.mktemp("open"), OPEN_DEFINITIONS="true") as client:
        yield client


@pytest.mark.parametrize("claims", [{}, {"roles": []}, {"scp": None, "idtyp": "app"}])
@pytest.mark.parametrize(
    "mcp_request",
    [
        *build_requests("closed"),
        build_call("closed_export"),
        build_call("get_task", task_id="0" * 32),
        build_call("tool_search", query="order"),
        build_call("call_tool", name="closed_hiden"),
        CATALOG_REQUEST,
    ],
    ids=str,
)
def test_a_token_with_no_role_is_forbidden(default_app, mcp_request, claims):
    log_offset = len(default_app.server.stderr)
    response = default_app.send(mcp_request, **claims)

    if mcp_request[0] != "tools/call":
        # The extension replaces a resource's or prompt's error, so the cause is only in the log.
        assert json.loads(response)["error"]["code"] == -32603
        pattern = rf"(?s)\A.{{{log_offset}}}.*?(CallFailedError: [^\n]+\n)"
        response += default_app.server.wait_for(pattern, stream="stderr")[1]
    assert "FORBIDDEN" in response
    for remedy in ("toolcrib.use", "open_to_tenant=True", "TOOLCRIB_OPEN_TO_TENANT=true"):
        assert remedy in response
    assert "order-data" not in response


@pytest.mark.parametrize("role", ["toolcrib.use", "staff"])
def test_any_role_is_sufficient_if_the_definition_declares_none(default_app, role):
    for request in build_requests("closed"):
        assert "order-data" in default_app.send(request, [role])
    assert "closed_hidden" in default_app.send(CATALOG_REQUEST, [role])


def test_the_base_role_does_not_replace_a_declared_role(default_app):
    for request in build_requests("staff"):
        assert "order-data" not in default_app.send(request, ["toolcrib.use"])


def test_open_to_tenant_opens_only_its_own_definition(partly_open_app):
    for request in build_requests("optional"):
        assert "order-data" in partly_open_app.send(request)
    for request in [*build_requests("closed"), CATALOG_REQUEST]:
        response = partly_open_app.send(request)
        assert "error" in response
        assert "order-data" not in response


def test_search_shows_a_token_with_no_role_only_open_tools(partly_open_app):
    tools = partly_open_app.get_data(build_call("tool_search", query="order", limit=10))["tools"]
    suggestions = partly_open_app.send(build_call("call_tool", name="hidden"))

    expected = {"optional_read", "optional_hidden", "optional_write", "optional_export"}
    assert {tool["name"] for tool in tools} == expected
    assert "optional_hidden" in suggestions
    assert "closed_hidden" not in suggestions


def test_the_caller_of_an_open_background_tool_reads_only_their_own_task(partly_open_app):
    task_id = partly_open_app.get_data(build_call("optional_export"))["task_id"]
    get_task = build_call("get_task", task_id=task_id)
    wait_until(lambda: partly_open_app.get_data(get_task)["state"] == "succeeded")

    assert "order-data" in partly_open_app.send(get_task)
    assert "NOT_FOUND" in partly_open_app.send(get_task, oid="another-user")


def test_the_app_setting_opens_everything_that_declares_no_roles(tmp_path):
    with start_app(tmp_path, TOOLCRIB_OPEN_TO_TENANT="True") as client:
        for request in build_requests("closed"):
            assert "order-data" in client.send(request)
        assert "closed_hidden" in client.send(CATALOG_REQUEST)
        assert "FORBIDDEN" in client.send(build_call("staff_read"))


def test_dev_mode_needs_no_role(tmp_path):
    with start_app(tmp_path, "--dev") as client:
        assert "order-data" in client.send(build_call("closed_read"))


def test_a_non_boolean_setting_is_rejected(tmp_path):
    with pytest.raises(settings.SettingsError, match="TOOLCRIB_OPEN_TO_TENANT is 'no'"):
        settings.load_settings({"TOOLCRIB_OPEN_TO_TENANT": "no"}, tmp_path)
