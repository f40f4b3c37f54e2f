"""Providers that yield are cleaned up, after the function has really ended."""

import asyncio
import sqlite3
import threading
from contextlib import asynccontextmanager, closing, contextmanager
from contextvars import ContextVar
from typing import Annotated

import pytest

from toolcrib import Injected, Suite, ToolError
from toolcrib.testing import Client


class Database:
    def __init__(self):
        self.events = []
        self.commit_error = None

    def open_session(self):
        self.events.append("open")
        try:
            yield self
        except Exception as error:
            self.events.append(f"rollback {type(error).__name__}")
        else:
            if self.commit_error:
                raise self.commit_error
            self.events.append("commit")

    async def open_async_session(self):
        with contextmanager(self.open_session)() as session:
            yield session


PROVIDER_FORMS = {
    "generator": lambda database: database.open_session,
    "async generator": lambda database: database.open_async_session,
    "contextmanager": lambda database: contextmanager(database.open_session),
    "asynccontextmanager": lambda database: asynccontextmanager(database.open_async_session),
}


@pytest.fixture
def database():
    return Database()


@pytest.fixture(params=PROVIDER_FORMS)
def session_type(request, database):
    return Annotated[Database, Injected(PROVIDER_FORMS[request.param](database))]


def serve(function, **options):
    suite = Suite("shop")
    suite.tool(**{"effect": "read", "name": "run", "description": "Run."} | options)(function)
    return Client(suite)


def test_a_provider_is_cleaned_up_after_success(database, session_type):
    def get_repository(session: session_type) -> object:
        return session

    async def run(session: session_type, repository: Annotated[object, Injected(get_repository)]) -> bool:
        session.events.append("run")
        return repository is session

    assert serve(run).call("run").data == {"result": True}
    assert database.events == ["open", "run", "commit"]


def test_a_provider_sees_an_error_and_cannot_suppress_it(database, session_type):
    def run(session: session_type) -> None:
        raise ToolError("NOT_FOUND", "No such order.")

    client = serve(run, effect="write")

    assert [client.call("run").error_code for _ in range(2)] == ["NOT_FOUND"] * 2
    assert database.events == ["open", "rollback ToolError"] * 2


def test_a_cancelled_function_is_rolled_back(database, session_type):
    async def run(session: session_type) -> None:
        await asyncio.Event().wait()

    client = serve(run, timeout=0.3)
    assert client.call("run").error_code == "TIMEOUT"
    client.finish()

    assert database.events == ["open", "rollback TimeoutError"]


@pytest.mark.parametrize(
    ("effect", "expected_code", "expected_end"),
    [
        ("read", "TIMEOUT", "rollback TimeoutError"),
        ("idempotent", "TIMEOUT", "commit"),
        ("write", "OUTCOME_UNKNOWN", "commit"),
    ],
)
def test_clean_up_waits_for_a_thread_that_outlives_its_call(
    database, session_type, effect, expected_code, expected_end
):
    may_return = threading.Event()

    def run(session: session_type) -> None:
        may_return.wait(30)
        session.events.append("returned")

    client = serve(run, effect=effect, timeout=0.5)
    try:
        assert client.call("run").error_code == expected_code
        assert database.events == ["open"]
    finally:
        may_return.set()
    client.finish()

    assert database.events == ["open", "returned", expected_end]


@pytest.mark.parametrize(
    "error", [ConnectionError(), KeyError(), ToolError("NOT_FOUND", "x", no_effect=True)]
)
def test_a_failed_commit_fails_a_read_and_leaves_a_write_unknown(database, session_type, error):
    async def run(session: session_type) -> None:
        session.events.append("run")

    database.commit_error = error
    assert serve(run).call("run").error_code in ("INTERNAL", "NOT_FOUND")

    client = serve(run, effect="write", errors={KeyError: "PRECONDITION_FAILED"})
    assert [client.call("run").error_code for _ in range(2)] == ["OUTCOME_UNKNOWN"] * 2
    assert database.events.count("run") == 2


