"""`P2PBufferFactory`: buffers on any device, empty or filled."""

import contextlib
import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Unpack

from peerlane._arguments import at_least, extents, integer, overridden
from peerlane._arrays import dtypes, views
from peerlane._arrays.buffer import P2PBuffer, is_exposed, streaming, view_of
from peerlane._arrays.foreign import users_of
from peerlane._buffers.options import BufferKeywords, P2PBufferOptions
from peerlane._devices import registry
from peerlane._devices.callers import on_callers_streams
from peerlane._devices.device import Device
from peerlane._devices.links import is_trusted
from peerlane._devices.registry import DeviceLike
from peerlane._memory.pool import DeviceBufferPool, PoolStatistics
from peerlane._memory.pools import Pools
from peerlane._native import View
from peerlane._runtime.component import Component, in_thread
from peerlane._runtime.jobs import until_done
from peerlane._runtime.waiting import Steps, block, suspend
from peerlane._topology.detector import P2PCapabilityDetector
from peerlane._transfer.checks import checked_range
from peerlane._transfer.scheduler import P2PTransferScheduler, fill
from peerlane._transfer.strategy import StrategyLike
from peerlane._transfer.transfer import Transfer, job_of, until_followed

_DEFAULTS = P2PBufferOptions()


@dataclass(frozen=True)
class P2PConnection:
    """A connection is a pair of devices, with the traffic between them in both directions."""

    a: Device
    """This is the device whose id sorts first."""
    b: Device
    """This is the other device."""
    direct: bool
    """This is true if the two devices have a direct link."""
    transfers: int
    """This many transfers between the two devices have succeeded."""
    bytes: int
    """Those transfers have moved this many bytes."""


@dataclass(frozen=True)
class ConnectionStatistics:
    """These are the counters of the traffic between different devices."""

    total_connections: int
    """This many pairs of devices have been connected or used."""
    active_connections: int
    """This many of the pairs have a direct link. It is 0 once the factory is closed."""
    transfers: int
    """This many transfers have succeeded, over all pairs."""
    bytes: int
    """Those transfers have moved this many bytes."""
    connections: tuple[P2PConnection, ...]
    """There is one entry for each pair."""


@dataclass(frozen=True)
class _Order:
    """A buffer to be made, with its arguments checked."""

    pool: DeviceBufferPool
    shape: tuple[int, ...]
    dtype: dtypes.DType
    options: P2PBufferOptions

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def _memory(self) -> dict[str, bool]:
        return {"pooled": self.options.pooled, "pinned": self.options.pinned}

    def allocate(self) -> P2PBuffer:
        return self._shaped(self.pool.allocate(self.nbytes, **self._memory))

    async def aallocate(self) -> P2PBuffer:
        return self._shaped(await self.pool.aallocate(self.nbytes, **self._memory))

    def _shaped(self, memory: P2PBuffer) -> P2PBuffer:
        view = views.dense(view_of(memory), self.dtype, self.shape)
        chunk_size = self.options.chunk_size
        return streaming(view, chunk_size) if chunk_size else P2PBuffer(view)


