"""JSON whose numbers keep every digit, including those that a float would round."""

import json
import re
from collections.abc import Callable
from decimal import Decimal, InvalidOperation
from functools import cache
from typing import TYPE_CHECKING, Any, Self

from pydantic_core import SchemaSerializer, core_schema, from_json, to_json

if TYPE_CHECKING:
    import msgspec

MAX_EXACT_INTEGER = 2**53
NUMBER_LITERAL = re.compile(r"[+-]?([0-9]{1,400}(\.[0-9]{0,400})?|\.[0-9]{1,400})([eE][+-]?[0-9]{1,3})?")
NUMBER_TAG = "toolcrib:number"
"""Stored rows are parsed as floats, so a number that would be rounded is stored as `{NUMBER_TAG: text}`."""

# A float holds any number with at most 15 digits and an exponent of at most two.
_LONG_NUMBER = re.compile(rb"[0-9](?:[0-9.]{15}|[eE][+-]?[0-9]{3})")
_JSON_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")


class ExactFloat(float):
    """A float that keeps its JSON literal in `text`.

    If the float is rounded, `str()` and a pydantic `Decimal` field get every digit. Pydantic cannot write a
    number literally, so in an untyped position it then writes `text` as a string.
    """

    __slots__ = ("text",)
    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = str(text)
        return number

    def __repr__(self) -> str:
        return str(self._to_lossless_value())

    @property
    def is_rounded(self) -> bool:
        try:
            return Decimal(repr(float(self))) != Decimal(self.text)
        except InvalidOperation:  # The exponent is beyond the range of Decimal.
            return True

    def _to_lossless_value(self) -> float | str:
        return self.text if self.is_rounded else float(self)

    __pydantic_serializer__ = SchemaSerializer(
        core_schema.any_schema(
            serialization=core_schema.plain_serializer_function_ser_schema(
                _to_lossless_value, when_used="json"
            )
        )
    )


def parse_float(text: str) -> float:
    """A hook for `json.loads` that returns an `ExactFloat` unless `text` is the repr of its float."""
    number = float(text)
    return number if repr(number) == text else ExactFloat(text)


def parse_exact_json(text: str) -> Any:
    """Parse JSON so that no number loses a digit. Slower than an ordinary parser. Raises ValueError."""
    return json.loads(text, parse_float=parse_float, parse_constant=_reject_constant)


def _reject_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


def get_source_text(number: float) -> str:
    return number.text if isinstance(number, ExactFloat) else repr(number)


def to_exact_number(number: float) -> float | Decimal:
    """Return a plain float if `canonicalize` would write the value that was sent, or else a Decimal."""
    if type(number) is float and abs(number) < MAX_EXACT_INTEGER:
        return number
    plain = float(number)
    exact = Decimal(get_source_text(number))
    rounded = Decimal(plain) if plain.is_integer() else Decimal(repr(plain))
    return plain if exact == rounded else exact


def to_stored_number(number: float) -> float | dict[str, str]:
    if isinstance(number, ExactFloat) and isinstance(to_exact_number(number), Decimal):
        return {NUMBER_TAG: number.text}
    return float(number)


def map_floats(value: Any, convert: Callable[[float], Any]) -> Any:
    """Return a copy of JSON data with `convert` applied to each float."""
    if isinstance(value, dict):
        return {key: map_floats(item, convert) for key, item in value.items()}
    if isinstance(value, list):
        return [map_floats(item, convert) for item in value]
    return convert(value) if isinstance(value, float) else value


def has_long_number(data: bytes) -> bool:
    """Return False only if a float holds every number in `data` exactly."""
    return _LONG_NUMBER.search(data) is not None


def decode_json(data: bytes) -> Any:
    """Parse UTF-8 JSON. Raises ValueError."""
    value = from_json(data, allow_inf_nan=False)
    if has_long_number(data):
        return parse_exact_json(data.decode())
    return value


def contains_exact_float(value: Any) -> bool:
    """Return whether `value` or a dict, list or tuple in it holds an `ExactFloat`."""
    if isinstance(value, dict):
        return any(map(contains_exact_float, value.values()))
    if isinstance(value, list | tuple):
        return any(map(contains_exact_float, value))
    return isinstance(value, ExactFloat)


def encode_json(data: Any) -> bytes:
    """Serialize plain JSON data. An `ExactFloat` is written as its source text."""
    return _get_encoder().encode(data)


def serialize_json(value: Any) -> bytes:
    """Serialize as `encode_json` does, but accept anything that pydantic can serialize."""
    if not contains_exact_float(value):
        return to_json(value, by_alias=True)
    return encode_json(_serialize_leaves(value))


def _serialize_leaves(value: Any) -> Any:
    from msgspec import Raw

    if isinstance(value, dict):
        return {key: _serialize_leaves(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_serialize_leaves(item) for item in value]
    if contains_exact_float(value):
        return value
    return Raw(to_json(value, by_alias=True))


@cache
def _get_encoder() -> msgspec.json.Encoder:
    import msgspec  # It is not imported at start-up.

    def encode_number(value: Any) -> Any:
        if not isinstance(value, float):
            raise TypeError(f"{type(value).__name__} is not JSON data")
        if not isinstance(value, ExactFloat):
            return float(value)
        text = value.text
        # Argument coercion also accepts spellings such as "+.5", which JSON does not allow.
        return msgspec.Raw(text if _JSON_NUMBER.fullmatch(text) else str(Decimal(text)))

    return msgspec.json.Encoder(enc_hook=encode_number)
