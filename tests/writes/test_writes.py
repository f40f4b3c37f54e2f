import asyncio
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from typing import Annotated
from uuid import UUID, uuid4

import pytest
from pydantic import BaseModel, Field, SecretStr

from tests.support.payment_app import ADA, BOB, SERVICE_PRINCIPAL, PaymentApp
from tests.support.probes import serve_tool
from toolcrib import Attempt, Caller, Injected, Outcome, Records, ToolError
from toolcrib.storage.store import StoreError
from toolcrib.writes.claims import SettleError


def test_a_key_replays_the_first_result_for_a_day():
    app = PaymentApp()
    first = app.pay(key="k")
    replayed = app.pay(key="k", amount=5.0)
    assert replayed.data == first.data
    assert replayed.content[0] == first.content[0]
    assert app.run_count == 1
    assert "replay of the call made at 20" in replayed.content[1]["text"]
    app.client.advance(24 * 3600 - 60)
    assert app.pay(key="k").data == {"run": 1}
    app.client.advance(61)
    assert app.pay(key="k").data == {"run": 2}


@pytest.mark.parametrize("changed_arguments", [{"amount": "6"}, {"reason": "reworded"}])
def test_a_key_with_other_arguments_conflicts(changed_arguments):
    app = PaymentApp()
    app.pay(key="k")
    assert app.pay(key="k", **changed_arguments).error_code == "IDEMPOTENCY_CONFLICT"
    assert app.run_count == 1


def test_keys_belong_to_their_caller_and_a_new_key_is_a_new_action():
    app = PaymentApp()
    run_numbers = [app.pay(caller, key).data["run"] for caller, key in [(ADA, "k"), (BOB, "k"), (ADA, "l")]]
    assert run_numbers == [1, 2, 3]
    assert app.pay(ADA).error_code == "DUPLICATE_CALL"


def test_a_result_stored_under_another_output_schema_is_not_replayed():
    app = PaymentApp()
    app.pay(key="k")
    vars(app.client.server.tools["pay"])["output_digest"] = "another release"
    assert app.pay(key="k").error_code == "DUPLICATE_CALL"
    assert app.run_count == 1


def test_a_tool_may_require_a_key():
    app = PaymentApp(require_key=True)
    assert app.pay().error_code == "IDEMPOTENCY_KEY_REQUIRED"
    assert app.pay(key="k" * 256).error_code == "INVALID_ARGUMENT"
    assert app.run_count == 0
    assert app.pay(key="k").error_code is None


def test_without_a_key_the_same_action_is_a_duplicate_for_a_day():
    app = PaymentApp()
    app.pay(reason="Late.")
    app.client.advance(24 * 3600 - 10)
    error = app.pay(amount="5.00", reason="It came late.").error
    assert error["error"] == "DUPLICATE_CALL"
    assert error["details"]["first_result"] == {"run": 1}
    assert [app.pay(amount="6").error_code, app.pay(BOB).error_code] == [None, None]
    app.client.advance(11)
    assert app.pay().error_code is None


@pytest.mark.parametrize("shared_caller", [None, SERVICE_PRINCIPAL])
def test_a_shared_identity_does_not_receive_the_first_result(shared_caller):
    app = PaymentApp()
    app.pay(shared_caller)
    assert app.pay(shared_caller).error["details"].keys() == {"first_call_at", "repeat_id", "repeat_url"}


def test_a_running_action_is_in_progress_for_every_caller():
    app = PaymentApp()
    app.block_tool()
    with ThreadPoolExecutor() as pool:
        first = pool.submit(app.pay, ADA, "k")
        app.wait_until_running()
        assert {app.pay().error_code, app.pay(key="k").error_code, app.pay(BOB, "l").error_code} == {
            "IN_PROGRESS"
        }
        app.unblock_tool()
        assert first.result().data == {"run": 1}
        assert app.run_count == 1


