"""A write invalidates cached and last good results, on every instance that shares the store."""

import asyncio

import pytest

from toolcrib import Cache, DefinitionError, LastGood, Suite, ToolError
from toolcrib.middleware.invalidation import POLL_INTERVAL_SECONDS
from toolcrib.storage.store import StoreError
from toolcrib.testing import Client

LAST_GOOD = {"fallbacks": [LastGood(3600)]}
CACHE = {"cache": Cache(3600)}
parametrize_cache_options = pytest.mark.parametrize("options", [LAST_GOOD, CACHE], ids=["last_good", "cache"])


class AccountApp:
    def __init__(self, options, *, write_suite="accounts", **write_options):
        self.balance, self.is_down, self.write_error = 100, False, None
        self.read_started, self.read_unblocked = asyncio.Event(), asyncio.Event()
        self.write_unblocked = asyncio.Event()
        self.read_unblocked.set()
        self.write_unblocked.set()
        self.suites = {name: Suite(name) for name in ("accounts", write_suite)}

        @self.suites["accounts"].tool(effect="read", retries=0, **options)
        async def get_balance() -> int:
            """Return the balance."""
            if self.is_down:
                raise ToolError("UNAVAILABLE", "The bank is down.")
            balance = self.balance
            self.read_started.set()
            await self.read_unblocked.wait()
            return balance

        @self.suites[write_suite].tool(**{"effect": "write"} | write_options)
        async def withdraw() -> None:
            """Withdraw 10."""
            await self.write_unblocked.wait()
            self.balance -= 10
            if self.write_error:
                raise self.write_error

        self.client = Client(*self.suites.values())

    def start_second_instance(self):
        client = Client(*self.suites.values())
        client.server.store = self.client.server.store
        return client

    def read_balance(self):
        result = self.client.call("get_balance")
        return result.error_code or result.data["result"]

    def read_during_outage(self):
        self.is_down = True
        balance = self.read_balance()
        self.is_down = False
        return balance

    def set_event(self, event):
        async def set_on_loop():
            event.set()

        self.client.run(set_on_loop())


@parametrize_cache_options
@pytest.mark.parametrize("write_suite", ["accounts", "payments"])
@pytest.mark.parametrize(
    "write_options",
    [{}, {"effect": "idempotent"}, {"background": True}, {"effect": "idempotent", "background": True}],
    ids=["write", "idempotent", "task", "idempotent_task"],
)
def test_a_write_invalidates_earlier_results_only(options, write_suite, write_options):
    app = AccountApp(options, write_suite=write_suite, **write_options)
    assert [app.read_balance(), app.read_during_outage()] == [100, 100]
    assert app.client.call("withdraw").error is None
    app.client.finish()
    assert app.read_during_outage() == "UNAVAILABLE"
    assert [app.read_balance(), app.read_during_outage()] == [90, 90]


@parametrize_cache_options
def test_a_write_with_an_unknown_outcome_invalidates(options):
    app = AccountApp(options)
    app.read_balance()
    app.write_error = ConnectionError()
    assert app.client.call("withdraw").error_code == "OUTCOME_UNKNOWN"
    assert app.read_during_outage() == "UNAVAILABLE"


@parametrize_cache_options
@pytest.mark.parametrize("effect", ["write", "idempotent"])
@pytest.mark.parametrize("is_remote", [False, True])
def test_nothing_is_stored_or_served_while_a_write_outlives_its_deadline(options, effect, is_remote):
    app = AccountApp(options, effect=effect, timeout=0.4)
    writer = app.start_second_instance() if is_remote else app.client
    app.read_balance()
    app.write_unblocked.clear()
    assert writer.call("withdraw").error_code in ("OUTCOME_UNKNOWN", "TIMEOUT")
    app.client.advance(POLL_INTERVAL_SECONDS)
    assert [app.read_balance(), app.read_during_outage()] == [100, "UNAVAILABLE"]

    app.set_event(app.write_unblocked)
    writer.finish()
    app.client.advance(POLL_INTERVAL_SECONDS)
    assert app.read_during_outage() == "UNAVAILABLE"
    assert [app.read_balance(), app.read_during_outage()] == [90, 90]


@parametrize_cache_options
def test_a_read_that_began_before_a_write_is_not_stored(options):
    app = AccountApp(options)
    app.read_unblocked.clear()

    async def overlap_read_and_write():
        read_task = asyncio.create_task(asyncio.to_thread(app.read_balance))
        await app.read_started.wait()
        await asyncio.to_thread(app.client.call, "withdraw")
        app.read_unblocked.set()
        return await read_task

    assert app.client.run(overlap_read_and_write()) == 100
    assert app.read_during_outage() == "UNAVAILABLE"


@pytest.mark.parametrize("clock_skew", [-1800, 0, 1800])
@pytest.mark.parametrize(("options", "delay"), [(LAST_GOOD, 0), (CACHE, POLL_INTERVAL_SECONDS)])
def test_a_write_on_another_instance_invalidates(options, delay, clock_skew):
    app = AccountApp(options)
    writer = app.start_second_instance()
    writer.advance(clock_skew)
    app.read_balance()
    assert writer.call("withdraw").error is None
    app.client.advance(delay)
    assert app.read_during_outage() == "UNAVAILABLE"


@parametrize_cache_options
def test_successful_reads_share_one_poll_per_interval(options, monkeypatch):
    app, scanned_partitions = AccountApp(options), []

    async def scan(partition, prefix, **options):
        scanned_partitions.append(partition)
        return []

    monkeypatch.setattr(app.client.server.store, "scan", scan)
    monkeypatch.setattr("toolcrib.middleware.invalidation.POLL_INTERVAL_SECONDS", 600)
    assert [app.read_balance() for _ in range(10)] == [100] * 10
    assert len(scanned_partitions) == 1


def test_last_good_is_not_served_if_the_invalidation_poll_fails(monkeypatch):
    async def fail(*arguments, **options):
        raise StoreError("The store is down.")

    app = AccountApp(LAST_GOOD)
    monkeypatch.setattr(app.client.server.store, "scan", fail)
    assert [app.read_balance(), app.read_during_outage()] == [100, "UNAVAILABLE"]


@pytest.mark.parametrize(("write_suite", "expected"), [("accounts", "UNAVAILABLE"), ("payments", 100)])
@pytest.mark.parametrize(
    "options",
    [{"cache": Cache(60, invalidated_by="suite")}, {"fallbacks": [LastGood(60, invalidated_by="suite")]}],
)
def test_invalidation_can_be_limited_to_the_suite(options, write_suite, expected):
    app = AccountApp(options, write_suite=write_suite)
    app.read_balance()
    app.client.call("withdraw")
    assert app.read_during_outage() == expected


@pytest.mark.parametrize("option_type", [Cache, LastGood])
def test_an_unknown_invalidated_by_value_is_rejected(option_type):
    with pytest.raises(DefinitionError, match="invalidated_by"):
        option_type(60, invalidated_by="tool")
