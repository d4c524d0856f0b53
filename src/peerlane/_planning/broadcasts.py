"""Broadcasts: trees that share the wires between them."""

import math
from collections.abc import Iterable

from peerlane._planning import trees
from peerlane._planning.disjoint import disjoint_trees
from peerlane._planning.flows import smallest_flow
from peerlane._planning.network import CLOSE, Cut, Network, Pair, Shares, Tree, total
from peerlane._planning.solver import Program
from peerlane._topology.graph import Wire

_MOST_ROUNDS, _MOST_HOPS_PRICED = 1000, 200_000
"""The work is counted, not timed, so that a machine always gets the same plan."""
_LARGE_MESH, _MOST_SPREAD = 100, 150  # hops, and trees
_MEMORY = 0.7
"""The weight of the best prices so far. The latest alone swing, and take many more rounds."""
_NOISE = 1e-7


def route_broadcast(own: Network, helped: Network) -> tuple[Cut, float, list[Shares]]:
    """The bound, the most that trees can carry, and ways from the simplest to the widest.

    `own` has only the root and the targets, and `helped` the relays as well.
    """
    networks = [helped] if own is helped or own.unreachable else [own, helped]
    ways = _single_trees(networks[0])

    def best() -> float:
        return max(map(total, ways))

    bound = smallest_flow(helped, best())
    attainable = bound.gb_per_s
    for network in networks:
        goal = (bound if network is helped else smallest_flow(own, best())).gb_per_s
        if best() < CLOSE * goal:
            ways += _greedy_packings(network, goal)
        if best() < CLOSE * goal:
            known = [tree for way in ways for tree in way]
            packing = _Packing(network, goal, known + _spread_trees(network, goal))
            ways.append(packing.widest())
            attainable = packing.limit if network is helped else attainable
    return bound, attainable, ways


def _single_trees(network: Network) -> list[Shares]:
    """Returns single trees, from the shallowest to the widest."""
    line = trees.chain(network)
    found = [line] if line else []
    if not line or network.rate(line) < network.ports().gb_per_s:
        found.append(trees.widest(network, network.capacities))
    best = max(map(network.rate, found))
    shallow = [trees.widest(network, network.capacities, best * part) for part in (0, 0.5, 1)]
    return [network.alone(tree) for tree in dict.fromkeys(shallow + found)]


def _greedy_packings(network: Network, goal: float) -> list[Shares]:
    """Trees over the links that no hops share, and then one more in the room that is left."""
    if not (shares := disjoint_trees(network)):
        return []
    used = network.usage(shares)
    room = {wire: rate * (1 - used.get(wire, 0)) for wire, rate in network.capacities.items()}
    extra = trees.widest(network, room)
    rate = min(room[wire] / count for wire, count in network.crossings(extra).items())
    if rate < (1 - CLOSE) * goal:
        return [network.fitted(shares)]
    return [network.fitted(shares), network.fitted(shares | {extra: shares.get(extra, 0) + rate})]


