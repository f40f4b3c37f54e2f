"""The real Foundry and OpenAI SDKs and the shipped app, with a fake of Foundry's agent service between."""

import asyncio
import json
import time
from types import SimpleNamespace

from azure.ai.projects import AIProjectClient
from azure.core.credentials import AccessToken
from azure.core.pipeline.policies import SansIOHTTPPolicy

from examples.foundry_agent import run_chat
from tests.support import run_cli
from tests.support.backend import Backend, respond
from toolcrib.protocol.client import connect

READ = ("get_order_status", {"order_id": "CMD-123450"})
REFUND = ("refund_order", {"order_id": "CMD-123450", "amount": "20.00", "reason": "Damaged."})
CANCEL = ("cancel_order", {"order_id": "CMD-123457"})


class AgentService:
    """Makes the calls of a script as the agent's tool allows, deferring those that need approval."""

    def __init__(self, backend, connections, *steps):
        self.connections, self.steps, self.results = connections, list(steps), []
        self.tool = self.pending_call = None
        backend.on("POST /p/agents/toolcrib-example/versions", self.create_agent)
        backend.on("POST /p/openai/v1/conversations", respond({"id": "conversation-1"}))
        backend.on("POST /p/openai/v1/responses", self.respond)

    def create_agent(self, request):
        [self.tool] = request.json()["definition"]["tools"]
        respond({"name": "toolcrib-example", "version": "7"})(request)

    def respond(self, request):
        body = request.json()
        assert (body["conversation"], body["agent_reference"]["version"]) == ("conversation-1", "7")
        if self.pending_call:
            [decision] = body["input"]
            assert decision["type"] == "mcp_approval_response"
            assert decision["approval_request_id"] == f"request-{len(self.steps)}"
            if decision["approve"]:
                asyncio.run(self.call(*self.pending_call))
            self.pending_call = None
        respond({"id": "response", "object": "response", "output": [self.build_next_output()]})(request)

    def build_next_output(self):
        while not isinstance(step := self.steps.pop(0), str):
            name, arguments = step
            assert name in self.tool["allowed_tools"]
            if name in self.tool["require_approval"]["always"]["tool_names"]:
                self.pending_call = step
                approval_request = {"type": "mcp_approval_request", "id": f"request-{len(self.steps)}"}
                return approval_request | {
                    "name": name,
                    "arguments": json.dumps(arguments),
                    "server_label": "toolcrib",
                }
            asyncio.run(self.call(name, arguments))
        return {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": step}]}

    async def call(self, name, arguments):
        headers = self.connections[self.tool["project_connection_id"]]
        async with connect(self.tool["server_url"], headers, timeout_seconds=20) as server:
            self.results.append(json.loads((await server.call_tool(name, arguments))["content"][0]["text"]))


def test_reads_go_through_and_a_write_waits_for_the_user_and_the_approver(shop, shipped_app):
    config_result = run_cli("config", "foundry", "--url", shop.url, "--auth", "key", "--app", shipped_app)
    credential = SimpleNamespace(get_token=lambda *_, **__: AccessToken("made-up", int(time.time()) + 3600))
    confirmed_calls = []

    def approve_call(call):
        confirmed_calls.append(call.split()[0])
        return call.startswith("refund_order")

    def iter_questions():
        yield "Refund 20 EUR of CMD-123450."
        shop.approve(service.results[-1]["details"]["approval_id"])
        yield "It is approved."

    with Backend() as backend:
        connections = {"toolcrib": {"x-functions-key": shop.key}}
        service = AgentService(
            backend, connections, READ, REFUND, "Approve it.", REFUND, CANCEL, READ, "Done."
        )
        # The stock policy sends no token over http.
        with AIProjectClient(
            f"{backend.url}/p", credential, authentication_policy=SansIOHTTPPolicy()
        ) as project:
            replies = list(
                run_chat(project, "a-model", json.loads(config_result.stdout), iter_questions(), approve_call)
            )

    before, unapproved, refund, after = service.results
    assert replies == ["Approve it.", "Done."]
    assert confirmed_calls == ["refund_order", "refund_order", "cancel_order"]
    assert unapproved["error"] == "APPROVAL_REQUIRED"
    assert [float(each) for each in (before["refunded"], refund["amount"], after["refunded"])] == [0, 20, 20]
