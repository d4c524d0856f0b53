"""Reads and writes of tracked bytes: the user's own, and those of any scheduler's transfers."""

import contextlib
import time
from collections.abc import Callable, Iterable
from typing import TypeAlias

from peerlane._arrays import views
from peerlane._arrays.hazards import explain, until_unclaimed
from peerlane._arrays.tracking import Elements, Flow, Start
from peerlane._coherence import conflicts, directory
from peerlane._coherence.copies import Copy, Piece, fences_of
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

Finder: TypeAlias = Callable[[], list[Piece]]
"""Called under the lock, and again after each wait."""


def until_agreed(
    find: Finder, then: Callable[[list[Piece]], None], policy: Policy | None
) -> Steps[None]:
    """Ends the conflicts in some pieces, and calls `then` before another can arise."""
    while True:
        with lock:
            pieces = find()
            if not (merges := conflicts.resolve(pieces, policy)):
                return then(pieces)
        for merge in merges:
            yield from merge


def until_current(
    find: Finder, start: Callable[[list[Piece]], list[Change]], policy: Policy | None = None
) -> Steps[None]:
    """Waits for the changes that `start` names. If one fails, it is taken back for another try."""
    changes: list[Change] = []

    def begin(pieces: list[Piece]) -> None:
        changes[:] = start(pieces)

    for _ in range(_ATTEMPTS):
        yield from until_agreed(find, begin, policy)
        transfers = transfers_of(changes)
        yield from until_done(job_of(each) for each in transfers)
        if not (failed := [job_of(each) for each in transfers if not job_of(each).settle()]):
            return
    raise TransferError(f"a copy cannot be brought up to date: {explain(failed[-1])}")


def until_landed(find: Finder, view: View, *, readers: bool) -> Steps[None]:
    """For the transfers that coherence does not count on, such as those from before `track`."""
    try:
        yield from until_unclaimed(view, readers=readers)
    except TransferError:
        with lock:
            find()  # which clears the failures that have left the bytes as they were
        yield from until_unclaimed(view, readers=readers)


def fetch(pieces: list[Piece], *, counted: bool = True) -> list[Change]:
    """Starts to bring pieces up to date, and returns the changes that they then depend on."""
    moves: dict[Domain, list[Move]] = {}
    for copy, spans in pieces:
        planned = copy.group.plan(copy, spans)
        if planned:
            moves.setdefault(copy.group.domain, []).extend(planned)
        if counted:
            copy.group.domain.counts.misses += bool(planned)
            copy.group.domain.counts.hits += not planned
    for domain, each in moves.items():
        domain.send(each)
    return [change for copy, spans in pieces for change in copy.group.journal.filling(copy, spans)]


def hasten(changes: list[Change]) -> list[Change]:
    """A reader that has caught up with a prefetch lends it an ordinary priority."""
    for change in changes:
        if change.in_background and change.target is not None:
            change.in_background = False
            change.target.group.domain.send([], Priority.NORMAL, [change])
    return changes


def until_read(find: Finder, region: Elements) -> Steps[None]:
    """For a user who says so before reading, and after writing."""
    noted: list[Piece] = []

    def start(pieces: list[Piece]) -> list[Change]:
        changes = hasten(fetch(pieces, counted=not noted))
        for copy, spans in () if noted else pieces:
            copy.written_unannounced = True
            copy.expect_streams()
            copy.group.note(copy.device, spans, reads=True, writes=False)
        noted.extend(pieces)
        return changes

    yield from until_current(find, start)
    view, offset, size = region
    if view.contiguous:
        view = views.dense(view, view.dtype, (size,), offset * view.dtype.itemsize)
    yield from until_landed(find, view, readers=False)


def until_written(find: Finder, *, reads: bool) -> Steps[None]:
    with lock:
        pieces = find()
        for copy, spans in pieces:
            copy.written_unannounced = True
            copy.note_streams()
            copy.group.record(copy, spans)
            copy.group.note(copy.device, spans, reads=reads, writes=True)
    yield from until_pushed(pieces)


def until_pushed(pieces: list[Piece]) -> Steps[None]:
    """Sends a write on to its followers. A conflict that has to be raised waits for a reader."""
    with lock:
        pieces = [piece for piece in pieces if piece[0].group.followers(piece[0])]
    if not pieces:
        return
    started: list[Transfer] = []
    domain = pieces[0][0].group.domain

    def find() -> list[Piece]:
        tracked = [(copy, spans) for copy, spans in pieces if not copy.departed]
        for copy, _ in tracked:
            copy.group.settle()
        return tracked

    if domain.policy is ConflictPolicy.RAISE:
        with lock:
            started += _push_writes(find())
    else:
        yield from until_agreed(find, lambda found: started.extend(_push_writes(found)), None)
    yield from until_ended(started)


def _push_writes(pieces: list[Piece]) -> list[Transfer]:
    started = []
    for copy, spans in pieces:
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
        for domain in {copy.group.domain for copy, _ in observed.pieces}:
            domain.counts.seconds += time.perf_counter() - began
        return observed.transfer


class _ObservedTransfer:
    transfer: Transfer

    def __init__(self, flows: list[Flow], start: Start) -> None:
        self._flows, self._start = flows, start

    def find_reads(self) -> list[Piece]:
        self._reads = [
            (piece, target.view.device)
            for source, target in self._flows
            for piece in directory.locate(source)
        ]
        return joined(piece for piece, _ in self._reads)

    def start(self, reads: list[Piece]) -> None:
        needed = fetch(reads)
        self.fetches_from_exposed = transfers_of(each for each in needed if each.reads_exposed)
        writes = [
            (piece, source.view.device)
            for source, target in self._flows
            for piece in directory.locate(target)
        ]
        self.pieces = reads + [piece for piece, _ in writes]
        self.transfer = self._start(transfers_of(needed), fences_of(c for c, _ in self.pieces))
        for (copy, spans), device in writes:
            copy.group.overwrite(copy, spans, self.transfer)
            copy.group.note(device, spans, reads=False, writes=True)
        for (copy, spans), device in self._reads:
            copy.group.note(device, spans, reads=True, writes=False)
        # The transfer is under way, so its caller must get it. A follower fetches when it is read.
        with contextlib.suppress(PeerlaneError, ValueError):
            _push_writes([piece for piece, _ in writes])


def joined(pieces: Iterable[Piece]) -> list[Piece]:
    """One piece for each copy."""
    spans_of: dict[Copy, Spans] = {}
    for copy, spans in pieces:
        spans_of.setdefault(copy, []).extend(spans)
    return [(copy, union(spans)) for copy, spans in spans_of.items()]


observer = TransferObserver()
