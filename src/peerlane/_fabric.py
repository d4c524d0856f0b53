"""`Fabric`: every component, wired together."""

import logging
import os
from collections.abc import Iterable
from typing import Any, Literal, Self

from peerlane._arrays.buffer import P2PBuffer, open_shared, share
from peerlane._arrays.handles import BufferHandle
from peerlane._buffers import context
from peerlane._buffers.factory import P2PBufferFactory
from peerlane._coherence.manager import P2PMemoryCoherenceManager
from peerlane._devices import quarantine, registry
from peerlane._devices.device import Device
from peerlane._devices.registry import DeviceLike
from peerlane._memory.pool import DeviceBufferPool
from peerlane._network.network import Network, use_names, work_in
from peerlane._planning.plan import TransferKind
from peerlane._queues.factory import P2PMessageQueueFactory
from peerlane._runtime.component import Component, in_thread
from peerlane._topology.detector import P2PCapabilityDetector
from peerlane._topology.graph import Topology
from peerlane._tracing import Trace
from peerlane._transfer import calibration
from peerlane._transfer.machine import Machine, Rehearsal, Relays
from peerlane._transfer.scheduler import P2PTransferScheduler, finish
from peerlane._transfer.transfer import Transfer


class Fabric(Component):
    """The components for a set of devices: by default every GPU, or else `cpu:0` and `cpu:1`.

    Any device serves in every fabric, listed or not, and no GPU is touched until it is used.
    `memory_limit` is bytes for each device. `relays` lists the GPUs that may carry others'
    traffic, or is "all"; by default, those that this process already uses.

    `network` names the one interface through which this process reaches other hosts, and is
    reached by them. Trusted networks only: NIXL has no authentication, so whoever reaches its port
    can read and write the whole process. A host that is silent for `network_timeout` seconds
    counts as lost. `names` is a folder that all hosts see, or a `torch.distributed.Store`, through
    which they find each other's named publishers and queues.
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
        names: Any = None,
        logger: logging.Logger | None = None,
    ) -> None:
        _check_names(names, network)
        machine = Machine(P2PCapabilityDetector(logger=logger), relays)
        self._assemble(registry.select(devices), machine, memory_limit, logger)
        if network is not None:
            try:
                self._connect(network, network_timeout, names)
            except BaseException:
                self.close()
                raise
        context.offer(self.buffers)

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
        fabric._assemble(list(machine.devices), machine, memory_limit, logger)  # noqa: SLF001
        return fabric

    def _assemble(
        self,
        devices: list[Device],
        machine: Machine,
        memory_limit: int | None,
        logger: logging.Logger | None,
    ) -> None:
        super().__init__(logger, "fabric")
        self.network = None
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

    def _connect(self, interface: str, timeout: float, names: Any) -> None:
        self.network = Network(interface, timeout, names=names, logger=self._given_logger)
        # It closes after the queues and versions that it serves, and before the pools that it uses.
        self._parts.insert(self._parts.index(self.coherence), self.network)
        work_in(self.network, context.Context.of(self.buffers))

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
            return self.scheduler.schedule(source, target, strategy=TransferKind(kind))

        calibration.calibrate(self._machine, self.devices, copy)
        return self.topology

    async def acalibrate(self) -> Topology:
        return await in_thread(self.calibrate)

    def throttle(self, source: DeviceLike, target: DeviceLike, factor: float) -> None:
        """Slows one direction of a link in a rehearsal, and does not tell the planner."""
        if not isinstance(self._machine, Rehearsal):
            raise TypeError("only a rehearsal's links can be throttled; see Fabric.rehearse()")
        self._machine.throttle((registry.device(source), registry.device(target)), factor)

    def trace(self, path: str | os.PathLike[str]) -> Trace:
        """Writes a timeline for Perfetto, of all that this process does within a `with` block."""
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
        context.withdraw(self.buffers)
        if self.network:
            finish(self.scheduler)  # while its transfers can still reach other hosts
        quarantine.recall_all(seconds=quarantine.BRIEFLY)


def _check_names(names: Any, network: str | None) -> None:
    if names is not None and network is None:
        raise ValueError("names= is for finding other hosts; pass network= too")


class _Default(Component):
    """The process's default fabric, and the interface that it has been told to use."""

    fabric: Fabric | None = None
    interface: str | None = None
    names: Any = None

    def get(self, network: str | Literal[False] | None, timeout: float, names: Any) -> Fabric:
        with self._lock:
            if self.fabric is None or self.fabric.closed:
                self.fabric = Fabric()
            wanted = self.interface if network is None else network or None
            _check_names(names, wanted)
            names = self.names if names is None else names
            if self.fabric.network is None and wanted:
                self.fabric._connect(wanted, timeout, names)  # noqa: SLF001
            elif self.fabric.network and wanted != self.interface:
                raise ValueError(
                    f"the network is on already, on {self.interface}; "
                    f"say network={network!r} in the first call, or close the fabric"
                )
            elif wanted:
                use_names(names)
            self.interface, self.names = wanted, names
            return self.fabric


_default = _Default(None, "fabric")


def default_fabric(
    network: str | Literal[False] | None = None, network_timeout: float = 10.0, names: Any = None
) -> Fabric:
    """Returns this process's one fabric, or a new one if that has been closed.

    `network` is an interface, or False for none. None is what an earlier call has said, and else
    False. Trusted networks only: NIXL has no authentication, so whoever reaches its port can read
    and write the whole process. `names` is as for `Fabric`, and is remembered too.
    """
    if not (network is False or isinstance(network, str | None)):
        raise TypeError(f"network must be an interface's name, False or None, not {network!r}")
    return _default.get(network, network_timeout, names)
