"""Approval requests, and the rules for deciding them."""

import logging
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from toolcrib.caller import Caller
from toolcrib.config.settings import Settings
from toolcrib.storage import keys
from toolcrib.storage.codec import Codec, StoredRecord
from toolcrib.storage.encryption import EncryptionKeyError, load_cipher
from toolcrib.storage.keys import PARTITION
from toolcrib.storage.store import (
    ANY_VERSION,
    Change,
    ConflictError,
    Delete,
    Put,
    Row,
    Store,
    StoreError,
    get_version,
    iter_rows,
    read_one,
)
from toolcrib.storage.transactions import commit_and_verify

log = logging.getLogger("toolcrib")

PENDING_SECONDS = 3600
DECISION_SECONDS = 300
MAX_NOTE_CHARACTERS = 1000
_CHANGED_MESSAGE = "This request has just changed. Look at it again."

type State = Literal["pending", "approved", "denied", "used", "replaced", "expired"]


class DecisionError(Exception):
    """The request cannot be decided, or not by this person. The message is shown to the approver."""


@dataclass(frozen=True, kw_only=True)
class ApprovalRequest(StoredRecord):
    id: str
    tool: str
    description: str
    contract: str
    role: str
    caller: dict[str, Any]
    redacted_arguments: dict[str, Any]
    encrypted_arguments: str | None = None
    """The exact values of the arguments that redaction changed, for the approver."""
    decrypted_arguments: dict[str, Any] | None = field(default=None, repr=False, compare=False)
    """Never stored. `Approvals.get` fills it if it has the key."""
    arguments_digest: str
    shown_digest: str | None = None
    key: str
    created_at: float
    expires_at: float
    state: State = "pending"
    """As stored. `get_state` also accounts for expiry."""
    decided_by: str | None = None
    decided_at: float | None = None
    note: str = ""
    scope: dict[str, Any] | None = None

    @classmethod
    def from_row(cls, row: Row) -> ApprovalRequest:
        return _CODEC.decode(row)

    @property
    def arguments(self) -> dict[str, Any]:
        return self.redacted_arguments | (self.decrypted_arguments or {})

    @property
    def requester(self) -> Caller:
        return Caller.from_json(self.caller)

    def get_state(self, now: float) -> State:
        if self.state in ("pending", "approved") and now >= self.expires_at:
            return "expired"
        return self.state

    def get_rejection_reason(self, approver: Caller) -> str | None:
        """Return why `approver` may not decide this request, or None if they may."""
        if approver.kind != "user":
            return "Only a person who has signed in can decide."
        if self.role not in approver.roles:
            return f"Deciding this needs the role {self.role}."
        if approver.id == self.requester.id:
            return "You asked for this, so somebody else must decide it."
        return None


_CODEC = Codec(
    ApprovalRequest,
    fields={
        "id": "id",
        "tool": "tool",
        "description": "description",
        "contract": "contract",
        "role": "role",
        "caller": "caller",
        "redacted_arguments": "arguments",
        "arguments_digest": "arguments_digest",
        "key": "key",
        "created_at": "created_at",
        "expires_at": "expires_at",
        "state": "state",
        "decided_by": "decided_by",
        "decided_at": "decided_at",
        "note": "note",
    },
    extensions={
        "scope": "scope",
        "shown_digest": "shown_digest",
        "encrypted_arguments": "encrypted_arguments",
    },
)


