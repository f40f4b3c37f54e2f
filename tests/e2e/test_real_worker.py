"""The worker that runs Python in Azure indexes the shipped app and invokes it."""

import asyncio
import json
import re

import pytest

from tests.cli.sample import write_app
from tests.cli.write_tools_app import APP, read_executions
from tests.support.issuer import Issuer
from tests.support.worker import WorkerError, start_worker
from toolcrib.storage.keys import PARTITION
from toolcrib.storage.sqlite import SqliteStore
from toolcrib.storage.store import Put

CONSOLE_ROUTE = "approvals/{*path}"
TRANSPORT = {"name": "http-streamable", "properties": {"headers": {}}}


@pytest.fixture(scope="module")
def worker(shipped_app):
    with start_worker(shipped_app) as worker:
        yield worker


def get_order_status(worker, order_id):
    payload = {"name": "get_order_status", "arguments": {"order_id": order_id}, "transport": TRANSPORT}
    envelope = json.loads(worker.invoke(payload, toolName="get_order_status"))
    assert envelope["type"] == "call_tool_result"
    return json.loads(envelope["content"])


def test_indexes_a_tool_with_its_schemas(worker):
    _name, binding = worker.find_trigger(type="mcpToolTrigger", toolName="get_order_status")

    [order_id] = json.loads(binding["toolProperties"])
    assert (order_id["propertyName"], order_id["isRequired"]) == ("order_id", True)
    assert binding["useWorkerInputSchema"] is True
    assert binding["useResultSchema"] is True
    assert json.loads(binding["inputSchema"])["required"] == ["order_id"]
    assert "status" in json.loads(binding["outputSchema"])["properties"]


def test_invokes_a_tool(worker):
    assert get_order_status(worker, "CMD-123456")["structuredContent"]["status"] == "shipped"


def test_a_failed_tool_returns_its_error_and_does_not_raise(worker):
    result = get_order_status(worker, "CMD-000000")

    assert result["isError"]
    assert json.loads(result["content"][0]["text"])["error"] == "NOT_FOUND"


def test_invokes_a_resource(worker):
    result = worker.invoke({"uri": "orders://CMD-123456", "transport": TRANSPORT}, uri="orders://{order_id}")

    contents = json.loads(json.loads(result)["content"])
    assert json.loads(contents["text"])["status"] == "shipped"


def test_invokes_a_prompt(worker):
    payload = {"name": "order_support", "arguments": {"order_id": "CMD-123456"}, "transport": TRANSPORT}
    envelope = json.loads(worker.invoke(payload, promptName="order_support"))

    # Extension 1.5.0 reads the messages beside the envelope; 1.6.0 reads those inside it.
    assert envelope["messages"] == json.loads(envelope["content"])["messages"]
    assert any("CMD-123456" in message["content"]["text"] for message in envelope["messages"])


def test_invokes_the_queue_triggers(shipped_app, tmp_path):
    with start_worker(shipped_app, env={"TOOLCRIB_STATE": str(tmp_path / "state.db")}) as worker:

        def call_tool(tool, **arguments):
            payload = {"name": tool, "arguments": arguments, "transport": TRANSPORT}
            return json.loads(json.loads(worker.invoke(payload, toolName=tool))["content"])[
                "structuredContent"
            ]

        delivered_id, poisoned_id = (call_tool("export_orders")["task_id"] for _ in range(2))
        assert call_tool("get_task", task_id=delivered_id)["state"] == "queued"
        worker.deliver_message("toolcrib-tasks", delivered_id)
        worker.deliver_message("toolcrib-tasks-poison", poisoned_id)
        assert "CMD-123456" in call_tool("get_task", task_id=delivered_id)["result"]["csv"]
        assert call_tool("get_task", task_id=poisoned_id)["state"] == "queued"
        worker.deliver_message("toolcrib-tasks", poisoned_id)
        assert call_tool("get_task", task_id=poisoned_id)["state"] == "succeeded"


def test_invokes_the_page_and_the_timer(tmp_path):
    with Issuer() as issuer, start_worker(write_app(tmp_path, APP), env=issuer.get_environment()) as worker:
        agent_transport = {
            **TRANSPORT,
            "properties": {"headers": {"Authorization": f"Bearer {issuer.issue_access_token()}"}},
        }
        approver_headers = {
            "x-ms-token-aad-id-token": issuer.issue_id_token(oid="bob", roles=["orders.approve"])
        }

        def call_refund():
            payload = {
                "name": "refund_order",
                "arguments": {"order_id": "A", "amount": 5},
                "transport": agent_transport,
            }
            return worker.invoke(payload, toolName="refund_order")

        assert "APPROVAL_REQUIRED" in call_refund()
        assert worker.request(CONSOLE_ROUTE).headers["Location"].startswith("/.auth/login/aad")
        page = worker.request(CONSOLE_ROUTE, headers=approver_headers)
        assert page.headers["content-type"] == "text/html; charset=utf-8"
        path, csrf = re.search(r'(?s)action="/api/approvals/(\w+)".*?value="(\w+)"', page.text).groups()
        form = f"csrf={csrf}&answer=approve"
        response = worker.request(
            CONSOLE_ROUTE, method="POST", params={"path": path}, headers=approver_headers, body=form
        )
        assert response.status == 303
        assert "refunded" in call_refund()
        assert read_executions(tmp_path) == ["A"]

        store = SqliteStore(tmp_path / ".toolcrib/state.db")
        with asyncio.Runner() as runner:
            runner.run(store.commit(PARTITION, [Put("stale", {}, None, expires=1)]))
            worker.fire_timer()
            assert runner.run(store.read(PARTITION, ["stale"])) == {}
            runner.run(store.close())


def test_an_app_that_azure_could_not_index_fails_here_too(tmp_path):
    (tmp_path / "function_app.py").write_text(
        "import azure.functions as func\n"
        "app = func.FunctionApp()\n"
        "@app.mcp_tool_trigger(arg_name='context', tool_name='broken', description='')\n"
        "def broken(context, unbound): ...\n"
    )

    with pytest.raises(WorkerError, match="unbound"), start_worker(tmp_path):
        pass
