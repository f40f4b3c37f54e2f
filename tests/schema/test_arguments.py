import json
from dataclasses import dataclass
from datetime import date, datetime
from decimal import Decimal
from enum import IntEnum
from typing import Annotated, Any, Literal

import azure.functions as func
import pytest
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from tests.support.probes import REQUIRED, ArgumentProbe, serve_tool
from toolcrib import Suite, register
from toolcrib.testing import Client


class Address(BaseModel):
    city: str
    floor: int = 0
    lift: bool = True


class Parcel(BaseModel):
    to: Address
    stops: list[Address] = []


class Card(BaseModel):
    kind: Literal["card"]
    last4: int


class Bank(BaseModel):
    kind: Literal["bank"]
    iban: str


class Level(IntEnum):
    LOW = 1
    HIGH = 2


@dataclass
class Point:
    x: int


Code = Annotated[str, Field(pattern=r"^C-\d+$", description="A code, such as C-1.")]
Payment = Annotated[Card | Bank, Field(discriminator="kind")]


@pytest.mark.parametrize(
    ("hint", "default", "sent", "expected"),
    [
        (int, REQUIRED, "40", 40),
        (int, REQUIRED, 40.0, 40),
        (int, REQUIRED, "9007199254740993", 9007199254740993),
        (float, REQUIRED, "2.5", 2.5),
        (bool, REQUIRED, "false", False),
        (bool, REQUIRED, "True", True),
        (bool, True, None, True),
        (bool, True, "", True),
        (bool, True, "null", True),
        (int | None, None, "null", None),
        (int | None, 5, None, None),
        (int | None, 5, "", 5),
        (str, "x", "", ""),
        (str, "x", None, "x"),
        (str | None, None, "null", "null"),
        (Code | None, None, "", None),
        (Code | None, None, "null", None),
        (date | None, None, "", None),
        (Literal["a", "b"], "a", "", "a"),
        (Literal[1, "a"], REQUIRED, "1", 1),
        (Level, REQUIRED, "2", Level.HIGH),
        (Address, REQUIRED, '{"city": "Lyon"}', Address(city="Lyon")),
        (Address, REQUIRED, {"city": "Lyon", "floor": "2", "lift": None}, Address(city="Lyon", floor=2)),
        (Parcel, REQUIRED, {"to": '{"city": "Lyon", "lift": ""}'}, Parcel(to=Address(city="Lyon"))),
        (Point, REQUIRED, {"x": "1"}, Point(1)),
        (str, REQUIRED, '{"a": 1}', '{"a": 1}'),
        (list[int], REQUIRED, '[1, "2"]', [1, 2]),
        (list[int | None], REQUIRED, ["null", None, "3"], [None, None, 3]),
        (tuple[int, str], REQUIRED, ["1", "2"], (1, "2")),
        (dict[str, bool], REQUIRED, {"a": "false"}, {"a": False}),
        (dict[int, str], REQUIRED, {"1": "a"}, {1: "a"}),
        (int | str, REQUIRED, "40", "40"),
        (int | Code, REQUIRED, "40", 40),
        (int | list[int], REQUIRED, "[1]", [1]),
        (Payment, REQUIRED, {"kind": "card", "last4": "1234"}, Card(kind="card", last4=1234)),
        (Decimal, REQUIRED, 19.99, Decimal("19.99")),
        (Decimal, REQUIRED, "19.990", Decimal("19.990")),
        (Any, REQUIRED, "true", "true"),
    ],
)
def test_lossless_coercions(hint, default, sent, expected):
    received = ArgumentProbe(hint, default).send_valid(sent)
    assert (received, type(received)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("hint", "sent", "field"),
    [
        (int, "2.5", "value"),
        (int, 2.5, "value"),
        (int, True, "value"),
        (int, "1_000", "value"),
        (int, "", "value"),
        (int, 1e22, "value"),
        (float, True, "value"),
        (float, "NaN", "value"),
        (float, "1e999", "value"),
        (bool, 1, "value"),
        (bool, "yes", "value"),
        (str, 7, "value"),
        (Level, True, "value"),
        (Literal["a"], "A", "value"),
        (Decimal, True, "value"),
        (Decimal, "1,50", "value"),
        (Decimal, "1e999999999", "value"),
        (date, "1700006400", "value"),
        (date, "01/02/2026", "value"),
        (datetime, 1700000000, "value"),
        (datetime, "2026-01-02", "value"),
        (Annotated[float, Field(gt=0)], 0, "value"),
        (list[str], "a", "value"),
        (list[int], [1, True], "value[1]"),
        (Address, json.dumps(json.dumps({"city": "Lyon"})), "value"),
        (Address, {}, "value.city"),
        (Address, '{"city": "Lyon", "floor": NaN}', "value"),
        (Point, {"x": 1, "y": 2}, "value.y"),
        (Parcel, {"to": {"city": "a"}, "stops": [{"city": "b", "flor": 1}]}, "value.stops[0].flor"),
        (Payment, {"kind": "card", "last4": 1, "iban": "x"}, "value.iban"),
        (Payment, {"kind": "cash"}, "value"),
        (list[Code], ["C-1", "x"], "value[1]"),
    ],
)
def test_a_lossy_coercion_is_refused_with_the_field_name(hint, sent, field):
    error = ArgumentProbe(hint).send_invalid(sent)
    assert error["details"]["fields"] == [field]
    assert error["message"].startswith(field)


