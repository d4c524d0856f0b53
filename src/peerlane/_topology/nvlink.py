"""Whether the NVLinks of a survey run from GPU to GPU, or end at switches."""

import functools
import re
from collections.abc import Mapping

from peerlane._topology.groups import groups
from peerlane._topology.model import Wire
from peerlane._topology.survey import Pair, Survey

_LARGEST_MESH = 4
_MOST_LINKS = 18  # of any GPU


class NvLinks:
    """The NVLinks and XGMI links, counted and not yet rated."""

    def __init__(self, survey: Survey, names: Mapping[int, str]) -> None:
        self._names = names
        self._rows: dict[int, dict[int, int]] = {gpu: {} for gpu in names}
        for (a, b), kind in survey.kinds.items():
            if a != b and a in names and b in names and (count := _count(kind)):
                self._rows[a][b] = count
        self._switch_of: dict[int, str] = {}
        self.nodes: dict[str, str] = {}
        self.notes: list[str] = []
        self.counts: dict[Wire, int] = {}
        """How many links each wire bundles."""

        amd = "XGMI" in survey.kinds.values()
        for group in groups(names, ((a, b) for a, row in self._rows.items() for b in row)):
            if len(group) > 1 and not amd and self._is_switched(group, survey.switched):
                self._add_switch(group)
            else:
                self.counts |= {
                    (names[a], names[b]): count for a in group for b, count in self._rows[a].items()
                }
        if self.nodes and survey.switched is None:
            self.notes.append(
                "more than four GPUs are fully connected, so an NVSwitch is assumed: "
                "a GPU's links are one budget"
            )
        self.widest = max(self.counts.values(), default=0)
        """The most links between two GPUs."""
        meshed = (
            sum(row.values()) for gpu, row in self._rows.items() if gpu not in self._switch_of
        )
        self.most = max([self.widest, *meshed])
        """The most links of one GPU."""
        if self.most > max(_MOST_LINKS, self.widest) and not amd:
            self.notes.append(
                f"the GPUs are taken as a mesh, but none is known to have {self.most} NVLinks; "
                "if they are part of a machine with an NVSwitch, relaying gains nothing"
            )

    def path(self, pair: Pair) -> tuple[Wire, ...]:
        """Empty where no link joins the two."""
        a, b = pair
        if b not in self._rows[a]:
            return ()
        if switch := self._switch_of.get(a):
            return (self._names[a], switch), (switch, self._names[b])
        return ((self._names[a], self._names[b]),)

    def _is_switched(self, group: list[int], said: bool | None) -> bool:
        if said is not None:
            return said
        rows = [self._rows[gpu].values() for gpu in group]
        if len(group) <= _LARGEST_MESH or any(len(row) < len(group) - 1 for row in rows):
            return False
        # A GPU that has lost a link spoils the uniformity, but no mesh has this many.
        return len(set[int]().union(*rows)) == 1 or min(map(sum, rows)) > _MOST_LINKS

    def _add_switch(self, group: list[int]) -> None:
        switch = f"nvswitch{len(self.nodes)}"
        self.nodes[switch] = "nvswitch"
        for gpu in group:
            self._switch_of[gpu] = switch
            incoming = (self._rows[other].get(gpu, 0) for other in group)
            count = max(self._rows[gpu].values(), default=0) or max(incoming)
            self.counts[self._names[gpu], switch] = self.counts[switch, self._names[gpu]] = count


@functools.lru_cache(maxsize=64)
def _count(kind: str) -> int:
    match = re.fullmatch(r"NV([0-9]{1,4})", kind)
    return int(match[1]) if match else int(kind == "XGMI")