def _spread_trees(network: Network, goal: float) -> list[Tree]:
    """Each shuns the wires that those before it have filled. From a few trees alone, the solver
    would take thousands of rounds to cover a large mesh."""
    hops = len(network.wires)
    count = min(hops // 3, _MOST_HOPS_PRICED // hops, _MOST_SPREAD)
    if hops < _LARGE_MESH or not count:
        return []
    wires, scarce = network.crossings(tuple(network.wires)), set(network.ports().wires)
    steps = {wire: goal / count / network.capacities[wire] for wire in wires}
    used, found = dict.fromkeys(wires, 0.0), list[Tree]()

    def price(wire: Wire) -> float:
        ahead = used[wire] + steps[wire] - len(found) / count  # of an even pace
        # At the bound, no tree can afford to cross the narrowest cut twice.
        return steps[wire] * math.exp(min(8 * ahead, 50)) + 1000 * (wire in scarce)

    for _ in range(count):
        found.append(trees.cheapest(network, _hop_costs(network, {w: price(w) for w in wires})))
        for wire, crossings in network.crossings(found[-1]).items():
            used[wire] += crossings * steps[wire]
    return found


def _hop_costs(network: Network, prices: dict[Wire, float]) -> dict[Pair, float]:
    """Among equals, the hop that starts nearer to the root is cheaper."""
    return {
        hop: sum([prices[wire] for wire in wires]) + _NOISE * network.levels[hop[0]]
        for hop, wires in network.wires.items()
    }


class _Packing:
    """Column generation: the solver shares the wires among the trees that it knows, and prices
    them; the cheapest tree at those prices joins, until none would add to the rate."""

    def __init__(self, network: Network, bound: float, known: Iterable[Tree]) -> None:
        self._network, self._unit = network, bound
        wires = network.crossings(tuple(network.wires))
        self._room = {wire: network.capacities[wire] / bound for wire in wires}
        self._program = Program({wire: (-math.inf, room) for wire, room in self._room.items()})
        self._columns: dict[Tree, int] = {}
        for tree in known:
            self._add(tree)
        self._best_prices, self._least = dict.fromkeys(wires, 1 / len(network.targets)), math.inf
        # Where a tree may leave relays out, the cheapest one is hard to find, and proves nothing.
        self._exact = len(network.levels) == len(network.targets) + 1

    @property
    def limit(self) -> float:
        """What no packing can beat, as far as the prices have proved it."""
        return self._unit * (min(self._least, 1) if self._exact else 1)

    def widest(self) -> Shares:
        shares, prices = self._solve()
        for _ in range(min(_MOST_ROUNDS, _MOST_HOPS_PRICED // len(self._network.wires))):
            if total(shares) >= CLOSE * self.limit or not self._extend(prices):
                break
            shares, prices = self._solve()
        return self._network.fitted(self._thinned(shares))

    def _extend(self, prices: dict[Wire, float]) -> bool:
        """Adds a tree that is worth more than its wires cost, if one is found."""
        best = self._best_prices
        steady = {wire: _MEMORY * best[wire] + (1 - _MEMORY) * prices[wire] for wire in prices}
        for tree in map(self._cheapest, (steady, prices)):
            if self._cost(tree, prices) < 1 - _NOISE and tree not in self._columns:
                self._add(tree)
                return True
        return False

    def _cheapest(self, prices: dict[Wire, float]) -> Tree:
        network, costs = self._network, _hop_costs(self._network, prices)
        tree = trees.cheapest(network, costs)
        if not self._exact:
            tree = min(tree, trees.joined(network, costs), key=lambda t: self._cost(t, prices))
        # No more trees fit than the price of all the room buys of the cheapest.
        cost, budget = self._cost(tree, prices), sum(prices[w] * r for w, r in self._room.items())
        if cost > 1000 * _NOISE and budget / cost < self._least:
            self._least = budget / cost
            self._best_prices = {wire: price / cost for wire, price in prices.items()}
        return tree

    def _thinned(self, shares: Shares) -> Shares:
        """Drops the lightest trees, for as long as the others make up for them."""
        enough = CLOSE * total(shares)
        for tree, column in self._columns.items():
            self._program.allow(column, tree in shares)
        while len(shares) > 1:
            self._program.allow(self._columns[min(shares, key=shares.__getitem__)], False)
            if total(fewer := self._solve()[0]) < enough:
                break
            shares = fewer
        return shares

    def _cost(self, tree: Tree, prices: dict[Wire, float]) -> float:
        return sum([prices[wire] for hop in tree for wire in self._network.wires[hop]])

    def _add(self, tree: Tree) -> None:
        if tree not in self._columns:
            self._columns[tree] = self._program.add(1, self._network.crossings(tree))

    def _solve(self) -> tuple[Shares, dict[Wire, float]]:
        values, prices = self._program.solve()
        columns = self._columns.items()
        return {tree: values[c] * self._unit for tree, c in columns if values[c] > _NOISE}, prices
