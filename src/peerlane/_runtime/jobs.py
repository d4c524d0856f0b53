"""Waiting for native jobs, from threads and from asyncio.

A wait is written once, as a generator that yields a job and its change count whenever it cannot go
on. `block` runs it in a thread, and `suspend` in a task.
"""

import contextlib
import math
import numbers
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias

from peerlane._native import Job
from peerlane._runtime import notifier

Wait: TypeAlias = Iterator[tuple[Job, int]]

# A signal normally ends a sleep at once. This bounds the delay when it lands on another thread,
# or just before the sleep.
_SIGNAL_SECONDS = 0.1
_HELPING_SECONDS = 1.0


def until(job: Job, ready: Callable[[], bool]) -> Wait:
    while True:
        seen = job.changes  # read first, so that no change after `ready` is missed
        if ready():
            return
        yield job, seen


def until_done(jobs: Iterable[Job]) -> Wait:
    # The newest tends to end last, so most of the others cost no sleep.
    for job in reversed(list(jobs)):
        yield from until(job, lambda: job.done)  # noqa: B023


def block(wait: Wait, timeout: float | None = None) -> None:
    deadline = _deadline(timeout)
    for job, seen in wait:
        seconds = _time_left(deadline, timeout)
        # A thread that is short of time does not help with the copying, lest it overrun.
        job.wait(seen, min(seconds, _SIGNAL_SECONDS), seconds > _HELPING_SECONDS)


def block_once(job: Job) -> None:
    """The first turn of waiting for a job's end, which is all that a short one needs."""
    seen = job.changes
    if not job.done:
        job.wait(seen, _SIGNAL_SECONDS, True)


async def suspend(wait: Wait, timeout: float | None = None) -> None:
    import asyncio  # too slow for `import peerlane`

    deadline = _deadline(timeout)
    loop, changed = asyncio.get_running_loop(), asyncio.Event()

    def wake() -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(changed.set)

    for job, seen in wait:
        seconds = _time_left(deadline, timeout)
        changed.clear()
        if not notifier.watch(job, seen, wake):
            continue
        timer = loop.call_later(seconds, changed.set) if seconds < math.inf else None
        try:
            await changed.wait()
        finally:
            notifier.unwatch(job, wake)
            if timer:
                timer.cancel()


def _deadline(timeout: float | None) -> float:
    if timeout is None:
        return math.inf
    if not isinstance(timeout, numbers.Real):
        raise TypeError(f"timeout must be a number of seconds or None, not {timeout!r}")
    if math.isnan(timeout):
        raise ValueError("timeout must be a number of seconds or None, not nan")
    return time.monotonic() + timeout


def _time_left(deadline: float, timeout: float | None) -> float:
    seconds = deadline - time.monotonic()
    if seconds <= 0:
        raise TimeoutError(f"a transfer is still pending after {timeout} s; it carries on")
    return seconds
