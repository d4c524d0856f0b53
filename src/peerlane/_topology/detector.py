"""Finds out, by sending bytes, how two devices are connected."""

import itertools
import logging
import os
from collections.abc import Iterable
from dataclasses import dataclass

from peerlane._devices import links
from peerlane._devices.device import Device, remote_among
from peerlane._devices.host import host_near
from peerlane._devices.links import Pair
from peerlane._devices.registry import DeviceLike, device
from peerlane._runtime.component import Component, in_thread


@dataclass(frozen=True)
class P2PConnectionCapability:
    """Describes one direction of the link between two devices, as a probe has found it."""

    direct: bool
    """Whether transfers use the link. If not, they are staged through host memory."""
    kind: str
    """The kind of link, such as `"host memory"` or `"PCIe 4 x16"`.

    Between two GPUs it is written as in `nvidia-smi topo -m`, such as `"NV2"` or `"SYS"`.
    """
    gb_per_s: float
    """The rate of the probe's one small copy, in GB/s. A staged link has its slower hop's rate."""
    verified: bool
    """Whether a test pattern has crossed the link intact in both directions."""
    reason: str
    """An explanation of why the link is direct or staged, for people to read."""


class P2PCapabilityDetector(Component):
    """Finds out how two devices are connected, by sending a test pattern between them.

    Most programs use `fabric.detector` instead of making a detector. Each pair is probed on first
    use, and the answer is remembered. If the link between two GPUs fails its probe, transfers
    between them are staged through host memory. Setting `PEERLANE_P2P=0` stages all transfers
    between GPUs.

    Args:
        logger: The logger to use instead of `peerlane.topology`.

    Example:
        ```python
        import peerlane as pl

        with pl.Fabric() as fabric:
            link = fabric.detector.capability(fabric.devices[0], fabric.devices[-1])
            print(link.kind, link.direct, link.gb_per_s, link.reason)
        ```
    """

    def __init__(self, *, logger: logging.Logger | None = None) -> None:
        super().__init__(logger, "topology")
        self._known: dict[Pair, P2PConnectionCapability] = {}
        self._connected: set[Pair] = set()

    def __repr__(self) -> str:
        return f"<P2PCapabilityDetector, {len(self._known)} links known>"

    def capability(self, a: DeviceLike, b: DeviceLike) -> P2PConnectionCapability:
        """Returns the link from device `a` to device `b`, and probes it if it is not yet known.

        Asking does not initialize a GPU in this process: a GPU that the process has not used is
        probed from a helper process, which can take seconds.

        Raises:
            UnknownDeviceError: There is no such device.
            DeviceError: The probe failed on a link that staging cannot replace, such as the link
                between a GPU and the host.
        """
        pair = device(a), device(b)
        return self.capabilities([pair])[pair]

    async def acapability(self, a: DeviceLike, b: DeviceLike) -> P2PConnectionCapability:
        """This is the async version of `capability`. If it is cancelled, the probe goes on."""
        return await in_thread(self.capability, device(a), device(b))

    def matrix(
        self, devices: Iterable[DeviceLike]
    ) -> dict[str, dict[str, P2PConnectionCapability]]:
        """Returns every link among `devices`, as `{source id: {target id: capability}}`.

        Call it at start-up to keep the probes out of the first transfers. It raises what
        `capability` does.
        """
        ends = list(map(device, devices))
        known = self.capabilities(itertools.product(ends, ends))
        return {a.id: {b.id: known[a, b] for b in ends} for a in ends}

    async def amatrix(
        self, devices: Iterable[DeviceLike]
    ) -> dict[str, dict[str, P2PConnectionCapability]]:
        """This is the async version of `matrix`. If it is cancelled, the probes go on."""
        return await in_thread(self.matrix, list(map(device, devices)))

    def connect(self, a: DeviceLike, b: DeviceLike) -> P2PConnectionCapability:
        """Makes both devices, and a direct link between them, ready for use in this process.

        Transfers do this by themselves on first use. It returns and raises what `capability` does.
        If the direct link cannot be enabled, the result says that it is staged.
        """
        source, target = device(a), device(b)
        self._check_open()
        if not self._is_connected(source, target):
            if links.are_peers(source, target):
                self.capability(source, target)  # first, as a GPU may admit one process at a time
            source.backend.open()
            target.backend.open()
            with self._lock:
                link = self.capability(source, target)
                if link.direct and (fault := links.enable(source, target)):
                    self._note((source, target), links.Probe(fault=fault))
                elif link.direct and not link.verified and _needs_a_probe(source, target):
                    self._note((source, target), links.probe_enabled(source, target))
                self._connected |= {(source, target), (target, source)}
        return self._known[source, target]

    async def aconnect(self, a: DeviceLike, b: DeviceLike) -> P2PConnectionCapability:
        """This is the async version of `connect`. If it is cancelled, the work goes on."""
        ends = device(a), device(b)
        if self._is_connected(*ends):
            return self.connect(*ends)
        return await in_thread(self.connect, *ends)

    def _is_connected(self, source: Device, target: Device) -> bool:
        return (source, target) in self._connected

    def capabilities(self, pairs: Iterable[Pair]) -> dict[Pair, P2PConnectionCapability]:
        """Returns a dict with the link for each `(source, target)` pair of `Device` objects.

        The pairs that are not yet known are probed together. It raises what `capability` does.
        """
        self._check_open()
        pairs = list(pairs)
        unknown = {frozenset(pair): pair for pair in pairs if pair not in self._known}
        if unknown:
            with self._lock:
                self._detect([pair for pair in unknown.values() if pair not in self._known])
        return {pair: self._known[pair] for pair in pairs}

    def _detect(self, pairs: list[Pair]) -> None:
        for a, b in pairs:
            if far := remote_among(a, b):
                why = f"the bytes cross the network, over {far.transport}, through staging memory"
                link = P2PConnectionCapability(False, far.transport, far.gb_per_s, False, why)
                self._known |= {(a, b): link, (b, a): link}
        pairs = [pair for pair in pairs if not remote_among(*pair)]
        if os.environ.get("PEERLANE_P2P") == "0":
            off = links.Probe(fault="PEERLANE_P2P=0 turns direct links off", offered=False)
            peers = [pair for pair in pairs if links.are_peers(*pair)]
            probes = dict.fromkeys(peers, off)
        else:
            probes = {pair: links.TRUSTED for pair in pairs if links.is_trusted(*pair)}
        wanted = [pair for pair in pairs if pair not in probes]
        probes |= zip(wanted, links.probe(wanted), strict=True)
        # Staged links are rated by their hops, which one probe process had better probe together.
        self.capabilities(
            (end, host_near(end)) for pair in probes if probes[pair].fault for end in pair
        )
        for pair, probe in probes.items():
            self._note(pair, probe)

    def _note(self, pair: Pair, probe: links.Probe) -> None:
        sound = probe.fault is None
        reason = probe.fault or "a test pattern crossed the link intact, each way"
        if probe.untested:
            reason = f"{probe.untested}, so the rate is a guess"
        found = {}
        for ends, rate in zip((pair, pair[::-1]), probe.gb_per_s, strict=True):
            rate = rate if sound else self._staged_rate(*ends)
            found[ends] = P2PConnectionCapability(
                sound, links.kind(*ends), rate, sound and not probe.untested, reason
            )
            self._log.debug("%s to %s: %s", *ends, found[ends])
        self._known |= found
        if not sound and probe.offered:
            self._log.warning("staging transfers between %s and %s: %s", *pair, reason)

    def _staged_rate(self, source: Device, target: Device) -> float:
        hops = (source, host_near(source)), (host_near(target), target)
        return min(self.capability(*hop).gb_per_s for hop in hops)

    def _after_fork(self) -> None:
        super()._after_fork()
        self._connected.clear()


def _needs_a_probe(a: Device, b: Device) -> bool:
    return links.is_offered(a, b) and not links.is_trusted(a, b)
