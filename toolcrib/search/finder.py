"""Ranking an app's tools for a query, and the texts by which each tool is indexed."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Iterator
from contextvars import Context
from itertools import islice
from time import monotonic
from typing import TYPE_CHECKING

from toolcrib.config.extras import format_install_hint
from toolcrib.definitions.model import Tool
from toolcrib.middleware.runtime import Runtime
from toolcrib.schema.exact import Schema
from toolcrib.search.index import SearchIndex

if TYPE_CHECKING:
    from toolcrib.search.hybrid import HybridRanker

log = logging.getLogger("toolcrib")

EMBEDDING_TIMEOUT_SECONDS = 5
"""How long a search waits for embeddings before it falls back to keywords."""
COOLDOWN_SECONDS = 30
"""How long the embedder is not called after a failure."""
FIELD_WEIGHTS = {"name": 2, "parameters": 0.5}
MAX_EMBEDDED_LENGTH = 2000
"""In characters. Models limit their input, and a description starts with the tool's purpose."""


class ToolFinder:
    """Builds its indexes once, on first use. A search that times out does not cancel the build."""

    def __init__(self, runtime: Runtime) -> None:
        self._tools = list_searchable_tools(runtime)
        self._by_name = {tool.name.lower(): tool for tool in self._tools}
        self._hybrid_settings = runtime.settings.hybrid
        self._clock = runtime.clock
        self._index: asyncio.Future[SearchIndex[Tool]] | None = None
        self._ranker: HybridRanker | None = None
        self._load_task: asyncio.Task[HybridRanker | None] | None = None
        self._load_deadline = 0.0
        self._failed_at = float("-inf")

    async def find_tools(self, query: str, limit: int, is_usable: Callable[[Tool], bool]) -> list[Tool]:
        if self._index is None:
            self._index = asyncio.get_running_loop().run_in_executor(None, _build_keyword_index, self._tools)
        index = await asyncio.shield(self._index)
        matches = None
        if self._hybrid_settings and self._tools and query.strip():
            matches = await self._find_hybrid(query, index, limit, is_usable)
        if matches is None:
            matches = [tool for tool, _ in index.search(query, limit, where=is_usable)]
        # An exact name ranks first, however many tools have similar names.
        exact_match = self._by_name.get(query.strip().lower())
        if exact_match and is_usable(exact_match):
            return list(dict.fromkeys([exact_match, *matches]))[:limit]
        return matches

    async def _find_hybrid(
        self, query: str, index: SearchIndex[Tool], limit: int, is_usable: Callable[[Tool], bool]
    ) -> list[Tool] | None:
        if 0 <= self._clock() - self._failed_at < COOLDOWN_SECONDS:
            return None
        if self._load_task is None:
            # Without an empty context, its requests would inherit this call's deadline.
            self._load_task = asyncio.create_task(self._load_ranker(), context=Context())
            self._load_deadline = monotonic() + EMBEDDING_TIMEOUT_SECONDS
        load_task = self._load_task
        if not load_task.done():
            await asyncio.wait([load_task], timeout=max(self._load_deadline - monotonic(), 0))
        if not load_task.done():
            log.warning("Tool search ranks by keyword until its vectors are ready. See `toolcrib embed`.")
            return None
        if (ranker := load_task.result()) is None:
            return None
        try:
            async with asyncio.timeout(EMBEDDING_TIMEOUT_SECONDS):
                ranked = await ranker.rank_tools(query, index.compute_scores(query))
        except Exception as error:
            self._start_cooldown(error)
            return None
        return list(islice(filter(is_usable, map(self._tools.__getitem__, ranked)), limit))

    async def _load_ranker(self) -> HybridRanker | None:
        try:
            self._ranker = self._ranker or await asyncio.to_thread(self._create_ranker)
            await self._ranker.load()
        except Exception as error:
            self._start_cooldown(error)
            self._load_task = None
            return None
        return self._ranker

    def _create_ranker(self) -> HybridRanker:
        from toolcrib.search.hybrid import HybridRanker

        assert self._hybrid_settings
        return HybridRanker(self._hybrid_settings, build_embedding_texts(self._tools))

    def _start_cooldown(self, error: Exception) -> None:
        self._failed_at = self._clock()
        advice = f" It needs {format_install_hint('hybrid')}" if isinstance(error, ImportError) else ""
        log.warning(
            "Tool search ranks by keyword for %d s. Embedding failed: %r%s", COOLDOWN_SECONDS, error, advice
        )


def list_searchable_tools(runtime: Runtime) -> list[Tool]:
    """Listed tools are included: omitting them would suggest that they do not exist."""
    return [tool for tool in runtime.tools.values() if tool.is_searchable]


def _build_keyword_index(tools: Iterable[Tool]) -> SearchIndex[Tool]:
    return SearchIndex({tool: _build_search_fields(tool) for tool in tools}, weights=FIELD_WEIGHTS)


def _build_search_fields(tool: Tool) -> dict[str, str]:
    return {
        "name": tool.name,
        "description": tool.description,
        "parameters": " ".join(_iter_parameter_texts(tool.parameters.published)),
        "search_text": tool.search_text,
    }


def build_embedding_texts(tools: Iterable[Tool]) -> list[str]:
    """Return two texts for each tool: its name with its description, and its name alone."""
    from toolcrib.search.terms import split_identifier  # It is slow to import, so not on the event loop.

    texts = []
    for tool in tools:
        name = split_identifier(tool.name) or tool.name
        # `search_text` comes first, so that truncation cannot remove it.
        full_text = " ".join(filter(None, [f"{name}:", tool.search_text, tool.description]))
        texts += [full_text[:MAX_EMBEDDED_LENGTH], name]
    return texts


def _iter_parameter_texts(schema: Schema, depth: int = 2) -> Iterator[str]:
    """A depth of 2 includes the fields of a request body. Deeper fields would dilute the other terms."""
    for name, field in schema.get("properties", {}).items():
        yield f"{name} {field.get('description', '')}"
        if depth > 1:
            yield from _iter_parameter_texts(field.get("items", field), depth - 1)
