"""The PCIe tree that a survey implies: who shares a switch, and who a processor."""

import itertools
from collections.abc import Collection, Mapping

from peerlane._topology.groups import groups
from peerlane._topology.model import Wire
from peerlane._topology.survey import Pair, Survey

_DISTANCES = {"PIX": 0, "PXB": 1, "PHB": 2, "NODE": 2, "SYS": 3, "SOC": 3}
_ONE_SWITCH, _SWITCHES, _ONE_PROCESSOR, _APART = range(4)

# Copies between processors reach 10 GB/s beside PCIe 3, and have kept pace with PCIe since.
_BETWEEN_PROCESSORS = 10 / 15.75
_INTERCONNECT = "interconnect"
_PCIE_HOPS_IN_A_NODE = 2  # as AMD's tools count them


class PcieTree:
    """A tree of switches. `rates` has each GPU's GB/s; those in `ported` get their own switch.

    The `slow` pairs cross the processors' interconnect, wherever they are.
    """

    def __init__(
        self,
        survey: Survey,
        names: Mapping[int, str],
        rates: Mapping[int, float],
        ported: Collection[int],
        slow: Collection[Pair],
    ) -> None:
        self.nodes = dict.fromkeys(names.values(), "gpu")
        self.nodes |= {f"nic:{nic}": "nic" for nic in survey.nics}
        self.capacities: dict[Wire, float] = {}
        self.between_processors = float(f"{max(rates.values()) * _BETWEEN_PROCESSORS:.3g}")
        self._branches = {end: [end] for end in self.nodes}  # each up to its processor

        apart = _by_distance(survey, names)
        for gpu in ported:
            self._add("pcie", [names[gpu]])
        below = {frozenset([end]) for end in self._branches}
        for reach in (_ONE_SWITCH, _SWITCHES):
            for group in groups(self._branches, itertools.chain(*apart[: reach + 1])):
                if frozenset(group) not in below:
                    below.add(frozenset(group))
                    self._add("pcie", group)
        known = groups(self._branches, itertools.chain(*apart[: _ONE_PROCESSOR + 1]))
        sockets = {names[gpu]: text for gpu, text in survey.sockets.items() if gpu in names}
        self.processors = [
            self._add("cpu", group) for group in _gathered(known, apart[_APART], sockets)
        ]
        self._detours = {
            (a, b)
            for a, b in apart[_APART]
            if self.nodes[a] == "gpu" and self._branches[a][-1] == self._branches[b][-1]
        }
        self.notes = [
            "some GPUs have one affinity though their cell is SYS, so the slower is assumed: "
            "their copies cross the link between processors"
        ] * bool(self._detours)
        self.crossed = len(self.processors) > 1 or bool(self._detours)
        """Whether the labels send any copy over the processors' interconnect."""
        self._detours |= {(names[a], names[b]) for a, b in slow}

        own = {names[gpu]: rate for gpu, rate in rates.items()}
        self._up = {end: tuple(itertools.pairwise(up)) for end, up in self._branches.items()}
        self._down = {end: tuple((b, a) for a, b in up[::-1]) for end, up in self._up.items()}
        for end in self._branches:
            rate = own.get(end) or min(own.values())
            for wire in self._up[end] + self._down[end]:
                self.capacities[wire] = max(rate, self.capacities.get(wire, 0))
        # NUMA nodes may be parts of one socket, so a way round by a third is no further link.
        if self._detours or len(self.processors) > 2:
            self.nodes[_INTERCONNECT] = "pcie"
        for a, b in itertools.product(self.processors, repeat=2):
            if a != b or self._detours:
                self.capacities |= dict.fromkeys(self._across(a, b), self.between_processors)

    def up(self, gpu: str) -> tuple[Wire, ...]:
        return self._up[gpu]

    def down(self, gpu: str) -> tuple[Wire, ...]:
        return self._down[gpu]

    def path(self, source: str, target: str, *, staged: bool) -> tuple[Wire, ...]:
        """A direct copy turns round at the lowest common switch, and a staged one in the host."""
        up, down = self._up[source], self._down[target]
        if up[-1][1] != down[0][0] or (source, target) in self._detours:
            return up + self._across(up[-1][1], down[0][0]) + down
        while not staged and up[-1][0] == down[0][1]:
            up, down = up[:-1], down[1:]
        return up + down

    def _across(self, a: str, b: str) -> tuple[Wire, ...]:
        if _INTERCONNECT in self.nodes:
            return (a, _INTERCONNECT), (_INTERCONNECT, b)
        return ((a, b),)

    def _add(self, kind: str, members: list[str]) -> str:
        name = f"{kind}{list(self.nodes.values()).count(kind)}"
        self.nodes[name] = kind
        for member in members:
            self._branches[member].append(name)
        return name


def _by_distance(survey: Survey, names: Mapping[int, str]) -> list[list[tuple[str, str]]]:
    """NICs count too: where NVLinks hide the GPUs' paths, only they show who shares a switch."""
    apart: list[list[tuple[str, str]]] = [[] for _ in range(_APART + 1)]
    for (a, b), kind in (survey.kinds | survey.pcie_paths).items():
        far = kind == "PCIE" and survey.distances.get((a, b), 0) > _PCIE_HOPS_IN_A_NODE
        if (far or kind in _DISTANCES) and a in names and b in names:
            apart[_APART if far else _DISTANCES[kind]].append((names[a], names[b]))
    for nic, row in survey.nics.items():
        for gpu, kind in row.items():
            if kind in _DISTANCES and gpu in names:
                apart[_DISTANCES[kind]].append((f"nic:{nic}", names[gpu]))
    return apart


def _gathered(
    known: list[list[str]], apart: list[tuple[str, str]], sockets: Mapping[str, str]
) -> list[list[str]]:
    """Groups with one affinity share a processor, and so do others that nothing sets apart."""
    if any(a in sockets and sockets[a] == sockets.get(b) for a, b in apart):
        apart = []  # such cells would make more processors than there are NUMA nodes
    strangers: dict[str, set[str]] = {end: set() for group in known for end in group}
    for a, b in apart:
        strangers[a].add(b)
        strangers[b].add(a)
    gathered: list[tuple[list[str], set[str]]] = []
    for group in known:
        shunned = set[str]().union(*(strangers[end] for end in group))
        texts = {sockets[end] for end in group if sockets.get(end)}
        for members, their_texts in gathered:
            if texts & their_texts or (not (texts and their_texts) and shunned.isdisjoint(members)):
                members += group
                their_texts |= texts
                break
        else:
            gathered.append((group, texts))
    return [members for members, _ in gathered]
