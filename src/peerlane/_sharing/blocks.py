"""A pool's block in other processes. Each holds a lease on it, until which it is not reused."""

import contextlib
import os
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from peerlane._devices import registry
from peerlane._devices.device import Arena, Device, Memory
from peerlane._devices.mapping import memory_file
from peerlane._native import Lease
from peerlane._sharing import hosts, offers, rendezvous
from peerlane._sharing.offers import Offer, Ticket

_BLOCKS_IN_A_FILE = 1024  # the kernel searches a file's locks one by one


class _LeaseFile:
    """An empty file, on which each of a process's shared blocks has a byte to lock."""

    def __init__(self) -> None:
        self.fd = memory_file("peerlane-leases")
        weakref.finalize(self, os.close, self.fd).atexit = False
        self.numbers = iter(range(_BLOCKS_IN_A_FILE))


_lease_files: "weakref.WeakValueDictionary[int, _LeaseFile]" = weakref.WeakValueDictionary()


class SharedBlock(Offer):
    """The owner's side. It does not keep the block."""

    def __init__(self, memory: Memory, arena: Arena, address: int, size: int) -> None:
        super().__init__()
        self.arena, self.address = arena, address
        self._memory, self._size = memory, size
        leases = _lease_files.get(os.getpid())
        if leases is None or (number := next(leases.numbers, None)) is None:
            leases = _LeaseFile()
            number, _lease_files[os.getpid()] = next(leases.numbers), leases
        self._leases, self._number = leases, number

    def is_leased(self) -> bool:
        """Tells whether another process has it open. After `withdraw`, no new one can."""
        return Lease.is_held(self._leases.fd, self._number)

    @contextlib.contextmanager
    def answer(self) -> Iterator[tuple[object, list[int]]]:
        fds = [Lease.lock(self._leases.fd, self._number, False)]
        try:
            if offers.own(self.key) is not self:  # after the lock, as `is_leased` comes after this
                raise LookupError(self.key)
            yield (self._size, self._memory.export(self.arena, self.address, self._size, fds)), fds
        finally:
            for fd in fds:
                os.close(fd)


@dataclass
class OpenedBlock:
    """The other side. It keeps the block."""

    ticket: Ticket
    place: str
    """Its device, as its own host knows it."""
    device: Device
    address: int
    size: int
    keepers: object


_opened: "weakref.WeakValueDictionary[str, OpenedBlock]" = weakref.WeakValueDictionary()


def open_block(ticket: Ticket, place: str) -> OpenedBlock:
    """A block has one address in a process, because transfers are ordered by address."""
    subject = f"a buffer on {place}"
    if ticket.is_remote:
        rendezvous.check_version(ticket.version, subject)
        return hosts.network_to(ticket.address, subject).open_block(ticket, place)
    own: Any = offers.own(ticket.key)
    device = registry.device(place)
    (size, extent), (locked, *fds) = ticket.redeem(f"a buffer on {device}")
    try:
        lease = Lease(locked, device.backend.memory.inherited)
        if opened := _opened.get(ticket.key):
            return opened
        arena, address = (
            (own.arena, own.address) if own else device.backend.memory.adopt(extent, fds)
        )
    finally:
        for fd in fds:
            os.close(fd)
    block = OpenedBlock(replace(ticket, hold=""), place, device, address, size, (arena, lease))
    return _opened.setdefault(ticket.key, block)
