import asyncio
import json

import jsonschema
import pytest

from tests.support import ROOT
from tests.support.payment_app import PaymentApp
from toolcrib import Approval, ToolError
from toolcrib.config.settings import SettingsError
from toolcrib.storage.store import StoreError
from toolcrib.writes.escalations import Webhook

SCHEMA = json.loads((ROOT / "schemas/escalation.schema.json").read_text(encoding="utf-8"))


def receive_escalations(app):
    app.client.finish()
    messages = app.client.escalations()
    for message in messages:
        jsonschema.validate(message, SCHEMA)
        assert message.keys() <= SCHEMA["properties"].keys()
    return messages


def test_a_new_approval_request_is_sent_once_without_its_arguments():
    app = PaymentApp(approval=Approval(role="approve"))
    details = app.pay(reason="private").error["details"]
    app.pay()
    (message,) = receive_escalations(app)
    assert message["id"] == f"approval_requested-{details['approval_id']}"
    assert message["link"] == details["approval_url"]
    assert "private" not in json.dumps(message)


def test_an_unknown_outcome_is_sent_once_with_the_link_that_settles_it():
    app = PaymentApp()
    app.side_effect = ConnectionError()
    attempt_id = app.pay().error["details"]["attempt_id"]
    (message,) = receive_escalations(app)
    assert message["kind"] == "outcome_unknown"
    assert message["attempt_id"] == attempt_id
    assert message["link"].endswith(f"/approvals/outcomes/{attempt_id}")
    assert receive_escalations(app) == []


@pytest.mark.parametrize("background", [False, True])
def test_a_write_with_an_invalid_result_is_escalated(background):
    app = PaymentApp(background=background)
    app.side_effect = "not a dict"
    app.pay()
    (message,) = receive_escalations(app)
    assert message["executed"] is True
    assert message["error"]["code"] == "INVALID_TOOL_RESULT"


@pytest.mark.parametrize("background", [False, True])
def test_a_rejected_write_is_escalated_only_if_it_ran_in_the_background(background):
    app = PaymentApp(background=background)
    app.side_effect = ToolError(
        "NOT_FOUND", "Not at https://ada:hunter2hunter2@bank.example. " + "x " * 50_000
    )
    app.pay()
    messages = receive_escalations(app)
    assert [each["executed"] for each in messages] == ([False] if background else [])
    assert "hunter2" not in json.dumps(messages)


def test_a_stalled_send_blocks_no_call_and_the_timer_retries_it(monkeypatch):
    app = PaymentApp(approval=Approval(role="approve"))
    app.block_tool()

    async def stall_then_fail(*_, **__):
        await asyncio.wait_for(app.unblocked.wait(), 10)
        raise StoreError("The queue is down.")

    monkeypatch.setattr(app.client.server.queues, "put", stall_then_fail)
    assert app.pay().error_code == "APPROVAL_REQUIRED"
    app.unblock_tool()
    assert receive_escalations(app) == []
    monkeypatch.undo()
    assert [each["kind"] for each in receive_escalations(app)] == ["approval_requested"]
    assert receive_escalations(app) == []


@pytest.mark.parametrize(
    "url", ["hooks.example/sig", "http://hooks.example/?sig=1", "https://a:sig@hooks.example"]
)
def test_an_unsafe_webhook_url_is_rejected_without_echoing_it(url):
    with pytest.raises(SettingsError, match="TOOLCRIB_ESCALATION_WEBHOOK") as raised:
        Webhook(PaymentApp().client.server, url)
    assert "sig" not in str(raised.value)
