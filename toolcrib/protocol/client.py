"""The MCP client of upstream suites, the CLI, `toolcrib doctor` and `toolcrib qualify`.

The official SDK's client is slow to import, does not report whether a request was sent, and hides the
protocol violations that a release gate must see.
"""

import os
import re
from base64 import b64encode
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager
from itertools import count
from typing import Any, Unpack

from toolcrib.protocol.contract import Entry, Kind
from toolcrib.protocol.errors import METHOD_NOT_FOUND, McpClientError
from toolcrib.protocol.transport import Exchange, JsonObject, SendOptions, Transport, build_cli_transport
from toolcrib.schema.exact_json import encode_json

# In later versions a server may close a stream early and expect the client to resume it.
HANDSHAKE_VERSION = "2025-06-18"
SESSIONLESS_VERSION = "2026-07-28"
MAX_PAGES = 1000
MAX_ENTRIES = 100_000

_CLIENT_INFO = {"name": "toolcrib", "version": "1"}
_SESSIONLESS_META = {
    "io.modelcontextprotocol/protocolVersion": SESSIONLESS_VERSION,
    "io.modelcontextprotocol/clientCapabilities": {},
    "io.modelcontextprotocol/clientInfo": _CLIENT_INFO,
}
_VERSION = re.compile(r"[\w-]{1,32}", re.ASCII)
_UNKNOWN_SESSION = re.compile(rb"session|not initialized", re.IGNORECASE)


class RequestFailedError(McpClientError):
    """A request got no result. `operation` names it, as in "Page 2 of tools/list"."""

    def __init__(self, operation: str, exchange: Exchange) -> None:
        rpc_error = exchange.rpc_error
        super().__init__(_describe_failure(exchange), rpc_error.code if rpc_error else None)
        self.operation = operation
        self.exchange = exchange


class SessionEndedError(RequestFailedError):
    """The server no longer knows the session, so it did not act on the request."""


class McpClient:
    """One session with an MCP server. Call `open` first. No request is retried.

    Params and results are plain JSON data. `transport` must not be shared with another client.
    """

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._headers: dict[str, str] = {}
        self._capabilities: JsonObject = {}
        self._is_sessionless = False
        # A stateless server may route responses by id alone, so concurrent clients must not share ids.
        self._request_ids = count(int.from_bytes(os.urandom(3)) + 1)

    async def open(self) -> Exchange:
        """Send `initialize`, or `server/discover` to a sessionless server, and return that exchange.

        If both fail, the RequestFailedError describes `initialize`.
        """
        params = {"protocolVersion": HANDSHAKE_VERSION, "capabilities": {}, "clientInfo": _CLIENT_INFO}
        exchange = await self.send("initialize", params)
        if exchange.result is not None:
            await self._start_session(exchange)
        elif exchange.status in (400, 404, 405) or (exchange.rpc_error and not exchange.http_error):
            exchange = await self._discover() or exchange
        capabilities = self._get_result("initialize", exchange).get("capabilities")
        if isinstance(capabilities, dict):
            self._capabilities = capabilities
        return exchange

    async def close(self) -> None:
        """Ask the server to end the session, if it has one. Failures are ignored."""
        if "mcp-session-id" in self._headers:
            await self._transport.close_session(self._headers)

    async def send(
        self,
        method: str,
        params: JsonObject,
        input_schema: Any = None,
        extra_headers: Mapping[str, str] | None = None,
        **options: Unpack[SendOptions],
    ) -> Exchange:
        """Send one request and return the raw exchange, also if the request failed.

        For `tools/call`, `input_schema` names the arguments to repeat as headers.
        """
        headers = self._headers | dict(extra_headers or {})
        if self._is_sessionless:
            headers["mcp-method"] = method
            if name := params.get("name") or params.get("uri"):
                headers["mcp-name"] = _encode_header_value(name)
            headers.update(_iter_parameter_headers(input_schema, params.get("arguments")))
            params = params | {"_meta": params.get("_meta", {}) | _SESSIONLESS_META}
        request = {"jsonrpc": "2.0", "id": next(self._request_ids), "method": method, "params": params}
        return await self._transport.send(request, headers, options)

    async def list_all(self, kind: Kind) -> list[Entry]:
        """Return the entries of every page, or none if `kind` is not offered. Raises McpClientError."""
        entries = await self.list_unchecked(kind)
        if not all(isinstance(entry, dict) for entry in entries):
            raise McpClientError(f'An entry of "{kind}" is not an object.')
        return entries

    async def list_unchecked(self, kind: Kind) -> list[Any]:
        """As `list_all`, but an entry may be any JSON value."""
        is_templates = kind == "resourceTemplates"
        method = "resources/templates/list" if is_templates else f"{kind}/list"
        is_advertised = self._capabilities.get("resources" if is_templates else kind) is not None
        if not is_advertised and kind != "tools":  # Some servers list tools without advertising them.
            return []
        entries: list[Any] = []
        seen_cursors: set[str] = set()
        params: JsonObject = {}
        for page_number in range(1, MAX_PAGES + 1):
            operation = f"Page {page_number} of {method}"
            exchange = await self.send(method, params)
            is_unsupported = exchange.rpc_error and exchange.rpc_error.code == METHOD_NOT_FOUND
            if is_unsupported and page_number == 1 and (is_templates or not is_advertised):
                return []
            page = self._get_result(operation, exchange)
            if not isinstance(page.get(kind), list):
                raise McpClientError(f'{operation} has no list under "{kind}".')
            entries += page[kind]
            cursor = page.get("nextCursor")
            if cursor in (None, ""):
                return entries
            if str(cursor) in seen_cursors:
                raise McpClientError(f"{operation} repeats an earlier cursor.")
            if len(entries) > MAX_ENTRIES:
                break
            seen_cursors.add(str(cursor))
            params = {"cursor": cursor}
        raise McpClientError(f"{method} exceeds the limit of {MAX_PAGES:,} pages or {MAX_ENTRIES:,} entries.")

    async def read_resource(self, uri: str) -> str:
        """Return the concatenated text contents of a resource. Raises RequestFailedError."""
        exchange = await self.send("resources/read", {"uri": uri})
        contents = self._get_result("resources/read", exchange).get("contents")
        if not isinstance(contents, list):
            return ""
        return "".join(str(item.get("text", "")) for item in contents if isinstance(item, dict))

    async def call_tool(
        self, name: str, arguments: JsonObject, input_schema: Any = None, **options: Unpack[SendOptions]
    ) -> JsonObject:
        """Return the result, which may have `isError`. `writes` is on by default. Raises McpClientError."""
        options.setdefault("writes", True)
        params = {"name": name, "arguments": arguments}
        exchange = await self.send("tools/call", params, input_schema, **options)
        return self._get_result("tools/call", exchange)

    async def _start_session(self, exchange: Exchange) -> None:
        version = str((exchange.result or {}).get("protocolVersion") or "")
        self._headers["mcp-protocol-version"] = version if _VERSION.fullmatch(version) else HANDSHAKE_VERSION
        session_id = exchange.http_response and exchange.http_response.headers.get("Mcp-Session-Id")
        if session_id and session_id.isascii() and session_id.isprintable():
            self._headers["mcp-session-id"] = session_id
        notification = {"jsonrpc": "2.0", "method": "notifications/initialized"}
        outcome = await self._transport.send(notification, self._headers, {})
        # Some servers reject the notification with an HTTP error and still accept requests.
        if outcome.http_error and outcome.status is None:
            raise RequestFailedError("notifications/initialized", outcome)

    async def _discover(self) -> Exchange | None:
        self._is_sessionless = True
        self._headers["mcp-protocol-version"] = SESSIONLESS_VERSION
        exchange = await self.send("server/discover", {})
        return None if exchange.result is None else exchange

    def _get_result(self, operation: str, exchange: Exchange) -> JsonObject:
        if (result := exchange.result) is not None:
            return result
        if "mcp-session-id" in self._headers and _is_session_unknown(exchange):
            raise SessionEndedError(operation, exchange)
        raise RequestFailedError(operation, exchange)


