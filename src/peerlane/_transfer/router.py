"""Chooses the route for each pair of arrays, and remembers it."""

import dataclasses
import logging
import threading
from collections.abc import Callable, Sequence, Set

from peerlane import _native
from peerlane._arguments import KIB, MIB
from peerlane._arrays.foreign import Foreign, Landing
from peerlane._devices import pinning
from peerlane._devices.device import Device
from peerlane._errors import ClosedError, DeviceError, OutOfMemoryError
from peerlane._memory.pools import Pools
from peerlane._native import Kernel, View
from peerlane._planning.plan import Plan, TransferKind
from peerlane._topology.detector import P2PCapabilityDetector
from peerlane._transfer import runtime
from peerlane._transfer.kernels import (
    STILL_LOADING,
    Kernels,
    ListedRuns,
    Need,
    has_short_runs,
    need_of,
)
from peerlane._transfer.machine import Link, Machine
from peerlane._transfer.routes import (
    Arrays,
    PlannedRoute,
    Request,
    RouteBuilder,
    on_host,
    open_to_peers,
)
from peerlane._transfer.staging import StagingKind, has_gpu, staging_kinds_between
from peerlane._transfer.strategy import StrategyLike, TransferStrategy

# A processor packs shorter runs faster than a copy engine moves them.
_SHORTEST_GPU_RUN = 4 * KIB
_MOST_CACHED_ROUTES = 4096
_PLAIN = Arrays()

Key = tuple[object, ...]


