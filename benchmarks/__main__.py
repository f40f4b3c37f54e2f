"""Measure toolcrib beside its peers, and print Markdown tables."""

import argparse
import os
import platform
import shutil
import subprocess
import sys
from collections import defaultdict
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import soak
from benchmarks.chart import draw_chart
from benchmarks.entra import configure_token_auth, create_issuer
from benchmarks.report import Samples, format_tables, write_section
from benchmarks.scenarios import Scenario, build_scenarios
from benchmarks.servers import FASTMCP, LOW_LEVEL, ROOT, SDK, TOOLCRIB, BenchmarkError, build_environment

DOCS_PAGE = ROOT / "docs/performance.md"
CHART = ROOT / "docs/images/performance.svg"
CHART_LINK = "![Bars for six rows of the table below](images/performance.svg)"
MAX_WAITS_SECONDS = 3600


def collect_samples(selected: list[Scenario], rounds: int) -> Samples:
    samples: Samples = defaultdict(dict)
    print("Caching bytecode", file=sys.stderr)
    for scenario in selected:
        if scenario.needs_bytecode:
            for measure in scenario.variants.values():
                measure()
    for round_number in range(1, rounds + 1):
        print(f"Round {round_number} of {rounds}", file=sys.stderr)
        for scenario in selected:
            for repeat in range(scenario.repeats):
                order = list(scenario.variants)
                if (round_number + repeat) % 2:
                    order.reverse()  # Alternating spreads the machine's drift evenly over the variants.
                measurements = {name: scenario.variants[name]() for name in order}
                for name in scenario.variants:
                    for row, value in measurements[name].items():
                        samples[row].setdefault(name, []).append(value)
    return samples


def compare_servers(workspace: Path, options: argparse.Namespace) -> str:
    servers = [TOOLCRIB, SDK, LOW_LEVEL]
    versions = f"Python {platform.python_version()}, mcp {version('mcp')}"
    if options.fastmcp:
        # Not resolved: a virtual environment's Python is a link to one outside it.
        python = str(options.fastmcp.absolute())
        servers.append(replace(FASTMCP, python=python))
        command = [python, "-c", "from importlib.metadata import version; print(version('fastmcp'))"]
        versions += f", fastmcp {subprocess.check_output(command, text=True, timeout=60).strip()}"
    with create_issuer() as issuer:
        available = build_scenarios(workspace, servers, configure_token_auth(issuer), options.seconds)
        selected = [scenario for scenario in available if options.only.lower() in scenario.name.lower()]
        if not selected:
            raise BenchmarkError(
                f"--only matches none of: {'; '.join(scenario.name for scenario in available)}"
            )
        samples = collect_samples(selected, options.rounds)
    if options.write:
        CHART.write_text(draw_chart(samples), encoding="utf-8")
    machine = f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores"
    notes = [f"{versions}, {machine}; `--rounds {options.rounds} --seconds {options.seconds}`."]
    if not options.fastmcp:
        notes.append("FastMCP is skipped: `scripts/bench` installs it.")
    return f"{format_tables(samples)}\n\n{' '.join(notes)}"


def run_soak(workspace: Path) -> str:
    samples = []
    for calls, rss_megabytes in soak.sample_memory(workspace):
        print(f"{calls:,} calls: {rss_megabytes:.1f} MB", file=sys.stderr)
        samples.append((calls, rss_megabytes))
    return soak.format_report(samples)


def run_waits(only: str) -> str:
    command = [sys.executable, "-m", "benchmarks.waits", only]
    table = subprocess.check_output(command, env=build_environment(), text=True, timeout=MAX_WAITS_SECONDS)
    return table.strip()


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    add = parser.add_argument
    add("--rounds", type=int, default=3, help="times to repeat everything, up to 20 (default 3)")
    add("--seconds", type=int, default=2, help="length of each load, up to 30 (default 2)")
    add("--only", default="", metavar="TEXT", help="run the scenarios whose name has TEXT")
    add("--write", action="store_true", help="also put the results in docs/performance.md")
    add("--fastmcp", type=Path, metavar="PYTHON", help="a Python that has FastMCP; scripts/bench gives one")
    add_mode = parser.add_mutually_exclusive_group().add_argument
    add_mode("--soak", action="store_true", help="instead, sample memory over a million calls")
    add_mode("--waits", action="store_true", help="instead, time everything else that a user waits for")
    options = parser.parse_args()
    if not (1 <= options.rounds <= 20 and 1 <= options.seconds <= 30):
        parser.error("--rounds must be from 1 to 20, and --seconds from 1 to 30")
    if options.write and options.only:
        parser.error("--write replaces a whole table, so it cannot be combined with --only")
    if not options.waits and not (shutil.which("wrk") and shutil.which("ps")):
        sys.exit("The benchmarks need wrk and ps: `apt-get install wrk procps` or `brew install wrk`.")
    return options


def main() -> None:
    options = parse_options()
    try:
        with TemporaryDirectory() as workspace:
            if options.waits:
                section, text = "waits", run_waits(options.only)
            elif options.soak:
                section, text = "soak", run_soak(Path(workspace))
            else:
                # Every server can cache bytecode here, even for packages in a directory that is read-only.
                os.environ["PYTHONPYCACHEPREFIX"] = str(Path(workspace, "bytecode"))
                section, text = "peers", compare_servers(Path(workspace), options)
        print(text)
        if options.write:
            write_section(DOCS_PAGE, section, f"{CHART_LINK}\n\n{text}" if section == "peers" else text)
    except (BenchmarkError, subprocess.SubprocessError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
