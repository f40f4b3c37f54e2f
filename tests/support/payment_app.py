"""A test suite with one read tool, and one write tool whose behaviour each test configures."""

import asyncio
from decimal import Decimal

from tests.support import wait_until
from tests.support.repositories import list_unknown_claims
from toolcrib import Caller, Suite
from toolcrib.testing import Client

ADA = Caller(kind="user", tenant_id="t", object_id="ada")
BOB = Caller(kind="user", tenant_id="t", object_id="bob")
SERVICE_PRINCIPAL = Caller(kind="app", tenant_id="t", object_id="robot")


class PaymentApp:
    """`options` are passed to `Suite.tool` for the `pay` tool."""

    def __init__(self, **options):
        self.run_count = 0
        self.side_effect = None
        """An exception to raise, or a value to return, after `run_count` is incremented."""
        self.unblocked = None
        self.suite = Suite("bank")

        @self.suite.tool(effect="read")
        async def balance(account: str, currency: str = "EUR") -> int:
            """Read."""
            return 1 // len(account)

        @self.suite.tool(**{"effect": "write", "same_action": ["account", "amount"]} | options)
        async def pay(account: str, amount: Decimal, reason: str = "") -> dict[str, int]:
            """Pay."""
            self.run_count += 1
            if self.unblocked:
                await self.unblocked.wait()
            if isinstance(self.side_effect, Exception):
                raise self.side_effect
            return {"run": self.run_count} if self.side_effect is None else self.side_effect

        self.client = Client(self.suite)

    def pay(self, caller=ADA, key=None, **arguments):
        client = self.client.acting_as(caller) if caller else self.client
        client = client.with_headers({"Idempotency-Key": key}) if key else client
        return client.call("pay", **{"account": "a", "amount": "5"} | arguments)

    def block_tool(self):
        """Make each run of `pay` wait until `unblock_tool` is called."""
        self.unblocked = asyncio.Event()

    def unblock_tool(self):
        async def set_event():
            self.unblocked.set()

        self.client.run(set_event())

    def list_unknown_claims(self):
        return list_unknown_claims(self.client)

    def settle_claim(self, happened):
        (claim,) = self.list_unknown_claims()
        self.client.run(self.client.server.claims.settle(claim, happened=happened, by="an operator"))

    def wait_until_running(self):
        wait_until(lambda: self.run_count, timeout=10)
