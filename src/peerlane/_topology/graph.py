"""`Topology`: GPUs, the wires between them, and the wires that each copy crosses."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

HOST = -1
"""Host memory, as one end of a hop."""

Wire = tuple[str, str]
"""One direction of a physical link, by the names of its two nodes."""


@dataclass(frozen=True)
class Link:
    """One direction between two devices, as it was printed or measured. `None` is unknown."""

    kind: str | None
    gb_per_s: float | None
    p2p: bool | None


@dataclass(frozen=True)
class Hop:
    """One copy from a device to another. It is charged to each of its wires."""

    kind: str
    wires: tuple[Wire, ...]
    direct: bool = True
    """If not, it is staged through host memory."""


class Topology:
    """A machine's wiring. It never changes. Devices are numbered by their place in `devices`."""

    def __init__(
        self,
        devices: Sequence[str],
        links: Mapping[tuple[int, int], Link],
        hops: Mapping[tuple[int, int], Hop],
        capacities: Mapping[Wire, float],
        nodes: Mapping[str, str],
        notes: Sequence[str] = (),
    ) -> None:
        self.devices = list(devices)
        """Ids, such as `cuda:0`."""
        self._links = dict(links)
        self.hops = dict(hops)
        """For each ordered pair of different devices, and for each device from and to `HOST`."""
        self.capacities = dict(capacities)
        """In GB/s."""
        self.nodes = dict(nodes)
        """The kind of each: `gpu`, `nvswitch`, `pcie`, `cpu` or `nic`. A GPU's name is its id."""
        self.notes = tuple(notes)
        """What has been assumed, and what has been set aside."""

    # The modules that make and store topologies import this one, and few programs need them.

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

        return live.detect(wiring.Overrides(gpu, nvlink_gb_per_s, pcie_gb_per_s))

    @classmethod
    def parse(
        cls,
        text: str | bytes,
        *,
        gpu: str | None = None,
        nvlink_gb_per_s: float | None = None,
        pcie_gb_per_s: float | None = None,
    ) -> Topology:
        """From a print-out of any known kind, or from what `save` wrote.

        `gpu`, such as `"h100"`, and the one-way rates of one NVLink and of a GPU's PCIe link
        replace what would be inferred. Measured rates beat them all.
        """
        from peerlane._topology import sources, wiring

        overrides = wiring.Overrides(gpu, nvlink_gb_per_s, pcie_gb_per_s)
        return sources.understand([(text, "the text")], overrides)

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
        return sources.understand(list(map(sources.fetch, (path, *more))), overrides)

    def save(self, path: str | os.PathLike[str]) -> None:
        """As versioned JSON, which `load` reads."""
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
        return calibrated(self, checked, links)

    def __repr__(self) -> str:
        return f"<Topology of {', '.join(self.devices)}>"

    def link(self, i: Any, j: Any) -> Link:
        """From one device to another, each given by its number or as a device."""
        return self._links[self.number(i), self.number(j)]

    def number(self, device: Any) -> int:
        if isinstance(device, int):
            if not 0 <= device < len(self.devices):
                raise IndexError(f"there is no device {device} in {self}")
            return device
        if str(device) not in self.devices:
            raise ValueError(f"{device} is not in {self}")
        return self.devices.index(str(device))

    def rate(self, i: int, j: int) -> float:
        """The GB/s of one copy that has the machine to itself."""
        return min(self.capacities[wire] for wire in self.hops[i, j].wires)
