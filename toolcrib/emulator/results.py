"""Converts return values to MCP results. A value that the extension would reject raises `ValueError`."""

import base64
from typing import Any, Literal

import msgspec
from msgspec import Raw

from toolcrib.protocol.jsonrpc import NULL, encode

type _Fields = dict[str, Raw]

_TEXT = Raw(b'"text"')
_QUOTE = ord('"')
# For each block type: its required string fields, and its optional fields.
_BLOCK_FIELDS = {
    "text": (("text",), ()),
    "image": (("data", "mimeType"), ()),
    "audio": (("data", "mimeType"), ()),
    "resource_link": (("uri", "name"), ("description", "mimeType", "size")),
    "resource": ((), ("resource",)),
}


class _ResourceContents(msgspec.Struct, rename={"mime_type": "mimeType", "meta": "_meta"}):
    uri: str | None = None
    mime_type: str | None = None
    text: str | None = None
    blob: str | None = None
    meta: Raw = NULL


class _Envelope(msgspec.Struct, rename="camel", gc=False):
    type: str
    content: str
    structured_content: str | None = None


class _ToolResult(
    msgspec.Struct,
    omit_defaults=True,
    gc=False,
    rename={"structured": "structuredContent", "is_error": "isError", "meta": "_meta"},
):
    content: list[_Fields] | None = None
    structured: Raw = NULL
    is_error: bool | None = None
    meta: Raw = NULL


class _PromptMessage(msgspec.Struct):
    content: _Fields
    role: Literal["user", "assistant"] = "user"


class _PromptResult(msgspec.Struct, omit_defaults=True, kw_only=True, rename={"meta": "_meta"}):
    description: str | None = None
    messages: list[_PromptMessage]
    meta: dict[str, Raw] | None = None


_decode_envelope = msgspec.json.Decoder(_Envelope).decode
_decode_tool_result = msgspec.json.Decoder(_ToolResult).decode
_decode_fields = msgspec.json.Decoder(_Fields).decode


def encode_tool_result(return_value: str | bytes, uses_result_schema: bool) -> bytes:
    if not uses_result_schema:
        return encode({"content": [_build_text_block(return_value)]})
    envelope = _parse_envelope(return_value)
    type_name = envelope.type.lower()
    if type_name == "call_tool_result":
        result = _decode_tool_result(envelope.content)
    else:
        if type_name == "multi_content_result":
            blocks = msgspec.json.decode(envelope.content, type=list[_Fields])
        else:
            blocks = [_decode_fields(envelope.content)]
        if not blocks:
            raise ValueError("multi_content_result needs at least one block")
        result = _ToolResult(blocks, msgspec.json.decode(envelope.structured_content or "null", type=Raw))
    result.content = [_normalize_block(block) for block in result.content or ()]
    # msgspec omits a default only if the value is the identical object.
    if result.structured == NULL:
        result.structured = NULL
    if result.meta == NULL:
        result.meta = NULL
    return encode(result)


def encode_tool_failure(name: str) -> bytes:
    return encode({"content": [_build_text_block(f"An error occurred invoking '{name}'.")], "isError": True})


def encode_resource_result(return_value: str | bytes, uri: str, mime_type: str | None) -> bytes:
    item: dict[str, Any]
    if isinstance(return_value, bytes):
        item = {"uri": uri, "mimeType": mime_type, "blob": base64.b64encode(return_value).decode()}
    elif (wrapped := _unwrap_resource_contents(return_value)) is not None:
        item = _parse_resource_contents(wrapped, uri, mime_type)
    else:
        item = {"uri": uri, "mimeType": mime_type, "text": return_value}
    return encode({"contents": [item]})


def encode_prompt_result(return_value: str | bytes, uses_result_schema: bool, version: str) -> bytes:
    result = None
    if version == "1.5.0":
        result = _parse_bare_prompt(return_value)
    elif uses_result_schema:
        result = _unwrap_prompt(_parse_envelope(return_value))
    if result is None:
        return encode({"messages": [{"content": _build_text_block(return_value), "role": "user"}]})
    messages = [{"content": _normalize_block(item.content), "role": item.role} for item in result.messages]
    fields = {"description": result.description, "messages": messages, "_meta": result.meta}
    return encode({name: value for name, value in fields.items() if value is not None})


