"""`MappedChannel`: this process's mapping of a channel, its counters, and allocation in it."""

from __future__ import annotations

import functools
import math
import queue
import time
import weakref
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from peerlane import _native
from peerlane._arguments import KIB, MIB, round_up, size_text
from peerlane._channels.options import Spec
from peerlane._channels.pinned import PinnedBlocks
from peerlane._channels.segments import Segments
from peerlane._devices.device import Device
from peerlane._devices.host import HostMemory, host_device
from peerlane._devices.mapping import HUGE_PAGE
from peerlane._errors import OutOfMemoryError
from peerlane._memory import forks
from peerlane._native import BlockRef, Channel, Policy
from peerlane._runtime.waiting import Steps, calling

if TYPE_CHECKING:
    from peerlane._channels.endpoint import Endpoint
    from peerlane._channels.file import ChannelFile

_CHECK_EVERY = 4 * MIB  # reading the system's free memory takes as long as filling a megabyte
_COMMIT_FROM, _COMMIT_STEP = 64 * KIB, 128 * MIB
_SLOW_TO_BACK = 2 * MIB
_REMEDY = "send less at a time, or drop arrays that have been received"
HEADER_BYTES = 64  # of a message in the ring, at most
LOCK_SECONDS = 1.0  # a call that must not wait still gives a lock's holder this long
STOPPED_HOLDER = "a process that is stopped holds the queue's lock"

_native.keep_block_refs_with(forks.keep_for_children)


class ReaderState(NamedTuple):
    taken: int
    taken_bytes: int
    dropped: int
    latency_nanoseconds: int
    latency_samples: int
    pid: int
    abandoned: bool


class State(NamedTuple):
    sent: int
    sent_bytes: int
    staged: int
    refused: int
    capacity: int
    ring_bytes: int
    readers: list[ReaderState]

    def slowest(self) -> int | None:
        """The number of the reader that holds senders up the most, if any does."""
        numbers = [number for number, each in enumerate(self.readers) if not each.abandoned]
        return min(numbers, key=lambda number: self.readers[number].taken, default=None)

    def backlog(self, number: int) -> tuple[int, int]:
        reader = self.readers[number]
        return max(0, self.sent - reader.taken), max(0, self.sent_bytes - reader.taken_bytes)


class MappedChannel(Channel):
    def __init__(self, file: ChannelFile, spec: Spec) -> None:
        options, first = spec.options, spec.destinations[0]
        policy = Policy[options.backpressure.upper()]
        limits = options.capacity, options.max_bytes, policy, len(spec.destinations), spec.broadcast
        super().__init__(file, spec.region, *limits)
        self.endpoints: weakref.WeakSet[Endpoint] = weakref.WeakSet()
        self.host = host_device(int(first.device[len("cpu:") :]) if first.on_host else 0)
        self.segments = Segments(self, spec.region, file.descriptor_store)
        self.pinned = PinnedBlocks(self)
        self._unchecked = 0
        forks.users.add(self)

    def state(self) -> State:
        *counts, readers = self.counters()
        return State._make([*counts, list(map(ReaderState._make, readers))])

    def new_block_ref(self, size: int, deadline: float, *, trims: bool = False) -> BlockRef:
        """Allocates host memory. With `trims`, free blocks that do not fit are given back first."""
        try:
            if size > _CHECK_EVERY and size > self.host.capabilities.memory_bytes:
                raise OutOfMemoryError("that is more than the machine has")
            block_ref = self.allocate(size, with_grace(deadline))
            if not block_ref.cold:
                return block_ref
            try:
                if trims:
                    self.trim()
                self.back(block_ref.address, min(block_ref.nbytes, round_up(size, HUGE_PAGE)))
                return block_ref
            except BaseException:
                block_ref.mark_cold()
                del block_ref
                raise
        except TimeoutError:
            raise queue.Full(STOPPED_HOLDER) from None
        except OutOfMemoryError as error:
            cause = str(error)
        except OSError as error:
            cause = f"the system says '{error.strerror}' (see ulimit -a)"
        raise OutOfMemoryError(f"no room in a queue for {size_text(size)}: {cause}; {_REMEDY}")

    def warm(self, sizes: Iterable[int], deadline: float, *, trims: bool = False) -> Steps[None]:
        """Puts memory behind free blocks for the large sizes, which is too slow for a loop."""
        most = self.host.capabilities.memory_bytes  # more is refused at once
        if not (large := [size for size in sizes if _SLOW_TO_BACK <= size <= most]):
            return
        held = list(map(self.reuse, large))
        if missing := [size for size, block_ref in zip(large, held, strict=True) if not block_ref]:
            allocate = functools.partial(self.new_block_ref, deadline=deadline, trims=trims)
            yield from calling(lambda: len(list(map(allocate, missing))))

    def trim(self) -> int:
        """Gives free memory back, and returns its size. It does not outwait a stopped process."""
        try:
            return self.trim_by(with_grace(0))
        except TimeoutError:
            return 0

    def fit_ring(self, room: int, deadline: float) -> int:
        """Resizes it for its backlog and `room` more bytes. Returns the bytes that this frees."""
        try:
            state = self.state()
            backlogs = map(state.backlog, range(len(state.readers)))
            backlog = max(count * HEADER_BYTES + nbytes for count, nbytes in backlogs)
            self._check_headroom(min(backlog, state.ring_bytes) + room)
            return self.resize(room, with_grace(deadline))
        except TimeoutError:
            raise queue.Full(STOPPED_HOLDER) from None
        except (OutOfMemoryError, OSError) as error:
            raise OutOfMemoryError(f"a queue cannot grow ({error}); give it a capacity") from None

    def new_gpu_block_refs(
        self, gpu: Device, sizes: Sequence[int], deadline: float
    ) -> list[BlockRef]:
        """Allocates and maps GPU memory. Raises `DeviceError` or `OSError` where it cannot."""
        # A call that must not wait still waits for its own copy, and so for this as well.
        deadline = with_grace(deadline) if deadline else math.inf
        try:
            block_refs = self.segments.allocate(gpu, sizes, deadline)
        except TimeoutError:
            raise queue.Full(STOPPED_HOLDER) from None
        self.segments.address_of(block_refs[0], gpu, deadline)
        return block_refs

    def back(self, address: int, size: int) -> None:
        """Puts memory behind bytes of a block, which may lose their contents."""
        self._check_headroom(size)
        memory = self.host.backend.memory
        if size >= _COMMIT_FROM and isinstance(memory, HostMemory):
            memory.place(address, size)
            for done in range(0, size, _COMMIT_STEP):
                memory.commit(address + done, min(_COMMIT_STEP, size - done))

    def _check_headroom(self, size: int) -> None:
        self._unchecked += size
        if self._unchecked >= _CHECK_EVERY:
            self.reclaim(now=False)
            available, bound = self.host.backend.memory.headroom()
            if size > available and size > available + self.trim():
                raise OutOfMemoryError(f"{bound} leaves room for {size_text(available)}")
            self._unchecked = 0

    def reclaim(self, *, now: bool) -> None:
        """Frees what processes that have gone were holding."""
        forks.let_go()
        self.sweep(now)


def with_grace(deadline: float) -> float:
    """Returns the time until which a call with this deadline waits for a lock."""
    return max(deadline, time.monotonic() + LOCK_SECONDS)
