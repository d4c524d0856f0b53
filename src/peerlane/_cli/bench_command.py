"""`peerlane bench`, and how its results are shown."""

import contextlib
import json
import signal
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import typer
from rich import box, filesize
from rich.console import Console
from rich.progress import Progress
from rich.table import Column, Table
from rich.text import Text

from peerlane._cli import blocks, messages, placing, rehearsal, updates, weights
from peerlane._cli.bench import Bench, Rate
from peerlane._cli.machine import (
    FAILED_CHECK,
    AsJson,
    Gpu,
    Nvlink,
    Pcie,
    fail,
    load_topology,
    printable,
)
from peerlane._cli.racing import Figure
from peerlane._devices.cuda import driver
from peerlane._devices.host import copy_threads
from peerlane._errors import PeerlaneError
from peerlane._fabric import Fabric
from peerlane._topology.graph import Topology


@dataclass(frozen=True)
class _Job:
    """A row of the last table."""

    kind: str
    label: str
    figure: Figure


@dataclass
class _Results:
    rates: list[Rate] = field(default_factory=list)
    updates: list[Figure] = field(default_factory=list)
    messages: list[Figure] = field(default_factory=list)
    blocks: list[Figure] = field(default_factory=list)
    work: dict[str, str] = field(default_factory=dict)
    """What each kind of job moved, and how."""
    notes: list[str] = field(default_factory=list)
    """What could not be measured, and why."""

    @property
    def figures(self) -> list[Figure]:
        return [*self.updates, *self.messages, *self.blocks]

    @property
    def jobs(self) -> Iterator[_Job]:
        for figure in self.updates:
            gpus = figure.name.removeprefix(updates.NAME)
            yield _Job("weights", f"Weights{gpus or ' to a worker'}", figure)
        for figure in self.messages:
            if figure.name == messages.ARRAYS:
                yield _Job("arrays", "Arrays between processes", figure)
        for figure in self.blocks:
            yield _Job("kv_blocks", f"KV blocks, {figure.name}", figure)


def bench(
    file: Annotated[
        Path | None,
        typer.Argument(
            metavar="FILE.safetensors",
            help="The model to move. By default, random weights in a transformer's shapes.",
            readable=False,
        ),
    ] = None,
    topology: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FILE",
            help="Rehearse transfers on another machine instead: host memory imitates the GPUs "
            "and links that FILE describes. FILE is a report that `peerlane topo` can read.",
        ),
    ] = None,
    pace: Annotated[
        float | None,
        typer.Option(
            metavar="SHARE",
            help="Run a rehearsal's links at this fraction of their real bandwidth, such as 0.01. "
            "By default it is chosen so that this host can keep up.",
        ),
    ] = None,
    gpu: Gpu = None,
    nvlink: Nvlink = None,
    pcie: Pcie = None,
    as_json: AsJson = False,
) -> None:
    """Measure Peerlane beside its rivals on this machine.

    It times three jobs: weights from a trainer to a worker, arrays between processes, and KV-cache
    blocks between a device, the host and a disk. It also times plain copies between all devices.
    The exit status is 1 if any data arrives changed, and 2 for bad input.
    """
    if topology:
        if file is not None:
            fail("a rehearsal moves its own bytes; leave out the model, or --topology")
        _rehearse(load_topology(topology, gpu, nvlink, pcie), pace, as_json)
        return
    if any(option is not None for option in (pace, gpu, nvlink, pcie)):
        fail("--pace, --gpu, --nvlink and --pcie are for a rehearsal; add --topology FILE")
    console = Console(markup=False, highlight=False, emoji=False, quiet=as_json)
    try:
        tensors = weights.generated() if file is None else weights.from_file(file)
        with _tidy_when_killed(), Fabric() as fabric:
            run = Bench(fabric, tensors)
            console.print(_device_table(fabric), _link_table(fabric), sep="\n")
            if fabric.devices[0].capabilities.host_accessible and (cause := driver.missing()):
                console.print(f"No GPU is used: {cause}", style="dim")
            origin = (
                "generated in a transformer's shapes"
                if file is None
                else f"from {printable(file.name)}"
            )
            console.print(f"{len(tensors)} tensors, {filesize.decimal(run.nbytes)}, {origin}")
            if torch := placing.pytorch_for(fabric.devices[0]):
                console.print(f"On GPUs they are CUDA tensors of PyTorch {torch.__version__}.")
            results = _measure(fabric, run, console)
    except (PeerlaneError, MemoryError, OSError, ValueError) as error:
        fail(str(error))
    damaged = run.damaged + [figure.name for figure in results.figures if not figure.intact]
    if as_json:
        report = {
            "verified": not damaged,
            "bytes": run.nbytes,
            "results": list(_json_rows(results)),
            "devices": {device.id: device.name for device in fabric.devices},
            "pytorch": torch and torch.__version__,
            "jobs": [_json_job(job, results.work[job.kind]) for job in results.jobs],
            "notes": results.notes,
        }
        print(json.dumps(report))
    _show(results, fabric, console)
    if damaged:
        fail(f"{len(damaged)} copies came back changed, first {damaged[0]}", FAILED_CHECK)
    console.print("Every byte verified. Rates are medians of warm rounds.", style="green")


