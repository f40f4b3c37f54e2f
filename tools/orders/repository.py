"""The order repository. To serve your own orders, return an `OrderRepository` from `open_orders`."""

import asyncio
import os
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, replace
from decimal import Decimal
from itertools import groupby, islice
from typing import Annotated, Any, Protocol

from toolcrib import Injected, Records
from tools.orders import rules
from tools.orders.models import Order, OrderFilter, Refund
from tools.orders.order_file import SAMPLE_NOTICE, SAMPLE_PATH, OrderFile, open_order_file

LOCAL_WRITE_NOTICE = "The change is recorded only in this app. No money moved and no shipment changed."


@dataclass(frozen=True)
class Change:
    """One write: `id` is the attempt's id, and `by` is the caller's id."""

    id: str
    by: str
    reason: str


class OrderRepository(Protocol):
    async def get(self, order_id: str) -> Order | None: ...

    async def search(self, order_filter: OrderFilter, *, below: str | None, limit: int) -> list[Order]:
        """Return up to `limit` matching orders with ids less than `below`, in descending order."""

    async def cancel(self, order_id: str, change: Change) -> Order:
        """Apply `rules.require_cancellable` and cancel, as one atomic step."""

    async def refund(self, order_id: str, amount: Decimal, change: Change) -> Refund:
        """Apply `rules.require_refundable` and refund, as one atomic step."""

    async def has_change(self, order_id: str, change_id: str) -> bool:
        """Return whether the change was applied. After False, an in-flight request for it must fail."""


async def open_orders(records: Records) -> OrderRepository:
    return FileOrders(await open_order_file(os.environ.get("ORDERS_FILE") or SAMPLE_PATH), records)


Orders = Annotated[OrderRepository, Injected(open_orders)]


def is_sample(orders: OrderRepository) -> bool:
    return isinstance(orders, FileOrders) and orders.file.is_sample


def get_read_notice(orders: OrderRepository) -> str | None:
    return SAMPLE_NOTICE if is_sample(orders) else None


def get_write_notice(orders: OrderRepository) -> str | None:
    """`FileOrders` calls no payment or shipping system, so the results of its writes must say so."""
    if is_sample(orders):
        return f"{SAMPLE_NOTICE} {LOCAL_WRITE_NOTICE}"
    return LOCAL_WRITE_NOTICE if isinstance(orders, FileOrders) else None


@dataclass(frozen=True)
class FileOrders:
    """Orders from a JSON file, with their cancellations and refunds kept in the app's store."""

    file: OrderFile
    records: Records

    async def get(self, order_id: str) -> Order | None:
        if order_id not in self.file.by_id:
            return None
        return self._apply_changes(order_id, await self.records.get(order_id))

    async def search(self, order_filter: OrderFilter, *, below: str | None, limit: int) -> list[Order]:
        if order_filter.status == "cancelled":
            # Any order that is pending in the file may have been cancelled since.
            ids = self.file.iter_matching_ids([order_filter, replace(order_filter, status="pending")], below)
        else:
            ids = self.file.iter_matching_ids([order_filter], below)
        is_sparse = order_filter.status == "cancelled" and order_filter.customer_id is None
        results: list[Order] = []
        async for orders in self._load_by_prefix(ids) if is_sparse else self._load_by_key(ids, limit):
            results += filter(order_filter.matches, orders)
            if len(results) >= limit:
                break
            await asyncio.sleep(0)  # A local store may never suspend, so yield to the event loop.
        return results[:limit]

    async def cancel(self, order_id: str, change: Change) -> Order:
        def add_cancellation(changes: dict[str, Any]) -> dict[str, Any]:
            rules.require_cancellable(self._apply_changes(order_id, changes))
            return changes | {change.id: {"by": change.by, "reason": change.reason, "cancelled": True}}

        return self._apply_changes(order_id, await self.records.update(order_id, add_cancellation))

    async def refund(self, order_id: str, amount: Decimal, change: Change) -> Refund:
        def add_refund(changes: dict[str, Any]) -> dict[str, Any]:
            rules.require_refundable(self._apply_changes(order_id, changes), amount)
            return changes | {change.id: {"by": change.by, "reason": change.reason, "refund": str(amount)}}

        order = self._apply_changes(order_id, await self.records.update(order_id, add_refund))
        return Refund.from_order(order, change.id, amount)

    async def has_change(self, order_id: str, change_id: str) -> bool:
        # Rewriting the record gives it a new version, which a delayed write will not match.
        return change_id in await self.records.update(order_id, lambda changes: changes)

    async def _load_by_key(self, ids: Iterator[str], batch_size: int) -> AsyncIterator[list[Order]]:
        while batch := list(islice(ids, batch_size)):
            changes = await self.records.get_many(batch)
            yield [self._apply_changes(order_id, changes.get(order_id)) for order_id in batch]

    async def _load_by_prefix(self, ids: Iterator[str]) -> AsyncIterator[list[Order]]:
        """Query the store once for each 1,000 order ids, instead of once for each order."""
        for prefix, batch in groupby(ids, key=lambda order_id: order_id[:-3]):
            changes = await self.records.all(prefix)
            yield [self._apply_changes(order_id, changes.get(order_id)) for order_id in batch]

    def _apply_changes(self, order_id: str, changes: dict[str, Any] | None) -> Order:
        order = self.file.by_id[order_id]
        if not changes:
            return order
        refunded = order.refunded + sum(Decimal(change.get("refund", 0)) for change in changes.values())
        cancelled = any("cancelled" in change for change in changes.values())
        return order.model_copy(
            update={"refunded": refunded, "status": "cancelled" if cancelled else order.status}
        )
