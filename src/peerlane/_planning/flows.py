"""Maximum flows over hops that share wires, and the paths that make them up."""

import heapq
import math
from collections.abc import Iterator

from peerlane._planning.model import latency
from peerlane._planning.network import CLOSE, Cut, Network, Pair, Shares, Tree, total
from peerlane._planning.solver import Program
from peerlane._topology.graph import Wire

_TOLL = 1e-5
"""The cost of a hop and of each of its wires: it only decides between maximum flows."""
_MOST_HOPS_SOLVED = 400_000
"""Enough for every target among 72 GPUs. Beyond, the worst connected alone give a true bound."""
_NOISE = 1e-9


class Flows:
    """The flows from the root to one target. Shared wires make them a linear program."""

    def __init__(self, network: Network) -> None:
        self._network, self._ports = network, network.ports()
        self._unit = self._ports.gb_per_s  # the solver's tolerances suit numbers near 1
        self._wires = dict.fromkeys(wire for wires in network.wires.values() for wire in wires)
        rows: dict[Wire | int, tuple[float, float]] = {
            wire: (-math.inf, network.capacities[wire] / self._unit) for wire in self._wires
        }
        rows.update(dict.fromkeys(network.levels, (0, 0)))  # what enters a node leaves it
        self._program = program = Program(rows)
        for (i, j), wires in network.wires.items():
            entries: dict[Wire | int, float] = {wire: wires.count(wire) for wire in wires}
            program.add(-_TOLL * (1 + len(wires)), entries | {i: -1, j: 1})
        # The flow returns to the root by a column that is open for one target at a time.
        self._returns = {j: program.add(1, {j: -1, network.root: 1}) for j in network.targets}

    def solve(self, target: int) -> tuple[Cut, dict[Pair, float]]:
        for other, column in self._returns.items():
            self._program.allow(column, other == target)
        values, prices = self._program.solve()
        rate = values[self._returns[target]] * self._unit
        hops = zip(self._network.wires, values, strict=False)
        flow = {hop: value * self._unit for hop, value in hops if value > _NOISE}
        if rate >= self._ports.gb_per_s * (1 - _NOISE):
            return self._ports, flow
        return Cut(rate, tuple(wire for wire in self._wires if prices[wire] > 1000 * _TOLL)), flow


def smallest_flow(network: Network, reached: float) -> Cut:
    """Over all the targets, given a rate that is known to reach every one of them."""
    bound, flows = network.ports(), None
    hops = [(network.root, target) for target in network.targets]
    plain = {hop[1]: network.rate((hop,)) if hop in network.wires else 0.0 for hop in hops}
    most = max(1, _MOST_HOPS_SOLVED // len(network.wires))
    for target in sorted(plain, key=plain.__getitem__)[:most]:
        if max(reached, plain[target]) < bound.gb_per_s * (1 - _NOISE):
            flows = flows or Flows(network)
            bound = min(bound, flows.solve(target)[0], key=lambda cut: cut.gb_per_s)
    return bound


def route_transfer(network: Network) -> tuple[Cut, list[Shares]]:
    """The bound, and ways to the one target, from the simplest to the widest."""
    (target,) = network.targets
    bound, ways = network.ports(), []
    for path in _ever_wider_paths(network, target):
        ways.append(network.alone(path))
        if total(ways[-1]) >= bound.gb_per_s:
            return bound, ways
    bound, flow = Flows(network).solve(target)
    shares: Shares = {}
    for path, share in _decomposed(network, flow, target):
        shares[path] = share
        ways.append(network.fitted(shares))
        if total(shares) >= CLOSE * bound.gb_per_s:
            break
    return bound, ways


def _ever_wider_paths(network: Network, target: int) -> Iterator[Tree]:
    """The path of least latency, then that of the hops that are wider, and so on."""
    if (direct := (network.root, target)) in network.wires:
        yield (direct,)
    rates = {hop: network.topology.rate(*hop) for hop in network.wires}
    while path := _best_path(network, rates, target, widest=False):
        yield path
        narrowest = min(rates[hop] for hop in path)
        rates = {hop: rate for hop, rate in rates.items() if rate * CLOSE > narrowest}


def _decomposed(
    network: Network, flow: dict[Pair, float], target: int
) -> Iterator[tuple[Tree, float]]:
    """Taking the widest path each time leaves few of them."""
    while path := _best_path(network, flow, target, widest=True):
        share = min(flow[hop] for hop in path)
        yield path, share
        left = {hop: rate - share * (hop in path) for hop, rate in flow.items()}
        flow = {hop: rate for hop, rate in left.items() if rate > share * _NOISE}


def _best_path(network: Network, rates: dict[Pair, float], target: int, *, widest: bool) -> Tree:
    """Dijkstra's search, for width and then latency or the reverse. Empty if there is no path."""
    heap: list[tuple[tuple[float, float], float, float, int, Tree]]
    heap, seen = [((0, 0), math.inf, 0, network.root, ())], set()
    while heap:
        _, width, delay, i, path = heapq.heappop(heap)
        if i == target:
            return path
        if i not in seen:
            seen.add(i)
            for j in network.onward[i]:
                if j not in seen and (i, j) in rates:
                    rate = min(width, rates[i, j])
                    later = delay + latency(network.topology.hops[i, j])
                    rank = (-rate, later) if widest else (later, -rate)
                    heapq.heappush(heap, (rank, rate, later, j, (*path, (i, j))))
    return ()
