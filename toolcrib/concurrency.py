"""Durations, background tasks, and the objects that live as long as a server."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine, Hashable
from datetime import timedelta
from typing import Any

log = logging.getLogger("toolcrib")

type Duration = float | timedelta
"""Seconds, or a `timedelta`."""


def to_seconds(duration: Duration) -> float:
    return duration.total_seconds() if isinstance(duration, timedelta) else duration


async def await_task[T](task: asyncio.Task[T]) -> T:
    """Await `task` without cancelling it when the caller is cancelled.

    `asyncio.shield` would log an exception that the task raises after that.
    """
    await asyncio.wait([task])
    return task.result()


class BackgroundTasks:
    """Work that continues after its caller has returned. The event loop holds tasks only weakly."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()

    def spawn[T](self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Start `coroutine`. It must log its own failures, since nothing may be left to await it."""
        task = asyncio.create_task(coroutine)
        self._running.add(task)
        task.add_done_callback(self._discard)
        return task

    async def drain(self, timeout_seconds: float) -> bool:
        """Wait for the tasks of the running event loop. Return False if some remain after the timeout."""
        loop = asyncio.get_running_loop()
        deadline = loop.time() + timeout_seconds
        while tasks := [task for task in list(self._running) if task.get_loop() is loop]:
            if loop.time() >= deadline:
                return False
            await asyncio.wait(tasks, timeout=deadline - loop.time())
        return True

    def _discard(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        if not task.cancelled():
            task.exception()  # Retrieving it stops asyncio from logging it again.


class SingleFlight[K: Hashable, V]:
    """Lets concurrent callers with the same key share one run of an operation."""

    def __init__(self) -> None:
        self._running: dict[tuple[asyncio.AbstractEventLoop, K], asyncio.Task[V]] = {}
        self._tasks = BackgroundTasks()

    def is_running(self, key: K) -> bool:
        task = self._running.get((asyncio.get_running_loop(), key))
        return task is not None and not task.done()

    def start(
        self, key: K, operation: Callable[[], Coroutine[Any, Any, V]], *, restart: bool = False
    ) -> asyncio.Task[V]:
        """Return the running task of `key`, or start one. With `restart`, always start one."""
        loop_key = (asyncio.get_running_loop(), key)
        if not restart and self.is_running(key):
            return self._running[loop_key]

        def forget(task: asyncio.Task[V]) -> None:
            if self._running.get(loop_key) is task:
                del self._running[loop_key]

        task = self._running[loop_key] = self._tasks.spawn(operation())
        task.add_done_callback(forget)
        return task

    async def run(self, key: K, operation: Callable[[], Coroutine[Any, Any, V]]) -> V:
        """Return the shared result. A caller that is cancelled does not cancel it for the others."""
        return await await_task(self.start(key, operation))


class Resources:
    """One object of each type for a server, created on first use and closed with the server.

    A feature keeps its state here, so that it needs neither a global variable nor an attribute of `Server`.
    """

    def __init__(self) -> None:
        self._instances: dict[type, Any] = {}
        self._close_callbacks: list[Callable[[], Awaitable[object]]] = []

    def get[T](self, resource_type: type[T], create: Callable[[], T] | None = None) -> T:
        """Return the server's instance of `resource_type`. `create` defaults to the type itself."""
        if resource_type not in self._instances:
            self._instances[resource_type] = (create or resource_type)()
        instance: T = self._instances[resource_type]
        return instance

    def set[T](self, resource_type: type[T], instance: T) -> None:
        self._instances[resource_type] = instance

    def on_close(self, callback: Callable[[], Awaitable[object]]) -> None:
        self._close_callbacks.append(callback)

    async def close(self) -> None:
        """Run the callbacks of `on_close`, latest first."""
        while self._close_callbacks:
            try:
                await self._close_callbacks.pop()()
            except Exception:
                log.exception("A resource of the server could not be closed.")
