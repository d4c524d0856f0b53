"""What every handle of a queue does besides moving messages: joining, waiting, and leaving."""

import errno
import gc
import itertools
import math
import os
import queue
import sys
import threading
import time
import weakref
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any, Self, TypeVar

from peerlane import _tracing
from peerlane._arguments import size_text
from peerlane._buffers.factory import P2PBufferFactory
from peerlane._channels.channel import LOCK_SECONDS, STOPPED_HOLDER, Attachment
from peerlane._channels.codec import Cargo
from peerlane._channels.file import QueueFile
from peerlane._channels.options import Backpressure, Spec
from peerlane._channels.segments import FIRST_SEGMENT
from peerlane._channels.watcher import Notification
from peerlane._devices.quarantine import BRIEFLY
from peerlane._errors import ClosedError, OutOfMemoryError, PeerLostError, ShutDown
from peerlane._native import Interest, Port, Refusal, Role
from peerlane._runtime.component import Component, at_process_end
from peerlane._runtime.waiting import Pause, Steps, deadline_of
from peerlane._sharing import hosts, offers
from peerlane._sharing.rendezvous import Server

_Result = TypeVar("_Result")
_YIELD_SECONDS = 1e-3
_FIRST_PAUSE, _LONGEST_PAUSE = 1e-4, 1e-2
_MOST_SEARCHED = 2048
OTHER_END = {Role.SENDS: Role.RECEIVES, Role.RECEIVES: Role.SENDS}
_AWAITED = {Role.SENDS: "room", Role.RECEIVES: "a message"}

_handles: "weakref.WeakSet[Handle]" = weakref.WeakSet()
_ending = False


