"""The author's input validators and field aliases, and the identity of a write that uses them."""

from datetime import date, datetime
from decimal import Decimal
from enum import IntEnum, StrEnum
from typing import Annotated, Literal, TypedDict

import pytest
from pydantic import (
    MISSING,
    AliasChoices,
    AliasPath,
    BaseModel,
    BeforeValidator,
    Field,
    SecretStr,
    WrapValidator,
    field_validator,
    model_validator,
)
from pydantic.dataclasses import dataclass

from tests.support.probes import ArgumentProbe, serve_tool
from tests.support.repositories import list_pending_approvals
from toolcrib import Approval, ToolError

Region = Annotated[Literal["north", "south"], BeforeValidator(str.lower)]
Unchanged = BeforeValidator(lambda value: value)
Amount = Annotated[Decimal, BeforeValidator(lambda value: value.removeprefix("$"))]


class Direction(StrEnum):
    NORTH = "north"

    @classmethod
    def _missing_(cls, value):
        return cls.__members__.get(value.upper())


class Level(IntEnum):
    LOW = 1


class Query(BaseModel):
    region: Literal["north", "south"]
    limit: int = 10

    @field_validator("region", mode="before")
    @classmethod
    def convert_region(cls, value):
        return value.lower()


class Site(BaseModel):
    city: str
    floor: int = 0

    @model_validator(mode="before")
    @classmethod
    def convert_input(cls, data):
        if isinstance(data, str):
            return {"city": data}
        return {"city" if name == "town" else name: value for name, value in data.items()}


class Person(BaseModel, validate_by_name=True):
    first_name: str = Field(validation_alias=AliasPath("names", 0))
    last_name: str = Field("", validation_alias=AliasPath("names", 1))
    age: int = Field(0, alias="years")


class Contact(BaseModel):
    city: str = Field(validation_alias=AliasPath("address", "city"))
    phone: int = Field(0, validation_alias=AliasChoices("mobile", "tel"))


@dataclass
class ContactRecord:
    city: str = Field(validation_alias=AliasPath("address", "city"))


class ContactDict(TypedDict):
    city: Annotated[str, Field(validation_alias=AliasPath("address", "city"))]


@pytest.mark.parametrize(
    ("hint", "sent", "expected"),
    [
        (Region, "NORTH", "north"),
        (Region | None, "NORTH", "north"),
        (list[Region], '["NORTH", "south"]', ["north", "south"]),
        (
            Annotated[Direction, WrapValidator(lambda value, handler: handler(value.strip()))],
            " north",
            "north",
        ),
        (Direction, "North", Direction.NORTH),
        (Annotated[list[int], BeforeValidator(lambda text: text.split(","))], "1,2", [1, 2]),
        (Annotated[bool, BeforeValidator(lambda text: text == "yes")], "yes", True),
        (Amount, "$1.50", Decimal("1.50")),
        (
            Annotated[date, BeforeValidator(lambda text: date.strptime(text, "%d/%m/%Y"))],
            "02/01/2026",
            date(2026, 1, 2),
        ),
        (Query, {"region": "NORTH", "limit": None}, Query(region="north")),
        (Site, "Lyon", Site(city="Lyon")),
        (Site | Query, {"town": "Lyon", "floor": "2"}, Site(city="Lyon", floor=2)),
    ],
)
def test_an_input_validator_receives_a_value_that_the_schema_refuses(hint, sent, expected):
    assert ArgumentProbe(hint, None).send_valid(sent) == expected


@pytest.mark.parametrize(
    ("hint", "sent", "message"),
    [
        (Region, "WEST", "value is not valid"),
        (Region, 7, "value has the wrong type"),
        (Query, {"region": "NORTH", "limit": True}, "value.limit has the wrong type"),
        (Query, {"region": "NORTH", "limt": 1}, "value.limt is not a known field"),
        (Site, {"town": "Lyon", "flor": 1}, "value.flor is not a known field"),
        (Site, {"floor": 1}, "value.city is missing"),
        (Site, {"town": "Lyon", "floor": True}, "value.floor is not valid"),
        (Annotated[int, Unchanged], True, "value is not valid"),
        (Annotated[Level, Unchanged], True, "value is not valid"),
        (Annotated[float, Unchanged], "NaN", "value is not valid"),
        (Annotated[datetime, Unchanged], "1700000000", "value is not valid"),
        (Annotated[str, Unchanged] | int, True, "value is not valid"),
        (Amount, "$1e999999999", "value is not valid: its exponent"),
    ],
)
def test_the_output_of_an_input_validator_is_still_checked(hint, sent, message):
    assert ArgumentProbe(hint).send_invalid(sent)["message"].startswith(message)


def test_an_input_validator_does_not_change_the_published_schema():
    assert ArgumentProbe(Region).schema == ArgumentProbe(Literal["north", "south"]).schema


