"""`plan_transfer` and `plan_broadcast`: pure functions of a topology."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from peerlane._arguments import at_least, integer
from peerlane._errors import TopologyError
from peerlane._planning import trees
from peerlane._planning.broadcasts import route_broadcast
from peerlane._planning.explanation import AT_THE_BOUND, explained
from peerlane._planning.flows import route_transfer
from peerlane._planning.model import LARGE_BYTES, Delay
from peerlane._planning.network import Cut, Network, Pair, Shares, total
from peerlane._planning.plan import Plan, Route, TransferKind
from peerlane._topology.graph import HOST, Topology

_MOST_CACHED = 4096
_WORTH_A_ROUTE = 1.002


class _Request(NamedTuple):
    root: int
    targets: tuple[int, ...]
    relays: tuple[int, ...]
    avoid: frozenset[Pair]


_Candidates = list[tuple[Plan, Delay]]
"""For any size, with the widest last. They do not refer to their topology."""
_cache: WeakKeyDictionary[Topology, dict[_Request, _Candidates]] = WeakKeyDictionary()


def plan_transfer(
    topology: Topology,
    source: Any,
    target: Any,
    nbytes: int,
    *,
    relays: Iterable[Any] | None = None,
    avoid: Iterable[tuple[Any, Any]] = (),
) -> Plan:
    """Plans the quickest paths for a transfer from one device to another. Nothing is moved.

    The plan's rate is what the links allow, and its bound is the maximum flow between the two
    ends. The `plan` of a running `Transfer` also counts the cost of launching its chunks.

    Args:
        topology: The machine, as from `Topology.detect` or `Topology.load`.
        source: A GPU's number, id or `Device`, or `"host"`.
        target: The other end, in the same form.
        nbytes: The size of the transfer. A small one gets fewer paths.
        relays: The GPUs that may pass on the bytes of others. By default, all may.
        avoid: The `(from, to)` pairs of devices whose link must not be used.

    Returns:
        The routes, with their estimated rates and the reason for them.

    Raises:
        TopologyError: No route is left between the two ends.
        ValueError: The two ends are the same.
    """
    return plan_broadcast(topology, source, nbytes, [target], relays=relays, avoid=avoid)


def plan_broadcast(
    topology: Topology,
    root: Any,
    nbytes: int,
    targets: Iterable[Any] | None = None,
    *,
    relays: Iterable[Any] | None = None,
    avoid: Iterable[tuple[Any, Any]] = (),
) -> Plan:
    """Plans the quickest trees for a broadcast, each with a share of the bytes. Nothing is moved.

    `targets` are by default all other GPUs. They pass on what they receive, and `relays` are the
    further GPUs that may help. The plan's bound is the smallest maximum flow to any target. The
    other arguments, the result and the errors are those of `plan_transfer`.
    """
    request = _request(topology, root, targets, relays, avoid)
    nbytes = at_least(0, "nbytes", nbytes)
    if nbytes >= 1 << 64:
        raise ValueError("nbytes must fit in 64 bits")
    cached = _cache.setdefault(topology, {})
    if (candidates := cached.get(request)) is None:
        if len(cached) >= _MOST_CACHED:
            cached.clear()
        candidates = cached[request] = _candidates(topology, request)
    plan, delay = candidates[-1]
    if nbytes < LARGE_BYTES:
        plan, delay = min(
            candidates, key=lambda c: c[1].seconds(nbytes) + nbytes / c[0].gb_per_s / 1e9
        )
    return replace(plan, nbytes=nbytes, latency=delay.seconds(nbytes))


def _request(topology: Topology, root: Any, targets: Any, relays: Any, avoid: Any) -> _Request:
    if not isinstance(topology, Topology):
        raise TypeError(f"topology must be a Topology, not {topology!r}: see Topology.load()")

    def end(device: Any) -> int:
        if isinstance(device, bool | float) or device is None:
            raise TypeError(f"a device is a GPU's number, id or Device, or 'host', not {device!r}")
        if hasattr(device, "__index__"):
            device = integer("a GPU's number", device)
        return HOST if device in ("host", HOST) else topology.number(device)

    def listed(name: str, values: Any) -> list[Any]:
        if isinstance(values, str | bytes) or not isinstance(values, Iterable):
            raise TypeError(f"{name} must be a list, not {values!r}")
        return list(values)

    def hop(pair: Any) -> Pair:
        if len(ends := listed("each hop to avoid", pair)) != 2:
            raise ValueError(f"a hop to avoid is a pair (from, to), not {pair!r}")
        return end(ends[0]), end(ends[1])

    root = end(root)
    others = set(range(len(topology.devices))) - {root}
    receivers = others if targets is None else set(map(end, listed("targets", targets)))
    if root in receivers:
        raise ValueError(f"{_name(topology, root)} cannot send to itself: name other targets")
    if not receivers:
        raise ValueError(f"there is no target: name a device besides {_name(topology, root)}")
    if relays is not None and not (isinstance(relays, str) and relays == "all"):
        others = others & set(map(end, listed("relays", relays)))
    avoided = frozenset(map(hop, listed("avoid", avoid)))
    return _Request(root, tuple(sorted(receivers)), tuple(sorted(others - receivers)), avoided)


def _candidates(topology: Topology, request: _Request) -> _Candidates:
    network = Network(topology, *request)
    if lost := network.unreachable:
        ends = f"{_name(topology, request.root)} to {_name(topology, lost[0])}"
        remedy = "allow more relays, or avoid fewer hops"
        raise TopologyError(f"no route is left from {ends}: {remedy}")
    own = Network(topology, *request._replace(relays=())) if request.relays else network
    if broadcast := len(request.targets) > 1:
        bound, attainable, ways = route_broadcast(own, network)
    else:
        bound, ways = route_transfer(network)
        attainable = bound.gb_per_s
    plain = trees.chain(own)
    baseline = own.rate(plain) if plain else 0.0
    kept = ways[:1]
    for way in ways[1:]:
        if total(way) > _WORTH_A_ROUTE * total(kept[-1]):
            kept.append(way)
    widest, candidates = total(kept[-1]), []
    for way in kept:
        plan = replace(
            _plan(network, way, bound),
            baseline_gb_per_s=baseline,
            widest_gb_per_s=widest,
            attainable_gb_per_s=max(attainable, widest),
        )
        plan = replace(plan, reason=explained(plan, broadcast=broadcast))
        candidates.append((plan, Delay.of(network, way)))
    return candidates


def _plan(network: Network, shares: Shares, bound: Cut) -> Plan:
    topology, rate = network.topology, total(shares)

    def edge(i: int, j: int) -> tuple[str, str, str]:
        return _name(topology, i), _name(topology, j), topology.hops[i, j].kind

    routes = tuple(Route(tuple(edge(*hop) for hop in t), share) for t, share in shares.items())
    hops = [hop for tree in shares for hop in tree]
    if len(shares) > 1 or any(i != network.root for i, _ in hops):
        kind = TransferKind.MULTIPATH
    else:
        direct = all(topology.hops[hop].direct for hop in hops)
        kind = TransferKind.DIRECT if direct else TransferKind.HOST_STAGED
    full = bound.wires
    if rate < AT_THE_BOUND * bound.gb_per_s:
        full = tuple(wire for wire, used in network.usage(shares).items() if used > AT_THE_BOUND)
        # A packing fills nearly every wire: those that hops contend for are what holds it down.
        users = network.crossings(tuple(set(hops)))
        full = tuple(wire for wire in full if users[wire] > 1) or full
    return Plan(kind, routes, rate, max(bound.gb_per_s, rate), 0, "", bottleneck=full)


def _name(topology: Topology, number: int) -> str:
    return "host" if number == HOST else topology.devices[number]
