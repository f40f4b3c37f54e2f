"""Checks one function's signature and invokes it, as Microsoft's Python worker does."""

import asyncio
import inspect
import logging
import threading
import types
import typing
import uuid
from collections.abc import Callable, Generator, Mapping
from concurrent.futures import Executor
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from azure.functions import meta

from toolcrib.emulator.errors import FunctionError, StartupError

logger = logging.getLogger("toolcrib.host")

_EXPECTED_ANNOTATIONS = {
    "httpTrigger": "func.HttpRequest",
    "queueTrigger": "func.QueueMessage",
    "timerTrigger": "func.TimerRequest",
}


class Context:
    """The value of a `func.Context` parameter, for one invocation."""

    thread_local_storage = threading.local()

    def __init__(self, function_name: str, function_directory: str) -> None:
        self.function_name = function_name
        self.function_directory = function_directory
        self.invocation_id = str(uuid.uuid4())
        self.trace_context = SimpleNamespace(trace_parent="", trace_state="", attributes={})
        self.retry_context = SimpleNamespace(retry_count=0, max_retry_count=0, exception=None)


class Function:
    """A user's function and its trigger binding. Raises `StartupError` if the two do not match.

    `has_http_output` binds `$return` to the HTTP response, and `executor` runs a synchronous function.
    """

    def __init__(
        self,
        name: str,
        user_function: Callable[..., Any],
        trigger: dict[str, Any],
        *,
        has_http_output: bool = False,
        executor: Executor | None = None,
    ) -> None:
        self.name = name
        self.trigger = trigger
        self._executor = executor
        self._user_function = user_function
        self._parameter_name: str = trigger["name"]
        self._converter: Any = _get_converter(trigger["type"])
        self._has_http_output = has_http_output
        # These converters pass text through unchanged, so a call can skip them.
        self._takes_text = trigger["type"] in ("mcpToolTrigger", "mcpResourceTrigger")
        self._is_async = inspect.iscoroutinefunction(user_function)
        self._is_binary = str(trigger.get("dataType")).upper() == "BINARY"
        parameters = set(inspect.signature(user_function).parameters)
        self._takes_context = "context" in parameters and self._parameter_name != "context"
        if reason := self._find_signature_error(parameters):
            raise StartupError(f"Function '{name}' cannot be loaded: {reason}.")

    async def invoke_mcp(self, payload: str) -> str | bytes:
        """Run the function on an MCP payload. If it raises, log that and raise `FunctionError`."""
        try:
            if self._is_binary:
                raise TypeError("An MCP trigger cannot be bound with data_type BINARY. Leave it unset.")
            arguments: dict[str, Any] = {self._parameter_name: payload}
            if not self._takes_text:
                datum = meta.Datum(payload, "string")
                arguments[self._parameter_name] = self._converter.decode(datum, trigger_metadata={})
            # Yielding on both sides makes concurrent requests run each phase (parse, call, respond)
            # back to back. Warm CPU caches then save over 10% of a small read's time.
            await _yield_to_event_loop()
            result = await self._start_call(arguments)
            await _yield_to_event_loop()
            if type(result) is str:
                return result
            converted: str | bytes = self._converter.encode(result, expected_type=None).value
        except Exception, SystemExit:
            logger.exception("Function '%s' failed.", self.name)
            raise FunctionError from None
        return converted

    async def invoke(
        self, datum: meta.Datum, metadata: Mapping[str, meta.Datum] | None = None
    ) -> meta.Datum | None:
        """Like `invoke_mcp`, for other triggers. Return the HTTP response, if the function binds one."""
        try:
            value = self._converter.decode(datum, trigger_metadata=metadata or {})
            result = await self._start_call({self._parameter_name: value})
            if not self._has_http_output:
                if result is not None:
                    raise TypeError("The function returned a value, but has no $return binding.")
                return None
            if not _get_converter("http").check_output_type_annotation(type(result)):
                raise TypeError(
                    f"The function returned {type(result).__name__}, not func.HttpResponse or str."
                )
            response: meta.Datum = _get_converter("http").encode(result, expected_type=None)
        except Exception, SystemExit:
            logger.exception("Function '%s' failed.", self.name)
            raise FunctionError from None
        return response

    def _start_call(self, arguments: dict[str, Any]) -> Any:
        """Return an awaitable of the function's result."""
        if self._takes_context:
            arguments["context"] = Context(self.name, str(Path(inspect.getfile(self._user_function)).parent))
        if self._is_async:
            return self._user_function(**arguments)
        return asyncio.get_running_loop().run_in_executor(self._executor, self._call_in_thread, arguments)

    def _call_in_thread(self, arguments: dict[str, Any]) -> Any:
        if self._takes_context:
            context = arguments["context"]
            context.thread_local_storage.invocation_id = context.invocation_id
        return self._user_function(**arguments)

    def _find_signature_error(self, parameters: set[str]) -> str | None:
        if self._parameter_name not in parameters:
            return f"it has no parameter '{self._parameter_name}', which is its trigger's arg_name"
        if extra := parameters - {self._parameter_name, "context"}:
            return f"its parameters {sorted(extra)} have no binding"
        try:
            hints = typing.get_type_hints(self._user_function)
        except Exception as error:
            return f"its annotations cannot be resolved ({error})"
        hint = hints.get(self._parameter_name)
        if hint and not (isinstance(hint, type) and self._converter.check_input_type_annotation(hint)):
            expected = _EXPECTED_ANNOTATIONS.get(self.trigger["type"], "str")
            return f"'{self._parameter_name}' cannot be annotated {hint}; use {expected}"
        if self._takes_context and getattr(hints.get("context", Context), "__name__", "") != "Context":
            return "'context' must be annotated func.Context"
        return None


def _get_converter(binding_type: str) -> Any:
    return meta.get_binding_registry().get(binding_type)  # type: ignore[no-untyped-call]


@types.coroutine
def _yield_to_event_loop() -> Generator[None]:
    """`asyncio.sleep(0)`, without its outer coroutine."""
    yield
