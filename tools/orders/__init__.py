"""Customer orders: an example suite, written to be copied."""

import csv
import io
from datetime import date
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from toolcrib import Approval, Attempt, Caller, Message, Outcome, Progress, ReadFirst, Suite, ToolError
from tools.data_files import SAMPLE_TEXT
from tools.orders import rules
from tools.orders.models import (
    CustomerId,
    Money,
    Order,
    OrderExport,
    OrderFilter,
    OrderId,
    OrderPage,
    OrderStatus,
    OrderSummary,
    Reason,
    Refund,
    RefundResult,
    Status,
)
from tools.orders.repository import Change, Orders, get_read_notice, get_write_notice, is_sample

suite = Suite("orders")

MAX_EXPORT_ROWS = 1000  # Well below max_result_bytes.
EXPORT_PAGE_SIZE = 100
RETURNS_POLICY_PATH = Path(__file__).with_name("returns_policy.md")

# The cursor is the last order number of a page, so new orders cannot shift the pages after it.
Cursor = Annotated[str, Field(pattern=r"^CMD-\d{6}$", description="next_cursor from the previous page.")]


async def find_order(order_id: str, orders: Orders) -> Order:
    order = await orders.get(order_id)
    if order is None:
        message = f"There is no order {order_id}."
        if notice := get_read_notice(orders):
            message = f"{message} {notice}"
        raise ToolError("NOT_FOUND", message, hint="Look it up with search_orders.")
    return order


@suite.tool(effect="read")
async def get_order_status(order_id: OrderId, orders: Orders) -> OrderStatus:
    """Return the shipping status of one customer order. Without its number, use search_orders."""
    # Only the fields of the return type are serialized, so `lines` is omitted.
    return await find_order(order_id, orders)


@suite.tool(effect="read")
async def search_orders(
    orders: Orders,
    customer_id: CustomerId | None = None,
    status: Status | None = None,
    placed_from: date | None = None,
    placed_to: date | None = None,
    limit: Annotated[int, Field(ge=1, le=50)] = 10,
    cursor: Cursor | None = None,
) -> OrderPage:
    """Find orders by customer, status or date, highest order number first. All given filters must match.

    Args:
        status: Only orders in this state.
        placed_from: Only orders placed on or after this day.
        placed_to: Only orders placed on or before this day.
        limit: Orders per page.
    """
    if placed_from and placed_to and placed_from > placed_to:
        raise ToolError("INVALID_ARGUMENT", "placed_from is after placed_to.", hint="Swap the two dates.")
    order_filter = OrderFilter(customer_id, status, placed_from, placed_to)
    # One extra order shows whether another page exists.
    matches = await orders.search(order_filter, below=cursor, limit=limit + 1)
    page = matches[:limit]
    next_cursor = page[-1].order_id if len(matches) > limit else None
    return OrderPage(orders=[*page], next_cursor=next_cursor, notice=get_read_notice(orders))


def escape_formula(cell: object) -> object:
    """Prefix text that a spreadsheet would evaluate with an apostrophe."""
    if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{cell}"
    return cell


@suite.tool(effect="read", background=True)
async def export_orders(
    orders: Orders,
    progress: Progress,
    customer_id: CustomerId | None = None,
    status: Status | None = None,
    cursor: Cursor | None = None,
) -> OrderExport:
    """Export up to 1,000 orders as CSV, highest order number first. For a few orders, use search_orders.

    Args:
        status: Only orders in this state.
    """
    matches: list[Order] = []
    while len(matches) <= MAX_EXPORT_ROWS:
        page = await orders.search(OrderFilter(customer_id, status), below=cursor, limit=EXPORT_PAGE_SIZE)
        matches += page
        progress.report(min(len(matches), MAX_EXPORT_ROWS), message="orders read")
        if len(page) < EXPORT_PAGE_SIZE:
            break
        cursor = page[-1].order_id
    exported = matches[:MAX_EXPORT_ROWS]
    text = io.StringIO()
    columns = list(OrderSummary.model_fields)
    rows = [[escape_formula(getattr(order, column)) for column in columns] for order in exported]
    csv.writer(text, lineterminator="\n").writerows([columns, *rows])
    next_cursor = exported[-1].order_id if len(matches) > MAX_EXPORT_ROWS else None
    return OrderExport(
        rows=len(exported), csv=text.getvalue(), next_cursor=next_cursor, notice=get_read_notice(orders)
    )


