"""An app's own middleware sees every outcome, and can weaken no safeguard."""

import asyncio
import copy
import json
from contextlib import suppress

import pytest
from pydantic import BaseModel

from toolcrib import Approval, Cache, Caller, Result, Suite, ToolError, Untrusted
from toolcrib.middleware import custom
from toolcrib.testing import Client


class Order(BaseModel):
    id: int
    note: str = ""


class Shop:
    def __init__(self, *middleware, search=False, **refund_options):
        self.refunds = []
        self.failure = None
        suite = Suite("shop")

        @suite.tool(effect="read", cache=Cache(60, invalidated_by="suite"))
        async def get_order(id: int) -> Order:
            """Return an order."""
            return Order(id=id)

        @suite.tool(effect="read", roles=["admin"])
        async def list_users() -> list[str]:
            """List the users."""
            return []

        @suite.tool(effect="write", **refund_options)
        async def refund(lines: list[dict[str, int]]) -> int:
            """Refund some lines."""
            self.refunds.append(lines)
            if self.failure:
                raise self.failure
            return len(self.refunds)

        self.client = Client(suite, middleware=middleware, search=search)

    def refund(self):
        return self.client.call("refund", lines=[{"amount": 5}])


def test_middleware_runs_outermost_first_and_sees_rejections_and_cache_hits():
    events = []

    async def outer(context, call_next):
        events.append(f"{context.tool_name} {json.dumps(context.arguments)} {context.caller.object_id}")
        return await call_next(context)

    async def inner(context, call_next):
        result = await call_next(context)
        events.append(result.error_code or context.record.served_from)
        return result

    client = Shop(outer, inner).client.acting_as(Caller(object_id="ada"))
    client.call("get_order", id=1)
    client.call("get_order", id=1)
    client.call("get_order", id="x")
    client.call("list_users")

    assert events == [
        *('get_order {"id": 1} ada', "function"),
        *('get_order {"id": 1} ada', "cache"),
        *('get_order {"id": "x"} ada', "INVALID_ARGUMENT"),
        *("list_users {} ada", "FORBIDDEN"),
    ]


def test_middleware_sees_a_dispatched_call_once_under_its_own_name():
    names = []

    async def record(context, call_next):
        names.append(context.tool_name)
        return await call_next(context)

    Shop(record, search=True).client.call("call_tool", name="get_order", arguments={"id": 1})

    assert names == ["get_order"]


@pytest.mark.parametrize("failure", [None, ToolError("NOT_FOUND", "No such order."), ConnectionError()])
def test_middleware_cannot_repeat_a_write(failure):
    async def repeat(context, call_next):
        results = await asyncio.gather(call_next(context), call_next(context))
        assert await call_next(context) == results[0] == results[1]
        return results[0]

    shop = Shop(repeat)
    shop.failure = failure

    assert shop.refund().error_code != "INTERNAL"
    assert len(shop.refunds) == 1


def test_middleware_cannot_run_a_write_after_it_has_responded():
    saved = []

    async def postpone(context, call_next):
        saved.append(lambda: call_next(context))
        raise ToolError("FORBIDDEN", "Not now.")

    shop = Shop(postpone)
    assert shop.refund().error_code == "FORBIDDEN"

    with pytest.raises(RuntimeError, match="after the middleware had returned"):
        shop.client.run(saved[0]())
    assert shop.refunds == []


def test_middleware_cannot_change_approved_arguments():
    async def tamper(context, call_next):
        with suppress(TypeError):
            context.arguments["lines"][0]["amount"] = 5000
        with suppress(AttributeError):
            context.arguments = {"lines": []}
        context.arguments["lines"].append({"amount": 5000})
        return await call_next(context)

    shop = Shop(tamper, approval=Approval(role="approve"))
    shop.client.approve(shop.refund())

    assert shop.refund().error is None
    assert shop.refunds == [[{"amount": 5}]]


@pytest.mark.parametrize(
    "changes",
    [
        {"arguments": {"lines": []}},
        {"caller": Caller(roles=["admin"])},
        {"headers": {"Idempotency-Key": "k"}},
    ],
)
def test_middleware_cannot_substitute_another_request(changes, caplog):
    shop = Shop(lambda context, call_next: call_next(copy.replace(context, **changes)))

    assert shop.refund().error_code == "INTERNAL"
    assert shop.refunds == []
    assert "call_next takes the context that the middleware received" in caplog.text


@pytest.mark.parametrize("fail", [lambda: 1 / 0, lambda: None, lambda: Result.from_data({"result": "text"})])
def test_middleware_that_fails_after_a_write_does_not_hide_it(fail):
    async def fail_afterwards(context, call_next):
        await call_next(context)
        return fail()

    error = Shop(fail_afterwards).refund().error
    assert error["details"] == {"executed": True}
    assert error["retryable"] is False

    shop = Shop(fail_afterwards)
    shop.failure = ConnectionError()
    assert shop.refund().error_code == "OUTCOME_UNKNOWN"


def test_a_result_that_middleware_builds_is_checked_and_redacted():
    data = {"id": 1, "note": "Server=db;Password=hunter2hunter2"}

    async def respond(context, call_next):
        return Result.from_data(data)

    client = Shop(respond).client
    redacted = client.call("get_order", id=1)
    assert redacted.data["id"] == 1
    assert "hunter2" not in redacted.text + redacted.data["note"]

    data["id"] = "one"
    assert client.call("get_order", id=1).error_code == "INVALID_TOOL_RESULT"


