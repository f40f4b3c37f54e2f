"""Checks of a candidate's contract: against the baseline, the default version and a toolbox's policy."""

from collections.abc import Collection, Iterable
from typing import Any

from pydantic import TypeAdapter, ValidationError

from toolcrib.protocol.contract import Contract, Entry, get_controls
from toolcrib.protocol.errors import McpClientError
from toolcrib.release.checks import CheckResult
from toolcrib.release.diff import RULES, Change, diff_contracts, matches_pattern
from toolcrib.release.endpoint import remove_url_secrets
from toolcrib.release.plan import Plan, Toolbox, Url
from toolcrib.release.qualify.probe import Probe, open_probe
from toolcrib.release.redaction import format_truncated_list
from toolcrib.release.toolbox_contract import (
    convert_to_server_contract,
    find_prefix,
    is_approval_required,
    is_known_read,
    remove_field,
    remove_toolbox_policy,
)

# For each part of a tool that a toolbox may hide: its field, which may be in `_meta`.
_FIELDS_BY_PART = {
    "safeguards": "toolcrib",
    "output-schemas": "outputSchema",
    "annotations": "annotations",
    "titles": "title",
    "ui": "ui",
}
_SAFEGUARD_RULES = ("approval-", "role-", "safeguard-", "effect-", "duplicate-window-", "write-tool-")
_RESOURCE_RULES = ("resource-", "prompt-", "mime-type-")
_ADDITION_RULES = ("tool-added", "write-tool-added", "resource-added", "prompt-added")
# For each part of a contract that a toolbox may hide: the prefixes of the rules that depend on it.
_RULES_BY_PART = {
    "safeguards": (*_SAFEGUARD_RULES, "unknown-change"),
    "output-schemas": ("output-",),
    "annotations": ("annotation-",),
    "titles": ("description-",),
    "ui": ("unknown-change",),
    "resources-and-prompts": _RESOURCE_RULES,
    "catalog": ("",),
}


def check_drift(plan: Plan, baseline: Contract, live: Contract) -> tuple[list[Change], list[CheckResult]]:
    """Return every change from `baseline` to `live`, and the `diff/*` checks."""
    comparable_baseline = baseline
    hidden_parts: dict[str, str] = {}
    if plan.toolbox:
        comparable_baseline, live, hidden_parts = _remove_hidden_parts(baseline, live)
    elif prefix := find_prefix(baseline, live):
        baseline = comparable_baseline = convert_to_server_contract(baseline, prefix)
    changes, undeclared, forbidden = _classify_changes(plan, comparable_baseline, live)

    unused_ids = [
        declared.id
        for declared in plan.declared_changes
        if not any(matches_pattern(declared.id, change.id) for change in changes)
    ]
    note = f"Declared, but not found: {format_truncated_list(unused_ids)}." if unused_ids else ""
    checks = [_build_result("diff/declared", undeclared, note)]

    uncheckable = [
        f"{pattern} cannot be checked: {cause}."
        for pattern in plan.forbidden_drift
        if (cause := _explain_uncheckable(pattern, baseline, hidden_parts))
    ]
    if uncheckable and not forbidden:
        detail = format_truncated_list(uncheckable, "\n")
        checks.append(CheckResult("diff/forbidden", "not_checked", detail, required=True))
    else:
        checks.append(_build_result("diff/forbidden", forbidden))

    for part, reason in hidden_parts.items():
        checks.append(CheckResult(f"diff/sees-{part}", "not_checked", reason))
    for part in ("safeguards", "output-schemas"):
        if part not in hidden_parts and _has_field(live.tools.values(), _FIELDS_BY_PART[part]):
            checks.append(CheckResult(f"diff/sees-{part}", "passed"))
    return changes, checks


