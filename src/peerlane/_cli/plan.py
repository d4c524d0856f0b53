"""`peerlane plan`: the routes that a transfer or a broadcast would take."""

import json
import re
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.table import Column, Table

from peerlane._cli.drawing import drawing
from peerlane._cli.machine import AsJson, Files, Gpu, Nvlink, Pcie, fail, load_topology, printable
from peerlane._planning import chunks
from peerlane._planning.explanation import gain_text, rate_text, shortfall, wires_text
from peerlane._planning.plan import Plan, Route
from peerlane._planning.planner import plan_broadcast
from peerlane._topology.graph import HOST, Topology
from peerlane._transfer.machine import Machine

_SIZE = re.compile(r"([0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20}) *(?:([kmgt])(i?))?b?")


def plan(
    files: Files = None,
    *,
    source: Annotated[
        str, typer.Option("--from", metavar="GPU", help="The source: a GPU's number, or `host`.")
    ] = "0",
    to: Annotated[
        str,
        typer.Option(
            "--to",
            metavar="GPUS",
            help="The targets: a GPU's number, a list such as 1,2,3, `all` or `host`.",
        ),
    ] = "all",
    size: Annotated[
        str,
        typer.Option(
            "--size", metavar="SIZE", help="How much data to send, such as 512, 64KiB or 1.5GB."
        ),
    ] = "1GiB",
    svg: Annotated[
        Path | None,
        typer.Option(
            "--svg", metavar="FILE", help="Also draw the routes, as an SVG picture in FILE."
        ),
    ] = None,
    gpu: Gpu = None,
    nvlink: Nvlink = None,
    pcie: Pcie = None,
    as_json: AsJson = False,
) -> None:
    """Show the fastest routes from one GPU to others.

    The output also gives the highest bandwidth that the machine's topology allows. No data is
    moved, so you can plan for a machine that you only have a report of.
    """
    nbytes = _bytes(size)
    topology = load_topology(files, gpu, nvlink, pcie)
    root = _end(topology, "--from", source)
    targets = [number for number in range(len(topology.devices)) if number != root]
    if not (to_all := to.strip().lower() == "all"):
        targets = list(dict.fromkeys(_end(topology, "--to", text) for text in to.split(",")))
    try:
        found = plan_broadcast(topology, root, nbytes, targets)
    except ValueError as error:
        fail(str(error))
    whom = "all the others" if to_all and len(targets) > 1 else ", ".join(map(_label, targets))
    title = f"{size.strip()} from {_label(root)} to {whom}"
    ends = ["host" if end == HOST else topology.devices[end] for end in (root, *targets)]
    if svg is not None:
        ways = [_way(topology, route, kinds=False) for route in found.routes]
        try:
            svg.write_text(drawing(topology, found, ends, title, ways), encoding="utf-8")
        except OSError as error:
            fail(f"cannot write {svg}: {error.strerror}")
    if as_json:
        print(json.dumps(_report(topology, found)))
    else:
        _show(topology, found, title, ends[1:])


def _bytes(size: str) -> int:
    if not (match := _SIZE.fullmatch(size.strip().lower())):
        fail(f"--size {size!r} is not a size: write one such as 512, 64KiB or 1.5GB")
    number, prefix, binary = match.groups()
    nbytes: Decimal = Decimal(number) * (1024 if binary else 1000) ** " kmgt".index(prefix or " ")
    if not prefix and nbytes != int(nbytes):
        fail(f"--size {size!r} is not a whole number of bytes: add a unit, such as MiB")
    return round(nbytes)


def _end(topology: Topology, option: str, text: str) -> int:
    text, last = text.strip(), len(topology.devices) - 1
    if text.lower() == "host":
        return HOST
    if text in topology.devices:
        return topology.number(text)
    match = re.fullmatch(r"(?:gpu *)?([0-9]{1,9})", text.lower())
    if not match or int(match[1]) > last:
        fail(f"{option} {text!r} is not in this machine: give a GPU from 0 to {last}, or host")
    return int(match[1])


def _label(number: int) -> str:
    return "the host" if number == HOST else f"GPU {number}"


def _edges(topology: Topology, route: Route) -> list[tuple[int | str, int | str, str]]:
    numbers = {id: number for number, id in enumerate(topology.devices)}
    return [(numbers.get(a, a), numbers.get(b, b), kind) for a, b, kind in route.edges]


def _way(topology: Topology, route: Route, *, kinds: bool) -> str:
    """A tree is written as its branches, each from where it leaves an earlier one."""
    branches: list[str] = []
    tips: dict[int | str, int] = {}
    for a, b, kind in _edges(topology, route):
        if a not in tips:
            tips[a] = len(branches)
            branches.append(str(a))
        tips[b] = tips.pop(a)
        branches[tips[b]] += f" -{kind}-> {b}" if kinds else f" → {b}"
    return ", ".join(branches)


def _report(topology: Topology, found: Plan) -> dict[str, Any]:
    return {
        "gb_per_s": found.gb_per_s,
        "bound_gb_per_s": found.bound_gb_per_s,
        "seconds": found.seconds,
        "routes": [
            {"gb_per_s": route.gb_per_s, "edges": _edges(topology, route)} for route in found.routes
        ],
    }


def _show(topology: Topology, found: Plan, title: str, targets: list[str]) -> None:
    shape, rival = ("Tree", "a chain") if len(targets) > 1 else ("Path", "a plain copy")
    routes = Table(Column("Rate", justify="right", no_wrap=True), shape, box=box.SIMPLE_HEAD)
    for route in found.routes:
        routes.add_row(rate_text(route.gb_per_s), printable(_way(topology, route, kinds=True)))
    part = f"{found.gb_per_s / found.bound_gb_per_s:.0%} of the bound"
    facts = {
        "Rate": f"{rate_text(found.gb_per_s)}, {part}",
        "Time": _duration(found.seconds),
        "With launches": _launched(found, targets),
        "Bound": rate_text(found.bound_gb_per_s),
        "Gap": shortfall(found),
        "Bottleneck": wires_text(found.bottleneck),
    }
    if found.baseline_gb_per_s:
        facts["Gain"] = f"{gain_text(found)} {rival} ({rate_text(found.baseline_gb_per_s)})"
    summary = Table.grid(Column(style="bold"), Column(), padding=(0, 2))
    for name, fact in facts.items():
        if fact:
            summary.add_row(name, printable(fact))
    console = Console(markup=False, highlight=False, emoji=False)
    console.print(printable(title), style="bold")
    console.print(routes, summary)
    if topology.notes:
        console.print("", *map(printable, topology.notes), sep="\n", style="dim")


def _launched(found: Plan, targets: list[str]) -> str:
    """Says what launching the chunks costs a large transfer, where that matters."""
    if found.nbytes < Machine.plans_from:
        return ""
    run = chunks.in_best_chunks(found, targets, chunks.LAUNCH_SECONDS)
    if run.seconds < 1.1 * found.seconds:
        return ""
    return f"{rate_text(run.gb_per_s)} and {_duration(run.seconds)}"


def _duration(seconds: float) -> str:
    for unit, scale in (("us", 1e6), ("ms", 1e3)):
        if seconds * scale < 999.5:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds:,.2f} s"
