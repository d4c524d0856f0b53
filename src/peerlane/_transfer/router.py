"""Chooses the route for each pair of arrays, and owns the links' meters."""

import itertools
import logging
import math
import threading
import time
from collections import defaultdict
from typing import NamedTuple

from peerlane import _native
from peerlane._arguments import KIB, MIB
from peerlane._devices import pinning
from peerlane._devices.device import Device
from peerlane._errors import ClosedError
from peerlane._memory.pools import Pools
from peerlane._memory.users import Foreign
from peerlane._native import Hop, View
from peerlane._planning.plan import Plan, Route, TransferKind
from peerlane._topology.detector import P2PCapabilityDetector, P2PConnectionCapability
from peerlane._transfer import runtime
from peerlane._transfer.staging import HOST_CHUNK_SIZE, Rest, Stagings, rests_between
from peerlane._transfer.statistics import LinkStatistics, PairStatistics
from peerlane._transfer.strategy import StrategyLike, TransferStrategy

# Up to here, a copy takes less time than waking a worker and being woken by it.
_CALLER_LIMIT = 256 * KIB
# From here on, a copy would push out of the cache more than it could leave there for its reader.
_BYPASS_CACHE_FROM = 8 * MIB
# Long against the gap between two copies of an engine, and short for an urgent one behind them.
_GPU_CHUNK_SECONDS = 1e-3
# A processor packs shorter runs faster than a copy engine moves them.
_SHORTEST_GPU_RUN = 4 * KIB
_MOST_CACHED_ROUTES = 4096

Link = tuple[Device, Device]


class PlannedRoute(_native.Route):
    plans: tuple[Plan]  # as a Transfer keeps them, so that most can share this tuple
    ends: Link
    can_fail: bool
    uses_gpu: bool


class _Arrays(NamedTuple):
    """What matters to a route about its two arrays, besides their devices."""

    has_file: bool = False
    packs: bool = False
    """They cannot be copied without a stop in staging memory."""
    pageable: bool = False
    """One is on a GPU, and the other in host memory that is not pinned."""
    shut_to_peers: bool = False
    """They are on two GPUs, and one is another library's."""


_PLAIN = _Arrays()


class Router:
    def __init__(
        self,
        detector: P2PCapabilityDetector,
        pools: Pools,
        shortcuts: _native.Shortcuts,
        log: logging.Logger,
    ) -> None:
        self._detector, self._shortcuts, self._log = detector, shortcuts, log
        self._lock = threading.RLock()
        self._closed = False
        self._routes: dict[tuple[object, ...], PlannedRoute] = {}
        self._stagings = Stagings(pools, log)
        self._meters: dict[Link, _native.Meter] = defaultdict(_native.Meter)
        self._connections: dict[Link, tuple[_native.Connection, bool]] = {}
        self._started = time.monotonic()

    def route(
        self, source: View, target: View, strategy: StrategyLike, streams: bool
    ) -> PlannedRoute:
        arrays = _examine(source, target)
        key = (source.device.id, target.device.id, strategy, streams, arrays)
        try:
            return self._routes[key]
        except (KeyError, TypeError):
            pass
        if not isinstance(strategy, TransferStrategy):
            strategy = TransferStrategy("auto" if strategy is None else strategy)
        self._check_open()
        link = self._detector.connect(source.device, target.device)  # it may take seconds
        with self._lock:
            route = self._build(source.device, target.device, link, strategy, streams, arrays)
            if len(self._routes) >= _MOST_CACHED_ROUTES:
                self._routes.clear()
            self._routes[key] = route
        return route

    def start(self, *, with_gpus: bool = False) -> None:
        with self._lock:
            self._check_open()
            runtime.acquire(self, with_gpus=with_gpus)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._routes.clear()
            self._stagings.clear()

    def links(self) -> tuple[LinkStatistics, ...]:
        meters = {link: meter.snapshot() for link, meter in self._meters.copy().items()}
        return tuple(
            LinkStatistics(
                *link, meter.bytes, meter.busy_seconds / (time.monotonic() - self._started)
            )
            for link, meter in meters.items()
        )

    def pairs(self) -> tuple[PairStatistics, ...]:
        pairs = []
        for pair, (connection, direct) in self._connections.copy().items():
            counts = connection.snapshot()
            pairs.append(PairStatistics(*pair, direct, counts.transfers, counts.bytes))
        return tuple(pairs)

    def _check_open(self) -> None:
        if self._closed:
            raise ClosedError("the P2PTransferScheduler is closed")

    def _build(
        self,
        source: Device,
        target: Device,
        link: P2PConnectionCapability,
        strategy: TransferStrategy,
        streams: bool,
        arrays: _Arrays,
    ) -> PlannedRoute:
        uses_gpu = not _on_host((source, target))
        self.start(with_gpus=uses_gpu)
        kind, reason = _choose_kind(strategy.kind, link, streams, arrays)
        streams = streams or kind is TransferKind.STREAMING
        through_file = kind is TransferKind.MEMORY_MAPPED and not arrays.has_file
        staged = kind is TransferKind.HOST_STAGED or not link.direct or through_file
        staged |= arrays.packs or (arrays.pageable and kind is not TransferKind.DIRECT)
        rests = rests_between(source, target, through_file=through_file) if staged else []
        links = list(itertools.pairwise([source, *(rest.device for rest in rests), target]))
        path = self._describe(links)
        chunk_size = strategy.chunk_size or (_gpu_chunk_size(path) if uses_gpu else HOST_CHUNK_SIZE)
        chunk_size = min(chunk_size, 2**62, *(rest.slot_size for rest in rests))
        hops = [self._hop(*each) for each in itertools.zip_longest(links, rests)]
        if strategy.verify:
            ends = source.backend.open(), target.backend.open()
            hops.append(Hop("verify", _native.Meter(), None, *ends, verifies=True))
        simple = len(hops) == 1 and not arrays.has_file and not arrays.pageable
        connection, _ = self._connections.setdefault(
            (source, target), (_native.Connection(source.id, target.id), link.direct)
        )
        route = PlannedRoute(
            connection=connection,
            hops=hops,
            chunk_size=chunk_size,
            caller_limit=_CALLER_LIMIT if simple and not uses_gpu and not streams else 0,
            bypass_cache_from=_BYPASS_CACHE_FROM,
            streams=streams,
            unattended=simple and uses_gpu,
            shut_to_peers=arrays.shut_to_peers and not staged,
        )
        bound = max(link.gb_per_s, path.gb_per_s) if link.direct else path.gb_per_s
        route.plans = (Plan(kind, (path,), path.gb_per_s, bound, chunk_size, reason),)
        route.ends, route.uses_gpu = (source, target), uses_gpu
        route.can_fail = strategy.verify or arrays.has_file
        if strategy == TransferStrategy() and kind is TransferKind.DIRECT and not uses_gpu:
            self._shortcuts.add(source, target, route, route.plans)
        self._log.debug("%s to %s: %s", source, target, *route.plans)
        return route

    def _hop(self, link: Link, rest: Rest | None) -> Hop:
        # Chunks that wait for one kind of staging must not stand in front of others.
        lane = f"{link[0]} {link[1]} {rest.name if rest else ''}"
        staging = self._stagings[rest] if rest else None
        source, target = (end.backend.open() for end in link)
        return Hop(lane, self._meters[link], staging, source, target)

    def _describe(self, links: list[Link]) -> Route:
        found = [(link, self._detector.connect(*link)) for link in links]
        edges = tuple((a.id, b.id, hop.kind) for (a, b), hop in found)
        # The same threads work every hop on the host, so those times add up. GPUs work beside them.
        on_host = sum(1 / hop.gb_per_s for link, hop in found if _on_host(link))
        on_gpus = [1 / hop.gb_per_s for link, hop in found if not _on_host(link)]
        return Route(edges, 1 / max([on_host, *on_gpus]))