def test_earlier_providers_are_cleaned_up_when_a_later_one_fails(database, session_type):
    def connect() -> object:
        raise ConnectionError

    async def run(session: session_type, other: Annotated[object, Injected(connect)]) -> None:
        session.events.append("run")

    client = serve(run, effect="write")

    assert [client.call("run").error_code for _ in range(2)] == ["INTERNAL"] * 2
    assert database.events == ["open", "rollback ConnectionError"] * 2


def test_each_check_and_retry_has_its_own_session(database, session_type):
    failures = [ToolError("UNAVAILABLE", "Deadlock.")]

    def check(session: session_type) -> None:
        session.events.append("check")

    async def run(session: session_type) -> None:
        if failures:
            raise failures.pop()

    assert serve(run, checks=[check]).call("run").error is None
    assert database.events == ["open", "check", "commit", "open", "rollback ToolError", "open", "commit"]


def test_a_plain_provider_shares_its_thread_with_a_plain_function(tmp_path):
    def connect():
        with closing(sqlite3.connect(tmp_path / "shop.db")) as connection, connection:
            connection.execute("CREATE TABLE IF NOT EXISTS orders (id)")
            yield connection

    def run(id: int, connection: Annotated[sqlite3.Connection, Injected(connect)]) -> int:
        connection.execute("INSERT INTO orders VALUES (?)", [id])
        return connection.execute("SELECT COUNT(*) FROM orders").fetchone()[0]

    client = serve(run, effect="write")

    assert [client.call("run", id=id).data["result"] for id in range(3)] == [1, 2, 3]


def test_a_scope_provider_that_yields_must_give_the_function_the_same_value():
    tenants = ["a", "a", "b", "c"]

    async def enter_tenant():
        yield tenants.pop(0)

    async def run(tenant: Annotated[str, Injected(enter_tenant, scope=True)]) -> str:
        return tenant

    client = serve(run, effect="write")

    assert client.call("run").text == "a"
    assert client.call("run").error_code == "PRECONDITION_FAILED"


async def await_cancelled_task():
    task = asyncio.create_task(asyncio.sleep(60))
    task.cancel()
    await task


async def exit_process():
    raise SystemExit("DATABASE_URL is not set.")


@pytest.mark.parametrize("fail", [await_cancelled_task, exit_process])
@pytest.mark.parametrize(("step", "expected_code"), [("set-up", "INTERNAL"), ("clean-up", "OUTCOME_UNKNOWN")])
def test_a_providers_base_exception_is_an_ordinary_failure(database, fail, step, expected_code):
    async def provide(session: Annotated[Database, Injected(database.open_session)]):
        if step == "set-up":
            await fail()
        yield
        await fail()

    async def run(value: Annotated[object, Injected(provide)]) -> None: ...

    client = serve(run, effect="write")

    assert [client.call("run").error_code for _ in range(2)] == [expected_code] * 2
    assert database.events[:2] == ["open", "rollback RuntimeError"]


def test_an_async_provider_takes_no_thread():
    barrier = asyncio.Barrier(100)

    async def provide():
        yield

    async def run(value: Annotated[object, Injected(provide)]) -> None:
        await barrier.wait()

    client = serve(run, timeout=10)

    async def call_concurrently():
        return await asyncio.gather(*(client.server.call_tool("run") for _ in range(barrier.parties)))

    assert {result.error_code for result in client.run(call_concurrently())} == {None}


def test_a_plain_function_sees_the_context_variables_of_every_yielding_provider():
    region, schema = ContextVar("region"), ContextVar("schema")

    def enter_region():
        with region.set("eu"):
            yield

    async def enter_schema():
        with schema.set("tenant_a"):
            yield

    def run(
        a: Annotated[object, Injected(enter_region)], b: Annotated[object, Injected(enter_schema)]
    ) -> str:
        return f"{region.get()} {schema.get()}"

    assert serve(run).call("run").text == "eu tenant_a"
