"""Turns samples into Markdown tables, and puts text between a page's markers."""

from pathlib import Path
from statistics import median

from benchmarks.scenarios import Row
from benchmarks.servers import SDK, BenchmarkError

type SamplesByVariant = dict[str, list[float]]
"""One row's samples, in the order that they were taken. toolcrib's come first."""
type Samples = dict[Row, SamplesByVariant]


def format_median(values: list[float]) -> str:
    value = median(values)
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}"


def format_tables(samples: Samples) -> str:
    """Return a table of the rows that have peers, then one of the rows with another baseline."""
    with_peers: list[list[str]] = []
    without_peers: list[list[str]] = []
    names: list[str] = []
    for row, variants in samples.items():
        medians = [format_median(values) for values in variants.values()]
        if SDK.name in variants:
            names = list(variants)
            with_peers.append([row.label, *medians, *_format_ratio_cells(row, variants)])
        else:
            without_peers.append(
                [
                    row.label,
                    medians[0],
                    f"{list(variants)[1]}: {medians[1]}",
                    *_format_ratio_cells(row, variants),
                ]
            )
    tables = [
        (["", *names, f"Ratio to {SDK.name}", "Target"], with_peers),
        (["", "toolcrib", "Beside", "Ratio", "Target"], without_peers),
    ]
    return "\n\n".join(_format_table(header, rows) for header, rows in tables if rows)


def write_section(page: Path, name: str, text: str) -> None:
    """Replace the text between `<!-- name -->` and `<!-- /name -->`."""
    opening, closing = f"<!-- {name} -->", f"<!-- /{name} -->"
    before, _, rest = page.read_text(encoding="utf-8").partition(opening)
    _, found, after = rest.partition(closing)
    if not found:
        raise BenchmarkError(f"{page} lacks the markers {opening} and {closing}.")
    page.write_text(f"{before}{opening}\n\n{text}\n\n{closing}{after}", encoding="utf-8", newline="\n")


def _format_ratio_cells(row: Row, variants: SamplesByVariant) -> list[str]:
    """Return the median and range of the per-sample ratios, and whether the median meets the target."""
    toolcrib_values, baseline_values, *_ = variants.values()
    ratios = [a / b for a, b in zip(toolcrib_values, baseline_values, strict=True)]
    ratio = median(ratios)
    summary = f"{ratio:.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    if row.at_least:
        return [summary, f"≥ {row.at_least:g}: {'met' if ratio >= row.at_least else '**missed**'}"]
    if row.at_most:
        return [summary, f"≤ {row.at_most:g}: {'met' if ratio <= row.at_most else '**missed**'}"]
    return [summary, "none"]


def _format_table(header: list[str], rows: list[list[str]]) -> str:
    separator = ["---", *["---:"] * (len(header) - 2), "---"]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, separator, *rows])
