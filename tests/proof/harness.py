"""A payment app on a faulty store. It records executions in memory, independently of the store."""

from dataclasses import dataclass

from tests.support.azurite import create_store
from tests.support.faults import FaultyStore
from tests.support.repositories import list_unknown_claims
from toolcrib import Approval, Attempt, Outcome, Suite, ToolError
from toolcrib.storage.records import Records
from toolcrib.testing import Client

MODES = ["keyless", "keyed", "approved"]
LEASE_SECONDS = 30 * 60


@dataclass
class Execution:
    attempt_id: str
    account: str
    is_paid: bool


def get_result_code(result):
    return result.error_code or "OK"


def reports_executed(result):
    if get_result_code(result) in ("OK", "DUPLICATE_CALL"):
        return True
    return result.error.get("details", {}).get("executed", False)


def reports_not_executed(result):
    return not reports_executed(result) and get_result_code(result) != "OUTCOME_UNKNOWN"


class PaymentHarness:
    """`behaviour` selects how `pay` ends. `before_payment` is called once, inside the next execution."""

    def __init__(self, environment):
        self.executions = []
        self.behaviour = "returns"
        self.before_payment = None
        self.client = Client(self._build_suite())
        self.clock = self.client.server.clock
        self.client.server.clock = lambda: self.clock()
        self.store = self.client.server.store = FaultyStore(create_store(environment))
        # Run the first write's scan now, so that fault plans do not count it.
        self.client.run(self.client.server.claims.list_unaliased("pay"))
        self.store.set_faults({})

    def list_paid_attempts(self, account):
        return [
            execution.attempt_id
            for execution in self.executions
            if execution.account == account and execution.is_paid
        ]

    def prepare_call(self, mode, account):
        """Return a function that sends the same call each time. In "approved" mode, approve it first."""
        client = self.client.with_headers({"Idempotency-Key": account} if mode == "keyed" else {})
        tool = "pay_approved" if mode == "approved" else "pay"
        if mode == "approved":
            client.approve(client.call(tool, account=account))
            # Sending its escalation would consume an operation of the next fault plan.
            self.client.run(self.client.server.background_tasks.drain(30))
        return lambda: client.call(tool, account=account)

    def drain_and_clear_faults(self):
        """Wait for background tasks, then clear the fault plan."""
        self.client.run(self.client.server.background_tasks.drain(30))
        self.store.set_faults({})

    def list_unknown_claims(self):
        return list_unknown_claims(self.client)

    def settle_claim(self, claim):
        """Settle `claim` as an operator would, according to the recorded executions."""
        happened = any(execution.is_paid for execution in self.executions if execution.attempt_id == claim.id)
        self.client.run(self.client.server.claims.settle(claim, happened=happened, by="an operator"))

    def close(self):
        self.drain_and_clear_faults()
        self.client.run(self.store.close())

    def _build_suite(self):
        suite = Suite("bank")

        def pay(account: str, attempt: Attempt, note: str = "") -> str:
            """Pay into an account."""
            behaviour = self.behaviour
            hook, self.before_payment = self.before_payment, None
            execution = Execution(attempt.id, account, is_paid=False)
            self.executions.append(execution)
            if hook:
                hook()
            execution.is_paid = behaviour not in ("rejects", "fails before")
            if behaviour == "rejects":
                raise ToolError("NOT_FOUND", "No such account.")
            if behaviour.startswith("fails"):
                raise ConnectionError
            return None if behaviour == "returns invalid result" else attempt.id

        def reconcile(account: str, attempt: Attempt) -> Outcome:
            if attempt.id in self.list_paid_attempts(account):
                return Outcome.done(attempt.id)
            return Outcome.not_done()

        write_options = {"effect": "write", "same_action": ["account"]}
        suite.tool(**write_options)(pay)
        suite.tool(**write_options, name="pay_approved", approval=Approval(role="approve"))(pay)
        suite.tool(**write_options, name="pay_reconciled", reconcile=reconcile)(pay)

        @suite.tool(effect="write")
        async def pay_and_look_up(account: str, attempt: Attempt, records: Records) -> str:
            """Pay into an account, then read from the store."""
            self.executions.append(Execution(attempt.id, account, is_paid=True))
            return str(await records.get(account))

        @suite.tool(effect="write", timeout=1)
        async def pay_with_short_timeout(account: str, attempt: Attempt) -> str:
            """Pay into an account."""
            self.executions.append(Execution(attempt.id, account, is_paid=True))
            return attempt.id

        @suite.tool(effect="read")
        async def count_payments(account: str) -> int:
            """Count the payments into an account."""
            return len(self.list_paid_attempts(account))

        return suite