def test_the_hint_describes_the_expected_value():
    error = ArgumentProbe(Code | None, None).send_invalid("7")
    assert error["message"] == "value has the wrong format."
    assert error["hint"].startswith("A code, such as C-1. Send text, matching ^C-")
    assert '"a", "b"' in ArgumentProbe(Literal["a", "b"]).send_invalid("c")["hint"]
    assert 'kind="card"' in ArgumentProbe(Payment).send_invalid({"kind": "cash"})["hint"]


def test_all_invalid_fields_are_reported_in_one_error():
    def probe(order_id: str = "", limit: Annotated[int, Field(le=5)] = 1, to: Address | None = None): ...

    error = serve_tool(probe).call("probe", oder_id="a", limit=6, to={"city": 1}).error
    assert set(error["details"]["fields"]) == {"oder_id", "limit", "to.city"}
    assert "Did you mean order_id?" in error["hint"]


def test_the_error_size_is_bounded():
    error = ArgumentProbe(Address).send_invalid({f"{n}" + "x" * 500: 1 for n in range(2000)})
    assert len(json.dumps(error)) < 4000


def test_an_app_can_list_names_to_ignore():
    suite, app = Suite("s"), func.FunctionApp()

    @suite.tool(effect="read")
    def double(n: int) -> int:
        """Double a number."""
        return n * 2

    register(app, suite, ignore_arguments=["callId", "n"])
    assert Client(app).call("double", n=2, callId="x").data == {"result": 4}
    assert Client(suite).call("double", n=2, callId="x").error["error"] == "INVALID_ARGUMENT"


def test_a_decimal_sent_as_a_number_keeps_every_digit():
    assert ArgumentProbe(list[Decimal]).send_valid("[0.10000000000000000001]") == [
        Decimal("0.10000000000000000001")
    ]


def test_a_union_never_drops_a_field_to_fit_another_member():
    class Small(BaseModel):
        x: int

    class Large(BaseModel):
        x: int
        y: int = Field(gt=0)

    ArgumentProbe(Small | Large).send_invalid({"x": 1, "y": -1})


def test_a_model_that_allows_extra_fields_keeps_them():
    class Open(BaseModel):
        model_config = ConfigDict(extra="allow")
        x: int

    assert ArgumentProbe(Open).send_valid({"x": 1, "y": 2}).y == 2


def test_strict_models_with_before_validators_accept_dates():
    class Stay(BaseModel):
        model_config = ConfigDict(strict=True)
        day: date

        @model_validator(mode="before")
        @classmethod
        def pass_through(cls, data):
            return data

    assert ArgumentProbe(Stay).send_valid({"day": "2026-01-02"}).day == date(2026, 1, 2)


def test_only_a_validators_plain_value_error_is_shown():
    def require_odd(value):
        if value == 2:
            raise ValueError("must be odd")
        json.loads("secret")

    tool = ArgumentProbe(Annotated[int, AfterValidator(require_odd)])
    assert tool.send_invalid(2)["message"] == "value is not valid: must be odd."
    assert tool.send_invalid(4)["message"] == "value is not valid."


def test_aliases_reserved_names_and_mutable_defaults():
    def probe(
        start: Annotated[int, Field(alias="from")],
        schema: str = Field("a", description="A name that models reserve."),
        seen: list[int] = [],  # noqa: B006
    ) -> list[Any]:
        seen.append(start)
        return [schema, seen]

    client = serve_tool(probe)
    for _ in range(2):
        assert client.call("probe", **{"from": 1}).data == {"result": ["a", [1]]}


def test_the_depth_limit_applies_inside_a_json_string():
    class Node(BaseModel):
        next: Node | None = None

    assert "64 levels" in ArgumentProbe(Node).send_invalid('{"next":' * 70 + "null" + "}" * 70)["message"]
    ArgumentProbe(Node).send_invalid('{"next":' * 50_000 + "null" + "}" * 50_000)
