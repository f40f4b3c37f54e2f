"""The official Python client against the shipped app, over both transports."""

import json
from contextlib import asynccontextmanager

import httpx2
import pytest
from mcp import Client, MCPError
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client

pytestmark = pytest.mark.anyio

SHIPPED_ORDER = {"order_id": "CMD-123456"}


@asynccontextmanager
async def connect_http(url, headers=None, query=""):
    async with (
        httpx2.AsyncClient(headers=headers, trust_env=False) as http,
        Client(streamable_http_client(url + query, http_client=http), read_timeout_seconds=20) as client,
    ):
        yield client


def connect_sse(url, headers=None, query=""):
    return Client(sse_client(f"{url}/sse{query}", headers=headers), read_timeout_seconds=20)


@pytest.fixture(params=[connect_http, connect_sse])
def connect(request):
    return request.param


async def test_lists_tools_with_their_schemas(app, connect):
    async with connect(app.url, app.headers) as client:
        tools = {tool.name: tool for tool in (await client.list_tools()).tools}

    assert {"get_order_status", "search_orders"} <= tools.keys()
    assert tools["get_order_status"].input_schema["required"] == ["order_id"]
    assert "status" in tools["get_order_status"].output_schema["properties"]


async def test_gets_the_status_of_an_order(app, connect):
    async with connect(app.url, app.headers) as client:
        result = await client.call_tool("get_order_status", SHIPPED_ORDER)

    assert not result.is_error
    assert result.structured_content["status"] == "shipped"
    assert json.loads(result.content[0].text) == result.structured_content


async def test_searches_orders(anonymous_app):
    async with connect_http(anonymous_app.url) as client:
        result = await client.call_tool("search_orders", {})

    assert not result.is_error
    assert result.structured_content["orders"]


@pytest.mark.parametrize(("order_id", "code"), [("CMD-000000", "NOT_FOUND"), ("123", "INVALID_ARGUMENT")])
async def test_a_failed_call_is_a_structured_error(anonymous_app, connect, order_id, code):
    async with connect(anonymous_app.url) as client:
        result = await client.call_tool("get_order_status", {"order_id": order_id})

    assert result.is_error
    assert result.structured_content is None
    error = json.loads(result.content[0].text)
    assert (error["error"], error["retryable"]) == (code, False)
    assert error["hint"]


async def test_lists_and_reads_resources(app, connect):
    async with connect(app.url, app.headers) as client:
        resources = (await client.list_resources()).resources
        templates = (await client.list_resource_templates()).resource_templates
        [policy] = (await client.read_resource("policies://returns")).contents
        [order] = (await client.read_resource("orders://CMD-123456")).contents

    assert "policies://returns" in [str(resource.uri) for resource in resources]
    assert "orders://{order_id}" in [template.uri_template for template in templates]
    assert "return" in policy.text.lower()
    assert json.loads(order.text)["status"] == "shipped"


async def test_lists_and_gets_a_prompt(app, connect):
    async with connect(app.url, app.headers) as client:
        prompts = (await client.list_prompts()).prompts
        result = await client.get_prompt("order_support", SHIPPED_ORDER)

    assert "order_support" in [prompt.name for prompt in prompts]
    assert any("CMD-123456" in message.content.text for message in result.messages)


async def test_the_key_may_be_in_the_url(keyed_app, connect):
    async with connect(keyed_app.url, query=f"?code={keyed_app.key}") as client:
        result = await client.call_tool("get_order_status", SHIPPED_ORDER)

    assert result.structured_content["status"] == "shipped"


@pytest.mark.parametrize("headers", [{}, {"x-functions-key": "wrong"}])
async def test_cannot_connect_without_the_correct_key(keyed_app, connect, headers):
    expected_error = pytest.RaisesExc((MCPError, httpx2.HTTPStatusError))
    with pytest.RaisesGroup(expected_error, flatten_subgroups=True, allow_unwrapped=True):
        async with connect(keyed_app.url, headers) as client:
            await client.list_tools()
