"""`toolcrib serve` in a process of its own, and a client that adds little time to it."""

import atexit
import json
import re
import secrets
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from functools import cache
from http.client import HTTPConnection, HTTPResponse
from importlib import import_module
from typing import Any
from urllib.parse import urlencode, urlsplit

from benchmarks.waits import create_temporary_directory

exit_stack = ExitStack()
"""Owns resources that are slow to start, so that several benchmarks can share them."""
atexit.register(exit_stack.close)

MCP_PATH = "/runtime/webhooks/mcp"
HEADERS = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}
APP = """
import azure.functions as func
from toolcrib import register
from {module} import suite

app = func.FunctionApp()
register(app, suite)
"""


class ServerClient:
    def __init__(self, link: str) -> None:
        """`link` is the approvals URL that `serve --dev` prints."""
        url = urlsplit(link)
        self.address, self._page = url.netloc, url.path
        self.connection = HTTPConnection(self.address, timeout=60)
        self._cookie = {"Cookie": self.send(f"{url.path}?{url.query}")[0].headers["Set-Cookie"].split(";")[0]}

    def send(
        self, path: str, body: str | None = None, headers: Mapping[str, str] | None = None
    ) -> tuple[HTTPResponse, bytes]:
        self.connection.request("POST" if body else "GET", path, body and body.encode(), headers or {})
        response = self.connection.getresponse()
        return response, response.read()

    def call_unchecked(self, tool: str, **arguments: object) -> Any:
        return parse_result(self.send(MCP_PATH, build_request(tool, **arguments), HEADERS)[1])

    def call(self, tool: str, **arguments: object) -> Any:
        result = self.call_unchecked(tool, **arguments)
        assert not result.get("isError"), result
        return result["structuredContent"]

    def wait_for_task(self, task_id: str) -> Any:
        deadline = time.monotonic() + 60
        while (task := self.call("get_task", task_id=task_id))["state"] != "succeeded":
            assert task["state"] in ("queued", "running"), task
            assert time.monotonic() < deadline, task
            time.sleep(0.002)
        return task["result"]

    def get_page(self, path: str = "") -> str:
        response, body = self.send(self._page + path, headers=self._cookie)
        assert response.status == 200, body
        return body.decode()

    def approve(self, approval_id: str) -> None:
        token = re.findall(r'name="csrf" value="(\w+)"', self.get_page(f"/{approval_id}"))[0]
        form = urlencode({"csrf": token, "answer": "approve"})
        response, body = self.send(f"{self._page}/{approval_id}", form, self._cookie)
        assert response.status == 303, body


def build_request(tool: str, **arguments: object) -> str:
    params = {"name": tool, "arguments": arguments}
    return json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params})


def parse_result(event: bytes) -> Any:
    return json.loads(event[event.index(b"{") :])["result"]


@contextmanager
def serve_suite(module: str = "benchmarks.waits.sample_tools", **settings: str) -> Iterator[ServerClient]:
    """Serve the `suite` of a module."""
    serve = import_module("tests.support.server").serve  # By name, because tests carry no types.
    # As with --dev, which would also replace the store that a wait has filled.
    development = {"TOOLCRIB_DEV": "1", "TOOLCRIB_DEV_SECRET": secrets.token_urlsafe(32)}
    with create_temporary_directory() as directory:
        (directory / "function_app.py").write_text(APP.format(module=module))
        (directory / "host.json").write_text('{"version": "2.0"}')
        with serve(directory, env=development | settings) as process:
            server = ServerClient(process.wait_for(r"http://\S+\?dev=\S+")[0])
            with closing(server.connection):
                yield server


def get_shared_client(module: str = "benchmarks.waits.sample_tools", **settings: str) -> ServerClient:
    """Like `serve_suite`, but started once, for benchmarks that store no state."""
    server = _start_once(module, **settings)
    server.connection.close()  # It may have been idle for too long. The next request opens another.
    return server


@cache
def _start_once(module: str, **settings: str) -> ServerClient:
    return exit_stack.enter_context(serve_suite(module, **settings))
