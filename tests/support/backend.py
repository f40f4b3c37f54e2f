"""A scripted HTTP server on loopback. It responds, throttles, stalls, resets or sends invalid HTTP.

with Backend() as backend:
    backend.on("GET /orders/1", throttle(2), respond({"id": 1}))  # In order; the last one repeats.
    ...
    assert backend.requests[0].headers["authorization"] == "Bearer token"

A step is any function of a `ReceivedRequest`, such as `lambda request: respond(...)(request)`.
"""

import json
import socket
import struct
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs

WAIT_TIMEOUT_SECONDS = 30


class ReceivedRequest:
    def __init__(self, handler):
        self.handler = handler
        self.method = handler.command
        self.target = handler.requestline.split()[1]
        self.path, _, query = self.target.partition("?")
        self.query = parse_qs(query, keep_blank_values=True)
        self.headers = {name.lower(): value for name, value in handler.headers.items()}
        self.body = handler.rfile.read(int(self.headers.get("content-length", 0)))
        self.client_port = handler.client_address[1]

    def json(self):
        return json.loads(self.body)


def respond(body=b"", status=200, headers=None):
    """Return a step that sends `body`: bytes and text unchanged, and anything else as JSON."""
    headers = dict(headers or {})
    if not isinstance(body, bytes | str):
        body = json.dumps(body)
        headers.setdefault("Content-Type", "application/json")
    body = body.encode() if isinstance(body, str) else body

    def step(request):
        lines = [f"HTTP/1.1 {status} Scripted", f"Content-Length: {len(body)}"]
        lines += [f"{name}: {value}" for name, value in headers.items()]
        head = "\r\n".join([*lines, "", ""]).encode()
        request.handler.wfile.write(head if request.method == "HEAD" else head + body)

    return step


def throttle(retry_after=1, status=429):
    return respond(status=status, headers={"Retry-After": retry_after})


def send_invalid_http(data=b"\x00\xff this is not HTTP\r\n\r\n"):
    """Return a step that sends exactly `data`, then closes the connection."""

    def step(request):
        request.handler.wfile.write(data)
        request.handler.close_connection = True

    return step


close_connection = send_invalid_http(b"")


def reset_connection(request):
    connection = request.handler.connection
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    connection.close()
    request.handler.close_connection = True


def stall(then=close_connection):
    """Return a step that blocks until `backend.release()`, or until the back end is closed."""

    def step(request):
        request.handler.server.released.wait(WAIT_TIMEOUT_SECONDS)
        then(request)

    return step


@contextmanager
def reserve_unreachable_url():
    """Yield the URL of a bound port that refuses connections."""
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{bound_socket.getsockname()[1]}"


class Backend(ThreadingHTTPServer):
    """`steps` handle the requests that match no route. By default those get a 404."""

    request_queue_size = 256

    def __init__(self, *steps):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self.released = threading.Event()
        self._condition = threading.Condition()
        self._routes = {"*": list(steps) or [respond(status=404)]}

    def on(self, route, *steps):
        """`route` is "METHOD /path", "/path" or "*". The path is as sent, without its query."""
        with self._condition:
            self._routes[route] = list(steps)

    def release(self):
        self.released.set()

    def wait_for(self, count):
        with self._condition:
            assert self._condition.wait_for(lambda: len(self.requests) >= count, WAIT_TIMEOUT_SECONDS)

    def pop_step(self, request):
        with self._condition:
            self.requests.append(request)
            self._condition.notify_all()
            routes = (f"{request.method} {request.path}", request.path, "*")
            steps = next(self._routes[route] for route in routes if route in self._routes)
            return steps.pop(0) if len(steps) > 1 else steps[0]

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.release()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def __getattr__(self, name):
        if not name.startswith("do_"):
            raise AttributeError(name)
        return self._serve

    def _serve(self):
        request = ReceivedRequest(self)
        self.server.pop_step(request)(request)

    def handle(self):
        with suppress(ConnectionError):  # Many tests make the client disconnect.
            super().handle()

    def log_message(self, *_):
        pass
