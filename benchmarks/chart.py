"""Draws the main rows as bars. The colours suit a light page, and a dark one."""

from html import escape
from statistics import median

from benchmarks import scenarios
from benchmarks.report import Samples, SamplesByVariant, format_median
from benchmarks.scenarios import Row

PANELS = [
    *[scenarios.READS, scenarios.LARGE_RESULTS],
    *[scenarios.FIRST_RESPONSE_20_TOOLS, scenarios.FIRST_RESPONSE_500_TOOLS],
    *[scenarios.LISTING, scenarios.MEMORY],
]
PANEL_WIDTH, PANEL_HEIGHT, MAX_BAR_WIDTH = 390, 140, 195
# It paints its own background, since a page's theme may differ from the system's.
STYLE = """
text { font: 13px system-ui, sans-serif; fill: #1f2328 }
.title { font-weight: 600 } .hint { font-size: 11px; fill: #59636e }
.page { fill: #ffffff } .ours { fill: #0969da } .peer { fill: #8c959f }
@media (prefers-color-scheme: dark) {
  text { fill: #e6edf3 } .hint { fill: #9198a1 }
  .page { fill: #0d1117 } .ours { fill: #4493f8 } .peer { fill: #656c76 }
}
"""


def draw_chart(samples: Samples) -> str:
    width, height = 2 * PANEL_WIDTH, len(PANELS) // 2 * PANEL_HEIGHT + 10
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" viewBox="0 0 {width} {height}" role="img">',
        "<title>toolcrib beside its peers</title>",
        f"<style>{STYLE}</style>",
        f'<rect class="page" width="{width}" height="{height}" rx="6"/>',
    ]
    for index, row in enumerate(PANELS):
        left, top = index % 2 * PANEL_WIDTH + 16, index // 2 * PANEL_HEIGHT + 26
        parts += [f'<g transform="translate({left} {top})">', *_draw_panel(row, samples[row]), "</g>"]
    return "\n".join([*parts, "</svg>\n"])


def _draw_panel(row: Row, variants: SamplesByVariant) -> list[str]:
    parts = [
        f'<text class="title">{escape(row.label.replace("`", ""))}</text>',
        f'<text class="hint" y="16">{"Longer" if row.at_least else "Shorter"} is better</text>',
    ]
    largest = max(map(median, variants.values()))
    for index, (name, values) in enumerate(variants.items()):
        top, length = 26 + 21 * index, max(1, round(MAX_BAR_WIDTH * median(values) / largest))
        parts += [
            f'<text y="{top + 12}">{escape(name)}</text>',
            f'<rect class="{"peer" if index else "ours"}" x="115" y="{top}" width="{length}" height="15"/>',
            f'<text x="{121 + length}" y="{top + 12}">{format_median(values)}</text>',
        ]
    return parts
