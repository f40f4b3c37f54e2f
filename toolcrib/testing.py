"""Test tools, resources and prompts through their triggers, without a server."""

import asyncio
import copy
import json
import shutil
import tempfile
import threading
import time
import uuid
import weakref
from base64 import b64decode
from collections.abc import Callable, Coroutine, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal, NotRequired, Self, TypedDict

import azure.functions as func
from pydantic_core import to_jsonable_python

from toolcrib.caller import Caller
from toolcrib.concurrency import Duration, to_seconds
from toolcrib.config.settings import Settings
from toolcrib.context import CallContext, Middleware
from toolcrib.emulator.app import index_app
from toolcrib.emulator.extension import Extension
from toolcrib.functions.app import get_function_builders, list_functions
from toolcrib.functions.limits import HostLimits
from toolcrib.functions.register import DEFAULT_CLIENT_PREFIX, bind_definitions, get_server
from toolcrib.server import Lifespan, Server
from toolcrib.storage import get_queue_name
from toolcrib.storage.queues import MAX_BATCH_SIZE
from toolcrib.suite import Suite
from toolcrib.tasks import maintenance, worker

__all__ = ["Client", "ErrorData", "ProtocolError", "ToolResult"]

_CALLER_HEADER = "x-toolcrib-test-caller"
_TASK_TIMEOUT_SECONDS = 60
_EXIT_TIMEOUT_SECONDS = 5


