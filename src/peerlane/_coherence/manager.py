"""`P2PMemoryCoherenceManager`: replicas that follow their sources."""

import functools
import logging
import math
import time
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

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
from peerlane._coherence.options import AccessKind, Policy, SyncMode, as_policy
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
from peerlane._transfer.strategy import Priority
from peerlane._transfer.transfer import Transfer
from peerlane._versions.publisher import Publisher
from peerlane._versions.ranks import PublisherHandle
from peerlane._versions.subscriber import SubscribeOptions, Subscriber
from peerlane._versions.versions import Versions
from peerlane._versions.writing import DeltaMode

Matrix: TypeAlias = Mapping[str, Mapping[str, P2PConnectionCapability]]
Devices: TypeAlias = Iterable[DeviceLike] | None


class P2PMemoryCoherenceManager(Component):
    """Keeps copies of an array in step, range by range, and moves only the bytes that are stale.

    It learns of accesses from `read`, `write` and `record_access`, and from every scheduler's
    transfers. `on_conflict` is "raise", "last", "first", "source" or `merge(older, newer)`.
    Between processes, it publishes and subscribes to versions.
    A detector or a factory that is passed in stays open when the manager is closed.
    """

    def __init__(
        self,
        detector: P2PCapabilityDetector | None = None,
        *,
        on_conflict: Policy | str = "raise",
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
        return self._domain.policy

    @on_conflict.setter
    def on_conflict(self, policy: Policy | str) -> None:
        self._domain.policy = as_policy(policy)

    # Versions

    def publish(
        self,
        arrays: Any,
        name: str | None = None,
        *,
        delta: DeltaMode = "auto",
        snapshot_device: DeviceLike | None = None,
        **options: Any,
    ) -> Publisher:
        """Does what `peerlane.publish` does, but by default keeps snapshots beside the arrays."""
        self._check_open()
        options |= {"delta": delta, "snapshot_device": snapshot_device}
        return block(self._versions.publish(arrays, name, **options))

    @on_callers_streams
    async def apublish(
        self,
        arrays: Any,
        name: str | None = None,
        *,
        delta: DeltaMode = "auto",
        snapshot_device: DeviceLike | None = None,
        **options: Any,
    ) -> Publisher:
        self._check_open()
        options |= {"delta": delta, "snapshot_device": snapshot_device}
        return await suspend(self._versions.publish(arrays, name, **options))

    def subscribe(
        self,
        name_or_handle: str | PublisherHandle,
        into: Any = None,
        device: DeviceLike | None = None,
        **options: Any,
    ) -> Subscriber:
        """Does what `peerlane.subscribe` does, in this fabric."""
        self._check_open()
        keywords = SubscribeOptions(**options)
        return block(self._versions.subscribe(name_or_handle, into, device, keywords))

    async def asubscribe(
        self,
        name_or_handle: str | PublisherHandle,
        into: Any = None,
        device: DeviceLike | None = None,
        **options: Any,
    ) -> Subscriber:
        self._check_open()
        keywords = SubscribeOptions(**options)
        return await suspend(self._versions.subscribe(name_or_handle, into, device, keywords))

    def publishers(self) -> list[Publisher]:
        """Lists the publishers that it has made, and that are still open."""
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
        sync: SyncMode | str = "lazy",
    ) -> None:
        """Makes `buffer` a replica of a range of `source`, to be filled when it is first needed.

        `capability` describes the link between the two, in place of what is detected. Without a
        source, the buffer is tracked by itself, for `optimize_placement` to work on.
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
        sync: SyncMode | str = "lazy",
    ) -> None:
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
        sync: SyncMode | str = "lazy",
    ) -> P2PBuffer:
        """A new replica on `device`: of the source's shape, or flat if it is of a part."""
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
        sync: SyncMode | str = "lazy",
    ) -> P2PBuffer:
        buffer = await self._buffers.acreate_empty(device, *self._layout(source, offset, count))
        await self._context.detector.aconnect(view_of(source).device, buffer.device)
        await self.atrack(buffer, source, offset, count, sync=sync)
        return buffer

    def untrack(self, buffer: Any) -> None:
        """Ends a copy's tracking, as closing it does. Bytes that it alone has are saved first."""
        self._domain.run(self._until_untracked(buffer))

    async def auntrack(self, buffer: Any) -> None:
        await self._domain.arun(self._until_untracked(buffer))

    # Accesses

    def record_access(
        self,
        buffer: Any,
        access: AccessKind | str,
        offset: int = 0,
        count: int | None = None,
        *,
        timeout: float | None = None,
    ) -> None:
        """Call it before a "read", which it brings up to date, and after any kind of write."""
        self._domain.run(self._until_recorded(buffer, access, offset, count), timeout)

    @on_callers_streams
    async def arecord_access(
        self,
        buffer: Any,
        access: AccessKind | str,
        offset: int = 0,
        count: int | None = None,
        *,
        timeout: float | None = None,
    ) -> None:
        await self._domain.arun(self._until_recorded(buffer, access, offset, count), timeout)

    def read(
        self,
        buffer: Any,
        offset: int = 0,
        count: int | None = None,
        *,
        timeout: float | None = None,
    ) -> OpenRange:
        """Gives the range, flat and up to date, to a `with` or an `async with`."""
        return self._open(buffer, offset, count, timeout, writes=False)

    def write(
        self,
        buffer: Any,
        offset: int = 0,
        count: int | None = None,
        *,
        timeout: float | None = None,
    ) -> OpenRange:
        """Like `read`, and leaving the block records a write, which never conflicts."""
        return self._open(buffer, offset, count, timeout, writes=True)

    aread, awrite = read, write

    def synchronize(
        self, buffer: Any, on_conflict: Policy | str | None = None, *, timeout: float | None = None
    ) -> None:
        """Blocks until all copies agree. `on_conflict` replaces the manager's, for this call."""
        self._domain.run(self._until_synchronized(buffer, on_conflict), timeout)

    async def asynchronize(
        self, buffer: Any, on_conflict: Policy | str | None = None, *, timeout: float | None = None
    ) -> None:
        await self._domain.arun(self._until_synchronized(buffer, on_conflict), timeout)

    def prefetch(
        self, buffer: Any, devices: Devices = None, *, priority: Priority | str = "normal"
    ) -> Transfer:
        """Starts to bring the copies of the buffer's bytes up to date: those on `devices`, or all.

        Leave those copies alone until it is done. Bytes in conflict stay as they are.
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
        """Makes and evicts copies on `devices` (default: any), as the accesses so far suggest.

        `matrix` is as `P2PCapabilityDetector.matrix` gives it. `replica` hands out the new copies.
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
        return await in_thread(self.optimize_placement, devices, matrix)

    def replica(self, buffer: Any, device: DeviceLike) -> P2PBuffer:
        """The copy of `buffer` that `device` should use now: its own, or else the nearest.

        It has the buffer's shape, and is read and written as any copy is.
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
        """The time inside coherence calls, as a percentage of the time since the first `track`."""
        elapsed = time.perf_counter() - self._first_tracked
        return min(100.0, 100 * self._domain.counts.seconds / elapsed) if elapsed > 0 else 0.0

    def statistics(self) -> CoherenceStatistics:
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

    def _until_synchronized(self, buffer: Any, on_conflict: Policy | str | None) -> Steps[None]:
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
