"""Lossless coercion of the arguments that models send, guided by the exact schema.

This decides which JSON type each position accepts, and which fields exist. Bounds, patterns and conversion to
Python types are left to the validator, which on its own would accept `true` for 1.
"""

import math
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from decimal import Decimal
from typing import Any, NamedTuple

from toolcrib.schema.exact import (
    ALIAS_PATHS,
    BYTES_ENCODING,
    INPUT_VALIDATOR,
    Schema,
    accepts_null,
    get_member_schema,
    list_branches,
    resolve_aliases,
)
from toolcrib.schema.exact_json import (
    MAX_EXACT_INTEGER,
    NUMBER_LITERAL,
    NUMBER_TAG,
    ExactFloat,
    get_source_text,
    parse_exact_json,
)
from toolcrib.schema.patterns import PatternError, search_pattern
from toolcrib.schema.problems import MAX_PROBLEMS, MISSING_FIELD, UNKNOWN_FIELD, Path, Problem

MAX_DEPTH = 64
MAX_EXPANDED_DIGITS = 1_000_000
"""Per call. Digests and approvals write a number without its exponent, so `1e999` takes 1,000 digits."""

_INTEGER = re.compile(r"(-?[0-9]{1,400})(\.0+)?")
# The validator would read digits as a Unix time, and a bare date as midnight: both are guesses.
_FORMAT_PREFIXES = {
    "date": re.compile(r"\d{4}-\d\d-\d\d"),
    "date-time": re.compile(r"\d{4}-\d\d-\d\d[Tt ]\d"),
}
# Pydantic's decoders silently skip other characters.
_ENCODING_ALPHABETS = {
    "base64": re.compile(r"[A-Za-z0-9+/=\r\n]*"),
    "base64url": re.compile(r"[A-Za-z0-9+/_=\r\n-]*"),
}
# Formats that an empty string satisfies.
_TEXT_FORMATS = ("password", "binary", "regex", "byte", "text", "textarea", "html", "markdown")
# Exponents up to this size do not count towards MAX_EXPANDED_DIGITS.
MAX_FREE_EXPONENT = 32
_FREE_MAGNITUDE = 10.0**MAX_FREE_EXPONENT
_BLANKS = (None, "", "null")
_BLANK_MESSAGES = {
    blank: f'is "{blank}", which is not a valid value. To use the default, omit it' for blank in ("", "null")
}
_INVALID: Any = object()


class _UnionResult(NamedTuple):
    value: Any
    problems: list[Problem]
    dropped_count: int


