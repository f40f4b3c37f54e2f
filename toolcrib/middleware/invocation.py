"""Run an author's function or hook: inject its dependencies, clean them up, and map its exceptions."""

import asyncio
import inspect
import logging
from collections.abc import Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from typing import Any, NamedTuple

from toolcrib.caller import Caller
from toolcrib.concurrency import await_task
from toolcrib.context import Attempt, CallContext, current_context
from toolcrib.definitions.callee import Callee
from toolcrib.definitions.model import Definition
from toolcrib.errors import ToolError
from toolcrib.injection import Injected, ServerValue
from toolcrib.middleware.runtime import Runtime
from toolcrib.storage.records import Records
from toolcrib.storage.store import StoreError
from toolcrib.thread_pool import OnStart, ReservedThread, run_function

log = logging.getLogger("toolcrib")

CLEANUP_WAIT_SECONDS = 0.1
"""How long a call that timed out waits for its clean-up, which otherwise continues in the background."""


class _Exit(NamedTuple):
    provider: Callee
    function: Callable[..., Any]
    thread: ReservedThread | None


async def run_hook(
    hook: Callee, definition: Definition, runtime: Runtime, context: CallContext, **extra_values: Any
) -> Any:
    """Run a function that takes whichever of the call's arguments it names."""
    invocation = Invocation(definition, runtime, context)
    arguments = select_hook_arguments(hook, definition, {**context.arguments, **extra_values})
    return await invocation.run(hook, partial(invocation.call, hook, arguments))


async def run_provider(
    provider: Callee, definition: Definition, runtime: Runtime, context: CallContext
) -> Any:
    """Return the value of `provider`, and keep it for the rest of the call."""
    invocation = Invocation(definition, runtime, context)
    value = await invocation.run(provider, partial(invocation.resolve, provider))
    context.provided_values[provider.function] = value
    return value


def select_hook_arguments(hook: Callee, definition: Definition, values: Mapping[str, Any]) -> dict[str, Any]:
    # An imported tool has no value for an argument that was omitted.
    values = {**dict.fromkeys(definition.callee.declared), **values}
    return {name: value for name, value in values.items() if name in hook.declared}


