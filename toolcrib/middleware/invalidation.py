"""Invalidate cached and last good results when a write runs, on this instance or on another.

Results are stored under a generation number, which every write increases. Each instance publishes its
writes in a store row of its own and polls the rows of the others, so no two clocks have to agree on
whether a read came before a write.
"""

import asyncio
import logging
import secrets
from collections import Counter
from collections.abc import Awaitable, Callable

from toolcrib.concurrency import BackgroundTasks
from toolcrib.content import Result
from toolcrib.context import CallContext, CallNext, Middleware
from toolcrib.definitions.model import Definition, Tool
from toolcrib.definitions.options import Cache, LastGood
from toolcrib.middleware.runtime import Runtime
from toolcrib.storage.store import ANY_VERSION, Put, StoreError, scan_all

log = logging.getLogger("toolcrib")

POLL_INTERVAL_SECONDS = 5
STORE_TIMEOUT_SECONDS = 2
_PARTITION = "writers"
_KEY_PREFIX = "instance."


def build_invalidation(tool: Definition, runtime: Runtime) -> Middleware | None:
    """Track a write. It belongs inside the deadline stage, because a write outlives its deadline."""
    if not isinstance(tool, Tool) or not _invalidates_any_result(runtime, tool):
        return None
    tracker = _get_write_tracker(runtime)

    async def track_write(context: CallContext, call_next: CallNext) -> Result:
        publishing = tracker.begin_write(tool.suite)
        try:
            timeout = min(STORE_TIMEOUT_SECONDS, max(context.seconds_left, 0) / 2)
            await asyncio.wait([publishing], timeout=timeout)
            return await call_next(context)
        finally:
            tracker.end_write(tool.suite)

    return track_write


def watch_writes(runtime: Runtime, reader: Tool, options: Cache | LastGood) -> WriteWatcher:
    writers = [tool for tool in runtime.tools.values() if _is_invalidated_by(reader, options, tool)]
    suites = frozenset(tool.suite for tool in writers)
    return WriteWatcher(_get_write_tracker(runtime) if suites else None, suites)


class WriteWatcher:
    """The writes that invalidate one tool's results. If there are none, it never uses the store."""

    def __init__(self, tracker: WriteTracker | None, suites: frozenset[str]) -> None:
        self._tracker = tracker
        self._suites = suites

    def get_generation(self) -> int | None:
        """Return the number that results are stored under, or None while a write is running."""
        return self._tracker.get_generation(self._suites) if self._tracker else 0

    async def poll_if_due(self) -> None:
        if self._tracker:
            await self._tracker.poll_if_due()

    async def poll_now(self) -> bool:
        """Learn of every write that other instances have begun. Return False if the store did not respond."""
        return await self._tracker.poll_now() if self._tracker else True


