"""Hints for common YAML and JSON syntax errors whose cause the parser's message does not name."""

import re

_CODE_FENCE_HINT = "Remove the ``` lines of Markdown."
_YAML_HINTS_BY_PATTERN = {
    r"^\s*```": _CODE_FENCE_HINT,
    r"^ *\t": "Indent with spaces, not tabs.",
    r"^ *\xa0|[:-]\xa0": "Replace each no-break space (U+00A0) with a plain one.",
}


def explain_yaml_error(content: bytes, line: int) -> str:
    """Return a hint for an error at the 1-based `line`, whose cause may be the previous content line."""
    lines = content.decode("utf-8-sig", errors="replace").split("\n")
    preceding_lines = [text for text in lines[: line - 1] if text.partition("#")[0].strip(" \r")]
    for text in lines[line - 1 : line] + preceding_lines[-1:]:
        for pattern, hint in _YAML_HINTS_BY_PATTERN.items():
            if re.search(pattern, text):
                return hint
    return "Check the indentation, and quote text that contains : # { } or starts with *."


def explain_json_error(text: str, position: int) -> str:
    """Return a hint for an error at the character offset `position`, or "" if there is none."""
    if not text.strip():
        return "The file is empty."
    remainder = text[position:].lstrip()
    if remainder.startswith("```"):
        return _CODE_FENCE_HINT
    if remainder.startswith(("//", "/*", "#")):
        return "JSON has no comments."
    if re.match(r",\s*[]}]", remainder):
        return "Remove the comma before the bracket."
    return ""
