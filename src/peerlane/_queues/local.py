"""`LocalQueue`: the backend of a queue in this host's shared memory."""

import contextlib
import functools
import itertools
import logging
import math
import os
import pickle
import weakref
from collections.abc import Callable, Iterable
from copy import deepcopy
from typing import Any, TypeVar

import numpy as np
from numpy import ndarray
from numpy.typing import NDArray

from peerlane._arguments import at_least, extents
from peerlane._arrays import dtypes, forms, tracking
from peerlane._arrays.buffer import P2PBuffer
from peerlane._arrays.foreign import fences_for
from peerlane._arrays.hazards import until_unclaimed
from peerlane._channels import packing, trees
from peerlane._channels.channel import MappedChannel
from peerlane._channels.codec import SCHEDULED_FROM, Codec, Loaned, OutgoingMessage
from peerlane._channels.endpoint import Endpoint, Member, Taken
from peerlane._channels.file import ChannelFile
from peerlane._channels.options import Backpressure, QueueMode, Spec
from peerlane._channels.packing import ARRAY, BYTES, PICKLE, RECORD, TREE
from peerlane._devices import streams
from peerlane._devices.callers import aside
from peerlane._devices.quarantine import BRIEFLY
from peerlane._errors import ClosedError, OutOfMemoryError
from peerlane._native import BlockRef, Port, Refusal, Role, View
from peerlane._queues import decoding, records
from peerlane._queues.backend import NO_LOANS, Loan, QueueStatistics
from peerlane._runtime import waiting
from peerlane._runtime.waiting import Steps

_Taken = TypeVar("_Taken")
_Item = TypeVar("_Item")
_SHORT_IN_A_ROW, _DECODED_IN_A_ROW = 256, 16
_SENDS, _RECEIVES = Role.SENDS, Role.RECEIVES