class Router:
    def __init__(
        self,
        detector: P2PCapabilityDetector,
        machine: Machine,
        pools: Pools,
        shortcuts: _native.Shortcuts,
        log: logging.Logger,
    ) -> None:
        self._detector, self._machine = detector, machine
        self._shortcuts, self._log = shortcuts, log
        self.builder = RouteBuilder(detector, machine, pools, log)
        self._kernels = Kernels(pools, log)
        self._lock = threading.RLock()
        self._closed = False
        self._routes: dict[tuple[Key, int], Sequence[PlannedRoute]] = {}

    def route(
        self,
        source: View,
        target: View,
        strategy: StrategyLike,
        incremental: bool,
        nbytes: int = 0,
        listed: ListedRuns | None = None,
    ) -> PlannedRoute:
        """Returns the route for a range of two arrays, or else for the runs that are `listed`."""
        arrays, ends = _examine(source, target), (source.device, target.device)
        is_dense = not listed and source.contiguous and target.contiguous
        if not is_dense and has_gpu(ends) and not arrays.remote:
            size = nbytes or min(source.nbytes, target.nbytes)
            arrays = arrays._replace(need=need_of(source, target, size, listed, self._open_peers))
        plan_key = self._plan_key(ends, nbytes) if nbytes >= self._machine.plans_from else None
        key = (ends[0].id, ends[1].id, strategy, incremental, arrays, plan_key)
        routes = self._known(key)
        if routes and not (nbytes > 2 * MIB and routes[0].is_outgrown()):
            return routes[0]
        chosen = _as_strategy(strategy)
        request = Request(chosen, incremental or chosen.kind is TransferKind.STREAMING, arrays)
        is_auto = chosen.kind is TransferKind.AUTO
        # Relays take copy calls, so for short runs one route with a kernel beats them all.
        single = self._single(ends, request) if arrays.need and is_auto else None
        spreads = plan_key and not (single and single.has_kernel)
        routes = self._spread(ends, nbytes if spreads else 0, request)
        routes = routes or [single or self._single(ends, request)]
        return routes[0] if (single or routes[0]).awaits_kernel else self._keep(key, routes)[0]

    def trees(
        self, source: View, targets: Sequence[View], strategy: StrategyLike, streaming: Set[int]
    ) -> dict[int, PlannedRoute]:
        """Routes, by number, for the targets that trees serve. The first route serves them all."""
        chosen, nbytes = _as_strategy(strategy), source.nbytes
        is_forced = chosen.kind is TransferKind.MULTIPATH
        is_large = chosen.kind is TransferKind.AUTO and nbytes >= self._machine.plans_from
        if len(targets) < 2 or not (is_forced or is_large):
            return {}
        singles = (self.route(source, each, strategy, False) for each in targets)
        if is_large and has_short_runs(source, nbytes) and any(each.has_kernel for each in singles):
            return {}  # trees take copy calls
        members: dict[Device, int] = {}
        for number, target in enumerate(targets):
            is_plain = target.contiguous and not _needs_staging(_examine(source, target))
            if (
                is_plain
                and number not in streaming
                and self._machine.can_branch(source.device, target.device)
            ):
                members.setdefault(target.device, number)
        routes: Sequence[PlannedRoute] = []
        if len(members) > 1 and not chosen.verify:
            shut = any(_examine(source, targets[i]).shut_to_peers for i in members.values())
            request = Request(chosen, False, Arrays(shut_to_peers=shut))
            routes = self._trees((source.device, *members), nbytes, request)
        if is_forced and not routes:
            raise ValueError(
                "a multipath broadcast needs contiguous targets on two other GPUs that can pass "
                "chunks on, and cannot be verified; use 'auto'"
            )
        return dict(zip(members.values(), routes, strict=False))

    def start(self, *, with_gpus: bool = False) -> None:
        with self._lock:
            self._check_open()
            runtime.acquire(self, with_gpus=with_gpus)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._routes.clear()
            self.builder.stagings.clear()
            self._kernels.clear()

    def _check_open(self) -> None:
        if self._closed:
            raise ClosedError("the P2PTransferScheduler is closed")

    def _plan_key(self, ends: Link, nbytes: int) -> object:
        """What a plan depends on; None where none could gain."""
        if not self._machine.has_plans_for(ends):
            return None
        relays = tuple(each.id for each in self._machine.relays() if each not in ends)
        return (relays, nbytes.bit_length()) if relays else None

    def _known(self, key: Key) -> Sequence[PlannedRoute] | None:
        """Returns the cached routes, or None if they have to be chosen, or chosen again."""
        try:
            routes = self._routes[key, self._machine.revision]
        except (KeyError, TypeError):
            self._check_open()
            return None
        if routes and routes[0].paths and (failed := routes[0].failed_links()):
            names = ", ".join(f"{a} to {b}" for a, b in failed)
            self._log.warning("a copy from %s has failed, so plans now avoid that link", names)
            self._machine.distrust(failed)
            return None
        return routes

    def _keep(self, key: Key, routes: Sequence[PlannedRoute]) -> Sequence[PlannedRoute]:
        with self._lock:
            self._check_open()
            if len(self._routes) >= _MOST_CACHED_ROUTES:
                self._routes.clear()
            self._routes[key, self._machine.revision] = routes
        for route in routes[:1]:
            self._log.debug("%s to %s: %s", *route.ends, *route.plans)
        return routes

    def _spread(self, ends: Link, nbytes: int, request: Request) -> list[PlannedRoute]:
        """Nothing where one route does as well. With no `nbytes`, only if it is asked for."""
        if request.strategy.kind is TransferKind.MULTIPATH:
            if _needs_staging(request.arrays):
                raise ValueError(
                    "multipath cannot use files, other hosts or pageable memory; pin the last, or "
                    "use 'auto'"
                )
            if routes := self._run(
                lambda: self._machine.plan_transfer(*ends, nbytes, request.strategy), ends, request
            ):
                return routes
            raise ValueError(
                f"multipath needs several routes, and from {ends[0]} to {ends[1]} there is one, "
                "through the relays that are allowed; see Fabric(relays=), or use 'auto'"
            )
        if (
            request.strategy.kind is not TransferKind.AUTO
            or not nbytes
            or _needs_staging(request.arrays)
        ):
            return []
        routes = self._run(
            lambda: self._machine.plan_transfer(*ends, nbytes, request.strategy), ends, request
        )
        if routes and not on_host(ends):
            routes[0].commit_by(self._single(ends, request))
        return routes

    def _trees(
        self, ends: Sequence[Device], nbytes: int, request: Request
    ) -> Sequence[PlannedRoute]:
        key = (ends, request, nbytes.bit_length())
        if (routes := self._known(key)) is not None:
            return routes
        routes = self._run(
            lambda: self._machine.plan_broadcast(ends, nbytes, request.strategy), ends, request
        )
        return self._keep(key, routes)

    def _run(
        self, planner: Callable[[], Plan | None], ends: Sequence[Device], request: Request
    ) -> list[PlannedRoute]:
        """Nothing if there is no plan, or if a GPU that it counts on is full or faulty."""
        try:
            if (plan := planner()) is None:
                return []
            with self._lock:
                self.start(with_gpus=not on_host((ends[0], ends[1])))
                return self.builder.multipath(plan, ends[0], ends[1:], request)
        except (OutOfMemoryError, DeviceError) as error:
            if faulty := self._machine.drop_faulty_relays(but=ends):
                self._log.warning("%s relays no more: %s", ", ".join(map(str, faulty)), str(error))
                return self._run(planner, ends, request)
            if request.strategy.kind is TransferKind.MULTIPATH:
                raise
            self._log.info("one route is used, since relaying failed: %s", str(error))
            return []

    def _single(self, ends: Link, request: Request) -> PlannedRoute:
        link = self._detector.connect(*ends)  # it may take seconds, so outside the lock
        direct, why = link.direct, link.reason
        if request.strategy.kind is not TransferKind.DIRECT and ends in self._machine.faster_staged:
            direct, why = False, self._machine.faster_staged[ends]
        if self._machine.wires(ends):
            why = "this is a rehearsal"
        need = request.arrays.need
        kernel = (
            need and need.reaches and request.arrays.packs and self._kernels.on(ends, need.name)
        )
        if isinstance(kernel, Kernel):  # it takes the host's runs where they are
            request = request._replace(arrays=request.arrays._replace(packs=False))
        kind, reason = _choose_kind(request, direct, why)
        if kernel == STILL_LOADING:
            reason = f"{reason}; {STILL_LOADING}"
        through_file = kind is TransferKind.MEMORY_MAPPED and not request.arrays.has_file
        staged = (
            kind is TransferKind.HOST_STAGED or not direct or through_file or request.arrays.packs
        )
        staged |= request.arrays.pageable and kind is not TransferKind.DIRECT
        if request.arrays.lands:
            staged, kind, reason = False, TransferKind.DIRECT, "the other host writes the target"
        staging_kinds = staging_kinds_between(*ends, through_file=through_file) if staged else []
        kernels = self._kernels_for(ends, staging_kinds, need) if need else {}
        with self._lock:
            self.start(with_gpus=has_gpu(ends))
            route = self.builder.single(ends, staging_kinds, kernels, kind, reason, request)
        route.awaits_kernel = STILL_LOADING in (kernel, *kernels.values())
        # A shortcut serves all arrays, so between two GPUs it has to be the route for any memory.
        serves_all = request.arrays.shut_to_peers or ends[0] == ends[1] or not has_gpu(ends)
        if route.is_simple and serves_all and not need and request.strategy == TransferStrategy():
            self._shortcuts.add(*ends, route, route.plans)
        return route

    def _kernels_for(
        self, ends: Link, staging_kinds: list[StagingKind], need: Need
    ) -> dict[Link, Kernel | str]:
        """Returns the kernel of each hop on which a GPU meets short runs, or why it has none."""
        self._check_open()
        if not staging_kinds:
            unreachable = "a kernel cannot reach one of the arrays"
            return {ends: self._kernels.on(ends, need.name) if need.reaches else unreachable}
        outer = {
            (ends[0], staging_kinds[0].device): need.at_source,
            (staging_kinds[-1].device, ends[1]): need.at_target,
        }
        links = [link for link, is_short in outer.items() if is_short and has_gpu(link)]
        return {link: self._kernels.on(link, need.name) for link in links}

    def _open_peers(self, link: Link) -> bool:
        if direct := self._detector.connect(*link).direct:
            open_to_peers([link])
        return direct


