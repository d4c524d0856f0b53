"""`P2PMessageQueueFactory`: queues in every shape, each with the best mode for its two ends."""

import contextlib
import dataclasses
import functools
import itertools
import logging
import time
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Unpack, cast

from peerlane._buffers.context import Context
from peerlane._buffers.factory import P2PBufferFactory
from peerlane._channels import file
from peerlane._channels.endpoint import Endpoint
from peerlane._channels.options import (
    Destination,
    P2PMessageQueueOptions,
    QueueKeywords,
    QueueMode,
    Spec,
)
from peerlane._devices import registry
from peerlane._devices.device import Device
from peerlane._devices.registry import DeviceLike
from peerlane._errors import PeerLostError, StaleHandleError
from peerlane._native import Channel
from peerlane._queues.local import LocalQueue
from peerlane._queues.queue import P2PMessageQueue, close_with_readers, handle_of, reopen
from peerlane._runtime.component import Component, in_thread
from peerlane._sharing import hosts, offers
from peerlane._topology.detector import P2PCapabilityDetector
from peerlane._topology.graph import Topology, topology_of
from peerlane._topology.probed import probed

Options = P2PMessageQueueOptions | None
Route = tuple[Device, Sequence[Device]]


@dataclass(frozen=True)
class QueueConnectionInfo:
    mode: QueueMode
    direct: bool
    """Whether the two have a direct link."""
    gb_per_s: float
    """The rate of the link's probe."""
    latency: float
    """The seconds that a `put` and a `get` of 64 bytes take here, when neither has to wait."""
    reason: str


