"""The end of a chain: run the author's function, and check its value against the declared type."""

import inspect
import logging
from functools import partial
from typing import Any

from pydantic import ValidationError

from toolcrib.content import Output, Result
from toolcrib.context import CallContext, CallNext
from toolcrib.definitions.callee import Callee
from toolcrib.definitions.model import Definition, Tool
from toolcrib.errors import ToolError
from toolcrib.middleware import results
from toolcrib.middleware.deadline import build_timeout_error
from toolcrib.middleware.invocation import Invocation, run_hook, select_hook_arguments
from toolcrib.middleware.runtime import Runtime
from toolcrib.screening import redact

log = logging.getLogger("toolcrib")


type _Rendered = tuple[Any, Output] | None
"""The validated value, which result checks receive, and its output. None if it has the wrong type."""


def build_function_handler(definition: Definition, runtime: Runtime) -> CallNext:
    callee = definition.callee

    def start(context: CallContext) -> None:
        if not context.effects.try_start(context.deadline):  # The caller may have been told that nothing ran.
            raise build_timeout_error(definition)

    async def run_function(context: CallContext) -> Result:
        invocation = Invocation(definition, runtime, context)
        render = partial(_render, definition, context)
        body = partial(invocation.call, callee, context.arguments, partial(start, context), render)
        rendered = await invocation.run(callee, body)
        context.effects.record_return()
        return await _finalize(definition, runtime, rendered, context)

    async def run_builtin(context: CallContext) -> Result:
        invocation = Invocation(definition, runtime, context)
        result: Result = await invocation.call(callee, context.arguments, partial(start, context))
        return result

    return run_builtin if definition.is_builtin else run_function


def build_fallback_handler(tool: Tool, runtime: Runtime, hook: Callee) -> CallNext:
    async def run_fallback(context: CallContext) -> Result:
        invocation = Invocation(tool, runtime, context)
        arguments = select_hook_arguments(hook, tool, context.arguments)
        body = partial(invocation.call, hook, arguments, render=partial(_render, tool, context))
        return await _finalize(tool, runtime, await invocation.run(hook, body), context)

    return run_fallback


async def build_result(definition: Definition, runtime: Runtime, value: Any, context: CallContext) -> Result:
    """Treat `value` as the function's return value: validate, limit, screen and check it."""
    return await _finalize(definition, runtime, _render(definition, context, value), context)


def _render(definition: Definition, context: CallContext, value: Any) -> _Rendered:
    try:
        validated = definition.returns.validate_value(value)
        return validated, definition.returns.build_output(validated)
    except Exception as error:
        cause: object = error
        if type(error) is ValidationError:  # The value is omitted: it may be anybody's data.
            cause = error.errors(include_url=False, include_input=False)
        log.error(
            "%s returned an invalid result: %s correlation_id=%s", definition, cause, context.correlation_id
        )
        return None


async def _finalize(
    definition: Definition, runtime: Runtime, rendered: _Rendered, context: CallContext
) -> Result:
    if rendered is None:
        raise ToolError("INVALID_TOOL_RESULT", "The result does not match its declared type.")
    value, output = rendered
    output, is_redacted = results.screen_output(definition, output)
    if isinstance(definition, Tool):
        for hook in definition.result_check_hooks:
            await _run_result_check(hook, definition, runtime, value, context)
    if definition.untrusted:
        output = await results.mark_untrusted(definition, output, context)
    return results.to_result(definition, output, is_redacted=is_redacted)


async def _run_result_check(
    hook: Callee, tool: Tool, runtime: Runtime, value: Any, context: CallContext
) -> None:
    try:
        verdict = await run_hook(hook, tool, runtime, context, result=value)
    except ToolError as error:
        verdict = error.message
    except Exception:
        log.exception("The result check %s failed. correlation_id=%s", hook.name, context.correlation_id)
        verdict = False
    if verdict is None or verdict is True:
        return
    log.warning("%s refused a result of %s. correlation_id=%s", hook.name, tool, context.correlation_id)
    reason = get_rejection_reason(hook, verdict)
    raise ToolError("INVALID_TOOL_RESULT", redact(f"The result failed a check. {reason}".rstrip()))


def get_rejection_reason(check: Callee, verdict: object) -> str:
    """Return the text that a check returned instead of raising, or else its docstring."""
    if verdict and isinstance(verdict, str):
        return verdict
    return inspect.getdoc(check.function) or ""
