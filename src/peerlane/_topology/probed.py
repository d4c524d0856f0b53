"""The topology of any devices, as far as probes of their links tell."""

from collections.abc import Sequence

from peerlane._devices.device import Device
from peerlane._topology.detector import P2PCapabilityDetector
from peerlane._topology.model import Graph, Hop, Link


def probed(devices: Sequence[Device], detector: P2PCapabilityDetector) -> Graph:
    """Each link counts as a wire of its own."""
    ids, matrix = [device.id for device in devices], detector.matrix(devices)
    links, hops, capacities = {}, {}, {}
    for i, source in enumerate(ids):
        for j, target in enumerate(ids):
            found = matrix[source][target]
            links[i, j] = Link(found.kind, found.gb_per_s, found.direct)
            if i != j:
                hops[i, j] = Hop(found.kind, ((source, target),), found.direct)
                capacities[source, target] = found.gb_per_s
    return Graph(ids, links, hops, capacities, dict.fromkeys(ids, "gpu"))
