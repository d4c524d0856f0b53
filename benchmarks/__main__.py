"""Runs the benchmarks and prints their table: `python -m benchmarks [NAME...] [--write FILE]`."""

import argparse
from pathlib import Path

import peerlane as pl
from benchmarks import (
    copies,
    footprint,
    planning,
    pytorch,
    replicas,
    resharding,
    scale,
    scheduling,
    steps,
    weights,
)
from benchmarks.timing import HEADER, machine, rewrite

CASES = {
    case.__name__: case
    for case in (
        copies.into_existing,
        copies.create,
        copies.blocks,
        copies.medium,
        copies.small,
        steps.structured,
        steps.idle_receivers,
        footprint.allocate,
        scheduling.urgent,
        scheduling.pending,
        scheduling.live_buffers,
        scheduling.tracing,
        planning.broadcast_planning,
        weights.weight_sync,
        resharding.resharding,
        resharding.modules,
        resharding.overlap_planning,
        replicas.stale_ranges,
        replicas.placement,
        pytorch.data_loader,
        pytorch.load_gpt2,
        scale.tenfold,
        footprint.churn,
        footprint.importing,
        footprint.idle,
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(CASES))
    parser.add_argument("--write", type=Path, help="a page whose marked table is replaced")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(CASES):
        parser.error(f"no benchmark is called {', '.join(unknown)}")
    lines = [machine(), "", *HEADER]
    print(*lines, sep="\n")
    for name in arguments.names or CASES:
        with pl.Fabric(["cpu:0", "cpu:1"]) as fabric:
            for row in CASES[name](fabric):
                lines.append(str(row))
                print(lines[-1], flush=True)
    if arguments.write:
        rewrite(arguments.write, "make bench", lines)


main()
