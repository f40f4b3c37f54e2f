"""Generation of the exact schema from a pydantic core schema."""

import math
from base64 import b64decode, b64encode
from collections.abc import Iterator
from functools import partial
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaMode
from pydantic_core import core_schema

from toolcrib.schema.bounded import CoreSchema, transform_core_schema, walk_core_schema
from toolcrib.schema.exact import ALIAS_PATHS, BYTES_ENCODING, INPUT_VALIDATOR, JSON_TYPES, Schema
from toolcrib.schema.hints import find_field_descriptions
from toolcrib.schema.traversal import is_local_reference, resolve_pointer, walk_schema

_DECIMAL_KEYWORDS = {
    "ge": "minimum",
    "gt": "exclusiveMinimum",
    "le": "maximum",
    "lt": "exclusiveMaximum",
    "multiple_of": "multipleOf",
    "decimal_places": "decimalPlaces",
    "max_digits": "maxDigits",
}
_FIELD_CONTAINERS = ("model-fields", "dataclass-args", "typed-dict")
_TAG_NAMES = "tagNames"


def generate_schema(schema: CoreSchema, mode: JsonSchemaMode) -> Schema:
    """Return the exact schema of arguments ("validation") or of a result ("serialization")."""
    generator = _InputGenerator() if mode == "validation" else _Generator()
    document = generator.generate(schema, mode)
    nodes = walk_schema(document)
    for node in nodes:
        _normalize_node(node, document)
    for node in nodes:
        if _TAG_NAMES in node:
            node["anyOf"] = _require_tags(node, [])["anyOf"]
    del document["$defs"]
    if document.keys() - {INPUT_VALIDATOR} != {"anyOf"} or len(document["anyOf"]) > 1:
        return document
    target: Schema = document.pop("anyOf")[0]
    return target | document if document else target


def _normalize_node(node: Schema, document: Schema) -> None:
    if is_local_reference(node.get("$ref")):
        node["anyOf"] = [resolve_pointer(document, node.pop("$ref"))]
    if "const" in node:
        node["enum"] = [node.pop("const")]
    if "enum" in node and "type" not in node:
        values_by_type: dict[str, list[Any]] = {}
        for value in node.pop("enum"):
            values_by_type.setdefault(JSON_TYPES[type(value)], []).append(value)
        node["anyOf"] = [{"type": kind, "enum": values} for kind, values in values_by_type.items()]
    if "oneOf" in node:
        node["anyOf"] = node.pop("oneOf")
    if patterns := node.pop("patternProperties", None):
        node["additionalProperties"] = {"anyOf": list(patterns.values())}
    if "properties" in node:
        node.setdefault("additionalProperties", False)
    if BYTES_ENCODING in node and "maxLength" in node:
        node["maxLength"] = 4 * math.ceil(node["maxLength"] / 3)  # Pydantic counts the decoded bytes.


def _require_tags(schema: Schema, tag_names: list[str]) -> Schema:
    """Return `schema` with its tags required: pydantic selects a union member before it applies defaults.

    An object is copied, because its tag stays optional wherever it is used outside the union.
    """
    if "anyOf" in schema:
        tag_names = tag_names + schema.get(_TAG_NAMES, [])
        return schema | {"anyOf": [_require_tags(member, tag_names) for member in schema["anyOf"]]}
    required = schema.get("required", [])
    optional_tags = [
        name for name in schema.get("properties", ()) if name in tag_names and name not in required
    ]
    if not optional_tags:
        return schema
    return schema | {"required": required + optional_tags}


class _LazyMethodTable(dict[Any, Any]):
    """A generator's method for each core schema type. Looking up all of them takes a fifth of its time."""

    def __init__(self, generator: GenerateJsonSchema) -> None:
        self._generator = generator

    def __missing__(self, schema_type: str) -> Any:
        return getattr(self._generator, f"{schema_type.replace('-', '_')}_schema")


