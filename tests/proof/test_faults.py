"""One write, with a store fault or a concurrent duplicate injected at each of its store operations."""

import itertools
import threading

import pytest

from tests.proof.harness import LEASE_SECONDS, MODES, get_result_code, reports_executed, reports_not_executed
from tests.support.faults import FAULTS

READ, CLAIM, RECORD = range(3)


def test_a_plain_read_touches_no_store(harness):
    assert harness.client.call("count_payments", account="a").data == {"result": 0}
    assert harness.store.operations == []


@pytest.mark.parametrize("mode", MODES)
def test_a_write_takes_three_round_trips_and_its_repeat_takes_one(harness, mode):
    call = harness.prepare_call(mode, "a")
    harness.drain_and_clear_faults()
    assert get_result_code(call()) == "OK"
    assert reports_executed(call())
    harness.client.run(harness.client.server.background_tasks.drain(10))
    assert harness.store.operations == ["read", "commit", "commit", "read"]


def generate_fault_plans():
    """Yield each fault at each operation: alone, and with the following verification read failing too."""
    for operation_index, fault in itertools.product([READ, CLAIM, RECORD], FAULTS):
        yield {operation_index: fault}
        if operation_index != READ and not fault.startswith("crash"):
            yield {operation_index: fault, operation_index + 1: "refused"}


@pytest.mark.parametrize("behaviour", ["returns", "rejects", "fails after"])
@pytest.mark.parametrize("mode", MODES)
def test_no_store_fault_causes_a_second_execution_or_an_incorrect_result(harness, mode, behaviour):
    for number, plan in enumerate(generate_fault_plans()):
        account = f"account-{number}"
        call = harness.prepare_call(mode, account)
        harness.store.set_faults(plan)
        harness.behaviour = behaviour
        first = call()
        paid_attempts = harness.list_paid_attempts(account)
        assert paid_attempts or not reports_executed(first), plan
        assert not paid_attempts or not reports_not_executed(first), plan

        harness.drain_and_clear_faults()
        harness.client.run(harness.store.apply_delayed())
        harness.behaviour = "returns"
        retry = call()
        assert len(harness.list_paid_attempts(account)) <= 1, plan
        assert harness.list_paid_attempts(account) or not reports_executed(retry), plan
        # Unless the process crashed, the action stays blocked only if its outcome is unknown.
        if behaviour != "fails after" and not any(fault.startswith("crash") for fault in plan.values()):
            assert get_result_code(retry) in ("OK", "DUPLICATE_CALL", "APPROVAL_REQUIRED"), plan

    harness.client.advance(LEASE_SECONDS + 1)
    for claim in harness.list_unknown_claims():
        harness.settle_claim(claim)
    assert harness.client.run(harness.store.scan("writes", "action-")) == []


@pytest.mark.parametrize("operation_index", [READ, CLAIM, RECORD])
@pytest.mark.parametrize("mode", MODES)
def test_a_concurrent_duplicate_causes_no_second_execution(harness, mode, operation_index):
    call = harness.prepare_call(mode, "a")
    results = []
    harness.store.set_faults({operation_index: lambda: results.append(call())})
    results.append(call())
    assert len(harness.executions) == 1
    if operation_index == RECORD:
        duplicate_code = "IN_PROGRESS"
    elif mode == "keyed":
        duplicate_code = "OK"
    else:
        duplicate_code = "DUPLICATE_CALL"
    assert sorted(map(get_result_code, results)) == sorted(["OK", duplicate_code])


@pytest.mark.parametrize("mode", MODES)
def test_a_torn_read_causes_no_second_execution(harness, mode):
    """Each row of the first read comes from before, during or after the execution of a duplicate."""
    backing_store = harness.store.store

    def take_snapshot():
        snapshots.append({row.key: row for row in harness.client.run(backing_store.scan("writes", ""))})

    async def read_torn_rows(partition, keys):
        del harness.store.read
        assert len(keys) <= len(snapshot_indexes) + 4  # Only release 0.1.0 writes the remaining keys.
        rows = {
            key: snapshots[snapshot_index].get(key)
            for key, snapshot_index in zip(keys, snapshot_indexes, strict=False)
        }
        return {key: row for key, row in rows.items() if row}

    row_count = 4 if mode == "approved" else 3
    expected_codes = ("OK" if mode == "keyed" else "DUPLICATE_CALL", "IN_PROGRESS")
    for number, snapshot_indexes in enumerate(itertools.product(range(3), repeat=row_count)):
        snapshots = []
        call = harness.prepare_call(mode, f"account-{number}")
        take_snapshot()
        harness.before_payment = take_snapshot
        assert get_result_code(call()) == "OK"
        take_snapshot()
        harness.store.read = read_torn_rows
        assert get_result_code(call()) in expected_codes, snapshot_indexes
        assert len(harness.executions) == number + 1, snapshot_indexes


def test_a_store_fault_inside_the_function_is_an_unknown_outcome(harness):
    harness.store.set_faults({2: "refused"})
    results = [harness.client.call("pay_and_look_up", account="a") for _ in range(2)]
    assert len(harness.list_paid_attempts("a")) == 1
    assert list(map(get_result_code, results)) == ["OUTCOME_UNKNOWN"] * 2


def call_while_the_store_hangs(harness, operation_index):
    harness.client.run(harness.store.scan("writes", ""))  # Connecting must not use up the deadline.
    call_returned = threading.Event()
    harness.store.set_faults({operation_index: lambda: call_returned.wait(30)})
    result = harness.client.call("pay_with_short_timeout", account="a")
    call_returned.set()
    harness.drain_and_clear_faults()
    return result


def test_a_claim_committed_after_the_deadline_runs_nothing_and_blocks_nothing(harness):
    assert get_result_code(call_while_the_store_hangs(harness, CLAIM)) == "TIMEOUT"
    assert harness.executions == []
    assert get_result_code(harness.client.call("pay_with_short_timeout", account="a")) == "OK"


def test_a_result_saved_after_the_deadline_is_reported_as_executed(harness):
    assert call_while_the_store_hangs(harness, RECORD).error["details"] == {"executed": True}
    assert get_result_code(harness.client.call("pay_with_short_timeout", account="a")) == "DUPLICATE_CALL"


@pytest.mark.parametrize("is_settled", [False, True])
def test_a_write_that_outlives_its_lease_is_logged_if_its_claim_was_settled(harness, caplog, is_settled):
    def expire_lease():
        harness.client.advance(LEASE_SECONDS + 1)
        if is_settled:
            harness.settle_claim(*harness.list_unknown_claims())

    harness.before_payment = expire_lease
    assert get_result_code(harness.client.call("pay", account="a")) == "OK"
    assert ("took effect after its lease" in caplog.text) == is_settled
