"""The HTTP server: its options, its ASGI router, and its graceful shutdown on uvicorn."""

import asyncio
import errno
import logging
import signal
import socket
import threading
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import TYPE_CHECKING

import uvicorn

from toolcrib.config.settings import MCP_PATH, Settings
from toolcrib.config.urls import is_loopback
from toolcrib.emulator.connection import BoundedHttpProtocol
from toolcrib.emulator.errors import StartupError
from toolcrib.emulator.extension import Extension
from toolcrib.emulator.function import Function
from toolcrib.emulator.http import (
    AsgiMessage,
    BodyBudget,
    HttpError,
    Receive,
    Request,
    RequestGuard,
    Send,
    build_rpc_error,
)
from toolcrib.emulator.http_triggers import HttpTriggers
from toolcrib.emulator.listeners import Listeners
from toolcrib.emulator.transports import SseTransport, handle_streamable_request

if TYPE_CHECKING:
    from toolcrib.storage.queues import Queues

SHUTDOWN_SECONDS = 30
SEND_TIMEOUT_SECONDS = 30

# Longer than clients and proxies keep an idle connection, so none is closed under a request.
_KEEP_ALIVE_SECONDS = 130
_CLEANUP_SECONDS = 1
_POLL_SECONDS = 0.05


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    """The listen address and the access rules. Raises `StartupError` for an empty `key`."""

    host: str = "127.0.0.1"
    port: int = 7071
    key: str | None = field(default=None, repr=False)
    allowed_hosts: Sequence[str] = ()
    allowed_origins: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.key is not None and not self.key.strip():
            raise StartupError("The key is empty. Set a value, or omit --key and TOOLCRIB_KEY.")

    @property
    def allows_remote_access(self) -> bool:
        return not is_loopback(self.host) or bool(self.allowed_hosts)

    def check_remote_access(self, settings: Settings) -> None:
        """Raise `StartupError` unless these options and `settings` are safe for remote clients."""
        flag = "--allow-host" if is_loopback(self.host) else f"--host {self.host}"
        if settings.dev:
            raise StartupError(f"--dev (TOOLCRIB_DEV) is for loopback only, and cannot be used with {flag}.")
        missing = []
        if self.key is None and settings.entra is None:
            missing.append("a key (TOOLCRIB_KEY or --key) or TOOLCRIB_AUTH=entra")
        if not settings.environment.get("TOOLCRIB_STATE"):
            missing.append("TOOLCRIB_STATE (a SQLite file on persistent storage, or `azure`)")
        if missing:
            raise StartupError(f"{flag} allows remote access, so it needs {', and '.join(missing)}.")


class Router:
    """The ASGI application. `authenticate` emulates the platform, and returns False if it has responded."""

    def __init__(
        self,
        extension: Extension,
        guard: RequestGuard,
        *,
        http_triggers: HttpTriggers | None = None,
        authenticate: Callable[[Request], Awaitable[bool]] | None = None,
    ) -> None:
        self._http_triggers = http_triggers
        self._authenticate = authenticate
        self._extension = extension
        self._body_budget = BodyBudget()
        self._guard = guard
        self._sse = SseTransport(extension)

    async def __call__(self, scope: AsgiMessage, receive: Receive, send: Send) -> None:
        request = Request(scope, receive, send, self._body_budget)
        path = scope["path"].lower()
        try:
            self._guard.check_host_and_origin(request)
            if self._authenticate and not await self._authenticate(request):
                return
            if path != MCP_PATH and not path.startswith(MCP_PATH + "/"):
                if self._http_triggers and await self._http_triggers.handle(request, self._guard):
                    return
                raise build_rpc_error(404, f"Not found. The MCP endpoint is {MCP_PATH}.")
            self._guard.check_key(request)
            match path.removeprefix(MCP_PATH).strip("/"):
                case "sse":
                    await self._sse.open_stream(request)
                case "message":
                    await self._sse.post_message(request)
                case _:
                    await handle_streamable_request(self._extension, request)
        except HttpError as error:
            await request.respond(error.status, error.body, error.headers)
        finally:
            request.release_bytes()

    def close(self) -> None:
        self._sse.close()


