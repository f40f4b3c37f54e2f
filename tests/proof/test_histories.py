"""Random histories of calls, approvals, faults, crashes and time, checked against the recorded executions."""

import time
from contextlib import suppress
from dataclasses import dataclass, field

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

from tests.proof.harness import (
    LEASE_SECONDS,
    PaymentHarness,
    get_result_code,
    reports_executed,
    reports_not_executed,
)
from tests.support.faults import FAULTS
from toolcrib import Caller
from toolcrib.approvals.requests import DecisionError
from toolcrib.storage.store import StoreError
from toolcrib.writes.claims import SettleError

DAY_SECONDS = 86400
CALLER_IDS = st.sampled_from(["ann", "ann", "bob"])
KEYS = st.sampled_from([None, None, "one", "two"])
NOTES = st.sampled_from(["", "", "", "reworded"])
BEHAVIOURS = st.sampled_from(["returns", "fails after", "rejects", "fails before", "returns invalid result"])
FAULT_PLANS = st.just({}) | st.dictionaries(
    st.integers(0, 4), st.sampled_from(list(FAULTS)), min_size=1, max_size=2
)


@dataclass(frozen=True)
class Call:
    caller_id: str
    key: str | None
    note: str
    timestamp: float = field(default=0, compare=False)


class WriteStateMachine(RuleBasedStateMachine):
    """Every call targets the same action, so that all calls contend."""

    def __init__(self, environment):
        super().__init__()
        self.harness = PaymentHarness(environment)
        self.now = time.time()
        self.harness.clock = lambda: self.now
        self.tool = "pay"
        self.last_call = Call("ann", None, "")
        self.payments = {}
        self.approval_requests = {}
        self.granted_approvals = {}
        self.unsettled_attempt_ids = set()

    @initialize(tool=st.sampled_from(["pay_approved", "pay_reconciled", "pay"]))
    def choose_tool(self, tool):
        self.tool = tool

    @rule(caller_id=CALLER_IDS, key=KEYS, note=NOTES, behaviour=BEHAVIOURS, plan=FAULT_PLANS)
    def send_new_call(self, caller_id, key, note, behaviour, plan):
        self.last_call = Call(caller_id, key, note)
        self.retry_last_call(behaviour, plan)

    @rule(behaviour=BEHAVIOURS, plan=FAULT_PLANS)
    def retry_last_call(self, behaviour, plan):
        self.harness.store.set_faults(plan)
        self.send_and_verify(self.last_call, behaviour)
        self.harness.drain_and_clear_faults()

    @rule(caller_id=CALLER_IDS, key=KEYS, seconds=st.sampled_from([0, 31, 601]))
    def send_overlapping_calls(self, caller_id, key, seconds):
        """A second call arrives while the first is running, perhaps after its deadline."""
        execution_count = len(self.harness.executions)

        def send_second_call():
            self.now += seconds
            self.send_call(Call(caller_id, key, ""))

        self.harness.before_payment = send_second_call
        self.send_and_verify(self.last_call, "returns")
        self.harness.before_payment = None
        assert len(self.harness.executions) <= execution_count + 1

    @precondition(lambda self: self.approval_requests)
    @rule(
        approve=st.sampled_from([True, True, True, False]),
        plan=FAULT_PLANS,
        behaviour=BEHAVIOURS,
        retry_plan=FAULT_PLANS,
    )
    def decide_and_retry(self, approve, plan, behaviour, retry_plan):
        self.harness.store.set_faults(plan)
        self.decide_last_request(approve)
        self.retry_last_call(behaviour, retry_plan)

    @rule(
        seconds=st.sampled_from([31, 299, 301, 599, 601, LEASE_SECONDS + 1, DAY_SECONDS - 1, DAY_SECONDS + 1])
    )
    def advance_time(self, seconds):
        self.now += seconds

    @rule(plan=FAULT_PLANS)
    def run_timer(self, plan):
        self.harness.store.set_faults(plan)
        with suppress(StoreError):
            self.harness.client.finish()
        self.harness.drain_and_clear_faults()

    @rule()
    def apply_delayed_commits(self):
        self.harness.client.run(self.harness.store.apply_delayed())

    @rule(plan=FAULT_PLANS)
    def settle_claims(self, plan):
        for claim in self.harness.list_unknown_claims():
            self.harness.store.set_faults(plan)
            with suppress(SettleError, StoreError):
                self.unsettled_attempt_ids.discard(claim.id)
                self.harness.settle_claim(claim)
        self.harness.drain_and_clear_faults()

    def teardown(self):
        """After any history, an operator can unblock the action."""
        try:
            self.harness.drain_and_clear_faults()
            self.apply_delayed_commits()
            self.now += DAY_SECONDS + 1
            self.settle_claims({})
            self.now += DAY_SECONDS + 1
            if self.tool == "pay_approved":
                self.send_and_verify(self.last_call, "returns")
                self.decide_last_request(True)
            payment_count = len(self.payments)
            assert get_result_code(self.send_and_verify(self.last_call, "returns")) == "OK"
            assert len(self.payments) == payment_count + 1
        finally:
            self.harness.close()

    def decide_last_request(self, approve):
        approval_id, call = list(self.approval_requests.items())[-1]
        # A decision that raised StoreError may still have been committed.
        with suppress(DecisionError):
            with suppress(StoreError):
                approvals = self.harness.client.server.approvals
                self.harness.client.run(approvals.decide(approval_id, approve=approve, by="an operator"))
            if approve:
                self.granted_approvals[approval_id] = Call(call.caller_id, None, call.note, self.now)

    def send_call(self, call):
        client = self.harness.client.acting_as(Caller(object_id=call.caller_id))
        client = client.with_headers({"Idempotency-Key": call.key} if call.key else {})
        return client.call(self.tool, account="a", note=call.note)

    def send_and_verify(self, call, behaviour):
        call = Call(call.caller_id, call.key, call.note, self.now)
        execution_count = len(self.harness.executions)
        self.harness.behaviour = behaviour
        result = self.send_call(call)
        executions = self.harness.executions[execution_count:]
        assert len(executions) <= 1
        if executions:
            self.assert_execution_allowed(call)
            if executions[0].is_paid:
                self.payments[executions[0].attempt_id] = call
                assert not reports_not_executed(result)
            if behaviour.startswith("fails") and self.tool != "pay_reconciled":
                self.unsettled_attempt_ids.add(executions[0].attempt_id)
        if get_result_code(result) == "OK":
            assert self.payments[result.data["result"]] == call
            assert executions or (call.key and "replay" in result.text)
        elif reports_executed(result):
            assert any(payment.caller_id == call.caller_id for payment in self.payments.values())
        elif get_result_code(result) == "APPROVAL_REQUIRED":
            details = result.error["details"]
            displayed_arguments = (
                details.get("requested_arguments") or details.get("approved_arguments") or vars(call)
            )
            self.approval_requests.pop(details["approval_id"], None)
            self.approval_requests[details["approval_id"]] = Call(
                call.caller_id, None, displayed_arguments["note"]
            )
        return result

    def assert_execution_allowed(self, call):
        assert not self.unsettled_attempt_ids
        for payment in self.payments.values():
            if payment.caller_id == call.caller_id and call.key in (None, payment.key):
                assert call.timestamp - payment.timestamp >= DAY_SECONDS
        if self.tool == "pay_approved":
            expected = Call(call.caller_id, None, call.note)
            valid_approval_ids = [
                approval_id
                for approval_id, approved in self.granted_approvals.items()
                if approved == expected and call.timestamp < approved.timestamp + 300
            ]
            assert valid_approval_ids
            del self.granted_approvals[valid_approval_ids[0]]


def test_no_history_runs_a_write_twice_or_blocks_it_permanently(backend):
    example_count = 20 if backend()["TOOLCRIB_STATE"] == "azure" else 60
    hypothesis_settings = settings(max_examples=example_count, stateful_step_count=20)
    run_state_machine_as_test(lambda: WriteStateMachine(backend()), settings=hypothesis_settings)
