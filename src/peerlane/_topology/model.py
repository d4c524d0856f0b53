"""The data of a topology: GPUs, the wires between them, and the wires that each copy crosses."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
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


class Graph:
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

    def __repr__(self) -> str:
        return f"<Topology of {', '.join(self.devices)}>"

    def link(self, i: Any, j: Any) -> Link:
        """Returns the link from one device to another, each given by its number or as a device."""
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
