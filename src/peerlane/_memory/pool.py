"""`DeviceBufferPool`: one device's memory, handed out three ways."""

import logging
import math
import os
import weakref
from dataclasses import dataclass
from pathlib import Path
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
    """These are the counters of one pool."""

    device: Device
    """The pool is on this device."""
    allocated_bytes: int
    """Live buffers have asked for this many bytes."""
    cached_bytes: int
    """This many bytes are free and ready for reuse."""
    reserved_bytes: int
    """The pool has taken this many bytes from the system.

    They are the allocated and the cached bytes, padding, and memory that other processes or CUDA
    streams may still be using.
    """
    peak_bytes: int
    """This is the highest `allocated_bytes` so far."""
    mapped_bytes: int
    """Live buffers map this many bytes of files. They count toward no other size or limit."""
    active_buffers: int
    """This many allocations are still in use."""
    allocations: int
    """This many buffers have been allocated."""
    deallocations: int
    """This many buffers have been freed."""
    hit_rate: float
    """This share of the allocations was served from the cache, from 0 to 1."""
    pinned_bytes: int = 0
    """This many of the `reserved_bytes` are for pinned buffers."""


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
    """A pool allocates `uint8` buffers on one device, and reuses their memory.

    You normally get one from `fabric.pool(device)`. Use a buffer's `view` and `reshape` for another
    dtype or shape. Buffers stay valid when their pool is closed.

    Args:
        device: The device to allocate on.
        capabilities: The source of the alignment and of the default limit, in place of the device's
            own capabilities.
        limit: The most bytes that the pool may hold. The default is the device's memory.
        logger: The logger to use instead of `peerlane.memory`.

    Example:
        ```python
        with fabric.pool("cpu:0").allocate(4096) as buffer:
            buffer.view("float32").numpy()[:] = 1
        ```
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
        """The pool allocates on this device."""
        return self._device

    @property
    def limit(self) -> int:
        """The pool may hold at most this many bytes."""
        return self._limit

    def __repr__(self) -> str:
        return (
            f"<DeviceBufferPool on {self._device}, {self._counters.allocated_bytes} bytes in use>"
        )

    def allocate(self, nbytes: int, *, pooled: bool = True, pinned: bool = False) -> P2PBuffer:
        """Returns a `uint8` buffer with undefined contents, aligned to at least 256 bytes.

        Args:
            nbytes: The buffer's size.
            pooled: Whether to reuse the pool's memory. If not, the memory is new, and goes back to
                the system afterwards.
            pinned: Whether to pin a host buffer, so that GPUs copy to and from it without staging.
                It does nothing without a GPU.

        Raises:
            OutOfMemoryError: The pool's limit or the device's memory does not allow it, even after
                cached memory was given back and pending transfers have ended.
        """
        heap = self._cache(True).heap if pinned else self._heap
        view = heap.take(nbytes) if pooled else None
        return P2PBuffer(
            view if view is not None else self._allocate_slowly(nbytes, pooled, pinned)
        )

    async def aallocate(
        self, nbytes: int, *, pooled: bool = True, pinned: bool = False
    ) -> P2PBuffer:
        """This is the async version of `allocate`. Cancelling it drops the buffer."""
        view = self._cache(pinned).heap.take(nbytes) if pooled else None
        if view is None:
            view = await in_thread(self._allocate_slowly, nbytes, pooled, pinned)
        return P2PBuffer(view)

    def allocate_streaming(self, nbytes: int, chunk_size: int) -> P2PBuffer:
        """Returns a buffer whose first chunks can be used while the rest is still being filled.

        `P2PBuffer.chunks` has an example. The errors are those of `allocate`.

        Args:
            nbytes: The buffer's size.
            chunk_size: The bytes in each chunk.
        """
        chunk_size = at_least(1, "chunk_size", chunk_size)
        return streaming(view_of(self.allocate(nbytes)), chunk_size)

    async def aallocate_streaming(self, nbytes: int, chunk_size: int) -> P2PBuffer:
        """This is the async version of `allocate_streaming`. Cancelling it drops the buffer."""
        chunk_size = at_least(1, "chunk_size", chunk_size)
        return streaming(view_of(await self.aallocate(nbytes)), chunk_size)

    def allocate_memory_mapped(
        self, nbytes: int | None = None, path: str | os.PathLike[str] | None = None
    ) -> P2PBuffer:
        """Returns a buffer over the start of a file, which may be larger than memory.

        The buffer does not count toward the pool's limit. Transfers read and write the file without
        making it resident, and `P2PBuffer.flush` syncs it to disk. A GPU's pool gives a buffer on
        the nearest host device.

        Args:
            nbytes: The buffer's size. A shorter file is extended sparsely, and a longer one is
                never shortened. Leave it out to reopen an existing file at its own size.
            path: The file, which is made if it does not exist and otherwise keeps its contents. A
                read-only file gives a read-only buffer. The default is a temporary file in
                `TMPDIR`, or else in `/var/tmp`.

        Raises:
            OutOfMemoryError: The disk has too little room.
            ValueError: `path` is not a regular file, or open buffers map a shorter part of it.
            OSError: The file cannot be opened, or `nbytes` is left out and it does not exist.

        Example:
            ```python
            with fabric.pool("cpu:0").allocate_memory_mapped(4096, "blocks.bin") as file:
                fabric.scheduler.schedule(np.ones(4096, np.uint8), file)
                file.flush()
            ```
        """
        if nbytes is None and path is not None:
            nbytes = Path(os.fsdecode(path)).stat().st_size
        nbytes = at_least(0, "nbytes", nbytes)
        self._check_open()
        mapping = map_file(nbytes, path)
        owner = _MappedBlock(mapping, nbytes, self._mapped)
        layout = host_near(self._device), _BYTE, mapping.address, (nbytes,), (1,)
        return P2PBuffer(_native.make_view(owner, *layout, mapping.writable, mapping.fd))

    async def aallocate_memory_mapped(
        self, nbytes: int | None = None, path: str | os.PathLike[str] | None = None
    ) -> P2PBuffer:
        """This is the async version of `allocate_memory_mapped`. Cancelling ends only the wait."""
        return await in_thread(self.allocate_memory_mapped, nbytes, path)

    def cleanup(self) -> int:
        """Gives all unused memory back to the system, and returns its size in bytes."""
        self._collect()
        self._recall(BRIEFLY)
        with interrupts.Held():
            return sum(store.trim_all() for store in self._stores)

    async def acleanup(self) -> int:
        """This is the async version of `cleanup`. Cancelling ends only the wait."""
        return await in_thread(self.cleanup)

    def statistics(self) -> PoolStatistics:
        """Returns the pool's current sizes and counts."""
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
