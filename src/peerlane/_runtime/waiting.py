"""The one way to wait, for threads and for asyncio.

Work that may have to wait is written once, as a generator of `Steps`. Whenever it cannot go on, it
yields a `Waitable`, and looks again when it is resumed. `block` runs it in a thread, and `suspend`
in a task. Ctrl-C, cancellation and timeouts are raised inside it, at the `yield`.
"""

from __future__ import annotations

import contextlib
import functools
import math
import numbers
import threading
import time
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypeVar, cast

if TYPE_CHECKING:
    import asyncio
    from concurrent.futures import Future

_Result = TypeVar("_Result")

# A signal normally ends a sleep at once. This bounds the delay when it lands on another thread,
# or just before the sleep.
SIGNAL_SECONDS = 0.1
_TURN_SECONDS = 1e-3

Wake: TypeAlias = Callable[[], None]


class Waitable(Protocol):
    """A change that some work is waiting for. A wait for it may end early."""

    seconds: float
    """The longest that the work can wait before it has to look again."""

    def block(self, seconds: float) -> None:
        """Sleeps until the change, for up to `seconds`."""

    def watch(self, wake: Wake) -> bool:
        """Has any thread call `wake` at the change. Returns False if that has come already."""

    def unwatch(self, wake: Wake) -> None:
        """Undoes `watch`."""


Steps: TypeAlias = Generator[Waitable, None, _Result]


def block(steps: Steps[_Result], timeout: float | None = None) -> _Result:
    """Runs `steps` in this thread. `timeout` is for waits on transfers, which have no other."""
    deadline = math.inf if timeout is None else deadline_after(timeout)
    try:
        awaited = next(steps)
        while True:
            try:
                awaited.block(min(awaited.seconds, _time_left(deadline, timeout)))
            except BaseException as error:
                deadline, awaited = math.inf, steps.throw(error)
            else:
                awaited = next(steps)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
    except BaseException as error:
        awaited = _NOTHING  # it may hold the error, whose traceback holds this frame
        _abandon(steps, error)
        raise


async def suspend(steps: Steps[_Result], timeout: float | None = None) -> _Result:
    """Runs `steps` in this task, as `block` does in a thread."""
    deadline = deadline_after(timeout)
    try:
        awaited = next(steps)
        while True:
            try:
                await _until_woken(awaited, min(awaited.seconds, _time_left(deadline, timeout)))
            except GeneratorExit:  # the task is being destroyed, and cannot wait again
                raise
            except BaseException as error:
                deadline, awaited = math.inf, steps.throw(error)
            else:
                awaited = next(steps)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
    except BaseException as error:
        awaited = _NOTHING  # it may hold the error, whose traceback holds this frame
        _abandon(steps, error)
        raise


def deadline_after(timeout: Any) -> float:
    """Returns the `time.monotonic` at which a timeout ends. One of None never does."""
    if timeout is None:
        return math.inf
    if not isinstance(timeout, numbers.Real):
        raise TypeError(f"timeout must be a number of seconds or None, not {timeout!r}")
    if math.isnan(timeout):
        raise ValueError("timeout must be a number of seconds or None, not nan")
    return time.monotonic() + float(timeout)


def deadline_of(block: object, timeout: Any) -> float:
    """Returns the deadline of a call such as `queue.Queue.get`: 0 if it must not wait."""
    if not block:
        return 0.0
    if isinstance(timeout, numbers.Real) and not float(timeout) > 0:
        if timeout == 0:
            return 0.0
        raise ValueError(f"timeout must be a number of seconds from 0 up, not {timeout}")
    return deadline_after(timeout)


def seconds_until(deadline: float) -> float | None:
    """Returns a deadline as a timeout again, for another call or for another host's clock."""
    return None if deadline == math.inf else max(0.0, deadline - time.monotonic())


@dataclass(slots=True)
class Pause:
    """A wait for nothing but time. One of 0 seconds gives other tasks a turn."""

    seconds: float

    def block(self, seconds: float) -> None:
        if seconds:
            time.sleep(seconds)

    def watch(self, wake: Wake) -> bool:
        return True

    def unwatch(self, wake: Wake) -> None:
        pass


_NOTHING = Pause(0)


def once(awaited: Waitable) -> Steps[None]:
    """Makes one wait, which may end early."""
    yield awaited


def result_of(future: Future[_Result], awaited: str, deadline: float = math.inf) -> Steps[_Result]:
    """Waits for a future. A wait that ends early, in any way, cancels it."""
    try:
        if not future.done():
            yield _FutureDone(future, deadline - time.monotonic())
        if not future.done():
            raise TimeoutError(f"timed out waiting for {awaited}")
        return future.result()
    finally:
        future.cancel()


def calling(function: Callable[..., _Result], *arguments: object) -> Steps[_Result]:
    """Makes a call that blocks. For a task, a thread of its own makes it."""
    call = _Call(functools.partial(function, *arguments))
    yield call
    return cast(_Result, call.outcome.result())


