"""Writes, approvals, the timer and background tasks."""

import asyncio
import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from importlib import import_module
from uuid import uuid4

from benchmarks.waits import Step, Wait, create_temporary_directory, sample_tools
from benchmarks.waits.client import ServerClient, exit_stack, serve_suite
from toolcrib import Caller
from toolcrib.approvals.requests import PENDING_SECONDS, ApprovalRequest, build_request_rows
from toolcrib.config.settings import Settings
from toolcrib.storage import keys, open_store
from toolcrib.storage.store import MAX_CHANGES, Put
from toolcrib.testing import Client


@cache
def start_azurite() -> str:
    return str(exit_stack.enter_context(import_module("tests.support.azurite").run_azurite()))


def generate_request_rows(count: int, *, pending: bool) -> Iterator[Put]:
    """Yield the rows of `count` approval requests. Creating them through calls would take minutes."""
    now, caller = time.time(), Caller(tenant_id="t", object_id="ann", name="Ann").as_json()
    for number in range(count):
        created_at = now - number / 100 if pending else now - PENDING_SECONDS - number
        request = ApprovalRequest(
            id=keys.generate_id(created_at),
            tool="pay_if_approved",
            description="Pay, once a person agrees.",
            contract="0" * 64,
            role="sample.approve",
            caller=caller,
            redacted_arguments={"reference": f"Invoice {number}"},
            arguments_digest="0" * 64,
            key=f"{keys.OPEN_APPROVAL}{uuid4().hex}",
            created_at=created_at,
            expires_at=created_at + PENDING_SECONDS,
            state="pending" if pending else "used",
        )
        open_row, history_row = build_request_rows(request, None)
        yield history_row
        if pending:
            yield open_row


async def populate_store(settings: Settings, count: int, *, pending: bool = False) -> None:
    store, rows = open_store(settings), list(generate_request_rows(count, pending=pending))
    for start in range(0, len(rows), MAX_CHANGES):
        await store.commit(keys.PARTITION, rows[start : start + MAX_CHANGES])
    await store.close()


@contextmanager
def prepare_records(
    step: Callable[[ServerClient], object], count: int, *, in_azurite: bool = False, pending: bool = False
) -> Iterator[Step]:
    with create_temporary_directory() as directory:
        state = "azure" if in_azurite else str(directory / "state.db")
        account = (
            {"AzureWebJobsStorage": start_azurite(), "TOOLCRIB_TABLE": f"t{uuid4().hex}"}
            if in_azurite
            else {}
        )
        asyncio.run(populate_store(Settings(state=state, environment=account), count, pending=pending))
        with serve_suite(TOOLCRIB_STATE=state, **account) as server:
            yield partial(step, server)


def run_write(server: ServerClient) -> None:
    reference = uuid4().hex
    assert server.call("pay", reference=reference) == {"result": reference}


def run_approved_write(server: ServerClient) -> None:
    """Ask, open the request's page, approve it there, and call again."""
    reference = uuid4().hex
    error = json.loads(server.call_unchecked("pay_if_approved", reference=reference)["content"][0]["text"])
    server.approve(error["details"]["approval_id"])
    assert server.call("pay_if_approved", reference=reference) == {"result": reference}


def load_approvals_page(server: ServerClient) -> None:
    assert server.get_page().count("pay_if_approved") >= 25


@contextmanager
def prepare_large_write(count: int) -> Iterator[Step]:
    entries = [
        {"account": f"4{item:05}", "cents": item * 37, "memo": f"Line {item}"} for item in range(count)
    ]

    def step() -> None:
        assert server.call("book", reference=uuid4().hex, entries=entries) == {"result": count}

    with serve_suite() as server:
        yield step


@contextmanager
def prepare_timer(count: int) -> Iterator[Step]:
    client = Client(sample_tools.suite)
    client.run(populate_store(client.server.settings, count))
    yield client.finish


@contextmanager
def prepare_tasks(count: int) -> Iterator[Step]:
    def step() -> None:
        references = [uuid4().hex for _ in range(count)]
        receipts = [server.call("pay_later", reference=item) for item in references]
        assert [server.wait_for_task(item["task_id"])["result"] for item in receipts] == references

    with serve_suite() as server:
        yield step


PAST_RECORDS = "past records"
WAITS = [
    Wait("A write, SQLite", 2000, PAST_RECORDS, partial(prepare_records, run_write), 51),
    Wait("An approved write, SQLite", 2000, PAST_RECORDS, partial(prepare_records, run_approved_write), 21),
    Wait("A write, Azurite", 200, PAST_RECORDS, partial(prepare_records, run_write, in_azurite=True), 11),
    Wait(
        "An approved write, Azurite",
        200,
        PAST_RECORDS,
        partial(prepare_records, run_approved_write, in_azurite=True),
    ),
    Wait("A write with long arguments", 300, "entries", prepare_large_write, 11),
    Wait("The approvals page", 10_000, PAST_RECORDS, partial(prepare_records, load_approvals_page), 11),
    Wait(
        "The approvals page, busy",
        100,
        "pending requests",
        partial(prepare_records, load_approvals_page, pending=True),
    ),
    Wait("The timer", 5000, PAST_RECORDS, prepare_timer, 11),
    Wait("Background writes, submitted and done", 20, "tasks", prepare_tasks, 3),
]
