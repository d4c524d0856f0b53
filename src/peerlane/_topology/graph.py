"""`Topology`: a machine's wiring, and the ways to detect, read and save one."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace

from peerlane._topology.model import HOST as HOST
from peerlane._topology.model import Graph
from peerlane._topology.model import Hop as Hop
from peerlane._topology.model import Link as Link
from peerlane._topology.model import Wire as Wire


class Topology(Graph):
    """A machine's wiring. It never changes. Devices are numbered by their place in `devices`."""

    # Few programs need the modules that make and store topologies, so they load late.

    @classmethod
    def detect(
        cls,
        *,
        gpu: str | None = None,
        nvlink_gb_per_s: float | None = None,
        pcie_gb_per_s: float | None = None,
    ) -> Topology:
        """The GPUs that this process can see, or else the host devices. No GPU is touched."""
        from peerlane._topology import live, wiring

        return topology_of(live.detect(wiring.Overrides(gpu, nvlink_gb_per_s, pcie_gb_per_s)))

    @classmethod
    def parse(
        cls,
        text: str | bytes,
        *,
        gpu: str | None = None,
        nvlink_gb_per_s: float | None = None,
        pcie_gb_per_s: float | None = None,
    ) -> Topology:
        """Reads a report of any known kind, or what `save` wrote.

        `gpu`, such as `"h100"`, and the one-way rates of one NVLink and of a GPU's PCIe link
        replace what would be inferred. Measured rates beat them all.
        """
        from peerlane._topology import sources, wiring

        overrides = wiring.Overrides(gpu, nvlink_gb_per_s, pcie_gb_per_s)
        return topology_of(sources.understand([(text, "the text")], overrides))

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *more: str | os.PathLike[str],
        gpu: str | None = None,
        nvlink_gb_per_s: float | None = None,
        pcie_gb_per_s: float | None = None,
    ) -> Topology:
        """Like `parse`, from files about one machine. `-` is standard input."""
        from peerlane._topology import sources, wiring

        overrides = wiring.Overrides(gpu, nvlink_gb_per_s, pcie_gb_per_s)
        return topology_of(sources.understand(list(map(sources.fetch, (path, *more))), overrides))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes it as versioned JSON, which `load` reads."""
        from peerlane._topology import sources

        sources.store(self, path)

    def measured(self, rates: Mapping[tuple[int, int], float]) -> Topology:
        """A copy in which these one-way GB/s replace the labels. `HOST` may be an end."""
        from peerlane._topology.measurements import calibrated, checked_rate

        checked, links = {}, dict(self._links)
        for ends, rate in rates.items():
            i, j = (HOST if end == HOST else self.number(end) for end in ends)
            if i == j:
                raise ValueError(f"a rate is measured between two different devices, not {ends}")
            checked[i, j] = checked_rate(rate, f"the rate from {i} to {j}")
            if HOST not in (i, j):
                links[i, j] = replace(links[i, j], gb_per_s=checked[i, j])
        return topology_of(calibrated(self, checked, links))


def topology_of(graph: Graph) -> Topology:
    topology = Topology.__new__(Topology)
    vars(topology).update(vars(graph))
    return topology
