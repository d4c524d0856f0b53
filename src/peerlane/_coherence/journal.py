"""Keeps validity true when a transfer that it has counted on fails.

A change takes effect in `expected` as soon as its transfer is scheduled, since the engine orders
whatever comes later behind it. It takes effect in a second, settled state once its transfer and all
earlier ones have ended. After a failure, `expected` is made again from that and the changes left.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from peerlane._coherence.copies import Copy
from peerlane._coherence.ranges import Spans, subtract
from peerlane._coherence.validity import Validity
from peerlane._native import Job
from peerlane._transfer.transfer import Transfer, job_of


@dataclass(eq=False, slots=True)
class Change:
    apply: Callable[[Validity], int | None]
    target: Copy | None = None
    spans: Spans | None = None
    """The bytes of `target` that it replaces."""
    transfer: Transfer | None = None
    source: Copy | None = None
    """Where the manager is fetching them from. None for a write."""
    reads_exposed: bool = False
    """Its bytes come, perhaps by way of other fetches, from memory that other code can write."""
    in_background: bool = False
    covers_fetch: bool = False
    """It was scheduled over a pending fetch, whose failure would be passed on to it."""


class Journal:
    def __init__(self) -> None:
        self.expected, self._settled = Validity(), Validity()
        self._changes: deque[Change] = deque()
        self.running: dict[Change, Job] = {}
        self._harmless: list[Job] = []
        """Returns the failed jobs whose bytes need no guarding once they have retired."""

    @property
    def states(self) -> tuple[Validity, Validity]:
        return self.expected, self._settled

    def append(self, change: Change) -> int:
        outcome = change.apply(self.expected)
        if change.transfer is not None and change.target and change.spans:
            covered = self.filling(change.target, change.spans)
            change.covers_fetch = bool(self._harmless) or any(
                each.source or each.covers_fetch for each in covered
            )
            self.running[change] = job_of(change.transfer)
        if self._changes or self.running:
            self._changes.append(change)
        else:
            change.apply(self._settled)
        return outcome or 0

    def settle(self) -> list[Change]:
        """Takes note of the transfers that have ended, and returns the changes that have failed."""
        if not (self._changes or self._harmless):
            return []
        ended = [change for change, job in self.running.items() if job.done]
        failed = [change for change in ended if self.running.pop(change).failure]
        for change in failed:
            self._take_back(change)
        for job in [job for job in self._harmless if job.retired]:
            self._harmless.remove(job)
            job.acknowledge()
        while self._changes and self._changes[0] not in self.running:
            self._changes.popleft().apply(self._settled)
        if failed:
            self.expected = self._settled.copy()
            for change in self._changes:
                change.apply(self.expected)
        return failed

    def filling(self, copy: Copy, spans: Spans) -> list[Change]:
        """The running changes that have to succeed for these bytes to be what is expected."""
        if not any(change.target is copy for change in self.running):
            return []
        found = []
        for change in reversed(self._changes):
            if change.target is copy and change.spans:
                rest = subtract(spans, change.spans)
                if rest != spans and change in self.running:
                    found.append(change)
                if not (spans := rest):
                    break
        return found

    def mentions(self, copy: Copy) -> bool:
        return any(copy in (change.source, change.target) for change in self._changes)

    def _take_back(self, change: Change) -> None:
        transfer, target, spans = change.transfer, change.target, change.spans
        assert transfer is not None
        assert target is not None
        assert spans is not None
        job = job_of(transfer)
        change.apply = lambda state: None
        if change.source is not None:  # its target is stale again, which is guard enough
            self._harmless.append(job)
            return
        change.spans = None
        was_in_time = transfer.cancelled() and not job.moved
        if was_in_time and change.covers_fetch:
            self._harmless.append(job)
        elif job.poisoned or not was_in_time:
            change.apply = lambda state: state.spoil(target, spans)
