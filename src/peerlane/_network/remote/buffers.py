"""Opens a buffer that a process on another host has shared."""

import threading
import weakref
from dataclasses import replace

import numpy as np

from peerlane._native import make_view
from peerlane._network.agent import Region
from peerlane._network.client import RemoteRef
from peerlane._network.server import ReferenceState
from peerlane._runtime.component import in_thread
from peerlane._sharing import blocks
from peerlane._sharing.blocks import OpenedBlock
from peerlane._sharing.offers import Ticket

_lock = threading.Lock()
_opened: "weakref.WeakValueDictionary[tuple[int, str], OpenedBlock]"
_opened = weakref.WeakValueDictionary()  # by session and key


def open_block(remote_ref: RemoteRef, ticket: Ticket, place: str) -> OpenedBlock:
    """A block is registered once, and has one address here, by which transfers are ordered."""
    key = remote_ref.peer.session, ticket.key
    known = _opened.get(key)
    lent = remote_ref.ask(
        _lend, ticket, place, known is None
    )  # a stale handle is refused either way
    if known:
        return known
    view = remote_ref.view(*lent)
    opened = OpenedBlock(
        replace(ticket, hold=""), place, view.device, view.address, view.nbytes, view
    )
    with _lock:
        return _opened.setdefault(key, opened)


async def _lend(
    state: ReferenceState, ticket: Ticket, place: str, lends: bool
) -> tuple[Region, str] | None:
    block = await in_thread(blocks.open_block, ticket, place)
    layout = np.dtype(np.uint8), block.address, [block.size], [1]
    view = make_view(block, block.device, *layout, True, -1)
    return (state.lend(view), block.device.id) if lends else None