class ProtocolError(Exception):
    """The extension's own refusal: an unknown name, a missing argument, a failed resource or prompt."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


class ErrorData(TypedDict):
    """A structured error, as a client receives it. `error` is the code."""

    error: str
    message: str
    retryable: bool
    hint: str
    correlation_id: str
    retry_after_seconds: NotRequired[float]
    details: NotRequired[dict[str, Any]]


@dataclass(frozen=True)
class ToolResult:
    """The result of `Client.call`.

    Attributes:
        content: The content blocks.
        data: The structured content. A value that is not an object is under "result".
        error: The structured error, or None if the call succeeded.
    """

    content: list[dict[str, Any]]
    data: Any
    error: ErrorData | None

    @property
    def error_code(self) -> str | None:
        """The code of the error, or None if the call succeeded."""
        return None if self.error is None else self.error.get("error", "INTERNAL")

    @property
    def text(self) -> str:
        """The text blocks, joined by line breaks."""
        return "\n".join(block["text"] for block in self.content if block["type"] == "text")


class Client:
    """A client of some suites, or of a whole function app. Its methods block, and are thread-safe.

    Each has a server of its own, with a fresh store and default settings, whatever the environment says.
    Use it in a `with` block, or call `close`, to exit the lifespan at a known point.

    Args:
        *served: Suites, or an app. An app keeps its own middleware, lifespan and tool search.
        search: Serve suites as `register(search=True)` does. Search is by keyword.
        roles: The roles of the key's holder, as whom it calls.
        overrides: Maps a provider to the value that is injected in its place.
        headers: Sent with every request.
        middleware: As for `register`.
        lifespan: As for `register`. It replaces an app's own.
        client_prefix: As for `register`.
        extension: The version of Microsoft's extension to emulate.

    Attributes:
        server: The server under test.
    """

    def __init__(
        self,
        *served: Suite | func.FunctionApp,
        search: bool = False,
        roles: Iterable[str] = (),
        overrides: Mapping[Callable[..., Any], Any] | None = None,
        headers: Mapping[str, str] | None = None,
        middleware: Iterable[Middleware] = (),
        lifespan: Lifespan | None = None,
        client_prefix: str = DEFAULT_CLIENT_PREFIX,
        extension: str = "1.6.0",
    ) -> None:
        directory = tempfile.mkdtemp(prefix="toolcrib-")
        self.server = server = Server(settings=Settings(state=str(Path(directory, "state.db"))))
        # Shared by the copies of this client, so that the last one to be collected closes the server.
        self._lifetime = _Lifetime()
        weakref.finalize(self._lifetime, _dispose_server, server, directory)
        self._clock = server.clock = _Clock()
        server.clock_id = uuid.uuid4().hex
        server.identify = _read_caller_header
        server.overrides = overrides or {}

        app = func.FunctionApp()
        for original in served:
            if not isinstance(original, Suite):
                _copy_app(original, app, server, keep_lifespan=lifespan is None)
        server.add_hooks(middleware, lifespan)
        definitions = [each for suite in served if isinstance(suite, Suite) for each in suite.definitions]
        bind_definitions(app, server, definitions, HostLimits(app, client_prefix, None), search=search)
        self._extension = Extension(index_app(app), version=extension)
        self._headers = {
            **(headers or {}),
            **_build_caller_header(Caller(kind="key", roles=frozenset(roles))),
        }

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Wait for running writes, exit the lifespan and close the store."""
        self.run(self.server.close())

    def acting_as(self, caller: Caller) -> Self:
        """Return a client of the same server, for another caller."""
        return self.with_headers(_build_caller_header(caller))

    def with_headers(self, headers: Mapping[str, str]) -> Self:
        """Return a client of the same server that also sends `headers`, such as an Idempotency-Key."""
        other = copy.copy(self)
        other._headers = {**self._headers, **headers}
        return other

    def call(self, tool: str, /, **arguments: Any) -> ToolResult:
        """Call a tool. A failure is returned, not raised."""
        result = self.request("tools/call", name=tool, arguments=arguments)
        content = result["content"]
        if not result.get("isError"):
            return ToolResult(content, result.get("structuredContent"), None)
        text = content[0]["text"]
        # A function written with Microsoft's decorators fails in plain words.
        error: Any = json.loads(text) if text.startswith("{") else {"message": text}
        return ToolResult(content, None, error)

    def read(self, uri: str) -> str | bytes:
        """Read a resource. Raises ProtocolError if that fails."""
        (item,) = self.request("resources/read", uri=uri)["contents"]
        return b64decode(item["blob"]) if "blob" in item else str(item["text"])

    def prompt(self, prompt: str, /, **arguments: Any) -> list[dict[str, Any]]:
        """Return the messages of a prompt. Raises ProtocolError if that fails."""
        return list(self.request("prompts/get", name=prompt, arguments=arguments)["messages"])

    def tools(self) -> dict[str, dict[str, Any]]:
        """Return the listed tools, by name."""
        return {tool["name"]: tool for tool in self.request("tools/list")["tools"]}

    def request(self, method: str, /, **params: Any) -> dict[str, Any]:
        """Send any MCP request. Raises ProtocolError for a JSON-RPC error."""
        response = self.run(self._extension.request(method, to_jsonable_python(params), self._headers))
        if "error" in response:
            raise ProtocolError(response["error"]["code"], response["error"]["message"])
        return dict(response["result"])

    def approve(self, asked: ToolResult) -> None:
        """Approve the request that a call was refused with, as an administrator."""
        self._decide(asked, approve=True)

    def deny(self, asked: ToolResult, note: str = "") -> None:
        """Deny the request that a call was refused with, as an administrator."""
        self._decide(asked, approve=False, note=note)

    def allow_repeat(self, duplicate: ToolResult) -> None:
        """Let a call that got DUPLICATE_CALL run once more, as an administrator."""
        repeat_id = _get_details(duplicate).get("repeat_id", "")
        completion = self.run(self.server.completions.get(repeat_id))
        if completion is None:
            raise AssertionError(f"The call names no write that blocks a repeat: {duplicate.text}")
        self.run(self.server.completions.allow_repeat(completion, by="a test"))

    def advance(self, seconds: Duration) -> None:
        """Move the clock that approvals, claims and duplicates are judged by."""
        self._clock.offset_seconds += to_seconds(seconds)

    def finish(self) -> None:
        """Run queued tasks, wait for work that outlived its call, and run the app's timer once."""
        self.run(self._run_tasks())
        self.run(maintenance.run_maintenance(self.server))
        self.run(self._run_tasks())

    def escalations(self) -> list[dict[str, Any]]:
        """Take the messages that have reached the escalations queue. Call `finish` first."""
        return [json.loads(body) for _, body in self.run(self._receive_messages("escalations"))]

    def run[T](self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Await `coroutine` on the event loop that the tools run on."""
        return asyncio.run_coroutine_threadsafe(coroutine, _get_event_loop()).result()

    async def _run_tasks(self) -> None:
        await self.server.background_tasks.drain(_TASK_TIMEOUT_SECONDS)
        for message_id, task_id in await self._receive_messages("tasks"):
            await asyncio.wait_for(
                worker.handle_message(self.server, task_id, message_id), _TASK_TIMEOUT_SECONDS
            )
        await self.server.background_tasks.drain(_TASK_TIMEOUT_SECONDS)
        await self.server.cleanup_tasks.drain(_TASK_TIMEOUT_SECONDS)

    async def _receive_messages(self, purpose: Literal["tasks", "escalations"]) -> list[tuple[str, str]]:
        queues, queue = self.server.queues, get_queue_name(self.server.settings, purpose)
        received = []
        while messages := await queues.receive(queue, MAX_BATCH_SIZE, visibility_timeout=60):
            for message in messages:
                await queues.delete(queue, message)
                received.append((message.id, b64decode(message.text).decode()))
        return received

    def _decide(self, asked: ToolResult, *, approve: bool, note: str = "") -> None:
        approval_id = _get_details(asked).get("approval_id")
        if asked.error_code != "APPROVAL_REQUIRED" or approval_id is None:
            raise AssertionError(f"The call did not ask for approval: {asked.text}")
        self.run(self.server.approvals.decide(approval_id, approve=approve, by="a test", note=note))


class _Clock:
    offset_seconds = 0.0

    def __call__(self) -> float:
        return time.time() + self.offset_seconds


class _Lifetime:
    """An object that only clients refer to."""


def _get_details(result: ToolResult) -> dict[str, Any]:
    return result.error.get("details", {}) if result.error else {}


def _copy_app(
    original: func.FunctionApp, app: func.FunctionApp, server: Server, *, keep_lifespan: bool
) -> None:
    """Serve the functions of `original` from `app`, so that it keeps its own settings and store."""
    for builder, function in zip(get_function_builders(original), list_functions(original), strict=True):
        if not function.get_user_function().__module__.startswith("toolcrib."):
            get_function_builders(app).append(builder)
    original_server = get_server(original)
    if original_server is None:
        return
    server.add_hooks(original_server.middleware, original_server.lifespan if keep_lifespan else None)
    server.audit_sinks = list(original_server.audit_sinks)
    server.ignored_arguments |= original_server.ignored_arguments
    for definitions, search in original_server.registrations:
        bind_definitions(app, server, definitions, HostLimits(app, "", None), search=search)


def _dispose_server(server: Server, directory: str) -> None:
    """Runs when the last client is collected, on any thread, or when the interpreter exits."""
    closing = asyncio.run_coroutine_threadsafe(server.close(), _get_event_loop())
    closing.add_done_callback(lambda _: shutil.rmtree(directory, ignore_errors=True))
    if not threading.main_thread().is_alive():  # The loop's thread is about to be stopped.
        with suppress(TimeoutError):
            closing.result(_EXIT_TIMEOUT_SECONDS)


def _build_caller_header(caller: Caller) -> dict[str, str]:
    return {_CALLER_HEADER: json.dumps(caller.as_json())}


def _read_caller_header(context: CallContext) -> Caller:
    header = context.headers.get(_CALLER_HEADER)
    return Caller(kind="key") if header is None else Caller.from_json(json.loads(header))


@cache
def _get_event_loop() -> asyncio.AbstractEventLoop:
    """One lasting loop, as in the worker: pooled connections and unfinished writes outlive a call."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="toolcrib-testing", daemon=True).start()
    return loop
