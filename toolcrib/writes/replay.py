"""The precondition that responds from the store if the action has run or is running."""

from collections.abc import Sequence
from typing import Any

from toolcrib.content import Result, build_text_block
from toolcrib.definitions.listing import build_task_receipt
from toolcrib.errors import ToolError
from toolcrib.middleware.deadline import await_with_deadline
from toolcrib.middleware.errors import build_executed_error
from toolcrib.schema.exact_json import decode_json
from toolcrib.storage.keys import ActionKeys
from toolcrib.storage.store import Change
from toolcrib.text import format_timestamp
from toolcrib.writes import outcomes
from toolcrib.writes.claims import Claim, get_alias_actions, get_claims
from toolcrib.writes.completions import REPLAY_SECONDS, Completion
from toolcrib.writes.transaction import (
    ConcurrentUpdateError,
    Precondition,
    Transaction,
    build_in_progress_error,
)

_NO_REPLAY = "Its result cannot be sent again."


class ReplayPrecondition(Precondition):
    async def list_keys(self, transaction: Transaction) -> list[str]:
        action = transaction.action
        row_keys = [action.alias_key]
        if action.unscoped_alias_key:
            row_keys.append(action.unscoped_alias_key)
        for keys in (action.keys, *action.undeclared_keys):
            row_keys += [keys.claim, keys.completion]
        return row_keys

    async def check(self, transaction: Transaction) -> Result | Sequence[Change]:
        lookup = _Lookup(transaction)
        await await_with_deadline(lookup.read_aliased_rows(), transaction.tool, transaction.context)
        return await lookup.find_earlier_result() or ()


