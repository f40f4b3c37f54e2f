"""Run a queued task. Any message may arrive twice, and this process may die at any point.

A task that cannot start now gets a new, delayed message. Raising would use up the host's deliveries, which
by default follow one another at once.
"""

import asyncio
import json
import logging
import math
import secrets
from contextlib import suppress
from dataclasses import replace
from time import monotonic
from typing import Any

from msgspec import structs

from toolcrib.caller import Caller
from toolcrib.content import Result
from toolcrib.context import CallContext, CallNext, CallRecord
from toolcrib.definitions.model import Tool
from toolcrib.errors import ToolError
from toolcrib.middleware.admission import reject_if_disabled
from toolcrib.middleware.arguments import build_argument_validator
from toolcrib.middleware.deadline import get_invocation_seconds, get_max_timeout
from toolcrib.middleware.runtime import Runtime
from toolcrib.middleware.scope import restore_scope
from toolcrib.storage import get_queue_name, keys
from toolcrib.storage.encryption import EncryptionKeyError, load_cipher
from toolcrib.storage.queues import MESSAGE_TTL_SECONDS
from toolcrib.storage.records import Records
from toolcrib.storage.store import ConflictError, RowTooLargeError, Store, StoreError
from toolcrib.storage.transactions import ReadRetryingStore, retry_until
from toolcrib.tasks import recovery
from toolcrib.tasks.repository import Task, Tasks
from toolcrib.tasks.run_lock import RunLocks
from toolcrib.tasks.submission import build_contract_digests
from toolcrib.writes import outcomes
from toolcrib.writes.action import Action, digest_each_argument
from toolcrib.writes.claims import Claim, Claims, get_claims
from toolcrib.writes.execution import Execution, get_lease_seconds

log = logging.getLogger("toolcrib")

MAX_RUNS = 5
DEPLOYMENT_SECONDS = 15 * 60
"""How long a task waits for an instance on which its tool has the contract that it was submitted under."""
OUTAGE_MIN_WAIT_SECONDS = 0.5
OUTAGE_MAX_WAIT_SECONDS = 10
MAX_DELAY_SECONDS = 30
_MAX_CONFLICTS = 5


class _IncompatibleError(Exception):
    """This instance cannot run the task, but in a rolling deployment another may."""

    def __init__(self, reason: str, max_wait_seconds: float = math.inf) -> None:
        super().__init__(reason)
        self.max_wait_seconds = max_wait_seconds


async def handle_message(runtime: Runtime, task_id: str, message_id: str) -> None:
    """Handle one message. Raises StoreError if the task needs a new message and the queue is down."""
    if not keys.is_id(task_id):
        await handle_poison_message(runtime, task_id)
        return
    delivery = _Delivery(runtime, task_id, message_id)
    try:
        # At functionTimeout the host restarts the process, with every other invocation in it.
        async with asyncio.timeout(delivery.deadline - monotonic()):
            await delivery.process()
    except TimeoutError:
        log.warning("Task %s has not ended within functionTimeout, so the timer will take it over.", task_id)
    except Exception:
        delivery.run_locks.remove(delivery.run_id)
        raise
    delivery.run_locks.remove(delivery.run_id)


async def handle_poison_message(runtime: Runtime, task_id: str) -> None:
    """Queue the task again: failed deliveries say nothing about it. MAX_RUNS and the timer set the limits."""
    if not keys.is_id(task_id):
        log.error("Poison message dropped: it holds no task id.")
        return
    log.error("Poison message for task %s: every delivery failed, so it is queued again.", task_id)
    await _send_message(runtime, task_id, MAX_DELAY_SECONDS)


