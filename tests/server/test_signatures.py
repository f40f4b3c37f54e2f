"""The callables and annotations that authors write."""

import functools
import inspect
from typing import TYPE_CHECKING, Annotated

import azure.functions as func
import pytest
from mcp.server.mcpserver import Context

from toolcrib import Caller, DefinitionError, Injected, Suite, register
from toolcrib.testing import Client

if TYPE_CHECKING:
    from collections.abc import Iterator
    from sqlite3 import Connection

    from toolcrib import Records


def get_mailbox() -> str:
    return "inbox"


def connect() -> Iterator[Connection]:
    yield "connection"


type Mailbox = Annotated[str, Injected(get_mailbox)]
type SameMailbox = Mailbox
type Provided[T] = Annotated[T, Injected(get_mailbox)]
type Session = Annotated[Connection, Injected(connect)]
type Requester = Caller


def serve(function, **options):
    suite = Suite("mail")
    suite.tool(**{"effect": "read", "description": "Run."} | options)(function)
    return Client(suite)


def list_arguments(client):
    [tool] = client.tools().values()
    return list(tool["inputSchema"]["properties"])


def test_aliases_of_injected_types_are_resolved():
    async def run(a: Mailbox, b: SameMailbox, c: Provided[str], d: Session, caller: Requester) -> str:
        return f"{a} {b} {c} {d} {caller.kind}"

    client = serve(run)

    assert list_arguments(client) == []
    assert client.call("run").text == "inbox inbox inbox connection key"


def test_an_aliased_plain_value_on_a_write_must_declare_its_scope():
    async def run(mailbox: Provided[str]) -> None: ...

    with pytest.raises(DefinitionError, match="`mailbox` of run needs scope="):
        serve(run, effect="write")


async def run_with_deferred_hints(
    a: Annotated[Connection, Injected(connect)],
    records: Records,
    b: Connection = Injected(connect),  # noqa: B008
) -> str:
    return f"{a} {b} {await records.all()}"


# ruff: noqa: UP037
async def run_with_string_hints(
    a: "Annotated[Connection, Injected(connect)]",
    records: "Records",
    b: "Connection" = Injected(connect),  # noqa: B008
) -> str:
    return f"{a} {b} {await records.all()}"


@pytest.mark.parametrize("function", [run_with_deferred_hints, run_with_string_hints])
def test_an_injected_type_may_be_imported_under_type_checking(function):
    client = serve(function, name="run")

    assert list_arguments(client) == []
    assert client.call("run").text == "connection connection {}"


def test_the_type_of_an_argument_must_be_imported():
    async def run(connection: Connection) -> None: ...

    with pytest.raises(DefinitionError, match=r"`connection`.*outside `if TYPE_CHECKING`"):
        serve(run)


def greet(name: str, greeting: str) -> str:
    """Greet somebody."""
    return f"{greeting} {name}"


class Counted:
    def __init__(self, function):
        functools.update_wrapper(self, function)

    def __call__(self, *arguments, **keywords):
        return self.__wrapped__(*arguments, **keywords)


async def greet_async(name: str) -> str:
    return f"Hello {name}"


class Greeter:
    async def __call__(self, name: str) -> str:
        return f"Hello {name}"


def greet_with_signature(**arguments):
    return f"Hello {arguments['name']}"


greet_with_signature.__signature__ = inspect.Signature(
    [inspect.Parameter("name", inspect.Parameter.KEYWORD_ONLY, annotation=str)], return_annotation=str
)


@pytest.mark.parametrize(
    ("function", "expected_name"),
    [
        (functools.partial(greet, greeting="Hello"), "greet"),
        (Counted(greet_async), "greet_async"),
        (Greeter(), "Greeter"),
        (greet_with_signature, "greet_with_signature"),
    ],
)
def test_any_callable_with_a_signature_can_be_a_tool(function, expected_name):
    client = serve(function)

    assert list_arguments(client) == ["name"]
    assert client.call(expected_name, name="Ada").data == {"result": "Hello Ada"}


@pytest.mark.parametrize("hint", [Context, Context | None, func.Context, func.Out[str]])
def test_another_frameworks_context_names_our_equivalent(hint):
    async def run(ctx: hint) -> None: ...

    with pytest.raises(DefinitionError, match=r"`ctx` has the type .* CallContext"):
        serve(run)


@pytest.mark.parametrize("step", [1, -1])
def test_a_binding_decorator_names_our_equivalent(step):
    app, suite = func.FunctionApp(), Suite("files")

    def read_file(blob: str) -> str:
        """Read a file."""
        return blob

    def declare_and_register():
        function = read_file
        binding = app.blob_input(arg_name="blob", path="files/a", connection="Storage")
        for decorator in [binding, suite.tool(effect="read")][::step]:
            function = decorator(function)
        register(app, suite)

    with pytest.raises(DefinitionError, match=r"binding decorator.*Injected\(provider\)"):
        declare_and_register()


def test_the_test_client_refuses_a_name_that_register_would():
    with pytest.raises(DefinitionError, match="over 64 characters"):
        serve(greet_async, name="n" * 54)
