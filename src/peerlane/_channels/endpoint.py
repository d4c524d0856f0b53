"""`Endpoint` joins a channel, sends and takes its messages, and waits for room or for a message."""

import collections
import contextlib
import errno
import math
import queue
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeAlias, TypeVar

from peerlane import _tracing
from peerlane._arguments import size_text
from peerlane._buffers.context import Context
from peerlane._channels import members
from peerlane._channels.channel import (
    HEADER_BYTES,
    LOCK_SECONDS,
    STOPPED_HOLDER,
    MappedChannel,
    with_grace,
)
from peerlane._channels.codec import Codec, OutgoingMessage, check
from peerlane._channels.file import ChannelFile
from peerlane._channels.options import Backpressure, Spec
from peerlane._channels.packing import SLOW_FROM
from peerlane._channels.segments import FIRST_SEGMENT
from peerlane._channels.watcher import ExclusiveNotification, Notification
from peerlane._devices.quarantine import BRIEFLY
from peerlane._errors import ClosedError, OutOfMemoryError, PeerLostError, ShutDown
from peerlane._native import BlockRef, Interest, Port, Refusal, Role
from peerlane._runtime.waiting import Pause, Steps, block, calling
from peerlane._sharing import hosts
from peerlane._sharing.rendezvous import Server
from peerlane._transfer.transfer import until_begun, until_copied

_Result = TypeVar("_Result")

Taken: TypeAlias = tuple[int, bytes, list[BlockRef], int, MappedChannel]
"""A message as it has left the ring: its kind, payload, blocks, checksum and channel."""

OTHER_END = {Role.SENDS: Role.RECEIVES, Role.RECEIVES: Role.SENDS}
_SENDS, _RECEIVES = Role.SENDS, Role.RECEIVES
_AWAITED = {_SENDS: "room", _RECEIVES: "a message"}
_YIELD_SECONDS = 1e-3
_FIRST_PAUSE, _LONGEST_PAUSE = 1e-4, 1e-2


class Member(NamedTuple):
    """What an endpoint has once it has joined. There is a new one whenever its roles change."""

    channel: MappedChannel
    codec: Codec
    roles: frozenset[Role | None]


