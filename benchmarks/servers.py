"""The servers that are compared, and how one is started."""

import os
import random
import re
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks import shop

ROOT = Path(__file__).resolve().parents[1]
START_SECONDS = 120


class BenchmarkError(Exception):
    """A server failed to start or returned an incorrect response, so its measurements are invalid."""


@dataclass(frozen=True)
class Server:
    name: str
    path: str
    arguments: str
    """Python's arguments, with `{port}`."""
    python: str = sys.executable
    settings: Mapping[str, str] = field(default_factory=dict)
    credentials: Mapping[str, str] = field(default_factory=dict)
    """Authentication headers to send with each request."""


TOOLCRIB = Server("toolcrib", "/runtime/webhooks/mcp", "-m toolcrib serve . --port {port}")
SDK = Server("MCPServer", "/mcp", "peer.py with_sdk {port}")
LOW_LEVEL = Server("Low-level Server", "/mcp", "peer.py with_low_level {port}")
FASTMCP = Server(
    "FastMCP",
    "/mcp",
    "peer.py with_fastmcp {port}",
    settings={
        "FASTMCP_CHECK_FOR_UPDATES": "off",
        "FASTMCP_SHOW_SERVER_BANNER": "false",
        "FASTMCP_TELEMETRY_MODE": "off",
        "FASTMCP_LOG_ENABLED": "false",
    },
)

FUNCTION_APP = """\
import catalog
from benchmarks.apps.{module} import build_app

app = build_app(catalog.TOOLS)
"""
PEER = """\
import importlib, sys
import catalog

importlib.import_module(f"benchmarks.apps.{sys.argv[1]}").serve(catalog.TOOLS, int(sys.argv[2]))
"""


@dataclass(frozen=True)
class RunningServer:
    port: int
    path: str
    credentials: Mapping[str, str]
    pid: int
    started: float
    """`time.perf_counter()` just before the process was created."""

    def read_rss_megabytes(self) -> float:
        """Return the resident set size of the process."""
        kibibytes = subprocess.check_output(["ps", "-o", "rss=", "-p", str(self.pid)], timeout=30)
        return int(kibibytes) * 1024 / 1e6


def write_app(directory: Path, tool_count: int, module: str = "with_toolcrib") -> Path:
    """Write an app of `tool_count` tools that every server can run. `module` builds its function app.

    More than 20 tools are copies of the shop's source under new names. Each copy has its own
    functions and models, so a server cannot reuse one tool's schema for its copy.
    """
    source = Path(shop.__file__).read_text(encoding="utf-8")
    tool_name = re.compile(rf"\b({'|'.join(tool.__name__ for tool in shop.TOOLS)})\b")
    modules = [f"shop{index}" for index in range(tool_count // len(shop.TOOLS))]
    files = {f"{module}.py": tool_name.sub(rf"\1_{module}", source) for module in modules[1:]}
    files["shop0.py"] = source
    files["catalog.py"] = f"import {', '.join(modules)}\nTOOLS = {'.TOOLS + '.join(modules)}.TOOLS"
    files["host.json"] = (ROOT / "host.json").read_text(encoding="utf-8")
    files["function_app.py"] = FUNCTION_APP.format(module=module)
    files["peer.py"] = PEER
    directory.mkdir()
    for name, text in files.items():
        (directory / name).write_text(text, encoding="utf-8")
    return directory


@contextmanager
def start_server(server: Server, directory: Path) -> Iterator[RunningServer]:
    """Run `server` on the app in `directory`, and yield once it accepts connections."""
    port = _find_free_port()
    command = [server.python, *server.arguments.format(port=port).split()]
    variables = build_environment() | dict(server.settings)
    log = directory / "server.log"
    with log.open("wb") as output:
        started = time.perf_counter()
        process = subprocess.Popen(command, cwd=directory, env=variables, stdout=output, stderr=output)
    try:
        while not _is_listening(port):
            if process.poll() is not None or time.perf_counter() - started > START_SECONDS:
                raise BenchmarkError("The process is not listening.")
            time.sleep(0.002)
        yield RunningServer(port, server.path, server.credentials, process.pid, started)
    except BenchmarkError as error:
        with log.open("rb") as log_file:
            log_file.seek(max(0, log.stat().st_size - 2000))
            log_tail = log_file.read().decode(errors="replace")
        raise BenchmarkError(f"{server.name}: {error}\nIts log ends:\n{log_tail}") from None
    finally:
        process.kill()
        process.wait()


def build_environment() -> dict[str, str]:
    """Return `os.environ` without the variables that change server defaults or disable bytecode caching."""
    excluded_prefixes = ("TOOLCRIB_", "OTEL_", "FASTMCP_", "PYTHONDONTWRITEBYTECODE")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(excluded_prefixes)}
    return inherited | {"PYTHONPATH": str(ROOT)}


def _find_free_port() -> int:
    """Avoid the ephemeral range, where another process could take the port while the server starts."""
    for port in random.sample(range(20_000, 30_000), 20):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise BenchmarkError("No free port was found.")


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
