"""Handles MCP requests as Microsoft's MCP extension for Azure Functions does."""

import json
import logging
from collections.abc import Awaitable, Callable
from typing import Any, Literal

import msgspec
from msgspec import UNSET, Raw

from toolcrib.config.resource_uris import validate_uri
from toolcrib.emulator import results
from toolcrib.emulator.app import LoadedApp
from toolcrib.emulator.catalog import Catalog, Entry
from toolcrib.emulator.errors import FunctionError
from toolcrib.protocol import jsonrpc
from toolcrib.protocol.errors import INTERNAL_ERROR, INVALID_PARAMS, METHOD_NOT_FOUND, RpcError
from toolcrib.protocol.jsonrpc import NULL, Message, encode

logger = logging.getLogger("toolcrib.host")

VERSIONS = ("1.5.0", "1.6.0")
PROTOCOL_VERSIONS = ("2024-11-05", "2025-03-26", "2025-06-18")

type _MethodHandler = Callable[[Raw, Session], Awaitable[bytes]]
type Headers = dict[str, str]

# .NET normalises the names that it knows. Others keep the client's case there; ASGI gives them in lower case.
_KNOWN_HEADERS = (
    *("Accept", "Accept-Charset", "Accept-Encoding", "Accept-Language", "Authorization", "Baggage"),
    *("Cache-Control", "Connection", "Content-Encoding", "Content-Length", "Content-Type", "Cookie"),
    *("Correlation-Context", "Date", "Expect", "Host", "Keep-Alive", "Mcp-Session-Id", "Origin"),
    *("Pragma", "Referer", "Request-Id", "Transfer-Encoding", "User-Agent", "Via"),
)
_CANONICAL_HEADER_NAMES = {name.lower().encode(): name for name in _KNOWN_HEADERS}


class Transport(msgspec.Struct, omit_defaults=True, rename="camel", kw_only=True, gc=False):
    name: str
    session_id: str | None = None
    properties: dict[str, Headers]


class Session(msgspec.Struct, gc=False):
    """A client's connection state. Only SSE streams outlive a request and have `client_info`."""

    transport: Transport
    client_info: dict[str, Any] | None = None


class Payload(msgspec.Struct, omit_defaults=True, gc=False):
    """The JSON that a trigger receives."""

    name: str | None = None
    uri: str | None = None
    arguments: dict[str, Raw] | None = None
    sessionid: str | None = None
    clientinfo: dict[str, Any] | None = None
    transport: Transport | None = None


class _CallParams(msgspec.Struct, gc=False):
    name: str
    arguments: dict[str, Raw] | None = None


class _ReadParams(msgspec.Struct):
    uri: str


class _InitializeParams(msgspec.Struct, rename="camel"):
    protocol_version: str
    client_info: dict[str, Any]


class _SetLevelParams(msgspec.Struct):
    level: Literal["debug", "info", "notice", "warning", "error", "critical", "alert", "emergency"]


_decode_call = msgspec.json.Decoder(_CallParams | None).decode


