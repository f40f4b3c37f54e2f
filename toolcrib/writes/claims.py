"""Claims: the rows that let one attempt at an action run, and record how it ended."""

import asyncio
import json
import logging
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from toolcrib.caller import Caller
from toolcrib.errors import ToolError
from toolcrib.storage import keys
from toolcrib.storage.codec import Codec, StoredRecord
from toolcrib.storage.keys import PARTITION, ActionKeys
from toolcrib.storage.store import (
    ANY_VERSION,
    MAX_CLOCK_SKEW_SECONDS,
    Change,
    ConflictError,
    Delete,
    Put,
    Row,
    Store,
    StoreError,
    get_version,
    has_period_ended,
    iter_rows,
    read_one,
)
from toolcrib.storage.transactions import commit_and_verify, update_row
from toolcrib.writes.completions import REPLAY_SECONDS, Completion, TaskResult

if TYPE_CHECKING:
    from toolcrib.middleware.runtime import Runtime

log = logging.getLogger("toolcrib")

SETTLE_ROLE = "toolcrib.settle"
_MAX_ALIAS_ACTIONS = 16
_MAX_CAUSE_CHARACTERS = 2000
_MAX_SUMMARY_CHARACTERS = 10_000
_MAX_ATTEMPTS = 3


class SettleError(Exception):
    """The outcome cannot be settled that way. The message is shown to the operator."""


@dataclass(frozen=True, kw_only=True)
class Claim(StoredRecord):
    """One attempt's exclusive hold on an action."""

    id: str
    """The attempt's id."""
    tool: str
    caller: dict[str, Any]
    arguments: dict[str, Any] | None
    """Redacted, for operators. None if they exceeded the size limit."""
    raw_arguments: dict[str, Any] | None
    """As the client sent them, stored only for a `reconcile` hook."""
    arguments_digest: str
    recent_key: str
    idempotency_key: str | None
    """The key of that row, not the header's value."""
    approval_id: str | None
    settle_role: str
    correlation_id: str
    started_at: float
    deadline_at: float
    lease_end_at: float
    release: str = ""
    ended: bool = False
    escalated: bool = False
    task: Literal["queued", "started"] | None = None
    """For a background write, whose task has the same id. The times apply only once it has started."""
    encrypted_arguments: str | None = None
    """In place of `raw_arguments`, if those hold a secret."""
    reconcile_digest: str | None = None
    """A digest of the values that those arguments had in the attempt."""
    cause: dict[str, str] | None = None
    """The code and message of the error that left the outcome unknown."""
    call_digest: str | None = None
    scope: dict[str, Any] | None = None
    scope_digest: str | None = None
    alias_key: str | None = None
    alias_actions: list[str] | None = None
    duplicate_window: float = 24 * 3600  # The stored format's default, for a row without this field.
    lease_seconds_left: float | None = None
    """What was left of the lease when the row was written. With `age`, it needs no instance's clock."""
    clock_id: str | None = None
    key: str
    version: str = ""
    age: float | None = None
    is_same_clock: bool = False
    """Whether the reader's clock is known to be the one that the claim's times come from."""

    @property
    def requester(self) -> Caller:
        return Caller.from_json(self.caller)

    def is_unknown(self, now: float) -> bool:
        """Return whether the outcome is unknown. The deadline counts, since a crash updates no row."""
        return self.task != "queued" and (self.ended or self.escalated or now >= self.deadline_at)

    def may_still_run(self, now: float) -> bool:
        if self.ended:
            return False
        is_confirmed = self.is_same_clock or self._get_lease_seconds_left() == 0
        return not has_period_ended(now, self.lease_end_at, is_confirmed=is_confirmed)

    def with_lease(self, now: float, lease_seconds: float, clock_id: str | None) -> Claim:
        """Return the claim with a lease that starts now."""
        return replace(
            self,
            lease_end_at=now + lease_seconds,
            lease_seconds_left=lease_seconds,
            age=None,
            clock_id=clock_id,
        )

    def _get_lease_seconds_left(self) -> float | None:
        if self.lease_seconds_left is None:
            return None
        return max(self.lease_seconds_left - (self.age or 0), 0)

    def build_put(self) -> Put:
        claim = self
        if self.age:  # Writing the row resets its age.
            claim = replace(self, lease_seconds_left=self._get_lease_seconds_left())
        return _CODEC.encode(claim, self.key, self.version or None)


