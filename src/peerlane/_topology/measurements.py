"""Puts measured rates in the place of a graph's labels."""

import numbers
from collections.abc import Mapping

from peerlane._topology.model import HOST, Graph, Hop, Link, Wire

_HOST_NODE = "host"
_SLOWEST, _FASTEST = 1e-9, 1e9  # beyond these, sums overflow and solvers lose their way


def checked_rate(rate: object, what: str) -> float:
    if isinstance(rate, bool) or not isinstance(rate, numbers.Real):
        raise TypeError(f"{what} must be a number of GB/s, not {rate!r}")
    if not (rate <= _FASTEST and float(rate) >= _SLOWEST):
        raise ValueError(f"{what} must be from 1e-9 to 1e9 GB/s, not {rate}")
    return float(rate)


def calibrated(
    topology: Graph,
    rates: Mapping[tuple[int, int], float],
    links: Mapping[tuple[int, int], Link],
) -> Graph:
    """A copy with these `links`, in which each measured hop runs at exactly its rate.

    The hop gets a wire of its own with that rate. A wire that it shares carries what its fastest
    hop has shown, and no more unless an unmeasured hop still depends on its label.
    """
    names = dict(enumerate(topology.devices)) | {HOST: _HOST_NODE}
    hops, nodes = dict(topology.hops), dict(topology.nodes)
    shown: dict[Wire, float] = {}
    for (i, j), rate in rates.items():
        hop, own = hops.get((i, j), Hop("host", ())), (names[i], names[j])
        if own not in hop.wires:
            at = 0 if i == HOST else 1  # a hop still starts and ends with its GPUs' ports
            hop = hops[i, j] = Hop(hop.kind, (*hop.wires[:at], own, *hop.wires[at:]), hop.direct)
        if HOST in (i, j):
            nodes[_HOST_NODE] = "pcie"  # a port to memory, and no further processor
        for wire in hop.wires:
            shown[wire] = max(rate, shown.get(wire, 0))
    labelled = {wire for pair, hop in hops.items() if pair not in rates for wire in hop.wires}
    for wire in labelled.intersection(shown):
        shown[wire] = max(shown[wire], topology.capacities[wire])
    capacities = topology.capacities | shown
    return Graph(topology.devices, links, hops, capacities, nodes, topology.notes)
