"""A channel's GPU memory: its segments, this process's mappings of them, and what was dropped.

Every change to the segments makes its `segment_revision` odd before it, and even after it.
A sender keeps a block only if the revision is even, and the one at which it saw that segment. So
nobody begins to use a segment that is being removed, even if the remover dies half-way.

A change also shows that some process needs memory. Receivers then free what they have dropped.
"""

import contextlib
import functools
import math
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from typing import TYPE_CHECKING, Any

from peerlane._arguments import MIB, round_up, size_text
from peerlane._arrays.foreign import Borrowed
from peerlane._channels.descriptors import DescriptorStore, Segment
from peerlane._devices import quarantine
from peerlane._devices.cuda import gpus
from peerlane._devices.device import Arena, Device
from peerlane._devices.polling import poll
from peerlane._devices.quarantine import Quarantine
from peerlane._errors import DeviceError, OutOfMemoryError, starting_threads
from peerlane._memory.pool import empty_caches
from peerlane._native import BlockRef, Role

if TYPE_CHECKING:
    from peerlane._channels.channel import MappedChannel

FIRST_SEGMENT = 16 * MIB
_RECALL_SECONDS = 0.01  # spent on dropped arrays before a queue grows
_PATIENCE_SECONDS = 1.0  # for memory that receivers or kernels may be about to let go of
_SIGNAL_SECONDS = 0.1

_Mapping = tuple[Arena, int]  # with its address


