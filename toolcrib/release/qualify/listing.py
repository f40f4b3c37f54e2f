"""Checks that a list of tools is usable by real clients, and stable across sessions."""

from collections import Counter
from collections.abc import Iterator

from toolcrib.protocol.contract import Contract, Entry
from toolcrib.protocol.errors import McpClientError
from toolcrib.release.checks import CheckResult
from toolcrib.release.diff import diff_contracts, matches_pattern
from toolcrib.release.portability import find_name_problem, find_root_problem, find_unportable_keywords
from toolcrib.release.qualify.probe import Probe
from toolcrib.release.redaction import format_truncated_list


def check_list(probe: Probe, tools: list[Entry]) -> Iterator[CheckResult]:
    """Check the names, descriptions and input schemas of `tools`, which are as the endpoint lists them."""
    named_tools = [(str(probe.remove_prefix(tool.get("name"))), tool) for tool in tools]
    counts = Counter(name for name, _ in named_tools)
    duplicates = [(name, f"listed {count} times") for name, count in counts.items() if count > 1]
    yield _build_result("unique-names", duplicates)
    for check_name, find_problem in (
        ("names", lambda tool: _find_name_problem(probe, tool)),
        ("descriptions", _find_description_problem),
        ("input-schemas", lambda tool: find_root_problem(tool.get("inputSchema"))),
    ):
        problems = [(name, problem) for name, tool in named_tools if (problem := find_problem(tool))]
        yield _build_result(check_name, problems)
    yield _check_portability(named_tools, probe.plan.unportable_tools)


async def check_stability(probe: Probe, first_contract: Contract) -> CheckResult:
    """Check that a new session lists `first_contract` again."""
    probe.renew_session()
    try:
        second_contract = await probe.read_contract()
    except McpClientError as error:
        return CheckResult("list/stable", "failed", f"A second session: {error}")
    if second_contract.digest == first_contract.digest:
        return CheckResult("list/stable", "passed")
    changes = format_truncated_list([change.id for change in diff_contracts(first_contract, second_contract)])
    return CheckResult("list/stable", "failed", f"A second session got another list: {changes}")


def _check_portability(named_tools: list[tuple[str, Entry]], exempt_patterns: list[str]) -> CheckResult:
    problems = []
    exempt_names = set()
    for name, tool in named_tools:
        for problem in find_unportable_keywords(tool.get("inputSchema")):
            if any(matches_pattern(pattern, name) for pattern in exempt_patterns):
                exempt_names.add(name)
            else:
                problems.append((name, problem))
    if exempt_names and not problems:
        detail = f"The plan exempts {format_truncated_list(sorted(exempt_names))}."
        return CheckResult("list/portable-schemas", "not_checked", detail)
    return _build_result("portable-schemas", problems)


def _build_result(check_name: str, problems: list[tuple[str, str]]) -> CheckResult:
    return CheckResult(
        id=f"list/{check_name}",
        status="failed" if problems else "passed",
        detail=format_truncated_list([f"{name}: {problem}" for name, problem in problems], "\n"),
        tools=sorted({name for name, _ in problems}),
    )


def _find_description_problem(tool: Entry) -> str | None:
    description = tool.get("description")
    return None if isinstance(description, str) and description.strip() else "no description"


def _find_name_problem(probe: Probe, tool: Entry) -> str | None:
    name = tool.get("name")
    if not isinstance(name, str):
        return "no name"
    unprefixed_name = probe.remove_prefix(name)
    if (toolbox := probe.plan.toolbox) and unprefixed_name == name:
        if name in ("tool_search", "call_tool"):
            return "the toolbox's own search gives each user another list; qualify a version without it"
        if _is_from_another_source(tool, toolbox.server_label):
            return None
        return f"no prefix {' or '.join(toolbox.prefixes)}"
    return find_name_problem(unprefixed_name, prefix=name.removesuffix(unprefixed_name))


def _is_from_another_source(tool: Entry, server_label: str) -> bool:
    """A toolbox may also contain other servers, and Foundry's built-in tools."""
    meta = tool.get("_meta")
    source = meta.get("tool_configuration") if isinstance(meta, dict) else None
    if not isinstance(source, dict):
        return False
    return bool(
        source.get("type", "mcp") != "mcp" or source.get("server_label", server_label) != server_label
    )