@contextlib.contextmanager
def _tidy_when_killed() -> Iterator[None]:
    """`kill` and a closed terminal unwind the stack as Ctrl-C does, which removes the files."""
    fatal = [n for n in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) is signal.SIG_DFL]
    for number in fatal:
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)


def _measure(fabric: Fabric, run: Bench, console: Console) -> _Results:
    results = _Results()
    with _progress(console, "Copies", run.steps) as advance:
        results.rates = run.run(advance)
    with _progress(console, "The three jobs", 3) as advance:
        batch = run.first_batch()
        tensors, nbytes = len(batch), sum(tensor.nbytes for tensor in batch)
        results.updates = list(updates.measure(fabric, batch))
        del batch
        advance(1)
        results.messages = messages.measure()
        advance(1)
        count = blocks.count_for(nbytes)
        results.blocks = blocks.measure(fabric, count, results.notes)
    results.notes += dict.fromkeys(note for figure in results.figures for note in figure.notes)
    if not fabric.devices[0].capabilities.host_accessible:
        results.notes.append(
            "NCCL, the usual way to send weights between GPUs, is not measured."
            if placing.pytorch_for(fabric.devices[0])
            else "The rivals can reach a GPU only through PyTorch. Install its CUDA build."
        )
    results.work = {
        "weights": f"{tensors} tensors ({filesize.decimal(nbytes)}) go into a model in another "
        "process.",
        "arrays": "NumPy arrays of 1 MiB go through a queue, and the receiver reads each.",
        "kv_blocks": f"{count} scattered blocks of {blocks.BLOCK_BYTES // 1024} KiB move in each "
        f"of {blocks.LAYERS} layers.",
    }
    if len(results.blocks) > 2:
        results.work["kv_blocks"] += (
            f" The disk is a file in {blocks.directory()}, in the page cache."
        )
    return results


def _json_rows(results: _Results) -> Iterator[dict[str, Any]]:
    rows: list[tuple[str, float | None, str]] = []
    rows += [(rate.name, rate.gb_per_s, "GB/s") for rate in results.rates]
    rows += [(figure.name, figure.ours, figure.unit) for figure in results.updates]
    for figure in results.messages:
        rows.append((f"queue: {figure.name}", figure.ours, figure.unit))
        rows.append((f"{messages.RIVAL}: {figure.name}", figure.theirs, figure.unit))
    return ({"name": name, "value": value, "unit": unit} for name, value, unit in rows if value)


def _json_job(job: _Job, work: str) -> dict[str, Any]:
    figure = job.figure
    return {
        "job": job.kind,
        "name": job.label,
        "work": work,
        "value": figure.ours,
        "unit": figure.unit,
        "rival": figure.rival,
        "rival_value": figure.theirs,
        "ratio": figure.ratio,
    }


