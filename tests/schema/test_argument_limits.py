"""Time and memory of validation. An exponential case fails by the test timeout."""

import json
import tracemalloc
from decimal import Decimal
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field, model_validator

from tests.support.probes import ArgumentProbe, serve_tool
from toolcrib import Caller
from toolcrib.functions import triggers

Positive = Annotated[int, Field(ge=1)]


class And(BaseModel):
    child: And | Or | Leaf
    all_of: Positive


class Or(BaseModel):
    child: And | Or | Leaf
    any_of: Positive


class Leaf(BaseModel):
    size: Positive


class Add(BaseModel):
    child: Add | Negate | Leaf
    kind: Literal["add"]


class Negate(BaseModel):
    child: Add | Negate | Leaf
    kind: Literal["negate"]


class Batch(BaseModel):
    sizes: list[Positive]


def nest_value(leaf, depth, fields):
    for _ in range(depth):
        leaf = {"child": leaf, **fields}
    return leaf


@pytest.mark.parametrize("depth", [2, 50])
@pytest.mark.parametrize(
    ("hint", "fields", "expected_type"),
    [(And | Or, {"any_of": "1"}, Or), (Add | Negate, {"kind": "negate"}, Negate)],
)
def test_a_recursive_union_is_validated_at_any_depth(hint, fields, expected_type, depth):
    tool = ArgumentProbe(hint)
    node = tool.send_valid(nest_value({"size": 7}, depth, fields))
    for _ in range(depth):
        assert type(node) is expected_type
        node = node.child
    assert node == Leaf(size=7)
    for size in (0, "many"):
        error = tool.send_invalid(nest_value({"size": size}, depth, fields))
        assert error["details"]["fields"] == ["value" + ".child" * depth + ".size"]


def test_validators_inside_a_recursive_union_still_run():
    class Branch(BaseModel):
        child: Branch | Leaf
        name: str

        @model_validator(mode="after")
        def check_name(self):
            if self.name == "bad":
                raise ValueError("the name is reserved")
            return self

    value = nest_value({"child": {"size": 1}, "name": "bad"}, 3, {"name": "good"})
    assert "the name is reserved" in ArgumentProbe(Branch).send_invalid(value)["message"]


def test_a_pattern_in_a_union_does_not_backtrack():
    words = Annotated[str, Field(pattern=r"^([a-zA-Z0-9]+ ?)*$")]
    ArgumentProbe(words | int).send_invalid("Please deliver the parcel to the loading dock tomorrow, thanks")


def measure_peak_bytes(client, value):
    tracemalloc.start()
    try:
        error = client.call("probe", value=value).error
        return tracemalloc.get_traced_memory()[1], error
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("hint", "build_value"),
    [
        (list[Positive], lambda size: [size] * 20_000),
        (Batch | None, lambda size: {"sizes": [size] * 20_000}),
        (dict[str, Positive], lambda size: dict.fromkeys(map(str, range(20_000)), size)),
    ],
)
def test_invalid_items_take_no_more_memory_than_valid_ones(hint, build_value):
    client = ArgumentProbe(hint, None).client
    client.call("probe", value=build_value(0))  # Loads the modules that report errors.
    valid_bytes, no_error = measure_peak_bytes(client, build_value(1))
    invalid_bytes, error = measure_peak_bytes(client, build_value(0))
    assert (no_error, error["error"]) == (None, "INVALID_ARGUMENT")
    assert invalid_bytes < 2 * valid_bytes


def test_a_short_list_reports_every_invalid_item():
    assert ArgumentProbe(list[Positive]).send_invalid([0, 1, 0])["details"]["fields"] == [
        "value[0]",
        "value[2]",
    ]


@pytest.mark.parametrize(("hint", "number"), [(Decimal, "1e999"), (Decimal, "1e-999"), (float, 1e300)])
def test_the_digits_that_exponents_add_are_limited_per_call(hint, number):
    tool = ArgumentProbe(list[hint])
    assert tool.send_valid([number] * 100) == [hint(number)] * 100
    assert "1,000,000 digits" in tool.send_invalid([number] * 5000)["message"]


def test_an_oversized_call_is_refused_before_parsing(monkeypatch):
    parsed_sizes = []
    monkeypatch.setattr(
        triggers, "from_json", lambda text: parsed_sizes.append(len(text)) or json.loads(text)
    )

    def probe(value: str) -> int:
        return len(value)

    # The role shows that the caller is still identified.
    client = serve_tool(probe, roles=["reader"])
    assert client.call("probe", value="a" * 5_000_000).error["error"] == "FORBIDDEN"
    reader = client.acting_as(Caller(kind="key", roles=frozenset({"reader"})))
    error = reader.call("probe", value="a" * 5_000_000).error
    assert (error["error"], parsed_sizes) == ("INVALID_ARGUMENT", [])
    assert "4 MB" in error["message"]
    assert reader.call("probe", value="字" * 1_300_000).data == {"result": 1_300_000}
