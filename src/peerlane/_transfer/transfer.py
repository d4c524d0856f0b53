"""`Transfer`: the handle of one scheduled copy."""

import dataclasses
import logging
import time
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any, final

from peerlane import _native
from peerlane._arrays.hazards import explain
from peerlane._devices import registry, streams
from peerlane._errors import TransferCancelledError, TransferError
from peerlane._native import Job, Stream, Untracked
from peerlane._planning.plan import Plan, TransferKind
from peerlane._runtime.jobs import JobChange, block_once, until, until_done
from peerlane._runtime.waiting import Steps, block, suspend

_NOTHING_TO_MOVE = Plan(TransferKind.DIRECT, (), 0.0, 0.0, 0, "there is nothing to move")
_GRACE_SECONDS, _FUTURE_SECONDS = 0.1, 1.0


@final
class Transfer(Untracked):
    """A copy that runs whether or not anyone waits for it. Done means that no byte is in flight."""

    __slots__ = ("__weakref__", "_job", "_log", "_plans")

    def __init__(self, job: Job, plans: tuple[Plan, ...], log: logging.Logger) -> None:
        self._job, self._plans, self._log = job, plans, log

    def __repr__(self) -> str:
        state = "cancelled" if self.cancelled() else "failed" if self._job.failure else "done"
        if not self._job.done:
            state = f"{self.progress:.0%} complete"
        return f"<Transfer of {self._job.nbytes} bytes, {state}>"

    @property
    def progress(self) -> float:
        """The share of the bytes that has landed, from 0 to 1."""
        job = self._job
        return job.moved / job.size if job.size else float(job.done and not job.failure)

    @property
    def plan(self) -> Plan:
        """The routes that it takes, and why."""
        plans = list(dict.fromkeys(self._plans)) or [_NOTHING_TO_MOVE]
        reasons = [plan.reason for plan in plans]
        if self._job.size > self._job.nbytes:
            reasons.append("source and target overlap, so the bytes pass through scratch memory")
        if self._job.committed and plans[0].kind is TransferKind.MULTIPATH:
            reasons.append("a stream waits for it, so it took the direct link instead")
        if self._job.failed_paths:
            reasons.append(f"{self._job.failed_paths} of the routes failed")
        return dataclasses.replace(
            min(reversed(plans), key=lambda plan: plan.gb_per_s),
            routes=tuple(dict.fromkeys(route for plan in plans for route in plan.routes)),
            reason="; ".join(dict.fromkeys(reasons)),
            nbytes=self._job.nbytes,
        )

    def done(self) -> bool:
        done = self._job.done
        self._job.settle()
        return done

    def cancelled(self) -> bool:
        return bool(self._job.failure) and isinstance(explain(self._job), TransferCancelledError)

    def result(self, timeout: float | None = None) -> None:
        """Waits for the end, and raises `TransferError` unless every byte has landed.

        After a `TimeoutError` the transfer carries on.
        """
        if self._job.settle():
            return
        if timeout is None:
            block_once(self._job)
        if not self._job.settle() and (error := self.exception(timeout)):
            try:
                raise error
            finally:
                del error  # or its traceback keeps the caller's buffers until a collection

    def exception(self, timeout: float | None = None) -> TransferError | None:
        """Waits for the end, and returns what `result` would raise."""
        block(until_done([self._job]), timeout)
        if self._job.settle():
            return None
        self._job.acknowledge()
        return explain(self._job)

    async def aresult(self, timeout: float | None = None) -> None:
        """Like `result`. Cancelling the awaiting task cancels the transfer."""
        await self.aexception(timeout)
        self.result()

    async def aexception(self, timeout: float | None = None) -> TransferError | None:
        import asyncio  # too slow for `import peerlane`

        try:
            await suspend(until_done([self._job]), timeout)
        except asyncio.CancelledError:
            await suspend(until_cancelled([self]))
            raise
        return self.exception()

    def __await__(self) -> Generator[Any, None, None]:
        return self.aresult().__await__()

    def order_before(self, stream: object, timeout: float | None = None) -> None:
        """Makes the work that is put on a CUDA stream from now on wait for this transfer.

        A direct transfer that waits for streams alone is handed to the GPU whole, so the call
        returns at once. For any other, it blocks until that holds or the transfer is done, and
        raises as `result` does.
        """
        block(until_followed(self, self._resolve(stream)), timeout)

    async def aorder_before(self, stream: object, timeout: float | None = None) -> None:
        await suspend(until_followed(self, self._resolve(stream)), timeout)

    def _resolve(self, stream: object) -> list[Stream]:
        routes = [route for plan in self._plans for route in plan.routes]
        ids = {id for route in routes for edge in route.edges for id in edge[:2]}
        ids = {id for id in ids if not registry.is_remote(id)}
        return streams.resolve(stream, map(registry.device, ids)) if ids else []

    def cancel(self) -> bool:
        """Stops the transfer after the chunks in flight.

        False if it has succeeded or failed, or if a stream already counts on it.
        """
        block(until_cancelled([self]))
        return self.cancelled()

    def add_done_callback(self, callback: Callable[["Transfer"], object]) -> None:
        """Calls `callback(transfer)` when it is done: now, or else on the notifier thread."""
        if not callable(callback):
            raise TypeError(f"a callback must be callable, not {callback!r}")
        for change in until_done([self._job]):
            if change.watch(lambda: self.add_done_callback(callback)):
                return
        try:
            callback(self)
        except Exception:
            self._log.exception("a callback of %r raised", self)


