"""How a handle sends messages. Its `put` is native, and calls in here."""

import contextlib
import math
import queue
from collections.abc import AsyncIterator, Iterable, Iterator
from typing import Any

from numpy import ndarray

from peerlane._arguments import extents
from peerlane._arrays import dtypes, tracking
from peerlane._arrays.buffer import P2PBuffer
from peerlane._arrays.foreign import fences_for
from peerlane._channels import packing
from peerlane._channels.codec import SCHEDULED_FROM, Letter, Loaned
from peerlane._channels.endpoint import Handle
from peerlane._channels.packing import ARRAY, BYTES, RECORD
from peerlane._devices import streams
from peerlane._devices.callers import on_callers_streams
from peerlane._native import Parcel, Refusal, Role
from peerlane._queues import records
from peerlane._runtime.component import in_thread
from peerlane._runtime.waiting import Steps, block, suspend
from peerlane._transfer.transfer import until_begun, until_copied

_ENVELOPE = 64  # bytes, at most
_SENDS = Role.SENDS


class SendingHandle(Handle):
    def put_nowait(self, message: Any) -> None:
        self.put(message, False)

    def put_many(self, messages: Any, block: bool = True, timeout: float | None = None) -> None:
        """Sends them in order. If it raises, the error's `sent` counts those that have gone."""
        sent, begun = 0, list[Letter]()
        try:
            if self._is_batch(messages):
                sent = self._send_short(RECORD, messages.tobytes(), len(messages), block, timeout)
                if sent == len(messages):
                    return
                messages = messages[sent:]
            deadline = self._deadline(block, timeout)
            for letter in self._letters(messages, deadline):
                begun.append(letter)
                self._post(letter)
        except BaseException as error:
            vars(error)["sent"] = sent + sum(letter.sent for letter in begun)
            raise

    @on_callers_streams
    async def aput(self, message: Any, timeout: float | None = None) -> None:
        deadline = self._deadline(True, timeout)
        await self._apost(self._join(_SENDS)[1].load(self._pack(message), deadline))

    @on_callers_streams
    async def aput_many(self, messages: Any, timeout: float | None = None) -> None:
        deadline = self._deadline(True, timeout)
        begun: list[Letter] = []
        try:
            for letter in self._letters(messages, deadline):
                begun.append(letter)
                await self._apost(letter)
        except BaseException as error:
            vars(error)["sent"] = sum(letter.sent for letter in begun)
            raise

    @contextlib.contextmanager
    def loan(
        self, shape: Any, dtype: Any = "uint8", meta: Any = None, *, timeout: float | None = None
    ) -> Iterator[P2PBuffer]:
        """A buffer in the queue's memory, which is sent, uncopied, unless the block raises.

        It arrives as a `P2PBuffer`, or as `(buffer, meta)`. `timeout` is for the sending.
        """
        loaned = self._loaned(shape, dtype, timeout)
        with P2PBuffer(loaned.view) as buffer:
            yield buffer
            P2PBuffer(loaned.view).wait()
            streams.wait(fences_for(loaned.view))
            self._post(self._loan_letter(loaned, meta, timeout))

    @contextlib.asynccontextmanager
    async def aloan(
        self, shape: Any, dtype: Any = "uint8", meta: Any = None, *, timeout: float | None = None
    ) -> AsyncIterator[P2PBuffer]:
        loaned = self._loaned(shape, dtype, timeout)
        with P2PBuffer(loaned.view) as buffer:
            yield buffer
            filled = fences_for(loaned.view)  # now, while the block's stream is current
            await P2PBuffer(loaned.view)
            if filled:
                await in_thread(streams.wait, filled)
            await self._apost(self._loan_letter(loaned, meta, timeout))

    def _put(self, message: Any, block: object, timeout: Any) -> None:
        """It tries the short ways first, since every call counts."""
        if type(message) is ndarray and self._put_lone_array(message, block, timeout):
            return
        kind, payload, arrays = packed = self._pack(message)
        # Native `put` has tried that with bytes.
        if arrays or kind == BYTES or not self._send_short(kind, payload, 1, block, timeout):
            deadline = self._deadline(block, timeout)
            self._post(self._join(_SENDS)[1].load(packed, deadline))

    def _put_lone_array(self, array: Any, block: object, timeout: Any) -> bool:
        if not self._is_plain or self._dtype is not None or array.nbytes >= SCHEDULED_FROM:
            return False
        if (label := packing.lone_label(array)) is None or tracking.concerns(array):
            return False
        outcome = self._send_array(ARRAY, label, array, block, timeout)
        if isinstance(outcome, Parcel):  # filled, but the queue had no room
            weight, staged = len(label) + array.nbytes, self._join(_SENDS)[1].staged
            self._post(
                Letter(ARRAY, label, weight, staged, self._deadline(block, timeout), [outcome])
            )
        return outcome is not None

    def _pack(self, message: Any) -> packing.Packed:
        if self._dtype is None:
            return packing.pack(message, self._spec.like_multiprocessing)
        return RECORD, records.to_bytes(message, self._dtype, batch=False), []

    def _is_batch(self, messages: Any) -> bool:
        is_flat = type(messages) is ndarray and messages.ndim == 1 and len(messages) > 0
        return is_flat and self._dtype is not None and messages.dtype == self._dtype

    def _letters(self, messages: Iterable[Any], deadline: float) -> Iterable[Letter]:
        """In a list, a message that cannot be packed raises before any is sent."""
        cargo, options = self._join(_SENDS)[1], self._spec.options
        if options.dtype is None:
            packed: Iterable[packing.Packed] = map(self._pack, messages)
            if isinstance(messages, list | tuple):  # a generator may reuse its arrays
                packed = list(packed)
            return (cargo.load(each, deadline) for each in packed)
        batch, size = records.to_bytes(messages, options.dtype, batch=True), options.dtype.itemsize
        step = size if options.verify else len(batch) or 1  # each has a checksum of its own
        return [
            Letter(
                RECORD,
                batch[start : start + step],
                size,
                cargo.staged,
                deadline,
                count=step // size,
            )
            for start in range(0, len(batch), step)
        ]

    def _loaned(self, shape: Any, dtype: Any, timeout: Any) -> Loaned:
        deadline = self._deadline(True, timeout)
        if self._spec.options.dtype is not None:
            raise TypeError("a queue of records has no loans; use put_many()")
        resolved = dtypes.resolve(dtype)
        full_shape = extents(shape) + resolved.shape
        if min(full_shape, default=0) < 0:
            raise ValueError(f"a shape cannot have a negative extent: {full_shape}")
        nbytes = math.prod(full_shape) * resolved.base.itemsize
        return self._join(_SENDS)[1].loan(resolved.base, full_shape, nbytes, deadline)

    def _loan_letter(self, loaned: Loaned, meta: Any, timeout: Any) -> Letter:
        buffer = P2PBuffer(loaned.view)
        message = buffer if meta is None else (buffer, meta)
        return self._join(_SENDS)[1].load(
            self._pack(message), self._deadline(True, timeout), loaned
        )

    def _post(self, letter: Letter) -> None:
        if letter.transfers:
            block(_until_filled(letter))
        self._join(_SENDS)[1].seal(letter)
        if self._offer(letter, letter.deadline > 0) is not None:
            block(self._until_sent(letter))

    async def _apost(self, letter: Letter) -> None:
        if letter.transfers:
            await suspend(_until_filled(letter))
        self._join(_SENDS)[1].seal(letter)
        await self._share_the_loop()
        await suspend(self._until_sent(letter))

    def _until_sent(self, letter: Letter) -> Steps[None]:
        return self._until(_SENDS, lambda: self._offer(letter, False), letter.deadline)

    def _is_shut_down(self) -> bool:
        """Found out by sending no messages."""
        return self._send(BYTES, b"", 1, 1, [], 0, 0, False, False)[1] == Refusal.SHUT_DOWN

    def _offer(self, letter: Letter, spin: bool) -> Refusal | None:
        if self._held_up_by_streams == _SENDS and letter.parcels:
            channel, cargo = self._join(_SENDS)
            arrays = max(1, len(letter.parcels) // cargo.places)
            if self._awaits_streams(channel, arrays, letter.weight) and not self._is_shut_down():
                return Refusal.QUARANTINE
        while True:
            sent, refusal = self._send(
                letter.kind,
                letter.payload,
                letter.sent,
                letter.count,
                letter.parcels,
                letter.weight,
                letter.checksum,
                letter.staged,
                spin,
            )
            letter.sent += sent
            if letter.sent == letter.count:
                letter.parcels.clear()
                return None
            if refusal == Refusal.RESIZE_RING:
                room = len(letter.payload) // letter.count + 4 * len(letter.parcels) + _ENVELOPE
                self._join(_SENDS)[0].fit_ring(room, letter.deadline)
            elif not sent:
                return refusal


def _until_filled(letter: Letter) -> Steps[None]:
    try:
        if letter.deadline < math.inf:
            yield from until_begun(*letter.transfers, deadline=letter.deadline)
    except TimeoutError as error:
        raise queue.Full(f"nothing was sent: {error}") from None
    yield from until_copied(*letter.transfers)
