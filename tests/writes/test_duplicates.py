"""Which calls are the same action: over time, across releases and clocks, and behind a shared identity."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta
from decimal import Decimal
from uuid import uuid4

import pytest
from pydantic import Field, SecretStr

from tests.support.payment_app import ADA, BOB, SERVICE_PRINCIPAL, PaymentApp
from tests.support.probes import serve_tool
from toolcrib import Approval, DefinitionError, ErrorCode, Outcome, Suite, ToolError
from toolcrib.tasks import worker
from toolcrib.testing import Client

DAY_SECONDS = 86400


def test_a_write_with_several_arguments_must_declare_same_action():
    with pytest.raises(DefinitionError, match=r'same_action=\["account", "amount", "reason"\]'):
        PaymentApp(same_action=None)


@pytest.mark.parametrize(
    ("window", "seconds"), [(None, DAY_SECONDS), (60, 60), (timedelta(days=7), 7 * DAY_SECONDS)]
)
def test_a_duplicate_is_rejected_within_the_duplicate_window(window, seconds):
    app = PaymentApp(duplicate_window=window)
    app.pay()
    app.client.advance(seconds - 30)
    app.client.finish()
    assert app.pay().error_code == "DUPLICATE_CALL"
    app.client.advance(31)
    assert app.pay().error_code is None


def test_a_longer_duplicate_window_extends_the_idempotency_key_retention():
    app = PaymentApp(duplicate_window=7 * DAY_SECONDS)
    app.pay(key="k")
    app.client.advance(6 * DAY_SECONDS)
    app.client.finish()
    assert app.pay(key="k").data == {"run": 1}


@pytest.mark.parametrize("window", [0, -1, float("nan"), float("inf"), "1h", True, timedelta(0)])
def test_an_invalid_duplicate_window_is_rejected(window):
    with pytest.raises(DefinitionError, match="duplicate_window= takes"):
        PaymentApp(duplicate_window=window)


def test_the_duplicate_error_states_that_nothing_ran_and_how_to_repeat_the_call():
    app = PaymentApp()
    app.pay()
    message = app.pay().error["message"]
    for expected in (
        "Nothing ran now",
        "state may have changed",
        "new Idempotency-Key",
        "a person must allow",
    ):
        assert expected in message


def test_an_operator_allows_exactly_one_repeat():
    app = PaymentApp()
    app.pay()
    duplicate = app.pay()
    app.client.allow_repeat(duplicate)

    assert [app.pay().error_code, app.pay().error_code] == [None, "DUPLICATE_CALL"]
    with pytest.raises(AssertionError, match="names no write"):
        app.client.allow_repeat(duplicate)
    assert app.run_count == 2


class Deployment:
    """One store, and a `pay` tool whose signature changes."""

    def __init__(self, **options):
        self.options = options
        self.run_count = 0
        self.failure = None
        self.first_client = None

    def deploy(self, release):
        def record_run():
            self.run_count += 1
            if self.failure:
                raise self.failure
            return "paid"

        async def original(invoice: str, amount: int, currency: str = "EUR", reason: str = "") -> str:
            return record_run()

        async def added_argument(
            invoice: str, amount: int, currency: str = "EUR", reason: str = "", fee: int = 0
        ) -> str:
            return record_run()

        async def changed_default(invoice: str, amount: int, currency: str = "USD", reason: str = "") -> str:
            return record_run()

        async def changed_type(invoice: str, amount: Decimal, currency: str = "EUR", reason: str = "") -> str:
            return record_run()

        same_action = ["invoice", "amount", "currency", *(["fee"] if release == "added_argument" else [])]
        suite = Suite("bank")
        options = {"name": "pay", "description": "Pay.", "same_action": same_action, **self.options}
        suite.tool(effect="write", **options)(locals()[release])
        client = Client(suite).acting_as(ADA)
        self.first_client = self.first_client or client
        client.server.store = self.first_client.server.store
        return client


parametrize_releases = pytest.mark.parametrize(
    "release", ["added_argument", "changed_default", "changed_type"]
)
parametrize_arguments = pytest.mark.parametrize(
    "arguments", [{"invoice": "1", "amount": 50}, {"invoice": "1", "amount": 50.0, "currency": "EUR"}]
)


@parametrize_releases
@parametrize_arguments
@pytest.mark.parametrize(
    ("options", "failure", "expected"),
    [
        ({}, None, "DUPLICATE_CALL"),
        ({}, OSError(), "OUTCOME_UNKNOWN"),
        ({"background": True}, None, "IN_PROGRESS"),
    ],
)
def test_a_call_is_recognised_after_a_redeployment(release, arguments, options, failure, expected):
    deployment = Deployment(**options)
    deployment.failure = failure
    first = deployment.deploy("original")
    first.call("pay", **arguments, reason="Due.")

    second = deployment.deploy(release)
    assert second.call("pay", **arguments, reason="It is due.").error_code == expected
    first.finish()
    assert deployment.run_count == 1


@parametrize_releases
@parametrize_arguments
def test_a_key_is_replayed_after_a_redeployment(release, arguments):
    deployment = Deployment()
    for each in ("original", release):
        client = deployment.deploy(each).with_headers({"Idempotency-Key": "k"})
        assert client.call("pay", **arguments).data == {"result": "paid"}
    assert deployment.run_count == 1


def test_an_unknown_outcome_is_still_recognised_after_the_timer_has_purged():
    deployment = Deployment()
    deployment.failure = OSError()
    deployment.deploy("original").call("pay", invoice="1", amount=50)
    client = deployment.deploy("changed_type")
    client.advance(400 * DAY_SECONDS)
    client.finish()
    assert client.call("pay", invoice="1", amount=50).error_code == "OUTCOME_UNKNOWN"


@pytest.mark.parametrize("skew_seconds", [660, 3599])
def test_an_instance_whose_clock_is_ahead_still_rejects_a_duplicate(skew_seconds):
    deployment = Deployment(duplicate_window=600)
    deployment.deploy("original").call("pay", invoice="1", amount=50)
    skewed_client = deployment.deploy("original")
    skewed_client.advance(skew_seconds)
    skewed_client.finish()
    assert skewed_client.call("pay", invoice="1", amount=50).error_code == "DUPLICATE_CALL"


@pytest.mark.parametrize("shared_caller", [None, SERVICE_PRINCIPAL])
@pytest.mark.parametrize("state", ["pending", "approved", "denied"])
def test_a_shared_identity_sees_a_request_only_with_identical_arguments(shared_caller, state):
    app = PaymentApp(approval=Approval(role="approve"))
    approval_result = app.pay(shared_caller, reason="Private reason.")
    approval_id = approval_result.error["details"]["approval_id"]
    if state == "approved":
        app.client.approve(approval_result)
    elif state == "denied":
        app.client.deny(approval_result, note="Private note.")

    other = app.pay(shared_caller, reason="Another.")
    assert other.error_code == ("APPROVAL_DENIED" if state == "denied" else "APPROVAL_REQUIRED")
    assert "Private" not in other.text
    assert approval_id not in other.text
    assert state == "approved" or approval_id in app.pay(shared_caller, reason="Private reason.").text


@pytest.mark.parametrize("shared_caller", [None, SERVICE_PRINCIPAL])
@pytest.mark.parametrize("state", ["queued", "succeeded", "unknown"])
def test_a_shared_identity_gets_a_task_id_only_with_identical_arguments(shared_caller, state):
    app = PaymentApp(background=True)
    task_id = app.pay(shared_caller, reason="Mine.").data["task_id"]
    app.side_effect = OSError() if state == "unknown" else None
    if state != "queued":
        app.client.finish()

    assert task_id not in app.pay(shared_caller, reason="Another.").text
    assert app.pay(shared_caller, reason="Mine.").error["details"]["task_id"] == task_id


def test_another_caller_is_not_given_the_attempt_id():
    app = PaymentApp()
    app.side_effect = OSError()
    attempt_id = app.pay().error["details"]["attempt_id"]
    assert attempt_id not in app.pay(BOB).text
    assert attempt_id in app.pay(reason="Reworded.").text


@pytest.mark.parametrize(
    ("code", "suggestion"), [("DAILY_CAP_REACHED", ""), ("NOT_FOUDN", "ErrorCode.NOT_FOUND")]
)
def test_a_custom_code_blocks_the_action_and_the_log_names_no_effect(code, suggestion, caplog):
    app = PaymentApp()
    app.side_effect = ToolError(code, "No.")
    assert app.pay().error_code == "OUTCOME_UNKNOWN"
    assert "no_effect=True" in caplog.text
    assert suggestion in caplog.text


def test_an_error_code_member_is_sent_as_its_name():
    app = PaymentApp()
    app.side_effect = ToolError(ErrorCode.NOT_FOUND, "No.")
    assert [app.pay().error_code, app.pay().error_code] == ["NOT_FOUND", "NOT_FOUND"]


def test_a_short_duplicate_window_expires_on_another_instance():
    deployment = Deployment(duplicate_window=0.05)
    deployment.deploy("original").call("pay", invoice="1", amount=50)
    other = deployment.deploy("original")
    other.run(asyncio.sleep(0.1))
    assert other.call("pay", invoice="1", amount=50).text == "paid"


def test_reconcile_gets_a_secret_argument_that_the_store_holds_only_encrypted():
    received = []

    def reconcile(pin: SecretStr) -> Outcome:
        received.append(pin.get_secret_value())
        return Outcome.done()

    async def set_pin(pin: SecretStr) -> None:
        raise ConnectionError

    client = serve_tool(set_pin, effect="write", reconcile=reconcile)
    client.call("probe", pin="plain words")
    assert "plain words" not in str(client.run(client.server.store.scan("writes", "")))
    client.finish()
    assert received == ["plain words"]


def test_a_task_with_an_unknown_outcome_reports_its_cause():
    app = PaymentApp(background=True)
    app.side_effect = ToolError("JOB_FAILED", "Exit code 3.")
    task_id = app.pay().data["task_id"]
    app.client.finish()
    status = app.client.acting_as(ADA).call("get_task", task_id=task_id).data
    assert status["error"]["details"]["cause"] == {"error": "JOB_FAILED", "message": "Exit code 3."}


def serve_failing_payment(default, received, **options):
    def reconcile(reference: str) -> None:
        received.append(reference)

    async def pay(invoice: str, reference: str = default) -> None:
        received.append(reference)
        raise ConnectionError

    return serve_tool(pay, effect="write", same_action=["invoice"], reconcile=reconcile, **options)


@pytest.mark.parametrize(
    ("default", "later_default"), [("main", "ops"), [Field(default_factory=lambda: uuid4().hex)] * 2]
)
def test_reconcile_gets_the_default_that_the_attempt_ran_with(default, later_default):
    received = []
    first, second = (serve_failing_payment(each, received) for each in (default, later_default))
    second.server.store = first.server.store
    first.call("probe", invoice="1")
    second.finish()
    assert received == [received[0]] * 2


def test_reconcile_is_skipped_for_a_default_that_a_worker_generated():
    received = []
    client = serve_failing_payment(Field(default_factory=lambda: uuid4().hex), received, background=True)
    client.call("probe", invoice="1")
    client.finish()
    assert len(received) == 1


def test_an_approval_does_not_cover_the_same_instant_in_another_time_zone():
    async def book(at: datetime) -> str:
        return str(at.date())

    client = serve_tool(book, effect="write", approval=Approval(role="approve")).acting_as(ADA)
    client.approve(client.call("probe", at="2027-04-01T05:00:00+09:00"))
    error = client.call("probe", at="2027-03-31T20:00:00Z").error
    assert client.call("probe", **error["details"]["approved_arguments"]).text == "2027-04-01"


def test_an_instance_whose_clock_is_ahead_does_not_restart_a_running_task():
    app = PaymentApp(effect="idempotent", same_action=None, background=True)
    skewed_client = Client(app.suite)
    skewed_client.server.store = app.client.server.store
    skewed_client.advance(3599)
    app.block_tool()
    task_id = app.pay().data["task_id"]
    with ThreadPoolExecutor() as pool:
        first = pool.submit(app.client.run, worker.handle_message(app.client.server, task_id, "first"))
        try:
            app.wait_until_running()
            skewed_client.run(
                asyncio.wait_for(worker.handle_message(skewed_client.server, task_id, "second"), 10)
            )
        finally:
            app.unblock_tool()
        first.result()
    assert app.run_count == 1
