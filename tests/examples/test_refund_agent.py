"""The real Agent Framework and the shipped app, with a script in place of a model."""

import asyncio
import json

from agent_framework import BaseChatClient, ChatResponse, Content, FunctionInvocationLayer, Message

from examples.refund_agent import run_chat

READ = ("get_order_status", {"order_id": "CMD-123450"})
REFUND = ("refund_order", {"order_id": "CMD-123450", "amount": "20.00", "reason": "Damaged."})


class ScriptedModel(FunctionInvocationLayer, BaseChatClient):
    def __init__(self, *steps):
        super().__init__()
        self.steps = list(steps)
        self.results = {}

    async def _inner_get_response(self, *, messages, **_):
        for content in (content for message in messages for content in message.contents):
            if content.type == "function_result":
                self.results[content.call_id] = str(content.result)
        step = self.steps.pop(0)
        if not isinstance(step, str):
            step = Content.from_function_call(f"call-{len(self.steps)}", step[0], arguments=step[1])
        return ChatResponse(messages=[Message("assistant", [step])])

    @property
    def parsed_results(self):
        """The JSON in each result that the model was shown."""
        decode = json.JSONDecoder().raw_decode
        return [decode(text, text.index("{"))[0] for text in self.results.values() if "{" in text]


def test_a_refund_needs_a_read_and_an_approval_and_runs_once(shop, monkeypatch):
    monkeypatch.setenv("TOOLCRIB_KEY", shop.key)
    model = ScriptedModel(REFUND, READ, REFUND, "Please approve.", REFUND, REFUND, READ, "Refunded.")
    confirmed_calls, replies = [], []

    def iter_questions():
        yield "Refund 20 EUR of CMD-123450."
        shop.approve(model.parsed_results[-1]["details"]["approval_id"])
        yield "It is approved."

    asyncio.run(
        run_chat(
            model, shop.url, iter_questions(), lambda call: not confirmed_calls.append(call), replies.append
        )
    )

    unread, before, unapproved, refund, repeated, after = model.parsed_results
    assert unread["error"] == "PRECONDITION_FAILED"
    assert "get_order_status" in unread["hint"]
    assert unapproved["error"] == "APPROVAL_REQUIRED"
    assert repeated["error"] == "DUPLICATE_CALL"
    assert [float(each) for each in (before["refunded"], refund["amount"], after["refunded"])] == [0, 20, 20]
    assert [call.split()[0] for call in confirmed_calls] == ["refund_order"] * 4
    assert replies == ["Please approve.", "Refunded."]


def test_a_write_that_the_user_declines_is_never_sent(shop, monkeypatch):
    monkeypatch.setenv("TOOLCRIB_KEY", shop.key)
    model = ScriptedModel(READ, REFUND, "As you wish.")

    asyncio.run(run_chat(model, shop.url, ["Refund it."], lambda call: False, print))

    assert [result["status"] for result in model.parsed_results] == ["delivered"]
    assert "rejected" in list(model.results.values())[-1]
