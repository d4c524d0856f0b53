"""Pins the host blocks through which a GPU's messages pass, so that they need no staging.

A GPU goes on using pinned pages after any process has given their block back to the system. So a
block is pinned in a mapping of its own, which nothing else can mistake for the block, and that is
used only while the channel has given no large block back.
"""

import os
import weakref
from typing import TYPE_CHECKING

import numpy as np

from peerlane import _native
from peerlane._channels.segments import in_thread
from peerlane._devices import pinning
from peerlane._devices.device import Arena
from peerlane._native import BlockRef, Channel, View

if TYPE_CHECKING:
    from peerlane._channels.channel import MappedChannel

_BYTE = np.dtype(np.uint8)


class PinnedBlocks:
    """This process's pinned mappings of one channel's blocks."""

    def __init__(self, channel: "MappedChannel") -> None:
        self._channel: MappedChannel = weakref.proxy(channel)
        self._arenas: dict[int, Arena | None] = {}  # by the block's address; None if it is unpinned
        self._valid_for = os.getpid(), channel.punches

    def view_of(self, block_ref: BlockRef) -> View | None:
        """Returns the bytes of a block in pinned memory, or None if they are not pinned.

        Pinning takes longer than staging one copy, so it waits until a block is used again.
        """
        address, nbytes = block_ref.address, block_ref.nbytes
        if nbytes < Channel.PINNED_FROM:
            return None
        self.refresh()
        arenas = self._arenas
        if address not in arenas:
            arenas[address] = None
        elif arenas[address] is None and pinning.can_spare(nbytes):
            try:
                mapping = self._channel.map_again(address, nbytes)
            except OSError:  # the process has all the mappings that it may
                return None
            arenas[address] = pinning.pin_arena(mapping)
        if (arena := arenas[address]) is None:
            return None
        owner, host = (block_ref, arena), self._channel.host
        return _native.make_view(owner, host, _BYTE, arena.address, [nbytes], [1], True, -1)

    def refresh(self) -> None:
        """Unpins all blocks if any may have been given back."""
        if self._valid_for != (os.getpid(), self._channel.punches):
            self.clear()

    def clear(self, seconds: float = 0) -> None:
        """Unpins all blocks on a thread, which it waits for up to `seconds`."""
        now = os.getpid(), self._channel.punches
        # In this order, so that no other thread finds the old ones valid.
        gone, self._arenas = self._arenas, {}
        self._valid_for = now
        if pinned := list(filter(None, gone.values())):
            del gone
            in_thread(pinned.clear).join(seconds)