class Coercer:
    """Coerces the arguments of one call.

    With `is_write`, blank text never selects a default. With `keeps_digits`, a number keeps its source text.
    In the arguments named by `strict_null_names`, at any depth, null never means absent.
    """

    def __init__(
        self, is_write: bool = False, keeps_digits: bool = False, strict_null_names: Collection[str] = ()
    ) -> None:
        self.value_count = 0
        """The number of fields and items that were visited."""
        self._is_write = is_write
        self._keeps_digits = keeps_digits
        self._strict_null_names = strict_null_names
        self._dropped_count = 0
        self._expanded_digits = 0
        self._union_cache: dict[tuple[Path, int], _UnionResult] | None = None

    def coerce_fields(
        self, raw: dict[str, Any], schema: Schema, path: Path, problems: list[Problem]
    ) -> dict[str, Any]:
        """Return the object as the schema expects it, or add to `problems`."""
        if ALIAS_PATHS in schema:
            raw = resolve_aliases(raw, schema)
        fields = schema.get("properties") or {}
        required = schema.get("required", ())
        coerced: dict[str, Any] = {}
        self.value_count += len(raw)
        for name, value in raw.items():
            if len(problems) >= MAX_PROBLEMS:
                return coerced
            field = fields.get(name)
            if field is None:
                if schema.get("additionalProperties") is False:
                    problems.append(Problem((*path, name), UNKNOWN_FIELD, schema))
                    continue
                field = get_member_schema(schema, name)
            elif value in _BLANKS and name not in required:
                if self._is_write and value is not None and not _accepts_text(value, field):
                    # An absent filter can widen a write to every record.
                    problems.append(Problem((*path, name), _BLANK_MESSAGES[value], field))
                    continue
                if _means_absent(value, field):
                    argument_name = path[0] if path else name
                    if argument_name in self._strict_null_names:
                        message = "is null, which the API does not accept here. Give a value, or omit it"
                        problems.append(Problem((*path, name), message, field))
                        continue
                    self._dropped_count += 1
                    continue
            coerced[name] = self._coerce_value(value, field, (*path, name), problems)
        for name in required:
            if name not in raw:
                problems.append(Problem((*path, name), MISSING_FIELD, get_member_schema(schema, name)))
        return coerced

    def _coerce_items(self, raw: list[Any], schema: Schema, path: Path, problems: list[Problem]) -> Any:
        coerced = []
        self.value_count += len(raw)
        for index, item in enumerate(raw):
            if len(problems) >= MAX_PROBLEMS:
                break
            coerced.append(
                self._coerce_value(item, get_member_schema(schema, index), (*path, index), problems)
            )
        return coerced

    def _coerce_value(self, value: Any, schema: Schema, path: Path, problems: list[Problem]) -> Any:
        if self._keeps_digits and type(value) is dict and NUMBER_TAG in value and len(value) == 1:
            number = _to_number(value[NUMBER_TAG], schema)
            if number is not _INVALID:
                value = number
        if "anyOf" in schema:
            return self._coerce_union(value, schema, path, problems)
        kind = schema.get("type")
        if kind is None:
            if not (self._is_write or self._keeps_digits):
                return value
            # There is nothing to coerce, but the limits on depth and on numbers apply.
            kind = _UNTYPED_KINDS.get(type(value))
            if kind is None:
                return value
        elif (value is None or value == "null") and accepts_null(schema):
            return None

        coerced = _CONVERTERS[kind](value, schema)
        if coerced is _INVALID:
            message = "has the wrong type"
            if kind == "string" and type(value) is str:
                message = "has the wrong format"
            elif kind == "number" and isinstance(value, float):
                message = "is too large or has too many digits"
            problems.append(Problem(path, message, schema))
            return value
        if kind == "number":
            if not self._keeps_digits and "type" in schema and type(value) is not int:
                coerced = float(coerced)
            if isinstance(coerced, ExactFloat) or abs(coerced) > _FREE_MAGNITUDE:
                self._count_expanded_digits(get_source_text(coerced), path, problems)
        elif kind == "string" and schema.get("format") == "decimal":
            self._count_expanded_digits(coerced, path, problems)

        if "enum" in schema:
            if coerced not in schema["enum"]:
                problems.append(Problem(path, "is not an allowed value", schema))
        elif kind == "object" or kind == "array":
            if len(path) > MAX_DEPTH:
                problems.append(Problem(path, f"is nested more than {MAX_DEPTH} levels deep", {}))
            elif kind == "object":
                return self.coerce_fields(coerced, schema, path, problems)
            else:
                return self._coerce_items(coerced, schema, path, problems)
        return coerced

    def _count_expanded_digits(self, text: str, path: Path, problems: list[Problem]) -> None:
        excess = abs(int(text.lower().partition("e")[2] or 0)) - MAX_FREE_EXPONENT
        if excess <= 0:
            return
        self._expanded_digits += excess
        if self._expanded_digits > MAX_EXPANDED_DIGITS:
            message = f"exceeds the limit of {MAX_EXPANDED_DIGITS:,} digits that a call's exponents may add"
            problems.append(Problem(path, message, {"type": "number"}))

    def _coerce_union(self, value: Any, schema: Schema, path: Path, problems: list[Problem]) -> Any:
        if (value is None or (value == "null" and not _accepts_text(value, schema))) and accepts_null(schema):
            return None
        branches = [branch for branch in list_branches(schema) if branch.get("type") != "null"]
        if len(branches) == 1:
            inner_problems: list[Problem] = []
            coerced = self._coerce_value(value, branches[0], path, inner_problems)
            for problem in inner_problems:
                # The union has the description, so a problem with the value itself refers to the union.
                problems.append(problem._replace(schema=schema) if problem.path == path else problem)
            return coerced

        # Every branch of an outer union visits the inner ones, which without a cache is exponential.
        outer_cache = self._union_cache
        cache = self._union_cache = {} if outer_cache is None else outer_cache
        dropped_before = self._dropped_count
        key = (path, id(schema))
        result = cache.get(key)
        if result is None:
            result = self._select_branch(value, schema, branches, path)
            if isinstance(value, dict | list | str):
                cache[key] = result
        self._union_cache = outer_cache
        self._dropped_count = dropped_before + result.dropped_count
        problems += result.problems
        return result.value

    def _select_branch(self, value: Any, schema: Schema, branches: list[Schema], path: Path) -> _UnionResult:
        """Prefer a branch that takes the value unchanged, then the one that drops the fewest fields."""
        candidates, failures = [], []
        for branch in branches:
            if isinstance(value, dict) and _has_other_tag(value, branch):
                continue
            inner_problems: list[Problem] = []
            self._dropped_count = 0
            coerced = self._coerce_value(value, branch, path, inner_problems)
            if inner_problems:
                if all(problem.path != path for problem in inner_problems):
                    failures.append(inner_problems)
            elif coerced == value and (type(value) is not str or _accepts_text(value, branch)):
                return _UnionResult(coerced, [], 0)
            else:
                candidates.append(_UnionResult(coerced, [], self._dropped_count))
        if candidates:
            return min(candidates, key=lambda result: (result.value == value, result.dropped_count))
        if failures:
            return _UnionResult(value, _select_failure(failures)[:MAX_PROBLEMS], 0)
        return _UnionResult(value, [Problem(path, "fits none of the allowed forms", schema)], 0)