@pytest.mark.parametrize("key", [None, "k"])
@pytest.mark.parametrize(
    "rejection",
    [
        *(
            ToolError(code, "No.")
            for code in ("INVALID_ARGUMENT", "NOT_FOUND", "FORBIDDEN", "PRECONDITION_FAILED")
        ),
        ToolError("OUT_OF_STOCK", "No.", no_effect=True),
    ],
)
def test_a_no_effect_error_releases_the_claim(rejection, key):
    app = PaymentApp()
    app.side_effect = rejection
    assert app.pay(key=key).error_code == rejection.code
    app.side_effect = None
    assert app.pay(key=key, reason="Corrected.").error_code is None


def test_a_no_effect_error_after_a_side_effect_keeps_the_claim():
    async def probe(records: Records) -> None:
        await records.update("a", lambda record: {"changed": True})
        raise ToolError("NOT_FOUND", "The second step failed.")

    assert serve_tool(probe, effect="write").call("probe").error_code == "OUTCOME_UNKNOWN"


def test_a_failing_provider_does_not_cause_an_unknown_outcome():
    def connect():
        raise OSError

    def probe(connection: Annotated[object, Injected(connect)]) -> None: ...

    client = serve_tool(probe, effect="write")
    assert [client.call("probe").error["error"] for _ in range(2)] == ["INTERNAL", "INTERNAL"]


@pytest.mark.parametrize("failure", [RuntimeError("db01"), ToolError("UNAVAILABLE", "Down."), StoreError()])
def test_any_other_failure_blocks_the_action_for_every_caller_and_escalates_once(failure, caplog):
    app = PaymentApp()
    app.side_effect = failure
    first = app.pay(key="k")
    assert first.error_code == "OUTCOME_UNKNOWN"
    assert first.error["retryable"] is False
    assert "db01" not in first.text
    app.client.advance(30 * 86400)
    app.client.finish()
    assert {app.pay().error_code, app.pay(key="k").error_code, app.pay(BOB, "l").error_code} == {
        "OUTCOME_UNKNOWN"
    }
    assert app.run_count == 1
    assert caplog.text.count("is unknown; settle attempt") == 1


def test_an_operator_settles_an_unknown_outcome_as_done_or_not_done():
    app = PaymentApp()
    app.side_effect = RuntimeError()
    app.pay(key="k")
    app.settle_claim(happened=False)
    assert app.pay(key="k").error_code == "OUTCOME_UNKNOWN"
    assert app.run_count == 2
    app.settle_claim(happened=True)
    assert app.pay(key="k").error_code == "DUPLICATE_CALL"
    assert app.pay().error_code == "DUPLICATE_CALL"
    assert app.run_count == 2


@pytest.mark.parametrize(
    ("value", "code"), [({"run": "x"}, "INVALID_TOOL_RESULT"), ({"x" * 600_000: 1}, "RESULT_TOO_LARGE")]
)
def test_an_invalid_result_reports_the_write_as_executed(value, code):
    app = PaymentApp()
    app.side_effect = value
    for _ in range(2):
        error = app.pay(key="k").error
        assert error["error"] == code
        assert error["retryable"] is False
        assert error["details"] == {"executed": True}
    assert app.pay().error_code == "DUPLICATE_CALL"
    assert app.run_count == 1


def test_an_unreachable_store_runs_nothing(monkeypatch):
    async def raise_store_error(*_):
        raise StoreError

    app = PaymentApp()
    monkeypatch.setattr(app.client.server.store, "read", raise_store_error)
    assert app.pay().error_code == "UNAVAILABLE"
    assert app.run_count == 0


def start_write_past_deadline(**options):
    app = PaymentApp(timeout=0.5, **options)
    app.pay(account="warm-up")
    app.run_count = 0
    app.block_tool()
    assert app.pay(key="k").error_code == "OUTCOME_UNKNOWN"
    return app


def test_a_deadline_never_cancels_a_write_and_a_late_finish_settles_it():
    app = start_write_past_deadline()
    with pytest.raises(SettleError, match="may still be running"):
        app.settle_claim(happened=False)
    app.unblock_tool()
    app.client.finish()
    assert app.list_unknown_claims() == []
    assert app.pay(key="k").data == {"run": 1}
    assert app.run_count == 1


