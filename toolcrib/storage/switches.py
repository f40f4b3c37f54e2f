"""The kill switch: which tools an operator has disabled."""

import asyncio
import logging
from collections.abc import Callable
from typing import Any

from toolcrib.concurrency import SingleFlight
from toolcrib.storage.store import Put, Row, Store, StoreError, get_version, read_one
from toolcrib.storage.transactions import update_row

log = logging.getLogger("toolcrib")

REFRESH_SECONDS = 5
_PARTITION = "switches"
_KEY = "disabled"
_MAX_ATTEMPTS = 10


class Switches:
    """One row lists all disabled tools, so an instance needs only one point read every `REFRESH_SECONDS`."""

    def __init__(self, store: Store, clock: Callable[[], float]) -> None:
        self._store = store
        self._clock = clock
        self._reads: SingleFlight[None, None] = SingleFlight()
        self.read_at = float("-inf")
        self.disabled: dict[str, dict[str, Any]] = {}
        """The cached entries, by lower-case tool name: `by`, `at` and `reason`."""
        self.is_unreachable = False

    async def refresh(self) -> None:
        """Update `disabled`. After a failed read, do not wait: an outage must not delay every call."""
        read_task = self._reads.start(None, self._update_cache)
        if not self.is_unreachable:
            done, _ = await asyncio.wait([read_task], timeout=REFRESH_SECONDS)
            self.is_unreachable = self.is_unreachable or not done

    async def read_disabled(self) -> dict[str, dict[str, Any]]:
        """Return the stored entries, bypassing the cache. Raises StoreError."""
        row = await read_one(self._store, _PARTITION, _KEY)
        return row.data if row else {}

    async def disable(self, tool: str, *, by: str, reason: str) -> None:
        await self._set_entry(tool, {"by": by, "at": self._clock(), "reason": reason})

    async def enable(self, tool: str) -> None:
        await self._set_entry(tool, None)

    async def _update_cache(self) -> None:
        started_at = self._clock()
        try:
            self.disabled, self.is_unreachable = await self.read_disabled(), False
            self.read_at = started_at
        except StoreError as error:
            if not self.is_unreachable:
                log.warning("The kill switch cannot be read, so its last known state applies: %s", error)
            self.read_at, self.is_unreachable = self._clock(), True

    async def _set_entry(self, tool: str, entry: dict[str, Any] | None) -> None:
        async def commit(rows: dict[str, Row]) -> None:
            row = rows.get(_KEY)
            entries = (row.data if row else {}) | {tool.lower(): entry}
            data = {name: value for name, value in entries.items() if value}
            await self._store.commit(_PARTITION, [Put(_KEY, data, get_version(row))])

        await update_row(lambda: self._store.read(_PARTITION, [_KEY]), commit, max_attempts=_MAX_ATTEMPTS)
