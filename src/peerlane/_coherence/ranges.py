"""Half-open ranges of integers: as sorted lists, and as a map that is cheap to change."""

import bisect
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, Self, TypeAlias, TypeVar

from sortedcontainers import SortedList  # type: ignore[import-untyped]

Span: TypeAlias = tuple[int, int]
Spans: TypeAlias = list[Span]
"""In order, apart, and none of them empty."""

_Value = TypeVar("_Value")
_START, _END = operator.itemgetter(0), operator.itemgetter(1)


def length(spans: Spans) -> int:
    return sum([end - start for start, end in spans])


def union(spans: Iterable[Span]) -> Spans:
    merged: Spans = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    return merged


def clip(spans: Spans, bounds: Span) -> Spans:
    low, high = bounds
    if not spans or (low <= spans[0][0] and spans[-1][1] <= high):
        return spans
    first, last = bisect.bisect(spans, low, key=_END), bisect.bisect_left(spans, high, key=_START)
    return [(max(start, low), min(end, high)) for start, end in spans[first:last]]


def subtract(spans: Spans, holes: Spans) -> Spans:
    if not holes:
        return spans
    left = []
    for start, end in spans:
        for hole_start, hole_end in clip(holes, (start, end)):
            if start < hole_start:
                left.append((start, hole_start))
            start = hole_end
        if start < end:
            left.append((start, end))
    return left


class RangeMap(Generic[_Value]):
    """Values by range. Neighbours with equal values merge, and a look-up is logarithmic."""

    def __init__(self) -> None:
        self._ends = SortedList()
        self._by_end: dict[int, tuple[int, int, _Value]] = {}

    def __len__(self) -> int:
        return len(self._by_end)

    def __iter__(self) -> Iterator[tuple[int, int, _Value]]:
        return iter([self._by_end[end] for end in self._ends])

    def copy(self) -> Self:
        copied = type(self)()
        copied._ends, copied._by_end = self._ends.copy(), self._by_end.copy()  # noqa: SLF001
        return copied

    def touching(self, start: int, end: int) -> list[tuple[int, int, _Value]]:
        """The entries that overlap a range, each whole."""
        found = []
        if self._by_end:
            for key in self._ends.irange(start + 1):
                entry = self._by_end[key]
                if entry[0] >= end:
                    break
                found.append(entry)
        return found

    def inside(self, spans: Spans) -> Spans:
        """The parts of `spans` that have a value."""
        if not self._by_end:
            return []
        return [
            (max(start, low), min(end, high))
            for low, high in spans
            for start, end, _ in self.touching(low, high)
        ]

    def outside(self, spans: Spans) -> Spans:
        return subtract(spans, self.inside(spans))

    def put(self, start: int, end: int, value: _Value) -> bool:
        """Sets the value of a range. Returns False if all of it had that value already."""
        for low, high, old in self.touching(start - 1, end + 1):
            if old == value:
                if low <= start and end <= high:
                    return False
                start, end = min(start, low), max(end, high)
        self.remove(start, end)
        self._add(start, end, value)
        return True

    def remove(self, start: int, end: int) -> None:
        for low, high, value in self.touching(start, end):
            if end < high:
                self._by_end[high] = end, high, value
            else:
                self._ends.remove(high)
                del self._by_end[high]
            if low < start:
                self._add(low, start, value)

    def update(
        self, start: int, end: int, change: Callable[[_Value], _Value], empty: _Value
    ) -> None:
        """Changes each value in a range. Having none is the same as having `empty`."""
        parts = [(max(a, start), min(b, end), old) for a, b, old in self.touching(start, end)]
        parts += [(a, b, empty) for a, b in self.outside([(start, end)])]
        for low, high, old in parts:
            if (new := change(old)) == empty:
                self.remove(low, high)
            else:
                self.put(low, high, new)

    def _add(self, start: int, end: int, value: _Value) -> None:
        self._by_end[end] = start, end, value
        self._ends.add(end)


RangeSet: TypeAlias = RangeMap[None]
