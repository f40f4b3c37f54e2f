"""A function's return type: the schema that it publishes, and how a value becomes a result."""

from base64 import b64decode
from collections.abc import Callable, Collection
from copy import copy
from functools import partial
from typing import Annotated, Any, Self, get_origin

from pydantic import PydanticUserError
from pydantic_core import SchemaError, from_json, to_json

from toolcrib.content import Image, Message, Output, ResourceLink, build_text_block, to_block
from toolcrib.definitions.notices import declare_notices
from toolcrib.errors import DefinitionError
from toolcrib.schema.arguments import get_cached_type
from toolcrib.schema.exact import Schema, get_member_schema
from toolcrib.schema.hints import iter_leaf_types, resolve_alias
from toolcrib.schema.results import ResultType, serialize_untyped
from toolcrib.screening.redaction import MARKER_START

_CONTENT_TYPES = (str, Image, ResourceLink)
# The official SDK's content classes are recognized by name, because importing it takes half a second.
_SDK_PACKAGES = ("mcp", "mcp_types")
_SDK_CONTENT_TYPES: dict[str, type] = {
    "TextContent": str,
    "ImageContent": Image,
    "ResourceLink": ResourceLink,
}
_SDK_REPLACEMENTS = {
    "CallToolResult": "Return a model, a dict, str or toolcrib.Image, and raise ToolError for a failure.",
    "EmbeddedResource": "Return str, or a toolcrib.ResourceLink to a resource.",
    "AudioContent": "Return a toolcrib.ResourceLink to a resource that returns the bytes.",
    "Audio": "Return a toolcrib.ResourceLink to a resource that returns the bytes.",
    "Image": "Return toolcrib.Image(data, mime_type).",
}


class Returns:
    """Converts return values to results. Methods raise ValueError or TypeError for an invalid value."""

    def __init__(
        self,
        build_output: Callable[[Any], Output],
        schema: Schema | None = None,
        result_type: ResultType | None = None,
    ) -> None:
        self.validate_value: Callable[[Any], Any] = (
            result_type.validate_value if result_type else lambda value: value
        )
        self.build_output = build_output
        """Builds the result for a value that `validate_value` returned."""
        self.schema = schema
        self._result_type = result_type

    def render_value(self, value: Any) -> Output:
        return self.build_output(self.validate_value(value))

    def declare_notices(self, fields: Collection[str]) -> Self:
        """Return a copy whose schema allows these notices in structured content."""
        declared = copy(self)
        declared.schema = declare_notices(self.schema, fields)
        return declared

    def revalidate_data(self, data: Any) -> None:
        """Validate a result's JSON `data` again, after screening has changed it."""
        if self._result_type is None:
            return
        is_wrapped = self.schema is not None and not self._result_type.is_object
        self._result_type.validate_json(to_json(data["result"] if is_wrapped else data))
        if marker_breaks_format(self.schema, data):
            raise ValueError("a redaction marker replaced a value whose schema has a format")


def build_tool_returns(hint: Any) -> Returns:
    if hint is Any:
        return Returns(_render_untyped)
    leaf_types = _list_leaf_types(hint)
    if any(leaf in (Image, ResourceLink) or _get_sdk_name(leaf) for leaf in leaf_types):
        return _build_content_returns(leaf_types)
    if bytes in leaf_types:
        raise DefinitionError("A tool cannot return bytes. Return an Image, or a ResourceLink to a resource.")
    result_type = _get_result_type(hint)
    if result_type.is_object:
        schema = {"type": "object", "properties": {}} | result_type.published_schema
        return Returns(partial(_render_object, result_type), schema, result_type)
    # Structured content must be an object, so any other value is wrapped in one.
    schema = {
        "type": "object",
        "properties": {"result": result_type.published_schema},
        "required": ["result"],
    }
    return Returns(partial(_render_wrapped, result_type), schema, result_type)


def build_resource_returns(hint: Any) -> Returns:
    leaf_types = _list_leaf_types(hint)
    plain_type = get_plain_type(hint)
    if plain_type is bytes:
        return Returns(_render_bytes)
    if plain_type is str:
        return Returns(_render_text)
    if hint is Any or any(leaf in (bytes, Image, ResourceLink) or _get_sdk_name(leaf) for leaf in leaf_types):
        raise DefinitionError("Declare what it returns: `-> str`, `-> bytes`, or a type to send as JSON.")
    result_type = _get_result_type(hint)
    return Returns(partial(_render_json_text, result_type), result_type=result_type)


def build_prompt_returns() -> Returns:
    return Returns(_render_messages)


def get_plain_type(hint: Any) -> Any:
    """Return `hint` without its type aliases and its `Annotated` descriptions."""
    hint = resolve_alias(hint)
    if get_origin(hint) is Annotated and all(isinstance(item, str) for item in hint.__metadata__):
        return hint.__origin__
    return hint


def _list_leaf_types(hint: Any) -> list[Any]:
    try:
        return list(iter_leaf_types(hint))
    except NameError as error:
        raise DefinitionError(
            f"The return type cannot be resolved: {error}. Import it outside `if TYPE_CHECKING`."
        ) from error


def _get_result_type(hint: Any) -> ResultType:
    try:
        return get_cached_type(ResultType, hint)
    except (PydanticUserError, SchemaError) as error:
        raise DefinitionError(
            f"JSON cannot carry its return type. Use a plain type or a pydantic model. ({error})"
        ) from error