class Invocation:
    """One run of a function with its providers. Those that yield live exactly as long as this does."""

    _thread: ReservedThread | None = None
    _is_cleaning_up = False

    def __init__(self, definition: Definition, runtime: Runtime, context: CallContext) -> None:
        self._definition = definition
        self._runtime = runtime
        self._context = context
        self._values: dict[Callable[..., Any], Any] = {}
        self._exits: list[_Exit] = []

    async def run[T](self, callee: Callee, body: Callable[[], Awaitable[T]]) -> T:
        """Await `body`, which uses `callee`, and then clean up. Exceptions are mapped by `errors=`."""
        token = current_context.set(self._context)
        try:
            if callee.needs_cleanup:
                return await self._run_in_own_task(callee, body)
            return await body()
        except Exception as error:
            if mapped_error := self._map_error(error):
                raise mapped_error from None
            raise
        finally:
            current_context.reset(token)

    async def call(
        self,
        callee: Callee,
        arguments: Mapping[str, Any],
        on_start: OnStart = None,
        render: Callable[[Any], Any] | None = None,
    ) -> Any:
        """`render` converts the value before any clean-up, since a lazily loaded one may need its session."""
        if callee.injected:
            arguments = {**arguments, **await self._inject(callee)}
        value = await callee.run(arguments, on_start, self._thread)
        return render(value) if render else value

    async def resolve(self, provider: Callee) -> Any:
        key, call_values = provider.function, self._context.provided_values
        if key in self._runtime.overrides:
            return self._runtime.overrides[key]
        if key in self._values:
            return self._values[key]
        if key in call_values and not provider.yields:
            return call_values[key]

        value = await self.call(provider, {})
        if provider.yields:
            value = await self._enter(provider, value)
            if key in call_values and call_values[key] != value:
                message = f"The scope value of {provider.name} changed during the call."
                raise ToolError("PRECONDITION_FAILED", message, hint="Call it again.")
        # A value that is made from a session is as short-lived as that session.
        cache = self._values if provider.needs_cleanup else call_values
        cache[key] = value
        return value

    async def _inject(self, callee: Callee) -> dict[str, Any]:
        values = {}
        for name, source in callee.injected.items():
            if isinstance(source, Injected):
                values[name] = await self.resolve(callee.providers[name])
            else:
                values[name] = self._get_server_value(source)
        return values

    def _get_server_value(self, value_type: type[ServerValue]) -> Any:
        context, runtime = self._context, self._runtime
        if value_type is Caller:
            return context.caller
        if value_type is Attempt:
            return context.attempt
        if value_type in context.provided_values:
            return context.provided_values[value_type]
        if value_type is Records:
            return Records(runtime.store, self._definition.suite, context)
        for candidate in (context, runtime):
            if isinstance(candidate, value_type):
                return candidate
        # A type of a higher layer, such as Progress.
        create: Callable[..., Any] = value_type
        return create(runtime, context)

    async def _enter(self, provider: Callee, manager: Any) -> Any:
        if inspect.isasyncgen(manager):
            manager = asynccontextmanager(partial(_identity, manager))()
        elif inspect.isgenerator(manager):
            manager = contextmanager(partial(_identity, manager))()
        if hasattr(manager, "__aenter__"):
            value = await run_function(manager.__aenter__, {}, None)
            self._exits.append(_Exit(provider, manager.__aexit__, None))
            return value

        def enter() -> list[Any]:
            value = manager.__enter__()
            # Registered in the thread, since the call may time out while the provider is being entered.
            self._exits.append(_Exit(provider, manager.__exit__, self._thread))
            return [value]  # In a list, so that an awaitable value is not awaited.

        return (await run_function(enter, {}, self._thread))[0]

    async def _run_in_own_task[T](self, callee: Callee, body: Callable[[], Awaitable[T]]) -> T:
        """Providers are entered and exited in one task, which can outlive a call that times out."""
        task = self._runtime.cleanup_tasks.spawn(self._run_and_clean_up(callee, body))
        try:
            return await await_task(task)
        except asyncio.CancelledError:
            if not self._is_cleaning_up:
                task.cancel()
            await asyncio.wait([task], timeout=CLEANUP_WAIT_SECONDS)
            raise

    async def _run_and_clean_up[T](self, callee: Callee, body: Callable[[], Awaitable[T]]) -> T:
        self._thread = ReservedThread(callee.thread_pool)
        try:
            try:
                value = await body()
            except asyncio.CancelledError:
                if task := asyncio.current_task():
                    task.uncancel()  # Otherwise a cancellation inside a clean-up would pass for this one.
                # Not the CancelledError itself, which would bypass a rollback under `except Exception`.
                await self._clean_up(TimeoutError("The call was cancelled, or its deadline passed."))
                raise
            except BaseException as error:
                await self._clean_up(error)
                raise
            await self._clean_up(None)
            return value
        finally:
            self._thread.release()

    async def _clean_up(self, body_error: BaseException | None) -> None:
        """Exit the providers, last first. None of them can suppress `body_error`."""
        assert self._thread is not None
        self._is_cleaning_up = True
        await self._thread.wait_until_idle()
        error = body_error
        for provider, exit_function, thread in reversed(self._exits):
            exception_info = (
                (None, None, None) if error is None else (type(error), error, error.__traceback__)
            )
            try:
                await run_function(partial(exit_function, *exception_info), {}, thread)
            except Exception as cleanup_error:
                if cleanup_error is not error:
                    log.exception(
                        "The clean-up of %s failed. correlation_id=%s",
                        provider.name,
                        self._context.correlation_id,
                    )
                error = cleanup_error
        if error is not None and error is not body_error:
            # A failed commit may have been applied, and a failed rollback may have left changes.
            self._context.effects.record_possible_write()
            raise error

    def _map_error(self, error: Exception) -> ToolError | None:
        error_map = self._definition.errors
        if isinstance(error, ToolError | StoreError):
            return None
        target = next((error_map[each] for each in type(error).__mro__ if each in error_map), None)
        if target is None:
            return None
        log.info("%s raised %r. correlation_id=%s", self._definition, error, self._context.correlation_id)
        if callable(target):
            return target(error)
        # The exception's own text may hold queries, paths or other callers' data.
        return ToolError(target, f"The {self._definition.kind} failed with {type(error).__name__}.")


def _identity[T](value: T) -> T:
    return value