class LocalQueue(Port):
    """A local queue, whose native `put` and `get` move short `bytes` and small trees.

    They call in here for the rest. Other messages without arrays, lone NumPy arrays and records
    also have short ways past the endpoint.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__()
        self.endpoint, self.reader = endpoint, endpoint.reader
        self.spec = spec = endpoint.spec
        self.deadline = spec.deadline
        self._dtype = spec.options.dtype
        self._has_shortcuts = not spec.options.verify
        self._joins_records = self._dtype is not None and self._has_shortcuts
        # A lone array may skip the codec if it stays on the host, and has a single receiver.
        self._is_plain = self._has_shortcuts and not spec.broadcast and spec.destinations[0].on_host
        self.takes_trees = self._is_plain and self._dtype is None
        self._plugged: Member | None = None
        self._of_streams: Endpoint | None = None
        self._lent: weakref.WeakValueDictionary[tuple[int, int, int], Any] | None = None
        self._last_statistics = QueueStatistics(0, 0, 0, 0, 0, 0, 0.0)

    @classmethod
    def reopen(cls, file: ChannelFile, spec: Spec, reader: int | None) -> "LocalQueue":
        return cls(Endpoint.reopen(file, spec, reader))

    def __reduce__(self) -> tuple[object, ...]:
        """A handle's `put` and `get` are bound to this, as in `Process(target=queue.put)`."""
        return self.reopen, (self.endpoint.file, self.spec, self.reader)

    @property
    def mode(self) -> QueueMode:
        return self.spec.destinations[self.reader or 0].mode

    @property
    def closed(self) -> bool:
        return self.endpoint.closed

    @property
    def identity(self) -> object:
        return self.endpoint.file.key, self.spec.index

    def describe(self) -> str:
        spec = self.spec
        ends = spec.destinations if self.reader is None else [spec.destinations[self.reader]]
        name = f" {spec.options.name!r}" if spec.options.name else ""
        return f"{name} from {spec.source} to {', '.join(end.device for end in ends)}"

    def check_open(self) -> None:
        self.endpoint.file  # noqa: B018

    def open_reader(self, number: int) -> "LocalQueue":
        return LocalQueue(self.endpoint.sibling(self.spec, number))

    def stream_endpoints(self) -> tuple[Endpoint, Endpoint]:
        made = self._of_streams or self.endpoint.sibling(self.spec.for_pieces(), self.reader)
        self._of_streams = own = self._of_streams or made  # in one step, for another thread's sake
        return self.endpoint, own

    def close(self) -> None:
        if kept := sum(isinstance(each, tuple) for each in list(self.endpoint.deferred)):
            logging.getLogger("peerlane.queues").warning(
                "closing this handle drops %d message(s) that a cancelled or failed call had taken "
                "from the queue; to keep them, call get until the queue is empty before you close",
                kept,
            )
        self.endpoint.deferred.clear()
        if member := self.endpoint.member:
            if member.roles:
                with contextlib.suppress(ClosedError):  # by another thread
                    self._last_statistics = self.statistics()
            member.channel.segments.recall(0, BRIEFLY)
            member.channel.pinned.clear(BRIEFLY)
        try:
            self.endpoint.close()
        finally:
            self._unplug()
        if self._of_streams:
            self._of_streams.close()

    def _join(self, role: Role, deadline: float) -> Codec:
        """Joins, and opens the short ways that the endpoint's roles allow."""
        endpoint = self.endpoint
        if (member := endpoint.join(role, deadline)) is not self._plugged:
            self.plug(
                member.channel, self.reader or 0, member.codec.staged, self._dtype is not None
            )
            must_ask = bool(endpoint.deferred) or endpoint.held_up_by_streams == _RECEIVES
            self.allow(_SENDS, self._has_shortcuts and _SENDS in member.roles)
            self.allow(
                _RECEIVES, self._has_shortcuts and _RECEIVES in member.roles and not must_ask
            )
            self._plugged = None if endpoint.deferred else member
            if endpoint.closed:  # by another thread, meanwhile
                self._unplug()
        return member.codec

    def _unplug(self) -> None:
        self._plugged = None
        self.plug(None, 0, False, False)

    # Sending

    def put_any(self, message: Any, block: object, timeout: Any) -> None:
        """Tries the short ways first, since every call counts."""
        if self._lent:
            self.endpoint.send_now(self._load_in_place(message, self.deadline(block, timeout)))
        elif type(message) is not ndarray or not self._put_lone_array(message, block, timeout):
            kind, payload, arrays = packed = self._pack(message)
            # Native `put` has tried that with bytes.
            if arrays or kind == BYTES or not self.send_short(kind, payload, 1, block, timeout):
                deadline = self.deadline(block, timeout)
                self.endpoint.send_now(self._join(_SENDS, deadline).load(packed, deadline))

    def send_one(self, message: Any, deadline: float) -> Steps[None]:
        packed, codec = self._pack(message), self._join(_SENDS, deadline)
        outgoing = yield from codec.load_in_steps(packed, deadline)
        del message, packed
        yield from self.endpoint.send(outgoing)

    def put_many(self, messages: Any, block: bool = True, timeout: float | None = None) -> None:
        """Sends them in order, and a batch of records in one native call if it has room."""
        sent = 0
        if self._is_batch(messages):
            sent = self.send_short(RECORD, messages.tobytes(), len(messages), block, timeout)
            if sent == len(messages):
                return
            messages = messages[sent:]
        waiting.block(self.send_many(messages, self.deadline(block, timeout), sent))

    def send_many(self, messages: Any, deadline: float, sent: int = 0) -> Steps[None]:
        begun: list[OutgoingMessage] = []
        try:
            codec = self._join(_SENDS, deadline)
            if self._dtype is not None:
                for data in (yield from self._listed(records.in_batches(messages, self._dtype), 1)):
                    for outgoing in self._load_records(data, deadline):
                        begun.append(outgoing)
                        yield from self.endpoint.send(outgoing)
                return
            batch: Iterable[packing.Packed] = map(self._pack, messages)
            if isinstance(messages, list | tuple):  # a generator may reuse its arrays
                batch = yield from self._listed(batch, _SHORT_IN_A_ROW)
            for number, (kind, payload, arrays) in enumerate(batch, 1):
                # The long way also gives other tasks their turn, so some always take it.
                is_short = not arrays and number % _SHORT_IN_A_ROW
                if is_short and self.send_short(kind, payload, 1, deadline > 0, None):
                    sent += 1
                else:
                    outgoing = yield from codec.load_in_steps((kind, payload, arrays), deadline)
                    begun.append(outgoing)
                    yield from self.endpoint.send(outgoing)
        except BaseException as error:
            vars(error)["sent"] = sent + sum(outgoing.sent for outgoing in begun)
            raise

    def _listed(self, batch: Iterable[_Item], in_a_row: int) -> Steps[list[_Item]]:
        """Packs all, so that a bad one raises before any is sent."""
        listed = []
        for packed in batch:
            listed.append(packed)
            if not len(listed) % in_a_row:
                yield from self.endpoint.share_the_loop()
        return listed

    def lend(self, shape: Any, dtype: Any, deadline: float) -> Steps[Loan]:
        if self._dtype is not None:
            raise TypeError(NO_LOANS)
        resolved = dtypes.resolve(dtype)
        full_shape = extents(shape) + resolved.shape
        if min(full_shape, default=0) < 0:
            raise ValueError(f"a shape cannot have a negative extent: {full_shape}")
        nbytes = math.prod(full_shape) * resolved.base.itemsize
        yield from self.endpoint.share_the_loop()
        codec = self._join(_SENDS, deadline)
        if nbytes >= SCHEDULED_FROM:
            yield from codec.warm([nbytes], deadline)
        loaned = codec.loan(resolved.base, full_shape, nbytes, deadline)
        return Loan(P2PBuffer(loaned.view), functools.partial(self._send_loan, loaned))

    def lend_for_put(self, nbytes: int) -> NDArray[np.uint8]:
        """Returns memory of the queue, for a sender that cannot use `loan`.

        The first array to be `put` that covers it exactly goes uncopied.
        """
        block_ref = self.endpoint.join(_SENDS).channel.new_block_ref(nbytes, math.inf)
        memory = np.ndarray(nbytes, np.uint8, block_ref)
        if self._lent is None:
            self._lent = weakref.WeakValueDictionary()
        self.takes_trees = False  # which would copy it
        self._lent[os.getpid(), block_ref.address, nbytes] = memory  # a child holds none of these
        return memory

    def _put_lone_array(self, array: Any, block: object, timeout: Any) -> bool:
        if not self._is_plain or self._dtype is not None or array.nbytes >= SCHEDULED_FROM:
            return False
        if (label := forms.lone_label(array)) is None or tracking.concerns(array):
            return False
        outcome = self.send_array(ARRAY, label, array, block, timeout)
        if isinstance(outcome, BlockRef):  # filled, but the queue had no room
            deadline = self.deadline(block, timeout)
            weight, staged = len(label) + array.nbytes, self._join(_SENDS, deadline).staged
            self.endpoint.send_now(
                OutgoingMessage(ARRAY, label, weight, staged, deadline, [outcome])
            )
        return outcome is not None

    def _send_loan(self, loaned: Loaned, meta: Any, deadline: float) -> Steps[None]:
        filled = fences_for(loaned.view)  # now, while the stream that has filled it is current
        yield from until_unclaimed(loaned.view)
        if filled:
            yield from waiting.calling(streams.wait, filled)
        buffer = P2PBuffer(loaned.view)
        packed = self._pack(buffer if meta is None else (buffer, meta))
        yield from self.endpoint.send(self._join(_SENDS, deadline).load(packed, deadline, loaned))

    def _load_in_place(self, message: Any, deadline: float) -> OutgoingMessage:
        kind, payload, arrays = self._pack(message)
        in_place = list(map(self._take_back, arrays))
        copied = [
            array for array, block_ref in zip(arrays, in_place, strict=True) if block_ref is None
        ]
        outgoing = self._join(_SENDS, deadline).load((kind, payload, copied), deadline)
        for position, block_ref in enumerate(in_place):
            if block_ref is not None:
                outgoing.block_refs.insert(position, block_ref)
                outgoing.weight += arrays[position].nbytes
        return outgoing

    def _take_back(self, array: View) -> BlockRef | None:
        key = os.getpid(), array.address, array.nbytes
        memory = self._lent.pop(key, None) if self._lent and array.contiguous else None
        return None if memory is None else memory.base

    def _pack(self, message: Any) -> packing.Packed:
        if self._dtype is None:
            return packing.pack(message, self.spec.like_multiprocessing, as_tree=self.takes_trees)
        return RECORD, records.to_bytes(message, self._dtype, batch=False), []

    def _is_batch(self, messages: Any) -> bool:
        is_flat = type(messages) is ndarray and messages.ndim == 1 and len(messages) > 0
        return is_flat and self._dtype is not None and messages.dtype == self._dtype

    def _load_records(self, batch: bytes, deadline: float) -> list[OutgoingMessage]:
        codec, options = self._join(_SENDS, deadline), self.spec.options
        size = options.dtype.itemsize
        step = size if options.verify else len(batch) or 1  # each has a checksum of its own
        return [
            OutgoingMessage(
                RECORD,
                batch[start : start + step],
                size,
                codec.staged,
                deadline,
                count=step // size,
            )
            for start in range(0, len(batch), step)
        ]

    # Receiving

    def get_any(self, block: object, timeout: Any) -> Any:
        """Waits for a message. Native `get` has spun already, where it was allowed to."""
        deadline = self.deadline(block, timeout)
        self._join(_RECEIVES, deadline)
        taken = self.endpoint.take(deadline > 0 and not self._has_shortcuts)
        if isinstance(taken, Refusal):
            taken = waiting.block(
                self.endpoint.until(_RECEIVES, self.endpoint.take, deadline, uses_up=True)
            )
        return self.decode(taken)

    def get_many(self, max_count: int, timeout: float | None = None) -> Any:
        """Takes up to `max_count` messages, and records that are waiting in one native call."""
        most, deadline = at_least(1, "max_count", max_count), self.deadline(True, timeout)
        if (
            self._joins_records
            and type(taken := self.receive_joined(most, deadline > 0)) is bytearray
        ):
            return records.from_bytes(taken, self._dtype)
        return waiting.block(self.receive_many(most, deadline))

    def receive_one(self, deadline: float, peek: bool) -> Steps[Any]:
        attempt = self.endpoint.peek if peek else self.endpoint.take
        taken = yield from self._until_taken(attempt, deadline)
        if not self._is_slow(taken, peek):
            return self.decode(taken, peek)
        if peek:
            return (yield from aside(self.decode, taken, True))
        return (yield from self._decode_aside(taken))

    def receive_many(self, most: int, deadline: float) -> Steps[Any]:
        if self._joins_records:
            return records.from_bytes((yield from self._join_records(most, deadline)), self._dtype)
        first = yield from self._until_taken(self.endpoint.take, deadline)
        messages = yield from self._decode_many(first, most)
        return (
            messages
            if self._dtype is None
            else np.array(messages, dtypes.unshared(self._dtype.base))
        )

    def receive_packed(
        self, most: int, most_bytes: int, deadline: float
    ) -> Steps[list[packing.Packed]]:
        """Takes up to `most` messages as they were packed, or with 0 looks at the next.

        It stops once they come to `most_bytes`.
        """
        codec, endpoint = self._join(_RECEIVES, deadline), self.endpoint
        taken: Taken | Refusal
        taken = yield from self._until_taken(endpoint.take if most else endpoint.peek, deadline)
        messages: list[packing.Packed] = []
        try:
            while not isinstance(taken, Refusal):
                _, body, arrays = packed = codec.contents(*endpoint.verified(taken)[:3])
                messages.append(packed)
                most_bytes -= len(body) + sum(array.nbytes for array in arrays)
                if len(messages) >= most or most_bytes <= 0:
                    break
                taken = endpoint.take()
        except Exception as error:
            if not messages:
                raise
            self._defer(error)
        return messages

    def decode(self, taken: Taken, copy: bool = False) -> Any:
        kind, payload, block_refs, _, _ = taken
        try:
            if kind == ARRAY and self._is_plain and not copy:
                dtype, shape = forms.read_label(payload)
                array = ndarray(shape, dtype, block_refs[0])
                return array.copy() if self.spec.copies_ndarrays else array
            if kind == PICKLE and not block_refs and self._has_shortcuts:
                return pickle.loads(payload)
            if kind == TREE:
                return trees.decode(payload)
            if kind == RECORD:
                payload = self.endpoint.verified(taken)[1]
                return records.from_bytes(bytearray(payload), self._dtype)[0]
            if kind == decoding.KIND:
                decoded = decoding.of(taken).result()
                return deepcopy(decoded) if copy else decoded
            return self.endpoint.decode(taken, copy=copy)
        except MemoryError as error:
            if not copy:
                self._defer(taken)
            if isinstance(error, OutOfMemoryError):
                raise
            raise OutOfMemoryError(
                f"no memory to receive a message ({error!r}); free some, and call again"
            ) from None

    def _until_taken(
        self, attempt: Callable[..., _Taken | Refusal], deadline: float
    ) -> Steps[_Taken]:
        yield from self.endpoint.share_the_loop()
        self._join(_RECEIVES, deadline)
        if not isinstance(taken := attempt(deadline > 0), Refusal):
            return taken
        uses_up = attempt != self.endpoint.peek
        return (yield from self.endpoint.until(_RECEIVES, attempt, deadline, uses_up=uses_up))

    def _join_records(self, most: int, deadline: float) -> Steps[bytearray]:
        """Takes the records in batches, between which other tasks get their turn."""
        step, size = records.batch_length(self._dtype), self._dtype.itemsize
        channel = self.endpoint.join(_RECEIVES, deadline).channel

        def defer(data: bytearray) -> None:
            singles = [bytes(data[start : start + size]) for start in range(0, len(data), size)]
            self._defer(*[(RECORD, each, [], 0, channel) for each in singles])

        attempt = functools.partial(self._take_records, min(most, step))
        joined = yield from self._until_taken(attempt, deadline)
        try:
            while (count := len(joined) // size) < most and (
                count >= step or self.endpoint.deferred
            ):
                yield from self.endpoint.share_the_loop()
                if isinstance(more := self._take_records(min(most - count, step)), Refusal):
                    break
                try:
                    joined += more
                except MemoryError:
                    defer(more)
                    break
        except ClosedError:  # the next call meets it again
            pass
        except BaseException:  # such as Ctrl-C, or a task's cancellation
            defer(joined)
            raise
        return joined

    def _take_records(self, most: int, spin: bool = False) -> bytearray | Refusal:
        self._join(_RECEIVES, math.inf)  # it is a member by now
        if (
            isinstance(joined := self.receive_joined(most, spin), bytearray)
            or joined != Refusal.BUSY
        ):
            return joined
        taken = self.endpoint.take()  # the short way may be shut
        return taken if isinstance(taken, Refusal) else bytearray(taken[1])

    def _is_slow(self, taken: Taken, copy: bool = False) -> bool:
        kind, _, block_refs, _, _ = taken
        if not block_refs or (len(block_refs) == 1 and block_refs[0].nbytes < packing.SLOW_FROM):
            return False
        if kind == decoding.KIND:
            return True
        member = self.endpoint.member
        return member is not None and member.codec.is_slow_to_unload(kind, block_refs, copy=copy)

    def _decode_aside(self, taken: Taken) -> Steps[Any]:
        """Decodes in another thread, for a task. If that is cancelled, the next call gets it."""
        begun = decoding.of(taken := decoding.begin(taken, self.endpoint.decode))
        try:
            yield from aside(begun.run)
        except BaseException:
            earlier = list(itertools.takewhile(begun.follows, list(self.endpoint.deferred)))
            self.endpoint.deferred.insert(len(earlier), taken)
            self._defer()
            raise
        return self.decode(taken)

    def _decode_many(self, first: Taken, most: int) -> Steps[list[Any]]:
        """Takes the messages singly, so that one that cannot be decoded costs no other."""
        taken: Taken | Refusal = first
        messages: list[Any] = []
        try:
            while not isinstance(taken, Refusal):
                if (has_blocks := bool(taken[2])) and self._is_slow(taken):
                    messages.append((yield from self._decode_aside(taken)))
                else:
                    messages.append(self.decode(taken))
                if len(messages) == most:
                    break
                if has_blocks or not len(messages) % _DECODED_IN_A_ROW:
                    yield from self.endpoint.share_the_loop()
                taken = self.endpoint.take()
        except Exception as error:
            if not messages:
                raise
            if not isinstance(error, OutOfMemoryError):  # for which `decode` has kept the message
                self._defer(error)
        except BaseException:  # such as Ctrl-C, or a task's cancellation
            self._defer(*[decoding.finished(each, first[4]) for each in messages])
            raise
        return messages

    def _defer(self, *outcomes: Taken | Exception) -> None:
        """Has the next call meet these first, and shuts the short ways past what is deferred."""
        self.endpoint.deferred.extendleft(reversed(outcomes))
        self._plugged = None
        self.allow(_RECEIVES, False)

    # The whole queue

    def capacity(self) -> int:
        grows = self.spec.options.backpressure is Backpressure.GROW and not self.closed
        return (
            self.endpoint.join().channel.state().capacity if grows else self.spec.options.capacity
        )

    def qsize(self) -> int:
        return self._backlog()[0] + len(self.endpoint.deferred)

    def full(self) -> bool:
        count, nbytes = self._backlog()
        options = self.spec.options
        reached = count >= options.capacity or (count > 0 and nbytes >= options.max_bytes)
        return reached and options.backpressure is not Backpressure.GROW

    def clear(self) -> int:
        channel, pieces = self._channels()
        for reader in self._own_readers():
            pieces.clear(reader)
        pieces.trim()
        deferred = len(self.endpoint.deferred)
        self.endpoint.deferred.clear()
        return deferred + max(map(channel.clear, self._own_readers()))

    def shutdown(self, immediate: bool) -> None:
        for channel in self._channels():
            channel.shut_down()
            if immediate:
                for reader in range(len(self.spec.destinations)):
                    channel.clear(reader)

    def cleanup(self) -> int:
        freed = 0
        for channel in self._channels():
            channel.reclaim(now=True)
            freed += channel.segments.trim() + channel.trim() + channel.fit_ring(0, math.inf)
            channel.pinned.clear(BRIEFLY)
        return freed

    def statistics(self) -> QueueStatistics:
        if self.closed:
            return self._last_statistics
        state = self.endpoint.join().channel.state()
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
            latency_samples=samples,
        )

    def _channels(self) -> tuple[MappedChannel, MappedChannel]:
        """Returns the channel of its messages, and that of its streams."""
        return self.endpoint.join().channel, self.endpoint.file.attach(self.spec.for_pieces())

    def _own_readers(self) -> range:
        if self.reader is None:
            return range(len(self.spec.destinations))
        return range(self.reader, self.reader + 1)

    def _backlog(self) -> tuple[int, int]:
        """Returns the messages and bytes that wait for the slowest reader that holds senders up."""
        state = self.endpoint.join().channel.state()
        number = state.slowest() if self.reader is None else self.reader
        return (0, 0) if number is None else state.backlog(number)