class _Delivery:
    """One invocation of the queue trigger."""

    def __init__(self, runtime: Runtime, task_id: str, message_id: str) -> None:
        self.runtime = runtime
        self.task_id = task_id
        self.message_id = message_id
        self.run_id = secrets.token_hex(8)
        self.run_locks = runtime.resources.get(RunLocks, lambda: RunLocks(runtime.settings))
        self.deadline = monotonic() + get_invocation_seconds(runtime.settings)
        self.function_deadline = monotonic() + get_max_timeout(runtime.settings)

    async def process(self) -> None:
        try:
            for _ in range(_MAX_CONFLICTS):
                with suppress(ConflictError):
                    await self._process_task()
                    return
            await _send_message(self.runtime, self.task_id, 1)
        except StoreError as error:
            log.warning("Task %s is delayed, because the store failed: %s", self.task_id, error)
            # A new invocation, so that the wait takes nothing from the tool's timeout.
            is_reachable = await self._wait_for_store()
            await _send_message(self.runtime, self.task_id, 0 if is_reachable else OUTAGE_MAX_WAIT_SECONDS)

    async def _wait_for_store(self) -> bool:
        deadline = min(monotonic() + OUTAGE_MAX_WAIT_SECONDS, self.function_deadline)
        await asyncio.sleep(OUTAGE_MIN_WAIT_SECONDS)
        try:
            await retry_until(deadline, lambda: Tasks(self.runtime.store).get(self.task_id))
        except StoreError:
            return False
        return True

    async def _process_task(self) -> None:
        runtime = self.runtime
        task = await Tasks(runtime.store).get(self.task_id)
        if task is None or (task.run_count and not await self._may_restart(task)):
            return
        if task.is_encrypted and task.encrypted_arguments is None:
            message = "The task's encrypted arguments were lost when an earlier release rewrote it."
            await recovery.fail_task(runtime, task, _build_resubmit_error(message))
            return
        try:
            await _start_lifespan(runtime)
            run = _TaskRun(runtime, task)
        except _IncompatibleError as error:
            await self._defer_task(task, error)
            return
        # Read before the start, while a failure of the store can still only delay the task.
        run.disabled_tools = await runtime.switches.read_disabled()
        started, claim = await self._start_task(run.tool, task, run.context)
        self.run_locks.remove(task.run_id)
        if claim:
            await self._run_write(run, claim)
        else:
            await self._run_repeatable(run, started)

    async def _may_restart(self, task: Task) -> bool:
        """A message also comes back when the host could not keep it hidden, so that proves no crash."""
        runtime = self.runtime
        has_lease_ended = task.has_lease_ended(runtime.clock(), runtime.clock_id)
        if not has_lease_ended and not self.run_locks.has_crashed(task.run_id):
            if self.message_id == task.message_id:  # The task's own message must outlive its worker.
                lease_seconds_left = task.lease_end_at - runtime.clock()
                await _send_message(
                    runtime, task.id, lease_seconds_left if lease_seconds_left > 0 else MAX_DELAY_SECONDS
                )
            return False
        if task.claim_key is None and task.run_count < MAX_RUNS:
            return True
        error = ToolError("INTERNAL", f"The task's worker was interrupted in each of {task.run_count} runs.")
        await recovery.fail_task(runtime, task, error)
        self.run_locks.remove(task.run_id)
        return False

    async def _defer_task(self, task: Task, error: _IncompatibleError) -> None:
        runtime, reason = self.runtime, str(error)
        waited_seconds = 0.0
        if task.waiting_reason == reason and task.waiting_since is not None:
            waited_seconds = runtime.clock() - task.waiting_since
        else:
            log.warning("Task %s waits for another instance. %s", task.id, reason)
            await Tasks(runtime.store).save(
                replace(task, waiting_reason=reason, waiting_since=runtime.clock())
            )
        if waited_seconds >= error.max_wait_seconds:
            await recovery.fail_task(runtime, task, _build_resubmit_error(reason))
        else:
            # A slow backoff, since most instances may be old ones and each delivery picks one at random.
            await _send_message(runtime, task.id, min(max(waited_seconds / 20, 1), MAX_DELAY_SECONDS))

    async def _start_task(self, tool: Tool, task: Task, context: CallContext) -> tuple[Task, Claim | None]:
        """Raises ConflictError if another worker, or the timer, came first."""
        runtime = self.runtime
        queued_claim = await _get_claim(runtime, task)
        if task.claim_key and queued_claim is None:
            raise ConflictError("The task has just ended.")
        now = runtime.clock()
        lease_end_at = now + get_lease_seconds(tool, runtime)
        started = replace(
            task,
            run_count=task.run_count + 1,
            run_id=self.run_id,
            message_id=self.message_id,
            lease_end_at=lease_end_at,
            lease_seconds=get_lease_seconds(tool, runtime),
            clock_id=runtime.clock_id,
            resend_at=lease_end_at,
            waiting_reason=None,
            waiting_since=None,
        )
        claim = None
        if queued_claim:
            context.effects.lease_end = monotonic() + get_lease_seconds(tool, runtime)
            deadline_at = now + min(tool.timeout, self.function_deadline - monotonic())
            claim = replace(queued_claim, task="started", started_at=now, deadline_at=deadline_at)
            claim = claim.with_lease(now, get_lease_seconds(tool, runtime), runtime.clock_id)
            # It never runs again, so its arguments can go.
            started = replace(started, raw_arguments={}, encrypted_arguments=None)
        self.run_locks.acquire(self.run_id)
        try:
            return await Tasks(runtime.store).start(started, claim)
        except StoreError:
            # The commit may have been applied, which would leave a write unknown although it never ran.
            await retry_until(self.deadline, lambda: self._restore_task(task, queued_claim))
            raise

    async def _restore_task(self, task: Task, claim: Claim | None = None) -> None:
        await Tasks(self.runtime.store).restore(task, self.run_id, claim, get_claims(self.runtime))

    async def _run_write(self, run: _TaskRun, claim: Claim) -> None:
        runtime = self.runtime
        store = ReadRetryingStore(runtime.store, self.deadline)
        context = run.start_clock(store, self.function_deadline)
        execution = Execution(
            run.tool, runtime, context, claim, Claims(store, runtime.clock, runtime.clock_id)
        )

        async def run_under_claim(_context: CallContext, call_next: CallNext) -> Result:
            return await execution.wait_until_deadline(execution.run(call_next))

        await runtime.build_task_chain(run.tool, run.admit, run_under_claim)(context)
        # Past its deadline too: the host may stop an instance once its invocations have returned.
        if context.effects.detached_task:
            await asyncio.wait([context.effects.detached_task])

    async def _run_repeatable(self, run: _TaskRun, task: Task) -> None:
        """Run a read or an idempotent write."""
        store = ReadRetryingStore(self.runtime.store, self.function_deadline)
        context = run.start_clock(store, self.function_deadline)
        result = await self.runtime.build_task_chain(run.tool, run.admit)(context)
        if (
            result.error_code in ("UNAVAILABLE", "TIMEOUT")
            and store.unanswered_count
            and task.run_count < MAX_RUNS
        ):
            # An idempotent write continues past its timeout, and the next run must not overlap it.
            if context.effects.detached_task:
                await asyncio.wait([context.effects.detached_task])
            interrupted = replace(task, lease_end_at=0, resend_at=0)
            await retry_until(self.deadline, lambda: self._restore_task(interrupted))
            raise StoreError(f"The store did not respond during run {task.run_count} of {run.tool.name}.")
        await retry_until(self.deadline, lambda: _record_result(self.runtime, run.tool, task, result))


