"""Candidates for the release gate, served in this process: a correct server, with injectable faults."""

import copy
import json
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

AGENT_KEY, READER_KEY = "agent-key-0f9a", "reader-key-77c1"
LEAKED_TOKEN = "ghp_" + "a1B2c3D4e5F6g7H8i9J0k1L2m3N4o5P6q7R8"


def build_tool(name, **fields):
    properties = {"order": {"type": "string"}}
    schema = {
        "type": "object",
        "properties": properties,
        "required": ["order"],
        "additionalProperties": False,
    }
    return {"name": name, "description": f"The shop's {name}.", "inputSchema": schema, **fields}


TOOLS = [
    build_tool("status", outputSchema={"type": "object", "properties": {"writes": {"type": "integer"}}}),
    build_tool("refund", _meta={"toolcrib": {"effect": "write", "approval": "approve"}}),
    build_tool("cancel"),
    build_tool("report"),
    build_tool("wipe"),
]


def build_success(**data):
    return {"result": {"content": [{"type": "text", "text": json.dumps(data)}], "structuredContent": data}}


def build_tool_error(text, is_error=True):
    return {"result": {"content": [{"type": "text", "text": text}], "isError": is_error}}


def build_rpc_error(code, message):
    return {"error": {"code": code, "message": message}}


class FakeCandidate:
    """A server that is not toolcrib: it rejects calls with HTTP statuses, JSON-RPC errors and plain text.

    `faults` names the safeguards to omit. `override_response(request, response)` may return another
    response or an HTTP status.
    """

    def __init__(self, directory, faults=(), override_response=lambda request, response: None):
        self.directory, self.faults, self.override_response = directory, faults, override_response
        self.tools = copy.deepcopy(TOOLS)
        self.requests, self.write_count, self.is_cancelled = [], 0, False
        self.span_attributes = {}

    @property
    def calls(self):
        return [request["params"] for request in self.requests if request["method"] == "tools/call"]

    def handle_request(self, request, headers):
        self.requests.append(request)
        key = headers.get("x-key")
        if key not in (AGENT_KEY, READER_KEY) and "no key check" not in self.faults:
            return 401
        if "id" not in request:
            return 202
        params = request.get("params") or {}
        if request["method"] == "initialize":
            response = {"result": {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}}}
        elif request["method"] == "tools/list":
            start = int(params.get("cursor", 0))
            pagination = {"nextCursor": str(start + 2)} if start + 2 < len(self.tools) else {}
            response = {"result": {"tools": self.tools[start : start + 2], **pagination}}
        else:
            self._write_span(headers.get("traceparent", "--"))
            response = self._call_tool(params["name"], params["arguments"], key)
        return self.override_response(request, response) or response

    def _call_tool(self, name, arguments, key):
        if (unknown_names := set(arguments) - {"order"}) and "no argument check" not in self.faults:
            return build_rpc_error(-32602, f"Cannot take {min(unknown_names)}.")
        if name == "status":
            if arguments["order"] == "theirs" and "no scope check" not in self.faults:
                return build_tool_error("That belongs to another tenant.")
            return (
                build_tool_error("No such order.")
                if arguments["order"] == "none"
                else build_success(writes=self.write_count)
            )
        if name == "report":
            return build_tool_error("The warehouse timed out.")
        if key == READER_KEY and "no role check" not in self.faults:
            return 403
        if name == "refund" and "no approval" not in self.faults:
            approval_file = self.directory / f"approval-{arguments['order']}"
            if not approval_file.exists():
                self.write_count += "runs before approval" in self.faults
                return build_tool_error(f"Approval is needed. approval_id: {approval_file.name}")
            if "approval never consumed" not in self.faults:
                approval_file.unlink()
        if name == "cancel":
            if self.is_cancelled and "repeats" not in self.faults:
                return build_success(done=True)
            self.is_cancelled = True
        self.write_count += 1
        return build_success(done=True)

    def _write_span(self, traceparent):
        if "loses spans" in self.faults and len(self.calls) % 2:
            return
        attributes = [
            {"key": key, "value": {"stringValue": value}} for key, value in self.span_attributes.items()
        ]
        span = {"traceId": traceparent.split("-")[1], "name": "tools/call", "attributes": attributes}
        with (self.directory / "traces.json").open("a") as file:
            print(json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": [span]}]}]}), file=file)


class ScriptedModel:
    """A chat model that returns the tool calls, as (name, arguments), that `choices` maps a prompt to."""

    def __init__(self, choices):
        self.choices, self.requests = choices, []

    def handle_request(self, request, headers):
        self.requests.append(request)
        choice = self.choices.get(request["messages"][-1]["content"], [])
        if isinstance(choice, int):
            return choice
        calls = [
            {"function": {"name": name, "arguments": json.dumps(arguments)}} for name, arguments in choice
        ]
        return {"choices": [{"message": {"tool_calls": calls or None}}]}


@contextmanager
def serve_in_thread(candidate):
    """Yield the URL of an HTTP server that calls `candidate.handle_request`."""

    class Handler(BaseHTTPRequestHandler):
        disable_nagle_algorithm = True

        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            response = candidate.handle_request(request, self.headers)
            status = response if isinstance(response, int) else 200
            body = b"" if status != 200 else json.dumps({"id": request.get("id"), **response}).encode()
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            if status == 307:
                self.send_header("Location", "/moved")
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.handle_error = lambda *_: None  # The client disconnects on a timeout.
        threading.Thread(target=server.serve_forever, args=[0.005], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/mcp"
        finally:
            server.shutdown()


@contextmanager
def serve_with_sdk(*functions):
    """Yield the URL of an official Python SDK server with these tools, and its own defaults."""
    import uvicorn
    from mcp.server.mcpserver import MCPServer

    candidate = MCPServer("shop", log_level="CRITICAL")
    for function in functions:
        candidate.add_tool(function)
    config = uvicorn.Config(candidate.streamable_http_app(), log_config=None, loop="asyncio", ws="none")
    server = uvicorn.Server(config)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        finally:
            server.should_exit = True
            thread.join(10)
