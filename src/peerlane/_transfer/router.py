"""Chooses the route for each pair of arrays, and remembers it."""

import logging
import threading
from collections.abc import Sequence

from peerlane import _native
from peerlane._arguments import KIB
from peerlane._devices import pinning
from peerlane._devices.device import Device
from peerlane._errors import ClosedError, OutOfMemoryError
from peerlane._memory.pools import Pools
from peerlane._memory.users import Foreign
from peerlane._native import View
from peerlane._planning.plan import Plan, TransferKind
from peerlane._topology.detector import P2PCapabilityDetector
from peerlane._transfer import runtime
from peerlane._transfer.machine import Link, Machine
from peerlane._transfer.routes import Arrays, Order, PlannedRoute, RouteBuilder, on_host
from peerlane._transfer.staging import rests_between
from peerlane._transfer.strategy import StrategyLike, TransferStrategy

# A processor packs shorter runs faster than a copy engine moves them.
_SHORTEST_GPU_RUN = 4 * KIB
_MOST_CACHED_ROUTES = 4096
_PLAIN = Arrays()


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
        self._lock = threading.RLock()
        self._closed = False
        self._routes: dict[tuple[object, ...], Sequence[PlannedRoute]] = {}

    def route(
        self, source: View, target: View, strategy: StrategyLike, streams: bool, nbytes: int = 0
    ) -> PlannedRoute:
        arrays, ends = _examine(source, target), (source.device, target.device)
        outlook = self._outlook(ends, nbytes) if nbytes >= self._machine.plans_from else None
        key = (ends[0].id, ends[1].id, strategy, streams, arrays, outlook, self._machine.revision)
        try:
            return self._routes[key][0]
        except (KeyError, TypeError):
            pass
        self._check_open()
        chosen = _as_strategy(strategy)
        order = Order(chosen, streams or chosen.kind is TransferKind.STREAMING, arrays)
        routes = self._spread(ends, nbytes if outlook else 0, order) or [self._single(ends, order)]
        return self._keep(key, routes)[0]

    def trees(
        self, source: View, targets: Sequence[View], strategy: StrategyLike
    ) -> Sequence[PlannedRoute]:
        """A route for each target, of which the first serves all; or none, if that does not pay."""
        chosen, nbytes = _as_strategy(strategy), source.nbytes
        ends = source.device, *(target.device for target in targets)
        is_wanted = chosen.kind is TransferKind.MULTIPATH or (
            chosen.kind is TransferKind.AUTO and nbytes >= self._machine.plans_from
        )
        if not is_wanted or chosen.verify or len(ends) < 3 or not self._machine.has_plans_for(ends):
            return []
        found = [_examine(source, target) for target in targets]
        if any(_needs_staging(each) for each in found) or not all(t.contiguous for t in targets):
            return []
        arrays = Arrays(shut_to_peers=any(each.shut_to_peers for each in found))
        key = (ends, chosen, arrays, nbytes.bit_length(), self._machine.revision)
        if (routes := self._routes.get(key)) is None:
            self._check_open()
            plan = self._machine.plan_broadcast(source.device, ends[1:], nbytes)
            order = Order(chosen, False, arrays)
            routes = self._keep(key, self._run(plan, ends, nbytes, order) if plan else [])
        return routes

    def start(self, *, with_gpus: bool = False) -> None:
        with self._lock:
            self._check_open()
            runtime.acquire(self, with_gpus=with_gpus)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._routes.clear()
            self.builder.stagings.clear()

    def _check_open(self) -> None:
        if self._closed:
            raise ClosedError("the P2PTransferScheduler is closed")

    def _outlook(self, ends: Link, nbytes: int) -> object:
        """What a plan depends on; None where none could gain."""
        if not self._machine.has_plans_for(ends):
            return None
        relays = tuple(each.id for each in self._machine.relays() if each not in ends)
        return (relays, nbytes.bit_length()) if relays else None

    def _keep(
        self, key: tuple[object, ...], routes: Sequence[PlannedRoute]
    ) -> Sequence[PlannedRoute]:
        with self._lock:
            self._check_open()
            if len(self._routes) >= _MOST_CACHED_ROUTES:
                self._routes.clear()
            self._routes[key] = routes
        for route in routes[:1]:
            self._log.debug("%s to %s: %s", *route.ends, *route.plans)
        return routes

    def _spread(self, ends: Link, nbytes: int, order: Order) -> list[PlannedRoute]:
        """Nothing where one route does as well. With no `nbytes`, only if it is asked for."""
        if order.strategy.kind is TransferKind.MULTIPATH:
            if _needs_staging(order.arrays):
                raise ValueError(
                    "multipath cannot use files or pageable memory; pin it, or use 'auto'"
                )
            if plan := self._machine.plan_transfer(*ends, None):
                return self._run(plan, ends, nbytes or self._machine.plans_from, order)
            raise ValueError(
                f"multipath needs several routes, and from {ends[0]} to {ends[1]} there is one, "
                "through the relays that are allowed; see Fabric(relays=), or use 'auto'"
            )
        if order.strategy.kind is TransferKind.AUTO and nbytes and not _needs_staging(order.arrays):
            try:
                if plan := self._machine.plan_transfer(*ends, nbytes):
                    return self._run(plan, ends, nbytes, order)
            except OutOfMemoryError as error:
                self._log.info("a relay has no room, so one route is used: %s", str(error))
        return []

    def _run(
        self, plan: Plan, ends: Sequence[Device], nbytes: int, order: Order
    ) -> list[PlannedRoute]:
        with self._lock:
            self.start(with_gpus=not on_host((ends[0], ends[1])))
            return self.builder.spread(plan, ends[0], ends[1:], nbytes, order)

    def _single(self, ends: Link, order: Order) -> PlannedRoute:
        link = self._detector.connect(*ends)  # it may take seconds, so outside the lock
        direct, why = link.direct, link.reason
        if order.strategy.kind is not TransferKind.DIRECT and ends in self._machine.faster_staged:
            direct, why = False, self._machine.faster_staged[ends]
        if self._machine.wires(ends):
            why = "this is a rehearsal"
        kind, reason = _choose_kind(order, direct, why)
        through_file = kind is TransferKind.MEMORY_MAPPED and not order.arrays.has_file
        staged = (
            kind is TransferKind.HOST_STAGED or not direct or through_file or order.arrays.packs
        )
        staged |= order.arrays.pageable and kind is not TransferKind.DIRECT
        rests = rests_between(*ends, through_file=through_file) if staged else []
        with self._lock:
            self.start(with_gpus=not on_host(ends))
            route = self.builder.single(ends, rests, kind, reason, order)
        if route.is_simple and order.strategy == TransferStrategy():
            self._shortcuts.add(*ends, route, route.plans)
        return route