@asynccontextmanager
async def connect(
    url: str, headers: Mapping[str, str], *, timeout_seconds: float = 240
) -> AsyncIterator[McpClient]:
    """Open a Streamable HTTP session with the settings of `build_cli_transport`. Raises McpClientError."""
    client = McpClient(
        build_cli_transport(url, headers, timeout_seconds=timeout_seconds, follow_redirects=True)
    )
    try:
        await client.open()
        yield client
    finally:
        await client.close()


def _describe_failure(exchange: Exchange) -> str:
    causes = []
    http_response = exchange.http_response
    if http_response and http_response.status >= 300:
        causes.append(f"HTTP {http_response.status} from {http_response.backend}.")
    elif exchange.http_error:
        causes.append(exchange.http_error.message)
    if exchange.rpc_error:
        causes.append(exchange.rpc_error.message)
    return " ".join(causes)


def _is_session_unknown(exchange: Exchange) -> bool:
    """The specification requires 404. Servers that follow the TypeScript SDK's examples send 400."""
    if exchange.http_response and exchange.status == 400:
        return _UNKNOWN_SESSION.search(exchange.http_response.body) is not None
    return exchange.status == 404


def _iter_parameter_headers(schema: Any, value: Any) -> Iterator[tuple[str, str]]:
    """Yield a header for each argument whose schema has `x-mcp-header`. Gateways route by them."""
    if not isinstance(schema, dict):
        return
    if isinstance(value, dict) and isinstance(schema.get("properties"), dict):
        for name, item in value.items():
            yield from _iter_parameter_headers(schema["properties"].get(name), item)
    elif isinstance(value, str | int | float) and (header := schema.get("x-mcp-header")):
        text = value if isinstance(value, str) else encode_json(value).decode()
        yield f"mcp-param-{header}", _encode_header_value(text)


def _encode_header_value(text: str) -> str:
    if text.isascii() and text.isprintable() and text == text.strip() and not text.startswith("=?base64?"):
        return text
    return f"=?base64?{b64encode(text.encode()).decode()}?="
