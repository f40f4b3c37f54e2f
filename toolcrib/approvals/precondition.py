"""The precondition that needs an unused approval of exactly this call, and asks for one if there is none."""

import logging
from collections.abc import Sequence
from typing import Any

from toolcrib.approvals.requests import PENDING_SECONDS, ApprovalRequest, Approvals
from toolcrib.errors import ToolError
from toolcrib.middleware.runtime import Runtime
from toolcrib.storage.encryption import EncryptionKeyError, load_cipher
from toolcrib.storage.keys import PARTITION, generate_id
from toolcrib.storage.store import (
    MAX_ROW_BYTES,
    Change,
    ConflictError,
    Put,
    Row,
    RowTooLargeError,
    get_unexpired_data,
    get_version,
    read_one,
)
from toolcrib.text import format_timestamp
from toolcrib.writes import escalations
from toolcrib.writes.action import Action
from toolcrib.writes.stored_arguments import MAX_STORED_CHARACTERS, is_within_size_limit
from toolcrib.writes.transaction import ConcurrentUpdateError, Precondition, Transaction

log = logging.getLogger("toolcrib")


class ApprovalPrecondition(Precondition):
    async def list_keys(self, transaction: Transaction) -> list[str]:
        action = transaction.action
        return [keys.approval for keys in (action.keys, *action.undeclared_keys)]

    async def check(self, transaction: Transaction) -> Sequence[Change]:
        runtime, context, action = transaction.runtime, transaction.context, transaction.action
        row = _find_open_row(transaction)
        request = ApprovalRequest.from_row(row) if row else await _open_request(transaction)
        context.record.approval_id, context.record.approval_state = request.id, request.state
        is_identical = _is_identical(request, action)
        if not (is_identical or context.caller.is_person):
            raise _build_shared_identity_error(request)
        if row is None or request.state != "approved" or not is_identical:
            raise _build_rejection(request, action, runtime.settings.build_approval_url(request.id))
        return Approvals.build_consume_changes(row)


def _is_identical(request: ApprovalRequest, action: Action) -> bool:
    """One instant in two time zones is one action, but the function can tell them apart."""
    has_same_offsets = request.shown_digest in (None, *action.shown_digests)
    return request.arguments_digest in action.arguments_digests and has_same_offsets


def _find_open_row(transaction: Transaction) -> Row | None:
    tool, context, action = transaction.tool, transaction.context, transaction.action
    now = transaction.runtime.clock()
    # The approver of a request without a scope did not see where the call would run.
    candidates = [action.keys] if context.scope else [action.keys, *action.undeclared_keys]
    for keys in candidates:
        row = transaction.rows.get(keys.approval)
        if (
            row
            and get_unexpired_data(row, now)
            and ApprovalRequest.from_row(row).contract in tool.contract_digests
        ):
            return row
    return None


async def _open_request(transaction: Transaction) -> ApprovalRequest:
    tool, runtime, context = transaction.tool, transaction.runtime, transaction.context
    action = transaction.action
    assert tool.approval is not None
    if not is_within_size_limit(action.shown_arguments):
        raise _build_too_long_error(f"over {MAX_STORED_CHARACTERS:,} characters")
    if tool.effect == "write":
        # The approval may be missing because a duplicate has just consumed it. Asking again would
        # invite a second execution, so read its rows again, in the order in which it writes them.
        for key in (action.keys.claim, action.keys.completion):
            if get_version(await read_one(runtime.store, PARTITION, key)) != get_version(
                transaction.rows.get(key)
            ):
                raise ConcurrentUpdateError
    now = runtime.clock()
    redacted_arguments = action.redacted_arguments
    request = ApprovalRequest(
        id=generate_id(now),
        tool=tool.name,
        description=tool.description,
        contract=tool.contract_digest,
        role=tool.approval.role,
        caller=context.caller.as_json(),
        redacted_arguments=redacted_arguments,
        encrypted_arguments=_encrypt_redacted_values(runtime, action.shown_arguments, redacted_arguments),
        arguments_digest=action.arguments_digests[0],
        shown_digest=action.shown_digests[0],
        key=action.keys.approval,
        scope=context.scope.values if context.scope else None,
        created_at=now,
        expires_at=now + PENDING_SECONDS,
    )
    alerts = [_build_escalation(runtime, request, context.correlation_id)]
    try:
        await Approvals(runtime.store, runtime.clock, runtime.settings).create(
            request, transaction.rows.get(action.keys.approval), alerts
        )
    except ConflictError:
        raise ConcurrentUpdateError from None
    except RowTooLargeError:
        raise _build_too_long_error(f"over {MAX_ROW_BYTES:,} bytes once encrypted") from None
    escalations.send_in_background(runtime, alerts)
    log.info("Approval %s for %s requested. correlation_id=%s", request.id, tool.name, context.correlation_id)
    return request


