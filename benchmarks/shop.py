"""The 20 tools that every server is given: plain typed functions that import no server.

They do no I/O, so that a server's own cost is all that is measured. They are async, because a plain
function would cost each server a hop to a thread.
"""

from collections.abc import Callable
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from functools import cache
from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, Field

OrderId = Annotated[str, Field(pattern=r"^CMD-\d{6}$", description="Order number, format CMD-123456.")]
CustomerId = Annotated[str, Field(pattern=r"^CUS-\d{5}$", description="Customer number, format CUS-12345.")]
Sku = Annotated[str, Field(min_length=3, max_length=32, description="Stock keeping unit.")]
Limit = Annotated[int, Field(ge=1, le=100, description="The most results to return.")]
Money = Annotated[Decimal, Field(ge=0, description="An amount in the order's currency.")]
Status = Literal["pending", "shipped", "delivered", "cancelled"]
Currency = Literal["EUR", "USD", "GBP"]

TODAY = date(2026, 3, 2)
NOW = datetime(2026, 3, 2, 9, 30, tzinfo=UTC)


class Address(BaseModel):
    street: str
    city: str
    postcode: str
    country: str = Field(pattern=r"^[A-Z]{2}$", description="ISO 3166 code.")


class Line(BaseModel):
    sku: Sku
    quantity: int = Field(ge=1)


class OrderStatus(BaseModel):
    order_id: str
    status: Status
    carrier: str | None
    expected_on: date


class Order(BaseModel):
    order_id: str
    status: Status
    placed_on: date
    total: Decimal
    lines: list[Line]


class OrderFilter(BaseModel):
    statuses: list[Status]
    placed_after: date | None = None
    minimum_total: Money | None = None


class OrderPage(BaseModel):
    customer_id: str
    orders: list[Order]
    next_cursor: str | None = None


class Customer(BaseModel):
    customer_id: str
    name: str
    email: str
    address: Address


class Product(BaseModel):
    sku: str
    title: str
    price: Decimal
    tags: list[str]


class Stock(BaseModel):
    sku: str
    warehouse: str
    available: int


class Price(BaseModel):
    amount: Decimal
    currency: Currency


class Event(BaseModel):
    at: datetime
    description: str


class CheckResult(BaseModel):
    accepted: bool
    reason: str | None = None


ADDRESS = Address(street="12 rue Mercière", city="Lyon", postcode="69002", country="FR")
LINES = [Line(sku="MUG-001", quantity=2), Line(sku="TEA-204", quantity=1)]
PRODUCT = Product(sku="MUG-001", title="Stoneware mug", price=Decimal("14.50"), tags=["kitchen"])
CUSTOMER = Customer(customer_id="CUS-00001", name="Sample Ltd", email="buyer@example.com", address=ADDRESS)
ORDERS = [
    Order(order_id=f"CMD-{number:06}", status="shipped", placed_on=TODAY, total=Decimal("42.90"), lines=LINES)
    for number in range(20)
]


@cache
def build_order_history() -> list[Order]:
    """50 kB of JSON, with no two rows alike. It is built on first use, to keep it out of start-up."""
    return [
        Order(
            order_id=f"CMD-{200_000 + 37 * number}",
            status=get_args(Status)[number % 4],
            placed_on=TODAY - timedelta(days=number),
            total=Decimal(995 + 113 * number) / 100,
            lines=[Line(sku=f"{kind}-{number:03}", quantity=1 + number % 7) for kind in ("MUG", "TEA")],
        )
        for number in range(318)
    ]


async def get_order_status(order_id: OrderId) -> OrderStatus:
    """Return the shipping status of one customer order."""
    return OrderStatus(order_id=order_id, status="shipped", carrier="DHL", expected_on=TODAY)


async def search_orders(customer_id: CustomerId, where: OrderFilter, limit: Limit = 20) -> OrderPage:
    """Find a customer's orders, newest first."""
    found = [order for order in ORDERS if order.status in where.statuses]
    return OrderPage(customer_id=customer_id, orders=found[:limit])


async def get_order(order_id: OrderId, with_lines: bool = True) -> Order:
    """Return one order in full."""
    return ORDERS[0].model_copy(update={"order_id": order_id, "lines": LINES if with_lines else []})