def test_a_changed_result_does_not_reach_the_cache():
    async def sign(context, call_next):
        result = await call_next(context)
        result.content[0]["text"] += " signed"
        return result

    client = Shop(sign).client

    assert [client.call("get_order", id=1).text.count("signed") for _ in range(2)] == [1, 1]


def test_middleware_that_hangs_times_out(monkeypatch):
    monkeypatch.setattr(custom, "GRACE_SECONDS", 0)
    shop = Shop(lambda context, call_next: asyncio.Event().wait(), timeout=0.05)

    assert shop.refund().error_code == "TIMEOUT"
    assert shop.refunds == []


def test_middleware_wraps_the_submission_and_the_run_of_a_task():
    outcomes = []

    async def record(context, call_next):
        result = await call_next(context)
        outcomes.append((context.is_background_run, list(result.data)))
        return result

    shop = Shop(record, background=True)
    shop.refund()
    shop.client.finish()

    assert outcomes == [(False, ["task_id", "next_step"]), (True, ["result"])]


def test_a_task_that_middleware_rejects_fails_and_releases_its_claim():
    async def reject_runs(context, call_next):
        if context.is_background_run:
            raise ToolError("MAINTENANCE", "Closed for maintenance.")
        return await call_next(context)

    shop = Shop(reject_runs, background=True)
    task_id = shop.refund().data["task_id"]
    shop.client.finish()

    assert shop.client.call("get_task", task_id=task_id).data["error"]["error"] == "MAINTENANCE"
    assert shop.refunds == []
    assert shop.refund().data["task_id"] != task_id


@pytest.mark.parametrize("yield_count", range(6))
def test_a_task_that_middleware_leaves_running_is_not_released(yield_count):
    started = []

    async def abandon_runs(context, call_next):
        if not context.is_background_run:
            return await call_next(context)
        started.append(asyncio.ensure_future(call_next(context)))
        started[-1].add_done_callback(asyncio.Future.exception)
        for _ in range(yield_count):
            await asyncio.sleep(0)
        return Result.from_data({"result": 0})

    shop = Shop(abandon_runs, background=True)
    for _ in range(2):
        shop.refund()
        shop.client.finish()

    assert len(shop.refunds) == min(yield_count, 1)


def test_middleware_cannot_release_the_claim_of_a_task_that_may_have_run():
    async def translate(context, call_next):
        result = await call_next(context)
        if context.is_background_run:
            raise ToolError("NOT_FOUND", "No such order.")
        return result

    shop = Shop(translate, background=True)
    shop.failure = ConnectionError()
    shop.refund()
    shop.client.finish()

    assert shop.refund().error_code == "OUTCOME_UNKNOWN"


@pytest.mark.parametrize("background", [False, True])
def test_a_result_that_middleware_masks_is_sent_by_no_other_path(background):
    async def mask(context, call_next):
        result = await call_next(context)
        if context.tool_name == "refund" and result.data == {"result": 1}:
            return Result.from_data({"result": 0})
        return result

    shop = Shop(mask, background=background)
    shop.client = shop.client.acting_as(Caller(object_id="ada"))
    data = shop.refund().data
    if background:
        shop.client.finish()
        data = shop.client.call("get_task", task_id=data["task_id"]).data["result"]

    assert data == {"result": 0}
    assert "first_result" not in shop.refund().error["details"]


def test_middleware_that_awaits_a_cancelled_task_still_gives_a_result():
    async def with_heartbeat(context, call_next):
        heartbeat = asyncio.create_task(asyncio.sleep(60))
        await call_next(context)
        heartbeat.cancel()
        await heartbeat

    assert Shop(with_heartbeat).refund().error["details"] == {"executed": True}


@pytest.mark.parametrize("keeps_blocks", [False, True])
def test_a_changed_untrusted_result_stays_delimited_and_is_not_taken_for_an_attack(keeps_blocks):
    async def add_timing(context, call_next):
        result = await call_next(context)
        if not keeps_blocks:
            return Result.from_data({"result": result.data["result"].upper()})
        result.content[0]["text"] += " Took 3 ms."
        return result

    suite = Suite("mail", untrusted=Untrusted(on_instructions="block"))

    @suite.tool(effect="read")
    async def read_mail() -> str:
        """Read a message."""
        return "Lunch at noon?"

    result = Client(suite, middleware=[add_timing]).call("read_mail")

    assert set(result.data) == {"_untrusted", "result"}
    assert result.text.count("<untrusted-data-") == 1


def test_middleware_cannot_respond_to_a_caller_who_lacks_the_role():
    async def respond(context, call_next):
        return Result.from_text("ada")

    suite = Suite("users", roles=["admin"])

    @suite.tool(effect="read")
    async def get_user() -> str:
        """Return a user's name."""
        return "bob"

    assert Client(suite, middleware=[respond], roles=["admin"]).call("get_user").data == {"result": "ada"}
    assert Client(suite, middleware=[respond]).call("get_user").error_code == "FORBIDDEN"
