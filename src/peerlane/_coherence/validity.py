"""Which copies have the current bytes. This is bookkeeping alone: it moves nothing."""

from __future__ import annotations

import functools
from typing import NamedTuple, TypeAlias

from peerlane._coherence.copies import Copy
from peerlane._coherence.options import ConflictPolicy
from peerlane._coherence.ranges import RangeMap, RangeSet, Spans, clip, subtract, union


class Version(NamedTuple):
    """One side of a conflict."""

    holders: frozenset[Copy]
    rank: int
    """The order in which the sides were first written."""


Versions: TypeAlias = tuple[Version, ...]
"""In the order in which they were last written."""


class Validity:
    """The holders of every side of a conflict count as valid, so nothing overwrites them."""

    def __init__(self) -> None:
        self.stale: dict[Copy, RangeSet] = {}
        self.conflicts: RangeMap[Versions] = RangeMap()
        self._written: RangeSet = RangeMap()

    def copy(self) -> Validity:
        copied = Validity()
        copied.stale = {copy: stale.copy() for copy, stale in self.stale.items()}
        copied.conflicts, copied._written = self.conflicts.copy(), self._written.copy()
        return copied

    def add(self, copy: Copy) -> None:
        self.stale[copy] = RangeMap()
        if not copy.is_original:
            self.stale[copy].put(*copy.span, None)

    def remove(self, copy: Copy) -> None:
        del self.stale[copy]
        for start, end, versions in self.conflicts.touching(*copy.span):
            others = tuple(Version(each.holders - {copy}, each.rank) for each in versions)
            self._dispute(start, end, others)

    def valid(self, copy: Copy, spans: Spans) -> Spans:
        return self.stale[copy].outside(clip(spans, copy.span))

    def is_coherent(self, copy: Copy) -> bool:
        return not self.stale[copy] and not self.conflicts.touching(*copy.span)

    def only_in(self, copy: Copy) -> Spans:
        """Returns the copy's valid bytes that no other tracked copy has."""
        alone = self.conflicts.outside(self.valid(copy, [copy.span]))
        for other in self.stale:
            if alone and other is not copy and not other.departed:
                alone = subtract(alone, self.valid(other, alone))
        for start, end, versions in self.conflicts.touching(*copy.span):
            for holders, _ in versions:
                if copy in holders and all(each.departed for each in holders - {copy}):
                    alone = union([*alone, (start, end)])
        return alone

    def contested(self, writer: Copy, spans: Spans) -> Spans:
        """The bytes that another copy has written and `writer` has not seen."""
        unseen = self._written.inside(self.stale[writer].inside(spans))
        return union(unseen + self.conflicts.inside(spans))

    # Changes

    def fetch(self, source: Copy, target: Copy, spans: Spans) -> None:
        for span in self.conflicts.outside(self.valid(source, spans)):
            self.stale[target].remove(*span)

    def overwrite(self, writer: Copy, spans: Spans) -> int:
        """A write that replaces whatever there was. Returns how many copies it has made stale."""
        for span in spans:
            self.stale[writer].remove(*span)
            self.conflicts.remove(*span)
            self._written.put(*span, None)
        return sum([self._invalidate(copy, spans) for copy in self.stale if copy is not writer])

    def record(self, writer: Copy, spans: Spans) -> int:
        """A write that may conflict."""
        contested = self.contested(writer, spans)
        for start, end, versions in self._sides(contested) if contested else ():
            own = next((each for each in versions if writer in each.holders), None)
            rank = own.rank if own else 1 + max(each.rank for each in versions)
            for superseded in own.holders if own else ():
                self._invalidate(superseded, [(start, end)])
            self.stale[writer].remove(start, end)
            others = (each for each in versions if each is not own)
            self._dispute(start, end, (*others, Version(frozenset([writer]), rank)))
        return self.overwrite(writer, subtract(spans, contested))

    def spoil(self, copy: Copy, spans: Spans) -> None:
        """A write has failed half-way. Other copies can repair what they have."""
        spans = self.conflicts.outside(spans)
        for other in self.stale:
            if other is not copy:
                self._invalidate(copy, self.valid(other, spans))

    def resolve(self, start: int, end: int, policy: ConflictPolicy) -> None:
        for low, high, versions in self.conflicts.touching(start, end):
            winners = self._winners(versions, policy)
            self.conflicts.remove(low, high)
            for copy, stale in self.stale.items():
                if copy in winners:
                    stale.remove(low, high)
                else:
                    self._invalidate(copy, [(low, high)])

    def _winners(self, versions: Versions, policy: ConflictPolicy) -> frozenset[Copy]:
        if policy is ConflictPolicy.LAST:
            return versions[-1].holders
        if policy is ConflictPolicy.SOURCE:
            lineages = [
                {ancestor for copy in holders for ancestor in (copy, *copy.ancestors())}
                for holders, _ in versions
            ]
            for holders, _ in versions:
                if holders.intersection(*lineages):
                    return holders
            # The sides are siblings. Of their ancestors, only the original is sure to be filled.
            if original := [copy for copy in self.stale if copy.is_original]:
                return frozenset(original)
        return min(versions, key=lambda version: version.rank).holders

    def _invalidate(self, copy: Copy, spans: Spans) -> bool:
        stale = self.stale[copy]
        return sum([stale.put(start, end, None) for start, end in clip(spans, copy.span)]) > 0

    def _sides(self, spans: Spans) -> list[tuple[int, int, Versions]]:
        """The versions that there are of these bytes: where they are not in conflict, one."""
        agreed = self.conflicts.outside(spans)
        holders: RangeMap[frozenset[Copy]] = RangeMap()
        for copy in self.stale if agreed else ():
            for span in self.valid(copy, agreed):
                holders.update(*span, functools.partial(frozenset.union, frozenset([copy])), _NONE)
        sides: list[tuple[int, int, Versions]] = [(a, b, (Version(c, 0),)) for a, b, c in holders]
        for low, high in spans:
            sides += [
                (max(a, low), min(b, high), c) for a, b, c in self.conflicts.touching(low, high)
            ]
        return sides

    def _dispute(self, start: int, end: int, versions: Versions) -> None:
        held = tuple(version for version in versions if version.holders)
        if len(held) > 1:
            self.conflicts.put(start, end, held)
        else:
            self.conflicts.remove(start, end)


_NONE: frozenset[Copy] = frozenset()
