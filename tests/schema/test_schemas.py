from __future__ import annotations

from datetime import date, datetime
from decimal import Decimal
from enum import Enum
from typing import Annotated, Any, Literal
from uuid import UUID

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator
from pydantic import AwareDatetime, BaseModel, Field, TypeAdapter, create_model

from tests.support.probes import ArgumentProbe, assert_portable, serve_result, serve_tool
from toolcrib.definitions import docstrings


class Color(Enum):
    RED = "red"
    CRIMSON = "red"  # noqa: PIE796
    BLUE = "blue"


class Tree(BaseModel):
    label: str
    note: str | None
    children: list[Tree] = []


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: Annotated[int, Field(gt=0, le=9)]


class Dog(BaseModel):
    kind: Literal["dog"]
    lives: str
    good: bool = True


def get_published_schema(hint, *default):
    return ArgumentProbe(hint, *default).schema["properties"]["value"]


@pytest.mark.parametrize(
    ("hint", "expected"),
    [
        (Annotated[int, Field(gt=0, lt=10)], {"type": "integer", "minimum": 1, "maximum": 9}),
        (
            Annotated[float, Field(gt=0)],
            {"type": "number", "minimum": 0, "description": "A number, greater than 0."},
        ),
        (Color, {"type": "string", "enum": ["red", "blue"], "description": 'One of: "red", "blue".'}),
        (date, {"type": "string", "format": "date"}),
        (list, {"type": "array", "items": {}}),
        (dict[str, Any], {"type": "object"}),
        (Annotated[str, Field(pattern=r"^\d+$")], {"type": "string", "pattern": r"^\d+$"}),
        (
            Annotated[str, Field(pattern=r"^\p{L}+$")],
            {"type": "string", "description": r"Text, matching ^\p{L}+$."},
        ),
    ],
)
def test_published_forms(hint, expected):
    assert get_published_schema(hint) == expected


def test_an_optional_type_is_published_without_null_and_with_its_default():
    assert get_published_schema(int | None, None) == {"type": "integer"}
    assert get_published_schema(int | None, 5) == {
        "type": "integer",
        "default": 5,
        "description": "May be null.",
    }
    assert get_published_schema(date, date(2026, 1, 2))["default"] == "2026-01-02"


def test_a_decimals_rules_are_in_its_description():
    schema = get_published_schema(Annotated[Decimal, Field(gt=0, decimal_places=2)])
    assert schema["type"] == "string"
    assert "greater than 0, at most 2 decimal places" in schema["description"]


def test_a_tagged_union_is_one_object():
    schema = get_published_schema(Cat | Dog)
    assert schema["properties"]["kind"]["enum"] == ["cat", "dog"]
    assert schema["required"] == ["kind", "lives"]


def test_the_type_cache_distinguishes_hints_that_compare_equal():
    assert get_published_schema(Literal[1])["enum"] == [1]
    assert get_published_schema(Literal[True])["type"] == "boolean"
    assert get_published_schema(Annotated[str, Field(pattern="a")])["pattern"] == "a"
    assert get_published_schema(Annotated[str, Field(pattern="b")])["pattern"] == "b"


def test_only_an_aware_datetime_result_has_the_date_time_format():
    def get_result_schema(hint):
        return serve_result(hint, None).tools()["probe"]["outputSchema"]["properties"]["result"]

    assert "format" not in get_result_schema(datetime)
    assert get_result_schema(AwareDatetime)["format"] == "date-time"


def test_inlining_is_bounded_for_an_exponentially_large_schema():
    model = create_model("Leaf", x=(int, ...))
    for level in range(25):
        model = create_model(f"Level{level}", a=(model, ...), b=(model, ...))
    assert len(str(get_published_schema(model))) < 200_000


def test_postponed_annotations_may_name_local_classes():
    from toolcrib import Suite
    from toolcrib.testing import Client

    suite = Suite("s")

    class Local(BaseModel):
        n: int

    @suite.tool(effect="read")
    def echo(value: Local) -> Local:
        """Echo."""
        return value

    assert Client(suite).call("echo", value={"n": 1}).data == {"n": 1}


