from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal
from math import inf, nan
from typing import Any, TypedDict

import pytest
from pydantic import BaseModel, computed_field, field_serializer

from tests.support.probes import serve_result
from toolcrib import Suite, ToolError
from toolcrib.testing import Client


class Report(BaseModel, frozen=True):
    ratio: float | None = None


class OpenReport(BaseModel, extra="allow"):
    pass


class ComputedReport(BaseModel):
    @computed_field
    def ratio(self) -> float | None:
        return inf


class FormattedReport(BaseModel):
    ratio: float
    note: str | None = None

    @field_serializer("ratio", when_used="json")
    def format_ratio(self, ratio):
        return str(ratio)


class ReportDict(TypedDict):
    ratio: float | None


@dataclass
class ReportRecord:
    ratio: Any


@pytest.mark.parametrize("number", [inf, -inf, nan])
@pytest.mark.parametrize(
    ("hint", "build_value"),
    [
        (Any, lambda number: number),
        (Any, lambda number: {"debt_ratio": number}),
        (Any, lambda number: {"rows": (each for each in [number])}),
        (Any, lambda number: [Report(ratio=number)]),
        (dict, lambda number: {"debt_ratio": number}),
        (list, lambda number: [None, (number,)]),
        (dict[str, Any], lambda number: {"report": Report(ratio=number), "note": "null"}),
        (dict[str, float | None], lambda number: {"debt_ratio": number}),
        (float | None, lambda number: number),
        (Report, lambda number: Report(ratio=number)),
        (set[Report], lambda number: {Report(ratio=number)}),
        (OpenReport, lambda number: OpenReport(ratio=number)),
        (ComputedReport, lambda number: ComputedReport()),
        (ReportDict, lambda number: {"ratio": number}),
        (ReportRecord, ReportRecord),
    ],
)
def test_a_non_finite_number_is_never_sent_as_null(hint, build_value, number, caplog):
    assert serve_result(hint, build_value(number)).call("probe").error["error"] == "INVALID_TOOL_RESULT"
    assert "NaN or infinity" in caplog.text


@pytest.mark.parametrize(
    ("hint", "value", "expected"),
    [
        (Any, {"a": None, "b": "NaN Infinity"}, {"a": None, "b": "NaN Infinity"}),
        (dict[str, Any], {"NaN": Report()}, {"NaN": {"ratio": None}}),
        (set[Report], {Report()}, {"result": [{"ratio": None}]}),
        (FormattedReport, FormattedReport(ratio=inf), {"ratio": "inf", "note": None}),
    ],
)
def test_real_nulls_and_strings_are_sent(hint, value, expected):
    assert serve_result(hint, value).call("probe").data == expected


@pytest.mark.parametrize("number", ["NaN", "sNaN", "Infinity", "-Infinity"])
@pytest.mark.parametrize(
    ("hint", "build_value"),
    [
        (Any, lambda number: number),
        (Any, lambda number: {"rows": [(number,)]}),
        (dict[str, Any], lambda number: {"ratio": number}),
        (OpenReport, lambda number: OpenReport(ratio=number)),
        (ReportRecord, ReportRecord),
    ],
)
def test_a_non_finite_decimal_is_never_sent_as_a_string(hint, build_value, number):
    result = serve_result(hint, build_value(Decimal(number))).call("probe")
    assert result.error["error"] == "INVALID_TOOL_RESULT"


@pytest.mark.parametrize("number", [inf, -inf, nan, Decimal("NaN"), Decimal("-Infinity")])
@pytest.mark.parametrize(
    ("hint", "build_value"),
    [
        (Any, lambda number: {number: 1}),
        (Any, lambda number: {(number, 1): 1}),
        (dict, lambda number: {number: 1}),
        (dict[float, int], lambda number: {number: 1}),
        (dict[str, Any], lambda number: {"counts": {number: 1}}),
        (Any, lambda number: iter([number])),
        (Any, lambda number: iter([{number: 1}])),
        (dict[str, Any], lambda number: {"rows": [(iter([{"ratios": iter([number])}]),)]}),
        (Iterable[float | None], lambda number: iter([number])),
        (Iterable[Any], lambda number: iter([number])),
        (Iterable[Report], lambda number: iter([{"ratio": number}])),
        (OpenReport, lambda number: OpenReport(ratios=iter([number]))),
        (ReportRecord, lambda number: ReportRecord(iter([number]))),
    ],
)
def test_a_non_finite_key_or_iterator_item_is_refused(hint, build_value, number, caplog):
    assert serve_result(hint, build_value(number)).call("probe").error["error"] == "INVALID_TOOL_RESULT"
    assert "NaN or infinity" in caplog.text


@pytest.mark.parametrize(
    ("hint", "value", "expected"),
    [
        (dict, {"inf": 1, "None": 2, 1.5: 3}, {"inf": 1, "None": 2, "1.5": 3}),
        (Any, {"rows": iter([None, "NaN", iter([1.5])])}, {"rows": [None, "NaN", [1.5]]}),
        (Iterable[Report], iter([Report()]), {"result": [{"ratio": None}]}),
        (OpenReport, OpenReport(ratios=iter([None, 1])), {"ratios": [None, 1]}),
        (ReportRecord, ReportRecord(iter([None, 1])), {"ratio": [None, 1]}),
    ],
)
def test_finite_keys_and_iterator_items_are_sent(hint, value, expected):
    assert serve_result(hint, value).call("probe").data == expected


def test_a_circular_result_is_refused():
    value = {"ratio": Decimal(1)}
    value["self"] = value
    assert serve_result(Any, value).call("probe").error["error"] == "INVALID_TOOL_RESULT"


def test_a_finite_decimal_is_sent_beside_the_string_nan():
    assert serve_result(Any, {"a": Decimal("1.5"), "b": "NaN"}).call("probe").data == {"a": "1.5", "b": "NaN"}


def test_error_details_name_a_non_finite_number():
    suite = Suite("loans")

    @suite.tool(effect="read")
    async def get_loan() -> str:
        """Return a loan."""
        raise ToolError("PRECONDITION_FAILED", "The ratio is too high.", details={"ratio": inf})

    assert Client(suite).call("get_loan").error["details"] == {"ratio": "Infinity"}
