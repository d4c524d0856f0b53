"""`Group`: an array and its replicas. Everything here runs under the directory's lock."""

from __future__ import annotations

import contextlib
import functools
import logging
import math
import time
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from peerlane import _tracing
from peerlane._arrays.tensors import count_writes
from peerlane._coherence.addresses import as_bytes
from peerlane._coherence.copies import Copy, fences_of
from peerlane._coherence.history import History
from peerlane._coherence.journal import Change, Journal
from peerlane._coherence.options import Policy, SyncMode
from peerlane._coherence.ranges import Span, Spans, clip, length, subtract, union
from peerlane._coherence.statistics import Counts
from peerlane._coherence.validity import Validity
from peerlane._devices.callers import on_callers_streams
from peerlane._devices.device import Device
from peerlane._runtime.component import Component
from peerlane._runtime.waiting import Steps, block, suspend
from peerlane._topology.detector import P2PConnectionCapability
from peerlane._transfer.parts import Ranges
from peerlane._transfer.scheduler import P2PTransferScheduler, copy_ranges, rate_of
from peerlane._transfer.strategy import Priority
from peerlane._transfer.transfer import Transfer, job_of

_LEAST_PERIOD = 16  # accesses; fewer say too little about what has gone cold


class Move(NamedTuple):
    source: Copy
    target: Copy
    spans: Spans

    def ranges(self) -> Ranges:
        source, target, spans = self
        link = _described_link(source, target)
        return Ranges(
            as_bytes(source.view),
            as_bytes(target.view),
            [(start - source.span[0], start - target.span[0], end - start) for start, end in spans],
            "host_staged" if link and not link.direct else None,
        )


@dataclass(eq=False)
class Domain:
    """What one manager's groups have in common."""

    manager: weakref.ref[Component]
    """Its copies are kept in step even if it is dropped."""
    scheduler: P2PTransferScheduler
    policy: Policy
    log: logging.Logger
    counts: Counts = field(default_factory=Counts)
    groups: dict[Group, None] = field(default_factory=dict)
    _period_accesses: int = 0
    _period_is_over: bool = False

    def rate(self, source: Device, target: Device) -> float:
        return math.inf if source == target else rate_of(self.scheduler, source, target)

    @contextlib.contextmanager
    def timed(self) -> Iterator[None]:
        began = time.perf_counter()
        try:
            yield
        finally:
            self.counts.seconds += time.perf_counter() - began

    def run(self, wait: Steps[None], timeout: float | None = None) -> None:
        with self.timed():
            block(wait, timeout)

    @on_callers_streams
    async def arun(self, wait: Steps[None], timeout: float | None = None) -> None:
        with self.timed():
            await suspend(wait, timeout)

    def send(
        self, moves: list[Move], priority: Priority = Priority.NORMAL, after: Iterable[Change] = ()
    ) -> Transfer:
        """Starts `moves` as one transfer, which fails if a change that they count on does."""
        needed = list(after)
        for source, _, spans in moves:
            needed += source.group.journal.filling(source, spans)
        exposed = any(move.source.is_exposed for move in moves) or any(
            change.reads_exposed for change in needed
        )
        transfer = copy_ranges(
            self.scheduler,
            [move.ranges() for move in moves],
            priority,
            transfers_of(needed),
            fences_of(copy for move in moves for copy in (move.source, move.target)),
        )
        for source, target, spans in moves:
            fetch = functools.partial(Validity.fetch, source=source, target=target, spans=spans)
            change = Change(fetch, target, spans, transfer, source, reads_exposed=exposed)
            change.in_background = priority is Priority.BACKGROUND
            target.group.journal.append(change)
            self.counts.bytes_moved += length(spans)
            _trace("fetch", target, spans, source=source.device, transfer=job_of(transfer).serial)
        counters = [move.target.version_counter for move in moves]
        count_writes([counter for counter in counters if counter is not None])
        self.counts.synchronizations += bool(moves)
        return transfer

    def count_access(self) -> None:
        if self._period_is_over:
            self._period_accesses, self._period_is_over = 0, False
            for group in self.groups:
                group.history.usage.clear()
        self._period_accesses += 1

    def end_period(self) -> None:
        """The usage so far is forgotten at the next access, and stands until then."""
        self._period_is_over = self._period_accesses >= _LEAST_PERIOD


