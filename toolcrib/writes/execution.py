"""Run a write at most once: claim the action, run it, and record how it ended."""

import asyncio
import json
import logging
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import suppress
from time import monotonic
from typing import Any

from msgspec.structs import replace

from toolcrib.content import Result
from toolcrib.context import CallContext, CallNext, Middleware
from toolcrib.definitions.model import Tool
from toolcrib.errors import ToolError
from toolcrib.middleware.deadline import build_timeout_error
from toolcrib.middleware.errors import build_executed_error, to_client_error
from toolcrib.middleware.runtime import Runtime
from toolcrib.storage.keys import generate_id
from toolcrib.storage.store import Change, ConflictError, RowTooLargeError, StoreError
from toolcrib.text import find_similar
from toolcrib.writes import outcomes
from toolcrib.writes.claims import SETTLE_ROLE, Claim, Claims, get_claims, merge_alias_actions
from toolcrib.writes.stored_arguments import (
    MAX_STORED_BYTES,
    encode_reconcile_arguments,
    is_within_size_limit,
)
from toolcrib.writes.transaction import ConcurrentUpdateError, Precondition, Transaction, run_transaction

log = logging.getLogger("toolcrib")

_NO_EFFECT_CODES = {"INVALID_ARGUMENT", "NOT_FOUND", "FORBIDDEN", "PRECONDITION_FAILED"}
_RETRY_DELAYS_SECONDS = (0.2, 1, 3, 10, *[30] * 20)
_RELEASE_WAIT_SECONDS = 1


def build_claiming(tool: Tool, runtime: Runtime, preconditions: Sequence[Precondition]) -> Middleware:
    async def claim_and_run(context: CallContext, call_next: CallNext) -> Result:
        async def commit(transaction: Transaction) -> Result:
            execution = Execution(tool, runtime, context, build_claim(transaction))

            async def take_and_run() -> Result:
                await execution.take_claim(transaction)
                return await execution.run(call_next)

            return await execution.wait_until_deadline(take_and_run())

        return await run_transaction(tool, runtime, context, preconditions, commit)

    return claim_and_run


def get_lease_seconds(tool: Tool, runtime: Runtime) -> float:
    return max(runtime.settings.lease_seconds, tool.timeout)


def build_claim(transaction: Transaction) -> Claim:
    """Build the claim of an attempt whose lease starts now."""
    tool, runtime, context = transaction.tool, transaction.runtime, transaction.context
    action = transaction.action
    now = runtime.clock()
    lease = get_lease_seconds(tool, runtime)
    context.effects.lease_end = monotonic() + lease
    stored = encode_reconcile_arguments(tool, context, runtime.settings)
    shown_arguments = None
    if _fits_one_row(action.redacted_arguments, stored.data or stored.ciphertext):
        shown_arguments = action.redacted_arguments
    return Claim(
        id=generate_id(now),
        key=action.keys.claim,
        tool=tool.name,
        caller=context.caller.as_json(),
        arguments=shown_arguments,
        raw_arguments=stored.data,
        encrypted_arguments=stored.ciphertext,
        reconcile_digest=stored.values_digest,
        arguments_digest=action.arguments_digests[0],
        recent_key=action.keys.recent,
        idempotency_key=action.keys.idempotency,
        approval_id=context.record.approval_id,
        settle_role=tool.approval.role if tool.approval else SETTLE_ROLE,
        correlation_id=context.correlation_id,
        release=runtime.settings.release,
        started_at=now,
        deadline_at=now + context.seconds_left,
        lease_end_at=now + lease,
        lease_seconds_left=lease,
        clock_id=runtime.clock_id,
        call_digest=action.call_digests[0],
        scope=context.scope.values if context.scope else None,
        scope_digest=context.scope.digest if context.scope else None,
        alias_key=action.alias_key,
        alias_actions=merge_alias_actions(action.keys.action_digest, transaction.rows.get(action.alias_key)),
        duplicate_window=tool.duplicate_window_seconds,
    )


def _fits_one_row(shown_arguments: object, reconcile_arguments: object) -> bool:
    if not is_within_size_limit(shown_arguments):
        return False
    if reconcile_arguments is None:
        return True
    text = json.dumps([shown_arguments, reconcile_arguments], ensure_ascii=False)
    return len(text.encode(errors="backslashreplace")) <= MAX_STORED_BYTES


