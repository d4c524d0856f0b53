"""A machine with a plan's routes on it, as SVG.

A mesh of GPUs is drawn as a ring, and any other machine as its PCIe tree over a row of GPUs, with
NVSwitches and bridges as bars below. Paths share one picture; trees get one each.
"""

import cmath
import itertools
import math
import statistics
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from typing import NamedTuple

from peerlane._cli.machine import printable
from peerlane._planning.explanation import rate_text
from peerlane._planning.plan import Plan, Route
from peerlane._topology.graph import HOST, Topology, Wire

_COLOURS = ("#2f7de1", "#e8710a", "#1e9e63", "#d6409f", "#8e63e6", "#b8930a", "#12a3b4", "#e5484d")
_STYLE = """
text{font-family:system-ui,'Segoe UI',Helvetica,Arial,'DejaVu Sans',sans-serif;fill:#1f2328}
.card{fill:#fff;stroke:#d0d7de}.dim{fill:#59636e}.link{stroke:#dde2e8}.bar{fill:#e9edf1}
.node{fill:#f6f8fa;stroke:#8c959f}.end{fill:#1f2328;stroke:#1f2328}.on-end{fill:#fff}
@media(prefers-color-scheme:dark){text,.end{fill:#e6edf3}.end{stroke:#e6edf3}.on-end{fill:#0d1117}
.card{fill:#0d1117;stroke:#3d444d}.dim{fill:#9ea7b3}.link{stroke:#2f363f}.bar{fill:#232a33}
.node{fill:#161b22;stroke:#768390}}"""
_RADIUS, _PITCH, _STOREY, _MARGIN, _LINE, _LANE = 22, 76, 92, 28, 22, 9
_PAGE, _LETTER = 780, 7.2  # the usual width of the page, and the most for a letter of its text
_MOST_SHOWN = 12
_LABELS = {"pcie": "PCIe", "cpu": "CPU", "gpu": "GPU"}

Point = complex


class _Pen(NamedTuple):
    colour: str
    width: float


_Strokes = Sequence[tuple[Route, _Pen]]


def drawing(
    topology: Topology, plan: Plan, ends: Sequence[str], title: str, ways: Sequence[str]
) -> str:
    """Draws a plan. `ends` are the ids of root and targets, and `ways` has each route in words."""
    picture = _Picture(topology, ends)
    pens = (
        _Pen(colour, 2 + 3 * route.gb_per_s / plan.routes[0].gb_per_s)
        for route, colour in zip(plan.routes, itertools.cycle(_COLOURS))
    )
    strokes = list(zip(plan.routes, pens, strict=True))
    separate = len(ends) > 2 and len(strokes) > 1
    panels = [[stroke] for stroke in strokes[:_MOST_SHOWN]] if separate else [strokes]
    size, scale = picture.size, 1.0
    columns = min(len(panels), max(1, round(_PAGE / size.real / 0.5)))
    width = max(_PAGE, size.real * (0.5 * columns if separate else 1) + 2 * _MARGIN)
    if separate:
        scale = min(1, (width - 2 * _MARGIN) / columns / size.real)
    beside = not separate and width - size.real > 320

    parts, y = [_text(_MARGIN + 42j, title, size=19, weight=600)], 48.0
    for line in textwrap.wrap(_sentence(plan.reason), int((width - 2 * _MARGIN) / _LETTER)):
        parts.append(_text(complex(_MARGIN, y := y + 20), line, kind="dim"))
    cell, y = size * scale + 30j * separate, y + 16
    left = _MARGIN if beside else (width - columns * cell.real) / 2
    for number, panel in enumerate(panels):
        at = complex(left + number % columns * cell.real, y + number // columns * cell.imag)
        place = f"translate({at.real:.1f} {at.imag:.1f}) scale({scale:.3f})"
        parts.append(f'<g transform="{place}">\n' + "\n".join(picture.draw(panel)) + "\n</g>")
        if separate:
            below = at + complex(cell.real / 2, cell.imag - 16)
            parts.append(_text(below, rate_text(panel[0][0].gb_per_s), "middle", weight=600))
    bottom = y + math.ceil(len(panels) / columns) * cell.imag
    if not separate:
        rows = min(len(strokes), _MOST_SHOWN)
        start = complex(left + size.real + 12, max(y, (y + bottom - rows * _LINE * 1.3) / 2))
        start = start if beside else complex(_MARGIN, bottom + 12)
        for (route, pen), way in zip(strokes[:_MOST_SHOWN], ways, strict=False):
            parts.append(_line([start, start + 22], pen))
            parts.append(_text(start + 102 + 4.5j, rate_text(route.gb_per_s), "end", weight=600))
            for line in textwrap.wrap(way, int((width - start.real - 124) / _LETTER)):
                parts.append(_text(start + 114 + 4.5j, line))
                start += _LINE * 1j
            start += _LINE * 0.3j
        bottom = max(bottom, start.imag - _LINE)
    hidden = len(strokes) - _MOST_SHOWN
    more = f" {hidden} thinner routes are not {'drawn' if separate else 'listed'}." * (hidden > 0)
    parts.append(_text(complex(_MARGIN, bottom + 22), picture.key + more, size=11.5, kind="dim"))
    frame = f'width="{width:.0f}" height="{bottom + 42:.0f}"'
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" role="img" {frame} '
            f'viewBox="0 0 {width:.0f} {bottom + 42:.0f}">',
            f"<title>{_safe(title)}</title>\n<style>{_STYLE}</style>",
            f'<rect class="card" {frame} rx="10"/>',  # its own ground, whatever the page's is
            *parts,
            "</svg>\n",
        ]
    )


