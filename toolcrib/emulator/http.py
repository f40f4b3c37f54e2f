"""ASGI requests and responses, with body limits and the Host, Origin and key checks."""

import asyncio
import functools
import hashlib
import hmac
import re
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qsl

from toolcrib.config.urls import is_loopback
from toolcrib.emulator.extension import decode_headers
from toolcrib.protocol import jsonrpc
from toolcrib.protocol.errors import SERVER_ERROR, RpcError

MAX_BODY_BYTES = 4 * 1024 * 1024
MAX_BYTES_IN_FLIGHT = 64 * 1024 * 1024
BODY_TIMEOUT_SECONDS = 130
BODY_COMPLETE_KEY = "toolcrib.body_complete"
"""Set in the ASGI scope once the server has received the whole body."""

type AsgiMessage = dict[str, Any]
type Receive = Callable[[], Awaitable[AsgiMessage]]
type Send = Callable[[AsgiMessage], Awaitable[None]]
type RawHeaders = Sequence[tuple[bytes, bytes]]

_JSON_TYPE = "application/json"
JSON_HEADERS = ((b"content-type", b"application/json; charset=utf-8"),)
NO_CACHE_HEADERS = ((b"cache-control", b"no-cache,no-store"), (b"content-encoding", b"identity"))
EVENT_STREAM_HEADERS = ((b"content-type", b"text/event-stream"), *NO_CACHE_HEADERS)
CLOSE_HEADERS = ((b"connection", b"close"),)
MESSAGE_EVENT_FORMAT = b"event: message\ndata: %b\n\n"

_AUTHORITY = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+))(?::\d+)?")


class HttpError(Exception):
    """Ends a request with this response."""

    def __init__(self, status: int, body: bytes = b"", headers: RawHeaders = ()) -> None:
        self.status = status
        self.body = body
        self.headers = (*JSON_HEADERS, *headers) if body else headers


def build_rpc_error(
    status: int, message: str, headers: RawHeaders = (), *, code: int = SERVER_ERROR
) -> HttpError:
    """Return an HTTP error whose body is a JSON-RPC error. The extension gives these an empty id."""
    return HttpError(status, jsonrpc.encode_error("", code, message), headers)


@dataclass(slots=True)
class BodyBudget:
    """The bytes of all request bodies whose responses are still pending."""

    used_bytes: int = 0


class Request:
    """One ASGI request. Call `release_bytes` after the response, to return its body's share of `budget`."""

    __slots__ = ("_budget", "_reserved_bytes", "headers", "method", "receive", "scope", "send")

    def __init__(self, scope: AsgiMessage, receive: Receive, send: Send, budget: BodyBudget) -> None:
        self._budget = budget
        self._reserved_bytes = 0
        self.scope = scope
        self.receive = receive
        self.send = send
        self.method: str = scope["method"]
        self.headers = decode_headers(scope["headers"])

    def get_query_parameter(self, name: str) -> str | None:
        query: bytes = self.scope["query_string"]
        return dict(parse_qsl(query.decode("latin-1"))).get(name)

    async def read_body(self) -> bytes:
        """Read the body, within MAX_BODY_BYTES and BODY_TIMEOUT_SECONDS."""
        if int(self.headers.get("Content-Length", 0)) > MAX_BODY_BYTES:
            raise _build_too_large_error()
        if BODY_COMPLETE_KEY in self.scope:  # The usual case, which needs no timer.
            return await self._read_chunks()
        try:
            async with asyncio.timeout(BODY_TIMEOUT_SECONDS):
                return await self._read_chunks()
        except TimeoutError:
            message = f"The body did not arrive within {BODY_TIMEOUT_SECONDS} seconds."
            raise build_rpc_error(408, message, CLOSE_HEADERS) from None

    async def _read_chunks(self) -> bytes:
        chunks = []
        size = 0
        while True:
            event = await self.receive()
            if event["type"] == "http.disconnect":
                raise build_rpc_error(400, "The client disconnected before the end of the body.")
            chunks.append(event["body"])
            size += len(event["body"])
            if size > MAX_BODY_BYTES:
                raise _build_too_large_error()
            self._reserve_bytes(len(event["body"]))
            if not event.get("more_body"):
                return b"".join(chunks)

    def _reserve_bytes(self, size: int) -> None:
        if self._budget.used_bytes + size > MAX_BYTES_IN_FLIGHT:
            message = (
                f"UNAVAILABLE: the server holds {MAX_BYTES_IN_FLIGHT // 2**20} MB of requests. Nothing ran."
            )
            raise build_rpc_error(503, message, ((b"retry-after", b"1"),))
        self._budget.used_bytes += size
        self._reserved_bytes += size

    def release_bytes(self) -> None:
        self._budget.used_bytes -= self._reserved_bytes
        self._reserved_bytes = 0

    async def read_message(self) -> jsonrpc.Message:
        """Read the body as one JSON-RPC message."""
        content_type = self.headers.get("Content-Type", "")
        if content_type != _JSON_TYPE and content_type.partition(";")[0].strip().lower() != _JSON_TYPE:
            raise build_rpc_error(400, "Content-Type must be application/json.")
        try:
            return jsonrpc.parse_message(await self.read_body())
        except RpcError as error:
            raise build_rpc_error(400, error.message, code=error.code) from None

    async def respond(self, status: int, body: bytes = b"", headers: RawHeaders = ()) -> None:
        headers = (*headers, (b"content-length", b"%d" % len(body)))
        if status >= 300 and "Expect" in self.headers:
            # Without a 100 Continue the client may omit the body, and its next request would be read as that.
            headers = (*headers, *CLOSE_HEADERS)
        await self.send({"type": "http.response.start", "status": status, "headers": headers})
        await self.send({"type": "http.response.body", "body": body})


