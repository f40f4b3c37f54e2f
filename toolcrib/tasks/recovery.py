"""Requeue tasks that are past `resend_at`, and fail those that have waited for `MAX_WAIT_SECONDS`."""

from contextlib import suppress
from dataclasses import replace

from toolcrib.errors import ToolError
from toolcrib.middleware.runtime import Runtime
from toolcrib.storage.store import ConflictError
from toolcrib.tasks import submission
from toolcrib.tasks.repository import Task, Tasks
from toolcrib.writes import outcomes
from toolcrib.writes.claims import get_claims

MAX_WAIT_SECONDS = 24 * 3600


async def requeue_tasks(runtime: Runtime) -> None:
    """Send another message for each task whose own may be lost. A worker ignores a duplicate."""
    async for task in Tasks(runtime.store).iter_open():
        now = runtime.clock()
        waited_seconds = now - task.submitted_at
        if now < task.resend_at or (task.run_count and task.claim_key):  # A started write's claim takes over.
            continue
        if waited_seconds >= MAX_WAIT_SECONDS:
            message = f"No worker took the task on within {MAX_WAIT_SECONDS // 3600} hours."
            if task.waiting_reason:
                message = f"{message} {task.waiting_reason}"
            await fail_task(runtime, task, ToolError("UNAVAILABLE", message))
        elif not await submission.enqueue_task(runtime, task):
            return
        else:
            # At growing intervals, so that a long backlog is not flooded with duplicates.
            delay_seconds = min(waited_seconds, MAX_WAIT_SECONDS - waited_seconds)
            with suppress(ConflictError):
                await Tasks(runtime.store).save(replace(task, resend_at=now + delay_seconds))


async def fail_task(runtime: Runtime, task: Task, error: ToolError) -> None:
    """Fail the task. A write that has started cannot simply fail: its outcome is unknown."""
    if task.claim_key is None:
        await Tasks(runtime.store).finish(
            task, runtime.clock(), failure=error.to_json_data(task.correlation_id)
        )
    elif claim := await get_claims(runtime).get(task.claim_key, task.id):
        if claim.task == "queued":
            await outcomes.release_claim(runtime, claim, error)
        else:
            await outcomes.escalate(runtime, claim)
