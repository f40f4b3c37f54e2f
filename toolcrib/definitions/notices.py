"""Notices in structured content, for clients that show a model none of a result's text blocks.

A notice is a string in an extra top-level field. Published output schemas allow extra fields, so it needs
no declaration, unless the result is a mapping whose values cannot be that string.
"""

from collections.abc import Collection

from pydantic_core import to_json

from toolcrib.schema.exact import Schema
from toolcrib.schema.exact_json import decode_json, serialize_json

FALLBACK_FIELD = "_fallback"
REDACTED_FIELD = "_redacted"
UNTRUSTED_FIELD = "_untrusted"

_NOTICE_SCHEMA = {"type": "string", "description": "A notice from the server about this result."}
_STRING_CONSTRAINTS = ("enum", "format", "maxLength", "minLength", "pattern")


def add_notice(structured: str | None, schema: Schema | None, field: str, notice: str) -> str | None:
    """Return the JSON object `structured` with `notice` as its first field, if `schema` allows that."""
    if structured is None:
        return None
    schema = schema or {}
    field = _choose_field_name(schema, field)
    if field not in schema.get("properties", ()) and not _allows_undeclared_notice(schema):
        return structured
    if f'"{field}"' in structured:
        structured = _rename_field(structured, field)
    remainder = structured.lstrip()[1:].lstrip()
    separator = "" if remainder.startswith("}") else ","
    return f'{{"{field}":{to_json(notice).decode()}{separator}{remainder}'


def declare_notices(schema: Schema | None, fields: Collection[str]) -> Schema | None:
    """Return an output schema that allows the notices in `fields`. Most schemas are returned unchanged."""
    if schema is None or not fields or _allows_undeclared_notice(schema):
        return schema
    properties = {_choose_field_name(schema, field): _NOTICE_SCHEMA for field in fields}
    declared = schema | {"properties": schema.get("properties", {}) | properties}
    if "maxProperties" in schema:
        declared["maxProperties"] += len(fields)
    return declared


def _allows_undeclared_notice(schema: Schema) -> bool:
    values: Schema | bool = schema.get("additionalProperties", True)
    if "maxProperties" in schema:
        return False
    if isinstance(values, bool):
        return values
    return values.get("type") in (None, "string") and values.keys().isdisjoint(_STRING_CONSTRAINTS)


def _choose_field_name(schema: Schema, field: str) -> str:
    """Prefix `field` with underscores until it differs from the fields of the result's own type."""
    while schema.get("properties", {}).get(field, _NOTICE_SCHEMA) != _NOTICE_SCHEMA:
        field = f"_{field}"
    return field


def _rename_field(structured: str, field: str) -> str:
    """Move a back end's own value out of `field`, so that it can neither replace a notice nor imitate one."""
    data = decode_json(structured.encode())
    if field not in data:
        return structured
    new_name = f"data{field}"
    while new_name in data:
        new_name += "_"
    renamed = {new_name if name == field else name: value for name, value in data.items()}
    return serialize_json(renamed).decode()
