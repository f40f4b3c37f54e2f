"""One request as it passes through a chain, and the record of what happened to it."""

from collections.abc import Awaitable, Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import datetime
from math import inf
from threading import Lock
from time import monotonic
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import msgspec

from toolcrib.caller import UNAUTHENTICATED_CALLER, Caller
from toolcrib.concurrency import Resources
from toolcrib.content import Result
from toolcrib.errors import ToolError
from toolcrib.injection import ServerValue

if TYPE_CHECKING:
    import asyncio

type Origin = Literal["function", "cache", "fallback", "last_good", "replay"]


class Scope(NamedTuple):
    values: dict[str, Any]
    """As JSON data, with secrets masked."""
    digest: str
    """Of the unmasked values."""


@dataclass(frozen=True)
class Attempt(ServerValue):
    """One execution of a write. Declare a parameter of this type to receive it.

    Attributes:
        id: Pass it to your back end, and look it up there in `reconcile`.
        started_at: When the attempt claimed its action.
    """

    id: str
    started_at: datetime


class CallRecord(msgspec.Struct, kw_only=True):
    """What the stages found out about a call. Audit records and spans are built from it.

    Attributes:
        caller: The authenticated caller, or None if authentication failed.
        captured_arguments: If spans capture content: the validated arguments as redacted JSON text.
        served_from: "function", "cache", "fallback", "last_good" or "replay".
        retry_count: How often the function ran again after a transient failure.
        approval_id: The approval request that the call created or found.
        approval_state: The state of that request: "pending", "approved" or "denied".
        attempt_id: The `Attempt.id` of a write that claimed its action.
        task_id: The background task that the call submitted, ran or read.
        trace_id: The W3C trace id of the call's span.
    """

    caller: Caller | None = None
    captured_arguments: str | None = None
    served_from: Origin = "function"
    retry_count: int = 0
    approval_id: str | None = None
    approval_state: str | None = None
    attempt_id: str | None = None
    task_id: str | None = None
    trace_id: str | None = None

    def __repr__(self) -> str:
        return f"CallRecord(served_from={self.served_from!r}, retry_count={self.retry_count})"


class SideEffectTracker:
    """Whether a call may have changed something. A claim is released only if it cannot have. Thread-safe."""

    has_started = False
    has_returned = False
    lease_end = inf
    """For a write: when other instances may consider it crashed, on the monotonic clock."""
    detached_task: asyncio.Task[Result] | None = None
    """The task of a write, which continues after the call's deadline."""
    _is_closed = False
    _possible_write_count = 0

    def __init__(self) -> None:
        self._lock = Lock()

    @property
    def may_have_written(self) -> bool:
        return self._possible_write_count > 0

    def try_start(self, deadline: float) -> bool:
        """Record that the function starts now. Return False if it is too late for that."""
        with self._lock:
            if self._is_closed or monotonic() >= min(deadline, self.lease_end):
                return False
            self.has_started = True
            return True

    def try_abandon(self) -> bool:
        """Prevent the function from ever starting. Return False if it has started."""
        with self._lock:
            if not self.has_started:
                self._is_closed = True
            return not self.has_started

    def record_return(self) -> None:
        """Record that the function took effect."""
        self.has_returned = True

    def begin_write(self) -> None:
        """Count a request that may change something, before it is sent. Raises ToolError to prevent it."""
        with self._lock:
            if self._is_closed or monotonic() >= self.lease_end:
                message = "The attempt has failed or its lease has ended, so nothing was sent."
                raise ToolError("TIMEOUT", message)
            self._possible_write_count += 1

    def record_rejected_write(self) -> None:
        """Discount a request of `begin_write` that certainly had no effect."""
        with self._lock:
            self._possible_write_count -= 1

    def record_possible_write(self) -> None:
        """Count an effect that cannot be ruled out, such as that of a failed commit."""
        with self._lock:
            self._possible_write_count += 1

    def close(self) -> None:
        """Refuse all further writes, such as those of tasks that `asyncio.gather` left running."""
        with self._lock:
            self._is_closed = True


class CallContext(ServerValue, msgspec.Struct, frozen=True, kw_only=True, eq=False):
    """An immutable request. Middleware receives it, and so does a parameter of this type.

    Attributes:
        tool_name: The name of the tool, resource or prompt.
        kind: "tool", "resource" or "prompt".
        arguments: In your middleware, the JSON data that the client sent, not yet validated. In a function,
            the validated arguments.
        uri: The URI of a resource read, and otherwise empty.
        caller: Who is calling.
        tenant: Always None: an app cannot declare tenants yet.
        correlation_id: The id under which errors, logs, spans and audit records name the call.
        is_background_run: True while a worker runs a task. The call that submitted it had False.
        record: What has happened to the call so far.
    """

    tool_name: str
    kind: str = "tool"
    arguments: Mapping[str, Any] = {}
    uri: str = ""
    caller: Caller = UNAUTHENTICATED_CALLER
    tenant: str | None = None
    correlation_id: str = ""
    is_background_run: bool = False
    record: CallRecord = msgspec.field(default_factory=CallRecord)

    # The other fields are for the library's own stages.
    headers: Mapping[str, str] = {}
    raw_arguments: dict[str, Any] = {}
    parse_error: str | None = None
    """Why the adapter could not parse the arguments."""
    token: str | None = None
    """The caller's verified access token. It is only ever exchanged, never forwarded."""
    deadline: float = inf
    """When the caller stops waiting, on the monotonic clock."""
    scope: Scope | None = None
    attempt: Attempt | None = None
    bypass_cache: bool = False
    effects: SideEffectTracker = msgspec.field(default_factory=SideEffectTracker)
    provided_values: dict[Any, Any] = {}
    """The values that this call has injected, by provider or type."""
    resources: Resources = msgspec.field(default_factory=Resources)

    @property
    def seconds_left(self) -> float:
        """The time until the call's deadline."""
        return self.deadline - monotonic()

    def get_header(self, name: str) -> str | None:
        """Return the value of the HTTP request header `name`, in any letter case, or None."""
        name = name.lower()
        if name not in "".join(self.headers).lower():  # Every call looks for a traceparent, usually in vain.
            return None
        for header, value in self.headers.items():
            if header.lower() == name:
                return value
        return None

    def __repr__(self) -> str:
        # The headers and arguments may hold credentials.
        return f"CallContext(tool_name={self.tool_name!r}, correlation_id={self.correlation_id!r})"


type CallNext = Callable[[CallContext], Awaitable[Result]]
"""The rest of a chain."""

type Middleware = Callable[[CallContext, CallNext], Awaitable[Result]]
"""`async def (context, call_next) -> Result`. It continues with `await call_next(context)`."""

current_context: ContextVar[CallContext | None] = ContextVar("toolcrib_context", default=None)
