"""What the commands about a machine's topology share: their options, loading and failing."""

import contextlib
import sys
from typing import Annotated, NoReturn

import typer

from peerlane._errors import PeerlaneError, TopologyError
from peerlane._topology.graph import Topology, topology_of

FAILED_CHECK, BAD_INPUT = 1, 2

Files = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="FILE",
        help="Reports that describe one machine, such as the output of `nvidia-smi topo -m`, or a "
        "topology saved with `peerlane topo --save`. Use - for standard input. Without FILE, the "
        "command reads piped input if there is any, and otherwise examines this machine.",
        show_default=False,
    ),
]
Gpu = Annotated[
    str | None,
    typer.Option(
        "--gpu",
        metavar="NAME",
        help="The GPU model, such as h100. It determines the bandwidth of the links.",
    ),
]
Nvlink = Annotated[
    float | None,
    typer.Option(
        "--nvlink", metavar="GB/s", help="Override the bandwidth of one NVLink, in one direction."
    ),
]
Pcie = Annotated[
    float | None,
    typer.Option(
        "--pcie", metavar="GB/s", help="Override the PCIe bandwidth of each GPU, in one direction."
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]


def load_topology(
    files: list[str] | None, gpu: str | None, nvlink: float | None, pcie: float | None
) -> Topology:
    """Ends the command if the input is bad."""
    from peerlane._topology import sources, wiring  # other commands have no use for the readers

    try:
        overrides = wiring.Overrides(gpu, nvlink, pcie)
        if files:
            return topology_of(sources.understand(list(map(sources.fetch, files)), overrides))
        piped: sources.Source = "", ""
        if sys.stdin and not sys.stdin.isatty():
            with contextlib.suppress(TopologyError):  # as under nohup, where it cannot be read
                piped = sources.fetch("-")
        if piped[0].strip():
            return topology_of(sources.understand([piped], overrides))
        return Topology.detect(gpu=gpu, nvlink_gb_per_s=nvlink, pcie_gb_per_s=pcie)
    except (PeerlaneError, ValueError) as error:
        fail(str(error), BAD_INPUT)


def printable(text: str) -> str:
    """Text from a file must not steer the terminal."""
    return "".join(letter if letter.isprintable() else " " for letter in text)


def fail(cause: str, status: int = BAD_INPUT) -> NoReturn:
    print(f"peerlane: {printable(cause)}", file=sys.stderr)
    sys.exit(status)