async def track_parcel(order_id: OrderId, since: datetime | None = None) -> list[Event]:
    """List the carrier's scans of an order's parcel."""
    return [Event(at=since or NOW, description=f"{order_id} left the depot")]


async def get_customer(customer_id: CustomerId) -> Customer:
    """Return one customer's contact details."""
    return CUSTOMER.model_copy(update={"customer_id": customer_id})


async def find_customers(query: Annotated[str, Field(min_length=2)], limit: Limit = 10) -> list[Customer]:
    """Find customers by part of their name."""
    return [CUSTOMER][:limit] if query in CUSTOMER.name else []


async def check_address(address: Address) -> CheckResult:
    """Say whether parcels can be delivered to an address."""
    return CheckResult(accepted=address.country == "FR")


async def get_product(sku: Sku) -> Product:
    """Return one product from the catalogue."""
    return PRODUCT.model_copy(update={"sku": sku})


async def search_products(query: str, tags: list[str] | None = None, limit: Limit = 10) -> list[Product]:
    """Search the catalogue by words and tags."""
    return [PRODUCT][:limit] if query in PRODUCT.title or tags == PRODUCT.tags else []


async def get_stock(sku: Sku, warehouse: Literal["lyon", "leeds", "reno"] = "lyon") -> Stock:
    """Return how many units of a product one warehouse holds."""
    return Stock(sku=sku, warehouse=warehouse, available=12)


async def export_orders(customer_id: CustomerId) -> OrderPage:
    """Return every order of one customer."""
    return OrderPage(customer_id=customer_id, orders=build_order_history())


async def quote_basket(lines: Annotated[list[Line], Field(min_length=1)], currency: Currency) -> Price:
    """Price a basket before tax and shipping."""
    return Price(amount=PRODUCT.price * sum(line.quantity for line in lines), currency=currency)


async def quote_shipping(to: Address, weight_kg: Annotated[float, Field(gt=0, le=30)]) -> Price:
    """Price the delivery of one parcel."""
    return Price(amount=Decimal(5 if to.country == "FR" and weight_kg < 2 else 12), currency="EUR")


async def estimate_delivery(postcode: str, express: bool = False) -> date:
    """Return the day on which an order placed now would arrive."""
    return TODAY.replace(day=3 if express or postcode == ADDRESS.postcode else 6)


async def convert_currency(amount: Money, source: Currency, target: Currency) -> Price:
    """Convert an amount at today's rate."""
    return Price(amount=amount if source == target else amount * Decimal("1.08"), currency=target)


async def calculate_tax(amount: Money, country: Annotated[str, Field(pattern=r"^[A-Z]{2}$")]) -> Price:
    """Return the sales tax on an amount."""
    return Price(amount=amount / 5 if country == "FR" else Decimal(0), currency="EUR")


async def check_coupon(code: Annotated[str, Field(max_length=20)], basket_total: Money) -> CheckResult:
    """Say whether a coupon applies to a basket."""
    return CheckResult(accepted=code == "SPRING" and basket_total >= 20)


async def check_return(
    order_id: OrderId, lines: list[Line], reason: Literal["damaged", "unwanted"]
) -> CheckResult:
    """Say whether items of an order may be returned."""
    return CheckResult(accepted=bool(lines), reason=f"{order_id}: {reason}")


async def count_orders(start_server: date, end: date, status: Status | None = None) -> int:
    """Count the orders placed between two days."""
    return sum(start_server <= order.placed_on <= end and status in (None, order.status) for order in ORDERS)


async def get_policy(topic: Literal["returns", "shipping", "privacy"], language: str = "en") -> str:
    """Return the text of one shop policy."""
    return f"The {topic} policy ({language})."


TOOLS: list[Callable[..., Any]] = [
    get_order_status,
    search_orders,
    get_order,
    track_parcel,
    get_customer,
    find_customers,
    check_address,
    get_product,
    search_products,
    get_stock,
    export_orders,
    quote_basket,
    quote_shipping,
    estimate_delivery,
    convert_currency,
    calculate_tax,
    check_coupon,
    check_return,
    count_orders,
    get_policy,
]
