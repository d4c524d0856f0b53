"""What a coherence manager counts."""

from collections import Counter
from dataclasses import dataclass, field

from peerlane._coherence.history import AccessPattern


@dataclass(frozen=True)
class CoherenceStatistics:
    """A coherence manager's counters, as its `statistics` method returns them."""

    tracked: int
    """The number of copies that are tracked now, including the sources of replicas."""
    coherent: int
    """The number of copies that are entirely up to date."""
    incoherent: int
    """The number of copies with bytes that are stale or in conflict."""
    reads: int
    """The number of reads that have been recorded."""
    writes: int
    """The number of writes that have been recorded."""
    hits: int
    """The number of reads that had nothing to fetch."""
    misses: int
    """The number of reads that had to fetch stale bytes."""
    synchronizations: int
    """The number of transfers that the manager has started."""
    bytes_moved: int
    """The bytes of the manager's transfers, without those that failed or were cancelled."""
    prefetched_bytes: int
    """The part of `bytes_moved` that was fetched ahead of a sequential or strided reader."""
    invalidations: int
    """The number of times that a write has made valid bytes of another copy stale."""
    conflicts: int
    """The number of writes that conflicted with a write to another copy."""
    migrations: int
    """The number of `"migrate"` actions that `optimize_placement` has taken."""
    seconds: float
    """The time spent inside the manager's calls, including waiting."""
    patterns: dict[str, int]
    """The number of accesses for each `AccessPattern`, by the pattern's string."""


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