def _build_escalation(runtime: Runtime, request: ApprovalRequest, correlation_id: str) -> Put:
    return escalations.build_escalation(
        runtime,
        "approval_requested",
        request,
        summary=f"A call to {request.tool} waits for a person with the role {request.role} to approve it.",
        link=runtime.settings.build_approval_url(request.id),
        correlation_id=correlation_id,
        approval_id=request.id,
    )


def _encrypt_redacted_values(runtime: Runtime, exact: dict[str, Any], redacted: dict[str, Any]) -> str | None:
    """The approver must see all that will run, yet no credential may be stored as plain text."""
    changed = {name: value for name, value in exact.items() if redacted.get(name) != value}
    if not changed:
        return None
    try:
        return load_cipher(runtime.settings).encrypt(changed)
    except EncryptionKeyError as error:
        message = f"{min(changed)!r} looks like a credential, so its request must be encrypted. {error}"
        log.error("%s", message)
        hint = "Nothing ran. Tell the user that an operator must set the key."
        raise ToolError("INTERNAL", message, hint=hint) from None


def _build_too_long_error(size: str) -> ToolError:
    message = f"The arguments are too long for a person to approve: {size}."
    return ToolError("INVALID_ARGUMENT", message, hint="Split the work into smaller calls.")


def _build_shared_identity_error(request: ApprovalRequest) -> ToolError:
    """The request may be that of another person with the same key or app identity, so none of it is shown."""
    if request.state == "denied":
        return ToolError("APPROVAL_DENIED", "A person denied this action, as requested with other arguments.")
    return ToolError(
        "APPROVAL_REQUIRED",
        "Nothing has run. This action already has an approval request, with other arguments.",
        hint="If you made that request, send exactly its arguments. Otherwise wait until it ends.",
        retryable=False,
        details={"expires_at": format_timestamp(request.expires_at)},
    )


def _build_rejection(request: ApprovalRequest, action: Action, link: str) -> ToolError:
    details: dict[str, Any] = {"approval_id": request.id}
    if request.state == "denied":
        reason = f" Their note: {request.note}" if request.note else ""
        return ToolError("APPROVAL_DENIED", f"A person denied this call.{reason}", details=details)
    details |= {"approval_url": link, "expires_at": format_timestamp(request.expires_at)}
    if request.state == "approved":
        return ToolError(
            "APPROVAL_REQUIRED",
            "This action was approved with other arguments. Nothing has run.",
            hint="Repeat the call with exactly details.approved_arguments. For a masked value, send yours.",
            retryable=False,
            details=details | {"approved_arguments": request.arguments},
        )
    arguments = "the same arguments"
    if not _is_identical(request, action):
        arguments = "exactly details.requested_arguments"
        details["requested_arguments"] = request.arguments
    return ToolError(
        "APPROVAL_REQUIRED",
        f"Nothing has run yet. A person with the role {request.role} must approve this call: {link}",
        hint=f"Give the user the link. Once it is approved, repeat the call with {arguments}.",
        details=details,
    )
