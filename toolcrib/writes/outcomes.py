"""Writes that did not end cleanly: what the agent is told, who is alerted, and the `reconcile` hook."""

import logging
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from msgspec.structs import replace

from toolcrib.content import Result, build_text_block
from toolcrib.context import Attempt
from toolcrib.definitions.model import Tool
from toolcrib.definitions.options import Outcome
from toolcrib.errors import ToolError
from toolcrib.middleware.deadline import await_with_deadline
from toolcrib.middleware.function import build_result
from toolcrib.middleware.invocation import run_hook
from toolcrib.middleware.runtime import Runtime
from toolcrib.middleware.scope import restore_scope
from toolcrib.storage.store import RowTooLargeError
from toolcrib.writes import escalations
from toolcrib.writes.claims import Claim, SettleError, get_claims
from toolcrib.writes.stored_arguments import decode_reconcile_arguments

log = logging.getLogger("toolcrib")

SECRET_PLACEHOLDER = "The result held a secret, so it was not kept."


def build_unknown_error(claim: Claim | None, cause: ToolError | None = None) -> ToolError:
    """`claim` is None if the attempt is another caller's, whose id must not be shown."""
    details: dict[str, Any] = {"attempt_id": claim.id} if claim else {}
    if cause:
        details["cause"] = {"error": cause.code, "message": cause.message}
    message = "This action may or may not have taken effect. It is blocked until that is settled."
    return ToolError("OUTCOME_UNKNOWN", message, details=details)


def encode_result(tool: Tool, result: Result) -> dict[str, Any]:
    """Return `result` as a completion or a task stores it."""
    if tool.returns_secrets:
        result = Result([build_text_block(SECRET_PLACEHOLDER)])
    return {
        "blocks": result.content,
        "structured": result.structured_json,
        "output_digest": tool.output_digest,
    }


def build_attempt(claim: Claim) -> Attempt:
    return Attempt(claim.id, datetime.fromtimestamp(claim.started_at, UTC))


async def escalate(runtime: Runtime, claim: Claim, cause: ToolError | None = None) -> None:
    """Alert people to an unknown outcome. `cause` is given once the function has ended."""
    held = await get_claims(runtime).reload(claim)
    if held is None:
        return
    alerts = [] if held.escalated else [escalations.build_unknown_outcome(runtime, held)]
    if alerts:
        log.warning(
            "The outcome of %s is unknown; settle attempt %s. correlation_id=%s",
            held.tool,
            held.id,
            held.correlation_id,
        )
    if await get_claims(runtime).mark_escalated(held, cause, alerts):
        escalations.send_in_background(runtime, alerts)


async def record_failed_result(runtime: Runtime, claim: Claim, error: ToolError) -> None:
    """Record that it took effect although its result failed."""
    alerts = [escalations.build_write_failure(runtime, claim, error, executed=True)]
    stored_error = {"error": {"code": error.code, "message": error.message}}
    if await get_claims(runtime).finish(claim, stored_error, alerts):
        escalations.send_in_background(runtime, alerts)


async def release_claim(runtime: Runtime, claim: Claim, error: ToolError) -> None:
    """Record that nothing happened. A task's submitter may have left, so then people are told."""
    alerts = [escalations.build_write_failure(runtime, claim, error, executed=False)] if claim.task else []
    try:
        released = await get_claims(runtime).release(claim, error, alerts)
    except RowTooLargeError:
        released = await get_claims(runtime).release(
            claim, ToolError(error.code, "The error is too large."), alerts
        )
    if released:
        escalations.send_in_background(runtime, alerts)


async def reconcile(tool: Tool, runtime: Runtime, claim: Claim, deadline: float) -> bool:
    """Ask the tool's hook what happened, and settle the claim if it knows."""
    if tool.reconcile_hook is None:
        return False
    if tool.scope and claim.scope_digest is None:  # The hook could look in another tenant's data.
        return False
    context = replace(
        runtime.create_context(tool, claim.raw_arguments or {}, {}),
        caller=claim.requester,
        attempt=build_attempt(claim),
        deadline=deadline,
    )
    # Decided before the hook runs: finding nothing proves nothing if the attempt could still act afterwards.
    could_still_act = claim.may_still_run(runtime.clock())
    try:
        arguments = decode_reconcile_arguments(tool, claim, runtime.settings)
        if arguments is None:
            return False
        await await_with_deadline(runtime.start(), tool, context)
        context = replace(context, arguments=arguments)
        context = await restore_scope(tool, runtime, context, claim.scope, claim.scope_digest)
        outcome = await await_with_deadline(
            run_hook(tool.reconcile_hook, tool, runtime, context), tool, context
        )
        if not isinstance(outcome, Outcome | None):
            raise TypeError("reconcile must return Outcome.done(...), Outcome.not_done() or None.")
    except Exception:
        log.exception("The reconcile hook of %s failed on attempt %s.", tool, claim.id)
        return False
    if outcome is None or (could_still_act and not outcome.happened):
        return False

    stored_result = None
    if outcome.happened and outcome.result is not None:
        with suppress(ToolError):  # It happened even if the hook's result is unusable.
            result = await await_with_deadline(
                build_result(tool, runtime, outcome.result, context), tool, context
            )
            stored_result = encode_result(tool, result)
    claims = get_claims(runtime)
    with suppress(SettleError):  # Somebody else settled it first.
        try:
            await claims.settle(claim, happened=outcome.happened, by="reconcile", result=stored_result)
        except RowTooLargeError:
            await claims.settle(claim, happened=True, by="reconcile")
    return True
