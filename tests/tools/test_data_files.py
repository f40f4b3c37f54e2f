"""The orders file and prices.json: a value is read, or the error names the file, the record and the cause."""

import csv
import json
import random

import pytest

from tests.tools.tasks import finish_task
from toolcrib.testing import Client
from tools import orders, pricing
from tools.pricing import price_list, providers

ORDER = {
    "order_id": "CMD-000002",
    "customer_id": "CUS-0001",
    "status": "delivered",
    "placed_on": "2026-11-02",
    "total": "154.40",
    "currency": "EUR",
    "refunded": "154.40",
    "carrier": "Parcel",
    "tracking_number": "P1",
    "delivery_date": "2026-11-05",
    "lines": [{"sku": "DRL-18V", "name": "Drill", "quantity": 1, "unit_price": "154.40"}],
}
PRICES = {
    "as_of": "2027-01-01T00:00:00Z",
    "prices": [
        {"sku": "BIT-032", "amount": "24.50", "currency": "EUR"},
        {"sku": "DRL-18V", "amount": "129.90", "currency": "EUR"},
    ],
}


@pytest.fixture
def serve_orders(tmp_path, monkeypatch):
    def serve_text(text, encoding="utf-8-sig"):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}-orders.json"  # Each path is read only once.
        path.write_text(text, encoding=encoding)
        monkeypatch.setenv("ORDERS_FILE", str(path))
        return Client(orders.suite, roles=["orders.write"])

    return serve_text


@pytest.fixture
def get_price(tmp_path, monkeypatch):
    def call_with_edit(old, new):
        (tmp_path / "prices.json").write_text(json.dumps(PRICES).replace(old, new), encoding="utf-8-sig")
        monkeypatch.setattr(price_list, "PRICES_PATH", tmp_path / "prices.json")
        client = Client(
            pricing.suite,
            overrides={providers.get_primary_client: None, providers.get_secondary_client: None},
        )
        return client.call("get_price", sku="DRL-18V")

    return call_with_edit


def edit_second_order(old, new):
    assert old in json.dumps(ORDER)
    return f"[{json.dumps(ORDER | {'order_id': 'CMD-000001'})},\n{json.dumps(ORDER).replace(old, new)}]"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"refunded"', '"Refunded"'),
        ('"154.40"', "154.40"),
        ('"154.40"', '" 154.40 "'),
        ("delivered", "Delivered "),
        ("CMD", "cmd"),
        ("EUR", "eur"),
        ("2026-11-02", "2026-11-02T00:00:00"),
    ],
)
def test_another_spelling_reads_as_the_clean_file_does(serve_orders, old, new):
    assert json.loads(serve_orders(edit_second_order(old, new)).read("orders://CMD-000002")) == ORDER


def test_keys_are_read_in_any_case_and_with_any_separator(serve_orders):
    generator = random.Random(1)

    def respell_keys(record):
        return {
            "".join(generator.choice([letter, letter.upper()]) for letter in key).replace(
                "_", generator.choice(["", " ", "-", "_"])
            ): value
            for key, value in record.items()
        }

    for _ in range(10):
        record = respell_keys(ORDER | {"lines": [respell_keys(ORDER["lines"][0])]})
        assert json.loads(serve_orders(json.dumps([record])).read("orders://CMD-000002")) == ORDER


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"refunded"', '"refunded_amount"', "'refunded_amount' is unknown"),
        ('"carrier"', '"refunded": "0", "carrier"', "'refunded' appears twice"),
        ('"carrier"', '"REFUNDED": "0", "carrier"', "'refunded' appears twice"),
        ('"refunded": "154.40"', '"refunded": "-154.40"', "refunded is negative"),
        ('"refunded": "154.40"', '"refunded": null', "At refunded, write a number"),
        ('"total": "154.40"', '"total": "154,40"', "At total, write a number"),
        ('"total": "154.40"', '"total": NaN', "At total, input should be a finite number"),
        ("2026-11-02", "02/11/2026", "At placed_on, write the date as YYYY-MM-DD"),
        ('"2026-11-02"', "0", "At placed_on, write the date as YYYY-MM-DD"),
        ("2026-11-05", "5 Nov 2026", "At delivery_date, write the date as YYYY-MM-DD"),
        ('"quantity": 1, ', "", "At lines (item 1).quantity, add this key"),
        ("CMD-000002", "cmd-000001", "CMD-000001 is listed more than once, first as order 1"),
    ],
)
def test_an_invalid_order_names_the_file_the_record_and_the_cause(serve_orders, old, new, cause):
    error = serve_orders(edit_second_order(old, new)).call("search_orders").error
    assert error["error"] == "MISCONFIGURED"
    assert "orders.json, order 2" in error["message"]
    assert cause in error["message"]


@pytest.mark.parametrize(
    ("text", "encoding", "cause"),
    [
        ("[]", "utf-16", "is not UTF-8"),
        ("[\n{},]", "utf-8", "line 2"),
        ("", "utf-8", "is not valid JSON"),
        ('{"orders": []}', "utf-8", "must hold a list of orders"),
        ("[null]", "utf-8", "order 1: write an object"),
        pytest.param(f"[{'9' * 5000}]", "utf-8", "too large", id="long-number"),
    ],
)
def test_an_unreadable_orders_file_is_named_and_blocks_no_write(serve_orders, text, encoding, cause):
    client = serve_orders(text, encoding)
    error = client.call("cancel_order", order_id="CMD-000002").error
    assert error["error"] == "MISCONFIGURED"
    assert "orders.json" in error["message"]
    assert cause in error["message"]
    serve_orders(edit_second_order("delivered", "pending"))
    assert client.call("cancel_order", order_id="CMD-000002").data["status"] == "cancelled"


def test_a_missing_orders_file_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("ORDERS_FILE", str(tmp_path / "absent.json"))
    assert "absent.json cannot be read" in Client(orders.suite).call("search_orders").error["message"]


def test_a_formula_in_an_export_stays_text(serve_orders):
    client = serve_orders(json.dumps([ORDER | {"currency": "=1+1"}]))
    (row,) = csv.DictReader(finish_task(client, client.call("export_orders")).data["csv"].splitlines())
    assert row["currency"] == "'=1+1"


@pytest.mark.parametrize(("old", "new"), [("amount", "Amount"), ("DRL", "drl"), ('"129.90"', "129.90")])
def test_the_users_prices_are_read_and_are_no_sample(get_price, old, new):
    result = get_price(old, new)
    assert result.data["amount"] == "129.90"
    assert "sample" not in result.text


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("BIT-032", "drl-18v", "prices.json, price 2: DRL-18V is listed more than once, first as price 1"),
        ("129.90", "129,90", "prices.json, price 2 ('DRL-18V'): At amount, write a number"),
        ('"129.90"', '"129.90", "amount": "1"', "price 2 ('DRL-18V'): the key 'amount' appears twice"),
        ("2027-01-01T00:00:00Z", "02/11/2026", "prices.json: At as_of, write the date as YYYY-MM-DD"),
        ("2027-01-01T00:00:00Z", "20270101", "prices.json: At as_of, write the date as YYYY-MM-DD"),
        ("T00:00:00Z", "", "prices.json: At as_of, add a time zone"),
    ],
)
def test_an_invalid_price_list_names_the_file_the_record_and_the_cause(get_price, old, new, message):
    error = get_price(old, new).error
    assert error["error"] == "MISCONFIGURED"
    assert message in error["message"]
