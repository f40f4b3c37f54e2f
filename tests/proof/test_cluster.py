"""Random histories with redeployments, clock skew, a saturated thread pool and two scopes.

The last test removes one safeguard at a time, to show that these histories detect its absence.
"""

import random
import uuid
from contextlib import closing

import pytest

from tests.proof.cluster import RELEASES, Cluster
from tests.proof.harness import LEASE_SECONDS, get_result_code
from toolcrib import thread_pool
from toolcrib.context import SideEffectTracker
from toolcrib.middleware import scope
from toolcrib.storage import store
from toolcrib.writes import replay

DAY_SECONDS = 86400
CLOCK_SKEWS_SECONDS = [0, 0, 660, 3599]
STEP_COUNT = 30


class History:
    def __init__(self, cluster, seed):
        self.cluster = cluster
        self.random = random.Random(seed)
        self.instances = [self.start_instance() for _ in range(3)]
        self.key = self.random.choice([None, None, "key"])
        self.attempted_tenants = set()
        self.approved_tenants = []

    def run(self):
        step_weights = {
            self.pay: 4,
            self.pay_during_payment: 3,
            self.pay_with_approval: 5,
            self.pay_while_threads_are_busy: 0.5,
            self.read_cached_value: 3,
            self.redeploy: 2,
            self.advance_time: 3,
            self.run_timer: 1,
        }
        for step in self.random.choices(list(step_weights), list(step_weights.values()), k=STEP_COUNT):
            self.cluster.tenant = self.random.choice("ab")
            step()
            self.cluster.drain()
            self.check_payments()

    def start_instance(self):
        return self.cluster.start_instance(
            self.random.choice(RELEASES), self.random.choice(CLOCK_SKEWS_SECONDS)
        )

    def call(self, tool, invoice="INV-1", instance=None):
        client = instance or self.random.choice(self.instances)
        if self.key:
            client = client.with_headers({"Idempotency-Key": f"{self.key}-{invoice}"})
        result = client.call(tool, invoice=invoice, amount=50)
        assert get_result_code(result) != "IDEMPOTENCY_CONFLICT", "An identical call was not recognised."
        return result

    def pay(self):
        is_first = self.cluster.tenant not in self.attempted_tenants
        self.attempted_tenants.add(self.cluster.tenant)
        self.cluster.fails_after_payment = self.random.random() < 0.4
        payment_count = len(self.cluster.payments)
        self.call("pay")
        self.cluster.fails_after_payment = False
        assert not is_first or len(self.cluster.payments) > payment_count, (
            "Another tenant blocked the action."
        )

    def pay_during_payment(self):
        invoice = uuid.uuid4().hex
        first, second = self.random.sample(self.instances, 2)

        def retry():
            self.cluster.now += self.random.choice([0, 31, LEASE_SECONDS - 1])
            self.call("pay", invoice, second)

        self.cluster.before_payment = retry
        self.call("pay", invoice, first)

    def pay_with_approval(self):
        instance = self.instances[0]
        payment_count = len(self.cluster.payments)
        result = self.call("pay_approved", instance=instance)
        if len(self.cluster.payments) > payment_count:
            assert self.cluster.tenant in self.approved_tenants, "The write ran for an unapproved tenant."
            self.approved_tenants.remove(self.cluster.tenant)
        elif get_result_code(result) == "APPROVAL_REQUIRED":
            request = instance.run(instance.server.approvals.get(result.error["details"]["approval_id"]))
            instance.approve(result)
            self.approved_tenants.append(request.scope["tenant"])

    def pay_while_threads_are_busy(self):
        cluster, tool, invoice = self.cluster, "pay_with_short_timeout", uuid.uuid4().hex
        first, second = self.random.sample(self.instances, 2)
        cluster.thread_blocked.clear()
        cluster.unblock_thread.clear()
        try:
            # On a loaded machine the blocking call may time out before it starts.
            while not cluster.thread_blocked.is_set():
                self.call(tool, f"blocker-{uuid.uuid4().hex}", first)
            self.call(tool, invoice, first)
            cluster.now += 2 * (LEASE_SECONDS + max(CLOCK_SKEWS_SECONDS))
            self.call(tool, invoice, second)
        finally:
            cluster.unblock_thread.set()

    def read_cached_value(self):
        assert self.instances[0].call("get_tenant").text == self.cluster.tenant, (
            "The cache returned another tenant's result."
        )

    def redeploy(self):
        self.instances[self.random.randrange(3)] = self.start_instance()

    def advance_time(self):
        self.cluster.now += self.random.choice(
            [31, 601, LEASE_SECONDS + 1, DAY_SECONDS - 700, DAY_SECONDS + 1]
        )

    def run_timer(self):
        self.random.choice(self.instances).finish()

    def check_payments(self):
        last_paid_at = {}
        for payment in self.cluster.payments:
            action = (payment.tool, payment.tenant, payment.invoice)
            assert payment.paid_at - last_paid_at.get(action, float("-inf")) >= DAY_SECONDS, (
                "The invoice was paid twice."
            )
            last_paid_at[action] = payment.paid_at


def run_histories(backend, seeds):
    for seed in seeds:
        with closing(Cluster(backend())) as cluster:
            History(cluster, seed).run()


@pytest.fixture(autouse=True)
def _one_thread_per_function(monkeypatch):
    monkeypatch.setattr(thread_pool, "MAX_THREADS", 1)


def test_no_history_pays_twice_or_crosses_scopes(backend):
    run_histories(backend, range(5 if backend()["TOOLCRIB_STATE"] == "azure" else 20))


def ignore_aliases(monkeypatch):
    monkeypatch.setattr(replay, "get_alias_actions", lambda row: [])


def start_after_the_deadline(monkeypatch):
    monkeypatch.setattr(
        SideEffectTracker, "try_start", lambda effects, _: setattr(effects, "has_started", True) or True
    )
    monkeypatch.setattr(SideEffectTracker, "try_abandon", lambda effects: False)


def ignore_clock_skew(monkeypatch):
    monkeypatch.setattr(store, "MAX_CLOCK_SKEW_SECONDS", 0)


def build_scope_remover(tool_name):
    resolve_scope = scope.resolve_scope

    async def resolve_without_digest(tool, runtime, call):
        resolved = await resolve_scope(tool, runtime, call)
        return resolved._replace(digest="") if tool.name == tool_name else resolved

    return lambda monkeypatch: monkeypatch.setattr(scope, "resolve_scope", resolve_without_digest)


@pytest.mark.parametrize(
    ("remove_safeguard", "expected_failure"),
    [
        (ignore_aliases, "paid twice"),
        (start_after_the_deadline, "paid twice"),
        (ignore_clock_skew, "paid twice"),
        (build_scope_remover("pay_approved"), "unapproved tenant"),
        (build_scope_remover("get_tenant"), "another tenant's result"),
        (build_scope_remover("pay"), "Another tenant blocked"),
    ],
)
def test_the_histories_fail_without_each_safeguard(remove_safeguard, expected_failure, monkeypatch, tmp_path):
    remove_safeguard(monkeypatch)

    with pytest.raises(AssertionError, match=expected_failure):
        run_histories(lambda: {"TOOLCRIB_STATE": str(tmp_path / f"{uuid.uuid4().hex}.db")}, range(20))