class _TaskRun:
    """A task as a call of its tool. Building it raises _IncompatibleError if this instance cannot run it."""

    def __init__(self, runtime: Runtime, task: Task) -> None:
        tool = runtime.tools.get(task.tool)
        if tool is None:
            raise _IncompatibleError(f"The worker has no tool named {task.tool}.")
        changed = _IncompatibleError(
            f"{tool.name} has changed since the task was submitted.", DEPLOYMENT_SECONDS
        )
        if task.contract_digest not in build_contract_digests(tool):
            raise changed
        self._runtime, self._task, self.tool = runtime, task, tool
        self.disabled_tools: dict[str, dict[str, Any]] = {}
        self.context = self._build_context()
        self._validation_error: Exception | None = None
        try:
            # Only once, so that the values which are compared are those that run.
            validated = build_argument_validator(tool, runtime)(self.context)
        except Exception as error:
            if isinstance(error, ToolError) and error.code == "INVALID_ARGUMENT":
                raise changed from None
            self._validation_error = error  # The run reports any other failure of an author's validator.
            return
        if self._has_other_values(validated):
            raise changed
        self.context = validated

    def start_clock(self, store: Store, latest_deadline: float) -> CallContext:
        """Return the context of a run that starts now, and whose `Records` use `store`."""
        context = structs.replace(
            self.context, deadline=min(monotonic() + self.tool.timeout, latest_deadline)
        )
        context.provided_values[Records] = Records(store, self.tool.suite, context)
        return context

    async def admit(self, context: CallContext, call_next: CallNext) -> Result:
        """The caller was authorised at submission. The kill switch and the scope apply again."""
        tool, task = self.tool, self._task
        reject_if_disabled(tool, self.disabled_tools)
        if self._validation_error:
            raise self._validation_error
        # A task from before `scope=True` was declared has no stored values, so its providers decide.
        if task.contract_digest == build_contract_digests(tool)[0]:
            context = await restore_scope(tool, self._runtime, context, task.scope, task.scope_digest)
        return await call_next(context)

    def _build_context(self) -> CallContext:
        task = self._task
        arguments = task.raw_arguments
        if task.encrypted_arguments is not None:
            try:
                arguments = load_cipher(self._runtime.settings).decrypt(task.encrypted_arguments)
            except EncryptionKeyError as error:
                raise _IncompatibleError(str(error)) from None
        caller = Caller.from_json(task.caller)
        record = CallRecord(
            caller=caller, task_id=task.id, approval_id=task.approval_id, approval_state=task.approval_state
        )
        return structs.replace(
            self._runtime.create_context(self.tool, arguments, task.trace),
            caller=caller,
            correlation_id=task.correlation_id,
            is_background_run=True,
            record=record,
        )

    def _has_other_values(self, context: CallContext) -> bool:
        """Return whether a default or a validator now gives other values than were approved or claimed."""
        stored_digests = self._task.argument_digests
        if stored_digests is None:
            return False
        digests = digest_each_argument(
            self.tool, Action.from_call(self.tool, context, self._runtime.settings)
        )
        return any(digests.get(name, stored) != stored for name, stored in stored_digests.items())


