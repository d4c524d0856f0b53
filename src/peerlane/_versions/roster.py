"""Who subscribes to a publisher, and which version each has. It is kept in rank 0's slot."""

import os
import socket
from dataclasses import astuple, dataclass

from peerlane._channels import locks
from peerlane._errors import OutOfMemoryError
from peerlane._native import Lease, Role
from peerlane._versions import records
from peerlane._versions.slot import AnySlot, RemoteSlot, Slot

_FIRST_RECORD = 1


@dataclass(frozen=True)
class SubscriberInfo:
    """A living subscriber, as its publisher sees it."""

    label: str | None
    host: str
    pid: int
    version: int
    """The one that it has pulled, or 0."""

    @classmethod
    def here(cls, label: str | None) -> "SubscriberInfo":
        return cls(label, socket.gethostname(), os.getpid(), 0)

    def __str__(self) -> str:
        labelled = "" if self.label is None else f"{self.label!r}, "
        return f"{labelled}process {self.pid} on {self.host}, at version {self.version}"


class Seat:
    """A subscriber's entry, which is listed until this is dropped or its process ends."""

    def __init__(self, slot: Slot, info: SubscriberInfo) -> None:
        self.process, self._slot, self._leases = os.getpid(), slot, list[Lease]()
        self._fields = astuple(info)[:-1]
        for self._number in range(locks.SEATS):
            if Lease.add_to(self._leases, slot.fd, locks.CLAIMED + self._number, only=True):
                break
        else:
            raise OutOfMemoryError(f"a publisher takes {locks.SEATS} subscribers; close some")
        self.report(info.version)  # first, or it would be listed as the last one in this seat
        Lease.add_to(self._leases, slot.fd, locks.SEATED + self._number, only=False)
        slot.notify(Role.SENDS)

    def report(self, version: int) -> None:
        records.write(self._slot.fd, _FIRST_RECORD + self._number, (*self._fields, version))
        self._slot.notify(Role.SENDS)


def listed(slot: AnySlot) -> list[SubscriberInfo]:
    if isinstance(slot, RemoteSlot):
        return list(slot.subscribers)
    fd = slot.fd
    taken = [seat for seat in range(locks.SEATS) if Lease.is_held(fd, locks.SEATED + seat)]
    return [SubscriberInfo(*records.read(fd, _FIRST_RECORD + seat)) for seat in taken]
