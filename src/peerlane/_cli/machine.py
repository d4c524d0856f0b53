"""What the commands about a machine's wiring share: their options, loading and failing."""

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
        help="Reports about one machine, or a saved topology; - is standard input. "
        "Without any: what is piped in, or else this machine.",
        show_default=False,
    ),
]
Gpu = Annotated[
    str | None,
    typer.Option("--gpu", metavar="NAME", help="The GPUs' model, such as h100, for link rates."),
]
Nvlink = Annotated[
    float | None, typer.Option("--nvlink", metavar="GB/s", help="One NVLink's rate, one way.")
]
Pcie = Annotated[
    float | None, typer.Option("--pcie", metavar="GB/s", help="A GPU's PCIe rate, one way.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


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
