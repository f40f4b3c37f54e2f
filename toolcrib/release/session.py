"""An MCP session for diagnostics: it follows no redirect, and returns failures as values to be checked."""

import asyncio
import json
import re
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from toolcrib.protocol.client import McpClient, RequestFailedError
from toolcrib.protocol.contract import Entry, Kind
from toolcrib.protocol.errors import (
    FOUNDRY_UPSTREAM_FAILED,
    METHOD_NOT_FOUND,
    McpClientError,
    find_consent_links,
    is_consent_error,
)
from toolcrib.protocol.transport import (
    Exchange,
    JsonObject,
    SendOptions,
    Transport,
    build_cli_transport,
    decode_body,
)
from toolcrib.release.redaction import CredentialMasker, format_excerpt
from toolcrib.screening import redact_data

_LIST_TIMEOUT_FACTOR = 5
"""All pages of a list together may take this many request timeouts."""
_UNKNOWN_TOOL = re.compile(r"unknown tool|no such tool|\btool\b\W*(\S+ )?(was |is )?not found", re.IGNORECASE)
_ERROR_PREFIX = re.compile(r"\s*(error\s*:|error executing|traceback \()", re.IGNORECASE)


@dataclass(frozen=True)
class Response:
    """The outcome of one request, with known credentials masked."""

    status: int = 0
    result: JsonObject | None = None
    rpc_code: int | None = None
    message: str = ""
    """The message of a JSON-RPC error, or the body of an HTTP error."""
    transport_error: str | None = None
    """Why there is neither a JSON-RPC response nor an HTTP error."""
    auth_header: str = ""
    """The value of `WWW-Authenticate`."""
    is_handshake: bool = False
    """Whether this is the response to `initialize`, in which case no other request was sent."""
    elapsed_seconds: float = field(default=0, compare=False)

    @property
    def is_success(self) -> bool:
        """Whether there is a result that reports no error."""
        return self.result is not None and self.result.get("isError") is not True and not self.malfunction

    @cached_property
    def text(self) -> str:
        """The error message, or else the result's text blocks, or else its structured content."""
        structured = (self.result or {}).get("structuredContent")
        return self.message or "\n".join(self._text_blocks) or json.dumps(redact_data(structured or ""))

    @cached_property
    def data(self) -> Any:
        """The structured content, or else the first text block parsed as JSON, or else `text`."""
        if (structured := (self.result or {}).get("structuredContent")) is not None:
            return structured
        try:
            return json.loads(self._text_blocks[0])
        except IndexError, ValueError, RecursionError:
            return self.text

    @property
    def error_code(self) -> str | None:
        """The application's error code in `data`, such as FORBIDDEN."""
        code = self.data.get("error") if isinstance(self.data, dict) else None
        if isinstance(code, dict):
            code = code.get("code")
        return code if isinstance(code, str) and re.fullmatch(r"[\w.-]+", code) else None

    @property
    def has_error_content(self) -> bool:
        """Whether the content describes an error, regardless of `isError`."""
        has_error_field = isinstance(self.data, dict) and self.data.get("error")
        return bool(has_error_field or _ERROR_PREFIX.match(self.text))

    @cached_property
    def malfunction(self) -> str | None:
        """Why this is neither a success nor a deliberate rejection, and so passes no check."""
        if self.transport_error:
            return self.transport_error
        if is_consent_error(self.rpc_code, self.message):
            links = " and ".join(find_consent_links(self.message))
            return f"Consent is needed ({self.rpc_code}). Open {links or format_excerpt(self.message)}"
        if self.rpc_code == FOUNDRY_UPSTREAM_FAILED or re.search(r"\bServerError\b", self.text):
            return f"The server behind the endpoint failed: {self.summary}"
        if self.status >= 500 or self.status in (404, 405, 429) or self.rpc_code == METHOD_NOT_FOUND:
            return f"The endpoint failed: {self.summary}"
        if (self.result is None or self.result.get("isError")) and _UNKNOWN_TOOL.search(self.text):
            return f"The server does not know the tool: {self.summary}"
        return None

    @property
    def summary(self) -> str:
        """The status, the error code and an excerpt of the text, on one line."""
        if self.transport_error:
            return self.transport_error
        parts = [f"HTTP {self.status}"] if self.status >= 300 else []
        if self.rpc_code is not None:
            parts.append(f"JSON-RPC error {self.rpc_code}")
        if self.result is not None:
            parts.append("isError" if self.result.get("isError") is True else "success")
        excerpt = format_excerpt(self.text)
        if excerpt in ("", '""'):
            return ", ".join(parts)
        return f"{', '.join(parts)}: {excerpt}"

    @property
    def explanation(self) -> str:
        """`malfunction` if there is one, and otherwise `summary`."""
        return self.malfunction or self.summary

    @cached_property
    def _text_blocks(self) -> list[str]:
        content = (self.result or {}).get("content")
        blocks = content if isinstance(content, list) else []
        return [str(block["text"]) for block in blocks if isinstance(block, dict) and "text" in block]


