"""Transports for the MCP client: Streamable HTTP, and a function call in the same process."""

import json
from codecs import BOM_UTF8
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, TypedDict
from urllib.parse import urlsplit

from toolcrib.errors import ToolError
from toolcrib.http.messages import BackendError, build_backend_error
from toolcrib.protocol.contract import MAX_FILE_BYTES
from toolcrib.protocol.errors import McpClientError, RpcError
from toolcrib.schema.exact_json import parse_float, serialize_json

if TYPE_CHECKING:
    from toolcrib.http.client import HttpClient, RequestOptions
    from toolcrib.http.messages import HttpResponse

type JsonObject = dict[str, Any]

_POST_HEADERS = {"accept": "application/json, text/event-stream", "content-type": "application/json"}
_CLOSE_TIMEOUT_SECONDS = 2


class SendOptions(TypedDict, total=False):
    """The options of `HttpClient` that apply to one JSON-RPC message. `writes` is false by default."""

    writes: bool
    timeout: float


@dataclass(frozen=True)
class Exchange:
    """One JSON-RPC message and its outcome, as received."""

    request: JsonObject
    response: JsonObject | None = None
    """The JSON-RPC response. It has a `result` or an `error` object."""
    http_response: HttpResponse | None = None
    http_error: BackendError | None = None
    """Set for a network failure, a status of 300 or more, and a body with no JSON-RPC response."""

    @property
    def status(self) -> int | None:
        """The HTTP status, or None if no HTTP response arrived."""
        return self.http_response.status if self.http_response else None

    @property
    def rpc_error(self) -> RpcError | None:
        """The response's error. Its `code` is 0 if the server sent no integer."""
        error = self.response.get("error") if self.response else None
        if not isinstance(error, dict):
            return None
        code = error["code"] if isinstance(error.get("code"), int) else 0
        return RpcError(code, str(error.get("message", "")), error.get("data"))

    @property
    def result(self) -> JsonObject | None:
        """The response's result, or None if the request failed in any way."""
        if self.response is None or self.http_error or self.rpc_error:
            return None
        result: JsonObject = self.response["result"]
        return result


class Transport(Protocol):
    """Delivers the messages of one MCP session."""

    async def send(self, request: JsonObject, headers: Mapping[str, str], options: SendOptions) -> Exchange:
        """Send a message once, and return its outcome, also if it failed. Header names are lower case."""

    async def close_session(self, headers: Mapping[str, str]) -> None:
        """Ask the server to end the session that `headers` identify. Failures are ignored."""


@dataclass(frozen=True)
class InProcessTransport:
    """Calls a server in this process."""

    handle_request: Callable[[str, JsonObject, dict[str, str]], Awaitable[JsonObject]]
    """Takes a method, params and headers, and returns the JSON-RPC response. Notifications are dropped."""

    async def send(self, request: JsonObject, headers: Mapping[str, str], options: SendOptions) -> Exchange:
        if "id" not in request:
            return Exchange(request)
        response = await self.handle_request(request["method"], request["params"], dict(headers))
        return Exchange(request, response)

    async def close_session(self, headers: Mapping[str, str]) -> None:
        pass


