"""`P2PMessageQueue`: the one interface of every queue, wherever its messages lie."""

import contextlib
import functools
import types
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

from peerlane._arguments import MIB, at_least
from peerlane._arrays.buffer import P2PBuffer
from peerlane._buffers.context import Context
from peerlane._buffers.factory import P2PBufferFactory
from peerlane._channels import members
from peerlane._channels.endpoint import Endpoint
from peerlane._channels.file import ChannelFile
from peerlane._channels.options import P2PMessageQueueOptions, QueueMode, Spec
from peerlane._devices import registry
from peerlane._devices.callers import on_callers_streams
from peerlane._devices.device import Device
from peerlane._errors import ShutDown
from peerlane._native import Role
from peerlane._queues.backend import Backend, Forwarding
from peerlane._queues.backend import QueueStatistics as QueueStatistics
from peerlane._queues.local import LocalQueue
from peerlane._queues.streams import sender
from peerlane._queues.streams.channel import StreamChannels
from peerlane._queues.streams.receiver import ArrayStream
from peerlane._runtime import waiting
from peerlane._runtime.component import Closing
from peerlane._sharing import hosts, offers

if TYPE_CHECKING:
    import typing_extensions  # `typing` has defaults only from Python 3.13

    Message = typing_extensions.TypeVar("Message", default=Any)
else:
    Message = TypeVar("Message")


