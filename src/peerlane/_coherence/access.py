"""Reads and writes of tracked bytes: the user's own, and those of any scheduler's transfers."""

import contextlib
import time
from collections.abc import Callable, Iterable
from typing import TypeAlias

from peerlane._arrays import views
from peerlane._arrays.hazards import explain, until_unclaimed
from peerlane._arrays.tracking import Elements, Flow, Start
from peerlane._coherence import conflicts, directory
from peerlane._coherence.copies import Copy, CopyRange, fences_of
from peerlane._coherence.directory import lock, push, until_ended
from peerlane._coherence.group import Domain, Move, transfers_of
from peerlane._coherence.journal import Change
from peerlane._coherence.options import ConflictPolicy, Policy
from peerlane._coherence.ranges import Spans, union
from peerlane._errors import PeerlaneError, TransferError
from peerlane._native import View
from peerlane._runtime.jobs import until_done
from peerlane._runtime.waiting import Steps, block
from peerlane._transfer.strategy import Priority
from peerlane._transfer.transfer import Transfer, job_of

_ATTEMPTS = 4

Finder: TypeAlias = Callable[[], list[CopyRange]]
"""Called under the lock, and again after each wait."""


def until_agreed(
    find: Finder, then: Callable[[list[CopyRange]], None], policy: Policy | None
) -> Steps[None]:
    """Ends the conflicts in some ranges, and calls `then` before another can arise."""
    while True:
        with lock:
            copy_ranges = find()
            if not (merges := conflicts.resolve(copy_ranges, policy)):
                return then(copy_ranges)
        for merge in merges:
            yield from merge


def until_current(
    find: Finder, start: Callable[[list[CopyRange]], list[Change]], policy: Policy | None = None
) -> Steps[None]:
    """Waits for the changes that `start` names. If one fails, it is taken back for another try."""
    changes: list[Change] = []

    def begin(copy_ranges: list[CopyRange]) -> None:
        changes[:] = start(copy_ranges)

    for _ in range(_ATTEMPTS):
        yield from until_agreed(find, begin, policy)
        transfers = transfers_of(changes)
        yield from until_done(job_of(each) for each in transfers)
        if not (failed := [job_of(each) for each in transfers if not job_of(each).settle()]):
            return
    raise TransferError(f"a copy cannot be brought up to date: {explain(failed[-1])}")


def until_landed(find: Finder, view: View, *, readers: bool) -> Steps[None]:
    """Waits for the transfers that coherence does not count on, as those from before `track`."""
    try:
        yield from until_unclaimed(view, readers=readers)
    except TransferError:
        with lock:
            find()  # which clears the failures that have left the bytes as they were
        yield from until_unclaimed(view, readers=readers)


def fetch(copy_ranges: list[CopyRange], *, counted: bool = True) -> list[Change]:
    """Starts to bring ranges up to date, and returns the changes that they then depend on."""
    moves: dict[Domain, list[Move]] = {}
    for copy, spans in copy_ranges:
        planned = copy.group.plan(copy, spans)
        if planned:
            moves.setdefault(copy.group.domain, []).extend(planned)
        if counted:
            copy.group.domain.counts.misses += bool(planned)
            copy.group.domain.counts.hits += not planned
    for domain, each in moves.items():
        domain.send(each)
    return [
        change for copy, spans in copy_ranges for change in copy.group.journal.filling(copy, spans)
    ]


def hasten(changes: list[Change]) -> list[Change]:
    """A reader that has caught up with a prefetch lends it an ordinary priority."""
    for change in changes:
        if change.in_background and change.target is not None:
            change.in_background = False
            change.target.group.domain.send([], Priority.NORMAL, [change])
    return changes


def until_read(find: Finder, region: Elements) -> Steps[None]:
    """Brings a range up to date, for a user who records reads before and writes after them."""
    noted: list[CopyRange] = []

    def start(copy_ranges: list[CopyRange]) -> list[Change]:
        changes = hasten(fetch(copy_ranges, counted=not noted))
        for copy, spans in () if noted else copy_ranges:
            copy.written_unannounced = True
            copy.expect_streams()
            copy.group.note(copy.device, spans, reads=True, writes=False)
        noted.extend(copy_ranges)
        return changes

    yield from until_current(find, start)
    view, offset, size = region
    if view.contiguous:
        view = views.dense(view, view.dtype, (size,), offset * view.dtype.itemsize)
    yield from until_landed(find, view, readers=False)


