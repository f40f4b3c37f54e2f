import asyncio
import json
import threading
from dataclasses import replace

import azure.functions as func
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.emulator.raw_client import HEADERS, encode_request, read_event, run_emulator
from toolcrib.config.settings import MCP_PATH, Settings
from toolcrib.emulator import transports
from toolcrib.emulator.app import index_app
from toolcrib.emulator.errors import StartupError
from toolcrib.emulator.extension import Extension
from toolcrib.emulator.http import MAX_BODY_BYTES, RequestGuard
from toolcrib.emulator.server import ServerOptions
from toolcrib.protocol import jsonrpc
from toolcrib.protocol.errors import RpcError

KEY = "s3cret+/="
WITH_KEY = {"x-functions-key": KEY}
PING = encode_request("ping")


@pytest.fixture(scope="module")
def client():
    guard = RequestGuard(key=KEY, hosts=["MCP.example.com"], origins=["https://app.example.com/"])
    with run_emulator(Extension(index_app(func.FunctionApp())), guard) as client:
        yield client


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "127.0.0.1:1"}, 200),
        ({"Host": "[::1]:7071"}, 200),
        ({"Host": "mcp.example.com"}, 200),
        ({"Host": "other.example.com"}, 403),
        ({"Host": "localhost.example.com"}, 403),
        ({"Host": "localhost:1@example.com"}, 403),
        ({"Origin": "http://localhost:6274"}, 200),
        ({"Origin": "https://app.example.com"}, 200),
        ({"Origin": "https://mcp.example.com", "Host": "mcp.example.com"}, 200),
        ({"Origin": "http://app.example.com"}, 403),
        ({"Origin": "http://localhost.example.com"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_only_known_hosts_and_origins_are_allowed(client, headers, status):
    assert client.post(PING, {**WITH_KEY, **headers}).status == status


@pytest.mark.parametrize(
    ("headers", "suffix", "status"),
    [
        (WITH_KEY, "", 200),
        ({}, "?code=s3cret%2B%2F%3D", 200),
        ({}, "", 401),
        ({}, "?code=", 401),
        ({}, "?code=%ff", 401),
        ({"x-functions-key": KEY + "x"}, "", 401),
        ({"x-functions-key": "clé"}, "", 401),
        ({}, "/sse", 401),
        ({}, "/message?azmcpcs=a|b", 401),
    ],
)
def test_the_key_is_needed_on_every_mcp_path(client, headers, suffix, status):
    assert client.post(PING, headers, MCP_PATH + suffix).status == status


def test_another_path_names_the_endpoint(client):
    response = client.post(PING, WITH_KEY, "/mcp")
    assert response.status == 404
    assert MCP_PATH in response.text


def test_a_body_may_fill_the_limit(client):
    assert client.post(PING.ljust(MAX_BODY_BYTES), WITH_KEY).status == 200
    assert client.post(PING.ljust(MAX_BODY_BYTES + 1), WITH_KEY).status == 413


def test_a_large_body_is_rejected_before_it_is_sent(client):
    assert client.post(b"", {**WITH_KEY, "Content-Length": 10**10}).status == 413


def test_a_chunked_body_is_rejected_before_it_ends(client):
    chunk = b"%x\r\n%b\r\n" % (2**20, b" " * 2**20)
    headers = {**HEADERS, **WITH_KEY, "Transfer-Encoding": "chunked"}
    assert client.send("POST", MCP_PATH, headers, chunk * 5).status == 413


@pytest.mark.parametrize(
    "body", [b"\xff", b"{'a': 1}", PING[:-3] + "[" * 100_000], ids=["bytes", "quotes", "deep"]
)
def test_bad_json_gets_a_parse_error(client, body):
    response = client.post(body, WITH_KEY)
    assert (response.status, response.message["error"]["code"]) == (400, -32700)


@given(depth=st.integers(55, 70), text=st.text('[]{}"\\a'))
def test_depth_counts_only_brackets_outside_strings(depth, text):
    value = text
    for level in range(depth - 2):
        value = [text, value] if level % 2 else {text: value}
    body = encode_request("ping", value=value).encode()
    if depth <= jsonrpc.MAX_DEPTH:
        assert jsonrpc.parse_message(body).method == "ping"
    else:
        with pytest.raises(RpcError, match="nested"):
            jsonrpc.parse_message(body)


def test_a_stream_is_pinged_and_its_endpoint_includes_the_key(client, monkeypatch):
    monkeypatch.setattr(transports, "PING_SECONDS", 0.01)
    with client.stream(headers={**HEADERS, **WITH_KEY}) as stream:
        _, endpoint = read_event(stream)
        assert json.loads(read_event(stream)[1])["method"] == "ping"
        assert client.post(PING, path=f"{MCP_PATH}/{endpoint}").status == 202


@pytest.fixture
def blocking_tool():
    """Yield a client, and the `started`, `release` and `finished` events of the server's one tool."""
    app = func.FunctionApp()
    started, release, finished = (threading.Event() for _ in range(3))

    @app.mcp_tool_trigger(arg_name="context", tool_name="wait", description="")
    async def wait(context):
        started.set()
        await asyncio.to_thread(release.wait, 10)
        finished.set()

    with run_emulator(Extension(index_app(app))) as client:
        yield client, started, release, finished
        release.set()


def test_streams_and_their_pending_responses_are_bounded(blocking_tool, monkeypatch):
    client, *_ = blocking_tool
    monkeypatch.setattr(transports, "MAX_STREAMS", 1)
    monkeypatch.setattr(transports, "MAX_PENDING", 1)
    with client.stream() as first, client.stream() as second:
        assert (first.status, second.status) == (200, 429)
        path = f"{MCP_PATH}/{read_event(first)[1]}"
        assert [
            client.post(encode_request("tools/call", name="wait"), path=path).status for _ in range(2)
        ] == [202, 429]


def test_a_function_continues_after_its_client_disconnects(blocking_tool):
    client, started, release, finished = blocking_tool
    body = encode_request("tools/call", name="wait")
    connection = client.start("POST", MCP_PATH, {**HEADERS, "Content-Length": len(body)}, body)
    assert started.wait(10)
    connection.close()
    assert client.post(PING).status == 200
    release.set()
    assert finished.wait(10)


@pytest.mark.parametrize("exposure", [{"host": "0.0.0.0"}, {"host": ""}, {"allowed_hosts": ["example.com"]}])
def test_remote_access_needs_a_key_and_persistent_state(exposure):
    settings = Settings(environment={"TOOLCRIB_STATE": "state.db"})
    options = ServerOptions(key=KEY, **exposure)
    assert options.allows_remote_access
    options.check_remote_access(settings)
    with pytest.raises(StartupError, match="needs a key"):
        ServerOptions(**exposure).check_remote_access(settings)
    with pytest.raises(StartupError, match="needs TOOLCRIB_STATE"):
        options.check_remote_access(Settings())
    with pytest.raises(StartupError, match="loopback only"):
        options.check_remote_access(replace(settings, dev=True))


@pytest.mark.parametrize("host", ["127.0.0.1", "::1", "LocalHost"])
def test_loopback_needs_no_key_but_rejects_an_empty_one(host):
    assert not ServerOptions(host=host).allows_remote_access
    with pytest.raises(StartupError, match="empty"):
        ServerOptions(host=host, key="")
