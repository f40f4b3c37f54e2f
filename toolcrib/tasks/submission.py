"""End a background tool's call: save a task, in one transaction with its claim and approval, and queue it."""

import asyncio
import logging
from collections.abc import Sequence
from dataclasses import replace

from toolcrib.concurrency import await_task
from toolcrib.content import Result
from toolcrib.context import CallContext, CallNext
from toolcrib.definitions.listing import build_task_receipt
from toolcrib.definitions.model import Tool
from toolcrib.errors import ToolError
from toolcrib.middleware.runtime import Runtime
from toolcrib.schema.canonical import compute_digest
from toolcrib.storage import get_queue_name
from toolcrib.storage.encryption import EncryptionKeyError, load_cipher
from toolcrib.storage.keys import generate_id
from toolcrib.storage.store import ConflictError, StoreError
from toolcrib.tasks.repository import Task, Tasks
from toolcrib.telemetry.tracing import get_trace_headers
from toolcrib.writes.action import digest_each_argument
from toolcrib.writes.execution import Execution, build_claim
from toolcrib.writes.stored_arguments import (
    MAX_STORED_BYTES,
    MAX_STORED_CHARACTERS,
    StoredArguments,
    contains_secret,
    is_within_size_limit,
)
from toolcrib.writes.transaction import ConcurrentUpdateError, Precondition, Transaction, run_transaction

log = logging.getLogger("toolcrib")

RESEND_AFTER_SECONDS = 120
_ENQUEUE_WAIT_SECONDS = 1


def build_submission_handler(tool: Tool, runtime: Runtime, preconditions: Sequence[Precondition]) -> CallNext:
    async def submit(context: CallContext) -> Result:
        # Before the preconditions, so that nobody is asked to approve what could not be saved.
        arguments = _encode_arguments(tool, runtime, context)

        async def commit(transaction: Transaction) -> Result:
            # In a task of its own, so that a client that disconnects cannot stop it halfway.
            return await await_task(runtime.background_tasks.spawn(_save_and_enqueue(transaction, arguments)))

        return await run_transaction(tool, runtime, context, preconditions, commit)

    return submit


async def enqueue_task(runtime: Runtime, task: Task) -> bool:
    try:
        await runtime.queues.send(task.queue, task.id)
    except StoreError as error:
        log.warning("Task %s could not be queued, so the timer will do that: %s", task.id, error)
        return False
    return True


def build_contract_digests(tool: Tool) -> list[str]:
    """Return the digest that a new task is stored with, then the older forms that a task may have.

    An approval holds only for the exact contract. Any other task survives all but a change of safeguards.
    """
    if tool.approval:
        return tool.contract_digests
    return [compute_digest(controls) for controls in tool.binding_controls]


def _encode_arguments(tool: Tool, runtime: Runtime, context: CallContext) -> StoredArguments:
    """If any argument is a secret, all of them are encrypted."""
    data = tool.parameters.to_stored_arguments(context.raw_arguments)
    if not is_within_size_limit(data):
        raise _build_size_error(f"over {MAX_STORED_CHARACTERS:,} characters of JSON")
    if not contains_secret(tool.parameters, data, context.arguments):
        return StoredArguments(data)
    try:
        ciphertext = load_cipher(runtime.settings).encrypt(data)
    except EncryptionKeyError as error:
        message = f"The arguments of {tool.name} hold a secret, so its task must be encrypted. {error}"
        log.error("%s", message)
        hint = "Nothing ran. Tell the user that an operator must set the key."
        raise ToolError("INTERNAL", message, hint=hint) from None
    if len(ciphertext) > MAX_STORED_BYTES:
        raise _build_size_error(f"over {MAX_STORED_BYTES:,} bytes once encrypted")
    return StoredArguments(ciphertext=ciphertext)


async def _save_and_enqueue(transaction: Transaction, arguments: StoredArguments) -> Result:
    tool, runtime, record = transaction.tool, transaction.runtime, transaction.context.record
    task = _build_task(transaction, arguments)
    try:
        await _save_task(transaction, task)
    except StoreError as error:
        if tool.effect == "read":
            raise
        log.error("Task %s of %s may or may not have been saved: %s", task.id, tool.name, error)
        record.task_id = task.id
        raise _build_unknown_submission_error(task.id) from None
    record.task_id = task.id
    enqueuing = runtime.background_tasks.spawn(enqueue_task(runtime, task))
    await asyncio.wait([enqueuing], timeout=_ENQUEUE_WAIT_SECONDS)
    return build_task_receipt(task.id)


async def _save_task(transaction: Transaction, task: Task) -> None:
    if task.claim_key:
        claim = replace(build_claim(transaction), id=task.id, task="queued")
        execution = Execution(transaction.tool, transaction.runtime, transaction.context, claim)
        await execution.take_claim(transaction, [task.build_put()])
        return
    try:
        await Tasks(transaction.runtime.store).create(task, transaction.changes)
    except ConflictError:
        raise ConcurrentUpdateError from None


def _build_task(transaction: Transaction, arguments: StoredArguments) -> Task:
    tool, runtime, context = transaction.tool, transaction.runtime, transaction.context
    now = runtime.clock()
    argument_digests = None
    if tool.effect == "write" or tool.approval:
        argument_digests = digest_each_argument(tool, transaction.action)
    return Task(
        id=generate_id(now),
        tool=tool.name,
        contract_digest=build_contract_digests(tool)[0],
        scope=context.scope.values if context.scope else None,
        scope_digest=context.scope.digest if context.scope else None,
        argument_digests=argument_digests,
        caller=context.caller.as_json(),
        raw_arguments=arguments.data or {},
        is_encrypted=arguments.ciphertext is not None,
        encrypted_arguments=arguments.ciphertext,
        trace=get_trace_headers(),
        approval_id=context.record.approval_id,
        approval_state=context.record.approval_state,
        correlation_id=context.correlation_id,
        claim_key=transaction.action.keys.claim if tool.effect == "write" else None,
        queue=get_queue_name(runtime.settings, "tasks"),
        submitted_at=now,
        resend_at=now + RESEND_AFTER_SECONDS,
    )


def _build_size_error(size: str) -> ToolError:
    message = f"The arguments are too long for a task: {size}."
    return ToolError("INVALID_ARGUMENT", message, hint="Split the work into smaller calls.")


def _build_unknown_submission_error(task_id: str) -> ToolError:
    """If the commit was applied, the timer will queue the task, so "nothing ran" would be untrue."""
    return ToolError(
        "OUTCOME_UNKNOWN",
        "The store stopped answering while the task was being saved. If it was saved, it may still run.",
        hint="In a minute, call get_task with details.task_id. If there is no such task, repeat this call.",
        details={"task_id": task_id},
    )
