"""`Pages`: numbers the pages of several blocks, by which a host keeps track of what it has."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from peerlane._arguments import KIB, MIB
from peerlane._transfer.bundles import Numbers
from peerlane._versions.changes import Runs

Mask: TypeAlias = NDArray[np.bool_]
"""It has an entry for each page."""

PAGE = 4 * KIB  # on every host, whatever its processor has
PAGES_IN_A_HUGE_PAGE = 2 * MIB // PAGE


class Pages:
    """Each block begins at a huge page. Its runs lie in blocks, and count bytes."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.sizes: Numbers = np.array(sizes, np.int64)
        rooms = -(-self.sizes // (PAGE * PAGES_IN_A_HUGE_PAGE)) * PAGES_IN_A_HUGE_PAGE
        self._rooms, self._firsts, self.count = rooms, np.cumsum(rooms) - rooms, int(rooms.sum())

    def under(self, runs: Runs) -> Mask:
        """Returns the pages on which the runs lie."""
        firsts, stops = self._spans(runs.pick(runs.sizes > 0))
        edges = np.zeros(self.count + 1, np.int32)
        np.add.at(edges, firsts, 1)
        np.add.at(edges, stops, -1)
        return np.cumsum(edges[:-1], dtype=np.int32) > 0

    def of_blocks(self, chosen: Sequence[bool] | Mask) -> Mask:
        blocks = np.flatnonzero(chosen)
        return self.under(Runs(blocks, np.zeros_like(blocks), self.sizes[blocks]))

    def rooms_of(self, chosen: Mask) -> Mask:
        """Returns the pages of some blocks, with those that pad each to a huge page."""
        return chosen.repeat(self._rooms)

    def count_under(self, pages: Mask, runs: Runs) -> Numbers:
        """Returns for each run how many of these pages it lies on."""
        before, (firsts, stops) = np.append(0, np.cumsum(pages)), self._spans(runs)
        return np.asarray(before[stops] - before[firsts])

    def count_in_blocks(self, pages: Mask) -> Numbers:
        blocks = np.arange(len(self.sizes))
        return self.count_under(pages, Runs(blocks, np.zeros_like(blocks), self.sizes))

    def runs(self, numbers: Numbers) -> Runs:
        """Joins pages, in rising order, into runs that end with their blocks at the latest."""
        blocks = np.searchsorted(self._firsts, numbers, "right") - 1
        heads = np.flatnonzero(
            (np.diff(numbers, prepend=-2) > 1) | (np.diff(blocks, prepend=-1) > 0)
        )
        blocks, counts = blocks[heads], np.diff(heads, append=len(numbers))
        offsets = (numbers[heads] - self._firsts[blocks]) * PAGE
        return Runs(blocks, offsets, np.minimum(counts * PAGE, self.sizes[blocks] - offsets))

    def _spans(self, runs: Runs) -> tuple[Numbers, Numbers]:
        firsts = self._firsts[runs.arrays]
        return firsts + runs.offsets // PAGE, firsts - (-(runs.offsets + runs.sizes) // PAGE)
