"""A suite's own data in the app's store."""

import asyncio
from collections.abc import Callable, Hashable, Iterable
from copy import deepcopy
from typing import Any
from weakref import WeakValueDictionary

from toolcrib.context import CallContext
from toolcrib.errors import ToolError
from toolcrib.injection import ServerValue
from toolcrib.storage.store import ConflictError, Put, Row, Store, get_version, read_one, scan_all
from toolcrib.storage.transactions import AttemptsExhaustedError, update_row

MAX_KEY_BYTES = 250
_MAX_ATTEMPTS = 30
_BACKOFF_SECONDS = 0.005

type Data = dict[str, Any]


class _RecordLocks(WeakValueDictionary[Hashable, asyncio.Lock]):
    """A server's locks of the records that are being updated."""


class Records(ServerValue):
    """JSON objects by key, in the app's store. Declare a parameter of this type to receive it.

    Each suite has its own records. A key is 1 to 250 bytes of UTF-8; any other raises ValueError.
    """

    def __init__(self, store: Store, suite: str, context: CallContext) -> None:
        self._locks = context.resources.get(_RecordLocks)
        self._store = store
        self._partition = f"records-{_encode_key(suite)}"
        self._effects = context.effects

    async def get(self, key: str) -> Data | None:
        """Return the record of `key`, or None if there is none."""
        row = await read_one(self._store, self._partition, _encode_key(key))
        return row.data if row else None

    async def get_many(self, keys: Iterable[str]) -> dict[str, Data]:
        """Return the records of `keys` that exist, by key, in one round trip."""
        rows = await self._store.read(self._partition, [_encode_key(key) for key in keys])
        return {_decode_key(key): row.data for key, row in rows.items()}

    async def all(self, prefix: str = "") -> dict[str, Data]:
        """Return every record whose key starts with `prefix`, by key."""
        rows = await scan_all(self._store, self._partition, prefix.encode().hex())
        return {_decode_key(row.key): row.data for row in rows}

    async def update(self, key: str, change: Callable[[Data], Data]) -> Data:
        """Replace a record atomically.

        Args:
            key: The record's key.
            change: Takes the current record, or `{}` if there is none, and returns the new one. It runs
                again after a concurrent update. To leave the record unchanged, it raises.

        Returns:
            The new record.

        Raises:
            ToolError: UNAVAILABLE, if 30 attempts conflict with updates from other instances.
        """
        row_key = _encode_key(key)

        async def commit(rows: dict[str, Row]) -> Data:
            row = rows.get(row_key)
            data = change(deepcopy(row.data) if row else {})
            self._effects.begin_write()
            try:
                await self._store.commit(self._partition, [Put(row_key, data, get_version(row))])
            except ConflictError:
                self._effects.record_rejected_write()
                raise
            return data

        # This instance's updates are serialized, so only other instances can cause a conflict.
        lock_key = (asyncio.get_running_loop(), self._partition, row_key)
        async with self._locks.setdefault(lock_key, asyncio.Lock()):
            try:
                data = await update_row(
                    lambda: self._store.read(self._partition, [row_key]),
                    commit,
                    max_attempts=_MAX_ATTEMPTS,
                    backoff_seconds=_BACKOFF_SECONDS,
                )
            except AttemptsExhaustedError:
                message = "Too many calls are changing the same record."
                raise ToolError("UNAVAILABLE", message, retry_after_seconds=1, no_effect=True) from None
        assert data is not None
        return data


def _encode_key(key: str) -> str:
    encoded = key.encode()
    if not 0 < len(encoded) <= MAX_KEY_BYTES:
        raise ValueError(f"A record's key must have 1 to {MAX_KEY_BYTES} bytes; got {len(encoded)}.")
    return encoded.hex()


def _decode_key(key: str) -> str:
    return bytes.fromhex(key).decode()
