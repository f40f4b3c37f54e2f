"""Enter an app's lifespan before its first call, and exit it when the server closes."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, suppress
from contextvars import Context, ContextVar
from time import monotonic
from typing import Any

from toolcrib.concurrency import await_task
from toolcrib.content import Result
from toolcrib.context import CallContext, CallNext, Middleware
from toolcrib.definitions.model import Definition
from toolcrib.errors import ToolError
from toolcrib.middleware.deadline import await_with_deadline

log = logging.getLogger("toolcrib")

_POLL_SECONDS = 0.02


_current_runner: ContextVar[object] = ContextVar("toolcrib_lifespan", default=None)


class LifespanRunner:
    """Holds a context manager open in a task of its own, so that it is entered and exited in the same one.

    Attributes:
        state: What the context manager yielded, while it is open.
        call_count: The calls that are using it.
    """

    def __init__(self, open_manager: Callable[[], AbstractAsyncContextManager[Any]]) -> None:
        self.state: Any = None
        self.is_running = False
        self.call_count = 0
        self._is_closed = False
        self._open_manager = open_manager
        self._task: asyncio.Task[None] | None = None
        self._started = asyncio.Event()
        self._stopping = asyncio.Event()

    async def start(self) -> None:
        """Wait until the lifespan is running. Raises ToolError if it fails; the next call tries again."""
        if self.is_running or _current_runner.get() is self:  # The lifespan may call tools itself.
            return
        if self._is_closed:
            raise ToolError("UNAVAILABLE", "The server is shutting down. Nothing ran.", no_effect=True)
        if self._task is None or self._task.done():
            self._started, self._stopping = asyncio.Event(), asyncio.Event()
            # An empty Context, or its requests would have the deadline and the identity of the first call.
            self._task = asyncio.create_task(self._run(), context=Context())
        await self._started.wait()
        if not self.is_running:
            message = "The server could not start. Nothing ran."
            raise ToolError("UNAVAILABLE", message, retry_after_seconds=5, no_effect=True)

    async def finish_calls(self, timeout_seconds: float) -> None:
        """Reject new calls, and wait for those that have started."""
        self._is_closed = True
        self.is_running = False
        deadline = monotonic() + timeout_seconds
        while self.call_count and monotonic() < deadline:  # noqa: ASYNC110 (only at shutdown)
            await asyncio.sleep(_POLL_SECONDS)

    async def stop(self) -> None:
        if self._task is None or self._task.done():
            return
        self._stopping.set()
        if not self._started.is_set():
            self._task.cancel()
        with suppress(asyncio.CancelledError):
            await await_task(self._task)

    async def _run(self) -> None:
        _current_runner.set(self)
        try:
            async with self._open_manager() as self.state:
                self.is_running = not self._is_closed
                self._started.set()
                # A host that has no shutdown hook may still cancel the tasks of its event loop.
                with suppress(asyncio.CancelledError):
                    await self._stopping.wait()
        except Exception, SystemExit:
            log.exception("The lifespan failed.")
        finally:
            self.is_running, self.state = False, None
            self._started.set()


def build_startup(definition: Definition, lifespan: LifespanRunner | None) -> Middleware | None:
    if lifespan is None:
        return None

    async def use_lifespan(context: CallContext, call_next: CallNext) -> Result:
        if not lifespan.is_running:
            await await_with_deadline(lifespan.start(), definition, context)
        lifespan.call_count += 1
        try:
            return await call_next(context)
        finally:
            lifespan.call_count -= 1

    return use_lifespan
