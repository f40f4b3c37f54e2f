"""A result that comes from sample data says so, and no other result does."""

import json
from decimal import Decimal

import pytest

from tests.tools.tasks import finish_task
from toolcrib.testing import Client
from tools import operations, orders, pricing
from tools.orders.models import Order, Refund
from tools.orders.order_file import SAMPLE_PATH
from tools.orders.repository import open_orders
from tools.pricing import providers

REFUND = {"order_id": "CMD-123455", "amount": "20", "reason": "Damaged."}


@pytest.fixture
def client(monkeypatch):
    monkeypatch.delenv("ORDERS_FILE", raising=False)
    monkeypatch.delenv("OPERATIONS_FILE", raising=False)
    overrides = {providers.get_primary_client: None, providers.get_secondary_client: None}
    roles = ["orders.write", "operations.write"]
    return Client(orders.suite, operations.suite, pricing.suite, roles=roles, overrides=overrides)


def make_approved_refund(client):
    client.call("get_order_status", order_id=REFUND["order_id"])
    client.approve(client.call("refund_order", **REFUND))
    return client.call("refund_order", **REFUND)


@pytest.mark.parametrize(
    ("tool", "arguments", "marker"),
    [
        ("get_order_status", {"order_id": "CMD-123456"}, "sample data"),
        ("search_orders", {}, "sample data"),
        ("search_orders", {"customer_id": "CUS-9999"}, "sample data"),
        ("cancel_order", {"order_id": "CMD-123457"}, "sample data"),
        ("get_price", {"sku": "DRL-18V"}, "sample data"),
        ("get_change_window", {"environment": "staging"}, "sample environment"),
        ("get_change_window", {"environment": "production"}, "sample environment"),
        ("search_runbooks", {"query": "export"}, "sample text"),
        ("search_runbooks", {"query": "pool"}, "sample text"),
        ("search_runbooks", {"query": "outage"}, "sample text"),
    ],
)
def test_a_sample_result_says_so_in_text_and_structured_content(client, tool, arguments, marker):
    result = client.call(tool, **arguments)
    assert marker in result.text
    assert marker in json.dumps(result.data)


@pytest.mark.parametrize(
    ("tool", "arguments"),
    [
        ("get_order_status", {"order_id": "CMD-000001"}),
        ("cancel_order", {"order_id": "CMD-123456"}),
        ("get_price", {"sku": "ABSENT"}),
        ("restart_job", {"environment": "production", "job_id": "export", "reason": "It hung."}),
    ],
)
def test_an_error_based_on_sample_data_says_so(client, tool, arguments):
    assert "sample" in client.call(tool, **arguments).error["message"]


def test_a_sample_refund_says_that_no_money_moved(client):
    result = make_approved_refund(client)
    assert "sample data" in result.data["notice"]
    assert "No money moved" in result.data["notice"]
    assert result.data["notice"] in result.text


def test_a_sample_export_and_the_sample_resources_say_so(client):
    export = finish_task(client, client.call("export_orders"))
    assert "sample data" in export.data["notice"]
    assert "sample data" in export.text
    assert "sample data" in client.read("orders://CMD-123456")
    assert "sample text" in client.read("policies://returns")
    assert "sample text" in client.read("runbooks://jobs-nightly-export-failed")


def test_the_users_file_is_no_sample_but_its_refunds_still_move_no_money(client, tmp_path, monkeypatch):
    (tmp_path / "mine.json").write_bytes(SAMPLE_PATH.read_bytes())
    monkeypatch.setenv("ORDERS_FILE", str(tmp_path / "mine.json"))
    assert "notice" not in client.call("get_order_status", order_id="CMD-123456").data
    assert "notice" not in client.call("search_orders").data
    notice = make_approved_refund(client).data["notice"]
    assert "No money moved" in notice
    assert "sample" not in notice


def test_a_refund_by_the_users_repository_has_only_the_declared_fields():
    class Repository:
        async def get(self, order_id):
            records = json.loads(SAMPLE_PATH.read_text())
            return next(Order(**record) for record in records if record["order_id"] == order_id)

        async def refund(self, order_id, amount, change):
            fields = {"refund_id": "R1", "currency": "EUR", "remaining": Decimal(1), "card": "4111"}
            return Refund(order_id=order_id, amount=amount, **fields)

    client = Client(orders.suite, roles=["orders.write"], overrides={open_orders: Repository()})
    assert make_approved_refund(client).data.keys() == Refund.model_fields.keys()
