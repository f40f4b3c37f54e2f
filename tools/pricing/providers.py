"""Price providers. A provider responds to `GET {url}/prices/{sku}` with a `Quote`, or 404."""

import os
from datetime import UTC, datetime
from decimal import Decimal
from functools import cache
from typing import Annotated

from pydantic import AwareDatetime, BaseModel, Field

from toolcrib import ApiKey, HttpClient

Sku = Annotated[
    str, Field(pattern=r"^[A-Z0-9][A-Z0-9-]{2,31}$", description="Product code, such as DRL-18V.")
]


class Quote(BaseModel):
    sku: Sku
    amount: Decimal = Field(gt=0)
    currency: str = Field(pattern=r"^[A-Z]{3}$")


class Price(Quote):
    source: str
    as_of: AwareDatetime = Field(description="When the source gave this price.")


async def get_primary_client() -> HttpClient | None:
    return _get_client("primary")


async def get_secondary_client() -> HttpClient | None:
    return _get_client("secondary")


async def fetch_price(provider: HttpClient, sku: str) -> Price:
    quote = await provider.fetch(Quote, "/prices/{sku}", path={"sku": sku})
    return Price(**dict(quote), source=provider.name, as_of=datetime.now(UTC).replace(microsecond=0))


@cache  # One client for all calls, since it holds the breaker.
def _get_client(role: str) -> HttpClient | None:
    setting = f"PRICING_{role.upper()}"
    if not (url := os.environ.get(f"{setting}_URL")):
        return None
    key = ApiKey(f"{setting}_KEY") if os.environ.get(f"{setting}_KEY") else None
    return HttpClient(url, name=f"the {role} price provider", credential=key, timeout=2)