def until_written(find: Finder, *, reads: bool) -> Steps[None]:
    with lock:
        copy_ranges = find()
        for copy, spans in copy_ranges:
            copy.written_unannounced = True
            copy.note_streams()
            copy.group.record(copy, spans)
            copy.group.note(copy.device, spans, reads=reads, writes=True)
    yield from until_pushed(copy_ranges)


def until_pushed(copy_ranges: list[CopyRange]) -> Steps[None]:
    """Sends a write on to its followers. A conflict that has to be raised waits for a reader."""
    with lock:
        copy_ranges = [
            copy_range for copy_range in copy_ranges if copy_range[0].group.followers(copy_range[0])
        ]
    if not copy_ranges:
        return
    started: list[Transfer] = []
    domain = copy_ranges[0][0].group.domain

    def find() -> list[CopyRange]:
        tracked = [(copy, spans) for copy, spans in copy_ranges if not copy.departed]
        for copy, _ in tracked:
            copy.group.settle()
        return tracked

    if domain.policy is ConflictPolicy.RAISE:
        with lock:
            started += _push_writes(find())
    else:
        yield from until_agreed(find, lambda found: started.extend(_push_writes(found)), None)
    yield from until_ended(started)


def _push_writes(copy_ranges: list[CopyRange]) -> list[Transfer]:
    started = []
    for copy, spans in copy_ranges:
        started += push(copy.group.plan_for(copy.group.followers(copy), spans))
    return started


class TransferObserver:
    """Counts a transfer as a read by its target's device, and as a write by its source's."""

    concerns = staticmethod(directory.is_near)
    collect = staticmethod(directory.collect)

    def submit(self, flows: Iterable[Flow], start: Start) -> Transfer:
        began = time.perf_counter()
        tracked = [flow for flow in flows if any(self.concerns(end.view) for end in flow)]
        if not tracked:
            return start([], [])
        observed = _ObservedTransfer(tracked, start)
        block(until_agreed(observed.find_reads, observed.start, None))
        # The caller knows to leave the transfer's own arrays alone, but not the other copies.
        block(until_ended(observed.fetches_from_exposed))
        for domain in {copy.group.domain for copy, _ in observed.copy_ranges}:
            domain.counts.seconds += time.perf_counter() - began
        return observed.transfer


class _ObservedTransfer:
    transfer: Transfer

    def __init__(self, flows: list[Flow], start: Start) -> None:
        self._flows, self._start = flows, start

    def find_reads(self) -> list[CopyRange]:
        self._reads = [
            (copy_range, target.view.device)
            for source, target in self._flows
            for copy_range in directory.locate(source)
        ]
        return joined(copy_range for copy_range, _ in self._reads)

    def start(self, reads: list[CopyRange]) -> None:
        needed = fetch(reads)
        self.fetches_from_exposed = transfers_of(each for each in needed if each.reads_exposed)
        writes = [
            (copy_range, source.view.device)
            for source, target in self._flows
            for copy_range in directory.locate(target)
        ]
        self.copy_ranges = reads + [copy_range for copy_range, _ in writes]
        self.transfer = self._start(transfers_of(needed), fences_of(c for c, _ in self.copy_ranges))
        for (copy, spans), device in writes:
            copy.group.overwrite(copy, spans, self.transfer)
            copy.group.note(device, spans, reads=False, writes=True)
        for (copy, spans), device in self._reads:
            copy.group.note(device, spans, reads=True, writes=False)
        # The transfer is under way, so its caller must get it. A follower fetches when it is read.
        with contextlib.suppress(PeerlaneError, ValueError):
            _push_writes([copy_range for copy_range, _ in writes])


def joined(copy_ranges: Iterable[CopyRange]) -> list[CopyRange]:
    """One range for each copy."""
    spans_of: dict[Copy, Spans] = {}
    for copy, spans in copy_ranges:
        spans_of.setdefault(copy, []).extend(spans)
    return [(copy, union(spans)) for copy, spans in spans_of.items()]


observer = TransferObserver()
