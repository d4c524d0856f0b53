"""`DeviceBufferPool`: one device's memory, handed out three ways."""

import logging
import math
import os
import weakref
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from peerlane import _native
from peerlane._arguments import KIB, MIB, at_least, round_up, size_text
from peerlane._arrays import tracking
from peerlane._arrays.buffer import P2PBuffer, streaming, view_of
from peerlane._arrays.hazards import finish_transfers
from peerlane._devices import quarantine, registry
from peerlane._devices.cuda import frameworks
from peerlane._devices.device import Device, DeviceCapabilities, Memory
from peerlane._devices.host import host_near
from peerlane._devices.mapping import Mapping
from peerlane._devices.quarantine import BRIEFLY
from peerlane._devices.registry import DeviceLike
from peerlane._errors import OutOfMemoryError
from peerlane._memory.mapped import map_file
from peerlane._memory.store import Store
from peerlane._native import View
from peerlane._runtime import interrupts
from peerlane._runtime.component import Component, in_thread, live_components

_BYTE = np.dtype(np.uint8)
_LEAST_ALIGNMENT = 256
_LEAST_GROWTH = 64 * KIB
_FAR_AHEAD = 128 * MIB
_CATCH_UP_SECONDS = 0.5
_LARGEST_SIZE = 2**62
# Before it grows past this multiple of its peak use, a pool gives back what it has cached.
_MOST_RESERVED_OF_PEAK = 1.22


@dataclass(frozen=True)
class PoolStatistics:
    device: Device
    allocated_bytes: int
    """Device memory in live buffers, as it was asked for."""
    cached_bytes: int
    """Free, and ready for reuse."""
    reserved_bytes: int
    """Taken from the system: the two above, padding, and what others may still be using."""
    peak_bytes: int
    """The highest `allocated_bytes` so far."""
    mapped_bytes: int
    """Files in live buffers. They count toward no other size, nor toward the limit."""
    active_buffers: int
    allocations: int
    deallocations: int
    hit_rate: float
    """The share of allocations that were served from the cache, from 0 to 1."""
    pinned_bytes: int = 0
    """The part of `reserved_bytes` that is for pinned buffers."""


class _Cache(NamedTuple):
    """One kind of a device's memory: ordinary or pinned."""

    heap: _native.Heap
    store: Store


@dataclass
class _MappedCounts:
    allocations: int = 0
    deallocations: int = 0
    nbytes: int = 0


class _MappedBlock:
    """Owns one buffer's use of a mapped file, and counts it."""

    def __init__(self, mapping: Mapping, nbytes: int, counts: _MappedCounts) -> None:
        self._mapping, self._nbytes, self._counts = mapping, nbytes, counts
        counts.allocations += 1
        counts.nbytes += nbytes

    def __del__(self) -> None:
        self._counts.deallocations += 1
        self._counts.nbytes -= self._nbytes


