"""Puts off a clean-up until streams have finished with its memory. Destructors may call it."""

import _thread
import contextlib
import os
import time
from collections import deque
from collections.abc import Callable

from peerlane._devices.cuda.driver import DriverError

Watch = Callable[[], Callable[[], bool]]

_RETRY_SECONDS = 0.5
_waiting: deque[tuple[Watch, Callable[[], object]]] = deque()
_worker = _thread.allocate_lock()  # held while there is one


def after_streams(watch: Watch, action: Callable[[], object]) -> None:
    """Calls `action` on a thread, once the test that `watch` gives says yes."""
    _waiting.append((watch, action))
    if _worker.acquire(blocking=False):
        try:
            _thread.start_new_thread(_work, ())  # `threading` would take locks
        except RuntimeError:  # the next call tries again
            _worker.release()


def poll(ready: Callable[[], bool], seconds: float = float("inf")) -> bool:
    """Waits for a GPU. Ctrl-C would not interrupt the driver's own waits."""
    start = time.monotonic()
    while not ready():
        waited = time.monotonic() - start
        if waited >= seconds:
            return False
        time.sleep(min(waited / 16, 1e-3))
    return True


def _work() -> None:
    while True:
        try:
            _finish([_waiting.popleft() for _ in range(len(_waiting))])
        finally:
            _worker.release()
        if not _waiting or not _worker.acquire(blocking=False):
            return


def _finish(batch: list[tuple[Watch, Callable[[], object]]]) -> None:
    for watch in {watch for watch, _ in batch}:
        while not _has_waited(watch):
            time.sleep(_RETRY_SECONDS)
    for _, action in batch:
        action()


def _has_waited(watch: Watch) -> bool:
    try:
        return poll(watch())
    except DriverError as error:
        return error.is_final


def _start_afresh() -> None:
    _waiting.clear()
    with contextlib.suppress(RuntimeError):
        _worker.release()


os.register_at_fork(after_in_child=_start_afresh)
