"""`toolcrib config`."""

import argparse
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path

from toolcrib.auth.claims import get_app_id
from toolcrib.cli.output import CommandError, UsageError, escape_output, print_text
from toolcrib.config.files import AppFileError, read_local_settings
from toolcrib.config.host import load_host_config
from toolcrib.config.settings import Settings, SettingsError
from toolcrib.doctor.clients import CONFIGURATORS, AuthMode, ConfigError, ServerDescription
from toolcrib.protocol.contract import Contract, ContractError
from toolcrib.release.endpoint import Endpoint, EndpointError
from toolcrib.release.portability import DEFAULT_LABEL, find_name_problem


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.set_defaults(run=run)
    add = parser.add_argument
    add("client", metavar="|".join(CONFIGURATORS))
    add("--url", required=True, help="the server; it is not contacted")
    add("--auth", type=str.lower, choices=["key", "entra"], help="default: the app's TOOLCRIB_AUTH")
    add(
        "--app", type=Path, default=Path(), metavar="DIR", help="the app, for settings and tools (default: .)"
    )
    add("--contract", type=Path, metavar="FILE", help="take the tools from this file instead")
    add("--label", default=DEFAULT_LABEL, help=f"the server's name in the client (default: {DEFAULT_LABEL})")
    add("--connection", help="foundry, toolbox: the project's connection (default: the label)")
    add("--audience", help="Entra: the identifier URI (default: from the app's TOOLCRIB_AUDIENCE)")
    add("--client-id", help="claude: a registered client, to sign in with a browser")


def run(arguments: argparse.Namespace) -> int:
    """Print a client's configuration, and return the exit status."""
    # Not argparse's `choices`, which would echo a misplaced URL with its key.
    if (configure := CONFIGURATORS.get(arguments.client.lower())) is None:
        raise UsageError(f"Choose a client: {', '.join(CONFIGURATORS)}.")
    try:
        server = _describe_server(arguments)
        configuration = configure(server)
    except (AppFileError, CommandError, ConfigError, ContractError, EndpointError, SettingsError) as error:
        raise UsageError(str(error)) from None
    print_text(configuration.text)
    notes = [configuration.instructions]
    if server.endpoint.key:
        notes.append("The key in the URL was left out.")
    if server.auth == "none":
        notes.append("It sends no key, since a local server asks for none. If yours does, add --auth key.")
    elif server.auth == "key" and not arguments.auth:
        notes.append("It is for a key. If the server is behind Entra, add --auth entra.")
    print(escape_output("\n".join(notes)), file=sys.stderr)
    return 0


def _describe_server(arguments: argparse.Namespace) -> ServerDescription:
    endpoint = Endpoint.parse(arguments.url)
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]{0,39}", arguments.label):
        raise UsageError("--label is a letter, then up to 39 letters, digits, _ or -.")
    if not arguments.app.is_dir():
        raise UsageError(f"{arguments.app} is not a directory. --app must contain function_app.py.")
    environment = {**read_local_settings(arguments.app), **os.environ}
    mcp = load_host_config(arguments.app, environment).mcp
    return ServerDescription(
        endpoint=endpoint,
        auth=arguments.auth or _detect_auth_mode(environment, endpoint),
        label=arguments.label,
        name=mcp.server_name or Settings.server_name,
        version=mcp.server_version or "1.0.0",  # What the extension reports by default.
        connection=arguments.connection or arguments.label,
        audience=_parse_audience(arguments.audience or environment.get("TOOLCRIB_AUDIENCE", "")),
        client_id=arguments.client_id,
        read_contract=lambda: _load_contract(arguments),
    )


def _detect_auth_mode(environment: Mapping[str, str], endpoint: Endpoint) -> AuthMode:
    mode = environment.get("TOOLCRIB_AUTH", "").strip().lower() or "key"
    if mode == "entra":
        return "entra"
    if mode != "key":
        raise UsageError(f"TOOLCRIB_AUTH is {mode!r}. Set it to key or entra.")
    has_key = endpoint.key or environment.get("TOOLCRIB_KEY")
    return "none" if endpoint.is_local and not has_key else "key"


def _parse_audience(text: str) -> str | None:
    audiences: list[str] = re.findall(r"[^\s,;\[\]\"']+", text)
    if uri := next((audience for audience in audiences if "://" in audience), None):
        return uri.removesuffix("/.default")
    return get_app_id(audiences)  # Entra takes a client id wherever it takes an identifier URI.


def _load_contract(arguments: argparse.Namespace) -> Contract:
    if arguments.contract:
        contract = Contract.load(arguments.contract)
    else:
        from toolcrib.cli.target import run_with_client

        # Only what is listed: a client reaches the tools that tool search hides through call_tool.
        app = argparse.Namespace(url=None, app=arguments.app, json=False)
        contract = Contract.from_listing(
            {"tools": run_with_client(app, lambda client: client.list_all("tools"))}
        )
    if not contract.tools:
        raise UsageError("There are no tools to configure.")
    prefix = f"{arguments.label}___" if arguments.client.lower() == "toolbox" else ""
    for name in contract.tools:
        if problem := find_name_problem(name, prefix=prefix):
            raise UsageError(f"{prefix}{name}: {problem}. Rename the tool, or shorten --label.")
    return contract
