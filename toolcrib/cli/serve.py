"""`toolcrib serve`."""

import argparse
import contextlib
import gc
import json
import logging
import os
import socket
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from toolcrib.cli.output import CommandError, log_to_stderr, print_text
from toolcrib.config.files import AppFileError, read_local_settings
from toolcrib.config.settings import MCP_PATH, Settings, SettingsError, load_settings
from toolcrib.emulator.app import LoadedApp, find_script, load_app
from toolcrib.emulator.errors import StartupError
from toolcrib.emulator.extension import Extension
from toolcrib.emulator.http import RequestGuard
from toolcrib.emulator.http_triggers import HttpTriggers
from toolcrib.emulator.process import install_nonblocking_streams, limit_thread_join
from toolcrib.emulator.server import HttpServer, Router, ServerOptions, open_listener
from toolcrib.functions.register import get_server
from toolcrib.telemetry import audit
from toolcrib.telemetry.otlp import export_telemetry

_WILDCARD_ADDRESSES = ("", "0.0.0.0", "::")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run)
    add = parser.add_argument
    add(
        "app",
        nargs="?",
        type=Path,
        default=Path(),
        metavar="APP_DIR",
        help="the directory of function_app.py",
    )
    add(
        "--port",
        type=_parse_port,
        default=ServerOptions.port,
        help="0 picks a free port (default: %(default)s)",
    )
    add("--host", default=ServerOptions.host, help="the address to listen on (default: %(default)s)")
    add("--key", help="require this key; TOOLCRIB_KEY keeps it off the command line")
    add("--allow-host", action="append", default=[], metavar="NAME", help="also accept this Host")
    add("--allow-origin", action="append", default=[], metavar="URL", help="also accept this Origin")
    add("--dev", action="store_true", help="every role, fresh state and a link for approving; loopback only")
    add("--reload", action="store_true", help="restart when the app's files change")


def run(arguments: argparse.Namespace) -> int:
    install_nonblocking_streams()
    log_to_stderr(logging.INFO)
    for handler in logging.getLogger().handlers:
        handler.setFormatter(_IndentingFormatter(handler.formatter or logging.Formatter()))
    try:
        directory = find_script(arguments.app).parent
        with _create_overrides(arguments) as overrides:
            environment = {**read_local_settings(directory), **os.environ, **overrides}
            options = ServerOptions(
                host=arguments.host,
                port=arguments.port,
                key=environment.get("TOOLCRIB_KEY"),
                allowed_hosts=arguments.allow_host,
                allowed_origins=arguments.allow_origin,
            )
            if options.allows_remote_access:
                options.check_remote_access(load_settings(environment, directory))
            if arguments.reload:
                _serve_and_reload(directory, options, overrides)
            else:
                _serve(directory, options, overrides)
    except (StartupError, AppFileError, SettingsError) as error:
        raise CommandError(str(error)) from None
    limit_thread_join(exit_status=0)
    return 0


class _IndentingFormatter(logging.Formatter):
    """Indents continuation lines, so that a caller's text in a log message cannot forge an audit record."""

    def __init__(self, inner: logging.Formatter) -> None:
        super().__init__()
        self._inner = inner

    def format(self, record: logging.LogRecord) -> str:
        return "\n  ".join(self._inner.format(record).splitlines())


@contextlib.contextmanager
def _create_overrides(arguments: argparse.Namespace) -> Iterator[dict[str, str]]:
    """Yield the environment variables that the flags set. They stay the same across reloads."""
    overrides = {}
    if arguments.key is not None:
        overrides["TOOLCRIB_KEY"] = arguments.key
    if not arguments.dev:
        yield overrides
        return

    import secrets
    import tempfile

    with tempfile.TemporaryDirectory(prefix="toolcrib-dev-", ignore_cleanup_errors=True) as state_directory:
        overrides["TOOLCRIB_DEV"] = "1"
        overrides["TOOLCRIB_STATE"] = str(Path(state_directory, "state.db"))
        overrides["TOOLCRIB_DEV_SECRET"] = secrets.token_urlsafe(32)
        yield overrides