async def check_against_default(plan: Plan, toolbox: Toolbox, listed: Contract) -> CheckResult:
    """Compare what the toolbox lists with its default version, since the baseline may be out of date."""
    try:
        async with open_probe(plan, toolbox.build_mcp_url(toolbox.expected_default)) as probe:
            default = await probe.read_contract()
    except McpClientError as error:
        # `promote` rejects this too, unless --no-way-back is given to replace a server that is down.
        detail = f"Version {toolbox.expected_default} cannot be read: {error}"
        return CheckResult("diff/default", "not_checked", detail)
    old, new = remove_toolbox_policy(default), remove_toolbox_policy(listed)
    _, undeclared, forbidden = _classify_changes(plan, old, new)
    return _build_result("diff/default", list(dict.fromkeys([*forbidden, *undeclared])))


async def add_server_contract(probe: Probe, entry: dict[str, Any], listed: Contract) -> Contract:
    """Return `listed` with the parts that the toolbox hides, read from the `server_url` of its `entry`.

    Raises `McpClientError` if that server cannot be read, or does not serve the tools in `listed`.
    """
    try:
        url = TypeAdapter(Url).validate_python(remove_url_secrets(entry.get("server_url") or ""))
    except ValidationError:
        raise McpClientError("The version has no usable `server_url`.") from None
    server = await probe.read_server_contract(url)
    has_catalog = any(get_controls(tool).get("catalog") for tool in server.tools.values())
    tools = dict(server.tools) if has_catalog else {}
    for name, tool in listed.tools.items():
        if not probe.is_server_tool(name):
            tools[name] = tool
            continue
        server_tool = server.tools.get(name)
        if server_tool is None or server_tool.get("inputSchema") != tool.get("inputSchema"):
            raise McpClientError(f"{url} does not list {name} as the toolbox does.")
        tools[name] = server_tool | tool | {"_meta": server_tool.get("_meta", {}) | tool.get("_meta", {})}
    return Contract({**server.entries, "tools": tools})


def check_approval_lists(
    probe: Probe, entry: dict[str, Any], live: Contract, baseline: Contract
) -> CheckResult:
    """Check that the toolbox `entry` requires approval for each tool that is not known to be read-only."""
    lists_effects = any(get_controls(tool) or "annotations" in tool for tool in live.tools.values())
    unprotected_names = []
    for name, tool in live.tools.items():
        declaration = tool if lists_effects else baseline.tools.get(name, tool)
        if not probe.is_server_tool(name) or is_known_read(declaration):
            continue
        if not is_approval_required(entry.get("require_approval"), declaration):
            unprotected_names.append(name)
    if not unprotected_names:
        return CheckResult("toolbox/approvals", "passed")
    names = format_truncated_list(unprotected_names)
    detail = (
        f"`require_approval` must list under `always`, and not under `never`: {names}. "
        "They are not known to be read-only. `toolcrib candidate` writes these lists."
    )
    if not lists_effects:
        detail += " The toolbox lists no effects: `toolbox.server_identity` reads them from the server."
    return CheckResult(
        "toolbox/approvals", "failed", detail, failure="approval bypassed", tools=unprotected_names
    )


def _classify_changes(
    plan: Plan, old: Contract, new: Contract
) -> tuple[list[Change], list[Change], list[Change]]:
    """Return all changes, the undeclared ones and the forbidden ones."""
    changes = diff_contracts(old, new, {declared.id: declared.reason for declared in plan.declared_changes})
    undeclared, forbidden = [], []
    for change in changes:
        # A new tool breaks no client, but only a toolcrib server declares whether it writes.
        if change.is_blocking or (change.rule == "tool-added" and not change.reason):
            undeclared.append(change)
        if any(matches_pattern(pattern, change.id) for pattern in plan.forbidden_drift):
            forbidden.append(change)
    return changes, undeclared, forbidden


def _build_result(check_id: str, changes: list[Change], note: str = "") -> CheckResult:
    if not changes:
        return CheckResult(check_id, "passed", note)
    return CheckResult(
        id=check_id,
        status="failed",
        detail=format_truncated_list([f"{change.id} ({change.message})" for change in changes], "\n"),
        failure="broader scope" if any(change.level == "widening" for change in changes) else None,
        tools=sorted({change.subject for change in changes}),
    )