class Handle(Port):
    def __init__(
        self,
        file: QueueFile,
        spec: Spec,
        reader: int | None = None,
        buffers: P2PBufferFactory | None = None,
    ) -> None:
        """`reader` is None for an ordinary queue, and for the sending end of a broadcast."""
        super().__init__()
        self._file: QueueFile | None = file
        self._spec, self._number, self._buffers = spec, reader, buffers
        self._dtype = spec.options.dtype
        self._has_shortcuts = not spec.options.verify
        # A lone array may skip the cargo if it stays on the host, and has a single receiver.
        self._is_plain = self._has_shortcuts and not spec.broadcast and spec.destinations[0].on_host
        self._held_up_by_streams = _held_up_by_streams(spec)
        self._joined: tuple[Attachment, Cargo] | None = None
        self._roles: set[Role | None] = set()
        self._deaths_seen = dict.fromkeys(Role, 0)
        self._yielded_at = 0.0
        # For the next `get`: a message that found no memory, or the error of one behind a batch.
        self._deferred: Any = None
        self._name_server: Server | None = None
        _handles.add(self)

    def __reduce__(self) -> tuple[object, ...]:
        file = self._open_file()
        if hosts.network and not offers.process_being_started():
            where = file.ticket(file), self._spec, self._number
            return hosts.network.reopen_queue, (type(self), *where)
        return reopen, (type(self), file, self._spec, self._number)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing() and getattr(self, "_joined", None):
            self._leave()

    @property
    def closed(self) -> bool:
        return self._file is None

    def close(self) -> None:
        """Detaches this handle alone. Messages stay in the queue, and received arrays valid."""
        joined, server = self._joined, self._name_server
        self._leave()
        if server:
            server.close()
        if joined:
            joined[1].close()

    async def aclose(self) -> None:
        self.close()

    def __enter__(self) -> Self:
        self._open_file()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *exception: object) -> None:
        self.close()

    def _closed_error(self) -> ClosedError:
        return ClosedError("the queue is closed")

    def _open_file(self) -> QueueFile:
        if (file := self._file) is None:
            raise self._closed_error()
        return file

    def _join(self, role: Role | None = None) -> tuple[Attachment, Cargo]:
        """Makes this process a member, so that others learn of its death."""
        joined = self._joined
        if joined and role in self._roles:
            return joined
        file, spec = self._open_file(), self._spec
        if spec.broadcast and role and (role == Role.SENDS) != (self._number is None):
            raise TypeError("a broadcast is sent on the queue, and received from its reader(i)")
        try:
            channel = file.attach(spec)
            cargo = joined[1] if joined else Cargo(channel, spec, self._number or 0, self._buffers)
            if role == Role.RECEIVES:
                cargo.device()  # a GPU that this process cannot see must not cost it a message
            channel.join(Role.RECEIVES if self._number is not None else role or 0)
        except OSError as error:
            cause = "it has all the processes that it can" if error.errno == errno.EUSERS else error
            raise OutOfMemoryError(f"cannot attach to a queue: {cause}; see ulimit -a") from None
        if role == Role.RECEIVES:
            channel.attend(self._number or 0, Interest.RECEIVES)
        channel.handles.add(self)
        self._joined = joined = channel, cargo
        self._plug(channel, self._number or 0, cargo.staged, spec.options.dtype is not None)
        self._roles |= {role, None}
        self._allow_shortcuts()
        at_process_end(_take_leave)
        if _ending:
            channel.take_leave()
        if self.closed:  # by another thread, meanwhile
            self._leave()
            self._open_file()
        return joined

    def _take_up(self) -> None:
        """For a process that has been given this handle: its death counts before its first call."""
        channel, _ = self._join()
        if self._number is not None:
            channel.attend(self._number, Interest.HOLDS)

    def _forget_deaths(self) -> None:
        if self._joined:
            self._deaths_seen = {role: self._joined[0].deaths(role)[0] for role in Role}

    def _allow_shortcuts(self) -> None:
        for role in Role:
            self._allow(
                role,
                self._has_shortcuts
                and role in self._roles
                and not (role == Role.RECEIVES and self._has_to_ask_first()),
            )

    def _has_to_ask_first(self) -> bool:
        return bool(self._deferred) or self._held_up_by_streams == Role.RECEIVES

    def _say_farewell(self) -> None:
        """Before this handle leaves, or its process ends normally."""

    def _leave(self) -> None:
        self._say_farewell()
        joined, self._joined, self._file, self._name_server = self._joined, None, None, None
        self._plug(None, 0, False, False)
        if joined:
            channel = joined[0]
            channel.handles.discard(self)
            others = [handle for handle in channel.handles if handle._roles]
            if not others:
                channel.take_leave()
            elif self._number is not None and all(each._number != self._number for each in others):
                channel.attend(self._number, Interest.NONE)
            for role in Role:
                channel.ring(role)  # other threads may be waiting on this handle

    # Waiting

    def _deadline(self, block: object, timeout: Any) -> float:
        return deadline_of(block, timeout)

    def _until(
        self,
        role: Role,
        attempt: Callable[[], _Result | Refusal],
        deadline: float,
        interval: float = math.inf,
    ) -> Steps[_Result]:
        """Repeats `attempt` until it is not refused: at each notification, and each `interval`."""
        start, ticket, pause, has_slept = time.monotonic(), None, 0.0, False
        try:
            while True:
                channel, _ = self._join(role)
                channel.sweep(False)
                channel.segments.refresh()
                deaths, pid = channel.deaths(OTHER_END[role])  # first: their messages precede them
                outcome = attempt()
                if not isinstance(outcome, Refusal):
                    return outcome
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
                if ticket is None:
                    if pause:
                        yield Pause(min(left, pause))
                    ticket = channel.arm(role)  # and look once more, before sleeping on it
                else:
                    has_slept = True
                    yield Notification(channel, role, ticket, min(left, interval))
                    # Each `get` wakes all senders. One that keeps losing tries less often.
                    is_crowded = role == Role.SENDS and time.monotonic() < now + _LONGEST_PAUSE
                    pause = min(2 * pause or _FIRST_PAUSE, _LONGEST_PAUSE) if is_crowded else 0.0
                    ticket = None
        finally:
            if has_slept and _tracing.active:
                _tracing.note(self._track(), f"waiting for {_AWAITED[role]}", start)

    def _awaits_streams(self, channel: Attachment, arrays: int = 1, nbytes: int = 0) -> bool:
        """Whether dropped messages leave no room for one more of so many arrays and bytes.

        They count against the bounds until their GPU has finished with them.
        """
        dropped, held = channel.quarantined()
        if held < FIRST_SEGMENT:  # the queue has that much anyway
            return False
        state, options, count = channel.state(), self._spec.options, dropped // arrays
        if self._held_up_by_streams == Role.SENDS:
            waiting = state.backlog(state.slowest() or 0)
            count, held = count + waiting[0], held + waiting[1]
        return count >= options.capacity or held + nbytes > options.max_bytes

    def _track(self) -> str:
        spec = self._spec
        ends = f"{spec.source} -> {spec.destinations[self._number or 0].device}"
        return f"queue {spec.options.name or f'{ends} #{spec.index}'}"

    async def _share_the_loop(self) -> None:
        """A busy queue never waits, and would starve other tasks."""
        if time.monotonic() > self._yielded_at + _YIELD_SECONDS:
            import asyncio

            await asyncio.sleep(0)
            self._yielded_at = time.monotonic()

    def _report_death(self, role: Role, deaths: int, pid: int) -> None:
        other, spec = OTHER_END[role], self._spec
        if not spec.reports_deaths or (spec.broadcast and role == Role.SENDS):
            return
        if deaths > self._deaths_seen[other]:
            self._deaths_seen[other] += 1
            end = "sending" if other == Role.SENDS else "receiving"
            raise PeerLostError(
                f"a process at the {end} end of the queue was killed (the latest: {pid}); "
                "the queue still works, so carry on or start another"
            )

    def _timed_out(self, role: Role, channel: Attachment, refusal: Refusal) -> Exception:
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
        reader = f"reader {number}" if self._spec.broadcast else "the receiving end"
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


