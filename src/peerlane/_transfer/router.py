"""Chooses the route for each pair of arrays, and owns the links' meters and the staging memory."""

import itertools
import logging
import os
import threading
import time
from collections import defaultdict

from peerlane import _native
from peerlane._arguments import KIB, MIB, size_text
from peerlane._devices.device import Device
from peerlane._devices.registry import device
from peerlane._errors import ClosedError, OutOfMemoryError
from peerlane._memory.buffer import view_of
from peerlane._memory.pool import DeviceBufferPool
from peerlane._native import View
from peerlane._planning.plan import Plan, Route, TransferKind
from peerlane._topology.detector import P2PCapabilityDetector
from peerlane._transfer import runtime
from peerlane._transfer.statistics import LinkStatistics, PairStatistics
from peerlane._transfer.strategy import StrategyLike, TransferStrategy

CHUNK_SIZE = 512 * KIB
# Up to here, a copy takes less time than waking a worker and being woken by it.
_CALLER_LIMIT = 256 * KIB
# From here on, a copy would push out of the cache more than it could leave there for its reader.
_BYPASS_CACHE_FROM = 8 * MIB
_MOST_CACHED_ROUTES = 4096


class PlannedRoute(_native.Route):
    plans: tuple[Plan]  # as a Transfer keeps them, so that most can share this tuple
    can_fail: bool


class Router:
    def __init__(
        self,
        detector: P2PCapabilityDetector,
        pool: DeviceBufferPool,
        shortcuts: _native.Shortcuts,
        log: logging.Logger,
    ) -> None:
        self._detector, self._pool, self._log = detector, pool, log
        self._shortcuts = shortcuts
        self._lock = threading.RLock()
        self._closed = False
        self._routes: dict[tuple[object, ...], PlannedRoute] = {}
        self._stagings: dict[bool, _native.Staging] = {}  # by whether it is a file
        self._meters: dict[tuple[Device, Device], _native.Meter] = defaultdict(_native.Meter)
        self._connections: dict[tuple[Device, Device], tuple[_native.Connection, bool]] = {}
        self._started = time.monotonic()

    def route(
        self, source: View, target: View, strategy: StrategyLike, streams: bool
    ) -> PlannedRoute:
        files = (source.fd >= 0) + (target.fd >= 0)
        # A system call moves one run between a file and memory, so short runs are packed first.
        packs = files == 2 or (files == 1 and not (source if source.fd < 0 else target).contiguous)
        key = (source.device.id, target.device.id, strategy, streams, files, packs)
        try:
            return self._routes[key]
        except (KeyError, TypeError):
            pass
        if not isinstance(strategy, TransferStrategy):
            strategy = TransferStrategy("auto" if strategy is None else strategy)
        with self._lock:
            self.start()
            route = self._build(source.device, target.device, strategy, streams, files > 0, packs)
            if len(self._routes) >= _MOST_CACHED_ROUTES:
                self._routes.clear()
            self._routes[key] = route
        return route

    def start(self) -> None:
        with self._lock:
            if self._closed:
                raise ClosedError("the P2PTransferScheduler is closed")
            runtime.acquire(self)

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

    def _build(
        self,
        source: Device,
        target: Device,
        strategy: TransferStrategy,
        streams: bool,
        has_file: bool,
        packs: bool,
    ) -> PlannedRoute:
        link = self._detector.capability(source, target)
        kind, reason = _choose_kind(strategy.kind, link.direct, link.reason, streams, has_file)
        streams = streams or kind is TransferKind.STREAMING
        through_file = kind is TransferKind.MEMORY_MAPPED and not has_file
        staged = kind is TransferKind.HOST_STAGED or not link.direct or packs or through_file
        if packs:
            reason += ", and its bytes are packed in staging memory"
        stops = [source, device("cpu:0"), target] if staged else [source, target]
        links = list(itertools.pairwise(stops))
        stagings = [self._staging(through_file), None] if staged else [None]
        chunk_size = min(strategy.chunk_size or CHUNK_SIZE, CHUNK_SIZE if staged else 2**62)
        connection, _ = self._connections.setdefault(
            (source, target), (_native.Connection(source.id, target.id), link.direct)
        )
        route = PlannedRoute(
            connection=connection,
            hops=[
                _native.Hop(f"{a} {b}", self._meters[a, b], staging)
                for (a, b), staging in zip(links, stagings, strict=True)
            ],
            chunk_size=chunk_size,
            caller_limit=0 if staged or streams or has_file else _CALLER_LIMIT,
            bypass_cache_from=_BYPASS_CACHE_FROM,
            verify=strategy.verify,
            streams=streams,
        )
        path = self._describe(links)
        bound = max(link.gb_per_s, path.gb_per_s) if link.direct else path.gb_per_s
        route.plans = (Plan(kind, (path,), path.gb_per_s, bound, chunk_size, reason),)
        route.can_fail = strategy.verify or has_file
        if strategy == TransferStrategy() and kind is TransferKind.DIRECT:
            self._shortcuts.add(source, target, route, route.plans)
        self._log.debug("%s to %s: %s", source, target, *route.plans)
        return route

    def _describe(self, links: list[tuple[Device, Device]]) -> Route:
        found = [self._detector.capability(a, b) for a, b in links]
        edges = tuple((a.id, b.id, link.kind) for (a, b), link in zip(links, found, strict=True))
        # The same threads work every hop, so the hops' times add up.
        return Route(edges, 1 / sum(1 / link.gb_per_s for link in found))

    def _staging(self, in_file: bool) -> _native.Staging:
        if in_file not in self._stagings:
            nbytes = 2 * self._pool.device.capabilities.copy_engines * CHUNK_SIZE
            allocate = self._pool.allocate_memory_mapped if in_file else self._pool.allocate
            memory = view_of(allocate(nbytes))
            if in_file:  # slots are written through the mapping, where a full disk is fatal
                try:
                    os.posix_fallocate(memory.fd, 0, nbytes)
                except OSError as error:
                    raise OutOfMemoryError(
                        f"no room for a staging file of {size_text(nbytes)}: {error.strerror}"
                    ) from None
            self._stagings[in_file] = _native.Staging(memory, CHUNK_SIZE)
        return self._stagings[in_file]


def _choose_kind(
    asked: TransferKind, direct: bool, link_reason: str, streams: bool, has_file: bool
) -> tuple[TransferKind, str]:
    if asked is TransferKind.MULTIPATH:
        raise ValueError("multipath needs several routes, and host devices have one; use 'auto'")
    if asked is TransferKind.DIRECT and not direct:
        raise ValueError(f"a direct transfer is not possible: {link_reason}; use 'auto'")
    if asked is not TransferKind.AUTO:
        return asked, f"the caller asked for {asked}"
    if has_file:
        return TransferKind.MEMORY_MAPPED, "a mapped file takes part"
    if streams:
        return TransferKind.STREAMING, "the target is a streaming buffer"
    return (TransferKind.DIRECT if direct else TransferKind.HOST_STAGED), link_reason
