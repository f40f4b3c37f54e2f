"""Parsing an OpenAPI document, resolving its references, and converting its schemas to JSON Schema."""

import json
from pathlib import Path
from typing import Any

from toolcrib.config.syntax_errors import explain_json_error
from toolcrib.errors import DefinitionError, describe_parse_error
from toolcrib.schema.exact import JSON_TYPES, Schema
from toolcrib.schema.normalization import normalize_constraints, parse_flag
from toolcrib.schema.traversal import (
    COMPOSITION_KEYWORDS,
    SINGLE_KEYWORDS,
    iter_subschemas,
    map_subschemas,
    resolve_pointer,
    walk_schema,
)
from toolcrib.text import replace_surrogates

MAX_SCHEMA_DESCRIPTION_LENGTH = 400

_MAX_REFERENCE_DEPTH = 20
_DEFS = "#/$defs/"
_PATCH_SUFFIX = "-patch"
_COUNT_KEYWORDS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_NUMBER_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_VALUE_TYPES_BY_KEYWORD: dict[str, tuple[type, ...]] = {
    **dict.fromkeys((*_COUNT_KEYWORDS, *_NUMBER_KEYWORDS, "minContains", "maxContains"), (int, float)),
    **dict.fromkeys(("pattern", "format"), (str,)),
    **dict.fromkeys(("const", "default"), tuple(JSON_TYPES)),
    "uniqueItems": (bool,),
    "dependentRequired": (dict,),
}
# Draft 2020-12 has no `additionalItems`.
_SINGLE_KEYWORDS = tuple(keyword for keyword in SINGLE_KEYWORDS if keyword != "additionalItems")
_UNION_KEYWORDS = ("anyOf", "oneOf")


class UnsupportedOperationError(Exception):
    """One operation must be skipped. The message is a clause that gives the reason."""


def parse_document(path: Path, data: bytes) -> dict[str, Any]:
    """Parse `data`, the content of `path`. Raises DefinitionError unless it is OpenAPI 3.0 or 3.1."""
    try:
        if path.suffix.lower() == ".json":
            document = json.loads(data, parse_constant=str)
        else:
            from toolcrib.config.yaml_loader import load_yaml

            document = load_yaml(data).data
    except UnicodeDecodeError:
        raise DefinitionError(f"{path} is not UTF-8. Save it as UTF-8.") from None
    except json.JSONDecodeError as error:
        advice = explain_json_error(error.doc, error.pos)
        raise DefinitionError(f"{path} cannot be read: {error}. {advice}".rstrip()) from None
    except (ValueError, RecursionError) as error:
        raise DefinitionError(f"{path} cannot be read: {describe_parse_error(error)}") from None

    if isinstance(document, dict) and "swagger" in document:
        raise DefinitionError(f"{path} is Swagger 2.0. Export it as OpenAPI 3, or run swagger2openapi on it.")
    if not isinstance(document, dict) or "openapi" not in document:
        raise DefinitionError(f"{path} is not an OpenAPI document: it has no `openapi` field.")
    if str(document["openapi"]).split(".")[:2] not in (["3", "0"], ["3", "1"]):
        raise DefinitionError(f"{path} is OpenAPI {document['openapi']}. Only 3.0 and 3.1 can be served.")
    if not isinstance(document.get("paths"), dict):
        raise DefinitionError(f"{path} has no `paths`, so there is nothing to serve.")
    return document


def resolve_reference(document: dict[str, Any], reference: str) -> Any:
    try:
        return resolve_pointer(document, reference)
    except LookupError as error:
        raise UnsupportedOperationError(f"the reference {error}") from None


def resolve_object(document: dict[str, Any], node: Any) -> dict[str, Any]:
    """Return the object that `node` is or refers to."""
    for _ in range(_MAX_REFERENCE_DEPTH):
        if not isinstance(node, dict):
            raise UnsupportedOperationError("the document has another type where an object is expected")
        if "$ref" not in node:
            return node
        siblings = {name: value for name, value in node.items() if name != "$ref"}
        node = resolve_reference(document, node["$ref"])
        if isinstance(node, dict):
            node = node | siblings
    raise UnsupportedOperationError("its references form a cycle")


