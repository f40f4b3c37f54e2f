"""The stored history of a toolbox's promotions, and the lock that serializes commands on that toolbox."""

import asyncio
import contextlib
import time
import uuid
from collections.abc import AsyncIterator
from datetime import UTC, datetime
from typing import Literal

from pydantic import AwareDatetime, BaseModel, ConfigDict, ValidationError

from toolcrib.release.plan import Toolbox
from toolcrib.schema.canonical import compute_digest
from toolcrib.storage.store import (
    ANY_VERSION,
    ConflictError,
    Delete,
    Put,
    Store,
    StoreError,
    get_unexpired_data,
    get_version,
    read_one,
    scan_all,
)
from toolcrib.text import format_timestamp

LEASE_SECONDS = 60
_PARTITION = "releases"
_MAX_NOTE_LENGTH = 2000

State = Literal["promoting", "promoted", "rolling_back", "rolled_back", "abandoned"]


class ReleaseError(Exception):
    """A release operation was rejected or failed. The message states the resulting default version."""


class LockError(ReleaseError):
    """Another command holds the toolbox's lock."""


class _StoredModel(BaseModel):
    """Preserves unknown fields from later releases. Attribute names are stored, so must not change."""

    model_config = ConfigDict(extra="allow")


class Snapshot(_StoredModel):
    """A toolbox version and its digests, which are None if the version could not be verified."""

    version: str
    contract_digest: str | None = None
    toolbox_digest: str | None = None


class Step(_StoredModel):
    """One state transition of a promotion."""

    state: State
    at: AwareDatetime
    by: str
    note: str = ""


class PromotionRecord(_StoredModel):
    """One promotion from `old` to `new`, including any rollback of it."""

    format: Literal[1] = 1
    number: int
    old: Snapshot
    new: Snapshot
    plan_digest: str
    qualified_at: AwareDatetime
    steps: list[Step] = []

    @property
    def state(self) -> State:
        return self.steps[-1].state

    @property
    def is_unfinished(self) -> bool:
        return self.state in ("promoting", "rolling_back")

    def format_recovery_hint(self) -> str:
        """Return instructions for completing an unfinished promotion or rollback."""
        if self.state == "promoting":
            return (
                f"The promotion of version {self.new.version} was interrupted. "
                "Finish it with `toolcrib promote`, or undo it with `toolcrib rollback`."
            )
        return f"The rollback to version {self.old.version} is not finished. Run `toolcrib rollback`."


class Journal:
    """Reads and writes the promotion records of one toolbox. `user` is recorded in steps and in the lock."""

    def __init__(self, store: Store, toolbox: Toolbox, user: str) -> None:
        self._store = store
        self._user = user
        toolbox_id = compute_digest(toolbox.project_endpoint.rstrip("/").lower(), toolbox.name.lower())[:32]
        self._lock_key = f"{toolbox_id}.lock"
        self._record_prefix = f"{toolbox_id}.record."
        self._owner_token = uuid.uuid4().hex
        self._write_mutex = asyncio.Lock()

    async def list_records(self) -> list[PromotionRecord]:
        """Return all records, newest first. Raise `StoreError` if one cannot be parsed."""
        rows = await scan_all(self._store, _PARTITION, self._record_prefix)
        try:
            return [PromotionRecord.model_validate(row.data) for row in reversed(rows)]
        except ValidationError:
            raise StoreError("A promotion record is corrupt, or needs a later toolcrib release.") from None

    async def append_step(self, record: PromotionRecord, state: State, note: str = "") -> None:
        """Append a step to `record` and store it, or raise `LockError` if the lock was lost."""
        record.steps.append(
            Step(state=state, at=datetime.now(UTC), by=self._user, note=note[:_MAX_NOTE_LENGTH])
        )
        key = f"{self._record_prefix}{record.number:08}"
        await self.renew_lock(Put(key, record.model_dump(mode="json"), ANY_VERSION))

    async def renew_lock(self, *changes: Put) -> None:
        """Extend the lease and commit `changes` atomically. Raise `LockError` if the lock was lost."""
        async with self._write_mutex:
            row = await read_one(self._store, _PARTITION, self._lock_key)
            with contextlib.suppress(ConflictError):
                if row and row.data["token"] == self._owner_token:
                    await self._store.commit(_PARTITION, [self._build_lease(row.version), *changes])
                    return
        raise LockError("Another command took over the toolbox's lock, so this one stopped.")

    async def check_lock(self, *, take_over: bool) -> str | None:
        """Return the lock row's version. Raise `LockError` if the lock is held and `take_over` is false."""
        row = await read_one(self._store, _PARTITION, self._lock_key)
        if row and get_unexpired_data(row, time.time()) and not take_over:
            raise LockError(
                f"{row.data['by']} holds the toolbox's lock. If that command crashed, the lock expires at "
                f"{format_timestamp(row.expires or 0)}, or --break-lock takes it over now."
            )
        return get_version(row)

    @contextlib.asynccontextmanager
    async def hold_lock(self, *, take_over: bool) -> AsyncIterator[None]:
        """Acquire the lock as `check_lock` allows, renew it in the background, and release it on exit."""
        row_version = await self.check_lock(take_over=take_over)
        try:
            await self._store.commit(_PARTITION, [self._build_lease(row_version)])
        except ConflictError:
            raise LockError("Another command has just acquired the toolbox's lock.") from None
        heartbeat = asyncio.create_task(self._renew_periodically())
        try:
            yield
        finally:
            async with self._write_mutex:
                heartbeat.cancel()
                with contextlib.suppress(StoreError, ConflictError):  # The lease then expires.
                    row = await read_one(self._store, _PARTITION, self._lock_key)
                    if row and row.data["token"] == self._owner_token:
                        await self._store.commit(_PARTITION, [Delete(row.key, row.version)])

    async def _renew_periodically(self) -> None:
        while True:
            await asyncio.sleep(LEASE_SECONDS / 4)
            with contextlib.suppress(StoreError, LockError):  # The next `append_step` reports it.
                await self.renew_lock()

    def _build_lease(self, row_version: str | None) -> Put:
        holder = {"token": self._owner_token, "by": self._user}
        return Put(self._lock_key, holder, row_version, time.time() + LEASE_SECONDS)
