"""Reports suites that serve sample data.

A module that defines tools may define `find_sample_data`. It takes injected values, as a check does, and
returns one message for each source of sample data that is in use.
"""

import asyncio
import sys
from collections.abc import Callable
from typing import Any

from toolcrib.definitions.callee import Callee
from toolcrib.definitions.model import DEFAULT_TIMEOUT, Definition
from toolcrib.errors import ToolError
from toolcrib.middleware.invocation import run_hook
from toolcrib.release.checks import CheckResult
from toolcrib.screening import redact
from toolcrib.server import Server

CHECK_ID = "sample-data"
HOOK_NAME = "find_sample_data"


async def check_sample_data(server: Server | None) -> list[CheckResult]:
    """Run the hook of each suite of `server`, which is None if the app registers no suite."""
    results = []
    if server:
        for hook, definition in _find_hooks(server).items():
            results += await _run_hook(hook, definition, server)
    detail = "No suite reports sample data with the settings here. Azure has its own settings."
    return results or [CheckResult(CHECK_ID, "passed", detail)]


def _find_hooks(server: Server) -> dict[Callable[..., Any], Definition]:
    hooks: dict[Callable[..., Any], Definition] = {}
    for definition in server.definitions:
        module = sys.modules.get(getattr(definition.function, "__module__", ""))
        hook = getattr(module, HOOK_NAME, None)
        # A tool may have the hook's name, and the doctor calls no tool.
        if callable(hook) and not any(other.function is hook for other in server.definitions):
            hooks.setdefault(hook, definition)
    return hooks


async def _run_hook(hook: Callable[..., Any], definition: Definition, server: Server) -> list[CheckResult]:
    suite_name = definition.suite
    try:
        callee = Callee(hook)
        async with asyncio.timeout(DEFAULT_TIMEOUT):
            messages = await run_hook(callee, definition, server, server.create_context(definition, {}, {}))
        if not isinstance(messages, list):
            raise TypeError(f"{HOOK_NAME} must return a list of messages, not {type(messages).__name__}.")
    except Exception as error:
        if isinstance(error, ToolError) and error.code == "MISCONFIGURED":
            detail = redact(f"{suite_name}: {error.message}")
            return [CheckResult(CHECK_ID, "failed", detail, "Correct that file or setting.")]
        return [CheckResult(CHECK_ID, "not_checked", redact(f"{suite_name}: {HOOK_NAME} failed: {error!r}"))]
    if not messages:
        return []
    detail = "\n".join(redact(f"{suite_name}: {message}") for message in messages)
    fix = f"Before you deploy, replace the sample data, or remove the {suite_name} suite from register()."
    return [CheckResult(CHECK_ID, "warning", detail, fix)]