class P2PBufferFactory(Component):
    """The buffer factory makes buffers on any device, either empty or as copies of arrays.

    You normally use the one in `fabric.buffers`. It keeps one pool for each device.

    Args:
        detector: The detector that probes links. By default the factory makes its own. One that you
            pass stays open when the factory is closed.
        scheduler: The scheduler that fills the buffers. It is made and closed as `detector` is.
        memory_limit: The most bytes that each device's pool may hold. The default is the device's
            memory.
        logger: The logger to use instead of `peerlane.buffers`.
    """

    def __init__(
        self,
        detector: P2PCapabilityDetector | None = None,
        *,
        scheduler: P2PTransferScheduler | None = None,
        memory_limit: int | None = None,
        logger: logging.Logger | None = None,
    ) -> None:
        super().__init__(logger, "buffers")
        limit = None if memory_limit is None else at_least(0, "memory_limit", memory_limit)
        self._detector = detector or self._own(P2PCapabilityDetector(logger=logger))
        self._scheduler = scheduler or self._own(
            P2PTransferScheduler(self._detector, logger=logger)
        )
        self._pools = self._own(Pools(limit, logger))
        self._direct: dict[frozenset[Device], bool] = {}

    def __repr__(self) -> str:
        devices = ", ".join(pool.device.id for pool in self._pools.all())
        return f"<P2PBufferFactory with pools on {devices or 'no device'}>"

    def pool(self, device: DeviceLike) -> DeviceBufferPool:
        """Returns the pool from which this factory's buffers on `device` come."""
        self._check_open()
        return self._pools.on(registry.device(device))

    def create_empty(
        self,
        device: DeviceLike,
        shape: Any,
        dtype: Any = "uint8",
        options: P2PBufferOptions | None = None,
        **overrides: Unpack[BufferKeywords],
    ) -> P2PBuffer:
        """Returns a new buffer with undefined contents.

        Args:
            device: The device to allocate on, such as `"cpu:0"` or `"cuda:0"`.
            shape: An integer, or a sequence of integers.
            dtype: A NumPy dtype, a PyTorch dtype or the name of one, such as `"bfloat16"`.
            options: The buffer's options.
            **overrides: Fields of `P2PBufferOptions`, such as `pinned=True` for host memory that a
                GPU can copy directly.

        Raises:
            OutOfMemoryError: The pool's limit or the device's memory does not allow it.
        """
        return self._order(device, shape, dtype, options, overrides).allocate()

    async def acreate_empty(
        self,
        device: DeviceLike,
        shape: Any,
        dtype: Any = "uint8",
        options: P2PBufferOptions | None = None,
        **overrides: Unpack[BufferKeywords],
    ) -> P2PBuffer:
        """This is the async version of `create_empty`. Cancelling it drops the buffer."""
        return await self._order(device, shape, dtype, options, overrides).aallocate()

    def create(
        self,
        source: Any,
        device: DeviceLike,
        options: P2PBufferOptions | None = None,
        **overrides: Unpack[BufferKeywords],
    ) -> P2PBuffer:
        """Returns a copy of an array on a device.

        You may change the source as soon as the call returns. For a `P2PBuffer` that has no export,
        the call returns at once and the copy runs in the background. For other arrays the call
        waits for the copy, except that on a GPU it makes the array's CUDA stream wait instead where
        it can.

        Args:
            source: A `P2PBuffer`, or any array that `peerlane.wrap` takes.
            device: The device of the copy, such as `"cpu:0"` or `"cuda:0"`.
            options: The buffer's options.
            **overrides: Fields of `P2PBufferOptions`, which override `options`: `direct`, `pooled`,
                `pinned`, `asynchronous` and `chunk_size`.

        Returns:
            A contiguous buffer with the source's shape and dtype. Reading it waits for the copy.

        Raises:
            OutOfMemoryError: The pool's limit or the device's memory does not allow it.
            TransferError: The call waited for the copy, and the copy failed.

        Example:
            ```python
            weights = fabric.buffers.create(np.ones((4, 8), np.float32), "cpu:1")
            assert weights.device == "cpu:1" and weights.numpy().sum() == 32
            ```
        """
        view = view_of(source)
        return self._copy(
            source, view, 0, self._order(device, view.shape, view.dtype, options, overrides)
        )

    @on_callers_streams
    async def acreate(
        self,
        source: Any,
        device: DeviceLike,
        options: P2PBufferOptions | None = None,
        **overrides: Unpack[BufferKeywords],
    ) -> P2PBuffer:
        """This is the async version of `create`. Cancelling it cancels the copy."""
        view = view_of(source)
        order = self._order(device, view.shape, view.dtype, options, overrides)
        return await self._acopy(source, view, 0, order)

    def create_slice(
        self,
        source: Any,
        device: DeviceLike,
        start: int,
        count: int,
        options: P2PBufferOptions | None = None,
        **overrides: Unpack[BufferKeywords],
    ) -> P2PBuffer:
        """Returns a flat copy of `count` elements of the flattened source, from element `start` on.

        In all other ways it works as `create` does.

        Raises:
            IndexError: The range goes past the end of the source.
        """
        view = view_of(source)
        start, count = checked_range("source", view.size, start, integer("count", count))
        return self._copy(
            source, view, start, self._order(device, count, view.dtype, options, overrides)
        )

    @on_callers_streams
    async def acreate_slice(
        self,
        source: Any,
        device: DeviceLike,
        start: int,
        count: int,
        options: P2PBufferOptions | None = None,
        **overrides: Unpack[BufferKeywords],
    ) -> P2PBuffer:
        """This is the async version of `create_slice`. Cancelling it cancels the copy."""
        view = view_of(source)
        start, count = checked_range("source", view.size, start, integer("count", count))
        order = self._order(device, count, view.dtype, options, overrides)
        return await self._acopy(source, view, start, order)

    def connect(self, a: DeviceLike, b: DeviceLike) -> bool:
        """Probes and enables the direct link between two devices, in both directions.

        The first transfer does this too, so call it only to pay that cost early or to get the
        answer.

        Returns:
            Whether both directions are direct, and either verified or trusted.
        """
        self._check_open()
        ends = registry.device(a), registry.device(b)
        both = self._detector.connect(*ends), self._detector.connect(*reversed(ends))
        direct = all(link.direct and (link.verified or is_trusted(*ends)) for link in both)
        if ends[0] != ends[1]:
            self._direct[frozenset(ends)] = direct
        return direct

    async def aconnect(self, a: DeviceLike, b: DeviceLike) -> bool:
        """This is the async version of `connect`. Cancelling ends only the wait."""
        return await in_thread(self.connect, registry.device(a), registry.device(b))

    def pool_statistics(self) -> list[PoolStatistics]:
        """Returns the statistics of each device's pool."""
        return [pool.statistics() for pool in self._pools.all()]

    def connection_statistics(self) -> ConnectionStatistics:
        """Returns the traffic between different devices, as this factory's scheduler counts it."""
        known = {ends: (direct, 0, 0) for ends, direct in self._direct.copy().items()}
        for pair in self._scheduler.statistics().pairs:
            if pair.source != pair.target:
                ends = frozenset((pair.source, pair.target))
                direct, transfers, nbytes = known.get(ends, (pair.direct, 0, 0))
                known[ends] = direct, transfers + pair.transfers, nbytes + pair.bytes
        connections = tuple(
            P2PConnection(min(ends, key=str), max(ends, key=str), *counts)
            for ends, counts in known.items()
        )
        return ConnectionStatistics(
            total_connections=len(connections),
            active_connections=0 if self._closed else sum(each.direct for each in connections),
            transfers=sum(each.transfers for each in connections),
            bytes=sum(each.bytes for each in connections),
            connections=connections,
        )

    def _order(
        self,
        device: DeviceLike,
        shape: Any,
        dtype: Any,
        options: P2PBufferOptions | None,
        overrides: BufferKeywords,
    ) -> _Order:
        if options is None:
            options = _DEFAULTS
        elif not isinstance(options, P2PBufferOptions):
            raise TypeError(f"options must be a P2PBufferOptions, not {options!r}")
        if overrides:
            options = overridden(options, overrides)
        resolved = dtypes.resolve(dtype)
        full_shape = extents(shape) + resolved.shape
        if min(full_shape, default=0) < 0:
            raise ValueError(f"a shape cannot have a negative extent: {full_shape}")
        return _Order(self.pool(device), full_shape, resolved.base, options)

    def _copy(self, source: Any, view: View, start: int, order: _Order) -> P2PBuffer:
        buffer = order.allocate()
        with self._filling(buffer, source, view, start, order.options) as until_safe:
            block(until_safe)
        return buffer

    async def _acopy(self, source: Any, view: View, start: int, order: _Order) -> P2PBuffer:
        await self._detector.aconnect(view.device, order.pool.device)
        buffer = await order.aallocate()
        with self._filling(buffer, source, view, start, order.options) as until_safe:
            await suspend(until_safe)
        return buffer

    @contextlib.contextmanager
    def _filling(
        self, buffer: P2PBuffer, source: Any, view: View, start: int, options: P2PBufferOptions
    ) -> Iterator[Steps[None]]:
        """Starts the copy, and gives what the caller has to wait for. An error cancels it."""
        strategy: StrategyLike = None if options.direct else "host_staged"
        transfer = fill(self._scheduler, P2PBuffer(view), buffer, start, buffer.size, strategy)
        try:
            yield _until_safe(transfer, view, is_exposed(source), options.asynchronous)
        except BaseException:
            transfer.cancel()
            buffer.close()
            raise


def _until_safe(transfer: Transfer, source: View, exposed: bool, asynchronous: bool) -> Steps[None]:
    """Waits until other code may change the source."""
    if asynchronous and not exposed:
        return
    if asynchronous and not source.device.capabilities.host_accessible:
        users = users_of([(source.device, source.owner)])
        if users.streams and not users.unnamed:
            yield from until_followed(transfer, users.streams)
            return
    yield from until_done([job_of(transfer)])
    transfer.result()
