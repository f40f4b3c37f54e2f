import asyncio
import contextlib
import json
import threading
from dataclasses import replace
from decimal import Decimal

import jsonschema
import pytest

from tests.support import wait_until
from tests.support.faults import FAULTS, FaultyStore
from tests.support.payment_app import ADA, BOB, PaymentApp
from toolcrib import Approval, Caller, DefinitionError, Image, Outcome, Progress, Suite, ToolError
from toolcrib.storage.keys import PARTITION
from toolcrib.storage.store import StoreError
from toolcrib.tasks import worker
from toolcrib.testing import Client
from toolcrib.writes import execution

TRACE_ID = "0af7651916cd43dd8448eb211c80319c"


def build_background_app(effect="write", **options):
    if effect != "write":
        options.setdefault("same_action", None)
    return PaymentApp(background=True, effect=effect, **options)


def submit_task(app, **arguments):
    return app.pay(**arguments).data["task_id"]


def get_task_status(app, task_id, caller=ADA):
    result = app.client.acting_as(caller).call("get_task", task_id=task_id)
    return result.data or result.error


def dump_rows(client):
    return json.dumps([row.data for row in client.run(client.server.store.scan(PARTITION, ""))])


@pytest.mark.parametrize("effect", ["read", "idempotent", "write"])
def test_a_task_runs_later_and_only_its_submitter_sees_it(effect):
    app = build_background_app(effect)
    receipt = app.pay(reason="a private reason").data
    task_id, tools = receipt["task_id"], app.client.tools()
    jsonschema.validate(receipt, tools["pay"]["outputSchema"])
    assert "get_task" in tools["pay"]["description"]
    assert get_task_status(app, task_id)["state"] == "queued"
    assert app.run_count == 0
    assert get_task_status(app, task_id, BOB)["error"] == "NOT_FOUND"

    app.client.finish()
    done = get_task_status(app, task_id)
    jsonschema.validate(done, tools["get_task"]["outputSchema"])
    assert done["state"] == "succeeded"
    assert done["result"] == {"run": 1}
    assert app.run_count == 1
    assert get_task_status(app, task_id, BOB)["error"] == get_task_status(app, "../x")["error"] == "NOT_FOUND"
    assert "a private reason" not in dump_rows(app.client)

    app.client.advance(24 * 3600 + 1)
    app.client.finish()
    assert get_task_status(app, task_id)["error"] == "NOT_FOUND"
    app.client.advance(3600)  # The record of a finished write is retained for the maximum clock skew.
    app.client.finish()
    assert task_id not in dump_rows(app.client)


def test_a_retried_write_returns_its_task_id_only_to_the_submitter():
    app = build_background_app()
    task_id = submit_task(app)
    retry_error = app.pay().error
    assert retry_error["error"] == "IN_PROGRESS"
    assert retry_error["details"] == {"task_id": task_id}
    assert task_id not in app.pay(BOB).text
    app.client.finish()
    retry_error = app.pay().error
    assert retry_error["error"] == "DUPLICATE_CALL"
    assert retry_error["details"]["task_id"] == task_id
    assert app.run_count == 1


def test_a_key_replays_the_receipt_before_and_after_the_work():
    app = build_background_app()
    task_id = submit_task(app, key="k")
    assert submit_task(app, key="k") == task_id
    app.client.finish()
    assert submit_task(app, key="k") == task_id
    assert app.run_count == 1


def test_waiting_in_the_queue_uses_none_of_the_deadline_or_lease():
    app = build_background_app(timeout=5)
    task_id = submit_task(app)
    app.client.advance(3 * 3600)
    assert app.list_unknown_claims() == []
    assert app.pay().error_code == "IN_PROGRESS"
    app.client.finish()
    assert get_task_status(app, task_id)["state"] == "succeeded"
    assert app.client.escalations() == []


def test_the_default_timeout_is_nearly_the_lease():
    server = build_background_app().client.server
    assert server.tools["pay"].timeout == server.settings.lease_seconds - 5


@pytest.mark.parametrize("effect", ["idempotent", "write"])
def test_submitting_a_task_requires_and_consumes_an_approval(effect):
    app = build_background_app(effect, approval=Approval(role="approve"))
    app.client.approve(app.pay())
    task_id = submit_task(app)
    assert [each.state for each in app.client.run(app.client.server.approvals.list_history())] == ["used"]
    app.client.advance(3600)
    app.client.finish()
    assert get_task_status(app, task_id)["state"] == "succeeded"
    assert app.run_count == 1


@pytest.mark.parametrize("effect", ["read", "write"])
def test_the_worker_rechecks_the_kill_switch(effect):
    app = build_background_app(effect)
    task_id = submit_task(app)
    app.client.run(app.client.server.switches.disable("pay", by="an operator", reason=""))
    app.client.finish()
    assert get_task_status(app, task_id)["error"]["error"] == "TOOL_DISABLED"
    assert app.run_count == 0


