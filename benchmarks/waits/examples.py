"""The example suites, on more orders and runbooks than they ship with."""

import json
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import date, timedelta
from functools import cache, partial

from benchmarks.waits import Step, Wait, create_temporary_directory
from benchmarks.waits.client import ServerClient, exit_stack, get_shared_client, serve_suite

FIRST_DAY = date(2025, 1, 1)


@cache
def write_orders_file(count: int) -> str:
    """Two years of orders, twenty to a customer. Only the very first was cancelled."""
    rng = random.Random(count)
    orders = [
        {
            "order_id": f"CMD-{number:06}",
            "customer_id": f"CUS-{number * 7919 % (count // 20):04}",
            "status": rng.choice(["pending", "shipped", *["delivered"] * 8]) if number else "cancelled",
            "placed_on": str(FIRST_DAY + timedelta(number * 730 // count)),
            "total": f"{rng.uniform(5, 900):.2f}",
            "currency": "EUR",
            "lines": [{"sku": "DRL-18V", "name": "Cordless drill", "quantity": 1, "unit_price": "129.90"}],
        }
        for number in range(count)
    ]
    path = exit_stack.enter_context(create_temporary_directory()) / "orders.json"
    path.write_text(json.dumps(orders))
    return str(path)


@contextmanager
def prepare_orders(step: Callable[[ServerClient], object], count: int) -> Iterator[Step]:
    yield partial(step, get_shared_client("tools.orders", ORDERS_FILE=write_orders_file(count)))


def search_orders(server: ServerClient, expected: int, **filters: str) -> None:
    assert len(server.call("search_orders", **filters)["orders"]) == expected


def export_orders(server: ServerClient) -> None:
    assert server.wait_for_task(server.call("export_orders", status="delivered")["task_id"])["rows"] == 1000


def read_order_status(server: ServerClient) -> None:
    """Read an order that was not read recently, so that the read is recorded for `refund_order`."""
    order_id = f"CMD-{random.randrange(10_000):06}"
    assert server.call("get_order_status", order_id=order_id)["order_id"] == order_id


@contextmanager
def prepare_runbooks(count: int) -> Iterator[Step]:
    rng = random.Random(count)
    words = ["".join(rng.choices("aeioubcdfglmnprst", k=7)) for _ in range(5000)]
    weights = [1 / rank for rank in range(1, len(words) + 1)]

    def step() -> None:
        query = " ".join(["disk full", *rng.choices(words, weights, k=4)])
        assert "disk-full" in str(server.call("search_runbooks", query=query))

    with create_temporary_directory() as directory:
        for number in range(count):
            text = " ".join(rng.choices(words, weights, k=400))
            (directory / f"{number}.md").write_text(f"# {rng.choice(words)}\n\n{text}")
        (directory / "disk-full.md").write_text("# Disk full\n\nWhen a disk is full, remove old logs.")
        (directory / "operations.toml").write_text('[runbooks]\nfolder = "."')
        with serve_suite("tools.operations", OPERATIONS_FILE=str(directory / "operations.toml")) as server:
            yield step


def build_order_wait(name: str, step: Callable[[ServerClient], object]) -> Wait:
    return Wait(name, 10_000, "orders", partial(prepare_orders, step), 11)


WAITS = [
    build_order_wait(
        "Order search, by customer", partial(search_orders, expected=10, customer_id="CUS-0042")
    ),
    build_order_wait(
        "Order search, the oldest day", partial(search_orders, expected=10, placed_to=str(FIRST_DAY))
    ),
    build_order_wait("Order search, a rare status", partial(search_orders, expected=1, status="cancelled")),
    build_order_wait("Order export of 1,000 rows", export_orders),
    build_order_wait("Order status, recorded for a refund", read_order_status),
    Wait("Runbook search", 100, "runbooks", prepare_runbooks, 21),
]