class Group:
    def __init__(self, domain: Domain, original: Copy) -> None:
        self.domain, self.journal, self.history = domain, Journal(), History()
        self.dtype = original.footprint.view.dtype
        self.home = original
        """The copy that takes the bytes of those that leave."""
        self.leaving: list[Copy] = []
        self.awaited: Transfer | None = None
        """The transfer at whose end the copies that are leaving get another look."""
        self.merging: dict[object, Span] = {}
        """The merges under way. A write to the bytes of one strikes it out."""
        original.is_original = True
        self.add(original)
        domain.groups[self] = None

    @property
    def state(self) -> Validity:
        return self.journal.expected

    @property
    def is_tracked(self) -> bool:
        return self in self.domain.groups

    @property
    def copies(self) -> list[Copy]:
        return [copy for copy in self.state.stale if not copy.departed]

    def add(self, copy: Copy) -> None:
        copy.group = self
        for state in self.journal.states:
            state.add(copy)

    def settle(self) -> None:
        """Catches up with the transfers that have ended. It comes before any look at `state`."""
        for change in self.journal.settle():
            if change.source is not None and change.spans:
                self.domain.counts.bytes_moved -= length(change.spans)
        for copy in [copy for copy in self.leaving if not self._is_needed(copy)]:
            self.leaving.remove(copy)
            for state in self.journal.states:
                state.remove(copy)
            copy.release()

    def note(self, device: Device, spans: Spans, *, reads: bool, writes: bool) -> None:
        counts = self.domain.counts
        counts.reads += reads
        counts.writes += writes
        self.domain.count_access()
        counts.patterns[self.history.note(device, spans, reads=reads, writes=writes)] += 1

    # Reading

    def plan(self, target: Copy, spans: Spans) -> list[Move]:
        """How `target` gets its stale bytes, each over the best link. Conflicts are left out."""
        state = self.state
        needed = state.conflicts.outside(state.stale[target].inside(spans))
        for being_written in target.open_writes:
            needed = subtract(needed, being_written)
        if not needed:
            return []
        if not target.is_writable:
            raise ValueError(
                f"the copy on {target.device} is read-only, and a replica of it has been written; "
                "read that replica, or track a writable array"
            )
        sources = [copy for copy in state.stale if copy is not target and clip(needed, copy.span)]
        if len(sources) > 1:
            sources.sort(
                key=lambda copy: (self._rate(copy, target), copy is self.home), reverse=True
            )
        moves = []
        for source in sources:
            if found := state.valid(source, needed):
                moves.append(Move(source, target, found))
                needed = subtract(needed, found)
        return moves

    def plan_for(self, targets: Iterable[Copy], spans: Spans) -> list[Move]:
        """Plans moves into copies that nobody is reading, and that may stay stale if they must."""
        return [move for copy in targets if copy.is_writable for move in self.plan(copy, spans)]

    def prefetch_ahead(self, copy: Copy) -> None:
        if copy.written_unannounced:
            return
        if moves := self.plan_for([copy], union(self.history.foresee(copy.device))):
            self.domain.send(moves, Priority.BACKGROUND)
            self.domain.counts.prefetched_bytes += sum(length(move.spans) for move in moves)

    def _rate(self, source: Copy, target: Copy) -> float:
        link = _described_link(source, target)
        return link.gb_per_s if link else self.domain.rate(source.device, target.device)

    # Writing

    def overwrite(self, writer: Copy, spans: Spans, transfer: Transfer | None = None) -> None:
        write = functools.partial(Validity.overwrite, writer=writer, spans=spans)
        self._invalidate(Change(write, writer, spans, transfer), writer)

    def record(self, writer: Copy, spans: Spans) -> None:
        if contested := self.state.contested(writer, spans):
            self.domain.counts.conflicts += 1
            _trace("conflict", writer, contested)
            self.merging = {key: at for key, at in self.merging.items() if not clip(contested, at)}
        write = functools.partial(Validity.record, writer=writer, spans=spans)
        self._invalidate(Change(write, writer, spans), writer)

    def _invalidate(self, change: Change, writer: Copy) -> None:
        if copies := self.journal.append(change):
            self.domain.counts.invalidations += copies
            _trace("invalidate", writer, change.spans or [], copies=copies)

    def followers(self, writer: Copy) -> list[Copy]:
        """The copies to which a write is pushed."""
        found = [copy for copy in self.state.stale if copy.sync is SyncMode.EAGER]
        while writer.sync is SyncMode.WRITE_THROUGH and writer.source is not None:
            writer = writer.source
            found.append(writer)
        return [copy for copy in dict.fromkeys(found) if not copy.departed]

    # Leaving

    def depart(self, copy: Copy) -> None:
        """Gives the roles of a copy that has been untracked to others."""
        self.leaving.append(copy)
        heirs = self._heirs()
        for heir in heirs:
            if heir.source is copy:
                heir.source, heir.capability = copy.source, None
        if self.home is copy and heirs:
            self.home = max(heirs, key=lambda heir: heir.span[1] - heir.span[0])

    def plan_rescue(self, copy: Copy) -> list[Move]:
        """The moves that give others the bytes that `copy` alone has."""
        alone, moves = self.state.only_in(copy), []
        for heir in self._heirs():
            for move in self.plan_for([heir], alone):
                moves.append(move)
                alone = subtract(alone, move.spans)
        return moves

    def _heirs(self) -> list[Copy]:
        return sorted(self.copies, key=lambda heir: (heir is not self.home, heir.placed))

    def _is_needed(self, copy: Copy) -> bool:
        if copy.open_writes or self.journal.mentions(copy):
            return True
        return any(
            clip(alone, heir.span)
            for alone in (state.only_in(copy) for state in self.journal.states)
            for heir in self.copies
        )


def transfers_of(changes: Iterable[Change]) -> list[Transfer]:
    return list({change.transfer: None for change in changes if change.transfer is not None})


def _trace(event: str, copy: Copy, spans: Spans, **details: object) -> None:
    if _tracing.active:
        _tracing.note("coherence", event, device=copy.device, bytes=length(spans), **details)


def _described_link(a: Copy, b: Copy) -> P2PConnectionCapability | None:
    return a.capability if a.source is b else b.capability if b.source is a else None
