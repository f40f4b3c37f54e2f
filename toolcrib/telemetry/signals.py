"""Spans and metrics on the OpenTelemetry API. Only `tracing.get_signals` should instantiate `Signals`."""

import asyncio
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from opentelemetry import context, metrics, trace
from opentelemetry.trace import Span, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from toolcrib.errors import ToolError

# Not the global propagator, which would also forward a caller's baggage to every back end.
_W3C_PROPAGATOR = TraceContextTextMapPropagator()
# The bucket boundaries of the MCP semantic conventions.
_DURATION_BUCKETS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 60, 120, 300)


class Signals:
    """The tracer and the instruments. They are proxies, so they also use a provider that is set later."""

    def __init__(self) -> None:
        self._tracer = trace.get_tracer("toolcrib")
        self._has_provider = False
        meter = metrics.get_meter("toolcrib")
        self.duration = meter.create_histogram(
            "mcp.server.operation.duration",
            "s",
            "How long a call took.",
            explicit_bucket_boundaries_advisory=_DURATION_BUCKETS,
        )
        self.retries = meter.create_counter("toolcrib.retries", "{retry}", "Attempts after the first.")
        self.fallbacks = meter.create_counter("toolcrib.fallbacks", "{call}", "Calls answered by a fallback.")
        self.replays = meter.create_counter("toolcrib.replays", "{call}", "Writes answered from the store.")
        self.breaker_changes = meter.create_counter(
            "toolcrib.breaker.changes", "{change}", "Times that a breaker entered a state."
        )
        self.breaker_states: dict[str, str] = {}
        meter.create_observable_gauge(
            "toolcrib.breaker.open", [self._observe_breakers], "1", "1 while a breaker is open or probing."
        )

    def has_provider(self) -> bool:
        if not self._has_provider:  # A provider cannot be unset.
            self._has_provider = has_tracer_provider() or has_meter_provider()
        return self._has_provider

    def get_trace_headers(self) -> dict[str, str]:
        headers: dict[str, str] = {}
        _W3C_PROPAGATOR.inject(headers)
        return headers

    def start_server_span(
        self, name: str, attributes: Mapping[str, str], trace_headers: Mapping[str, str]
    ) -> _ActiveSpan:
        """Start a child of the caller's span, linked to the host's. Without one, a child of the host's."""
        if not trace_headers:
            return _ActiveSpan(self._tracer.start_span(name, None, SpanKind.SERVER, attributes))
        parent = _W3C_PROPAGATOR.extract(trace_headers, context.get_current())
        host_context = trace.get_current_span().get_span_context()
        links = [trace.Link(host_context)] if host_context.is_valid else None
        return _ActiveSpan(self._tracer.start_span(name, parent, SpanKind.SERVER, attributes, links))

    @contextmanager
    def start_client_span(self, backend: str, method: str) -> Iterator[None]:
        """Start a span without the URL, which may contain a signature or an argument."""
        attributes = {"http.request.method": method, "toolcrib.backend": backend}
        with _ActiveSpan(self._tracer.start_span(f"{method} {backend}", None, SpanKind.CLIENT, attributes)):
            yield

    @contextmanager
    def detach_trace(self) -> Iterator[None]:
        """Leave the current trace. Exporters may drop an unsampled trace's logs, and callers set sampling."""
        token = context.attach(context.Context())
        try:
            yield
        finally:
            context.detach(token)

    @staticmethod
    def mark_failed(span: Span, error_type: str) -> None:
        span.set_attribute("error.type", error_type)
        span.set_status(StatusCode.ERROR)

    def _observe_breakers(self, options: metrics.CallbackOptions) -> list[metrics.Observation]:
        return [
            metrics.Observation(int(state != "closed"), {"toolcrib.backend": name})
            for name, state in self.breaker_states.copy().items()
        ]


def has_tracer_provider() -> bool:
    return not _is_placeholder(trace.get_tracer_provider())


def has_meter_provider() -> bool:
    return not _is_placeholder(metrics.get_meter_provider())


def _is_placeholder(provider: object) -> bool:
    """The API's own providers, one of which has no public name, collect nothing."""
    return type(provider).__module__.startswith(("opentelemetry.trace", "opentelemetry.metrics"))


class _ActiveSpan:
    """Makes a span the current one, and ends it. Unlike `trace.use_span`, it records no exception's text."""

    def __init__(self, span: Span) -> None:
        self._span = span

    def __enter__(self) -> Span:
        self._token = context.attach(trace.set_span_in_context(self._span))
        return self._span

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            Signals.mark_failed(self._span, _get_error_type(error))
            if isinstance(status := getattr(error, "status", None), int):
                self._span.set_attribute("http.response.status_code", status)
        context.detach(self._token)
        self._span.end()


def _get_error_type(error: BaseException) -> str:
    if isinstance(error, ToolError):
        return error.code
    return "CANCELLED" if isinstance(error, asyncio.CancelledError) else type(error).__qualname__
