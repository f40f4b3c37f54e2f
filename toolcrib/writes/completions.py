"""The stored results of finished writes, which reject or replay duplicates, and of finished tasks."""

import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from toolcrib.caller import Caller
from toolcrib.storage import keys
from toolcrib.storage.codec import Codec, StoredRecord
from toolcrib.storage.keys import PARTITION
from toolcrib.storage.store import (
    ANY_VERSION,
    MAX_CLOCK_SKEW_SECONDS,
    Change,
    ConflictError,
    Delete,
    Put,
    Row,
    Store,
    has_period_ended,
    read_one,
)

log = logging.getLogger("toolcrib")

REPLAY_SECONDS = 24 * 3600
"""How long an Idempotency-Key is retained, unless the tool's `duplicate_window` is longer."""
TASK_RETENTION_SECONDS = 24 * 3600

_REPEAT_ID = re.compile(r"(?P<digest>[0-9a-f]{64})[0-9a-f]{1,16}")


class RepeatError(Exception):
    """A repeat cannot be allowed. The message is shown to the operator."""


@dataclass(frozen=True, kw_only=True)
class Completion(StoredRecord):
    """The row of a caller's action or Idempotency-Key. Until a write has finished, `done_at` is None."""

    arguments_digest: str | None = None
    call_digest: str | None = None
    done_at: float | None = None
    task_id: str | None = None
    blocks: list[dict[str, Any]] | None = None
    structured: str | None = None
    output_digest: str | None = None
    error: dict[str, str] | None = None
    """The code and message of a write that took effect but whose result failed."""
    clock_id: str | None = None
    summary: dict[str, Any] | None = None
    """For the person who allows a repeat: `tool`, `role`, `caller`, `arguments` and `scope`."""
    key: str = ""
    version: str = ""
    age: float | None = None

    @classmethod
    def from_row(cls, row: Row | None) -> Completion:
        if row is None:
            return cls()
        return _CODEC.decode(row, key=row.key, version=row.version, age=row.age)

    @property
    def requester(self) -> Caller | None:
        return Caller.from_json(self.summary["caller"]) if self.summary else None

    @property
    def repeat_id(self) -> str:
        """Identifies this one execution, so that a permission cannot apply to a later one."""
        assert self.done_at is not None
        return f"{self.key.removeprefix(keys.RECENT)}{int(self.done_at * 1e6):x}"

    def is_within(self, window_seconds: float, now: float, clock_id: str | None) -> bool:
        """Return whether a write finished less than `window_seconds` ago."""
        if self.done_at is None:
            return False
        is_same_clock = clock_id is not None and clock_id == self.clock_id
        is_confirmed = is_same_clock or (self.age or 0) >= window_seconds
        return not has_period_ended(now, self.done_at + window_seconds, is_confirmed=is_confirmed)

    def build_put(self, key: str, version: str | None, window_seconds: float) -> Put:
        # Retained beyond the window, so that an instance whose clock is ahead does not purge it early.
        expires = self.done_at and self.done_at + window_seconds + MAX_CLOCK_SKEW_SECONDS
        return _CODEC.encode(self, key, version, expires)


_CODEC = Codec(
    Completion,
    fields={
        "arguments_digest": "arguments_digest",
        "done_at": "done_at",
        "task_id": "task_id",
        "blocks": "blocks",
        "structured": "structured",
        "output_digest": "output_digest",
        "error": "error",
    },
    extensions={"call_digest": "call_digest", "clock_id": "clock_id", "summary": "summary"},
    omit_if_none=["done_at", "task_id", "blocks", "output_digest", "error"],
)


class Completions:
    """The repository of completions, for operators."""

    def __init__(self, store: Store, clock: Callable[[], float]) -> None:
        self._store = store
        self._clock = clock

    async def get(self, repeat_id: str) -> Completion | None:
        """Return the completion that a DUPLICATE_CALL error identified, if it still blocks a repeat."""
        match = _REPEAT_ID.fullmatch(repeat_id)
        if match is None:
            return None
        completion = Completion.from_row(
            await read_one(self._store, PARTITION, keys.RECENT + match["digest"])
        )
        return completion if completion.done_at and completion.repeat_id == repeat_id else None

    async def allow_repeat(self, completion: Completion, *, by: str) -> None:
        """Let the same caller run the action once more. Raises RepeatError."""
        now = self._clock()
        summary = completion.summary or {}
        record = {"id": completion.repeat_id, "tool": summary.get("tool"), "by": by, "at": now}
        changes = [
            Put(completion.key, {}, completion.version, now + MAX_CLOCK_SKEW_SECONDS),
            Put(keys.ALLOWED_REPEAT + keys.generate_id(now), record, ANY_VERSION, now + keys.HISTORY_SECONDS),
        ]
        try:
            await self._store.commit(PARTITION, changes)
        except ConflictError:
            raise RepeatError("A repeat has been allowed already, or the action has run again.") from None
        log.info("A repeat of %s was allowed by %r. repeat_id=%s", record["tool"], by, completion.repeat_id)


@dataclass(frozen=True, kw_only=True)
class TaskResult(StoredRecord):
    """The row of a task that has ended. It is in this package because a claim and its task end together."""

    id: str
    tool: str
    caller: dict[str, Any]
    correlation_id: str
    ended_at: float
    result: Mapping[str, Any] | None = None
    """The encoded result, or the error of a write that took effect. Empty if it is unknown."""
    failure: Mapping[str, Any] | None = None
    """The structured error of a task that has no result."""
    settled_by: str | None = None

    @classmethod
    def from_row(cls, row: Row) -> TaskResult:
        return _TASK_RESULT_CODEC.decode(row)

    @classmethod
    def from_task(cls, task: object, now: float, **outcome: Any) -> TaskResult:
        """Build the result of `task`, which is a `Task` or its `Claim`."""
        shared = {name: getattr(task, name) for name in ("id", "tool", "caller", "correlation_id")}
        return cls(**shared, ended_at=now, **outcome)

    def build_changes(self, task_version: str = ANY_VERSION) -> list[Change]:
        """Return the changes that replace the task's row with this result."""
        expires = self.ended_at + TASK_RETENTION_SECONDS
        put = _TASK_RESULT_CODEC.encode(self, keys.ENDED_TASK + self.id, ANY_VERSION, expires)
        return [Delete(keys.TASK + self.id, task_version), put]


_TASK_RESULT_CODEC = Codec(
    TaskResult,
    fields={
        "id": "id",
        "tool": "tool",
        "caller": "caller",
        "correlation_id": "correlation_id",
        "ended_at": "at",
        "result": "answer",
        "failure": "failure",
        "settled_by": "settled_by",
    },
)
