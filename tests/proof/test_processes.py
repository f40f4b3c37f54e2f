"""Real `toolcrib serve` processes on one store: concurrent duplicates, and a kill during a write."""

import asyncio
import json
import time
from collections import Counter
from pathlib import Path

import aiohttp
import pytest

from tests.proof.harness import MODES
from tests.support.azurite import build_settings, create_store
from tests.support.server import serve
from toolcrib.approvals.requests import Approvals

APP_DIRECTORY = Path(__file__).with_name("app")
PAST_DEADLINE, WITHIN_SKEW, PAST_LEASE = 60, 3599, 3600 + 301
MAX_CONNECTIONS = 100


@pytest.fixture(scope="module")
def environment(backend, tmp_path_factory):
    return {**backend(), "LEDGER_DIRECTORY": str(tmp_path_factory.mktemp("ledger"))}


@pytest.fixture(scope="module")
def servers(environment):
    with serve(APP_DIRECTORY, env=environment) as first, serve(APP_DIRECTORY, env=environment) as second:
        yield first, second


def list_paid_attempts(environment, account):
    return [path.name.split(".")[1] for path in Path(environment["LEDGER_DIRECTORY"]).glob(f"{account}.*")]


def create_session():
    connector = aiohttp.TCPConnector(limit=MAX_CONNECTIONS)
    return aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(total=100))


async def pay(session, server, mode, account, clock_offset=0):
    """Return (error code, details), or on success ("OK" or "REPLAY", attempt id)."""
    headers = {"Accept": "application/json, text/event-stream", "X-Seconds-Ahead": str(clock_offset)}
    if mode == "keyed":
        headers["Idempotency-Key"] = account
    params = {"name": "pay_approved" if mode == "approved" else "pay", "arguments": {"account": account}}
    body = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
    async with session.post(server.url, json=body, headers=headers) as response:
        text = await response.text()
    result = json.loads(text[text.index("{") :])["result"]
    if result.get("isError"):
        error = json.loads(result["content"][0]["text"])
        return error["error"], error.get("details")
    code = "REPLAY" if "replay" in text else "OK"
    return code, result["structuredContent"]["result"]


async def approve_request(environment, approval_id, clock_offset=0):
    store = create_store(environment)
    try:
        approvals = Approvals(store, lambda: time.time() + clock_offset, build_settings(environment))
        await approvals.decide(approval_id, approve=True, by="an operator")
    finally:
        await store.close()


@pytest.mark.parametrize("mode", MODES)
def test_a_thousand_concurrent_duplicates_cause_one_execution(servers, environment, mode):
    account = f"race-{mode}"

    async def send_concurrently(count):
        async with create_session() as session:
            return await asyncio.gather(
                *[pay(session, servers[index % 2], mode, account) for index in range(count)]
            )

    if mode == "approved":
        approval_responses = {
            (code, details["approval_id"]) for code, details in asyncio.run(send_concurrently(40))
        }
        approval_id = approval_responses.copy().pop()[1]
        assert approval_responses == {("APPROVAL_REQUIRED", approval_id)}
        asyncio.run(approve_request(environment, approval_id))

    responses = asyncio.run(send_concurrently(1000))
    (attempt_id,) = list_paid_attempts(environment, account)
    codes = Counter(code for code, _ in responses)
    assert codes["OK"] == 1
    assert set(codes) <= {"OK", "IN_PROGRESS", "REPLAY" if mode == "keyed" else "DUPLICATE_CALL"}, codes
    assert {value for code, value in responses if code in ("OK", "REPLAY")} == {attempt_id}


# The expected codes from the surviving server, at clock offsets 0, PAST_DEADLINE, WITHIN_SKEW and PAST_LEASE.
NOT_STARTED = ["OK", "duplicate", "duplicate", "duplicate"]
NOT_PAID = ["IN_PROGRESS", "OUTCOME_UNKNOWN", "OUTCOME_UNKNOWN", "OK"]
PAID = ["IN_PROGRESS", "duplicate", "duplicate", "duplicate"]
EXPECTED_CODES_BY_STEP = {
    "before the claim": NOT_STARTED,
    "after the claim": NOT_PAID,
    "before the effect": NOT_PAID,
    "after the effect": PAID,
    "before the result": PAID,
    "after the result": ["duplicate", "duplicate", "duplicate", "duplicate"],
}


@pytest.mark.parametrize("step", EXPECTED_CODES_BY_STEP)
def test_a_killed_process_causes_no_second_execution_and_no_false_success(servers, environment, step):
    surviving_server = servers[0]
    accounts = {mode: f"{step} {mode}" for mode in MODES}

    async def kill_during_write(session, killed_server):
        _, details = await pay(session, surviving_server, "approved", accounts["approved"])
        await approve_request(environment, details["approval_id"])
        calls = [asyncio.create_task(pay(session, killed_server, *each)) for each in accounts.items()]
        await asyncio.to_thread(killed_server.wait_for, r"(?s)(Paused\..*){3}")
        killed_server.process.kill()
        for response in await asyncio.gather(*calls, return_exceptions=True):
            assert isinstance(response, aiohttp.ClientError)

    async def retry_and_verify(session, mode, account):
        for clock_offset, expected in zip(
            [0, PAST_DEADLINE, WITHIN_SKEW, PAST_LEASE], EXPECTED_CODES_BY_STEP[step], strict=True
        ):
            code, value = await pay(session, surviving_server, mode, account, clock_offset)
            if mode == "approved" and clock_offset == PAST_LEASE and expected == "OK":
                # The killed attempt consumed the approval.
                assert code == "APPROVAL_REQUIRED"
                assert list_paid_attempts(environment, account) == []
                await approve_request(environment, value["approval_id"], clock_offset)
                code, value = await pay(session, surviving_server, mode, account, clock_offset)
            duplicate_code = "REPLAY" if mode == "keyed" else "DUPLICATE_CALL"
            assert code == (duplicate_code if expected == "duplicate" else expected), (mode, clock_offset)
            if code in ("OK", "REPLAY"):
                assert list_paid_attempts(environment, account) == [value]
        assert len(list_paid_attempts(environment, account)) == 1

    async def run_scenario(killed_server):
        async with create_session() as session:
            await kill_during_write(session, killed_server)
            for mode, account in accounts.items():
                await retry_and_verify(session, mode, account)

    with serve(APP_DIRECTORY, env={**environment, "PAUSE_AT": step}) as killed_server:
        asyncio.run(run_scenario(killed_server))
