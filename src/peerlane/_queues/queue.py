"""`P2PMessageQueue`: messages in and out. Its `put` and `get` are native, and call in here."""

import contextlib
import functools
import math
import pickle
from collections.abc import AsyncIterator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy import ndarray

from peerlane._arguments import MIB, at_least, extents, integer
from peerlane._devices import registry, streams
from peerlane._devices.device import Device
from peerlane._errors import OutOfMemoryError, ShutDown
from peerlane._memory import dtypes
from peerlane._memory.buffer import P2PBuffer
from peerlane._memory.users import fences_for
from peerlane._native import Parcel, Refusal, Role
from peerlane._queues import packing, records, stream_out
from peerlane._queues.attachment import Attachment
from peerlane._queues.cargo import SCHEDULED_FROM, Cargo, Letter, Loaned, check
from peerlane._queues.handle import Handle, Wait
from peerlane._queues.options import Backpressure, P2PMessageQueueOptions, QueueMode
from peerlane._queues.packing import ARRAY, BYTES, PICKLE, RECORD
from peerlane._queues.stream_in import ArrayStream

Taken = tuple[int, bytes, list[Parcel], int, Attachment]  # with its kind first, and its checksum

_ENVELOPE = 64  # bytes, at most
_SENDS, _RECEIVES = Role.SENDS, Role.RECEIVES


@dataclass(frozen=True)
class QueueStatistics:
    """Of all processes together. For the sending end of a broadcast, of all readers too."""

    sent: int
    received: int
    dropped: int
    """By the back-pressure policy, by `clear`, or for a reader that has gone."""
    bytes: int
    """Of the messages that were sent."""
    direct: int
    staged: int
    latency: float
    """The mean seconds from `put` to `get`, over every 64th message."""


