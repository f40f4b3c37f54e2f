"""Clients that send too much, stall or half-close."""

import json
import socket
import threading
import time
from contextlib import contextmanager
from http.client import HTTPResponse

import azure.functions as func
import pytest

from tests.emulator.raw_client import encode_request, run_emulator
from toolcrib.emulator import connection, http, server
from toolcrib.emulator.app import index_app
from toolcrib.emulator.extension import Extension

pytestmark = pytest.mark.slow

RESULT_BYTES = 16_000_000
HEADER_LINES = (
    b"POST /runtime/webhooks/mcp HTTP/1.1\r\nHost: localhost\r\n"
    b"Accept: */*\r\nContent-Type: application/json\r\n"
)
CHUNKED_HEADERS = HEADER_LINES + b"Transfer-Encoding: chunked\r\n\r\n"


def build_request(body):
    return HEADER_LINES + b"Content-Length: %d\r\n\r\n%b" % (len(body), body.encode())


@contextmanager
def connect_to_host():
    app = func.FunctionApp()
    test_finished = threading.Event()

    @app.mcp_tool_trigger(arg_name="context", tool_name="export", description="")
    async def export(context):
        return "x" * RESULT_BYTES

    @app.mcp_tool_trigger(arg_name="context", tool_name="wait", description="")
    def wait(context):
        time.sleep(0.1)
        return "waited"

    @app.mcp_tool_trigger(arg_name="context", tool_name="block", description="")
    def block(context):
        test_finished.wait(30)
        return "unblocked"

    @app.mcp_tool_trigger(arg_name="context", tool_name="echo", description="")
    async def echo(context):
        return context

    with (
        run_emulator(Extension(index_app(app))) as http_client,
        socket.create_connection(("127.0.0.1", http_client.port), timeout=10) as client,
    ):
        try:
            yield client
        finally:
            test_finished.set()
        assert http_client.post(encode_request("ping")).status == 200


def read_response(client):
    with HTTPResponse(client) as response:
        response.begin()
        return response.status, response.read()


def send_repeatedly(client, data, total_bytes):
    for _ in range(total_bytes // len(data)):
        client.sendall(data)


@pytest.mark.parametrize(
    ("prefix", "filler"),
    [
        pytest.param(CHUNKED_HEADERS + b"0\r\nX: ", b"x", id="one trailer"),
        pytest.param(CHUNKED_HEADERS + b"0\r\n", b"X: y\r\n", id="many trailers"),
        pytest.param(CHUNKED_HEADERS + b"1;", b"x", id="chunk extension"),
        pytest.param(HEADER_LINES + b"X: ", b"x", id="one header"),
        pytest.param(HEADER_LINES, b"X: y\r\n", id="many headers"),
        pytest.param(b"GET /", b"x", id="request target"),
    ],
)
def test_80_mb_of_request_metadata_closes_the_connection(prefix, filler):
    with connect_to_host() as client:
        client.sendall(prefix)
        with pytest.raises(ConnectionError):
            send_repeatedly(client, filler * 65_536, 80_000_000)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(socket, "TCP_USER_TIMEOUT"), reason="the send timeout needs Linux")
def test_a_client_that_never_reads_is_disconnected(monkeypatch):
    monkeypatch.setattr(server, "SEND_TIMEOUT_SECONDS", 1)

    def send_until_reset(client):
        for _ in range(300):
            client.sendall(b"\r\n")
            time.sleep(0.1)

    with connect_to_host() as client:
        client.sendall(build_request(encode_request("tools/call", name="export")))
        with pytest.raises(ConnectionError):
            send_until_reset(client)


@pytest.mark.slow
def test_a_slow_reader_gets_the_whole_response(monkeypatch):
    monkeypatch.setattr(server, "SEND_TIMEOUT_SECONDS", 2)
    with connect_to_host() as client, HTTPResponse(client) as response:
        client.sendall(build_request(encode_request("tools/call", name="export")))
        response.begin()
        body = b""
        while chunk := response.read(500_000):
            body += chunk
            time.sleep(0.1)
    assert len(json.loads(body.partition(b"data: ")[2])["result"]["content"][0]["text"]) == RESULT_BYTES


def test_a_stalled_body_gets_408_and_the_connection_closes(monkeypatch):
    monkeypatch.setattr(http, "BODY_TIMEOUT_SECONDS", 0.2)
    with connect_to_host() as client:
        client.sendall(build_request(encode_request("ping"))[:-1])
        assert read_response(client)[0] == 408
        assert client.recv(1) == b""


def test_a_half_closed_client_gets_its_response():
    with connect_to_host() as client:
        client.sendall(build_request(encode_request("tools/call", name="wait", arguments={})))
        client.shutdown(socket.SHUT_WR)
        assert b"waited" in read_response(client)[1]


def test_bodies_in_flight_are_limited_and_released(monkeypatch):
    monkeypatch.setattr(http, "MAX_BYTES_IN_FLIGHT", 1000)
    with connect_to_host() as client:
        for padding, expected_status in [(700, 200), (1100, 503), (700, 200)]:
            client.sendall(build_request(encode_request("ping") + " " * padding))
            assert read_response(client)[0] == expected_status


def test_a_trailer_does_not_become_a_header():
    body = encode_request("tools/call", name="echo").encode()
    with connect_to_host() as client:
        client.sendall(CHUNKED_HEADERS + b"%x\r\n%b\r\n0\r\nX-Trailer: 1\r\n\r\n" % (len(body), body))
        _, payload = read_response(client)
    assert b"Transfer-Encoding" in payload
    assert b"x-trailer" not in payload


def test_too_many_pipelined_requests_close_the_connection():
    with connect_to_host() as client:
        pings = build_request(encode_request("ping")) * (connection.MAX_PIPELINED_REQUESTS + 1)
        client.sendall(build_request(encode_request("tools/call", name="block")) + pings)
        assert read_response(client)[0] == 400
        assert client.recv(1) == b""


def test_the_body_of_a_queued_request_is_not_buffered():
    requests = build_request(encode_request("ping")) * 95 + build_request(
        encode_request("tools/call", name="block")
    )
    with connect_to_host() as client:
        client.settimeout(1)
        with pytest.raises(TimeoutError):
            client.sendall(requests + build_request(" " * 16_000_000))


@pytest.mark.parametrize("sent", [b"", HEADER_LINES])
def test_a_connection_without_a_complete_header_block_is_closed(monkeypatch, sent):
    monkeypatch.setattr(server, "_KEEP_ALIVE_SECONDS", 0.3)
    with connect_to_host() as client:
        client.sendall(sent)
        assert client.recv(1) == b""


def test_the_idle_timeout_closes_a_connection_only_after_its_response(monkeypatch):
    monkeypatch.setattr(server, "_KEEP_ALIVE_SECONDS", 0.5)
    request = build_request(encode_request("ping"))
    with connect_to_host() as client:
        client.sendall(request[:-1])
        time.sleep(1.2)
        client.sendall(request[-1:])
        assert read_response(client)[0] == 200
        assert client.recv(1) == b""
