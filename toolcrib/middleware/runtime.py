"""What the stages of one server share, and how stages are composed."""

import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import Placeholder, cached_property, partial
from random import Random
from typing import TYPE_CHECKING, Any

from toolcrib.caller import Caller
from toolcrib.concurrency import BackgroundTasks, Resources
from toolcrib.config.settings import Settings
from toolcrib.content import Result
from toolcrib.context import CallContext, CallNext, Middleware
from toolcrib.definitions.model import Definition, Tool
from toolcrib.injection import ServerValue
from toolcrib.storage import open_queues, open_store
from toolcrib.storage.store import Store
from toolcrib.storage.switches import Switches
from toolcrib.telemetry.audit import AuditSink, log_record

if TYPE_CHECKING:
    from toolcrib.auth.tokens import Verifier
    from toolcrib.storage.queues import Queues


class Runtime(ServerValue, ABC):
    """The part of `Server` that stages and features use. They are in lower layers, so cannot import it."""

    def __init__(self, settings: Settings, store: Store | None = None) -> None:
        self.resources = Resources()
        self.settings = settings
        self.background_tasks = BackgroundTasks()
        self.cleanup_tasks = BackgroundTasks()
        """Functions with yielding providers. Unlike a write, a hung one must not delay shutdown."""
        self.audit_sinks: list[AuditSink] = [log_record]
        self.middleware: list[Middleware] = []
        self.definitions: list[Definition] = []
        self.tools: dict[str, Tool] = {}
        self.hidden_tools: list[Tool] = []
        """Those that only tool search offers."""
        self.ignored_arguments: set[str] = set()
        self._custom_store = store
        if store is not None:
            self.store = store
        # Its own generator, so that an author's random.seed() cannot make correlation ids repeat.
        self._random = Random()

        # The test client replaces these.
        self.clock: Callable[[], float] = time.time
        self.clock_id: str | None = None
        """Names a simulated clock. Its own rows expire without confirmation by the store's clock."""
        self.identify: Callable[[CallContext], Caller] | None = None
        self.overrides: Mapping[Callable[..., Any], Any] = {}

    @property
    def settings(self) -> Settings:
        return self.resources.get(Settings)

    @settings.setter
    def settings(self, settings: Settings) -> None:
        self.resources.set(Settings, settings)  # There, credentials find them through the call's context.

    @cached_property
    def store(self) -> Store:
        store = open_store(self.settings)
        self.resources.on_close(store.close)
        return store

    @cached_property
    def queues(self) -> Queues:
        queues = open_queues(self.settings, store=self._custom_store)
        self.resources.on_close(queues.close)
        return queues

    @cached_property
    def switches(self) -> Switches:
        return Switches(self.store, self.clock)

    @cached_property
    def verifier(self) -> Verifier:
        from toolcrib.auth.tokens import Verifier

        assert self.settings.entra is not None
        return Verifier(self.settings.entra)

    def create_context(
        self,
        definition: Definition,
        arguments: dict[str, Any],
        headers: Mapping[str, str],
        uri: str = "",
        parse_error: str | None = None,
    ) -> CallContext:
        """Build the context of a new call, whose timeout starts now."""
        return CallContext(
            tool_name=definition.name,
            kind=definition.kind,
            arguments=arguments,
            raw_arguments=arguments,
            headers=headers,
            uri=uri,
            parse_error=parse_error,
            correlation_id=f"{self._random.getrandbits(128):032x}",
            deadline=time.monotonic() + definition.response_timeout,
            resources=self.resources,
        )

    @abstractmethod
    async def start(self) -> None:
        """Enter the lifespan, unless it is running. Raises ToolError."""

    @abstractmethod
    def call(
        self, definition: Definition, arguments: dict[str, Any], headers: Mapping[str, str]
    ) -> Awaitable[Result]:
        """Pass a new call through the chain of `definition`."""

    @abstractmethod
    def build_task_chain(
        self, tool: Tool, admission: Middleware, claim: Middleware | None = None
    ) -> CallNext:
        """Build the chain that runs one task, with its `admission` and, for a write, its `claim` stage."""


def compose(stages: Iterable[Middleware | None], handler: CallNext) -> CallNext:
    """Wrap `handler` in `stages`, outermost first. None stands for a stage that is not needed."""
    for stage in reversed(list(stages)):
        if stage is not None:
            handler = partial(stage, Placeholder, handler)  # type: ignore[arg-type]
    return handler
