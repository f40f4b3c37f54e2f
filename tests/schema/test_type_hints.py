"""Type aliases, sentinels, descriptions, bytes and tagged unions in parameters."""

import json
from base64 import b64encode
from dataclasses import dataclass
from typing import Annotated, Literal, NotRequired, TypedDict

import pytest
from pydantic import (
    MISSING,
    Base64Bytes,
    Base64Str,
    Base64UrlBytes,
    BaseModel,
    BeforeValidator,
    Discriminator,
    Field,
    SecretBytes,
)
from typing_extensions import Doc

from tests.support.probes import ArgumentProbe, assert_portable, serve_tool
from toolcrib import DefinitionError

type Count = int
type Positive = Annotated[int, Field(ge=1, description="A count.")]
type Name = Annotated[str, "Who to greet."]
type Page[T] = list[T]
type Described[T] = Annotated[T, "Who to greet."]
type Sender = Annotated[str, Field(alias="from")]
type Limit = Annotated[int, Field(default=10)]
type Json = dict[str, Json] | list[Json] | int
type Blob = bytes
type Unresolvable = list[Undefined]  # noqa: F821

BINARY = b"\xff\x00binary"
ENCODED = b64encode(BINARY).decode()


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"


class Litter(BaseModel):
    kind: Literal["litter"] = "litter"
    members: list[Annotated[Cat | Litter, Field(discriminator="kind")]] = []


type Pet = Annotated[Cat | Dog, Field(discriminator="kind")]


def get_property(hint, *default):
    schema = ArgumentProbe(hint, *default).schema
    assert_portable(schema)
    return schema["properties"]["value"]


@pytest.mark.parametrize(
    ("hint", "sent", "expected", "invalid"),
    [
        (Positive, "2", 2, 0),
        (Annotated[Count, Field(le=5)], "5", 5, 6),
        (Annotated[Positive, Field(le=5)], 5, 5, 0),
        (Page[Positive], '["1"]', [1], [0]),
        (dict[str, Page[Cat]], {"a": [{}]}, {"a": [Cat()]}, {"a": [{"live": 1}]}),
        (Json, {"a": ["1"]}, {"a": [1]}, {"a": [True]}),
    ],
)
def test_a_type_alias_is_validated_as_its_value(hint, sent, expected, invalid):
    probe = ArgumentProbe(hint)
    assert probe.send_valid(sent) == expected
    probe.send_invalid(invalid)


def test_constraints_in_and_around_a_type_alias_are_published():
    expected = {"type": "integer", "minimum": 1, "maximum": 5, "description": "A count."}
    assert get_property(Annotated[Positive, Field(le=5)]) == expected


def test_field_options_in_a_type_alias_apply():
    def probe(sender: Sender, limit: Limit) -> str:
        return f"{sender} {limit}"

    assert serve_tool(probe).call("probe", **{"from": "Ada"}).text == "Ada 10"


def test_an_alias_of_an_undefined_name_is_a_definition_error():
    with pytest.raises(DefinitionError, match="Undefined"):
        ArgumentProbe(Unresolvable)


@pytest.mark.parametrize(
    ("hint", "default"),
    [
        (str | None | MISSING, MISSING),
        (str | None | MISSING, Field(default=MISSING)),
        (str | None, MISSING),
    ],
)
def test_missing_is_distinct_from_null_and_is_not_published(hint, default):
    probe = ArgumentProbe(hint, default)
    assert probe.schema["properties"]["value"] == {"type": "string"}
    assert not probe.schema.get("required")
    assert probe.client.call("probe").error is None
    assert probe.received.pop() is MISSING
    assert probe.send_valid(None) is None
    assert probe.send_valid("text") == "text"


def test_an_object_as_a_default_keeps_its_identity():
    unset = object()
    probe = ArgumentProbe(str, unset)
    probe.client.call("probe")
    assert probe.received == [unset]


def test_a_default_that_is_not_json_is_a_definition_error():
    with pytest.raises(DefinitionError, match="default of `value`"):
        ArgumentProbe(str, json.JSONDecoder())


