"""HTTP itself, over a raw socket."""

import json
import socket
from http.client import HTTPResponse
from urllib.parse import urlsplit

import pytest

from tests.support import ROOT
from tests.support.server import serve


@pytest.fixture(scope="module")
def port():
    with serve(ROOT, "--dev") as server:
        yield urlsplit(server.url).port


@pytest.fixture
def client(port):
    with socket.create_connection(("127.0.0.1", port), timeout=10) as connected:
        yield connected


def build_body(request_id, padding=""):
    return json.dumps(
        {"jsonrpc": "2.0", "id": request_id, "method": "ping", "params": {"x": padding}}
    ).encode()


def build_headers(*headers, version="1.1"):
    lines = [f"POST /runtime/webhooks/mcp HTTP/{version}", "Host: localhost", "Accept: */*"]
    return "\r\n".join([*lines, "Content-Type: application/json", *headers, "", ""]).encode()


def build_ping(request_id, *headers, padding="", **options):
    return build_headers(
        f"Content-Length: {len(build_body(request_id, padding))}", *headers, **options
    ) + build_body(request_id, padding)


def read_response_id(client):
    response = HTTPResponse(client)
    response.begin()
    text = response.read().decode()
    if response.status != 200:
        return f"HTTP {response.status}"
    return json.loads(text.partition("data: ")[2])["id"]


def read_until_closed(client):
    return b"".join(iter(lambda: client.recv(65536), b""))


def test_a_connection_is_reused_however_its_requests_are_fragmented(client):
    client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for request_id, size in enumerate([1, 7, 4096]):
        request = build_ping(request_id)
        for start in range(0, len(request), size):
            client.sendall(request[start : start + size])
        assert read_response_id(client) == request_id
    client.sendall(build_ping(9, padding="x" * 3_000_000))
    assert read_response_id(client) == 9


def test_pipelined_requests_are_answered_in_order(client):
    client.sendall(
        b"".join(build_ping(request_id) for request_id in range(50)) + build_ping(50, "Connection: close")
    )
    lines = [line for line in read_until_closed(client).splitlines() if line.startswith(b"data: ")]
    assert [json.loads(line[6:])["id"] for line in lines] == list(range(51))


def test_a_chunked_body_with_a_trailer(client):
    chunks = b"".join(b"%x\r\n%b\r\n" % (len(part), part) for part in (build_body(1)[:9], build_body(1)[9:]))
    client.sendall(
        build_headers("Transfer-Encoding: chunked") + chunks + b"0\r\nOrigin: https://evil.example\r\n\r\n"
    )
    assert read_response_id(client) == 1
    client.sendall(build_ping(2))
    assert read_response_id(client) == 2


def test_100_continue_is_sent_unless_the_request_is_rejected(client):
    client.sendall(build_headers(f"Content-Length: {len(build_body(1))}", "Expect: 100-continue"))
    assert client.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
    client.sendall(build_body(1))
    assert read_response_id(client) == 1
    client.sendall(build_headers("Content-Length: 9000000", "Expect: 100-continue"))
    assert read_until_closed(client).startswith(b"HTTP/1.1 413")


def test_an_offer_of_http2_is_declined_and_the_request_served(client):
    for request_id in range(2):
        client.sendall(
            build_ping(
                request_id, "Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AA"
            )
        )
        assert read_response_id(client) == request_id


def test_the_rest_of_a_rejected_body_is_discarded(client):
    client.sendall(build_ping(1, padding="x" * 6_000_000))
    assert read_response_id(client) == "HTTP 413"
    client.sendall(build_ping(2))
    assert read_response_id(client) == 2


@pytest.mark.parametrize(
    ("raw_request", "status"),
    [
        (b"hello\r\n\r\n", b"400"),
        (build_headers("Content-Length: 1", "Transfer-Encoding: chunked"), b"400"),
        (b"CONNECT localhost:1 HTTP/1.1\r\n\r\n", b"400"),
        (build_ping(1, "Connection: close, Upgrade", "Upgrade: h2c"), b"400"),
        (build_headers()[:-2] + b"X: " + b"x" * (128 * 1024 - len(build_headers())), b"400"),
        (build_ping(1, version="1.0"), b"200"),
    ],
    ids=["not http", "two lengths", "connect", "upgrade and close", "oversized headers", "http 1.0"],
)
def test_invalid_and_http_1_0_requests_close_the_connection(client, raw_request, status):
    client.sendall(raw_request)
    assert read_until_closed(client).split()[1] == status
