"""Plans which published shards fill which wanted ones. It knows numbers alone, and no memory."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from peerlane._transfer.bundles import Numbers

_Ranges = tuple[tuple[int, int], ...]  # one box, as a start and a stop for each axis


class Boxes(NamedTuple):
    """Boxes within arrays. `starts` and `extents` have a row for each axis, and a box per column.

    An array with fewer axes than there are rows counts as having further ones of extent 1.
    """

    keys: Numbers
    """The number of each box's array."""
    starts: Numbers
    extents: Numbers

    @classmethod
    def of(
        cls, keys: Sequence[int], starts: Sequence[Sequence[int]], extents: Sequence[Sequence[int]]
    ) -> "Boxes":
        axes = max(1, max(map(len, extents), default=0))
        return cls(np.array(keys, np.int64), _table(starts, axes, 0), _table(extents, axes, 1))

    @classmethod
    def whole(cls, shapes: Sequence[Sequence[int]]) -> "Boxes":
        return cls.of(range(len(shapes)), [()] * len(shapes), shapes)

    @classmethod
    def join(cls, several: Sequence["Boxes"]) -> "Boxes":
        axes = max(len(each.starts) for each in several)
        columns = zip(*(each.with_axes(axes) for each in several), strict=True)
        return cls(*(np.concatenate(column, axis=-1) for column in columns))

    def with_axes(self, axes: int) -> "Boxes":
        """Returns the same boxes with so many rows. Only rows of padding may be cut off."""
        if (more := axes - len(self.starts)) <= 0:
            return Boxes(self.keys, self.starts[:axes], self.extents[:axes])
        zeros = np.zeros((more, len(self.keys)), np.int64)
        return Boxes(
            self.keys, np.vstack([self.starts, zeros]), np.vstack([self.extents, zeros + 1])
        )

    def pick(self, which: NDArray[np.generic]) -> "Boxes":
        chosen = (
            np.flatnonzero(which) if which.dtype == bool else which.astype(np.int64, copy=False)
        )
        return Boxes(*(column.take(chosen, axis=-1) for column in self))

    @property
    def volumes(self) -> Numbers:
        return np.asarray(self.extents.prod(axis=0))

    def ranges(self, box: int) -> _Ranges:
        starts, extents = self.starts[:, box], self.extents[:, box]
        return tuple(zip(starts.tolist(), (starts + extents).tolist(), strict=True))


class Overlaps(NamedTuple):
    """The parts that held and wanted boxes have in common, in the order of the wanted ones."""

    sources: Numbers
    """For each part, the held box that it comes from."""
    boxes: Boxes
    """The parts. Their `keys` are the wanted boxes that they fill."""


class HoleError(Exception):
    def __init__(self, target: int, ranges: _Ranges) -> None:
        """Says that no held box covers these ranges of a wanted one."""
        self.target, self.ranges = target, ranges


def plan(held: Boxes, wanted: Boxes, first_counts: NDArray[np.bool], turn: int = 0) -> Overlaps:
    """Covers each wanted box exactly once with parts of held ones, or raises `HoleError`.

    Where several held boxes offer the same part they take turns, beginning with `turn`. For the
    keys that `first_counts` marks, the first of them always gives it.
    """
    overlaps = _intersections(held, wanted)
    if not (untiled := _untiled(overlaps.boxes, wanted)).any():
        return overlaps
    overlaps = _without_replicas(overlaps, untiled, first_counts[wanted.keys], turn)
    if not (untiled := _untiled(overlaps.boxes, wanted)).any():
        return overlaps
    return _trimmed(overlaps, wanted, untiled)


def repeated(counts: Numbers) -> tuple[Numbers, Numbers]:
    """Returns each index as often as its count says, and which of its repeats each is."""
    indices = np.repeat(np.arange(len(counts)), counts)
    return indices, np.arange(len(indices)) - (np.cumsum(counts) - counts)[indices]


class Groups:
    """The positions in an array of numbers, grouped by the number that stands there."""

    def __init__(self, numbers: Numbers, count: int) -> None:
        self._positions = np.argsort(numbers, kind="stable")
        self._counts = np.bincount(numbers, minlength=count)
        self._firsts = np.cumsum(self._counts) - self._counts

    def find(self, numbers: Numbers) -> tuple[Numbers, Numbers]:
        """Returns the index of each of `numbers`, once for each of its positions, and those."""
        which, nth = repeated(self._counts[numbers])
        return which, self._positions[self._firsts[numbers][which] + nth]


