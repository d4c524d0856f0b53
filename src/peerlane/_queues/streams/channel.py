"""The channel that carries a queue's streams, and what their two ends know of each other.

Streams have a channel of their own, beside that of the messages. So neither `get` nor a
back-pressure policy meets a piece, and what is left of a broken stream can be dropped at no cost to
any message. A stream is an opening message, whose place in the channel is the stream's number, and
then its pieces. Each end holds a lease while it takes part, which no way of leaving can outlast.
"""

import contextlib
from collections.abc import Callable
from queue import Empty, Full
from typing import Any, NamedTuple, TypeVar

from peerlane._arrays import forms
from peerlane._channels import locks, packing
from peerlane._channels.channel import with_grace
from peerlane._channels.endpoint import Endpoint
from peerlane._channels.watcher import SWEEP_SECONDS, Notification
from peerlane._errors import OutOfMemoryError
from peerlane._native import Lease, Refusal, Role
from peerlane._runtime.waiting import Steps

_Result = TypeVar("_Result")

OPENING = packing.BYTES  # as a kind of message
_DYING_SECONDS = 0.02

Entry = tuple[Any, forms.Form, int, int, int, int]
"""An array's name and form; where its bytes are in the piece, their count, how many came before
them, and how many there are in all."""


class Index(NamedTuple):
    """What a piece holds."""

    stream: int
    number: int
    entries: list[Entry]
    last: bool
    failure: str | None


class StreamChannels:
    """One end's use of a queue's two channels, for one stream."""

    def __init__(self, messages: Endpoint, pieces: Endpoint, role: Role, timeout: Any) -> None:
        if messages.spec.options.dtype is not None:
            raise TypeError("a queue of records has no streams; make one without a dtype")
        self.messages, self.pieces, self._role, self._timeout = messages, pieces, role, timeout
        messages.join(role, deadline := self.deadline())
        self.channel, self.codec, _ = pieces.join(role, deadline)
        self._file = messages.file

    def deadline(self) -> float:
        return self.messages.spec.deadline(True, self._timeout)

    def until(self, attempt: Callable[[], _Result | Refusal], awaited: str) -> Steps[_Result]:
        """Repeats `attempt` until it is not refused. It polls too: a lease notifies nobody."""
        try:
            return (
                yield from self.pieces.until(self._role, attempt, self.deadline(), SWEEP_SECONDS)
            )
        except (Empty, Full) as error:
            raise type(error)(f"a stream timed out waiting for {awaited} ({error})") from None

    def lease(self, leases: list[Lease], party: int, stream: int | None) -> bool:
        """Adds a lease on the party's part in `stream`, or on its turn if that is None.

        Returns False if another holds it.
        """
        try:
            return Lease.add_to(leases, self._file.fd, self._byte(party, stream), only=True)
        except OSError as error:
            raise OutOfMemoryError(f"cannot begin a stream: {error}; see ulimit -a") from None

    def takes_part(self, party: int, stream: int | None) -> bool:
        return Lease.is_held(self._file.fd, self._byte(party, stream))

    def leave(self, leases: list[Lease]) -> None:
        leases.clear()
        for role in Role:
            self.channel.notify(role)

    def drop_pieces(self, reader: int) -> None:
        """Drops what waits for a reader. If a process is stopped, the next stream skips that."""
        with contextlib.suppress(TimeoutError):
            self.channel.clear(reader, with_grace(0))

    def report_death(self, *, now: bool = False) -> None:
        """Raises `PeerLostError` for a death at the other end that is news to this handle."""
        self.messages.check_peers(self._role, now=now)

    def report_death_of_leaver(self) -> Steps[None]:
        """Looks twice, since a dying process gives up its leases one by one."""
        self.report_death(now=True)
        yield Notification(self.channel, self._role, self.channel.arm(self._role), _DYING_SECONDS)
        self.report_death(now=True)

    def _byte(self, party: int, stream: int | None) -> int:
        return locks.of_stream(self.pieces.spec.region, party, stream)
