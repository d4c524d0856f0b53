"""Opens a buffer that a process on another host has shared."""

import threading
import weakref
from dataclasses import replace

import numpy as np

from peerlane._native import make_view
from peerlane._network.agent import Region, Registration
from peerlane._network.client import RemoteRef
from peerlane._network.server import ReferenceState
from peerlane._runtime.component import in_thread
from peerlane._sharing import blocks, offers
from peerlane._sharing.blocks import OpenedBlock
from peerlane._sharing.offers import Offer, Ticket

_lock = threading.Lock()
_opened: "weakref.WeakValueDictionary[tuple[int, str], OpenedBlock]"
_opened = weakref.WeakValueDictionary()  # by session and key
_registered: "weakref.WeakKeyDictionary[Offer, Registration]" = weakref.WeakKeyDictionary()


def open_block(remote_ref: RemoteRef, ticket: Ticket, place: str) -> OpenedBlock:
    """Opens a block, which has one address here, since transfers are ordered by address."""
    key = remote_ref.peer.session, ticket.key
    known = _opened.get(key)
    lent = remote_ref.ask(_lend, ticket, place, known is None)  # it refuses a stale handle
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
    offer = offers.own(ticket.key)
    block = await in_thread(blocks.open_block, ticket, place)
    if not lends:
        return None
    assert offer is not None  # or the block would not have opened
    state.thing, registration = block, _registered.get(offer)
    if not (registration and registration.is_usable):
        layout = np.dtype(np.uint8), block.address, [block.size], [1]
        view = make_view(block, block.device, *layout, True, -1)
        registration = _registered[offer] = Registration(state.node.agent, view)
    return state.lend(registration), block.device.id