class Endpoint:
    """Joins a channel on first use, sends and takes its messages, waits on it, and leaves it."""

    def __init__(
        self,
        file: ChannelFile,
        spec: Spec,
        reader: int | None = None,
        context: Context | None = None,
        *,
        subject: str = "queue",
    ) -> None:
        """Takes a `reader` only at the receiving end of a broadcast. Errors name the `subject`."""
        self.member: Member | None = None
        self.spec, self.reader, self._context, self._subject = spec, reader, context, subject
        self._file: ChannelFile | None = file
        self.held_up_by_streams = _held_up_by_streams(spec)
        self.before_leaving: Callable[[], None] | None = None
        """It is called before the endpoint is closed, or its process ends normally."""
        self.deferred: collections.deque[Taken | Exception] = collections.deque()
        """What a failed or interrupted call had taken, and errors behind a batch. It goes first."""
        self.name_server: Server | None = None
        self._name_entry: hosts.Closable | None = None
        self._port = Port()
        self._deaths_seen = dict.fromkeys(Role, 0)
        self._yielded_at = 0.0
        members.endpoints.add(self)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing() and getattr(self, "member", None):
            self._leave()

    @classmethod
    def reopen(
        cls, file: ChannelFile, spec: Spec, reader: int | None, context: Context | None = None
    ) -> Self:
        """Makes one for a process that has been given a handle. Earlier deaths are no news."""
        endpoint = cls(file, spec, reader, context)
        endpoint.take_up()
        endpoint.forget_deaths()
        return endpoint

    def sibling(self, spec: Spec, reader: int | None) -> "Endpoint":
        """Makes another endpoint on the same file, which knows of the same deaths."""
        other = Endpoint(self.file, spec, reader, self._context)
        other._deaths_seen = self._deaths_seen.copy()
        return other

    # Membership

    @property
    def closed(self) -> bool:
        return self._file is None

    @property
    def file(self) -> ChannelFile:
        """Raises `ClosedError` once the endpoint is closed."""
        if (file := self._file) is None:
            raise ClosedError(f"the {self._subject} is closed")
        return file

    def join(self, role: Role | None = None, deadline: float = math.inf) -> Member:
        """Makes this process a member, so that others learn of its death."""
        member = self.member
        if member and role in member.roles:
            return member
        file, spec, reader = self.file, self.spec, self.reader or 0
        if spec.broadcast and role and (role == _SENDS) != (self.reader is None):
            raise TypeError("a broadcast is sent on the queue, and received from its reader(i)")
        try:
            channel = file.attach(spec)
            codec = member.codec if member else Codec(channel, spec, reader, self._context)
            if role == _RECEIVES:
                codec.device()  # a GPU that this process cannot see must not cost it a message
            deadline = with_grace(deadline)
            channel.join(_RECEIVES if self.reader is not None else role or 0, deadline)
            if role == _RECEIVES:
                channel.attend(reader, Interest.RECEIVES, deadline)
        except TimeoutError:
            raise (queue.Empty if role == _RECEIVES else queue.Full)(STOPPED_HOLDER) from None
        except OSError as error:
            cause = "it has all the processes that it can" if error.errno == errno.EUSERS else error
            raise OutOfMemoryError(f"cannot attach to a queue: {cause}; see ulimit -a") from None
        channel.endpoints.add(self)
        self._port.plug(channel, reader, codec.staged, spec.options.dtype is not None)
        roles = frozenset([role, None, *(member.roles if member else ())])
        self.member = member = Member(channel, codec, roles)
        members.leave_at_exit(channel)
        if self.closed:  # by another thread, meanwhile
            self._leave()
            return self.join(role)  # which raises
        return member

    def take_up(self) -> None:
        """Joins before the first call, so that this process's death counts from now on."""
        channel = self.join().channel
        if self.reader is not None:
            channel.attend(self.reader, Interest.HOLDS, math.inf)

    def serve(self, kind: str, name: str, extra: object) -> None:
        """Lets other processes find the file by `name`, until this endpoint is closed."""
        self.name_server = self.file.serve(kind, name, extra)
        if names := hosts.names():
            self._name_entry = names.enter(
                kind, name, (self.file.ticket(None), extra), lambda: True
            )

    def close(self) -> None:
        member, server = self.member, self.name_server
        self._leave()
        if server:
            server.close()
        if member:
            member.codec.close()

    def after_fork(self) -> None:
        """A forked child is no member until it joins."""
        self.member = self.member and self.member._replace(roles=frozenset())
        self.name_server = None
        self.deferred.clear()
        self.forget_deaths()

    def _leave(self) -> None:
        if self.before_leaving:
            self.before_leaving()
        member, self.member, self._file = self.member, None, None
        self.name_server = self._name_entry = self.before_leaving = None
        self._port.plug(None, 0, False, False)
        if member:
            channel = member.channel
            channel.endpoints.discard(self)
            others = [each for each in channel.endpoints if each.member and each.member.roles]
            if not others:
                channel.take_leave()
            elif self.reader is not None and all(each.reader != self.reader for each in others):
                channel.attend(self.reader, Interest.NONE, math.inf)
            for role in Role:
                channel.notify(role)  # other threads may be waiting on this endpoint

    # The other end

    def check_peers(self, role: Role, *, now: bool = False) -> None:
        """Raises `PeerLostError`, once for each process that has been killed at the other end."""
        channel = self.join(role).channel
        channel.sweep(now)
        self._report_death(role, *channel.deaths(OTHER_END[role]))

    def has_news(self) -> bool:
        """Tells whether a receiver would hear of a death or a shutdown, rather than wait."""
        channel = self.join(_RECEIVES).channel
        channel.sweep(False)
        has_died = channel.deaths(_SENDS)[0] > self._deaths_seen[_SENDS]
        return (has_died and self.spec.reports_deaths) or self.is_shut_down()

    def count_remote_death(self, role: Role, pid: int) -> None:
        """Tells the others that a process on another host, for which this one acts, is lost."""
        self.join().channel.count_death(role, pid)
        self._deaths_seen[role] += 1

    def forget_deaths(self) -> None:
        if member := self.member:
            self._deaths_seen = {role: member.channel.deaths(role)[0] for role in Role}

    def is_shut_down(self) -> bool:
        self.join()
        return self._port.send(0, b"", 1, 1, [], 0, 0, False, False)[1] == Refusal.SHUT_DOWN

    # Sending

    def send(self, outgoing: OutgoingMessage) -> Steps[None]:
        """Waits for the message's copies, and then for room."""
        if outgoing.transfers:
            yield from _until_filled(outgoing)
        seal = self.join(_SENDS).codec.seal
        if self.spec.options.verify and outgoing.weight >= SLOW_FROM:
            yield from calling(seal, outgoing)
        else:
            seal(outgoing)
        yield from self.share_the_loop()
        if self.offer(outgoing, outgoing.deadline > 0) is not None:
            yield from self._until_sent(outgoing)

    def send_now(self, outgoing: OutgoingMessage) -> None:
        """Does what `block(send(outgoing))` does, but quicker."""
        if outgoing.transfers:
            block(_until_filled(outgoing))
        self.join(_SENDS).codec.seal(outgoing)
        if self.offer(outgoing, outgoing.deadline > 0) is not None:
            block(self._until_sent(outgoing))

    def offer(self, outgoing: OutgoingMessage, spin: bool = False) -> Refusal | None:
        """Puts a message that is filled and sealed into the ring, or says why it cannot now."""
        channel, codec, _ = self.join(_SENDS)
        if self.held_up_by_streams == _SENDS and outgoing.block_refs:
            arrays = max(1, len(outgoing.block_refs) // codec.places)
            if self._awaits_streams(channel, arrays, outgoing.weight) and not self.is_shut_down():
                return Refusal.QUARANTINE
        while True:
            sent, refusal = self._port.send(
                outgoing.kind,
                outgoing.payload,
                outgoing.sent,
                outgoing.count,
                outgoing.block_refs,
                outgoing.weight,
                outgoing.checksum,
                outgoing.staged,
                spin,
            )
            outgoing.sent += sent
            if outgoing.sent == outgoing.count:
                outgoing.block_refs.clear()
                return None
            if refusal == Refusal.RESIZE_RING:
                size = len(outgoing.payload) // outgoing.count + 4 * len(outgoing.block_refs)
                channel.fit_ring(size + HEADER_BYTES, outgoing.deadline)
            elif not sent:
                return refusal

    def _until_sent(self, outgoing: OutgoingMessage) -> Steps[None]:
        return self.until(_SENDS, lambda: self.offer(outgoing), outgoing.deadline, uses_up=True)

    # Receiving

    def take(self, spin: bool = False) -> Taken | Refusal:
        """Takes the next message out of the channel, or says why it cannot now."""
        if self.deferred:
            first = None
            with contextlib.suppress(IndexError):  # another thread has been quicker
                first = self.deferred.popleft()
            if isinstance(first, Exception):
                raise first
            if first:
                return first
        if self.held_up_by_streams == _RECEIVES:
            channel = self.join(_RECEIVES).channel
            if self._awaits_streams(channel) and channel.state().backlog(self.reader or 0)[0]:
                return Refusal.QUARANTINE
        return self._port.receive(True, spin)

    def peek(self, spin: bool = False) -> Taken | Refusal:
        """Returns what `take` would, and leaves it there."""
        for first in list(self.deferred)[:1]:
            return self.take() if isinstance(first, Exception) else first
        return self._port.receive(False, spin)

    def decode(self, taken: Taken, *, copy: bool = False) -> Any:
        """Verifies a message and makes its object. With `copy`, its arrays are copies."""
        kind, payload, block_refs, _, channel = self.verified(taken)
        member = self.member  # closing the endpoint now must not cost the message
        codec = member.codec if member else Codec(channel, self.spec, self.reader or 0, None)
        return codec.unload(kind, payload, block_refs, copy=copy)

    def verified(self, taken: Taken) -> Taken:
        if self.spec.options.verify:
            check(*taken[1:4])
        return taken

    # Waiting

    def until(
        self,
        role: Role,
        attempt: Callable[[], _Result | Refusal],
        deadline: float,
        interval: float = math.inf,
        *,
        uses_up: bool = False,
    ) -> Steps[_Result]:
        """Repeats `attempt` until it is not refused: at each notification, and each `interval`.

        If it `uses_up` a message or a place, the others that do are not woken for that one.
        """
        start, epoch, pause, has_slept = time.monotonic(), None, 0.0, False
        owes: MappedChannel | None = None  # it may have been woken in place of others
        try:
            while True:
                channel = self.join(role, deadline).channel
                channel.sweep(False)
                channel.segments.refresh()
                channel.pinned.refresh()
                deaths, pid = channel.deaths(OTHER_END[role])  # first: their messages precede them
                outcome = attempt()
                if not isinstance(outcome, Refusal):
                    owes = None
                    return outcome
                is_exclusive = uses_up and self._is_like_others(role, channel, outcome)
                if owes and not is_exclusive:
                    owes.notify(role)
                owes = None
                if outcome == Refusal.SHUT_DOWN:
                    raise ShutDown("the queue has been shut down")
                if outcome == Refusal.QUARANTINE:  # it takes a moment to end even on an idle GPU
                    deadline = max(deadline, start + BRIEFLY)
                left = deadline - (now := time.monotonic())
                if outcome == Refusal.BUSY and (left > 0 or now < start + LOCK_SECONDS):
                    yield Notification(channel, role, channel.arm(role), 1e-3)
                    continue
                if outcome != Refusal.BUSY:
                    self._report_death(role, deaths, pid)
                if left <= 0:
                    raise self._timed_out(role, channel, outcome)
                if epoch is None:
                    if pause:
                        yield Pause(min(left, pause))
                    epoch = channel.arm(role)  # and look once more, before sleeping on it
                else:
                    has_slept, owes = True, channel if is_exclusive else None
                    kind = ExclusiveNotification if is_exclusive else Notification
                    yield kind(channel, role, epoch, min(left, interval))
                    # A `get` wakes all senders that wait for bytes. A loser tries less often.
                    is_crowded = (
                        role == _SENDS
                        and not is_exclusive
                        and time.monotonic() < now + _LONGEST_PAUSE
                    )
                    pause = min(2 * pause or _FIRST_PAUSE, _LONGEST_PAUSE) if is_crowded else 0.0
                    epoch = None
        finally:
            if owes:
                owes.notify(role)
            if has_slept and _tracing.active:
                _tracing.note(self._track, f"waiting for {_AWAITED[role]}", start)

    def _is_like_others(self, role: Role, channel: MappedChannel, refusal: Refusal) -> bool:
        """Tells whether whatever would serve another waiter would serve this one."""
        if self.held_up_by_streams == role:
            return False
        if role == _RECEIVES:
            return refusal == Refusal.NONE and not self.spec.broadcast
        return refusal == Refusal.FULL and not channel.available(role)  # and not for its bytes

    def share_the_loop(self) -> Steps[None]:
        """Gives other tasks a turn now and then. A busy channel never waits, and would not."""
        if time.monotonic() > self._yielded_at + _YIELD_SECONDS:
            yield Pause(0)
            self._yielded_at = time.monotonic()

    @property
    def _track(self) -> str:
        """The name of its row in a trace."""
        if self._subject != "queue":
            return "versions"
        ends = f"{self.spec.source} -> {self.spec.destinations[self.reader or 0].device}"
        return f"queue {self.spec.options.name or f'{ends} #{self.spec.index}'}"

    def _awaits_streams(self, channel: MappedChannel, arrays: int = 1, nbytes: int = 0) -> bool:
        """Whether dropped messages leave no room for one more of so many arrays and bytes.

        They count against the bounds until their GPU has finished with them.
        """
        dropped, held = channel.quarantined()
        if held < FIRST_SEGMENT:  # the queue has that much anyway
            return False
        state, options, count = channel.state(), self.spec.options, dropped // arrays
        if self.held_up_by_streams == Role.SENDS:
            waiting = state.backlog(state.slowest() or 0)
            count, held = count + waiting[0], held + waiting[1]
        return count >= options.capacity or held + nbytes > options.max_bytes

    def _report_death(self, role: Role, deaths: int, pid: int) -> None:
        other, spec = OTHER_END[role], self.spec
        if not spec.reports_deaths or (spec.broadcast and role == Role.SENDS):
            return
        if deaths > self._deaths_seen[other]:
            self._deaths_seen[other] += 1
            end = "sending" if other == Role.SENDS else "receiving"
            raise PeerLostError(
                f"a process at the {end} end of the queue was killed (most recently pid {pid}); "
                "the queue still works, so carry on or start another"
            )

    def _timed_out(self, role: Role, channel: MappedChannel, refusal: Refusal) -> Exception:
        kind = queue.Empty if role == Role.RECEIVES else queue.Full
        if refusal == Refusal.BUSY:
            return kind(STOPPED_HOLDER)
        if refusal == Refusal.QUARANTINE:
            return kind(
                f"{size_text(channel.quarantined()[1])} of received arrays fill the queue's bounds "
                "until their GPU has run the kernels that may use them; wait longer, or raise "
                "capacity and max_bytes"
            )
        if role == Role.RECEIVES:
            return kind("no message came in time")
        state = channel.state()
        number = state.slowest() or 0
        (count, nbytes), pid = state.backlog(number), state.readers[number].pid
        reader = f"reader {number}" if self.spec.broadcast else "the receiving end"
        process = f" (process {pid})" if pid else ""
        return kind(
            f"the queue is full: {reader}{process} is {count} messages behind, {nbytes} bytes"
        )


def _held_up_by_streams(spec: Spec) -> Role | None:
    """The end that waits while dropped messages fill the bounds.

    Under a policy that drops messages, receivers wait, so that the queue fills and drops some.
    """
    policy = spec.options.backpressure
    if policy is Backpressure.GROW or all(each.on_host for each in spec.destinations):
        return None
    return Role.SENDS if policy is Backpressure.BLOCK else Role.RECEIVES


def _until_filled(outgoing: OutgoingMessage) -> Steps[None]:
    if outgoing.deadline < math.inf:
        try:
            yield from until_begun(*outgoing.transfers, deadline=outgoing.deadline)
        except TimeoutError as error:
            raise queue.Full(f"nothing was sent: {error}") from None
    yield from until_copied(*outgoing.transfers)
