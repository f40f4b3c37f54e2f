"""Run the app's own middleware, in such a way that it can weaken no safeguard.

It gets a read-only copy of the request and a copy of the result. The stages inside it always continue with
the original request, and a call that can change something passes through them at most once.
"""

import asyncio
import logging
from copy import deepcopy
from functools import partial
from typing import Any, NoReturn

from msgspec.structs import replace
from pydantic_core import to_json

from toolcrib.concurrency import await_task
from toolcrib.content import Output, Result
from toolcrib.context import CallContext, CallNext, Middleware, SideEffectTracker, current_context
from toolcrib.definitions.listing import get_published_returns
from toolcrib.definitions.model import Definition, Tool
from toolcrib.definitions.notices import FALLBACK_FIELD, REDACTED_FIELD, UNTRUSTED_FIELD
from toolcrib.errors import ToolError
from toolcrib.middleware import results
from toolcrib.middleware.admission import is_authorized
from toolcrib.middleware.deadline import await_with_deadline
from toolcrib.middleware.errors import build_error_handler, build_executed_error, to_client_error
from toolcrib.middleware.runtime import Runtime, compose
from toolcrib.thread_pool import run_function

log = logging.getLogger("toolcrib")

GRACE_SECONDS = 5
"""How long after the call's deadline middleware may still work on its result."""

_NOTICE_FIELDS = (FALLBACK_FIELD, REDACTED_FIELD, UNTRUSTED_FIELD)


def build_custom_middleware(definition: Definition, runtime: Runtime) -> Middleware:
    error_handler = build_error_handler(definition)

    async def run_custom_middleware(context: CallContext, call_next: CallNext) -> Result:
        return await _Boundary(definition, runtime, context, compose([error_handler], call_next)).run()

    return run_custom_middleware


