"""Bind a `Server` to a function app."""

import logging
from collections.abc import Iterable, Sequence

import azure.functions as func

from toolcrib.context import Middleware
from toolcrib.definitions.model import Definition
from toolcrib.errors import DefinitionError
from toolcrib.functions.app import SERVER_ATTRIBUTE
from toolcrib.functions.bindings import get_trigger_name
from toolcrib.functions.limits import HostLimits
from toolcrib.functions.services import add_service_triggers
from toolcrib.functions.triggers import ARGUMENT_NAME, build_trigger
from toolcrib.server import Lifespan, Server
from toolcrib.suite import Suite
from toolcrib.telemetry.tracing import set_exporter_log_levels

log = logging.getLogger("toolcrib")

MAX_LISTED_TOOLS = 128
DEFAULT_CLIENT_PREFIX = "toolcrib___"


def register(
    app: func.FunctionApp,
    *suites: Suite,
    middleware: Iterable[Middleware] = (),
    lifespan: Lifespan | None = None,
    search: bool = False,
    ignore_arguments: Iterable[str] = (),
    client_prefix: str = DEFAULT_CLIENT_PREFIX,
) -> Server:
    """Add an MCP trigger to `app` for each tool, resource and prompt of the suites.

    If any tool writes or needs approval, this also adds the approvals page and a timer. If any runs in the
    background, it adds `get_task` and the queue triggers that do the work. A second call for the same app
    adds to the same server.

    Args:
        app: The function app.
        *suites: What to serve.
        middleware: Functions `async (context, call_next) -> Result`, outermost first. They wrap every call
            of the app after authentication, and can neither change the request nor repeat a write.
        lifespan: An `asynccontextmanager` function that takes the server. It is entered by the first
            invocation, and what it yields becomes `Server.state`.
        search: List only the pinned tools of these suites. Agents find the others with `tool_search`, and
            call them with `call_tool` and `call_write_tool`.
        ignore_arguments: Top-level arguments that a client adds by itself, such as "callId". Any other
            unknown argument is refused.
        client_prefix: What clients put before a tool's name. It counts towards the 64 characters that
            model APIs allow.

    Returns:
        The app's server.

    Raises:
        DefinitionError: Before any trigger is added, for whatever would stop the host or lose a function.
    """
    if not isinstance(app, func.FunctionApp) or not all(isinstance(suite, Suite) for suite in suites):
        raise DefinitionError("Pass the FunctionApp and then each Suite: register(app, orders.suite).")
    if isinstance(ignore_arguments, str):
        raise DefinitionError(f"ignore_arguments takes a list: ignore_arguments=[{ignore_arguments!r}].")
    set_exporter_log_levels()
    server = get_server(app) or Server()
    server.add_hooks(middleware, lifespan)
    definitions = [definition for suite in suites for definition in suite.definitions]
    limits = HostLimits(app, client_prefix, server.settings.lease_seconds)
    bind_definitions(app, server, definitions, limits, search=search)
    server.ignored_arguments.update(ignore_arguments)
    listed_count = len(server.tools) - len(server.hidden_tools)
    if listed_count > MAX_LISTED_TOOLS:
        log.warning(
            "The app lists %d tools; many clients fail above %d. See search=True.",
            listed_count,
            MAX_LISTED_TOOLS,
        )
    return server


def get_server(app: func.FunctionRegister | None) -> Server | None:
    """Return the server that `register` bound to `app`, if it did."""
    server: Server | None = getattr(app, SERVER_ATTRIBUTE, None)
    return server


def bind_definitions(
    app: func.FunctionApp,
    server: Server,
    definitions: Sequence[Definition],
    limits: HostLimits,
    *,
    search: bool,
) -> None:
    """Add `definitions` to `server`, and their triggers to `app`."""
    listed = server.add_definitions(definitions, search=search, validate=limits.validate)
    setattr(app, SERVER_ATTRIBUTE, server)
    for definition in listed:
        trigger = build_trigger(definition, server)
        trigger.__name__ = get_trigger_name(definition)
        app.generic_trigger(arg_name=ARGUMENT_NAME, **limits.bindings[definition])(trigger)
    add_service_triggers(app, server, limits.function_names)