class _Picture:
    """Where the nodes of a machine lie, and how routes run between them."""

    def __init__(self, topology: Topology, ends: Sequence[str]) -> None:
        self._topology, self._rates = topology, topology.capacities
        self._marked = ends[:1] if len(ends) >= max(3, len(topology.devices)) else ends
        self._numbers = {id: i for i, id in enumerate(topology.devices)} | {"host": HOST}
        gpus = topology.devices
        # A GPU's neighbours over NVLink: other GPUs, or a switch.
        self._near: dict[str, set[str]] = {gpu: set() for gpu in gpus}
        for (i, j), hop in topology.hops.items():
            if HOST not in (i, j) and hop.wires:
                far = hop.wires[0][1]
                if far == gpus[j] or topology.nodes.get(far) == "nvswitch":
                    self._near[gpus[i]].add(far)
        self._above = {gpu: [far for _, far in self._trail(gpu, "host")] for gpu in gpus}
        row = self._row()
        self._roots: list[str] = []
        self._bars: dict[str, list[str]] = defaultdict(list)
        for gpu in row:
            for far in self._near[gpu]:
                self._bars[min(gpu, far) if far in self._near else far].append(gpu)
        self._is_ring = any(
            row.index(bar[-1]) - row.index(bar[0]) >= len(bar) for bar in self._bars.values()
        ) or any(len(near) > 1 for near in self._near.values())
        if self._is_ring:
            self._lay_ring(ends[0], "host" in ends[1:])
        else:
            self._lay_tiers(row)

    def draw(self, strokes: _Strokes) -> Iterator[str]:
        at = self._at
        widest = max((self._rates[link] for link in self._links), default=1)
        for link in self._links:
            yield _grey(self._course(*link), 2 + 9 * self._rates[link] / widest)
        lanes: dict[Wire, list[tuple[Wire, _Pen, bool]]] = defaultdict(list)
        below: list[tuple[Wire, _Pen]] = []
        for route, pen in strokes:
            for a, b, _ in route.edges:
                linked = bool(self._near.get(a)) and self._trail(a, b)[0][1] in self._near[a]
                if linked and not self._is_ring:
                    below.append(((a, b), pen))
                    continue
                for leg in [(a, b)] if self._is_ring else self._trail(a, b):
                    lane = leg, pen, self._is_ring and not linked
                    side_by_side = lanes[min(leg), max(leg)]
                    side_by_side += [lane] * (lane not in side_by_side and set(leg) <= at.keys())
        for (a, b), bundle in lanes.items():
            for offset, (leg, pen, dashed) in zip(_spread(len(bundle)), bundle, strict=True):
                aside = _unit(at[b] - at[a]) * offset * 1j
                yield _arrow([point + aside for point in self._course(*leg)], pen, dashed=dashed)
        if not self._is_ring:
            yield from self._draw_bars(below)
        yield from map(self._draw_node, at)

    def _trail(self, source: str, target: str) -> list[Wire]:
        """The wires of a hop, less the one that only stands for its measured rate."""
        hop = self._topology.hops.get((self._numbers[source], self._numbers[target]))
        wires = list(hop.wires) if hop else []
        return [wire for wire in wires if wire != (source, target)] or wires

    def _course(self, a: str, b: str) -> list[Point]:
        """Straight, but over the top between two processors that have others between them."""
        start, end = self._at[a], self._at[b]
        if a not in self._roots or b not in self._roots:
            return [start, end]
        skipped = abs(self._roots.index(a) - self._roots.index(b)) - 1
        rise = 22j + 20j * min(skipped, 2)
        return [start, (start + end) / 2 - rise, end] if skipped else [start, end]

    def _row(self) -> list[str]:
        """The GPUs in order, but with those under one switch or processor together."""
        first: dict[str, int] = {}
        branches = {gpu: [*above[::-1], gpu] for gpu, above in self._above.items()}
        for node in itertools.chain(*branches.values()):
            first.setdefault(node, len(first))
        return sorted(branches, key=lambda gpu: [first[node] for node in branches[gpu]])

    def _lay_ring(self, root: str, to_host: bool) -> None:
        """The widest links go round the rim, where nothing crosses them."""
        ring, left = [root], [node for node in self._near if node != root]
        while left:
            near = self._near.get(ring[-1], set())
            ring.append(max(left, key=lambda gpu: gpu in near and self._rates[ring[-1], gpu]))
            left.remove(ring[-1])
        ring += ["host"] * to_host
        radius = max(130, len(ring) * 20)
        middle = (radius + _RADIUS + 12) * (1 + 1j)
        turn = 2 * math.pi / len(ring)
        self._at = {
            node: middle + cmath.rect(radius, (number + 0.5) * turn - math.pi)
            for number, node in enumerate(ring)
        }
        pairs = itertools.combinations(self._near, 2)
        self._links = [(a, b) for a, b in pairs if b in self._near[a]]
        self.size = 2 * middle
        self.key = f"{self._links_text()} Dashed hops go by way of PCIe or a switch."

    def _lay_tiers(self, row: list[str]) -> None:
        storeys, under = dict.fromkeys(row, 0), defaultdict(list)
        for place, gpu in enumerate(row):
            for storey, node in enumerate([gpu, *self._above[gpu]]):
                storeys[node] = max(storey, storeys.get(node, 0))
                under[node].append(place)
        top = max(storeys.values())
        tops = (self._above[gpu][-1] for gpu in row if self._above[gpu])
        self._roots = roots = list(dict.fromkeys(tops))
        ceiling = 34 if len(roots) < 3 else 76
        storeys |= dict.fromkeys(roots, top)
        self._at = {
            node: complex(
                (statistics.mean(under[node]) + 0.5) * _PITCH, (top - storey) * _STOREY + ceiling
            )
            for node, storey in storeys.items()
        }
        links = [link for gpu in row for link in self._trail(gpu, "host")]
        links += [pair for pair in itertools.combinations(roots, 2) if pair in self._rates]
        self._links = [link for link in dict.fromkeys(links) if set(link) <= self._at.keys()]
        self._bar_top = top * _STOREY + ceiling + _RADIUS + 34
        self.size = complex(len(row) * _PITCH, self._bar_top + (72 if self._bars else -20))
        self.key = self._links_text()

    def _links_text(self) -> str:
        rates = sorted({self._rates[link] for link in self._links})
        span = " to ".join(dict.fromkeys(map(rate_text, rates[:1] + rates[-1:])))
        return f"Grey lines are links of {span.replace(' GB/s to', ' to')} each way." * bool(rates)

    def _draw_bars(self, hops: list[tuple[Wire, _Pen]]) -> Iterator[str]:
        at, top = self._at, self._bar_top
        for name, gpus in self._bars.items():
            left, right = at[gpus[0]].real - 34, at[gpus[-1]].real + 34
            for gpu in gpus:
                yield _grey([at[gpu], complex(at[gpu].real, top)], 26)
            box = f'x="{left}" y="{top}" width="{right - left}" height="62" rx="8"'
            yield f'<rect class="bar" {box}/>'
            rate = rate_text(max(self._rates[gpu, far] for gpu in gpus for far in self._near[gpu]))
            label = f"NVLink, {rate}" if name in self._near else f"NVSwitch, {rate} for each GPU"
            yield _text(complex((left + right) / 2, top + 54), label, "middle", 11.5, kind="dim")
        # At each GPU, the lines lie in the order that lets them nest, not cross.
        ports: dict[str, list[tuple[bool, float, int]]] = defaultdict(list)
        spans = [(at[b] - at[a]).real for (a, b), _ in hops]
        for number, (((a, b), _), span) in enumerate(zip(hops, spans, strict=True)):
            ports[a].append((span > 0, -span, number))
            ports[b].append((span < 0, span, number))
        places = {
            (gpu, number): at[gpu] + offset
            for gpu, lines in ports.items()
            for (*_, number), offset in zip(sorted(lines), _spread(len(lines)), strict=True)
        }
        # A longer line runs deeper, and so does one beside another of the same length.
        ranks = [(abs(span), pen) for span, (_, pen) in zip(spans, hops, strict=True)]
        depths = sorted(set(ranks))
        for number, ((a, b), pen) in enumerate(hops):
            depth = top + 42 * (depths.index(ranks[number]) + 1) / (len(depths) + 1)
            start, end = places[a, number], places[b, number]
            yield _arrow([start, complex(start.real, depth), complex(end.real, depth), end], pen)

    def _draw_node(self, node: str) -> str:
        at, is_end = self._at[node], node in self._marked
        kind = "on-end" if is_end else ""
        shape = f'cx="{at.real:.1f}" cy="{at.imag:.1f}" r="{_RADIUS}" stroke-width="1.5"'
        circle = f'<circle class="{"end" if is_end else "node"}" {shape}/>'
        label = _LABELS.get(self._topology.nodes.get(node, ""), node)
        if node not in self._near:
            label = f"{label}{node.removeprefix('cpu')}" if label == "CPU" else label
            return circle + _text(at + 4j, "host" if node == "host" else label, "middle", 12, kind)
        label = "CPU" if node.startswith("cpu") else label
        number = _text(at + 13j, str(self._numbers[node]), "middle", 19, kind, 600)
        return circle + _text(at - 6j, label, "middle", 9, kind) + number


