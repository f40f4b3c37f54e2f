"""`ReadFirst`: the read leaves a receipt in the store, and the write's precondition requires one."""

import asyncio
import logging
from collections.abc import Iterable, Sequence
from math import inf
from typing import NamedTuple

from cachetools import LRUCache
from msgspec.structs import replace

from toolcrib.content import Result
from toolcrib.context import CallContext, CallNext, Middleware, Scope
from toolcrib.definitions.model import RequiredRead, Tool
from toolcrib.errors import ToolError
from toolcrib.middleware.runtime import Runtime
from toolcrib.middleware.scope import resolve_scope
from toolcrib.schema.canonical import canonicalize
from toolcrib.storage import keys
from toolcrib.storage.store import ANY_VERSION, Change, Put, StoreError, get_unexpired_data
from toolcrib.writes.transaction import Precondition, Transaction

log = logging.getLogger("toolcrib")

_SAVE_TIMEOUT_SECONDS = 2
_MAX_CACHED_RECEIPTS = 10_000


class ReadFirstPrecondition(Precondition):
    def __init__(self, required_read: RequiredRead) -> None:
        self._read = required_read

    async def list_keys(self, transaction: Transaction) -> list[str]:
        return [await self._build_key(transaction)]

    async def check(self, transaction: Transaction) -> Sequence[Change]:
        read, now = self._read, transaction.runtime.clock()
        receipt = get_unexpired_data(transaction.rows.get(await self._build_key(transaction)), now)
        if receipt and now - receipt["at"] <= read.within_seconds:
            return ()
        condition = f" with the same {' and '.join(read.same.values())}" if read.same else ""
        raise ToolError(
            "PRECONDITION_FAILED",
            f"{transaction.tool.name} needs a call to {read.tool_name} "
            f"in the last {read.within_seconds:g} seconds.",
            hint=f"Call {read.tool_name}{condition}, check its answer, then repeat this call.",
            details={"read_first": read.tool_name},
        )

    async def _build_key(self, transaction: Transaction) -> str:
        runtime, context = transaction.runtime, transaction.context
        scope = await resolve_scope(runtime.tools[self._read.tool_name], runtime, context)
        return _build_receipt_key(context, self._read.tool_name, self._read.same.items(), scope)


class _SavedReceipt(NamedTuple):
    read_at: float
    saving: asyncio.Task[None]


def build_receipt_recording(
    tool: Tool, runtime: Runtime, required_reads: Sequence[RequiredRead]
) -> Middleware:
    """Build the stage of a read that `required_reads` name. Other reads never touch the store."""
    argument_sets = {frozenset(read.same.values()) for read in required_reads}
    retention_seconds = max(read.within_seconds for read in required_reads)
    shortest_seconds = min(read.within_seconds for read in required_reads)
    saved: LRUCache[str, _SavedReceipt] = LRUCache(_MAX_CACHED_RECEIPTS)

    def get_age(key: str) -> float:
        return runtime.clock() - saved[key].read_at if key in saved else inf

    async def save_receipt(key: str, now: float) -> None:
        try:
            await runtime.store.commit(
                keys.PARTITION, [Put(key, {"at": now}, ANY_VERSION, now + retention_seconds)]
            )
        except StoreError as error:
            saved.pop(key, None)
            log.warning("A read by %s could not be recorded, so writes will ask for it: %s", tool, error)

    async def record_receipts(context: CallContext, call_next: CallNext) -> Result:
        receipt_keys = [
            _build_receipt_key(context, tool.name, zip(names, names, strict=True), context.scope)
            for names in argument_sets
        ]
        # A cached result leaves no receipt, so without this an agent that reads again would be refused again.
        bypass_cache = any(get_age(key) > shortest_seconds / 2 for key in receipt_keys)
        result = await call_next(replace(context, bypass_cache=bypass_cache))
        if context.record.served_from != "function":
            return result
        now = runtime.clock()
        for key in receipt_keys:
            # A very recent receipt is not written again, so an object that is read all the time costs little.
            if get_age(key) > shortest_seconds / 20:
                saved[key] = _SavedReceipt(now, runtime.background_tasks.spawn(save_receipt(key, now)))
            # The write may arrive at another instance as soon as this call returns.
            if not (saving := saved[key].saving).done():
                await asyncio.wait([saving], timeout=_SAVE_TIMEOUT_SECONDS)
        return result

    return record_receipts


def _build_receipt_key(
    context: CallContext, read_tool_name: str, name_pairs: Iterable[tuple[str, str]], read_scope: Scope | None
) -> str:
    """`name_pairs` hold each argument's name in this call, and its name in the read."""
    values = {read_name: canonicalize(context.arguments.get(name)) for name, read_name in name_pairs}
    scope_digests = [read_scope.digest] if read_scope else []
    return keys.build_receipt_key(context.caller.id, read_tool_name, values, *scope_digests)
