"""Waits for the engine's jobs, and runs the thread that tells Python of their progress."""

import logging
import math
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from peerlane import _native
from peerlane._native import Job
from peerlane._runtime import process
from peerlane._runtime.waiting import SIGNAL_SECONDS, Steps, Wake

_HELPING_SECONDS = 1.0

_lock = threading.RLock()
_callbacks: dict[int, list[Wake]] = {}


@dataclass(slots=True)
class JobChange:
    """The next change of a job, after the count of changes that has been `seen`."""

    job: Job
    seen: int
    seconds: float = math.inf

    def block(self, seconds: float) -> None:
        # A thread that is short of time does not help with the copying, lest it overrun.
        self.job.wait(self.seen, min(seconds, SIGNAL_SECONDS), seconds > _HELPING_SECONDS)

    def watch(self, wake: Wake) -> bool:
        with _lock:
            if armed := self.job.watch(self.seen):
                _callbacks.setdefault(self.job.serial, []).append(wake)
            return armed

    def unwatch(self, wake: Wake) -> None:
        with _lock:
            if wake in (callbacks := _callbacks.get(self.job.serial, [])):
                callbacks.remove(wake)


def until(job: Job, ready: Callable[[], bool]) -> Steps[None]:
    while True:
        seen = job.changes  # read first, so that no change after `ready` is missed
        if ready():
            return
        yield JobChange(job, seen)


def until_done(jobs: Iterable[Job]) -> Steps[None]:
    # The newest tends to end last, so most of the others cost no sleep.
    for job in reversed(list(jobs)):
        yield from until(job, lambda: job.done)  # noqa: B023


def block_once(job: Job) -> None:
    """Does the first turn of waiting for a job's end, which is all that a short one needs."""
    seen = job.changes
    if not job.done:
        job.wait(seen, SIGNAL_SECONDS, True)


class Notifier(threading.Thread):
    """Runs callbacks, and drops the arrays of finished transfers that nobody waits for."""

    def __init__(self) -> None:
        super().__init__(name="peerlane-notifier", daemon=True)
        self._turn = _native.next_listener()

    def run(self) -> None:
        listening = True
        while listening:
            listening = self._deliver()

    def dismiss(self) -> None:
        """The thread ends once it has delivered the completions so far."""
        _native.next_listener()

    def _deliver(self) -> bool:
        jobs, listening = _native.wait_for_completions(self._turn)
        for job in jobs:
            with _lock:
                callbacks = _callbacks.pop(job.serial, [])
            for callback in callbacks:
                try:
                    callback()
                except BaseException:  # even SystemExit must not end this thread
                    logging.getLogger("peerlane.transfer").exception("a callback raised")
        return listening


def _forget_parents_callbacks() -> None:
    global _lock
    _lock = threading.RLock()
    _callbacks.clear()


process.on(process.InChild.MODULES, _forget_parents_callbacks)
