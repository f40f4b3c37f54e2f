"""The promotion journal and its lock, on each store backend."""

import asyncio
from datetime import UTC, datetime

import pytest

from tests.support.azurite import azurite, backend, create_store  # noqa: F401
from toolcrib.release import journal
from toolcrib.release.journal import Journal, LockError, PromotionRecord, Snapshot
from toolcrib.release.plan import Toolbox

TOOLBOX = Toolbox(
    project_endpoint="https://a.example/p", name="shop", server_label="app", version="2", expected_default="1"
)


@pytest.fixture
def run_with_journals(backend):  # noqa: F811
    """Runs an async function of two journals, each with its own connection to the same store."""
    environment = backend()

    async def run_scenario(scenario):
        first_store, second_store = create_store(environment), create_store(environment)
        try:
            await scenario(Journal(first_store, TOOLBOX, "ci"), Journal(second_store, TOOLBOX, "laptop"))
        finally:
            await first_store.close()
            await second_store.close()

    return lambda scenario: asyncio.run(run_scenario(scenario))


def build_record():
    snapshots = {"old": Snapshot(version="1"), "new": Snapshot(version="2")}
    return PromotionRecord(number=1, plan_digest="sha256:0", qualified_at=datetime.now(UTC), **snapshots)


def test_a_second_journal_sees_the_record_and_the_lock(run_with_journals):
    async def run_scenario(first, second):
        async with first.hold_lock(take_over=False):
            await first.append_step(build_record(), "promoting")
            with pytest.raises(LockError, match="ci holds"):
                await second.hold_lock(take_over=False).__aenter__()
        async with second.hold_lock(take_over=False):
            assert [record.state for record in await second.list_records()] == ["promoting"]

    run_with_journals(run_scenario)


def test_a_journal_that_lost_the_lock_writes_nothing(run_with_journals):
    async def run_scenario(first, second):
        async with first.hold_lock(take_over=False), second.hold_lock(take_over=True):
            with pytest.raises(LockError, match="took over"):
                await first.append_step(build_record(), "promoted")
            assert await second.list_records() == []

    run_with_journals(run_scenario)


def test_a_lock_that_is_not_renewed_expires(run_with_journals, monkeypatch):
    async def run_scenario(first, second):
        async with first.hold_lock(take_over=False):
            await asyncio.sleep(0)  # Let the heartbeat start its sleep with the unpatched interval.
            monkeypatch.setattr(journal, "LEASE_SECONDS", -1)
            await first.renew_lock()
            monkeypatch.setattr(journal, "LEASE_SECONDS", 60)
            async with second.hold_lock(take_over=False):
                with pytest.raises(LockError):
                    await first.renew_lock()

    run_with_journals(run_scenario)
