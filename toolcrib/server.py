"""The `Server`. The triggers, the queue worker, the commands and the test client are its adapters."""

import inspect
import logging
import os
from annotationlib import Format
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from toolcrib.chain import build_chain
from toolcrib.config.settings import Settings, load_settings
from toolcrib.content import Result
from toolcrib.context import CallNext, Middleware
from toolcrib.definitions import listing
from toolcrib.definitions.model import DEFAULT_TIMEOUT, Definition, Prompt, Resource, Tool
from toolcrib.definitions.validation import add_error_context, resolve_read_first, validate_definition
from toolcrib.errors import DefinitionError
from toolcrib.middleware.deadline import get_max_timeout
from toolcrib.middleware.lifespan import LifespanRunner, build_startup
from toolcrib.middleware.runtime import Runtime
from toolcrib.screening.known_secrets import register_secret_settings
from toolcrib.screening.redaction import install_log_redaction
from toolcrib.storage.store import Store
from toolcrib.suite import Suite
from toolcrib.telemetry.audit import AuditSink
from toolcrib.text import format_suggestion

if TYPE_CHECKING:
    from toolcrib.approvals.requests import Approvals
    from toolcrib.writes.claims import Claims
    from toolcrib.writes.completions import Completions

log = logging.getLogger("toolcrib")

type Lifespan = Callable[[Server], AbstractAsyncContextManager[Any]]
"""An `asynccontextmanager` function that takes the server. What it yields becomes `Server.state`."""

_QUIET_CLOSE_SECONDS = 0.2
_CLEANUP_TIMEOUT_SECONDS = 2


class Registration(NamedTuple):
    """Definitions as their suites declared them, and whether tool search hides those that are not pinned."""

    definitions: Sequence[Definition]
    search: bool