def truncate_text(text: str, max_length: int) -> str:
    """Collapse whitespace, and truncate at a sentence end if that keeps over half of `max_length`."""
    text = replace_surrogates(" ".join(text.split()))
    if len(text) <= max_length:
        return text
    sentences = text[: text.rfind(". ", 0, max_length) + 1]
    if len(sentences) > max_length // 2:
        return sentences
    return f"{text[: max_length - 3]}..."


class SchemaConverter:
    """Converts a document's schemas to JSON Schema 2020-12 for requests, without read-only properties.

    A keyword with an invalid value is dropped, since published documents contain many. After
    `resolve_definitions(schema)`, `definitions` contains everything that `schema` refers to.
    """

    def __init__(self, document: dict[str, Any]) -> None:
        self.definitions: dict[str, Schema] = {}
        self._document = document
        self._is_version_30 = str(document["openapi"]).startswith("3.0")
        self._names: dict[tuple[str, bool], str] = {}
        self._sources: dict[str, tuple[str, bool]] = {}
        self._referenced_names: dict[str, set[str]] = {}
        self._resolved_names: set[str] = set()

    def convert_schema(self, node: Any, owner_ref: str = "") -> Schema:
        """Convert `node`. `owner_ref` is the reference of the named schema that contains it."""
        if not isinstance(node, dict):
            return {"not": {}} if node is False else {}
        schema: Schema = {}
        if "$ref" in node:
            schema = self._register_reference(node["$ref"])
        elif "$recursiveRef" in node and owner_ref:
            schema = self._register_reference(owner_ref)
        if not (self._is_version_30 and "$ref" in node):  # 3.0 ignores the siblings of `$ref`.
            schema |= _convert_constraints(node) | self._convert_subschemas(node, owner_ref)
        # 3.1 dropped `nullable` and Swagger had `x-nullable`, but converted documents keep both.
        if parse_flag(node.get("nullable", node.get("x-nullable"))):
            schema = {"anyOf": [schema, {"type": "null"}]}
            if "default" in node:
                schema["default"] = node["default"]
        if isinstance(node.get("description"), str):
            schema["description"] = truncate_text(node["description"], MAX_SCHEMA_DESCRIPTION_LENGTH)
        return schema

    def convert_to_merge_patch(self, schema: Schema) -> Schema:
        """Let each optional member be null, which in a merge patch removes it. A list is replaced whole."""
        patch = map_subschemas(schema, self.convert_to_merge_patch, COMPOSITION_KEYWORDS)
        if "$ref" in schema:
            patch["$ref"] += _PATCH_SUFFIX
        for keyword in schema.keys() & {"properties", "patternProperties"}:
            patch[keyword] = {
                name: self._convert_patch_member(member, name in schema.get("required", ()))
                for name, member in schema[keyword].items()
            }
        if isinstance(additional := schema.get("additionalProperties"), dict):
            patch["additionalProperties"] = self._convert_patch_member(additional, is_required=False)
        return patch

    def _convert_patch_member(self, schema: Schema, is_required: bool) -> Schema:
        patch = self.convert_to_merge_patch(schema)
        if is_required or not patch:
            return patch
        annotations = {keyword: patch[keyword] for keyword in ("description", "default") if keyword in patch}
        return {"anyOf": [patch, {"type": "null"}]} | annotations

    def resolve_definitions(self, schema: Schema) -> None:
        """Convert every definition that `schema` reaches. Raises UnsupportedOperationError."""
        pending = list(_find_referenced_names(schema) - self._resolved_names)
        reached = set(pending)
        for name in pending:
            self.get_definition(_DEFS + name)
            new_names = self._referenced_names[name] - reached - self._resolved_names
            pending += new_names
            reached |= new_names
        checked: set[str] = set()
        for name in reached:
            self._check_reference_cycle({"$ref": _DEFS + name}, (), checked)
        self._resolved_names |= reached

    def get_definition(self, reference: str) -> Schema:
        """Return the target of a converted schema's `$ref`, converting it on first use."""
        name = reference.removeprefix(_DEFS)
        if name not in self.definitions:
            if name.endswith(_PATCH_SUFFIX):
                original = self.get_definition(reference.removesuffix(_PATCH_SUFFIX))
                schema = self.convert_to_merge_patch(original)
            else:
                schema = self._convert_definition(*self._sources[name])
            self.definitions[name] = schema
            self._referenced_names[name] = _find_referenced_names(schema)
        return self.definitions[name]

    def _convert_definition(self, reference: str, as_base: bool) -> Schema:
        node = resolve_reference(self._document, reference)
        if as_base:
            keywords = {keyword: value for keyword, value in node.items() if keyword not in _UNION_KEYWORDS}
            return self.convert_schema(keywords, reference)
        subtypes = self._find_subtypes(reference, node)
        if not subtypes:
            return self.convert_schema(node, reference)
        base = self._register_reference(reference, as_base=True)
        base["properties"] = {_get_discriminator(node): {"enum": _get_discriminator_values(node, reference)}}
        branches = [self._convert_branch(node, {"$ref": subtype}, reference) for subtype in subtypes]
        return {"anyOf": [*branches, base]}

    def _register_reference(self, reference: str, as_base: bool = False) -> Schema:
        name = self._names.setdefault((reference, as_base), str(len(self._names)))
        self._sources[name] = reference, as_base
        return {"$ref": _DEFS + name}

    def _convert_subschemas(self, node: Schema, owner_ref: str) -> Schema:
        converted: Schema = {}
        for keyword in _SINGLE_KEYWORDS:
            if isinstance(subschema := node.get(keyword), dict):
                converted[keyword] = self.convert_schema(subschema, owner_ref)
            elif (flag := parse_flag(subschema)) is not None:
                converted[keyword] = flag
        for keyword in ("properties", "patternProperties", "dependentSchemas"):
            if isinstance(members := node.get(keyword), dict):
                converted[keyword] = {
                    name: self.convert_schema(member, owner_ref)
                    for name, member in members.items()
                    if not self._is_read_only(member)
                }
        if required := _get_list(node, "required"):
            converted["required"] = self._select_writable_names(node, required)
        for keyword in _UNION_KEYWORDS:
            if branches := _get_list(node, keyword):
                converted[keyword] = [self._convert_branch(node, member, owner_ref) for member in branches]
        if prefix_items := _get_list(node, "prefixItems") or _get_list(node, "items"):
            converted["prefixItems"] = [self.convert_schema(member, owner_ref) for member in prefix_items]
        if parts := _get_list(node, "allOf"):
            converted["allOf"] = [self._convert_all_of_part(member, node, owner_ref) for member in parts]
            # One part may require a property that is read-only in another.
            for subschema in converted["allOf"]:
                if "required" in subschema:
                    subschema["required"] = self._select_writable_names(node, subschema["required"])
        return converted

    def _select_writable_names(self, node: Schema, names: list[Any]) -> list[str]:
        unique = dict.fromkeys(map(str, names))
        return [
            name for name in unique if not any(map(self._is_read_only, self._find_declarations(node, name)))
        ]

    def _convert_all_of_part(self, part: Any, subtype: Schema, owner_ref: str) -> Schema:
        """Inherit a base schema's properties without its union, which would create a `$ref` cycle."""
        is_reference = isinstance(part, dict) and "$ref" in part
        if owner_ref and is_reference and subtype is resolve_reference(self._document, owner_ref):
            base = resolve_reference(self._document, part["$ref"])
            if _get_discriminator(base):
                branch_references = [
                    branch.get("$ref") for keyword in _UNION_KEYWORDS for branch in _get_list(base, keyword)
                ]
                if not branch_references or owner_ref in branch_references:
                    return self._register_reference(part["$ref"], as_base=True)
        return self.convert_schema(part, owner_ref)

    def _find_subtypes(self, reference: str, node: Any) -> list[str]:
        if not _get_discriminator(node) or node.keys() & _UNION_KEYWORDS:
            return []
        components = self._document.get("components", {}).get("schemas", {})
        hierarchy = [reference]
        for base in hierarchy:
            for name, component in components.items():
                is_subtype = any(part.get("$ref") == base for part in _get_list(component, "allOf"))
                if is_subtype and (subtype := f"#/components/schemas/{name}") not in hierarchy:
                    hierarchy.append(subtype)
        return hierarchy[1:]

    def _convert_branch(self, union: Schema, branch: Any, owner_ref: str) -> Schema:
        """Convert a union's branch. With a discriminator, require the values that select the branch."""
        schema = self.convert_schema(branch, owner_ref)
        discriminator = _get_discriminator(union)
        if not (discriminator and isinstance(branch, dict) and "$ref" in branch):
            return schema
        enums = []
        for declaration in self._find_declarations(branch, discriminator):
            for part in self._flatten_all_of(declaration):
                if enum := _get_list(part, "enum"):
                    enums.append(enum)
                elif "const" in part:
                    enums.append([part["const"]])
        values = _get_discriminator_values(union, branch["$ref"])
        # Documents often declare the actual values in the branch itself, with no mapping.
        if not all(any(value in allowed for value in values) for allowed in enums):
            return schema
        return {
            "allOf": [schema],
            "properties": {discriminator: {"enum": values}},
            "required": [discriminator],
        }

    def _flatten_all_of(self, node: Any) -> list[Schema]:
        """Return `node` and the unconverted schemas that it includes through `$ref` and `allOf`."""
        nodes = [node] if isinstance(node, dict) else []
        for current in nodes:
            referenced = [resolve_reference(self._document, current["$ref"])] if "$ref" in current else []
            for part in (*referenced, *_get_list(current, "allOf")):
                if isinstance(part, dict) and not any(part is visited for visited in nodes):
                    nodes.append(part)
        return nodes

    def _find_declarations(self, node: Schema, name: str) -> list[Any]:
        return [
            part["properties"][name]
            for part in self._flatten_all_of(node)
            if name in (part.get("properties") or ())
        ]

    def _is_read_only(self, node: Any) -> bool:
        if isinstance(node, dict) and parse_flag(node.get("readOnly")):
            return True
        return any(parse_flag(part.get("readOnly")) for part in self._flatten_all_of(node))

    def _check_reference_cycle(self, schema: Schema, ancestors: tuple[str, ...], checked: set[str]) -> None:
        """Reject a schema that includes itself outside any property: validation would never end."""
        if (reference := schema.get("$ref")) and reference not in checked:
            if reference in ancestors:
                source = self._sources[reference.removeprefix(_DEFS).removesuffix(_PATCH_SUFFIX)][0]
                raise UnsupportedOperationError(f"the schema {source} is defined as itself")
            self._check_reference_cycle(self.get_definition(reference), (*ancestors, reference), checked)
            checked.add(reference)
        for _, _, subschema in iter_subschemas(schema, COMPOSITION_KEYWORDS):
            self._check_reference_cycle(subschema, ancestors, checked)


