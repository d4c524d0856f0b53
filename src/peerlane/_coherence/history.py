"""What the recorded accesses say about who uses a group's bytes, and how."""

import enum
from dataclasses import dataclass, field

from peerlane._coherence.ranges import Span, Spans, length
from peerlane._devices.device import Device

_STEPS_AHEAD = 4


class AccessPattern(enum.StrEnum):
    """Names the patterns that a coherence manager recognizes in accesses to replicas.

    `CoherenceStatistics.patterns` counts them. If a device's `read` and `write` blocks are
    sequential or strided, its next four ranges are fetched in the background, unless its copy has
    ever been passed to `record_access`.
    """

    SEQUENTIAL = "sequential"
    """One device accesses adjacent ranges, one after the other."""
    STRIDED = "strided"
    """One device accesses ranges at equal distances."""
    RANDOM = "random"
    """The access fits none of the other patterns."""
    BROADCAST = "broadcast"
    """Several devices read the same range, with no write between."""
    REDUCTION = "reduction"
    """Several devices write the same range in turn."""


@dataclass(slots=True)
class Usage:
    """One device's traffic, in bytes."""

    hull: Span
    read: int = 0
    written: int = 0
    asked: int = 0
    """For which `replica` was called."""


@dataclass(slots=True)
class _Walk:
    """One device's latest accesses."""

    last: Span
    step: int = 0
    pattern: AccessPattern = AccessPattern.RANDOM

    def advance(self, span: Span) -> AccessPattern:
        if span != self.last:  # reading a range and then writing it is one step
            step = span[0] - self.last[0]
            if step != self.step and not (span[0] == self.last[1] and self.step == 0):
                self.pattern = AccessPattern.RANDOM
            elif span[0] == self.last[1]:
                self.pattern = AccessPattern.SEQUENTIAL
            elif step:
                self.pattern = AccessPattern.STRIDED
            self.step = span[1] - span[0] if span[0] == self.last[1] else step
            self.last = span
        return self.pattern


@dataclass(slots=True)
class _Crowd:
    """The devices that have used one range, with no other range between."""

    span: Span | None = None
    devices: set[Device] = field(default_factory=set)

    def join(self, device: Device, span: Span) -> bool:
        if span != self.span:
            self.span, self.devices = span, set()
        self.devices.add(device)
        return len(self.devices) > 1


class History:
    def __init__(self) -> None:
        self.usage: dict[Device, Usage] = {}
        self._walks: dict[Device, _Walk] = {}
        self._readers, self._writers = _Crowd(), _Crowd()

    def note(self, device: Device, spans: Spans, *, reads: bool, writes: bool) -> AccessPattern:
        hull, nbytes = (spans[0][0], spans[-1][1]), length(spans)
        usage = self._widen(device, hull)
        usage.read += nbytes * reads
        usage.written += nbytes * writes
        walk = self._walks.get(device) or self._walks.setdefault(device, _Walk(hull))
        pattern = walk.advance(hull)
        if writes:
            self._readers.span = None
            return AccessPattern.REDUCTION if self._writers.join(device, hull) else pattern
        return AccessPattern.BROADCAST if self._readers.join(device, hull) else pattern

    def note_request(self, device: Device, span: Span) -> None:
        self._widen(device, span).asked += span[1] - span[0]

    def foresee(self, device: Device) -> list[Span]:
        """The ranges that `device` will take next, if its walk is regular."""
        walk = self._walks[device]
        if walk.pattern is AccessPattern.RANDOM:
            return []
        shifts = (walk.step * ahead for ahead in range(1, _STEPS_AHEAD + 1))
        return [(walk.last[0] + shift, walk.last[1] + shift) for shift in shifts]

    def _widen(self, device: Device, span: Span) -> Usage:
        usage = self.usage.get(device) or self.usage.setdefault(device, Usage(span))
        usage.hull = min(usage.hull[0], span[0]), max(usage.hull[1], span[1])
        return usage
