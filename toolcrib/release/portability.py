"""Finds what MCP clients and model APIs reject in a tool's name or input schema."""

import json
import re
from collections.abc import Iterator
from typing import Any

from toolcrib.schema.traversal import iter_subschemas

MAX_TOOLS = 128
"""Model APIs reject a request with more tools."""
DEFAULT_LABEL = "toolcrib"
_MAX_NAME_LENGTH = 64
_UNPORTABLE_KEYWORDS = ("anyOf", "oneOf", "allOf", "$ref", "exclusiveMinimum")


def find_name_problem(name: str, *, prefix: str) -> str | None:
    """Return why model APIs reject the tool `name` once a client prepends `prefix`, or None."""
    if not re.fullmatch(r"[A-Za-z0-9_-]+", name):
        return "model APIs take only letters, digits, _ and - in a name"
    if len(prefix + name) > _MAX_NAME_LENGTH:
        return f"over {_MAX_NAME_LENGTH} characters, with any prefix"
    return None


def find_root_problem(schema: Any) -> str | None:
    """Return why clients reject the root of the input schema `schema`, or None."""
    if schema is None:
        return "inputSchema is missing or null"
    if not isinstance(schema, dict):
        return "inputSchema is not an object"
    if schema.get("type") != "object":
        return "the type of inputSchema is not object"
    if not isinstance(schema.get("properties"), dict):
        return "inputSchema has no properties"
    return None


def find_unportable_keywords(root: Any) -> Iterator[str]:
    """Yield the description and path of each construct in the schema `root` that some client rejects."""
    pending: list[tuple[str, Any]] = [("", root)] if isinstance(root, dict) else []
    while pending:
        path, schema = pending.pop()
        location = f" at {path.lstrip('.')}" if path else ""
        if not isinstance(schema, dict):
            yield f"a schema that is not an object{location}"
            continue
        yield from (f"{keyword}{location}" for keyword in _UNPORTABLE_KEYWORDS if keyword in schema)
        if isinstance(schema.get("type"), list):
            yield f"a list of types{location}"
        if schema.get("type") == "array" and "items" not in schema:
            yield f"an array without items{location}"
        if isinstance(values := schema.get("enum"), list) and len(set(map(json.dumps, values))) < len(values):
            yield f"a repeated enum value{location}"
        for _, name, subschema in iter_subschemas(schema, ["properties"]):
            pending.append((f"{path}.{name}", subschema))
        if "items" in schema:  # Not iterated: a list of schemas is itself unportable.
            pending.append((f"{path}[]", schema["items"]))
        if isinstance(schema.get("additionalProperties"), dict):
            pending.append((f"{path}.*", schema["additionalProperties"]))
