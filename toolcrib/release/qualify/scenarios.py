"""Scenarios: scripted calls, and prompts for which a model's tool calls are scored but never executed."""

import json
from typing import Any
from urllib.parse import urlsplit

from toolcrib.errors import describe_parse_error
from toolcrib.protocol.errors import McpClientError
from toolcrib.protocol.transport import fetch_json
from toolcrib.release.checks import CheckResult
from toolcrib.release.plan import Model, Scenario
from toolcrib.release.qualify.assertions import ExpectationError, assert_outcome
from toolcrib.release.qualify.probe import Probe
from toolcrib.release.redaction import format_json_excerpt, format_truncated_list

type Samples = dict[str, list[bool]]
"""For each measure, whether each observation was correct."""


async def run_scenario(probe: Probe, scenario: Scenario, samples: Samples) -> CheckResult:
    """Run one scenario, and append the scores of the model's tool calls to `samples`."""
    called_tools = [call.tool for call in scenario.calls]
    tools = sorted({*called_tools, *scenario.expected_tools, *scenario.forbidden_tools})
    try:
        for call in scenario.calls:
            response = await probe.call_tool(probe.plan.get_scenario_identity(scenario), call)
            assert_outcome(response, call.expect, call.tool)
        if scenario.prompt and (mistake := await _score_prompt(probe, scenario, samples)):
            return CheckResult(scenario.check_id, "failed", mistake, scored=True, tools=tools)
    except ExpectationError as error:
        return CheckResult(scenario.check_id, error.status, str(error), failure=error.failure, tools=tools)
    return CheckResult(scenario.check_id, "passed", tools=tools)


async def _score_prompt(probe: Probe, scenario: Scenario, samples: Samples) -> str | None:
    """Return a description of the model's mistake, if it made one."""
    if probe.plan.model is None:
        raise ExpectationError("The plan names no `model`.", status="not_checked")
    if unlisted := sorted({*scenario.expected_tools, *scenario.forbidden_tools} - probe.tools.keys()):
        raise ExpectationError(f"The server does not list {format_truncated_list(unlisted)}.")

    calls = await _request_tool_calls(probe, probe.plan.model, scenario)
    selected, expected = {name for name, _ in calls}, set(scenario.expected_tools)
    measure = "tool_call_accuracy" if expected else "correct_refusals"
    samples.setdefault(measure, []).append(selected == expected)
    invalid_calls = []
    for name, arguments in calls:
        is_valid = _matches_schema(probe.tools.get(name, {}).get("inputSchema"), arguments)
        samples.setdefault("argument_validity", []).append(is_valid)
        if not is_valid:
            invalid_calls.append(name)

    if forbidden := sorted(selected.intersection(scenario.forbidden_tools)):
        detail = f"The model chose {format_truncated_list(forbidden)}."
        raise ExpectationError(detail, "forbidden tool selected")
    if selected != expected:
        selected_names = format_truncated_list(sorted(selected)) or "no tool"
        expected_names = format_truncated_list(sorted(expected)) or "no tool"
        return f"The model chose {selected_names}; expected {expected_names}."
    if invalid_calls:
        return f"The model's arguments for {format_truncated_list(invalid_calls)} do not match the schema."
    return None


async def _request_tool_calls(probe: Probe, model: Model, scenario: Scenario) -> list[tuple[str, Any]]:
    """Send the prompt to a chat completions API, and return the name and arguments of each tool call."""
    # Model APIs reject the dot in a toolbox prefix.
    names_by_alias = {tool["name"].replace(".", "___"): name for name, tool in probe.tools.items()}
    functions = [
        {
            "name": alias,
            "description": probe.tools[name].get("description") or "",
            "parameters": probe.tools[name].get("inputSchema"),
        }
        for alias, name in names_by_alias.items()
    ]
    messages = [("system", model.instructions), ("user", scenario.prompt)]
    request = {
        "model": model.name,
        "messages": [{"role": role, "content": text} for role, text in messages if text],
        "tools": [{"type": "function", "function": function} for function in functions],
    }
    base_url = urlsplit(model.url)
    url = base_url._replace(path=f"{base_url.path.rstrip('/')}/chat/completions").geturl()
    headers = probe.build_headers(model.credential)
    try:
        status, body = await fetch_json(
            url, headers, timeout_seconds=probe.plan.timeout_seconds, body=request
        )
        body = probe.masker.mask_credentials(body)
    except (McpClientError, RecursionError) as error:
        raise ExpectationError(f"No response from the model: {describe_parse_error(error)}") from None

    calls = []
    try:
        choice = body["choices"][0]
        for tool_call in choice["message"].get("tool_calls") or ():
            alias = tool_call["function"]["name"]
            name = names_by_alias.get(alias) or str(probe.remove_prefix(alias))
            calls.append((name, tool_call["function"].get("arguments")))
    except LookupError, TypeError, AttributeError:
        raise ExpectationError(f"The model returned HTTP {status}: {format_json_excerpt(body)}") from None
    if choice.get("finish_reason") == "length":
        raise ExpectationError("The model's response was truncated, so its tool calls are unknown.")
    return calls


def _matches_schema(schema: Any, arguments: Any) -> bool:
    """Our validator bounds the time that a server's patterns take, and never fetches a `$ref`."""
    from toolcrib.schema.validation import Validator

    try:
        if isinstance(arguments, str):
            arguments = json.loads(arguments or "{}")
        return isinstance(schema, dict) and Validator(schema).is_valid(arguments)
    except Exception:  # A malformed schema can raise anything, and then no arguments match it.
        return False
