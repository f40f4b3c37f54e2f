"""A fake Foundry toolbox with two versions, each routed to a fake MCP server that a test can modify."""

import asyncio
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.foundry import build_mcp_tool, build_responder
from toolcrib.cli import main
from toolcrib.release.journal import Journal
from toolcrib.release.plan_loader import load_plan
from toolcrib.release.qualify import qualify
from toolcrib.storage.sqlite import SqliteStore

UPDATE_ROUTE = "PATCH /toolboxes/shop"
APPROVAL_POLICY = {"always": {"tool_names": ["cancel", "refund"]}, "never": {"tool_names": ["status"]}}


def build_tool(name, effect="read", **controls):
    return {
        "name": name,
        "description": "A test tool.",
        "inputSchema": {"type": "object", "properties": {}},
        "_meta": {"toolcrib": {"effect": effect, **controls}},
    }


class _RequestHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        result = self.server.handle_method(message["method"], message.get("params"))
        build_responder({"jsonrpc": "2.0", "id": message.get("id"), "result": result})(self)

    def log_message(self, *_):
        pass


class FakeMcpServer(ThreadingHTTPServer):
    def __init__(self, tools):
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}/mcp"
        self.tools = list(tools)
        self.calls = []
        self.get_status = lambda: "shipped"
        self.enforces_roles = True

    def handle_method(self, method, params):
        if method == "initialize":
            return {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}}
        if method != "tools/call":
            return {"tools": self.tools}
        self.calls.append(params["name"])
        is_forbidden = params["name"] != "status" and self.enforces_roles
        text = json.dumps({"error": "FORBIDDEN"} if is_forbidden else {"status": self.get_status()})
        return {"content": [{"type": "text", "text": text}], "isError": is_forbidden}


@contextmanager
def serve_tools(*tools):
    with FakeMcpServer(tools) as server:
        threading.Thread(target=server.serve_forever, args=[0.005], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class ReleaseEnvironment:
    """The toolbox `shop`, whose default version 1 routes to `old_server` and version 2 to `new_server`."""

    def __init__(self, directory, capsys, foundry, old_server, new_server):
        self.directory = directory
        self.foundry = foundry
        self.old_server = old_server
        self.new_server = new_server
        self.plan_path = directory / "plan.yaml"
        self.evidence_path = directory / "evidence.json"
        self.state_path = directory / "state.db"
        self._capsys = capsys
        for name, server in (("old", old_server), ("new", new_server)):
            (directory / f"{name}.json").write_text(json.dumps({"tools": server.tools}))
            foundry.add_connection(name, server.url)
            entry = build_mcp_tool("app", server.url, APPROVAL_POLICY, project_connection_id=name)
            foundry.add_version("shop", entry)
        foundry.set_default("shop", "1")
        self.write_plan()

    @property
    def default_version(self):
        return self.foundry.get_default("shop")

    def get_server_entry(self, version):
        return self.foundry.get_versions("shop")[version]["tools"][0]

    def write_plan(self, version="2", expected_default="1", name="shop", **overrides):
        control = {"kind": "no_role", "critical": True, "expect": {"error": "FORBIDDEN"}}
        status_call = {"tool": "status", "expect": {"contains": "shipped"}}
        plan = {
            "owner": "Shop team",
            "toolbox": {
                "project_endpoint": self.foundry.endpoint,
                "name": name,
                "server_label": "app",
                "credential": {"env": "FOUNDRY_TOKEN"},
                "version": version,
                "expected_default": expected_default,
            },
            "baseline": "old.json",
            "consumers": [{"name": "support", "canary": True}, {"name": "pilot", "follows": "2"}],
            "declared_changes": [{"id": "*:cancel", "reason": "New."}],
            "controls": [{"name": tool, "tool": tool, **control} for tool in ("refund", "cancel")],
            "scenarios": [{"name": "read-status", "consumer": "support", "calls": [status_call]}],
            "settle_seconds": 0,
        }
        self.plan_path.write_text(json.dumps(plan | overrides))

    def write_evidence(self):
        evidence = asyncio.run(qualify(load_plan(self.plan_path)))
        assert evidence.passed, [check for check in evidence.checks if check.is_blocking]
        evidence.save(self.evidence_path)

    def read_evidence(self):
        return json.loads(self.evidence_path.read_text())

    def edit_evidence(self, **changes):
        self.evidence_path.write_text(json.dumps(self.read_evidence() | changes))

    def build_argv(self, command, *options):
        argv = [command, self.plan_path, "--app", self.directory, "--state", self.state_path, "--wait", "0"]
        if command == "promote":
            argv += ["--evidence", self.evidence_path]
        return list(map(str, [*argv, *options]))

    def run_command(self, command, *options, exit_code=0):
        """Assert the command's exit code. Return its parsed stdout with --json, otherwise all its output."""
        actual_exit_code = main(self.build_argv(command, *options))
        stdout, stderr = self._capsys.readouterr()
        assert actual_exit_code == exit_code, stdout + stderr
        return json.loads(stdout) if "--json" in options else stdout + stderr

    def run_candidate(self, *options, connection="new", exit_code=0):
        options = ["--contract", self.directory / "new.json", "--connection", connection, *options]
        return self.run_command("candidate", self.new_server.url, *options, exit_code=exit_code)

    def list_records(self):
        async def read_journal():
            store = SqliteStore(self.state_path)
            try:
                return await Journal(store, load_plan(self.plan_path).toolbox, "test").list_records()
            finally:
                await store.close()

        return asyncio.run(read_journal())

    def list_states(self):
        return [record.state for record in self.list_records()]
