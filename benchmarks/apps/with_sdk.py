"""The official SDK's `MCPServer`, stateless and with JSON responses."""

from collections.abc import Callable, Iterable
from typing import Any

from mcp.server import MCPServer

from benchmarks.apps.uvicorn_host import run_uvicorn


def serve(tools: Iterable[Callable[..., Any]], port: int) -> None:
    server = MCPServer("bench", log_level=None)
    for tool in tools:
        server.tool()(tool)
    run_uvicorn(server.streamable_http_app(stateless_http=True, json_response=True), port)
