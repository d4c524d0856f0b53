"""`P2PMemoryCoherenceManager`: replicas that follow their sources."""

import functools
import logging
import math
import time
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias, Unpack

from peerlane import _tracing
from peerlane._arguments import member
from peerlane._arrays import views
from peerlane._arrays.buffer import P2PBuffer, shared_state_of, view_of, wrap
from peerlane._arrays.hazards import until_unclaimed
from peerlane._arrays.tracking import Elements, whole
from peerlane._buffers.context import Context
from peerlane._buffers.factory import P2PBufferFactory
from peerlane._coherence import access, directory, membership
from peerlane._coherence.copies import Copy, CopyRange
from peerlane._coherence.directory import lock
from peerlane._coherence.group import Domain
from peerlane._coherence.journal import Change
from peerlane._coherence.open_range import OpenRange
from peerlane._coherence.options import (
    AccessKind,
    AccessKindLike,
    Policy,
    PolicyLike,
    SyncModeLike,
    as_policy,
)
from peerlane._coherence.placement import Placement, Placer, Rate
from peerlane._coherence.ranges import length
from peerlane._coherence.statistics import CoherenceStatistics
from peerlane._devices import registry
from peerlane._devices.callers import on_callers_streams
from peerlane._devices.device import Device
from peerlane._devices.registry import DeviceLike
from peerlane._errors import PeerlaneError
from peerlane._runtime.component import Component, in_thread
from peerlane._runtime.waiting import Steps, block, suspend
from peerlane._topology.detector import P2PCapabilityDetector, P2PConnectionCapability
from peerlane._transfer import checks
from peerlane._transfer.strategy import Priority, PriorityLike
from peerlane._transfer.transfer import Transfer
from peerlane._versions.publisher import Publisher, PublishKeywords
from peerlane._versions.ranks import PublisherHandle
from peerlane._versions.subscriber import SubscribeKeywords, SubscribeOptions, Subscriber
from peerlane._versions.versions import Versions
from peerlane._versions.writing import DeltaMode

Matrix: TypeAlias = Mapping[str, Mapping[str, P2PConnectionCapability]]
Devices: TypeAlias = Iterable[DeviceLike] | None


