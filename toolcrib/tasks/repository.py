"""Background tasks. An open task has a row with its arguments, which its result replaces when it ends."""

from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from toolcrib.storage import keys
from toolcrib.storage.codec import Codec, StoredRecord
from toolcrib.storage.keys import PARTITION
from toolcrib.storage.store import (
    ANY_VERSION,
    Change,
    Put,
    Row,
    Store,
    has_period_ended,
    iter_rows,
    read_one,
)
from toolcrib.storage.transactions import commit_and_verify, update_row
from toolcrib.writes.claims import Claim, Claims
from toolcrib.writes.completions import TASK_RETENTION_SECONDS, TaskResult

# Release 0.1.0 would run an encrypted task without its arguments. With this before the stored digest, that
# release finds the tool changed and fails the task. The prefix also survives when it drops the extensions.
_ENCRYPTED_PREFIX = "encrypted:"


@dataclass(frozen=True, kw_only=True)
class Task(StoredRecord):
    id: str
    """For a write, also the id of its attempt."""
    tool: str
    contract_digest: str
    """The tool must still match this digest when the task starts."""
    caller: dict[str, Any]
    raw_arguments: dict[str, Any]
    """Empty if `is_encrypted`."""
    is_encrypted: bool = False
    encrypted_arguments: str | None = None
    trace: dict[str, str]
    approval_id: str | None
    approval_state: str | None
    correlation_id: str
    claim_key: str | None
    """The row key of a write's claim. Both rows are created and deleted together."""
    queue: str
    """The task queue of the release that accepted the task."""
    submitted_at: float
    resend_at: float
    """Unix time after which the maintenance timer resends the queue message."""
    run_count: int = 0
    """How often the task has started. At 0 it is queued."""
    message_id: str = ""
    """The id of the queue message that started the latest run."""
    run_id: str = ""
    lease_end_at: float = 0
    lease_seconds: float | None = None
    clock_id: str | None = None
    waiting_reason: str | None = None
    """Why the last worker that received the task could not run it."""
    waiting_since: float | None = None
    scope: dict[str, Any] | None = None
    scope_digest: str | None = None
    argument_digests: dict[str, str] | None = None
    """The digests of the validated arguments that were approved or claimed, by name."""
    version: str = ""
    age: float | None = None

    @classmethod
    def from_row(cls, row: Row) -> Task:
        task = _TASK_CODEC.decode(row, version=row.version, age=row.age)
        contract_digest = task.contract_digest.removeprefix(_ENCRYPTED_PREFIX)
        return replace(
            task, contract_digest=contract_digest, is_encrypted=contract_digest != task.contract_digest
        )

    def has_lease_ended(self, now: float, clock_id: str | None) -> bool:
        is_same_clock = clock_id is not None and clock_id == self.clock_id
        is_old_enough = self.lease_seconds is not None and (self.age or 0) >= self.lease_seconds
        return has_period_ended(now, self.lease_end_at, is_confirmed=is_same_clock or is_old_enough)

    def build_put(self) -> Put:
        stored = self
        if self.is_encrypted:
            stored = replace(self, contract_digest=_ENCRYPTED_PREFIX + self.contract_digest)
        return _TASK_CODEC.encode(stored, keys.TASK + self.id, self.version or None)


_TASK_CODEC = Codec(
    Task,
    fields={
        "id": "id",
        "tool": "tool",
        "contract_digest": "terms",
        "caller": "caller",
        "raw_arguments": "sent",
        "trace": "trace",
        "approval_id": "approval_id",
        "approval_state": "approval_state",
        "correlation_id": "correlation_id",
        "claim_key": "claim_key",
        "queue": "queue",
        "submitted_at": "submitted_at",
        "resend_at": "resend_at",
        "run_count": "runs",
        "message_id": "message_id",
        "run_id": "run_id",
        "lease_end_at": "lease_end_at",
    },
    extensions={
        "lease_seconds": "lease_seconds",
        "clock_id": "clock_id",
        "scope": "scope",
        "scope_digest": "scope_digest",
        "argument_digests": "argument_digests",
        "encrypted_arguments": "encrypted_arguments",
        "waiting_reason": "waiting_reason",
        "waiting_since": "waiting_since",
    },
)