class _Boundary:
    """One call's passage through the app's middleware."""

    def __init__(
        self, definition: Definition, runtime: Runtime, context: CallContext, call_next: CallNext
    ) -> None:
        self._definition = definition
        self._runtime = runtime
        self._context = context
        self._call_next = call_next
        self._is_write = isinstance(definition, Tool) and definition.effect == "write"
        self._is_inside_claim = self._is_write and context.is_background_run
        self._runs_once = isinstance(definition, Tool) and bool(
            definition.effect != "read" or definition.approval or definition.background
        )
        self._inner_task: asyncio.Task[Result] | None = None
        self._inner_results: list[Result] = []
        self._has_ended = False
        try:
            arguments = _freeze(context.raw_arguments)
        except RecursionError:
            raise ToolError("INVALID_ARGUMENT", "The arguments are nested too deeply.") from None
        # With a tracker of its own, so that the middleware's requests do not count as the tool's writes.
        self._public_context = replace(
            context,
            arguments=arguments,
            raw_arguments=arguments,
            headers=_ReadOnlyDict(context.headers),
            deadline=context.deadline + GRACE_SECONDS,
            effects=SideEffectTracker(),
            provided_values={},
        )

    async def run(self) -> Result:
        token = current_context.set(self._public_context)
        outcome: Result | Exception
        try:
            outcome = await self._check_result(await self._run_middleware())
        except Exception as error:
            outcome = error
        finally:
            current_context.reset(token)
        # Middleware may have left it running, and what is reported depends on how it ends.
        inner_result = await await_task(self._inner_task) if self._inner_task else None
        if self._is_inside_claim:
            return _resolve_task_write(outcome, inner_result)
        if isinstance(outcome, Result):
            return outcome
        if inner_result is None:
            raise outcome
        return self._report_failure(outcome, inner_result)

    async def _run_middleware(self) -> object:
        context = self._public_context
        running = run_function(partial(compose(self._runtime.middleware, self._continue), context), {}, None)
        try:
            if self._is_inside_claim:  # Its `Execution` watches the deadline.
                return await running
            return await await_with_deadline(running, self._definition, context)
        finally:
            self._has_ended = True

    async def _continue(self, context: CallContext) -> Result:
        if context is not self._public_context:
            raise TypeError("call_next takes the context that the middleware received, unchanged.")
        if self._has_ended:
            raise RuntimeError("call_next was called after the middleware had returned.")
        if self._runs_once:
            if self._inner_task is None:
                self._inner_task = self._runtime.background_tasks.spawn(self._run_inner_stages())
            result = await await_task(self._inner_task)
        else:
            context.record.served_from = "function"
            result = await self._run_inner_stages()
        # The cache may hold the original.
        return Result(deepcopy(result.content), result.structured_json, result.error)

    async def _run_inner_stages(self) -> Result:
        result = await self._call_next(self._context)
        self._inner_results.append(result)
        return result

    async def _check_result(self, result: object) -> Result:
        """Give a result that the middleware made or changed the screening of a function's output."""
        if not isinstance(result, Result):
            raise TypeError(f"Middleware must return a Result; got {type(result).__name__}.")
        if result in self._inner_results:
            return result
        if result.error:
            raise result.error
        definition = self._definition
        # Such as a cache of the middleware's own, whose result the authorization stage has not admitted.
        if not self._context.is_background_run and not is_authorized(
            self._context.caller, definition, self._runtime
        ):
            raise ToolError("FORBIDDEN", f"The caller lacks a role that {definition.name} needs.")
        result = self._complete_text_result(result)
        self._check_schema(result)
        output = Output(result.content, result.structured_json, "mixed")
        output, is_redacted = results.screen_output(definition, output)
        if definition.untrusted:
            output = await self._mark_untrusted(output)
        return results.to_result(definition, output, is_redacted=is_redacted)

    async def _mark_untrusted(self, output: Output) -> Output:
        inner_results = [result for result in self._inner_results if not result.is_error]
        if not inner_results:
            return await results.mark_untrusted(self._definition, output, self._public_context)
        # The content has been checked, and a second check would take our own notice for an instruction.
        delimited_texts = [
            block["text"] for each in inner_results for block in each.content if "text" in block
        ]
        return results.restore_untrusted_marks(self._definition, output, delimited_texts)

    def _complete_text_result(self, result: Result) -> Result:
        """A tool that returns `str` also sends its text as structured content."""
        properties = (self._definition.returns.schema or {}).get("properties", {})
        if result.structured_json is None and properties.get("result", {}).get("type") == "string":
            return Result(result.content, to_json({"result": result.text}).decode())
        return result

    def _check_schema(self, result: Result) -> None:
        returns = self._definition.returns
        if not self._context.is_background_run:
            returns = get_published_returns(self._definition)
        try:
            data = result.data
            if returns.schema is None:
                return
            if not isinstance(data, dict):
                raise ValueError("it has no structured content")
            returns.revalidate_data(
                {name: value for name, value in data.items() if name not in _NOTICE_FIELDS}
            )
        except (ValueError, KeyError) as error:
            log.error(
                "Middleware returned an invalid result for %s (%s). correlation_id=%s",
                self._definition,
                type(error).__name__,
                self._context.correlation_id,
            )
            raise ToolError("INVALID_TOOL_RESULT", "The result does not match its declared type.") from None

    def _report_failure(self, error: Exception, inner_result: Result) -> Result:
        """Middleware that fails must not hide that a write ran, may have run or is queued."""
        client_error = to_client_error(self._definition, error, self._context)
        is_task_receipt = self._context.record.task_id and not self._context.is_background_run
        if inner_result.error_code == "OUTCOME_UNKNOWN" or (is_task_receipt and not inner_result.is_error):
            return inner_result
        if self._is_write and (self._context.effects.has_returned or not inner_result.is_error):
            raise build_executed_error(client_error) from None
        raise client_error from None


def _resolve_task_write(outcome: Result | Exception, inner_result: Result | None) -> Result:
    """Whether the claim is released depends on the function's own failure, never on the middleware's."""
    if inner_result and inner_result.error:
        raise inner_result.error
    if isinstance(outcome, Exception):
        raise outcome
    if inner_result is None:
        raise ToolError("PRECONDITION_FAILED", "The app's middleware responded without running the task.")
    return outcome


class _ReadOnlyDict(dict[str, Any]):
    """Unlike `MappingProxyType`, it can be serialised as JSON."""

    def _reject_change(self, *_arguments: Any, **_keywords: Any) -> NoReturn:
        raise TypeError("Middleware cannot change the request.")

    __setitem__ = __delitem__ = __ior__ = _reject_change
    clear = pop = popitem = setdefault = update = _reject_change

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)  # A copy is an ordinary dict.


def _freeze(data: Any) -> Any:
    if isinstance(data, dict):
        return _ReadOnlyDict({name: _freeze(value) for name, value in data.items()})
    if isinstance(data, list):
        return [_freeze(item) for item in data]
    return data