class P2PMessageQueueFactory(Component):
    """Makes queues, and closes its own handles of them when it is closed.

    Each field of `P2PMessageQueueOptions` can also be given as a keyword. A detector or a buffer
    factory that is passed in stays open.
    """

    def __init__(
        self,
        detector: P2PCapabilityDetector | None = None,
        default_options: Options = None,
        *,
        buffers: P2PBufferFactory | None = None,
        logger: logging.Logger | None = None,
    ) -> None:
        super().__init__(logger, "queues")
        self._defaults = _options(default_options, P2PMessageQueueOptions())
        self._detector = detector or self._own(P2PCapabilityDetector(logger=logger))
        self._buffers = buffers or self._own(P2PBufferFactory(self._detector, logger=logger))
        self._topology: Topology | None = None
        self._queues: weakref.WeakSet[P2PMessageQueue] = weakref.WeakSet()

    def __repr__(self) -> str:
        return f"<P2PMessageQueueFactory, {self.active_queue_count} queues open>"

    @property
    def active_queue_count(self) -> int:
        return sum(not queue.closed for queue in list(self._queues))

    @property
    def is_topology_initialized(self) -> bool:
        return self._topology is not None

    def initialize_topology(self, devices: Iterable[DeviceLike] | None = None) -> Topology:
        """Probes the links among `devices`, unless that has been done. No GPU is touched."""
        chosen = registry.select(devices)
        with self._lock:
            self._check_open()
            if self._topology is None or self._topology.devices != chosen:
                self._topology = topology_of(probed(chosen, self._detector))
            return self._topology

    async def ainitialize_topology(self, devices: Iterable[DeviceLike] | None = None) -> Topology:
        return await in_thread(self.initialize_topology, registry.select(devices))

    def connection_info(self, source: DeviceLike, destination: DeviceLike) -> QueueConnectionInfo:
        """The mode that a queue between the two gets by default, and why."""
        ends = registry.device(source), registry.device(destination)
        self._detect(ends)
        link = self._detector.capability(*ends)
        mode, reason = self._choose_mode(*ends, QueueMode(self._defaults.mode))
        return QueueConnectionInfo(mode, link.direct, link.gb_per_s, _latency(), reason)

    async def aconnection_info(
        self, source: DeviceLike, destination: DeviceLike
    ) -> QueueConnectionInfo:
        return await in_thread(self.connection_info, *map(registry.device, (source, destination)))

    def create_queue(
        self,
        source: DeviceLike,
        destination: DeviceLike,
        options: Options = None,
        **overrides: Unpack[QueueKeywords],
    ) -> P2PMessageQueue:
        route = registry.device(source), [registry.device(destination)]
        return self._create([route], options, overrides)[0]

    def create_bidirectional(
        self,
        a: DeviceLike,
        b: DeviceLike,
        options: Options = None,
        **overrides: Unpack[QueueKeywords],
    ) -> tuple[P2PMessageQueue, P2PMessageQueue]:
        """Makes queues from `a` to `b` and back. With a `name`, they are `name/0` and `name/1`."""
        a, b = registry.device(a), registry.device(b)
        forward, reverse = self._create([(a, [b]), (b, [a])], options, overrides)
        return forward, reverse

    def create_ring(
        self,
        devices: Iterable[DeviceLike],
        options: Options = None,
        **overrides: Unpack[QueueKeywords],
    ) -> list[P2PMessageQueue]:
        """Makes a queue from each device to the next, and from the last to the first."""
        stops = _several(devices, "ring")
        routes = [(a, [b]) for a, b in itertools.pairwise([*stops, stops[0]])]
        return self._create(routes, options, overrides)

    def create_mesh(
        self,
        devices: Iterable[DeviceLike],
        options: Options = None,
        **overrides: Unpack[QueueKeywords],
    ) -> dict[tuple[str, str], P2PMessageQueue]:
        """Makes a queue for each pair of ids, each way. One costs nothing until it is used."""
        pairs = list(itertools.permutations(_several(devices, "mesh"), 2))
        queues = self._create([(a, [b]) for a, b in pairs], options, overrides, lazily=True)
        return {(a.id, b.id): queue for (a, b), queue in zip(pairs, queues, strict=True)}

    def create_broadcast(
        self,
        source: DeviceLike,
        destinations: Iterable[DeviceLike],
        options: Options = None,
        **overrides: Unpack[QueueKeywords],
    ) -> P2PMessageQueue:
        """A sending end. Its `reader(i)`, on `destinations[i]`, each get every message."""
        if isinstance(destinations, str) or not isinstance(destinations, Iterable):
            raise TypeError(f"destinations must be a list of devices, not {destinations!r}")
        ends = list(map(registry.device, destinations))
        if not 1 <= len(ends) <= Channel.MOST_READERS:
            raise ValueError(
                f"a broadcast has 1 to {Channel.MOST_READERS} readers, not {len(ends)}"
            )
        route = registry.device(source), ends
        return self._create([route], options, overrides, broadcast=True)[0]

    def _create(
        self,
        routes: Sequence[Route],
        options: Options,
        overrides: QueueKeywords,
        *,
        broadcast: bool = False,
        lazily: bool = False,
    ) -> list[P2PMessageQueue]:
        chosen = dataclasses.replace(_options(options, self._defaults), **overrides)
        self._detect([device for source, ends in routes for device in (source, *ends)])
        specs = []
        for index, (source, ends) in enumerate(routes):
            own = chosen
            if chosen.name and len(routes) > 1:
                own = dataclasses.replace(chosen, name=f"{chosen.name}/{index}")
            destinations = tuple(self._destination(source, end, chosen) for end in ends)
            specs.append(Spec(index, source.uuid or source.id, destinations, broadcast, own))
        to_gpus = [end for spec in specs for end in spec.destinations if not end.on_host]
        memory = file.create(len(specs), for_gpus=any(e.mode is QueueMode.DIRECT for e in to_gpus))
        with contextlib.ExitStack() as undo, self._lock:
            self._check_open()
            context, queues = Context.of(self._buffers), []
            for spec in specs:
                endpoint = Endpoint(memory, spec, None, context)
                queues.append(undo.enter_context(handle_of(LocalQueue(endpoint))))
                if not lazily:
                    endpoint.join()
                if spec.options.name:
                    endpoint.serve("queue", spec.options.name, spec)
            self._queues.update(queues)
            undo.pop_all()
        self._log.debug("made %s", ", ".join(map(repr, queues)))
        return queues

    def _detect(self, devices: Iterable[Device]) -> None:
        with self._lock:
            known = map(registry.device, self._topology.devices) if self._topology else []
            self.initialize_topology(dict.fromkeys([*known, *devices]))

    def _destination(
        self, source: Device, end: Device, options: P2PMessageQueueOptions
    ) -> Destination:
        mode, _ = self._choose_mode(source, end, QueueMode(options.mode))
        name = end.id if mode is QueueMode.RDMA else end.uuid or end.id
        return Destination(name, end.capabilities.host_accessible, mode)

    def _choose_mode(self, source: Device, end: Device, asked: QueueMode) -> tuple[QueueMode, str]:
        link = self._detector.capability(source, end)
        obstacle = None if link.direct else link.reason
        if not end.capabilities.shareable:
            obstacle = f"{end} cannot share memory between processes"
        if asked is QueueMode.RDMA and hosts.network is None:
            raise ValueError("mode 'rdma' is for two hosts; use Fabric(network=), or 'adaptive'")
        if asked is QueueMode.DIRECT and obstacle:
            raise ValueError(f"a direct queue is not possible: {obstacle}; use 'adaptive'")
        if asked is not QueueMode.ADAPTIVE:
            return asked, f"the caller asked for {asked}"
        if source.capabilities.host_accessible and not end.capabilities.host_accessible:
            obstacle = "the receiver uploads arrays, so that a sender on the host needs no GPU"
        return (QueueMode.HOST_STAGED, obstacle) if obstacle else (QueueMode.DIRECT, link.reason)

    def _release(self) -> None:
        for queue in list(self._queues):
            close_with_readers(queue)


