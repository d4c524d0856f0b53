"""Updates and pulls are written once, as generators of what they wait for."""

import contextlib
import threading
from collections.abc import Generator, Iterator
from typing import TypeAlias, TypeVar

from peerlane._memory import waiting as jobs
from peerlane._native import Role
from peerlane._queues import lane
from peerlane._queues.attachment import Attachment
from peerlane._queues.handle import SWEEP_SECONDS, Wait
from peerlane._transfer.transfer import Transfer, cancelling

_Result = TypeVar("_Result")
Steps: TypeAlias = Generator[lane.Step | jobs.Wait | None, None, _Result]
"""None gives other tasks a turn."""


def run(steps: Steps[_Result]) -> _Result:
    with contextlib.closing(steps):
        try:
            while True:
                if isinstance(step := next(steps), Iterator):
                    jobs.block(step)
                elif step is not None:
                    with cancelling([step] if isinstance(step, Transfer) else []):
                        lane.block(step)
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]


async def arun(steps: Steps[_Result]) -> _Result:
    import asyncio  # too slow for `import peerlane`

    with contextlib.closing(steps):
        try:
            while True:
                if isinstance(step := next(steps), Iterator):
                    await jobs.suspend(step)
                else:
                    await (asyncio.sleep(0) if step is None else lane.suspend(step))
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]


def waiting(role: Role, wait: Wait[_Result]) -> Steps[_Result]:
    try:
        while True:
            channel, ticket, seconds = next(wait)
            yield lane.Sleep(channel, role, ticket, min(seconds, SWEEP_SECONDS))
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]


class Turns:
    """Lets one thread or task at a time through, and blocks no event loop."""

    def __init__(self) -> None:
        self._lock = threading.Lock()

    def take(self, channel: Attachment, steps: Steps[_Result]) -> Steps[_Result]:
        while not self._lock.acquire(blocking=False):
            yield lane.Sleep(channel, Role.SENDS, channel.arm(Role.SENDS), 1e-3)
        try:
            return (yield from steps)
        finally:
            self._lock.release()
