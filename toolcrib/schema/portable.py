"""The closest schema that every client accepts: no references, unions, type lists or exclusive bounds.

It accepts every value that the exact schema accepts, except null for an optional argument, which a client
omits instead. A constraint that has no portable keyword is stated in the description.
"""

import math
import re
from typing import Any

from pydantic_core import to_json

from toolcrib.schema.descriptions import RULES, describe_expected, format_values
from toolcrib.schema.exact import BYTES_ENCODING, Schema, get_description, get_member_schema, list_branches

_BOUNDS = ("minimum", "maximum", "multipleOf")
_KEYWORDS = {
    "string": ("minLength", "maxLength", "pattern", "format"),
    "integer": _BOUNDS,
    "number": ("minimum", "maximum"),  # Clients test multipleOf in floating point, and refuse 0.07 for 0.01.
    "array": ("minItems", "maxItems", "uniqueItems"),
    "object": ("minProperties", "maxProperties"),
}
_SCALARS = ("string", "integer", "number", "boolean")
_DESCRIBED_KEYWORDS = {*RULES, "format", "prefixItems"}
_FORMATS = {"date", "date-time", "time", "duration", "uuid", "uri", "email", "ipv4", "ipv6", "hostname"}
# Syntax that Python or JavaScript lacks or reads differently. A client that cannot compile a pattern throws.
_UNPORTABLE_PATTERN = re.compile(r"\(\?[^:=!<]|\(\?<[^=!]|\\[pPAzZ_#@:\"' ]|\[\[:|[*+?}]\+")

# Inlining can multiply a schema's size. Past this many subschemas, deep levels are published as bare objects.
_MAX_SUBSCHEMAS = 2000
_MAX_DEPTHS = (32, 8, 5, 4, 3, 2, 1, 0)


def make_portable(
    schema: Schema, *, output: bool = False, optional: bool = False, max_bytes: int | None = None
) -> Schema:
    """Return the portable form of an exact schema.

    Args:
        output: Whether it describes a result, which publishes no defaults and allows extra properties.
        optional: Whether it describes an optional argument, whose null branch is dropped.
        max_bytes: Deep levels are dropped until the JSON is this small. The first level is always kept.
    """
    for max_depth in _MAX_DEPTHS:
        flattener = _Flattener(output, max_depth)
        published = flattener.flatten_schema(schema, optional)
        if max_bytes and max_depth == 1:
            break
        is_too_large = max_bytes and len(to_json(published)) > max_bytes
        if flattener.subschema_count <= _MAX_SUBSCHEMAS and not is_too_large:
            break
    return published


