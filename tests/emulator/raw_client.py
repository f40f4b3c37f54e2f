"""The emulator on a real socket, in a thread of the test process, and a client that sends exact requests."""

import http.client
import json
import threading
from contextlib import closing, contextmanager
from types import SimpleNamespace

from toolcrib.config.settings import MCP_PATH, Settings
from toolcrib.emulator.http import RequestGuard
from toolcrib.emulator.server import HttpServer, Router, open_listener

HEADERS = {
    "Host": "localhost:7071",
    "Content-Type": "application/json",
    "Accept": "application/json, text/event-stream",
}


def encode_request(method, **params):
    return json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})


def read_event(response):
    """Return the name and data of the next server-sent event."""
    name, data, blank = (response.readline().decode() for _ in range(3))
    assert blank == "\n"
    return name.removeprefix("event: ").strip(), data.removeprefix("data: ").removesuffix("\n")


class RawClient:
    def __init__(self, port):
        self.port = port

    def start(self, method, path, headers, body=None):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=10)
        connection.putrequest(method, path, skip_host=True, skip_accept_encoding=True)
        for name, values in headers.items():
            for value in values if isinstance(values, list) else [values]:
                connection.putheader(name, value)
        connection.endheaders(body.encode() if isinstance(body, str) else body)
        return connection

    def send(self, method, path, headers, body=None):
        with closing(self.start(method, path, headers, body)) as connection:
            response = connection.getresponse()
            text = response.read().decode()
        message = None
        if text.startswith(("event: message\ndata: ", "{", '"')):
            message = json.loads(text.removeprefix("event: message\ndata: "))
        return SimpleNamespace(status=response.status, headers=response.headers, text=text, message=message)

    def post(self, body, headers=None, path=MCP_PATH):
        body = body.encode() if isinstance(body, str) else body
        return self.send("POST", path, {**HEADERS, "Content-Length": len(body), **(headers or {})}, body)

    @contextmanager
    def stream(self, path=MCP_PATH + "/sse", headers=HEADERS):
        with closing(self.start("GET", path, headers)) as connection, connection.getresponse() as response:
            yield response


@contextmanager
def run_emulator(extension, guard=None):
    server = HttpServer(Router(extension, guard or RequestGuard()), (), Settings())
    with open_listener("127.0.0.1", 0) as listener:
        thread = threading.Thread(target=server.run, args=[listener], daemon=True)
        client = RawClient(listener.getsockname()[1])
        thread.start()
        try:
            yield client
        finally:
            server.stop()
            thread.join(10)
            assert not thread.is_alive()
