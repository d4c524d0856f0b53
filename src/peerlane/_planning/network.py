"""The part of a topology that one plan may use, and what routes put on its wires."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from peerlane._topology.graph import HOST, Topology, Wire

Pair = tuple[int, int]
Tree = tuple[Pair, ...]
"""Hops, parents first. A path is a tree too."""
Shares = dict[Tree, float]
"""The GB/s of each route."""

CLOSE = 0.997
"""This much of a rate is as good as all of it: the rest is not worth another route."""


class Cut(NamedTuple):
    """A rate that cannot be beaten, and the wires that are full at that rate."""

    gb_per_s: float
    wires: tuple[Wire, ...]


class Network:
    def __init__(
        self,
        topology: Topology,
        root: int,
        targets: Sequence[int],
        relays: Iterable[int],
        avoid: Collection[Pair],
    ) -> None:
        self.topology, self.root, self.targets = topology, root, targets
        self.capacities = topology.capacities
        nodes = list(dict.fromkeys((root, *targets, *relays)))
        senders = [node for node in nodes if node == root or node != HOST]
        if len(targets) == 1:
            senders = [node for node in senders if node not in targets]
        dead = {wire for wire, capacity in self.capacities.items() if capacity <= 0}
        self.wires = {
            (i, j): hop.wires
            for i in senders
            for j in nodes[1:]
            if (hop := topology.hops.get((i, j)))
            and (i, j) not in avoid
            and dead.isdisjoint(hop.wires)
        }
        """Those of each hop that may be used, from a node that the root can reach."""
        self.onward: dict[int, list[int]] = {node: [] for node in nodes}
        for i, j in self.wires:
            self.onward[i].append(j)
        self.levels = {root: 0}
        """The fewest hops to each node that can be reached."""
        for i in (queue := [root]):
            for j in self.onward[i]:
                if j not in self.levels:
                    self.levels[j] = self.levels[i] + 1
                    queue.append(j)
        if len(self.levels) < len(nodes):
            self.wires = {hop: wires for hop, wires in self.wires.items() if hop[0] in self.levels}

    @property
    def unreachable(self) -> list[int]:
        return [target for target in self.targets if target not in self.levels]

    def crossings(self, tree: Tree) -> Counter[Wire]:
        return Counter([wire for hop in tree for wire in self.wires[hop]])

    def rate(self, tree: Tree) -> float:
        """The GB/s of a route that has the machine to itself."""
        return min(self.capacities[wire] / count for wire, count in self.crossings(tree).items())

    def alone(self, tree: Tree) -> Shares:
        return {tree: self.rate(tree)}

    def usage(self, shares: Shares) -> dict[Wire, float]:
        """The fraction of each wire's capacity that the routes take."""
        used: dict[Wire, float] = {}
        for tree, share in shares.items():
            for hop in tree:
                for wire in self.wires[hop]:
                    used[wire] = used.get(wire, 0.0) + share / self.capacities[wire]
        return used

    def fitted(self, shares: Shares) -> Shares:
        """The widest first, and scaled so that a solver's rounding leaves no wire overfull."""
        scale = max(self.usage(shares).values())
        return {tree: shares[tree] / scale for tree in sorted(shares, key=lambda t: -shares[t])}

    def ports(self) -> Cut:
        """A bound that needs no solver: what the root can send, or a target take in."""
        leaving = {self.wires[self.root, j][0] for j in self.onward[self.root]}
        entering: dict[int, set[Wire]] = {target: set() for target in self.targets}
        for (_, j), wires in self.wires.items():
            if j in entering:
                entering[j].add(wires[-1])
        cuts = (
            Cut(math.fsum(self.capacities[wire] for wire in wires), tuple(sorted(wires)))
            for wires in (leaving, *entering.values())
        )
        return min(cuts, key=lambda cut: cut.gb_per_s)


def total(shares: Shares) -> float:
    return math.fsum(shares.values())
