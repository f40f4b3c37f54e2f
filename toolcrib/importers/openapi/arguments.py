"""Mapping an operation's parameters and body to a tool's arguments."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from toolcrib.importers.openapi.document import (
    MAX_SCHEMA_DESCRIPTION_LENGTH,
    SchemaConverter,
    UnsupportedOperationError,
    resolve_object,
    truncate_text,
)
from toolcrib.importers.openapi.requests import FORM, MULTIPART, PLACEHOLDER, Binding, is_json
from toolcrib.importers.overrides import FixedNames, NestedFixedNameError, sanitize_name
from toolcrib.schema.exact import Schema
from toolcrib.schema.normalization import normalize_schema, parse_flag
from toolcrib.schema.traversal import COMPOSITION_KEYWORDS, iter_subschemas, walk_schema

_MERGE_PATCH = "application/merge-patch+json"
# The first style of each location is its default.
_STYLES = {
    "path": ("simple", "label", "matrix"),
    "query": ("form", "spaceDelimited", "pipeDelimited", "deepObject"),
    "header": ("simple",),
}
# Headers that control authentication, routing, the method, content negotiation or message framing.
_RESERVED_HEADER = re.compile(
    r"(proxy-.*|authorization|cookie|host|accept|accept-encoding|content-(type|length|encoding)|connection"
    r"|transfer-encoding|te|trailer|upgrade|expect|keep-alive|forwarded|traceparent|tracestate"
    r"|x-(forwarded-.*|real-ip|original-ur[il]|rewrite-url|(http-)?method(-override)?|ms-client-principal.*))"
)
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_ARGUMENT_NAME = re.compile(r"[A-Za-z0-9_.-]+")  # The strictest model API's rule.
_FLAT_KEYWORDS = {"type", "properties", "required", "description", "default", "format", "allOf", "$ref"}
_CLOSING_KEYWORDS = ("additionalProperties", "unevaluatedProperties")
_TEXT_TYPES = {"string", "number", "integer", "boolean", "null"}
_MAX_FIELD_DEPTH = 4
_UNSUPPORTED_RANK = 9


@dataclass
class Argument:
    binding: Binding
    schema: Schema
    is_required: bool = False


@dataclass
class Signature:
    arguments: dict[str, Argument] = field(default_factory=dict)
    media_type: str | None = None
    requires_body: bool = False
    fixed_names: list[str] = field(default_factory=list)


class ArgumentReader:
    """Reads the operations of one document. `server_headers` are the headers that the server sets."""

    def __init__(self, document: dict[str, Any], server_headers: Collection[str]) -> None:
        self.converter = SchemaConverter(document)
        self._document = document
        schemes = (document.get("components") or {}).get("securitySchemes") or {}
        self._query_keys: list[str] = []
        self._header_keys: set[str] = set()
        for scheme in schemes.values():
            if isinstance(scheme, dict) and scheme.get("type") == "apiKey":
                if scheme.get("in") == "query":
                    self._query_keys.append(str(scheme.get("name")))
                elif scheme.get("in") == "header":
                    self._header_keys.add(_fold_header(str(scheme.get("name"))))
        self._server_headers = set(map(_fold_header, server_headers))

    def read_signature(
        self, method: str, path: str, operation: dict[str, Any], fixed: Collection[str]
    ) -> Signature:
        signature = Signature()
        arguments = []
        for argument in self._read_parameters(path, operation["parameters"]):
            binding = argument.binding
            is_api_key = binding.location == "header" and _fold_header(binding.name) in self._header_keys
            if not is_api_key or binding.name in fixed:  # Only the server may set an API key.
                arguments.append(argument)
        arguments += [
            Argument(Binding("key", name), {}) for name in dict.fromkeys(self._query_keys) if name in fixed
        ]
        body = resolve_object(self._document, operation.get("requestBody") or {})
        if body.get("content") and (method not in ("GET", "HEAD") or body.get("required")):
            arguments += self._read_body(body, signature)
        # Valid names are assigned first, so that a sanitized name never displaces one.
        arguments.sort(key=lambda argument: not _ARGUMENT_NAME.fullmatch(argument.binding.name))
        for argument in arguments:
            used_names = {name.lower() for name in signature.arguments}
            signature.arguments[_build_argument_name(argument.binding, used_names)] = argument
        self._propagate_fixed_names(signature, fixed)
        return signature

    def _propagate_fixed_names(self, signature: Signature, fixed: Collection[str]) -> None:
        """Apply each fixed name in every location: a tenant fixed in the path is also fixed in the body."""
        arguments = signature.arguments
        bindings = {name: argument.binding for name, argument in arguments.items()}
        # Fixing `top` fixes `$top`, but fixing `query_id` leaves the path's `id` to the model.
        sources = {
            binding.name.casefold(): name
            for name, binding in bindings.items()
            if name in fixed and not _has_location_prefix(name, binding)
        }
        # A nested field that shares its name with an API key, such as `key`, is not that credential.
        names = {*fixed, *(bindings[name].name for name in sources.values())} - set(self._query_keys)
        signature.fixed_names = sorted(names)
        fixed_names = FixedNames(names)
        for name, argument in arguments.items():
            if name in fixed or not fixed:
                continue
            if source := sources.get(argument.binding.name.casefold()):
                argument.binding = argument.binding._replace(copied_from=source)
            elif match := fixed_names.find_match(argument.binding.name):
                raise NestedFixedNameError(match, argument.binding.name)
            else:
                self.converter.resolve_definitions(argument.schema)
                fixed_names.check_schema(name, argument.schema, {"$defs": self.converter.definitions})

    def _read_parameters(self, path: str, parameters: list[Any]) -> list[Argument]:
        declared: dict[tuple[str, str], dict[str, Any]] = {
            ("path", name): {} for name in PLACEHOLDER.findall(path)
        }
        for parameter in (resolve_object(self._document, item) for item in parameters):
            location, name = parameter["in"], str(parameter["name"])
            if location != "path" or (location, name) in declared:
                declared[location, name.lower() if location == "header" else name] = parameter
        literal_query_names = {pair.partition("=")[0] for pair in path.partition("?")[2].split("&")}

        arguments = []
        for (location, name), parameter in declared.items():
            if location == "header" and self._is_reserved_header(_fold_header(name)):
                continue
            if location == "query" and (name in self._query_keys or name in literal_query_names):
                continue
            if location == "cookie" and not parameter.get("required"):
                continue
            if location == "cookie" and "cookie" in self._server_headers:
                continue
            if location not in _STYLES or (location == "header" and not _HEADER_NAME.fullmatch(name)):
                raise UnsupportedOperationError(
                    f"it needs the {location} parameter {name!r}, which no argument can set"
                )
            arguments.append(self._read_parameter(location, str(parameter.get("name", name)), parameter))
        return sorted(arguments, key=lambda item: list(_STYLES).index(item.binding.location))

    def _is_reserved_header(self, name: str) -> bool:
        return name in self._server_headers or bool(_RESERVED_HEADER.fullmatch(name))

    def _read_parameter(self, location: str, name: str, parameter: dict[str, Any]) -> Argument:
        style = parameter.get("style", _STYLES[location][0])
        if style not in _STYLES[location]:
            raise UnsupportedOperationError(
                f"the {location} parameter {name!r} cannot have the style {style!r}"
            )
        media_type, media = next(iter((parameter.get("content") or {"": parameter}).items()))
        schema = self._convert_with_description(media.get("schema", {"type": "string"}), parameter)
        explode = bool(parameter.get("explode", style == "form"))
        binding = Binding(location, name, style, explode, is_json(media_type))
        binding = binding._replace(allows_blank=self._allows_blank(parameter, schema))
        return Argument(binding, schema, location == "path" or bool(parse_flag(parameter.get("required"))))

    def _allows_blank(self, parameter: dict[str, Any], schema: Schema) -> bool:
        self.converter.resolve_definitions(schema)
        parts = walk_schema(normalize_schema(schema, {"$defs": self.converter.definitions}))
        is_listed = any("" in part.get("enum", ()) for part in parts)
        return is_listed or bool(parse_flag(parameter.get("allowEmptyValue")))

    def _read_body(self, body: dict[str, Any], signature: Signature) -> list[Argument]:
        content = {name: media or {} for name, media in body["content"].items()}
        signature.requires_body = bool(parse_flag(body.get("required")))
        media_type = min(content, key=_rank_media_type)
        if _rank_media_type(media_type) == _UNSUPPORTED_RANK:
            if not _has_only_text_fields(self._document, content.get(MULTIPART, {})):
                media_types = " or ".join(content)
                raise UnsupportedOperationError(
                    f"its body is {media_types}, not JSON, plain text or a form of text fields"
                )
            media_type = MULTIPART
        signature.media_type = "application/json" if "*" in media_type else media_type
        node = (
            {"type": "string"} if media_type.startswith("text/plain") else content[media_type].get("schema")
        )
        schema = self._convert_with_description(node, body)
        if media_type.lower().startswith(_MERGE_PATCH):
            schema = self.converter.convert_to_merge_patch(schema)
        self.converter.resolve_definitions(schema)

        encodings = {}
        for name, declaration in (content[media_type].get("encoding") or {}).items():
            if declaration.keys() & {"style", "explode"}:
                style = declaration.get("style", "form")
                encodings[name] = style, bool(declaration.get("explode", style == "form"))
        parts = self._flatten_object(schema)
        if not parts or not any(part.get("properties") for part in parts):
            if media_type.startswith((FORM, MULTIPART)):
                schema = {"allOf": [schema], "type": "object"}
            return [Argument(Binding("body", "body", encodings=encodings), schema, signature.requires_body)]

        fields: dict[str, list[Schema]] = {}
        for part in parts:
            for name, property_schema in part.get("properties", {}).items():
                fields.setdefault(name, []).append(property_schema)
        required = [name for part in parts for name in part.get("required", ())]
        arguments = []
        for name in dict.fromkeys([*fields, *required]):
            encoding = {name: encodings[name]} if name in encodings else None
            field_schema = {"allOf": fields[name][::-1]} if name in fields else {}
            arguments.append(
                Argument(Binding("field", name, encodings=encoding), field_schema, name in required)
            )
        return arguments

    def _flatten_object(self, schema: Schema) -> list[Schema] | None:
        """Return the parts of an object schema, or None if a flat list of arguments cannot express it."""
        parts = [schema]
        for part in parts:
            is_union = part.keys() - {"description", "default"} == {"anyOf"}
            if is_union and part["anyOf"][1:] == [{"type": "null"}]:
                parts.append(part["anyOf"][0])
                continue
            allowed = _FLAT_KEYWORDS | {
                keyword for keyword in _CLOSING_KEYWORDS if part.get(keyword) is False
            }
            if part.keys() - allowed or "object" not in part.get("type", "object"):
                return None
            included = list(part.get("allOf", ()))
            if "$ref" in part:
                included.insert(0, self.converter.get_definition(part["$ref"]))
            parts += [child for child in included if not any(child is visited for visited in parts)]
        return parts

    def _convert_with_description(self, node: Any, owner: dict[str, Any]) -> Schema:
        schema = self.converter.convert_schema(node)
        if isinstance(owner.get("description"), str) and owner["description"].strip():
            schema["description"] = truncate_text(owner["description"], MAX_SCHEMA_DESCRIPTION_LENGTH)
        return schema


def _has_only_text_fields(document: dict[str, Any], media: dict[str, Any]) -> bool:
    """Return whether each field of a multipart form is text or a list of it. A model cannot send a file."""

    def is_text(node: Any, depth: int = 0) -> bool:
        node = resolve_object(document, node)
        is_file = node.keys() & {"contentMediaType", "contentEncoding"} or node.get("format") == "binary"
        declared = node.get("type", [])
        types = {declared} if isinstance(declared, str) else set(declared)
        parts = [part for _, _, part in iter_subschemas(node, COMPOSITION_KEYWORDS)]
        if "array" in types:
            parts.append(node.get("items", {}))
        # An untyped field is a file too.
        if is_file or depth > _MAX_FIELD_DEPTH or not (types or parts) or types - _TEXT_TYPES - {"array"}:
            return False
        return all(is_text(part, depth + 1) for part in parts)

    form = resolve_object(document, media.get("schema") or {})
    fields = form.get("properties")
    if media.get("encoding") or form.keys() & COMPOSITION_KEYWORDS or form.get("additionalProperties"):
        return False
    return bool(fields and all(map(is_text, fields.values())))


def _rank_media_type(media_type: str) -> int:
    essence = media_type.partition(";")[0].strip().lower()
    # Only a merge patch defines what null means for a field that is not nullable.
    matches = [
        essence == _MERGE_PATCH,
        essence == "application/json",
        is_json(essence),
        essence == FORM,
        essence == "*/*",
        essence == "text/plain",
    ]
    return matches.index(True) if any(matches) else _UNSUPPORTED_RANK


def _fold_header(name: str) -> str:
    return name.lower().replace("_", "-")  # Many servers treat "_" as "-".


def _has_location_prefix(argument_name: str, binding: Binding) -> bool:
    location = "body" if binding.location == "field" else binding.location
    return argument_name.startswith(f"{location}_") and not binding.name.startswith(f"{location}_")


def _build_argument_name(binding: Binding, used_names: Collection[str]) -> str:
    base_name = binding.name.replace("<", "_lt").replace(">", "_gt")
    base_name = "_".join(_ARGUMENT_NAME.findall(base_name))
    location = "body" if binding.location == "field" else binding.location
    for name in (base_name, f"{location}_{base_name}"):
        if 0 < len(name) <= 64 and name.lower() not in used_names:
            return name
    return sanitize_name(f"{location} {binding.name}", 64, _ARGUMENT_NAME)