def test_a_task_does_not_run_once_its_tool_has_become_a_write():
    app = build_background_app("idempotent")
    task_id = submit_task(app)
    app.client.server.tools["pay"] = replace(app.client.server.tools["pay"], effect="write")
    app.client.finish()
    assert get_task_status(app, task_id)["state"] == "queued"
    app.client.advance(worker.DEPLOYMENT_SECONDS)
    app.client.finish()
    assert get_task_status(app, task_id)["error"]["error"] == "PRECONDITION_FAILED"
    assert app.run_count == 0


@pytest.mark.parametrize(("happened", "state"), [(True, "succeeded"), (False, "failed")])
def test_a_task_shows_how_its_unknown_outcome_is_settled(happened, state):
    app = build_background_app()
    app.side_effect = ConnectionError()
    task_id = submit_task(app)
    app.client.finish()
    assert get_task_status(app, task_id)["state"] == "unknown"
    assert app.pay().error["details"]["task_id"] == task_id
    app.settle_claim(happened)
    settled = get_task_status(app, task_id)
    assert settled["state"] == state
    assert settled["settled_by"] == "an operator"
    assert app.run_count == 1


def test_a_write_that_passes_its_deadline_is_unknown_until_it_ends():
    app = build_background_app(timeout=0.3)
    app.block_tool()
    task_id = submit_task(app)
    worker_thread = threading.Thread(target=app.client.finish)
    worker_thread.start()
    wait_until(lambda: get_task_status(app, task_id)["state"] == "unknown", timeout=10)
    app.unblock_tool()
    worker_thread.join(10)
    assert get_task_status(app, task_id)["result"] == {"run": 1}


@pytest.mark.parametrize("effect", ["read", "write"])
def test_a_failed_task_keeps_its_structured_error_without_secrets(effect):
    app = build_background_app(effect)
    app.side_effect = ToolError(
        "NOT_FOUND", "Not at https://ada:hunter2hunter2@bank.example.", details={"n": 1}
    )
    task_id = submit_task(app)
    app.client.finish()
    error = get_task_status(app, task_id)["error"]
    assert error["error"] == "NOT_FOUND"
    assert error["details"] == {"n": 1}
    assert "hunter2" not in dump_rows(app.client)
    assert submit_task(app) != task_id


def test_oversized_arguments_are_rejected_before_approval():
    app = build_background_app(approval=Approval(role="approve"))
    assert "200,000" in app.pay(reason="x" * 200_001).error["message"]
    assert dump_rows(app.client) == "[]"


def test_a_sync_function_reports_progress_and_saves_are_throttled():
    suite, unblocked = Suite("jobs"), threading.Event()

    @suite.tool(effect="read", background=True)
    def count(progress: Progress) -> None:
        """Count."""
        for done in range(1, 50_001):
            progress.report(done, 50_000, "counting")
        unblocked.wait(10)

    client = Client(suite)
    store = client.server.store = FaultyStore(client.server.store)
    task_id = client.call("count").data["task_id"]
    worker_thread = threading.Thread(target=client.finish)
    worker_thread.start()
    final_progress = {"done": 50_000, "total": 50_000, "message": "counting"}
    wait_until(
        lambda: client.call("get_task", task_id=task_id).data["progress"] == final_progress, timeout=10
    )
    unblocked.set()
    worker_thread.join(10)
    assert store.operations.count("commit") < 10


def test_the_worker_has_the_callers_identity_trace_and_exact_arguments(caplog):
    suite = Suite("jobs")

    @suite.tool(effect="read", background=True)
    async def draw(amount: Decimal, caller: Caller) -> list[str | Image]:
        """Draw."""
        return [f"{caller.object_id} {amount}", Image(b"png")]

    client = Client(suite, headers={"traceparent": f"00-{TRACE_ID}-b7ad6b7169203331-01"}).acting_as(ADA)
    task_id = client.call("draw", amount="0.10000000000000000001").data["task_id"]
    caplog.set_level("INFO", "toolcrib.audit")
    caplog.clear()
    client.finish()
    (audit_record,) = [each.getMessage() for each in caplog.records if each.name == "toolcrib.audit"]
    assert all(part in audit_record for part in (TRACE_ID, task_id, ADA.id))
    _, text, image = client.call("get_task", task_id=task_id).content
    assert text["text"] == "ada 0.10000000000000000001"
    assert image["type"] == "image"


def test_a_task_result_has_the_size_limit_of_its_own_tool():
    suite = Suite("jobs")

    @suite.tool(effect="read", background=True, max_result_bytes=2_000_000)
    async def pad(size: int) -> str:
        """Pad."""
        return "x " * size

    client = Client(suite)
    large_task_id, oversized_task_id = (
        client.call("pad", size=size).data["task_id"] for size in (100_000, 500_000)
    )
    client.finish()
    assert len(client.call("get_task", task_id=large_task_id).data["result"]["result"]) == 200_000
    assert client.call("get_task", task_id=oversized_task_id).data["error"]["error"] == "RESULT_TOO_LARGE"


def test_a_task_cannot_return_secrets():
    with pytest.raises(DefinitionError, match="returns_secrets"):
        build_background_app(returns_secrets=True)