@pytest.mark.parametrize(
    "hint",
    [
        Annotated[str, "Who to greet."],
        Annotated[str, Doc("Who to greet.")],
        Annotated[str, "Who to greet.", Field(min_length=1)] | None,
        Annotated[Name, Field(max_length=9)],
        Name | None,
        Described[str],
    ],
)
def test_a_string_in_annotated_is_the_description(hint):
    assert get_property(hint, None)["description"] == "Who to greet."


def test_a_field_or_docstring_description_takes_precedence_over_a_string_in_annotated():
    def probe(first: Annotated[str, "Unused.", Field(description="Field.")], second: Name):
        """Greet.

        Args:
            second: Docstring.
        """

    properties = serve_tool(probe).tools()["probe"]["inputSchema"]["properties"]
    assert [schema["description"] for schema in properties.values()] == ["Field.", "Docstring."]


class GreetingModel(BaseModel):
    name: Annotated[str, "Who to greet."]


@dataclass
class GreetingRecord:
    name: Name


class GreetingDict(TypedDict):
    name: NotRequired[Name]


@pytest.mark.parametrize("hint", [GreetingModel, GreetingRecord, GreetingDict])
def test_a_string_in_annotated_describes_a_nested_field(hint):
    assert get_property(hint)["properties"]["name"]["description"] == "Who to greet."


@pytest.mark.parametrize(
    "hint", [bytes, Base64Bytes, Blob, bytes | None, Annotated[bytes, Field(max_length=8)]]
)
def test_bytes_are_published_and_decoded_as_base64(hint):
    schema = get_property(hint, None)
    assert schema["contentEncoding"] == "base64"
    assert schema["description"].startswith("Base64-encoded data")
    assert schema.get("maxLength", 12) == len(ENCODED)
    probe = ArgumentProbe(hint, None)
    assert probe.send_valid(ENCODED) == BINARY
    for text in ("plain text!!", "abcde", "é"):
        assert "base64" in probe.send_invalid(text)["hint"]


def test_text_is_not_decoded_in_a_union_with_str():
    assert ArgumentProbe(bytes | str).send_valid("text") == "text"


def test_nested_bytes_are_decoded_once():
    class Upload(BaseModel):
        parts: list[Blob]
        encoded: Base64Bytes
        url_safe: Base64UrlBytes
        text: Base64Str
        secret: SecretBytes
        hexadecimal: Annotated[bytes, BeforeValidator(bytes.fromhex)]
        padding: bytes = BINARY

    probe = ArgumentProbe(Upload)
    sent = {
        "encoded": "WVdKag==",
        "url_safe": "_w==",
        "text": "YWJj",
        "secret": "YWJj",
        "hexadecimal": "abcd",
    }
    upload = probe.send_valid(sent | {"parts": [ENCODED]})
    assert (upload.parts, upload.encoded, upload.url_safe, upload.text) == ([BINARY], b"YWJj", b"\xff", "abc")
    assert (upload.secret.get_secret_value(), upload.hexadecimal) == (b"YWJj", b"\xab\xcd")
    assert probe.schema["properties"]["value"]["properties"]["padding"]["default"] == ENCODED
    assert get_property(bytes, BINARY)["default"] == ENCODED


@pytest.mark.parametrize(
    "hint",
    [
        Annotated[Cat | Dog, Field(discriminator="kind")],
        Annotated[Cat | Dog, Discriminator("kind")],
        Annotated[Cat | Dog | None, Field(discriminator="kind")],
        Pet | None,
        Annotated[Pet | Litter, Field(discriminator="kind")],
    ],
)
def test_a_discriminator_with_a_default_is_required(hint):
    assert get_property(hint, None)["required"] == ["kind"]
    probe = ArgumentProbe(hint, None)
    assert probe.send_valid({"kind": "dog"}) == Dog()
    error = probe.send_invalid({})
    assert error["message"] == "value.kind is missing."
    assert '"cat"; or "dog"' in error["hint"]


def test_a_tag_stays_optional_outside_its_union():
    schema = get_property(Litter)
    assert "required" not in schema
    assert schema["properties"]["members"]["items"]["required"] == ["kind"]
    assert ArgumentProbe(Litter).send_valid({"members": [{"kind": "litter"}]}) == Litter(members=[Litter()])
