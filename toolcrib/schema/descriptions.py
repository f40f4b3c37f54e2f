"""Schemas as English phrases, for error hints and for constraints that a portable schema cannot express.

The phrases are part of published schemas, whose digests are stored, so they must not be reworded.
"""

import json
from collections.abc import Iterable

from toolcrib.schema.exact import BYTES_ENCODING, Schema, list_branches

_TYPE_PHRASES = {
    "string": "text",
    "integer": "an integer",
    "number": "a number",
    "boolean": "true or false",
    "array": "a list",
    "object": "an object",
    "null": "null",
}
_FORMAT_PHRASES = {
    "decimal": 'a decimal number as text, such as "19.99"',
    "date": "a date such as 2026-01-31",
    "date-time": "a date and time such as 2026-01-31T14:30:00Z",
    "iso-date-time": "an ISO 8601 date and time",
    "time": "a time such as 14:30:00",
    "iso-time": "an ISO 8601 time",
    "duration": "an ISO 8601 duration such as PT1H30M",
    "uuid": "a UUID",
    "uri": "an absolute URL",
    "email": "an email address",
}
_ENCODING_PHRASES = {"base64": "base64-encoded data", "base64url": "base64url-encoded data"}
RULES = {
    "pattern": "matching {}",
    "minimum": "at least {}",
    "exclusiveMinimum": "greater than {}",
    "maximum": "at most {}",
    "exclusiveMaximum": "less than {}",
    "multipleOf": "a multiple of {}",
    "decimalPlaces": "at most {} decimal places",
    "maxDigits": "at most {} digits",
    "minLength": "at least {} characters",
    "maxLength": "at most {} characters",
    "minItems": "at least {} items",
    "maxItems": "at most {} items",
    "minProperties": "at least {} entries",
    "maxProperties": "at most {} entries",
}


def describe_expected(schema: Schema, depth: int = 1) -> str:
    """Return a phrase for the values that `schema` accepts, such as "an integer, at least 1"."""
    return "; or ".join(dict.fromkeys(_describe_branch(branch, depth) for branch in list_branches(schema)))


def format_values(values: Iterable[object]) -> str:
    return ", ".join(json.dumps(value, ensure_ascii=False) for value in values)


def _describe_branch(schema: Schema, depth: int) -> str:
    if "enum" in schema:
        prefix = "one of " if len(schema["enum"]) > 1 else ""
        return prefix + format_values(schema["enum"])
    phrase = (
        _ENCODING_PHRASES.get(schema.get(BYTES_ENCODING, ""))
        or _FORMAT_PHRASES.get(schema.get("format", ""))
        or _TYPE_PHRASES.get(schema.get("type", ""), "any value")
    )
    if depth and schema.get("properties"):
        phrase += " with " + ", ".join(_describe_property(schema, name) for name in schema["properties"])
    elif depth and "prefixItems" in schema:
        items = ", then ".join(describe_expected(item, 0) for item in schema["prefixItems"])
        return f"{phrase} of exactly: {items}"
    elif depth and schema.get("items"):
        phrase += f" (each item: {describe_expected(schema['items'], depth - 1)})"
    rules = [template.format(schema[keyword]) for keyword, template in RULES.items() if keyword in schema]
    return ", ".join([phrase, *rules])


def _describe_property(schema: Schema, name: str) -> str:
    values = schema["properties"][name].get("enum", ())
    if len(values) == 1:
        return f"{name}={format_values(values)}"
    return name if name in schema.get("required", ()) else f"{name} (optional)"
