"""Draws docs/benchmarks.svg, and writes the README's figures, from the tables in the manual.

It measures nothing: `python -m benchmarks.chart`.
"""

import math
import re
import sys
from collections.abc import Iterator
from html import escape
from pathlib import Path

from benchmarks.timing import HEADER, Row, rewrite

ROOT = Path(__file__).parent.parent
PAGE, CHART, README = ROOT / "docs/benchmarks.md", ROOT / "docs/benchmarks.svg", ROOT / "README.md"
VLLM_PAGE = ROOT / "docs/vllm.md"

# The README's figures, each with its page, its row and its sentence.
FIGURES = {
    "weights": (
        VLLM_PAGE,
        "SmolLM2-135M, from float32 to bfloat16",
        "An update of this model takes {ours} in a CPU engine, which is "
        "[**{ratio} as fast**](docs/vllm.md#how-it-is-tested)\n"
        "as saving a safetensors file in memory and reloading that.",
    ),
    "queues": (
        PAGE,
        "Steps between two processes",
        "For small dicts of arrays, a queue from `create_queue` is "
        "[**{ratio} as fast**](docs/benchmarks.md#queues)\nas the fastest other one ({peer}).",
    ),
    "blocks": (
        PAGE,
        "4,096 random 16 KiB blocks to random places",
        "In host memory, scattered 16 KiB blocks move at {ours}, which is\n"
        "[**{ratio} as fast**](docs/benchmarks.md#beside-the-peers) as {peer}.",
    ),
}
CHARTED = (
    "256 MiB into an existing buffer",
    "4,096 random 16 KiB blocks to random places",
    "Steps between two processes",
    "64 MiB arrays",
    "a task that returns its 32 MiB argument",
    "512 MiB from 2 ranks to 2 workers, cast and resharded",
    "GPT-2 into a live model: `update` and `pull`",
    "`DataLoader`: 10 MB batches, the context and `collate`",
    "`load` of GPT-2, warm pool",
    "16 MiB into an existing buffer",
    "1 MiB into an existing buffer",
    "`create` of 256 MiB, warm pool",
    "`create` of 256 MiB, new memory",
    "4 KiB `schedule(...).result()`",
    "64-byte round trip",
    "an empty task's round trip",
    "each of 2,000 empty tasks",
    "1 MiB arrays",
    "`load` of GPT-2, cold",
)

_WIDTH, _LABELS, _MARGIN, _ROW = 860, 390, 52, 38
_FASTER, _SLOWER, _GREY = "#1f6fb5", "#c8551b", "#5f6670"


def rows(page: str, wanted: tuple[str, ...]) -> dict[str, Row]:
    """The page's first row for each work, which is the one against the fastest peer."""
    found: dict[str, Row] = {}
    for table in re.findall(re.escape("\n".join(HEADER)) + r"\n((?:\|.*\n)+)", page):
        for line in table.splitlines():
            work, ours, peer, theirs, ratio, _ = map(str.strip, line.split("|")[1:-1])
            found.setdefault(work, Row(work, ours, peer, theirs, float(ratio)))
    return {work: found[work] for work in wanted if work in found}


def figure(job: str) -> str:
    page, work, sentence = FIGURES[job]
    row = rows(page.read_text(), (work,))[work]
    return sentence.format(ours=row.ours, peer=row.peer, ratio=_times(row.ratio))


def chart(page: str) -> str:
    return "\n".join(_elements(page)) + "\n"


def _elements(page: str) -> Iterator[str]:
    """Bars from 1 on a logarithmic axis, so that a loss weighs as much as a like gain."""
    shown = sorted(rows(page, CHARTED).values(), key=lambda row: -row.ratio)
    least = math.floor(math.log2(min(shown[-1].ratio, 1)))
    most = math.ceil(math.log2(max(shown[0].ratio, 2)))
    bottom = _MARGIN + _ROW * len(shown)

    def x(ratio: float) -> float:
        share = (math.log2(ratio) - least) / (most - least)
        return round(_LABELS + 20 + share * (_WIDTH - _LABELS - 20 - _MARGIN), 1)

    size = f'width="{_WIDTH}" height="{bottom + 32}"'
    yield f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    yield f'<rect {size} fill="white"/>'
    title = "How many times as fast Peerlane is as its fastest peer, without a GPU"
    yield _text(_WIDTH / 2, 28, title, "middle", size=16)
    for tick in (2.0**power for power in range(least, most + 1)):
        colour = _GREY if tick == 1 else "#e1e4e8"
        yield f'<path d="M{x(tick)} {_MARGIN}V{bottom}" stroke="{colour}"/>'
        yield _text(x(tick), bottom + 18, f"{tick:g}\N{MULTIPLICATION SIGN}", "middle", _GREY)
    for number, row in enumerate(shown):
        y = _MARGIN + _ROW * number
        colour = _FASTER if row.ratio >= 1 else _SLOWER
        yield _text(_LABELS, y + 17, _named(row, page), "end")
        yield _text(_LABELS, y + 31, f"against {row.peer}", "end", _GREY, size=11)
        yield f'<path d="M{x(1)} {y + 19}H{x(row.ratio)}" stroke="{colour}" stroke-width="20"/>'
        yield _text(x(max(row.ratio, 1)) + 6, y + 24, _times(row.ratio), "start", colour)
    yield "</svg>"


def _text(x: float, y: float, text: str, anchor: str, fill: str = "black", size: int = 13) -> str:
    style = f'text-anchor="{anchor}" fill="{fill}" font-size="{size}"'
    return f'<text x="{x}" y="{y}" {style}>{escape(text.replace("`", ""))}</text>'


def _named(row: Row, page: str) -> str:
    """On the page, a heading says which rows are about queues."""
    is_queues = f"| {row.work} |" in page.partition("\n## Queues\n")[2].partition("\n## ")[0]
    return "queue: " * is_queues + row.work


def _times(ratio: float) -> str:
    return f"{ratio:.{1 if ratio >= 2 else 2}f}\N{MULTIPLICATION SIGN}"


def main() -> None:
    page = PAGE.read_text()
    CHART.write_text(chart(page))
    for job in FIGURES:
        rewrite(README, f"figure: {job}", [figure(job)])
    for work in sorted(set(CHARTED) - set(rows(page, CHARTED))):
        print(f"left out, since {PAGE.name} has no such row: {work}", file=sys.stderr)


if __name__ == "__main__":
    main()
