"""`toolcrib list`."""

import argparse

from toolcrib.cli import target
from toolcrib.cli.output import print_json, print_text
from toolcrib.protocol.client import McpClient
from toolcrib.protocol.contract import Entry, Kind

_HEADINGS: dict[Kind, str] = {
    "tools": "Tools",
    "resources": "Resources",
    "resourceTemplates": "Resource templates",
    "prompts": "Prompts",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.set_defaults(run=run)
    target.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    """Print a server's tools, resources and prompts, and return the exit status."""

    async def read_lists(client: McpClient) -> dict[Kind, list[Entry]]:
        return {kind: await client.list_all(kind) for kind in _HEADINGS}

    lists = target.run_with_client(arguments, read_lists)
    if arguments.json:
        print_json(lists)
    else:
        sections = [_format_section(kind, entries) for kind, entries in lists.items() if entries]
        print_text("\n\n".join(sections) or "There are no tools, resources or prompts.")
    return 0


def _format_section(kind: Kind, entries: list[Entry]) -> str:
    lines = [_HEADINGS[kind]]
    for entry in entries:
        lines.append("  " + " ".join(_format_signature(entry).split()))
        if summary := str(entry.get("description") or "").strip().partition("\n")[0]:
            lines.append(f"      {summary}")
    return "\n".join(lines)


def _format_signature(entry: Entry) -> str:
    """Return a URI, or a name and its arguments with the optional ones in brackets."""
    if uri := entry.get("uri") or entry.get("uriTemplate"):
        return str(uri)
    try:
        if schema := entry.get("inputSchema"):
            required_names = schema.get("required") or ()
            parameters = {name: name in required_names for name in schema.get("properties") or ()}
        else:
            parameters = {item["name"]: item.get("required") for item in entry.get("arguments") or ()}
    except AttributeError, LookupError, TypeError:
        return f"{entry.get('name')} (malformed definition)"
    labels = [f"{name}" if is_required else f"[{name}]" for name, is_required in parameters.items()]
    return " ".join([str(entry.get("name")), *labels])
