"""The machine that a scheduler plans for: this one, or one that host devices rehearse."""

import dataclasses
import functools
import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import Literal, TypeAlias

from peerlane._arguments import GIB, MIB
from peerlane._devices import registry
from peerlane._devices.cuda import gpus
from peerlane._devices.device import Device, remote_among
from peerlane._devices.host import host_device
from peerlane._devices.registry import DeviceLike
from peerlane._errors import DeviceError, TopologyError
from peerlane._native import Wire
from peerlane._planning import chunks
from peerlane._planning.plan import Plan, Route, TransferKind
from peerlane._planning.planner import plan_broadcast, plan_transfer
from peerlane._topology.detector import P2PCapabilityDetector
from peerlane._topology.graph import HOST, Topology
from peerlane._transfer.staging import StagingKind, relay
from peerlane._transfer.strategy import TransferStrategy

Link: TypeAlias = tuple[Device, Device]
Relays: TypeAlias = Iterable[DeviceLike] | Literal["all"] | None
Hops: TypeAlias = frozenset[tuple[int, int]]

_WORTHWHILE = 1.25  # a gain that repays relay memory, other GPUs' links, and the model's errors
_ANY_LARGE_SIZE = 64 * GIB


class Machine:
    """Plans transfers for this machine, whose wiring it reads only when a plan could gain by it."""

    plans_from = 16 * MIB
    """Below this size, planning takes longer than it can save."""
    pace = 1.0
    launch_seconds = chunks.LAUNCH_SECONDS

    def __init__(self, detector: P2PCapabilityDetector, relays: Relays = None) -> None:
        self.detector = detector
        self._relays = relays if relays is None or relays == "all" else _listed(relays)
        self._topology: Topology | None = None
        self.faster_staged: dict[Link, str] = {}
        """The links that measured slower than staging, each with the figures."""
        self._distrusted: set[Link] = set()
        self._faulty: set[Device] = set()
        self.revision = 0

    @property
    def topology(self) -> Topology:
        self._topology = self._topology or Topology.detect()
        return self._topology

    def learn(self, rates: dict[Link, float], faster_staged: dict[Link, str]) -> None:
        """Takes measured GB/s in place of the labels."""
        numbered = {self._pair(link): rate / self.pace for link, rate in rates.items()}
        numbered.pop((HOST, HOST), None)
        self._topology = self.topology.measured(numbered)
        self.faster_staged = faster_staged
        self._distrusted -= rates.keys()
        self.revision += 1

    def distrust(self, links: Iterable[Link]) -> None:
        """Keeps them out of plans, until they have been measured again."""
        self._distrusted = self._distrusted | set(links)
        self.revision += 1

    def drop_faulty_relays(self, *, but: Sequence[Device]) -> list[Device]:
        faulty = [each for each in self.relays() if each not in but and not _answers(each)]
        self._faulty.update(faulty)
        self.revision += bool(faulty)
        return faulty

    def relays(self) -> list[Device]:
        if self._relays is None:
            allowed = [gpus.visible()[backend.facts.index] for backend in gpus.in_use()]
        else:
            allowed = gpus.visible() if self._relays == "all" else self._relays
        return [each for each in allowed if each not in self._faulty]

    def can_branch(self, root: Device, target: Device) -> bool:
        """Whether `target` can be in a tree that starts at `root`."""
        return self.has_plans_for((root, target)) and HOST not in self._numbers([target])

    def has_plans_for(self, ends: Sequence[Device]) -> bool:
        on_gpus = [end for end in ends if not end.capabilities.host_accessible]
        is_sound = len(set(ends)) == len(ends) and not remote_among(*ends)
        return is_sound and len(on_gpus) >= len(ends) - 1 > 0

    def wires(self, link: Link) -> list[Wire]:
        """What paces a link."""
        return []

    def plan_transfer(
        self, source: Device, target: Device, nbytes: int, strategy: TransferStrategy
    ) -> Plan | None:
        """Returns a plan with relays if it pays, or if there is one and `strategy` asks for it."""
        relays = [each for each in self.relays() if each not in (source, target)]
        if not relays or not self.has_plans_for((source, target)):
            return None
        ends, helpers = self._pair((source, target)), self._numbers(relays)
        planner = functools.partial(plan_transfer, self.topology, *ends, relays=helpers)
        plain = self.topology.rate(*ends)
        most_edges = chunks.MOST_RELAYS + 1
        return self._workable(planner, plain, (source, target), nbytes, strategy, most_edges)

    def plan_broadcast(
        self, ends: Sequence[Device], nbytes: int, strategy: TransferStrategy
    ) -> Plan | None:
        """Returns trees from the first end, in which the others pass chunks on, on those terms."""
        root, *others = self._numbers(ends)
        planner = functools.partial(plan_broadcast, self.topology, root, targets=others, relays=())
        plain = _star_rate(self.topology, root, others)
        return self._workable(planner, plain, ends, nbytes, strategy, len(others))

    def _workable(
        self,
        planner: Callable[..., Plan],
        plain_gb_per_s: float,
        ends: Sequence[Device],
        nbytes: int,
        strategy: TransferStrategy,
        most_edges: int,
    ) -> Plan | None:
        """Plans again until every hop of the plan has passed its probe."""
        avoid, is_forced = self._unusable(), strategy.kind is TransferKind.MULTIPATH
        nbytes = max(nbytes, self.plans_from)
        most_seconds = nbytes / (plain_gb_per_s * self.pace * _WORTHWHILE * 1e9)
        while True:
            try:
                plan = planner(nbytes=_ANY_LARGE_SIZE if is_forced else nbytes, avoid=avoid)
            except TopologyError:
                return None
            routes = [
                self._run_as(each, ends) for each in plan.routes if len(each.edges) <= most_edges
            ]
            if plan.kind is not TransferKind.MULTIPATH or not routes:
                return None
            rate, bound = sum(each.gb_per_s for each in routes), plan.bound_gb_per_s * self.pace
            plan = dataclasses.replace(
                plan, routes=tuple(routes), gb_per_s=rate, bound_gb_per_s=bound, nbytes=nbytes
            )
            plan = self._in_chunks(plan, ends[1:], strategy.chunk_size)
            if not is_forced and plan.seconds > most_seconds:
                return None
            links = {link for route in routes for link in links_of(route)}
            self.detector.capabilities(links)  # together, they take one probe process
            failed = [link for link in links if not self.detector.connect(*link).direct]
            if not failed:
                return dataclasses.replace(plan, nbytes=0)
            avoid |= {self._pair(link) for link in failed}

    def _in_chunks(self, plan: Plan, targets: Sequence[Device], asked: int | None) -> Plan:
        ids = [each.id for each in targets]
        if asked:
            size = min([asked, 2**62, *chunks.slot_sizes(plan, ids)])
            return chunks.in_chunks_of(size, plan, self.launch_seconds)
        return chunks.in_best_chunks(plan, ids, self.launch_seconds)

    def _unusable(self) -> Hops:
        staged = {pair for pair, hop in self.topology.hops.items() if not hop.direct}
        return frozenset(staged | set(map(self._pair, {*self.faster_staged, *self._distrusted})))

    def _run_as(self, route: Route, ends: Sequence[Device]) -> Route:
        """Returns the route with the ids of the devices that do the work, and at their pace."""
        edges = tuple((self._id(a, ends), self._id(b, ends), kind) for a, b, kind in route.edges)
        return dataclasses.replace(route, edges=edges, gb_per_s=route.gb_per_s * self.pace)

    def _id(self, planned: str, ends: Sequence[Device]) -> str:
        if planned != "host":
            return planned
        return next(end.id for end in ends if end.capabilities.host_accessible)

    def _numbers(self, devices: Iterable[Device]) -> tuple[int, ...]:
        ids = self.topology.devices
        return tuple(ids.index(each.id) if each.id in ids else HOST for each in devices)

    def _pair(self, link: Link) -> tuple[int, int]:
        i, j = self._numbers(link)
        return i, j


