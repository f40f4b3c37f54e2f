"""Replace each credential in a text, JSON data or a log record with a marker that names its kind."""

import json
import logging
import os
import re
import traceback
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import pairwise
from typing import Any

from pydantic_core import to_json

from toolcrib.screening import prefilter
from toolcrib.screening.known_secrets import KNOWN_SECRETS, register_secret_settings

MARKER_START = "(REDACTED:"
MAX_ESCAPE_DEPTH = 3
"""JSON in a string in JSON in a string. Each level is one more pass over the text."""

_SCAN_BATCH_SIZE = 16
_CREDENTIAL_HEADERS = ("authorization", "set-cookie", "cookie")
_ESCAPE = r'\\(?:u[0-9a-fA-F]{4}|["\\/bfnrt])'
_STRING_LITERAL = r'"((?:[^"\\\n]|\\.)*+)'
# Much prose parses as YAML, so only a text that matches this is parsed.
_YAML_INDICATOR = (
    r"""kind: ["']?Secret|type: Opaque|(?i:keys|auths|passwords?|secrets): *+\r?\n|ParameterKey:"""
)


def redact(text: str, *, is_cursor: bool = False) -> str:
    """Replace each credential with a marker such as `(REDACTED:password)`, also in embedded JSON and YAML.

    With `is_cursor`, `text` is a page cursor, whose own signature is kept.
    """
    if not prefilter.may_contain_secret(text):
        return text
    parts, position = [], 0
    spans = list(_find_text_spans(text, MAX_ESCAPE_DEPTH, is_cursor))
    spans += _find_document_spans(text, MAX_ESCAPE_DEPTH)
    for start, end, kind in sorted(spans, key=lambda span: (span[0], -span[1])):
        if start >= position:
            parts += [text[position:start], _format_marker(kind)]
        position = max(position, end)
    return "".join([*parts, text[position:]])


def redact_data(value: Any) -> Any:
    """Replace the credentials in JSON data: those inside strings, and values of keys such as "password".

    `value` is not modified, and shares its unchanged containers with the result.
    """
    return _redact_value("", value, scan_text=True)


@cache
def install_log_redaction() -> None:
    """Redact every log record of the process. Later calls do nothing.

    This wraps the record factory: on Azure the worker owns the handlers, and a logger's filters miss the
    records of its children.
    """
    register_secret_settings(os.environ)  # Start-up may log before any call has registered them.
    create_record = logging.getLogRecordFactory()

    def create_redacted_record(*arguments: Any, **options: Any) -> logging.LogRecord:
        record = create_record(*arguments, **options)
        # The formatter of uvicorn's access log unpacks `args`, and fails on a record without them.
        if record.name != "uvicorn.access":
            _redact_record(record)
        return record

    logging.setLogRecordFactory(create_redacted_record)


def _redact_record(record: logging.LogRecord) -> None:
    try:
        text = record.getMessage()
    except Exception:  # logging would print the arguments unredacted.
        text = str(record.msg)
        record.args = ()
    if isinstance(record.exc_info, tuple) and record.exc_info[1]:
        text += "\n" + "".join(traceback.format_exception(*record.exc_info)).rstrip()
    if (redacted := redact(text)) != text:
        # Exporters read the exception itself, so only its redacted text may remain.
        record.msg, record.args, record.exc_info = redacted, (), None


def _format_marker(kind: str) -> str:
    """The marker's characters are legal in every part of a URL, and need no escape in JSON."""
    return f"{MARKER_START}{kind})"


def _redact_value(name: str, value: Any, scan_text: bool) -> Any:
    """Without `scan_text`, only names and structure count: the caller has scanned the strings already."""
    if isinstance(value, dict | list) and _is_clean(name, value):
        return value
    if isinstance(value, Mapping):
        return _redact_object(name, value, scan_text)
    if isinstance(value, list | tuple):
        return _redact_list(name, value, scan_text)
    is_pin = type(value) is int and value > 999
    if not (isinstance(value, str) or is_pin) or not prefilter.may_contain_secret(f"{name} {value}"):
        return value

    from toolcrib.screening import names

    kind = names.classify_value(name, str(value))
    if is_pin:
        return _format_marker(kind) if kind == "password" else value
    if kind:
        return _format_marker(kind)
    if not scan_text:
        return value
    for header in _CREDENTIAL_HEADERS:
        if name.lower().endswith(header):  # The patterns need the name and the value together.
            return redact(f"{header}: {value}").removeprefix(f"{header}: ")
    return redact(value, is_cursor=names.is_cursor_name(name))


