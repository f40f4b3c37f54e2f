"""A store that fails on demand, in each way that a remote store can."""

import asyncio
from contextlib import suppress

from toolcrib.storage.store import ConflictError, StoreError

FAULTS = {
    "refused": "It fails before it reaches the store.",
    "unacknowledged": "It is applied, and its response is lost.",
    "duplicated": "A proxy sends it twice, and the second response is returned.",
    "reordered": "It fails, then is applied just after the next operation.",
    "delayed": "It fails, then is applied when the test calls `apply_delayed`.",
    "crash before": "It fails, and so does every later operation, as if the process had crashed.",
    "crash after": "It is applied, and then every operation fails.",
}


class FaultyStore:
    """Wraps a store. `operations` lists the methods called since the last `set_faults`."""

    def __init__(self, store):
        self.store = store
        self._delayed = []
        self._reordered = []
        self.set_faults({})

    def set_faults(self, faults):
        """Map the indexes of the next operations, from 0, to a fault or to a function to run first."""
        self._faults = faults
        self._has_crashed = False
        self.operations = []

    async def apply_delayed(self):
        await self._apply(self._reordered)
        await self._apply(self._delayed)

    async def read(self, partition, keys):
        if partition == "switches":  # The kill switch is read at intervals, not once per call.
            return await self.store.read(partition, keys)
        return await self._run_operation("read", partition, keys)

    async def scan(self, *arguments, **options):
        return await self._run_operation("scan", *arguments, **options)

    async def commit(self, *arguments):
        return await self._run_operation("commit", *arguments)

    async def purge(self, *arguments):
        return await self._run_operation("purge", *arguments)

    async def close(self):
        await self.store.close()

    async def _run_operation(self, name, *arguments, **options):
        def send():
            return getattr(self.store, name)(*arguments, **options)

        fault = "refused" if self._has_crashed else self._faults.get(len(self.operations))
        self.operations.append(name)
        if callable(fault):
            await asyncio.to_thread(fault)
            fault = None
        if fault in ("unacknowledged", "duplicated", "crash after"):
            await self._apply([send])
        if fault in (None, "duplicated"):
            try:
                return await send()
            finally:
                await self._apply(self._reordered)
        assert fault in FAULTS
        if fault in ("delayed", "reordered"):
            (self._delayed if fault == "delayed" else self._reordered).append(send)
        self._has_crashed |= fault.startswith("crash")
        raise StoreError(f"An injected fault: {fault}.")

    @staticmethod
    async def _apply(sends):
        while sends:
            with suppress(ConflictError):
                await sends.pop(0)()