async def in_a_thread(function: Callable[..., _Result], *arguments: object) -> _Result:
    """Awaits a call that blocks. Unlike asyncio's executor, it works while the process exits."""
    return await suspend(calling(function, *arguments))


class Event:
    """Happens once, and wakes the threads and tasks that wait for it."""

    def __init__(self) -> None:
        self._flag, self._wakes = threading.Event(), set[Wake]()

    def set(self) -> None:
        self._flag.set()
        for wake in list(self._wakes):
            wake()

    def within(self, seconds: float) -> Waitable:
        return _EventSet(self._flag, self._wakes, seconds)


@dataclass(slots=True)
class _EventSet:
    flag: threading.Event
    wakes: set[Wake]
    seconds: float

    def block(self, seconds: float) -> None:
        self.flag.wait(min(seconds, SIGNAL_SECONDS))

    def watch(self, wake: Wake) -> bool:
        self.wakes.add(wake)
        return not self.flag.is_set()

    def unwatch(self, wake: Wake) -> None:
        self.wakes.discard(wake)


class Turns:
    """A fair lock for threads and tasks alike, which blocks no event loop."""

    def __init__(self) -> None:
        self._waiting: list[tuple[object, int]] = []  # each with its thread

    def take(self, steps: Steps[_Result], deadline: float = math.inf) -> Steps[_Result]:
        """Runs `steps` under the lock."""
        own = steps, threading.get_ident()
        try:  # joining and leaving are one native call each, which Ctrl-C cannot split
            self._waiting.append(own)
            while (first := self._waiting[0]) is not own:
                if time.monotonic() >= deadline:
                    raise TimeoutError("timed out waiting for another thread's or task's pull")
                is_endless = first[1] == own[1] and deadline == math.inf
                yield (_OwnThread if is_endless else Pause)(_TURN_SECONDS)
            return (yield from steps)
        finally:
            self._waiting.remove(own)


class _OwnThread(Pause):
    """A wait for other work of this thread, which only a task can make way for."""

    def block(self, seconds: float) -> None:
        raise RuntimeError(
            "this call would wait for ever for another that this thread has under way; in a "
            "coroutine, await its async version, and in a signal handler, set a flag"
        )


@dataclass(slots=True)
class _FutureDone:
    """The end of a future. A wait for it never ends early, since callbacks cannot be removed."""

    future: Future[Any]
    seconds: float

    def block(self, seconds: float) -> None:
        (done := threading.Lock()).acquire()
        self.watch(done.release)
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            if done.acquire(timeout=min(left, SIGNAL_SECONDS)):
                return

    def watch(self, wake: Wake) -> bool:
        self.future.add_done_callback(lambda _: wake())
        return True

    def unwatch(self, wake: Wake) -> None:
        pass


class _Call:
    """A call that is made by waiting for it."""

    seconds = math.inf

    def __init__(self, function: Callable[[], Any]) -> None:
        from concurrent.futures import Future  # too slow for `import peerlane`

        self._function = function
        self.outcome: Future[Any] = Future()

    def block(self, seconds: float) -> None:
        self.outcome.set_result(self._function())

    def watch(self, wake: Wake) -> bool:
        def call() -> None:
            try:
                self.block(math.inf)
            except BaseException as error:
                self.outcome.set_exception(error)
            wake()

        try:  # asyncio's executor would refuse once the process has begun to exit
            threading.Thread(target=call, name="peerlane-call", daemon=True).start()
        except RuntimeError:  # and so may Python itself
            call()
        return True

    def unwatch(self, wake: Wake) -> None:
        pass


async def _until_woken(awaited: Waitable, seconds: float) -> None:
    import asyncio  # too slow for `import peerlane`

    loop = asyncio.get_running_loop()
    woken = loop.create_future()

    def wake() -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(_resolve, woken)

    timer: asyncio.Handle | None = None
    if seconds <= 0:
        timer = loop.call_soon(_resolve, woken)  # which keeps tasks in their order
    elif seconds < math.inf:
        timer = loop.call_later(seconds, _resolve, woken)
    try:
        if awaited.watch(wake):
            await woken
    finally:
        awaited.unwatch(wake)
        if timer:
            timer.cancel()


def _resolve(woken: asyncio.Future[None]) -> None:
    if not woken.done():
        woken.set_result(None)


def _time_left(deadline: float, timeout: float | None) -> float:
    seconds = deadline - time.monotonic()
    if seconds <= 0:
        raise TimeoutError(f"a transfer is still pending after {timeout} s; it carries on")
    return seconds


def _abandon(steps: Steps[Any], error: BaseException) -> None:
    """Ends the work. An error that is kept must not keep its memory, through the traceback."""
    steps.close()
    entry = error.__traceback__
    while entry := entry and entry.tb_next:  # the first is the driver's
        if str(entry.tb_frame.f_globals.get("__package__")).startswith("peerlane."):
            try:  # noqa: SIM105  (every `get_nowait` on an empty queue comes here)
                entry.tb_frame.clear()
            except RuntimeError:  # it is still running
                pass