class Tasks:
    """The repository of tasks."""

    def __init__(self, store: Store) -> None:
        self._store = store

    async def get(self, task_id: str) -> Task | None:
        """Return the task, or None if it has ended."""
        row = await read_one(self._store, PARTITION, keys.TASK + task_id)
        return Task.from_row(row) if row else None

    async def get_result(self, task_id: str, now: float) -> TaskResult | None:
        """Return the result of a task that ended less than `TASK_RETENTION_SECONDS` ago."""
        row = await read_one(self._store, PARTITION, keys.ENDED_TASK + task_id)
        if row is None:
            return None
        result = TaskResult.from_row(row)
        return result if now < result.ended_at + TASK_RETENTION_SECONDS else None

    async def iter_open(self) -> AsyncIterator[Task]:
        async for row in iter_rows(self._store, PARTITION, keys.TASK):
            yield Task.from_row(row)

    async def save(self, task: Task, additional_changes: Sequence[Change] = ()) -> Task:
        """Return `task` with its new version. Raises ConflictError if it has changed since it was read."""
        versions = await self._store.commit(PARTITION, [task.build_put(), *additional_changes])
        return replace(task, version=versions[keys.TASK + task.id])

    async def create(self, task: Task, additional_changes: Sequence[Change]) -> None:
        """Save a new task that has no claim. Raises ConflictError if an additional change conflicts."""
        await commit_and_verify(lambda: self.save(task, additional_changes), lambda: self.get(task.id))

    async def start(self, task: Task, claim: Claim | None) -> tuple[Task, Claim | None]:
        """Save the start of the run `task.run_id`, and return the saved task and claim.

        Raises:
            ConflictError: Another worker or the timer has changed the task.
            StoreError: The commit may have been applied, or may still be. Call `restore`.
        """

        async def commit() -> tuple[Task, Claim | None]:
            puts = [record.build_put() for record in (task, claim) if record]
            versions = await self._store.commit(PARTITION, puts)
            saved = replace(task, version=versions[keys.TASK + task.id])
            return saved, claim and replace(claim, version=versions[claim.key])

        async def verify() -> tuple[Task, Claim | None] | None:
            current = await self._get_run(task)
            return (current, claim) if current else None

        return await commit_and_verify(commit, verify)

    async def restore(self, task: Task, run_id: str, claim: Claim | None, claims: Claims) -> None:
        """Undo the start of the run `run_id`, by writing back `task` and `claim`.

        Rewriting the rows also fails a start that is still in flight.
        """

        async def read_task() -> Task | None:
            current = await self.get(task.id)
            if current and (current.run_id == run_id or current.version == task.version):
                return current
            return None

        async def commit(current: Task) -> None:
            claim_changes = []
            if claim and (current_claim := await claims.reload(claim)):
                claim_changes.append(replace(claim, version=current_claim.version).build_put())
            await self.save(replace(task, version=current.version), claim_changes)

        await update_row(read_task, commit)

    async def finish(self, task: Task, now: float, **outcome: Mapping[str, Any]) -> None:
        """End a task that has no claim, unless it has ended or restarted since it was read."""
        result = TaskResult.from_task(task, now, **outcome)
        await update_row(
            lambda: self._get_run(task),
            lambda current: self._store.commit(PARTITION, result.build_changes(current.version)),
            initial=task,
        )

    async def get_progress(self, task_id: str) -> dict[str, Any] | None:
        row = await read_one(self._store, PARTITION, keys.PROGRESS + task_id)
        return row.data if row else None

    async def set_progress(self, task_id: str, progress: Mapping[str, Any], now: float) -> None:
        """Save `progress` in its own row, so that it never conflicts with a change of the task's state."""
        put = Put(keys.PROGRESS + task_id, progress, ANY_VERSION, now + TASK_RETENTION_SECONDS)
        await self._store.commit(PARTITION, [put])

    async def _get_run(self, task: Task) -> Task | None:
        """Return the stored task, if it still has the `run_id` of `task`."""
        current = await self.get(task.id)
        return current if current and current.run_id == task.run_id else None