class WriteTracker:
    """The writes of one app, counted by suite."""

    def __init__(self, runtime: Runtime) -> None:
        tools = runtime.tools.values()
        options = [each for tool in tools for each in (tool.cache, tool.last_good) if each]
        self._store = runtime.store
        self._clock = runtime.clock
        self._lease_seconds = max(runtime.settings.lease_seconds, *(tool.timeout for tool in tools))
        self._max_age = max((each.max_age_seconds for each in options), default=0)
        self._row_key = _KEY_PREFIX + secrets.token_hex(8)
        self._publisher = _CoalescedOperation(self._publish, runtime.background_tasks)
        self._poller = _CoalescedOperation(self._poll, runtime.background_tasks)
        self._has_purged = False
        self._local_events: Counter[str] = Counter()
        self._local_running: Counter[str] = Counter()
        self._remote_events: dict[tuple[str, str], int] = {}
        self._remote_changes: Counter[str] = Counter()
        self._remote_running_until: dict[str, float] = {}
        self._polling: asyncio.Task[bool] | None = None
        self._polled_at = float("-inf")
        self._is_store_reachable = True

    def begin_write(self, suite: str) -> asyncio.Task[bool]:
        """Return the task that tells the other instances."""
        self._local_events[suite] += 1
        self._local_running[suite] += 1
        return self._publisher.schedule()

    def end_write(self, suite: str) -> None:
        self._local_events[suite] += 1
        self._local_running[suite] -= 1
        self._publisher.schedule()

    def get_generation(self, suites: frozenset[str]) -> int | None:
        now = self._clock()
        generation = 0
        for suite in suites:
            if self._local_running[suite] or now < self._remote_running_until.get(suite, now):
                return None
            generation += self._local_events[suite] + self._remote_changes[suite]
        return generation

    async def poll_if_due(self) -> None:
        if 0 <= self._clock() - self._polled_at < POLL_INTERVAL_SECONDS:
            return
        if self._polling is None or self._polling.done():
            self._polling = self._poller.schedule()
        if self._is_store_reachable:  # During a store outage, reads do not wait for it.
            await self._wait_for_poll(self._polling)

    async def poll_now(self) -> bool:
        return await self._wait_for_poll(self._poller.schedule())

    async def _wait_for_poll(self, polling: asyncio.Task[bool]) -> bool:
        await asyncio.wait([polling], timeout=STORE_TIMEOUT_SECONDS)
        self._is_store_reachable = polling.done() and polling.result()
        return self._is_store_reachable

    async def _poll(self) -> bool:
        started_at = self._clock()
        try:
            rows = await scan_all(self._store, _PARTITION, _KEY_PREFIX)
        except StoreError as error:
            if self._is_store_reachable:
                log.warning("The writes of other instances cannot be read from the store: %s", error)
            self._polled_at, self._is_store_reachable = self._clock(), False
            return False
        events: dict[tuple[str, str], int] = {}
        running_until: dict[str, float] = {}
        for row in rows:
            if row.key == self._row_key:
                continue
            for suite, event_count in row.data["events"].items():
                events[row.key, suite] = event_count
                if self._remote_events.get((row.key, suite)) != event_count:
                    self._remote_changes[suite] += 1
            for suite in row.data["running"]:
                running_until[suite] = max(running_until.get(suite, 0), row.data["lease_end_at"])
        self._remote_events, self._remote_running_until = events, running_until
        self._polled_at, self._is_store_reachable = started_at, True
        return True

    async def _publish(self) -> bool:
        now = self._clock()
        # If this process dies during a write, the others resume caching when the lease ends.
        lease_end_at = now + self._lease_seconds
        data = {
            "events": dict(self._local_events),
            "running": [suite for suite, write_count in self._local_running.items() if write_count],
            "lease_end_at": lease_end_at,
        }
        try:
            await self._store.commit(
                _PARTITION, [Put(self._row_key, data, ANY_VERSION, lease_end_at + self._max_age)]
            )
            if not self._has_purged and not data["running"]:  # Each process leaves one row behind.
                self._has_purged = True
                await self._store.purge(_PARTITION, now)
        except StoreError as error:
            log.warning("A write was not published, so other instances may keep cached results: %s", error)
            return False
        return True


class _CoalescedOperation:
    """Runs one operation at a time. Requests that arrive during a run share the next run."""

    def __init__(self, operation: Callable[[], Awaitable[bool]], tasks: BackgroundTasks) -> None:
        self._tasks = tasks
        self._operation = operation
        self._lock = asyncio.Lock()
        self._queued: asyncio.Task[bool] | None = None

    def schedule(self) -> asyncio.Task[bool]:
        """Return a run that starts after this call."""
        if self._queued is None or self._queued.done():
            self._queued = self._tasks.spawn(self._run())
        return self._queued

    async def _run(self) -> bool:
        async with self._lock:
            self._queued = None
            return await self._operation()


def _get_write_tracker(runtime: Runtime) -> WriteTracker:
    return runtime.resources.get(WriteTracker, lambda: WriteTracker(runtime))


def _invalidates_any_result(runtime: Runtime, writer: Tool) -> bool:
    return any(
        _is_invalidated_by(reader, options, writer)
        for reader in runtime.tools.values()
        for options in (reader.cache, reader.last_good)
        if options
    )


def _is_invalidated_by(reader: Tool, options: Cache | LastGood, writer: Tool) -> bool:
    if writer.effect == "read" or writer.is_builtin:
        return False
    return options.invalidated_by == "app" or writer.suite == reader.suite
