"""What a coherence manager counts."""

from collections import Counter
from dataclasses import dataclass, field

from peerlane._coherence.history import AccessPattern


@dataclass(frozen=True)
class CoherenceStatistics:
    tracked: int
    """Copies, their sources included."""
    coherent: int
    incoherent: int
    """Those with bytes that are stale or in conflict."""
    reads: int
    writes: int
    hits: int
    misses: int
    """Reads that had to fetch."""
    synchronizations: int
    """The transfers that the manager has started."""
    bytes_moved: int
    prefetched_bytes: int
    """The part of `bytes_moved` that was fetched ahead of a regular reader."""
    invalidations: int
    """For each write, the copies that lost valid bytes by it."""
    conflicts: int
    migrations: int
    seconds: float
    """Spent inside coherence calls, waiting included."""
    patterns: dict[str, int]
    """The accesses, by the `AccessPattern` that each was part of."""


@dataclass(slots=True)
class Counts:
    reads: int = 0
    writes: int = 0
    hits: int = 0
    misses: int = 0
    synchronizations: int = 0
    bytes_moved: int = 0
    prefetched_bytes: int = 0
    invalidations: int = 0
    conflicts: int = 0
    migrations: int = 0
    seconds: float = 0.0
    patterns: Counter[AccessPattern] = field(default_factory=Counter)

    def report(self, tracked: int, coherent: int) -> CoherenceStatistics:
        counts = {name: getattr(self, name) for name in self.__slots__}
        counts["patterns"] = {each.value: self.patterns[each] for each in AccessPattern}
        return CoherenceStatistics(tracked, coherent, tracked - coherent, **counts)
