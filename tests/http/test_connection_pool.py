"""Who owns a connection, and when it is closed."""

import asyncio
import subprocess

import pytest

from tests.support import build_python_command
from tests.support.backend import respond, stall
from toolcrib import HttpClient, Suite
from toolcrib.config.settings import Settings
from toolcrib.http import transport
from toolcrib.protocol.transport import build_cli_transport
from toolcrib.server import Server

PROGRAM = """
import asyncio, sys, threading, toolcrib
from toolcrib.server import Server
from toolcrib.testing import Client

http, suite = toolcrib.HttpClient(sys.argv[1]), toolcrib.Suite("shop")

@suite.tool(effect="read")
async def fetch() -> int:
    "Fetch."
    return (await http.get()).status

server = Server(suite)
assert "aiohttp" not in sys.modules

async def call_tool():
    assert (await server.call_tool("fetch")).error is None
"""


def build_server(url, tmp_path):
    suite = Suite("shop")

    @suite.tool(effect="read")
    async def fetch() -> int:
        """Fetch."""
        return (await HttpClient(url).get()).status

    return Server(suite, settings=Settings(state=str(tmp_path / "state.db")))


def count_connections(backend):
    return len({request.client_port for request in backend.requests})


@pytest.mark.anyio
async def test_calls_share_connections_but_no_cookies_until_the_server_closes(backend, tmp_path):
    backend.on("*", respond(headers={"Set-Cookie": "user=ada"}))
    server = build_server(backend.url.replace("127.0.0.1", "localhost"), tmp_path)
    initial_tasks = asyncio.all_tasks()
    for expected_count in (1, 2):
        async with server:
            await server.call_tool("fetch")
            await server.call_tool("fetch")
        assert count_connections(backend) == expected_count
        assert asyncio.all_tasks() == initial_tasks
    assert not any("cookie" in request.headers for request in backend.requests)


@pytest.mark.anyio
async def test_a_session_closes_when_idle_but_not_during_a_request(backend, tmp_path, monkeypatch):
    monkeypatch.setattr(transport, "IDLE_TIMEOUT_SECONDS", 0.01)
    backend.on("*", stall(then=respond()))
    initial_tasks = asyncio.all_tasks()
    async with build_server(backend.url, tmp_path) as server:
        call = asyncio.ensure_future(server.call_tool("fetch"))
        await asyncio.to_thread(backend.wait_for, 1)
        await asyncio.sleep(0.1)
        backend.release()
        assert (await call).error is None
        await asyncio.gather(*asyncio.all_tasks() - initial_tasks)
        assert (await server.call_tool("fetch")).error is None
    assert (len(backend.requests), count_connections(backend)) == (2, 2)


def test_a_command_reuses_its_connection(backend):
    cli_transport = build_cli_transport(backend.url, {}, timeout_seconds=30)

    async def send_twice():
        await cli_transport.send_http("GET", {})
        await cli_transport.send_http("GET", {})

    asyncio.run(send_twice())
    assert (len(backend.requests), count_connections(backend)) == (2, 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "statements",
    [
        "asyncio.run(http.get()); asyncio.run(http.get())",
        "Client().run(http.get())",
        "loop = asyncio.new_event_loop(); loop.run_until_complete(http.get())",
        "loop = asyncio.new_event_loop(); loop.run_until_complete(http.get()); loop.close()",
        "asyncio.run(call_tool()); asyncio.run(call_tool())",
        "client = Client(suite); assert client.call('fetch').error is None",
        "loop = asyncio.new_event_loop(); threading.Thread(target=loop.run_forever, daemon=True).start();"
        "asyncio.run_coroutine_threadsafe(call_tool(), loop).result()",
    ],
)
def test_aiohttp_loads_on_first_use_and_the_process_exits_without_warnings(backend, tmp_path, statements):
    command = build_python_command("-c", PROGRAM + statements, backend.url)
    process = subprocess.run(command, capture_output=True, text=True, timeout=60, cwd=tmp_path)
    assert (process.returncode, process.stderr) == (0, "")
    assert backend.requests