def _build_content_returns(leaf_types: list[Any]) -> Returns:
    allowed_types = []
    for leaf in leaf_types:
        sdk_name = _get_sdk_name(leaf)
        if sdk_name in _SDK_REPLACEMENTS:
            raise DefinitionError(f"The MCP SDK's {sdk_name} is not supported. {_SDK_REPLACEMENTS[sdk_name]}")
        allowed_types.append(_SDK_CONTENT_TYPES[sdk_name] if sdk_name else leaf)
    if not all(allowed_type in _CONTENT_TYPES for allowed_type in allowed_types):
        raise DefinitionError(
            "Image and ResourceLink can be returned only with each other and str, in a list."
        )
    return Returns(partial(_render_content, tuple(allowed_types)))


def _get_sdk_name(cls: Any) -> str | None:
    """Return the name of one of the official SDK's content classes, or None for anything else."""
    name = getattr(cls, "__name__", None)
    if name in _SDK_CONTENT_TYPES or name in _SDK_REPLACEMENTS:
        return name if cls.__module__.partition(".")[0] in _SDK_PACKAGES else None
    return None


def _convert_sdk_content(item: Any) -> Any:
    """Return our equivalent of an SDK content block. Any other `item` is returned unchanged."""
    # The SDK's attribute names differ between its versions, but the aliases are the protocol's.
    match _get_sdk_name(type(item)):
        case None:
            return item
        case "TextContent":
            return item.text
        case "ImageContent":
            return Image(b64decode(item.data, validate=True), item.model_dump(by_alias=True)["mimeType"])
        case "ResourceLink":
            mime_type = item.model_dump(by_alias=True)["mimeType"]
            return ResourceLink(str(item.uri), item.name, description=item.description, mime_type=mime_type)
        case name:
            raise TypeError(f"the MCP SDK's {name} is not supported. {_SDK_REPLACEMENTS[name]}")


def _to_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _render_object(result_type: ResultType, value: Any) -> Output:
    text = result_type.serialize_value(value)
    return Output([build_text_block(text)], text, form="json")


def _render_wrapped(result_type: ResultType, value: Any) -> Output:
    text = result_type.serialize_value(value)
    wrapped = f'{{"result":{text}}}'
    if result_type.schema.get("type") == "string":
        return Output([build_text_block(from_json(text))], wrapped)
    return Output([build_text_block(wrapped)], wrapped, form="json")


def _render_json_text(result_type: ResultType, value: Any) -> Output:
    return Output([build_text_block(result_type.serialize_value(value))], form="json")


def _render_content(allowed_types: tuple[type, ...], value: Any) -> Output:
    items = [_convert_sdk_content(item) for item in _to_list(value)]
    for item in items:
        if not isinstance(item, allowed_types):
            expected = " or ".join(allowed_type.__name__ for allowed_type in allowed_types)
            raise TypeError(f"expected {expected}, got {type(item).__name__}")
    return Output([to_block(item) for item in items])


def _render_untyped(value: Any) -> Output:
    if isinstance(value, str):
        return _render_text(value)
    if _get_sdk_name(type(value)) == "CallToolResult":
        return _render_sdk_result(value)
    for item_type in set(map(type, _to_list(value))):
        if issubclass(item_type, (Image, ResourceLink)) or _get_sdk_name(item_type):
            return _render_content(_CONTENT_TYPES, value)
    text = serialize_untyped(value)
    return Output([build_text_block(text)], text if text.startswith("{") else None, form="json")


def _render_sdk_result(value: Any) -> Output:
    fields = value.model_dump(by_alias=True)
    if fields["isError"]:
        raise TypeError("a CallToolResult with isError is not supported. Raise ToolError instead.")
    data = fields["structuredContent"]
    if data is not None and not value.content:
        return _render_untyped(data)
    blocks = [to_block(_convert_sdk_content(item)) for item in value.content]
    return Output(blocks, serialize_untyped(data) if isinstance(data, dict) else None, form="mixed")


def _render_text(value: Any) -> Output:
    if not isinstance(value, str):
        raise TypeError(f"expected str, got {type(value).__name__}")
    return Output([to_block(value)])


def _render_bytes(value: Any) -> Output:
    if not isinstance(value, bytes | bytearray):
        raise TypeError(f"expected bytes, got {type(value).__name__}")
    return Output([{"type": "blob", "data": bytes(value)}])


def _render_messages(value: Any) -> Output:
    messages = [item if isinstance(item, Message) else Message("user", item) for item in _to_list(value)]
    return Output([to_block(_convert_sdk_content(each.content)) | {"role": each.role} for each in messages])


def marker_breaks_format(schema: Schema | None, value: Any) -> bool:
    """Return whether a redaction marker in `value` violates a `format` of the published `schema`.

    Clients enforce formats such as "uuid", which the check against the exact schema ignores.
    """
    if not schema:
        return False
    if isinstance(value, dict | list):
        members = value.items() if isinstance(value, dict) else enumerate(value)
        return any(marker_breaks_format(get_member_schema(schema, key), item) for key, item in members)
    if not isinstance(value, str) or MARKER_START not in value:
        return False
    return value.startswith(MARKER_START) if schema.get("format") == "uri" else "format" in schema
