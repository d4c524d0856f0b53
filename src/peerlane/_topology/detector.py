"""Finds out, by sending bytes, how two devices are connected."""

import logging
import os
from collections.abc import Iterable
from dataclasses import dataclass

from peerlane._component import Component, in_thread
from peerlane._devices.device import Device
from peerlane._devices.registry import DeviceLike, device
from peerlane._errors import DeviceError


@dataclass(frozen=True)
class P2PConnectionCapability:
    """One direction of the link between two devices."""

    direct: bool
    """Whether transfers use the link. If not, they are staged through host memory."""
    kind: str
    gb_per_s: float
    """The rate of the probe: a small copy by one thread."""
    verified: bool
    """Whether a pattern has crossed the link intact in both directions."""
    reason: str


class P2PCapabilityDetector(Component):
    """Probes each pair of devices on first use, and remembers the answer."""

    def __init__(self, *, logger: logging.Logger | None = None) -> None:
        super().__init__(logger, "topology")
        self._known: dict[tuple[Device, Device], P2PConnectionCapability] = {}

    def capability(self, a: DeviceLike, b: DeviceLike) -> P2PConnectionCapability:
        """The link from `a` to `b`."""
        source, target = device(a), device(b)
        with self._lock:
            self._check_open()
            if (source, target) not in self._known:
                self._detect(source, target)
            return self._known[source, target]

    async def acapability(self, a: DeviceLike, b: DeviceLike) -> P2PConnectionCapability:
        return await in_thread(self.capability, a, b)

    def matrix(
        self, devices: Iterable[DeviceLike]
    ) -> dict[str, dict[str, P2PConnectionCapability]]:
        """Every link among `devices`, as `{source id: {target id: capability}}`."""
        ids = [device(each).id for each in devices]
        return {a: {b: self.capability(a, b) for b in ids} for a in ids}

    async def amatrix(
        self, devices: Iterable[DeviceLike]
    ) -> dict[str, dict[str, P2PConnectionCapability]]:
        return await in_thread(self.matrix, devices)

    def _detect(self, a: Device, b: Device) -> None:
        try:
            probes = {pair: pair[0].backend.probe(pair[1]) for pair in {(a, b), (b, a)}}
        except OSError as error:
            raise DeviceError(
                f"cannot probe the link between {a} and {b}: {error.strerror}; "
                "check the limits on memory and open files (ulimit -a)"
            ) from error
        verified = all(probe.intact for probe in probes.values())
        if not verified:
            direct, reason = False, "a test pattern arrived damaged"
            self._log.warning("staging transfers between %s and %s: %s", a, b, reason)
        elif a != b and os.environ.get("PEERLANE_P2P") == "0":
            direct, reason = False, "PEERLANE_P2P=0 turns direct links off"
        else:
            direct, reason = True, "a test pattern crossed the link intact, each way"
        for (source, target), probe in probes.items():
            found = P2PConnectionCapability(direct, probe.link, probe.gb_per_s, verified, reason)
            self._known[source, target] = found
            self._log.debug("%s to %s: %s", source, target, found)
