"""Checks that every known client accepts a list of tools."""

from collections import Counter
from collections.abc import Iterator

from toolcrib.protocol.contract import Entry
from toolcrib.release.checks import CheckResult
from toolcrib.release.portability import (
    DEFAULT_LABEL,
    MAX_TOOLS,
    find_name_problem,
    find_root_problem,
    find_unportable_keywords,
)
from toolcrib.release.redaction import format_truncated_list

CHECK_IDS = ("tool-count", "names", "schemas")
_TOOLBOX_PREFIX = f"{DEFAULT_LABEL}___"


def check_tools(tools: list[Entry]) -> Iterator[CheckResult]:
    """Check the number of `tools`, their names and their input schemas."""
    if not tools:
        fix = "Register a suite in function_app.py. On Azure, look in the host's log for a failed import."
        yield CheckResult("tool-count", "failed", "No tool is listed.", fix)
        return
    if len(tools) > MAX_TOOLS:
        detail = f"{len(tools)} tools are listed, and model APIs reject more than {MAX_TOOLS}."
        yield CheckResult("tool-count", "failed", detail, "Use tool search: register(app, ..., search=True).")
    else:
        yield CheckResult("tool-count", "passed", f"{len(tools)} listed, of at most {MAX_TOOLS}.")
    yield _check_names(tools)
    yield _check_schemas(tools)


def _check_names(tools: list[Entry]) -> CheckResult:
    counts = Counter(str(tool.get("name") or "") for tool in tools)
    problems = [f"{name}: listed {count} times" for name, count in counts.items() if count > 1]
    for name in counts:
        if problem := find_name_problem(name, prefix=_TOOLBOX_PREFIX):
            problems.append(f"{name}: {problem}")
    if not problems:
        return CheckResult("names", "passed", f"Model APIs accept them, also after {_TOOLBOX_PREFIX}.")
    max_length = 64 - len(_TOOLBOX_PREFIX)
    fix = f"Rename these. A toolbox adds {_TOOLBOX_PREFIX}, which leaves {max_length} characters."
    return CheckResult("names", "failed", format_truncated_list(problems, "\n"), fix)


def _check_schemas(tools: list[Entry]) -> CheckResult:
    problems = []
    for tool in tools:
        schema = tool.get("inputSchema")
        for problem in filter(None, [find_root_problem(schema), *find_unportable_keywords(schema)]):
            problems.append(f"{tool.get('name')}: {problem}")
    if not problems:
        return CheckResult(
            "schemas", "passed", "No input schema has a form that a client is known to reject."
        )
    fix = (
        "Foundry or Copilot Studio rejects these. Give each parameter one type and inline any reference, "
        "or declare the tool with @suite.tool, which does so."
    )
    return CheckResult("schemas", "failed", format_truncated_list(problems, "\n"), fix)
