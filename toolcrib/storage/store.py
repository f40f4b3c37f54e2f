"""The storage interface: JSON rows with conditional writes, in transactions within one partition.

It offers only what Azure Tables supports, so that code which works on SQLite also works on Azure.
"""

from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

LATEST_FORMAT = 1
"""The highest supported format version. Reading a row with a later one raises StoreError."""

MAX_ROW_BYTES = 900_000
"""The limit for a row's data and extensions, as compact UTF-8 JSON."""
MAX_COMMIT_BYTES = 2_700_000
"""The limit for all rows of one commit. Azure accepts a request of 4 MiB, and Base64 adds a third."""
MAX_CHANGES = 100
MAX_KEY_LENGTH = 500
"""Keys and partitions contain only ASCII letters, digits, `.`, `_` and `-`. Others raise ValueError."""
MAX_CLOCK_SKEW_SECONDS = 3600

SCAN_PAGE_SIZE = 50

ANY_VERSION = "*"


class StoreError(Exception):
    """The request failed. A failed commit may have been applied, or may still be applied later."""


class ConflictError(Exception):
    """A row was not at the expected version. Nothing was changed."""


class RowTooLargeError(ValueError):
    """A row or a commit exceeds its size limit. Nothing was sent."""


@dataclass(frozen=True, slots=True)
class Row:
    """A row as it was read."""

    key: str
    data: dict[str, Any]
    version: str
    """Changes with every write, and is never reused, even after the row is deleted."""
    expires: float | None = None
    """Unix time from which `purge` may delete the row. Reads still return it: see `get_unexpired_data`."""
    extensions: Mapping[str, Any] = field(default_factory=dict)
    """Stored separately from `data`, because release 0.1.0 fails on an unknown field of `data`."""
    format_version: int = 1
    age: float | None = field(default=None, compare=False)
    """Seconds since the last write, by the store's own clock, if known. Never an overestimate."""


@dataclass(frozen=True, slots=True)
class Put:
    """A change that creates or replaces a row."""

    key: str
    data: Mapping[str, Any]
    version: str | None
    """The expected version: None if the row must not exist, ANY_VERSION for no condition."""
    expires: float | None = None
    extensions: Mapping[str, Any] = field(default_factory=dict)
    format_version: int = 1


@dataclass(frozen=True, slots=True)
class Delete:
    """A change that deletes a row."""

    key: str
    version: str
    """The expected version. The row must exist, even with ANY_VERSION."""


type Change = Put | Delete


class Store(Protocol):
    """A row store. No method retries a write, blocks the event loop, or waits without a timeout.

    Every method raises StoreError if the store fails, and ValueError for an invalid key or partition.
    """

    async def read(self, partition: str, keys: Sequence[str]) -> dict[str, Row]:
        """Return the rows that exist, by key, in one round trip. They need not be a consistent snapshot."""

    async def scan(self, partition: str, prefix: str, *, after: str = "", limit: int = 1000) -> list[Row]:
        """Return the rows whose key starts with `prefix` and sorts after `after`, in key order.

        Only the last page has fewer than `limit` rows.
        """

    async def commit(self, partition: str, changes: Sequence[Change]) -> dict[str, str]:
        """Apply `changes` atomically and durably.

        Returns:
            The new version of each `Put`, by key.

        Raises:
            ConflictError: A row is not at its expected version.
            RowTooLargeError: A row or the commit exceeds its size limit.
        """

    async def purge(self, partition: str, now: float) -> int:
        """Delete the expired rows, except those that change concurrently. Return the deleted count."""

    async def close(self) -> None:
        """Close the connections. A later request opens new ones."""


def get_table_name(environment: Mapping[str, str]) -> str:
    for name, value in environment.items():
        if name.upper() == "TOOLCRIB_TABLE" and value.strip():
            return value.strip()
    return "toolcrib"


def get_unexpired_data(row: Row | None, now: float) -> dict[str, Any]:
    """Return the data of `row`, or `{}` if it is absent or has expired."""
    if row is None or (row.expires is not None and row.expires <= now):
        return {}
    return row.data


def get_version(row: Row | None) -> str | None:
    return None if row is None else row.version


def has_period_ended(now: float, end_at: float, *, is_confirmed: bool) -> bool:
    """Return whether a period that another instance started has ended, allowing for clock skew.

    Args:
        now: The time on this instance's clock.
        end_at: The end of the period, on the clock of the instance that wrote the row.
        is_confirmed: Whether one clock has measured the whole period: usually the store's, as `Row.age`.
            If not, the period is extended by `MAX_CLOCK_SKEW_SECONDS`.
    """
    return now >= end_at + (0 if is_confirmed else MAX_CLOCK_SKEW_SECONDS)


async def read_one(store: Store, partition: str, key: str) -> Row | None:
    return (await store.read(partition, [key])).get(key)


async def iter_rows(
    store: Store, partition: str, prefix: str, *, page_size: int = SCAN_PAGE_SIZE
) -> AsyncIterator[Row]:
    """Yield every row whose key starts with `prefix`, in key order, with one page in memory at a time."""
    last_key = ""
    while True:
        page = await store.scan(partition, prefix, after=last_key, limit=page_size)
        for row in page:
            yield row
        if len(page) < page_size:
            return
        last_key = page[-1].key


async def scan_all(store: Store, partition: str, prefix: str) -> list[Row]:
    return [row async for row in iter_rows(store, partition, prefix, page_size=1000)]