_Handle = TypeVar("_Handle", bound=Handle)


def reopen(kind: type[_Handle], file: QueueFile, spec: Spec, reader: int | None) -> _Handle:
    handle = kind.__new__(kind)
    Handle.__init__(handle, file, spec, reader)
    handle._take_up()
    handle._forget_deaths()
    return handle


def _take_leave() -> None:
    global _ending
    # In a process of `multiprocessing`, this is called before the threads are joined.
    others = {*threading.enumerate()} - {threading.main_thread(), threading.current_thread()}
    if working := [thread for thread in others if not thread.daemon]:
        threading.Thread(target=_take_leave_after, args=[working]).start()
        return
    _ending = True
    for handle in list(_handles):
        handle._say_farewell()
    for handle in list(_handles):
        if joined := handle._joined:
            joined[0].take_leave()


def _take_leave_after(threads: list[threading.Thread]) -> None:
    for thread in threads:
        thread.join()
    _take_leave()


def _take_up_arguments(_: object) -> None:
    """Finds the handles that would have been pickled, had this `Process` not been forked."""
    handles = {id(handle): handle for handle in _handles if not handle.closed}
    things: list[object] = [sys.modules["multiprocessing"].current_process()]
    for thing in itertools.islice(things, _MOST_SEARCHED):  # which grows, nearest first
        if id(thing) in handles:
            handles.pop(id(thing))._take_up()
        elif not issubclass(type(thing), type | ModuleType | FunctionType | Component | Handle):
            things += gc.get_referents(thing)[: _MOST_SEARCHED // 8]


def _start_as_no_member() -> None:
    global _ending
    _ending = False
    for handle in list(_handles):
        handle._roles, handle._name_server = set(), None
        handle._deferred = None
        handle._forget_deaths()
    if _handles and (util := sys.modules.get("multiprocessing.util")):
        util.register_after_fork(_handles, _take_up_arguments)


os.register_at_fork(after_in_child=_start_as_no_member)
