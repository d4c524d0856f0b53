"""Brings a queue's bell to asyncio. A thread sleeps on it, for as long as any task waits."""

import asyncio
import contextlib
import math
import os
import threading

from peerlane._errors import starting_threads
from peerlane._native import Channel, Role

_SWEEP_SECONDS = 0.1
_LINGER_SECONDS = 0.05  # a task that has just been served tends to come back

_Key = tuple[Channel, Role]
_Waiters = dict["asyncio.Future[None]", int]  # each with its ticket, oldest first

_changed = threading.Condition()
_waiters: dict[_Key, _Waiters] = {}


async def until_rung(channel: Channel, role: Role, ticket: int, seconds: float) -> None:
    loop = asyncio.get_running_loop()
    rung = loop.create_future()
    with _changed:
        if (channel, role) not in _waiters:
            with starting_threads():
                threading.Thread(
                    target=_watch, args=[channel, role], name="peerlane-queue", daemon=True
                ).start()
        waiters = _waiters.setdefault((channel, role), {})
        waiters[rung] = ticket
        _changed.notify_all()
    timer = loop.call_later(seconds, _wake, rung) if seconds < math.inf else None
    try:
        if not channel.has_rung(role, ticket):  # the thread may be asleep on a later ticket
            await rung
    finally:
        with _changed:
            waiters.pop(rung, None)
        if timer:
            timer.cancel()


def _watch(channel: Channel, role: Role) -> None:
    while True:
        with _changed:
            waiters = _waiters[channel, role]
            for rung, ticket in list(waiters.items()):
                if channel.has_rung(role, ticket):
                    del waiters[rung]
                    with contextlib.suppress(RuntimeError):  # the loop has closed
                        rung.get_loop().call_soon_threadsafe(_wake, rung)
            if not _changed.wait_for(waiters.__len__, _LINGER_SECONDS):
                del _waiters[channel, role]
                return
            ticket = next(iter(waiters.values()))
        if not channel.sleep(role, ticket, _SWEEP_SECONDS):
            with contextlib.suppress(OSError):  # it is tried again
                channel.sweep(False)  # which rings if a member has gone


def _wake(rung: "asyncio.Future[None]") -> None:
    if not rung.done():
        rung.set_result(None)


def _start_afresh() -> None:
    global _changed
    _changed = threading.Condition()
    _waiters.clear()


os.register_at_fork(after_in_child=_start_afresh)
