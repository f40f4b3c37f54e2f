"""Upstream suites against the official SDKs and the shipped app, each frozen over HTTP."""

import asyncio
import urllib.request
from pathlib import Path

import pytest

from tests.support import ROOT, build_python_command
from tests.support.node import build_node_command
from tests.support.notices import strip_notices
from tests.support.server import run_process, serve
from toolcrib import Suite
from toolcrib.doctor.server import check_server
from toolcrib.protocol.client import connect
from toolcrib.protocol.contract import Contract
from toolcrib.release.checks import CheckResult
from toolcrib.release.endpoint import Endpoint
from toolcrib.testing import Client

pytestmark = pytest.mark.slow

TEST_DIRECTORY = Path(__file__).parent
SDK_MODES = [(sdk, mode) for sdk in ("python", "typescript") for mode in ("stateful", "stateless", "json")]
READ = {"effect": "read"}
TOOL_SEARCH_APP = """
import azure.functions as func
from toolcrib import Suite, ToolError, register

suite = Suite("numbers")

@suite.tool(effect="read", description="Double a number.")
def double(number: int) -> int:
    return 2 * number

@suite.tool(effect="write", description="Store a number.")
def store(number: int) -> int:
    if not number:
        raise ToolError("EMPTY", "Nothing to store.", no_effect=True)
    return number

app = func.FunctionApp()
register(app, suite, search=True)
"""


def start_server(command):
    with run_process(command) as server:
        yield server.wait_for(r"(http://\S+)/\n", stream="stdout")[1]


@pytest.fixture(scope="module")
def python():
    yield from start_server(build_python_command(TEST_DIRECTORY / "python_server.py"))


@pytest.fixture(scope="module")
def typescript():
    node, _ = build_node_command("@modelcontextprotocol/sdk")
    yield from start_server([node, TEST_DIRECTORY / "typescript_server.mjs"])


def freeze_contract(url, directory, headers=None):
    async def read_contract():
        async with connect(url, headers or {}) as server:
            return await Contract.read(server)

    path = directory / "contract.json"
    path.write_text(asyncio.run(read_contract()).to_json(), encoding="utf-8")
    return path


def build_shop_client(url, directory):
    overrides = {"get_order": READ, "numbers": READ, "photos.get": READ | {"name": "shop_photo"}}
    return Client(
        Suite.from_mcp("shop", url=url, contract=freeze_contract(url, directory), overrides=overrides)
    )


@pytest.mark.parametrize(("sdk", "mode"), [*SDK_MODES, ("python", "2026")])
def test_reads_and_writes_pass_through(sdk, mode, request, tmp_path):
    client = build_shop_client(f"{request.getfixturevalue(sdk)}/{mode}/mcp", tmp_path)
    order = client.call("shop_get_order", id="7")
    assert strip_notices(order.data, "_untrusted") == {"id": 7, "note": None}
    assert "<untrusted-data-" in order.text
    assert client.tools()["shop_get_order"]["outputSchema"]["properties"]["id"]["type"] == "integer"
    assert client.call("shop_photo").content[1] == {
        "type": "image",
        "data": "iVBORw==",
        "mimeType": "image/png",
    }
    numbers = client.call("shop_numbers")
    assert (strip_notices(numbers.data, "_untrusted"), len(numbers.content)) == (
        {"result": list(range(50))},
        1,
    )

    initial_count = client.call("shop_place", order={"id": 1}).data["result"]
    assert client.call("shop_place", order={"id": 1}).error["error"] == "DUPLICATE_CALL"
    for _ in range(2):  # Only the server knows this rule, and its rejection releases the claim.
        assert client.call("shop_place", order={"id": 13}).error["error"] == "INVALID_ARGUMENT"
    crashes = [client.call("shop_place", order={"id": 2, "note": "crash"}).error for _ in range(2)]
    assert [error["error"] for error in crashes] == ["OUTCOME_UNKNOWN"] * 2
    assert "on fire" in crashes[0]["details"]["cause"]["message"]
    assert strip_notices(client.call("shop_place", order={"id": 3}).data, "_untrusted") == {
        "result": initial_count + 2
    }


def test_invalid_params_about_a_result_is_not_a_rejection(typescript, tmp_path):
    client = build_shop_client(f"{typescript}/stateless/mcp", tmp_path)
    error = client.call("shop_place", order={"id": 1, "note": "invalid-result"}).error
    assert error["error"] == "OUTCOME_UNKNOWN"
    assert "-32602" in error["details"]["cause"]["message"]


def test_a_write_runs_once_after_the_server_has_lost_its_sessions(typescript, tmp_path):
    client = build_shop_client(f"{typescript}/stateful/mcp", tmp_path)
    initial_count = client.call("shop_place", order={"id": 1}).data["result"]
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        f"{typescript}/reset-sessions", timeout=10
    ).close()
    assert strip_notices(client.call("shop_place", order={"id": 2}).data, "_untrusted") == {
        "result": initial_count + 1
    }


def test_a_redirected_endpoint_accepts_writes(python, tmp_path):
    contract = freeze_contract(f"{python}/stateful/mcp", tmp_path)
    client = Client(Suite.from_mcp("shop", url=f"{python}/stateful/mcp/", contract=contract))
    assert client.call("shop_place", order={"id": 1}).error is None


def test_this_app_serves_as_an_upstream_from_its_committed_contract(shipped_app):
    with serve(shipped_app, "--key", "secret") as server:
        contract = ROOT / "schemas/contract.json"
        suite = Suite.from_mcp("app", url=f"{server.url}?code=secret", contract=contract)
        client = Client(suite)
        assert (suite.skipped, len(client.tools())) == ({}, len(Contract.load(contract).tools))
        for _ in range(2):  # It is imported as a write, whose claim the rejection releases.
            assert client.call("app_get_order_status", order_id="CMD-000000").error["error"] == "NOT_FOUND"
        assert client.call("app_search_orders").data


def test_tools_behind_an_upstreams_tool_search_are_reached(tmp_path):
    (tmp_path / "host.json").write_bytes((ROOT / "host.json").read_bytes())
    (tmp_path / "function_app.py").write_text(TOOL_SEARCH_APP)
    with serve(tmp_path) as server:
        suite = Suite.from_mcp("far", url=server.url, contract=freeze_contract(server.url, tmp_path))
        client = Client(suite)
        assert client.tools().keys() == {"far_double", "far_store"}
        assert strip_notices(client.call("far_double", number=2).data, "_untrusted") == {"result": 4}
        assert strip_notices(client.call("far_store", number=2).data, "_untrusted") == {"result": 2}
        for _ in range(2):  # Custom codes are forwarded, and no_effect releases the claim.
            assert client.call("far_store", number=0).error["error"] == "EMPTY"


@pytest.mark.parametrize("mode", ["stateful", "2026"])
def test_the_doctor_lists_tools_with_and_without_sessions(python, mode):
    results = asyncio.run(check_server(Endpoint.parse(f"{python}/{mode}/mcp"), None, None))
    assert CheckResult("tool-count", "passed", "4 listed, of at most 128.") in results