def test_a_stale_attempt_overwrites_nothing():
    app = start_write_past_deadline()
    app.client.advance(1801)
    app.settle_claim(happened=False)
    stale_event, app.unblocked = app.unblocked, None
    assert app.pay(key="k").data == {"run": 2}
    app.unblocked, app.side_effect = stale_event, {"stale": 1}
    app.unblock_tool()
    app.client.finish()
    assert app.pay(key="k").data == {"run": 2}


def test_not_done_from_reconcile_is_ignored_while_the_attempt_may_be_running():
    app = start_write_past_deadline(reconcile=Outcome.not_done)
    assert app.pay().error_code == "OUTCOME_UNKNOWN"
    assert app.run_count == 1
    app.unblock_tool()


def test_reconcile_gets_the_original_attempt_and_its_result_is_replayed():
    reconcile_calls = []

    def reconcile(amount, reason, caller: Caller, attempt: Attempt):
        reconcile_calls.append((str(amount), reason, caller, attempt.id))
        return Outcome.done({"run": 7}) if len(reconcile_calls) > 1 else None

    app = PaymentApp(reconcile=reconcile)
    app.side_effect = RuntimeError()
    attempt_id = app.pay(key="k", reason="First.").error["details"]["attempt_id"]
    assert app.pay(BOB, reason="Other.").error_code == "OUTCOME_UNKNOWN"
    assert app.pay(key="k", reason="First.").data == {"run": 7}
    assert app.run_count == 1
    assert reconcile_calls == [("5", "First.", ADA, attempt_id)] * 2


@pytest.mark.parametrize(
    ("hook", "expected_unknown_count"),
    [(Outcome.not_done, 0), (lambda: Outcome.done("invalid"), 0), (lambda: False, 1), (lambda: 1 / 0, 1)],
)
def test_the_timer_settles_a_claim_only_if_reconcile_returns_an_outcome(hook, expected_unknown_count):
    app = PaymentApp(reconcile=hook)
    app.side_effect = RuntimeError()
    app.pay()
    app.client.finish()
    assert len(app.list_unknown_claims()) == expected_unknown_count


def test_the_timer_purges_old_rows():
    app = PaymentApp()
    app.pay(key="k")
    app.client.advance(25 * 3600)
    app.client.finish()
    assert app.client.run(app.client.server.store.scan("writes", "")) == []


def test_an_idempotent_write_repeats_and_outlives_its_deadline():
    completed = []

    async def probe(seconds: float) -> None:
        await asyncio.sleep(seconds)
        completed.append(seconds)

    client = serve_tool(probe, effect="idempotent", timeout=0.1)
    assert [client.call("probe", seconds=0).error for _ in range(2)] == [None, None]
    assert client.call("probe", seconds=0.3).error_code == "TIMEOUT"
    client.finish()
    assert completed == [0, 0, 0.3]


class Transfer(BaseModel):
    at: datetime
    tags: set[str] = set()
    pin: SecretStr = SecretStr("")
    hidden: int = Field(0, exclude=True)
    id: UUID = Field(default_factory=uuid4)


@pytest.mark.parametrize(
    ("second", "is_same"),
    [
        ({"at": "2026-01-02T12:00:00+02:00", "tags": ["b", "a"], "hidden": 0}, True),
        ({"at": "2026-01-02T12:00:00Z"}, False),
        ({"pin": "1234"}, False),
        ({"hidden": 1}, False),
        ({"id": str(UUID(int=1))}, False),
    ],
)
def test_an_action_is_identified_by_validated_values_not_by_their_encoding(second, is_same):
    def probe(transfer: Transfer, reference: UUID = Field(default_factory=uuid4)) -> None: ...  # noqa: B008

    client = serve_tool(probe, effect="write", same_action=["transfer", "reference"])
    first = {"at": "2026-01-02T10:00:00Z", "tags": ["a", "b"]}
    assert client.call("probe", transfer=first).error is None
    assert (client.call("probe", transfer=first | second, reference=None).error is not None) == is_same
