"""Results whose validation would outlast the suite's timeout if it took exponential time."""

import re
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

from tests.support.probes import serve_result


class Sum(BaseModel):
    operand: Sum | Product | None
    kind: Literal["sum"]


class Product(BaseModel):
    operand: Sum | Product | None
    kind: Literal["product"]
    scale_factor: int = Field(default=1, alias="scaleFactor")


def build_expression(depth, **innermost):
    value = {"operand": None, "kind": "product", "scale_factor": 2} | innermost
    for _ in range(depth):
        value = {"operand": value, "kind": "product", "scale_factor": 2}
    return value


def test_a_deep_recursive_union_is_sent():
    data = serve_result(Product, build_expression(40)).call("probe").data
    assert repr(data) == repr(build_expression(40)).replace("scale_factor", "scaleFactor")


def test_a_deep_recursive_union_with_an_invalid_leaf_is_refused():
    result = serve_result(Product, build_expression(40, kind="other")).call("probe")
    assert result.error["error"] == "INVALID_TOOL_RESULT"


def test_a_deep_recursive_union_of_unvalidated_instances_is_refused():
    value = Product.model_construct(operand=None, kind="product", scale_factor=1)
    value.kind = "other"
    for _ in range(12):
        value = Product.model_construct(operand=value, kind="product", scale_factor=1)
    assert serve_result(Product, value).call("probe").error["error"] == "INVALID_TOOL_RESULT"


@pytest.mark.parametrize("pattern", [r"^(\w+ ?)*$", r"^(?!x)(\w+ ?)*$", r"^(?!x)(\w|\w\w| )*$"])
@pytest.mark.parametrize("is_compiled", [True, False])
def test_a_backtracking_pattern_is_bounded(pattern, is_compiled):
    class Names(BaseModel, regex_engine="rust-regex" if is_compiled else "python-re"):
        names: list[Annotated[str, Field(pattern=re.compile(pattern) if is_compiled else pattern)]]

    assert serve_result(Names, {"names": ["Zoë Roy"]}).call("probe").data == {"names": ["Zoë Roy"]}
    invalid_names = ["a" * 55 + ","] * 1000
    for value in ({"names": invalid_names}, Names.model_construct(names=invalid_names)):
        assert serve_result(Names, value).call("probe").error["error"] == "INVALID_TOOL_RESULT"
