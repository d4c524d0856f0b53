"""The receiving end of a stream: makes arrays over its pieces, and joins those that were split."""

from __future__ import annotations

import contextlib
import os
import pickle
import sys
import threading
import weakref
from collections.abc import Callable, Generator
from typing import Any, Self

import numpy as np

from peerlane._arrays import exports
from peerlane._arrays.buffer import P2PBuffer, view_of
from peerlane._arrays.forms import ArrayBuilder
from peerlane._channels.channel import MappedChannel
from peerlane._channels.endpoint import Taken
from peerlane._channels.locks import SENDER
from peerlane._channels.packing import SLOW_FROM
from peerlane._devices.callers import aside
from peerlane._errors import ClosedError, PeerLostError, TransferError
from peerlane._native import Lease, Refusal, Role, make_view
from peerlane._queues.backend import Backend
from peerlane._queues.streams.channel import OPENING, Index, StreamChannels
from peerlane._runtime import interrupts, process
from peerlane._runtime.component import Closing
from peerlane._runtime.waiting import Steps, block, suspend
from peerlane._transfer.transfer import Transfer, until_copied

Pair = tuple[Any, Any]
Events = Generator[Steps[None] | Pair, None, None]

_BYTE = np.dtype(np.uint8)

# For each reader whose turn it is in this process: the thread or task, and its leases.
_reading: weakref.WeakKeyDictionary[MappedChannel, dict[int, tuple[object, list[Lease]]]]
_reading = weakref.WeakKeyDictionary()
process.on(process.InChild.MODULES, _reading.clear)


class ArrayStream(Closing):
    """This iterator yields the `(name, array)` pairs of one stream, in `for` or `async for`.

    It comes from `P2PMessageQueue.get_stream`. The loop ends only after the sender's last array. A
    stream that breaks off raises instead, and the next stream is unharmed. Closing or dropping the
    iterator gives up the rest of the stream.

    You may keep the arrays, but each holds on to the piece of the queue's memory that it arrived
    in, which is up to half a bucket. An array of a library other than NumPy or PyTorch arrives as a
    `P2PBuffer`.

    Raises:
        queue.Empty: One wait took longer than the timeout.
        TransferError: The sender raised or was cancelled, or the queue was cleared.
        PeerLostError: The sender was killed, or exited.
        ShutDown: The queue has been shut down.
    """

    def __init__(self, channel: Backend, timeout: Any) -> None:
        self._receiver = _Receiver(
            StreamChannels(*channel.stream_endpoints(), Role.RECEIVES, timeout)
        )
        self._queue = channel.describe()
        self._events = self._receiver.events()
        self._count, self._closed = 0, False

    def __repr__(self) -> str:
        state = "ended" if self._receiver.has_ended else "closed" if self._closed else "open"
        return f"<ArrayStream of the queue{self._queue}, {self._count} arrays so far, {state}>"

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __next__(self) -> Pair:
        try:
            for event in self._events:
                if isinstance(event, tuple):
                    self._count += 1
                    return event
                block(event)
        except BaseException:
            self._interrupt()
            raise
        raise self._end(StopIteration)

    async def __anext__(self) -> Pair:
        try:
            await suspend(self._receiver.channels.pieces.share_the_loop())
            for event in self._events:
                if isinstance(event, tuple):
                    self._count += 1
                    return event
                await suspend(event)
        except BaseException:
            self._interrupt()
            raise
        raise self._end(StopAsyncIteration)

    def close(self) -> None:
        """Gives up the rest of the stream. The arrays that were yielded stay valid."""
        self._closed = True
        self._events.close()

    def _interrupt(self) -> None:
        """Ends the stream after an error. One that has not begun can be waited for again."""
        self._events.close()
        if self._receiver.stream is None and not self._closed:
            self._events = self._receiver.events()

    def _end(self, regular: type[Exception]) -> Exception:
        if self._receiver.has_ended:
            return regular()
        if self._closed:
            return ClosedError("the stream is closed")
        return _broken("it has raised before")


