import asyncio
import json
import logging
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

from tests.support import ROOT
from tests.support.probes import serve_tool
from toolcrib import Suite, ToolError
from toolcrib.errors import CODES
from toolcrib.testing import Client

SCHEMA = json.loads((ROOT / "schemas/error.schema.json").read_text())


def serve_failing_tool(error):
    async def probe() -> int:
        raise error

    return serve_tool(probe)


def test_a_tool_error_is_one_block_of_json_without_structured_content():
    error = ToolError("OUT_OF_STOCK", "None left.", hint="Wait.", retry_after_seconds=3, details={"sku": "a"})
    result = serve_failing_tool(error).request("tools/call", name="probe")
    assert result.keys() == {"content", "isError"}
    (block,) = result["content"]
    body = json.loads(block["text"])
    jsonschema.validate(body, SCHEMA)
    assert body | {"correlation_id": ""} == {
        "error": "OUT_OF_STOCK",
        "message": "None left.",
        "retryable": False,
        "hint": "Wait.",
        "retry_after_seconds": 3,
        "details": {"sku": "a"},
        "correlation_id": "",
    }


def test_the_schema_lists_every_built_in_code():
    assert SCHEMA["properties"]["error"]["examples"] == list(CODES)


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("db01 is down"),
        SystemExit("db01 is down"),
        asyncio.CancelledError("db01 is down"),
        ToolError("NOT_FOUND", "db01 is down", details={"not json": object()}),
    ],
)
def test_an_exception_message_is_logged_and_not_returned(error, caplog):
    result = serve_failing_tool(error).call("probe")
    assert result.error["error"] == "INTERNAL"
    assert "db01" not in result.text
    assert "db01" in caplog.text
    assert result.error["correlation_id"] in caplog.text


@pytest.mark.parametrize("terminate", [sys.exit, lambda: next(iter([]))])
def test_a_sync_function_cannot_terminate_or_hang_the_server(terminate):
    def probe() -> int:
        return terminate()

    assert serve_tool(probe).call("probe").error["error"] == "INTERNAL"


def test_headers_are_never_logged(caplog):
    caplog.set_level(logging.DEBUG)
    suite = Suite("s")

    @suite.tool(effect="read")
    def fail() -> int:
        """Fail."""
        raise RuntimeError("broken")

    Client(suite, headers={"x-functions-key": "canary-key", "Authorization": "canary-token"}).call("fail")
    assert "broken" in caplog.text
    assert "canary" not in caplog.text


def test_sync_functions_run_concurrently():
    barrier = threading.Barrier(4, timeout=10)

    def probe() -> int:
        return barrier.wait()

    client = serve_tool(probe)
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda _: client.call("probe").data["result"], range(4))
    assert sorted(results) == [0, 1, 2, 3]
