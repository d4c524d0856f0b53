"""Builds the core's routes, and owns the meters and the staging memory that they refer to."""

import dataclasses
import itertools
import logging
import math
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from peerlane import _native, _tracing
from peerlane._arguments import KIB, MIB
from peerlane._devices.cuda import frameworks, gpus
from peerlane._devices.device import Device, remote_among
from peerlane._memory.pools import Pools
from peerlane._native import Hop, Kernel
from peerlane._planning import chunks
from peerlane._planning.plan import Plan, Route, TransferKind
from peerlane._topology.detector import P2PCapabilityDetector
from peerlane._transfer import staging
from peerlane._transfer.kernels import Need
from peerlane._transfer.machine import Link, Machine, Rehearsal, links_of, relays_of
from peerlane._transfer.staging import HOST_CHUNK_SIZE, StagingKind, Stagings, has_gpu
from peerlane._transfer.statistics import LinkStatistics, PairStatistics
from peerlane._transfer.strategy import TransferStrategy

# Up to here, a copy takes less time than waking a worker and being woken by it.
_CALLER_LIMIT = 256 * KIB
# From here on, a copy would push out of the cache more than it could leave there for its reader.
_BYPASS_CACHE_FROM = 8 * MIB
# Long against the gap between two copies of an engine, and short for an urgent one behind them.
_GPU_CHUNK_SECONDS = 1e-3
_SMALLEST_GPU_CHUNK = 2 * MIB
_SMALLEST_KERNEL_CHUNK = 4 * MIB  # a kernel takes longer to start and to drain than a copy
_LARGEST_KERNEL_CHUNK = 32 * MIB  # it may be far slower than its link, and nothing displaces it


class PlannedRoute(_native.Route):
    plans: tuple[Plan]  # as a Transfer keeps them, so that most can share this tuple
    ends: Link
    can_fail: bool
    uses_gpu: bool
    is_simple: bool
    """One plain copy, on the host or between GPUs."""
    has_kernel = False
    awaits_kernel = False
    """It stands in until a kernel has loaded, and so must not be cached."""
    paths: Sequence[tuple[_native.Route, list[Link]]] = ()
    meter: _native.Meter | None = None
    """Of its link, if the size of its chunks follows that."""

    def is_outgrown(self) -> bool:
        """Whether its link has proved to be faster than its chunks were sized for.

        A probe is one small copy, perhaps on a busy GPU.
        """
        peak_rate = self.meter.snapshot().peak_rate if self.meter else 0
        return peak_rate * _GPU_CHUNK_SECONDS >= 2 * self.plans[0].chunk_size

    def failed_links(self) -> list[Link]:
        # The hop after the last link is the one that verifies, which any of them may have failed.
        failed = [(hop, links) for path, links in self.paths if (hop := path.failed_hop) >= 0]
        return [link for hop, links in failed for link in links[hop : hop + 1] or links]


class Arrays(NamedTuple):
    """What matters to a route about its two arrays, besides their devices."""

    has_file: bool = False
    packs: bool = False
    """They cannot be copied without a stop in staging memory."""
    pageable: bool = False
    """One is on a GPU, and the other in host memory that is not pinned."""
    shut_to_peers: bool = False
    """One is another library's, on a GPU."""
    remote: bool = False
    """One is on another host."""
    lands: bool = False
    """That host writes the other itself."""
    need: Need | None = None
    """The kernel that their short runs call for."""


class Request(NamedTuple):
    """What has been asked for."""

    strategy: TransferStrategy
    incremental: bool
    arrays: Arrays


