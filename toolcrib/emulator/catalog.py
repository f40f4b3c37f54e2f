"""Turns trigger bindings into the tools, resources and prompts that clients see."""

import json
import logging
from dataclasses import dataclass
from typing import Any

import msgspec

from toolcrib.config.resource_uris import EXPRESSION, TemplateMatcher, validate_uri
from toolcrib.emulator.errors import StartupError
from toolcrib.emulator.function import Function

logger = logging.getLogger("toolcrib.host")

_JSON_FIELDS = ("toolProperties", "inputSchema", "outputSchema", "metadata", "promptArguments", "icons")


@dataclass(frozen=True, slots=True)
class Entry:
    """A tool, resource or prompt: its item in a list result, and the data needed to invoke it."""

    function: Function
    listing: dict[str, Any]
    required: tuple[str, ...] = ()
    uses_result_schema: bool = False


class _Property(msgspec.Struct, rename="camel"):
    property_name: str
    property_type: str
    description: str | None = None
    is_required: bool = False
    is_array: bool = False
    enum_values: list[str] | None = None


class _PromptArgument(msgspec.Struct):
    name: str
    description: str | None = None
    required: bool = False


class Catalog:
    """An app's tools, prompts and resources, keyed in lower case because the extension ignores case."""

    def __init__(self, functions: list[Function]) -> None:
        self.tools: dict[str, Entry] = {}
        self.prompts: dict[str, Entry] = {}
        self.resources: dict[str, Entry] = {}
        self.templates: dict[str, Entry] = {}
        self._matchers: list[tuple[TemplateMatcher, Entry]] = []
        handlers = {
            "mcpToolTrigger": (self._add_tool, ("toolName", "description")),
            "mcpResourceTrigger": (self._add_resource, ("uri", "resourceName")),
            "mcpPromptTrigger": (self._add_prompt, ("promptName",)),
        }
        for function in functions:
            if function.trigger["type"] not in handlers:
                continue
            add, required_fields = handlers[function.trigger["type"]]
            if reason := _get_skip_reason(function.trigger, required_fields):
                logger.warning("Function '%s' is skipped: %s.", function.name, reason)
                continue
            try:
                add(function, function.trigger)
            except ValueError as error:
                raise StartupError(f"Function '{function.name}' has an invalid trigger: {error}.") from None

    def find_resource(self, uri: str) -> Entry | None:
        """Return the resource with this exact URI, or else the first template that matches it."""
        matches = (entry for matcher, entry in self._matchers if matcher.match(uri))
        return self.resources.get(uri.lower()) or next(matches, None)

    def _add_tool(self, function: Function, binding: dict[str, Any]) -> None:
        if binding.get("useWorkerInputSchema"):
            schema = _parse_schema(binding, "inputSchema")
        else:
            schema = _build_input_schema(_parse_json_field(binding, "toolProperties", list[_Property]) or [])
        listing = _drop_none(
            name=binding["toolName"],
            description=binding["description"],
            inputSchema=schema,
            outputSchema=_parse_schema(binding, "outputSchema") if binding.get("outputSchema") else None,
            _meta=_parse_metadata(binding),
        )
        required = msgspec.convert(schema.get("required", ()), tuple[str, ...])
        entry = Entry(function, listing, required, bool(binding.get("useResultSchema")))
        _add_entry(self.tools, binding["toolName"], entry)

    def _add_resource(self, function: Function, binding: dict[str, Any]) -> None:
        uri = binding["uri"]
        try:
            validate_uri(uri)
        except ValueError as error:
            raise ValueError(f"its URI '{uri}' is not valid: {error}") from None
        parameters = EXPRESSION.findall(uri)
        listing = _drop_none(
            name=binding["resourceName"],
            title=binding.get("title"),
            **{"uriTemplate" if parameters else "uri": uri},
            description=binding.get("description"),
            mimeType=binding.get("mimeType"),
            _meta=_parse_metadata(binding),
        )
        entry = Entry(function, listing)
        if parameters:
            _add_entry(self.templates, EXPRESSION.sub("{}", uri), entry)
            self._matchers.append((TemplateMatcher(uri), entry))
        else:
            _add_entry(self.resources, uri, entry)

    def _add_prompt(self, function: Function, binding: dict[str, Any]) -> None:
        arguments = _parse_json_field(binding, "promptArguments", list[_PromptArgument]) or []
        listing = _drop_none(
            name=binding["promptName"],
            title=binding.get("title"),
            description=binding.get("description"),
            arguments=[_drop_none(**msgspec.structs.asdict(argument)) for argument in arguments] or None,
            icons=_parse_json_field(binding, "icons", list[dict[str, Any]]),
            _meta=_parse_metadata(binding),
        )
        required = tuple(argument.name for argument in arguments if argument.required)
        entry = Entry(function, listing, required, bool(binding.get("useResultSchema")))
        _add_entry(self.prompts, binding["promptName"], entry)


def _get_skip_reason(binding: dict[str, Any], required_fields: tuple[str, ...]) -> str | None:
    for name in required_fields:
        if not isinstance(binding.get(name), str):
            return f"its trigger has no {name}"
    for name in _JSON_FIELDS:
        if not isinstance(binding.get(name), str | None):
            return f"{name} must be a JSON string; use json.dumps"
    try:
        _parse_json_field(binding, "metadata", dict)
    except ValueError as error:
        return str(error)
    return None


def _add_entry(entries: dict[str, Entry], name: str, entry: Entry) -> None:
    existing = entries.setdefault(name.lower(), entry)
    if existing is not entry:
        raise ValueError(f"'{name}' is already used, ignoring case, by function '{existing.function.name}'")


def _parse_json_field(binding: dict[str, Any], name: str, target_type: Any) -> Any:
    if not binding.get(name):
        return None
    try:
        return msgspec.json.decode(binding[name], type=target_type)
    except msgspec.DecodeError as error:
        raise ValueError(f"{name} is not valid ({error})") from None


def _parse_schema(binding: dict[str, Any], name: str) -> dict[str, Any]:
    schema: dict[str, Any] = _parse_json_field(binding, name, dict) or {}
    if schema.get("type") != "object":
        raise ValueError(f'{name} must be a schema with "type": "object" at its root')
    return schema


def _build_input_schema(properties: list[_Property]) -> dict[str, Any]:
    schemas = {}
    for item in properties:
        schema = _drop_none(type=item.property_type, enum=item.enum_values or None)
        if item.is_array:
            schema = {"type": "array", "items": schema}
        schemas[item.property_name] = {**schema, "description": item.description or ""}
    required = [item.property_name for item in properties if item.is_required]
    return {"type": "object", "properties": schemas, "required": required}


def _parse_metadata(binding: dict[str, Any]) -> Any:
    def parse_number(text: str) -> float:
        value = float(text)
        return int(value) if value.is_integer() else value

    return json.loads(binding.get("metadata") or "null", parse_float=parse_number)


def _drop_none(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
