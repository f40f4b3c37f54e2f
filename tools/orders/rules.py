"""The business rules. They are checked before a call is approved, and again as the change is made."""

from decimal import Decimal

from toolcrib import ToolError
from tools.orders.models import Order

MAX_REFUND_PER_ORDER = Decimal(500)


def require_cancellable(order: Order) -> None:
    if order.status != "pending":
        raise _build_precondition_error(
            order,
            f"{order.order_id} is {order.status}, and only a pending order can be cancelled.",
            hint="Read policies://returns for what can be done instead.",
        )


def require_refundable(order: Order, amount: Decimal) -> None:
    if order.status != "delivered":
        raise _build_precondition_error(
            order,
            f"{order.order_id} is {order.status}, and only a delivered order can be refunded.",
            hint="A pending order can be cancelled with cancel_order.",
        )
    if amount > (remaining := order.total - order.refunded):
        raise _build_precondition_error(
            order,
            f"Only {remaining} {order.currency} of {order.order_id} is left to refund.",
            hint="Check the amount with the user.",
        )
    # The limit applies to the sum, so that several small refunds cannot exceed it.
    if order.refunded + amount > MAX_REFUND_PER_ORDER:
        raise _build_precondition_error(
            order,
            f"An agent may refund at most {MAX_REFUND_PER_ORDER} {order.currency} of one order.",
            hint="Tell the user that the finance team must make this refund.",
        )


def _build_precondition_error(order: Order, message: str, hint: str) -> ToolError:
    if order.notice:
        message = f"{message} {order.notice}"
    return ToolError("PRECONDITION_FAILED", message, hint=hint)