def open_listener(host: str, port: int) -> socket.socket:
    """Open the listening socket, or raise `StartupError`. Port 0 picks a free one."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise StartupError(f"Port {port} is in use. Choose another with --port.") from None
        raise StartupError(f"Cannot listen on {host}, port {port}: {error.strerror}.") from None
    # Accepted sockets inherit these options.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        # uvicorn has no send timeout: it would keep the unsent response of a client that never reads.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, SEND_TIMEOUT_SECONDS * 1000)
    return listener


class HttpServer:
    """Serves until `stop`, then gives running calls `SHUTDOWN_SECONDS` to end, and awaits `on_shutdown`."""

    def __init__(
        self,
        router: Router,
        functions: Iterable[Function],
        settings: Settings,
        *,
        on_shutdown: Callable[[], Awaitable[None]] | None = None,
        get_app_queues: Callable[[], Queues] | None = None,
    ) -> None:
        config = uvicorn.Config(
            router,
            interface="asgi3",
            http=BoundedHttpProtocol,
            ws="none",
            lifespan="off",
            proxy_headers=False,
            server_header=False,
            # An access log would contain the key of every request that sends it as ?code=.
            access_log=False,
            log_config=None,
            log_level="warning",
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            # Otherwise a request can inherit the context variables of the previous one on its connection.
            reset_contextvars=True,
        )
        self._uvicorn = uvicorn.Server(config)
        self._router = router
        self._listeners = Listeners(functions, settings, get_app_queues)
        self._on_shutdown = on_shutdown
        self._is_stopping = False
        self._is_forced = False

    def handle_signals(self) -> None:
        """From now on SIGINT and SIGTERM call `stop`, and a further SIGINT ends the grace period."""
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signal_number, self._handle_signal)

    def stop(self) -> None:
        """Begin the shutdown. Any thread may call this."""
        self._is_stopping = True

    def run(self, listener: socket.socket) -> None:
        # Not asyncio.run, which waits for hung executor threads and for tasks that ignore cancellation.
        create_loop = self._uvicorn.config.get_loop_factory() or asyncio.new_event_loop
        loop = create_loop()
        try:
            loop.run_until_complete(self._serve(listener))
        finally:
            loop.run_until_complete(_cancel_remaining_tasks())
            loop.close()

    def _handle_signal(self, signal_number: int, _frame: FrameType | None) -> None:
        if self._is_stopping and signal_number == signal.SIGINT:
            self._is_forced = True
            # If a function blocks the event loop, only the default action can still end the process.
            signal.signal(signal.SIGINT, signal.SIG_DFL)
        self.stop()

    async def _serve(self, listener: socket.socket) -> None:
        serve_task = asyncio.create_task(self._uvicorn.serve([listener]))
        await asyncio.sleep(0)
        if threading.current_thread() is threading.main_thread():
            self.handle_signals()  # uvicorn has just installed its own handlers.
        self._listeners.start()
        while not (self._is_stopping or self._uvicorn.should_exit or serve_task.done()):
            await asyncio.wait([serve_task], timeout=_POLL_SECONDS)

        self.stop()
        self._uvicorn.should_exit = True
        self._router.close()
        drain_task = asyncio.create_task(self._drain(serve_task))
        while not (drain_task.done() or self._is_forced):
            await asyncio.wait([drain_task], timeout=_POLL_SECONDS)
        if serve_task.done():
            serve_task.result()

    async def _drain(self, serve_task: asyncio.Task[None]) -> None:
        await asyncio.gather(
            asyncio.wait([serve_task], timeout=SHUTDOWN_SECONDS), self._listeners.stop(SHUTDOWN_SECONDS)
        )
        # Connections stay open meanwhile, so that the caller of a long write still gets its response.
        if self._on_shutdown:
            await self._on_shutdown()
        await asyncio.wait([serve_task], timeout=_CLEANUP_SECONDS)


def _is_not_cancellation(record: logging.LogRecord) -> bool:
    """uvicorn logs a cancelled request as a crash of the app, with a traceback."""
    return not (record.exc_info and isinstance(record.exc_info[1], asyncio.CancelledError))


async def _cancel_remaining_tasks() -> None:
    tasks = asyncio.all_tasks() - {asyncio.current_task()}
    for task in tasks:
        task.cancel()
    uvicorn_logger = logging.getLogger("uvicorn.error")
    uvicorn_logger.addFilter(_is_not_cancellation)
    if tasks:
        await asyncio.wait(tasks, timeout=_CLEANUP_SECONDS)
    uvicorn_logger.removeFilter(_is_not_cancellation)
    close_task = asyncio.create_task(asyncio.get_running_loop().shutdown_asyncgens())
    await asyncio.wait([close_task], timeout=_CLEANUP_SECONDS)