class P2PMessageQueue(Handle):
    """A queue in shared memory, for any number of threads and processes at each end.

    It comes from a `P2PMessageQueueFactory`, `peerlane.open_queue` or a pickle. `put` and `get`
    take `block` and `timeout`, and raise `queue.Full` and `queue.Empty`, as the standard ones do.
    """

    _last_statistics = QueueStatistics(0, 0, 0, 0, 0, 0, 0.0)
    _beside: "P2PMessageQueue | None" = None

    def __repr__(self) -> str:
        spec = self._spec
        ends = spec.destinations if self._number is None else [spec.destinations[self._number]]
        name = f" {self.name!r}" if self.name else ""
        route = f"from {spec.source} to {', '.join(end.device for end in ends)}"
        return f"<{type(self).__name__}{name} {route}{', closed' * self.closed}>"

    @property
    def source(self) -> Device:
        return registry.device(self._spec.source)

    @property
    def destination(self) -> Device:
        """For the sending end of a broadcast, the first reader's."""
        return registry.device(self._spec.destinations[self._number or 0].device)

    @property
    def mode(self) -> QueueMode:
        return self._spec.destinations[self._number or 0].mode

    @property
    def options(self) -> P2PMessageQueueOptions:
        return self._spec.options

    @property
    def name(self) -> str | None:
        return self._spec.options.name

    @property
    def capacity(self) -> int:
        grows = self.options.backpressure is Backpressure.GROW and not self.closed
        return self._join()[0].state().capacity if grows else self.options.capacity

    def reader(self, number: int) -> "P2PMessageQueue":
        """The receiving end of a broadcast for the destination with this number."""
        spec, number = self._spec, integer("a reader's number", number)
        if not spec.broadcast:
            raise TypeError("only a broadcast has readers; call get() on the queue itself")
        if not 0 <= number < len(spec.destinations):
            raise IndexError(f"there is no reader {number} among {len(spec.destinations)}")
        made: dict[int, P2PMessageQueue] = vars(self).setdefault("_readers", {})
        if number not in made or made[number].closed:
            made[number] = P2PMessageQueue(self._open_file(), spec, number, self._buffers)
            made[number]._deaths_seen = self._deaths_seen.copy()
        return made[number]

    # Sending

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

    async def aput(self, message: Any, timeout: float | None = None) -> None:
        deadline = self._deadline(True, timeout)
        await self._apost(self._join(_SENDS)[1].load(self._pack(message), deadline))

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
            self._post(self._loan_letter(loaned, meta, timeout))

    @contextlib.asynccontextmanager
    async def aloan(
        self, shape: Any, dtype: Any = "uint8", meta: Any = None, *, timeout: float | None = None
    ) -> AsyncIterator[P2PBuffer]:
        loaned = self._loaned(shape, dtype, timeout)
        with P2PBuffer(loaned.view) as buffer:
            yield buffer
            await P2PBuffer(loaned.view)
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
        if (label := packing.lone_label(array)) is None:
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
        streams.wait(fences_for(loaned.view))
        buffer = P2PBuffer(loaned.view)
        message = buffer if meta is None else (buffer, meta)
        return self._join(_SENDS)[1].load(
            self._pack(message), self._deadline(True, timeout), loaned
        )

    def _post(self, letter: Letter) -> None:
        if letter.transfers:
            with _cancelling(letter):
                for transfer in letter.transfers:
                    transfer.result()
        self._join(_SENDS)[1].seal(letter)
        if self._offer(letter, letter.deadline > 0) is not None:
            self._block(_SENDS, self._until_sent(letter))

    async def _apost(self, letter: Letter) -> None:
        with _cancelling(letter):
            for transfer in letter.transfers:
                await transfer
        self._join(_SENDS)[1].seal(letter)
        await self._suspend(_SENDS, self._until_sent(letter))

    def _until_sent(self, letter: Letter) -> Wait[None]:
        return self._until(_SENDS, lambda: self._offer(letter, False), letter.deadline)

    def _offer(self, letter: Letter, spin: bool) -> Refusal | None:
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

    # Receiving

    def get_nowait(self) -> Any:
        return self.get(False)

    def get_many(self, max_count: int, timeout: float | None = None) -> Any:
        """Waits for one message, and gives up to `max_count`: a list, or an array of records."""
        most, deadline = at_least(1, "max_count", max_count), self._deadline(True, timeout)
        if (
            self._joins_records
            and type(taken := self._receive_joined(most, deadline > 0)) is bytearray
        ):
            return np.frombuffer(taken, self._dtype)
        return self._open_many(self._take(most, deadline), most)

    def peek(self, block: bool = True, timeout: float | None = None) -> Any:
        """A copy of the next message, which stays in the queue."""
        return self._open(self._take(0, self._deadline(block, timeout)), copy=True)

    async def aget(self, timeout: float | None = None) -> Any:
        """Cancelling it loses no message."""
        return self._open(await self._atake(1, self._deadline(True, timeout)))

    async def aget_many(self, max_count: int, timeout: float | None = None) -> Any:
        most, deadline = at_least(1, "max_count", max_count), self._deadline(True, timeout)
        return self._open_many(await self._atake(most, deadline), most)

    async def apeek(self, timeout: float | None = None) -> Any:
        return self._open(await self._atake(0, self._deadline(True, timeout)), copy=True)

    def __iter__(self) -> Iterator[Any]:
        """Ends when the queue has been shut down and is drained."""
        with contextlib.suppress(ShutDown):
            while True:
                yield self.get()

    async def __aiter__(self) -> AsyncIterator[Any]:
        with contextlib.suppress(ShutDown):
            while True:
                yield await self.aget()

    def _get(self, block: object, timeout: Any) -> Any:
        return self._open(self._take(1, self._deadline(block, timeout)))

    def _take(self, most: int, deadline: float) -> Any:
        if earlier := self._deferred_message(most):
            return earlier
        has_spun = self._joins_records or (most == 1 and self._has_shortcuts)
        spin = deadline > 0 and not has_spun
        taken = self._attempt(most, spin)
        if not isinstance(taken, Refusal):
            return taken
        return self._block(_RECEIVES, self._until_taken(most, deadline))

    async def _atake(self, most: int, deadline: float) -> Any:
        return self._deferred_message(most) or await self._suspend(
            _RECEIVES, self._until_taken(most, deadline)
        )

    def _until_taken(self, most: int, deadline: float) -> Wait[Any]:
        return self._until(_RECEIVES, lambda: self._attempt(most, False), deadline)

    def _attempt(self, most: int, spin: bool) -> Taken | bytearray | Refusal:
        """Records come together. Others come singly, lest one that cannot be opened cost more."""
        if most > 1 and self._joins_records:
            return self._receive_joined(most, spin)
        return self._receive(most > 0, spin)

    def _deferred_message(self, most: int) -> Taken | None:
        self._join(_RECEIVES)
        deferred = self._deferred
        if deferred is not None and (most or isinstance(deferred, Exception)):
            self._defer(None)
        if isinstance(deferred, Exception):
            raise deferred
        return deferred  # type: ignore[no-any-return]

    def _defer(self, outcome: Taken | Exception | None) -> None:
        self._deferred = outcome
        self._allow_shortcuts()

    @functools.cached_property
    def _joins_records(self) -> bool:
        return self._spec.options.dtype is not None and not self._spec.options.verify

    def _open(self, taken: Taken, *, copy: bool = False) -> Any:
        kind, payload, parcels, checksum, channel = taken
        if kind == ARRAY and self._is_plain and not copy:
            dtype, shape = packing.read_label(payload)
            array = ndarray(shape, dtype, parcels[0])
            return array.copy() if self._spec.like_multiprocessing else array
        if kind == PICKLE and not parcels and self._has_shortcuts:
            return pickle.loads(payload)
        if not self._has_shortcuts:
            check(payload, parcels, checksum)
        if kind == RECORD:
            return np.frombuffer(bytearray(payload), self._dtype)[0]
        joined = self._joined  # closing the handle now must not cost the message
        cargo = joined[1] if joined else Cargo(channel, self._spec, self._number or 0, None)
        try:
            return cargo.unload(kind, payload, parcels, copy=copy)
        except OutOfMemoryError:
            if not copy:
                self._defer(taken)
            raise

    def _open_many(self, taken: Taken | bytearray | Refusal, most: int) -> Any:
        dtype = self._spec.options.dtype
        if isinstance(taken, bytearray):
            return np.frombuffer(taken, dtype)
        messages: list[Any] = []
        try:
            while not isinstance(taken, Refusal):
                messages.append(self._open(taken))
                if len(messages) == most:
                    break
                taken = self._receive(True, False)
        except Exception as error:
            if not messages:
                raise
            self._defer(self._deferred or error)
        return messages if dtype is None else np.array(messages, dtype.base)

    # Streams

    def put_stream(
        self, named_arrays: Any, bucket_bytes: int = 256 * MIB, *, timeout: float | None = None
    ) -> None:
        """Sends a dict, or an iterable of `(name, array)`, of any size through two buckets.

        Each array has been read when the next is asked for. `timeout` is for each wait for room.
        """
        stream_out.put_stream(self, named_arrays, bucket_bytes, timeout)

    async def aput_stream(
        self, named_arrays: Any, bucket_bytes: int = 256 * MIB, *, timeout: float | None = None
    ) -> None:
        """It takes an asynchronous iterable too."""
        await stream_out.aput_stream(self, named_arrays, bucket_bytes, timeout)

    def get_stream(self, timeout: float | None = None) -> ArrayStream:
        """Iterates over the next stream. One that breaks off raises; it never just ends.

        `timeout` is for each wait, and raises `queue.Empty`.
        """
        return ArrayStream(self, timeout)

    def aget_stream(self, timeout: float | None = None) -> ArrayStream:
        """For `async for`."""
        return ArrayStream(self, timeout)

    def _pieces(self) -> "P2PMessageQueue":
        """The queue beside this one that carries its streams: see `lane.py`."""
        made = self._beside or P2PMessageQueue(
            self._open_file(), self._spec.for_pieces(), self._number, self._buffers
        )
        self._beside = pieces = self._beside or made  # in one step, for another thread's sake
        return pieces

    def _is_shut_down(self) -> bool:
        """Found out by sending no messages."""
        return self._send(BYTES, b"", 1, 1, [], 0, 0, False, False)[1] == Refusal.SHUT_DOWN

    # The whole queue

    def qsize(self) -> int:
        return self._backlog()[0]

    def empty(self) -> bool:
        return self.qsize() == 0

    def full(self) -> bool:
        """Whether one of its bounds has been reached. A queue that grows is never full."""
        count, nbytes = self._backlog()
        options = self.options
        reached = count >= options.capacity or (count > 0 and nbytes >= options.max_bytes)
        return reached and options.backpressure is not Backpressure.GROW

    def clear(self) -> int:
        """Drops the waiting messages and streams, and returns the number of messages."""
        channel, pieces = self._channels()
        for reader in self._own_readers():
            pieces.clear(reader)
        pieces.trim()
        return max(map(channel.clear, self._own_readers()))

    def shutdown(self, immediate: bool = False) -> None:
        """Ends the queue for every process. `put` raises `ShutDown`, and `get` once it is drained.

        With `immediate`, the waiting messages are dropped.
        """
        for channel in self._channels():
            channel.shut_down()
            if immediate:
                for reader in range(len(self._spec.destinations)):
                    channel.clear(reader)

    def cleanup(self) -> int:
        """Gives its unused host memory back to the system, and returns the size of that."""
        freed = 0
        for channel in self._channels():
            channel.reclaim(now=True)
            freed += channel.trim() + channel.fit_ring(0, math.inf)
        return freed

    def statistics(self) -> QueueStatistics:
        if self.closed:
            return self._last_statistics
        state = self._join()[0].state()
        readers = [state.readers[i] for i in self._own_readers()]
        dropped = sum(reader.dropped for reader in readers)
        samples = sum(reader.latency_samples for reader in readers)
        return QueueStatistics(
            sent=state.sent,
            received=sum(reader.taken for reader in readers) - dropped,
            dropped=dropped + state.refused,
            bytes=state.sent_bytes,
            direct=state.sent - state.staged,
            staged=state.staged,
            latency=sum(reader.latency_nanoseconds for reader in readers) / (samples or 1) / 1e9,
        )

    def close(self) -> None:
        """Detaches this handle alone. Messages stay in the queue, and received arrays valid."""
        if self._roles and not self.closed:
            with contextlib.suppress(ValueError):  # another thread has closed it
                self._last_statistics = self.statistics()
        super().close()
        if self._beside:
            self._beside.close()

    def _channels(self) -> tuple[Attachment, Attachment]:
        """Those of its messages and of its streams."""
        return self._join()[0], self._open_file().attach(self._spec.for_pieces())

    def _own_readers(self) -> range:
        if self._number is None:
            return range(len(self._spec.destinations))
        return range(self._number, self._number + 1)

    def _backlog(self) -> tuple[int, int]:
        """Of the slowest reader that holds senders up."""
        state = self._join()[0].state()
        number = state.slowest() if self._number is None else self._number
        return (0, 0) if number is None else state.backlog(number)


@contextlib.contextmanager
def _cancelling(letter: Letter) -> Iterator[None]:
    try:
        yield
    except BaseException:
        for transfer in letter.transfers:
            transfer.cancel()
        raise
