"""Work that waits for several kinds of thing is written once, as a generator of those.

Streams, updates, pulls and calls to other hosts are. A thread `run`s it, and a task `arun`s it.
"""

from __future__ import annotations

import contextlib
import math
import threading
import time
import traceback
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from peerlane._native import Role
from peerlane._queues.attachment import Attachment
from peerlane._queues.handle import SWEEP_SECONDS, Wait
from peerlane._runtime import jobs as jobs
from peerlane._transfer.transfer import Transfer, cancelling

if TYPE_CHECKING:
    from concurrent.futures import Future

_Result = TypeVar("_Result")
_TURN_SECONDS = 1e-3
_HOLDERS = "peerlane._queues", "peerlane._versions", "peerlane._network"


@dataclass(slots=True)
class Sleep:
    """A step that ends when a queue's bell rings, or after `seconds`."""

    channel: Attachment
    role: Role
    ticket: int
    seconds: float

    def block(self) -> None:
        self.channel.sleep(self.role, self.ticket, self.seconds)

    async def suspend(self) -> None:
        from peerlane._queues import watcher  # too slow for `import peerlane`

        await watcher.until_rung(self.channel, self.role, self.ticket, self.seconds)


@dataclass(slots=True)
class _Pending:
    """A step that ends when the future is done, or at the deadline."""

    future: Future[Any]
    deadline: float

    def block(self) -> None:
        (bell := threading.Lock()).acquire()
        self.future.add_done_callback(lambda _: bell.release())
        while (left := self.deadline - time.monotonic()) > 0:
            if bell.acquire(timeout=min(left, SWEEP_SECONDS)):
                return

    async def suspend(self) -> None:
        import asyncio

        loop, bell = asyncio.get_running_loop(), asyncio.Event()

        def ring(_: object) -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(bell.set)

        self.future.add_done_callback(ring)
        left = self.deadline - time.monotonic()
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(bell.wait(), left if left < math.inf else None)


Step: TypeAlias = Transfer | Sleep | _Pending | jobs.Wait | float
"""A number is seconds to sleep, and 0 only gives other tasks a turn."""
Steps: TypeAlias = Generator[Step, None, _Result]


def waiting(role: Role, wait: Wait[_Result]) -> Steps[_Result]:
    """A queue's wait, as steps. It also looks again unwoken: no bell rings for a lease."""
    try:
        while True:
            channel, ticket, seconds = next(wait)
            yield Sleep(channel, role, ticket, min(seconds, SWEEP_SECONDS))
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]


def result_of(future: Future[_Result], awaited: str, deadline: float = math.inf) -> Steps[_Result]:
    """`deadline` is by `time.monotonic`. A wait that ends early, in any way, cancels the future."""
    try:
        if not future.done():
            yield _Pending(future, deadline)
        if not future.done():
            raise TimeoutError(f"timed out waiting for {awaited}")
        return future.result()
    finally:
        future.cancel()


def block(step: Step) -> None:
    if isinstance(step, Transfer):
        with cancelling([step]):
            step.result()
    elif isinstance(step, Sleep | _Pending):
        step.block()
    elif isinstance(step, Iterator):
        jobs.block(step)
    elif step:
        time.sleep(step)


async def suspend(step: Step) -> None:
    import asyncio  # too slow for `import peerlane`

    if isinstance(step, Transfer):
        await step
    elif isinstance(step, Sleep | _Pending):
        await step.suspend()
    elif isinstance(step, Iterator):
        await jobs.suspend(step)
    else:
        await asyncio.sleep(step)


def run(steps: Steps[_Result]) -> _Result:
    with _finishing(steps):
        try:
            while True:
                block(next(steps))
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]


async def arun(steps: Steps[_Result]) -> _Result:
    with _finishing(steps):
        try:
            while True:
                await suspend(next(steps))
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]


@contextlib.contextmanager
def _finishing(steps: Steps[Any]) -> Iterator[None]:
    """An error that is kept must not keep a snapshot or a claim, through its traceback."""
    try:
        yield
    except BaseException as error:
        steps.close()
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if frame.f_globals.get("__package__") in _HOLDERS:
                with contextlib.suppress(RuntimeError):  # it is still running
                    frame.clear()
        raise


class Turns:
    """Lets one thread or task at a time through, in their order, and blocks no event loop."""

    def __init__(self) -> None:
        self._line: list[object] = []

    def take(self, steps: Steps[_Result], deadline: float = math.inf) -> Steps[_Result]:
        try:  # joining and leaving are one native call each, which Ctrl-C cannot split
            self._line.append(steps)
            while self._line[0] is not steps:
                if time.monotonic() >= deadline:
                    raise TimeoutError("timed out waiting for another thread's or task's pull")
                yield _TURN_SECONDS
            return (yield from steps)
        finally:
            self._line.remove(steps)