class P2PMemoryCoherenceManager(Component):
    """Keeps copies of an array in step across the devices of one process.

    Most programs use `fabric.coherence` instead of making a manager. A replica is a copy that
    follows a source array. The manager knows which bytes of each copy are stale, and moves only
    those. It learns of accesses from `read`, `write` and `record_access`, and from every transfer.
    `.numpy()` and other exports are not accesses: they show whatever the copy holds.

    In all methods, `buffer` and `source` may be a `P2PBuffer` or another library's array, and any
    view of a copy stands for those bytes. `offset` and `count` select a range of elements, counted
    as if the array were flat. By default the range extends to the end.

    Closing the manager brings each original array up to date. To send weights to other processes,
    use `peerlane.publish` instead of replicas.

    Args:
        detector: The detector that probes links, if `buffers` is not given.
        on_conflict: How to resolve conflicting writes: `"raise"`, `"last"`, `"first"` or
            `"source"`, as `ConflictPolicy` describes them. It may also be a function
            `merge(older, newer)`, which gets two flat NumPy arrays for each range in conflict, and
            returns the values to keep.
        buffers: The factory that allocates replicas. By default the manager makes its own. A
            detector or a factory that you pass in stays open when the manager is closed.
        logger: The logger to use instead of `peerlane.coherence`.

    Example:
        ```python
        import numpy as np

        import peerlane as pl

        with pl.Fabric() as fabric:
            table = np.arange(1000)
            replica = fabric.coherence.replicate(table, "cpu:1")  # nothing moves yet

            with fabric.coherence.write(replica, 10, 5) as part:  # fetches five elements
                part.numpy()[:] *= -1

            with fabric.coherence.read(table) as part:  # and brings them back
                assert part.numpy()[12] == -12
        ```
    """

    def __init__(
        self,
        detector: P2PCapabilityDetector | None = None,
        *,
        on_conflict: PolicyLike = "raise",
        buffers: P2PBufferFactory | None = None,
        logger: logging.Logger | None = None,
    ) -> None:
        policy = as_policy(on_conflict)
        super().__init__(logger, "coherence")
        self._buffers = buffers or self._own(P2PBufferFactory(detector, logger=logger))
        self._context = context = Context.of(self._buffers)
        self._versions = self._own(Versions(context, logger))
        self._domain = Domain(weakref.ref(self), context.scheduler, policy, self._log)
        self._first_tracked = math.inf

    def __repr__(self) -> str:
        counts = self.statistics()
        state = (
            "closed" if self._closed else f"{counts.incoherent} of {counts.tracked} copies stale"
        )
        return f"<P2PMemoryCoherenceManager, {state}>"

    @property
    def on_conflict(self) -> Policy:
        """The default policy for conflicts. You can assign anything that the constructor takes."""
        return self._domain.policy

    @on_conflict.setter
    def on_conflict(self, policy: PolicyLike) -> None:
        self._domain.policy = as_policy(policy)

    # Versions

    def publish(
        self,
        arrays: Any,
        name: str | None = None,
        *,
        delta: DeltaMode = "auto",
        snapshot_device: DeviceLike | None = None,
        **options: Unpack[PublishKeywords],
    ) -> Publisher:
        """Publishes weights in this fabric, with the arguments and errors of `peerlane.publish`.

        One default differs. Without `snapshot_device`, snapshots stay on the arrays' own devices,
        so subscribers must be able to see those GPUs. They are kept in host memory instead with
        `delta=True`, or if a GPU cannot share its memory. Closing the manager closes the publisher.
        """
        self._check_open()
        keywords = {**options, "delta": delta, "snapshot_device": snapshot_device}
        return block(self._versions.publish(arrays, name, **keywords))

    @on_callers_streams
    async def apublish(
        self,
        arrays: Any,
        name: str | None = None,
        *,
        delta: DeltaMode = "auto",
        snapshot_device: DeviceLike | None = None,
        **options: Unpack[PublishKeywords],
    ) -> Publisher:
        """This is the async version of `publish`. Cancelling it closes the unfinished publisher."""
        self._check_open()
        keywords = {**options, "delta": delta, "snapshot_device": snapshot_device}
        return await suspend(self._versions.publish(arrays, name, **keywords))

    def subscribe(
        self,
        name_or_handle: str | PublisherHandle,
        into: Any = None,
        device: DeviceLike | None = None,
        **options: Unpack[SubscribeKeywords],
    ) -> Subscriber:
        """Subscribes in this fabric, with the arguments and errors of `peerlane.subscribe`.

        Closing the manager closes the subscriber.
        """
        self._check_open()
        keywords = SubscribeOptions(**options)
        return block(self._versions.subscribe(name_or_handle, into, device, keywords))

    async def asubscribe(
        self,
        name_or_handle: str | PublisherHandle,
        into: Any = None,
        device: DeviceLike | None = None,
        **options: Unpack[SubscribeKeywords],
    ) -> Subscriber:
        """This is the async version of `subscribe`. Cancelling it ends the wait."""
        self._check_open()
        keywords = SubscribeOptions(**options)
        return await suspend(self._versions.subscribe(name_or_handle, into, device, keywords))

    def publishers(self) -> list[Publisher]:
        """Returns the publishers that were made in this fabric and are still open."""
        return [each for each in self._versions.publishers() if not each.closed]

    # Tracking

    def track(
        self,
        buffer: Any,
        source: Any = None,
        offset: int = 0,
        count: int | None = None,
        capability: P2PConnectionCapability | None = None,
        *,
        sync: SyncModeLike = "lazy",
    ) -> None:
        """Makes an array that you already have a replica of `source`.

        The buffer's present contents count as stale. Unless `sync` is `"eager"`, they are replaced
        only when they are first needed. The manager keeps another library's array alive while other
        copies of it exist, so call `untrack` when you are done with it.

        Args:
            buffer: The array that becomes the replica. It must have the source's dtype, and may be
                strided.
            source: The array to follow, which may itself be a replica. Without a source, the buffer
                is tracked by itself, so that `optimize_placement` can make copies of it.
            offset: The element of `source` at which the replica starts.
            count: The number of elements. If it is given, it must be the buffer's size.
            capability: A description of the link to the source, to use instead of the detected one.
            sync: When bytes move: `"lazy"`, `"eager"` or `"write_through"`. See `SyncMode`.

        Raises:
            ValueError: The buffer is a replica already, shares memory with the source, or does not
                match the size of the range. It is also raised if another manager tracks either
                array.
            IndexError: The range lies outside the source.
            TypeError: The two dtypes differ.
        """
        self._domain.run(self._until_tracked(buffer, source, offset, count, capability, sync))

    @on_callers_streams
    async def atrack(
        self,
        buffer: Any,
        source: Any = None,
        offset: int = 0,
        count: int | None = None,
        capability: P2PConnectionCapability | None = None,
        *,
        sync: SyncModeLike = "lazy",
    ) -> None:
        """This is the async version of `track`. If it is cancelled, the buffer may be tracked."""
        await self._domain.arun(
            self._until_tracked(buffer, source, offset, count, capability, sync)
        )

    def replicate(
        self,
        source: Any,
        device: DeviceLike,
        offset: int = 0,
        count: int | None = None,
        *,
        sync: SyncModeLike = "lazy",
    ) -> P2PBuffer:
        """Allocates a replica of `source` on a device.

        Args:
            source: The array to follow, which may itself be a replica.
            device: The device on which to allocate the replica.
            offset: The element of `source` at which the replica starts.
            count: The number of elements. The default is the rest of the source.
            sync: When bytes move: `"lazy"`, `"eager"` or `"write_through"`. See `SyncMode`. A lazy
                replica is not filled until it is read.

        Returns:
            A buffer with the source's shape, or a flat buffer for a part of the source. Closing or
            dropping the buffer untracks it.

        Raises:
            IndexError: The range lies outside the source.
            ValueError: Another manager tracks the source.
            OutOfMemoryError: The device has no room for the replica.
        """
        buffer = self._buffers.create_empty(device, *self._layout(source, offset, count))
        self.track(buffer, source, offset, count, sync=sync)
        return buffer

    @on_callers_streams
    async def areplicate(
        self,
        source: Any,
        device: DeviceLike,
        offset: int = 0,
        count: int | None = None,
        *,
        sync: SyncModeLike = "lazy",
    ) -> P2PBuffer:
        """This is the async version of `replicate`. Cancelling it drops the new replica."""
        buffer = await self._buffers.acreate_empty(device, *self._layout(source, offset, count))
        await self._context.detector.aconnect(view_of(source).device, buffer.device)
        await self.atrack(buffer, source, offset, count, sync=sync)
        return buffer

    def untrack(self, buffer: Any) -> None:
        """Stops tracking a copy, after handing the bytes that only it has to the other copies.

        Closing or dropping a `P2PBuffer` has the same effect.

        Raises:
            ValueError: This manager does not track the buffer.
        """
        self._domain.run(self._until_untracked(buffer))

    async def auntrack(self, buffer: Any) -> None:
        """This is the async version of `untrack`. Cancelling it only ends the wait."""
        await self._domain.arun(self._until_untracked(buffer))

    # Accesses

    def record_access(
        self,
        buffer: Any,
        access: AccessKindLike,
        offset: int = 0,
        count: int | None = None,
        *,
        timeout: float | None = None,
    ) -> None:
        """Tells the manager about an access that you make directly, without `read` or `write`.

        Args:
            buffer: A tracked copy, or a view of one.
            access: `"read"`, before you read, brings the range up to date. `"write"` or
                `"read_write"`, after you have written, makes the other copies of the range stale. A
                write to bytes that were stale causes a conflict: see `ConflictPolicy`.
            offset: The first element of the range.
            count: The number of elements. The default is the rest of the buffer.
            timeout: How many seconds to wait for transfers. None waits without a limit.

        Raises:
            ValueError: This manager does not track all of the range.
            IndexError: The range lies outside the buffer.
            ConflictError: The range to read is in conflict, and the policy is `"raise"`.
            TransferError: The stale bytes could not be fetched.
            TimeoutError: The transfers did not finish in time.
        """
        self._domain.run(self._until_recorded(buffer, access, offset, count), timeout)

    @on_callers_streams
    async def arecord_access(
        self,
        buffer: Any,
        access: AccessKindLike,
        offset: int = 0,
        count: int | None = None,
        *,
        timeout: float | None = None,
    ) -> None:
        """This is the async version of `record_access`. Cancelling it only ends the wait."""
        await self._domain.arun(self._until_recorded(buffer, access, offset, count), timeout)

    def read(
        self,
        buffer: Any,
        offset: int = 0,
        count: int | None = None,
        *,
        timeout: float | None = None,
    ) -> OpenRange:
        """Brings a range of a copy up to date, for reading inside a `with` block.

        Args:
            buffer: A tracked copy, or a view of one.
            offset: The first element of the range.
            count: The number of elements. The default is the rest of the buffer.
            timeout: How many seconds entering the block may wait. None waits without a limit.

        Returns:
            A context manager for `with` or `async with`. Entering it fetches the stale bytes, and
            gives the range as a flat `P2PBuffer`.

        Raises:
            ValueError: This manager does not track all of the range.
            IndexError: The range lies outside the buffer.
            ConflictError: On entry, the range is in conflict, and the policy is `"raise"`.
            TransferError: On entry, the stale bytes could not be fetched.
            TimeoutError: On entry, the stale bytes did not arrive in time.
        """
        return self._open(buffer, offset, count, timeout, writes=False)

    def write(
        self,
        buffer: Any,
        offset: int = 0,
        count: int | None = None,
        *,
        timeout: float | None = None,
    ) -> OpenRange:
        """Brings a range of a copy up to date, for writing inside a `with` block.

        It takes, returns and raises what `read` does, and raises `ValueError` for a read-only
        buffer. Leaving the block records a write, even after an exception, which makes the other
        copies of the range stale. Such a write never causes a conflict. The block is not a lock: if
        two blocks write the same bytes, the last one to end wins.
        """
        return self._open(buffer, offset, count, timeout, writes=True)

    aread = read
    """This is another name for `read`, whose result also works in `async with`."""
    awrite = write
    """This is another name for `write`, whose result also works in `async with`."""

    def synchronize(
        self, buffer: Any, on_conflict: PolicyLike | None = None, *, timeout: float | None = None
    ) -> None:
        """Brings all copies of an array up to date, and waits until they agree.

        Args:
            buffer: Any of the copies.
            on_conflict: The policy for this call, instead of the manager's `on_conflict`.
            timeout: How many seconds to wait. None waits without a limit.

        Raises:
            ValueError: This manager does not track the buffer.
            ConflictError: Some bytes are in conflict, and the policy is `"raise"`.
            TransferError: A copy could not be brought up to date.
            TimeoutError: The transfers did not finish in time.
        """
        self._domain.run(self._until_synchronized(buffer, on_conflict), timeout)

    async def asynchronize(
        self, buffer: Any, on_conflict: PolicyLike | None = None, *, timeout: float | None = None
    ) -> None:
        """This is the async version of `synchronize`. Cancelling it only ends the wait."""
        await self._domain.arun(self._until_synchronized(buffer, on_conflict), timeout)

    def prefetch(
        self, buffer: Any, devices: Devices = None, *, priority: PriorityLike = "normal"
    ) -> Transfer:
        """Starts to bring the copies of a buffer's bytes up to date, and returns at once.

        Do not touch those copies directly until the transfer is done. Bytes that are in conflict
        stay as they are.

        Args:
            buffer: A tracked copy, or a view of one.
            devices: A list of the devices whose copies to update. The default is all copies.
            priority: The transfer's `Priority`, or its name, such as `"background"`.

        Returns:
            The transfer, which you can wait for or await.

        Raises:
            ValueError: This manager does not track the buffer.
        """
        level, chosen = member(Priority, "priority", priority), _chosen(devices)
        with self._domain.timed(), lock:
            wanted = access.joined(
                (copy, spans)
                for each, spans in self._copy_ranges(whole(view_of(buffer)))
                for copy in each.group.copies
                if chosen is None or copy.device in chosen
            )
            moves = [move for copy, spans in wanted for move in copy.group.plan_for([copy], spans)]
            under_way = [
                change
                for copy, spans in wanted
                for change in copy.group.journal.filling(copy, copy.group.state.valid(copy, spans))
            ]
            return self._domain.send(moves, level, under_way)

    # Placement

    def optimize_placement(
        self, devices: Devices = None, matrix: Matrix | None = None
    ) -> list[Placement]:
        """Makes copies on the devices that would gain from one, and evicts unused copies.

        It weighs the accesses since its last call, or since an earlier call if there were fewer
        than 16. If the pools' limits leave too little room, the copies that save the most time for
        each byte come first. Use `replica` to get the new copies.

        Args:
            devices: A list of the devices on which copies may be made or evicted. The default is
                any device.
            matrix: The rates of links, in the form that `P2PCapabilityDetector.matrix` returns, to
                use instead of the detected rates.

        Returns:
            A `Placement` for each change that was made.

        Example:
            ```python
            import numpy as np

            import peerlane as pl

            with pl.Fabric() as fabric:
                weights = fabric.buffers.create(np.ones(1 << 16), "cpu:0")
                fabric.coherence.track(weights)
                for _ in range(5):  # each transfer counts as a read by cpu:1
                    fabric.buffers.create(weights, "cpu:1")

                fabric.coherence.optimize_placement()
                assert fabric.coherence.replica(weights, "cpu:1").device == "cpu:1"
            ```
        """
        placer = Placer(self._domain, self._buffers, _chosen(devices), self._rates(matrix))
        with self._domain.timed(), lock:
            self._check_open()
            placements = placer.optimize()
        for each in placements:
            _tracing.note("coherence", each.action, device=each.device, reason=each.reason)
        return placements

    async def aoptimize_placement(
        self, devices: Devices = None, matrix: Matrix | None = None
    ) -> list[Placement]:
        """This is the async version of `optimize_placement`.

        If it is cancelled, the work goes on in its thread, and the result is dropped.
        """
        return await in_thread(self.optimize_placement, devices, matrix)

    def replica(self, buffer: Any, device: DeviceLike) -> P2PBuffer:
        """Returns the copy of `buffer` that a device should use now.

        That is the device's own copy if it has one, and otherwise the nearest copy that is up to
        date. This call makes no copy and fetches nothing, so access the result with `read`, `write`
        or a transfer.

        Args:
            buffer: A tracked copy, or a range of one.
            device: The device that is going to use the bytes.

        Returns:
            A buffer with the shape of `buffer`.

        Raises:
            ValueError: This manager does not track the buffer.
        """
        view, user = view_of(buffer), registry.device(device)
        with self._domain.timed(), lock:
            if not self._copy_ranges(whole(view)) or not (
                found := membership.holder(self._domain, view)
            ):
                return wrap(buffer)
            given, start = found
            group, span = given.group, (start, start + view.nbytes)
            self._domain.count_access()
            group.history.note_request(user, span)

            def merit(copy: Copy) -> tuple[object, ...]:
                is_current = not group.state.stale[copy].touching(*span)
                rate = self._domain.rate(copy.device, user)
                return copy.device == user, is_current, rate, copy is group.home

            usable = (
                copy
                for copy in group.copies
                if copy is given or (copy.covers(*span) and copy.footprint.view.contiguous)
            )
            best = max(usable, key=merit)
            if best is given:
                return buffer if isinstance(buffer, P2PBuffer) else wrap(buffer)
            handle = directory.lend(best)
            if (handle.shape, handle.dtype) == (view.shape, view.dtype):
                return handle
            part = views.dense(view_of(handle), view.dtype, view.shape, start - best.span[0])
            return P2PBuffer(part, shared_state_of(handle))

    # Statistics

    @property
    def overhead_percentage(self) -> float:
        """The time inside the manager's calls, as a percentage of that since the first `track`."""
        elapsed = time.perf_counter() - self._first_tracked
        return min(100.0, 100 * self._domain.counts.seconds / elapsed) if elapsed > 0 else 0.0

    def statistics(self) -> CoherenceStatistics:
        """Returns the manager's counts of copies, accesses, transfers and conflicts."""
        with lock:
            for group in self._domain.groups:
                group.settle()
            states = [g.state.is_coherent(copy) for g in self._domain.groups for copy in g.copies]
            return self._domain.counts.report(len(states), sum(states))

    # The work

    def _layout(self, source: Any, offset: int, count: int | None) -> tuple[Any, Any]:
        self._check_open()
        view, _, size = _region("source", source, offset, count)
        return view.shape if size == view.size else size, view.dtype

    def _copy_ranges(self, region: Elements) -> list[CopyRange]:
        """Under the lock. All of the region has to be tracked, and by this manager."""
        self._check_open()
        view = region.view
        copy_ranges = directory.locate(region if region.size else whole(view))
        found = sum(
            [length(spans) for copy, spans in copy_ranges if copy.group.domain is self._domain]
        )
        # Elements of a broadcast view share their bytes, so those cannot be counted.
        least = 1 if 0 in view.strides or not region.size else region.size * view.dtype.itemsize
        if view.size and found < least:
            raise ValueError(
                f"the buffer on {view.device} is not tracked by this manager"
                f"{', or not all of it' * bool(found)}; call track() or replicate() first"
            )
        return copy_ranges if region.size else []

    def _until_tracked(
        self, buffer: Any, source: Any, offset: int, count: int | None, link: object, sync: object
    ) -> Steps[None]:
        self._check_open()
        self._first_tracked = min(self._first_tracked, time.perf_counter())
        yield from membership.until_tracked(self._domain, buffer, source, offset, count, link, sync)

    def _until_untracked(self, buffer: Any) -> Steps[None]:
        with lock:
            view = view_of(buffer)
            started = [each for copy in self._copies_of(buffer) for each in directory.leave(copy)]
        yield from directory.until_ended(started)
        yield from until_unclaimed(view)  # its user may write it from now on

    def _copies_of(self, buffer: Any) -> list[Copy]:
        """Returns a buffer's copies, also if it is a tensor that has other memory by now."""
        try:
            return [copy for copy, _ in self._copy_ranges(whole(view_of(buffer)))]
        except ValueError:
            copies = (copy for group in self._domain.groups for copy in group.copies)
            if moved := [copy for copy in copies if copy.handle is buffer]:
                return moved
            raise

    def _until_recorded(
        self, buffer: Any, kind: object, offset: int, count: int | None
    ) -> Steps[None]:
        kind, region = member(AccessKind, "access", kind), _region("buffer", buffer, offset, count)
        find = functools.partial(self._copy_ranges, region)
        if kind is AccessKind.READ:
            return access.until_read(find, region)
        return access.until_written(find, reads=kind is AccessKind.READ_WRITE)

    def _open(
        self, buffer: Any, offset: int, count: int | None, timeout: float | None, *, writes: bool
    ) -> OpenRange:
        region = _region("buffer", buffer, offset, count)
        if writes and not region.view.writable:
            raise ValueError("the buffer is read-only; write a replica of a writable array")
        find = functools.partial(self._copy_ranges, region)
        with lock:
            find()
        ends = self._domain, self._buffers, wrap(buffer)
        return OpenRange(*ends, region, find, writes=writes, timeout=timeout)

    def _until_synchronized(self, buffer: Any, on_conflict: PolicyLike | None) -> Steps[None]:
        def start(copy_ranges: list[CopyRange]) -> list[Change]:
            copies = {each: None for copy, _ in copy_ranges for each in copy.group.copies}
            return access.hasten(access.fetch([(c, [c.span]) for c in copies], counted=False))

        find = functools.partial(self._copy_ranges, whole(view_of(buffer)))
        policy = None if on_conflict is None else as_policy(on_conflict)
        return access.until_current(find, start, policy)

    def _rates(self, matrix: Matrix | None) -> Rate:
        try:
            given = {
                (registry.device(a), registry.device(b)): float(link.gb_per_s)
                for a, row in (matrix or {}).items()
                for b, link in row.items()
            }
        except AttributeError:
            raise TypeError(
                "matrix must be {id: {id: P2PConnectionCapability}}, as from detector.matrix()"
            ) from None
        return lambda a, b: given[a, b] if (a, b) in given else self._domain.rate(a, b)

    def _release(self) -> None:
        """The copies are on their own from now on, so each original gets its replicas' writes."""
        for group in list(self._domain.groups):
            try:
                block(membership.until_written_back(group))
            except (PeerlaneError, ValueError) as error:
                self._log.warning("closing with writes that cannot be saved: %s", str(error))
            finally:
                with lock:
                    directory.dissolve(group)


def _region(side: str, buffer: Any, offset: int, count: int | None) -> Elements:
    view = view_of(buffer)
    return Elements(view, *checks.checked_range(side, view.size, offset, count))


def _chosen(devices: Devices) -> list[Device] | None:
    if devices is None:
        return None
    if isinstance(devices, str) or not isinstance(devices, Iterable):
        raise TypeError(f"devices must be a list, such as ['cpu:0', 'cpu:1'], not {devices!r}")
    return list(map(registry.device, devices))