class _Flattener:
    def __init__(self, is_output: bool, max_depth: int) -> None:
        self.subschema_count = 0
        self._is_output = is_output
        self._max_depth = max_depth
        self._ancestor_ids: list[set[int]] = []

    def flatten_schema(self, schema: Schema, is_optional: bool = False) -> Schema:
        self.subschema_count += 1
        branches = list_branches(schema)
        notes = []
        if is_optional and (non_null := [branch for branch in branches if branch.get("type") != "null"]):
            if len(non_null) < len(branches) and schema.get("default") is not None:
                notes.append("May be null.")
            branches = non_null

        published = self._merge_branches(branches)
        if "enum" in published:
            notes.insert(0, f"One of: {format_values(published['enum'])}.")
        elif "enum" in published.get("items", ()):
            notes.insert(0, f"Each one of: {format_values(published['items']['enum'])}.")
        elif len(branches) > 1 or _omits_constraints(published, branches[0]):
            phrase = describe_expected({"anyOf": branches})
            notes.insert(0, f"{phrase[0].upper()}{phrase[1:]}.")

        if description := " ".join([get_description(schema), *notes]).strip():
            published["description"] = description
        if not self._is_output:
            for keyword in ("default", "examples"):
                if schema.get(keyword) is not None:
                    published[keyword] = schema[keyword]
        return published

    def _merge_branches(self, branches: list[Schema]) -> Schema:
        """Return one schema that accepts every value that any of `branches` accepts."""
        if len(branches) == 1 and branches[0].get("type") in _SCALARS and "enum" not in branches[0]:
            return {"type": branches[0]["type"], **_get_portable_keywords(branches[0])}  # The usual case.
        kinds = {branch.get("type") for branch in branches}
        if None in kinds:
            return {}
        branches_by_type: dict[str, list[Schema]] = {}
        for branch in branches:
            kind = branch["type"]
            if kind == "integer" and "number" in kinds:
                kind = "number"
            branches_by_type.setdefault(kind, []).append(branch)

        published: Schema = {}
        if len(branches_by_type) == 1:
            published["type"] = next(iter(branches_by_type))
        # A keyword constrains only values of its own type, so the keywords of several types can be combined.
        for kind, group in branches_by_type.items():
            first, *others = map(_get_portable_keywords, group)
            for keyword, value in first.items():
                if all(other.get(keyword) == value for other in others):
                    published[keyword] = value
            if kind in ("object", "array"):
                published |= self._merge_members(kind, group)
        if kinds != {"null"} and all("enum" in branch or branch["type"] == "null" for branch in branches):
            values = [value for branch in branches for value in branch.get("enum", [None])]
            published["enum"] = list({format_values([value]): value for value in values}.values())
        return published

    def _merge_members(self, kind: str, group: list[Schema]) -> Schema:
        group_ids = {id(schema) for schema in group}
        is_recursive = any(group_ids & ancestor_ids for ancestor_ids in self._ancestor_ids)
        is_too_deep = len(self._ancestor_ids) >= self._max_depth
        if is_recursive or is_too_deep or self.subschema_count > _MAX_SUBSCHEMAS:
            return {"items": {}} if kind == "array" else {}
        self._ancestor_ids.append(group_ids)
        members = self._merge_items(group) if kind == "array" else self._merge_properties(group)
        self._ancestor_ids.pop()
        return members

    def _merge_items(self, arrays: list[Schema]) -> Schema:
        items: list[Schema] = []
        for array in arrays:
            items += array.get("prefixItems") or [array.get("items") or {}]
        return {"items": self.flatten_schema(_build_union(items))}

    def _merge_properties(self, objects: list[Schema]) -> Schema:
        names = list(dict.fromkeys(name for schema in objects for name in schema.get("properties", ())))
        published: Schema = {}
        if any("properties" in schema for schema in objects):
            published["properties"] = {}
        for name in names:
            owners = [
                schema for schema in objects if name in schema.get("properties", ()) or _is_open(schema)
            ]
            is_required = any(name in owner.get("required", ()) for owner in owners)
            union = _build_union([get_member_schema(owner, name) for owner in owners])
            published["properties"][name] = self.flatten_schema(union, not (self._is_output or is_required))
        if required := [name for name in names if all(name in each.get("required", ()) for each in objects)]:
            published["required"] = required
        additional = [schema.get("additionalProperties") for schema in objects if _is_open(schema)]
        if not additional:
            if not self._is_output:  # A result may gain fields without breaking a client that cached it.
                published["additionalProperties"] = False
        elif all(isinstance(schema, dict) and schema for schema in additional):
            published["additionalProperties"] = self.flatten_schema(_build_union(additional))
        return published


def _is_open(schema: Schema) -> bool:
    return schema.get("additionalProperties") is not False


def _build_union(schemas: list[Any]) -> Schema:
    union: Schema = schemas[0] if len(schemas) == 1 else {"anyOf": schemas}
    return union


def _get_portable_keywords(schema: Schema) -> Schema:
    kind = schema["type"]
    keywords = {keyword: schema[keyword] for keyword in _KEYWORDS.get(kind, ()) if keyword in schema}
    if keywords.get("format") not in _FORMATS:
        keywords.pop("format", None)
    if "pattern" in keywords and _UNPORTABLE_PATTERN.search(keywords["pattern"]):
        del keywords["pattern"]
    if BYTES_ENCODING in schema:
        keywords["contentEncoding"] = schema[BYTES_ENCODING]
    if kind in ("integer", "number"):
        if "exclusiveMinimum" in schema:
            minimum = schema["exclusiveMinimum"]
            if kind == "integer":
                minimum = math.floor(minimum) + 1
            keywords["minimum"] = max(minimum, keywords.get("minimum", -math.inf))
        if "exclusiveMaximum" in schema:
            maximum = schema["exclusiveMaximum"]
            if kind == "integer":
                maximum = math.ceil(maximum) - 1
            keywords["maximum"] = min(maximum, keywords.get("maximum", math.inf))
    return keywords


def _omits_constraints(published: Schema, exact: Schema) -> bool:
    if exact.get("type") == "integer":
        return False
    if exact.get("properties") and "properties" not in published:
        return True
    return not _DESCRIBED_KEYWORDS.isdisjoint(exact.keys() - published.keys())
