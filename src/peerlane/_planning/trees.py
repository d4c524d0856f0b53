"""Single trees from the root to every target."""

import heapq
import math
from collections import Counter
from collections.abc import Iterable, Mapping

from peerlane._planning.network import Network, Pair, Tree
from peerlane._topology.graph import Wire


def chain(network: Network) -> Tree:
    """Each target in turn, by the widest and then the nearest hop. Empty at a dead end."""
    hops: list[Pair] = []
    used: Counter[Wire] = Counter()
    last, left = network.root, set(network.targets)

    def rank(j: int) -> tuple[bool, float, int, int]:
        wires = network.wires[last, j]
        return not network.onward[j], -_width(wires, network.capacities, used), len(wires), j

    while left:
        choices = [j for j in network.onward[last] if j in left]
        if not choices:
            return ()
        hops.append((last, min(choices, key=rank)))
        used.update(network.wires[hops[-1]])
        left.remove(last := hops[-1][1])
    return tuple(hops)


def widest(network: Network, room: Mapping[Wire, float], enough: float = math.inf) -> Tree:
    """Grown by the hop with the most room; of those that have `enough`, by the shallowest."""
    hops: list[Pair] = []
    used: Counter[Wire] = Counter()
    depths, left = {network.root: 0}, set(network.targets)

    def rank(i: int, j: int) -> tuple[float, bool, int, int, int, int]:
        wires = network.wires[i, j]
        return -min(_width(wires, room, used), enough), j not in left, depths[i], len(wires), i, j

    heap = sorted(rank(network.root, j) for j in network.onward[network.root])
    while left:
        *_, i, j = entry = heapq.heappop(heap)
        if j in depths:
            continue
        if (now := rank(i, j)) != entry:  # the tree has since taken some of its room
            heapq.heappush(heap, now)
            continue
        hops.append((i, j))
        used.update(network.wires[i, j])
        depths[j] = depths[i] + 1
        left.discard(j)
        for k in network.onward[j]:
            if k not in depths:
                heapq.heappush(heap, rank(j, k))
    return tidied(network, hops)


def cheapest(network: Network, costs: Mapping[Pair, float]) -> Tree:
    """The spanning tree of least cost (Chu, Liu and Edmonds), less its idle relays."""
    entering: dict[int, dict[int, tuple[float, Pair]]] = {node: {} for node in network.levels}
    for hop, cost in costs.items():
        entering[hop[1]][hop[0]] = cost, hop
    chosen: dict[int, tuple[float, Pair]] = {}
    cycles: dict[int, list[int]] = {}  # each is a node in the place of its members
    inside = {node: {node} for node in network.levels}
    outermost = {node: node for node in network.levels}
    rooted = {network.root}
    for start in network.levels:
        node, trail = outermost[start], []
        while node not in rooted:
            chosen[node] = min(entering[node].values())
            trail.append(node)
            node = outermost[chosen[node][1][0]]
            if node in trail:
                members = trail[trail.index(node) :]
                del trail[-len(members) :]
                node = max(entering) + 1
                cycles[node], inside[node] = members, set().union(*(inside[m] for m in members))
                outermost.update(dict.fromkeys(inside[node], node))
                ways = entering.setdefault(node, {})
                for member in members:
                    for i, (cost, hop) in entering[member].items():
                        extra = cost - chosen[member][0], hop
                        if i not in inside[node] and (i not in ways or extra < ways[i]):
                            ways[i] = extra
        rooted.update(trail)
    for node, members in reversed(cycles.items()):
        way = chosen.pop(node)
        chosen[next(member for member in members if way[1][1] in inside[member])] = way
    return tidied(network, (hop for _, hop in chosen.values()))


def joined(network: Network, costs: Mapping[Pair, float]) -> Tree:
    """A cheap tree that takes relays only as needed: the nearest target joins it, and so on."""
    parents: dict[int, int] = {}
    distances, left = {network.root: 0.0}, set(network.targets)
    heap = [(0.0, network.root)]
    while left:
        distance, i = heapq.heappop(heap)
        if i in left:
            left.remove(i)
            while distances[i]:  # its branch is paid for, and the search goes on from there too
                distances[i] = 0.0
                heapq.heappush(heap, (0.0, i))
                i = parents[i]
        elif distance == distances[i]:
            for j in network.onward[i]:
                if (farther := distance + max(costs[i, j], 1e-12)) < distances.get(j, math.inf):
                    distances[j], parents[j] = farther, i
                    heapq.heappush(heap, (farther, j))
    return tidied(network, ((i, j) for j, i in parents.items()))


def tidied(network: Network, hops: Iterable[Pair]) -> Tree:
    """Level by level, and without the branches that lead to no target."""
    parents = {j: i for i, j in hops}
    depths = {network.root: 0}
    for node in network.targets:
        branch = []
        while node not in depths:
            branch.append(node)
            node = parents[node]
        depths.update({j: depth for depth, j in enumerate(reversed(branch), depths[node] + 1)})
    return tuple((parents[j], j) for j in sorted(depths, key=lambda j: (depths[j], j))[1:])


def _width(wires: tuple[Wire, ...], room: Mapping[Wire, float], used: Counter[Wire]) -> float:
    return min([room[wire] / (used.get(wire, 0) + 1) for wire in wires])
