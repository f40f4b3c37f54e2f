"""Invalid arguments, reported as one INVALID_ARGUMENT error from which a model can correct its call."""

from typing import Any, NamedTuple

from pydantic import ValidationError

from toolcrib.errors import ToolError
from toolcrib.schema.bounded import list_errors
from toolcrib.schema.descriptions import describe_expected
from toolcrib.schema.exact import Schema, find_member_schema, get_description, list_branches
from toolcrib.text import find_similar, replace_surrogates

MAX_PROBLEMS = 10
UNKNOWN_FIELD = "is not a known field"
MISSING_FIELD = "is missing"

_MAX_NAME_LENGTH = 64
_MAX_MESSAGE_LENGTH = 500

type Path = tuple[str | int, ...]


class Problem(NamedTuple):
    path: Path
    message: str
    """The predicate of a sentence whose subject is the path."""
    schema: Schema
    """The schema of the value at `path`. For an unknown field, the schema of the object that holds it."""

    def overlaps(self, other: Problem) -> bool:
        """Return whether one path is a prefix of the other."""
        return all(left == right for left, right in zip(self.path, other.path, strict=False))


def build_invalid_argument_error(problems: list[Problem]) -> ToolError:
    problems_by_path: dict[Path, Problem] = {}
    for problem in problems:
        problems_by_path.setdefault(problem.path, problem)
    reported = list(problems_by_path.values())[:MAX_PROBLEMS]
    names, messages, hints = [], [], []
    for problem in reported:
        name = format_path(problem.path)
        label = f"{name}: " if len(reported) > 1 else ""
        names.append(name)
        messages.append(f"{name} {problem.message}.")
        hints.append(label + _format_hint(problem))
    return ToolError("INVALID_ARGUMENT", " ".join(messages), hint=" ".join(hints), details={"fields": names})


def list_problems(error: ValidationError, name: str, value: Any, schema: Schema) -> list[Problem]:
    """Convert pydantic's `error` for the argument `name`, which has `value` and `schema`, to problems."""
    return [_convert_error(details, (name,), value, schema) for details in list_errors(error, MAX_PROBLEMS)]


def _convert_error(details: Any, path: Path, value: Any, schema: Schema) -> Problem:
    parent_schema = schema
    for key in details["loc"]:
        # A location also holds the names of union members, which are not keys of the data.
        is_member = isinstance(value, dict) and key in value
        if is_member or (type(value) is list and key in range(len(value))):
            parent_schema = schema
            path, value, schema = (*path, key), value[key], find_member_schema(schema, key)
    # Coercion finds these two first, unless the object was passed unchanged to the author's validator.
    if details["type"] == "missing" and isinstance(value, dict):
        key = details["loc"][-1]
        return Problem((*path, key), MISSING_FIELD, find_member_schema(schema, key))
    if details["type"] == "extra_forbidden" and len(path) > 1 and path[-1] == details["loc"][-1]:
        return Problem(path, UNKNOWN_FIELD, parent_schema)
    return Problem(path, _format_message(details), schema)


def _format_message(details: Any) -> str:
    if details["type"] == "string_pattern_mismatch":
        return "has the wrong format"
    cause = details.get("ctx", {}).get("error")
    # A validator raises a plain ValueError for the caller to read. Other exceptions may hold internal data.
    if isinstance(cause, Exception) and type(cause) is not ValueError:
        return "is not valid"
    message = details["msg"].removeprefix("Value error, ").rstrip(".")
    return f"is not valid: {message[:_MAX_MESSAGE_LENGTH]}"


def format_path(path: Path) -> str:
    steps = (f"[{key}]" if isinstance(key, int) else f".{key[:_MAX_NAME_LENGTH]}" for key in path)
    return replace_surrogates("".join(steps)[1:]) or "The call"


def _format_hint(problem: Problem) -> str:
    if problem.message != UNKNOWN_FIELD:
        return f"{get_description(problem.schema)} Send {describe_expected(problem.schema)}.".strip()
    branches = list_branches(problem.schema)
    known_names = dict.fromkeys(name for branch in branches for name in branch.get("properties", ()))
    similar = find_similar(str(problem.path[-1])[:_MAX_NAME_LENGTH], known_names)
    advice = f"Did you mean {similar[0]}?" if similar else "Leave it out."
    return f"{advice} Known fields: {', '.join(known_names) or 'none'}."