class Execution:
    """One attempt, from its claim to its recorded end. `claims` replaces the server's repository."""

    def __init__(
        self, tool: Tool, runtime: Runtime, context: CallContext, claim: Claim, claims: Claims | None = None
    ) -> None:
        self._tool = tool
        self._runtime = runtime
        self._context = context
        self._claim = claim
        self._claims = claims or get_claims(runtime)
        self._spawn = runtime.background_tasks.spawn
        self._is_claimed = False
        self._renewal_timer: asyncio.TimerHandle | None = None

    async def wait_until_deadline(self, attempt: Coroutine[Any, Any, Result]) -> Result:
        """Run `attempt` in its own task, so that neither the deadline nor a disconnect can cancel it."""
        effects = self._context.effects
        task = effects.detached_task = self._spawn(attempt)
        await asyncio.wait([task], timeout=max(self._context.seconds_left, 0))
        if task.done():
            return task.result()
        timeout_error = build_timeout_error(self._tool)
        if effects.try_abandon():
            if self._is_claimed:  # It is waiting for a thread or a provider, possibly for ever.
                task.cancel()
                await asyncio.wait([self._spawn(self._release(timeout_error))], timeout=_RELEASE_WAIT_SECONDS)
            raise timeout_error
        if effects.has_returned:
            raise build_executed_error(ToolError("UNAVAILABLE", "The result could not be saved in time."))
        self._spawn(self._escalate())
        raise outcomes.build_unknown_error(self._claim, timeout_error)

    async def take_claim(self, transaction: Transaction, additional_changes: Sequence[Change] = ()) -> None:
        """Commit the claim with the changes of the preconditions. Raises ConcurrentUpdateError."""
        keys, rows = transaction.action.keys, transaction.rows
        changes = [*transaction.changes, *additional_changes]
        try:
            self._claim = await self._claims.acquire(self._claim, keys, rows, changes)
        except ConflictError:
            raise ConcurrentUpdateError from None
        except StoreError:
            self._spawn(self._retry_in_background(lambda: self._claims.abandon(self._claim, rows)))
            raise

    async def run(self, call_next: CallNext) -> Result:
        """Run the rest of the chain under the claim, and record how it ended."""
        self._is_claimed = True
        context = replace(self._context, attempt=outcomes.build_attempt(self._claim))
        context.record.attempt_id = self._claim.id
        self._schedule_renewal()
        try:
            try:
                result = await call_next(context)
            finally:
                self._cancel_renewal()
        except Exception as exception:
            error = to_client_error(self._tool, exception, context)
            raise await self._record_failure(
                error, is_deliberate=isinstance(exception, ToolError) and error.code != "INTERNAL"
            ) from None
        stored_result = outcomes.encode_result(self._tool, result)
        try:
            is_saved = await self._record(lambda: self._claims.finish(self._claim, stored_result))
        except RowTooLargeError:
            error = ToolError("RESULT_TOO_LARGE", "The result is too large to keep.")
            raise await self._record_failure(error) from None
        if not is_saved:
            raise build_executed_error(ToolError("UNAVAILABLE", "The result could not be saved."))
        return result

    async def _release(self, error: ToolError) -> None:
        """Record that nothing happened, because of `error`."""
        await self._record(lambda: outcomes.release_claim(self._runtime, self._claim, error))

    async def _escalate(self, cause: ToolError | None = None) -> None:
        await self._record(lambda: outcomes.escalate(self._runtime, self._claim, cause))

    def _schedule_renewal(self) -> None:
        # A timer, not a sleeping task, which shutdown would wait for.
        delay_seconds = get_lease_seconds(self._tool, self._runtime) / 3
        self._renewal_timer = asyncio.get_running_loop().call_later(
            delay_seconds, lambda: self._spawn(self._renew_lease())
        )

    def _cancel_renewal(self) -> None:
        if self._renewal_timer:
            self._renewal_timer.cancel()
        self._renewal_timer = None

    async def _renew_lease(self) -> None:
        """While the function runs in a live process, nobody may settle it as not having happened."""
        with suppress(StoreError):  # The next renewal still precedes the end of the lease.
            if not await self._claims.renew(self._claim, get_lease_seconds(self._tool, self._runtime)):
                return
        if self._renewal_timer:
            self._schedule_renewal()

    async def _record_failure(self, error: ToolError, *, is_deliberate: bool = False) -> ToolError:
        """Finish, release or escalate the claim, and return the error for the client."""
        effects = self._context.effects
        effects.close()
        if effects.has_returned:
            await self._record(lambda: outcomes.record_failed_result(self._runtime, self._claim, error))
            return build_executed_error(error)
        is_rejection = (error.no_effect or error.code in _NO_EFFECT_CODES) and not effects.may_have_written
        if is_rejection or not effects.has_started:
            await self._release(error)
            return error
        if is_deliberate and not effects.may_have_written:
            self._log_missing_no_effect(error)
        await self._escalate(error)
        return outcomes.build_unknown_error(self._claim, error)

    def _log_missing_no_effect(self, error: ToolError) -> None:
        similar = find_similar(error.code, _NO_EFFECT_CODES)
        log.warning(
            "%s raised %s, so its outcome is unknown and the action is blocked. If nothing had been changed, "
            "raise it with no_effect=True.%s correlation_id=%s",
            self._tool,
            error.code,
            f" Did you mean ErrorCode.{similar[0]}?" if similar else "",
            self._context.correlation_id,
        )

    async def _record(self, change: Callable[[], Awaitable[object]]) -> bool:
        """Change the claim now and return True or, failing that, as soon as the store responds again."""
        try:
            await change()
        except StoreError as error:
            log.error("Attempt %s of %s could not be recorded: %s", self._claim.id, self._tool.name, error)
            self._spawn(self._retry_in_background(change))
            return False
        return True

    async def _retry_in_background(self, change: Callable[[], Awaitable[object]]) -> None:
        """If every retry fails, the claim remains and becomes an unknown outcome, which is safe."""
        for delay_seconds in _RETRY_DELAYS_SECONDS:
            await asyncio.sleep(delay_seconds)
            with suppress(StoreError):
                await change()
                return
