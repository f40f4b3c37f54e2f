"""Trace context propagation. OpenTelemetry is imported only if other code has already imported it."""

import logging
import re
import sys
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import TYPE_CHECKING, Literal

from toolcrib.context import CallContext, current_context

if TYPE_CHECKING:
    from toolcrib.telemetry.signals import Signals

# Only a later version than 00 may have more fields.
_TRACEPARENT = re.compile(
    r"(?!ff|00.{54})[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})-([0-9a-f]{2})(?:-.*)?"
)
_TRACESTATE = re.compile(r"[ -~]{1,512}")
_EXPORTER_LOGGERS = (
    "azure.core.pipeline.policies.http_logging_policy",
    "azure.monitor.opentelemetry.exporter",
)


def set_exporter_log_levels() -> None:
    """Default the loggers of Azure Monitor's exporter to WARNING. A level that the app sets is kept.

    The Functions worker exports the root logger at INFO. Each export logs at INFO, which causes the next.
    """
    for name in _EXPORTER_LOGGERS:
        logger = logging.getLogger(name)
        if logger.level == logging.NOTSET:
            logger.setLevel(logging.WARNING)


def get_signals() -> Signals | None:
    """Return the tracer and instruments, or None until a provider is set, which can happen at any time."""
    if "opentelemetry.trace" not in sys.modules and "opentelemetry.metrics" not in sys.modules:
        return None
    signals = _create_signals()
    return signals if signals.has_provider() else None


@cache  # One for the process, like OpenTelemetry's providers.
def _create_signals() -> Signals:
    from toolcrib.telemetry.signals import Signals

    return Signals()


def parse_trace_context(context: CallContext) -> dict[str, str]:
    """Return the call's W3C trace headers, or `{}` if its traceparent is malformed."""
    traceparent = context.get_header("traceparent")
    if traceparent is None or not (parts := _TRACEPARENT.fullmatch(traceparent.strip(" \t"))):
        return {}
    headers = {"traceparent": "00-{}-{}-{}".format(*parts.groups())}
    if _TRACESTATE.fullmatch(state := context.get_header("tracestate") or ""):
        headers["tracestate"] = state
    return headers


def get_trace_headers() -> dict[str, str]:
    """Return the W3C headers that continue the current trace, or `{}` if there is none."""
    if (signals := get_signals()) and (headers := signals.get_trace_headers()):
        return headers
    context = current_context.get()
    return parse_trace_context(context) if context else {}


def start_client_span(backend: str, method: str) -> AbstractContextManager[object]:
    """Start a span around one outbound request. Call `get_trace_headers` inside it."""
    signals = get_signals()
    return signals.start_client_span(backend, method) if signals else nullcontext()


def record_breaker_state(name: str, state: Literal["closed", "open", "probing"]) -> None:
    if signals := get_signals():
        signals.breaker_states[name] = state
        signals.breaker_changes.add(1, {"toolcrib.backend": name, "toolcrib.breaker.state": state})
