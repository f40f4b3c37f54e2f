"""Passes canary secrets to a real `toolcrib serve` through every input, and searches every output."""

import json
import urllib.request

from tests.support import run_cli
from tests.support.fake_credentials import build_jwt, generate_string
from tests.support.otlp import otlp_receiver
from tests.support.server import serve

APP_SOURCE = '''
import logging
import os

import azure.functions as func

from toolcrib import ApiKey, Approval, Suite, ToolError, register

suite = Suite("leaky")
CONNECTION = f"AccountName=shop;AccountKey={os.environ['CANARY']};EndpointSuffix=example"


@suite.tool(effect="read")
@suite.tool(effect="write", name="result_of_write")
async def result() -> dict[str, str]:
    """Return the canary, and an API key that a back end echoed."""
    headers = await ApiKey("CRM_KEY").headers()
    logging.getLogger("the_app").warning("Connecting with %s", CONNECTION)
    return {"note": CONNECTION, "password": os.environ["CANARY"], "echo": headers["X-API-Key"]}


@suite.tool(effect="read")
@suite.tool(effect="write", name="error_of_write")
async def error() -> str:
    """Raise a ToolError that contains the canary."""
    raise ToolError("BROKEN", CONNECTION, hint=CONNECTION, details={"client_secret": os.environ["CANARY"]})


@suite.tool(effect="read")
@suite.tool(effect="write", name="crash_of_write")
@suite.resource("leaky://crash")
def crash() -> str:
    """Raise an exception whose cause contains the canary."""
    raise RuntimeError("Cannot connect") from OSError(CONNECTION)


@suite.tool(effect="write", same_action=["url"], approval=Approval(role="approve"))
async def connect(url: str, password: str) -> str:
    """Receive the canary as an argument."""
    return f"Connected to {url}: {password == os.environ['CANARY']}"


@suite.tool(effect="write", returns_secrets=True)
async def issue() -> str:
    """Return a secret intentionally."""
    return os.environ["ISSUED"]


app = func.FunctionApp()
register(app, suite)
'''
CANARY, CRM_KEY, SERVER_KEY, IDEMPOTENCY_KEY, ISSUED_SECRET = (
    generate_string(f"canary {number}", 40) for number in range(5)
)
TOKEN = build_jwt("canary")


def test_a_canary_secret_is_in_no_response_log_line_span_or_stored_row(tmp_path):
    (tmp_path / "function_app.py").write_text(APP_SOURCE)
    (tmp_path / "host.json").write_text('{"version": "2.0"}')
    responses = []

    def send_request(method, **params):
        headers = {
            "Accept": "application/json, text/event-stream",
            "Content-Type": "application/json",
            "Authorization": f"Bearer {TOKEN}",
            "X-Functions-Key": SERVER_KEY,
            "Idempotency-Key": IDEMPOTENCY_KEY,
        }
        body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}).encode()
        request = urllib.request.Request(server.url, body, headers)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            request, timeout=30
        ) as response:
            text = response.read().decode()
            responses.append(f"{response.headers}{text}")
        return json.loads(text[text.index("{") :])

    def call_tool(name, **arguments):
        return send_request("tools/call", name=name, arguments=arguments)["result"]["content"][0]["text"]

    with otlp_receiver() as receiver:
        env = receiver.env | {"OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT": "true"}
        env |= {"CANARY": CANARY, "CRM_KEY": CRM_KEY, "ISSUED": ISSUED_SECRET}
        with serve(tmp_path, "--key", SERVER_KEY, env=env) as server:
            for name in ("result", "result_of_write", "result_of_write", "error", "error_of_write"):
                assert "(REDACTED:storage-key)" in call_tool(name)
            assert "INTERNAL" in call_tool("crash")
            assert "OUTCOME_UNKNOWN" in call_tool("crash_of_write")
            assert "error" in send_request("resources/read", uri="leaky://crash")

            arguments = {"url": f"postgres://ana:{CANARY}@db.example", "password": CANARY}
            approval_id = json.loads(call_tool("connect", **arguments))["details"]["approval_id"]
            process = run_cli("approvals", "approve", approval_id, "--yes", cwd=tmp_path)
            assert process.returncode == 0, process.stderr
            assert CANARY in process.stdout  # The approver sees the unredacted arguments.
            connected = call_tool("connect", **arguments)
            assert connected == "Connected to postgres://ana:(REDACTED:password)@db.example: True"

            assert call_tool("issue") == ISSUED_SECRET
            responses.pop()
            assert "DUPLICATE_CALL" in call_tool("issue")

    # Read the raw files, to include the write-ahead log and overwritten rows.
    rows = b"".join(path.read_bytes() for path in (tmp_path / ".toolcrib").rglob("*") if path.is_file())
    outputs = {
        "responses": "".join(responses),
        "logs": server.output,
        "spans": receiver.raw.decode("latin-1"),
        "rows": rows.decode("latin-1"),
    }
    for output_name, text in outputs.items():
        assert "(REDACTED:" in text, f"No redaction marker is in the {output_name}."
        for secret in (CANARY, CRM_KEY, SERVER_KEY, IDEMPOTENCY_KEY, ISSUED_SECRET, TOKEN):
            assert secret not in text, f"A secret is in the {output_name}."
    assert "Traceback" in server.output
