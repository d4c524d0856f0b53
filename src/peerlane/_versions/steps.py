"""Updates and pulls are written once, as generators of what they wait for."""

from __future__ import annotations

import contextlib
import math
import threading
import time
import traceback
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from peerlane._memory import waiting as jobs
from peerlane._queues import lane
from peerlane._queues.handle import SWEEP_SECONDS
from peerlane._transfer.transfer import Transfer, cancelling

if TYPE_CHECKING:
    from concurrent.futures import Future

_Result = TypeVar("_Result")
_TURN_SECONDS = 1e-3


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


Steps: TypeAlias = Generator[lane.Step | jobs.Wait | _Pending | float, None, _Result]
"""A number is seconds to sleep, and 0 only gives other tasks a turn."""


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


def run(steps: Steps[_Result]) -> _Result:
    with _finishing(steps):
        try:
            while True:
                if isinstance(step := next(steps), Iterator):
                    jobs.block(step)
                elif isinstance(step, _Pending):
                    step.block()
                elif isinstance(step, lane.Step):
                    with cancelling([step] if isinstance(step, Transfer) else []):
                        lane.block(step)
                elif step:
                    time.sleep(step)
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]


async def arun(steps: Steps[_Result]) -> _Result:
    import asyncio  # too slow for `import peerlane`

    with _finishing(steps):
        try:
            while True:
                if isinstance(step := next(steps), Iterator):
                    await jobs.suspend(step)
                elif isinstance(step, _Pending):
                    await step.suspend()
                elif isinstance(step, lane.Step):
                    await lane.suspend(step)
                else:
                    await asyncio.sleep(step)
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
            if frame.f_globals.get("__package__") in (__package__, "peerlane._network"):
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
