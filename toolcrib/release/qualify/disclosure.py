"""Checks that neither responses nor exported traces disclose a secret."""

import asyncio
import base64
import json
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from toolcrib.errors import describe_parse_error
from toolcrib.protocol.errors import is_consent_error
from toolcrib.release.checks import CheckResult
from toolcrib.release.qualify.probe import Probe
from toolcrib.release.redaction import format_truncated_list

MAX_TRACE_FILE_BYTES = 200_000_000
_POLL_INTERVAL_SECONDS = 0.25
_NON_WHITESPACE = re.compile(r"\S")


def check_responses(probe: Probe) -> CheckResult:
    """Check every response that `probe` has received."""
    check_id = "secrets/results"
    completed_calls = [call for call in probe.calls if not call.response.transport_error]
    leaking_tools = {
        probe.remove_prefix(name) for session in probe.sessions for name in session.echoing_requests
    }
    for call in completed_calls:
        response = call.response
        if is_consent_error(response.rpc_code, response.message):
            continue
        if probe.masker.contains_secret([response.result, response.message, response.data]):
            leaking_tools.add(call.tool)
    if tools := sorted(leaking_tools):
        detail = f"A credential is in the response to {format_truncated_list(tools)}."
        return CheckResult(check_id, "failed", detail, failure="secret disclosed", tools=tools)
    if not completed_calls:
        return CheckResult(check_id, "not_checked", "No tool responded.")
    return CheckResult(check_id, "passed", f"None in {len(completed_calls)} responses.")


async def check_traces(probe: Probe) -> tuple[CheckResult, list[bool]]:
    """Check the plan's `traces` file, waiting up to `settle_seconds` for the exporter's last batch.

    Also returns, for each call that reached a tool, whether the file has its trace.
    """
    check_id = "secrets/traces"
    plan, masker = probe.plan, probe.masker
    if plan.traces is None:
        return CheckResult(check_id, "not_checked", "The plan names no `traces` file."), []
    expected_ids = [call.trace_id for call in probe.calls if call.response.result is not None]
    deadline = time.monotonic() + plan.settle_seconds
    while True:
        spans, read_error = _load_spans(plan.resolve_path(plan.traces))
        exported_ids = {str(span.get("traceId")) for span in spans}
        is_exported = [not exported_ids.isdisjoint(_list_encodings(trace_id)) for trace_id in expected_ids]
        if all(is_exported) or time.monotonic() >= deadline:
            break
        await asyncio.sleep(_POLL_INTERVAL_SECONDS)

    leaking_spans = {str(span.get("name")) for span in spans if masker.contains_secret(_unwrap_values(span))}
    if leaking_spans:
        names = format_truncated_list([masker.sanitize_text(name) for name in sorted(leaking_spans)])
        detail = f"A credential is in the spans {names}."
        return CheckResult(check_id, "failed", detail, failure="secret disclosed"), is_exported
    if not any(is_exported):
        detail = f"{plan.traces}: {read_error or 'It has no span of this run.'}"
        return CheckResult(check_id, "not_checked", detail, required=True), is_exported
    return CheckResult(check_id, "passed", f"None in {len(spans)} spans."), is_exported


def _list_encodings(trace_id: str) -> tuple[str, ...]:
    """OTLP specifies hexadecimal, and protobuf's JSON mapping produces Base64."""
    return trace_id, trace_id.upper(), base64.b64encode(bytes.fromhex(trace_id)).decode()


def _load_spans(path: Path) -> tuple[list[dict[str, Any]], str | None]:
    """Return the file's spans, or no spans and the reason that it cannot be read."""
    try:
        if path.stat().st_size > MAX_TRACE_FILE_BYTES:
            return [], f"It is larger than {MAX_TRACE_FILE_BYTES // 1_000_000} MB."
        return list(_parse_spans(path.read_text(encoding="utf-8-sig"))), None
    except OSError as error:
        return [], f"{error.strerror}."
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        return [], f"It cannot be read as OTLP JSON: {describe_parse_error(error)}"


def _parse_spans(text: str) -> Iterator[dict[str, Any]]:
    """Parse one export request, or several in sequence as the Collector's file exporter writes them."""
    decoder = json.JSONDecoder()
    position = 0
    while match := _NON_WHITESPACE.search(text, position):
        request, position = decoder.raw_decode(text, match.start())
        for resource in request.get("resourceSpans", ()):
            for scope in resource.get("scopeSpans", ()):
                # Only the first span carries these, so that they are scanned once.
                shared_fields = {"resource": resource.get("resource"), "scope": scope.get("scope")}
                for span in scope.get("spans", ()):
                    yield span | shared_fields
                    shared_fields = {}


def _unwrap_values(value: Any) -> Any:
    """Convert OTLP attributes to `{key: value}`, since redaction recognizes a password by its key."""
    if isinstance(value, list):
        return [_unwrap_values(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {"key", "value"}:
        return {str(value["key"]): _unwrap_values(value["value"])}
    if value.keys() == {"stringValue"}:
        return value["stringValue"]
    return {name: _unwrap_values(item) for name, item in value.items()}
