"""Parse the JSON and YAML inside a text, with the offset of each string.

Libraries need a complete, valid document. Here one can be truncated, or be part of a log or a page.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

from toolcrib.screening.names import compile_pattern

MAX_DEPTH = 32
"""A container at a multiple of this depth starts a new document, which bounds the callers' recursion."""

type Container = dict[str, Any] | list[Any]

_JSON_START = r"""[{\[](?=\s{0,200}+["'{\[(])"""
# Single quotes and parentheses are for Python's repr.
_JSON_TOKEN = r"""(?x) [\s,]*+ (?:
    (?P<open> [{\[(] ) | (?P<close> [}\])] )
  | (?P<string> "(?:[^"\\\n]|\\.)*+" | '(?:[^'\\\n]|\\.)*+' )
    (?: (?P<colon> \s*+: ) | (?=\s*+(?:[,}\])]|\Z)) )
  | [\w.+-]++ )
"""
_YAML_LINE = r"""(?mx) ^(?P<indent> [ \t]*+ ) (?P<dash> -[ ]++ )?
    (?: ["']?(?P<key> [\w./-]++(?::\d++)? )["']?: (?:[ \t]++|(?=\r?$)) )? (?P<value> [^\r\n]*+ )
"""
_YAML_SCALAR = r"""(?x) "((?:[^"\\]|\\.)*+)" | '((?:[^']|'')*+)' | ((?:\S|[ \t]++(?=[^#]))*+) """


class Scalar(str):
    """A string as it is written in the text, with its escapes. `offset` is its start index in the text."""

    offset: int

    def __new__(cls, value: str, offset: int) -> Self:
        scalar = super().__new__(cls, value)
        scalar.offset = offset
        return scalar


def parse_json_documents(text: str) -> list[Container]:
    """Return each object or array in `text`, up to its first syntax error. Other scalars become None."""
    documents: list[Container] = []
    position = 0
    while start := compile_pattern(_JSON_START).search(text, position):
        position, key = start.start(), ""
        stack: list[Container] = []
        while token := compile_pattern(_JSON_TOKEN).match(text, position):
            position = token.end()
            if token["open"]:
                container: Container = {} if token["open"] == "{" else []
                if len(stack) % MAX_DEPTH == 0:
                    documents.append(container)
                else:
                    _add_member(stack[-1], key, container)
                stack.append(container)
            elif token["close"]:
                stack.pop()
                if not stack:
                    break
            elif token["colon"]:
                key = token["string"][1:-1]
                continue
            elif token["string"]:
                _add_member(stack[-1], key, Scalar(token["string"][1:-1], token.start("string") + 1))
            else:
                _add_member(stack[-1], key, None)
            key = ""
    return documents


def _add_member(container: Container, key: str, value: Any) -> None:
    if isinstance(container, list):
        container.append(value)
    else:
        container[key] = value


@dataclass
class _Block:
    """A YAML mapping or sequence. `key` is its last key."""

    column: int
    container: Container
    key: str = ""


def parse_yaml_documents(text: str) -> list[Container]:
    """Return the block mappings and sequences in `text`. Any other line is skipped."""
    documents: list[Container] = []
    stack: list[_Block] = []

    def enter_block(column: int, container: Container) -> _Block:
        while stack and stack[-1].column > column:
            stack.pop()
        if stack and stack[-1].column == column:
            if isinstance(container, dict) and isinstance(stack[-1].container, list):
                stack.pop()  # A sequence can have the indentation of its key.
            if stack and stack[-1].column == column and type(stack[-1].container) is type(container):
                return stack[-1]
        parent = stack[-1] if len(stack) % MAX_DEPTH else None
        if parent is None or (isinstance(parent.container, dict) and parent.container[parent.key]):
            documents.append(container)
        else:
            _add_member(parent.container, parent.key, container)
        stack.append(_Block(column, container))
        return stack[-1]

    for line, value in _iter_yaml_lines(text):
        column = len(line["indent"])
        if line["dash"]:
            block = enter_block(column, [])
            column += len(line["dash"])
            if not line["key"]:
                _add_member(block.container, "", value)
        if line["key"]:
            block = enter_block(column, {})
            if line["key"] in block.container:  # A second document, with no separator before it.
                stack.pop()
                documents.append({})
                block = _Block(column, documents[-1])
                stack.append(block)
            block.key = line["key"]
            _add_member(block.container, block.key, value)
        elif line["value"].startswith(("---", "```")):
            stack.clear()
    return documents


def _iter_yaml_lines(text: str) -> Iterator[tuple[re.Match[str], Scalar]]:
    position = 0
    while position < len(text) and (line := compile_pattern(_YAML_LINE).search(text, position)):
        position = line.end() + 1
        scalar = compile_pattern(_YAML_SCALAR).match(text, *line.span("value"))
        assert scalar is not None
        assert scalar.lastindex is not None
        start, end = scalar.span(scalar.lastindex)
        if line["key"] and compile_pattern(r"[|>][+-]?\d?").fullmatch(scalar[0]):
            key_column = line.start("key") - line.start()
            start = end = line.end()
            while body := compile_pattern(r"\s*\n([ \t]*+)(\S[^\r\n]*+)").match(text, end):
                if len(body[1]) <= key_column:
                    break
                if start == end:
                    start = body.start(2)
                position = end = body.end()
        elif scalar[0].startswith("#"):
            end = start
        yield line, Scalar(text[start:end], start)
