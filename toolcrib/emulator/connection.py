"""Adds limits to uvicorn's httptools protocol, which still does all the parsing and writes every response."""

import asyncio
from collections.abc import Sized
from time import monotonic
from typing import Any, cast

import httptools
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from toolcrib.emulator.http import BODY_COMPLETE_KEY

MAX_HEADER_BYTES = 128 * 1024
MAX_PIPELINED_REQUESTS = 100

_MAX_COALESCED_BYTES = 16 * 1024


class BoundedHttpProtocol(HttpToolsProtocol):
    """Bounds headers, trailers and pipelining, and serves half-closed clients and those that offer h2c.

    uvicorn responds with 400 and closes the connection when a parser callback (`on_*`) raises.
    """

    # Bytes received since the parser last delivered a header block or a part of a body.
    _undelivered_bytes = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(cast(asyncio.Transport, _CoalescingTransport(transport)))
        self.flow = _PipelineFlowControl(transport, self.pipeline)
        self._idle_since = monotonic()
        self._check_idle_timeout()

    def connection_lost(self, exc: Exception | None) -> None:
        self._idle_timer.cancel()
        super().connection_lost(exc)

    def on_response_complete(self) -> None:
        """uvicorn would set and cancel a timer for each request, at 5% of a small read's time."""
        self._idle_since = monotonic()
        if self.pipeline:
            super().on_response_complete()
        elif not self.transport.is_closing():
            self.flow.resume_reading()

    def _check_idle_timeout(self) -> None:
        """Close a connection that has not completed a request's headers within the keep-alive timeout."""
        delay_seconds: float = self.timeout_keep_alive
        if self.cycle is None or self.cycle.response_complete:
            delay_seconds += self._idle_since - monotonic()
        if delay_seconds > 0:
            self._idle_timer = self.loop.call_later(delay_seconds, self._check_idle_timeout)
        else:
            self.transport.close()

    def data_received(self, data: bytes | memoryview) -> None:
        self._undelivered_bytes += len(data)
        super().data_received(data)
        if self._undelivered_bytes > MAX_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The headers or trailers exceed {MAX_HEADER_BYTES // 1024} KB.")

    def eof_received(self) -> bool:  # type: ignore[override]
        """Return True, which keeps the transport open, if a complete POST still awaits its response."""
        cycle = self.cycle
        if cycle is None or cycle.more_body or cycle.response_started or cycle.scope["method"] != "POST":
            return False
        cycle.keep_alive = False
        return True

    def on_headers_complete(self) -> None:
        self._undelivered_bytes = 0
        if len(self.pipeline) >= MAX_PIPELINED_REQUESTS:
            raise httptools.HttpParserError(f"More than {MAX_PIPELINED_REQUESTS} pipelined requests.")
        if not self.parser.should_upgrade():
            super().on_headers_complete()
            self.headers = []  # Otherwise uvicorn appends trailers to the headers in the ASGI scope.

    def on_body(self, body: bytes) -> None:
        self._undelivered_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self.parser.should_upgrade():
            self._decline_upgrade()
        else:
            self.scope[BODY_COMPLETE_KEY] = True  # type: ignore[literal-required]
            super().on_message_complete()

    def _decline_upgrade(self) -> None:
        """Give a new parser the same request without its `Upgrade` header.

        httptools skips the body of an upgrade request, and Java's HttpClient offers h2c with every POST.
        """
        method = self.parser.get_method()
        is_persistent = self.parser.get_http_version() == "1.1" and self.parser.should_keep_alive()
        if method == b"CONNECT" or not is_persistent:  # uvicorn would discard the remaining bytes.
            raise httptools.HttpParserError("Unsupported upgrade request.")
        header_lines = b"".join(b"%b: %b\r\n" % header for header in self.headers if header[0] != b"upgrade")
        self.parser = httptools.HttpRequestParser(self)
        self.parser.feed_data(b"%b %b HTTP/1.1\r\n%b\r\n" % (method, self.url, header_lines))


class _PipelineFlowControl(FlowControl):
    """Stays paused while requests are queued. uvicorn resumes for each one, so its queue has no bound."""

    def __init__(self, transport: asyncio.Transport, pipeline: Sized) -> None:
        super().__init__(transport)
        self._pipeline = pipeline

    def resume_reading(self) -> None:
        if self.read_paused and not self._pipeline:
            super().resume_reading()


class _CoalescingTransport:
    """Sends the writes of one event loop iteration in one system call. uvicorn makes two per response."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._call_soon = asyncio.get_running_loop().call_soon
        self._buffer = b""
        self.is_closing = transport.is_closing

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        if len(self._buffer) + len(data) > _MAX_COALESCED_BYTES:
            self._flush()
            self._transport.write(data)
            return
        if not self._buffer:
            self._call_soon(self._flush)
        self._buffer += data

    def close(self) -> None:
        self._flush()
        self._transport.close()

    def _flush(self) -> None:
        data, self._buffer = self._buffer, b""
        if data and not self.is_closing():
            self._transport.write(data)