def test_a_write_refuses_blank_text_inside_a_model_with_an_input_validator():
    def probe(site: Site) -> None: ...

    error = serve_tool(probe, effect="write").call("probe", site={"town": "Lyon", "floor": ""}).error
    assert "site.floor" in error["details"]["fields"]


@pytest.mark.parametrize("hint", [Contact, ContactRecord, ContactDict])
@pytest.mark.parametrize("sent", [{"city": "Lyon"}, {"address": {"city": "Lyon"}}])
def test_a_field_with_an_alias_path_is_accepted_by_its_published_name_or_its_path(hint, sent):
    probe = ArgumentProbe(hint)
    assert probe.schema["properties"]["value"]["required"] == ["city"]
    received = probe.send_valid(sent)
    assert (received if isinstance(received, dict) else vars(received))["city"] == "Lyon"


def test_a_value_under_any_alias_is_coerced():
    assert ArgumentProbe(Contact).send_valid({"city": "Lyon", "tel": "7"}).phone == 7
    person = ArgumentProbe(Person).send_valid({"names": ["Ada", "King"], "age": "36"})
    assert person == Person(first_name="Ada", last_name="King", age=36)


@pytest.mark.parametrize(
    ("sent", "field"),
    [
        ({"city": "Lyon", "mobile": 1, "tel": 2}, "value.tel"),
        ({"city": "Lyon", "tel": True}, "value.mobile"),
        ({"address": "Lyon"}, "value.address"),
    ],
)
def test_a_conflicting_or_invalid_alias_is_refused(sent, field):
    assert field in ArgumentProbe(Contact).send_invalid(sent)["details"]["fields"]


def test_a_secret_under_an_alias_is_masked_in_errors():
    class Login(BaseModel):
        pin: SecretStr = Field(validation_alias=AliasChoices("pin", "digits", AliasPath("pair", 1)))

    def probe(login: Login) -> None:
        raise ToolError("FORBIDDEN", f"rejected {login.pin.get_secret_value()}")

    for login in ({"digits": "correct-horse"}, {"pair": ["ada", "correct-horse"]}):
        assert serve_tool(probe).call("probe", login=login).error["message"] == "rejected (REDACTED:secret)"


class Patch(BaseModel):
    note: str | None | MISSING = MISSING  # noqa: RUF036


@pytest.mark.parametrize(
    ("hint", "first", "duplicate", "different"),
    [
        (Region | None, {"value": "NORTH"}, {"value": "north"}, {"value": "SOUTH"}),
        (Amount | None, {"value": "$1.50"}, {"value": "1.5"}, {"value": "$2"}),
        (Site | None, {"value": "Lyon"}, {"value": {"town": "Lyon"}}, {"value": {"town": "Nice"}}),
        (
            Contact | None,
            {"value": {"address": {"city": "a"}}},
            {"value": {"city": "a"}},
            {"value": {"city": "b"}},
        ),
        (Annotated[int, Field(validation_alias=AliasChoices("id"))], {"id": 1}, {"value": 1}, {"id": 2}),
        (str | None | MISSING, {}, {}, {"value": None}),
        (Patch, {"value": {}}, {"value": "{}"}, {"value": {"note": None}}),
        (bytes, {"value": "/w=="}, {"value": "/w\n=="}, {"value": "/g=="}),
    ],
)
@pytest.mark.parametrize("has_reconcile", [False, True])
def test_a_write_is_identified_by_its_validated_values(hint, first, duplicate, different, has_reconcile):
    received = []

    def probe(value=MISSING):
        received.append(value)

    probe.__annotations__ = {"value": hint, "return": None}
    client = serve_tool(probe, effect="write", reconcile=(lambda value: None) if has_reconcile else None)
    assert client.call("probe", **first).error is None
    client.call("probe", **duplicate)
    assert len(received) == 1
    assert client.call("probe", **different).error is None
    assert len(received) == 2


def test_a_background_task_receives_the_values_that_were_submitted():
    received = []

    def probe(site: Site, amount: Amount, data: bytes, note: str | MISSING = MISSING) -> None:
        received.append((site, amount, data, note))

    client = serve_tool(probe, effect="idempotent", background=True)
    assert client.call("probe", site={"town": "Lyon"}, amount="$1.50", data="/w==").error is None
    client.finish()
    assert received == [(Site(city="Lyon"), Decimal("1.50"), b"\xff", MISSING)]


def test_an_approver_sees_validated_values_without_missing_arguments():
    def probe(region: Region, note: str | MISSING = MISSING) -> None: ...

    client = serve_tool(probe, effect="idempotent", approval=Approval(role="approver"))
    client.call("probe", region="NORTH")
    (request,) = list_pending_approvals(client)
    assert request.arguments == {"region": "north"}