def _intersections(held: Boxes, wanted: Boxes) -> Overlaps:
    targets, sources = Groups(held.keys, wanted.keys.max(initial=-1) + 1).find(wanted.keys)
    starts = np.maximum(held.starts.take(sources, 1), wanted.starts.take(targets, 1))
    stops = (held.starts + held.extents).take(sources, 1)
    np.minimum(stops, (wanted.starts + wanted.extents).take(targets, 1), out=stops)
    boxes = Boxes(targets, starts, np.subtract(stops, starts, out=stops))
    if (meet := boxes.extents.min(axis=0) > 0).all():
        return Overlaps(sources, boxes)
    return Overlaps(sources[meet], boxes.pick(meet))


def _untiled(parts: Boxes, wanted: Boxes) -> NDArray[np.bool]:
    """Tells which wanted boxes their parts do not cover exactly once."""
    sums = np.append(np.uint64(0), np.cumsum(_scrambled_volumes(parts)))
    edges = np.searchsorted(parts.keys, np.arange(len(wanted.keys) + 1))
    return np.not_equal(np.diff(sums[edges]), _scrambled_volumes(wanted))


def _scrambled_volumes(boxes: Boxes) -> NDArray[np.uint64]:
    """Returns the volumes, modulo 2**64, in a space whose coordinates have been hashed.

    They add up as true volumes do. But a hole cannot make up for a part that is covered twice,
    since no two boxes have the same, except by a chance of about one in 2**60.
    """
    volumes = np.ones(len(boxes.keys), np.uint64)
    for axis, (starts, extents) in enumerate(zip(boxes.starts, boxes.extents, strict=True)):
        volumes *= _hashed(starts + extents, axis) - _hashed(starts, axis)
    return volumes


def _hashed(numbers: Numbers, seed: int) -> NDArray[np.uint64]:
    mixed = numbers.view(np.uint64) + np.uint64((seed + 1) << 56)
    for factor in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9):
        mixed *= np.uint64(factor)
        mixed ^= mixed >> np.uint64(31)
    return mixed


def _without_replicas(
    overlaps: Overlaps, suspects: NDArray[np.bool], first_counts: NDArray[np.bool], turn: int
) -> Overlaps:
    """Keeps one of each set of equal parts. Turns go by size, so that the bytes spread evenly."""
    kept = ~suspects[overlaps.boxes.keys]
    numbers = np.flatnonzero(~kept)
    parts = overlaps.boxes.pick(numbers)
    marks = _scrambled_volumes(parts)
    order = np.lexsort([marks, parts.keys])
    is_first = np.ones(len(order), bool)
    is_first[1:] = (np.diff(marks[order]) != 0) | (np.diff(parts.keys[order]) != 0)
    firsts = np.flatnonzero(is_first)
    turns = np.argsort(np.argsort(parts.volumes[order[firsts]], kind="stable")) + turn
    turns[first_counts[parts.keys[order[firsts]]]] = 0
    kept[numbers[order[firsts + turns % np.diff(firsts, append=len(order))]]] = True
    return Overlaps(overlaps.sources[kept], overlaps.boxes.pick(kept))


def _trimmed(overlaps: Overlaps, wanted: Boxes, untiled: NDArray[np.bool]) -> Overlaps:
    """Cuts back the parts that reach into earlier ones. That is rare, so it goes box by box."""
    parts = overlaps.boxes
    sources, targets, cuts = [], [], []
    for target in np.flatnonzero(untiled).tolist():
        missing = [wanted.ranges(target)]
        for part in range(*np.searchsorted(parts.keys, [target, target + 1])):
            offered, before, missing = parts.ranges(part), missing, []
            for hole in before:
                common = tuple(
                    (max(a[0], b[0]), min(a[1], b[1])) for a, b in zip(hole, offered, strict=True)
                )
                if any(start >= stop for start, stop in common):
                    missing.append(hole)
                    continue
                missing += _around(common, hole)
                sources.append(overlaps.sources[part])
                targets.append(target)
                cuts.append(common)
        if missing:
            raise HoleError(target, missing[0])
    starts, stops = np.array(cuts, np.int64).T
    kept = ~untiled[parts.keys]
    boxes = Boxes.join([parts.pick(kept), Boxes(np.array(targets), starts, stops - starts)])
    order = np.argsort(boxes.keys, kind="stable")
    return Overlaps(np.append(overlaps.sources[kept], sources)[order], boxes.pick(order))


def _around(inner: _Ranges, outer: _Ranges) -> Iterator[_Ranges]:
    """Yields the boxes that are left of `outer` without `inner`."""
    for axis, ((start, stop), (low, high)) in enumerate(zip(inner, outer, strict=True)):
        for side in (low, start), (stop, high):
            if side[0] < side[1]:
                yield (*inner[:axis], side, *outer[axis + 1 :])


def _table(rows: Sequence[Sequence[int]], axes: int, padding: int) -> Numbers:
    padded = [(*row, *(padding,) * (axes - len(row))) for row in rows]
    return np.array(padded, np.int64).reshape(-1, axes).T.copy()