class P2PMessageQueue(members.Handle, Closing, Generic[Message]):
    """A queue carries messages between any number of threads and processes, in shared memory.

    Get one from `fabric.queues.create_queue` or `peerlane.open_queue`, and not from this
    constructor. To give it to another process, pass it as an argument of a `Process`, or pickle it.
    The pickle opens for as long as the pickling process has the queue open.

    `put` and `get` work as those of `queue.Queue` do. A `for` or `async for` loop over the queue
    yields messages until the queue is shut down and empty. Each object is one handle of the queue,
    and calls on a closed handle raise `ClosedError`.

    To have a type checker check the messages, write `P2PMessageQueue[Frame]`. Without a type,
    messages are `Any`.

    Example:
        ```python
        queue: pl.P2PMessageQueue[str] = fabric.queues.create_queue("cpu:0", "cpu:1")
        queue.put("hello")
        queue.shutdown()
        assert list(queue) == ["hello"]
        ```
    """

    def __init__(
        self,
        file: ChannelFile,
        spec: Spec,
        reader: int | None = None,
        buffers: P2PBufferFactory | None = None,
    ) -> None:
        context = Context.of(buffers) if buffers else None
        self._attach(LocalQueue(Endpoint(file, spec, reader, context)))

    def _attach(self, backend: Backend) -> None:
        self._backend = backend
        self._readers: dict[int, P2PMessageQueue] = {}
        if isinstance(backend, LocalQueue):
            for name in _QUICKER_LOCALLY:  # unless a subclass has its own
                if (public := getattr(type(self), name)) in REPLACEABLE:
                    quicker = _documented_as(public, getattr(type(backend), name))
                    setattr(self, name, types.MethodType(quicker, backend))

    def _endpoints(self) -> list[object]:
        backend = vars(self).get("_backend")
        return [backend.endpoint] if isinstance(backend, LocalQueue) else []

    def __repr__(self) -> str:
        return f"<{type(self).__name__}{self._backend.describe()}{', closed' * self.closed}>"

    def __reduce__(self) -> tuple[object, ...]:
        if not isinstance(local := self._backend, LocalQueue):
            return cast(Forwarding, local).reduce(type(self))
        file = local.endpoint.file
        if hosts.network and not offers.process_being_started():
            where = file.ticket(file), local.spec, local.reader
            return hosts.network.reopen_queue, (type(self), *where)
        return reopen, (type(self), file, local.spec, local.reader)

    @property
    def source(self) -> Device:
        """This is the device from which arrays are sent."""
        return registry.device(self._backend.spec.source)

    @property
    def destination(self) -> Device:
        """Arrays arrive on this device. A broadcast's sending end gives its first reader's."""
        return registry.device(self._backend.spec.destinations[self._backend.reader or 0].device)

    @property
    def mode(self) -> QueueMode:
        """This is how arrays travel to the destination. It is never `ADAPTIVE`."""
        return self._backend.mode

    @property
    def options(self) -> P2PMessageQueueOptions:
        """These are the options with which the queue was made."""
        return self._backend.spec.options

    @property
    def name(self) -> str | None:
        """`peerlane.open_queue` finds the queue by this name, unless it is None."""
        return self.options.name

    @property
    def capacity(self) -> int:
        """At most this many messages can wait. The `"grow"` policy raises the number."""
        return self._backend.capacity()

    def reader(self, number: int) -> "P2PMessageQueue[Message]":
        """Returns one receiving end of a broadcast.

        Args:
            number: The reader's index in the `destinations` of `create_broadcast`.

        Raises:
            TypeError: The queue is not a broadcast.
            IndexError: There is no such reader.
        """
        number = self._backend.spec.reader(number)
        if not isinstance(self._backend, LocalQueue):  # kept here, it would hold up the sender
            return handle_of(self._backend.open_reader(number))
        if number not in self._readers or self._readers[number].closed:
            self._readers[number] = handle_of(self._backend.open_reader(number))
        return self._readers[number]

    # Sending

    def put(self, message: Message, block: bool = True, timeout: float | None = None) -> None:
        """Sends a copy of a message, and waits for room if the queue is full.

        NumPy arrays, PyTorch tensors and `P2PBuffer`s anywhere in the message are copied once, into
        the queue's memory on the destination device. Array subclasses, tensors with attributes and
        arrays of objects are pickled instead. You may change the message as soon as `put` returns.

        Small messages are quickest as dicts, lists and tuples of scalars, strings and dense arrays
        of up to 128 KiB each.

        Args:
            message: Any picklable object, or one record if the queue has a `dtype`.
            block: Whether to wait for room.
            timeout: The most seconds to wait, or None for no limit. It also bounds the wait for a
                transfer, a future or a CUDA stream that has yet to fill one of the arrays.

        Raises:
            queue.Full: No room came in time. Nothing was sent.
            ShutDown: The queue has been shut down.
            PeerLostError: The queue is full, and a receiving process has been killed. Each death is
                reported once, and the queue stays usable.
            OutOfMemoryError: There is no memory for the message. Nothing was sent.

        Example:
            ```python
            queue = fabric.queues.create_queue("cpu:0", "cpu:1")
            queue.put({"step": 1, "images": np.zeros((8, 224, 224), "uint8")}, timeout=10)
            ```
        """
        if isinstance(backend := self._backend, LocalQueue):
            backend.put(message, block, timeout)
        else:
            waiting.block(backend.send_one(message, backend.deadline(block, timeout)))

    def put_nowait(self, message: Message) -> None:
        """Sends a message as `put` does, but raises `queue.Full` instead of waiting for room.

        It still waits for a transfer or a CUDA stream that is filling one of the arrays, and up to
        a second for a future.
        """
        self.put(message, False)

    def put_many(
        self, messages: Iterable[Message], block: bool = True, timeout: float | None = None
    ) -> None:
        """Sends several messages in order, each as `put` does.

        If the call raises, the error's `sent` attribute is the number of messages that were sent.
        In a list or a tuple, a message that cannot be pickled raises before any is sent.

        Args:
            messages: An iterable of messages. A queue with a `dtype` also takes an array of
                records, which is the quickest form.
            block: Whether to wait for room.
            timeout: The most seconds to wait for the whole batch, or None for no limit.
        """
        waiting.block(self._backend.send_many(messages, self._backend.deadline(block, timeout)))

    @on_callers_streams
    async def aput(self, message: Message, timeout: float | None = None) -> None:
        """This is the async version of `put`. Cancelled while it waits, it sends nothing.

        Pickling runs on the event loop's thread, so send bulk data as arrays.
        """
        await waiting.suspend(self._backend.send_one(message, self._deadline(timeout)))

    @on_callers_streams
    async def aput_many(self, messages: Iterable[Message], timeout: float | None = None) -> None:
        """This is the async version of `put_many`. Cancelling it leaves the rest unsent."""
        await waiting.suspend(self._backend.send_many(messages, self._deadline(timeout)))

    @contextlib.contextmanager
    def loan(
        self, shape: Any, dtype: Any = "uint8", meta: Any = None, *, timeout: float | None = None
    ) -> Iterator[P2PBuffer]:
        """Lends a buffer in the queue's memory, and sends it when the `with` block ends.

        Filling the buffer in place saves the copy that `put` makes, except between hosts. If the
        block raises, nothing is sent. The sending can raise what `put` raises.

        Args:
            shape: The buffer's shape.
            dtype: A NumPy dtype, a PyTorch dtype or the name of one.
            meta: A picklable object to send along. The receiver gets `(buffer, meta)`, or the
                `P2PBuffer` alone if this is None.
            timeout: The most seconds to wait for room, or None for no limit.

        Yields:
            A buffer with undefined contents, which is closed when the block ends.

        Raises:
            TypeError: The queue has a `dtype`, and so carries only records.

        Example:
            ```python
            frames = fabric.queues.create_queue("cpu:0", "cpu:1")
            with frames.loan((1080, 1920, 3), "uint8", meta="frame 1") as frame:
                frame.numpy()[:] = 0
            frame, label = frames.get()
            ```
        """
        loan = waiting.block(self._backend.lend(shape, dtype, self._deadline(timeout)))
        with loan.buffer:
            yield loan.buffer
            waiting.block(loan.send(meta, self._deadline(timeout)))

    @contextlib.asynccontextmanager
    async def aloan(
        self, shape: Any, dtype: Any = "uint8", meta: Any = None, *, timeout: float | None = None
    ) -> AsyncIterator[P2PBuffer]:
        """This is the async version of `loan`. Cancelled while it waits, it sends nothing."""
        loan = await waiting.suspend(self._backend.lend(shape, dtype, self._deadline(timeout)))
        with loan.buffer:
            yield loan.buffer
            await waiting.suspend(loan.send(meta, self._deadline(timeout)))

    # Receiving

    def get(self, block: bool = True, timeout: float | None = None) -> Message:
        """Removes and returns the next message, and waits for one if the queue is empty.

        Arrays arrive on the destination device as the type that was sent, except that a NumPy array
        arrives on a GPU as a `P2PBuffer`. You may keep them for as long as you like. A message that
        cannot be unpickled raises in its own `get`, and affects no other.

        Args:
            block: Whether to wait for a message.
            timeout: The most seconds to wait, or None for no limit.

        Raises:
            queue.Empty: No message came in time.
            ShutDown: The queue has been shut down and is empty.
            PeerLostError: The queue is empty, and a sending process has been killed. Each death is
                reported once, and the queue stays usable.
            OutOfMemoryError: There is no memory for the message. This handle keeps the message for
                its next `get`.
            TransferError: The queue has `verify=True`, and the message has changed since `put`.
        """
        if isinstance(backend := self._backend, LocalQueue):
            return backend.get(block, timeout)  # type: ignore[no-any-return]
        return waiting.block(self._receive(backend.deadline(block, timeout), peek=False))

    def get_nowait(self) -> Message:
        """Returns the next message as `get` does, but raises `queue.Empty` instead of waiting."""
        return self.get(False)

    def get_many(self, max_count: int, timeout: float | None = None) -> Any:
        """Waits for one message, and takes it together with those that are already behind it.

        It raises what `get` raises. If Ctrl-C interrupts it, this handle keeps the messages that it
        has taken for its next call.

        Args:
            max_count: The most messages to take.
            timeout: The most seconds to wait for the first message, or None for no limit.

        Returns:
            A list of messages, or a NumPy array of records if the queue has a `dtype`.

        Example:
            ```python
            ticks = fabric.queues.create_queue("cpu:0", "cpu:1", dtype="int64")
            ticks.put_many(np.arange(100))
            assert len(ticks.get_many(1000)) == 100
            ```
        """
        most = at_least(1, "max_count", max_count)
        return waiting.block(self._backend.receive_many(most, self._deadline(timeout)))

    def peek(self, block: bool = True, timeout: float | None = None) -> Message:
        """Returns a copy of the next message, and leaves the message in the queue.

        It takes the same arguments and raises the same errors as `get`.
        """
        return waiting.block(self._receive(self._backend.deadline(block, timeout), peek=True))

    async def aget(self, timeout: float | None = None) -> Message:
        """This is the async version of `get`. Cancelling it loses no message.

        A task that is cancelled after it has taken a message leaves that message with this handle.
        The handle's next call gets it first, and closing the handle drops it.
        """
        return await waiting.suspend(self._receive(self._deadline(timeout), peek=False))

    async def aget_many(self, max_count: int, timeout: float | None = None) -> Any:
        """This is the async version of `get_many`. As with `aget`, cancelling loses nothing."""
        most = at_least(1, "max_count", max_count)
        return await waiting.suspend(self._backend.receive_many(most, self._deadline(timeout)))

    async def apeek(self, timeout: float | None = None) -> Message:
        """This is the async version of `peek`. Cancelling it leaves the queue as it was."""
        return await waiting.suspend(self._receive(self._deadline(timeout), peek=True))

    def __iter__(self) -> Iterator[Message]:
        """Yields messages until the queue has been shut down and is empty."""
        with contextlib.suppress(ShutDown):
            while True:
                yield self.get()

    async def __aiter__(self) -> AsyncIterator[Message]:
        with contextlib.suppress(ShutDown):
            while True:
                yield await self.aget()

    def _receive(self, deadline: float, *, peek: bool) -> waiting.Steps[Message]:
        return self._backend.receive_one(deadline, peek)

    # Streams

    def put_stream(
        self, named_arrays: Any, bucket_bytes: int = 256 * MIB, *, timeout: float | None = None
    ) -> None:
        """Sends a series of named arrays, such as a model that is too large for a spare copy.

        However long the stream is, it takes the memory of two buckets and of the current array. The
        receiver reads it with `get_stream`. Streams travel beside the messages: `get` never meets
        one, and `qsize`, `capacity` and `backpressure` do not apply to them. Several senders take
        turns, each for a whole stream.

        The call returns once the last array is on its way. If the iterable raises, the call raises
        that error, and the receiver gets a `TransferError`.

        Args:
            named_arrays: A dict, or an iterable of `(name, array)`. A generator may reuse an array
                as soon as it is asked for the next.
            bucket_bytes: The size of each bucket. The call waits for the receiver when its bucket
                is full.
            timeout: The most seconds for each wait, or None for no limit.

        Raises:
            queue.Full: One wait took longer than `timeout`.
            TransferError: The receiver gave the stream up, or the queue was cleared. A broadcast
                goes on without the readers that leave.
            PeerLostError: The receiver was killed.
            ShutDown: The queue has been shut down.

        Example:
            ```python
            updates = fabric.queues.create_queue("cpu:0", "cpu:1")
            updates.put_stream({"weight": np.ones((256, 256)), "bias": np.zeros(256)})
            assert list(dict(updates.get_stream(timeout=60))) == ["weight", "bias"]
            ```
        """
        sender.put_stream(self._sending_stream(timeout), named_arrays, bucket_bytes)

    @on_callers_streams
    async def aput_stream(
        self, named_arrays: Any, bucket_bytes: int = 256 * MIB, *, timeout: float | None = None
    ) -> None:
        """This is the async version of `put_stream`, which also takes an async iterable.

        Cancelling it breaks the stream off, and the receiver gets a `TransferError`.
        """
        await sender.aput_stream(self._sending_stream(timeout), named_arrays, bucket_bytes)

    def get_stream(self, timeout: float | None = None) -> ArrayStream:
        """Returns an iterator over the `(name, array)` pairs of the next stream.

        The call itself does not wait. `ArrayStream` lists what the iteration can raise.

        Args:
            timeout: The most seconds for each wait of the iteration, or None for no limit.
        """
        return ArrayStream(self._backend, timeout)

    def aget_stream(self, timeout: float | None = None) -> ArrayStream:
        """This is the async version of `get_stream`. Use it with `async for`, and no `await`."""
        return ArrayStream(self._backend, timeout)

    def _sending_stream(self, timeout: Any) -> StreamChannels:
        return StreamChannels(*self._backend.stream_endpoints(), Role.SENDS, timeout)

    # The whole queue

    def qsize(self) -> int:
        """Returns the number of messages that are waiting.

        A broadcast's sending end counts those of its slowest reader.
        """
        return self._backend.qsize()

    def empty(self) -> bool:
        """Returns whether no message is waiting."""
        return self.qsize() == 0

    def full(self) -> bool:
        """Returns whether `capacity` or `max_bytes` is reached. A `"grow"` queue is never full."""
        return self._backend.full()

    def clear(self) -> int:
        """Drops the waiting messages and streams, and returns the number of those messages."""
        return self._backend.clear()

    def shutdown(self, immediate: bool = False) -> None:
        """Ends the queue for every process.

        From now on `put` raises `ShutDown`, and so does `get` once the queue is empty.

        Args:
            immediate: Whether to drop the messages that are waiting.
        """
        self._backend.shutdown(immediate)

    def cleanup(self) -> int:
        """Gives the queue's unused memory back to the system, and returns its size in bytes.

        Other processes release GPU memory in their next call, or in the one that they are waiting
        in.
        """
        return self._backend.cleanup()

    def statistics(self) -> QueueStatistics:
        """Returns the queue's counters, which cover all processes."""
        return self._backend.statistics()

    # This handle

    @property
    def closed(self) -> bool:
        """This is true once this handle has been closed."""
        return self._backend.closed

    def close(self) -> None:
        """Closes this handle, and leaves the queue open for all others.

        Waiting messages stay in the queue, and received arrays stay valid. The memory is freed when
        the last handle and the last array have gone. To end the queue for everybody, use
        `shutdown`.
        """
        self._backend.close()

    def _check_open(self) -> None:
        self._backend.check_open()

    def _deadline(self, timeout: Any) -> float:
        return self._backend.deadline(True, timeout)


_QUICKER_LOCALLY = "put", "get", "put_many", "get_many"
REPLACEABLE: list[object] = [vars(P2PMessageQueue)[name] for name in _QUICKER_LOCALLY]
"""The methods whose place a local backend's own can take."""


@functools.cache
def _documented_as(public: Callable[..., Any], function: Callable[..., Any]) -> Callable[..., Any]:
    """Gives `function` the signature and docstring of `public`, and adds no Python frame."""
    return functools.update_wrapper(functools.partial(function), public)


# What the layers above need of a queue, and users do not.


def backend_of(queue: P2PMessageQueue) -> Backend:
    return queue._backend


def handle_of(backend: Backend, kind: type[P2PMessageQueue] = P2PMessageQueue) -> P2PMessageQueue:
    queue = kind.__new__(kind)
    queue._attach(backend)
    return queue


def reopen(
    kind: type[P2PMessageQueue], file: ChannelFile, spec: Spec, reader: int | None
) -> P2PMessageQueue:
    """Unpickles a queue on its own host."""
    return handle_of(LocalQueue.reopen(file, spec, reader), kind)


def close_with_readers(queue: P2PMessageQueue) -> None:
    for handle in (queue, *queue._readers.values()):
        handle.close()
