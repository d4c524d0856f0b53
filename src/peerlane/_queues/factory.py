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

from peerlane._arguments import overridden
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
    """This describes the queue that two devices would get. `connection_info` returns it."""

    mode: QueueMode
    """A queue between the two devices gets this mode by default."""
    direct: bool
    """This is true if the two devices have a direct link."""
    gb_per_s: float
    """This is the link's rate in GB/s, as its probe found it."""
    latency: float
    """A `put` and a `get` of 64 bytes take this many seconds on this host, if neither waits."""
    reason: str
    """This text explains the choice of the mode."""


class P2PMessageQueueFactory(Component):
    """The queue factory makes single queues, pairs, rings, meshes and broadcasts.

    You normally use the one in `fabric.queues`. Closing the factory closes the handles that it has
    made.

    Args:
        detector: The detector that probes links. By default the factory makes its own. One that you
            pass stays open when the factory is closed.
        default_options: The options of the queues that are made without `options`.
        buffers: The buffer factory whose memory and scheduler the queues use. It is made and closed
            as `detector` is.
        logger: The logger to use instead of `peerlane.queues`.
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
        """This many of the queues that the factory has made are still open."""
        return sum(not queue.closed for queue in list(self._queues))

    @property
    def is_topology_initialized(self) -> bool:
        """This is true once `initialize_topology` has run, as it does for the first queue."""
        return self._topology is not None

    def initialize_topology(self, devices: Iterable[DeviceLike] | None = None) -> Topology:
        """Finds the links among some devices, without touching a GPU.

        You need not call this, because making a queue does.

        Args:
            devices: The devices. The default is every GPU, or the host devices if there is none.

        Returns:
            The topology of those devices, which is kept for the next call.
        """
        chosen = registry.select(devices)
        with self._lock:
            self._check_open()
            if self._topology is None or self._topology.devices != chosen:
                self._topology = topology_of(probed(chosen, self._detector))
            return self._topology

    async def ainitialize_topology(self, devices: Iterable[DeviceLike] | None = None) -> Topology:
        """This is the async version of `initialize_topology`. Cancelling ends only the wait."""
        return await in_thread(self.initialize_topology, registry.select(devices))

    def connection_info(self, source: DeviceLike, destination: DeviceLike) -> QueueConnectionInfo:
        """Returns the mode that a queue between two devices would get by default, and why."""
        ends = registry.device(source), registry.device(destination)
        self._detect(ends)
        link = self._detector.capability(*ends)
        mode, reason = self._choose_mode(*ends, QueueMode(self._defaults.mode))
        return QueueConnectionInfo(mode, link.direct, link.gb_per_s, _latency(), reason)

    async def aconnection_info(
        self, source: DeviceLike, destination: DeviceLike
    ) -> QueueConnectionInfo:
        """This is the async version of `connection_info`. Cancelling ends only the wait."""
        return await in_thread(self.connection_info, *map(registry.device, (source, destination)))

    def create_queue(
        self,
        source: DeviceLike,
        destination: DeviceLike,
        options: Options = None,
        **overrides: Unpack[QueueKeywords],
    ) -> P2PMessageQueue:
        """Makes a queue that carries messages from one device to another.

        Args:
            source: The device from which arrays are sent, such as `"cpu:0"` or `"cuda:0"`.
            destination: The device on which arrays arrive.
            options: The queue's options. The default is the factory's `default_options`.
            **overrides: Fields of `P2PMessageQueueOptions`, which override `options`: `capacity`,
                `max_bytes`, `backpressure`, `dtype`, `mode`, `verify` and `name`.

        Raises:
            UnknownDeviceError: One of the devices does not exist.
            ValueError: The name is taken, or the two devices do not allow the mode.

        Example:
            ```python
            frames = fabric.queues.create_queue(
                "cpu:0", "cpu:1", capacity=2, backpressure="drop_oldest"
            )
            frames.put_many([1, 2, 3])
            assert frames.get() == 2
            ```
        """
        route = registry.device(source), [registry.device(destination)]
        return self._create([route], options, overrides)[0]

    def create_bidirectional(
        self,
        a: DeviceLike,
        b: DeviceLike,
        options: Options = None,
        **overrides: Unpack[QueueKeywords],
    ) -> tuple[P2PMessageQueue, P2PMessageQueue]:
        """Makes two queues between two devices, one in each direction.

        The options and errors are those of `create_queue`. With a `name`, the queues are called
        `name/0` and `name/1`.

        Returns:
            The queue from `a` to `b`, and the queue from `b` to `a`.
        """
        a, b = registry.device(a), registry.device(b)
        forward, reverse = self._create([(a, [b]), (b, [a])], options, overrides)
        return forward, reverse

    def create_ring(
        self,
        devices: Iterable[DeviceLike],
        options: Options = None,
        **overrides: Unpack[QueueKeywords],
    ) -> list[P2PMessageQueue]:
        """Makes a queue from each device to the next, and from the last to the first.

        It takes two or more different devices. The options and errors are those of `create_queue`.
        With a `name`, the queues are called `name/0`, `name/1` and so on.

        Returns:
            A list in which queue `i` starts at `devices[i]`.
        """
        stops = _several(devices, "ring")
        routes = [(a, [b]) for a, b in itertools.pairwise([*stops, stops[0]])]
        return self._create(routes, options, overrides)

    def create_mesh(
        self,
        devices: Iterable[DeviceLike],
        options: Options = None,
        **overrides: Unpack[QueueKeywords],
    ) -> dict[tuple[str, str], P2PMessageQueue]:
        """Makes a queue from each device to every other device.

        The arguments are those of `create_ring`. A queue without a name takes no memory until it is
        used.

        Returns:
            A dict of the queues by `(source id, destination id)`.
        """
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
        """Makes a queue that delivers every message to each of several readers.

        A slow reader holds up the sender, unless `backpressure` says otherwise. Readers on the
        host, or on one GPU, share one read-only copy of each array. PyTorch has no read-only
        tensors, so a tensor on the host is copy-on-write, and you must not write to one on a GPU.

        Args:
            source: The device from which arrays are sent.
            destinations: The device of each reader, for 1 to 256 readers. A device may repeat.
            options: As for `create_queue`.
            **overrides: As for `create_queue`.

        Returns:
            The sending end. Its `reader(i)` receives on `destinations[i]`.

        Example:
            ```python
            news = fabric.queues.create_broadcast("cpu:0", ["cpu:0", "cpu:1"])
            news.put("hello")
            assert news.reader(0).get() == news.reader(1).get() == "hello"
            ```
        """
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
        chosen = overridden(_options(options, self._defaults), overrides)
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
    """Opens a queue that a process of the same user has made with a `name`.

    The name is looked up on this host, and then in the `names` of this process's network. It lasts
    for as long as the handle that was made with it is open.

    Args:
        name: The queue's name.
        reader: For a broadcast, the number of the receiving end to open. With None, you get a
            sending end.

    Returns:
        A new handle of the queue.

    Raises:
        StaleHandleError: No queue has this name.

    Example:
        ```python
        with fabric.queues.create_queue("cpu:0", "cpu:0", name="example-jobs") as jobs:
            with pl.open_queue("example-jobs") as opened:  # usually in another process
                opened.put("hello")
            assert jobs.get() == "hello"
        ```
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
