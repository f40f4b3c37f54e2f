"""Generates each client's configuration for a server. It references secrets, and never contains one."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple
from urllib.parse import urlsplit

from toolcrib.protocol.contract import Contract
from toolcrib.release.endpoint import Endpoint
from toolcrib.release.toolbox_contract import build_approval_lists

KEY_HEADER = "x-functions-key"
CLAUDE_CALLBACK_PORT = 8765
_KEY_DESCRIPTION = "The function app's mcp_extension system key"
_AGENT_FRAMEWORK_INSTRUCTIONS = (
    "Save this as a module, and give what connect returns to an Agent. So that the model can read a tool's "
    'error, set the chat client\'s function_invocation_configuration["include_detailed_errors"] to True.'
)
_SERVER_SCHEMA = "https://static.modelcontextprotocol.io/schemas/2025-12-11/server.schema.json"

AuthMode = Literal["key", "entra", "none"]


class ConfigError(ValueError):
    """A client needs an option that was not given. The message names it."""


@dataclass(frozen=True, kw_only=True)
class ServerDescription:
    """What a client configuration is generated from."""

    endpoint: Endpoint
    auth: AuthMode
    label: str
    name: str
    version: str
    connection: str
    audience: str | None
    client_id: str | None
    read_contract: Callable[[], Contract]
    """Called only for a client that needs the tools, since it may import the app."""


class ClientConfiguration(NamedTuple):
    """A generated file, and the instructions for installing it."""

    text: str
    instructions: str


def _configure_vscode(server: ServerDescription) -> ClientConfiguration:
    entry: dict[str, Any] = {"type": "http", "url": server.endpoint.url}
    document: dict[str, Any] = {"servers": {server.label: entry}}
    instructions = "Put this in .vscode/mcp.json."
    if server.auth == "key":
        name = f"{server.label}-key"
        entry["headers"] = {KEY_HEADER: f"${{input:{name}}}"}
        document["inputs"] = [
            {"type": "promptString", "id": name, "description": _KEY_DESCRIPTION, "password": True}
        ]
        instructions += " VS Code asks for the key once, and stores it."
    return ClientConfiguration(_format_json(document), instructions)


def _configure_claude(server: ServerDescription) -> ClientConfiguration:
    entry: dict[str, Any] = {"type": "http", "url": server.endpoint.url}
    instructions = "Put this in Claude Code's .mcp.json."
    if server.auth == "key":
        entry["headers"] = {KEY_HEADER: "${TOOLCRIB_KEY}"}
        instructions += " Set TOOLCRIB_KEY to the mcp_extension key before you start it."
    elif server.auth == "entra" and server.client_id:
        entry["oauth"] = {"clientId": server.client_id, "callbackPort": CLAUDE_CALLBACK_PORT}
        instructions += (
            f" Register http://localhost:{CLAUDE_CALLBACK_PORT}/callback as that client's redirect URI, "
            "and check that `toolcrib doctor URL` has no warning about the scope."
        )
    elif server.auth == "entra":
        entry["headers"] = {"Authorization": "Bearer ${TOOLCRIB_TOKEN}"}
        instructions += " Set TOOLCRIB_TOKEN to an access token, or give --client-id for browser sign-in."
    return ClientConfiguration(_format_json({"mcpServers": {server.label: entry}}), instructions)


def _configure_foundry(server: ServerDescription) -> ClientConfiguration:
    instructions = "Give this to an agent as MCPTool(json.loads(text))."
    return ClientConfiguration(
        _format_json(_build_foundry_tool(server)), instructions + _describe_connection(server)
    )


def _configure_toolbox(server: ServerDescription) -> ClientConfiguration:
    tool = _build_foundry_tool(server) | {"name": server.label}  # Foundry allows one entry without a name.
    instructions = "Give this to project.toolboxes.create_version(NAME, body=json.loads(text))."
    return ClientConfiguration(_format_json({"tools": [tool]}), instructions + _describe_connection(server))


def _build_foundry_tool(server: ServerDescription) -> dict[str, Any]:
    contract = server.read_contract()
    tool: dict[str, Any] = {"type": "mcp", "server_label": server.label, "server_url": server.endpoint.url}
    if server.auth != "none":
        tool["project_connection_id"] = server.connection
    # Approval is undocumented for a tool in neither list, so `allowed_tools` excludes tools deployed later.
    return tool | {"allowed_tools": list(contract.tools), "require_approval": build_approval_lists(contract)}


def _describe_connection(server: ServerDescription) -> str:
    if server.endpoint.is_local:
        return " Foundry cannot reach this machine: use the deployed URL."
    if server.auth == "key":
        connection_type = f"CustomKeys, with the mcp_extension key as {KEY_HEADER}"
    else:
        connection_type = (
            f"ProjectManagedIdentity, with the audience {server.audience or 'in TOOLCRIB_AUDIENCE'}, "
            "and that identity's client id in TOOLCRIB_ALLOWED_CLIENTS"
        )
    return f" The project needs a connection to this URL, named {server.connection}: {connection_type}."


def _configure_agent_framework(server: ServerDescription) -> ClientConfiguration:
    imports = ["from agent_framework import MCPStreamableHTTPTool"]
    parameter = ""
    setup, headers = [], []
    if server.auth == "key":
        imports = ["import os", "", *imports]
        headers = [f'        static_headers={{"{KEY_HEADER}": os.environ["TOOLCRIB_KEY"]}},']
    elif server.auth == "entra":
        if not server.audience:
            raise ConfigError("Give --audience: the app registration's identifier URI, such as api://ID.")
        imports += [
            "from azure.core.credentials import TokenCredential",
            "from azure.identity import get_bearer_token_provider",
        ]
        parameter = "credential: TokenCredential"
        scope = json.dumps(f"{server.audience}/.default")
        setup = [f"    token = get_bearer_token_provider(credential, {scope})"]
        headers = ['        header_provider=lambda _: {"Authorization": f"Bearer {token()}"},']
    approval_lists = build_approval_lists(server.read_contract())
    read_tools = approval_lists.get("never", {"tool_names": []})["tool_names"]
    lines = [
        *imports,
        "",
        "READS = [",
        *(f"    {json.dumps(name)}," for name in read_tools),
        "]",
        "",
        "",
        f"def connect({parameter}) -> MCPStreamableHTTPTool:",
        *setup,
        "    return MCPStreamableHTTPTool(",
        f"        {json.dumps(server.label)},",
        f"        {json.dumps(server.endpoint.url)},",
        *headers,
        '        approval_mode={"never_require_approval": READS, "default": "always_require"},',
        "        load_prompts=False,",
        "    )",
    ]
    return ClientConfiguration("\n".join(lines), _AGENT_FRAMEWORK_INSTRUCTIONS)


def _configure_server_json(server: ServerDescription) -> ClientConfiguration:
    remote: dict[str, Any] = {"type": "streamable-http", "url": server.endpoint.url}
    if server.auth == "key":
        remote["headers"] = [
            {"name": KEY_HEADER, "description": _KEY_DESCRIPTION, "isRequired": True, "isSecret": True}
        ]
    host = urlsplit(server.endpoint.url).hostname or ""
    namespace = ".".join(reversed(re.findall(r"[a-z0-9-]+", host)))
    document = {
        "$schema": _SERVER_SCHEMA,
        "name": f"{namespace}/{server.label}",
        "title": server.name[:100],
        "description": f"Tools of {server.name}"[:100],
        "version": server.version,
        "remotes": [remote],
    }
    instructions = "Save this as server.json. Write a description, and a name in a namespace that you own."
    return ClientConfiguration(_format_json(document), instructions)


def _format_json(document: dict[str, Any]) -> str:
    return json.dumps(document, indent=2)


CONFIGURATORS: dict[str, Callable[[ServerDescription], ClientConfiguration]] = {
    "vscode": _configure_vscode,
    "claude": _configure_claude,
    "foundry": _configure_foundry,
    "toolbox": _configure_toolbox,
    "agent-framework": _configure_agent_framework,
    "server-json": _configure_server_json,
}