def _on_host(link: Link) -> bool:
    return link[0].capabilities.host_accessible and link[1].capabilities.host_accessible


def _examine(source: View, target: View) -> _Arrays:
    source_on_host = source.device.capabilities.host_accessible
    if source_on_host != target.device.capabilities.host_accessible:
        array = source if source_on_host else target
        if array.fd >= 0 or (array.run < _SHORTEST_GPU_RUN and not array.contiguous):
            return _Arrays(has_file=array.fd >= 0, packs=True)
        return _PLAIN if pinning.is_pinned(array) else _Arrays(pageable=True)
    if not source_on_host and source.device != target.device:
        return _Arrays(shut_to_peers=any(type(end.owner) is Foreign for end in (source, target)))
    if source.fd < 0 and target.fd < 0:
        return _PLAIN
    # A system call moves one run between a file and memory, so short runs are packed first.
    in_memory = [array for array in (source, target) if array.fd < 0]
    return _Arrays(has_file=True, packs=not (in_memory and in_memory[0].contiguous))


def _gpu_chunk_size(path: Route) -> int:
    nbytes = max(2 * MIB, path.gb_per_s * 1e9 * _GPU_CHUNK_SECONDS)
    return 1 << int(math.log2(nbytes))


def _choose_kind(
    asked: TransferKind, link: P2PConnectionCapability, streams: bool, arrays: _Arrays
) -> tuple[TransferKind, str]:
    if asked is TransferKind.MULTIPATH:
        raise ValueError("multipath needs several routes, and these devices have one; use 'auto'")
    if asked is TransferKind.DIRECT and not link.direct:
        raise ValueError(f"a direct transfer is not possible: {link.reason}; use 'auto'")
    if asked is not TransferKind.AUTO:
        kind, reason = asked, f"the caller asked for {asked}"
    elif arrays.has_file:
        kind, reason = TransferKind.MEMORY_MAPPED, "a mapped file takes part"
    elif streams:
        kind, reason = TransferKind.STREAMING, "the target is a streaming buffer"
    elif arrays.packs:
        kind, reason = TransferKind.HOST_STAGED, "the host array has short runs"
    elif arrays.pageable:
        kind = TransferKind.HOST_STAGED
        reason = "the host array is pageable; with pinned=True or pin=True it needs no staging"
    else:
        kind, reason = TransferKind.DIRECT if link.direct else TransferKind.HOST_STAGED, link.reason
    return kind, reason + ", and its bytes are packed in staging memory" * arrays.packs
