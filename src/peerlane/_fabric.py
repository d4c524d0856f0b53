"""`Fabric`: every component, wired together."""

import logging
import os
from collections.abc import Iterable
from typing import Self

from peerlane._arrays.buffer import P2PBuffer, open_shared, share
from peerlane._arrays.handles import BufferHandle
from peerlane._buffers.factory import P2PBufferFactory
from peerlane._coherence.manager import P2PMemoryCoherenceManager
from peerlane._devices import quarantine, registry
from peerlane._devices.device import Device
from peerlane._devices.registry import DeviceLike
from peerlane._memory.pool import DeviceBufferPool
from peerlane._network.network import Network
from peerlane._queues.factory import P2PMessageQueueFactory
from peerlane._runtime.component import Component, in_thread
from peerlane._topology.detector import P2PCapabilityDetector
from peerlane._topology.graph import Topology
from peerlane._tracing import Trace
from peerlane._transfer import calibration
from peerlane._transfer.machine import Machine, Rehearsal, Relays
from peerlane._transfer.scheduler import P2PTransferScheduler
from peerlane._transfer.transfer import Transfer


class Fabric(Component):
    """The components for a set of devices: by default every GPU, or else `cpu:0` and `cpu:1`.

    Any device serves in every fabric, listed or not, and no GPU is touched until it is used.
    `memory_limit` is bytes for each device. `relays` lists the GPUs that may carry others'
    traffic, or is "all"; by default, those that this process already uses.

    `network` names the one interface through which this process reaches other hosts, and is
    reached by them. Trusted networks only: NIXL has no authentication, so whoever reaches its port
    can read and write the whole process. A host that is silent for `network_timeout` seconds
    counts as lost.
    """

    devices: list[Device]
    detector: P2PCapabilityDetector
    scheduler: P2PTransferScheduler
    buffers: P2PBufferFactory
    coherence: P2PMemoryCoherenceManager
    queues: P2PMessageQueueFactory
    network: Network | None

    def __init__(
        self,
        devices: Iterable[DeviceLike] | None = None,
        *,
        memory_limit: int | None = None,
        relays: Relays = None,
        network: str | None = None,
        network_timeout: float = 10.0,
        logger: logging.Logger | None = None,
    ) -> None:
        machine = Machine(P2PCapabilityDetector(logger=logger), relays)
        chosen = registry.select(devices)
        end = None if network is None else Network(network, network_timeout, logger=logger)
        try:
            self._assemble(chosen, machine, memory_limit, logger, end)
        except BaseException:
            if end:
                end.close()
            raise

    @classmethod
    def rehearse(
        cls,
        topology: Topology,
        pace: float,
        *,
        memory_limit: int | None = None,
        relays: Relays = None,
        logger: logging.Logger | None = None,
    ) -> Self:
        """A fabric in which `cpu:N` stands for GPU N, and each link has `pace` times its rate."""
        machine = Rehearsal(P2PCapabilityDetector(logger=logger), topology, pace, relays)
        fabric = cls.__new__(cls)
        fabric._assemble(list(machine.devices), machine, memory_limit, logger)
        return fabric

    def _assemble(
        self,
        devices: list[Device],
        machine: Machine,
        memory_limit: int | None,
        logger: logging.Logger | None,
        network: Network | None = None,
    ) -> None:
        super().__init__(logger, "fabric")
        self.network = network and self._own(network)  # first, so that it closes last
        self.devices, self._machine = devices, machine
        self.detector = self._own(machine.detector)
        self.scheduler = self._own(
            P2PTransferScheduler(self.detector, machine=machine, logger=logger)
        )
        self.buffers = self._own(
            P2PBufferFactory(
                self.detector, scheduler=self.scheduler, memory_limit=memory_limit, logger=logger
            )
        )
        self.coherence = self._own(P2PMemoryCoherenceManager(buffers=self.buffers, logger=logger))
        self.queues = self._own(
            P2PMessageQueueFactory(self.detector, buffers=self.buffers, logger=logger)
        )
        for device in self.devices:
            self.pool(device)

    def __repr__(self) -> str:
        state = ", closed" if self._closed else ""
        state = ", rehearsing" * isinstance(self._machine, Rehearsal) + state
        return f"<Fabric of {', '.join(map(str, self.devices))}{state}>"

    @property
    def topology(self) -> Topology:
        """The wiring that transfers are planned for. Looking touches no GPU."""
        return self._machine.topology

    def calibrate(self) -> Topology:
        """Measures the links among `devices`, and has later plans go by that. It uses each GPU."""
        self._check_open()

        def copy(source: P2PBuffer, target: P2PBuffer, kind: str) -> Transfer:
            return self.scheduler.schedule(source, target, strategy=kind)

        calibration.calibrate(self._machine, self.devices, copy)
        return self.topology

    async def acalibrate(self) -> Topology:
        return await in_thread(self.calibrate)

    def throttle(self, source: DeviceLike, target: DeviceLike, factor: float) -> None:
        """In a rehearsal, slows one direction of a link, and does not tell the planner."""
        if not isinstance(self._machine, Rehearsal):
            raise TypeError("only a rehearsal's links can be throttled; see Fabric.rehearse()")
        self._machine.throttle((registry.device(source), registry.device(target)), factor)

    def trace(self, path: str | os.PathLike[str]) -> Trace:
        """For `with`: writes a timeline of all that this process does meanwhile, for Perfetto."""
        self._check_open()
        return Trace(path)

    def pool(self, device: DeviceLike) -> DeviceBufferPool:
        self._check_open()
        return self.buffers.pool(device)

    def share(self, buffer: P2PBuffer) -> BufferHandle:
        """A small, picklable handle, which opens for as long as this process holds the buffer."""
        self._check_open()
        return share(buffer)

    def open(self, handle: BufferHandle) -> P2PBuffer:
        """The same memory as the shared buffer. On its own host, it outlasts its owner."""
        self._check_open()
        return open_shared(handle)

    async def aopen(self, handle: BufferHandle) -> P2PBuffer:
        return await in_thread(self.open, handle)

    def _release(self) -> None:
        quarantine.recall_all(seconds=quarantine.BRIEFLY)
