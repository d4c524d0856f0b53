"""`peerlane bench`, and how its results are shown."""

import json
from pathlib import Path
from typing import Annotated

import typer
from rich import box, filesize
from rich.console import Console
from rich.progress import Progress
from rich.table import Column, Table

from peerlane._cli import messages, placing, rehearsal, updates, weights
from peerlane._cli.bench import ROUNDS, Bench, Rate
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
from peerlane._devices.cuda import driver
from peerlane._errors import PeerlaneError
from peerlane._fabric import Fabric
from peerlane._topology.graph import Topology


def bench(
    file: Annotated[
        Path | None,
        typer.Argument(
            metavar="FILE.safetensors",
            help="The tensors to move. Without it, a transformer-shaped set is generated.",
            readable=False,
        ),
    ] = None,
    topology: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE", help="Rehearse the machine of this report instead."),
    ] = None,
    pace: Annotated[
        float | None,
        typer.Option(metavar="SHARE", help="The share of each link's rate in a rehearsal."),
    ] = None,
    gpu: Gpu = None,
    nvlink: Nvlink = None,
    pcie: Pcie = None,
    as_json: AsJson = False,
) -> None:
    """Move a model to every device and to another process, check every byte, and time queues."""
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
        with Fabric() as fabric:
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
            rates = _with_progress(run, console)
            for name, gb_per_s, intact in updates.measure(fabric, run.first_batch()):
                rates.append(Rate(name, gb_per_s, None))
                run.damaged += [name] * (not intact)
        figures = messages.measure()
        run.damaged += [figure.name for figure in figures if not figure.intact]
    except (weights.BadFileError, PeerlaneError, MemoryError, ValueError) as error:
        fail(str(error))
    if as_json:
        results = [{"name": rate.name, "value": rate.gb_per_s, "unit": "GB/s"} for rate in rates]
        results += [
            {"name": f"{queue}: {figure.name}", "value": value, "unit": figure.unit}
            for figure in figures
            for queue, value in (("queue", figure.ours), ("multiprocessing.Queue", figure.theirs))
        ]
        names = {device.id: device.name for device in fabric.devices}
        report = {"verified": not run.damaged, "bytes": run.nbytes, "results": results}
        pytorch = torch and torch.__version__
        print(json.dumps(report | {"devices": names, "pytorch": pytorch}))
    console.print(_rate_table(rates, fabric), _message_table(figures), sep="\n")
    if run.damaged:
        fail(f"{len(run.damaged)} copies came back changed, first {run.damaged[0]}", FAILED_CHECK)
    console.print(f"Every byte verified. Warm rates are medians of {ROUNDS} rounds.", style="green")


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


def _with_progress(run: Bench, console: Console) -> list[Rate]:
    hidden = console.quiet or not console.is_terminal
    # A thread that redraws the bar would take time from the copies.
    with Progress(console=console, auto_refresh=False, transient=True, disable=hidden) as progress:
        task = progress.add_task("Moving", total=run.steps)
        return run.run(lambda steps: progress.update(task, advance=steps, refresh=True))


def _table(*columns: str | Column) -> Table:
    table = Table(*columns, box=box.SIMPLE_HEAD)
    for column in table.columns:
        column.overflow = "fold"
    return table


def _number(header: str) -> Column:
    return Column(header, justify="right")


def _device_table(fabric: Fabric) -> Table:
    table = _table("Device", "Name", _number("Memory"), _number("Copy engines"))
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


def _rate_table(rates: list[Rate], fabric: Fabric) -> Table:
    by_name = {rate.name: rate.gb_per_s for rate in rates}
    names = ", ".join(dict.fromkeys(device.name for device in fabric.devices))
    compared = any(rate.peer for rate in rates)
    table = _table(f"Work, on {names}", _number("GB/s"), *[_number("Against NumPy")] * compared)
    for rate in rates:
        if rate.is_numpys:
            table.add_section()
        ratio = [f"{rate.gb_per_s / by_name[rate.peer]:.2f}x"] if rate.peer else []
        table.add_row(rate.name, f"{rate.gb_per_s:.1f}", *ratio, style="dim" * rate.is_numpys)
    return table


def _message_table(figures: list[messages.Figure]) -> Table:
    table = _table("To another process", *map(_number, ("Queue", "multiprocessing.Queue", "Gain")))
    for figure in figures:
        values = (f"{value:.3g} {figure.unit}" for value in (figure.ours, figure.theirs))
        table.add_row(figure.name, *values, f"{figure.gain:.0f}x")
    return table