class _Generator(GenerateJsonSchema):
    mode: JsonSchemaMode = "validation"

    def generate(self, schema: CoreSchema, mode: JsonSchemaMode = "validation") -> Schema:
        """Skip the naming and sorting of definitions, which take half of pydantic's time."""
        self.mode = mode
        generated = self.generate_inner(schema)
        self.get_json_ref_counts(generated)  # Raises for a definition that JSON cannot represent.
        return {**generated, "$defs": self.definitions}

    def build_schema_type_to_method(self) -> _LazyMethodTable:
        return _LazyMethodTable(self)

    def field_title_should_be_set(self, schema: CoreSchema) -> bool:
        return False

    def ser_schema(self, schema: CoreSchema) -> Schema | None:
        # Pydantic would publish the field's own type for an author's serializer that has no return type.
        is_untyped = schema["type"] == "function-plain" and "return_schema" not in schema
        if is_untyped and not str(getattr(schema["function"], "__module__", "")).startswith("pydantic"):
            return {}
        return super().ser_schema(schema)

    def decimal_schema(self, schema: CoreSchema) -> Schema:
        # A string, because a JSON number loses digits in most clients.
        keywords = {keyword: schema[key] for key, keyword in _DECIMAL_KEYWORDS.items() if key in schema}
        return {"type": "string", "format": "decimal", **keywords}

    def datetime_schema(self, schema: CoreSchema) -> Schema:
        return self._build_time_schema(schema, "date-time")

    def time_schema(self, schema: CoreSchema) -> Schema:
        return self._build_time_schema(schema, "time")

    def _build_time_schema(self, schema: CoreSchema, format_name: str) -> Schema:
        # These formats require an offset, and the TypeScript client throws on a result that has none.
        has_offset = self.mode == "validation" or schema.get("tz_constraint") == "aware"
        return {"type": "string", "format": format_name if has_offset else f"iso-{format_name}"}


class _InputGenerator(_Generator):
    """Adds what coercion needs to know about the author's validators, aliases and encodings."""

    def encode_default(self, dft: Any) -> Any:
        return b64encode(dft).decode() if isinstance(dft, bytes) else super().encode_default(dft)

    def function_before_schema(self, schema: CoreSchema) -> Schema:
        generated = super().function_before_schema(schema)
        if _get_function(schema) is _decode_base64:
            return generated | {"format": "base64", BYTES_ENCODING: "base64"}
        return _mark_input_validator(generated, _get_function(schema))

    def function_wrap_schema(self, schema: CoreSchema) -> Schema:
        return _mark_input_validator(super().function_wrap_schema(schema), _get_function(schema))

    def function_after_schema(self, schema: CoreSchema) -> Schema:
        generated = super().function_after_schema(schema)
        # Base64Bytes and its siblings validate with a method of an object that has an encoder.
        function = _get_function(schema)
        encoder = getattr(getattr(function, "__self__", None), "encoder", None)
        if (
            encoder
            and _is_library_function(function)
            and encoder.get_json_format() in ("base64", "base64url")
        ):
            return generated | {BYTES_ENCODING: encoder.get_json_format()}
        return generated

    def get_flattened_anyof(self, schemas: list[Schema]) -> Schema:
        # The marker moves to the union, since it would keep pydantic from merging equal members.
        members = [{key: each[key] for key in each if key != INPUT_VALIDATOR} for each in schemas]
        union = super().get_flattened_anyof(members)
        if any(INPUT_VALIDATOR in member for member in schemas):
            return union | {INPUT_VALIDATOR: True}
        return union

    def enum_schema(self, schema: CoreSchema) -> Schema:
        return _mark_input_validator(super().enum_schema(schema), schema["cls"]._missing_)

    def tagged_union_schema(self, schema: CoreSchema) -> Schema:
        generated = super().tagged_union_schema(schema)
        if tag_names := [path[0] for path in _list_paths(schema["discriminator"])]:
            generated[_TAG_NAMES] = tag_names
        return generated

    def model_schema(self, schema: CoreSchema) -> Schema:
        return _annotate_fields(super().model_schema(schema), schema)

    def dataclass_schema(self, schema: CoreSchema) -> Schema:
        return _annotate_fields(super().dataclass_schema(schema), schema)

    def typed_dict_schema(self, schema: CoreSchema) -> Schema:
        return _annotate_fields(super().typed_dict_schema(schema), schema)


def _get_function(schema: CoreSchema) -> Any:
    return schema["function"]["function"]


