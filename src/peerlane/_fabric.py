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
    """A fabric holds the buffer pools, the transfer scheduler and the queues for some devices.

    Most programs make one, and use its `buffers`, `scheduler` and `queues`. All of them are
    thread-safe, and close with the fabric. No GPU is touched until it is used.

    Args:
        devices: The devices to list in `devices` and to calibrate. The default is every GPU, or the
            host devices (`cpu:0` and `cpu:1` at least) if there is none. A device that is not
            listed works too.
        memory_limit: The most bytes that each device's pool may hold. The default is the device's
            memory.
        relays: The GPUs that may forward the transfers of other GPUs, or `"all"`. The default is
            the GPUs that this process already uses.
        network: The network interface, such as `"eth0"`, through which this process reaches other
            hosts and is reached by them. Use trusted networks only: NIXL has no authentication, so
            whoever reaches its port can read and write the whole process.
        network_timeout: The seconds of silence after which another host counts as lost.
        names: A directory that all hosts see, or a `torch.distributed.Store`. Hosts find each
            other's named publishers and queues through it. It needs `network`.
        logger: The logger to use instead of those under `peerlane`.

    Raises:
        UnknownDeviceError: One of the devices does not exist.

    Example:
        ```python
        with pl.Fabric() as fabric:
            copy = fabric.buffers.create(np.arange(1000), fabric.devices[-1])
            assert copy.numpy()[-1] == 999
        ```
    """

    devices: list[Device]
    """These are the devices that the fabric was made for."""
    detector: P2PCapabilityDetector
    """The detector finds out which devices have a direct link."""
    scheduler: P2PTransferScheduler
    """The scheduler copies between existing arrays."""
    buffers: P2PBufferFactory
    """The buffer factory makes buffers, empty or as copies."""
    coherence: P2PMemoryCoherenceManager
    """The coherence manager keeps replicas of a buffer in step."""
    queues: P2PMessageQueueFactory
    """The queue factory makes queues."""
    network: Network | None
    """This is the connection to other hosts, or None if the fabric has no `network`."""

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
        """Makes a rehearsal: a fabric that simulates another machine's GPUs in host memory.

        `cpu:N` stands for GPU N. Transfers take the routes that they would take on that machine,
        and each link is held to `pace` times its rate.

        Args:
            topology: The machine, for example from `Topology.load`.
            pace: The factor on every link's rate, such as 0.001. Choose one that is small enough
                for this host to keep up.
            memory_limit: As for `Fabric`.
            relays: As for `Fabric`, but the default is all devices.
            logger: As for `Fabric`.

        Raises:
            ValueError: `pace` is not between 1e-9 and 1000, or a relay is not in the machine.
        """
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
        """Transfers are planned for this topology. Reading it touches no GPU."""
        return self._machine.topology

    def calibrate(self) -> Topology:
        """Measures the links among `devices` with real transfers, and plans with those rates.

        This uses every GPU in `devices`, and takes 64 MiB on each while it runs.

        Returns:
            The topology with the measured rates, which is also the new `topology`.
        """
        self._check_open()

        def copy(source: P2PBuffer, target: P2PBuffer, kind: str) -> Transfer:
            return self.scheduler.schedule(source, target, strategy=TransferKind(kind))

        calibration.calibrate(self._machine, self.devices, copy)
        return self.topology

    async def acalibrate(self) -> Topology:
        """This is the async version of `calibrate`. Cancelling ends only the wait."""
        return await in_thread(self.calibrate)

    def throttle(self, source: DeviceLike, target: DeviceLike, factor: float) -> None:
        """Slows one direction of a link in a rehearsal, without telling the planner.

        Args:
            source: The device at which the link starts.
            target: The device at which the link ends.
            factor: The share of its rate that the link keeps, from 1e-6 to 1.

        Raises:
            TypeError: The fabric is not a rehearsal.
            ValueError: The rehearsed machine has no such link, or `factor` is out of range.
        """
        if not isinstance(self._machine, Rehearsal):
            raise TypeError("only a rehearsal's links can be throttled; see Fabric.rehearse()")
        self._machine.throttle((registry.device(source), registry.device(target)), factor)

    def trace(self, path: str | os.PathLike[str]) -> Trace:
        """Returns a context manager that records a timeline of this process, for Perfetto.

        Args:
            path: The JSON file to write when the `with` block ends.

        Example:
            ```python
            with fabric.trace("run.json"):
                fabric.buffers.create(np.ones(1 << 20), "cpu:1").wait()
            ```
        """
        self._check_open()
        return Trace(path)

    def pool(self, device: DeviceLike) -> DeviceBufferPool:
        """Returns the pool from which this fabric's buffers on `device` come."""
        self._check_open()
        return self.buffers.pool(device)

    def share(self, buffer: P2PBuffer) -> BufferHandle:
        """Returns a small, picklable handle with which another process can open a buffer's memory.

        The call first waits for the buffer's transfers. The handle does not keep the buffer alive,
        so hold on to the buffer until the other process has opened it. Pickling a buffer shares it
        in the same way.

        Raises:
            TypeError: The buffer is not from a pool. Wrapped arrays, mapped files and received
                arrays cannot be shared.

        Example:
            ```python
            weights = fabric.buffers.create(np.ones(1000), "cpu:0")
            handle = fabric.share(weights)
            fabric.open(handle).numpy()[0] = 2  # usually in another process
            assert weights.numpy()[0] == 2
            ```
        """
        self._check_open()
        return share(buffer)

    def open(self, handle: BufferHandle) -> P2PBuffer:
        """Returns a buffer over the memory that a handle from `share` names, without a copy.

        On the owner's host, the buffer stays valid even if the owner closes its own or exits.
        Transfers in different processes are not ordered with each other.

        Raises:
            StaleHandleError: The owner has dropped the buffer, or has exited.
            PeerLostError: The owner does not answer.
        """
        self._check_open()
        return open_shared(handle)

    async def aopen(self, handle: BufferHandle) -> P2PBuffer:
        """This is the async version of `open`. Cancelling ends only the wait."""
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
    """Returns the fabric that the whole process shares, and makes it if there is no open one.

    Args:
        network: A network interface, as for `Fabric`, or False for none. None repeats what an
            earlier call has said, and otherwise means False. Use trusted networks only: NIXL has no
            authentication, so whoever reaches its port can read and write the whole process.
        network_timeout: As for `Fabric`. It counts only in the call that turns the network on.
        names: As for `Fabric`. It is remembered for later calls too.

    Raises:
        ValueError: The network is already on, and `network` is False or another interface.
    """
    if not (network is False or isinstance(network, str | None)):
        raise TypeError(f"network must be an interface's name, False or None, not {network!r}")
    return _default.get(network, network_timeout, names)