def _spread(count: int) -> list[float]:
    """The offsets of lines that run side by side into a node."""
    gap = min(_LANE + 3, 1.6 * _RADIUS / max(count, 1))
    return [(number - (count - 1) / 2) * gap for number in range(count)]


def _unit(step: Point) -> Point:
    return step / (abs(step) or 1)


def _arrow(points: list[Point], pen: _Pen, *, dashed: bool = False) -> str:
    """Draws an arrow, which stops at the rim of the node that it points to."""
    ahead = _unit(points[-1] - points[-2])
    tip = points[-1] - ahead * _RADIUS
    base, wing = tip - ahead * (8 + pen.width), ahead * (3 + pen.width * 0.8) * 1j
    head = f'<path d="{_path([tip, base + wing, base - wing])}z" fill="{pen.colour}"/>'
    return _line([*points[:-1], base + ahead], pen, dashed=dashed) + head


def _line(points: list[Point], pen: _Pen, *, dashed: bool = False) -> str:
    look = f'fill="none" stroke="{pen.colour}" stroke-width="{pen.width:.1f}"'
    dashes = ' stroke-dasharray="7 5"' * dashed
    return f'<path d="{_path(points)}" {look} stroke-linejoin="round"{dashes}/>'


def _grey(points: list[Point], width: float) -> str:
    return f'<path class="link" d="{_path(points)}" fill="none" stroke-width="{width:.1f}"/>'


def _path(points: Iterable[Point]) -> str:
    return "M" + "L".join(f"{point.real:.1f} {point.imag:.1f}" for point in points)


def _text(
    at: Point, text: str, anchor: str = "start", size: float = 13, kind: str = "", weight: int = 400
) -> str:
    place = f'x="{at.real:.1f}" y="{at.imag:.1f}" text-anchor="{anchor}"'
    look = f'class="{kind}" font-size="{size}" font-weight="{weight}"'
    return f"<text {place} {look}>{_safe(text)}</text>"


def _sentence(text: str) -> str:
    return f"{text[:1].upper()}{text[1:]}."


def _safe(text: str) -> str:
    return escape(printable(text))