class _Receiver:
    def __init__(self, channels: StreamChannels) -> None:
        self.channels, self._reader = channels, channels.messages.reader or 0
        self.stream: int | None = None
        self.has_ended = False
        self._leases: list[Lease] = []
        self._dropped = 0
        self._pid = 0
        self._sweeper = _Sweeper(channels.channel)

    def events(self) -> Events:
        """Yields the arrays, and between them the steps that the caller has to run first."""
        channels, number = self.channels, 0
        whole: P2PBuffer | None = None
        arrived: list[tuple[P2PBuffer | None, Index]] = []
        try:
            yield channels.until(self._open, "its sender, or another receiver's to end")
            while True:
                yield self._fetch_piece(number, arrived)
                memory, index = arrived.pop()
                builder = None if memory is None else self._builder(memory)
                for name, (rebuild, details), offset, nbytes, before, total in index.entries:
                    if nbytes == total:
                        assert builder is not None
                        builder.offset = offset
                        yield from self._pair(name, total, rebuild, builder, *details)
                        continue
                    if whole is None:
                        whole = yield from _result_of(self._new_array, total)
                    yield until_copied(self._copy(memory, whole, offset, before, nbytes))
                    if before + nbytes == total:
                        yield from self._pair(name, total, rebuild, self._builder(whole), *details)
                        whole = None
                if index.failure is not None:
                    raise _broken(f"its sender raised {index.failure}")
                if index.last:
                    self.has_ended = True
                    return
                memory = builder = None
                number += 1
        finally:
            memory = builder = whole = None  # a traceback must not keep them
            arrived.clear()
            try:
                self._leave()
            finally:
                self._leases.clear()  # Ctrl-C can cut `_leave` short, but not this

    def _pair(self, name: Any, nbytes: int, rebuild: Callable[..., Any], *arguments: Any) -> Events:
        """Yields an array with its name. The drop-in queue copies it, which may take long."""
        if nbytes < SLOW_FROM or not self.channels.messages.spec.copies_ndarrays:
            yield name, rebuild(*arguments)
        else:
            yield name, (yield from _result_of(rebuild, *arguments))

    def _new_array(self, nbytes: int) -> P2PBuffer:
        codec = self.channels.codec
        return codec.counted(
            codec.context.run(lambda own: own.buffers.create_empty(codec.device(), nbytes))
        )

    def _copy(self, *arguments: Any) -> Transfer:
        return self.channels.codec.context.run(lambda own: own.scheduler.schedule(*arguments))

    def _leave(self) -> None:
        try:
            with contextlib.suppress(ClosedError, TransferError):  # a later receiver skips them
                while self.stream is not None and isinstance(self._take(), tuple):
                    pass
        finally:
            self.channels.leave(self._leases)
            if self.stream is not None:
                self._sweeper.start()

    def _open(self) -> Refusal | None:
        """Skips what is left of earlier streams."""
        channels = self.channels
        if not self._leases and not self._take_turn():
            return Refusal.NONE
        while not isinstance(head := channels.pieces.peek(), Refusal):
            stream = int(head[1]) if head[0] == OPENING else None
            if stream is not None:  # first, since the sender looks for it once the opening has gone
                channels.lease(self._leases, self._reader, stream)
            self._dropped = channels.channel.state().readers[self._reader].dropped
            taken = channels.pieces.take()
            if stream is not None and not isinstance(taken, Refusal) and taken[:2] == head[:2]:
                self.stream, self._pid = stream, os.getpid()
                return None
            del self._leases[1:]
        if head == Refusal.NONE:
            channels.report_death()
        return head

    def _take_turn(self) -> bool:
        """Receivers take turns. One that asks anew has finished with the stream that it had."""
        channels, asker = self.channels, _asker()
        turns = _reading.setdefault(channels.channel, {})
        earlier, leases = turns.get(self._reader, (None, []))
        if earlier == asker and leases:
            channels.leave(leases)
        if channels.lease(self._leases, self._reader, None):
            turns[self._reader] = asker, self._leases
        return bool(self._leases)

    def _fetch_piece(
        self, number: int, arrived: list[tuple[P2PBuffer | None, Index]]
    ) -> Steps[None]:
        channels = self.channels
        channels.channel.segments.recall()
        if (taken := (yield from channels.until(self._take, "its next piece"))) is None:
            if channels.channel.state().readers[self._reader].dropped > self._dropped:
                raise _broken("the queue was cleared")
            yield from channels.report_death_of_leaver()
            raise PeerLostError(
                "the stream broke off: its sender has gone. The queue still works, so wait for "
                "the next"
            )
        if channels.codec.is_slow_to_unload(taken[0], taken[2], copy=False):
            memory, index = yield from aside(channels.pieces.decode, taken)
        else:
            memory, index = channels.pieces.decode(taken)
        index = pickle.loads(index)
        if (index.stream, index.number) != (self.stream, number):
            raise _broken("the queue was cleared")
        if index.last:
            channels.leave(self._leases)
        if memory is not None and memory.transfer is not None:  # an upload
            yield from until_copied(memory.transfer)
        arrived.append((memory, index))

    def _take(self) -> Taken | Refusal | None:
        """Takes the next piece, or returns None if no more of the stream will come."""
        channels = self.channels
        if self._pid != os.getpid():
            raise _broken("it belongs to the process from which this one was forked")
        if not self._leases:
            raise _broken("its reader has gone on to another get_stream()")
        is_sending = channels.takes_part(
            SENDER, self.stream
        )  # first: its pieces come before its end
        for look in (
            channels.pieces.peek,
            channels.pieces.take,
        ):  # the opening of the next stream stays
            head = look()
            if isinstance(head, Refusal):
                return head if is_sending or head != Refusal.NONE else None
            if head[0] == OPENING:
                return None
        return head

    def _builder(self, piece: P2PBuffer) -> ArrayBuilder:
        view, spec = view_of(piece), self.channels.messages.spec
        memory: Any = make_view(
            view.owner, view.device, _BYTE, view.address, [view.nbytes], [1], True, -1
        )
        if view.device.capabilities.host_accessible:
            # A tuple drops its last item first, so the sweep finds the memory free.
            owner = _SweepWhenDropped(self._sweeper), memory
            memory = exports.described(memory.owned_by(owner))
        shared_in = self.channels.channel if spec.broadcast else None
        return ArrayBuilder(memory, view.device, None, shared_in, False, spec.copies_ndarrays)


