"""`Reading`: copies boxes of the published arrays out of a snapshot, by a plan made once."""

import functools
import itertools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from peerlane._arguments import MIB
from peerlane._arrays import views
from peerlane._arrays.buffer import view_of
from peerlane._arrays.dtypes import DType
from peerlane._native import View
from peerlane._runtime.waiting import Steps
from peerlane._transfer.bundles import Bundle, Numbers, Starts
from peerlane._transfer.casts import cast_runs
from peerlane._transfer.scheduler import P2PTransferScheduler, copy_runs
from peerlane._transfer.transfer import Transfer, until_begun, until_copied
from peerlane._versions.boxes import Boxes, Groups, HoleError, plan, repeated
from peerlane._versions.changes import Runs
from peerlane._versions.manifest import Manifest
from peerlane._versions.pytree import name

_COMPARED_AT_ONCE = 16 * MIB
_WIDEST_ALIGNMENT = 16


class Casts:
    """For each of several arrays, the type that is read and the type that is written."""

    def __init__(self, pairs: Sequence[tuple[DType, DType]]) -> None:
        numbers = {
            pair: n for n, pair in enumerate(p for p in dict.fromkeys(pairs) if p[0] != p[1])
        }
        self._pairs = list(numbers)
        self.kinds: Numbers = np.array([numbers.get(pair, -1) for pair in pairs], np.int64)
        """The number of each array's cast, or -1 if it has none."""
        itemsizes = np.array([[a.itemsize, b.itemsize] for a, b in pairs], np.int64).reshape(-1, 2)
        self.read: Numbers = itemsizes[:, 0]
        self.written: Numbers = itemsizes[:, 1]

    def move(
        self,
        scheduler: P2PTransferScheduler,
        taken: Starts,
        placed: Starts,
        arrays: Numbers,
        counts: Numbers,
        deadline: float,
    ) -> Steps[Transfer]:
        """Copies or casts runs of elements, each from one of `arrays`. Returns the copy."""
        kinds = self.kinds[arrays]
        transfer = copy_runs(scheduler, taken, placed, counts * self.read[arrays] * (kinds < 0))
        yield from until_begun(transfer, deadline=deadline, any_cause=False)
        yield from until_copied(transfer)
        for kind, types in enumerate(self._pairs):
            if (chosen := kinds == kind).any():
                ends = [
                    Starts(e.bundle, e.arrays[chosen], e.offsets[chosen]) for e in (taken, placed)
                ]
                yield from cast_runs(scheduler, ends[0], ends[1], counts[chosen], *types, deadline)
        return transfer


class Targets(NamedTuple):
    """The memory of a reading's targets."""

    bundle: Bundle
    numbers: Numbers
    """For each target, its array in the bundle."""


