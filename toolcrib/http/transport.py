"""Sends one request without retries through aiohttp, and records whether it may have had an effect."""

import asyncio
import codecs
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import Context
from dataclasses import dataclass
from time import monotonic
from typing import Any

import aiohttp
from yarl import URL

from toolcrib.concurrency import Resources
from toolcrib.context import current_context
from toolcrib.http.messages import (
    METHOD_PRESERVING_REDIRECTS,
    BackendError,
    HttpResponse,
    PoolWait,
    Request,
    build_backend_error,
    build_status_error,
)

CONNECTIONS_PER_HOST = 100
IDLE_TIMEOUT_SECONDS = 15
"""The same as aiohttp's keep-alive timeout, so an idle session has no reusable connections left."""
STREAM_END_SECONDS = 0.02


class _LoopSession:
    """The session of one event loop, and a task that closes it when it is idle or the task is cancelled.

    A server may outlive its loop. `asyncio.run` cancels all tasks before it closes a loop, which is the last
    opportunity to close that loop's connections.
    """

    def __init__(self) -> None:
        self.session = _create_session()
        self.is_closing = False
        self._active_count = 0
        self._was_used = True
        # Eager, since a task that is cancelled before it starts runs no `finally`. With an empty context,
        # so that it does not retain the current call.
        self.task = asyncio.Task(
            self._close_when_idle(), loop=asyncio.get_running_loop(), context=Context(), eager_start=True
        )

    @contextmanager
    def borrow(self) -> Iterator[aiohttp.ClientSession]:
        self._active_count += 1
        try:
            yield self.session
        finally:
            self._active_count -= 1
            self._was_used = True

    async def _close_when_idle(self) -> None:
        try:
            while self._active_count or self._was_used:
                self._was_used = False
                await asyncio.sleep(IDLE_TIMEOUT_SECONDS)
        finally:
            self.is_closing = True
            await self.session.close()


class _ConnectionPool:
    """The sessions of one owner, by event loop, since a connection belongs to the loop that opened it."""

    def __init__(self, resources: Resources) -> None:
        self._resources = resources
        self._sessions: dict[asyncio.AbstractEventLoop, _LoopSession] = {}
        self._has_close_callback = False

    def get_session(self) -> _LoopSession:
        loop = asyncio.get_running_loop()
        session = self._sessions.get(loop)
        if session is None or session.is_closing:
            for ended_loop in [other for other in list(self._sessions) if other.is_closed()]:
                self._sessions.pop(ended_loop, None)
            session = self._sessions[loop] = _LoopSession()
            if not self._has_close_callback:
                self._has_close_callback = True
                self._resources.on_close(self._close)
        return session

    async def _close(self) -> None:
        self._has_close_callback = False
        sessions, self._sessions = self._sessions, {}
        for loop, session in sessions.items():
            with suppress(RuntimeError):  # The loop is closed.
                loop.call_soon_threadsafe(session.task.cancel)
        if own_session := sessions.get(asyncio.get_running_loop()):
            await asyncio.wait([own_session.task])


@dataclass
class _RequestTrace:
    """The `trace_request_ctx` of a request. Until `is_connected`, no byte of it can have been sent."""

    pool_wait: PoolWait
    is_connected: bool = False


async def send_request(request: Request) -> HttpResponse:
    """Return a response below 400, or raise BackendError. A write's 307 or 308 is an error too."""
    context = current_context.get() if request.writes else None
    if context:
        context.effects.begin_write()
    trace = _RequestTrace(request.pool_wait)
    try:
        if (resources := request.resources) is None:
            async with _create_session() as session:
                return await _exchange(session, request, trace)
        pool = resources.get(_ConnectionPool, lambda: _ConnectionPool(resources))
        with pool.get_session().borrow() as session:
            return await _exchange(session, request, trace)
    except BackendError as error:
        error.no_effect = not request.writes or not trace.is_connected or _is_rejection(error.status)
        if context and error.no_effect:
            context.effects.record_rejected_write()
        raise


def _is_rejection(status: int | None) -> bool:
    """Return whether `status` means that the back end did not act on the request."""
    if status is None or status == 408:
        return False
    return 400 <= status < 500 or status in METHOD_PRESERVING_REDIRECTS