class Session:
    """One identity's session, which opens on first use. `timeout` limits each request, in seconds."""

    def __init__(self, url: str, headers: dict[str, str], masker: CredentialMasker, timeout: float) -> None:
        self.echoing_requests: list[str] = []
        """The tool name or method of each request whose response contained a known credential."""
        self._url = url
        self._headers = headers
        self._masker = masker
        self._timeout = timeout
        self._client: McpClient | None = None
        self._handshake: Response | None = None

    async def open(self) -> Response:
        """Perform the handshake on the first call, and return its response."""
        if self._handshake is None:
            self._handshake = replace(await self._perform_handshake(), is_handshake=True)
        return self._handshake

    async def close(self) -> None:
        """End the session, if it was opened."""
        if self._client:
            await self._client.close()

    async def call_tool(self, tool: Entry, arguments: JsonObject, traceparent: str) -> Response:
        """Call the listed `tool`. If the handshake fails, return its response instead."""
        handshake = await self.open()
        if self._client is None or not handshake.is_success:
            return handshake
        params = {"name": tool["name"], "arguments": arguments, "_meta": {"traceparent": traceparent}}
        started_at = time.perf_counter()
        exchange = await self._client.send(
            "tools/call", params, tool.get("inputSchema"), extra_headers={"traceparent": traceparent}
        )
        elapsed_seconds = time.perf_counter() - started_at
        return replace(self._build_response(exchange), elapsed_seconds=elapsed_seconds)

    async def list_all(self, kind: Kind) -> list[Entry]:
        """Return every entry of one list, or raise `McpClientError`."""
        timeout = _LIST_TIMEOUT_FACTOR * self._timeout
        try:
            async with self._use_client() as client, asyncio.timeout(timeout):
                return await client.list_all(kind)
        except TimeoutError:
            raise McpClientError(f"The list of {kind} did not end within {timeout:g} s.") from None

    async def read_resource(self, uri: str) -> str:
        """Return the text of a resource, or raise `McpClientError`."""
        async with self._use_client() as client:
            return await client.read_resource(uri)

    @asynccontextmanager
    async def _use_client(self) -> AsyncIterator[McpClient]:
        handshake = await self.open()
        if self._client is None or not handshake.is_success:
            raise McpClientError(f"initialize: {handshake.explanation}", handshake.rpc_code)
        try:
            yield self._client
        except RequestFailedError as error:
            explanation = self._build_response(error.exchange).explanation
            raise McpClientError(f"{error.operation}: {explanation}", error.code) from None

    async def _perform_handshake(self) -> Response:
        try:
            transport = build_cli_transport(self._url, self._headers, timeout_seconds=self._timeout)
            self._client = McpClient(_MaskingTransport(transport, self._masker, self.echoing_requests))
            exchange = await self._client.open()
        except RequestFailedError as error:
            return self._build_response(error.exchange)
        except McpClientError as error:
            return Response(transport_error=str(error))
        result = exchange.result or {}
        version = result.get("protocolVersion")
        has_version = isinstance(version, str) and version and version.isascii() and version.isprintable()
        if exchange.request["method"] == "server/discover":
            has_version = bool(result.get("supportedVersions"))
        if not has_version or not isinstance(result.get("capabilities"), dict):
            return Response(transport_error="`initialize` returned no protocol version or no capabilities.")
        return self._build_response(exchange)

    def _build_response(self, exchange: Exchange) -> Response:
        http_response, http_error = exchange.http_response, exchange.http_error
        if http_response is None:
            assert http_error
            if http_error.kind == "timeout":
                return Response(transport_error=f"No response within {self._timeout:g} s.")
            return Response(transport_error=f"No response. {http_error.message}")

        status = http_response.status
        if 300 <= status < 400:
            location = http_response.headers.get("location", "").partition("?")[0]
            location = format_excerpt(self._masker.sanitize_text(location))
            return Response(transport_error=f"HTTP {status} redirects to {location}. Name the final URL.")
        auth_header = http_response.headers.get("www-authenticate", "")
        body = exchange.response or _mask_body(self._masker, decode_body(http_response))
        error = body.get("error") if isinstance(body, dict) else None
        if isinstance(error, dict) and type(error.get("code")) is int:
            message = str(error.get("message", ""))
            if error.get("data"):
                message += f" {json.dumps(error['data'])}"
            return Response(status, rpc_code=error["code"], message=message, auth_header=auth_header)
        if exchange.result is not None:
            return Response(status, result=exchange.result)
        text = body if isinstance(body, str) else json.dumps(body)
        if status >= 400:
            return Response(status, message=text, auth_header=auth_header)
        cause = f"HTTP {status} without a JSON-RPC response to the request: {format_excerpt(text, 100)}"
        return Response(transport_error=f"{cause} {http_error.message}" if http_error else cause)


@dataclass(frozen=True)
class _MaskingTransport:
    """Masks known credentials in each response, and records the requests whose response contained one."""

    transport: Transport
    masker: CredentialMasker
    echoing_requests: list[str]

    async def send(self, request: JsonObject, headers: Mapping[str, str], options: SendOptions) -> Exchange:
        exchange = await self.transport.send(request, headers, options)
        if exchange.http_response is None:
            return exchange
        body = exchange.response or decode_body(exchange.http_response)
        masked_body = _mask_body(self.masker, body)
        if isinstance(masked_body, str) and not isinstance(body, str):
            return replace(exchange, response=None)
        if masked_body != body:
            self.echoing_requests.append(request.get("params", {}).get("name", request["method"]))
        if exchange.response is None:
            return exchange
        # The client accepts the id "1" for 1, which other clients do not.
        if not exchange.rpc_error and exchange.response.get("id") != request.get("id"):
            return replace(exchange, response=None)
        return replace(exchange, response=masked_body)

    async def close_session(self, headers: Mapping[str, str]) -> None:
        await self.transport.close_session(headers)


def _mask_body(masker: CredentialMasker, body: Any) -> Any:
    """Return `body` masked, or a placeholder text if it is too deep to traverse."""
    try:
        return masker.mask_credentials(body)
    except RecursionError:
        return "The response is nested too deeply."
