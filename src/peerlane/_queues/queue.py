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
    """A queue in shared memory, for any number of threads and processes at each end.

    It comes from a `P2PMessageQueueFactory`, `peerlane.open_queue` or a pickle. `put` and `get`
    take `block` and `timeout`, and raise `queue.Full` and `queue.Empty`, as the standard ones do.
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
        return registry.device(self._backend.spec.source)

    @property
    def destination(self) -> Device:
        """The device on which arrays arrive. For a broadcast's sending end, the first reader's."""
        return registry.device(self._backend.spec.destinations[self._backend.reader or 0].device)

    @property
    def mode(self) -> QueueMode:
        return self._backend.mode

    @property
    def options(self) -> P2PMessageQueueOptions:
        return self._backend.spec.options

    @property
    def name(self) -> str | None:
        return self.options.name

    @property
    def capacity(self) -> int:
        return self._backend.capacity()

    def reader(self, number: int) -> "P2PMessageQueue[Message]":
        """The receiving end of a broadcast for the destination with this number."""
        number = self._backend.spec.reader(number)
        if not isinstance(self._backend, LocalQueue):  # kept here, it would hold up the sender
            return handle_of(self._backend.open_reader(number))
        if number not in self._readers or self._readers[number].closed:
            self._readers[number] = handle_of(self._backend.open_reader(number))
        return self._readers[number]

    # Sending

    def put(self, message: Message, block: bool = True, timeout: float | None = None) -> None:
        """Sends a copy of any picklable object. Raises `queue.Full` if no room comes in time."""
        if isinstance(backend := self._backend, LocalQueue):
            backend.put(message, block, timeout)
        else:
            waiting.block(backend.send_one(message, backend.deadline(block, timeout)))

    def put_nowait(self, message: Message) -> None:
        self.put(message, False)

    def put_many(
        self, messages: Iterable[Message], block: bool = True, timeout: float | None = None
    ) -> None:
        """Sends them in order. If it raises, the error's `sent` counts those that have gone."""
        waiting.block(self._backend.send_many(messages, self._backend.deadline(block, timeout)))

    @on_callers_streams
    async def aput(self, message: Message, timeout: float | None = None) -> None:
        await waiting.suspend(self._backend.send_one(message, self._deadline(timeout)))

    @on_callers_streams
    async def aput_many(self, messages: Iterable[Message], timeout: float | None = None) -> None:
        await waiting.suspend(self._backend.send_many(messages, self._deadline(timeout)))

    @contextlib.contextmanager
    def loan(
        self, shape: Any, dtype: Any = "uint8", meta: Any = None, *, timeout: float | None = None
    ) -> Iterator[P2PBuffer]:
        """A buffer in the queue's memory, which is sent, uncopied, unless the block raises.

        It arrives as a `P2PBuffer`, or as `(buffer, meta)`. `timeout` is for the sending. Between
        hosts it saves no copy.
        """
        loan = waiting.block(self._backend.lend(shape, dtype, self._deadline(timeout)))
        with loan.buffer:
            yield loan.buffer
            waiting.block(loan.send(meta, self._deadline(timeout)))

    @contextlib.asynccontextmanager
    async def aloan(
        self, shape: Any, dtype: Any = "uint8", meta: Any = None, *, timeout: float | None = None
    ) -> AsyncIterator[P2PBuffer]:
        loan = await waiting.suspend(self._backend.lend(shape, dtype, self._deadline(timeout)))
        with loan.buffer:
            yield loan.buffer
            await waiting.suspend(loan.send(meta, self._deadline(timeout)))

    # Receiving

    def get(self, block: bool = True, timeout: float | None = None) -> Message:
        """Takes the next message. Raises `queue.Empty` if none comes in time."""
        if isinstance(backend := self._backend, LocalQueue):
            return backend.get(block, timeout)  # type: ignore[no-any-return]
        return waiting.block(self._receive(backend.deadline(block, timeout), peek=False))

    def get_nowait(self) -> Message:
        return self.get(False)

    def get_many(self, max_count: int, timeout: float | None = None) -> Any:
        """Waits for one message, and gives up to `max_count`: a list, or an array of records."""
        most = at_least(1, "max_count", max_count)
        return waiting.block(self._backend.receive_many(most, self._deadline(timeout)))

    def peek(self, block: bool = True, timeout: float | None = None) -> Message:
        """A copy of the next message, which stays in the queue."""
        return waiting.block(self._receive(self._backend.deadline(block, timeout), peek=True))

    async def aget(self, timeout: float | None = None) -> Message:
        """Like `get`. Cancelling it loses no message."""
        return await waiting.suspend(self._receive(self._deadline(timeout), peek=False))

    async def aget_many(self, max_count: int, timeout: float | None = None) -> Any:
        most = at_least(1, "max_count", max_count)
        return await waiting.suspend(self._backend.receive_many(most, self._deadline(timeout)))

    async def apeek(self, timeout: float | None = None) -> Message:
        return await waiting.suspend(self._receive(self._deadline(timeout), peek=True))

    def __iter__(self) -> Iterator[Message]:
        """Ends when the queue has been shut down and is drained."""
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
        """Sends a dict, or an iterable of `(name, array)`, of any size through two buckets.

        Each array has been read when the next is asked for. `timeout` is for each wait for room.
        """
        sender.put_stream(self._sending_stream(timeout), named_arrays, bucket_bytes)

    @on_callers_streams
    async def aput_stream(
        self, named_arrays: Any, bucket_bytes: int = 256 * MIB, *, timeout: float | None = None
    ) -> None:
        """Does what `put_stream` does, and takes an asynchronous iterable too."""
        await sender.aput_stream(self._sending_stream(timeout), named_arrays, bucket_bytes)

    def get_stream(self, timeout: float | None = None) -> ArrayStream:
        """Iterates over the next stream. One that breaks off raises; it never just ends.

        `timeout` is for each wait, and raises `queue.Empty`.
        """
        return ArrayStream(self._backend, timeout)

    def aget_stream(self, timeout: float | None = None) -> ArrayStream:
        """Does what `get_stream` does, for `async for`."""
        return ArrayStream(self._backend, timeout)

    def _sending_stream(self, timeout: Any) -> StreamChannels:
        return StreamChannels(*self._backend.stream_endpoints(), Role.SENDS, timeout)

    # The whole queue

    def qsize(self) -> int:
        return self._backend.qsize()

    def empty(self) -> bool:
        return self.qsize() == 0

    def full(self) -> bool:
        """Whether one of its bounds has been reached. A queue that grows is never full."""
        return self._backend.full()

    def clear(self) -> int:
        """Drops the waiting messages and streams, and returns the number of messages."""
        return self._backend.clear()

    def shutdown(self, immediate: bool = False) -> None:
        """Ends the queue for every process. `put` raises `ShutDown`, and `get` once it is drained.

        With `immediate`, the waiting messages are dropped.
        """
        self._backend.shutdown(immediate)

    def cleanup(self) -> int:
        """Gives its unused memory back to the system, and returns the size of that.

        Other processes let go of GPU memory in the next call that they make, or are waiting in.
        """
        return self._backend.cleanup()

    def statistics(self) -> QueueStatistics:
        return self._backend.statistics()

    # This handle

    @property
    def closed(self) -> bool:
        return self._backend.closed

    def close(self) -> None:
        """Detaches this handle alone. Messages stay in the queue, and received arrays valid."""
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
    return handle_of(LocalQueue(Endpoint.reopen(file, spec, reader)), kind)


def close_with_readers(queue: P2PMessageQueue) -> None:
    for handle in (queue, *queue._readers.values()):
        handle.close()
