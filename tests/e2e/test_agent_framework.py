"""Microsoft Agent Framework's MCP tool against the shipped app. No model is called."""

import json

import pytest
from agent_framework import MCPStreamableHTTPTool
from agent_framework.exceptions import ToolExecutionException

pytestmark = pytest.mark.anyio


def connect(app):
    return MCPStreamableHTTPTool("toolcrib", app.url, static_headers=app.headers, request_timeout=20)


async def test_offers_tools_and_prompts_as_functions(app):
    async with connect(app) as server:
        functions = {function.name: function for function in server.functions}

    assert {"get_order_status", "search_orders", "order_support"} <= functions.keys()
    assert functions["get_order_status"].parameters()["required"] == ["order_id"]


async def test_gets_the_status_of_an_order(app):
    async with connect(app) as server:
        [content] = await server.call_tool("get_order_status", order_id="CMD-123456")

    assert json.loads(content.text)["status"] == "shipped"


async def test_a_failed_call_keeps_its_error_code(anonymous_app):
    async with connect(anonymous_app) as server:
        with pytest.raises(ToolExecutionException, match="NOT_FOUND"):
            await server.call_tool("get_order_status", order_id="CMD-000000")
