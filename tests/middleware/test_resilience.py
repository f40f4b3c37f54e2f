import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.notices import strip_notices
from tests.support.payment_app import ADA, BOB, PaymentApp
from toolcrib import Cache, DefinitionError, LastGood, RateLimit, ReadFirst, Suite, ToolError
from toolcrib.content import Result, build_text_block
from toolcrib.middleware import cache, retry
from toolcrib.storage.store import StoreError
from toolcrib.testing import Client

HANG = object()


def build_outage_error(**options):
    return ToolError("UNAVAILABLE", "Down.", **options)


class StubSource:
    """Returns or raises each of `outcomes` in order, then repeats the last. HANG blocks forever."""

    def __init__(self, *outcomes):
        self.outcomes = outcomes
        self.call_count = 0

    async def __call__(self, item: str = "a") -> int:
        outcome = self.outcomes[min(self.call_count, len(self.outcomes) - 1)]
        self.call_count += 1
        if outcome is HANG:
            await asyncio.Event().wait()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome


def build_client(source, **options):
    suite = Suite("shop")

    @suite.tool(**{"effect": "read"} | options)
    async def get(item: str = "a") -> int:
        """Get."""
        return await source(item)

    @suite.tool(effect="idempotent", read_first=ReadFirst(get, within=60) if "cache" in options else None)
    async def put(item: str = "a") -> None:
        """Put."""

    return Client(suite).acting_as(ADA)


def call_get(client, **arguments):
    """Call the `get` tool, and return its value or its error code."""
    result = client.call("get", **arguments)
    return result.error["error"] if result.error else result.data["result"]


@pytest.fixture(autouse=True)
def short_backoff(monkeypatch):
    monkeypatch.setattr(retry, "INITIAL_BACKOFF_SECONDS", 0.001)


@pytest.mark.parametrize(
    ("effect", "expected", "expected_call_count"),
    [("read", 7, 3), ("idempotent", 7, 3), ("write", "OUTCOME_UNKNOWN", 1)],
)
def test_only_reads_and_idempotent_writes_are_retried(effect, expected, expected_call_count):
    source = StubSource(
        build_outage_error(), ToolError("RATE_LIMITED", "Slow down.", retry_after_seconds=0.01), 7
    )
    assert call_get(build_client(source, effect=effect)) == expected
    assert source.call_count == expected_call_count


@pytest.mark.parametrize(
    ("failure", "expected_call_count"),
    [
        (build_outage_error(), 3),
        (build_outage_error(retryable=False), 1),
        (ToolError("FORBIDDEN", "No."), 1),
        (RuntimeError(), 1),
    ],
)
def test_retries_are_bounded_and_for_transient_failures_only(failure, expected_call_count):
    source = StubSource(failure)
    assert build_client(source).call("get").error
    assert source.call_count == expected_call_count


def test_a_retry_delay_beyond_the_deadline_is_returned_to_the_client():
    source = StubSource(build_outage_error(retry_after_seconds=3600))
    assert build_client(source).call("get").error["retry_after_seconds"] == 3600
    assert source.call_count == 1


def test_a_blocked_sync_function_does_not_starve_other_tools():
    suite, unblocked = Suite("s"), threading.Event()

    @suite.tool(effect="read", timeout=0.2)
    def block_thread() -> bool:
        """Block the thread."""
        return unblocked.wait(60)

    @suite.tool(effect="read")
    def return_immediately() -> bool:
        """Return immediately."""
        return True

    client = Client(suite)
    try:
        with ThreadPoolExecutor(50) as pool:
            assert set(pool.map(lambda _: client.call("block_thread").error_code, range(50))) == {"TIMEOUT"}
        assert client.call("return_immediately").data == {"result": True}
    finally:
        unblocked.set()


@pytest.mark.parametrize(
    "failure", [build_outage_error(), build_outage_error(retry_after_seconds=20), HANG, "invalid result"]
)
def test_fallbacks_are_tried_in_order_and_add_a_notice(failure):
    unused_fallback = StubSource(3)
    result = build_client(
        StubSource(failure),
        fallbacks=[StubSource(build_outage_error()), StubSource(2), unused_fallback],
        timeout=1.2,
    ).call("get")
    assert strip_notices(result.data, "_fallback") == {"result": 2}
    assert unused_fallback.call_count == 0
    assert result.content[1]["text"].startswith("Fallback: the usual source failed")


@pytest.mark.parametrize(
    "failure", [ToolError("NOT_FOUND", "No."), ToolError("FORBIDDEN", "No."), KeyError()]
)
def test_a_rejection_or_an_unexpected_exception_does_not_trigger_a_fallback(failure):
    fallback = StubSource(2)
    client = build_client(StubSource(1, failure), fallbacks=[fallback, LastGood(60)])
    assert call_get(client) == 1
    assert call_get(client) == getattr(failure, "code", "INTERNAL")
    assert fallback.call_count == 0


def test_the_last_good_value_has_a_timestamp_is_per_caller_and_expires():
    client = build_client(StubSource(1, HANG), fallbacks=[LastGood(60)], timeout=0.2)
    call_get(client)
    stale = client.call("get")
    assert strip_notices(stale.data, "_fallback") == {"result": 1}
    assert "last good answer, from 20" in stale.content[1]["text"]
    assert [call_get(client.acting_as(BOB)), call_get(client, item="b")] == ["TIMEOUT", "TIMEOUT"]
    client.advance(61)
    assert call_get(client) == "TIMEOUT"


