"""`SparseCopy`: blocks of a mirror, in which only some pages hold another host's bytes."""

import enum

import numpy as np
from numpy.typing import NDArray

from peerlane._arguments import MIB
from peerlane._arrays.buffer import view_of
from peerlane._arrays.foreign import Borrowed, Landing
from peerlane._devices.host import host_device
from peerlane._native import BlockRef, View, make_view
from peerlane._network.agent import Agent, Registration
from peerlane._network.versions.pages import PAGES_IN_A_HUGE_PAGE, Mask, Pages
from peerlane._transfer.bundles import Bundle, Numbers
from peerlane._versions.slot import Slot

_LEAST_SPARSE = 8 * MIB

NOTHING = view_of(np.empty(0, np.uint8))
"""It stands in a bundle for a block of which no page is needed."""

Registrations = dict[tuple[int, int, bool], Registration]
"""Those of one process, by a `Version.memory`, the number of a block, and whether it relays."""


class State(enum.IntEnum):
    """What a page holds."""

    UNBACKED = 0
    STALE = 1
    PRESENT = 2


class SparseCopy:
    """Holds the blocks, and one more with the state of each page."""

    def __init__(
        self, slot: Slot, pages: Pages, blocks: list[BlockRef], memory: int, known: Registrations
    ) -> None:
        self.pages, self.blocks, self.memory = pages, blocks, memory
        self._slot, self._registrations = slot, known
        self._states = states_in(blocks, pages)

    @property
    def present(self) -> Mask:
        return np.equal(self._states, State.PRESENT.value)

    def mark_present(self, pages: Mask | Numbers) -> None:
        self._states[pages] = State.PRESENT

    def mark_all_stale(self) -> None:
        self._states[self.present] = State.STALE

    def unbacked(self, pages: Mask) -> Mask:
        """Returns those of the pages that have no memory, rounded up where they are dense."""
        is_unbacked: Mask = self._states == State.UNBACKED.value
        counts = (pages & is_unbacked).reshape(-1, PAGES_IN_A_HUGE_PAGE).sum(axis=1)
        are_dense = np.repeat(counts >= 0.75 * PAGES_IN_A_HUGE_PAGE, PAGES_IN_A_HUGE_PAGE)
        is_unbacked &= pages | are_dense
        return is_unbacked

    def back(self, unbacked: Mask) -> None:
        """Puts memory behind what `unbacked` has returned. That takes a while."""
        for block, offset, size in zip(*self.pages.runs(np.flatnonzero(unbacked)), strict=True):
            self._slot.channel.back(self.blocks[block].address + int(offset), int(size))
        self._states[unbacked] = State.STALE

    def bundle(self) -> Bundle:
        return Bundle(list(map(self._view, range(len(self.pages.sizes)))))

    def register(self, agent: Agent, pages: Mask, *, to_relay: bool) -> list[Registration | None]:
        """Returns a registration for each block that has any of these pages.

        A failure retires those in which pages land, so relaying has others.
        """
        counts = enumerate(self.pages.count_in_blocks(pages).tolist())
        return [self._registration(agent, n, to_relay) if count else None for n, count in counts]

    def landing(self, registrations: list[Registration | None]) -> Bundle:
        """Returns the blocks as another host writes them, through their second mappings."""
        return Bundle(
            [
                _bytes_at(each.region.address, each.region.size, Landing((self, each)))
                if each
                else NOTHING
                for each in registrations
            ]
        )

    def _registration(self, agent: Agent, block: int, to_relay: bool) -> Registration:
        known = self._registrations.get(key := (self.memory, block, to_relay))
        if not (known and known.is_usable):
            known = self._registrations[key] = Registration(agent, self._view(block))
        return known

    def _view(self, block: int) -> View:
        block_ref, size = self.blocks[block], int(self.pages.sizes[block])
        return _bytes_at(block_ref.address, size, Borrowed(block_ref, size, None))


def allocate(slot: Slot, pages: Pages, deadline: float) -> list[BlockRef]:
    """Returns the blocks of a new copy, of which the large ones take no memory yet."""
    channel, are_small = slot.channel, pages.sizes < _LEAST_SPARSE
    blocks = [
        (channel.new_block_ref if is_small else channel.allocate)(size, deadline)
        for size, is_small in zip(pages.sizes.tolist(), are_small, strict=True)
    ]
    blocks.append(channel.new_block_ref(pages.count, deadline))
    states_in(blocks, pages)[:] = np.where(pages.rooms_of(are_small), State.STALE, State.UNBACKED)
    return blocks


def states_in(blocks: list[BlockRef], pages: Pages) -> NDArray[np.uint8]:
    return np.frombuffer(blocks[-1], np.uint8, pages.count)


def _bytes_at(address: int, size: int, owner: object) -> View:
    return make_view(owner, host_device(0), np.dtype(np.uint8), address, [size], [1], True, -1)
