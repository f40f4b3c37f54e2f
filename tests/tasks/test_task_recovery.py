"""Tasks during store outages, redeliveries and rolling deployments, and the limits of the timer."""

import asyncio
from dataclasses import replace

import pytest

from tests.support import wait_until
from tests.support.faults import FaultyStore
from tests.tasks.test_tasks import build_background_app, get_task_status, submit_task
from toolcrib import Outcome, Records, Suite
from toolcrib.storage import transactions
from toolcrib.storage.store import SCAN_PAGE_SIZE, StoreError
from toolcrib.tasks import maintenance, worker
from toolcrib.testing import Client

pytestmark = pytest.mark.slow

EFFECTS = ["read", "idempotent", "write"]


class OutageStore:
    """Fails every request while `is_down`. `outage_index` is the request at which an outage begins."""

    def __init__(self, store):
        self.store = store
        self.is_down = False
        self.request_count = 0
        self.outage_index = None
        self.applies_first_request = False

    def start_outage(self, seconds=0.05):
        self.is_down = True
        asyncio.get_running_loop().call_later(seconds, setattr, self, "is_down", False)

    def __getattr__(self, name):
        async def send_request(*arguments, **options):
            self.request_count += 1
            if self.request_count - 1 == self.outage_index:
                if self.applies_first_request:
                    await getattr(self.store, name)(*arguments, **options)
                self.start_outage()
            if self.is_down:
                raise StoreError("The table answered 503.")
            return await getattr(self.store, name)(*arguments, **options)

        return send_request


@pytest.fixture(autouse=True)
def short_backoff(monkeypatch):
    monkeypatch.setattr(worker, "OUTAGE_MIN_WAIT_SECONDS", 0.01)
    monkeypatch.setattr(transactions, "INITIAL_BACKOFF_SECONDS", 0.01)


def install_outage_store(client):
    client.server.store = OutageStore(client.server.store)
    return client.server.store


def get_status(client, task_id):
    return client.call("get_task", task_id=task_id).data


@pytest.mark.parametrize("effect", EFFECTS)
@pytest.mark.parametrize("applies_first_request", [False, True])
def test_an_outage_at_any_request_only_delays_a_task(effect, applies_first_request):
    for index in range(6):
        app = build_background_app(effect)
        store = install_outage_store(app.client)
        task_id = submit_task(app)
        store.outage_index, store.applies_first_request = store.request_count + index, applies_first_request
        app.client.run(worker.handle_message(app.client.server, task_id, "message"))
        store.outage_index = None
        wait_until(lambda store=store: not store.is_down, timeout=10)
        app.client.finish()
        assert get_task_status(app, task_id)["state"] == "succeeded", index
        assert app.run_count == 1, index
        assert app.client.escalations() == []


@pytest.mark.parametrize("effect", EFFECTS)
def test_a_long_outage_and_a_poison_message_leave_the_task_queued(effect, monkeypatch):
    monkeypatch.setattr(worker, "OUTAGE_MAX_WAIT_SECONDS", 0)
    app = build_background_app(effect)
    store = install_outage_store(app.client)
    task_id = submit_task(app)
    store.is_down = True
    for _ in range(5):
        app.client.run(worker.handle_message(app.client.server, task_id, "message"))
    store.is_down = False
    app.client.run(worker.handle_poison_message(app.client.server, task_id))
    assert get_task_status(app, task_id)["state"] == "queued"
    app.client.finish()
    assert get_task_status(app, task_id)["state"] == "succeeded"
    assert app.run_count == 1


@pytest.mark.parametrize(
    ("effect", "failing_request"), [("write", "read"), ("idempotent", "read"), ("idempotent", "commit")]
)
def test_an_outage_of_records_does_not_fail_the_task(effect, failing_request):
    suite, outages = Suite("jobs"), [failing_request]

    def start_outage(request):
        if request in outages:
            outages.clear()
            store.start_outage()

    def mark_done(_record):
        start_outage("commit")
        return {"done": True}

    @suite.tool(effect=effect, background=True)
    async def mark(key: str, records: Records) -> dict[str, bool]:
        """Mark a record."""
        start_outage("read")
        return await records.update(key, mark_done)

    client = Client(suite)
    store = install_outage_store(client)
    task_id = client.call("mark", key="a").data["task_id"]
    client.finish()
    assert get_status(client, task_id)["result"] == {"done": True}
    assert outages == []