def unforced(strategy: StrategyLike) -> TransferStrategy:
    return dataclasses.replace(_as_strategy(strategy), kind=TransferKind.AUTO)


def _as_strategy(strategy: StrategyLike) -> TransferStrategy:
    if isinstance(strategy, TransferStrategy):
        return strategy
    return TransferStrategy("auto" if strategy is None else strategy)


def _needs_staging(arrays: Arrays) -> bool:
    return arrays.has_file or arrays.packs or arrays.pageable or arrays.remote


def _examine(source: View, target: View) -> Arrays:
    taken, placed = source.device.capabilities, target.device.capabilities
    if taken.remote or placed.remote:
        lands = type(target.owner) is Landing
        return Arrays(has_file=source.fd >= 0 or target.fd >= 0, remote=True, lands=lands)
    source_on_host = taken.host_accessible
    if source_on_host != placed.host_accessible:
        array, on_gpu = (source, target) if source_on_host else (target, source)
        if array.fd >= 0 or (array.run < _SHORTEST_GPU_RUN and not array.contiguous):
            return Arrays(has_file=array.fd >= 0, packs=True)
        foreign = type(on_gpu.owner) is Foreign
        return Arrays(pageable=not pinning.is_pinned(array), shut_to_peers=foreign)
    if not source_on_host:
        return Arrays(shut_to_peers=any(type(end.owner) is Foreign for end in (source, target)))
    if source.fd < 0 and target.fd < 0:
        return _PLAIN
    # A system call moves one run between a file and memory, so short runs are packed first.
    in_memory = [array for array in (source, target) if array.fd < 0]
    return Arrays(has_file=True, packs=not (in_memory and in_memory[0].contiguous))


def _choose_kind(request: Request, direct: bool, why: str) -> tuple[TransferKind, str]:
    asked, arrays = request.strategy.kind, request.arrays
    if asked is TransferKind.DIRECT and not direct:
        raise ValueError(f"a direct transfer is not possible: {why}; use 'auto'")
    if arrays.remote and request.strategy.verify:
        raise ValueError("a transfer to or from another host cannot be verified; read it back")
    if asked is not TransferKind.AUTO:
        kind, reason = asked, f"the caller asked for {asked}"
    elif arrays.remote:
        kind, reason = TransferKind.HOST_STAGED, why
    elif arrays.has_file:
        kind, reason = TransferKind.MEMORY_MAPPED, "a mapped file takes part"
    elif request.incremental:
        kind, reason = TransferKind.STREAMING, "the target is a streaming buffer"
    elif arrays.packs:
        kind, reason = TransferKind.HOST_STAGED, "the host array has short runs"
    elif arrays.pageable:
        kind = TransferKind.HOST_STAGED
        reason = "the host array is pageable; with pinned=True or pin=True it needs no staging"
    else:
        kind, reason = TransferKind.DIRECT if direct else TransferKind.HOST_STAGED, why
    return kind, reason + ", and its bytes are packed in staging memory" * arrays.packs
