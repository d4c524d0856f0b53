"""Handles of pooled buffers, for other processes."""

from dataclasses import dataclass

from peerlane import _native
from peerlane._devices import registry, streams
from peerlane._memory.dtypes import DType
from peerlane._memory.users import Borrowed, fences_for
from peerlane._native import View
from peerlane._sharing.blocks import OpenedBlock, open_block
from peerlane._sharing.offers import Ticket


@dataclass(frozen=True, repr=False)
class BufferHandle:
    """Small and picklable. It opens for as long as the buffer's owner holds the buffer."""

    ticket: Ticket
    device: str
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    def __repr__(self) -> str:
        return f"<BufferHandle of {self.dtype} {self.shape} on {self.device}>"


def handle_of(view: View) -> BufferHandle:
    """The caller has waited for the view's transfers."""
    streams.wait(fences_for(view))
    memory = view.owner.memory if isinstance(view.owner, Borrowed) else None
    if isinstance(memory, OpenedBlock):
        ticket, start = memory.ticket, memory.address
    elif place := _native.mark_shared(view.owner):
        store, start, size = place
        ticket = store.share(start, size).ticket(view)
    else:
        raise TypeError(
            "only a pool's memory can be shared or pickled, and this buffer is a wrapped array, a "
            "mapped file or part of a message; copy it with create(), or put it in a queue"
        )
    device = view.device.uuid or view.device.id
    return BufferHandle(ticket, device, view.dtype, view.shape, view.strides, view.address - start)


def open_view(handle: BufferHandle) -> View:
    if not isinstance(handle, BufferHandle):
        raise TypeError(f"a handle comes from fabric.share(), and {handle!r} is none")
    device = registry.device(handle.device)
    block = open_block(handle.ticket, device)
    layout = handle.dtype, block.address + handle.offset, handle.shape, handle.strides
    return _native.make_view(Borrowed(block, device), device, *layout, True, -1)
