"""Print a Markdown table of the waits: `python -m benchmarks.waits [TEXT]` runs those whose name has TEXT."""

import importlib
import pkgutil
import sys
import time
from statistics import median

from benchmarks import waits
from benchmarks.waits import Wait


def measure_milliseconds(wait: Wait, size: int) -> float:
    with wait.prepare(size) as step:
        step()  # The first one also loads code.
        durations = []
        for _ in range(wait.repeats):
            started_at = time.perf_counter()
            step()
            durations.append(time.perf_counter() - started_at)
    return median(durations) * 1000


def main(name_filter: str) -> None:
    print("| Wait | Usual size | ms | At ten times that | Growth |\n| --- | --- | ---: | ---: | ---: |")
    for module in pkgutil.iter_modules(waits.__path__):
        if module.name == "__main__":
            continue
        for wait in getattr(importlib.import_module(f"benchmarks.waits.{module.name}"), "WAITS", ()):
            if name_filter.lower() in wait.name.lower():
                usual, large = (
                    measure_milliseconds(wait, wait.size),
                    measure_milliseconds(wait, wait.size * 10),
                )
                cells = f"{wait.size:,} {wait.unit} | {usual:,.1f} | {large:,.1f} | {large / usual:.1f}x"
                print(f"| {wait.name} | {cells} |", flush=True)


main(" ".join(sys.argv[1:]))