def test_a_rejection_evicts_the_last_good_value():
    client = build_client(
        StubSource(1, ToolError("FORBIDDEN", "No."), build_outage_error()), fallbacks=[LastGood(60)]
    )
    assert [call_get(client) for _ in range(3)] == [1, "FORBIDDEN", "UNAVAILABLE"]


def test_the_cache_is_per_caller_roles_and_arguments_and_expires():
    client = build_client(StubSource(*range(9)), cache=Cache(10))
    admin_client = client.acting_as(replace(ADA, roles={"admin"}))
    assert [call_get(client), call_get(client, item="a"), call_get(client, item="b")] == [0, 0, 1]
    assert [call_get(client.acting_as(BOB)), call_get(admin_client)] == [2, 3]
    client.advance(11)
    assert call_get(client) == 4


def test_a_write_invalidates_the_cache_of_its_suite():
    client = build_client(StubSource(0, 1), cache=Cache(10))
    assert call_get(client) == 0
    assert client.call("put").error is None
    assert call_get(client) == 1


def test_errors_and_fallback_results_are_not_cached():
    client = build_client(
        StubSource(KeyError(), build_outage_error(), 1), cache=Cache(10), retries=0, fallbacks=[StubSource(2)]
    )
    assert [call_get(client) for _ in range(3)] == ["INTERNAL", 2, 1]


def test_overlapping_reads_share_one_execution_and_sharing_is_opt_in():
    suite, executions = Suite("s"), []

    @suite.tool(effect="read", cache=Cache(10, shared=True))
    async def get() -> int:
        """Get."""
        executions.append(1)
        await asyncio.sleep(0.1)
        return len(executions)

    client = Client(suite)
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(call_get, [client.acting_as(ADA), client.acting_as(BOB)] * 4)) == [1] * 8
    assert call_get(client.acting_as(replace(BOB, tenant_id="other"))) == 2


def test_only_a_read_from_the_primary_source_satisfies_read_first():
    source = StubSource(build_outage_error(), 1, 2)
    client = build_client(source, cache=Cache(3600, shared=True), retries=0, fallbacks=[StubSource(9)])
    assert call_get(client) == 9
    assert client.call("put").error_code == "PRECONDITION_FAILED"
    assert call_get(client) == 1
    bob = client.acting_as(BOB)
    assert bob.call("put").error_code == "PRECONDITION_FAILED"
    assert call_get(bob) == 2
    assert bob.call("put").error is None


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 40))))
def test_the_result_cache_respects_its_entry_and_size_limits(puts):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cache, "MAX_ENTRIES", 4)
        patch.setattr(cache, "MAX_CHARACTERS", 100)
        result_cache = cache.ResultCache()
        for key, size in puts:
            result_cache.put(key, Result([build_text_block("x" * size)]), 1)
            assert result_cache.get(key, created_after=0).result.content[0]["text"] == "x" * size
            entries = [each for key in range(10) if (each := result_cache.get(key, created_after=0))]
            assert len(entries) <= 4
            assert sum(len(each.result.text) for each in entries) <= 100


def test_a_rate_limit_is_per_caller_and_refills():
    source = StubSource(1)
    client = build_client(source, rate_limit=RateLimit(3, per=3000))
    assert [call_get(client) for _ in range(4)] == [1, 1, 1, "RATE_LIMITED"]
    assert 900 < client.call("get").error["retry_after_seconds"] <= 1000
    assert call_get(client.acting_as(BOB)) == 1
    client.advance(1000)
    assert [call_get(client), call_get(client)] == [1, "RATE_LIMITED"]


def test_the_kill_switch_takes_effect_within_five_seconds_and_is_read_no_more_often(monkeypatch):
    client = build_client(StubSource(1))
    switches, reads = client.server.switches, []
    current = switches.read_disabled
    monkeypatch.setattr(switches, "read_disabled", lambda: reads.append(1) or current())
    assert [call_get(client) for _ in range(20)] == [1] * 20
    assert len(reads) == 1
    client.run(switches.disable("GET", by="me", reason="Wrong prices."))
    client.advance(5)
    error = client.call("get").error
    assert error["error"] == "TOOL_DISABLED"
    assert client.call("put").error is None
    assert "Wrong prices." in error["message"]
    client.run(switches.enable("get"))
    client.advance(5)
    assert call_get(client) == 1


def test_during_a_store_outage_reads_succeed_and_writes_fail(monkeypatch):
    async def raise_store_error(*_):
        raise StoreError

    client = build_client(StubSource(1))
    monkeypatch.setattr(client.server.store, "read", raise_store_error)
    assert call_get(client) == 1
    assert client.call("put").error_code == "UNAVAILABLE"


@pytest.mark.parametrize("options", [{"cache": Cache(1)}, {"fallbacks": [LastGood(1)]}, {"retries": 1}])
def test_a_write_cannot_declare_a_cache_fallbacks_or_retries(options):
    with pytest.raises(DefinitionError, match="effect="):
        PaymentApp(**options)