def _as_strategy(strategy: StrategyLike) -> TransferStrategy:
    if isinstance(strategy, TransferStrategy):
        return strategy
    return TransferStrategy("auto" if strategy is None else strategy)


def _needs_staging(arrays: Arrays) -> bool:
    return arrays.has_file or arrays.packs or arrays.pageable


def _examine(source: View, target: View) -> Arrays:
    source_on_host = source.device.capabilities.host_accessible
    if source_on_host != target.device.capabilities.host_accessible:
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


def _choose_kind(order: Order, direct: bool, why: str) -> tuple[TransferKind, str]:
    asked, arrays = order.strategy.kind, order.arrays
    if asked is TransferKind.DIRECT and not direct:
        raise ValueError(f"a direct transfer is not possible: {why}; use 'auto'")
    if asked is not TransferKind.AUTO:
        kind, reason = asked, f"the caller asked for {asked}"
    elif arrays.has_file:
        kind, reason = TransferKind.MEMORY_MAPPED, "a mapped file takes part"
    elif order.streams:
        kind, reason = TransferKind.STREAMING, "the target is a streaming buffer"
    elif arrays.packs:
        kind, reason = TransferKind.HOST_STAGED, "the host array has short runs"
    elif arrays.pageable:
        kind = TransferKind.HOST_STAGED
        reason = "the host array is pageable; with pinned=True or pin=True it needs no staging"
    else:
        kind, reason = TransferKind.DIRECT if direct else TransferKind.HOST_STAGED, why
    return kind, reason + ", and its bytes are packed in staging memory" * arrays.packs
