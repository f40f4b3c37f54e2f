import csv
import json
import random
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest

from toolcrib.testing import Client
from tools import orders


@pytest.fixture
def client():
    return Client(orders.suite, roles=["orders.write"])


def get_order_ids(page):
    return [order["order_id"] for order in page["orders"]]


def test_the_status_of_an_order_omits_its_lines(client):
    status = client.call("get_order_status", order_id="CMD-123456").data
    assert status["status"] == "shipped"
    assert "lines" not in status


def test_an_unknown_order_points_to_the_search(client):
    error = client.call("get_order_status", order_id="CMD-000000").error
    assert error["error"] == "NOT_FOUND"
    assert "search_orders" in error["hint"]


def test_filters_combine(client):
    page = client.call("search_orders", customer_id="CUS-1001", status="delivered", placed_from="2026-11-23")
    assert get_order_ids(page.data) == ["CMD-123453"]
    swapped = client.call("search_orders", placed_from="2026-12-01", placed_to="2026-11-01")
    assert swapped.error["error"] == "INVALID_ARGUMENT"


@pytest.mark.parametrize("limit", [1, 4, 5, 12])
def test_pages_cover_every_order_once(client, limit):
    pages = [client.call("search_orders", limit=limit).data]
    while pages[-1]["next_cursor"]:
        pages.append(client.call("search_orders", limit=limit, cursor=pages[-1]["next_cursor"]).data)
    assert all(page["orders"] for page in pages)
    all_order_ids = get_order_ids(client.call("search_orders", limit=50).data)
    assert [number for page in pages for number in get_order_ids(page)] == all_order_ids
    assert len(all_order_ids) == 12


def test_resources_and_the_prompt(client):
    assert json.loads(client.read("orders://CMD-123456"))["lines"][0]["sku"] == "DRL-18V"
    assert client.read("policies://returns").startswith("# Returns policy")
    assert (
        "formal" in client.prompt("order_support", order_id="CMD-123456", tone="formal")[0]["content"]["text"]
    )


def test_orders_can_come_from_the_users_file(client, tmp_path, monkeypatch):
    order = json.loads(client.read("orders://CMD-123456")) | {"order_id": "CMD-000001"}
    (tmp_path / "mine.json").write_text(json.dumps([order], indent=1), encoding="utf-8-sig", newline="\r\n")
    monkeypatch.setenv("ORDERS_FILE", str(tmp_path / "mine.json"))
    assert get_order_ids(client.call("search_orders").data) == ["CMD-000001"]


DELIVERED_ORDER_ID = "CMD-123455"  # 129.90 was paid.


def request_refund(client, amount, order_id=DELIVERED_ORDER_ID):
    return client.call("refund_order", order_id=order_id, amount=amount, reason="Damaged.")


def get_refunded_amount(client):
    return client.call("get_order_status", order_id=DELIVERED_ORDER_ID).data["refunded"]


def test_a_cancellation_shows_in_every_read(client):
    assert client.call("cancel_order", order_id="CMD-123457").data["status"] == "cancelled"
    assert client.call("get_order_status", order_id="CMD-123457").data["status"] == "cancelled"
    assert get_order_ids(client.call("search_orders", status="cancelled", limit=2).data) == [
        "CMD-123457",
        "CMD-123452",
    ]
    assert "CMD-123457" not in get_order_ids(client.call("search_orders", status="pending").data)
    assert (
        client.call("cancel_order", order_id="CMD-123457", reason="Again.").error["error"] == "DUPLICATE_CALL"
    )


def test_only_a_pending_order_can_be_cancelled(client):
    assert client.call("cancel_order", order_id="CMD-123456").error["error"] == "PRECONDITION_FAILED"
    assert client.call("cancel_order", order_id="CMD-000000").error["error"] == "NOT_FOUND"
    assert Client(orders.suite).call("cancel_order", order_id="CMD-123457").error["error"] == "FORBIDDEN"


