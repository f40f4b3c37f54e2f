"""The canonical JSON form of arguments, and its digest.

Digests are stored, and decide whether a write is a duplicate: changing either changes the stored format.
"""

import dataclasses
import hashlib
import json
import math
from base64 import b64encode
from collections.abc import Mapping
from datetime import UTC, datetime
from decimal import Decimal
from enum import Enum
from typing import Any

from pydantic import BaseModel
from pydantic_core import MISSING, to_jsonable_python

GENERATED = "(chosen by the server)"
SECRET_MASK = "**********"
SENTINEL_TYPES = frozenset({type(MISSING), type(dataclasses.MISSING), object})
"""A default of one of these types means that the argument was not sent."""


def canonicalize(
    value: Any,
    *,
    mask_secrets: bool = False,
    normalize: bool = True,
    keep_offsets: bool = False,
    keep_generated: bool = False,
) -> Any:
    """Return a validated value as JSON data. A field whose value is a sentinel such as MISSING is omitted.

    A model's own serializers are not used: one that hides or rounds a field would give two actions the same
    digest, and hide that field from the approver.

    Args:
        mask_secrets: Replace each secret with `SECRET_MASK`.
        normalize: Convert times to UTC, and strip the trailing zeros of decimals.
        keep_offsets: Do not convert times to UTC.
        keep_generated: Keep the values of a model's default factories, instead of writing `GENERATED`.
    """
    converts_to_utc = normalize and not keep_offsets

    def convert_value(value: Any) -> Any:
        if isinstance(value, Enum):
            return convert_value(value.value)
        if value is None or isinstance(value, str | int):
            return value
        if isinstance(value, float):
            number = float(value)
            if not math.isfinite(number):
                return str(number)
            return int(number) if number.is_integer() else number
        if normalize and isinstance(value, Decimal):
            text = f"{value:f}" if value else "0"
            return text.rstrip("0").rstrip(".") if "." in text else text
        if converts_to_utc and isinstance(value, datetime) and value.tzinfo and 1 < value.year < 9999:
            return to_jsonable_python(value.astimezone(UTC))
        if isinstance(value, bytes):  # Stored digests depend on this fallback from UTF-8 to Base64.
            try:
                return value.decode()
            except UnicodeDecodeError:
                return {"base64": b64encode(value).decode()}
        if isinstance(value, Mapping):
            return {
                _format_key(convert_value(key)): convert_value(item)
                for key, item in value.items()
                if type(item) not in SENTINEL_TYPES
            }
        if isinstance(value, set | frozenset):
            return sorted(map(convert_value, value), key=_format_key)
        if isinstance(value, list | tuple):
            return [convert_value(item) for item in value]
        if hasattr(value, "get_secret_value"):
            return SECRET_MASK if mask_secrets else convert_value(value.get_secret_value())
        if isinstance(value, BaseModel):
            return convert_value(_get_model_fields(value, keep_generated=keep_generated))
        if dataclasses.is_dataclass(value):
            return convert_value(
                {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
            )
        if type(value) in SENTINEL_TYPES:
            return None
        return to_jsonable_python(value)

    return convert_value(value)


def is_generated(field: Any, value: Any) -> bool:
    """Return whether a default may differ between calls, as an id does, so that no retry would match."""
    return field.default_factory is not None and bool(value) and not isinstance(value, BaseModel)


def mark_generated(value: Any, revalidated: Any) -> Any:
    """Replace the values that dataclass default factories generated with `GENERATED`.

    A dataclass does not record which fields were set, so `value` is compared with `revalidated`, the result
    of validating the same input again.
    """
    if value is revalidated or type(value) is not type(revalidated) or value == revalidated:
        return value
    if isinstance(value, BaseModel):
        return mark_generated(_get_model_fields(value), _get_model_fields(revalidated))
    if isinstance(value, dict):
        return {key: mark_generated(item, revalidated.get(key)) for key, item in value.items()}
    if isinstance(value, list | tuple) and len(value) == len(revalidated):
        return list(map(mark_generated, value, revalidated, strict=True))
    if not dataclasses.is_dataclass(value):
        return value
    fields = {}
    for field in dataclasses.fields(value):
        first, second = getattr(value, field.name), getattr(revalidated, field.name)
        marked = mark_generated(first, second)
        has_factory = callable(getattr(field.default, "default_factory", field.default_factory))
        was_generated = has_factory and marked is first and canonicalize(first) != canonicalize(second)
        fields[field.name] = GENERATED if was_generated else marked
    return fields


def fill_constants(data: Any, first: Any, second: Any) -> Any:
    """Replace each GENERATED in JSON `data` with its value, if two validations of the input agree on it."""
    if data == GENERATED:
        return first if first == second else data
    if not type(data) is type(first) is type(second):
        return data
    if isinstance(data, dict):
        return {name: fill_constants(item, first.get(name), second.get(name)) for name, item in data.items()}
    if isinstance(data, list) and len(data) == len(first) == len(second):
        return list(map(fill_constants, data, first, second, strict=True))
    return data


def compute_digest(*parts: Any) -> str:
    """Return the SHA-256 of JSON data, independent of the order of its keys."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def _format_key(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True)


def _get_model_fields(model: BaseModel, *, keep_generated: bool = False) -> Any:
    if model.__pydantic_root_model__:
        return vars(model)["root"]
    fields = dict(model.model_extra or {})
    for name, field in type(model).model_fields.items():
        value = vars(model)[name]
        published_name = field.validation_alias if isinstance(field.validation_alias, str) else name
        was_generated = name not in model.model_fields_set and is_generated(field, value)
        fields[published_name] = GENERATED if was_generated and not keep_generated else value
    return fields
