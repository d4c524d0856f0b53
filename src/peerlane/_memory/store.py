"""The memory behind a pool: address space, which parts of it are backed, and which are free."""

import os
from dataclasses import dataclass

from peerlane._arguments import GIB, MIB, round_up, size_text
from peerlane._devices.device import Arena, Backend
from peerlane._errors import OutOfMemoryError
from peerlane._memory import forks
from peerlane._native import FreeList

_FIRST_ARENA = GIB  # address space alone, so it costs nothing
_COMMIT_STEP = 128 * MIB  # between two steps, Ctrl-C works and the headroom is read again


@dataclass(frozen=True)
class _HeldBlock:
    """Freed here, but perhaps still in use in a forked child."""

    address: int
    size: int
    pooled: bool
    children: list[forks.Child]


class Store:
    """Every byte of its arenas is in a block, held for a child, warm (backed) or cold (not).

    `release` runs inside destructors, so it takes no lock: each step on a free list is atomic.
    """

    def __init__(self, backend: Backend) -> None:
        self.warm = FreeList()
        self._cold = FreeList()
        self._backend = backend
        self._arenas: list[Arena] = []
        self._address_space = 0
        self._held: dict[int, _HeldBlock] = {}  # by serial number
        self._closed = False
        self._pid = os.getpid()

    @property
    def reserved_bytes(self) -> int:
        return self._address_space - self._cold.bytes

    @property
    def held_bytes(self) -> int:
        return sum(block.size for block in self._held.copy().values())

    def commit(self, size: int, alignment: int) -> int:
        """The address of `size` bytes of new memory. One thread calls this at a time."""
        self._check_headroom(size)
        address = self._cold.take(size, alignment)
        if address is None:
            address = self._reserve(size)
        try:
            for done in range(0, size, _COMMIT_STEP):
                if done:
                    self._check_headroom(size - done)
                self._backend.commit(address + done, min(_COMMIT_STEP, size - done))
        except BaseException:
            self._discard(address, size)
            raise
        return address

    def trim(self, wanted: int, unit: int) -> int:
        """Gives back warm memory in whole `unit`s, the smallest ranges first."""
        trimmed = 0
        while trimmed < wanted and (taken := self.warm.take_up_to(wanted - trimmed, unit)):
            self._discard(*taken)
            trimmed += taken[1]
        return trimmed

    def trim_all(self) -> int:
        return self.trim(self.warm.bytes, self._backend.page_size)

    def release(self, address: int, size: int, serial: int, pooled: bool) -> None:
        """Takes back a block that cannot simply go onto the warm list."""
        if self._pid != os.getpid():
            return
        if children := forks.children_that_see(serial):
            self._held[serial] = _HeldBlock(address, size, pooled, children)
        else:
            self._free(address, size, pooled)

    def collect(self) -> None:
        """Frees the held blocks whose children have gone."""
        held = self._held.copy()  # first, so that none of them is newer than the list of children
        living = forks.living_children()
        for serial, block in held.items():
            if living.isdisjoint(block.children) and self._held.pop(serial, None) is not None:
                self._free(block.address, block.size, block.pooled)

    def close(self) -> None:
        """From now on nothing is cached, and the arenas go with the last block."""
        self._closed = True
        if self._pid == os.getpid():
            self.collect()
            self._shed()

    def _free(self, address: int, size: int, pooled: bool) -> None:
        if pooled:
            self.warm.add(address, size)
        else:
            self._discard(address, size)
        if self._closed:
            self._shed()

    def _shed(self) -> None:
        self.trim_all()
        if self.reserved_bytes == self.held_bytes:  # a child has its own mapping of what it holds
            self._arenas, self._address_space, self._cold = [], 0, FreeList()
            self._held.clear()

    def _discard(self, address: int, size: int) -> None:
        try:
            self._backend.discard(address, size)
        finally:
            self._cold.add(address, size)

    def _reserve(self, size: int) -> int:
        """Adds an arena, and takes its first `size` bytes."""
        needed = round_up(size, self._backend.large_page_size)
        try:
            arena = self._backend.reserve(max(needed, _FIRST_ARENA, self._address_space))
        except OSError:  # perhaps a limit on address space, or on the size of a file
            arena = self._backend.reserve(needed)
        forks.users.add(self)
        self._arenas.append(arena)
        self._address_space += arena.size
        self._cold.add(arena.address + size, arena.size - size)
        return arena.address

    def _check_headroom(self, size: int) -> None:
        available, bound = self._backend.headroom()
        if size > available:
            raise OutOfMemoryError(f"{bound} leaves room for {size_text(available)}")