class Reading:
    """The overlaps of the published shards with the wanted boxes, which are called targets.

    Its runs lie in those overlaps, and count elements in C order. So a run is the same on both
    sides, whatever their types and strides.
    """

    def __init__(
        self,
        scheduler: P2PTransferScheduler,
        manifest: Manifest,
        wanted: Boxes,
        dtypes: Sequence[DType],
    ) -> None:
        """Plans the reading of boxes as these types. Raises `ValueError` if one has a hole."""
        self._scheduler, self.manifest, keys = scheduler, manifest, manifest.keys
        held, wanted = manifest.boxes.with_axes(manifest.axes), wanted.with_axes(manifest.axes)
        first_counts = np.array(keys.are_plain, bool) | manifest.is_remote
        try:  # each process begins with another replica
            self.sources, self._boxes = plan(held, wanted, first_counts, os.getpid())
        except HoleError as hole:
            key = wanted.keys[hole.target]
            ranges = ", ".join(f"{a}:{b}" for a, b in hole.ranges[: len(keys.types[key][1])])
            raise ValueError(
                f"no rank has published [{ranges}] of {name(keys.paths[key])}; check its shards' "
                "offsets, and that rank= and ranks= take in all its processes"
            ) from None
        self.targets, self.counts = self._boxes.keys, self._boxes.volumes
        published = (keys.types[key][0] for key in wanted.keys.tolist())
        self.casts = Casts(list(zip(published, dtypes, strict=True)))
        self._from = _Side(self._boxes, held, self.sources)
        self._to = _Side(self._boxes, wanted, self.targets)

    def whole(self, overlaps: Numbers) -> Runs:
        return Runs(overlaps, np.zeros_like(overlaps), self.counts[overlaps])

    def all_of(self, target: int) -> Runs:
        """Returns the runs that fill one target."""
        return self.whole(np.arange(*np.searchsorted(self.targets, [target, target + 1])))

    def nbytes(self, runs: Runs) -> int:
        return int(runs.sizes @ self.casts.read[self.targets[runs.arrays]])

    def within(self, changed: Runs) -> tuple[Numbers, Runs]:
        """Cuts runs of the stored shards' bytes to the overlaps. Returns each part's run too."""
        which, overlaps = self._by_stored_shard.find(changed.arrays)
        itemsizes, offsets = self.casts.read[self.targets[overlaps]], changed.offsets[which]
        starts = self._from.elements_before(overlaps, offsets // itemsizes)
        stops = self._from.elements_before(overlaps, (offsets + changed.sizes[which]) // itemsizes)
        return which[kept := starts < stops], Runs(overlaps, starts, stops - starts).pick(kept)

    def source_runs(self, least_gap: int) -> Runs:
        """Returns runs of the shards' bytes that hold all that it reads, and shorter gaps too."""
        overlaps, offsets, sizes = self._from.byte_runs(self.casts.read[self.targets], least_gap)
        return Runs(self.sources[overlaps], offsets, sizes)

    def are_unbroken(self, overlaps: Numbers) -> NDArray[np.bool]:
        """Tells which overlaps are one run of elements in their shard and in their target."""
        return self._from.is_run[overlaps] & self._to.is_run[overlaps]

    def alone(self, view: View) -> Targets:
        """Returns one array as the memory of whichever target is read."""
        return Targets(Bundle([view]), np.broadcast_to(0, self.casts.kinds.shape))

    def copy(
        self, snapshot: Bundle, targets: Targets, runs: Runs, deadline: float
    ) -> Steps[Transfer]:
        ends = self._taken(snapshot, runs), self.placed(targets, runs)
        return self.casts.move(
            self._scheduler, *ends, self.targets[runs.arrays], runs.sizes, deadline
        )

    def differing(self, snapshot: Bundle, targets: Targets, runs: Runs) -> Steps[int | None]:
        """Returns a target that does not hold what the snapshot does in these runs, if any."""
        for batch in self._batches(runs):
            numbers = self.targets[batch.arrays]
            sizes = batch.sizes * self.casts.written[numbers]
            rooms = -(-sizes // _WIDEST_ALIGNMENT) * _WIDEST_ALIGNMENT
            places, both = np.cumsum(rooms) - rooms, np.zeros((2, rooms.sum()), np.uint8)
            own, theirs = (
                Starts(Bundle([view_of(e)]), np.zeros_like(places), places) for e in both
            )
            yield from until_copied(
                copy_runs(self._scheduler, self.placed(targets, batch), own, sizes)
            )
            taken = self._taken(snapshot, batch)
            yield from self.casts.move(
                self._scheduler, taken, theirs, numbers, batch.sizes, math.inf
            )
            if (differ := np.not_equal(*both)).any():
                return int(numbers[np.searchsorted(places, differ.argmax(), "right") - 1])
        return None

    def placed(self, targets: Targets, runs: Runs) -> Starts:
        (bundle, arrays), numbers = targets, self.targets[runs.arrays]
        itemsizes = self.casts.written[numbers]
        offsets = (self._to.firsts[runs.arrays] + runs.offsets) * itemsizes
        return self._to.with_strided(
            Starts(bundle, arrays[numbers], offsets),
            runs,
            itemsizes,
            lambda overlap: bundle.views[arrays[self.targets[overlap]]],
        )

    def _taken(self, snapshot: Bundle, runs: Runs) -> Starts:
        itemsizes = self.casts.read[self.targets[runs.arrays]]
        offsets = (self._from.firsts[runs.arrays] + runs.offsets) * itemsizes
        starts = self.manifest.starts(snapshot, self.sources[runs.arrays], offsets)
        return self._from.with_strided(
            starts,
            runs,
            itemsizes,
            lambda overlap: self.manifest.view(snapshot, self.sources[overlap]),
        )

    @functools.cached_property
    def _by_stored_shard(self) -> Groups:
        return Groups(self.manifest.aliases[self.sources], len(self.manifest.aliases))

    def _batches(self, runs: Runs) -> Iterator[Runs]:
        itemsizes = self.casts.written[self.targets[runs.arrays]]
        longest = np.maximum(_COMPARED_AT_ONCE // itemsizes, 1)
        which, nth = repeated(-(-runs.sizes // longest))
        skipped = nth * longest[which]
        counts = np.minimum(runs.sizes[which] - skipped, longest[which])
        cut = Runs(runs.arrays[which], runs.offsets[which] + skipped, counts)
        numbers = np.cumsum(counts * itemsizes[which]) // _COMPARED_AT_ONCE
        edges = [*np.flatnonzero(np.diff(numbers, prepend=-1)).tolist(), len(numbers)]
        return (cut.pick(slice(*pair)) for pair in itertools.pairwise(edges))


class _Side:
    """Where the overlaps lie in the boxes around them: their shards, or their targets."""

    def __init__(self, overlaps: Boxes, boxes: Boxes, numbers: Numbers) -> None:
        self._extents, self._outer = overlaps.extents, boxes.extents.take(numbers, 1)
        self._offsets = overlaps.starts - boxes.starts.take(numbers, 1)
        self.firsts, self.is_run = self._offsets[0], np.ones(len(numbers), bool)
        """The index of each one's first element, and whether the others follow with no gap."""
        has_rows = self._extents[0] > 1
        for offsets, extents, outer in self._axes(slice(None))[1:]:
            self.firsts = self.firsts * outer + offsets
            self.is_run &= ~has_rows | (extents == outer)
            has_rows |= extents > 1
        self._are_whole = np.array_equal(self._extents, self._outer)

    def elements_before(self, overlaps: Numbers, indices: Numbers) -> Numbers:
        """Counts the elements of each overlap that lie before an index in the box around it."""
        if self._are_whole:
            return indices
        counts, volumes = np.zeros_like(indices), np.ones_like(indices)
        for nth, (offsets, extents, outer) in reversed(list(enumerate(self._axes(overlaps)))):
            indices, positions = np.divmod(indices, outer) if nth else (indices, indices)
            positions = positions - offsets
            is_inside = (positions >= 0) & (positions < extents)
            counts = counts * is_inside + positions.clip(0, extents) * volumes
            volumes = volumes * extents
        return counts

    def byte_runs(self, itemsizes: Numbers, least_gap: int) -> Runs:
        """Cuts the overlaps into runs of bytes in their boxes, at gaps of `least_gap` or more."""
        strides = np.cumprod(np.vstack([self._outer[1:], itemsizes])[::-1], axis=0)[::-1]
        # For each axis, the bytes from the first element to the last along it and the later ones.
        spans = np.cumsum(np.vstack([(self._extents - 1) * strides, itemsizes])[::-1], axis=0)[::-1]
        has_gaps = (strides - spans[1:] >= least_gap) & (self._extents > 1)
        are_cut = np.logical_or.accumulate(has_gaps[::-1], axis=0)[::-1]
        overlaps, offsets = np.arange(len(itemsizes)), self.firsts * itemsizes
        for is_cut, extents, stride in zip(are_cut, self._extents, strides, strict=True):
            parents, nth = repeated(np.where(is_cut, extents, 1)[overlaps])
            overlaps = overlaps[parents]
            offsets = offsets[parents] + nth * stride[overlaps]
        return Runs(overlaps, offsets, spans[are_cut.sum(axis=0)[overlaps], overlaps])

    def with_strided(
        self, starts: Starts, runs: Runs, itemsizes: Numbers, outer_view: Callable[[int], View]
    ) -> Starts:
        """Corrects the starts of runs in overlaps with gaps, by giving each a view of its own."""
        if (is_run := self.is_run[runs.arrays]).all():
            return starts
        overlaps, numbers = np.unique(runs.arrays[~is_run], return_inverse=True)
        boxes = (table[:, overlaps].T.tolist() for table in (self._offsets, self._extents))
        strided = [
            views.box(outer, offset, shape[: len(outer.shape)])
            for outer, offset, shape in zip(map(outer_view, overlaps.tolist()), *boxes, strict=True)
        ]
        arrays = starts.arrays.copy()
        arrays[~is_run] = len(starts.bundle.views) + numbers
        offsets = np.where(is_run, starts.offsets, runs.offsets * itemsizes)
        return Starts(Bundle([*starts.bundle.views, *strided]), arrays, offsets)

    def _axes(self, overlaps: Numbers | slice) -> list[tuple[Numbers, ...]]:
        tables = self._offsets, self._extents, self._outer
        return list(zip(*(table[:, overlaps] for table in tables), strict=True))