_CODEC = Codec(
    Claim,
    fields={
        "id": "id",
        "tool": "tool",
        "caller": "caller",
        "arguments": "arguments",
        "raw_arguments": "sent",
        "arguments_digest": "arguments_digest",
        "recent_key": "recent_key",
        "idempotency_key": "idempotency_key",
        "approval_id": "approval_id",
        "settle_role": "settle_role",
        "correlation_id": "correlation_id",
        "started_at": "started_at",
        "deadline_at": "deadline_at",
        "lease_end_at": "lease_end_at",
        "release": "release",
        "ended": "ended",
        "escalated": "escalated",
        "task": "task",
    },
    extensions={
        "encrypted_arguments": "encrypted_arguments",
        "reconcile_digest": "reconcile_digest",
        "cause": "cause",
        "call_digest": "call_digest",
        "scope": "scope",
        "scope_digest": "scope_digest",
        "alias_key": "alias_key",
        "alias_actions": "alias_actions",
        "duplicate_window": "duplicate_window",
        "lease_seconds_left": "lease_seconds_left",
        "clock_id": "clock_id",
    },
    omit_if_none=["task"],
)


def get_alias_actions(row: Row | None) -> list[str]:
    """Return the action digests in an alias row, newest first."""
    return row.data["actions"] if row else []


def merge_alias_actions(action_digest: str, row: Row | None) -> list[str]:
    return list(dict.fromkeys([action_digest, *get_alias_actions(row)]))[:_MAX_ALIAS_ACTIONS]


class UnaliasedClaim(NamedTuple):
    action_digest: str
    arguments: dict[str, Any]


