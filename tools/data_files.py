"""Read the data files that people write for the example suites.

A value is either read as written or refused with `MISCONFIGURED`, which names the file, the record and
the cause. Messages omit values, because they go to a model that asked about a different record.
"""

import json
import re
from collections import Counter
from collections.abc import Mapping
from decimal import Decimal
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator

from toolcrib import ToolError

MAX_REPORTED_ERRORS = 5
SAMPLE_TEXT = "This is sample text."
"""Marks a shipped Markdown file, for its readers and for `toolcrib doctor`."""

_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_KEY_SEPARATORS = re.compile(r"[\s_-]")
_ADVICE_BY_ERROR_TYPE = {
    "missing": "add this key",
    "model_type": "write an object of keys and values",
    "list_type": "write a list",
    "string_type": "write text in quotes",
    "decimal_parsing": 'write a number such as "1234.50", with no currency or thousands separator',
    "decimal_type": 'write a number such as "1234.50"',
    "timezone_aware": 'add a time zone, as in "2026-11-02T09:00:00Z"',
}


class _DuplicateKeyObject(dict[str, Any]):
    """A JSON object with a duplicate key. Validation rejects it, when the record's location is known."""

    duplicate_key: str


class FileRecord(BaseModel):
    """An object in a file. Keys match in any letter case, with or without separators.

    An unknown key is refused: it may be a misspelt optional key, whose default would replace the value.
    """

    model_config = ConfigDict(defer_build=True, str_strip_whitespace=True)

    @model_validator(mode="before")
    @classmethod
    def _match_keys(cls, record: Any) -> Any:
        if isinstance(record, _DuplicateKeyObject):
            raise ValueError(f"the key {record.duplicate_key[:50]!r} appears twice; keep one")
        if not isinstance(record, dict) or record.keys() <= cls.__pydantic_fields__.keys():
            return record
        field_names = {_normalize_key(name): name for name in cls.model_fields}
        matched = {}
        for key, value in record.items():
            name = field_names.get(_normalize_key(key))
            if name is None:
                raise ValueError(f"the key {key[:50]!r} is unknown; use {', '.join(cls.model_fields)}")
            if name in matched:
                raise ValueError(f"the key {name!r} appears twice; keep one")
            matched[name] = value
        return matched


def _require_iso_date(value: Any) -> Any:
    # 02/11/2026 is ambiguous, and pydantic would read 20261102 as seconds since 1970.
    if not isinstance(value, str) or not _ISO_DATE.match(value.strip()):
        raise ValueError('write the date as YYYY-MM-DD, such as "2026-11-02"')
    return value.strip()


ISO_DATE = BeforeValidator(_require_iso_date)
LOWER_CASE = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
UPPER_CASE = BeforeValidator(lambda value: value.strip().upper() if isinstance(value, str) else value)


def read_json(path: Path) -> Any:
    """Parse the file at `path`. Fractions become `Decimal`, so that amounts keep their digits."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        return json.loads(text, parse_float=Decimal, object_pairs_hook=_build_object)
    except OSError as error:
        raise build_configuration_error(f"{path.name} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise build_configuration_error(f"{path.name} is not UTF-8. Save it as UTF-8.") from None
    except json.JSONDecodeError as error:
        raise build_configuration_error(f"{path.name} is not valid JSON: {error}.") from None
    except ValueError, ArithmeticError, RecursionError:
        message = f"{path.name} has a number that is too large, or values that are nested too deeply."
        raise build_configuration_error(message) from None


def parse_record[T: FileRecord](model: type[T], record: Any, location: str, id_key: str = "") -> T:
    """Validate `record`. An error begins with `location`, and the record's value for `id_key`."""
    try:
        return model.model_validate(record)
    except ValidationError as error:
        if isinstance(record, dict) and isinstance(record.get(id_key), str):
            location += f" ({record[id_key][:50]!r})"
        causes = [_describe_error(detail) for detail in error.errors()[:MAX_REPORTED_ERRORS]]
        raise build_configuration_error(f"{location}: {' '.join(causes)}") from None


def build_configuration_error(message: str) -> ToolError:
    hint = "Do not retry. Pass this message to the server's owner."
    # Without no_effect, a custom code raised in a write would block the action as an unknown outcome.
    return ToolError("MISCONFIGURED", message, hint=hint, no_effect=True)


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) == len(pairs):
        return record
    duplicate_record = _DuplicateKeyObject(record)
    [(duplicate_record.duplicate_key, _)] = Counter(key for key, _ in pairs).most_common(1)
    return duplicate_record


@cache
def _normalize_key(key: str) -> str:
    return _KEY_SEPARATORS.sub("", key).lower()


def _describe_error(error: Mapping[str, Any]) -> str:
    steps = [f" (item {step + 1})" if isinstance(step, int) else f".{step}" for step in error["loc"]]
    advice = _ADVICE_BY_ERROR_TYPE.get(error["type"]) or error["msg"].removeprefix("Value error, ")
    if not steps:
        return f"{advice}."
    return f"At {''.join(steps)[1:]}, {advice[0].lower()}{advice[1:]}."