@pytest.mark.parametrize(
    "section",
    [
        "Args:\n    a (int): The first,\n        continued.\n    b: The second.",
        "Parameters\n----------\na : int\n    The first,\n    continued.\nb\n    The second.",
        ":param int a: The first,\n    continued.\n:param b: The second.\n:type b: str",
    ],
)
def test_docstring_styles(section):
    text, descriptions = docstrings.parse_docstring(f"Do it.\n\n{section}\n\nUse it often.")
    assert descriptions == {"a": "The first, continued.", "b": "The second."}
    assert text.split() == ["Do", "it.", "Use", "it", "often."]


def test_a_docstring_describes_parameters_without_their_own_description():
    def probe(a: int, b: Annotated[int, Field(description="Own.")]):
        """Add.

        Args:
            a: From the docstring.
            b: Unused.
        """

    fields = serve_tool(probe).tools()["probe"]["inputSchema"]["properties"]
    assert [field["description"] for field in fields.values()] == ["From the docstring.", "Own."]


TEXT = st.text(max_size=6) | st.sampled_from(["", "null", "1", "true", "{}", "[1]"])
TREES = st.recursive(
    st.builds(Tree, label=TEXT, note=st.none() | TEXT, children=st.just([])),
    lambda trees: st.builds(Tree, label=TEXT, note=st.none(), children=st.lists(trees, max_size=2)),
    max_leaves=4,
)
LEAVES = [
    (int, st.integers()),
    (float, st.floats(allow_nan=False, allow_infinity=False)),
    (bool, st.booleans()),
    (str, TEXT),
    (date, st.dates()),
    (datetime, st.datetimes().map(lambda value: value.replace(fold=0))),
    (UUID, st.uuids()),
    (Decimal, st.decimals(-(10**20), 10**20, places=10)),
    (Color, st.sampled_from(Color)),
    (Literal["a", 1, True], st.sampled_from(["a", 1])),
    (Annotated[int, Field(gt=3)], st.integers(min_value=4)),
    (int | str, st.integers() | TEXT),
    (bool | float | list[str], st.booleans() | st.just(0.5) | st.lists(TEXT, max_size=2)),
    (Tree, TREES),
    (Cat | Dog, st.builds(Cat, kind=st.just("cat"), lives=st.just(9)) | st.builds(Dog, lives=TEXT)),
]


def build_container_strategy(inner):
    def build_model(pair):
        box_model = create_model("Box", item=(pair[0], ...), maybe=(pair[0] | None, ...), n=(int, 3))
        return box_model, st.builds(box_model, item=pair[1], maybe=st.none() | pair[1])

    return st.one_of(
        inner.map(lambda p: (list[p[0]], st.lists(p[1], max_size=2))),
        inner.map(lambda p: (list[p[0] | None], st.lists(st.none() | p[1], max_size=2))),
        inner.map(lambda p: (dict[str, p[0]], st.dictionaries(TEXT, p[1], max_size=2))),
        inner.map(lambda p: (tuple[p[0], int], st.tuples(p[1], st.integers()))),
        inner.map(build_model),
    )


TYPES = st.recursive(st.sampled_from(LEAVES), build_container_strategy, max_leaves=3)
JSON = st.recursive(
    st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXT,
    lambda values: (
        st.lists(st.none() | values, max_size=3)
        | st.dictionaries(st.sampled_from(["item", "kind", "lives", "label", "x"]), st.none() | values)
    ),
    max_leaves=6,
)


@settings(max_examples=200)
@given(TYPES, st.data())
def test_a_valid_value_matches_the_published_schemas_and_is_received_unchanged(pair, data):
    hint, value = pair[0], data.draw(pair[1])
    raw_value = TypeAdapter(hint).dump_python(value, mode="json")
    argument_probe, result_client = ArgumentProbe(hint), serve_result(hint, value)
    output = result_client.tools()["probe"]["outputSchema"]
    for schema, instance in [
        (argument_probe.schema, {"value": raw_value}),
        (output, result_client.call("probe").data),
    ]:
        Draft202012Validator.check_schema(schema)
        assert_portable(schema)
        assert schema["type"] == "object"
        assert "properties" in schema
        Draft202012Validator(schema).validate(instance)
    assert repr(argument_probe.send_valid(raw_value)) == repr(value)


@settings(max_examples=200)
@given(TYPES, JSON)
def test_any_argument_gives_a_result_or_a_structured_error(pair, sent):
    argument_probe = ArgumentProbe(pair[0])
    error = argument_probe.client.call("probe", value=sent).error
    if error is None:
        assert len(argument_probe.received) == 1
    else:
        assert (error["error"], argument_probe.received) == ("INVALID_ARGUMENT", [])
