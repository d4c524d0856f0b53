"""The sending end of a stream: packs arrays into pieces, and keeps pace with the readers.

A piece is a loan of up to half a bucket. Those that are being filled or are waiting make one
bucket. The other is the receiver's: the piece that it reads, and the one that its last array is in.
"""

from __future__ import annotations

import contextlib
import pickle
import queue
from collections.abc import AsyncIterable, Iterable, Mapping
from typing import Any, Self

import numpy as np

from peerlane._arguments import KIB, MIB, at_least, round_up
from peerlane._arrays import forms, tracking, views
from peerlane._arrays.buffer import P2PBuffer
from peerlane._arrays.dtypes import DType
from peerlane._channels import packing
from peerlane._channels.channel import ReaderState
from peerlane._channels.codec import Loaned, OutgoingMessage
from peerlane._channels.locks import SENDER
from peerlane._errors import PeerlaneError, TransferError
from peerlane._native import Lease, Refusal, View
from peerlane._queues.streams.channel import OPENING, Entry, Index, StreamChannels
from peerlane._runtime.waiting import Steps, block, suspend
from peerlane._transfer.scheduler import shortcuts_of
from peerlane._transfer.transfer import Transfer, until_cancelled, until_copied

_BYTE = np.dtype(np.uint8)
_ALIGNMENT = 256
_LEAST_PIECE, _FIRST_PIECE = 4 * KIB, 256 * KIB
_AMPLE_PIECE = 16 * MIB  # larger ones cost more to set up, and only spare an array its splitting
_TURN = "another sender's to end"
_ALL_THERE: tuple[type, ...] = list, tuple, dict, type({}.items())  # these reuse no array


def put_stream(channels: StreamChannels, named: Any, bucket_bytes: Any) -> None:
    pairs = iter(_pairs(named, Iterable))
    sender = _Sender(channels, bucket_bytes, isinstance(named, _ALL_THERE))
    try:
        with sender:
            for pair in pairs:
                if rest := sender.add(pair):
                    block(rest)
                del pair  # or the generator makes the next array beside this one
            block(sender.finish())
    finally:
        sender.leases.clear()  # Ctrl-C can cut `__exit__` short, but not this


async def aput_stream(channels: StreamChannels, named: Any, bucket_bytes: Any) -> None:
    pairs = _pairs(named, Iterable | AsyncIterable)
    sender = _Sender(channels, bucket_bytes, isinstance(named, _ALL_THERE))
    try:
        with sender:
            async for pair in pairs if isinstance(pairs, AsyncIterable) else _one_by_one(pairs):
                await suspend(channels.pieces.share_the_loop())
                if rest := sender.add(pair):
                    await suspend(rest)
                del pair
            await suspend(sender.finish())
    finally:
        sender.leases.clear()


def _pairs(named: Any, kind: Any) -> Any:
    if not isinstance(named, kind) or isinstance(named, str) or hasattr(named, "shape"):
        hint = "; use aput_stream()" * isinstance(named, AsyncIterable)
        raise TypeError(
            f"a stream is a dict or an iterable of (name, array), not a {type(named).__name__}"
            + hint
        )
    return named.items() if isinstance(named, Mapping) else named


async def _one_by_one(pairs: Iterable[Any]) -> AsyncIterable[Any]:
    for pair in pairs:
        yield pair
        del pair


def _checked(pair: Any) -> tuple[Any, View, forms.Form]:
    if not isinstance(pair, (tuple, list)) or len(pair) != 2:
        raise TypeError(f"a stream is made of (name, array), not of {type(pair).__name__}s")
    name, array = pair
    if type(name) is not str:
        pickle.dumps(name)
    try:
        view, form = forms.take_apart(array)
    except TypeError as error:
        raise TypeError(f"cannot stream {name!r:.200}: {error}") from None
    return name, view, form


