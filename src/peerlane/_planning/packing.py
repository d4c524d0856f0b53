"""Broadcasts: trees that share the wires between them."""

import math

from peerlane._planning import trees
from peerlane._planning.flows import smallest_flow
from peerlane._planning.network import CLOSE, Cut, Network, Shares, Tree, total
from peerlane._planning.solver import Program
from peerlane._topology.graph import Wire

_MOST_ROUNDS, _MOST_HOPS_PRICED = 600, 150_000
"""The work is counted, not timed, so that a machine always gets the same plan."""
_NOISE = 1e-7


def route_broadcast(own: Network, helped: Network) -> tuple[Cut, float, list[Shares]]:
    """The bound, the most that trees can carry, and ways from the simplest to the widest.

    `own` has only the root and the targets, and `helped` the relays as well.
    """
    networks = [helped] if own is helped or own.unreachable else [own, helped]
    ways = _single_trees(networks[0])
    bound = smallest_flow(helped, max(map(total, ways)))
    limit = bound.gb_per_s
    for network in networks:
        if max(map(total, ways)) >= CLOSE * bound.gb_per_s:
            break
        goal = bound if network is helped else smallest_flow(own, max(map(total, ways)))
        packing = _Packing(network, goal.gb_per_s, [tree for way in ways for tree in way])
        ways += packing.ways()
        limit = packing.limit if network is helped else limit
    return bound, limit, ways


def _single_trees(network: Network) -> list[Shares]:
    """From the shallowest to the widest."""
    line = trees.chain(network)
    found = [line] if line else []
    if not line or network.rate(line) < network.ports().gb_per_s:
        found.append(trees.widest(network, network.capacities))
    best = max(map(network.rate, found))
    shallow = [trees.widest(network, network.capacities, best * part) for part in (0, 0.5, 1)]
    return [network.alone(tree) for tree in dict.fromkeys(shallow + found)]


class _Packing:
    """Column generation: the solver shares the wires among the trees that it knows, and prices
    them; the cheapest tree at those prices joins, until none would add to the rate."""

    def __init__(self, network: Network, bound: float, known: list[Tree]) -> None:
        self._network, self._unit = network, bound
        self.limit = bound
        """What no packing can beat, as far as the prices have proved it."""
        wires = {wire: None for wires in network.wires.values() for wire in wires}
        self._room = {wire: network.capacities[wire] / bound for wire in wires}
        self._program = Program({wire: (-math.inf, room) for wire, room in self._room.items()})
        self._columns: dict[Tree, int] = {}
        for tree in known:
            self._add(tree)

    def ways(self) -> list[Shares]:
        network = self._network
        shares, prices = self._solve()
        for _ in range(min(_MOST_ROUNDS, _MOST_HOPS_PRICED // len(network.wires))):
            if total(shares) >= CLOSE * self.limit or not self._add(self._priced(prices)):
                break
            shares, prices = self._solve()
        return [network.fitted(shares)]

    def _add(self, tree: Tree) -> bool:
        if new := tree not in self._columns:
            self._columns[tree] = self._program.add(1, self._network.crossings(tree))
        return new

    def _solve(self) -> tuple[Shares, dict[Wire, float]]:
        values, prices = self._program.solve()
        columns = zip(self._columns, values, strict=True)
        return {tree: value * self._unit for tree, value in columns if value > _NOISE}, prices

    def _priced(self, prices: dict[Wire, float]) -> Tree:
        network = self._network
        costs = {
            hop: sum([prices[wire] for wire in wires]) + _NOISE * network.levels[hop[0]]
            for hop, wires in network.wires.items()
        }
        return trees.cheapest(network, costs)