class _Lookup:
    def __init__(self, transaction: Transaction) -> None:
        self.transaction = transaction
        self.tool, self.runtime, self.context = transaction.tool, transaction.runtime, transaction.context
        self.action, self.rows = transaction.action, transaction.rows
        self.aliased_keys = self._get_aliased_keys(self.action.alias_key)
        """Actions that the same call meant to another release."""
        self.unscoped_keys = self._get_aliased_keys(self.action.unscoped_alias_key)
        """The same, for releases that recorded no scope."""

    async def read_aliased_rows(self) -> None:
        """Make a second round trip only if a release with other types or defaults got the same call."""
        for claim in await get_claims(self.runtime).list_unaliased(self.tool.name):
            if self.action.may_match(claim.arguments):
                self.unscoped_keys.append(ActionKeys.from_digest(claim.action_digest, self.context.caller.id))
        candidates = (*self.aliased_keys, *self.unscoped_keys)
        await self.transaction.read_rows(key for keys in candidates for key in (keys.claim, keys.recent))

    async def find_earlier_result(self) -> Result | None:
        """Return a replay, or None if the call may proceed. Raises the error that a duplicate gets."""
        action = self.action
        same_scope = [action.keys, *self.aliased_keys]
        unknown_scope = [*action.undeclared_keys, *self.unscoped_keys]
        # For a scoped call, rows without a scope may be any tenant's: they block it, and show nothing.
        if self.context.scope is None:
            same_scope, unknown_scope = same_scope + unknown_scope, []

        # The caller's own finished write comes before somebody else's later attempt at the same action.
        if action.keys.idempotency:
            if replay := self._check_idempotency_key(unknown_scope):
                return replay
        else:
            self._check_recent(same_scope, is_same_scope=True)
            self._check_recent(unknown_scope, is_same_scope=False)

        for keys in (*same_scope, *unknown_scope):
            if row := self.rows.get(keys.claim):
                return await self._handle_claim(get_claims(self.runtime).decode(row), keys in same_scope)
        keyed = self._get_completion(action.keys.idempotency)
        if keyed.arguments_digest and keyed.done_at is None:
            # Its claim ended between the reads of the two rows, or is stored under an older `same_action`.
            raise ConcurrentUpdateError
        return None

    def _get_aliased_keys(self, alias_key: str | None) -> list[ActionKeys]:
        digests = get_alias_actions(self.rows.get(alias_key or ""))
        return [
            ActionKeys.from_digest(each, self.context.caller.id)
            for each in digests
            if each != self.action.keys.action_digest
        ]

    def _get_completion(self, key: str | None) -> Completion:
        return Completion.from_row(self.rows.get(key or ""))

    def _is_within(self, completion: Completion, window_seconds: float) -> bool:
        return completion.is_within(window_seconds, self.runtime.clock(), self.runtime.clock_id)

    def _may_see(self, record: Completion | Claim) -> bool:
        """Several people share a key or an app identity, so there only the identical call is its author's."""
        if self.context.caller.is_person:
            return True
        return self.action.has_same_arguments(record.arguments_digest, record.call_digest)

    def _check_idempotency_key(self, unknown_scope: list[ActionKeys]) -> Result | None:
        window_seconds = max(REPLAY_SECONDS, self.tool.duplicate_window_seconds)
        keyed = self._get_completion(self.action.keys.idempotency)
        is_done = self._is_within(keyed, window_seconds)
        is_running = keyed.arguments_digest is not None and keyed.done_at is None
        if (is_done or is_running) and not self.action.has_same_arguments(
            keyed.arguments_digest, keyed.call_digest
        ):
            raise ToolError("IDEMPOTENCY_CONFLICT", "This Idempotency-Key was used with other arguments.")
        if is_done:
            self.context.record.served_from, self.context.record.task_id = "replay", keyed.task_id
            return self._replay(keyed)
        if unknown_scope:
            keyed = self._get_completion(unknown_scope[0].idempotency)
            is_same_call = self.action.has_same_arguments(keyed.arguments_digest, keyed.call_digest)
            if is_same_call and self._is_within(keyed, window_seconds):
                raise self._build_duplicate_error(keyed, _NO_REPLAY, is_visible=False)
        return None

    def _check_recent(self, actions: list[ActionKeys], *, is_same_scope: bool) -> None:
        window_seconds = self.tool.duplicate_window_seconds
        for keys in actions:
            recent = self._get_completion(keys.recent)
            if recent.done_at is None or not self._is_within(recent, window_seconds):
                continue
            link = self.runtime.settings.build_approval_url(f"repeats/{recent.repeat_id}")
            window_end = format_timestamp(recent.done_at + window_seconds)
            advice = (
                f"To repeat it on purpose before {window_end}, the application "
                "must send a new Idempotency-Key header, or a person must allow it at details.repeat_url or "
                "with `toolcrib outcomes allow-repeat` and details.repeat_id."
            )
            error = self._build_duplicate_error(
                recent, advice, is_visible=is_same_scope and self._may_see(recent)
            )
            error.details |= {"repeat_id": recent.repeat_id, "repeat_url": link}
            raise error

    async def _handle_claim(self, claim: Claim, is_same_scope: bool) -> Result:
        context = self.context
        is_own = is_same_scope and claim.requester.id == context.caller.id and self._may_see(claim)
        task_id = claim.id if claim.task and is_own else None
        if not claim.is_unknown(self.runtime.clock()):
            has_same_key = claim.idempotency_key and claim.idempotency_key == self.action.keys.idempotency
            if task_id and has_same_key and self.tool.background:
                context.record.served_from, context.record.task_id = "replay", task_id
                return _replay_receipt(task_id)
            raise _attach_task_id(task_id, build_in_progress_error())
        if await outcomes.reconcile(self.tool, self.runtime, claim, context.deadline):
            raise ConcurrentUpdateError
        raise _attach_task_id(task_id, outcomes.build_unknown_error(claim if is_own else None))

    def _replay(self, completion: Completion) -> Result:
        tool = self.tool
        if tool.background and completion.task_id:
            return _replay_receipt(completion.task_id)
        if completion.error:
            raise build_executed_error(ToolError(completion.error["code"], completion.error["message"]))
        # A client would throw on a result that the tool's present schema does not allow.
        if tool.background or completion.blocks is None or completion.output_digest != tool.output_digest:
            raise self._build_duplicate_error(completion, _NO_REPLAY, is_visible=True)
        if tool.returns_secrets:
            message = f"This was already done, so nothing ran now. {outcomes.SECRET_PLACEHOLDER}"
            raise ToolError("DUPLICATE_CALL", message, details={"executed": True})
        assert completion.done_at is not None
        note = (
            f"This is a replay of the call made at {format_timestamp(completion.done_at)}. Nothing ran again."
        )
        return Result([*completion.blocks, build_text_block(note)], completion.structured)

    def _build_duplicate_error(self, completion: Completion, advice: str, *, is_visible: bool) -> ToolError:
        assert completion.done_at is not None
        details: dict[str, Any] = {"first_call_at": format_timestamp(completion.done_at)}
        # Middleware that filters results would not recognise one inside an error.
        if is_visible and completion.blocks is not None and not self.runtime.middleware:
            # Only the text of untrusted content has its tags and its warning.
            if completion.structured and not self.tool.untrusted:
                details["first_result"] = decode_json(completion.structured.encode())
            else:
                details["first_result"] = "\n".join(
                    each["text"] for each in completion.blocks if each["type"] == "text"
                )
        message = (
            f"Nothing ran now, because the same action ran at {details['first_call_at']}. "
            f"The state may have changed since then. {advice}"
        )
        error = ToolError("DUPLICATE_CALL", message, details=details)
        return _attach_task_id(completion.task_id if is_visible else None, error)


def _replay_receipt(task_id: str) -> Result:
    receipt = build_task_receipt(task_id)
    note = build_text_block("This is a replay of an earlier call. No second task was made.")
    return Result([*receipt.content, note], receipt.structured_json)


def _attach_task_id(task_id: str | None, error: ToolError) -> ToolError:
    if task_id:
        error.details["task_id"] = task_id
        error.hint, error.retryable = "Do not submit it again. Call get_task with details.task_id.", False
    return error