def _build_text_block(return_value: str | bytes) -> dict[str, str]:
    return {"type": "text", "text": return_value if isinstance(return_value, str) else "System.Byte[]"}


def _parse_envelope(return_value: str | bytes) -> _Envelope:
    if isinstance(return_value, bytes):
        raise ValueError("with useResultSchema a function must return text, not bytes")
    try:
        return _decode_envelope(return_value)
    except msgspec.ValidationError:
        fields = _parse_lower_case_fields(return_value)
        normalized = {name: fields.get(name.lower(), NULL) for name in _Envelope.__struct_encode_fields__}
        return _decode_envelope(encode(normalized))


def _parse_lower_case_fields(text: str) -> _Fields:
    return {name.lower(): value for name, value in _decode_fields(text).items()}


def _unwrap_resource_contents(return_value: str) -> str | None:
    """Return the `content` field, if the extension would interpret `return_value` as an envelope."""
    try:
        content = _parse_lower_case_fields(return_value)["content"]
        if content == NULL:
            return "null"
        wrapped = msgspec.json.decode(content, type=str)
        _decode_fields(wrapped)
    except KeyError, msgspec.DecodeError:
        return None
    return wrapped


def _parse_bare_prompt(return_value: str | bytes) -> _PromptResult | None:
    if isinstance(return_value, bytes):
        return None
    try:
        return msgspec.json.decode(return_value, type=_PromptResult)
    except msgspec.DecodeError:
        return None


def _unwrap_prompt(envelope: _Envelope) -> _PromptResult:
    match envelope.type.lower():
        case "get_prompt_result":
            return msgspec.json.decode(envelope.content, type=_PromptResult)
        case "prompt_messages":
            return _PromptResult(messages=msgspec.json.decode(envelope.content, type=list[_PromptMessage]))
    raise ValueError(f"unknown prompt result type '{envelope.type}'")


def _normalize_block(fields: _Fields) -> dict[str, Any]:
    """Validate a content block, and drop the fields that the extension does not forward."""
    if len(fields) == 2 and fields.get("type") == _TEXT and _is_json_string(fields.get("text", NULL)):
        return fields  # Fast path: a plain text block.

    type_name = msgspec.json.decode(fields.get("type", NULL), type=str)
    if type_name not in _BLOCK_FIELDS:
        raise ValueError(f"unknown block type '{type_name}'")
    required, optional = _BLOCK_FIELDS[type_name]
    if missing := [name for name in required if not _is_json_string(fields.get(name, NULL))]:
        raise ValueError(f"a {type_name} block requires a string in {', '.join(missing)}")
    known = ("type", *required, *optional, "annotations", "_meta")
    for name, value in fields.items():
        if name not in known and b"{" in bytes(value) and not _is_json_string(value):
            raise ValueError(f"the unknown field '{name}' of a {type_name} block contains an object")
    block: dict[str, Any] = {name: fields[name] for name in known if fields.get(name, NULL) != NULL}
    if type_name == "resource":
        block["resource"] = _parse_resource_contents(fields.get("resource", NULL))
    return block


def _parse_resource_contents(item: Raw | str, uri: str = "", mime_type: str | None = None) -> dict[str, Any]:
    """Parse one item of resource contents. `uri` and `mime_type` are the defaults for absent fields."""
    contents = msgspec.json.decode(item, type=_ResourceContents)
    result: dict[str, Any] = {"uri": contents.uri or uri, "mimeType": contents.mime_type or mime_type}
    if contents.blob is not None:
        result["blob"] = contents.blob
    elif contents.text is not None:
        result["text"] = contents.text
    else:
        raise ValueError("resource contents need text or blob")
    if contents.meta != NULL:
        result["_meta"] = contents.meta
    return result


def _is_json_string(value: Raw) -> bool:
    return memoryview(value)[0] == _QUOTE