async def _start_lifespan(runtime: Runtime) -> None:
    try:
        await runtime.start()
    except ToolError:
        raise _IncompatibleError("The app's lifespan failed to start.") from None


async def _get_claim(runtime: Runtime, task: Task) -> Claim | None:
    return await get_claims(runtime).get(task.claim_key, task.id) if task.claim_key else None


async def _record_result(runtime: Runtime, tool: Tool, task: Task, result: Result) -> None:
    try:
        if result.error:
            failure = json.loads(result.text)
            await Tasks(runtime.store).finish(task, runtime.clock(), failure=failure)
        else:
            await Tasks(runtime.store).finish(
                task, runtime.clock(), result=outcomes.encode_result(tool, result)
            )
    except RowTooLargeError:
        error = ToolError("RESULT_TOO_LARGE", "The result is too large to keep.")
        await recovery.fail_task(runtime, task, error)


async def _send_message(runtime: Runtime, task_id: str, delay_seconds: float) -> None:
    # Azure refuses a delay that is not shorter than the message's lifetime.
    delay = min(math.ceil(delay_seconds), MESSAGE_TTL_SECONDS // 2)
    await runtime.queues.send(get_queue_name(runtime.settings, "tasks"), task_id, delay=delay)


def _build_resubmit_error(message: str) -> ToolError:
    return ToolError("PRECONDITION_FAILED", message, hint="Call it again.")
