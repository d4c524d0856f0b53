"""`peerlane topo`: a machine's topology, as a matrix."""

import itertools
import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.text import Text

from peerlane._cli.machine import AsJson, Files, Gpu, Nvlink, Pcie, fail, load_topology, printable
from peerlane._errors import TopologyError
from peerlane._topology.graph import HOST, Topology

_LARGEST_MATRIX = 32
_LEGEND = {
    "NV#": ("green", "that many NVLinks"),
    "XGMI": ("green", "AMD's Infinity Fabric"),
    "PIX": ("cyan", "one PCIe switch"),
    "PXB": ("cyan", "several PCIe switches"),
    "PHB": ("yellow", "a processor's PCIe host bridge"),
    "NODE": ("yellow", "two host bridges of one processor"),
    "PCIE": ("yellow", "PCIe"),
    "SYS": ("red", "PCIe, and the link between processors"),
    "SOC": ("red", "PCIe, and the link between processors"),
    "?": ("", "the kind of link is unknown"),
}
_PARTS = {"gpu": "GPU", "nvswitch": "NVSwitch fabric", "nic": "NIC"}

Save = Annotated[
    Path | None,
    typer.Option(
        "--save", metavar="FILE", help="Also save the topology to FILE, as JSON.", readable=False
    ),
]


def topo(
    files: Files = None,
    as_json: AsJson = False,
    gpu: Gpu = None,
    nvlink: Nvlink = None,
    pcie: Pcie = None,
    save: Save = None,
) -> None:
    """Show how the GPUs of a machine are connected."""
    topology = load_topology(files, gpu, nvlink, pcie)
    if save:
        try:
            topology.save(save)
        except (OSError, TopologyError) as error:
            fail(f"cannot save {save}: {getattr(error, 'strerror', None) or error}")
    if as_json:
        print(json.dumps(_report(topology)))
        return
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    console.print(_title(topology), style="bold", end="\n\n")
    if len(topology.devices) <= _LARGEST_MATRIX:
        console.print(*_matrices(topology, console.width), sep="\n")
    else:
        console.print(*_summary(topology), "", sep="\n")
    console.soft_wrap = not console.is_terminal  # which would break prose in mid-word
    for line in _legend(topology):
        console.print(line)
    for note in topology.notes:
        console.print(f"Note: {printable(note)}")


def _pairs(topology: Topology) -> Iterator[tuple[int, int]]:
    return itertools.permutations(range(len(topology.devices)), 2)


def _report(topology: Topology) -> dict[str, object]:
    tails = [device.rpartition(":")[2] for device in topology.devices]
    printed = [int(tail) if _is_number(tail) else place for place, tail in enumerate(tails)]
    links = [
        {"source": printed[i], "target": printed[j], **vars(topology.link(i, j))}
        for i, j in _pairs(topology)
    ]
    extras = {"devices": topology.devices, "notes": topology.notes}
    return {"gpus": len(topology.devices), "links": links} | extras


def _is_number(text: str) -> bool:
    return text.isdecimal() and len(text) < 19


def _title(topology: Topology) -> str:
    if all(device.startswith("cpu:") for device in topology.devices):
        return f"No GPU, so {len(topology.devices)} host devices"
    counts = Counter(topology.nodes.values())
    return ", ".join(
        f"{n} {noun}{'s' * (n > 1)}" for kind, noun in _PARTS.items() if (n := counts[kind])
    )


def _family(kind: str | None) -> str:
    return "NV#" if kind and kind.startswith("NV") else kind or "?"


def _kind(topology: Topology, i: int, j: int) -> Text:
    kind = topology.link(i, j).kind
    style, _ = _LEGEND.get(_family(kind), ("", ""))
    return Text(printable(kind or "?") + "*" * (not topology.hops[i, j].direct), style)


def _rate(topology: Topology, i: int, j: int) -> Text:
    """One that rests on nothing but a default is not worth showing."""
    if HOST in (i, j):
        return Text(f"{topology.rate(i, j):.4g}" if (i, j) in topology.hops else "")
    known = topology.link(i, j).gb_per_s is not None
    return Text(f"{topology.rate(i, j):.4g}" if known else "?", _kind(topology, i, j).style)


def _matrices(topology: Topology, width: int) -> Iterator[Text]:
    gpus = list(range(len(topology.devices)))
    names = {i: printable(id).replace("cuda:", "GPU") for i, id in enumerate(topology.devices)}
    names[HOST] = "host"
    with_host = gpus + [HOST] * ((HOST, 0) in topology.hops)
    for title, ends, cell in ("Link", gpus, _kind), ("GB/s", with_host, _rate):
        rows = [[Text(text, "bold") for text in (title, *(names[j] for j in ends))]]
        for i in ends:
            cells = (Text("X", "dim") if i == j else cell(topology, i, j) for j in ends)
            rows.append([Text(names[i], "bold"), *cells])
        yield from _aligned(rows, width)


def _aligned(rows: list[list[Text]], width: int) -> Iterator[Text]:
    """Columns that do not fit follow in another block, as a cut or folded cell would mislead."""
    size = max(cell.cell_len for row in rows for cell in row) + 2
    fitting = max(1, width // size - 1)
    for start in range(1, len(rows[0]), fitting):
        for name, *cells in ([row[0], *row[start : start + fitting]] for row in rows):
            padded = (Text.assemble(" " * (size - cell.cell_len), cell) for cell in cells)
            yield Text.assemble(name, " " * (size - name.cell_len), *padded)
        yield Text()


def _summary(topology: Topology) -> Iterator[Text]:
    alike: dict[object, list[tuple[int, int]]] = {}
    for pair in _pairs(topology):
        alike.setdefault((topology.link(*pair).kind, topology.hops[pair].direct), []).append(pair)
    for pairs in alike.values():
        rates = [topology.rate(*pair) for pair in pairs]
        span = " to ".join(dict.fromkeys(f"{rate:.4g}" for rate in (min(rates), max(rates))))
        yield Text.assemble(_kind(topology, *pairs[0]), f": {len(pairs)} links, at {span} GB/s")
    yield Text("The matrix is too large to show; --json lists every link.", "dim")


def _legend(topology: Topology) -> Iterator[Text]:
    yield Text("A rate is that of one copy, from the row to the column.", "dim")
    families = set(map(_family, {topology.link(*pair).kind for pair in _pairs(topology)}))
    for family, (style, meaning) in _LEGEND.items():
        if family in families:
            yield Text.assemble((f"  {family:6}", style), meaning)
    if not all(hop.direct for hop in topology.hops.values()):
        yield Text(f"  {'*':6}staged through host memory")
