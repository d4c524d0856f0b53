"""Holds back memory that was dropped while other code's streams may still be using it.

Any stream may have used an exported array, so only an event behind the whole context tells when
it is free. Recording one invalidates the graph captures of all threads. So dropping an array only
lists it here, and the event waits for a call that needs the memory.
"""

import contextlib
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeAlias

from peerlane._arguments import KIB
from peerlane._devices.cuda.driver import DriverError
from peerlane._devices.polling import poll
from peerlane._runtime import process

Watch: TypeAlias = Callable[[], Callable[[], bool]]
"""Records that event, and returns a test of whether it has passed."""

BRIEFLY = 0.1  # seconds: long enough for streams that are all but idle
_LEAST_BYTES = 4 * KIB  # an entry counts as this much, so that a bound on bytes bounds their number
_POLL_SECONDS = 1e-3
_IDLE_SECONDS = 0.25


@dataclass(eq=False)
class _Batch:
    """The entries that wait for one event."""

    releases: list[Callable[[], object]] = field(default_factory=list)
    nbytes: int = 0
    has_passed: Callable[[], bool] | None = None


class Quarantine:
    """The dropped memory of one pool or queue. It takes no lock, since destructors add to it."""

    def __init__(self, watch: Watch, on_change: Callable[[], object] = int) -> None:
        """Makes one that calls `on_change` whenever `awaited` may have changed."""
        self.watch, self._on_change = watch, on_change
        self._newest = _Batch()
        self._batches: list[_Batch] = []

    @property
    def nbytes(self) -> int:
        return self._newest.nbytes + sum(batch.nbytes for batch in self._batches.copy())

    @property
    def unasked_bytes(self) -> int:
        """The bytes that stay here until the next `recall`, whatever the streams do."""
        return self._newest.nbytes

    def awaited(self) -> tuple[int, int]:
        """The entries and the bytes that wait for nothing but streams."""
        batches = [batch for batch in self._batches.copy() if batch.has_passed]
        return sum(len(each.releases) for each in batches), sum(each.nbytes for each in batches)

    def add(self, nbytes: int, release: Callable[[], object]) -> None:
        """Keeps `release` until no stream can touch the memory, and then calls it."""
        nbytes, batch = max(nbytes, _LEAST_BYTES), self._newest
        batch.nbytes += nbytes
        batch.releases.append(release)
        _occupied.add(self)

    def recall(self, seconds: float = 0) -> None:
        """Asks the context about all entries, and releases those that are free within `seconds`."""
        if self._newest.releases:
            fresh = _Batch()
            closed, self._newest = self._newest, fresh
            self._batches.append(closed)
        if unasked := [batch for batch in self._batches.copy() if not batch.has_passed]:
            has_passed = _ask(self.watch)
            for batch in unasked:
                batch.has_passed = has_passed
        poll(self.release_passed, seconds)
        if unasked:
            self._on_change()

    def recall_in_background(self, seconds: float = 0) -> None:
        """Like `recall`. A thread releases the rest, for those who wait in other processes."""
        try:
            self.recall(seconds)
        finally:
            if self._batches:
                _poller.attend(self)

    def release_passed(self) -> bool:
        """Returns whether nothing is left to wait for."""
        for batch in self._batches.copy():
            if batch.has_passed is None:
                break
            if not _has_passed(batch.has_passed):
                return False
            with contextlib.suppress(IndexError):  # another thread may be doing the same
                while True:
                    batch.releases.pop()()
            with contextlib.suppress(ValueError):
                self._batches.remove(batch)
            self._on_change()
        _occupied.discard(self)
        if self._batches or self._newest.releases:
            _occupied.add(self)
        return True


def recall_all(
    watch: Watch | None = None, seconds: float = 0, *, but: Quarantine | None = None
) -> None:
    """Recalls every quarantine of the process, or those with this `watch`."""
    deadline = time.monotonic() + seconds
    for quarantine in list(_occupied):
        if quarantine is not but and watch in (None, quarantine.watch):
            quarantine.recall_in_background(deadline - time.monotonic())


def _ask(watch: Watch) -> Callable[[], bool] | None:
    """Records the event and returns its test, or None if the context cannot be asked now."""
    try:
        return watch()
    except DriverError as error:
        return (lambda: True) if error.is_final else None


def _has_passed(test: Callable[[], bool]) -> bool:
    try:
        return test()
    except DriverError as error:
        return error.is_final


class _Poller:
    """A thread that only queries events, which no capture minds. It ends when it is idle."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._pending: set[Quarantine] = set()
        self._is_running = False

    def attend(self, quarantine: Quarantine) -> None:
        with self._changed:
            self._pending.add(quarantine)
            self._changed.notify()
            if not self._is_running:
                with contextlib.suppress(RuntimeError):  # the next call tries again
                    threading.Thread(target=self._run, name="peerlane-recall", daemon=True).start()
                    self._is_running = True

    def _run(self) -> None:
        while self._poll():
            time.sleep(_POLL_SECONDS)

    def _poll(self) -> bool:
        with self._changed:
            if not self._changed.wait_for(self._pending.__len__, _IDLE_SECONDS):
                self._is_running = False
                return False
            taken, self._pending = self._pending, set()
        left = [each for each in taken if not each.release_passed()]
        with self._changed:
            self._pending.update(left)
        return True


_occupied: set[Quarantine] = set()
_poller = _Poller()


def _start_afresh() -> None:
    global _poller
    _occupied.clear()
    _poller = _Poller()


process.on(process.InChild.MODULES, _start_afresh)
