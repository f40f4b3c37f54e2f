"""Repairs an upstream tool's schemas, so that they can be published and enforced."""

from collections.abc import Collection
from typing import Any

from toolcrib.schema.exact import Schema
from toolcrib.schema.normalization import normalize_constraints, normalize_schema
from toolcrib.schema.portable import make_portable
from toolcrib.schema.traversal import COMPOSITION_KEYWORDS, MAPPING_KEYWORDS, map_subschemas, resolve_pointer

# The exceptions that processing a malformed schema can raise.
SCHEMA_ERRORS = (LookupError, TypeError, ValueError, AttributeError, RecursionError)


def build_input_schema(listed_schema: Any) -> Schema:
    """Return the schema to enforce for a listed `inputSchema`, or raise one of `SCHEMA_ERRORS`."""
    if listed_schema is None:
        return {"properties": {}, "additionalProperties": False, "type": "object"}
    schema = _repair_schema(listed_schema, is_root=True)
    if not isinstance(schema, dict) or "object" not in schema.get("type", "object"):
        raise ValueError("it does not describe an object")
    return schema | {"type": "object"}


def build_output_schemas(listed_schema: Any) -> tuple[Schema, Schema] | None:
    """Return the schema to enforce and the portable one, or None if `listed_schema` is unusable."""
    if not isinstance(listed_schema, dict):
        return None
    try:
        enforced = _repair_schema(listed_schema, is_root=True)
        published = make_portable(normalize_schema(enforced), output=True)
    except SCHEMA_ERRORS:
        return None
    if published.get("type") != "object":
        return None
    return enforced, {"properties": {}} | published


def remove_arguments(schema: Any, names: Collection[str], root: Schema) -> Any:
    """Return `schema` without the properties in `names`. `root` resolves any `$ref`."""
    if not isinstance(schema, dict):
        return schema
    reduced = dict(schema)
    if "$ref" in reduced:
        reduced["allOf"] = [resolve_pointer(root, reduced.pop("$ref")), *reduced.get("allOf", ())]
    reduced = map_subschemas(
        reduced, lambda branch: remove_arguments(branch, names, root), COMPOSITION_KEYWORDS
    )
    if "properties" in reduced:
        reduced["properties"] = {
            name: value for name, value in reduced["properties"].items() if name not in names
        }
    if "required" in reduced:
        reduced["required"] = [name for name in reduced["required"] if name not in names]
    return reduced


def _repair_schema(schema: Any, *, is_root: bool = False) -> Any:
    """Drop the nulls that some serializers write for absent keywords, and draft 3's `"required": true`."""
    if not isinstance(schema, dict):
        return schema
    repaired = {}
    for keyword, value in normalize_constraints(schema).items():
        if (value is None and keyword != "const") or (keyword == "required" and isinstance(value, bool)):
            continue
        if keyword in MAPPING_KEYWORDS and isinstance(value, dict):
            value = {name: {} if subschema is None else subschema for name, subschema in value.items()}
        repaired[keyword] = value
    repaired = map_subschemas(repaired, _repair_schema)
    # Servers that are generated from OpenAPI keep its `nullable`, which JSON Schema ignores.
    if repaired.get("nullable") is True and not is_root:
        _allow_null(repaired)
    return repaired


def _allow_null(schema: Schema) -> None:
    """A plain schema is not wrapped in `anyOf`, which would break a `$ref` that points inside it."""
    if schema.keys() & {"$ref", "const", *COMPOSITION_KEYWORDS}:
        annotations = ("description", "default")
        constraints = {keyword: schema.pop(keyword) for keyword in list(schema) if keyword not in annotations}
        schema["anyOf"] = [constraints, {"type": "null"}]
        return
    if "type" in schema:
        types = schema["type"] if isinstance(schema["type"], list) else [schema["type"]]
        schema["type"] = list(dict.fromkeys([*types, "null"]))
    if "enum" in schema and None not in schema["enum"]:
        schema["enum"] = [*schema["enum"], None]