def _show(results: _Results, fabric: Fabric, console: Console) -> None:
    """The jobs come last, so that they are on the screen when the command ends."""
    small = [figure for figure in results.messages if figure.name != messages.ARRAYS]
    console.print(_rate_table(results.rates), _message_table(small), sep="\n")
    console.rule("The three jobs", align="left", style="none")
    console.print("", _job_table(list(results.jobs)), "", sep="\n")
    named: dict[str, list[str]] = {}
    for device in fabric.devices:
        named.setdefault(device.name, []).append(device.id)
    devices = "; ".join(f"{', '.join(ids)} ({name})" for name, ids in named.items())
    if fabric.devices[0].capabilities.host_accessible:
        devices += ". No GPU was used"
    legend = Table.grid(Column(no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    legend.add_row("Devices", f"{devices}.")
    legend.add_row("Threads", f"Peerlane copies with {copy_threads()}, and NumPy with one.")
    for label, work in zip(("Weights", "Arrays", "KV blocks"), results.work.values(), strict=True):
        legend.add_row(label, printable(work))
    for note in results.notes:
        legend.add_row("Note", printable(note), style="yellow")
    console.print(legend, "", sep="\n")


def _rehearse(topology: Topology, pace: float | None, as_json: bool) -> None:
    try:
        pace, nbytes, figures = rehearsal.measure(topology, pace)
    except (PeerlaneError, MemoryError, ValueError) as error:
        fail(str(error))
    intact = all(figure.intact for figure in figures)
    if as_json:
        results = [
            {"name": f"rehearsed {each.name}", "value": each.gb_per_s, "unit": "GB/s"}
            for each in figures
        ]
        report = {"verified": intact, "bytes": nbytes, "results": results}
        print(json.dumps(report | {"rehearsed": True, "pace": pace}))
    else:
        table = _table("Rehearsed, not measured on GPUs", *map(_number, ("GB/s", "Bound", "Share")))
        for each in figures:
            share = f"{each.gb_per_s / each.bound_gb_per_s:.0%}"
            table.add_row(each.name, f"{each.gb_per_s:.1f}", f"{each.bound_gb_per_s:.1f}", share)
        method = f"Host memory at {pace:.2g} of each link's rate; the figures are scaled back up."
        if figures[0].gb_per_s < figures[0].bound_gb_per_s / 2:
            method += " The host may be the limit: try a lower --pace."
        Console(markup=False, highlight=False).print(table, method, sep="\n")
    if not intact:
        fail("a copy came back changed", FAILED_CHECK)


@contextlib.contextmanager
def _progress(console: Console, title: str, total: int) -> Iterator[Callable[[int], None]]:
    if console.quiet or not console.is_terminal:
        yield lambda _: None
        return
    # A thread that redraws the bar would take time from the copies.
    with Progress(console=console, auto_refresh=False, transient=True) as progress:
        task = progress.add_task(title, total=total)
        yield lambda steps: progress.update(task, advance=steps, refresh=True)


def _table(*columns: str | Column, **options: Any) -> Table:
    table = Table(*columns, box=box.SIMPLE_HEAD, **options)
    for column in table.columns:
        column.overflow = "fold"
    return table


def _number(header: str) -> Column:
    return Column(header, justify="right")


def _device_table(fabric: Fabric) -> Table:
    table = _table("Device", "Name", _number("Memory"), _number("Parallel copies"))
    for device in fabric.devices:
        offers = device.capabilities
        memory = filesize.decimal(offers.memory_bytes)
        table.add_row(device.id, device.name, memory, str(offers.copy_engines))
    return table


def _link_table(fabric: Fabric) -> Table:
    table = _table("Link", "Kind", "Route", "Why")
    for source, row in fabric.detector.matrix(fabric.devices).items():
        for target, link in row.items():
            if source != target:
                route = "direct" if link.direct else "staged"
                table.add_row(f"{source} -> {target}", link.kind, route, link.reason)
    return table


def _rate_table(rates: list[Rate]) -> Table:
    by_name = {rate.name: rate.gb_per_s for rate in rates}
    compared = any(rate.peer for rate in rates)
    table = _table("Copies of the model", _number("GB/s"), *[_number("Against NumPy")] * compared)
    for rate in rates:
        if rate.is_numpys:
            table.add_section()
        ratio = [f"{rate.gb_per_s / by_name[rate.peer]:.2f}x"] if rate.peer else []
        table.add_row(rate.name, f"{rate.gb_per_s:.1f}", *ratio, style="dim" * rate.is_numpys)
    return table


def _message_table(figures: list[Figure]) -> Table:
    table = _table("To another process", *map(_number, ("Peerlane", messages.RIVAL, "Ratio")))
    for figure in figures:
        values = (
            f"{each:.3g} {figure.unit}" if each else "-" for each in (figure.ours, figure.theirs)
        )
        table.add_row(figure.name, *values, _ratio(figure))
    return table


def _job_table(jobs: list[_Job]) -> Table:
    columns = "Job", _number("Peerlane\nGB/s"), "Rival", _number("Rival\nGB/s"), _number("Ratio")
    table = _table(*columns, show_edge=False, padding=(0, 1, 0, 0), pad_edge=False)
    for job in jobs:
        figure = job.figure
        theirs = f"{figure.theirs:.2f}" if figure.theirs else "-"
        rival = printable(figure.rival or "not measured")
        table.add_row(job.label, f"{figure.ours:.2f}", rival, theirs, _ratio(figure))
    return table


def _ratio(figure: Figure) -> Text:
    if figure.ratio is None:
        return Text("-")
    factor = f"{max(figure.ratio, 1 / figure.ratio):.1f}"
    if factor == "1.0":
        return Text("the same")
    return (
        Text(f"{factor}x faster", "green") if figure.ratio > 1 else Text(f"{factor}x slower", "red")
    )
