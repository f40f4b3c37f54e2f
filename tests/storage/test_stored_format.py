"""Rows that a deployed app has written must keep their meaning.

Never regenerate format-1.json to make these tests pass. A new digest or field makes running apps forget their
claims and repeat writes, so it needs a migration.
"""

import json
from datetime import datetime
from decimal import Decimal
from pathlib import Path

import pytest
from pydantic import BaseModel

from tests.support.repositories import list_unknown_claims
from toolcrib import Approval, Caller, Suite
from toolcrib.storage.store import Put
from toolcrib.testing import Client

FIXTURE_PATH = Path(__file__).with_name("format-1.json")
ANN = Caller(tenant_id="Tenant", object_id="Ann", name="Ann")
ARGUMENTS = {
    "amount": "12.50",
    "due": "2027-01-02T12:00:00+01:00",
    "payee": {"name": "Zoë", "tags": ["b", "a"], "share": 1.0},
}

suite = Suite("bank")


class Payee(BaseModel):
    name: str
    tags: set[str]
    share: float


@suite.tool(effect="write", same_action=["account", "amount", "due", "payee"])
@suite.tool(
    effect="write",
    same_action=["account", "amount", "due", "payee", "note"],
    name="pay_approved",
    approval=Approval(role="approve"),
)
async def pay(account: str, amount: Decimal, due: datetime, payee: Payee, note: str = "") -> str:
    """Pay into an account."""
    return "paid now"


@pytest.fixture
def client(store):
    stored = json.loads(FIXTURE_PATH.read_text(encoding="utf-8"))
    client = Client(suite).acting_as(ANN)
    client.server.store = store
    client.server.clock = lambda: stored["written_at"] + 60
    rows = [Put(key, row["data"], None, row["expires"]) for key, row in stored["rows"].items()]
    client.run(store.commit(stored["partition"], rows))
    yield client
    client.run(store.close())


def test_a_stored_claim_still_blocks_its_action_and_can_be_settled(client):
    error = client.call("pay", account="unknown", **ARGUMENTS).error
    (claim,) = list_unknown_claims(client)
    assert (error["error"], error["details"]["attempt_id"]) == ("OUTCOME_UNKNOWN", claim.id)
    client.run(client.server.claims.settle(claim, happened=True, by="a person"))
    assert client.call("pay", account="unknown", **ARGUMENTS).error["error"] == "DUPLICATE_CALL"


def test_a_stored_result_is_still_replayed(client):
    keyed = client.with_headers({"Idempotency-Key": "key-1"})
    assert keyed.call("pay", account="finished", **ARGUMENTS).data == {"result": "paid then"}
    assert client.call("pay", account="finished", **ARGUMENTS).error["error"] == "DUPLICATE_CALL"


def test_a_stored_approval_is_still_consumed(client):
    assert client.call("pay_approved", account="approved", **ARGUMENTS).data == {"result": "paid now"}
    assert [request.state for request in client.run(client.server.approvals.list_history())] == ["used"]
