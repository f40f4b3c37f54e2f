"""Connects a command to its target: the local app, in this process, or a URL."""

import argparse
import asyncio
import contextlib
import logging
import os
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from toolcrib.cli.output import CommandError, UsageError, log_to_stderr, print_json
from toolcrib.config.settings import SettingsError
from toolcrib.config.urls import is_loopback
from toolcrib.emulator.errors import StartupError
from toolcrib.protocol.client import McpClient, connect
from toolcrib.protocol.contract import Contract
from toolcrib.protocol.errors import McpClientError

if TYPE_CHECKING:
    from toolcrib.server import Server


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options that select the target."""
    location = parser.add_mutually_exclusive_group()
    location.add_argument("--app", type=Path, default=Path(), metavar="DIR", help="a local app (default: .)")
    location.add_argument("--url", help="a running server; a bearer token is read from TOOLCRIB_TOKEN")
    parser.add_argument("--key", help="that server's key; TOOLCRIB_KEY keeps it off the command line")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run_with_client[T](
    arguments: argparse.Namespace,
    operation: Callable[[McpClient], Awaitable[T]],
    on_result: Callable[[T], None] = lambda result: None,
) -> T:
    """Open a client to the app or URL in `arguments`, and return the result of `operation`.

    Args:
        arguments: The options that `add_arguments` declares.
        operation: Sends the command's requests.
        on_result: Called with the result at once, before waiting for a local write that is still running.

    Raises:
        CommandError: The app does not load, or a request failed.
    """
    try:
        if arguments.url is None:
            return _run_locally(arguments.app, operation, on_result)
        result = asyncio.run(_run_remotely(arguments.url, arguments.key, operation))
        on_result(result)
        return result
    except (StartupError, SettingsError, McpClientError) as error:
        if arguments.json and isinstance(error, McpClientError):
            print_json({"error": {"code": error.code, "message": str(error)}})
        raise CommandError(str(error)) from None


def load_server(directory: Path) -> Server:
    """Import the app in `directory`, and return its server.

    Raises:
        CommandError: The app does not load, or registers no suite.
    """
    from toolcrib.emulator.app import find_script, load_app
    from toolcrib.functions.register import get_server

    try:
        directory = find_script(directory).parent
        with contextlib.chdir(directory), contextlib.redirect_stdout(sys.stderr):
            server = get_server(load_app(directory).app)
    except StartupError as error:
        raise CommandError(str(error)) from None
    if server is None:
        raise CommandError(f"The app in {directory} registers no suite.")
    return server


async def read_complete_contract(client: McpClient) -> Contract:
    """Return the contract of the server that `run_with_client` opened.

    Raises:
        CommandError: A local app declares an MCP function that it does not list.
    """
    if names := ", ".join(getattr(client, "unlisted_functions", ())):
        raise CommandError(
            f"The contract would be incomplete: the host cannot load the functions {names}. "
            "Fix the cause that is logged above."
        )
    return await Contract.read(client)


def _run_locally[T](
    directory: Path, operation: Callable[[McpClient], Awaitable[T]], on_result: Callable[[T], None]
) -> T:
    from toolcrib.cli.local_app import LocalAppClient
    from toolcrib.emulator.app import find_script

    stdout = sys.stdout

    async def run_operation(client: LocalAppClient) -> T:
        try:
            await client.open()
            result = await operation(client)
            with contextlib.redirect_stdout(stdout):
                on_result(result)
            return result
        finally:
            await client.close()

    log_to_stderr(logging.WARNING)
    directory = find_script(directory).parent
    # The app's own output goes to stderr, so that stdout holds only the command's.
    with contextlib.chdir(directory), contextlib.redirect_stdout(sys.stderr):
        client = LocalAppClient(directory, lambda: build_credential_headers(key=None))
        return asyncio.run(run_operation(client))


async def _run_remotely[T](url: str, key: str | None, operation: Callable[[McpClient], Awaitable[T]]) -> T:
    headers = build_credential_headers(key or os.environ.get("TOOLCRIB_KEY"))
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.port != 0 and url.isprintable()
    except ValueError:
        is_valid = False
    if not is_valid or not parts.hostname:
        raise UsageError("--url must look like https://host/runtime/webhooks/mcp.")
    if (headers or "code=" in parts.query) and parts.scheme == "http" and not is_loopback(parts.hostname):
        raise UsageError("A key or token goes to another machine only over https.")
    async with connect(url, headers) as client:
        return await operation(client)


def build_credential_headers(key: str | None) -> dict[str, str]:
    """Return the headers for `key`, and for the bearer token in TOOLCRIB_TOKEN.

    Raises:
        UsageError: Either contains a character that is invalid in a header.
    """
    headers = {"x-functions-key": key.strip()} if key else {}
    if token := os.environ.get("TOOLCRIB_TOKEN", "").strip():
        headers["Authorization"] = f"Bearer {token}"
    if not all(value.isascii() and value.isprintable() for value in headers.values()):
        raise UsageError("The key or token holds a character that a header cannot carry.")
    return headers
