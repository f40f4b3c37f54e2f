"""Uses toolcrib's internal store, so it is not copied to a new app."""

import pytest

from tests.support.repositories import list_pending_approvals
from tests.tools.test_orders import DELIVERED_ORDER_ID, get_refunded_amount, request_refund
from toolcrib.storage.store import StoreError
from toolcrib.testing import Client
from tools import orders


@pytest.mark.parametrize("is_committed", [True, False])
def test_a_refund_whose_commit_response_was_lost_is_reconciled(monkeypatch, is_committed):
    client = Client(orders.suite, roles=["orders.write"])
    get_refunded_amount(client)
    client.approve(request_refund(client, "20"))
    commit = client.server.store.commit

    async def commit_without_response(partition, changes):
        if not partition.startswith("records"):
            return await commit(partition, changes)
        if is_committed:
            await commit(partition, changes)
        raise StoreError

    with monkeypatch.context() as patch:
        patch.setattr(client.server.store, "commit", commit_without_response)
        assert request_refund(client, "20").error["error"] == "OUTCOME_UNKNOWN"
    assert request_refund(client, "20").error["error"] == (
        "DUPLICATE_CALL" if is_committed else "APPROVAL_REQUIRED"
    )
    assert get_refunded_amount(client) == ("20.00" if is_committed else "0.00")


@pytest.mark.parametrize(
    ("order_id", "amount"), [(DELIVERED_ORDER_ID, "129.91"), ("CMD-123454", "500.01"), ("CMD-123456", 1)]
)
def test_a_refund_that_violates_a_rule_creates_no_approval_request(order_id, amount):
    client = Client(orders.suite, roles=["orders.write"])
    client.call("get_order_status", order_id=order_id)
    assert request_refund(client, amount, order_id).error["error"] == "PRECONDITION_FAILED"
    assert list_pending_approvals(client) == []
