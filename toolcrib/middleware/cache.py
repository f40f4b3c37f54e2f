"""Serve a repeated read from memory, and let identical reads that overlap share one execution."""

import json
from collections.abc import Hashable
from contextlib import suppress
from typing import NamedTuple

from cachetools import LRUCache
from pydantic_core import to_json

from toolcrib.concurrency import SingleFlight, await_task
from toolcrib.content import Result
from toolcrib.context import CallContext, CallNext, Middleware, Origin
from toolcrib.definitions.model import Tool
from toolcrib.middleware.errors import to_client_error
from toolcrib.middleware.invalidation import watch_writes
from toolcrib.middleware.runtime import Runtime
from toolcrib.schema.canonical import canonicalize, compute_digest

MAX_ENTRIES = 10_000
MAX_CHARACTERS = 32_000_000


class CacheEntry(NamedTuple):
    result: Result
    created_at: float


class ResultCache:
    """Cached and last good results. A server has one, so that its bounds hold however many tools use it."""

    def __init__(self) -> None:
        self._entries: LRUCache[Hashable, CacheEntry] = LRUCache(MAX_CHARACTERS, _measure_entry)

    def get(self, key: Hashable, *, created_after: float) -> CacheEntry | None:
        entry = self._entries.get(key)
        return entry if entry and entry.created_at > created_after else None

    def put(self, key: Hashable, result: Result, created_at: float) -> None:
        self.discard(key)
        with suppress(ValueError):  # It is larger than the whole cache.
            self._entries[key] = CacheEntry(result, created_at)

    def discard(self, key: Hashable) -> None:
        self._entries.pop(key, None)


def _measure_entry(entry: CacheEntry) -> int:
    character_count = len(entry.result.structured_json or "") + len(to_json(entry.result.content))
    return max(character_count, MAX_CHARACTERS // MAX_ENTRIES)


def build_cache_key(context: CallContext, *, shared: bool) -> Hashable:
    """The cache ends with the process, so the tool's contract need not be part of the key."""
    caller = context.caller
    owner = (caller.tenant_id, caller.roles) if shared else caller
    # As text, because the order of an object's keys can affect a result.
    arguments = json.dumps(canonicalize(context.arguments, normalize=False))
    return owner, context.scope and context.scope.digest, compute_digest(arguments)


def build_cache(tool: Tool, runtime: Runtime) -> Middleware:
    options = tool.cache
    assert options is not None
    cache = runtime.resources.get(ResultCache)
    writes = watch_writes(runtime, tool, options)
    reads: SingleFlight[Hashable, tuple[Result, Origin]] = SingleFlight()

    async def read_through_cache(context: CallContext, call_next: CallNext) -> Result:
        await writes.poll_if_due()
        generation = writes.get_generation()
        if generation is None:
            return await call_next(context)
        # If a write begins during this read, the result is stored under a key that is never used again.
        key = (tool, generation, build_cache_key(context, shared=options.shared))
        record = context.record
        oldest_allowed = runtime.clock() - options.max_age_seconds
        if not context.bypass_cache and (entry := cache.get(key, created_after=oldest_allowed)):
            record.served_from = "cache"
            return entry.result

        async def read_and_store() -> tuple[Result, Origin]:
            started_at = runtime.clock()
            try:
                result = await call_next(context)
            except Exception as error:
                raise to_client_error(tool, error, context) from None
            if record.served_from == "function":
                cache.put(key, result, started_at)
            return result, record.served_from

        is_shared = reads.is_running(key) and not context.bypass_cache
        result, origin = await await_task(reads.start(key, read_and_store, restart=not is_shared))
        if is_shared:
            record.served_from = "cache" if origin == "function" else origin
        return result

    return read_through_cache