def _is_clean(name: str, data: Any) -> bool:
    """Prefilter the serialised data, which is much faster than prefiltering each value."""
    try:
        return not prefilter.may_contain_secret(f"{name} {to_json(data).decode()}")
    except ValueError:  # It cannot be serialised, as with a lone surrogate.
        return False


def _redact_list(name: str, items: Sequence[Any], scan_text: bool) -> list[Any]:
    from toolcrib.screening import names

    if _is_pair(items) and names.is_cursor_name(items[0]) and names.find_rule(name) is None:
        name = items[0]
    redacted: list[Any] = []
    for start in range(0, len(items), _SCAN_BATCH_SIZE):
        batch = items[start : start + _SCAN_BATCH_SIZE]
        if _is_clean(name, batch):
            redacted += batch
        else:
            redacted += [_redact_value(name, item, scan_text) for item in batch]
    if items and all(map(_is_pair, items)):
        redacted = _redact_pairs(name, redacted, scan_text)
    elif len(items) >= 2 and isinstance(items[0], str) and _starts_with_pair(items):
        redacted[:2] = _redact_pairs(name, [redacted[:2]], scan_text)[0]
    if any(isinstance(item, str) and item.startswith("-") for item in items):
        _redact_command_arguments(items, redacted)
    return redacted


def _redact_command_arguments(items: Sequence[Any], redacted: list[Any]) -> None:
    """Treat `items` as a command's argument list, and update its copy `redacted` in place."""
    from toolcrib.screening import credentials

    for index, (option, argument) in enumerate(pairwise(items), start=1):
        is_long_option = isinstance(option, str) and option.startswith("--") and "=" not in option
        if not is_long_option or not isinstance(argument, str):
            continue
        if kind := credentials.classify_option(option, argument):
            redacted[index] = _format_marker(kind)
    arguments = [item if isinstance(item, str) else "_" for item in redacted]
    for index, offset, kind in credentials.find_argument_credentials(arguments):
        redacted[index] = arguments[index][:offset] + _format_marker(kind)


def _is_pair(item: Any) -> bool:
    return isinstance(item, list | tuple) and len(item) == 2 and isinstance(item[0], str)


def _is_nested(value: Any) -> bool:
    members = list(value.values()) if isinstance(value, Mapping) else value
    return isinstance(members, list) and any(isinstance(item, list | tuple | Mapping) for item in members)


def _starts_with_pair(items: Sequence[Any]) -> bool:
    """Outside a list of pairs, ["password", "x"] can be two names, so the header or the value decides."""
    from toolcrib.screening import names

    header = items[0].lower()
    if len(items) == 2 and (header in _CREDENTIAL_HEADERS or header.startswith(("x-", "ocp-", "api-"))):
        return True
    if not isinstance(items[1], str) or names.find_rule(items[0]) is None:
        return False
    return bool(names.compile_pattern(names.OPAQUE_VALUE).fullmatch(items[1]))


def _redact_pairs(name: str, pairs: Sequence[Any], scan_text: bool) -> list[Any]:
    """Classify each [name, value] pair, as of headers or `dict.items()`, as a field of one object."""
    from toolcrib.screening.records import Record, is_field_name

    record = Record(name, dict(pairs))
    redacted = []
    for key, value in pairs:
        # A nested value has been redacted already, and a second pass at each level would be exponential.
        if not (_is_nested(value) or is_field_name(value) or _is_clean("", [key, value])):
            if kind := record.classify_field(key, value):
                value = _replace_strings(value, _format_marker(kind))
            else:
                value = _redact_value(record.get_effective_name(key, value), value, scan_text)
        redacted.append([key, value])
    return redacted


def _redact_row(column_names: list[str], row: Any) -> Any:
    if not isinstance(row, list):
        return row
    cells = [
        _redact_value(name, cell, scan_text=False) if isinstance(cell, str) else cell
        for name, cell in zip(column_names, row, strict=False)
    ]
    return cells + row[len(cells) :]


