"""Several instances of one app on one store, each with its own release and clock."""

import threading
import time
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Annotated

from tests.support.azurite import create_store
from toolcrib import Approval, Attempt, Cache, Injected, Outcome, Suite
from toolcrib.concurrency import BackgroundTasks
from toolcrib.testing import Client

RELEASES = ["original", "added argument", "changed default", "changed type"]


@dataclass
class Payment:
    tool: str
    tenant: str
    invoice: str
    attempt_id: str
    paid_at: float


class SimulatedTimeStore:
    """Wraps a store, and reports the age of each row by the cluster's simulated time."""

    def __init__(self, store, cluster):
        self._store = store
        self._cluster = cluster
        self._written_at = {}
        self.purge, self.close = store.purge, store.close

    async def read(self, partition, keys):
        return {key: self._set_age(row) for key, row in (await self._store.read(partition, keys)).items()}

    async def scan(self, *arguments, **options):
        return list(map(self._set_age, await self._store.scan(*arguments, **options)))

    async def commit(self, partition, changes):
        self._written_at |= {change.key: self._cluster.now for change in changes}
        return await self._store.commit(partition, changes)

    def _set_age(self, row):
        return replace(row, age=self._cluster.now - self._written_at[row.key])


class Cluster:
    def __init__(self, environment):
        self.now = time.time()
        self.tenant = "a"
        self.payments = []
        self.before_payment = None
        self.fails_after_payment = False
        self.thread_blocked, self.unblock_thread = threading.Event(), threading.Event()
        self.store = SimulatedTimeStore(create_store(environment), self)
        self._background_tasks = BackgroundTasks()
        self._any_client = self.start_instance("original", 0)

    def start_instance(self, release, skew_seconds):
        client = Client(self._build_suite(release))
        client.server.store = self.store
        client.server.background_tasks = self._background_tasks
        client.server.clock = lambda: self.now + skew_seconds
        client.server.clock_id = None  # As in a deployed app.
        return client

    def drain(self):
        self._any_client.run(self._background_tasks.drain(30))

    def close(self):
        self.drain()
        self._any_client.run(self.store.close())

    def _pay(self, tool, tenant, invoice, attempt):
        if invoice.startswith("blocker"):
            self.thread_blocked.set()
            self.unblock_thread.wait(30)
            return attempt.id
        should_fail = self.fails_after_payment
        hook, self.before_payment = self.before_payment, None
        if hook:
            hook()
        self.payments.append(Payment(tool, tenant, invoice, attempt.id, self.now))
        if should_fail:
            raise ConnectionError
        return attempt.id

    def _build_suite(self, release):
        suite = Suite("bank")
        tenant_type = Annotated[str, Injected(lambda: self.tenant, scope=True)]
        amount_type = Decimal if release == "changed type" else int
        default_currency = "USD" if release == "changed default" else "EUR"

        def reconcile(attempt: Attempt, tenant: tenant_type) -> Outcome:
            is_paid = any((each.attempt_id, each.tenant) == (attempt.id, tenant) for each in self.payments)
            return Outcome.done(attempt.id) if is_paid else Outcome.not_done()

        def add_write(name, **options):
            def pay(
                invoice: str,
                amount: amount_type,
                attempt: Attempt,
                tenant: tenant_type,
                currency: str = default_currency,
            ) -> str:
                return self._pay(name, tenant, invoice, attempt)

            def pay_with_priority(
                invoice: str,
                amount: int,
                attempt: Attempt,
                tenant: tenant_type,
                currency: str = "EUR",
                priority: int = 0,
            ) -> str:
                return self._pay(name, tenant, invoice, attempt)

            same_action = ["invoice", "amount", "currency"]
            if release == "added argument":
                same_action.append("priority")
            function = pay_with_priority if release == "added argument" else pay
            suite.tool(effect="write", name=name, description="Pay.", same_action=same_action, **options)(
                function
            )

        add_write("pay", reconcile=reconcile)
        add_write("pay_approved", approval=Approval(role="approve"))
        add_write("pay_with_short_timeout", reconcile=reconcile, timeout=0.3)

        @suite.tool(effect="read", cache=Cache(3600))
        async def get_tenant(tenant: tenant_type) -> str:
            """Return the tenant."""
            return tenant

        return suite
