"""The calls that are measured, and their expected results."""

from benchmarks import shop
from benchmarks.calls import SERIAL, Call

SMALL_READ = Call(
    tool="get_order_status",
    arguments={"order_id": f"CMD-1{SERIAL}"},
    expected={"order_id": f"CMD-1{SERIAL}", "status": "shipped"},
)
PAGE_READ = Call(
    tool="search_orders",
    arguments={
        "customer_id": f"CUS-{SERIAL}",
        "where": {"statuses": ["shipped"], "placed_after": "2026-01-01", "minimum_total": "10.00"},
    },
    expected={
        "customer_id": f"CUS-{SERIAL}",
        "orders": [
            {
                "order_id": f"CMD-{number:06}",
                "status": "shipped",
                "placed_on": "2026-03-02",
                "total": "42.90",
                "lines": [{"sku": "MUG-001", "quantity": 2}, {"sku": "TEA-204", "quantity": 1}],
            }
            for number in range(20)
        ],
    },
)
LARGE_READ = Call(
    tool="export_orders",
    arguments={"customer_id": f"CUS-{SERIAL}"},
    expected={
        "customer_id": f"CUS-{SERIAL}",
        "orders": [order.model_dump(mode="json") for order in shop.build_order_history()],
    },
)
FIRST_READ = Call(
    tool="get_order_status",
    arguments={"order_id": "CMD-123456"},
    expected={"order_id": "CMD-123456", "status": "shipped"},
)
"""A call that the shipped app also serves."""