def _redact_object(name: str, fields: Mapping[Any, Any], scan_text: bool) -> dict[Any, Any]:
    from toolcrib.screening.records import Record

    record = Record(name, fields)
    redacted = {}
    for index, (key, item) in enumerate(fields.items()):
        redacted_key = redact(key) if scan_text and isinstance(key, str) else key
        if redacted_key != key and (redacted_key in redacted or redacted_key in fields):
            redacted_key = f"{redacted_key} {index}"
        if kind := record.classify_field(str(key), item):
            redacted[redacted_key] = _replace_strings(item, _format_marker(kind))
            continue
        effective_name = record.get_effective_name(str(key), item)
        if not scan_text and isinstance(item, str) and effective_name == key:
            # The text scan has classified this `name: value`, and can distinguish it from prose.
            redacted[redacted_key] = item
            continue
        redacted[redacted_key] = _redact_value(effective_name, item, scan_text)
        if isinstance(item, list) and (column_names := record.get_column_names(str(key))):
            redacted[redacted_key] = [_redact_row(column_names, row) for row in redacted[redacted_key]]
    return redacted


def _replace_strings(value: Any, marker: str) -> Any:
    if isinstance(value, Mapping):
        return {key: _replace_strings(item, marker) for key, item in value.items()}
    return marker if isinstance(value, str) and value else value


def _find_text_spans(text: str, depth: int, is_cursor: bool) -> Iterator[tuple[int, int, str]]:
    from toolcrib.screening import credentials

    yield from credentials.find_spans(text, is_cursor=is_cursor)
    for secret, kind in KNOWN_SECRETS.kinds_by_form.items():
        if secret in text:
            yield from ((*match.span(), kind) for match in re.finditer(re.escape(secret), text))
    if depth and "\\" in text:
        unescaped = _UnescapedText(text)
        if unescaped.text != text:
            for start, end, kind in _find_text_spans(unescaped.text, depth - 1, is_cursor):
                yield unescaped.map_offset(start), unescaped.map_offset(end), kind


def _find_document_spans(text: str, depth: int) -> Iterator[tuple[int, int, str]]:
    """Apply the rules for data to the JSON and YAML in `text`, and in its string literals."""
    from toolcrib.screening import documents

    parsed_documents = documents.parse_json_documents(text)
    if re.search(_YAML_INDICATOR, text):
        parsed_documents += documents.parse_yaml_documents(text)
    for document in parsed_documents:
        yield from _find_replaced_spans(document, _redact_value("", document, scan_text=False))
    if depth and ("\\" in text or "'" in text):
        for literal in re.finditer(_STRING_LITERAL, text):
            if ("\\" in literal[1] or "'" in literal[1]) and prefilter.may_contain_secret(literal[1]):
                unescaped, offset = _UnescapedText(literal[1]), literal.start(1)
                for start, end, kind in _find_document_spans(unescaped.text, depth - 1):
                    yield offset + unescaped.map_offset(start), offset + unescaped.map_offset(end), kind


def _find_replaced_spans(original: Any, redacted: Any) -> Iterator[tuple[int, int, str]]:
    if redacted is original:
        return
    if isinstance(original, dict):
        for key, item in original.items():
            yield from _find_replaced_spans(item, redacted[key])
    elif isinstance(original, list):
        for item, redacted_item in zip(original, redacted, strict=True):
            yield from _find_replaced_spans(item, redacted_item)
    elif redacted != original:
        prefix, _, kind = redacted.rpartition(MARKER_START)
        yield original.offset + len(prefix), original.offset + len(original), kind.removesuffix(")")


class _UnescapedText:
    """A text with its JSON escapes decoded, and a mapping back to offsets in the original."""

    def __init__(self, escaped: str) -> None:
        self._positions: list[int] = []
        self._shifts = [0]
        self.text = re.sub(_ESCAPE, self._decode_escape, escaped)

    def map_offset(self, position: int) -> int:
        """Return the offset in the original of `position` in `text`."""
        return position + self._shifts[bisect_left(self._positions, position)]

    def _decode_escape(self, escape: re.Match[str]) -> str:
        self._positions.append(escape.start() - self._shifts[-1])
        self._shifts.append(self._shifts[-1] + len(escape[0]) - 1)
        return str(json.loads(f'"{escape[0]}"'))
