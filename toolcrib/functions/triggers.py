"""The functions that the worker calls: from the extension's payload to a call, and back to its envelope."""

import json
from collections.abc import Callable, Coroutine, Mapping
from contextlib import suppress
from typing import Any

import msgspec
from pydantic_core import from_json

from toolcrib.content import Result
from toolcrib.definitions.model import Definition, Prompt, Resource, Tool
from toolcrib.functions.bindings import encode_json_text
from toolcrib.schema.exact_json import parse_exact_json
from toolcrib.server import Server

ARGUMENT_NAME = "context"
MAX_ARGUMENT_BYTES = 4 * 1024 * 1024
"""The local host's limit on a request body. The extension has none."""

# The payload also has the session, the client's name and the headers.
_MAX_ENVELOPE_CHARACTERS = 128 * 1024
_ESCAPE_LENGTH = len(r"\u0000")
_TRANSPORT_KEY = '"transport":'
_TOO_LARGE = f"The arguments are larger than the limit of {MAX_ARGUMENT_BYTES // 2**20} MB."

_encode_json = msgspec.json.Encoder().encode

type Trigger = Callable[..., Coroutine[Any, Any, Any]]


class CallFailedError(Exception):
    """Raising is the only way to fail a resource or a prompt. The client sees none of the text."""


def build_trigger(definition: Definition, server: Server) -> Trigger:
    if isinstance(definition, Resource):
        return _build_resource_trigger(definition, server)
    if isinstance(definition, Prompt):
        return _build_prompt_trigger(definition, server)
    assert isinstance(definition, Tool)
    return _build_tool_trigger(definition, server)


def _build_tool_trigger(tool: Tool, server: Server) -> Trigger:
    parse: Callable[[str], Any] = parse_exact_json if tool.has_decimals else from_json

    async def call_tool(context: str) -> str:
        arguments, headers, parse_error = _parse_payload(context, parse)
        result = await server.call(tool, arguments, headers, parse_error=parse_error)
        inner = b'{"content":' + _encode_json(result.content)
        if result.error:
            inner += b',"isError":true'
        elif result.structured_json is not None:
            inner += b',"structuredContent":' + result.structured_json.encode()
        return _encode_json({"type": "call_tool_result", "content": (inner + b"}").decode()}).decode()

    return call_tool


def _parse_payload(
    context: str, parse: Callable[[str], Any]
) -> tuple[dict[str, Any], Mapping[str, str], str | None]:
    """Return the arguments, the headers, and why the arguments could not be parsed."""
    if _is_too_large(context):
        return {}, _parse_headers(context), _TOO_LARGE
    try:
        payload = parse(context)
    except ValueError, RecursionError:  # Both parsers refuse an integer of over 4,300 digits.
        reason = "The arguments hold a number with too many digits, or are nested too deeply."
        return {}, _parse_headers(context), reason
    return payload.get("arguments") or {}, _get_headers(payload.get("transport")), None


def _is_too_large(context: str) -> bool:
    limit = MAX_ARGUMENT_BYTES + _MAX_ENVELOPE_CHARACTERS
    if len(context) <= limit:
        return False
    if len(context) > limit * _ESCAPE_LENGTH:
        return True
    # The extension escapes characters that the client sent in one byte, so each escape counts as one.
    return len(context) - (_ESCAPE_LENGTH - 1) * context.count(r"\u") > limit


def _parse_headers(context: str) -> Mapping[str, str]:
    """Parse only the transport, which follows the arguments, so that the caller is still authenticated."""
    _, _, transport = context[-_MAX_ENVELOPE_CHARACTERS:].rpartition(_TRANSPORT_KEY)
    with suppress(ValueError, AttributeError, RecursionError):
        headers = _get_headers(json.JSONDecoder().raw_decode(transport.lstrip())[0])
        return {name: value for name, value in headers.items() if isinstance(value, str)}
    return {}


def _build_resource_trigger(resource: Resource, server: Server) -> Trigger:
    async def read_resource(context: str) -> Any:
        payload = from_json(context)
        uri = payload["uri"]
        result = await server.call(resource, {}, _get_headers(payload.get("transport")), uri=uri)
        block = _require_success(result).content[0]
        if block["type"] == "blob":
            return block["data"]
        # Always the envelope: bare JSON text that has a "content" key would be mistaken for one.
        contents = {"uri": uri, "mimeType": resource.mime_type, "text": block["text"]}
        return encode_json_text({"content": encode_json_text(contents)})

    # The worker refuses `Any`, and a union, as an annotation.
    del read_resource.__annotations__["return"]
    return read_resource


def _build_prompt_trigger(prompt: Prompt, server: Server) -> Trigger:
    async def get_prompt(context: Any) -> str:
        arguments, parse_error = context.arguments or {}, None
        if sum(len(str(value)) for value in arguments.values()) > MAX_ARGUMENT_BYTES:
            arguments, parse_error = {}, _TOO_LARGE
        result = await server.call(
            prompt, arguments, _get_headers(context.transport), parse_error=parse_error
        )
        blocks = _require_success(result).content
        messages = [{"role": block.pop("role", "user"), "content": block} for block in map(dict, blocks)]
        fields = {"description": prompt.description, "messages": messages}
        # Extension 1.6.0 reads the envelope and 1.5.0 the bare fields; each ignores the other.
        return encode_json_text({"type": "get_prompt_result", "content": encode_json_text(fields), **fields})

    del get_prompt.__annotations__[ARGUMENT_NAME]
    return get_prompt


def _get_headers(transport: Mapping[str, Any] | None) -> Mapping[str, str]:
    headers: Mapping[str, str] = ((transport or {}).get("properties") or {}).get("headers") or {}
    return headers


def _require_success(result: Result) -> Result:
    if result.is_error:
        raise CallFailedError(result.text)
    return result
