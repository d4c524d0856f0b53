"""The threads that all schedulers share: started on first use, stopped with the last scheduler."""

import contextlib
import threading
import weakref

from peerlane import _native
from peerlane._arrays.hazards import finish_transfers
from peerlane._devices.host import copy_threads
from peerlane._errors import refuse_green_threads, starting_threads
from peerlane._runtime import process
from peerlane._runtime.jobs import Notifier

_CALLBACK_SECONDS = 2  # a user's callback may wait for the very thread that waits for it

_lock = threading.RLock()
_users: "weakref.WeakSet[object]" = weakref.WeakSet()
_notifier: Notifier | None = None
_exiting = False


def acquire(user: object, *, with_gpus: bool) -> None:
    global _notifier
    refuse_green_threads()
    with _lock:
        with starting_threads():
            _native.start_workers(copy_threads())
            if with_gpus:
                _native.start_progress_thread()
            if _notifier is None and not _exiting:
                notifier = Notifier()
                notifier.start()
                _notifier = notifier
        _users.add(user)
        process.on(process.AtExit.TRANSFERS, finish_transfers)


def release(user: object) -> None:
    with _lock:
        _users.discard(user)
        if _users or _native.pending():
            return
        _native.stop_workers()
        notifier = _dismiss_notifier()
    # Outside the lock, which a callback may need.
    if notifier is not None and notifier is not threading.current_thread():
        notifier.join(_CALLBACK_SECONDS)


def _dismiss_notifier() -> Notifier | None:
    global _notifier
    notifier, _notifier = _notifier, None
    if notifier is not None:
        notifier.dismiss()
    return notifier


def _restart_in_child() -> None:
    global _lock, _notifier, _exiting
    _lock, _notifier, _exiting = threading.RLock(), None, False
    _users.clear()
    _native.restart_after_fork()


def _finish_at_exit() -> None:
    """Writes to files must land, and no thread may be inside a callback when Python ends it."""
    global _exiting
    with contextlib.suppress(KeyboardInterrupt):
        finish_transfers()
        with _lock:
            _exiting = True
            notifier = _dismiss_notifier()
        if notifier is not None:
            notifier.join(_CALLBACK_SECONDS)
        finish_transfers()  # those that the last callbacks have scheduled


process.on(process.BeforeFork.TRANSFERS, finish_transfers)
process.on(process.InChild.ENGINE, _restart_in_child)
process.on(process.AtExit.INTERPRETER, _finish_at_exit)
