"""Export spans and metrics from `toolcrib serve`, when the standard variables name an OTLP endpoint."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

from toolcrib.config.extras import format_install_hint
from toolcrib.config.settings import Settings, SettingsError


@contextmanager
def export_telemetry(settings: Settings) -> Iterator[None]:
    """Export within the block, and flush on exit. A provider that the app has set is not replaced."""
    traces, metrics = (_is_export_enabled(signal, settings.environment) for signal in ("TRACES", "METRICS"))
    with ExitStack() as exit_stack:
        if traces or metrics:
            try:
                _start_providers(settings, exit_stack, with_traces=traces, with_metrics=metrics)
            except ImportError:
                raise SettingsError(
                    "An OTEL_EXPORTER_OTLP_* endpoint is set, but the exporter is not installed. "
                    f"It comes with {format_install_hint('otlp')}"
                ) from None
        yield


def _is_export_enabled(signal: str, environment: Mapping[str, str]) -> bool:
    def get_variable(name: str) -> str:
        return environment.get(f"OTEL_{name}", "").strip().lower()

    def get_option(name: str) -> str:
        return get_variable(f"EXPORTER_OTLP_{signal}_{name}") or get_variable(f"EXPORTER_OTLP_{name}")

    if (
        not get_option("ENDPOINT")
        or get_variable("SDK_DISABLED") == "true"
        or get_variable(f"{signal}_EXPORTER") == "none"
    ):
        return False
    if get_option("PROTOCOL") not in ("", "http/protobuf"):
        raise SettingsError(
            "toolcrib serve exports OTLP over HTTP only. Set OTEL_EXPORTER_OTLP_PROTOCOL to http/protobuf, "
            "and the endpoint to the collector's HTTP port, usually 4318."
        )
    if not get_option("ENDPOINT").startswith(("http://", "https://")):
        raise SettingsError("An OTEL_EXPORTER_OTLP_* endpoint must be a URL, such as http://localhost:4318.")
    return True


def _start_providers(
    settings: Settings, exit_stack: ExitStack, *, with_traces: bool, with_metrics: bool
) -> None:
    from opentelemetry import metrics, trace
    from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    from toolcrib.telemetry.signals import has_meter_provider, has_tracer_provider

    service = {"service.name": settings.server_name, "service.version": settings.server_version or "unknown"}
    # OTEL_SERVICE_NAME and OTEL_RESOURCE_ATTRIBUTES override host.json.
    resource = Resource.create(service).merge(OTELResourceDetector().detect())
    if with_traces and not has_tracer_provider():
        tracer_provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        tracer_provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        trace.set_tracer_provider(tracer_provider)
        exit_stack.callback(tracer_provider.shutdown)
    if with_metrics and not has_meter_provider():
        reader = PeriodicExportingMetricReader(OTLPMetricExporter())
        meter_provider = MeterProvider([reader], resource, shutdown_on_exit=False)
        metrics.set_meter_provider(meter_provider)
        exit_stack.callback(meter_provider.shutdown)