@pytest.fixture
def unsent_task(monkeypatch):
    """The app, the id of a task whose queue message failed to send, and a function that ends the outage."""

    async def raise_store_error(*_, **__):
        raise StoreError("The queue is down.")

    app = build_background_app()
    monkeypatch.setattr(app.client.server.queues, "put", raise_store_error)
    return app, submit_task(app), monkeypatch.undo


def test_the_timer_retries_a_failed_send(unsent_task):
    app, task_id, restore_queue = unsent_task
    app.client.advance(300)
    app.client.finish()
    assert get_task_status(app, task_id)["state"] == "queued"
    restore_queue()
    app.client.finish()
    assert get_task_status(app, task_id)["state"] == "succeeded"
    assert app.run_count == 1


def test_a_task_queued_for_a_day_fails_and_releases_its_claim(unsent_task):
    app, task_id, restore_queue = unsent_task
    restore_queue()
    app.client.advance(24 * 3600)
    app.client.finish()
    assert get_task_status(app, task_id)["error"]["error"] == "UNAVAILABLE"
    assert app.run_count == 0
    assert [each["kind"] for each in app.client.escalations()] == ["write_failed"]
    assert submit_task(app) != task_id


@pytest.mark.parametrize("effect", ["read", "write"])
def test_concurrent_duplicate_messages_run_the_task_once(effect):
    app = build_background_app(effect)
    task_id = submit_task(app)

    async def deliver_concurrently():
        await asyncio.gather(
            *[worker.handle_message(app.client.server, task_id, str(index)) for index in range(20)]
        )

    app.client.run(deliver_concurrently())
    assert get_task_status(app, task_id)["state"] == "succeeded"
    assert app.run_count == 1


@pytest.mark.parametrize("fault", FAULTS)
def test_no_failure_of_the_store_loses_or_repeats_a_write(fault, monkeypatch):
    monkeypatch.setattr(execution, "_RETRY_DELAYS_SECONDS", (0, 0, 0))
    monkeypatch.setattr(worker, "OUTAGE_MIN_WAIT_SECONDS", 0)
    for operation_index in range(10):
        app = build_background_app()
        client = app.client
        store = client.server.store = FaultyStore(client.server.store)
        store.set_faults({operation_index: fault})
        task_id = (app.pay().data or {}).get("task_id")
        for _delivery in range(2 if task_id else 0):
            # A worker retries a dead store indefinitely. Cancelling it simulates a process crash.
            with contextlib.suppress(TimeoutError):
                timeout = 0.1 if fault.startswith("crash") else 10
                client.run(
                    asyncio.wait_for(worker.handle_message(client.server, task_id, "one message"), timeout)
                )
        client.run(client.server.background_tasks.drain(0.1 if fault.startswith("crash") else 10))
        store.set_faults({})
        client.run(store.apply_delayed())
        client.run(client.server.background_tasks.drain(10))
        client.advance(client.server.settings.lease_seconds)
        client.finish()
        assert app.run_count <= 1, operation_index
        if task_id:
            state = get_task_status(app, task_id)["state"]
            assert state == "unknown" or (state, app.run_count) in [("succeeded", 1), ("failed", 0)], (
                operation_index
            )


@pytest.mark.parametrize("effect", ["idempotent", "write"])
@pytest.mark.parametrize("fault", ["crash before", "crash after"])
def test_a_submission_with_an_unknown_outcome_returns_its_task_id(effect, fault, monkeypatch):
    monkeypatch.setattr(execution, "_RETRY_DELAYS_SECONDS", (0,))
    app = build_background_app(effect)
    client = app.client
    store = client.server.store = FaultyStore(client.server.store)
    store.set_faults(
        {2 if effect == "write" else 0: fault}
    )  # A first write reads and scans before it commits.
    error = app.pay().error
    client.run(client.server.background_tasks.drain(10))
    store.set_faults({})
    client.advance(600)
    client.finish()
    assert error["error"] == "OUTCOME_UNKNOWN"
    assert error["retryable"] is False
    task = get_task_status(app, error["details"]["task_id"])
    if fault == "crash after":
        assert task["state"] == "succeeded"
        assert app.run_count == 1
    else:
        assert task["error"] == "NOT_FOUND"
        assert app.run_count == 0


def test_a_candidate_on_the_same_store_ignores_the_tasks_of_the_live_release():
    live, candidate = (build_background_app(reconcile=hook) for hook in (lambda: None, Outcome.not_done))
    candidate.client.server.settings = replace(live.client.server.settings, release="next")
    live.side_effect = RuntimeError()
    task_id = submit_task(live)
    candidate.client.advance(600)  # Long enough for its timer to resend the queue message.
    candidate.client.finish()
    candidate.client.finish()
    assert get_task_status(live, task_id)["state"] == "queued"
    assert candidate.run_count == 0
    live.client.finish()
    candidate.client.finish()
    assert get_task_status(live, task_id)["state"] == "unknown"
    assert live.run_count == 1
    assert candidate.run_count == 0
