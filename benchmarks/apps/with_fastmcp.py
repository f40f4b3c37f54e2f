"""FastMCP, stateless and with JSON responses. It leaves `$ref`s in schemas, which spares it work."""

from collections.abc import Callable, Iterable
from typing import Any

from fastmcp import FastMCP  # type: ignore[import-not-found, unused-ignore]

from benchmarks.apps.uvicorn_host import run_uvicorn


def serve(tools: Iterable[Callable[..., Any]], port: int) -> None:
    server = FastMCP("bench", dereference_schemas=False)
    for tool in tools:
        server.tool(tool)
    run_uvicorn(server.http_app(stateless_http=True, json_response=True), port)