@dataclass
class HttpTransport:
    """Streamable HTTP over an `HttpClient`, which tracks side effects and never sends a write twice."""

    http: HttpClient
    target: str
    """The endpoint's path and query. After a redirect it becomes the final URL, since writes follow none."""
    follow_redirects: bool = True
    proxy_url: str | None = None
    serialize: Callable[[Any], bytes] = serialize_json

    async def send(self, request: JsonObject, headers: Mapping[str, str], options: SendOptions) -> Exchange:
        reader = _ResponseReader(request.get("id"))
        http_options: RequestOptions = {
            "data": self.serialize(request),
            "headers": {**_POST_HEADERS, **headers},
            "writes": options.get("writes", False),
        }
        if "timeout" in options:
            http_options["timeout"] = options["timeout"]
        try:
            # A JSON-RPC error shows that the server is up, so only `reader.finish` can trip the breaker.
            http_response = await self.send_http("POST", http_options, reader.finish, reader.feed)
        except BackendError as error:
            if error.response and error.response.status >= 300:
                reader.parse_remaining(error.response)
            return Exchange(request, reader.response, error.response or reader.http_response, error)
        if request["method"] in ("initialize", "server/discover"):
            self.target = http_response.url
        return Exchange(request, reader.response, http_response)

    async def close_session(self, headers: Mapping[str, str]) -> None:
        with suppress(BackendError):
            await self.send_http("DELETE", {"headers": headers, "timeout": _CLOSE_TIMEOUT_SECONDS})

    async def send_http(
        self,
        method: str,
        options: RequestOptions,
        check_response: Callable[[HttpResponse], HttpResponse] = lambda response: response,
        should_stop_reading: Callable[[bytes], bool] | None = None,
    ) -> HttpResponse:
        """Raises BackendError if the request fails, or `check_response` rejects the response."""
        return await self.http.exchange(
            method,
            self.target,
            options,
            check_response,
            should_stop_reading=should_stop_reading,
            follow_redirects=self.follow_redirects,
            proxy_url=self.proxy_url,
        )

    def __repr__(self) -> str:
        return f"HttpTransport({self.http.name!r})"  # `target` and `proxy_url` may hold credentials.


def split_url(url: str) -> tuple[str, str]:
    """Return the base URL for an `HttpClient`, and the `target` for an `HttpTransport`."""
    parts = urlsplit(url.strip())
    return f"{parts.scheme}://{parts.netloc}", f"{parts.path}?{parts.query}"


def build_cli_transport(
    url: str, headers: Mapping[str, str], *, timeout_seconds: float, follow_redirects: bool = False
) -> HttpTransport:
    """Return a transport for a command: it has no circuit breaker, and uses the environment's proxy.

    Errors name the host of `url` but never its path or query, which may hold a key. Only a redirect on the
    same origin can be followed. Raises McpClientError if `url` or `headers` cannot be sent.
    """
    from toolcrib.http.client import HttpClient  # A command that calls a local app does not need it.
    from toolcrib.http.urls import BaseUrl

    try:
        base_url, target = split_url(url)
        BaseUrl(base_url).resolve(target, None, None)
        http = HttpClient(
            base_url,
            headers=headers,
            name=f"the server at {urlsplit(base_url).netloc}",
            max_response_bytes=MAX_FILE_BYTES,
            timeout=timeout_seconds,
            breaker=False,
        )
    except (ValueError, ToolError) as error:
        cause = error.message if isinstance(error, ToolError) else error
        raise McpClientError(f"The URL or a header cannot be used: {cause}") from None
    http.enable_connection_reuse()
    return HttpTransport(http, target, follow_redirects, _find_proxy_url(base_url), _serialize_as_ascii)


async def fetch_json(
    url: str, headers: Mapping[str, str], *, timeout_seconds: float, body: JsonObject | None = None
) -> tuple[int, Any]:
    """GET `url`, or POST `body` to it, and return the status and decoded body. Raises McpClientError."""
    transport = build_cli_transport(url, headers, timeout_seconds=timeout_seconds)
    try:
        if body is None:
            response = await transport.send_http("GET", {})
        else:
            content_type = {"content-type": "application/json"}
            data = _serialize_as_ascii(body)
            response = await transport.send_http("POST", {"data": data, "headers": content_type})
    except BackendError as error:
        if error.response is None or error.response.status < 300:
            raise McpClientError(error.message) from None
        response = error.response
    return response.status, decode_body(response)


def decode_body(response: HttpResponse) -> Any:
    """Return the body as JSON data, or as text if it is not JSON."""
    text = response.body.decode("utf-8-sig", errors="replace")
    try:
        return json.loads(text)
    except ValueError, RecursionError:
        return text