def _is_library_function(function: Any) -> bool:
    while isinstance(function, partial):
        function = function.func
    return str(getattr(function, "__module__", "")).partition(".")[0] in ("pydantic", "enum")


def _mark_input_validator(generated: Schema, function: Any) -> Schema:
    if not generated or _is_library_function(function):  # An empty schema already accepts every value.
        return generated
    return generated | {INPUT_VALIDATOR: True}


def _annotate_fields(generated: Schema, class_schema: CoreSchema) -> Schema:
    """Add the alias paths and `Annotated` descriptions of a class's fields, which pydantic leaves out."""
    if class_schema.get("root_model") or "properties" not in generated:
        return generated
    container = class_schema
    while container["type"] not in _FIELD_CONTAINERS and "schema" in container:
        container = container["schema"]
    config = class_schema.get("config", {})
    descriptions = find_field_descriptions(class_schema.get("cls"))
    for name, field in _iter_fields(container):
        paths = _list_paths(field.get("validation_alias")) if config.get("validate_by_alias", True) else []
        if not paths or config.get("validate_by_name"):
            paths.append([name])
        published_name = paths[0][0]  # `adapt_input_schema` put it first.
        if published_name not in generated["properties"]:
            continue
        if other_paths := [path for path in paths if path != [published_name]]:
            generated.setdefault(ALIAS_PATHS, {})[published_name] = other_paths
        if name in descriptions:
            generated["properties"][published_name].setdefault("description", descriptions[name])
    return generated


def _iter_fields(schema: CoreSchema) -> Iterator[tuple[str, CoreSchema]]:
    if schema["type"] == "dataclass-args":
        yield from ((field["name"], field) for field in schema["fields"])
    elif schema["type"] in _FIELD_CONTAINERS:
        yield from schema["fields"].items()


def _list_paths(alias: Any) -> list[list[Any]]:
    """Return the paths of an alias, which in a core schema is a name, a path or a list of paths."""
    if isinstance(alias, str):
        return [[alias]]
    if not isinstance(alias, list):
        return []
    return list(alias) if isinstance(alias[0], list) else [alias]


def adapt_input_schema(schema: CoreSchema) -> CoreSchema:
    """Return a copy of `schema` that decodes `bytes` from Base64 and accepts each field's published name.

    `schema` itself is returned if it needs neither change.
    """
    for node in walk_core_schema(schema):
        if node["type"] == "bytes" or isinstance(node.get("validation_alias"), list):
            return transform_core_schema(schema, _adapt_node)
    return schema


def _adapt_node(node: CoreSchema) -> CoreSchema:
    kind = node["type"]
    if kind == "bytes":
        reference = node.pop("ref", None)
        return core_schema.no_info_before_validator_function(_decode_base64, node, ref=reference)
    if node.get("config", {}).get("val_json_bytes") == "hex":
        return transform_core_schema(node, _remove_decoder)
    # Base64Bytes decodes its own input, and SecretBytes is text.
    if kind == "function-after" and _is_library_function(_get_function(node)):
        node["schema"] = _remove_decoder(node["schema"])
    # Text that happens to be valid Base64 must not be decoded where text is allowed too.
    if kind == "union" and any(isinstance(each, dict) and each["type"] == "str" for each in node["choices"]):
        node["choices"] = [
            _remove_decoder(each) if isinstance(each, dict) else each for each in node["choices"]
        ]
    for name, field in _iter_fields(node):
        if isinstance(alias := field.get("validation_alias"), list):
            # Pydantic publishes the first plain name in an AliasChoices, or else the field's name.
            plain_names = [choice for choice in alias if isinstance(choice, list) and len(choice) == 1]
            field["validation_alias"] = [plain_names[0] if plain_names else [name], *_list_paths(alias)]
    return node


def _remove_decoder(node: CoreSchema) -> CoreSchema:
    if node["type"] == "function-before" and _get_function(node) is _decode_base64 and "ref" not in node:
        return node["schema"]
    return node


def _decode_base64(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    try:
        return b64decode(value.replace("\r", "").replace("\n", ""), validate=True)
    except ValueError:
        raise ValueError("expected Base64 with padding") from None
