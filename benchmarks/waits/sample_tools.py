"""The tools that the benchmarks call. They do no work, so the time is toolcrib's."""

from functools import cache

from pydantic import BaseModel

from toolcrib import Approval, Suite

suite = Suite("sample")


class Entry(BaseModel):
    account: str
    cents: int
    memo: str


@cache
def build_parcels(count: int, last_note: str) -> dict[str, list[dict[str, str]]]:
    rows = [
        {
            "order_id": f"CMD-{number:06}",
            "status": "shipped",
            "customer": "Ana Silva",
            "email": "ana@example.com",
            "tracking": f"https://example.com/track/{number}",
            "note": "Parcel accepted at the service point" if number < count - 1 else last_note,
        }
        for number in range(count)
    ]
    return {"parcels": rows}


@suite.tool(effect="read")
async def echo(text: str) -> str:
    """Return the text."""
    return text


@suite.tool(effect="read", max_result_bytes=1_000_000)
async def list_parcels(count: int, last_note: str) -> dict[str, list[dict[str, str]]]:
    """List parcels."""
    return build_parcels(count, last_note)


@suite.tool(effect="read", max_result_bytes=1_000_000, untrusted=True)
async def list_untrusted_parcels(count: int, last_note: str) -> dict[str, list[dict[str, str]]]:
    """List parcels, with untrusted notes."""
    return build_parcels(count, last_note)


@suite.tool(effect="write")
async def pay(reference: str) -> str:
    """Pay."""
    return reference


@suite.tool(effect="write", approval=Approval(role="sample.approve"))
async def pay_if_approved(reference: str) -> str:
    """Pay, once a person agrees."""
    return reference


@suite.tool(effect="write", background=True)
async def pay_later(reference: str) -> str:
    """Pay in the background."""
    return reference


@suite.tool(effect="write", same_action=["reference", "entries"])
async def book(reference: str, entries: list[Entry]) -> int:
    """Book entries."""
    return len(entries)