class Segments:
    def __init__(
        self, channel: "MappedChannel", index: int, descriptor_store: DescriptorStore | None
    ) -> None:
        """Without a descriptor store there are no segments, and receivers upload into pools."""
        self._channel: MappedChannel = weakref.proxy(channel)
        self._index, self._descriptor_store = index, descriptor_store
        self._segments: list[Segment] = []  # the one that was last used first
        self._revision = 0
        self._mappings: dict[int, Future[_Mapping]] = {}  # by space
        self._addresses: dict[int, int] = {}  # of those that are ready
        self._quarantines: dict[Device, Quarantine] = {}
        self._pid = os.getpid()

    # Blocks

    def allocate(self, gpu: Device, sizes: Sequence[int], deadline: float) -> list[BlockRef]:
        """Raises `DeviceError` or `OSError` if this process cannot use that GPU's memory."""
        if not gpu.capabilities.shareable:
            raise DeviceError(f"{gpu} cannot share memory between processes")
        if block_refs := self._place(gpu, sizes, deadline):
            return block_refs
        self._channel.reclaim(now=True)
        quarantine.recall_all(gpu.backend.memory.watch_streams, _RECALL_SECONDS)
        while not (block_refs := self._place(gpu, sizes, deadline)):
            needed = sum(round_up(size or 1, 256) for size in sizes)
            if self._make_room(gpu, needed, deadline):
                self._grow(gpu, needed, deadline)
        return block_refs

    def address_of(self, block_ref: BlockRef, gpu: Device, deadline: float = math.inf) -> int:
        start = self._addresses.get(block_ref.space) or self._map(block_ref.space, gpu, deadline)
        return start + block_ref.address

    def owner_of(self, memory: object, nbytes: int, gpu: Device) -> Borrowed:
        """The owner for views of what a receiver gets, which counts against the queue's bounds."""
        if (dropped := self._quarantines.get(gpu)) is None:
            tell = functools.partial(_state_quarantined, weakref.ref(self))
            dropped = Quarantine(gpu.backend.memory.watch_streams, tell)
            dropped = self._quarantines.setdefault(gpu, dropped)
        return Borrowed(memory, nbytes, dropped)

    # Giving back

    def recall(self, from_bytes: int = 1, seconds: float = 0) -> None:
        """Frees the arrays that this process has dropped, once they come to `from_bytes`."""
        for dropped in list(self._quarantines.values()):
            if dropped.unasked_bytes >= from_bytes:
                dropped.recall_in_background(seconds)

    def trim(self) -> int:
        """Removes the segments that hold nothing, or only dropped arrays. Returns their size."""
        self.recall(0, quarantine.BRIEFLY)
        freed = self._remove_empty()
        if self._segments:
            self._ask_receivers(math.inf)
            time.sleep(quarantine.BRIEFLY)
            freed += self._remove_empty()
        return freed

    def refresh(self) -> None:
        """Learns of other processes' changes, and unmaps what they have removed."""
        if self._channel.segment_revision != self._revision:
            if gone := self._forget_removed():
                in_thread(gone.clear)
            self.recall()

    def _most_awaited(self) -> tuple[int, int]:
        counts = [each.awaited() for each in list(self._quarantines.values())]
        return max(counts, key=lambda count: count[1])

    def _ask_receivers(self, deadline: float) -> None:
        """Has those that wait free what they have dropped. The others do so in their next call."""
        with self._changing(deadline):
            pass
        self._channel.notify(Role.RECEIVES)

    def _remove_empty(self, deadline: float = math.inf) -> int:
        self.refresh()
        held = {  # whole, so that no sender finds room in one meanwhile
            each: block_refs
            for each in self._segments
            if (
                block_refs := self._channel.allocate_in(
                    each.space, each.size, [each.size], deadline
                )
            )
        }
        if not held:
            return 0
        with self._changing(deadline) as present:
            removed = [each for each in held if present.pop(each, None) is not None]
        self._channel.notify(Role.RECEIVES)  # those who wait there unmap them too
        in_thread(self._forget_removed().clear).join(_PATIENCE_SECONDS)
        return sum(each.size for each in removed)

    def _forget_removed(self) -> list[object]:
        """Returns their mappings."""
        assert self._descriptor_store is not None
        mapped, revision = list(self._mappings), self._channel.segment_revision
        segments = [each for each in self._descriptor_store.segments() if each.queue == self._index]
        self._segments, self._revision = segments, revision
        gone = set(mapped) - {each.space for each in segments}
        for space in gone:
            self._addresses.pop(space, None)
        return [self._mappings.pop(space, None) for space in gone]

    # The segments

    def _place(self, gpu: Device, sizes: Sequence[int], deadline: float) -> list[BlockRef]:
        """Returns nothing if no segment has room."""
        while True:
            if self._channel.segment_revision % 2:
                with self._changing(deadline):  # waits for that change, or ends a dead process's
                    pass
            self.refresh()
            segments, revision, block_refs = self._segments, self._revision, []
            for each in segments:
                if each.gpu == gpu.uuid and (
                    block_refs := self._channel.allocate_in(each.space, each.size, sizes, deadline)
                ):
                    if each is not segments[0]:
                        segments[:] = sorted(segments, key=each.__ne__)
                    break
            if self._channel.segment_revision == revision and not revision % 2:
                return block_refs

    def _make_room(self, gpu: Device, needed: int, deadline: float) -> bool:
        """Returns True if the GPU has room for a new segment, and False to look again first."""
        memory = gpus.backend_of(gpu).memory

        def has_room() -> bool:
            return round_up(needed, memory.page_size) <= memory.headroom()[0]

        def has_made_room() -> bool:
            if self._place(gpu, [needed], deadline):
                return True
            self._remove_empty(deadline)
            return has_room()

        if not has_room():
            empty_caches(gpu)
        if not has_room() and self._segments:
            self._ask_receivers(deadline)
        if has_room():
            return True
        if poll(has_made_room, _PATIENCE_SECONDS if self._segments else 0):
            return False
        available, bound = memory.headroom()
        raise OutOfMemoryError(
            f"no room in a queue for {size_text(needed)} on {gpu}: {bound} is "
            f"{size_text(available)}; send less at a time, or have receivers drop their arrays "
            "and call get() or cleanup()"
        )

    def _grow(self, gpu: Device, needed: int, deadline: float) -> None:
        """Segments grow with the queue, so that there are few of them."""
        memory = gpus.backend_of(gpu).memory
        available = memory.headroom()[0]
        total = sum(each.size for each in self._segments if each.gpu == gpu.uuid)
        ample = min(max(FIRST_SEGMENT, total // 2), available // 2)
        size = round_up(max(needed, ample), memory.page_size)
        fd = memory.create_shared(size)
        try:
            with self._changing(deadline) as present:
                space = self._channel.segment_revision
                present[Segment(self._index, space, size, str(gpu.uuid))] = fd
        finally:
            os.close(fd)

    @contextlib.contextmanager
    def _changing(self, deadline: float) -> Iterator[dict[Segment, int]]:
        """Gives the segments with their descriptors, for the block to change."""
        assert self._descriptor_store is not None
        with self._descriptor_store.locked(deadline), self._descriptor_store.opened() as present:
            self._channel.segment_revision = self._channel.segment_revision + 1 | 1
            yield present
            self._descriptor_store.replace(present)
            self._channel.segment_revision += 1

    def _map(self, space: int, gpu: Device, deadline: float) -> int:
        if self._pid != os.getpid():  # a forked child has neither the mappings nor their threads
            self._mappings, self._pid = {}, os.getpid()
        mine: Future[_Mapping] = Future()
        if (mapping := self._mappings.setdefault(space, mine)) is mine:
            try:
                in_thread(_adopt, self._descriptor_store, self._index, space, gpu, mine)
            except BaseException:
                del self._mappings[space]
                raise
        while not wait([mapping], min(_SIGNAL_SECONDS, deadline - time.monotonic())).done:
            if time.monotonic() >= deadline:
                raise queue.Full(f"new memory for the queue waits for the kernels on {gpu}")
        if mapping.exception():
            self._mappings.pop(space, None)
        self._addresses[space] = start = mapping.result()[1]
        return start


def in_thread(function: Callable[..., object], *arguments: Any) -> threading.Thread:
    """Starts a thread for a call that maps or unmaps memory.

    Those may wait for running kernels, past any timeout and Ctrl-C.
    """
    thread = threading.Thread(target=function, args=arguments, name="peerlane-map", daemon=True)
    with starting_threads():
        thread.start()
    return thread


def _adopt(
    descriptor_store: DescriptorStore, index: int, space: int, gpu: Device, done: Future[_Mapping]
) -> None:
    try:
        with descriptor_store.opened() as present:
            (segment,) = (each for each in present if each[:2] == (index, space))
            fd = os.dup(present[segment])
        try:
            mapping = gpu.backend.memory.adopt(([segment.size], 0), [fd])
        finally:
            os.close(fd)
    except Exception as error:
        done.set_exception(error)
    else:
        done.set_result(mapping)


def _state_quarantined(segments: "weakref.ref[Segments]") -> None:
    """Tells the senders how much this process holds back."""
    if not (own := segments()):
        return
    stated = None
    with contextlib.suppress(ReferenceError):  # the queue has gone
        # Another thread may have stated a newer count between this one's counting and its stating.
        while stated != (count := own._most_awaited()):  # noqa: SLF001
            own._channel.set_quarantined(*count)  # noqa: SLF001
            stated = count