def queues_of(factory: P2PMessageQueueFactory) -> list[P2PMessageQueue]:
    return list(factory._queues)  # noqa: SLF001


def open_queue(name: str, reader: int | None = None) -> P2PMessageQueue:
    """Attaches to the queue that a process of this user has made with this `name`.

    It looks on this host, and then in the `names` of this process's network.

    For a broadcast, `reader` chooses a receiving end; without it, this is a sending one.
    """
    if not isinstance(name, str):
        raise TypeError(f"a queue's name is a string, not {name!r}")
    try:
        (key, spec), fds = offers.look_up("queue", name)
    except StaleHandleError:
        if not (hosts.network and hosts.network.names):
            raise
        return _open_on_another_host(name, reader, hosts.network, hosts.network.names)
    memory = file.adopt(key, fds)
    return reopen(P2PMessageQueue, memory, spec, None if reader is None else spec.reader(reader))


def _open_on_another_host(
    name: str, reader: int | None, network: hosts.Network, names: hosts.Names
) -> P2PMessageQueue:
    ticket, spec = names.look_up("queue", name)
    number = None if reader is None else spec.reader(reader)
    try:
        return cast(P2PMessageQueue, network.reopen_queue(P2PMessageQueue, ticket, spec, number))
    except PeerLostError as error:
        raise StaleHandleError(f"the queue {name!r} is gone: {error}") from None


def _options(options: Options, defaults: P2PMessageQueueOptions) -> P2PMessageQueueOptions:
    if not isinstance(options, P2PMessageQueueOptions | None):
        raise TypeError(f"options must be a P2PMessageQueueOptions, not {options!r}")
    return options or defaults


def _several(devices: Iterable[DeviceLike], shape: str) -> list[Device]:
    chosen = registry.select([] if devices is None else devices)
    if len(chosen) < 2:
        raise ValueError(f"a {shape} needs at least two devices, not {chosen}; use create_queue()")
    return chosen


@functools.cache
def _latency() -> float:
    host, message, samples = Destination("cpu:0", True, QueueMode.DIRECT), bytes(64), []
    spec = Spec(0, "cpu:0", (host,), False, P2PMessageQueueOptions())
    with P2PMessageQueue(file.create(1, for_gpus=False), spec) as queue:
        for _ in range(101):
            start = time.perf_counter()
            queue.put(message)
            queue.get()
            samples.append(time.perf_counter() - start)
    return sorted(samples)[len(samples) // 2]