def _convert_constraints(node: Schema) -> Schema:
    node = normalize_constraints(node)
    schema = {
        keyword: value
        for keyword, value in node.items()
        if type(value) in _VALUE_TYPES_BY_KEYWORD.get(keyword, ())
    }
    for exclusive_bound, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if node.get(exclusive_bound) is True and bound in schema:
            schema[exclusive_bound] = schema.pop(bound)
    declared_types = node["type"] if isinstance(node.get("type"), list) else [node.get("type", "")]
    types = [
        "null" if type_name is None else type_name for type_name in declared_types
    ]  # YAML's unquoted null.
    if types and all(type_name in JSON_TYPES.values() for type_name in types):
        schema["type"] = types[0] if len(types) == 1 else types
    if values := _get_list(node, "enum"):
        if types == ["string"]:  # YAML authors write `enum: [1, true]` for strings too.
            values = [json.dumps(value) if isinstance(value, int | float) else value for value in values]
        schema["enum"] = list(values)
    return schema


def _get_list(node: Any, keyword: str) -> list[Any]:
    if isinstance(node, dict) and isinstance(value := node.get(keyword), list):
        return value
    return []


def _get_discriminator(node: Any) -> str | None:
    if isinstance(node, dict) and isinstance(node.get("discriminator"), dict):
        property_name: str | None = node["discriminator"].get("propertyName")
        return property_name
    return None


def _get_discriminator_values(union: Schema, reference: str) -> list[str]:
    """Return the values that select `reference`. Without a mapping, that is the schema's name."""
    schema_name = reference.rpartition("/")[2]
    mapping = union["discriminator"].get("mapping") or {}
    return [value for value, mapped in mapping.items() if mapped in (reference, schema_name)] or [schema_name]


def _find_referenced_names(schema: Schema) -> set[str]:
    """Return the names of the definitions that a converted schema refers to directly."""
    return {node["$ref"].removeprefix(_DEFS) for node in walk_schema(schema) if "$ref" in node}
