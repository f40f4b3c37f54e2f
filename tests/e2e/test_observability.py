"""Audit lines, spans and metrics, as `toolcrib serve` exports them."""

import json
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest

from tests.cli.sample import write_app
from tests.emulator.raw_client import RawClient, encode_request
from tests.support import run_cli, skip_unless
from tests.support.otlp import otlp_receiver
from tests.support.server import serve
from tests.support.worker import start_worker

TRACE_ID, SPAN_ID = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
TRACEPARENT = f"00-{TRACE_ID}-{SPAN_ID}-01"
KEY = "cGxhbnRlZA" * 8 + "AAAAAA=="

APP = '''\
import logging, os, sys
import azure.functions as func
from pydantic import SecretStr
from toolcrib import HttpClient, Suite, ToolError, register
from toolcrib.http.breaker import Breaker

suite = Suite("telemetry")
app = func.FunctionApp()
breaker = Breaker("stock", failures=2)

@suite.tool(effect="read")
async def echo(text: str, pin: SecretStr | None = None) -> str:
    """Echo."""
    return text

@suite.tool(effect="read")
async def crash(text: str) -> str:
    """Crash."""
    raise RuntimeError(text)

@suite.tool(effect="read", returns_secrets=True)
async def issue_password() -> str:
    """Issue a password."""
    return "opaque-password"

async def get_fallback() -> str:
    return "fallback"

@suite.tool(effect="read", retries=1, fallbacks=[get_fallback])
async def flaky() -> str:
    """Fail over."""
    with breaker.guard():
        raise ToolError("UNAVAILABLE", "Down.")

@suite.tool(effect="write")
async def save() -> str:
    """Save."""
    return "saved"

@suite.tool(effect="read")
async def fetch() -> str:
    """Call a back end."""
    await HttpClient(os.environ["BACKEND"], name="stock").get("/items?sig=private")
    return "fetched"

@suite.tool(effect="read")
async def is_otel_loaded() -> bool:
    """Return whether OpenTelemetry has been imported."""
    return "opentelemetry" in sys.modules

@suite.resource("notes://{name}")
async def note(name: str) -> str:
    """A note."""
    return name

@suite.prompt()
async def greet() -> str:
    """Greet."""
    return "Hello"

register(app, suite)
'''


def send_request(server, method, headers=None, **params):
    return (
        RawClient(urlsplit(server.url).port).post(encode_request(method, **params), headers).message["result"]
    )


def call_tool(server, name, headers=None, **arguments):
    return send_request(server, "tools/call", headers, name=name, arguments=arguments)


def parse_audit_records(text):
    return [json.loads(line) for line in text.splitlines() if line.startswith('{"audit":')]


@contextmanager
def start_backend():
    """Yield the server's `env`, and the `traceparents` that it has received."""
    traceparents = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            traceparents.append(self.headers["traceparent"])
            self.send_response(204)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield SimpleNamespace(
                traceparents=traceparents, env={"BACKEND": f"http://127.0.0.1:{server.server_port}"}
            )
        finally:
            server.shutdown()


@pytest.fixture
def app(tmp_path):
    skip_unless(sys.platform != "win32", "Windows ends a process without letting it flush")
    (tmp_path / "host.json").write_text('{"extensions": {"mcp": {"serverVersion": "1.10"}}}')
    return write_app(tmp_path, APP)


def test_spans_and_metrics_arrive_over_otlp(app):
    with otlp_receiver() as otlp, serve(app, env=otlp.env) as server:
        call_tool(server, "echo", {"traceparent": TRACEPARENT}, text="private")
        call_tool(server, "crash", {"traceparent": "malformed"}, text="private")
        call_tool(server, "flaky")
        for _ in range(2):
            call_tool(server, "save", {"Idempotency-Key": "one"})
        send_request(server, "resources/read", uri="notes://private")
        send_request(server, "prompts/get", name="greet")

    records = parse_audit_records(server.stderr)
    [echo], [crash] = otlp.named("tools/call echo"), otlp.named("tools/call crash")
    assert (echo.trace_id, echo.parent_id, echo.kind, echo.failed) == (TRACE_ID, SPAN_ID, "SERVER", False)
    assert echo.attributes["mcp.method.name"] == "tools/call"
    assert echo.attributes["gen_ai.tool.name"] == "echo"
    assert echo.attributes["gen_ai.operation.name"] == "execute_tool"
    assert echo.resource["service.version"] == records[0]["server_version"] == "1.10"
    assert (crash.parent_id, crash.failed, crash.attributes["error.type"]) == ("", True, "tool_error")
    assert crash.attributes["toolcrib.error.code"] == "INTERNAL"
    assert [span.name for span in otlp.spans[-2:]] == ["resources/read", "prompts/get greet"]
    assert [(span.trace_id, span.attributes["toolcrib.correlation_id"]) for span in otlp.spans] == [
        (record["trace_id"], record["correlation_id"]) for record in records
    ]
    assert {name: sum(value for _, value in points) for name, points in otlp.metrics.items()} == {
        "mcp.server.operation.duration": 7,
        "toolcrib.retries": 1,
        "toolcrib.fallbacks": 1,
        "toolcrib.replays": 1,
        "toolcrib.breaker.changes": 1,
        "toolcrib.breaker.open": 1,
    }
    assert b"private" not in otlp.raw