class DeferringCoercer(Coercer):
    """Leaves a value that cannot be coerced unchanged, if the author's validator may convert it.

    Validate its output with `ArgumentType.validate_deferred`, which checks what the author's code returns.
    """

    def _coerce_value(self, value: Any, schema: Schema, path: Path, problems: list[Problem]) -> Any:
        if not _has_input_validator(schema):
            return super()._coerce_value(value, schema, path, problems)
        inner_problems: list[Problem] = []
        coerced = super()._coerce_value(value, schema, path, inner_problems)
        # Deferring blank text would give a write other values than a later validation without `is_write`.
        has_blank = any(problem.message in _BLANK_MESSAGES.values() for problem in inner_problems)
        if inner_problems and not has_blank:
            return super()._coerce_value(value, {}, path, problems)
        problems += inner_problems
        return coerced


def _has_input_validator(schema: Schema) -> bool:
    return INPUT_VALIDATOR in schema or any(map(_has_input_validator, schema.get("anyOf", ())))


def _select_failure(failures: list[list[Problem]]) -> list[Problem]:
    """Return the shortest of the branches' problem lists. A missing tag gets the values of every branch."""
    selected = []
    for problem in min(failures, key=len):
        if problem.message == MISSING_FIELD and "enum" in problem.schema:
            tags = [other.schema for failure in failures for other in failure if other.path == problem.path]
            problem = problem._replace(schema={"anyOf": tags})
        selected.append(problem)
    return selected


def is_coercible(value: Any, schema: Schema) -> bool:
    """Return whether `value` converts without loss to the type and format of `schema`."""
    return _CONVERTERS[schema["type"]](value, schema) is not _INVALID


def is_absent(raw: dict[str, Any], name: str, schema: Schema) -> bool:
    return name not in raw or (raw[name] in _BLANKS and _means_absent(raw[name], schema))


