"""The official clients validate structured content against the output schema, notices included."""

from types import SimpleNamespace

import pytest

from tests.cli.sample import write_app
from tests.e2e.test_inspector import run_inspector
from tests.e2e.test_python_client import connect_http
from tests.support.server import serve

APP = '''\
import azure.functions as func
from pydantic import BaseModel
from toolcrib import Suite, ToolError, register

class Database(BaseModel, extra="forbid"):
    host: str
    password: str

suite, app = Suite("settings"), func.FunctionApp()

@suite.tool(effect="read", retries=0, untrusted=True, fallbacks=[lambda: Database(host="db1", password="a1")])
async def get_database() -> Database:
    """Return the database settings."""
    raise ToolError("UNAVAILABLE", "The back end is down.")

register(app, suite)
'''
EXPECTED_FIELDS = {"_fallback", "_redacted", "_untrusted", "host", "password"}


@pytest.fixture
def server(tmp_path):
    with serve(write_app(tmp_path, APP)) as server:
        yield SimpleNamespace(url=server.url, headers={})


@pytest.mark.anyio
async def test_python_client_accepts_notices(server):
    async with connect_http(server.url, server.headers) as client:
        result = await client.call_tool("get_database", {})
    assert result.structured_content.keys() == EXPECTED_FIELDS


def test_typescript_client_accepts_notices(server):
    result = run_inspector(server, "tools/call", "--tool-name", "get_database")
    assert result["structuredContent"].keys() == EXPECTED_FIELDS
