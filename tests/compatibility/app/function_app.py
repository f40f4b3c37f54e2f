"""The app whose data is in ../release-0.1.0. It must run on that release and on today's.

Each execution appends a line to the file in LEDGER. With BACKEND_FAILS set, a write then raises.
Change only what an upgrade step in the changelog tells users to change, and only under IS_UPGRADED.
"""

import os
from decimal import Decimal
from pathlib import Path

import azure.functions as func

from toolcrib import Approval, Records, Suite, register

IS_UPGRADED = "BEFORE_UPGRADE" not in os.environ
suite = Suite("bank")


def record_execution(entry):
    with Path(os.environ["LEDGER"]).open("a", encoding="utf-8") as ledger:
        print(entry, file=ledger)
    if os.environ.get("BACKEND_FAILS"):
        raise ConnectionError("The response was lost.")
    return entry


def declare_action(*names):
    return {"same_action": names} if IS_UPGRADED else {}


@suite.tool(effect="write", same_action=["invoice", "amount"])
async def pay(invoice: str, amount: Decimal, reason: str = "") -> str:
    """Pay an invoice."""
    return record_execution(f"pay {invoice} {amount}")


@suite.tool(effect="write", **declare_action("invoice"))
async def remind(invoice: str, text: str) -> str:
    """Send a reminder."""
    return record_execution(f"remind {invoice}")


@suite.tool(effect="write", approval=Approval(role="approve"), **declare_action("invoice", "amount"))
async def refund(invoice: str, amount: Decimal, reason: str) -> str:
    """Refund an invoice."""
    return record_execution(f"refund {invoice} {amount}")


@suite.tool(effect="write", background=True, **declare_action("month"))
async def close_month(month: str, note: str) -> str:
    """Close the accounts of a month."""
    return record_execution(f"close {month}")


@suite.tool(effect="write")
async def close_account(account: str) -> str:
    """Close an account."""
    return record_execution(f"close {account}")


@suite.tool(effect="idempotent")
async def set_note(key: str, text: str, records: Records) -> None:
    """Store a note."""
    await records.update(key, lambda note: note | {"text": text})


@suite.tool(effect="read")
async def get_notes(records: Records) -> dict[str, dict[str, str]]:
    """Return every note."""
    return await records.all()


app = func.FunctionApp()
register(app, suite)
