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
    """Describes one direction between two devices of a `Topology`, as reported or measured."""

    kind: str | None
    """The report's label for the link, such as `"NV2"` or `"SYS"`, or None if it has none."""
    gb_per_s: float | None
    """The measured rate in GB/s, or else the rate that the label implies, or None."""
    p2p: bool | None
    """Whether peer-to-peer access is possible, or None if the report does not say."""


@dataclass(frozen=True)
class Hop:
    """One copy from a device to another. It is charged to each of its wires."""

    kind: str
    wires: tuple[Wire, ...]
    direct: bool = True
    """If not, it is staged through host memory."""


class Graph:
    """Holds the data of a `Topology`. Devices are numbered by their place in `devices`."""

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
        """The ids of the devices, such as `"cuda:0"`. A device's number is its index here."""
        self._links = dict(links)
        self.hops = dict(hops)
        """The physical links that a plain copy crosses, for each pair `(i, j)` of devices.

        The keys are device numbers, with -1 for host memory. Each value has a `kind`, the `wires`
        that are keys of `capacities`, and `direct`, which is False if it is staged.
        """
        self.capacities = dict(capacities)
        """The GB/s of each direction of each physical link, by the names of its two nodes."""
        self.nodes = dict(nodes)
        """The kind of each node by its name: `gpu`, `nvswitch`, `pcie`, `cpu` or `nic`.

        A GPU's name is its id.
        """
        self.notes = tuple(notes)
        """Sentences that say what was assumed, and which parts of a report were ignored."""

    def __repr__(self) -> str:
        return f"<Topology of {', '.join(self.devices)}>"

    def link(self, i: Any, j: Any) -> Link:
        """Returns the link from device `i` to device `j`, as it was reported or measured.

        Each device is given as for `number`, which also says what is raised.
        """
        return self._links[self.number(i), self.number(j)]

    def number(self, device: Any) -> int:
        """Returns the index in `devices` of a device, given as a number, an id or a `Device`.

        Raises:
            IndexError: The number is out of range.
            ValueError: The device is not in this topology.
        """
        if isinstance(device, int):
            if not 0 <= device < len(self.devices):
                raise IndexError(f"there is no device {device} in {self}")
            return device
        if str(device) not in self.devices:
            raise ValueError(f"{device} is not in {self}")
        return self.devices.index(str(device))

    def rate(self, i: int, j: int) -> float:
        """Returns the GB/s of a plain copy from device `i` to device `j` on an idle machine.

        Both are device numbers, or -1 for host memory.

        Raises:
            KeyError: The numbers are not those of two different devices of this topology.
        """
        return min(self.capacities[wire] for wire in self.hops[i, j].wires)
