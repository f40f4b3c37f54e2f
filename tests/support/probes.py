"""Single-tool suites, built from a function or a type hint."""

import inspect

from toolcrib import Suite
from toolcrib.testing import Client

REQUIRED = inspect.Parameter.empty


def serve_tool(function, **options):
    suite = Suite("probe")
    suite.tool(**{"effect": "read", "name": "probe", "description": "A probe."} | options)(function)
    return Client(suite)


class ArgumentProbe:
    """A tool with one argument, `value`, that records the values it receives."""

    def __init__(self, hint, default=REQUIRED):
        self.received = []

        async def probe(value):
            self.received.append(value)

        probe.__annotations__ = {"value": hint, "return": None}
        probe.__defaults__ = None if default is REQUIRED else (default,)
        self.client = serve_tool(probe)

    @property
    def schema(self):
        return self.client.tools()["probe"]["inputSchema"]

    def send_valid(self, value):
        error = self.client.call("probe", value=value).error
        assert error is None, error
        return self.received.pop()

    def send_invalid(self, value):
        error = self.client.call("probe", value=value).error
        assert error is not None, f"the function received {self.received!r}"
        assert error["error"] == "INVALID_ARGUMENT"
        assert not self.received
        return error


def serve_result(hint, value):
    async def probe():
        return value

    probe.__annotations__ = {"return": hint}
    return serve_tool(probe)


def assert_portable(schema):
    assert isinstance(schema, dict)
    forbidden_keywords = {
        "anyOf",
        "allOf",
        "oneOf",
        "$ref",
        "$defs",
        "exclusiveMinimum",
        "exclusiveMaximum",
        "prefixItems",
    }
    assert not forbidden_keywords & schema.keys()
    assert isinstance(schema.get("type", ""), str)
    assert schema.get("type") != "array" or "items" in schema
    assert schema.get("additionalProperties") is not True
    values = [repr(value) for value in schema.get("enum", ())]
    assert len(set(values)) == len(values)
    assert not values or "One of" in schema["description"]
    children = [
        *schema.get("properties", {}).values(),
        schema.get("items"),
        schema.get("additionalProperties"),
    ]
    for child in children:
        if child is not None and child is not False:
            assert_portable(child)
