"""A JSON file of orders, read once and indexed, so that a search does not scan every order."""

import asyncio
import heapq
import threading
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import date
from pathlib import Path
from typing import Annotated, Self

from pydantic import model_validator

from tools.data_files import (
    ISO_DATE,
    LOWER_CASE,
    UPPER_CASE,
    FileRecord,
    build_configuration_error,
    parse_record,
    read_json,
)
from tools.orders.models import CustomerId, Line, Order, OrderFilter, OrderId, Status

SAMPLE_PATH = Path(__file__).with_name("sample_orders.json")
SAMPLE_NOTICE = "This is sample data, not real orders."


class _LineRecord(FileRecord, Line):
    pass


class _OrderRecord(FileRecord, Order):
    order_id: Annotated[OrderId, UPPER_CASE]
    customer_id: Annotated[CustomerId, UPPER_CASE]
    status: Annotated[Status, LOWER_CASE]
    placed_on: Annotated[date, ISO_DATE]
    currency: Annotated[str, UPPER_CASE]
    delivery_date: Annotated[date, ISO_DATE] | None = None
    lines: list[_LineRecord]  # type: ignore[assignment]

    @model_validator(mode="after")
    def _check_refunded(self) -> Self:
        # Ledgers write refunds as negative amounts, which would allow refunding more than was paid.
        if self.refunded < 0:
            raise ValueError("refunded is negative; write the sum of the refunds without a minus sign")
        return self


class OrderFile:
    """The orders of one file, indexed by customer, status and date."""

    def __init__(self, path: Path) -> None:
        self.is_sample = path.resolve() == SAMPLE_PATH.resolve()
        self.by_id = _read_orders(path, SAMPLE_NOTICE if self.is_sample else None)
        # Each list contains order ids in ascending order.
        self._by_customer: dict[str, list[str]] = defaultdict(list)
        self._by_status: dict[str | None, list[str]] = defaultdict(list)
        self._by_status_and_day: dict[str | None, dict[date, list[str]]] = defaultdict(dict)
        for order_id in sorted(self.by_id):
            order = self.by_id[order_id]
            self._by_customer[order.customer_id].append(order_id)
            for status in (order.status, None):  # None matches any status, as in a filter.
                self._by_status[status].append(order_id)
                self._by_status_and_day[status].setdefault(order.placed_on, []).append(order_id)

    def iter_matching_ids(self, filters: Iterable[OrderFilter], below: str | None) -> Iterator[str]:
        """Yield the matching ids less than `below`, in descending order. `filters` must not overlap."""
        runs = [
            _iter_descending(ids, below)
            for order_filter in filters
            for ids in self._select_id_lists(order_filter)
        ]
        return heapq.merge(*runs, reverse=True)

    def _select_id_lists(self, order_filter: OrderFilter) -> list[list[str]]:
        if order_filter.customer_id:
            customer_order_ids = self._by_customer.get(order_filter.customer_id, [])
            return [
                [order_id for order_id in customer_order_ids if order_filter.matches(self.by_id[order_id])]
            ]
        if order_filter.placed_from or order_filter.placed_to:
            return [
                ids
                for day, ids in self._by_status_and_day[order_filter.status].items()
                if order_filter.includes_date(day)
            ]
        return [self._by_status[order_filter.status]]


_files_by_path: dict[str | Path, OrderFile] = {}
_load_lock = threading.Lock()


async def open_order_file(path: str | Path) -> OrderFile:
    """Loading a large file takes seconds, so it runs in a thread instead of blocking the event loop."""
    return _files_by_path.get(path) or await asyncio.to_thread(_load_once, path)


def _load_once(path: str | Path) -> OrderFile:
    with _load_lock:
        if path not in _files_by_path:
            _files_by_path[path] = OrderFile(Path(path))
        return _files_by_path[path]


def _read_orders(path: Path, notice: str | None) -> dict[str, Order]:
    records = read_json(path)
    if not isinstance(records, list):
        raise build_configuration_error(f"{path.name} must hold a list of orders, in [brackets].")
    by_id: dict[str, Order] = {}
    # One order at a time, because no other thread runs while pydantic validates.
    for index, record in enumerate(records):
        records[index] = None  # Frees each parsed record, so that the file is not held in memory twice.
        location = f"{path.name}, order {index + 1}"
        order = parse_record(_OrderRecord, record, location, id_key="order_id")
        if order.order_id in by_id:
            first_number = list(by_id).index(order.order_id) + 1
            message = f"{location}: {order.order_id} is listed more than once, first as order {first_number}."
            raise build_configuration_error(message)
        if notice:
            order.notice = notice
        by_id[order.order_id] = order
    return by_id


def _iter_descending(ids: list[str], below: str | None) -> Iterator[str]:
    end = bisect_left(ids, below) if below else len(ids)
    return (ids[index] for index in reversed(range(end)))
