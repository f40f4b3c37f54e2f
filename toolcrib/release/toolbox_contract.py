"""What a Foundry toolbox adds to a server's contract: a name prefix and an approval policy."""

import re
from collections import Counter
from collections.abc import Callable
from typing import Any

from toolcrib.protocol.contract import Contract, Entry, get_controls

SEPARATORS = (".", "___")
"""Microsoft documents both as the separator between a toolbox's server label and a tool's name."""

_PREFIX = re.compile(rf"[\w-]+?(?:{'|'.join(map(re.escape, SEPARATORS))})")


def find_prefix(prefixed: Contract, unprefixed: Contract) -> str | None:
    """Return the prefix under which `prefixed` lists tools of `unprefixed`, if it is a toolbox's listing.

    A prefix on only some of a server's own tools is a rename, and so is a change from one prefix to another.
    """
    match_counts: Counter[str] = Counter()
    for name in prefixed.tools:
        if (match := _PREFIX.match(name)) and name[match.end() :] in unprefixed.tools:
            match_counts[match[0]] += 1
    for prefix, _ in match_counts.most_common(1):
        is_on_every_tool = all(name.startswith(prefix) for name in prefixed.tools)
        is_in_both = any(name.startswith(prefix) for name in unprefixed.tools)
        if (is_on_every_tool or _is_from_toolbox(prefixed)) and not is_in_both:
            return prefix
    return None


def remove_prefix(contract: Contract, prefix: str) -> Contract:
    """Return `contract` without `prefix` in tool names, except where that would cause a collision."""
    tools = {}
    for name, tool in contract.tools.items():
        new_name = name.removeprefix(prefix)
        if new_name in contract.tools:
            new_name = name
        tools[new_name] = tool | {"name": new_name}
    return Contract({**contract.entries, "tools": dict(sorted(tools.items()))})


def convert_to_server_contract(contract: Contract, prefix: str) -> Contract:
    """Return `contract` without the toolbox's `prefix`, approval policy and resources."""
    contract = remove_prefix(contract, prefix)
    return remove_toolbox_policy(contract) if _is_from_toolbox(contract) else contract


def remove_toolbox_policy(contract: Contract) -> Contract:
    """Return only the tools of `contract`, without `_meta.tool_configuration`."""
    tools = [remove_field(tool, "tool_configuration") for tool in contract.tools.values()]
    return Contract.from_listing({"tools": tools})


def remove_field(tool: Entry, field: str) -> Entry:
    """Return a copy of `tool` without `field`, at the top level or in `_meta`."""
    meta = {name: value for name, value in tool.get("_meta", {}).items() if name != field}
    return {name: value for name, value in tool.items() if name != field} | {"_meta": meta}


def _is_from_toolbox(contract: Contract) -> bool:
    return any("tool_configuration" in tool.get("_meta", {}) for tool in contract.tools.values())


def build_approval_lists(contract: Contract) -> dict[str, dict[str, list[str]]]:
    """Return a `require_approval` policy that exempts only the known read-only tools of `contract`."""
    lists: dict[str, dict[str, list[str]]] = {}
    for name, tool in contract.tools.items():
        policy = "never" if is_known_read(tool) else "always"
        lists.setdefault(policy, {"tool_names": []})["tool_names"].append(name)
    return lists


def is_known_read(tool: Entry) -> bool:
    """Return whether `tool` declares that it is read-only and requires no approval."""
    if controls := get_controls(tool):
        return controls.get("effect") == "read" and not controls.get("approval")
    return _has_read_only_hint(tool)


def _has_read_only_hint(tool: Entry) -> bool:
    annotations = tool.get("annotations")
    return isinstance(annotations, dict) and annotations.get("readOnlyHint") is True


def is_approval_required(policy: Any, tool: Entry) -> bool:
    """Return whether the `require_approval` value `policy` explicitly covers `tool`. None is "always"."""
    if not isinstance(policy, dict):
        return policy in (None, "always")
    is_exempt = _matches_filter(policy.get("never"), tool, any)
    return _matches_filter(policy.get("always"), tool, all) and not is_exempt


def _matches_filter(tool_filter: Any, tool: Entry, combine: Callable[[list[bool]], bool]) -> bool:
    """Foundry does not document how a filter's two conditions combine, so `combine` is the stricter one."""
    if not isinstance(tool_filter, dict):
        tool_filter = {"tool_names": tool_filter}
    conditions = []
    if isinstance(names := tool_filter.get("tool_names"), list):
        conditions.append(tool["name"] in names)
    if isinstance(read_only := tool_filter.get("read_only"), bool):
        conditions.append(read_only == _has_read_only_hint(tool))
    return bool(conditions) and combine(conditions)
