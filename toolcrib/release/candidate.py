"""Creates a toolbox version without promoting it."""

from dataclasses import dataclass
from typing import Any

from toolcrib.protocol.contract import Contract
from toolcrib.release.diff import join_lines
from toolcrib.release.endpoint import remove_url_secrets
from toolcrib.release.journal import ReleaseError
from toolcrib.release.promotion import VersionManager
from toolcrib.release.toolbox import FoundryError, ToolboxClient, remove_tool_secrets
from toolcrib.release.toolbox_contract import build_approval_lists
from toolcrib.schema.canonical import compute_digest

# Keys in a toolbox version's metadata.
_DIGEST_KEY = "toolcrib_digest"
_ALLOWED_TOOLS_KEY = "toolcrib_allowed_tools"


@dataclass(frozen=True)
class CandidateServer:
    """The MCP server that a new toolbox version routes to."""

    url: str
    connection: str | None
    """The name of its project connection, or None to keep that of the default version."""
    contract: Contract


@dataclass(frozen=True)
class CandidateResult:
    """The output of `toolcrib candidate --json`."""

    version: str | None
    """The version with the requested definition, or None if a dry run would have created it."""
    default: str | None
    created: bool


async def create_candidate(
    manager: VersionManager, server: CandidateServer, *, dry_run: bool
) -> CandidateResult:
    """Create a copy of the default version in which the plan's `server_label` routes to `server`.

    A version with the same definition is reused. Unless this is a dry run, the journal must hold the lock.
    """
    client, report = manager.client, manager.report
    for record in await manager.journal.list_records():
        if record.is_unfinished:
            raise ReleaseError(record.format_recovery_hint())
    default = await _find_default_version(client)
    base_definition = await client.get_version(default) if default else {}
    definition = await _build_definition(manager, base_definition, server)
    if default and (version := await _find_version(client, definition)):
        status = "It is the default." if version == default else f"The default is version {default}."
        report(f"Version {version} already has this definition, so nothing was created. {status}")
        return CandidateResult(version, default, created=False)
    if default is None:
        report(
            f"The toolbox {client.name} does not exist yet. Foundry makes a first version the default, so it "
            "is live before it is qualified: connect no agent until it has passed."
        )
    if dry_run:
        suffix = f", and keep version {default} as the default" if default else ""
        report(f"Would create the version{suffix}.")
        return CandidateResult(None, default, created=False)

    if default:
        await manager.pin_default(default)
    version = await _create_version(client, definition)
    if default is None:
        await manager.pin_default(version)
    elif await manager.verify_default(default, version) == version:
        await manager.switch_default(version, default)
        raise ReleaseError(
            f"Foundry automatically made the new version {version} the default. The default is version "
            f"{default} again, but consumers may have briefly used the new one."
        )
    report(f"Created version {version}. The default is version {default or version}.")
    return CandidateResult(version, default or version, created=True)


async def _build_definition(
    manager: VersionManager, base_definition: dict[str, Any], server: CandidateServer
) -> dict[str, Any]:
    label = manager.toolbox.server_label
    tools: list[dict[str, Any]] = list(base_definition.get("tools") or [])
    entry = next((tool for tool in tools if tool.get("server_label") == label), None)
    if entry is None:
        entry = {"type": "mcp", "server_label": label}
        if tools:
            entry["name"] = label  # Foundry allows only one entry without a name.
            manager.report(f"The default version has no server labelled {label}, so this adds one.")
        tools.append(entry)
    await _update_server_entry(manager, entry, server)

    # The metadata identifies a list that this command generated. Any other list is a deliberate restriction.
    metadata = dict(base_definition.get("metadata") or {})
    allowed_tools_key = f"{_ALLOWED_TOOLS_KEY}_{compute_digest(label)[:8]}"
    allowed_tools = entry.get("allowed_tools")
    if allowed_tools is None or metadata.get(allowed_tools_key) == compute_digest(allowed_tools):
        entry["allowed_tools"] = list(server.contract.tools)
        metadata[allowed_tools_key] = compute_digest(entry["allowed_tools"])
    else:
        manager.report("The default version's custom `allowed_tools` is kept, and may hide new tools.")

    inherited_fields = {
        name: base_definition[name]
        for name in ("description", "skills", "policies")
        if base_definition.get(name)
    }
    digest = compute_digest(list(map(remove_tool_secrets, tools)), inherited_fields, server.contract.digest)
    metadata[_DIGEST_KEY] = f"sha256:{digest}"
    return {**inherited_fields, "tools": tools, "metadata": metadata}


async def _update_server_entry(
    manager: VersionManager, entry: dict[str, Any], server: CandidateServer
) -> None:
    if entry.get("server_url") != server.url:
        for field in ("authorization", "headers"):
            if entry.pop(field, None):
                manager.report(f"The old server's `{field}` is not sent to the new one. Use a connection.")
    approval_lists = build_approval_lists(server.contract)
    entry.update(server_url=server.url, require_approval=approval_lists)
    if connection := server.connection or entry.get("project_connection_id"):
        target = (await manager.client.get_connection(connection))["target"]
        if target.rstrip("/").lower() != remove_url_secrets(server.url).rstrip("/").lower():
            raise ReleaseError(
                f"The connection {connection} targets {target}, not {server.url}. Create one for the new "
                "server, and pass it with --connection. Editing this one would change older versions too."
            )
        entry["project_connection_id"] = connection
    for policy, tool_filter in sorted(approval_lists.items()):
        tool_names = ", ".join(tool_filter["tool_names"])
        manager.report(join_lines(f"Agents {policy} ask for approval of: {tool_names}."))


async def _find_default_version(client: ToolboxClient) -> str | None:
    """Return the default version, or None if the toolbox does not exist."""
    try:
        return await client.get_default_version()
    except FoundryError as error:
        if error.status == 404:
            return None
        raise


async def _find_version(client: ToolboxClient, definition: dict[str, Any]) -> str | None:
    for version in await client.list_versions():
        if (version.get("metadata") or {}).get(_DIGEST_KEY) == definition["metadata"][_DIGEST_KEY]:
            return str(version["version"])
    return None


async def _create_version(client: ToolboxClient, definition: dict[str, Any]) -> str:
    try:
        return await client.create_version(definition)
    except FoundryError as error:
        if error.is_rejection:
            raise
        # Only the response may have been lost.
        if await _find_default_version(client) and (version := await _find_version(client, definition)):
            return version
        raise ReleaseError(
            f"{error} Run this command again: it reuses the version if that was created."
        ) from None