class Claims:
    """The repository of claims. Every change is conditional on the claim's row, so stale attempts fail."""

    def __init__(self, store: Store, clock: Callable[[], float], clock_id: str | None = None) -> None:
        self._store = store
        self._clock = clock
        self._clock_id = clock_id
        self._unaliased: dict[str, list[UnaliasedClaim]] | None = None
        self._unaliased_lock = asyncio.Lock()

    def decode(self, row: Row) -> Claim:
        claim = _CODEC.decode(row, key=row.key, version=row.version, age=row.age)
        if self._clock_id is not None and self._clock_id == claim.clock_id:
            return replace(claim, is_same_clock=True)
        return claim

    async def acquire(
        self,
        claim: Claim,
        action_keys: ActionKeys,
        rows: Mapping[str, Row],
        additional_changes: Sequence[Change],
    ) -> Claim:
        """Claim the action, and return the saved claim.

        Raises:
            ConflictError: A row has changed since `rows` were read.
            StoreError: The commit may have been applied, or may still be. Call `abandon`.
        """
        # Rewriting the caller's row detects an attempt that both began and ended since that read.
        version = get_version(rows.get(action_keys.completion))
        if action_keys.idempotency:
            running = Completion(arguments_digest=claim.arguments_digest, call_digest=claim.call_digest)
            caller_put = running.build_put(action_keys.idempotency, version, 0)
        else:
            caller_put = self._build_fence(action_keys.recent, version)
        # Releases that resolve the same call to different actions conflict on this row.
        assert claim.alias_key is not None
        alias_put = Put(
            claim.alias_key, {"actions": claim.alias_actions}, get_version(rows.get(claim.alias_key))
        )

        async def commit() -> Claim:
            changes = [claim.build_put(), caller_put, alias_put, *additional_changes]
            versions = await self._store.commit(PARTITION, changes)
            return replace(claim, version=versions[claim.key])

        return await commit_and_verify(commit, lambda: self.reload(claim))

    async def abandon(self, claim: Claim, rows: Mapping[str, Row]) -> None:
        """Undo an `acquire` that raised StoreError, whether its commit was applied or is still in flight."""
        caller_key = claim.idempotency_key or claim.recent_key
        # That commit is conditional on the caller's row, so it fails once this row has changed.
        fence = self._build_fence(caller_key, get_version(rows.get(caller_key)))
        try:
            await self._store.commit(PARTITION, [fence])
        except ConflictError:
            current = await self.reload(claim)
            # A task that a worker has already started must run to its end.
            if current and current.task != "started":
                await self.release(current, ToolError("UNAVAILABLE", "It could not be submitted."))

    async def finish(
        self, claim: Claim, result: Mapping[str, Any], additional_changes: Sequence[Change] = ()
    ) -> bool:
        """Record that the write took effect. Return False if the claim is no longer held."""
        is_recorded = await self._update(
            claim, lambda current: [*self._build_finish_changes(current, result), *additional_changes]
        )
        if not is_recorded and self._clock() >= claim.lease_end_at:
            log.error(
                "Attempt %s of %s took effect after its lease. If it was settled as not having happened, "
                "check whether the action ran again.",
                claim.id,
                claim.tool,
            )
        return is_recorded

    async def release(
        self, claim: Claim, error: ToolError, additional_changes: Sequence[Change] = ()
    ) -> bool:
        """Record that the write had no effect. Return False if the claim is no longer held."""
        return await self._update(
            claim, lambda current: [*self._build_release_changes(current, error), *additional_changes]
        )

    async def mark_escalated(
        self, claim: Claim, cause: ToolError | None, additional_changes: Sequence[Change]
    ) -> bool:
        """Record the escalation. Return False if the claim is no longer held.

        With a `cause`, also record that the function has ended with that error.
        """

        def build_changes(current: Claim) -> list[Change]:
            marked = replace(current, escalated=True)
            if cause:
                stored_cause = {"code": cause.code, "message": cause.message[:_MAX_CAUSE_CHARACTERS]}
                marked = replace(marked, ended=True, cause=stored_cause)
            return [marked.build_put(), *additional_changes]

        return await self._update(claim, build_changes)

    async def renew(self, claim: Claim, lease_seconds: float) -> bool:
        """Extend the lease of an attempt that is still running."""
        return await self._update(
            claim,
            lambda current: [current.with_lease(self._clock(), lease_seconds, self._clock_id).build_put()],
        )

    async def settle(
        self, claim: Claim, *, happened: bool, by: str, result: Mapping[str, Any] | None = None
    ) -> None:
        """Resolve an unknown outcome as a person or a hook reports it. Raises SettleError."""

        def build_changes(current: Claim) -> list[Change]:
            now = self._clock()
            if not current.is_unknown(now):
                raise SettleError("It is still running, within its deadline.")
            if not happened and current.may_still_run(now):
                raise SettleError(f"It may still be running. {_describe_lease(current, now)}")
            record = {"id": current.id, "tool": current.tool, "happened": happened, "by": by, "at": now}
            history = Put(keys.SETTLED + current.id, record, ANY_VERSION, now + keys.HISTORY_SECONDS)
            if happened:
                return [*self._build_finish_changes(current, result or {}, by), history]
            error = ToolError(
                "UNAVAILABLE", "It was interrupted and had no effect.", hint="It may be made again."
            )
            return [*self._build_release_changes(current, error, by), history]

        if not await self._update(claim, build_changes):
            # Either the acknowledgement was lost, or another settlement committed first.
            row = await read_one(self._store, PARTITION, keys.SETTLED + claim.id)
            if row is None or (row.data["by"], row.data["happened"]) != (by, happened):
                raise SettleError("It has been settled already.")
        log.info("Attempt %s of %s settled by %r: happened=%s", claim.id, claim.tool, by, happened)

    async def iter_unknown(self) -> AsyncIterator[Claim]:
        """Yield every claim whose outcome is unknown, in key order."""
        async for row in iter_rows(self._store, PARTITION, keys.CLAIM):
            claim = self.decode(row)
            if claim.is_unknown(self._clock()):
                yield claim

    async def list_unaliased(self, tool: str) -> list[UnaliasedClaim]:
        """Return the claims of release 0.1.0, which wrote no aliases, as of this process's first write."""
        async with self._unaliased_lock:
            if self._unaliased is None:
                by_tool: dict[str, list[UnaliasedClaim]] = {}
                async for row in iter_rows(self._store, PARTITION, keys.CLAIM):
                    claim = self.decode(row)
                    if claim.alias_key is None and claim.arguments is not None:
                        unaliased = UnaliasedClaim(claim.key.removeprefix(keys.CLAIM), claim.arguments)
                        by_tool.setdefault(claim.tool, []).append(unaliased)
                self._unaliased = by_tool
        return self._unaliased.get(tool, [])

    async def list_unknown_keys(self, is_included: Callable[[Claim], bool]) -> list[tuple[str, str]]:
        """Return the row key and attempt id of each unknown outcome, oldest first, as arguments of `get`."""
        entries = [
            (each.started_at, each.key, each.id) async for each in self.iter_unknown() if is_included(each)
        ]
        return [(key, attempt_id) for _, key, attempt_id in sorted(entries)]

    async def find_unknown(self, attempt_id: str) -> Claim | None:
        async for claim in self.iter_unknown():
            if claim.id == attempt_id:
                return claim
        return None

    async def list_settlements(self, limit: int = 50) -> list[dict[str, Any]]:
        """Return past settlements, newest attempt first: `id`, `tool`, `happened`, `by` and `at`."""
        return [row.data for row in await self._store.scan(PARTITION, keys.SETTLED, limit=limit)]

    async def reload(self, claim: Claim) -> Claim | None:
        """Return the stored claim, or None if this attempt no longer holds it."""
        return await self.get(claim.key, claim.id)

    async def get(self, key: str, attempt_id: str) -> Claim | None:
        row = await read_one(self._store, PARTITION, key)
        if row is None or row.data["id"] != attempt_id:
            return None
        return self.decode(row)

    async def _update(self, claim: Claim, build_changes: Callable[[Claim], list[Change]]) -> bool:
        """Commit the changes that `build_changes` returns. Return False if the claim is no longer held."""

        async def read_claim() -> Claim | None:
            current = await self.reload(claim)
            # A decision about a queued task is invalid once a worker has started it.
            return current if current and current.task == claim.task else None

        versions = await update_row(
            read_claim,
            lambda current: self._store.commit(PARTITION, build_changes(current)),
            initial=claim,
            max_attempts=_MAX_ATTEMPTS,
            retry_on=(ConflictError, StoreError),
        )
        return versions is not None

    def _build_finish_changes(
        self, claim: Claim, result: Mapping[str, Any], settled_by: str | None = None
    ) -> list[Change]:
        now = self._clock()
        completion = Completion(
            done_at=now,
            arguments_digest=claim.arguments_digest,
            call_digest=claim.call_digest,
            clock_id=self._clock_id,
        )
        changes: list[Change] = [Delete(claim.key, claim.version), *self._build_alias_expiry(claim)]
        if claim.task:  # The result is stored only with the task.
            changes += TaskResult.from_task(claim, now, result=result, settled_by=settled_by).build_changes()
            completion, result = replace(completion, task_id=claim.id), {}
        with_result = replace(
            completion,
            blocks=result.get("blocks"),
            structured=result.get("structured"),
            output_digest=result.get("output_digest"),
            error=result.get("error"),
        )
        # Keys and app identities are shared, so the next caller may be somebody else.
        recent = with_result if claim.requester.is_person else completion
        recent = replace(recent, summary=_summarize_claim(claim))
        changes.append(recent.build_put(claim.recent_key, ANY_VERSION, claim.duplicate_window))
        if claim.idempotency_key:
            window_seconds = max(REPLAY_SECONDS, claim.duplicate_window)
            changes.append(with_result.build_put(claim.idempotency_key, ANY_VERSION, window_seconds))
        return changes

    def _build_fence(self, key: str, version: str | None) -> Put:
        """Return an empty row that fails any commit based on an earlier read. It must outlast that commit."""
        return Put(key, {}, version, self._clock() + 2 * MAX_CLOCK_SKEW_SECONDS)

    def _build_alias_expiry(self, claim: Claim) -> list[Change]:
        """An alias has no expiry while its claim is held, since an unknown outcome has none."""
        if claim.alias_key is None:
            return []
        expires = self._clock() + claim.duplicate_window + MAX_CLOCK_SKEW_SECONDS
        return [Put(claim.alias_key, {"actions": claim.alias_actions}, ANY_VERSION, expires)]

    def _build_release_changes(
        self, claim: Claim, error: ToolError, settled_by: str | None = None
    ) -> list[Change]:
        changes: list[Change] = [Delete(claim.key, claim.version), *self._build_alias_expiry(claim)]
        if claim.idempotency_key:
            changes.append(Put(claim.idempotency_key, {}, ANY_VERSION, self._clock()))
        if claim.task:
            from pydantic_core import to_jsonable_python  # Deferred: `toolcrib outcomes` rarely needs it.

            failure = to_jsonable_python(error.to_json_data(claim.correlation_id), fallback=lambda _: None)
            task_result = TaskResult.from_task(claim, self._clock(), failure=failure, settled_by=settled_by)
            changes += task_result.build_changes()
        return changes


def get_claims(runtime: Runtime) -> Claims:
    return runtime.resources.get(Claims, lambda: Claims(runtime.store, runtime.clock, runtime.clock_id))


def _summarize_claim(claim: Claim) -> dict[str, Any]:
    is_short = len(json.dumps(claim.arguments, ensure_ascii=False)) <= _MAX_SUMMARY_CHARACTERS
    return {
        "tool": claim.tool,
        "role": claim.settle_role,
        "caller": claim.caller,
        "arguments": claim.arguments if is_short else None,
        "scope": claim.scope,
    }


def _describe_lease(claim: Claim, now: float) -> str:
    if now < claim.lease_end_at:
        return f"Its lease ends in {claim.lease_end_at - now:.0f} seconds."
    seconds = claim.lease_end_at + MAX_CLOCK_SKEW_SECONDS - now
    return f"The store's clock has yet to confirm the end of its lease. Wait at most {seconds:.0f} seconds."
