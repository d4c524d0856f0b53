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
    """A transfer is a scheduled copy, which runs whether or not anyone waits for it.

    The scheduler's methods return one. It works much as a `concurrent.futures.Future` does, and
    `await transfer` is the same as `await transfer.aresult()`. Once a transfer is done, none of its
    bytes is in flight, whatever the outcome.

    Example:
        ```python
        transfer = fabric.scheduler.schedule(np.ones(1 << 20), np.empty(1 << 20))
        transfer.result(timeout=60)
        assert transfer.done() and transfer.progress == 1
        ```
    """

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
        """This share of the bytes has reached the target, from 0 to 1."""
        job = self._job
        return job.moved / job.size if job.size else float(job.done and not job.failure)

    @property
    def plan(self) -> Plan:
        """The plan says which routes the transfer takes, and why. Its rates are estimates."""
        plans = list(dict.fromkeys(self._plans)) or [_NOTHING_TO_MOVE]
        reasons = [plan.reason for plan in plans]
        if self._job.size > self._job.nbytes:
            reasons.append("source and target overlap, so the bytes pass through scratch memory")
        if self._job.committed and plans[0].kind is TransferKind.MULTIPATH:
            reasons.append("a stream waits for it, so it took the direct link instead")
        if self._job.failed_paths:
            reasons.append(f"{self._job.failed_paths} of the routes failed")
        slowest = min(reversed(plans), key=lambda plan: plan.gb_per_s)
        # A broadcast's trees are listed once for each target, and serve all of them at their rate.
        has_trees = slowest.kind is TransferKind.MULTIPATH and self._plans.count(slowest) > 1
        targets = len(self._plans) if has_trees else 1
        return dataclasses.replace(
            slowest,
            routes=tuple(dict.fromkeys(route for plan in plans for route in plan.routes)),
            reason="; ".join(dict.fromkeys(reasons)),
            nbytes=self._job.nbytes // targets,
        )

    def done(self) -> bool:
        """Returns whether the transfer has succeeded, failed or been cancelled."""
        done = self._job.done
        self._job.settle()
        return done

    def cancelled(self) -> bool:
        """Returns whether the transfer was cancelled."""
        return bool(self._job.failure) and isinstance(explain(self._job), TransferCancelledError)

    def result(self, timeout: float | None = None) -> None:
        """Waits until the transfer is done, and raises unless every byte has been copied.

        Args:
            timeout: The most seconds to wait, or None for no limit.

        Raises:
            TimeoutError: The transfer is not done in time. It carries on.
            TransferCancelledError: The transfer was cancelled.
            TransferError: The transfer failed, or something that it depended on did.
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
        """Waits until the transfer is done, and returns its error, or None if it succeeded.

        Args:
            timeout: The most seconds to wait, or None for no limit.

        Raises:
            TimeoutError: The transfer is not done in time. It carries on.
        """
        block(until_done([self._job]), timeout)
        if self._job.settle():
            return None
        self._job.acknowledge()
        return explain(self._job)

    async def aresult(self, timeout: float | None = None) -> None:
        """This is the async version of `result`. Cancelling it cancels the transfer."""
        await self.aexception(timeout)
        self.result()

    async def aexception(self, timeout: float | None = None) -> TransferError | None:
        """This is the async version of `exception`. Cancelling it cancels the transfer."""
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

        If the transfer is direct and waits only for CUDA streams, the GPU takes it over and the
        call returns at once. Otherwise the call blocks until that is so or the transfer is done,
        and raises what `result` raises.

        Args:
            stream: A CUDA stream of PyTorch, CuPy or cuda.core, or a handle.
            timeout: The most seconds to block, or None for no limit.
        """
        block(until_followed(self, self._resolve(stream)), timeout)

    async def aorder_before(self, stream: object, timeout: float | None = None) -> None:
        """This is the async version of `order_before`. Cancelling ends only the wait."""
        await suspend(until_followed(self, self._resolve(stream)), timeout)

    def _resolve(self, stream: object) -> list[Stream]:
        routes = [route for plan in self._plans for route in plan.routes]
        ids = {id for route in routes for edge in route.edges for id in edge[:2]}
        ids = {id for id in ids if not registry.is_remote(id)}
        return streams.resolve(stream, map(registry.device, ids)) if ids else []

    def cancel(self) -> bool:
        """Stops the transfer, and waits for the chunks that are in flight.

        The target may be left partly written. Pending transfers that read the target, or that come
        `after` this one, fail too.

        Returns:
            Whether the transfer is now cancelled. It is not if it had already succeeded or failed,
                or if a CUDA stream already counts on it.
        """
        block(until_cancelled([self]))
        return self.cancelled()

    def add_done_callback(self, callback: Callable[["Transfer"], object]) -> None:
        """Calls `callback(transfer)` when the transfer is done, or at once if it already is.

        Later calls run on one thread that all transfers share, so keep the callback short. An
        exception that it raises is logged.
        """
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
