"""The scenarios, their baselines and their targets. To add rows to the table, extend `build_scenarios`."""

import json
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.calls import Call, apply_load, call_once, time_listings
from benchmarks.entra import configure_key_auth
from benchmarks.reads import FIRST_READ, LARGE_READ, PAGE_READ, SMALL_READ
from benchmarks.servers import (
    START_SECONDS,
    TOOLCRIB,
    BenchmarkError,
    Server,
    build_environment,
    start_server,
    write_app,
)


class Row(NamedTuple):
    label: str
    at_least: float | None = None
    at_most: float | None = None
    """Bounds on the ratio of toolcrib's value to the baseline's."""


type Measurements = dict[Row, float]


@dataclass(frozen=True)
class Scenario:
    name: str
    variants: dict[str, Callable[[], Measurements]]
    """Each function takes one sample. The first is toolcrib's, and the second is the baseline's."""
    repeats: int = 1
    """Samples in each round. Short measurements are noisy, and get more."""
    needs_bytecode: bool = True
    """False where compiling at start-up cannot affect the measurements."""


READS = Row("Validated read, calls a second", at_least=3)
READ_P99 = Row("Validated read, p99 (ms)", at_most=1)
MEMORY = Row("Memory, 20 tools (MB)", at_most=0.75)
PAGES = Row("Page of 20 orders, calls a second")
LARGE_RESULTS = Row("50 kB of rows, calls a second", at_least=2)
LISTING = Row("`tools/list`, 500 tools (ms)", at_most=0.2)
FIRST_RESPONSE_20_TOOLS = Row("First answer, 20 tools (ms)", at_most=0.5)
FIRST_RESPONSE_500_TOOLS = Row("First answer, 500 tools (ms)", at_most=0.5)
FIRST_RESPONSE_SHIPPED_APP = Row("First answer, shipped app (ms)", at_most=1.25)
ENTRA_READS = Row("Validated read with an Entra token, calls a second", at_least=0.85)


def measure_reads(server: Server, directory: Path, seconds: int) -> Measurements:
    with start_server(server, directory) as running:
        apply_load(running, SMALL_READ, 1)  # Warm-up.
        load = apply_load(running, SMALL_READ, seconds)
        return {READS: load.calls_per_second, READ_P99: load.p99_ms, MEMORY: running.read_rss_megabytes()}


def measure_throughput(server: Server, directory: Path, row: Row, call: Call, seconds: int) -> Measurements:
    with start_server(server, directory) as running:
        apply_load(running, call, 1)
        return {row: apply_load(running, call, seconds).calls_per_second}


def measure_first_response(server: Server, directory: Path, row: Row) -> Measurements:
    with start_server(server, directory) as running:
        call_once(running, FIRST_READ)
        return {row: (time.perf_counter() - running.started) * 1000}


def measure_listing(server: Server, directory: Path) -> Measurements:
    with start_server(server, directory) as running:
        return {LISTING: median(time_listings(running, tool_count=500, repeats=15))}


def measure_worker(directory: Path) -> Measurements:
    command = [sys.executable, "-m", "benchmarks.in_worker"]
    process = subprocess.run(
        command, cwd=directory, env=build_environment(), capture_output=True, text=True, timeout=START_SECONDS
    )
    if process.returncode:
        raise BenchmarkError(f"The worker failed:\n{process.stderr}")
    seconds = json.loads(process.stdout.splitlines()[-1])
    return {
        Row("In the worker: import and index 20 tools (ms)"): seconds["import"] * 1e3,
        Row("In the worker: first invocation (ms)"): seconds["first"] * 1e3,
        Row("In the worker: each later invocation (µs)"): seconds["later"] * 1e6,
    }


def build_scenarios(workspace: Path, servers: list[Server], entra: Server, seconds: int) -> list[Scenario]:
    """Write the apps into `workspace`, and return what to measure on them."""
    small, large = (
        write_app(workspace / "small", tool_count=20),
        write_app(workspace / "large", tool_count=500),
    )
    bare = write_app(workspace / "bare", tool_count=20, module="with_bare_triggers")
    shipped = import_module("tests.support.deployment").copy_deployed_files(workspace / "shipped")

    def build_variants(
        targets: list[Server], measure: Callable[..., Measurements], *arguments: object
    ) -> dict[str, Callable[[], Measurements]]:
        return {server.name: partial(measure, server, *arguments) for server in targets}

    shipped_and_small: dict[str, Callable[[], Measurements]] = {
        "shipped app": partial(measure_first_response, TOOLCRIB, shipped, FIRST_RESPONSE_SHIPPED_APP),
        "our 20 tools": partial(measure_first_response, TOOLCRIB, small, FIRST_RESPONSE_SHIPPED_APP),
    }
    toolcrib_and_bare: dict[str, Callable[[], Measurements]] = {
        "toolcrib": partial(measure_worker, small),
        "bare `@app.mcp_tool()`": partial(measure_worker, bare),
    }
    warm_scenario = partial(Scenario, needs_bytecode=False)
    return [
        Scenario("validated read and memory", build_variants(servers, measure_reads, small, seconds)),
        warm_scenario(
            "page of 20", build_variants(servers, measure_throughput, small, PAGES, PAGE_READ, seconds)
        ),
        warm_scenario(
            "50 kB", build_variants(servers, measure_throughput, small, LARGE_RESULTS, LARGE_READ, seconds)
        ),
        warm_scenario("tools/list", build_variants(servers, measure_listing, large)),
        Scenario(
            "first answer, 20 tools",
            build_variants(servers, measure_first_response, small, FIRST_RESPONSE_20_TOOLS),
            repeats=2,
        ),
        Scenario(
            "first answer, 500 tools",
            build_variants(servers, measure_first_response, large, FIRST_RESPONSE_500_TOOLS),
        ),
        Scenario("first answer, shipped app", shipped_and_small, repeats=3),
        warm_scenario(
            "Entra",
            build_variants(
                [entra, configure_key_auth()], measure_throughput, small, ENTRA_READS, SMALL_READ, seconds
            ),
        ),
        Scenario("worker", toolcrib_and_bare, repeats=2),
    ]
