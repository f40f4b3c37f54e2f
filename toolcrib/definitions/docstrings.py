"""A function's description and its parameters' descriptions, from a Google, NumPy or Sphinx docstring."""

import re
from inspect import cleandoc

_SECTION = re.compile(
    r"^(Args|Arguments|Parameters)(?::|\n-{3,})[ \t]*\n(.*?)(?=^\w[\w ]*(?::[ \t]*$|\n-{3,})|\n\n(?=\S)|\Z)",
    re.MULTILINE | re.DOTALL,
)
_GOOGLE_ENTRY = re.compile(r"(\w+)\s*(?:\(.*?\))?\s*:(.*)", re.DOTALL)
_NUMPY_ENTRY = re.compile(r"(\w+)[^\n]*(.*)", re.DOTALL)
_SPHINX_FIELD = re.compile(r"^:(param|type) (?:[^:\n]* )?(\w+):(.*(?:\n[ \t]+.*)*)\n?", re.MULTILINE)


def parse_docstring(docstring: str | None) -> tuple[str, dict[str, str]]:
    """Return the docstring without its parameter section, and each parameter's description.

    Both are published, and stored approvals hold their digest. docstring-parser is not used because its
    output differs: it drops other sections from the text, and every parameter for one malformed line.
    """
    text = cleandoc(docstring or "")
    if "\n" not in text:
        return text, {}
    descriptions = {name: body for kind, name, body in _SPHINX_FIELD.findall(text) if kind == "param"}
    text = _SPHINX_FIELD.sub("", text)
    if section := _SECTION.search(text):
        entry_pattern = _GOOGLE_ENTRY if text[section.end(1)] == ":" else _NUMPY_ENTRY
        for entry in re.split(r"\n(?=\S)", cleandoc("\n" + section[2])):
            if match := entry_pattern.match(entry):
                descriptions[match[1]] = match[2]
        text = f"{text[: section.start()].rstrip()}\n\n{text[section.end() :].lstrip()}"
    return text.strip(), {name: " ".join(body.split()) for name, body in descriptions.items()}