class Rehearsal(Machine):
    """A simulated machine: `cpu:N` stands for GPU N, and each wire has `pace` times its rate."""

    plans_from = MIB
    launch_seconds = 0.0
    devices: list[Device]
    _actual: Topology
    """What paces the links, whatever the planner has been told."""
    _wires: dict[tuple[str, str], Wire]

    def __init__(
        self,
        detector: P2PCapabilityDetector,
        topology: Topology,
        pace: float,
        relays: Relays = None,
    ) -> None:
        if not isinstance(topology, Topology):
            raise TypeError(
                f"a rehearsal needs a Topology, as from Topology.load(), not {topology!r}"
            )
        if not isinstance(pace, numbers.Real):
            raise TypeError(f"pace must be a number, such as 0.001, not {pace!r}")
        if not 1e-9 <= float(pace) <= 1000:
            raise ValueError(f"pace must be from 1e-9 to 1000, such as 0.001, not {pace}")
        self.devices = [host_device(number) for number in range(len(topology.devices))]
        super().__init__(detector, self.devices if relays is None or relays == "all" else relays)
        if strangers := [each for each in self.relays() if each not in self.devices]:
            raise ValueError(
                f"{strangers[0]} cannot relay: the rehearsal has cpu:0 to {self.devices[-1]}"
            )
        self.pace, self._topology, self._actual = float(pace), topology, topology
        self._wires = {name: Wire(self._speed(rate)) for name, rate in topology.capacities.items()}
        self._throttles: dict[Link, Wire] = {}

    def throttle(self, link: Link, factor: float) -> None:
        if not self.wires(link):
            raise ValueError(f"{link[0]} to {link[1]} is no link of the rehearsed machine")
        if not isinstance(factor, numbers.Real):
            raise TypeError(f"factor must be a number, such as 0.1, not {factor!r}")
        if not 1e-6 <= float(factor) <= 1:
            raise ValueError(f"factor must be from 1e-6 to 1, not {factor}")
        self._throttles[link].set_rate(self._speed(self._actual.rate(*self._pair(link)) * factor))

    def has_plans_for(self, ends: Sequence[Device]) -> bool:
        return len(set(ends) & set(self.devices)) == len(ends) > 1

    def wires(self, link: Link) -> list[Wire]:
        if not self.has_plans_for(link):
            return []
        pair = self._pair(link)
        own = self._throttles.setdefault(link, Wire(self._speed(self._actual.rate(*pair))))
        return [own, *(self._wires[name] for name in self._actual.hops[pair].wires)]

    def describe(self, link: Link) -> tuple[str, float]:
        pair = self._pair(link)
        return self.topology.hops[pair].kind, self.topology.rate(*pair) * self.pace

    def _speed(self, gb_per_s: float) -> float:
        return gb_per_s * 1e9 * self.pace

    def _unusable(self) -> Hops:
        return frozenset(map(self._pair, self._distrusted))

    def _id(self, planned: str, ends: Sequence[Device]) -> str:
        return self.devices[self.topology.number(planned)].id

    def _numbers(self, devices: Iterable[Device]) -> tuple[int, ...]:
        return tuple(map(self.devices.index, devices))


def links_of(route: Route) -> list[Link]:
    return [(registry.device(a), registry.device(b)) for a, b, _ in route.edges]


def relays_of(route: Route, targets: Sequence[Device]) -> list[StagingKind]:
    """Returns the staging at each stop of a route that is not one of the targets."""
    stops = enumerate(stop for _, stop in links_of(route))
    return [relay(stop, depth) for depth, stop in stops if stop not in targets]


def _answers(device: Device) -> bool:
    try:
        device.backend.memory.headroom()
    except DeviceError:
        return False
    return True


def _listed(relays: Iterable[DeviceLike]) -> list[Device]:
    if isinstance(relays, str) or not isinstance(relays, Iterable):
        raise TypeError(f"relays must be a list of devices, or 'all', not {relays!r}")
    return list(dict.fromkeys(map(registry.device, relays)))


def _star_rate(topology: Topology, root: int, targets: Sequence[int]) -> float:
    """The rate at which the root can send to each target by itself, all at once."""
    wires = [wire for target in targets for wire in topology.hops[root, target].wires]
    return min(topology.capacities[wire] / wires.count(wire) for wire in set(wires))
