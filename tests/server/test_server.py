"""The Server on its own, and its lifespan."""

import asyncio
import inspect
import logging
import subprocess
from contextlib import asynccontextmanager
from typing import Annotated

import azure.functions as func
import pytest

import toolcrib
from tests.support import build_python_command
from toolcrib import CallContext, DefinitionError, Injected, Server, Suite, ToolOptions, register
from toolcrib.config.settings import Settings
from toolcrib.testing import Client


def get_pool(server: Server) -> object:
    return server.state


@pytest.fixture
def suite():
    suite = Suite("shop")

    @suite.tool(effect="read", title="Pool")
    def read_pool(pool: Annotated[object, Injected(get_pool)]) -> str:
        """Return the pool."""
        return str(pool)

    @suite.tool(effect="write", background=True)
    async def export(pool: Annotated[object, Injected(get_pool)]) -> str:
        """Export through the pool."""
        return str(pool)

    @suite.resource("shop://orders/{order_id}")
    async def order(order_id: str) -> str:
        """An order."""
        return f"order {order_id}"

    @suite.prompt()
    async def greet(name: str, context: CallContext) -> str:
        """A greeting."""
        return f"{context.tool_name} {name}"

    return suite


class Lifespan:
    def __init__(self, failure_count=0):
        self.events = []
        self.failure_count = failure_count

    @asynccontextmanager
    async def __call__(self, server):
        await asyncio.sleep(0.01)
        if self.failure_count:
            self.failure_count -= 1
            raise ConnectionError("The database is down.")
        self.events.append("open")
        yield "pool"
        self.events.append("close")


def test_a_server_lists_and_calls_without_a_function_app(suite, tmp_path):
    lifespan = Lifespan()

    async def use_server():
        async with Server(
            suite, lifespan=lifespan, settings=Settings(state=str(tmp_path / "s.db"))
        ) as server:
            assert (await server.call_tool("read_pool")).data == {"result": "pool"}
            assert (await server.call_tool("read_pool", {"x": 1})).error_code == "INVALID_ARGUMENT"
            assert (await server.read_resource("shop://orders/7")).text == "order 7"
            assert (await server.get_prompt("greet", {"name": "Ada"})).text == "greet Ada"
            with pytest.raises(LookupError, match="Did you mean 'read_pool'"):
                await server.call_tool("read_pol")
            return server

    server = asyncio.run(use_server())

    assert lifespan.events == ["open", "close"]
    assert [entry["uriTemplate"] for entry in server.list_resources()] == ["shop://orders/{order_id}"]
    assert [entry["name"] for entry in server.list_prompts()] == ["greet"]


def test_the_extension_lists_what_the_server_does_except_titles_and_annotations(suite):
    client = Client(suite)
    entries = {entry["name"]: entry for entry in client.server.list_tools()}

    assert entries["read_pool"].pop("title") == "Pool"
    read_only = {name: entry.pop("annotations")["readOnlyHint"] for name, entry in entries.items()}
    assert read_only == {"read_pool": True, "export": False, "get_task": True}
    assert entries == client.tools()


def test_register_returns_one_server_for_an_app(suite):
    app = func.FunctionApp()
    server = register(app, suite)

    assert isinstance(server, Server)
    assert register(app, Suite("empty")) is server


def test_registration_changes_no_definition(suite):
    before = [dict(vars(definition)) for definition in suite.definitions]
    Client(suite).call("read_pool")

    assert [vars(definition) for definition in suite.definitions] == before


def test_the_lifespan_starts_once_with_the_first_of_several_calls(suite):
    lifespan, app = Lifespan(), func.FunctionApp()
    register(app, suite, lifespan=lifespan)

    with Client(app) as client:
        client.tools()
        assert lifespan.events == []

        async def call_concurrently():
            return await asyncio.gather(*(client.server.call_tool("read_pool") for _ in range(10)))

        assert {result.text for result in client.run(call_concurrently())} == {"pool"}
        assert lifespan.events == ["open"]
    assert lifespan.events == ["open", "close"]


def test_a_failed_lifespan_is_entered_again_by_the_next_call(suite, caplog):
    client = Client(suite, lifespan=Lifespan(failure_count=1))

    failed = client.call("read_pool")

    assert failed.error_code == "UNAVAILABLE"
    assert "database" not in failed.text
    assert "The database is down." in caplog.text
    assert client.call("read_pool").text == "pool"


def test_a_task_waits_for_the_lifespan_of_its_worker(suite):
    submitter, worker = Client(suite), Client(suite, lifespan=Lifespan(failure_count=1))
    worker.server.store, worker.server.queues = submitter.server.store, submitter.server.queues
    task_id = submitter.call("export").data["task_id"]

    worker.finish()
    worker.advance(300)
    worker.finish()

    assert submitter.call("get_task", task_id=task_id).data["result"] == {"result": "pool"}


