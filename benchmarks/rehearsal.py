"""A rehearsed DGX-1: `python -m benchmarks.rehearsal [--write FILE]`. No figure is a GPU's."""

import argparse
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path

import peerlane as pl
from benchmarks import machines
from benchmarks.timing import GIB, HEADER, MIB, Row, rewrite
from peerlane._cli.rehearsal import Stage, fastest_chain

PACE, NVLINK_BOUND = 0.0005, 6 * 25.0
SLOWED = [(0, 4), (3, 7), (3, 2)]


def rate(run: Callable[[], tuple[float, bool]]) -> float:
    rates, intact = zip(*(run() for _ in range(3)), strict=True)
    assert all(intact)
    return statistics.median(rates)


def row(work: str, ours: float, peer: str, theirs: float, at_least: float | None = None) -> Row:
    return Row(work, f"{ours:.0f} GB/s", peer, f"{theirs:.0f} GB/s", ours / theirs, at_least)


def rows() -> Iterator[Row]:
    topology = pl.Topology.parse(machines.dgx1())
    with pl.Fabric.rehearse(topology, PACE) as fabric:
        stage, order = Stage(fabric, PACE, 128 * MIB), fastest_chain(topology)
        transfer, broadcast = rate(stage.transfer), rate(stage.broadcast)
        yield row("GPU 0 to 7", transfer, "the NVLink bound", NVLINK_BOUND, 0.9)
        yield row(
            "GPU 0 to 7", transfer, "a plain copy", rate(lambda: stage.transfer("direct", 0.1))
        )
        yield row("broadcast", broadcast, "the NVLink bound", NVLINK_BOUND, 0.9)
        yield row(
            "broadcast", broadcast, "a pipelined chain", rate(lambda: stage.chain(order, 0.5))
        )
        for a, b in SLOWED:
            slowed = topology.measured({(a, b): topology.rate(a, b) / 10})
            fabric.throttle(f"cpu:{a}", f"cpu:{b}", 0.1)
            for work, run, plan in (
                ("GPU 0 to 7", stage.transfer, pl.plan_transfer(slowed, 0, 7, GIB)),
                ("broadcast", stage.broadcast, pl.plan_broadcast(slowed, 0, GIB)),
            ):
                work = f"{work}, {topology.link(a, b).kind} from {a} to {b} at a tenth"
                yield row(work, rate(run), "the new bound", plan.bound_gb_per_s, 0.8)
            fabric.throttle(f"cpu:{a}", f"cpu:{b}", 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", type=Path, help="a page whose marked table is replaced")
    page = parser.parse_args().write
    lines = ["Rehearsed, not measured on GPUs:", "", *HEADER, *map(str, rows())]
    print(*lines, sep="\n")
    if page:
        rewrite(page, "make bench-rehearsal", lines)


if __name__ == "__main__":
    main()
