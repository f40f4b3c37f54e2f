import asyncio
import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.importers.upstream.scripted import build_tool, respond_with, respond_with_error, serve_upstream
from tests.support.backend import respond
from toolcrib.protocol.client import connect
from toolcrib.protocol.contract import Contract
from toolcrib.protocol.errors import McpClientError
from toolcrib.protocol.transport import EventStreamParser


@pytest.fixture
def upstream(tmp_path):
    with serve_upstream(tmp_path) as server:
        server.backend.on("DELETE /", respond(status=204))
        yield server


def run_session(url, operation):
    async def run():
        async with connect(url, {}, timeout_seconds=10) as client:
            return await operation(client)

    return asyncio.run(run())


def list_tools(url):
    return run_session(url, lambda client: client.list_all("tools"))


def build_page(cursor):
    return respond_with(result={"tools": [build_tool("get")], "nextCursor": cursor})


@given(st.sampled_from(["\n", "\r\n", "\r"]), st.lists(st.integers(0, 90)))
def test_event_parsing_is_independent_of_chunk_boundaries(newline, offsets):
    lines = ['\ufeffdata: {"id": 1,', 'data: "result": {"a": "é\u2028"}}', "", ": comment", ""]
    stream, parser = newline.join(lines).encode(), EventStreamParser()
    boundaries = sorted({0, *offsets, len(stream)})
    events = [data for start, end in pairwise(boundaries) for data in parser.feed(stream[start:end])]
    assert [json.loads(data) for data in events] == [{"id": 1, "result": {"a": "é\u2028"}}]


def test_every_page_is_read_and_the_session_is_closed(upstream):
    assert list_tools(upstream.backend.url) == upstream.tools
    last_request = upstream.backend.requests[-1]
    assert last_request.method == "DELETE"
    assert last_request.headers["mcp-session-id"] == "session-1"


@pytest.mark.parametrize(
    ("pages", "cause"),
    [
        ([build_page("a"), build_page("b"), build_page("a")], "Page 3 of tools/list repeats"),
        ([respond_with(result={"tools": [None]})], "not an object"),
        ([build_page("a"), respond_with_error(-32601, "No such method.")], "No such method"),
    ],
)
def test_an_incomplete_list_is_an_error(upstream, pages, cause):
    upstream.enqueue_handlers(*pages, method="tools/list")
    with pytest.raises(McpClientError, match=cause):
        list_tools(upstream.backend.url)


def test_a_server_without_tools_lists_none(upstream):
    upstream.enqueue_handlers(respond_with_error(-32601), method="tools/list")
    assert list_tools(upstream.backend.url) == []


def test_a_command_uses_the_proxy_of_the_environment(upstream, monkeypatch, tmp_path):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    with serve_upstream(tmp_path) as proxy:
        proxy.tools = [build_tool("proxied")]
        proxy.enqueue_handlers(respond_with(result={"protocolVersion": "2025-06-18"}), method="initialize")
        monkeypatch.setenv("http_proxy", proxy.backend.url)
        assert list_tools(upstream.backend.url) == proxy.tools
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert list_tools(upstream.backend.url) == upstream.tools


def test_a_long_number_has_the_same_digest_over_http_and_from_a_file(upstream, tmp_path):
    listing = b'{"tools":[{"name":"a","inputSchema":{"maximum":0.12345678901234567890123}}]}'

    def send_listing(request):
        respond(b'{"id":%d,"result":%s}' % (request.json()["id"], listing))(request)

    upstream.enqueue_handlers(send_listing, method="tools/list")
    (tmp_path / "tools.json").write_bytes(listing)
    live_contract = run_session(upstream.backend.url, Contract.read)
    assert live_contract.digest == Contract.load(tmp_path / "tools.json").digest