class Extension:
    """The MCP server of one app. Raises `StartupError` where the real host would not start."""

    def __init__(self, loaded: LoadedApp, *, version: str = "1.6.0") -> None:
        if version not in VERSIONS:
            raise ValueError(f"version must be one of {', '.join(VERSIONS)}, not {version!r}.")
        self._version = version
        self.config = loaded.host.mcp
        self.catalog = catalog = Catalog(loaded.functions)
        self._static_results = {
            "ping": b"{}",
            "resources/subscribe": b"{}",
            "resources/unsubscribe": b"{}",
            "tools/list": _encode_listing("tools", catalog.tools),
            "prompts/list": _encode_listing("prompts", catalog.prompts),
            "resources/list": _encode_listing("resources", catalog.resources),
            "resources/templates/list": _encode_listing("resourceTemplates", catalog.templates),
        }
        self._handlers: dict[str, _MethodHandler] = {
            "initialize": self._initialize,
            "logging/setLevel": self._set_level,
            "tools/call": self._call_tool,
            "resources/read": self._read_resource,
            "prompts/get": self._get_prompt,
        }

    async def request(
        self, method: str, params: dict[str, Any] | None = None, headers: dict[str, str] | None = None
    ) -> dict[str, Any]:
        """Send one request in process, as if over Streamable HTTP, and return the response message."""
        body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}).encode()
        pairs = [(name.lower().encode(), value.encode()) for name, value in (headers or {}).items()]
        try:
            encoded = await self.handle_message(
                jsonrpc.parse_message(body), create_streamable_session(decode_headers(pairs))
            )
        except RpcError as error:
            encoded = jsonrpc.encode_error(None, error.code, error.message)
        response: dict[str, Any] = json.loads(encoded)
        return response

    async def handle_message(self, message: Message, session: Session) -> bytes:
        """Return the response as one line of JSON, or empty bytes if `message` is not a request."""
        method = message.method
        if method is None or message.id is UNSET:
            return b""
        try:
            if handler := self._handlers.get(method):
                result = await handler(message.params, session)
            elif method in self._static_results:
                result = self._static_results[method]
            else:
                raise RpcError(METHOD_NOT_FOUND, f"Method '{method}' is not available.")
        except RpcError as error:
            return jsonrpc.encode_error(message.id, error.code, error.message)
        except FunctionError, ValueError:
            return jsonrpc.encode_error(message.id, INTERNAL_ERROR, "An error occurred.")
        # In valid JSON a line break can only be whitespace, and it would split a server-sent event.
        return jsonrpc.encode_result(message.id, result.replace(b"\n", b"").replace(b"\r", b""))

    async def _initialize(self, params: Raw, session: Session) -> bytes:
        version = PROTOCOL_VERSIONS[-1]
        if initialize := parse_initialize_params(params):
            if session.transport.name == "http-sse":
                session.client_info = initialize.client_info
            if initialize.protocol_version in PROTOCOL_VERSIONS:
                version = initialize.protocol_version
        result = {
            "protocolVersion": version,
            "capabilities": {"logging": {}, "prompts": {}, "resources": {}, "tools": {}},
            "serverInfo": {
                "name": self.config.server_name or "Azure Functions MCP server",
                "version": self.config.server_version or "1.0.0",
            },
        }
        if instructions := self.config.instructions:
            result["instructions"] = instructions
        return encode(result)

    async def _set_level(self, params: Raw, session: Session) -> bytes:
        msgspec.json.decode(params, type=_SetLevelParams)
        return b"{}"

    async def _call_tool(self, params: Raw, session: Session) -> bytes:
        call = _decode_call(params) or _CallParams("")
        tool = _find_entry(self.catalog.tools, call, "tool", "properties")
        payload = _encode_payload(session, call.name, None, call.arguments)
        try:
            return results.encode_tool_result(
                await tool.function.invoke_mcp(payload), tool.uses_result_schema
            )
        except (ValueError, RecursionError) as error:
            _log_invalid_result(tool, error)
        except FunctionError:
            pass
        return results.encode_tool_failure(call.name)

    async def _get_prompt(self, params: Raw, session: Session) -> bytes:
        call = _decode_call(params) or _CallParams("")
        prompt = _find_entry(self.catalog.prompts, call, "prompt", "arguments")
        return_value = await prompt.function.invoke_mcp(
            _encode_payload(session, call.name, None, call.arguments)
        )
        try:
            return results.encode_prompt_result(return_value, prompt.uses_result_schema, self._version)
        except (ValueError, RecursionError) as error:
            _log_invalid_result(prompt, error)
            raise FunctionError from None

    async def _read_resource(self, params: Raw, session: Session) -> bytes:
        uri = msgspec.json.decode(params, type=_ReadParams).uri
        try:
            validate_uri(uri)
        except ValueError as error:
            # The client gets only "An error occurred.", as from the extension.
            logger.warning("The extension rejects the URI of a resources/read request: %s.", error)
            raise
        resource = self.catalog.find_resource(uri)
        if resource is None:
            raise RpcError(INVALID_PARAMS, f"Unknown resource: '{uri}'")
        return_value = await resource.function.invoke_mcp(_encode_payload(session, None, uri, None))
        try:
            return results.encode_resource_result(return_value, uri, resource.listing.get("mimeType"))
        except (ValueError, RecursionError) as error:
            _log_invalid_result(resource, error)
            raise FunctionError from None


def decode_headers(pairs: list[tuple[bytes, bytes]]) -> Headers:
    """Convert ASGI headers to those that a function receives. Duplicates are joined with a comma."""
    headers: Headers = {}
    for raw_name, raw_value in pairs:
        name = _CANONICAL_HEADER_NAMES.get(raw_name) or raw_name.decode("latin-1")
        value = raw_value.decode("utf-8", "replace")
        if name in headers:
            value = f"{headers[name]},{value}"
        headers[name] = value
    return headers


def create_streamable_session(headers: Headers) -> Session:
    session_id = headers.get("Mcp-Session-Id")
    return Session(Transport(name="http-streamable", session_id=session_id, properties={"headers": headers}))


def parse_initialize_params(params: Raw) -> _InitializeParams | None:
    """Parse the optional params of `initialize`, or raise `RpcError`."""
    if params == NULL:
        return None
    try:
        return msgspec.json.decode(params, type=_InitializeParams)
    except ValueError as error:
        raise RpcError(INVALID_PARAMS, f"The params of initialize are not valid: {error}.") from None


def _encode_listing(key: str, entries: dict[Any, Entry]) -> bytes:
    return encode({key: [entry.listing for entry in entries.values()]})


def _find_entry(entries: dict[str, Entry], call: _CallParams, kind: str, inputs_noun: str) -> Entry:
    entry = entries.get(call.name.lower())
    if entry is None:
        raise RpcError(INVALID_PARAMS, f"Unknown {kind}: '{call.name}'")
    arguments = call.arguments or {}
    if missing := [name for name in entry.required if arguments.get(name, NULL) == NULL]:
        text = f"One or more required {kind} {inputs_noun} are missing values. Please provide: "
        raise RpcError(INVALID_PARAMS, text + ", ".join(missing))
    return entry


def _encode_payload(
    session: Session, name: str | None, uri: str | None, arguments: dict[str, Raw] | None
) -> str:
    transport = session.transport
    payload = Payload(name, uri, arguments, transport.session_id, session.client_info, transport)
    return encode(payload).decode()


def _log_invalid_result(entry: Entry, error: Exception) -> None:
    logger.error("Function '%s' returned a value that the extension rejects: %s", entry.function.name, error)
