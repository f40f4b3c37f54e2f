"""Terminal output and errors of commands."""

import json
import logging
import os
import shutil
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from toolcrib.display import escape_invisible, format_field_name, format_literal

_CONTINUATION_PREFIX = "... "


class CommandError(Exception):
    """Ends a command. The message is printed to stderr without a traceback."""

    exit_code = 1


class UsageError(CommandError):
    exit_code = 2


def escape_output(text: str) -> str:
    """Escape control and invisible characters, except tabs and line feeds."""
    return escape_invisible(text.replace("\r\n", "\n"), allowed="\t\n", escape_homoglyphs=False)


def print_text(text: str) -> None:
    print(escape_output(text), flush=True)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2), flush=True)


def print_result(text: str, data: object, *, as_json: bool) -> None:
    if as_json:
        print_json(data)
    else:
        print_text(text)


def print_stream(items: Iterable[tuple[str, object]], text_if_empty: str, *, as_json: bool) -> None:
    """Print each item's text, or a JSON array of each item's data, in constant memory."""
    is_empty = True
    for text, data in items:
        if as_json:
            print("[" if is_empty else ",")
            print(textwrap.indent(json.dumps(data, indent=2), "  "), end="")
        else:
            print_text(text if is_empty else f"\n{text}")
        is_empty = False
    if is_empty:
        print_result(text_if_empty, [], as_json=as_json)
    elif as_json:
        print("\n]", flush=True)


def format_call(
    heading: str,
    fields: Mapping[str, object],
    arguments: Mapping[str, Any] | None,
    scope: Mapping[str, Any] | None = None,
) -> str:
    """Format a stored call with one line per value. Falsy `fields` are omitted."""
    lines = [heading, *(f"  {label + ':':<13}{value}" for label, value in fields.items() if value)]
    if arguments is None:
        lines.append("  The arguments were too large to store.")
    else:
        lines += _iter_value_lines("Arguments:", arguments, "  ")
    if scope:
        lines += _iter_value_lines("Scope:", dict(scope), "  ")
    return format_lines(lines)


def format_lines(lines: Iterable[str]) -> str:
    """Join `lines`, escaped and wrapped so that text inside one cannot forge another line."""
    width = max(shutil.get_terminal_size().columns, 40) - 1
    return "\n".join(part for line in lines for part in _wrap_line(escape_invisible(line), width))


def _iter_value_lines(label: str, value: object, indent: str) -> Iterator[str]:
    if not value or not isinstance(value, dict | list):
        yield f"{indent}{label} {format_literal(value)}"
        return
    yield indent + label
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _iter_value_lines(f"{format_field_name(name)}:", item, indent + "  ")
    else:
        for item in value:
            yield from _iter_value_lines("-", item, indent + "  ")


def _wrap_line(line: str, width: int) -> Iterator[str]:
    """Prefix continuation lines. If the terminal wrapped them, padded text could imitate another field."""
    part, column = "", 0
    for character in line:
        character_width = 1 if character < "\u1100" else 2  # Wide characters start at U+1100.
        if column + character_width > width:
            yield part
            part, column = _CONTINUATION_PREFIX, len(_CONTINUATION_PREFIX)
        part += character
        column += character_width
    yield part


class _EscapingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        from toolcrib.screening import redact

        return escape_output(redact(super().format(record)))


def log_to_stderr(level: int) -> None:
    from toolcrib.screening.known_secrets import register_secret_settings

    register_secret_settings(os.environ)
    handler = logging.StreamHandler()
    handler.setFormatter(_EscapingFormatter("%(asctime)s %(levelname)s %(name)s: %(message)s", "%H:%M:%S"))
    logging.basicConfig(level=level, handlers=[handler])
