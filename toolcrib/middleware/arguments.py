"""Coerce and validate what the client sent."""

import re
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from msgspec.structs import replace
from pydantic_core import to_json

from toolcrib.context import CallContext, Middleware
from toolcrib.definitions.model import Definition, Resource, Tool
from toolcrib.errors import ToolError
from toolcrib.middleware.runtime import Runtime
from toolcrib.schema.canonical import canonicalize
from toolcrib.schema.problems import Path
from toolcrib.screening import redact_data
from toolcrib.screening.redaction import MARKER_START


def build_validation(definition: Definition, runtime: Runtime) -> Middleware:
    validate = build_argument_validator(definition, runtime)
    return lambda context, call_next: call_next(validate(context))


def build_argument_validator(
    definition: Definition, runtime: Runtime
) -> Callable[[CallContext], CallContext]:
    """Return a function that gives a context its validated arguments, or raises INVALID_ARGUMENT."""
    parameters = definition.parameters
    template = definition.template if isinstance(definition, Resource) else None
    ignored_names = runtime.ignored_arguments.difference(parameters.schema["properties"])
    is_write = isinstance(definition, Tool) and definition.effect != "read"
    captures_content = runtime.settings.captures_content

    def validate(context: CallContext) -> CallContext:
        raw_arguments = context.raw_arguments if template is None else template.match(context.uri)
        if context.parse_error or raw_arguments is None:
            raise ToolError("INVALID_ARGUMENT", context.parse_error or "The arguments could not be parsed.")
        if ignored_names:
            raw_arguments = {
                name: value for name, value in raw_arguments.items() if name not in ignored_names
            }
        if is_write:
            _reject_markers(raw_arguments)
        arguments = parameters.validate_arguments(raw_arguments, is_write=is_write)
        if captures_content:  # Only now: before validation, declared secrets are plain strings.
            context.record.captured_arguments = _encode_for_span(arguments)
        return replace(context, arguments=arguments, raw_arguments=raw_arguments)

    return validate


def _encode_for_span(arguments: dict[str, Any]) -> str | None:
    try:
        return to_json(redact_data(canonicalize(arguments, mask_secrets=True, normalize=False))).decode()
    except ValueError, RecursionError:  # A validator may have produced anything.
        return None


def _reject_markers(arguments: dict[str, Any]) -> None:
    """A write would store a redaction marker in place of the secret that it stands for."""
    path = _find_marker(arguments)
    if path is None:
        return
    from toolcrib.schema.problems import format_path

    name = format_path(path)
    raise ToolError(
        "INVALID_ARGUMENT",
        f"{name} contains a redaction marker, which would overwrite the real value. Nothing ran.",
        hint="Omit the redacted field if it should stay unchanged, or ask the user for its value.",
        details={"fields": [name]},
    )


def _find_marker(arguments: dict[str, Any]) -> Path | None:
    search = _compile_marker_pattern().search
    # An explicit stack, because the depth has not been checked yet.
    stack: list[Iterator[tuple[Any, Any]]] = [iter(arguments.items())]
    path: list[str | int] = []
    while stack:
        for key, value in stack[-1]:
            if (isinstance(value, str) and search(value)) or (isinstance(key, str) and search(key)):
                return (*path, key)
            if isinstance(value, dict | list):
                stack.append(iter(value.items()) if isinstance(value, dict) else enumerate(value))
                path.append(key)
                break
        else:
            stack.pop()
            del path[-1:]
    return None


@cache
def _compile_marker_pattern() -> re.Pattern[str]:
    """Each character may be literal, percent-encoded or JSON-escaped. An escape may be escaped again."""
    percent = "%(?:25){0,4}"
    backslashes = rf"(?:\\|{percent}5[Cc]){{1,16}}"
    alternatives = []
    for character in MARKER_START:
        code = f"(?i:{ord(character):02x})"
        alternatives.append(f"(?:{re.escape(character)}|{percent}{code}|{backslashes}u00{code})")
    # The lookahead lets the search skip ordinary text quickly.
    return re.compile(rf"(?=[{re.escape(MARKER_START[0])}%\\])" + "".join(alternatives))
