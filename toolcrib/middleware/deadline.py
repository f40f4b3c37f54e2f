"""Stop waiting at the deadline. Only reads are cancelled; a write's `Execution` does its own waiting."""

import asyncio
from collections.abc import Awaitable, Coroutine
from typing import Any, cast

from toolcrib.concurrency import await_task
from toolcrib.config.settings import Settings
from toolcrib.content import Result
from toolcrib.context import CallContext, CallNext, Middleware
from toolcrib.definitions.model import Definition, Tool
from toolcrib.errors import ToolError
from toolcrib.middleware.errors import to_client_error
from toolcrib.middleware.runtime import Runtime


def build_deadline(definition: Definition, runtime: Runtime) -> Middleware | None:
    async def cancel_at_deadline(context: CallContext, call_next: CallNext) -> Result:
        # A timer costs a tenth of a small read, so only a call that has to wait gets one.
        task = asyncio.Task(
            cast("Coroutine[Any, Any, Result]", call_next(context)),
            loop=asyncio.get_running_loop(),
            eager_start=True,
        )
        if task.done():
            return task.result()
        return await await_with_deadline(task, definition, context)

    async def detach_at_deadline(context: CallContext, call_next: CallNext) -> Result:
        async def run_to_completion() -> Result:
            try:
                return await call_next(context)
            except Exception as error:  # Logged here, since the caller may have stopped waiting.
                raise to_client_error(definition, error, context) from None

        task = context.effects.detached_task = runtime.background_tasks.spawn(run_to_completion())
        return await await_with_deadline(await_task(task), definition, context)

    if not isinstance(definition, Tool) or definition.effect == "read" or definition.is_builtin:
        return cancel_at_deadline
    return detach_at_deadline if definition.effect == "idempotent" else None


async def await_with_deadline[T](operation: Awaitable[T], definition: Definition, context: CallContext) -> T:
    """Await `operation`, or cancel it at the call's deadline and raise TIMEOUT."""
    try:
        async with asyncio.timeout(context.seconds_left) as timeout:
            return await operation
    except TimeoutError:
        if timeout.expired():
            raise build_timeout_error(definition) from None
        raise


def build_timeout_error(definition: Definition) -> ToolError:
    return ToolError("TIMEOUT", f"The call timed out. Its deadline is {definition.timeout:g} seconds.")


def get_max_timeout(settings: Settings) -> float:
    """Return how long a function may run, so that part of functionTimeout remains to record the outcome."""
    return max(settings.lease_seconds - 5, settings.lease_seconds * 0.9)


def get_invocation_seconds(settings: Settings) -> float:
    """Return how long a trigger may wait for anything, so that it returns before functionTimeout."""
    return max(settings.lease_seconds - 1, settings.lease_seconds * 0.98)