def _build_too_large_error() -> HttpError:
    return build_rpc_error(413, f"The body is larger than {MAX_BODY_BYTES // 2**20} MB.")


class RequestGuard:
    """Checks the Host header, the Origin header and any function key. Loopback is always allowed."""

    def __init__(
        self, *, key: str | None = None, hosts: Iterable[str] = (), origins: Iterable[str] = ()
    ) -> None:
        self._key_digest = None if key is None else _hash_key(key)
        self._hosts = {parse_hostname(host) or host.lower() for host in hosts}
        self._origins = {origin.lower().rstrip("/") for origin in origins}
        self._allowed_posts: set[tuple[str, str]] = set()

    def allow_posts(self, path: str, *, origins: Iterable[str]) -> None:
        """Allow `origins` to POST to `path`, whose handler must provide its own CSRF protection."""
        self._allowed_posts |= {(path, origin.lower()) for origin in origins}

    def check_host_and_origin(self, request: Request) -> None:
        """Reject cross-site requests and DNS rebinding."""
        host = request.headers.get("Host", "")
        if not is_loopback(parse_hostname(host)) and parse_hostname(host) not in self._hosts:
            raise build_rpc_error(403, "This Host is not allowed. Add it with `toolcrib serve --allow-host`.")
        origin = request.headers.get("Origin")
        if origin is None or self._allows_origin(origin.lower(), host.lower()):
            return
        if request.method != "POST" or (request.scope["path"], origin.lower()) not in self._allowed_posts:
            raise build_rpc_error(
                403, "This Origin is not allowed. Add it with `toolcrib serve --allow-origin`."
            )

    def check_key(self, request: Request) -> None:
        if self._key_digest is None:
            return
        key = request.headers.get("x-functions-key") or request.get_query_parameter("code") or ""
        if not hmac.compare_digest(_hash_key(key), self._key_digest):
            raise build_rpc_error(
                401, "The key is missing or incorrect. Send it as x-functions-key or ?code=."
            )

    def _allows_origin(self, origin: str, host: str) -> bool:
        authority = origin.partition("://")[2]
        return origin in self._origins or authority == host or is_loopback(parse_hostname(authority))


@functools.lru_cache(maxsize=32)
def parse_hostname(authority: str) -> str | None:
    """Return the lower-case host of `host` or `host:port`, or None if it is malformed."""
    match = _AUTHORITY.fullmatch(authority.lower())
    if match is None:
        return None
    return match[1] or match[2]


def _hash_key(key: str) -> bytes:
    """Digests have a fixed length, so comparing them does not reveal the key's."""
    return hashlib.sha256(key.encode("utf-8", "surrogateescape")).digest()
