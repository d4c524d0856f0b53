"""The thread that brings the engine's news to Python.

It runs callbacks, and drops the arrays of finished transfers that nobody waits for.
"""

import logging
import os
import threading
from collections.abc import Callable

from peerlane import _native
from peerlane._native import Job

_lock = threading.RLock()
_callbacks: dict[int, list[Callable[[], None]]] = {}


def watch(job: Job, seen: int, callback: Callable[[], None]) -> bool:
    """Calls `callback` once, by the job's next change. False if it has changed since `seen`."""
    with _lock:
        armed = job.watch(seen)
        if armed:
            _callbacks.setdefault(job.serial, []).append(callback)
        return armed


def unwatch(job: Job, callback: Callable[[], None]) -> None:
    with _lock:
        if callback in (callbacks := _callbacks.get(job.serial, [])):
            callbacks.remove(callback)


class Notifier(threading.Thread):
    def __init__(self) -> None:
        super().__init__(name="peerlane-notifier", daemon=True)
        self._turn = _native.next_listener()

    def run(self) -> None:
        listening = True
        while listening:
            listening = self._deliver()

    def dismiss(self) -> None:
        """The thread ends once it has delivered the news so far."""
        _native.next_listener()

    def _deliver(self) -> bool:
        jobs, listening = _native.wait_for_news(self._turn)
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


os.register_at_fork(after_in_child=_forget_parents_callbacks)
