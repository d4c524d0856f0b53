"""`P2PTransferScheduler`: copies between arrays, and orders those that touch the same bytes."""

import functools
import logging
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Sequence, Set, ValuesView
from concurrent.futures import Future
from typing import Any, TypeAlias

from numpy import ndarray

from peerlane import _native
from peerlane._arguments import member
from peerlane._arrays import tracking
from peerlane._arrays.buffer import P2PBuffer, note_transfer, shared_state_of, view_of
from peerlane._arrays.foreign import fences_between, users_of
from peerlane._arrays.hazards import explain
from peerlane._arrays.tracking import Flow
from peerlane._devices import registry, streams
from peerlane._devices.device import Device
from peerlane._devices.registry import DeviceLike
from peerlane._memory.pools import Pools
from peerlane._native import Cause, Fence, Job, Part, View
from peerlane._planning.plan import Plan
from peerlane._runtime.component import Component
from peerlane._runtime.jobs import until_done
from peerlane._runtime.waiting import Steps, block, suspend
from peerlane._topology.detector import P2PCapabilityDetector
from peerlane._transfer import flows, runtime
from peerlane._transfer.blocks import BlockRequest
from peerlane._transfer.bundles import Numbers, Starts
from peerlane._transfer.machine import Machine, Rehearsal
from peerlane._transfer.parts import PartBuilder, Ranges
from peerlane._transfer.router import Router
from peerlane._transfer.statistics import TransferStatistics
from peerlane._transfer.strategy import Priority, PriorityLike, StrategyLike
from peerlane._transfer.transfer import Transfer

Prerequisite: TypeAlias = Transfer | Future[Any]
After: TypeAlias = Prerequisite | Iterable[Prerequisite] | None

_NOTHING: After = ()
_NORMAL = Priority.NORMAL


