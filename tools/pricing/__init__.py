"""Prices from providers that may fail: an example of retries, breakers, a cache and fallbacks."""

from typing import Annotated

from toolcrib import Cache, HttpClient, Injected, LastGood, RateLimit, Suite, ToolError
from tools.pricing import providers
from tools.pricing.price_list import load_price_list
from tools.pricing.providers import Price, Sku

suite = Suite("pricing")

Primary = Annotated[HttpClient | None, Injected(providers.get_primary_client)]
Secondary = Annotated[HttpClient | None, Injected(providers.get_secondary_client)]


# A result that comes from this fallback names it.
async def secondary_provider(sku: str, secondary: Secondary) -> Price:
    if secondary is None:
        raise ToolError("UNAVAILABLE", "There is no secondary provider.")
    return await providers.fetch_price(secondary, sku)


def is_requested_product(result: Price, sku: str) -> bool:
    """The price must be that of the product that was asked for."""
    return result.sku == sku


@suite.tool(
    effect="read",
    timeout=10,
    # Prices are the same for everyone, so callers may share them.
    cache=Cache(30, shared=True, invalidated_by="suite"),
    fallbacks=[secondary_provider, LastGood(24 * 3600, shared=True, invalidated_by="suite")],
    result_checks=[is_requested_product],
    rate_limit=RateLimit(6000, per=60),
)
async def get_price(sku: Sku, primary: Primary, secondary: Secondary) -> Price:
    """Return the unit price of one product. Check `source` and `as_of` before you quote it."""
    if provider := primary or secondary:
        return await providers.fetch_price(provider, sku)
    return load_price_list().get_price(sku)


def find_sample_data(primary: Primary, secondary: Secondary) -> list[str]:
    """Return a finding for `toolcrib doctor` for each use of sample data."""
    if primary or secondary or not load_price_list().is_sample:
        return []
    return [
        "get_price answers with sample prices. Set PRICING_PRIMARY_URL, or put your own prices in "
        'prices.json and remove its "sample" key.'
    ]
