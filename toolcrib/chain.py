"""The one place that orders the stages of a call. A feature's modules load only for a tool that uses it."""

from typing import TYPE_CHECKING

from toolcrib.context import CallNext, Middleware
from toolcrib.definitions.model import Definition, Tool
from toolcrib.middleware import admission
from toolcrib.middleware.arguments import build_validation
from toolcrib.middleware.deadline import build_deadline
from toolcrib.middleware.errors import build_error_handler
from toolcrib.middleware.function import build_function_handler
from toolcrib.middleware.invalidation import build_invalidation
from toolcrib.middleware.observability import build_audit, build_tracing
from toolcrib.middleware.retry import build_retry
from toolcrib.middleware.runtime import Runtime, compose
from toolcrib.middleware.scope import build_scope_resolution

if TYPE_CHECKING:
    from toolcrib.writes.transaction import Precondition


def build_chain(
    definition: Definition,
    runtime: Runtime,
    *,
    startup: Middleware | None = None,
    task_admission: Middleware | None = None,
    task_claim: Middleware | None = None,
) -> CallNext:
    """Build a chain, which returns a `Result` for every failure too. A stage of None is omitted.

    Args:
        definition: The tool, resource or prompt.
        runtime: The server.
        startup: The stage that waits for the lifespan, if there is one.
        task_admission: For a worker: the stage that replaces those which the task passed at its submission.
        task_claim: For a worker: the stage that records the end of a write.
    """
    stages = [
        _build_dispatch(definition, runtime),
        build_tracing(definition, runtime),
        build_audit(definition, runtime),
        build_error_handler(definition),
    ]
    if task_admission is not None:
        # The claim is outside the middleware, so that the task stores the result that middleware returns.
        stages += [task_claim, _build_custom_middleware(definition, runtime), task_admission]
    else:
        stages += [
            admission.build_authentication(runtime),
            startup,
            _build_custom_middleware(definition, runtime),
            admission.build_authorization(definition, runtime),
            admission.build_kill_switch(definition, runtime),
            admission.build_rate_limit(definition, runtime),
            build_validation(definition, runtime),
            build_scope_resolution(definition, runtime),
        ]
        if isinstance(definition, Tool) and definition.background:
            from toolcrib.tasks.submission import build_submission_handler

            return compose(
                stages, build_submission_handler(definition, runtime, list_preconditions(definition))
            )
        stages.append(_build_transaction(definition, runtime))
    stages += [
        _build_receipt_recording(definition, runtime),
        _build_cache(definition, runtime),
        _build_fallback(definition, runtime),
        build_deadline(definition, runtime),
        build_invalidation(definition, runtime),
        build_retry(definition),
    ]
    return compose(stages, build_function_handler(definition, runtime))


def list_preconditions(tool: Tool) -> list[Precondition]:
    """Return the preconditions of `tool`, in the order in which they are checked."""
    preconditions: list[Precondition] = []
    if tool.effect == "write":
        from toolcrib.writes.replay import ReplayPrecondition

        preconditions.append(ReplayPrecondition())
    if tool.required_read:
        from toolcrib.writes.read_first import ReadFirstPrecondition

        preconditions.append(ReadFirstPrecondition(tool.required_read))
    if tool.checks:
        from toolcrib.writes.transaction import ChecksPrecondition

        preconditions.append(ChecksPrecondition())
    if tool.approval:
        from toolcrib.approvals.precondition import ApprovalPrecondition

        preconditions.append(ApprovalPrecondition())
    return preconditions


def _build_transaction(tool: Definition, runtime: Runtime) -> Middleware | None:
    if not isinstance(tool, Tool) or tool.is_builtin or not (preconditions := list_preconditions(tool)):
        return None
    if tool.effect == "write":
        from toolcrib.writes.execution import build_claiming

        return build_claiming(tool, runtime, preconditions)
    from toolcrib.writes.transaction import build_precondition_check

    return build_precondition_check(tool, runtime, preconditions)


def _build_dispatch(tool: Definition, runtime: Runtime) -> Middleware | None:
    if not isinstance(tool, Tool) or tool.is_searchable:
        return None
    from toolcrib.search.tools import DispatchTool, build_dispatch

    return build_dispatch(tool, runtime) if isinstance(tool, DispatchTool) else None


def _build_custom_middleware(definition: Definition, runtime: Runtime) -> Middleware | None:
    if not runtime.middleware:
        return None
    from toolcrib.middleware.custom import build_custom_middleware

    return build_custom_middleware(definition, runtime)


def _build_receipt_recording(tool: Definition, runtime: Runtime) -> Middleware | None:
    if not isinstance(tool, Tool):
        return None
    all_reads = [each.required_read for each in runtime.tools.values() if each.required_read]
    required_reads = [read for read in all_reads if read.tool_name == tool.name]
    if not required_reads:
        return None
    from toolcrib.writes.read_first import build_receipt_recording

    return build_receipt_recording(tool, runtime, required_reads)


def _build_cache(tool: Definition, runtime: Runtime) -> Middleware | None:
    if not (isinstance(tool, Tool) and tool.cache):
        return None
    from toolcrib.middleware.cache import build_cache

    return build_cache(tool, runtime)


def _build_fallback(tool: Definition, runtime: Runtime) -> Middleware | None:
    if not (isinstance(tool, Tool) and tool.fallbacks):
        return None
    from toolcrib.middleware.fallback import build_fallback

    return build_fallback(tool, runtime)