class P2PTransferScheduler(Component):
    """The scheduler copies between arrays in the background.

    You normally use the one in `fabric.scheduler`. If two transfers touch the same bytes and at
    least one writes them, they run in the order in which they were scheduled, even on different
    schedulers. All other transfers overlap, and the most urgent goes first.

    Args:
        detector: The detector that probes links. By default the scheduler makes its own.
        machine: The model of the machine that routes are planned for. `Fabric` sets it, and other
            code should leave it out.
        logger: The logger to use instead of `peerlane.transfer`.
    """

    def __init__(
        self,
        detector: P2PCapabilityDetector | None = None,
        *,
        machine: Machine | None = None,
        logger: logging.Logger | None = None,
    ) -> None:
        if detector is None:
            detector = P2PCapabilityDetector(logger=logger)
        self._detector, self._machine = detector, machine or Machine(detector)
        self._pools = Pools(None, logger)  # for staging and scratch memory
        super().__init__(logger, "transfer")
        self._own(self._pools)
        self._start_afresh()

    def __repr__(self) -> str:
        return f"<P2PTransferScheduler, {self.pending_count} pending>"

    def schedule(
        self,
        source: Any,
        target: Any,
        source_offset: int = 0,
        target_offset: int = 0,
        count: int | None = None,
        strategy: StrategyLike = None,
        *,
        priority: PriorityLike = "normal",
        after: After = _NOTHING,
        stream: object = None,
    ) -> Transfer:
        """Starts a copy from one array to another, and returns its `Transfer`.

        Both arrays are treated as flat, and may be strided. They are kept alive until the transfer
        is done. Until then, do not change the source, and do not read or change the target except
        through Peerlane. Wrong arguments raise here, before any byte moves.

        Args:
            source: A `P2PBuffer`, or any array that `peerlane.wrap` takes.
            target: A writable array with the same dtype, on any device. It may overlap the source.
            source_offset: The first element to read.
            target_offset: The first element to write.
            count: The number of elements. The default is the rest of the source.
            strategy: A `TransferStrategy`, or a kind such as `"host_staged"`. By default Peerlane
                chooses the route.
            priority: `"background"`, `"low"`, `"normal"`, `"high"` or `"critical"`.
            after: A `Transfer` or a `concurrent.futures.Future`, or several, that must succeed
                first. If one fails, so does this transfer.
            stream: A CUDA stream of PyTorch, CuPy or cuda.core, or a handle. The copy waits for the
                work that is on it now. The default is the arrays' current stream.

        Raises:
            TypeError: The dtypes differ. A transfer never converts.
            IndexError: The range goes past the end of an array.
            ValueError: The target is read-only.

        Example:
            ```python
            source, target = np.arange(10), np.zeros(3, np.int64)
            fabric.scheduler.schedule(source, target, source_offset=5, count=3).result()
            assert target.tolist() == [5, 6, 7]
            ```
        """
        ordinary = (
            strategy is None and stream is None and after is _NOTHING and priority == "normal"
        )
        if ordinary and (
            done := self._copy_at_once(source, target, source_offset, target_offset, count)
        ):
            return done
        parts = self._builder.for_range(
            source, target, source_offset, target_offset, count, strategy
        )
        moved = flows.of_range(source, target, source_offset, target_offset, count)
        return _filling([target], self._submit(parts, moved, priority, after, stream))

    def schedule_blocks(
        self,
        source: Any,
        target: Any,
        source_blocks: Any,
        target_blocks: Any,
        *,
        axis: int | tuple[int, int] = 0,
        strategy: StrategyLike = None,
        priority: PriorityLike = "normal",
        after: After = _NOTHING,
        stream: object = None,
    ) -> Transfer:
        """Starts `target[target_blocks] = source[source_blocks]` as one transfer, and returns it.

        This is how the blocks of a paged KV cache move. The rules and errors of `schedule` apply.

        Args:
            source: An array, or a list with one array for each layer.
            target: An array, or a list as long as `source`. Its blocks must have the shape of the
                source's blocks.
            source_blocks: The indices to read, as a list or an array of integers.
            target_blocks: As many indices to write.
            axis: The axis that the indices select along, or `(source axis, target axis)`.
            strategy: As for `schedule`.
            priority: As for `schedule`.
            after: As for `schedule`.
            stream: As for `schedule`.

        Raises:
            IndexError: An index is out of bounds, or is negative, since -1 is often padding.
            ValueError: The lengths or the blocks' shapes differ, or a target or a target block is
                given twice.

        Example:
            ```python
            cache, offloaded = np.ones((100, 16, 64)), np.zeros((10, 16, 64))
            fabric.scheduler.schedule_blocks(cache, offloaded, [7, 42], [0, 1]).result()
            assert offloaded[:2].all() and not offloaded[2:].any()
            ```
        """
        targets = _listed(target)
        axes = axis if isinstance(axis, tuple | list) else (axis, axis)
        request = BlockRequest(_listed(source), targets, source_blocks, target_blocks, axes, stream)
        parts = self._builder.for_blocks(request, strategy)
        moved = flows.of_blocks(request)
        return _filling(targets, self._submit(parts, moved, priority, after, stream))

    def schedule_many(
        self,
        sources: Iterable[Any],
        targets: Iterable[Any],
        *,
        strategy: StrategyLike = None,
        priority: PriorityLike = "normal",
        after: After = _NOTHING,
        stream: object = None,
    ) -> Transfer:
        """Copies each source to the start of its target, and returns one `Transfer` for all.

        The pairs may differ from each other in size, dtype and devices. The keywords, rules and
        errors are those of `schedule`.

        Args:
            sources: The arrays to read.
            targets: One array for each source, with its dtype and at least its size.

        Raises:
            ValueError: The lists differ in length, or a target shares memory with a source or with
                another target.
        """
        sources, targets = _as_list("sources", sources), _as_list("targets", targets)
        parts = self._builder.for_pairs(sources, targets, strategy)
        moved = flows.of_pairs(sources, targets)
        return _filling(targets, self._submit(parts, moved, priority, after, stream))

    def broadcast(
        self,
        source: Any,
        targets: Iterable[Any],
        *,
        strategy: StrategyLike = None,
        priority: PriorityLike = "normal",
        after: After = _NOTHING,
        stream: object = None,
    ) -> Transfer:
        """Copies one array to the start of each target, and returns one `Transfer` for all.

        The keywords, rules and errors are those of `schedule`.

        Args:
            source: The array to read.
            targets: Arrays on any devices, each with the source's dtype and at least its size.

        Raises:
            ValueError: Two targets share memory.
        """
        listed = _as_list("targets", targets)
        parts = self._builder.for_broadcast(source, listed, strategy)
        moved = flows.of_pairs([source] * len(listed), listed)
        return _filling(listed, self._submit(parts, moved, priority, after, stream))

    def wait_for_device(self, device: DeviceLike, timeout: float | None = None) -> None:
        """Waits until the transfers so far that read or write a device have ended.

        This covers every scheduler in the process. It does not raise for transfers that failed.

        Args:
            device: The device.
            timeout: The most seconds to wait, or None for no limit.

        Raises:
            TimeoutError: A transfer has not ended in time. It carries on.
        """
        block(self._until_idle(device), timeout)

    async def await_for_device(self, device: DeviceLike, timeout: float | None = None) -> None:
        """This is the async version of `wait_for_device`. Cancelling ends only the wait."""
        await suspend(self._until_idle(device), timeout)

    @property
    def pending_count(self) -> int:
        """This many of the scheduler's transfers are queued or running."""
        account = self._account.snapshot()
        return account.queued + account.active

    def statistics(self) -> TransferStatistics:
        """Returns the scheduler's counters, in total and for each link and pair of devices."""
        account = self._account.snapshot()
        meter = account.meter
        average = meter.bytes / meter.busy_seconds if meter.bytes else 0.0
        return TransferStatistics(
            transfers=account.succeeded,
            bytes=meter.bytes,
            active=account.active,
            queued=account.queued,
            failed=account.failed,
            cancelled=account.cancelled,
            average_gb_per_s=average / 1e9,
            peak_gb_per_s=max(average, meter.peak_rate) / 1e9,
            links=self._router.builder.links(),
            pairs=self._router.builder.pairs(),
            busy_seconds=meter.busy_seconds,
        )

    def _copy_at_once(
        self,
        source: Any,
        target: Any,
        source_offset: int,
        target_offset: int,
        count: int | None,
        fills: bool = False,
    ) -> Transfer | None:
        """The short way for a tiny copy, where every call counts. None if it does not apply."""
        shared_state = shared_state_of(target) if isinstance(target, P2PBuffer) else None
        if shared_state is not None and shared_state.chunk_size:
            return None
        if tracking.observer and (tracking.concerns(source) or tracking.concerns(target)):
            return None
        here = source if type(source) is ndarray else view_of(source)
        there = target if type(target) is ndarray else view_of(target)
        if isinstance(here, View) and here.device.kind == "cuda":
            if not (part := self._shortcuts.part(here, there, source_offset, target_offset, count)):
                return None
            fences = fences_between(part)
            transfer = self._start([part], part.route.plans, _NORMAL, (), fences, fills, (), ())
        elif copied := self._shortcuts.copy(here, there, source_offset, target_offset, count):
            transfer = Transfer(copied[0], copied[1], self._log)
        else:
            return None
        if shared_state is not None and shared_state.version_counter is None:
            shared_state.transfer = transfer
        elif there is not target:
            note_transfer([target], transfer)
        return transfer

    def _submit(
        self,
        parts: list[Part],
        moved: Iterable[Flow] | None,
        priority: PriorityLike = "normal",
        after: After = _NOTHING,
        stream: object = None,
        *,
        fills: bool = False,
        earlier: Sequence[Fence] = (),
    ) -> Transfer:
        level = _NORMAL if priority == "normal" else member(Priority, "priority", priority)
        plans: tuple[Plan, ...] = ()
        can_fail = uses_gpu = False
        for route in {part.route: None for part in parts}:
            plans += route.plans
            can_fail |= route.can_fail
            uses_gpu |= route.uses_gpu
        fences = self._fences(parts, stream) if uses_gpu or stream is not None else ()
        prerequisites = () if after is _NOTHING else self._prerequisites(after)
        request = parts, plans, level, prerequisites, fences, fills
        if moved is not None and (observer := tracking.observer):
            transfer = observer.submit(moved, functools.partial(self._start, *request))
        else:
            transfer = self._start(*request, (), earlier)
        if can_fail:
            transfer.add_done_callback(_log_failure)
        return transfer

    def _start(
        self,
        parts: list[Part],
        plans: tuple[Plan, ...],
        level: Priority,
        prerequisites: Sequence[Job],
        fences: Sequence[Fence],
        fills: bool,
        fetches: Sequence[Transfer],
        earlier: Sequence[Fence],
    ) -> Transfer:
        """Coherence adds the fetches to wait for, and the fences behind earlier accesses."""
        if earlier:
            fences = [*fences, *earlier]
        if fetches:
            prerequisites = [*prerequisites, *(each._job for each in fetches)]
        job = self._account.submit(parts, level, prerequisites, fences, fills)
        if job is None:
            raise self._closed_error()
        return Transfer(job, plans, self._log)

    def _fences(self, parts: list[Part], stream: object) -> list[Fence]:
        """A given stream takes the place of the arrays' own, on its GPU alone."""
        arrays = [
            array
            for part in parts
            for array in zip(part.route.ends, (part.source_owner, part.target_owner), strict=True)
        ]
        if stream is None or not parts:
            return users_of(arrays).mark()
        named = streams.resolve(stream, (device for device, _ in arrays))
        self._router.start(with_gpus=True)
        covered = [each.gpu for each in named]
        users = users_of(array for array in arrays if array[0].backend.open() not in covered)
        users.streams += named
        return users.mark()

    def _prerequisites(self, after: After) -> list[Job]:
        if after is None:
            return []
        if isinstance(after, Transfer):
            return [after._job]
        if isinstance(after, Future):
            return [self._gate(after)]
        if not isinstance(after, Iterator | list | tuple | Set | ValuesView | deque):
            raise TypeError(f"after= takes Transfers and concurrent.futures.Futures, not {after!r}")
        return [job for each in after for job in self._prerequisites(each)]

    def _gate(self, future: Future[Any]) -> Job:
        """A job that ends as `future` does."""
        gate = self._gates.get(future)
        if gate is None:
            self._router.start()
            gate = self._account.new_gate()
            if gate is None:
                raise self._closed_error()
            self._gates[future] = gate
            future.add_done_callback(functools.partial(_end_gate, gate))
        return gate

    def _until_idle(self, device: DeviceLike) -> Steps[None]:
        yield from until_done(_native.pending(device=registry.device(device).id))
        _native.reap()

    def _start_afresh(self) -> None:
        self._account = _native.Account()
        self._gates: weakref.WeakKeyDictionary[Future[Any], Job] = weakref.WeakKeyDictionary()
        self._shortcuts = _native.Shortcuts(self._account, registry.device("cpu:0"))
        self._router = Router(
            self._detector, self._machine, self._pools, self._shortcuts, self._log
        )
        self._builder = PartBuilder(self._router, self._pools)

    def _release(self) -> None:
        self._account.closed = True
        finish(self)
        self._router.close()
        runtime.release(self._router)

    def _abandon(self) -> None:
        _cancel(_native.pending(self._account))

    def _after_fork(self) -> None:
        super()._after_fork()
        self._start_afresh()
        if self._closed:
            self._account.closed = True
            self._router.close()