class Server(Runtime):
    """Serves suites: it owns their settings, store, middleware, lifespan and background tasks.

    `register` builds one and binds it to a function app. Declare a parameter of this type in a tool or a
    provider to receive it. As an async context manager, it starts on entry and closes on exit.

    Args:
        *suites: What it serves.
        search: List only the pinned tools, and offer the others through tool search.
        middleware: Functions `async (context, call_next) -> Result`, outermost first.
        lifespan: Entered before the first call, and exited by `close`.
        audit_sinks: Functions that take each audit record. By default records go to a logger.
        settings: By default those of the environment and host.json.
        store: By default the one that the settings name.

    Raises:
        DefinitionError: If a definition cannot be served.
    """

    def __init__(
        self,
        *suites: Suite,
        search: bool = False,
        middleware: Iterable[Middleware] = (),
        lifespan: Lifespan | None = None,
        audit_sinks: Iterable[AuditSink] | None = None,
        settings: Settings | None = None,
        store: Store | None = None,
    ) -> None:
        super().__init__(settings or load_settings(), store)
        install_log_redaction()
        self.registrations: list[Registration] = []
        self.lifespan: Lifespan | None = None
        self._lifespan_runner: LifespanRunner | None = None
        self._chains: dict[Definition, CallNext] = {}
        if audit_sinks is not None:
            self.audit_sinks = list(audit_sinks)
        self.add_hooks(middleware, lifespan)
        if suites:
            self.add_definitions([each for suite in suites for each in suite.definitions], search=search)

    @property
    def state(self) -> Any:
        """What the lifespan yielded, or None while it is not running."""
        return self._lifespan_runner and self._lifespan_runner.state

    def list_tools(self) -> list[dict[str, Any]]:
        """Return the entries of MCP's `tools/list`. Tools that only tool search offers are left out."""
        hidden_tools = set(self.hidden_tools)
        return [listing.describe_tool(tool) for tool in self.tools.values() if tool not in hidden_tools]

    def list_resources(self) -> list[dict[str, Any]]:
        """Return the entries of `resources/list`, which have a `uri`, and of `resources/templates/list`."""
        return [listing.describe_resource(each) for each in self.definitions if isinstance(each, Resource)]

    def list_prompts(self) -> list[dict[str, Any]]:
        """Return the entries of `prompts/list`."""
        return [listing.describe_prompt(each) for each in self.definitions if isinstance(each, Prompt)]

    async def call_tool(
        self,
        name: str,
        arguments: Mapping[str, Any] | None = None,
        *,
        headers: Mapping[str, str] | None = None,
    ) -> Result:
        """Call a tool in this process, with every safeguard.

        With keys, the caller is the key's holder: checking the key is the host's job. Under Entra,
        `headers` must have an Authorization header.

        Args:
            name: The tool's name.
            arguments: JSON data.
            headers: HTTP request headers, such as an Idempotency-Key.

        Returns:
            The success or the failure.

        Raises:
            LookupError: If there is no such tool.
        """
        if name not in self.tools:
            raise LookupError(f"There is no tool named {name!r}.{format_suggestion(name, self.tools)}")
        return await self.call(self.tools[name], dict(arguments or {}), headers or {})

    async def read_resource(self, uri: str, *, headers: Mapping[str, str] | None = None) -> Result:
        """Read a resource, as `call_tool` calls a tool. Raises LookupError if none matches `uri`."""
        resources = [each for each in self.definitions if isinstance(each, Resource)]
        for resource in sorted(resources, key=lambda each: bool(each.template.names)):  # Fixed URIs first.
            if resource.template.match(uri) is not None:
                return await self.call(resource, {}, headers or {}, uri=uri)
        raise LookupError(f"No resource matches {uri!r}.")

    async def get_prompt(
        self,
        name: str,
        arguments: Mapping[str, Any] | None = None,
        *,
        headers: Mapping[str, str] | None = None,
    ) -> Result:
        """Render a prompt, as `call_tool` calls a tool. Raises LookupError if there is no such prompt."""
        for definition in self.definitions:
            if isinstance(definition, Prompt) and definition.name == name:
                return await self.call(definition, dict(arguments or {}), headers or {})
        raise LookupError(f"There is no prompt named {name!r}.")

    async def start(self) -> None:
        """Enter the lifespan now, instead of at the first call.

        Raises:
            ToolError: If the lifespan fails. The cause is logged.
        """
        if self._lifespan_runner:
            await self._lifespan_runner.start()

    async def close(self) -> None:
        """Wait up to `functionTimeout` for running writes, then exit the lifespan and close the store."""
        lease_seconds = self.settings.lease_seconds
        if self._lifespan_runner:
            await self._lifespan_runner.finish_calls(DEFAULT_TIMEOUT)
        if not await self.background_tasks.drain(_QUIET_CLOSE_SECONDS):
            log.warning(
                "Waiting up to %g seconds for a write that is still running. "
                "Ctrl-C leaves its outcome unknown.",
                lease_seconds,
            )
            await self.background_tasks.drain(lease_seconds)
        await self.cleanup_tasks.drain(_CLEANUP_TIMEOUT_SECONDS)
        if self._lifespan_runner:
            await self._lifespan_runner.stop()
        await self.resources.close()

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    # The rest is for adapters.

    @property
    def approvals(self) -> Approvals:
        from toolcrib.approvals.requests import Approvals

        return Approvals(self.store, self.clock, self.settings)

    @property
    def claims(self) -> Claims:
        from toolcrib.writes.claims import get_claims

        return get_claims(self)

    @property
    def completions(self) -> Completions:
        from toolcrib.writes.completions import Completions

        return Completions(self.store, self.clock)

    def call(
        self,
        definition: Definition,
        arguments: dict[str, Any],
        headers: Mapping[str, str],
        *,
        uri: str = "",
        parse_error: str | None = None,
    ) -> Awaitable[Result]:
        # One chain for a definition, however it is reached, since it holds the rate limit. It is built on
        # the first call: most of a large app's tools are never called on a given instance.
        chain = self._chains.get(definition)
        if chain is None:
            self._register_secrets()
            startup = build_startup(definition, self._lifespan_runner)
            chain = self._chains[definition] = build_chain(definition, self, startup=startup)
        return chain(self.create_context(definition, arguments, headers, uri, parse_error))

    def build_task_chain(
        self, tool: Tool, admission: Middleware, claim: Middleware | None = None
    ) -> CallNext:
        self._register_secrets()
        return build_chain(tool, self, task_admission=admission, task_claim=claim)

    def add_hooks(self, middleware: Iterable[Middleware], lifespan: Lifespan | None) -> None:
        """Append `middleware`, and set the lifespan, for every definition of the server."""
        if callable(middleware):
            raise DefinitionError("middleware= takes a list: middleware=[log_calls].")
        middleware = list(middleware)
        for stage in middleware:
            _validate_middleware(stage)
        if lifespan is not None and lifespan is not self.lifespan:
            if self.lifespan is not None:
                raise DefinitionError("The app has a lifespan already. Enter both in one function.")
            open_manager = _to_context_manager_function(lifespan)
            self.lifespan, self._lifespan_runner = lifespan, LifespanRunner(lambda: open_manager(self))
        self.middleware += [stage for stage in middleware if stage not in self.middleware]
        self._chains.clear()

    def add_definitions(
        self,
        declared: Sequence[Definition],
        *,
        search: bool = False,
        validate: Callable[[Definition, bool], None] | None = None,
    ) -> list[Definition]:
        """Add copies of `declared`, and the built-in tools that they need. On a DefinitionError, add nothing.

        Args:
            declared: Definitions of suites.
            search: Whether to hide the tools that are not pinned.
            validate: An adapter's own check of a definition and whether it is listed.

        Returns:
            The definitions that were added and are listed.
        """
        definitions = [self._copy_with_defaults(each) for each in self._add_builtins(declared, search)]
        for definition in definitions:
            with add_error_context(definition):
                validate_definition(definition)
        tools = [*self.tools.values(), *(each for each in definitions if isinstance(each, Tool))]
        names = {(each.kind, each.name.lower()) for each in self.definitions}
        listed, hidden = [], []
        for index, definition in enumerate(definitions):
            with add_error_context(definition):
                if isinstance(definition, Tool) and definition.read_first:
                    required_read = resolve_read_first(definition, definition.read_first, tools)
                    definition = definitions[index] = replace(definition, required_read=required_read)
                if (
                    search
                    and isinstance(definition, Tool)
                    and not (definition.pinned or definition.is_builtin)
                ):
                    hidden.append(definition)
                    is_listed = False
                else:
                    listed.append(definition)
                    is_listed = True
                if validate:
                    validate(definition, is_listed)
                if (definition.kind, definition.name.lower()) in names:
                    raise DefinitionError(f"Another {definition.kind} has that name, ignoring case.")
                names.add((definition.kind, definition.name.lower()))

        self.registrations.append(Registration(tuple(declared), search))
        self.definitions += definitions
        self.tools |= {each.name: each for each in definitions if isinstance(each, Tool)}
        self.hidden_tools += hidden
        self._chains.clear()
        return listed

    def _add_builtins(self, declared: Sequence[Definition], search: bool) -> list[Definition]:
        definitions = list(declared)
        if search and not any(registration.search for registration in self.registrations):
            from toolcrib.search.tools import build_search_definitions

            definitions = [*build_search_definitions(), *definitions]
        if any(map(_is_background, declared)) and not any(map(_is_background, self.definitions)):
            from toolcrib.tasks.status import build_status_tool

            definitions.append(build_status_tool())
        return definitions

    def _copy_with_defaults(self, definition: Definition) -> Definition:
        default_timeout: float = DEFAULT_TIMEOUT
        if _is_background(definition) or self.settings.lease_seconds < DEFAULT_TIMEOUT:
            default_timeout = get_max_timeout(self.settings)
        return replace(definition, default_timeout=default_timeout)

    def _register_secrets(self) -> None:
        """An app may set variables after `register`, so this waits for a call."""
        register_secret_settings(os.environ)
        register_secret_settings(self.settings.environment)


def _is_background(definition: Definition) -> bool:
    return isinstance(definition, Tool) and definition.background


def _validate_middleware(stage: Any) -> None:
    try:
        inspect.signature(stage, annotation_format=Format.FORWARDREF).bind("context", "call_next")
    except TypeError:
        raise DefinitionError(
            f"Middleware is a function `async def (context, call_next) -> Result`; got {stage!r}."
        ) from None


def _to_context_manager_function(lifespan: Any) -> Lifespan:
    if inspect.isasyncgenfunction(lifespan):
        return asynccontextmanager(lifespan)
    advice = f"lifespan= takes an @asynccontextmanager function of the Server; got {lifespan!r}."
    if not callable(lifespan) or inspect.iscoroutinefunction(lifespan):
        raise DefinitionError(advice)
    if inspect.isgeneratorfunction(inspect.unwrap(lifespan)):
        raise DefinitionError(advice)
    try:
        inspect.signature(lifespan, annotation_format=Format.FORWARDREF).bind("server")
    except TypeError:
        raise DefinitionError(advice) from None
    function: Lifespan = lifespan
    return function
