"""Handles of pooled buffers, for other processes."""

import math
from dataclasses import dataclass

from peerlane import _native
from peerlane._arrays.dtypes import DType
from peerlane._arrays.foreign import Borrowed, fences_for
from peerlane._devices import streams
from peerlane._devices.cuda import gpus
from peerlane._devices.device import Device
from peerlane._errors import StaleHandleError
from peerlane._native import View
from peerlane._sharing.blocks import OpenedBlock, open_block
from peerlane._sharing.offers import Ticket


@dataclass(frozen=True, repr=False)
class BufferHandle:
    """A handle lets another process open a buffer's memory. It is small and picklable.

    It comes from `Fabric.share`, and `Fabric.open` opens it for as long as the owner holds the
    buffer.
    """

    ticket: Ticket
    """The ticket says how to reach the owner. It is not meant for other code."""
    device: str
    """This names the buffer's device: by UUID for a GPU, and otherwise by id."""
    dtype: DType
    """This is the buffer's dtype."""
    shape: tuple[int, ...]
    """This is the buffer's shape."""
    strides: tuple[int, ...]
    """These are the buffer's strides, in bytes."""
    offset: int
    """The buffer starts this many bytes into the shared block of memory."""

    def __repr__(self) -> str:
        return f"<BufferHandle of {self.dtype} {self.shape} on {self.device}>"


def handle_of(view: View) -> BufferHandle:
    """The caller has waited for the view's transfers."""
    streams.wait(fences_for(view))
    memory = view.owner.memory if isinstance(view.owner, Borrowed) else view.owner
    device = view.device.uuid or view.device.id
    if isinstance(memory, OpenedBlock):
        ticket, device, start = memory.ticket, memory.place, memory.address
    elif place := _native.mark_shared(memory):
        store, start, size = place
        ticket = store.share(start, size).ticket(view)
    else:
        raise TypeError(
            "only a pool's memory can be shared or pickled, and this buffer is a wrapped array, a "
            "mapped file or part of a message; copy it with create(), or put it in a queue"
        )
    return BufferHandle(ticket, device, view.dtype, view.shape, view.strides, view.address - start)


def open_view(handle: BufferHandle) -> View:
    if not isinstance(handle, BufferHandle):
        raise TypeError(f"a handle comes from fabric.share(), and {handle!r} is none")
    block = open_block(handle.ticket, handle.device)
    if not _lies_within(handle, block.size):
        raise StaleHandleError(f"{handle!r} is damaged: it exceeds its memory; ask for it again")
    layout = handle.dtype, block.address + handle.offset, handle.shape, handle.strides
    dropped = None
    if block.device.kind == "cuda":
        dropped = gpus.backend_of(block.device).memory.quarantine
        give_back(block.device)  # their owners may be waiting for them
    return _native.make_view(Borrowed(block, block.size, dropped), block.device, *layout, True, -1)


def give_back(gpu: Device) -> None:
    """Ends the leases on the blocks that were opened and dropped, once no stream can touch them."""
    gpus.backend_of(gpu).memory.quarantine.recall_in_background()


def _lies_within(handle: BufferHandle, size: int) -> bool:
    if len(handle.shape) != len(handle.strides) or min(handle.shape, default=0) < 0:
        return False
    # With an empty axis or a stride of zero, few bytes can claim numbers that overflow the core's.
    claimed = math.prod(filter(None, handle.shape)) * handle.dtype.itemsize
    if handle.offset < 0 or max(claimed, handle.offset, *map(abs, handle.strides)) >= 1 << 63:
        return False
    reaches = [(n - 1) * stride for n, stride in zip(handle.shape, handle.strides, strict=True)]
    first = handle.offset + sum(reach for reach in reaches if reach < 0)
    last = handle.offset + sum(reach for reach in reaches if reach > 0)
    return 0 in handle.shape or 0 <= first <= last <= size - handle.dtype.itemsize