def _remove_hidden_parts(baseline: Contract, live: Contract) -> tuple[Contract, Contract, dict[str, str]]:
    """Return both contracts without what the toolbox hides or adds, and the reason for each hidden part."""
    old_tools, new_tools = list(baseline.tools.values()), list(live.tools.values())
    hidden_parts: dict[str, str] = {}
    if "resources" in live.entries:  # It was completed from the server's own URL, so nothing is hidden.
        if not _has_field(old_tools, "tool_configuration"):
            live = Contract({**live.entries, **remove_toolbox_policy(live).entries})
        return baseline, live, hidden_parts
    if any(kind != "tools" and entries for kind, entries in baseline.entries.items()):
        hidden_parts["resources-and-prompts"] = "A toolbox does not list the server's resources and prompts."
    if search_tools := {tool["name"] for tool in old_tools if get_controls(tool).get("catalog")}:
        old_tools = [tool for tool in old_tools if tool["name"] in live.tools or tool["name"] in search_tools]
        hidden_parts["catalog"] = (
            "Tools that only the server's tool search offers cannot be read through a toolbox."
        )
    for part, field in _FIELDS_BY_PART.items():
        if _has_field(old_tools, field) and not _has_field(new_tools, field):
            old_tools = [remove_field(tool, field) for tool in old_tools]
            label = part.replace("-", " ")
            hidden_parts[part] = f"The toolbox lists no tool's {label}. Set `toolbox.server_identity`."
    if not _has_field(old_tools, "tool_configuration"):  # The toolbox's digest covers this field.
        new_tools = [remove_field(tool, "tool_configuration") for tool in new_tools]
    old, new = Contract.from_listing({"tools": old_tools}), Contract.from_listing({"tools": new_tools})
    return old, new, hidden_parts


def _has_field(tools: Iterable[Entry], field: str) -> bool:
    return any(field in tool or field in tool.get("_meta", {}) for tool in tools)


def _explain_uncheckable(pattern: str, baseline: Contract, hidden_parts: Collection[str]) -> str | None:
    """Return why a change that `pattern` forbids could go unnoticed, or None if it could not."""
    literal, wildcard, _ = pattern.partition("*")
    rules = [
        rule
        for rule in RULES
        if literal.startswith(f"{rule}:") or (wildcard and f"{rule}:".startswith(literal))
    ]
    if not rules:
        return "it matches no rule. Write RULE:* or RULE:TOOL; `toolcrib diff --rules` lists the rules"

    subject = pattern.partition(":")[2]
    if subject and "*" not in subject and not set(rules) & set(_ADDITION_RULES):
        names = [
            f"prompt/{name}" if kind == "prompts" else name
            for kind, entries in baseline.entries.items()
            for name in entries
        ]
        if not any(f"{subject}.".startswith((f"{name}.", f"{name}[")) for name in names):
            return "the baseline has no tool, resource or prompt of that name"

    has_safeguards = any(
        get_controls(entry) for entries in baseline.entries.values() for entry in entries.values()
    )
    if not has_safeguards and all(rule.startswith(_SAFEGUARD_RULES) for rule in rules):
        return "the baseline lists no safeguards. Accept the contract of a toolcrib server's own URL"
    if "resources" not in baseline.entries and all(rule.startswith(_RESOURCE_RULES) for rule in rules):
        return "the baseline lists only tools. Accept the contract of the server's own URL"

    for part in hidden_parts:
        depends_on_part = any(rule.startswith(_RULES_BY_PART[part]) for rule in rules)
        if part == "resources-and-prompts":
            names_resource = subject.startswith("prompt/") or ":" in subject
            depends_on_part = (depends_on_part or names_resource) and subject not in baseline.tools
        if depends_on_part:
            return f"the toolbox hides the {part.replace('-', ' ')}. Set `toolbox.server_identity`"
    return None
