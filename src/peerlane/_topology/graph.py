"""`Topology`: devices, and the links between them."""

from collections.abc import Sequence
from dataclasses import dataclass

from peerlane._devices import registry
from peerlane._devices.device import Device
from peerlane._devices.registry import DeviceLike
from peerlane._topology.detector import P2PCapabilityDetector


@dataclass(frozen=True)
class Link:
    """One direction of the connection between two devices."""

    kind: str
    gb_per_s: float
    p2p: bool


class Topology:
    def __init__(self, devices: Sequence[Device], detector: P2PCapabilityDetector) -> None:
        self.devices = list(devices)
        self._links = [
            [Link(link.kind, link.gb_per_s, link.direct) for link in row.values()]
            for row in detector.matrix(devices).values()
        ]

    def __repr__(self) -> str:
        return f"<Topology of {', '.join(map(str, self.devices))}>"

    def link(self, i: int | DeviceLike, j: int | DeviceLike) -> Link:
        """From one device to another, each given as itself or by its place in `devices`."""
        return self._links[self._place(i)][self._place(j)]

    def _place(self, device: int | DeviceLike) -> int:
        if not isinstance(device, int):
            if (found := registry.device(device)) not in self.devices:
                raise ValueError(f"{found} is not in {self}")
            return self.devices.index(found)
        if not 0 <= device < len(self.devices):
            raise IndexError(f"there is no device {device} in {self}")
        return device
