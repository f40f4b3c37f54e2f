"""The prices in prices.json, which are used when no provider is configured."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Annotated, Any

from pydantic import AwareDatetime, Field

from toolcrib import ToolError
from tools.data_files import (
    ISO_DATE,
    UPPER_CASE,
    FileRecord,
    build_configuration_error,
    parse_record,
    read_json,
)
from tools.pricing.providers import Price, Quote, Sku

PRICES_PATH = Path(__file__).with_name("prices.json")
FILE_SOURCE = "the price list in prices.json, because no provider is configured"
SAMPLE_SOURCE = "sample data from the shipped price list, not a real price: no provider is configured"


class _PriceFile(FileRecord):
    sample: bool = False
    as_of: Annotated[AwareDatetime, ISO_DATE]
    prices: list[Any]  # Validated one at a time, so that an error can name the SKU.


class _PriceRecord(FileRecord, Quote):
    sku: Annotated[Sku, UPPER_CASE]
    currency: Annotated[str, Field(pattern=r"^[A-Z]{3}$"), UPPER_CASE]


@dataclass(frozen=True)
class PriceList:
    by_sku: dict[str, Price]
    is_sample: bool

    def get_price(self, sku: str) -> Price:
        if sku not in self.by_sku:
            name = "sample price list" if self.is_sample else "price list"
            raise ToolError(
                "NOT_FOUND", f"The {name} has no {sku}.", hint="An order's lines give their SKUs."
            )
        return self.by_sku[sku]


def load_price_list() -> PriceList:
    return _read_price_list(PRICES_PATH)


@cache
def _read_price_list(path: Path) -> PriceList:
    file = parse_record(_PriceFile, read_json(path), path.name)
    source = SAMPLE_SOURCE if file.sample else FILE_SOURCE
    by_sku: dict[str, Price] = {}
    for number, record in enumerate(file.prices, 1):
        location = f"{path.name}, price {number}"
        quote = parse_record(_PriceRecord, record, location, id_key="sku")
        if quote.sku in by_sku:
            first_number = list(by_sku).index(quote.sku) + 1
            message = f"{location}: {quote.sku} is listed more than once, first as price {first_number}."
            raise build_configuration_error(message)
        by_sku[quote.sku] = Price(**dict(quote), source=source, as_of=file.as_of)
    return PriceList(by_sku, file.sample)