def _serialize_as_ascii(value: Any) -> bytes:
    """Unlike `serialize_json`, this can send an unpaired surrogate, which a plan or a server may supply."""
    return json.dumps(value).encode()


def _find_proxy_url(base_url: str) -> str | None:
    from urllib.request import getproxies, proxy_bypass

    parts = urlsplit(base_url)
    proxies = getproxies()
    proxy_url = proxies.get(parts.scheme) or proxies.get("all")
    if not proxy_url or proxy_bypass(parts.netloc):
        return None
    return proxy_url if "://" in proxy_url else f"http://{proxy_url}"


class EventStreamParser:
    """An incremental parser of server-sent events."""

    def __init__(self) -> None:
        self._line = bytearray()
        self._data_lines: list[bytes] = []
        self._is_first_line = True
        self._ended_with_carriage_return = False

    def feed(self, chunk: bytes) -> list[bytes]:
        """Return the data of each event that `chunk` completes."""
        if self._ended_with_carriage_return:  # A CRLF may be split across two chunks.
            chunk = chunk.removeprefix(b"\n")
        self._ended_with_carriage_return = chunk.endswith(b"\r")
        events = []
        for part in chunk.splitlines(keepends=True):
            self._line += part
            if not part.endswith((b"\n", b"\r")):
                break
            line = bytes(self._line).rstrip(b"\r\n")
            self._line.clear()
            if self._is_first_line:
                line = line.removeprefix(BOM_UTF8)
                self._is_first_line = False
            if line.startswith(b"data:"):
                self._data_lines.append(line.removeprefix(b"data:").removeprefix(b" "))
            elif not line and self._data_lines:
                events.append(b"\n".join(self._data_lines))
                self._data_lines = []
        return events


class _ResponseReader:
    """Finds the response to one request, in a JSON body or among the events of a stream."""

    def __init__(self, request_id: object) -> None:
        self.response: JsonObject | None = None
        self.http_response: HttpResponse | None = None
        self._request_id = request_id
        self._parser = EventStreamParser()
        self._is_utf8 = True

    def feed(self, chunk: bytes) -> bool:
        """Parse a chunk of an event stream, and return whether to stop reading."""
        for data in self._parser.feed(chunk):
            self._parse_message(data)
        return self.response is not None

    def parse_remaining(self, http_response: HttpResponse) -> None:
        if self.response is None:
            self.feed(b"\n\n\n")  # A stream may end without the blank line after its last event.
            self._parse_message(http_response.body)

    def finish(self, http_response: HttpResponse) -> HttpResponse:
        """Raises BackendError if a request, as opposed to a notification, got no JSON-RPC response."""
        self.http_response = http_response
        if self._request_id is None:
            return http_response
        self.parse_remaining(http_response)
        if self.response is not None:
            return http_response
        cause = "sent no JSON-RPC response" if self._is_utf8 else "sent a response that is not valid UTF-8"
        raise build_backend_error(
            http_response.backend, "UNAVAILABLE", "transient", cause, no_effect=not http_response.writes
        )

    def _parse_message(self, data: bytes) -> None:
        if self.response is not None:
            return
        try:
            message = json.loads(data.decode("utf-8-sig"), parse_float=parse_float)
        except UnicodeDecodeError:
            self._is_utf8 = False
            return
        except ValueError, RecursionError:
            return
        if isinstance(message, dict) and self._is_response(message):
            self.response = message

    def _is_response(self, message: JsonObject) -> bool:
        has_error = isinstance(message.get("error"), dict)
        if has_error and not isinstance(message.get("id"), int):
            return True  # A server that rejects a request before parsing it cannot know the id.
        has_result = isinstance(message.get("result"), dict)
        return (has_error or has_result) and str(message.get("id")) == str(self._request_id)