# What the layers above need of a scheduler, and users do not.


def fill(
    scheduler: P2PTransferScheduler,
    source: Any,
    target: Any,
    start: int,
    count: int,
    strategy: StrategyLike,
) -> Transfer:
    """Copies into a new buffer, which is unreadable unless the transfer succeeds."""
    if strategy is None and (
        done := scheduler._copy_at_once(source, target, start, 0, count, True)
    ):
        return done
    parts = scheduler._builder.for_range(source, target, start, 0, count, strategy)
    moved = flows.of_range(source, target, start, 0, count)
    return _filling([target], scheduler._submit(parts, moved, fills=True))


def copy_runs(
    scheduler: P2PTransferScheduler, taken: Starts, placed: Starts, sizes: Numbers
) -> Transfer:
    """Copies runs of bytes between arrays that the caller has checked, once for many copies."""
    parts = scheduler._builder.for_runs(taken, placed, sizes, None)
    return scheduler._submit(parts, flows.of_runs(taken, placed, sizes))


def copy_ranges(
    scheduler: P2PTransferScheduler,
    copies: Iterable[Ranges],
    priority: Priority,
    after: list[Transfer],
    fences: Sequence[Fence] = (),
) -> Transfer:
    """Copies ranges without telling coherence, whose own copies are no accesses."""
    parts = [part for ranges in copies for part in scheduler._builder.for_ranges(ranges)]
    return scheduler._submit(parts, None, priority, after, earlier=fences)