async def _exchange(session: aiohttp.ClientSession, request: Request, trace: _RequestTrace) -> HttpResponse:
    try:
        if (seconds := request.deadline - monotonic()) <= 0:
            raise TimeoutError
        async with (
            asyncio.timeout(seconds),
            session.request(
                request.method,
                URL(request.url, encoded=True),
                headers=request.headers,
                data=request.body,
                allow_redirects=False,
                proxy=request.proxy_url,
                trace_request_ctx=trace,
            ) as client_response,
        ):
            body = await _read_body(client_response, request)
    except TimeoutError:
        description = "did not respond in time"
        if request.pool_wait.started_at and not request.pool_wait.ended_at:
            description = f"was not called: all {CONNECTIONS_PER_HOST} connections to it stayed in use"
        raise build_backend_error(request.backend, "TIMEOUT", "timeout", description) from None
    except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
        # aiohttp's own messages quote the URL, which may contain a signature.
        raise _build_connection_error(request.backend, error, trace) from None

    limit = request.max_response_bytes
    response = HttpResponse(
        client_response.status,
        client_response.headers,
        body[:limit],
        _get_encoding(client_response),
        request.backend,
        request.writes,
        request.url,
    )
    if response.status >= 400 or (request.writes and response.status in METHOD_PRESERVING_REDIRECTS):
        raise build_status_error(response)
    if len(body) > limit:
        description = f"sent more than the limit of {limit} bytes"
        options = {"response": response, "retryable": False, "hint": "Ask for less."}
        raise build_backend_error(request.backend, "UNAVAILABLE", "bad_argument", description, **options)
    return response


async def _read_body(client_response: aiohttp.ClientResponse, request: Request) -> bytes:
    """Return the decompressed body. Stop reading once it exceeds `max_response_bytes`."""
    should_stop_reading = (
        request.should_stop_reading if client_response.content_type == "text/event-stream" else None
    )
    body = bytearray()
    try:
        while len(body) <= request.max_response_bytes and (chunk := await client_response.content.readany()):
            body += chunk
            if should_stop_reading and should_stop_reading(chunk):
                await _wait_for_eof(client_response)
                break
    except aiohttp.ClientError, aiohttp.http.HttpProcessingError:
        if client_response.status < 300:  # A redirect or an error status is valid without its body.
            raise
    return bytes(body)


async def _wait_for_eof(client_response: aiohttp.ClientResponse) -> None:
    """Wait briefly for the end of the stream, because only then can its connection be reused."""
    if not client_response.content.is_eof():
        with suppress(TimeoutError, aiohttp.ClientError, aiohttp.http.HttpProcessingError):
            async with asyncio.timeout(STREAM_END_SECONDS):
                await client_response.content.wait_eof()


def _get_encoding(client_response: aiohttp.ClientResponse) -> str:
    try:
        return codecs.lookup(client_response.charset or "utf-8").name
    except LookupError, ValueError:
        return "utf-8"


def _build_connection_error(backend: str, error: Exception, trace: _RequestTrace) -> BackendError:
    if not trace.is_connected:
        cause = "no connection"
        if isinstance(error.__cause__, aiohttp.ClientSSLError):
            cause = "TLS failed"
        elif isinstance(error.__cause__, aiohttp.ClientConnectorDNSError):
            cause = "its name was not found"
        return build_backend_error(backend, "UNAVAILABLE", "outage", f"could not be reached: {cause}")
    if isinstance(error, aiohttp.ClientResponseError | aiohttp.http.HttpProcessingError):
        return build_backend_error(backend, "UNAVAILABLE", "outage", "sent a response that is not HTTP")
    return build_backend_error(backend, "UNAVAILABLE", "transient", "did not finish its response")


def _create_session() -> aiohttp.ClientSession:
    trace_config = aiohttp.TraceConfig()
    trace_config.on_connection_create_end.append(_record_connection)
    trace_config.on_connection_reuseconn.append(_record_connection)
    trace_config.on_connection_queued_start.append(_record_wait_start)
    trace_config.on_connection_queued_end.append(_record_wait_end)
    return aiohttp.ClientSession(
        # No limit across hosts, so that one stalled back end cannot take the others' connections.
        connector=aiohttp.TCPConnector(limit=0, limit_per_host=CONNECTIONS_PER_HOST),
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(),
        middlewares=[_prevent_resend],
        trace_configs=[trace_config],
        headers={"User-Agent": "toolcrib"},
        skip_auto_headers=["Content-Type"],
    )


async def _record_connection(_session: Any, context: Any, _event: Any) -> None:
    context.trace_request_ctx.is_connected = True


async def _record_wait_start(_session: Any, context: Any, _event: Any) -> None:
    wait: PoolWait = context.trace_request_ctx.pool_wait
    wait.started_at = wait.started_at or monotonic()  # A request can be queued more than once.
    wait.ended_at = None


async def _record_wait_end(_session: Any, context: Any, _event: Any) -> None:
    context.trace_request_ctx.pool_wait.ended_at = monotonic()


async def _prevent_resend(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """On these two errors aiohttp would silently send a GET, PUT or DELETE again."""
    try:
        return await send(request)
    except (aiohttp.ClientOSError, aiohttp.ServerDisconnectedError) as error:
        raise aiohttp.ClientConnectionError(type(error).__name__) from error