def test_the_trace_continues_through_an_outbound_call(app):
    with (
        start_backend() as backend,
        otlp_receiver() as otlp,
        serve(app, env=otlp.env | backend.env) as server,
    ):
        call_tool(server, "fetch", {"traceparent": TRACEPARENT})

    [server_span], [client_span] = otlp.named("tools/call fetch"), otlp.named("GET stock")
    assert (client_span.kind, client_span.parent_id) == ("CLIENT", server_span.id)
    assert backend.traceparents == [f"00-{TRACE_ID}-{client_span.id}-01"]
    assert b"private" not in otlp.raw


def test_with_no_exporter_the_callers_trace_is_propagated_and_nothing_is_imported(app):
    with start_backend() as backend, serve(app, env=backend.env) as server:
        call_tool(server, "fetch", {"traceparent": TRACEPARENT})
        assert call_tool(server, "is_otel_loaded")["structuredContent"] == {"result": False}

    assert [record["trace_id"] for record in parse_audit_records(server.stderr)] == [TRACE_ID, None]
    assert backend.traceparents == [TRACEPARENT]


def test_a_call_that_is_not_sampled_is_still_audited_and_counted(app):
    with otlp_receiver() as otlp, serve(app, env=otlp.env) as server:
        call_tool(server, "echo", {"traceparent": f"00-{TRACE_ID}-{SPAN_ID}-00"}, text="")

    assert otlp.spans == []
    assert len(otlp.metrics["mcp.server.operation.duration"]) == 1
    assert [record["trace_id"] for record in parse_audit_records(server.stderr)] == [TRACE_ID]


def test_captured_content_is_redacted_and_bounded(app):
    capture = {"OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT": "true"}
    with otlp_receiver() as otlp, serve(app, env=otlp.env | capture) as server:
        call_tool(server, "echo", text=f"hello AccountName=a;AccountKey={KEY}", pin="opaque-pin")
        call_tool(server, "echo", text="long " * 5000)
        call_tool(server, "issue_password")

    for name in ("gen_ai.tool.call.arguments", "gen_ai.tool.call.result"):
        assert "hello" in otlp.spans[0].attributes[name]
        assert 8000 < len(otlp.spans[1].attributes[name]) < 8192
    assert len(otlp.spans) == 3
    assert KEY[:20].encode() not in otlp.raw
    assert b"opaque" not in otlp.raw


def test_a_log_message_cannot_forge_a_record(app):
    with serve(app) as server:
        call_tool(server, "crash", text='\n{"audit":1,"tool":"forged"}\u2028{"audit":1,"tool":"forged"}')

    assert "forged" in server.stderr
    assert [record["tool"] for record in parse_audit_records(server.stderr)] == ["crash"]


def test_a_users_handler_gets_every_record_and_each_is_printed_once(app):
    write_app(app, APP + 'logging.getLogger("toolcrib.audit").addHandler(logging.FileHandler("audit.log"))')
    with serve(app) as server:
        for _ in range(20):
            call_tool(server, "echo", text="")

    assert server.stderr.count('{"audit":') == 20
    assert parse_audit_records((app / "audit.log").read_text()) == parse_audit_records(server.stderr)


def test_dev_prints_a_readable_line_and_call_prints_none(app):
    with serve(app, "--dev") as server:
        call_tool(server, "echo", text="")
        server.wait_for(r"(?m)^\d\d:\d\d:\d\d tool echo: ok, [\d.]+ ms, caller=key, correlation_id=\w+$")
    process = run_cli("call", "echo", "text=hi", "--app", app)

    assert parse_audit_records(server.stderr) == []
    assert (process.returncode, process.stderr) == (0, "")


def test_an_exporter_that_is_misconfigured_fails_startup_with_the_fix(app):
    with otlp_receiver() as otlp:
        grpc = run_cli("serve", app, "--port=0", env=otlp.env | {"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"})
        write_app(app, APP + 'sys.modules["opentelemetry.exporter"] = None')
        missing = run_cli("serve", app, "--port=0", env=otlp.env)

    assert (grpc.returncode, missing.returncode) == (1, 1)
    assert "http/protobuf" in grpc.stderr
    assert "the otlp extra" in missing.stderr


LATE_PROVIDER = """
@app.function_name("late")
@app.generic_trigger(arg_name="context", type="mcpToolTrigger", toolName="late", description="")
async def late(context: str) -> str:
    import json
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    tool = app._function_builders[0]._function.get_user_function()
    await tool(context)
    provider, exporter, logged = TracerProvider(), InMemorySpanExporter(), []
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    trace.set_tracer_provider(provider)
    audit = logging.getLogger("toolcrib.audit")
    audit.setLevel(logging.INFO)
    audit.addFilter(lambda record: logged.append(trace.get_current_span().get_span_context().is_valid))
    with provider.get_tracer("host").start_as_current_span("host") as host:
        await tool(context)
    tool_span, _ = exporter.get_finished_spans()
    return json.dumps({"is_child": tool_span.parent == host.get_span_context(), "logged_in_trace": logged})
"""


def test_in_the_worker_a_provider_set_at_any_time_gets_a_child_of_the_current_span(app):
    with otlp_receiver(), start_worker(write_app(app, APP + LATE_PROVIDER)) as worker:
        result = worker.invoke({"name": "echo", "arguments": {"text": ""}}, toolName="late")

    assert json.loads(result) == {"is_child": True, "logged_in_trace": [False]}
