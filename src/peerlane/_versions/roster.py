"""Who subscribes to a publisher, and which version each has. It is kept in rank 0's slot."""

import itertools
import os
import socket
from dataclasses import astuple, dataclass, field
from typing import NamedTuple

from peerlane._channels import locks
from peerlane._errors import OutOfMemoryError
from peerlane._native import Lease, Role
from peerlane._versions import records
from peerlane._versions.slot import AnySlot, RemoteSlot, Slot

_FIRST_RECORD = 1


@dataclass(frozen=True)
class SubscriberInfo:
    """Describes one connected subscriber, as `Publisher.subscribers` lists it."""

    label: str | None
    """The `label` that was given to `subscribe`, or None."""
    host: str
    """The name of the subscriber's host."""
    pid: int
    """The id of the subscriber's process, on its host."""
    version: int
    """The version that the subscriber has pulled, or 0 if it has no complete version."""
    id: int = field(default=0, compare=False, repr=False)
    """A random number that tells this subscriber from others with the same label and process."""

    @classmethod
    def here(cls, label: str | None) -> "SubscriberInfo":
        """Returns the entry for a new subscriber in this process, with this label, at version 0."""
        return cls(label, socket.gethostname(), os.getpid(), 0, int.from_bytes(os.urandom(8)))

    def __str__(self) -> str:
        labelled = "" if self.label is None else f"{self.label!r}, "
        return f"{labelled}process {self.pid} on {self.host}, at version {self.version}"


class Seat:
    """A subscriber's entry, which is listed until this is dropped or its process ends.

    The record stays after that, so that the publisher can still see what has been pulled.
    """

    def __init__(self, slot: Slot, info: SubscriberInfo) -> None:
        self.process, self._slot, self._leases = os.getpid(), slot, list[Lease]()
        self._before, self._id = astuple(info)[:3], info.id
        latest = max(1, slot.status().whole.number)
        outdated = (seat for seat in range(locks.SEATS) if not _has_pulled(slot, seat, latest))
        for self._number in itertools.chain(outdated, range(locks.SEATS)):
            if Lease.add_to(self._leases, slot.fd, locks.CLAIMED + self._number, only=True):
                break
        else:
            raise OutOfMemoryError(f"a publisher takes {locks.SEATS} subscribers; close some")
        self.report(info.version)  # first, or it would be listed as the last one in this seat
        Lease.add_to(self._leases, slot.fd, locks.SEATED + self._number, only=False)
        slot.notify(Role.SENDS)

    def report(self, version: int) -> None:
        record = *self._before, version, self._id
        records.write(self._slot.fd, _FIRST_RECORD + self._number, record)
        self._slot.notify(Role.SENDS)


class Roster(NamedTuple):
    present: list[SubscriberInfo]
    departed: list[SubscriberInfo]
    """Subscribers that have closed or ended, and whose seats have not been taken since."""

    def have_pulled(self, version: int) -> int:
        """Counts the subscribers that have pulled a version, or a later one.

        Departed ones count only while no present one lags. Otherwise a restarted worker, counted
        twice, could stand in for the one that lags.
        """
        ready = sum(each.version >= version for each in self.present)
        if ready < len(self.present) or not version:
            return ready
        departed = {each.id for each in self.departed if each.version >= version}
        return ready + len(departed - {each.id for each in self.present})


def read(slot: AnySlot | None) -> Roster:
    if slot is None or isinstance(slot, RemoteSlot):
        return Roster(*map(list, slot.roster if slot else ((), ())))
    taken = [seat for seat in range(locks.SEATS) if Lease.is_held(slot.fd, locks.SEATED + seat)]
    free = (_entry(slot, seat) for seat in range(locks.SEATS) if seat not in taken)
    present = [_entry(slot, seat) for seat in taken]
    # Seats are taken from the lowest up, so the first unused one ends the search.
    return Roster(list(filter(None, present)), list(filter(None, itertools.takewhile(bool, free))))


def _entry(slot: Slot, seat: int) -> SubscriberInfo | None:
    record = records.read(slot.fd, _FIRST_RECORD + seat)
    return SubscriberInfo(*record) if record else None


def _has_pulled(slot: Slot, seat: int, version: int) -> bool:
    return (entry := _entry(slot, seat)) is not None and entry.version >= version
