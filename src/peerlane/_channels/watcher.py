"""Sleeps until a channel is notified. One thread does so for all the asyncio tasks of a process."""

import contextlib
import threading
import time
from dataclasses import dataclass

from peerlane import _native
from peerlane._errors import refuse_green_threads, starting_threads
from peerlane._native import Channel, Role
from peerlane._runtime import process
from peerlane._runtime.waiting import Wake

SWEEP_SECONDS = 0.1
"""How often those who wait look for processes that have died."""

_CROWD = 8

_lock = threading.RLock()
_waiters: dict[tuple[Channel, Role], dict[Wake, int]] = {}  # each with its epoch, oldest first
_is_watching = False


@dataclass(slots=True)
class Notification:
    """The next change of a queue that concerns `role`, after `epoch` was taken."""

    channel: Channel
    role: Role
    epoch: int
    seconds: float

    def block(self, seconds: float) -> None:
        self.channel.sleep(self.role, self.epoch, min(seconds, SWEEP_SECONDS))

    def watch(self, wake: Wake) -> bool:
        global _is_watching
        with _lock:
            if not _is_watching:
                refuse_green_threads()
                with starting_threads():
                    threading.Thread(target=_watch, name="peerlane-queues", daemon=True).start()
                _is_watching = True
            _waiters.setdefault((self.channel, self.role), {})[wake] = self.epoch
        _native.notify_watcher()
        return True

    def unwatch(self, wake: Wake) -> None:
        with _lock:
            _waiters.get((self.channel, self.role), {}).pop(wake, None)


class ExclusiveNotification(Notification):
    """The same for one that will use up a message or a place. Of such threads, one is woken."""

    __slots__ = ()

    def block(self, seconds: float) -> None:
        # One that finds a death wakes the others, so in a crowd each may look less often.
        crowding = min(max(self.channel.exclusive_sleepers(self.role) / _CROWD, 1), 10)
        most = min(seconds, SWEEP_SECONDS * crowding)
        self.channel.sleep_exclusively(self.role, self.epoch, most)


def _watch() -> None:
    """Runs until no task has waited for a while. One that has been served tends to come back."""
    global _is_watching
    swept_at = time.monotonic()
    while True:
        epoch = _native.arm_watcher()
        awaited = _wake_notified()
        if not _native.sleep_on_all(awaited, epoch, SWEEP_SECONDS):
            with _lock:
                if not _waiters:
                    _is_watching = False
                    return
        if time.monotonic() >= swept_at + SWEEP_SECONDS:
            _sweep(awaited)
            swept_at = time.monotonic()


def _wake_notified() -> list[tuple[Channel, Role, int]]:
    """Returns what the others are still waiting for."""
    awaited = []
    with _lock:
        for (channel, role), waiters in list(_waiters.items()):
            for wake, epoch in list(waiters.items()):
                if channel.was_notified(role, epoch):
                    del waiters[wake]
                    wake()
            if waiters:
                awaited.append((channel, role, next(iter(waiters.values()))))
            else:
                del _waiters[channel, role]
    return awaited


def _sweep(awaited: list[tuple[Channel, Role, int]]) -> None:
    for channel, _, _ in awaited:
        with contextlib.suppress(OSError):  # it is tried again
            channel.sweep(False)  # which notifies if a member has gone


def _start_afresh() -> None:
    global _lock, _is_watching
    _lock, _is_watching = threading.RLock(), False
    _waiters.clear()


process.on(process.InChild.MODULES, _start_afresh)
