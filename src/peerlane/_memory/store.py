"""The memory behind a pool: address space, which parts of it are backed, and which are free."""

import functools
import itertools
import os
from dataclasses import dataclass

from peerlane._arguments import GIB, MIB, round_up, size_text
from peerlane._devices import system
from peerlane._devices.device import Arena, Memory
from peerlane._devices.quarantine import Quarantine
from peerlane._errors import OutOfMemoryError, naming_limits
from peerlane._memory import forks
from peerlane._native import FreeList
from peerlane._runtime import interrupts
from peerlane._sharing.blocks import SharedBlock

_FIRST_ARENA = GIB  # address space alone, so it costs nothing
_COMMIT_STEP = 128 * MIB  # between two steps, Ctrl-C works and the headroom is read again

_Span = tuple[int, int]  # an address and a size


@dataclass(frozen=True)
class _HeldBlock:
    """Freed here, but perhaps still in use in a forked child, or where it was shared."""

    address: int
    size: int
    pooled: bool
    children: list[forks.Child]
    shared: SharedBlock | None


class Store:
    """Each byte of its arenas is in a block, quarantined, held for others, warm (backed) or cold.

    `release` runs inside destructors, so it takes no lock: each step on a free list is atomic.
    """

    def __init__(self, memory: Memory, limit: int) -> None:
        self.memory = memory
        # An extent goes back only whole, so one small block must not hold much of the limit.
        fraction = round_up(limit // 32 or 1, memory.large_page_size)
        self._step = _COMMIT_STEP if memory.divisible else min(_COMMIT_STEP, fraction)
        self.warm = FreeList()
        self._cold = FreeList()
        self._arenas: list[Arena] = []
        self._address_space = 0
        self._extents: dict[
            int, int
        ] = {}  # the size of each commit, unless the memory is divisible
        self._gap = 0 if memory.joinable else memory.page_size  # keeps free extents from merging
        self.quarantine = Quarantine(memory.watch_streams)
        self._held: dict[int, _HeldBlock] = {}  # by serial number
        self._shared: dict[int, SharedBlock] = {}  # by address
        self._closed = False
        self._pid = os.getpid()

    @property
    def reserved_bytes(self) -> int:
        return self._address_space - self._cold.bytes - self._gap * len(self._extents)

    @property
    def held_bytes(self) -> int:
        return sum(block.size for block in self._held.copy().values())

    def commit(self, size: int, alignment: int) -> int:
        """The address of `size` bytes of new memory. One thread calls this at a time."""
        self._check_headroom(size)
        address = self._cold.take(size + self._gap, alignment)
        if address is None:
            address = self._reserve(size + self._gap)
        step = self._step if self.memory.joinable else size
        extents = {address + done: min(step, size - done) for done in range(0, size, step)}
        if not self.memory.divisible:
            self._extents |= extents
        try:
            for start, length in extents.items():
                if start > address:
                    interrupts.let_through()
                    self._check_headroom(address + size - start)
                self.memory.commit(start, length)
        except BaseException:
            self._discard(address, size)
            if not self.memory.discardable:
                self._drop_if_unused(self._arena_of(address))
            raise
        return address

    def trim(self, wanted: int, unit: int) -> int:
        """Gives back warm memory in whole `unit`s or extents, the smallest ranges first."""
        if self.memory.discardable:
            return self._discard_warm(wanted, unit)
        trimmed = 0
        for arena in sorted(self._arenas, key=lambda arena: arena.size):
            if trimmed < wanted:
                trimmed += self._drop_if_unused(arena)
        return trimmed

    def trim_all(self) -> int:
        return self.trim(self.warm.bytes, self.memory.page_size)

    def release(self, address: int, size: int, serial: int, pooled: bool, lent: bool) -> None:
        """Takes back a block that cannot simply go onto the warm list."""
        if self._pid != os.getpid():
            return
        if shared := self._shared.get(address):
            shared.withdraw()
        if lent:
            again = functools.partial(self.release, address, size, serial, pooled, False)
            self.quarantine.add(size, again)
            return
        children = forks.children_that_see(serial) if self.memory.inherited else []
        self._shared.pop(address, None)
        if children or (shared and shared.is_leased()):
            self._held[serial] = _HeldBlock(address, size, pooled, children, shared)
            if self._closed:
                self._shed()
        else:
            self._free(address, size, pooled)

    @naming_limits()
    def share(self, address: int, size: int) -> SharedBlock:
        if self._pid != os.getpid():
            raise TypeError("only its owner can share a buffer that was inherited by fork; copy it")
        if (shared := self._shared.get(address)) is None:
            shared = SharedBlock(self.memory, self._arena_of(address), address, size)
            shared = self._shared.setdefault(address, shared)
        return shared

    def collect(self) -> None:
        """Frees the held blocks that no other process has any more."""
        held = self._held.copy()  # first, so that none of them is newer than the list of children
        living = forks.living_children()
        for serial, block in held.items():
            if not living.isdisjoint(block.children) or (block.shared and block.shared.is_leased()):
                continue
            if self._held.pop(serial, None) is not None:
                self._free(block.address, block.size, block.pooled)

    def close(self) -> None:
        """Stops caching. The arenas go with the last block."""
        self._closed = True
        if self._pid == os.getpid():
            self.collect()
            self._shed()

    def _discard_warm(self, wanted: int, unit: int) -> int:
        trimmed = 0
        extents = (
            sorted(self._extents.copy().items(), key=lambda extent: -extent[1]) if wanted else []
        )
        while trimmed < wanted and (taken := self._take_warm(wanted - trimmed, unit, extents)):
            self._discard(*taken)
            trimmed += taken[1]
        return trimmed

    def _take_warm(self, most: int, unit: int, untried: list[_Span]) -> _Span | None:
        if self.memory.divisible:
            return self.warm.take_up_to(most, unit)
        while untried:
            address, size = untried.pop()
            if self._extents.get(address) == size and self.warm.remove(address, size):
                return address, size
        return None

    def _free(self, address: int, size: int, pooled: bool) -> None:
        if pooled:
            self.warm.add(address, size)
        elif self.memory.discardable:
            self._discard(address, size)
        else:
            arena = self._arena_of(address)
            self.warm.add(address, size)
            self._drop_if_unused(arena)
        if self._closed:
            self._shed()

    def _shed(self) -> None:
        self.trim_all()
        # Other processes have their own mapping of the held blocks.
        if self.reserved_bytes == self.held_bytes + self.warm.bytes:
            self._discard_warm(self.warm.bytes, self.memory.page_size)
            self._arenas, self._address_space, self._cold = [], 0, FreeList()
            self._held.clear()
            self._extents.clear()

    def _arena_of(self, address: int) -> Arena:
        return next(each for each in self._arenas.copy() if 0 <= address - each.address < each.size)

    def _drop_if_unused(self, arena: Arena) -> int:
        """Gives back a whole arena if all its memory is warm, and returns the size of that."""
        span = range(arena.address, arena.address + arena.size)
        extents = [extent for extent in self._extents.copy().items() if extent[0] in span]
        taken = list(itertools.takewhile(lambda extent: self.warm.remove(*extent), extents))
        if len(taken) < len(extents):
            for extent in taken:
                self.warm.add(*extent)
            return 0
        for extent in taken:
            self._discard(*extent)
        if self._cold.remove(arena.address, arena.size):  # unless a commit has just taken some
            self._address_space -= arena.size
            self._arenas.remove(arena)
        return sum(size for _, size in taken)

    def _discard(self, address: int, size: int) -> None:
        try:
            self.memory.discard(address, size)
        finally:
            for start in range(address, address + size, self._step):
                self._extents.pop(start, None)
            self._cold.add(address, size + self._gap)

    def _reserve(self, size: int) -> int:
        """Adds an arena, and takes its first `size` bytes."""
        needed = round_up(size, self.memory.large_page_size)
        # Where addresses are limited, the rest of the program needs them too.
        ample = min(max(_FIRST_ARENA, self._address_space), system.address_space() // 32)
        if not self.memory.discardable:  # small ones are soon unused, but each has a descriptor
            ample = self._address_space // 8
        try:
            arena = self.memory.reserve(max(needed, round_up(ample, self.memory.large_page_size)))
        except OSError:  # perhaps a limit on address space, or on the size of a file
            arena = self.memory.reserve(needed)
        if self.memory.inherited:
            forks.users.add(self)
        self._arenas.append(arena)
        self._address_space += arena.size
        self._cold.add(arena.address + size, arena.size - size)
        return arena.address

    def _check_headroom(self, size: int) -> None:
        available, bound = self.memory.headroom()
        if size > available:
            raise OutOfMemoryError(f"{bound} leaves room for {size_text(available)}")
