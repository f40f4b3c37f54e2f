"""Sends requests to a running server, one at a time or as load, and checks every response."""

import json
import subprocess
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.servers import BenchmarkError, RunningServer

CONNECTIONS = 16
PROTOCOL = "2026-07-28"
SERIAL = "#####"
"""Placeholder for five digits that change with every call, to defeat caching."""


@dataclass(frozen=True)
class Call:
    tool: str
    arguments: dict[str, Any]
    expected: dict[str, Any]
    """Fields of the structured result."""


@dataclass(frozen=True)
class LoadResult:
    calls: int
    calls_per_second: float
    p99_ms: float


def call_once(server: RunningServer, call: Call) -> str:
    """Send one call and check its result. Return the response body, with SERIAL in place of the digits."""
    digits = "73519"
    headers, body = _build_request(server, "tools/call", name=call.tool, arguments=call.arguments)
    with _connect(server) as connection:
        connection.request("POST", server.path, body.replace(SERIAL, digits), headers)
        response = connection.getresponse().read().decode().replace(digits, SERIAL)
    result = _parse_result(response)
    if result.get("isError") or not call.expected.items() <= result.get("structuredContent", {}).items():
        raise BenchmarkError(f"{call.tool} at {server.path} returned: {response[:2000]}")
    return response


def time_listings(server: RunningServer, tool_count: int, repeats: int) -> list[float]:
    """Return the latency in milliseconds of each `tools/list`, which must list `tool_count` tools."""
    headers, body = _build_request(server, "tools/list")
    durations = []
    with _connect(server) as connection:
        for _ in range(repeats):
            started_at = time.perf_counter()
            connection.request("POST", server.path, body.encode(), headers)
            response = connection.getresponse().read()
            durations.append((time.perf_counter() - started_at) * 1000)
            listed = _parse_result(response.decode()).get("tools", [])
            complete = {tool["name"] for tool in listed if tool["inputSchema"].get("properties")}
            if len(complete) != tool_count:
                raise BenchmarkError(f"{server.path} listed {len(complete)} tools of {tool_count}.")
    return durations


def apply_load(server: RunningServer, call: Call, seconds: int, tokens: Sequence[str] = ()) -> LoadResult:
    """Repeat `call` for `seconds`. Each response must equal a verified one, except for its digits."""
    headers, body = _build_request(server, "tools/call", name=call.tool, arguments=call.arguments)
    with TemporaryDirectory() as directory:
        response_file, token_file = Path(directory, "response"), Path(directory, "tokens")
        response_file.write_bytes(call_once(server, call).encode())
        token_file.write_text("\n".join(tokens), encoding="ascii")
        command = [
            *["wrk", "--threads", "1", "--connections", str(CONNECTIONS), "--duration", f"{seconds}s"],
            *[part for name, value in headers.items() for part in ["--header", f"{name}: {value}"]],
            *["--timeout", "10s", "--script", str(Path(__file__).with_name("load.lua"))],
            f"http://127.0.0.1:{server.port}{server.path}",
            *["--", body, str(response_file), SERIAL, str(token_file)],
        ]
        process = subprocess.run(command, capture_output=True, text=True, timeout=seconds + 60)
    if process.returncode:
        raise BenchmarkError(f"wrk failed: {process.stdout}{process.stderr}")
    report = json.loads(process.stdout.splitlines()[-1])
    if report["incorrect"] or report["failed"] or not report["correct"]:
        raise BenchmarkError(f"{call.tool} at {server.path} failed under load:\n{process.stdout}")
    return LoadResult(report["correct"], report["correct"] / report["seconds"], report["p99_ms"])


def _connect(server: RunningServer) -> closing[HTTPConnection]:
    return closing(HTTPConnection("127.0.0.1", server.port, timeout=60))


def _build_request(server: RunningServer, method: str, **params: Any) -> tuple[dict[str, str], str]:
    """Return the headers and body, in the stateless form of protocol 2026-07-28 for every server."""
    headers = {
        "Content-Type": "application/json",
        "Accept": "application/json, text/event-stream",
        "MCP-Protocol-Version": PROTOCOL,
        "Mcp-Method": method,
        **server.credentials,
    }
    if params:
        headers["Mcp-Name"] = params["name"]
    params["_meta"] = {
        "io.modelcontextprotocol/protocolVersion": PROTOCOL,
        "io.modelcontextprotocol/clientInfo": {"name": "bench", "version": "1"},
        "io.modelcontextprotocol/clientCapabilities": {},
    }
    return headers, json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})


def _parse_result(response: str) -> dict[str, Any]:
    """The message is the whole body, or the data of one server-sent event."""
    try:
        return dict(json.loads(response[response.index("{") :])["result"])
    except ValueError, KeyError:
        raise BenchmarkError(f"The response has no result: {response[:2000]}") from None