class Approvals:
    """The repository of approval requests."""

    def __init__(self, store: Store, clock: Callable[[], float], settings: Settings) -> None:
        self._settings = settings
        self._store = store
        self._clock = clock

    async def create(
        self, request: ApprovalRequest, previous: Row | None, additional_changes: Sequence[Change] = ()
    ) -> None:
        """Save the caller's only open request for the action. Raises ConflictError if `previous` is stale."""
        changes = build_request_rows(request, get_version(previous))
        if previous:
            previous_request = ApprovalRequest.from_row(previous)
            if previous_request.get_state(self._clock()) in ("pending", "approved"):
                changes.append(_build_history_put(replace(previous_request, state="replaced")))
        await self._store.commit(PARTITION, [*changes, *additional_changes])

    @staticmethod
    def build_consume_changes(row: Row) -> list[Change]:
        """Return the changes that consume an approval, for the transaction that starts the work."""
        consumed = replace(ApprovalRequest.from_row(row), state="used")
        return [Delete(row.key, row.version), _build_history_put(consumed)]

    async def get(self, approval_id: str) -> ApprovalRequest | None:
        if not keys.is_id(approval_id):
            return None
        row = await read_one(self._store, PARTITION, keys.APPROVAL + approval_id)
        if row is None:
            return None
        request = ApprovalRequest.from_row(row)
        if request.encrypted_arguments is not None:
            with suppress(EncryptionKeyError):  # It can still be read in part, and denied.
                return replace(request, decrypted_arguments=self._decrypt_arguments(request))
        return request

    async def iter_pending(self) -> AsyncIterator[ApprovalRequest]:
        """Yield every pending request, in key order."""
        async for row in iter_rows(self._store, PARTITION, keys.OPEN_APPROVAL):
            request = ApprovalRequest.from_row(row)
            if request.get_state(self._clock()) == "pending":
                yield request

    async def list_pending_ids(self, is_included: Callable[[ApprovalRequest], bool]) -> list[str]:
        """Return the ids of pending requests, newest first, as arguments of `get`."""
        return sorted([request.id async for request in self.iter_pending() if is_included(request)])

    async def list_history(self, *, after: str = "", limit: int = 50) -> list[ApprovalRequest]:
        """Return requests in any state, newest first, starting after the one whose id is `after`."""
        start = keys.APPROVAL + after if keys.is_id(after) else ""
        rows = await self._store.scan(PARTITION, keys.APPROVAL, after=start, limit=limit)
        return [ApprovalRequest.from_row(row) for row in rows]

    async def decide(
        self, approval_id: str, *, approve: bool, by: Caller | str, note: str = ""
    ) -> ApprovalRequest:
        """Approve or deny a pending request.

        Args:
            approval_id: The request's id.
            approve: True to approve, False to deny.
            by: An authenticated approver, or the name of an administrator with access to the store.
            note: Shown to the requester.

        Returns:
            The decided request.

        Raises:
            DecisionError: The request is not pending, or `by` may not decide it.
        """
        request = await self.get(approval_id)
        if request is None:
            raise DecisionError("There is no such request.")
        if isinstance(by, Caller) and (reason := request.get_rejection_reason(by)):
            raise DecisionError(reason)
        if approve and request.encrypted_arguments is not None:
            try:
                self._decrypt_arguments(request)
            except EncryptionKeyError as error:
                raise DecisionError(
                    f"Some arguments cannot be shown, so it cannot be approved. {error}"
                ) from None
        if len(note) > MAX_NOTE_CHARACTERS:
            raise DecisionError(f"A note can have at most {MAX_NOTE_CHARACTERS} characters.")
        row = await read_one(self._store, PARTITION, request.key)
        now = self._clock()
        if (state := request.get_state(now)) != "pending":
            raise DecisionError(f"This request is no longer pending: it is {state}.")
        if row is None or ApprovalRequest.from_row(row) != request:
            raise DecisionError(_CHANGED_MESSAGE)
        decided = replace(
            ApprovalRequest.from_row(row),
            decrypted_arguments=request.decrypted_arguments,
            state="approved" if approve else "denied",
            decided_by=str(by),
            decided_at=now,
            expires_at=now + DECISION_SECONDS,
            note=note,
        )
        await self._save_decision(decided, row.version)
        log.info("Approval %s for %s %s by %r", request.id, request.tool, decided.state, decided.decided_by)
        return decided

    async def _save_decision(self, decided: ApprovalRequest, version: str) -> None:
        async def commit() -> ApprovalRequest:
            await self._store.commit(PARTITION, build_request_rows(decided, version))
            return decided

        async def verify() -> ApprovalRequest | None:
            stored = await self.get(decided.id)
            if stored and (stored.decided_by, stored.decided_at) == (decided.decided_by, decided.decided_at):
                return stored
            return None

        try:
            await commit_and_verify(commit, verify, verify_on=(StoreError,))
        except ConflictError:
            raise DecisionError(_CHANGED_MESSAGE) from None

    def _decrypt_arguments(self, request: ApprovalRequest) -> dict[str, Any]:
        assert request.encrypted_arguments is not None
        arguments: dict[str, Any] = load_cipher(self._settings).decrypt(request.encrypted_arguments)
        return arguments


def build_request_rows(request: ApprovalRequest, version: str | None) -> list[Put]:
    """Return the open row, which must be at `version`, and its copy in the history."""
    return [_CODEC.encode(request, request.key, version, request.expires_at), _build_history_put(request)]


def _build_history_put(request: ApprovalRequest) -> Put:
    expires = request.created_at + keys.HISTORY_SECONDS
    return _CODEC.encode(request, keys.APPROVAL + request.id, ANY_VERSION, expires)
