"""Running an author's function, async or plain, without blocking or stopping the event loop."""

import asyncio
import inspect
import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextvars import Context, copy_context
from functools import partial
from queue import SimpleQueue
from time import monotonic
from typing import Any

from toolcrib.errors import ToolError

MAX_THREADS = 32
MAX_WAITING = 2000
MAX_WAITING_WHILE_STALLED = 256
STALL_SECONDS = 1
"""A pool that has started no job for this long is stalled."""
_IDLE_SECONDS = 60


type OnStart = Callable[[], None] | None
"""Runs immediately before the function, in the same thread. It raises to prevent the start."""


class ThreadPool:
    """The daemon threads of one plain function. Cancelling a waiting job's future removes the job.

    `ThreadPoolExecutor` does not fit: its queue has no bound and keeps cancelled jobs, and the process
    cannot exit while one of its threads hangs.
    """

    def __init__(self) -> None:
        self._condition = threading.Condition()
        self._waiting: OrderedDict[Future[Any], Callable[[], Any]] = OrderedDict()
        self._thread_count = 0
        self._idle_count = 0
        self._last_start = monotonic()

    def submit[T](self, job: Callable[[], T]) -> Future[T]:
        """Run `job` with the caller's context variables. Raises ToolError if the queue is full."""
        future: Future[T] = Future()
        future.add_done_callback(self._discard)
        with self._condition:
            if self._is_full():
                raise _build_pool_full_error()
            if len(self._waiting) >= self._idle_count and self._thread_count < MAX_THREADS:
                threading.Thread(target=self._run_jobs, name="toolcrib-function", daemon=True).start()
                self._thread_count += 1
            if not self._waiting and self._idle_count:
                self._last_start = monotonic()  # Time without jobs is not a stall.
            self._waiting[future] = partial(copy_context().run, job)
            self._condition.notify()
        return future

    def _is_full(self) -> bool:
        is_stalled = monotonic() - self._last_start > STALL_SECONDS
        return len(self._waiting) >= (MAX_WAITING_WHILE_STALLED if is_stalled else MAX_WAITING)

    def _discard(self, future: Future[Any]) -> None:
        if future.cancelled():
            with self._condition:
                self._waiting.pop(future, None)

    def _run_jobs(self) -> None:
        while self._run_next_job():
            pass

    def _run_next_job(self) -> bool:
        """Returns False when the thread has been idle for long enough to end."""
        with self._condition:
            self._idle_count += 1
            has_job = self._condition.wait_for(lambda: self._waiting, _IDLE_SECONDS)
            self._idle_count -= 1
            if not has_job:
                self._thread_count -= 1
                return False
            future, job = self._waiting.popitem(last=False)
            self._last_start = monotonic()
        _run_job(future, job)
        return True


class ReservedThread:
    """Runs jobs in order on one thread of `pool`, which it reserves from its first job until `release`.

    Objects such as SQLite connections must be opened, used and closed on the same thread.
    """

    def __init__(self, pool: ThreadPool) -> None:
        self._pool = pool
        self._jobs: SimpleQueue[tuple[Future[Any], Callable[[], Any], Context] | None] = SimpleQueue()
        self._reservation: Future[None] | None = None

    def submit[T](self, job: Callable[[], T]) -> Future[T]:
        if self._reservation is None:
            self._reservation = self._pool.submit(self._run_jobs)
        future: Future[T] = Future()
        self._jobs.put((future, job, copy_context()))
        return future

    async def wait_until_idle(self) -> None:
        """Wait for a job that is still running although its caller was cancelled."""
        if self._reservation is not None and not self._reservation.cancel():
            await asyncio.wrap_future(self.submit(lambda: None))

    def release(self) -> None:
        self._jobs.put(None)

    def _run_jobs(self) -> None:
        # One Context for all jobs, so that a provider can reset a variable in its clean-up. It follows
        # the changes that async providers make between them.
        previous = Context()
        while item := self._jobs.get():
            future, job, submitted = item
            for variable, value in submitted.items():
                if variable not in previous or previous[variable] is not value:
                    variable.set(value)
            previous = submitted
            _run_job(future, job)


async def run_function(
    function: Callable[..., Any],
    arguments: Mapping[str, Any],
    threads: ThreadPool | ReservedThread | None,
    on_start: OnStart = None,
) -> Any:
    """Call `function` on one of `threads` or, for None, on the event loop, and await what it returns."""
    try:
        if threads is None:
            value = _start_function(function, arguments, on_start)
        else:
            job = partial(_start_function, function, arguments, on_start)
            value = await asyncio.wrap_future(threads.submit(job))
        # From a thread too: a plain decorator around an async function returns its coroutine.
        return await value if inspect.isawaitable(value) else value
    except SystemExit as error:
        raise RuntimeError("The function called sys.exit().") from error
    except asyncio.CancelledError as error:
        task = asyncio.current_task()
        if task is not None and task.cancelling():
            raise
        raise RuntimeError("The function awaited something that was cancelled.") from error


def _start_function(function: Callable[..., Any], arguments: Mapping[str, Any], on_start: OnStart) -> Any:
    if on_start:
        on_start()
    try:
        return function(**arguments)
    except StopIteration as error:  # A future cannot carry it, and would never finish.
        raise RuntimeError("The function raised StopIteration.") from error


def _run_job(future: Future[Any], job: Callable[[], Any]) -> None:
    if not future.set_running_or_notify_cancel():
        return
    try:
        result = job()
    except BaseException as error:
        future.set_exception(error)
    else:
        future.set_result(result)


def _build_pool_full_error() -> ToolError:
    message = f"All {MAX_THREADS} threads of this function are busy and its queue is full. It did not start."
    error = ToolError("UNAVAILABLE", message, retry_after_seconds=5)
    error.retry_in_call = False
    return error
