"""The order types. Their names and descriptions are published to the model."""

from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

OrderId = Annotated[str, Field(pattern=r"^CMD-\d{6}$", description="Order number, format CMD-123456.")]
CustomerId = Annotated[str, Field(pattern=r"^CUS-\d{4}$", description="Customer number, format CUS-1234.")]
Money = Annotated[Decimal, Field(gt=0, decimal_places=2, description="An amount in the order's currency.")]
Reason = Annotated[str, Field(max_length=500, description="Why, in one sentence, for the order's record.")]
Status = Literal["pending", "shipped", "delivered", "cancelled"]
Notice = Annotated[
    str | None,
    Field(exclude_if=lambda notice: notice is None, description="A limit of this result. Tell the user."),
]


class Line(BaseModel):
    sku: str
    name: str
    quantity: int
    unit_price: Decimal


class OrderSummary(BaseModel):
    order_id: OrderId
    customer_id: CustomerId
    status: Status
    placed_on: date
    total: Decimal = Field(description="What the customer paid.")
    currency: str


class OrderStatus(OrderSummary):
    refunded: Decimal = Field(Decimal("0.00"), description="The sum of all refunds so far.")
    carrier: str | None = None
    tracking_number: str | None = None
    delivery_date: date | None = Field(None, description="Expected if shipped, actual if delivered.")
    notice: Notice = None


class Order(OrderStatus):
    lines: list[Line]


@dataclass(frozen=True)
class OrderFilter:
    customer_id: str | None = None
    status: Status | None = None
    placed_from: date | None = None
    placed_to: date | None = None

    def matches(self, order: Order) -> bool:
        return (
            self.customer_id in (None, order.customer_id)
            and self.status in (None, order.status)
            and self.includes_date(order.placed_on)
        )

    def includes_date(self, day: date) -> bool:
        return (self.placed_from or date.min) <= day <= (self.placed_to or date.max)


class OrderPage(BaseModel):
    orders: list[OrderSummary]
    next_cursor: str | None = Field(description="Pass it as cursor for the next page. Null on the last page.")
    notice: Notice = None


class OrderExport(BaseModel):
    rows: int
    csv: str = Field(description="A header, then one line for each order.")
    next_cursor: str | None = Field(description="Pass it as cursor to export the rest. Null if that was all.")
    notice: Notice = None


class Refund(BaseModel):
    refund_id: str
    order_id: OrderId
    amount: Decimal
    currency: str
    remaining: Decimal = Field(description="What could still be refunded after this refund.")

    @classmethod
    def from_order(cls, refunded_order: Order, refund_id: str, amount: Decimal) -> Refund:
        return cls(
            refund_id=refund_id,
            order_id=refunded_order.order_id,
            amount=amount,
            currency=refunded_order.currency,
            remaining=refunded_order.total - refunded_order.refunded,
        )


class RefundResult(Refund):
    # `notice` is an extra field, absent from the output schema: pending approvals hold a digest of that
    # schema, so declaring it would void them. Refund itself must drop a back end's unknown fields.
    model_config = ConfigDict(extra="allow")

    @classmethod
    def from_refund(cls, refund: Refund, notice: str | None) -> RefundResult:
        fields = {name: getattr(refund, name) for name in Refund.model_fields}
        if notice:
            fields["notice"] = notice
        return cls(**fields)