def scratch_on(scheduler: P2PTransferScheduler, device: Device, nbytes: int) -> P2PBuffer:
    """Allocates memory that bytes pass through, which no fabric's limit counts."""
    return scheduler._pools.on(device).allocate(nbytes)


def rate_of(scheduler: P2PTransferScheduler, source: Device, target: Device) -> float:
    """Returns the GB/s of a link: as rehearsed, or else as probed."""
    if isinstance(scheduler._machine, Rehearsal) and scheduler._machine.wires((source, target)):
        return scheduler._machine.describe((source, target))[1]
    return scheduler._detector.capability(source, target).gb_per_s


def finish(scheduler: P2PTransferScheduler) -> None:
    """Waits for its transfers, before it is closed."""
    # Whoever would resolve their futures may be the very thread that is closing.
    _cancel(_native.pending(scheduler._account, gated=True))
    block(until_done(_native.pending(scheduler._account)))


def shortcuts_of(scheduler: P2PTransferScheduler) -> _native.Shortcuts:
    return scheduler._shortcuts


def _as_list(name: str, buffers: Iterable[Any]) -> list[Any]:
    if hasattr(buffers, "shape") or not isinstance(buffers, Iterable):
        raise TypeError(f"{name} must be a list of buffers, not a {type(buffers).__name__}")
    return list(buffers)


def _listed(buffers: Any) -> Sequence[Any]:
    return buffers if isinstance(buffers, list | tuple) else [buffers]


def _filling(targets: Iterable[Any], transfer: Transfer) -> Transfer:
    note_transfer(targets, transfer)
    return transfer


def _cancel(jobs: list[Job]) -> None:
    # Newest first, so that each counts as cancelled and not as failed by an earlier one.
    for job in reversed(jobs):
        job.cancel()


def _end_gate(gate: Job, future: Future[Any]) -> None:
    if future.cancelled() or future.exception() is not None:
        gate.refuse()
    else:
        gate.open()


def _log_failure(transfer: Transfer) -> None:
    """Nobody may ever ask this transfer for its result."""
    failure = transfer._job.failure
    if (
        failure is not None
        and failure[0] in (Cause.MISMATCH, Cause.IO, Cause.LOST)
        and not failure[3]
    ):
        transfer._log.error("%s", explain(transfer._job))