class cancelling:  # noqa: N801  (a class costs each message far less than a generator does)
    """A context for transfers whose targets nobody will get if the block raises."""

    __slots__ = ("_transfers",)

    def __init__(self, transfers: Sequence[Transfer]) -> None:
        self._transfers = transfers

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            block(until_cancelled(self._transfers))


def until_cancelled(transfers: Sequence[Transfer]) -> Steps[None]:
    """Cancels the transfers, and waits for their chunks in flight."""
    jobs = [transfer._job for transfer in transfers]
    for job in reversed(jobs):
        job.cancel()
    yield from until_done(job for job in jobs if not job.committed)
    _native.reap()


def until_copied(*transfers: Transfer) -> Steps[None]:
    """Waits for transfers whose targets nobody will get otherwise, and cancels them if it fails."""
    return _cancelling(transfers, _until_succeeded(transfers))


def until_begun(*transfers: Transfer, deadline: float, any_cause: bool = True) -> Steps[None]:
    """Waits until transfers have begun. At the deadline it cancels them, with a `TimeoutError`.

    Without `any_cause`, or any time at all, it gives up only on those that wait for a future. That
    is the one cause that may never end.
    """
    jobs = [transfer._job for transfer in transfers]
    return _cancelling(transfers, until_released(jobs, deadline, any_cause and deadline > 0))


def until_released(jobs: Iterable[Job], deadline: float, any_cause: bool) -> Steps[None]:
    """Does for jobs what `until_begun` does, and cancels none."""
    end = max(deadline, time.monotonic() + (_GRACE_SECONDS if deadline else _FUTURE_SECONDS))
    for job in jobs:
        while (change := JobChange(job, job.changes, end - time.monotonic())).seconds > 0:
            if not job.waiting:
                break
            yield change
        if job.waiting and (any_cause or _waits_for_a_future(job)):
            raise TimeoutError(
                "an array is still waiting for a transfer, a future or a stream; wait for that "
                "first, or give a longer timeout"
            )


def _waits_for_a_future(job: Job) -> bool:
    return any(each.serial == job.serial for each in _native.pending(gated=True))


def _until_succeeded(transfers: Sequence[Transfer]) -> Steps[None]:
    for transfer in transfers:
        yield from until_done([transfer._job])
        transfer.result()


def _cancelling(transfers: Sequence[Transfer], steps: Steps[None]) -> Steps[None]:
    try:
        yield from steps
    except GeneratorExit:  # which allows no further `yield`
        block(until_cancelled(transfers))
        raise
    except BaseException:
        yield from until_cancelled(transfers)
        raise


# What the layers above need of a transfer, and users do not.


def job_of(transfer: Transfer) -> Job:
    return transfer._job


def until_followed(transfer: Transfer, followers: Iterable[Stream]) -> Steps[None]:
    """Waits until the streams have been made to wait for the transfer, or that is done."""
    job = transfer._job
    for stream in followers:
        yield from until(job, lambda: job.done or stream.follow(job))  # noqa: B023
    if job.done:
        transfer.result()
