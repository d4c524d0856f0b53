"""The way that a queue's streams take, and what their two ends know of each other.

Streams have a ring and a depot of their own, beside the queue's. So neither `get` nor a
back-pressure policy meets a piece, and what is left of a broken stream can be dropped at no cost to
any message. A stream is an *opening*, whose place in that ring is the stream's number, and then its
pieces. Each end holds a lease for as long as it takes part, which no way of leaving can outlast.
"""

from __future__ import annotations

from collections.abc import Callable
from queue import Empty, Full
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from peerlane._channels import packing
from peerlane._channels.endpoint import OTHER_END
from peerlane._channels.watcher import SWEEP_SECONDS, Notification
from peerlane._errors import OutOfMemoryError
from peerlane._native import Channel, Lease, Refusal, Role
from peerlane._runtime.waiting import Steps

if TYPE_CHECKING:
    from peerlane._queues.queue import P2PMessageQueue

_Result = TypeVar("_Result")

OPENING = packing.BYTES  # as a kind of message
SENDER = Channel.MOST_READERS  # as a party; the others are the readers' numbers

_FIRST_LEASE = 1 << 20  # clear of the members'
_NUMBERS = 1 << 24  # of streams, before their leases repeat
_DYING_SECONDS = 0.02


Entry = tuple[Any, packing.Form, int, int, int, int]
"""An array's name and form; where its bytes are in the piece, their count, how many came before
them, and how many there are in all."""


class Index(NamedTuple):
    """What a piece holds."""

    stream: int
    number: int
    entries: list[Entry]
    last: bool
    failure: str | None


class Lane:
    """One end's use of it, for one stream."""

    def __init__(self, queue: P2PMessageQueue, role: Role, timeout: Any) -> None:
        if queue.options.dtype is not None:
            raise TypeError("a queue of records has no streams; make one without a dtype")
        queue._deadline(True, timeout)
        queue._join(role)
        self.queue, self.pieces, self._role, self._timeout = queue, queue._pieces(), role, timeout
        self.channel, self.cargo = self.pieces._join(role)
        self._file = queue._open_file()
        self._first_byte = self.pieces._spec.stretch * Channel.SPAN + _FIRST_LEASE

    def deadline(self) -> float:
        return self.queue._deadline(True, self._timeout)

    def until(self, attempt: Callable[[], _Result | Refusal], awaited: str) -> Steps[_Result]:
        """Repeats `attempt` until it is not refused. It polls too: a lease notifies nobody."""
        deadline = self.deadline()
        try:
            return (yield from self.pieces._until(self._role, attempt, deadline, SWEEP_SECONDS))
        except (Empty, Full) as error:
            raise type(error)(f"a stream timed out waiting for {awaited} ({error})") from None

    def lease(self, leases: list[Lease], party: int, stream: int | None) -> bool:
        """Adds one on its part in a stream, or without one, on its turn. False if that is taken."""
        try:
            return add_lease(leases, self._file.fd, self._byte(party, stream), only=True)
        except OSError as error:
            raise OutOfMemoryError(f"cannot begin a stream: {error}; see ulimit -a") from None

    def takes_part(self, party: int, stream: int | None) -> bool:
        return Lease.is_held(self._file.fd, self._byte(party, stream))

    def leave(self, leases: list[Lease]) -> None:
        leases.clear()
        for role in Role:
            self.channel.ring(role)

    def report_death(self, *, now: bool = False) -> None:
        """Raises `PeerLostError` for one at the other end that the handle has not heard of."""
        channel = self.queue._join(self._role)[0]
        channel.sweep(now)
        self.queue._report_death(self._role, *channel.deaths(OTHER_END[self._role]))

    def report_death_of_leaver(self) -> Steps[None]:
        """A dying process gives up its leases one by one, so its membership may take a moment."""
        self.report_death(now=True)
        yield Notification(self.channel, self._role, self.channel.arm(self._role), _DYING_SECONDS)
        self.report_death(now=True)

    def _byte(self, party: int, stream: int | None) -> int:
        row = 0 if stream is None else 1 + stream % _NUMBERS
        return self._first_byte + row * (SENDER + 1) + party


def add_lease(leases: list[Lease], fd: int, byte: int, *, only: bool) -> bool:
    """No bytecode runs between the lock and the list, so Ctrl-C cannot strand the lock."""
    count, locked = len(leases), filter((0).__le__, map(Lease.lock, [fd], [byte], [only]))
    leases.extend(map(Lease, locked, [False]))
    return len(leases) > count
