"""Conditional updates, lost acknowledgements, and retries during a store outage."""

import asyncio
import math
import random
from collections.abc import Awaitable, Callable, Sequence
from time import monotonic

from toolcrib.storage.store import Change, ConflictError, Row, Store, StoreError

INITIAL_BACKOFF_SECONDS = 0.1
MAX_BACKOFF_SECONDS = 2.0


class AttemptsExhaustedError(StoreError):
    """Every attempt of `update_row` failed. The last failure is the `__cause__`."""


async def update_row[S, R](
    read: Callable[[], Awaitable[S | None]],
    commit: Callable[[S], Awaitable[R]],
    *,
    initial: S | None = None,
    max_attempts: float = math.inf,
    retry_on: tuple[type[Exception], ...] = (ConflictError,),
    backoff_seconds: float = 0,
) -> R | None:
    """Update a row with optimistic concurrency: after a failed `commit`, `read` it again and repeat.

    Args:
        read: Returns the current state, or None if the update no longer applies.
        commit: Commits changes that are conditional on the version of the given state.
        initial: The state for the first attempt, if the caller has already read it.
        max_attempts: The limit for calls of `commit`.
        retry_on: The errors of `commit` that cause another attempt. Include StoreError only if the update
            is safe to repeat, or if `read` detects that it was applied.
        backoff_seconds: How much the maximum random delay before a retry grows with each attempt.

    Returns:
        The result of `commit`, or None if `read` returned None.

    Raises:
        AttemptsExhaustedError: `commit` failed `max_attempts` times.
    """
    state = await read() if initial is None else initial
    attempt_count = 0
    while state is not None:
        try:
            return await commit(state)
        except retry_on as error:
            if backoff_seconds:
                await asyncio.sleep(random.uniform(0, backoff_seconds * attempt_count))
            attempt_count += 1
            # Also after the last attempt, which may have been applied.
            state = await read()
            if state is not None and attempt_count >= max_attempts:
                raise AttemptsExhaustedError(f"The update failed {attempt_count} times: {error}") from error
    return None


async def commit_and_verify[R](
    commit: Callable[[], Awaitable[R]],
    verify: Callable[[], Awaitable[R | None]],
    *,
    verify_on: tuple[type[Exception], ...] = (ConflictError, StoreError),
) -> R:
    """Call `commit` once. If it fails, check whether it was applied nevertheless.

    After a StoreError, only the acknowledgement may have been lost. After a ConflictError, a proxy may have
    sent the request twice, so that it conflicted with itself.

    Args:
        commit: Commits the changes, and returns the saved record.
        verify: Returns the stored record if this commit wrote it, and otherwise None.
        verify_on: The errors of `commit` after which to call `verify`.

    Raises:
        ConflictError: The commit was not applied.
        StoreError: The commit is not known to have been applied, but may still be.
    """
    try:
        return await commit()
    except verify_on:
        saved = await verify()
        if saved is None:
            raise
        return saved


async def retry_until[T](deadline: float, operation: Callable[[], Awaitable[T]]) -> T:
    """Retry `operation` after each StoreError, until `deadline` on the monotonic clock."""
    backoff_seconds = INITIAL_BACKOFF_SECONDS
    while True:
        try:
            return await operation()
        except StoreError:
            if monotonic() + backoff_seconds >= deadline:
                raise
        await asyncio.sleep(random.uniform(backoff_seconds / 2, backoff_seconds))
        backoff_seconds = min(backoff_seconds * 2, MAX_BACKOFF_SECONDS)


class ReadRetryingStore:
    """Retries the reads of `store` until `deadline`, for background tasks. Commits are never retried."""

    def __init__(self, store: Store, deadline: float) -> None:
        self._store = store
        self._deadline = deadline
        self.unanswered_count = 0
        """The requests that failed, were cancelled or are still in flight."""

    async def read(self, partition: str, keys: Sequence[str]) -> dict[str, Row]:
        return await retry_until(
            self._deadline, lambda: self._track_request(self._store.read(partition, keys))
        )

    async def scan(self, partition: str, prefix: str, *, after: str = "", limit: int = 1000) -> list[Row]:
        return await retry_until(
            self._deadline,
            lambda: self._track_request(self._store.scan(partition, prefix, after=after, limit=limit)),
        )

    async def commit(self, partition: str, changes: Sequence[Change]) -> dict[str, str]:
        return await self._track_request(self._store.commit(partition, changes))

    async def purge(self, partition: str, now: float) -> int:
        return await self._track_request(self._store.purge(partition, now))

    async def close(self) -> None:
        await self._store.close()

    async def _track_request[T](self, request: Awaitable[T]) -> T:
        self.unanswered_count += 1
        try:
            response = await request
        except ConflictError, ValueError:
            self.unanswered_count -= 1
            raise
        self.unanswered_count -= 1
        return response
