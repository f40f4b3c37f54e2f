"""One span, one duration and one audit record for each call, however it ends.

Spans and metrics follow OpenTelemetry's MCP and GenAI conventions.
"""

import logging
from collections.abc import Awaitable
from datetime import UTC, datetime
from inspect import isawaitable
from time import perf_counter
from typing import TYPE_CHECKING, Any

from toolcrib.content import Result
from toolcrib.context import CallContext, CallNext, CallRecord, Middleware
from toolcrib.definitions.model import Definition, Resource, Tool
from toolcrib.middleware.runtime import Runtime
from toolcrib.screening import redact
from toolcrib.telemetry import audit, tracing

if TYPE_CHECKING:
    from toolcrib.telemetry.signals import Signals

log = logging.getLogger("toolcrib")

MAX_CONTENT_CHARACTERS = 8000
"""Of arguments, and of a result. Application Insights keeps 8,192 characters of an attribute."""


def build_tracing(definition: Definition, runtime: Runtime) -> Middleware:
    span_name, attributes = _describe_span(definition)
    # The extension reports a failed resource or prompt with this JSON-RPC code.
    error_type = "tool_error" if isinstance(definition, Tool) else "-32603"
    captures_content = runtime.settings.captures_content

    def trace(context: CallContext, call_next: CallNext) -> Awaitable[Result]:
        signals = tracing.get_signals()
        if signals is None:
            return call_next(context)
        return run_in_span(context, call_next, signals)

    async def run_in_span(context: CallContext, call_next: CallNext, signals: Signals) -> Result:
        started_at = perf_counter()
        error_attributes = {"error.type": "CANCELLED"}
        result = None
        with signals.start_server_span(span_name, attributes, tracing.parse_trace_context(context)) as span:
            if (span_context := span.get_span_context()).is_valid:
                context.record.trace_id = f"{span_context.trace_id:032x}"
            try:
                result = await call_next(context)
                error_attributes = {}
                if result.error:
                    error_attributes = {"error.type": error_type, "toolcrib.error.code": result.error.code}
                    signals.mark_failed(span, error_type)
                if captures_content and span.is_recording():
                    span.set_attributes(_build_content_attributes(definition, context.record, result))
                return result
            finally:
                if span.is_recording():
                    span.set_attributes(_build_record_attributes(context) | error_attributes)
                signals.duration.record(perf_counter() - started_at, attributes | error_attributes)
                _record_metrics(signals, context.record, result, attributes)

    return trace


def build_audit(definition: Definition, runtime: Runtime) -> Middleware:
    if runtime.settings.on_azure:
        audit.log.setLevel(logging.INFO)  # An app that raises the root logger's level keeps its audit trail.
    version = runtime.settings.server_version
    kind, name = definition.kind, definition.name
    effect = definition.effect if isinstance(definition, Tool) else "read"
    needs_approval = isinstance(definition, Tool) and definition.approval is not None
    # The digest of a short secret could be reversed by guessing.
    mask_secrets = definition.parameters.mask_secrets

    async def write_audit_record(context: CallContext, call_next: CallNext) -> Result:
        started_at = perf_counter()
        arguments_digest = None
        if context.parse_error is None:
            arguments_digest = audit.digest_arguments(context.uri or mask_secrets(context.raw_arguments))
        result = None
        try:
            result = await call_next(context)
            return result
        finally:
            record, caller = context.record, context.record.caller
            error_code = "CANCELLED" if result is None else result.error_code
            executed: bool | None = context.effects.has_started
            if not executed and result is None and effect == "write":
                executed = None  # A write continues after its call is cancelled, so it may yet start.
            # In the order of the fields: keywords would cost five times as much.
            audit_record = audit.AuditRecord(
                datetime.now(UTC),
                version,
                kind,
                name,
                effect,
                caller.id if caller else None,
                caller.kind if caller else None,
                (caller.client_id or None) if caller else None,
                "error" if error_code else "ok",
                error_code,
                int((perf_counter() - started_at) * 1e6) / 1e3,
                executed,
                record.served_from,
                record.retry_count,
                needs_approval,
                record.approval_id,
                record.approval_state,
                record.attempt_id,
                record.task_id,
                record.trace_id or _get_client_trace_id(context),
                context.correlation_id,
                arguments_digest,
            )
            for sink in runtime.audit_sinks:
                try:
                    if (pending := sink(audit_record)) is not None and isawaitable(pending):
                        runtime.background_tasks.spawn(_await_sink(pending, context.correlation_id))
                except Exception:  # The call may have taken effect, so its result must still be sent.
                    log.exception("An audit sink failed. correlation_id=%s", context.correlation_id)

    return write_audit_record


async def _await_sink(pending: Awaitable[object], correlation_id: str) -> None:
    try:
        await pending
    except Exception:
        log.exception("An audit sink failed. correlation_id=%s", correlation_id)


def _get_client_trace_id(context: CallContext) -> str | None:
    trace_headers = tracing.parse_trace_context(context)
    return trace_headers["traceparent"][3:35] if trace_headers else None


def _describe_span(definition: Definition) -> tuple[str, dict[str, str]]:
    name = definition.name
    if isinstance(definition, Tool):
        tool = {"gen_ai.tool.name": name, "gen_ai.operation.name": "execute_tool"}
        return f"tools/call {name}", {"mcp.method.name": "tools/call"} | tool
    if isinstance(definition, Resource):
        # The declared URI, since the requested one holds the arguments.
        return "resources/read", {"mcp.method.name": "resources/read", "mcp.resource.uri": definition.uri}
    return f"prompts/get {name}", {"mcp.method.name": "prompts/get", "gen_ai.prompt.name": name}


def _build_record_attributes(context: CallContext) -> dict[str, Any]:
    record = context.record
    attributes = {
        "toolcrib.correlation_id": context.correlation_id,
        "toolcrib.caller": record.caller and record.caller.id,
        "toolcrib.served_from": record.served_from,
        "toolcrib.retries": record.retry_count,
        "toolcrib.approval.id": record.approval_id,
        "toolcrib.task.id": record.task_id,
    }
    return {name: value for name, value in attributes.items() if value}


def _build_content_attributes(definition: Definition, record: CallRecord, result: Result) -> dict[str, str]:
    attributes = {}
    if record.captured_arguments is not None:
        attributes["gen_ai.tool.call.arguments"] = record.captured_arguments
    if not result.is_error and not definition.returns_secrets:
        texts = (block.get("text", f"[{block['type']}]") for block in result.content)
        attributes["gen_ai.tool.call.result"] = redact("\n".join(texts))
    # Truncated last, since half a secret would not be recognised.
    for name, text in attributes.items():
        if len(text) > MAX_CONTENT_CHARACTERS:
            attributes[name] = f"{text[:MAX_CONTENT_CHARACTERS]}... [cut]"
    return attributes


def _record_metrics(
    signals: Signals, record: CallRecord, result: Result | None, attributes: dict[str, str]
) -> None:
    if record.retry_count:
        signals.retries.add(record.retry_count, attributes)
    if record.served_from == "replay":
        signals.replays.add(1, attributes)
    elif record.served_from in ("fallback", "last_good") and not (result and result.is_error):
        signals.fallbacks.add(1, attributes | {"toolcrib.served_from": record.served_from})