def test_the_lifespan_ends_after_a_write_that_outlived_its_call():
    suite, lifespan = Suite("slow"), Lifespan()

    @suite.tool(effect="write", timeout=0.3)
    async def pay() -> None:
        """Pay slowly."""
        await asyncio.sleep(0.6)
        lifespan.events.append("paid")

    with Client(suite, lifespan=lifespan) as client:
        client.run(client.server.start())
        assert client.call("pay").error_code == "OUTCOME_UNKNOWN"
    assert lifespan.events == ["open", "paid", "close"]


def test_the_lifespan_ends_with_an_event_loop_that_is_never_told_to_close_it(suite, tmp_path):
    lifespan = Lifespan()
    server = Server(suite, lifespan=lifespan, settings=Settings(state=str(tmp_path / "state.db")))

    for _ in range(2):
        assert asyncio.run(server.call_tool("read_pool")).text == "pool"

    assert lifespan.events == ["open", "close"] * 2


def test_closing_waits_for_a_running_read_and_rejects_new_calls():
    suite, lifespan, may_return = Suite("slow"), Lifespan(), asyncio.Event()

    @suite.tool(effect="read")
    async def read(server: Server) -> str:
        """Read slowly."""
        lifespan.events.append("reading")
        await may_return.wait()
        return server.state

    async def close_during_read(server):
        reading = asyncio.create_task(server.call_tool("read"))
        while "reading" not in lifespan.events:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        closing = asyncio.create_task(server.close())
        await asyncio.sleep(0.05)
        assert (await server.call_tool("read")).error_code == "UNAVAILABLE"
        may_return.set()
        await closing
        return await reading

    client = Client(suite, lifespan=lifespan)

    assert client.run(close_during_read(client.server)).text == "pool"
    client.close()
    assert client.call("read").error_code == "UNAVAILABLE"
    assert lifespan.events == ["open", "reading", "close"]


def test_a_lifespan_may_call_tools(suite):
    async def warm_up(server):
        results = await asyncio.gather(server.call_tool("read_pool"), server.call_tool("read_pool"))
        yield [result.error_code for result in results]

    assert Client(suite, lifespan=warm_up).call("read_pool").text == "[None, None]"


async def take_server(server): ...


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"lifespan": take_server}, "lifespan= takes an @asynccontextmanager"),
        ({"lifespan": lambda: None}, "lifespan= takes an @asynccontextmanager"),
        ({"middleware": take_server}, "middleware= takes a list"),
        ({"middleware": [take_server]}, r"\(context, call_next\)"),
    ],
)
def test_a_malformed_hook_fails_at_registration(suite, options, expected):
    with pytest.raises(DefinitionError, match=expected):
        register(func.FunctionApp(), suite, **options)


def test_a_failing_audit_sink_does_not_fail_the_call(suite, tmp_path, caplog):
    records = []
    settings = Settings(state=str(tmp_path / "state.db"))
    server = Server(suite, settings=settings, audit_sinks=[lambda record: 1 / 0, records.append])

    with caplog.at_level(logging.INFO):
        assert not asyncio.run(server.call_tool("read_pool")).is_error

    assert [record.tool for record in records] == ["read_pool"]
    assert "An audit sink failed" in caplog.text


def test_an_apps_async_audit_sink_is_awaited(suite):
    app, tools = func.FunctionApp(), []

    async def save_record(record):
        await asyncio.sleep(0.01)
        tools.append(record.tool)

    register(app, suite).audit_sinks.append(save_record)
    with Client(app) as client:
        client.call("read_pool")

    assert tools == ["read_pool"]


@pytest.mark.slow
def test_imports_and_suites_change_nothing_in_the_process_and_the_server_needs_no_azure():
    program = """
import logging, os, sys
before = logging.getLogRecordFactory(), dict(os.environ), list(logging.root.handlers)
from toolcrib import Server, Suite
Suite("shop").tool(effect="read")(len)
assert before == (logging.getLogRecordFactory(), dict(os.environ), list(logging.root.handlers))
assert not [name for name in sys.modules if name.startswith("azure")]
"""
    finished = subprocess.run(build_python_command("-c", program), capture_output=True, text=True, timeout=60)

    assert finished.returncode == 0, finished.stderr


def test_every_public_name_is_listed_and_loads():
    assert set(toolcrib.__all__) <= set(dir(toolcrib))
    assert all(getattr(toolcrib, name) is not None for name in toolcrib.__all__)


def test_every_tool_option_is_an_explicit_and_documented_parameter():
    parameters = set(inspect.signature(Suite.tool).parameters) - {"self"}

    assert parameters == ToolOptions.__optional_keys__
    assert [name for name in parameters if f" {name}: " not in Suite.tool.__doc__] == []
