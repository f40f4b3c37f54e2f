import json
import socket
from typing import Literal

import azure.functions as func
import pytest

from toolcrib import DefinitionError, Suite, register


def get_text() -> str:
    """A valid definition."""


def omit_docstring() -> str: ...


def take_nullable(note: str | None) -> str:
    """Nullable."""


def take_untyped(note) -> str:
    """Untyped."""


def take_variadic(**notes: str) -> str:
    """Variadic."""


def take_socket(connection: socket.socket) -> str:
    """Opaque."""


def take_unresolved(note: Missing) -> str:  # noqa: F821
    """Unresolved."""


def return_bytes() -> bytes:
    """Binary."""


def yield_values():
    """Streaming."""
    yield


def get_by_id(id: str) -> str:
    """By id."""


def declare_tool(**options):
    return lambda suite: suite.tool(**{"effect": "read"} | options)


def declare_resource(uri):
    return lambda suite: suite.resource(uri)


@pytest.mark.parametrize(
    ("declare", "function", "expected_message"),
    [
        (declare_tool(), omit_docstring, "Add a docstring"),
        (declare_tool(), take_nullable, "Give it a default"),
        (declare_tool(), take_untyped, "Add one"),
        (declare_tool(), take_variadic, "Declare each argument"),
        (declare_tool(), take_socket, "Use a plain type"),
        (declare_tool(), take_unresolved, "Missing"),
        (declare_tool(), return_bytes, "Return an Image"),
        (declare_tool(), yield_values, "Return a value"),
        (declare_tool(effect="delete"), get_text, '"write"'),
        (declare_tool(name="orders.get"), get_text, "Pass name="),
        (declare_tool(name="x" * 60), get_text, "client_prefix="),
        (declare_tool(meta=[1]), get_text, "must be a dict"),
        (declare_tool(meta={"a": {"k": 1, "K": 2}}), get_text, "Rename one"),
        (declare_tool(meta={"a": object()}), get_text, "only JSON"),
        (declare_resource("docs/readme"), get_text, "absolute URI"),
        (declare_resource("db://find{?id}"), get_by_id, "?q={q}"),
        (declare_resource("db://{id}/{id}"), get_by_id, "once"),
        (declare_resource("db://{id"), get_by_id, "absolute URI"),
        (declare_resource("db://{other}"), get_text, "Add a parameter"),
        (declare_resource("db://b"), get_by_id, "Add {id} to the URI"),
        (lambda suite: suite.prompt(), take_nullable, "Give it a default"),
    ],
)
def test_an_invalid_declaration_names_the_function_and_the_fix(declare, function, expected_message):
    suite, app = Suite("s"), func.FunctionApp()
    suite.tool(effect="read", name="first")(get_text)
    declare(suite)(function)
    with pytest.raises(DefinitionError) as raised:
        register(app, suite)
    assert function.__name__ in str(raised.value)
    assert expected_message in str(raised.value)
    assert app.get_functions() == []


def test_names_that_differ_only_by_case_conflict_across_suites_and_calls():
    first_suite, second_suite, app = Suite("one"), Suite("two"), func.FunctionApp()
    first_suite.tool(effect="read", name="find")(get_text)
    second_suite.tool(effect="read", name="Find")(get_by_id)
    with pytest.raises(DefinitionError, match=r"get_by_id.*get_text"):
        register(app, first_suite, second_suite)
    register(app, first_suite)
    with pytest.raises(DefinitionError, match="ignoring case"):
        register(app, second_suite)


def test_a_name_conflict_with_a_native_trigger_is_detected():
    suite, app = Suite("s"), func.FunctionApp()
    suite.tool(effect="read")(get_text)

    @app.mcp_tool_trigger(arg_name="context", tool_name="GET_TEXT", description="A native trigger.")
    def native_trigger(context): ...

    with pytest.raises(DefinitionError, match="'native_trigger'"):
        register(app, suite)


def test_templates_that_match_the_same_uris_conflict():
    def get_by_key(key: str) -> str:
        """By key."""

    suite = Suite("s")
    suite.resource("db://{id}")(get_by_id)
    suite.resource("DB://{key}")(get_by_key)
    with pytest.raises(DefinitionError, match="Its URI is also"):
        register(func.FunctionApp(), suite)


def test_the_binding_carries_properties_and_both_schemas():
    suite, app = Suite("s"), func.FunctionApp()

    @suite.tool(effect="read", name="host", meta={"ui": {"a": 1}})
    def pick(sizes: list[Literal["s", "m"]], level: Literal[1, 2] = 1) -> int:
        """Pick."""
        return level

    register(app, suite)
    (function,) = app.get_functions()
    fields = function.get_trigger().get_dict_repr()
    sizes, level = json.loads(fields["toolProperties"])
    assert sizes["isRequired"] is True
    assert sizes["isArray"] is True
    assert sizes["enumValues"] == ["s", "m"]
    assert level["isRequired"] is False
    assert level["propertyType"] == "integer"
    assert "enumValues" not in level
    assert json.loads(fields["inputSchema"])["required"] == ["sizes"]
    assert json.loads(fields["outputSchema"])["properties"] == {"result": {"type": "integer"}}
    assert json.loads(fields["metadata"])["ui"] == {"a": 1}
    assert fields["useWorkerInputSchema"] is fields["useResultSchema"] is True
    assert function.get_function_name() == "tool_host"
    assert pick(["s"], 2) == 2