def _serve(directory: Path, options: ServerOptions, overrides: dict[str, str]) -> None:
    with open_listener(options.host, options.port) as listener:
        os.chdir(directory)
        authority = _format_authority(listener)
        gc.disable()  # Start-up objects are permanent, so collections need never traverse them.
        loaded = load_app(directory, {**overrides, "WEBSITE_HOSTNAME": authority})
        settings = load_settings(directory=directory)
        extension = Extension(loaded)
        router = _build_router(loaded, extension, options, settings)
        app_server = get_server(loaded.app)
        on_shutdown = app_server.close if app_server else None
        audit_sinks = app_server.audit_sinks if app_server else []
        get_app_queues = (lambda: app_server.queues) if app_server else None
        server = HttpServer(
            router, loaded.functions, settings, on_shutdown=on_shutdown, get_app_queues=get_app_queues
        )
        with export_telemetry(settings), audit.redirect_to_stderr(audit_sinks, readable=settings.dev):
            server.handle_signals()
            _print_endpoint(extension, f"http://{authority}{MCP_PATH}", requires_key=options.key is not None)
            _print_approvals_url(loaded, settings)
            gc.freeze()
            gc.enable()
            server.run(listener)


def _build_router(
    loaded: LoadedApp, extension: Extension, options: ServerOptions, settings: Settings
) -> Router:
    hosts = list(options.allowed_hosts)
    if options.host not in _WILDCARD_ADDRESSES:
        hosts.append(options.host)
    guard = RequestGuard(key=options.key, hosts=hosts, origins=options.allowed_origins)
    authenticate = None
    if settings.entra:
        from toolcrib.emulator.entra import EntraAuthenticator

        authenticate = EntraAuthenticator(settings, guard).authenticate
    return Router(extension, guard, http_triggers=HttpTriggers(loaded), authenticate=authenticate)


def _serve_and_reload(directory: Path, options: ServerOptions, overrides: dict[str, str]) -> None:
    from toolcrib.emulator.reload import run_and_reload

    with open_listener(options.host, options.port) as listener:
        port = listener.getsockname()[1]
    command = [sys.executable, "-m", "toolcrib", "serve", str(directory), f"--host={options.host}"]
    command.append(f"--port={port}")
    command += [f"--allow-host={host}" for host in options.allowed_hosts]
    command += [f"--allow-origin={origin}" for origin in options.allowed_origins]
    run_and_reload(command, directory, {**os.environ, **overrides})


def _format_authority(listener: socket.socket) -> str:
    address, port = listener.getsockname()[:2]
    if address in _WILDCARD_ADDRESSES:
        address = "::1" if address == "::" else "127.0.0.1"
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"


def _print_endpoint(extension: Extension, url: str, *, requires_key: bool) -> None:
    server: dict[str, Any] = {"type": "http", "url": url}
    entry: dict[str, Any] = {"servers": {extension.config.server_name or "toolcrib": server}}
    if requires_key:
        server["headers"] = {"x-functions-key": "${input:mcp-key}"}
        entry["inputs"] = [{"type": "promptString", "id": "mcp-key", "description": "Key", "password": True}]
    catalog = extension.catalog
    resource_count = len(catalog.resources) + len(catalog.templates)
    print_text(
        f"MCP endpoint: {url}\n"
        f"Tools: {len(catalog.tools)}, resources: {resource_count}, prompts: {len(catalog.prompts)}\n\n"
        f"For VS Code, in .vscode/mcp.json:\n{json.dumps(entry, indent=2)}"
    )


def _print_approvals_url(loaded: LoadedApp, settings: Settings) -> None:
    secret = settings.environment.get("TOOLCRIB_DEV_SECRET") if settings.dev else None
    if secret:
        print_text(f"\nState, for this run only: {settings.state}")
    if not any(function.name == "toolcrib_approvals" for function in loaded.functions):
        return
    if secret:
        print_text(
            f"To approve, open this link once. Keep it from agents:\n{settings.approvals_url}?dev={secret}"
        )
    elif settings.entra:
        print_text(f"\nApprovals: {settings.approvals_url}")


def _parse_port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError("a port is a number from 0 to 65535")
    return int(text)