class RouteBuilder:
    """Builds routes. The router's lock guards it, but for its statistics."""

    def __init__(
        self, detector: P2PCapabilityDetector, machine: Machine, pools: Pools, log: logging.Logger
    ) -> None:
        self._detector, self._machine = detector, machine
        self.stagings = Stagings(pools, log)
        self._meters: dict[Link, _native.Meter] = defaultdict(_native.Meter)
        self._connections: dict[Link, tuple[_native.Connection, bool]] = {}
        self._started = time.monotonic()

    def links(self) -> tuple[LinkStatistics, ...]:
        meters = {link: meter.snapshot() for link, meter in self._meters.copy().items()}
        age = time.monotonic() - self._started
        return tuple(
            LinkStatistics(*link, meter.bytes, meter.busy_seconds / age, meter.busy_seconds)
            for link, meter in meters.items()
        )

    def pairs(self) -> tuple[PairStatistics, ...]:
        pairs = []
        for pair, (connection, direct) in self._connections.copy().items():
            counts = connection.snapshot()
            pairs.append(PairStatistics(*pair, direct, counts.transfers, counts.bytes))
        return tuple(pairs)

    def single(
        self,
        ends: Link,
        staging_kinds: list[StagingKind],
        wanted: Mapping[Link, Kernel | str],
        kind: TransferKind,
        reason: str,
        request: Request,
    ) -> PlannedRoute:
        """Builds one chain of hops, with a rest between each two.

        `wanted` has a kernel for each hop that needs one, or the reason why it has none.
        """
        if wanted and not all(self.stagings.is_pinned(e) for e in staging_kinds if e.pinned):
            wanted = dict.fromkeys(wanted, "the staging memory is not pinned")
        kernels = {link: each for link, each in wanted.items() if isinstance(each, Kernel)}
        reason = "; ".join(dict.fromkeys([reason, *map(_how_runs_go, wanted.values())]))
        links = list(
            itertools.pairwise(
                [ends[0], *(staging_kind.device for staging_kind in staging_kinds), ends[1]]
            )
        )
        path, paced = self._describe(links), any(map(self._machine.wires, links))
        natural, meter = HOST_CHUNK_SIZE, None
        if far := remote_among(*ends):
            natural = far.slot_size
        elif paced or not on_host(ends):
            least = _SMALLEST_KERNEL_CHUNK if kernels else _SMALLEST_GPU_CHUNK
            least = chunks.SMALLEST_CHUNK if paced else least
            rate = path.gb_per_s * 1e9
            if not (paced or staging_kinds or request.strategy.chunk_size):
                meter = self._meters[ends]
                rate = max(rate, meter.snapshot().peak_rate)
            natural = chunks.power_of_two(max(least, rate * _GPU_CHUNK_SECONDS))
            if kernels and natural >= _LARGEST_KERNEL_CHUNK:
                natural, meter = _LARGEST_KERNEL_CHUNK, None
        chunk_size = _fitting(request.strategy.chunk_size or natural, staging_kinds)
        link = self._detector.connect(*ends)
        bound = max(link.gb_per_s, path.gb_per_s) if link.direct and not paced else path.gb_per_s
        plan = Plan(kind, (path,), path.gb_per_s, bound, chunk_size, reason)
        if has_gpu(ends) and not request.arrays.remote:
            plan = chunks.in_chunks_of(chunk_size, plan, self._machine.launch_seconds)
        if request.arrays.shut_to_peers:
            open_to_peers(links)
        hops = self._chain(links, staging_kinds, request, kernels)
        is_one_copy = len(hops) == 1 and not (
            request.arrays.has_file or request.arrays.pageable or paced
        )
        route = self._route(ends, hops, plan, request, is_one_copy=is_one_copy)
        route.meter, route.has_kernel = meter, bool(kernels)
        return route

    def multipath(
        self, plan: Plan, source: Device, targets: Sequence[Device], request: Request
    ) -> list[PlannedRoute]:
        """A route for each target, of which the first deals chunks to the plan's paths or trees."""
        shapes = [links_of(route) for route in plan.routes]
        if request.arrays.shut_to_peers:
            open_to_peers(itertools.chain(*shapes))
        staging_kinds = [relays_of(route, targets) for route in plan.routes]
        depths, ends = map(chunks.depth_of, plan.routes), (source, targets[0])
        paths, usual_rate = [], sorted(route.gb_per_s for route in plan.routes)[len(shapes) // 2]
        for route, links, stops, depth in zip(
            plan.routes, shapes, staging_kinds, depths, strict=True
        ):
            hops = self._tree(links, targets) if targets[1:] else self._chain(links, stops, request)
            paths.append(path := self._route(ends, hops, plan, request))
            path.window = math.ceil(1.5 * (depth + 1) * max(0.5, route.gb_per_s / usual_rate))
        watched = list(zip(paths, shapes, strict=True))
        if last_staging_kinds := [
            staging.staging_kinds_between(source, target, through_file=False)[0]
            for target in targets
            if not on_host((source, target))
        ]:
            staged = self._through_host(source, targets, last_staging_kinds, request)
            cut = dataclasses.replace(
                plan, chunk_size=_fitting(plan.chunk_size, last_staging_kinds)
            )
            paths.append(self._route(ends, staged, cut, request))
        # They have the hops of a way, from which the core learns whether a GPU reads strides.
        routes = [self._route((source, target), hops, plan, request) for target in targets]
        for number, each in enumerate(routes):
            each.multipath(paths, 0 if number else len(targets))
        routes[0].paths = watched
        return routes

    def _route(
        self,
        ends: Link,
        hops: list[Hop],
        plan: Plan,
        request: Request,
        *,
        is_one_copy: bool = False,
    ) -> PlannedRoute:
        if ends not in self._connections:
            direct = self._detector.capability(*ends).direct
            self._connections[ends] = _native.Connection(ends[0].id, ends[1].id), direct
        uses_gpu = has_gpu(ends)
        is_simple = is_one_copy and ends[0].kind == ends[1].kind and not request.incremental
        route = PlannedRoute(
            connection=self._connections[ends][0],
            hops=hops,
            chunk_size=plan.chunk_size,
            caller_limit=_CALLER_LIMIT if is_simple and not uses_gpu else 0,
            bypass_cache_from=_BYPASS_CACHE_FROM,
            incremental=request.incremental,
            unattended=is_one_copy and uses_gpu,
            shut_to_peers=request.arrays.shut_to_peers,
        )
        route.plans, route.ends, route.uses_gpu, route.is_simple = (
            (plan,),
            ends,
            uses_gpu,
            is_simple,
        )
        route.bytes_per_second = plan.gb_per_s * 1e9
        route.can_fail = request.strategy.verify or request.arrays.has_file or request.arrays.remote
        return route

    def _chain(
        self,
        links: list[Link],
        staging_kinds: list[StagingKind],
        request: Request,
        kernels: Mapping[Link, Kernel] = {},
    ) -> list[Hop]:
        stages = enumerate(itertools.zip_longest(links, staging_kinds))
        hops = [
            self._hop(link, staging_kind, (number - 1, -1, 0), kernels.get(link))
            for number, (link, staging_kind) in stages
        ]
        if request.strategy.verify:
            gpus = links[0][0].backend.open(), links[-1][1].backend.open()
            last = len(hops) - 1, -1, 0
            hops.append(Hop("verify", _native.Meter(), None, *gpus, last, [], verifies=True))
        return hops

    def _tree(self, links: list[Link], targets: Sequence[Device]) -> list[Hop]:
        reached_by = {target: number for number, (_, target) in enumerate(links)}
        places = {target: number for number, target in enumerate(targets)}
        return [
            self._hop((a, b), None, (reached_by.get(a, -1), places.get(a, -1), places[b]))
            for a, b in links
        ]

    def _through_host(
        self,
        source: Device,
        targets: Sequence[Device],
        staging_kinds: list[StagingKind],
        request: Request,
    ) -> list[Hop]:
        """The way that is left when every route of a plan has failed."""
        if len(targets) == 1:
            stop = staging_kinds[0].device
            return self._chain([(source, stop), (stop, targets[0])], staging_kinds, request)
        hops: list[Hop] = []
        for place, (target, staging_kind) in enumerate(zip(targets, staging_kinds, strict=True)):
            hops.append(self._hop((source, staging_kind.device), staging_kind, (-1, -1, place)))
            hops.append(self._hop((staging_kind.device, target), None, (len(hops) - 1, -1, place)))
        return hops

    def _hop(
        self,
        link: Link,
        staging_kind: StagingKind | None,
        position: tuple[int, int, int],
        kernel: Kernel | None = None,
    ) -> Hop:
        wires = self._machine.wires(link)
        # On the host, chunks that wait for one kind of staging need not stand in front of others.
        # No two rehearsals share a link.
        suffix = id(wires[0]) if wires else staging_kind.name if staging_kind else ""
        lane = f"{link[0]} {link[1]} {suffix}"
        slots = self.stagings[staging_kind] if staging_kind else None
        source, target = (end.backend.open() for end in link)
        self._meters[link].track = _tracing.track_number(f"{link[0]} -> {link[1]}")
        network_queue = far.network_queue if (far := remote_among(*link)) else None
        return Hop(
            lane,
            self._meters[link],
            slots,
            source,
            target,
            position,
            wires,
            network_queue=network_queue,
            kernel=kernel,
        )

    def _describe(self, links: list[Link]) -> Route:
        edges, shared_seconds, own_seconds = [], 0.0, []
        for link in links:
            found = self._detector.connect(*link)
            kind, rate = found.kind, found.gb_per_s
            if isinstance(self._machine, Rehearsal) and self._machine.wires(link):
                kind, rate = self._machine.describe(link)
            edges.append((link[0].id, link[1].id, kind))
            # The same threads work every hop on the host, so those times add up.
            shared_seconds += on_host(link) / rate
            own_seconds.append(1 / rate)
        return Route(tuple(edges), 1 / max(shared_seconds, *own_seconds))


def on_host(link: Link) -> bool:
    return link[0].capabilities.host_accessible and link[1].capabilities.host_accessible


def open_to_peers(links: Iterable[Link]) -> None:
    """Has other libraries open their memory over those of the links that join two GPUs."""
    for a, b in links:
        if a != b and a.kind == b.kind == "cuda":
            frameworks.enable_peer_access(*(gpus.backend_of(end).facts.index for end in (a, b)))


def _how_runs_go(kernel: Kernel | str) -> str:
    if isinstance(kernel, Kernel):
        return "a kernel copies the short runs"
    return f"the driver's copy calls move the short runs, since {kernel}"


def _fitting(chunk_size: int, staging_kinds: list[StagingKind]) -> int:
    return min(chunk_size, 2**62, *(staging_kind.slot_size for staging_kind in staging_kinds))
