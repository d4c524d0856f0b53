"""Whether the NVLinks of a survey run from GPU to GPU, or end at switches."""

import functools
import re
from collections.abc import Mapping
from itertools import pairwise

from peerlane._topology.generations import GENERATIONS, Generation
from peerlane._topology.groups import groups
from peerlane._topology.model import Wire
from peerlane._topology.survey import Pair, Survey

_LARGEST_MESH = 4
_WIDEST_IN_A_MESH = 6
_MOST_NVLINKS, _MOST_XGMI_LINKS = 18, 7  # of any GPU
_MI200_NEIGHBOURS = 3


class NvLinks:
    """The NVLinks and XGMI links, counted and not yet rated. No GPU gets more than `model` has."""

    def __init__(self, survey: Survey, names: Mapping[int, str], model: Generation | None) -> None:
        self._names = names
        self._rows: dict[int, dict[int, int]] = {gpu: {} for gpu in names}
        self._distant: set[Pair] = set()
        self._trails: dict[int, dict[int, tuple[int, ...]]] = {}
        self._switch_of: dict[int, str] = {}
        self.nodes: dict[str, str] = {}
        self.notes: list[str] = []
        self.counts: dict[Wire, int] = {}
        """How many links each wire bundles."""

        amd = "XGMI" in survey.kinds.values()
        limit, why = _limit(survey, model, amd=amd)
        for (a, b), kind in survey.kinds.items():
            if a != b and a in names and b in names and (count := _count(kind)):
                if not limit:
                    self._note(f"the links between GPUs are set aside, as {why}")
                elif survey.distances.get((a, b), 1) > 1:
                    self._distant.add((a, b))
                    self._note("GPUs that are not neighbours share the XGMI links between them")
                else:
                    self._rows[a][b] = count
        for group in groups(names, ((a, b) for a, row in self._rows.items() for b in row)):
            pairs = {(a, b): count for a in group for b, count in self._rows[a].items()}
            if pairs and not amd and self._is_switched(group, survey.switched, limit):
                ports = {gpu: self._widest(gpu, group) for gpu in group}
                self._add_budget("nvswitch", ports, limit, why)
                pairs = {(a, b): n for (a, b), n in pairs.items() if n < min(ports[a], ports[b])}
            else:
                ports = {gpu: sum(self._rows[gpu].values()) or limit for gpu in group}
                if max(ports.values()) > limit:
                    self._add_budget("pcie", ports, limit, why)
            self.counts |= {(names[a], names[b]): count for (a, b), count in pairs.items()}
        self.widest = max(self.counts.values(), default=0)
        """The most links between two GPUs."""
        meshed = (
            sum(row.values()) for gpu, row in self._rows.items() if gpu not in self._switch_of
        )
        self.most = max([self.widest, *meshed])
        """The most links of one GPU."""

    def path(self, pair: Pair) -> tuple[Wire, ...]:
        """Empty where no link joins the two."""
        a, b = pair
        if pair in self._distant:
            steps = pairwise(self._trails_from(a).get(b, ()))
            return tuple(wire for step in steps for wire in self.path(step))
        if b not in self._rows[a]:
            return ()
        source, target = wire = self._names[a], self._names[b]
        own = (wire,) if wire in self.counts else ()
        if switch := self._switch_of.get(a):
            return (source, switch), *own, (switch, target)
        return own

    def _trails_from(self, source: int) -> dict[int, tuple[int, ...]]:
        """Returns a shortest way from neighbour to neighbour to each GPU."""
        if source not in self._trails:
            trails = self._trails[source] = {source: (source,)}
            for gpu in (queue := [source]):
                for neighbour in sorted(self._rows[gpu].keys() - trails.keys()):
                    trails[neighbour] = (*trails[gpu], neighbour)
                    queue.append(neighbour)
        return self._trails[source]

    def _is_switched(self, group: list[int], said: bool | None, limit: int) -> bool:
        if said is not None:
            return said
        rows = [self._rows[gpu].values() for gpu in group]
        if len(group) < 3 or any(len(row) < len(group) - 1 for row in rows):
            return False
        counts = set[int]().union(*rows)
        if len(group) > _LARGEST_MESH and len(counts) == 1:
            why = "more than four GPUs are fully connected"
        elif max(map(sum, rows)) > limit or min(counts) > _WIDEST_IN_A_MESH:
            why = "the cells show more NVLinks than a mesh of these GPUs has"
        else:
            return False
        self._note(f"{why}, so an NVSwitch is assumed: a GPU's links are one budget")
        return True

    def _widest(self, gpu: int, group: list[int]) -> int:
        incoming = (self._rows[other].get(gpu, 0) for other in group)
        return max(self._rows[gpu].values(), default=0) or max(incoming)

    def _add_budget(self, kind: str, counts: Mapping[int, int], limit: int, why: str) -> None:
        """Leads all of each GPU's links through one node, which is a switch or stands for none."""
        switch = f"{'nvswitch' if kind == 'nvswitch' else 'links'}{len(self.nodes)}"
        self.nodes[switch] = kind
        for gpu, count in counts.items():
            self._switch_of[gpu], name = switch, self._names[gpu]
            self.counts[name, switch] = self.counts[switch, name] = min(count, limit)
            if count > limit:
                self._note(f"a GPU is given {limit} links, fewer than its cells show, as {why}")

    def _note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)


def _limit(survey: Survey, model: Generation | None, *, amd: bool) -> tuple[int, str]:
    """Returns the most links that a GPU may be given, and why."""
    if amd and not survey.distances and model in (None, GENERATIONS["mi250"]):
        return _MI200_NEIGHBOURS, "no weights tell an MI200's few neighbours from the others"
    if model:
        return model.links, f"{model.title} has {'no more' if model.links else 'none'}"
    return _MOST_XGMI_LINKS if amd else _MOST_NVLINKS, "no known GPU has more"


@functools.lru_cache(maxsize=64)
def _count(kind: str) -> int:
    match = re.fullmatch(r"NV([0-9]{1,4})", kind)
    return int(match[1]) if match else int(kind == "XGMI")