class DeviceBufferPool(Component):
    """Allocates buffers on one device, and reuses their memory. Their contents start undefined.

    Buffers stay valid when their pool is closed.
    """

    def __init__(
        self,
        device: DeviceLike,
        capabilities: DeviceCapabilities | None = None,
        *,
        limit: int | None = None,
        logger: logging.Logger | None = None,
    ) -> None:
        self._device = registry.device(device)
        memory = self._device.backend.memory
        self._large_page = memory.large_page_size
        if capabilities is None:
            capabilities = self._device.capabilities
        self._limit = at_least(0, "limit", capabilities.memory_bytes if limit is None else limit)
        alignment = at_least(1, "alignment", capabilities.alignment)
        if alignment.bit_count() != 1 or alignment > self._large_page:
            raise ValueError(
                f"alignment must be a power of two up to {self._large_page}, not {alignment}"
            )
        self._alignment = max(alignment, _LEAST_ALIGNMENT)
        self._page = max(self._alignment, memory.page_size)
        self._start_empty()
        super().__init__(logger, "memory")

    @property
    def device(self) -> Device:
        return self._device

    @property
    def limit(self) -> int:
        return self._limit

    def __repr__(self) -> str:
        return (
            f"<DeviceBufferPool on {self._device}, {self._counters.allocated_bytes} bytes in use>"
        )

    def allocate(self, nbytes: int, *, pooled: bool = True, pinned: bool = False) -> P2PBuffer:
        """A `uint8` buffer. Unless `pooled`, its memory is new and goes back to the system.

        GPUs copy to and from a `pinned` host buffer without staging.
        """
        heap = self._cache(True).heap if pinned else self._heap
        view = heap.take(nbytes) if pooled else None
        return P2PBuffer(
            view if view is not None else self._allocate_slowly(nbytes, pooled, pinned)
        )

    async def aallocate(
        self, nbytes: int, *, pooled: bool = True, pinned: bool = False
    ) -> P2PBuffer:
        view = self._cache(pinned).heap.take(nbytes) if pooled else None
        if view is None:
            view = await in_thread(self._allocate_slowly, nbytes, pooled, pinned)
        return P2PBuffer(view)

    def allocate_streaming(self, nbytes: int, chunk_size: int) -> P2PBuffer:
        """A buffer whose `chunks()` can be used while the rest of it is still being filled."""
        chunk_size = at_least(1, "chunk_size", chunk_size)
        return streaming(view_of(self.allocate(nbytes)), chunk_size)

    async def aallocate_streaming(self, nbytes: int, chunk_size: int) -> P2PBuffer:
        chunk_size = at_least(1, "chunk_size", chunk_size)
        return streaming(view_of(await self.aallocate(nbytes)), chunk_size)

    def allocate_memory_mapped(
        self, nbytes: int, path: str | os.PathLike[str] | None = None
    ) -> P2PBuffer:
        """A buffer over the start of a sparse file: `path`, or else a temporary one.

        It may be larger than memory. An existing file keeps its contents and is never shortened.
        A GPU's pool gives a buffer on the nearest host device, since that is where files are.
        """
        nbytes = at_least(0, "nbytes", nbytes)
        self._check_open()
        mapping = map_file(nbytes, path)
        owner = _MappedBlock(mapping, nbytes, self._mapped)
        layout = host_near(self._device), _BYTE, mapping.address, (nbytes,), (1,)
        return P2PBuffer(_native.make_view(owner, *layout, mapping.writable, mapping.fd))

    async def aallocate_memory_mapped(
        self, nbytes: int, path: str | os.PathLike[str] | None = None
    ) -> P2PBuffer:
        return await in_thread(self.allocate_memory_mapped, nbytes, path)

    def cleanup(self) -> int:
        """Gives all unused memory back to the system, and returns its size."""
        self._collect()
        self._recall(BRIEFLY)
        with interrupts.Held():
            return sum(store.trim_all() for store in self._stores)

    async def acleanup(self) -> int:
        return await in_thread(self.cleanup)

    def statistics(self) -> PoolStatistics:
        self._collect()
        counters, mapped, stores = self._counters, self._mapped, self._stores
        allocations = counters.allocations + mapped.allocations
        deallocations = counters.deallocations + mapped.deallocations
        return PoolStatistics(
            device=self._device,
            allocated_bytes=counters.allocated_bytes,
            cached_bytes=sum(store.warm.bytes for store in stores),
            reserved_bytes=self._reserved_bytes,
            peak_bytes=counters.peak_bytes,
            mapped_bytes=mapped.nbytes,
            active_buffers=allocations - deallocations,
            allocations=allocations,
            deallocations=deallocations,
            hit_rate=counters.hits / allocations if allocations else 0.0,
            pinned_bytes=sum(store.reserved_bytes for store in stores[1:]),
        )

    @property
    def _reserved_bytes(self) -> int:
        return sum(store.reserved_bytes for store in self._stores)

    def _start_empty(self) -> None:
        self._counters = _native.Counters(min(self._limit, _LARGEST_SIZE))
        self._mapped = _MappedCounts()
        self._stores: list[Store] = []
        on_gpu = not self._device.capabilities.host_accessible
        self._caches = {False: self._new_cache(self._device.backend.memory, streams_reach=on_gpu)}
        self._heap = self._caches[False].heap
        # A pool that is dropped should not leave its cache to its last buffer.
        self._shut = weakref.finalize(self, _shut, self._counters, self._stores)
        self._shut.atexit = False

    def _cache(self, pinned: bool) -> _Cache:
        if pinned and True not in self._caches:
            with self._lock:
                if True not in self._caches:
                    memory = self._device.backend.pinned_memory
                    self._caches[True] = (
                        self._new_cache(memory, streams_reach=True)
                        if memory
                        else self._caches[False]
                    )
        return self._caches[bool(pinned)]

    def _new_cache(self, memory: Memory, *, streams_reach: bool) -> _Cache:
        self._stores.append(store := Store(memory, self._limit))
        settings = self._device, _BYTE, store, self._alignment, streams_reach, memory.joinable
        return _Cache(_native.Heap(self._counters, store.warm, *settings), store)

    def _collect(self) -> None:
        _native.reap()
        for store in self._stores:
            store.collect()

    def _recall(self, seconds: float) -> None:
        for store in self._stores:
            quarantine.recall_all(store.memory.watch_streams, seconds)

    def _allocate_slowly(self, nbytes: int, pooled: bool, pinned: bool) -> View:
        nbytes, cache = at_least(0, "nbytes", nbytes), self._cache(pinned)
        try:
            return self._try_to_allocate(cache, nbytes, pooled)
        except OutOfMemoryError:
            if nbytes > self._limit:
                raise
        # Transfers and streams may be all that holds some closed buffers.
        finish_transfers(self._device.id)
        tracking.collect()
        self._recall(math.inf)
        return self._try_to_allocate(cache, nbytes, pooled)

    def _try_to_allocate(self, cache: _Cache, nbytes: int, pooled: bool) -> View:
        self._collect()
        # A host that runs far ahead of its streams waits for them, but never for good.
        dropped = cache.store.quarantine
        far_ahead = dropped.nbytes > max(_FAR_AHEAD, 2 * self._counters.peak_bytes)
        dropped.recall(_CATCH_UP_SECONDS if far_ahead else 0)
        if pooled and (view := cache.heap.take(nbytes)) is not None:
            return view
        quarantine.recall_all(dropped.watch, but=dropped)  # such as those of closed pools
        with self._lock:
            self._check_open()
            if pooled and (view := cache.heap.take(nbytes)) is not None:
                return view
            try:
                with interrupts.Held():
                    return self._grow(cache, nbytes, pooled)
            except OutOfMemoryError as error:
                cause = str(error)
            except OSError as error:
                cause = f"the system says '{error.strerror}' (see ulimit -a)"
        raise OutOfMemoryError(
            f"cannot allocate {size_text(nbytes)} on {self._device}: {cause}; "
            "close other buffers, raise that limit, or use allocate_memory_mapped()"
        )

    def _grow(self, cache: _Cache, nbytes: int, pooled: bool) -> View:
        in_use = self._counters.allocated_bytes + nbytes
        if in_use > self._limit:
            raise self._over_limit()
        peak = max(self._counters.peak_bytes, in_use)
        step = self._growth_step(peak) if pooled else self._page
        size = round_up(nbytes or 1, step)
        self._trim_to(int(min(peak, _LARGEST_SIZE) * _MOST_RESERVED_OF_PEAK) - size)
        room = round_up(self._limit, self._page)
        if self._reserved_bytes + size > room:
            step, size = self._page, round_up(nbytes or 1, self._page)
            if not self._trim_to(room - size):
                raise self._over_limit()
        try:
            address = cache.store.commit(size, step)
        except OutOfMemoryError:
            empty_caches(self._device)
            address = cache.store.commit(size, step)
        used = round_up(nbytes or 1, self._alignment) if pooled else size
        cache.store.warm.add(address + used, size - used)
        self._log.debug("%s: reserved %d more bytes", self._device, size)
        return cache.heap.adopt(address, used, nbytes, pooled)

    def _growth_step(self, peak: int) -> int:
        """Large pages are far cheaper, once the pool is big enough for their rounding."""
        step = 1 << max(peak // 8, _LEAST_GROWTH).bit_length() - 1
        return max(min(step, self._large_page), self._page)

    def _trim_to(self, reserved_bytes: int) -> bool:
        # Splitting a large page is the last resort.
        for unit in (self._large_page, self._page):
            for store in self._stores:
                store.trim(max(0, self._reserved_bytes - max(0, reserved_bytes)), unit)
        return self._reserved_bytes <= reserved_bytes

    def _over_limit(self) -> OutOfMemoryError:
        held = sum(store.held_bytes for store in self._stores)
        kept = sum(store.warm.bytes for store in self._stores if not store.memory.discardable)
        return OutOfMemoryError(
            f"the pool's limit is {size_text(self._limit)}, "
            f"with {size_text(self._counters.allocated_bytes)} in use "
            f"and {size_text(self._reserved_bytes)} reserved"
            + (f", of which {size_text(held)} until other processes close it" if held else "")
            + (f"; this kernel cannot take back {size_text(kept)} between buffers" if kept else "")
        )

    def _release(self) -> None:
        _native.reap()
        self._shut()
        self._recall(BRIEFLY)

    def _after_fork(self) -> None:
        super()._after_fork()
        self._shut()
        self._start_empty()
        self._counters.closed = self._closed


def empty_caches(device: Device) -> None:
    """Has every pool, and on a GPU PyTorch too, give back the unused memory of this device."""
    on_host = device.capabilities.host_accessible
    for pool in live_components():
        if isinstance(pool, DeviceBufferPool) and (
            pool.device == device or (on_host and pool.device.capabilities.host_accessible)
        ):
            pool.cleanup()
    if not on_host:
        quarantine.recall_all(device.backend.memory.watch_streams, BRIEFLY)
        frameworks.empty_cache()


def _shut(counters: _native.Counters, stores: list[Store]) -> None:
    counters.closed = True
    for store in stores:
        store.close()
