"""A loopback OTLP receiver: protobuf over HTTP, decoded with OpenTelemetry's own messages."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from tests.support import skip_unless


def _decode_attributes(attributes):
    return {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in attributes}


class Receiver:
    """`spans` and `metrics` hold the received data, and `raw` its bytes. `env` points an exporter here."""

    def __init__(self):
        self.spans = []
        self.metrics = {}
        self.raw = b""
        self.env = {}

    def named(self, name):
        return [span for span in self.spans if span.name == name]

    def record_traces(self, request):
        for resource in request.resource_spans:
            self.spans += [
                SimpleNamespace(
                    name=span.name,
                    kind=span.SpanKind.Name(span.kind).removeprefix("SPAN_KIND_"),
                    trace_id=span.trace_id.hex(),
                    id=span.span_id.hex(),
                    parent_id=span.parent_span_id.hex(),
                    failed=span.status.code == span.status.STATUS_CODE_ERROR,
                    attributes=_decode_attributes(span.attributes),
                    resource=_decode_attributes(resource.resource.attributes),
                )
                for scope in resource.scope_spans
                for span in scope.spans
            ]

    def record_metrics(self, request):
        """Store pair metric's latest points, as (attributes, value). A histogram's value is its count."""
        for resource in request.resource_metrics:
            for metric in (metric for scope in resource.scope_metrics for metric in scope.metrics):
                kind = metric.WhichOneof("data")
                self.metrics[metric.name] = [
                    (
                        _decode_attributes(point.attributes),
                        point.count if kind == "histogram" else point.as_int,
                    )
                    for point in getattr(metric, kind).data_points
                ]


@contextmanager
def otlp_receiver():
    """Yield a `Receiver`. Stop the exporting server inside the block, so that it flushes."""
    try:
        from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
        from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
    except ImportError:
        skip_unless(False, "OTLP needs the otlp extra")
    receiver = Receiver()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            receiver.raw += body
            if self.path == "/v1/traces":
                receiver.record_traces(ExportTraceServiceRequest.FromString(body))
            else:
                receiver.record_metrics(ExportMetricsServiceRequest.FromString(body))
            self.send_response(200)
            self.send_header("Content-Length", "0")
            self.end_headers()

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        receiver.env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield receiver
        finally:
            server.shutdown()