@pytest.mark.parametrize("effect", EFFECTS)
def test_redelivery_of_the_same_message_does_not_affect_a_running_task(effect):
    app = build_background_app(effect)
    app.block_tool()
    task_id, client = submit_task(app), app.client

    async def deliver_twice():
        first = asyncio.create_task(worker.handle_message(client.server, task_id, "message"))
        while not app.run_count:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        await asyncio.wait_for(worker.handle_message(client.server, task_id, "message"), 10)
        app.unblocked.set()
        await first

    client.run(deliver_twice())
    client.finish()
    assert get_task_status(app, task_id)["state"] == "succeeded"
    assert app.run_count == 1
    assert client.escalations() == []


def build_report_client(*, has_title):
    suite = Suite("reports")
    if has_title:

        @suite.tool(effect="read", background=True)
        async def report(month: int, title: str = "") -> str:
            """Build a report."""
            return f"{title} {month}"
    else:

        @suite.tool(effect="read", background=True)
        async def report(month: int) -> str:
            """Build a report."""
            return str(month)

    return Client(suite)


@pytest.mark.parametrize("difference", ["tool", "parameter", "safeguard"])
def test_an_old_instance_leaves_a_task_to_a_new_one(difference):
    new_client, old_client = (
        build_report_client(has_title=True),
        build_report_client(has_title=difference != "parameter"),
    )
    old_client.server.settings = new_client.server.settings
    if difference == "tool":
        del old_client.server.tools["report"]
    elif difference == "safeguard":
        old_client.server.tools["report"] = replace(old_client.server.tools["report"], roles=["reports.read"])
    task_id = new_client.call("report", month=1, title="Sales").data["task_id"]
    old_client.finish()
    queued_status = get_status(new_client, task_id)
    assert queued_status["state"] == "queued"
    assert "waits for an instance" in queued_status["next_step"]
    new_client.advance(300)
    new_client.finish()
    assert get_status(new_client, task_id)["result"] == {"result": "Sales 1"}


def test_a_task_whose_tool_is_never_redeployed_fails_with_the_cause():
    client = build_report_client(has_title=False)
    task_id = client.call("report", month=1).data["task_id"]
    del client.server.tools["report"]
    client.finish()
    client.advance(24 * 3600)
    client.finish()
    assert "no tool named report" in get_status(client, task_id)["error"]["message"]


@pytest.mark.parametrize(("effect", "expected_state"), [("read", "failed"), ("write", "unknown")])
def test_the_worker_returns_although_its_function_hangs_past_the_function_timeout(effect, expected_state):
    app = build_background_app(effect, timeout=600)
    server = app.client.server
    server.settings = replace(server.settings, lease_seconds=1)
    app.block_tool()
    task_id = submit_task(app)
    app.client.run(asyncio.wait_for(worker.handle_message(server, task_id, "message"), 10))
    wait_until(lambda: get_task_status(app, task_id)["state"] == expected_state, timeout=10)
    app.unblock_tool()
    app.client.finish()


def test_the_timer_runs_reconcile_hooks_concurrently_up_to_its_limit(monkeypatch):
    monkeypatch.setattr(maintenance, "MAX_CONCURRENT_HOOKS", 10)
    barrier, running, concurrency = asyncio.Barrier(10), set(), []

    async def reconcile(account):
        running.add(account)
        concurrency.append(len(running))
        await asyncio.wait_for(barrier.wait(), 5)
        running.remove(account)
        return Outcome.done()

    app = build_background_app(reconcile=reconcile)
    app.side_effect = ConnectionError()
    task_ids = [submit_task(app, account=f"a{number}") for number in range(20)]
    app.client.finish()
    assert {get_task_status(app, task_id)["settled_by"] for task_id in task_ids} == {"reconcile"}
    assert max(concurrency) == 10


def test_the_timer_reads_tasks_one_page_at_a_time():
    app = build_background_app("read")
    server, page_sizes = app.client.server, []

    class PageCountingStore(FaultyStore):
        async def scan(self, *arguments, **options):
            page = await super().scan(*arguments, **options)
            page_sizes.append(len(page))
            return page

    server.store = PageCountingStore(server.store)
    for _ in range(SCAN_PAGE_SIZE + 1):
        submit_task(app)
    app.client.run(maintenance.run_maintenance(server))
    assert [size for size in page_sizes if size] == [SCAN_PAGE_SIZE, 1]