def test_a_refund_needs_a_read_and_an_approval(client):
    assert request_refund(client, "20").error["details"] == {"read_first": "get_order_status"}
    assert get_refunded_amount(client) == "0.00"
    client.approve(request_refund(client, "20"))
    assert request_refund(client, 20.0).data["remaining"] == "109.90"
    assert request_refund(client, "20.00").error["error"] == "DUPLICATE_CALL"
    assert get_refunded_amount(client) == "20.00"


@pytest.mark.parametrize(
    ("order_id", "amount", "cause"),
    [
        (DELIVERED_ORDER_ID, "129.91", "left to refund"),
        ("CMD-123454", "500.01", "at most 500"),
        ("CMD-123456", 1, "shipped"),
    ],
)
def test_a_refund_that_violates_a_rule_is_rejected(client, order_id, amount, cause):
    client.call("get_order_status", order_id=order_id)
    error = request_refund(client, amount, order_id).error
    assert error["error"] == "PRECONDITION_FAILED"
    assert cause in error["message"]


def test_parallel_refunds_never_exceed_what_was_paid(client):
    amounts = [f"50.{cents:02}" for cents in range(12)]
    get_refunded_amount(client)
    for amount in amounts:
        client.approve(request_refund(client, amount))
    with ThreadPoolExecutor(len(amounts)) as pool:
        results = list(pool.map(lambda amount: request_refund(client, amount), amounts))
    assert sorted(result.error["error"] for result in results if result.error) == ["PRECONDITION_FAILED"] * 10
    assert 100 < float(get_refunded_amount(client)) < 101


def test_an_export_continues_from_its_cursor_until_it_is_complete(monkeypatch):
    monkeypatch.setattr(orders, "MAX_EXPORT_ROWS", 4)
    monkeypatch.setattr(orders, "EXPORT_PAGE_SIZE", 2)
    client, exported, cursor = Client(orders.suite), [], None
    while cursor or not exported:
        task_id = client.call("export_orders", cursor=cursor).data["task_id"]
        client.finish()
        export = client.call("get_task", task_id=task_id).data["result"]
        exported += csv.DictReader(export["csv"].splitlines())
        cursor = export["next_cursor"]
    assert exported == client.call("search_orders", limit=50).data["orders"]


def test_an_indexed_search_matches_a_full_scan(client, tmp_path, monkeypatch):
    generator, sample = random.Random(1), json.loads(client.read("orders://CMD-123456"))
    choices = {
        "customer_id": ["CUS-0001", "CUS-0002"],
        "status": ["pending", "delivered", "cancelled"],
        "placed_on": ["2026-01-01", "2026-01-02", "2026-01-03"],
    }
    records = [
        sample
        | {"order_id": f"CMD-{number:06}"}
        | {name: generator.choice(values) for name, values in choices.items()}
        for number in generator.sample(range(5000), 90)
    ]
    (tmp_path / "many.json").write_text(json.dumps(records))
    monkeypatch.setenv("ORDERS_FILE", str(tmp_path / "many.json"))
    for order in [order for order in records if order["status"] == "pending"][::3]:
        order["status"] = client.call("cancel_order", order_id=order["order_id"]).data["status"]

    for customer, status, day in product(
        [None, "CUS-0001"], [None, *choices["status"]], [None, "2026-01-02"]
    ):
        filters = {"customer_id": customer, "status": status, "placed_from": day, "limit": 7}
        pages = [client.call("search_orders", **filters).data]
        while cursor := pages[-1]["next_cursor"]:
            pages.append(client.call("search_orders", **filters, cursor=cursor).data)
        expected = [
            order["order_id"]
            for order in records
            if customer in (None, order["customer_id"])
            and status in (None, order["status"])
            and order["placed_on"] >= (day or "")
        ]
        assert [number for page in pages for number in get_order_ids(page)] == sorted(expected, reverse=True)
