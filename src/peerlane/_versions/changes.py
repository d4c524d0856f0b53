"""What differs between two versions, as runs within the shards."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from peerlane._transfer.bundles import Numbers
from peerlane._versions.manifest import Manifest


class Runs(NamedTuple):
    """Runs within arrays, as if those were contiguous. Those in shards count bytes."""

    arrays: Numbers
    offsets: Numbers
    sizes: Numbers

    @classmethod
    def whole(cls, manifest: Manifest, shards: Numbers) -> "Runs":
        return cls(shards, np.zeros_like(shards), manifest.sizes[shards])

    @classmethod
    def union(cls, several: Sequence["Runs"]) -> "Runs":
        """Joins sets of runs. A transfer must write each byte but once."""
        if len(filled := [each for each in several if len(each.arrays)]) < 2:
            return (filled or several)[0]
        runs = cls.join(*filled)
        room = (runs.offsets + runs.sizes).max() + 1  # for each array, and a gap after it
        starts = runs.arrays * room + runs.offsets
        order = np.argsort(starts, kind="stable")
        starts, reach = starts[order], np.maximum.accumulate((starts + runs.sizes)[order])
        begins = starts > np.append(-1, reach)[:-1]
        heads = runs.pick(order[begins])
        return heads._replace(sizes=reach[np.roll(begins, -1)] - starts[begins])

    @classmethod
    def join(cls, *several: "Runs") -> "Runs":
        return cls(*map(np.concatenate, zip(*several, strict=True)))

    def pick(self, which: Any) -> "Runs":
        return Runs(self.arrays[which], self.offsets[which], self.sizes[which])

    def shifted(self, first: int) -> "Runs":
        return self._replace(arrays=self.arrays + first) if first else self

    @property
    def nbytes(self) -> int:
        return int(self.sizes.sum())


class Delta(NamedTuple):
    """The elements that one update has changed, by `native/copy/delta.hpp`'s code."""

    runs: Runs
    lengths: Numbers
    """Of the codes of those runs."""
    code: memoryview
    """All of those, one after another."""


class Changes(NamedTuple):
    """What turns a version into a later one: each delta in turn, and then the copied runs."""

    deltas: list[Delta]
    copied: Runs
    """To be taken from the later version's snapshot."""

    @classmethod
    def in_turn(cls, several: Sequence["Changes"]) -> "Changes":
        copied = [each.copied for each in several] or [Runs(*np.zeros((3, 0), np.int64))]
        deltas = [delta for each in several for delta in each.deltas]
        return cls(deltas, Runs.union(copied))

    @classmethod
    def of_ranks(cls, manifest: Manifest, each: Sequence["Changes | None"]) -> "Changes":
        """Joins the changes of all ranks. A rank that has none may have changed anything."""
        stored, edges = manifest.stored, [*manifest.firsts, len(manifest.aliases)]
        of_ranks = [
            changes.shifted(first)
            if changes
            else Changes([], Runs.whole(manifest, stored[(first <= stored) & (stored < stop)]))
            for changes, (first, stop) in zip(each, itertools.pairwise(edges), strict=True)
        ]
        return cls.in_turn(of_ranks)

    def shifted(self, first: int) -> "Changes":
        """Numbers a rank's shards as among those of all ranks."""
        deltas = [delta._replace(runs=delta.runs.shifted(first)) for delta in self.deltas]
        return Changes(deltas, self.copied.shifted(first))

    @property
    def nbytes(self) -> int:
        return self.copied.nbytes + sum(len(delta.code) for delta in self.deltas)

    def touched(self) -> Runs:
        return Runs.union([self.copied, *(delta.runs for delta in self.deltas)])

    def packed(self) -> tuple[Any, ...]:
        """Returns a value and further bytes for a blob. Arrays take far longer to unpickle."""
        tables = [self.copied, *((*delta.runs, delta.lengths) for delta in self.deltas)]
        codes = [delta.code for delta in self.deltas]
        return [np.array(table, np.int64).tobytes() for table in tables], *codes

    @classmethod
    def unpacked(cls, tables: list[bytes], codes: memoryview) -> "Changes":
        deltas = []
        for table in tables[1:]:
            *runs, lengths = np.frombuffer(table, np.int64).reshape(4, -1)
            deltas.append(Delta(Runs(*runs), lengths, codes[: (length := int(lengths.sum()))]))
            codes = codes[length:]
        return cls(deltas, Runs(*np.frombuffer(tables[0], np.int64).reshape(3, -1)))
