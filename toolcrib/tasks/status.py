"""The `get_task` tool. Listing it is part of start-up, so the repositories load on its first call."""

from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BaseModel, Field

from toolcrib.caller import Caller
from toolcrib.content import Result, build_text_block
from toolcrib.context import CallContext
from toolcrib.definitions.model import Tool
from toolcrib.errors import ToolError
from toolcrib.middleware.admission import is_authorized
from toolcrib.middleware.errors import build_executed_error
from toolcrib.middleware.runtime import Runtime
from toolcrib.schema.exact_json import decode_json

if TYPE_CHECKING:
    from toolcrib.tasks.repository import Task
    from toolcrib.writes.completions import TaskResult

TaskId = Annotated[str, Field(max_length=64, description="The task_id that a background tool answered with.")]
State = Literal["queued", "running", "succeeded", "failed", "unknown"]

_NEXT_STEPS: dict[State, str] = {
    "queued": "Call get_task again in a few seconds. Do not submit it again.",
    "running": "Call get_task again in a few seconds. Do not submit it again.",
    "succeeded": "The task is done.",
    "failed": "Read the error and its hint.",
    "unknown": "Tell the user that a person must check. get_task shows the outcome once it is settled.",
}


class TaskProgress(BaseModel):
    done: float
    total: float | None
    message: str


class TaskStatus(BaseModel):
    task_id: str
    tool: str
    state: State = Field(description="unknown: a write that may or may not have taken effect.")
    next_step: str
    progress: TaskProgress | None = None
    result: dict[str, Any] | None = Field(None, description="The tool's structured result, once it has one.")
    error: dict[str, Any] | None = Field(None, description="The structured error, if failed or unknown.")
    settled_by: str | None = Field(None, description="Who found out how an unknown outcome had ended.")


def build_status_tool() -> Tool:
    # Built in, because a stored result was screened and limited by its own tool's rules. It must come back
    # unchanged, with its images and delimiters.
    return Tool(
        function=get_task, name="get_task", suite="toolcrib", effect="read", builtin_output_type=TaskStatus
    )


async def get_task(task_id: TaskId, context: CallContext, runtime: Runtime) -> Result:
    """Return the state and progress of a background task that you started and, once it ends, its result."""
    from toolcrib.storage import keys
    from toolcrib.tasks.repository import Tasks
    from toolcrib.writes.completions import TASK_RETENTION_SECONDS, TaskResult

    task_id = task_id.strip().lower()
    tasks = Tasks(runtime.store)
    task = None
    if keys.is_id(task_id):
        # In this order: a task that ends between the two reads is still found.
        task = await tasks.get(task_id) or await tasks.get_result(task_id, runtime.clock())
    if task is None or Caller.from_json(task.caller).id != context.caller.id:
        hint = f"Check the id. A task is kept for {TASK_RETENTION_SECONDS // 3600} hours after it ends."
        raise ToolError("NOT_FOUND", "You have no such task.", hint=hint)
    if not _is_still_authorized(context.caller, task, runtime):
        raise ToolError("FORBIDDEN", f"Reading this task needs the roles of {task.tool}.")
    context.record.task_id = task_id
    if isinstance(task, TaskResult):
        return _describe_ended_task(task)
    return await _describe_open_task(runtime, task)


def _is_still_authorized(caller: Caller, task: Task | TaskResult, runtime: Runtime) -> bool:
    if tool := runtime.tools.get(task.tool):
        return is_authorized(caller, tool, runtime)
    # This instance does not know the tool's roles, so the caller must have kept all of theirs.
    return caller.roles >= Caller.from_json(task.caller).roles


async def _describe_open_task(runtime: Runtime, task: Task) -> Result:
    from toolcrib.tasks.repository import Tasks
    from toolcrib.writes.claims import get_claims
    from toolcrib.writes.outcomes import build_unknown_error

    if not task.run_count:
        return _build_status(task, "queued")
    progress = await Tasks(runtime.store).get_progress(task.id)
    claim = await get_claims(runtime).get(task.claim_key, task.id) if task.claim_key else None
    if claim and claim.is_unknown(runtime.clock()):
        cause = ToolError(claim.cause["code"], claim.cause["message"]) if claim.cause else None
        error = build_unknown_error(claim, cause).to_json_data(task.correlation_id)
        return _build_status(task, "unknown", progress=progress, error=error)
    return _build_status(task, "running", progress=progress)


def _describe_ended_task(task: TaskResult) -> Result:
    stored = task.result or {}
    failure = task.failure
    if error := stored.get("error"):
        executed_error = build_executed_error(ToolError(error["code"], error["message"]))
        failure = executed_error.to_json_data(task.correlation_id)
    data = decode_json(stored["structured"].encode()) if stored.get("structured") else None
    state: State = "failed" if failure else "succeeded"
    status = _build_status(task, state, result=data, error=failure, settled_by=task.settled_by)
    return Result([*status.content, *stored.get("blocks", [])], status.structured_json)


def _build_status(task: Task | TaskResult, state: State, **fields: Any) -> Result:
    next_step = _NEXT_STEPS[state]
    if waiting_reason := getattr(task, "waiting_reason", None):
        next_step = f"{next_step} The task waits for an instance that can run it. {waiting_reason}"
    status = TaskStatus(task_id=task.id, tool=task.tool, state=state, next_step=next_step, **fields)
    text = status.model_dump_json(exclude={"result"}, exclude_none=True)
    return Result([build_text_block(text)], status.model_dump_json())
