"""Sync functions with a saturated thread pool, and writes that contend or outlive their lease."""

import asyncio
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace

import pytest

from tests.support.probes import serve_tool
from toolcrib import Outcome, Records, thread_pool
from toolcrib.storage.store import ConflictError

pytestmark = pytest.mark.slow


@pytest.fixture
def unblocked():
    event = threading.Event()
    yield event
    event.set()


def call_concurrently(client, count):
    with ThreadPoolExecutor(50) as pool:
        results = pool.map(lambda number: client.call("probe", number=number), range(count))
        return Counter(result.error_code for result in results)


def test_a_write_that_waited_past_its_deadline_never_starts_and_blocks_nothing(unblocked):
    started = []

    def probe(number: int) -> None:
        started.append(number)
        unblocked.wait(30)

    client = serve_tool(probe, effect="write", timeout=2)
    codes = call_concurrently(client, 50)
    started_before_deadline = list(started)
    unblocked.set()
    client.finish()

    assert started == started_before_deadline
    assert len(started) <= thread_pool.MAX_THREADS
    assert codes == Counter(OUTCOME_UNKNOWN=len(started), TIMEOUT=50 - len(started))
    assert call_concurrently(client, 50) == Counter(
        {"DUPLICATE_CALL": len(started_before_deadline), None: codes["TIMEOUT"]}
    )
    assert sorted(started) == list(range(50))


@pytest.mark.parametrize("effect", ["read", "write"])
def test_a_stalled_function_rejects_calls_beyond_its_queue_limit(effect, unblocked, monkeypatch):
    monkeypatch.setattr(thread_pool, "MAX_THREADS", 1)
    monkeypatch.setattr(thread_pool, "MAX_WAITING_WHILE_STALLED", 2)
    monkeypatch.setattr(thread_pool, "STALL_SECONDS", 0)
    is_running = threading.Event()

    def probe(number: int) -> None:
        is_running.set()
        unblocked.wait(30)

    client = serve_tool(probe, effect=effect)
    with ThreadPoolExecutor(10) as pool:
        first = pool.submit(client.call, "probe", number=0)
        assert is_running.wait(30)
        futures = {pool.submit(client.call, "probe", number=number): number for number in range(1, 6)}
        completed = as_completed(futures, timeout=30)
        rejected = [next(completed) for _ in range(3)]
        unblocked.set()

    assert first.result().error is None
    assert [future.result().error_code for future in rejected] == ["UNAVAILABLE"] * 3
    assert sum(future.result().error is None for future in futures) == 2
    assert client.call("probe", number=futures[rejected[0]]).error is None


def test_a_write_that_outlives_its_lease_in_a_live_process_is_not_run_again(unblocked):
    executions = []

    def probe() -> None:
        executions.append(1)
        unblocked.wait(30)

    client = serve_tool(probe, effect="write", timeout=0.5, reconcile=Outcome.not_done)
    client.server.settings = replace(client.server.settings, lease_seconds=1.5)
    assert client.call("probe").error_code == "OUTCOME_UNKNOWN"
    client.run(asyncio.sleep(1.5))

    assert client.call("probe").error_code == "OUTCOME_UNKNOWN"
    assert executions == [1]


async def increment(number: int, records: Records) -> int:
    record = await records.update("counter", lambda record: {"count": record.get("count", 0) + 1})
    return record["count"]


def test_concurrent_updates_of_one_record_all_succeed():
    client = serve_tool(increment, effect="write", name="probe")
    assert call_concurrently(client, 300) == {None: 300}
    assert client.call("probe", number=300).data == {"result": 301}


def test_exhausted_contention_has_no_effect_and_is_retryable(monkeypatch):
    client = serve_tool(increment, effect="write", name="probe")
    commit = client.server.store.commit

    async def conflict_on_records(partition, changes):
        if partition.startswith("records-"):
            raise ConflictError
        return await commit(partition, changes)

    with monkeypatch.context() as patch:
        patch.setattr(client.server.store, "commit", conflict_on_records)
        error = client.call("probe", number=1).error
    assert error["error"] == "UNAVAILABLE"
    assert error["retryable"]
    assert client.call("probe", number=1).data == {"result": 1}
