"""Memory over a million calls from 10,000 Entra callers."""

import time
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from uuid import UUID

from benchmarks.calls import apply_load
from benchmarks.entra import configure_token_auth, create_issuer
from benchmarks.reads import SMALL_READ
from benchmarks.servers import BenchmarkError, start_server, write_app

TOOLS = ("cached_status", "limited_status", "get_order_status")
SAMPLE_COUNT = 10
MAX_SECONDS = 1800
MAX_GROWTH = 1.05
"""The most that memory may grow after the first fifth of the calls, which fills the caches."""


def sample_memory(
    workspace: Path, calls: int = 1_000_000, callers: int = 10_000
) -> Iterator[tuple[int, float]]:
    """Yield the completed call count and the server's RSS in MB: at the start, then after each tenth."""
    directory = write_app(workspace / "soak", tool_count=20, module="with_caller_state")
    deadline = time.monotonic() + MAX_SECONDS
    with create_issuer() as issuer, start_server(configure_token_auth(issuer), directory) as running:
        tokens = [issuer.issue_access_token(oid=str(UUID(int=number + 1))) for number in range(callers)]
        # Each tool rotates its own queue of tokens, so that every caller calls every tool.
        token_queues = {tool: deque(tokens) for tool in TOOLS}
        completed = sampled = 0
        yield completed, running.read_rss_megabytes()
        while completed < calls:
            if time.monotonic() > deadline:
                raise BenchmarkError(f"Only {completed:,} calls completed in {MAX_SECONDS} seconds.")
            for tool, token_queue in token_queues.items():
                load = apply_load(running, replace(SMALL_READ, tool=tool), seconds=1, tokens=token_queue)
                token_queue.rotate(-load.calls)
                completed += load.calls
            if (tenths := completed * SAMPLE_COUNT // calls) > sampled:
                sampled = tenths
                yield completed, running.read_rss_megabytes()


def format_report(samples: list[tuple[int, float]]) -> str:
    steady_state = [rss_megabytes for calls, rss_megabytes in samples if calls >= samples[-1][0] / 5]
    growth = max(steady_state) / steady_state[0]
    return "\n".join(
        [
            f"| Calls (thousands) | {' | '.join(f'{calls / 1000:,.0f}' for calls, _ in samples)} |",
            "| --- |" + " ---: |" * len(samples),
            f"| Memory (MB) | {' | '.join(f'{rss_megabytes:.1f}' for _, rss_megabytes in samples)} |",
            "",
            f"After the first fifth of the calls, memory grew by {growth - 1:.1%}. "
            f"The target is at most {MAX_GROWTH - 1:.0%}: {'met' if growth <= MAX_GROWTH else '**missed**'}.",
        ]
    )