class _Sender:
    def __init__(self, channels: StreamChannels, bucket_bytes: Any, all_there: bool) -> None:
        half = max(at_least(1, "bucket_bytes", bucket_bytes) // 2, _LEAST_PIECE)
        step = max(1 << half.bit_length() - 4, _LEAST_PIECE)
        self._largest = half // step * step  # a size that the shared heap does not round up
        self._channels, self._all_there = channels, all_there
        self._shortcuts = shortcuts_of(channels.codec.context.get().scheduler)
        self.leases: list[Lease] = []
        self._stream: int | None = None
        self._has_had_input = self._is_waiting = False
        self._pieces = self._bytes = self._size = 0

        # The piece that is being filled
        self._piece: Loaned | None = None
        self._used = self._room = 0
        self._entries: list[Entry] = []
        self._transfers: list[Transfer] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if error is not None:
                with contextlib.suppress(PeerlaneError, queue.Full):  # the lease tells them too
                    self._break_off(error)
            self._drop_for_leavers()
        finally:
            self._piece = None
            self._channels.leave(self.leases)
            self._channels.channel.reclaim(now=True)
            self._channels.channel.trim()
            self._channels.channel.pinned.clear()

    def add(self, pair: Any) -> Steps[None] | None:
        """Copies a small array in host memory at once. For any other, returns the steps to run."""
        self._has_had_input = True
        name, view, form = _checked(pair)
        nbytes = view.nbytes
        if 0 < nbytes <= self._room and not tracking.concerns(view):
            place = self._place(view.dtype, view.size)
            if self._shortcuts.copy(view, place, 0, 0, None):
                self._enter((name, form, self._used, nbytes, 0, nbytes), nbytes)
                return None
        return self._schedule(name, view, form)

    def finish(self) -> Steps[None]:
        if self._stream is None:
            yield from self._channels.until(self._open, _TURN)
        yield from self._send(last=True)

    def _schedule(self, name: Any, view: View, form: forms.Form) -> Steps[None]:
        """An array is split only if no piece can hold it."""
        if self._stream is None:
            yield from self._channels.until(self._open, _TURN)
        source, total, itemsize, done = P2PBuffer(view), view.nbytes, view.dtype.itemsize, 0
        while True:
            if self._room <= 0 or total - done > self._room:
                yield from self._next_piece(total, itemsize)
            count = min(total - done, self._room) // itemsize
            target = P2PBuffer(self._place(view.dtype, count))
            self._transfers.append(
                self._channels.codec.copy(source, target, done // itemsize, count)
            )
            del target  # or it would keep its piece beside the next
            if not self._all_there:
                yield from self._until_filled()
            nbytes = count * itemsize
            self._enter((name, form, self._used, nbytes, done, total), nbytes)
            if (done := done + nbytes) == total:
                return

    def _place(self, dtype: DType, count: int) -> View:
        assert self._piece is not None
        return self._piece.view.derive(dtype, self._used, (count,), (dtype.itemsize,))

    def _enter(self, entry: Entry, nbytes: int) -> None:
        self._entries.append(entry)
        taken = round_up(nbytes or 1, _ALIGNMENT)
        self._used += taken
        self._room -= taken

    def _open(self) -> Refusal | None:
        """Senders take turns, so that the pieces of two streams never mix."""
        channels = self._channels
        if not channels.lease(self.leases, SENDER, None):
            return Refusal.FULL
        stream = channels.channel.state().sent
        channels.lease(self.leases, SENDER, stream)
        channels.pieces.send_now(
            OutgoingMessage(OPENING, b"%d" % stream, 0, False, channels.deadline())
        )
        self._stream = stream
        return None

    def _next_piece(self, array_bytes: int, itemsize: int) -> Steps[None]:
        """Pieces start small, so that a short stream is cheap. They only grow, to be reused."""
        if self._piece is not None:
            yield from self._send(last=False)
        whole = array_bytes if array_bytes <= self._largest else _AMPLE_PIECE
        wanted = max(_FIRST_PIECE, whole, min(8 * self._bytes, _AMPLE_PIECE))
        size = min(1 << (wanted - 1).bit_length(), self._largest)
        self._size = size = max(size, self._size, round_up(itemsize, _ALIGNMENT))
        channels = self._channels
        self._is_waiting = True
        has_receiver = yield from channels.until(self._find_room, "its receiver")
        self._is_waiting = False
        if not has_receiver:
            yield from channels.report_death_of_leaver()
            raise TransferError(
                "the stream broke off: its receiver has stopped reading it, or the queue was "
                "cleared. The queue still works, so send it again"
            )
        yield from channels.codec.warm([size], channels.deadline())
        self._piece = channels.codec.loan(_BYTE, (size,), size, channels.deadline())
        self._room = size

    def _find_room(self) -> bool | Refusal:
        """Looks for room. Returns False if the only receiver has left; a broadcast goes on."""
        channels = self._channels
        if channels.pieces.is_shut_down():
            return Refusal.SHUT_DOWN
        if self._drop_for_leavers() and not channels.messages.spec.broadcast:
            return False
        state, has_room = channels.channel.state(), True
        dropped = channels.channel.quarantined()[1]
        for number, reader in enumerate(state.readers):
            backlog = state.backlog(number)[1]
            if not backlog or backlog + self._size <= 2 * self._largest:
                continue
            if not self._has_begun(reader):
                channels.report_death()
                if channels.messages.join().channel.state().readers[number].abandoned:
                    channels.drop_pieces(number)
                    continue
            has_room = False
        if not has_room:
            return Refusal.FULL
        # Pieces that the receiver has dropped take the place of new ones while its GPU uses them.
        backlog = state.backlog(state.slowest() or 0)[1]
        is_held_up = dropped and dropped + backlog + self._size > 2 * self._largest
        return Refusal.QUARANTINE if is_held_up else True

    def _has_begun(self, reader: ReaderState) -> bool:
        return self._stream is not None and reader.taken > self._stream

    def _drop_for_leavers(self) -> bool:
        """Whether any reader has left the stream. All that waits for it is of this stream."""
        channels = self._channels
        leavers = [
            number
            for number, reader in enumerate(channels.channel.state().readers)
            if self._has_begun(reader) and not channels.takes_part(number, self._stream)
        ]
        for number in leavers:
            channels.drop_pieces(number)
        return bool(leavers)

    def _until_filled(self) -> Steps[None]:
        yield from until_copied(*self._transfers)
        self._transfers.clear()

    def _send(self, *, last: bool, failure: str | None = None) -> Steps[None]:
        channels, piece = self._channels, self._piece
        assert self._stream is not None
        yield from self._until_filled()
        index = Index(self._stream, self._pieces, self._entries, last, failure)
        memory = piece and P2PBuffer(views.dense(piece.view, _BYTE, (self._used,)))
        packed = packing.pack((memory, pickle.dumps(index, 5)), False)
        outgoing = channels.codec.load(packed, channels.deadline(), piece)
        outgoing.weight = self._used + self._room
        self._transfers += outgoing.transfers  # to the other devices of a broadcast
        yield from self._until_filled()
        channels.pieces.send_now(outgoing)
        self._pieces += 1
        self._bytes += self._used
        self._piece, self._used, self._room, self._entries = None, 0, 0, []

    def _break_off(self, error: BaseException) -> None:
        """Tells the readers why, after the arrays that are complete."""
        channels = self._channels
        if self._transfers:
            block(until_cancelled(self._transfers))
            self._transfers, self._piece, self._entries = [], None, []
        if self._stream is None and (self._has_had_input or self._open() is not None):
            return  # it was refused, and never began
        block(self._send(last=True, failure=f"{type(error).__name__}: {error}"))
        if self._is_waiting:  # a stream that nobody came for is taken back, to spare the next
            for number, reader in enumerate(channels.channel.state().readers):
                if reader.taken == self._stream:
                    channels.drop_pieces(number)