def add_write_notice(order: Order, orders: Orders) -> Order:
    return order.model_copy(update={"notice": get_write_notice(orders) or order.notice})


async def reconcile_cancellation(order_id: str, attempt: Attempt, orders: Orders) -> Outcome:
    if await orders.has_change(order_id, attempt.id):
        return Outcome.done(add_write_notice(await find_order(order_id, orders), orders))
    return Outcome.not_done()


@suite.tool(
    effect="write", same_action=["order_id"], roles=["orders.write"], reconcile=reconcile_cancellation
)
async def cancel_order(
    order_id: OrderId, caller: Caller, attempt: Attempt, orders: Orders, reason: Reason = ""
) -> OrderStatus:
    """Cancel one order that has not shipped yet. This cannot be undone."""
    await find_order(order_id, orders)
    cancelled = await orders.cancel(order_id, Change(attempt.id, caller.id, reason))
    return add_write_notice(cancelled, orders)


async def check_refundable(order_id: str, amount: Money, orders: Orders) -> None:
    rules.require_refundable(await find_order(order_id, orders), amount)


async def reconcile_refund(order_id: str, amount: Money, attempt: Attempt, orders: Orders) -> Outcome:
    if await orders.has_change(order_id, attempt.id):
        refund = Refund.from_order(await find_order(order_id, orders), attempt.id, amount)
        return Outcome.done(RefundResult.from_refund(refund, get_write_notice(orders)))
    return Outcome.not_done()


@suite.tool(
    effect="write",
    same_action=["order_id", "amount"],  # Not the reason: a model rewords it when it retries.
    roles=["orders.write"],
    read_first=ReadFirst(get_order_status, within=900),
    checks=[check_refundable],
    approval=Approval(role="orders.approve"),
    reconcile=reconcile_refund,
    timeout=10,
)
async def refund_order(
    order_id: OrderId, amount: Money, reason: Reason, caller: Caller, attempt: Attempt, orders: Orders
) -> RefundResult:
    """Refund part or all of one delivered order. Call get_order_status first. A person must approve it."""
    refund = await orders.refund(order_id, amount, Change(attempt.id, caller.id, reason))
    return RefundResult.from_refund(refund, get_write_notice(orders))


@suite.resource("orders://{order_id}", title="Order")
async def order(order_id: OrderId, orders: Orders) -> Order:
    """One order in full, with its lines."""
    return await find_order(order_id, orders)


@suite.resource("policies://returns", title="Returns policy", mime_type="text/markdown")
def returns_policy() -> str:
    """When an order can be cancelled, returned or refunded."""
    return RETURNS_POLICY_PATH.read_text(encoding="utf-8-sig")


@suite.prompt(title="Answer a question about an order")
async def order_support(order_id: OrderId, tone: Literal["friendly", "formal"] = "friendly") -> list[Message]:
    """Draft a reply to a customer who asks about an order.

    Args:
        tone: The voice of the reply.
    """
    return [
        Message("user", f"A customer asks about order {order_id}. Draft a short, {tone} reply."),
        Message(
            "assistant",
            "I will check it with get_order_status, and read policies://returns before I promise anything.",
        ),
    ]


def find_sample_data(orders: Orders) -> list[str]:
    """Return a finding for `toolcrib doctor` for each use of sample data."""
    findings = []
    if is_sample(orders):
        findings.append(
            "The tools answer from sample_orders.json, and refunds move no money. "
            "Return your own OrderRepository from open_orders, or set ORDERS_FILE."
        )
    if SAMPLE_TEXT in returns_policy():
        findings.append("policies://returns is sample text. Put your own policy in returns_policy.md.")
    return findings