def _means_absent(blank: str | None, schema: Schema) -> bool:
    """Models fill optional fields with blanks. A blank that `schema` does not accept selects the default."""
    if blank != "" and accepts_null(schema):
        return False
    return blank is None or not _accepts_text(blank, schema)


def _accepts_text(text: str, schema: Schema) -> bool:
    for branch in list_branches(schema):
        if branch.get("type", "string") != "string" or text not in branch.get("enum", [text]):
            continue
        if "format" in branch and branch["format"] not in _TEXT_FORMATS:
            continue
        if not branch.get("minLength", 0) <= len(text) <= branch.get("maxLength", len(text)):
            continue
        if "pattern" in branch:
            with suppress(PatternError):  # The validator decides, or reports the pattern.
                if not search_pattern(branch["pattern"], text):
                    continue
        return True
    return False


def _has_other_tag(value: dict[str, Any], branch: Schema) -> bool:
    """Exclude a branch without descending into `value`, which keeps nested tagged unions linear."""
    return any(
        isinstance(value.get(name), str) and value[name] not in ("", "null", *field["enum"])
        for name, field in branch.get("properties", {}).items()
        if field.get("type") == "string" and len(field.get("enum", ())) == 1 and INPUT_VALIDATOR not in field
    )


def _to_string(value: Any, schema: Schema) -> Any:
    format_name = schema.get("format")
    if format_name == "decimal":
        if not isinstance(value, str | int | float):
            return _INVALID
        text = value.text if isinstance(value, ExactFloat) else str(value)
        return text if NUMBER_LITERAL.fullmatch(text) else _INVALID
    if type(value) is not str:
        return _INVALID
    if format_name is None:
        return value
    if format_name in _FORMAT_PREFIXES and not _FORMAT_PREFIXES[format_name].match(value):
        return _INVALID
    if BYTES_ENCODING in schema and not _ENCODING_ALPHABETS[schema[BYTES_ENCODING]].fullmatch(value):
        return _INVALID
    return value


def _to_integer(value: Any, schema: Schema) -> Any:
    if type(value) is int:
        return value
    if isinstance(value, float) and value.is_integer() and abs(value) < MAX_EXACT_INTEGER:
        text = get_source_text(value)
        return int(value) if NUMBER_LITERAL.fullmatch(text) and Decimal(text) == int(value) else _INVALID
    if type(value) is str and (digits := _INTEGER.fullmatch(value)):
        return int(digits[1])
    return _INVALID


def _to_number(value: Any, schema: Schema) -> Any:
    if type(value) is str and NUMBER_LITERAL.fullmatch(value):
        value = parse_exact_json(str(Decimal(value)))  # Decimal rewrites "+.5" and "007" as JSON.
    if isinstance(value, ExactFloat) and not NUMBER_LITERAL.fullmatch(value.text):
        return _INVALID
    if isinstance(value, float):
        return value if math.isfinite(value) else _INVALID
    return value if type(value) is int and abs(value) < 1e308 else _INVALID


def _to_boolean(value: Any, schema: Schema) -> Any:
    if type(value) is str:
        return {"true": True, "false": False}.get(value.lower(), _INVALID)
    return value if type(value) is bool else _INVALID


def _build_json_decoder(expected_type: type) -> Callable[[Any, Schema], Any]:
    def decode_value(value: Any, schema: Schema) -> Any:
        if type(value) is str:
            with suppress(ValueError, RecursionError):
                value = parse_exact_json(value)
        return value if type(value) is expected_type else _INVALID

    return decode_value


_CONVERTERS: dict[str, Callable[[Any, Schema], Any]] = {
    "string": _to_string,
    "integer": _to_integer,
    "number": _to_number,
    "boolean": _to_boolean,
    "object": _build_json_decoder(dict),
    "array": _build_json_decoder(list),
    "null": _build_json_decoder(type(None)),
}
_UNTYPED_KINDS: dict[type, str] = {dict: "object", list: "array", float: "number", ExactFloat: "number"}