class _Sweeper:
    """Gives the memory of pieces back to the system, once their stream has no more use for it."""

    def __init__(self, channel: MappedChannel) -> None:
        self._channel = channel
        self.sweep: Callable[[], int] = int  # nothing, until it starts

    def start(self) -> None:
        self.sweep = self._channel.trim_unless_busy  # which is native, and so cannot swallow Ctrl-C
        self._channel.reclaim(now=True)
        self.sweep()
        self._channel.pinned.clear()


class _SweepWhenDropped:
    """Goes with the arrays of a piece, which may outlive the stream."""

    def __init__(self, sweeper: _Sweeper) -> None:
        self.sweeper = sweeper

    __del__ = interrupts.destructor_that_calls("sweeper.sweep")


def _result_of(function: Callable[..., Any], *arguments: Any) -> Generator[Steps[None], None, Any]:
    """Yields the steps of a call that is too slow for a loop's thread, and returns its result."""
    results: list[Any] = []
    yield aside(lambda: results.append(function(*arguments)))
    return results.pop()


def _asker() -> object:
    asyncio = sys.modules.get("asyncio")
    task = asyncio and asyncio._get_running_loop() and asyncio.current_task()  # noqa: SLF001
    return weakref.ref(task or threading.current_thread())


def _broken(cause: str) -> TransferError:
    return TransferError(f"the stream broke off, and is incomplete: {cause}")
