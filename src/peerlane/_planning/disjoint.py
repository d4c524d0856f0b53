"""The few, shallow trees that fill a mesh of links, by Lovász's proof of Edmonds' theorem."""

from collections import Counter

from peerlane._planning.network import Network, Pair, Shares
from peerlane._planning.trees import tidied

_MOST_TREES, _MOST_HOPS = 18, 256

_Lanes = dict[int, dict[int, int]]
"""How many more trees each hop can carry, by its two ends."""


def disjoint_trees(network: Network) -> Shares:
    """Trees of equal rate over the hops that share no wire. There may be none."""
    users = network.crossings(tuple(network.wires))
    rates = {
        hop: network.topology.rate(*hop)
        for hop, wires in network.wires.items()
        if all(users[wire] == 1 for wire in wires)
    }
    if not 0 < len(rates) <= _MOST_HOPS:
        return {}
    unit = max(min(rates.values()), network.ports().gb_per_s / _MOST_TREES)
    lanes: _Lanes = {i: {} for i in network.levels}
    for (i, j), rate in rates.items():
        lanes[i][j] = int(rate / unit + 1e-9)
        lanes[j].setdefault(i, 0)
    count = min(_paths(lanes, network.root, j, _MOST_TREES) for j in network.targets)
    found = Counter(
        tidied(network, _take_tree(lanes, network.root, left)) for left in reversed(range(count))
    )
    return {tree: copies * unit for tree, copies in found.items()}


def _take_tree(lanes: _Lanes, root: int, left: int) -> list[Pair]:
    """Breadth first, by the hops whose loss still leaves room for `left` trees."""
    hops, reached = [], [root]
    for i in reached:
        for j in lanes[i]:
            if lanes[i][j] and j not in reached:
                lanes[i][j] -= 1
                if _paths(lanes, root, j, left) == left:
                    hops.append((i, j))
                    reached.append(j)
                else:
                    lanes[i][j] += 1
    return hops


def _paths(lanes: _Lanes, root: int, target: int, most: int) -> int:
    """How many paths fit side by side, up to `most`."""
    free = {i: dict(row) for i, row in lanes.items()}
    for count in range(most):
        parents = {root: root}
        for i in (queue := [root]):
            fresh = [j for j, room in free[i].items() if room and j not in parents]
            parents.update(dict.fromkeys(fresh, i))
            queue += fresh
            if target in parents:
                break
        else:
            return count
        j = target
        while j != root:
            i = parents[j]
            free[i][j], free[j][i] = free[i][j] - 1, free[j][i] + 1
            j = i
    return most
