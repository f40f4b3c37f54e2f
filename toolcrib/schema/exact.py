"""The exact schema: the normal form that coercion, descriptions, publishing and result checks all read.

Each `$ref` is replaced by its target, so a recursive type is a cycle of dicts. Every union is an `anyOf`,
every `const` is an `enum`, and every `enum` has one `type`. The keywords defined here are never published.
"""

from collections.abc import Callable, Iterator
from typing import Any

type Schema = dict[str, Any]

INFERRED_TYPE = "inferredType"
"""Marks a `type` that was inferred from `properties` or `items`. The original schema accepts null."""
INPUT_VALIDATOR = "inputValidator"
"""Marks a schema whose value the author's code converts before it is validated."""
ALIAS_PATHS = "aliasPaths"
"""Maps the name of a property to the other paths in the object at which its value may be sent."""
BYTES_ENCODING = "bytesEncoding"
"""The encoding of a string that is decoded to bytes: "base64" or "base64url"."""

JSON_TYPES: dict[type, str] = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_NO_VALUE: Schema = {"anyOf": []}


def list_branches(schema: Schema) -> list[Schema]:
    """Return the members of a union, flattened. Any other schema is its own only branch."""
    if "anyOf" not in schema:
        return [schema]
    return [branch for member in schema["anyOf"] for branch in list_branches(member)]


def get_description(schema: Schema) -> str:
    """Return the description of `schema`, or else that of its only non-null member."""
    description: str = schema.get("description") or ""
    members = [member for member in schema.get("anyOf", ()) if member.get("type") != "null"]
    if not description and len(members) == 1:
        return get_description(members[0])
    return description


def accepts_null(schema: Schema) -> bool:
    return any(
        branch.get("type", "null") == "null" or INFERRED_TYPE in branch for branch in list_branches(schema)
    )


def get_member_schema(schema: Schema, key: str | int) -> Schema:
    """Return the schema of one property of an object or one item of an array, or {} if there is none."""
    if isinstance(key, int):
        prefix_items = schema.get("prefixItems", ())
        member = prefix_items[key] if key < len(prefix_items) else schema.get("items")
    else:
        member = schema.get("properties", {}).get(key, schema.get("additionalProperties"))
    return member if isinstance(member, dict) else {}


def find_member_schema(schema: Schema, key: str | int) -> Schema:
    """Return the member schema from the first branch of `schema` that has one, or {}."""
    for branch in list_branches(schema):
        if member := get_member_schema(branch, key):
            return member
    return {}


def resolve_aliases(value: dict[str, Any], schema: Schema) -> dict[str, Any]:
    """Return a copy of the object `value` in which each aliased property has its published name."""
    resolved = dict(value)
    for name, paths in schema[ALIAS_PATHS].items():
        for path in paths:
            if name in resolved:
                break
            try:
                resolved[name] = _get_nested_value(value, path)
            except LookupError:
                continue
            if path[0] not in schema["properties"]:
                resolved.pop(path[0], None)
    return resolved


def _get_nested_value(value: Any, path: list[Any]) -> Any:
    for key in path:
        if not isinstance(value, dict if isinstance(key, str) else list):
            raise LookupError(key)
        value = value[key]
    return value


def map_leaves(value: Any, schemas: list[Schema], convert: Callable[[Any, list[Schema]], Any]) -> Any:
    """Return a copy of JSON data with each scalar replaced by `convert(scalar, its possible schemas)`."""
    branches = list({id(branch): branch for schema in schemas for branch in list_branches(schema)}.values())
    if isinstance(value, dict):
        objects = [branch for branch in branches if branch.get("type") == "object"]
        mapped = {}
        for name, item in value.items():
            members = [member for schema in objects for member in _iter_declared_schemas(schema, name)]
            members = members or [get_member_schema(schema, name) for schema in objects]
            mapped[name] = map_leaves(item, members, convert)
        return mapped
    if isinstance(value, list):
        arrays = [branch for branch in branches if branch.get("type") == "array"]
        return [
            map_leaves(item, [get_member_schema(schema, index) for schema in arrays], convert)
            for index, item in enumerate(value)
        ]
    return convert(value, branches)


def _iter_declared_schemas(schema: Schema, key: str) -> Iterator[Schema]:
    """Yield the schemas that an object declares for `key`, as a property or as the start of an alias path."""
    if key in schema.get("properties", ()):
        yield get_member_schema(schema, key)
    for name, paths in schema.get(ALIAS_PATHS, {}).items():
        for path in paths:
            if path[0] != key:
                continue
            member = schema["properties"][name]
            for step in reversed(path[1:]):
                if isinstance(step, str):
                    member = {"type": "object", "properties": {step: member}}
                elif step >= 0:
                    member = {
                        "type": "array",
                        "prefixItems": [_NO_VALUE] * step + [member],
                        "items": _NO_VALUE,
                    }
                else:
                    member = {"type": "array", "items": member}
            yield member
