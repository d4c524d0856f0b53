"""`RemoteQueue`: the client of a queue that lies on another host."""

import collections
import contextlib
import functools
import itertools
import os
from collections.abc import Callable
from dataclasses import dataclass
from queue import Empty, Full
from typing import Any, NoReturn

from peerlane._arguments import MIB
from peerlane._arrays.buffer import P2PBuffer, view_of
from peerlane._arrays.forms import ArrayBuilder
from peerlane._buffers.factory import P2PBufferFactory
from peerlane._channels import file, packing
from peerlane._channels.options import QueueMode, Spec
from peerlane._devices import registry
from peerlane._devices.callers import aside
from peerlane._devices.device import Device
from peerlane._errors import ShutDown, TransferError
from peerlane._native import View
from peerlane._network.client import RemoteRef
from peerlane._network.connection import Connection
from peerlane._network.remote import queue_services as owner
from peerlane._network.remote import wire
from peerlane._network.remote.wire import Contents, WireMessage, bytes_view
from peerlane._queues import records
from peerlane._queues.backend import NO_LOANS, Forwarding, Loan
from peerlane._queues.queue import handle_of, reopen
from peerlane._runtime import waiting
from peerlane._runtime.waiting import Steps, Turns, seconds_until
from peerlane._sharing import hosts
from peerlane._sharing.offers import Ticket
from peerlane._transfer.transfer import until_begun, until_copied

_SMALLEST_SCRATCH, _LARGEST_KEPT_SCRATCH = MIB, 256 * MIB


def reopen_anywhere(kind: Any, ticket: Ticket, spec: Spec, reader: int | None) -> Any:
    """Unpickles a queue whose process had its network on."""
    if not ticket.is_remote:
        return reopen(kind, file.redeem(ticket), spec, reader)
    backend = RemoteQueue(ticket, spec, reader)
    if hosts.network:  # Ray unpickles an actor's arguments before it can turn that on
        backend.connect()
    return handle_of(backend, kind)


def _aside_if_large(size: int, function: Callable[..., Any], *arguments: object) -> Steps[Any]:
    """Makes a call that works on `size` bytes, in another thread if that would hold up a loop."""
    if size < packing.SLOW_FROM:
        return function(*arguments)
    return (yield from aside(function, *arguments))


@dataclass
class _Scratch:
    remote_ref: RemoteRef
    view: View


class RemoteQueue(Forwarding):
    """The backend of a queue on another host. Each call is a round trip to the queue's owner."""

    mode = QueueMode.RDMA

    def __init__(self, ticket: Ticket, spec: Spec, reader: int | None) -> None:
        self._ticket, self.spec, self.reader, self.deadline = ticket, spec, reader, spec.deadline
        self.identity = ticket.key, spec.index
        token = functools.cache(lambda _: os.urandom(12))  # one for each process
        self._connection = Connection(
            ticket, "a queue", owner.attach, lambda: (spec, reader, token(os.getpid()))
        )
        self._scratches: list[_Scratch] = []
        self._getting = Turns()
        self._arrived: collections.deque[WireMessage] = collections.deque()
        self._received, self._is_drained = 0, False

    @property
    def closed(self) -> bool:
        return self._connection.closed

    def describe(self) -> str:
        named = f" {self.spec.options.name!r}" if self.spec.options.name else ""
        return f"{named} at {self._ticket.address.name if self._ticket.address else 'another host'}"

    def reduce(self, kind: type) -> tuple[object, ...]:
        self.check_open()
        return reopen_anywhere, (kind, self._ticket, self.spec, self.reader)

    def check_open(self) -> None:
        self._connection.check_open()

    def connect(self) -> RemoteRef:
        return waiting.block(self._connection.remote_ref())

    def open_reader(self, number: int) -> "RemoteQueue":
        self.check_open()
        reader = RemoteQueue(self._ticket, self.spec, number)
        reader.connect()
        return reader

    def stream_endpoints(self) -> NoReturn:
        raise TypeError("streams do not cross hosts; publish() the arrays, or put() each")

    def ask(self, name: str, *arguments: Any) -> Any:
        return waiting.block(self._connection.call(self.connect(), owner.ask, name, *arguments))

    def qsize(self) -> int:
        return super().qsize() + len(self._arrived)

    def cleanup(self) -> int:
        self._scratches.clear()
        return super().cleanup()

    def close(self) -> None:
        self._connection.close()
        self._scratches.clear()

    def send_one(self, message: Any, deadline: float) -> Steps[None]:
        return self._put(self._pack(message), deadline)

    def lend(self, shape: Any, dtype: Any, deadline: float) -> Steps[Loan]:
        def send(meta: Any, deadline: float) -> Steps[None]:
            return self.send_one(buffer if meta is None else (buffer, meta), deadline)

        if self.spec.options.dtype is not None:
            raise TypeError(NO_LOANS)
        create = (yield from self._buffers()).create_empty
        buffer = yield from aside(create, self.spec.source, shape, dtype)
        return Loan(buffer, send)

    def receive_one(self, deadline: float, peek: bool) -> Steps[Any]:
        return (yield from self.receive_many(0 if peek else 1, deadline))[0]

    def _buffers(self) -> Steps[P2PBufferFactory]:
        return (yield from self._connection.remote_ref()).peer.node.context.buffers

    def _scratch(self, remote_ref: RemoteRef, size: int) -> Steps[_Scratch]:
        """Gets memory at the owner. `_keep` it only after a success, when no write is due."""
        while self._scratches:
            with contextlib.suppress(IndexError):  # another thread has been quicker
                kept = self._scratches.pop()
                if kept.remote_ref.peer is remote_ref.peer and kept.view.nbytes >= size:
                    return kept
        if size <= _LARGEST_KEPT_SCRATCH:
            size = max(_SMALLEST_SCRATCH, 1 << (size - 1).bit_length())
        own = RemoteRef(remote_ref.peer)
        view = own.view((yield from self._connection.call(own, owner.lend_scratch, size)), "cpu:0")
        if view.nbytes < size:
            raise TransferError(f"{remote_ref.peer.name} has lent less memory than was asked for")
        return _Scratch(own, view)

    def _keep(self, scratch: _Scratch) -> None:
        if scratch.view.nbytes <= _LARGEST_KEPT_SCRATCH and not self._connection.closed:
            self._scratches.append(scratch)

    def _pack(self, message: Any) -> list[WireMessage]:
        if (dtype := self.spec.options.dtype) is not None:
            return [
                WireMessage(
                    packing.RECORD, [bytes_view(records.to_bytes(message, dtype, batch=False))]
                )
            ]
        kind, payload, arrays = packing.pack(
            message, self.spec.like_multiprocessing, for_another_host=True
        )
        return [WireMessage(kind, [bytes_view(payload), *arrays])]

    def send_many(self, messages: Any, deadline: float) -> Steps[None]:
        sent = 0
        try:
            if (dtype := self.spec.options.dtype) is not None:
                batch = bytes_view(records.to_bytes(messages, dtype, batch=True))
                yield from self._put([WireMessage(packing.RECORD, [batch])], deadline)
            elif isinstance(messages, list | tuple):
                yield from self._put([self._pack(each)[0] for each in messages], deadline)
            else:  # a generator may reuse its arrays
                for message in messages:
                    yield from self._put(self._pack(message), deadline)
                    sent += 1
        except BaseException as error:
            vars(error)["sent"] = sent + vars(error).get("sent", 0)
            raise

    def _put(self, messages: list[WireMessage], deadline: float) -> Steps[None]:
        remote_ref = yield from self._connection.remote_ref(deadline)
        contents, bulk = wire.encode(messages)
        if not bulk:
            yield from self._connection.call(
                remote_ref, owner.put, contents, 0, seconds_until(deadline), deadline=deadline
            )
            return
        scratch = yield from self._scratch(remote_ref, wire.bulk_size(contents))
        scheduler = remote_ref.peer.node.context.scheduler
        upload = scheduler.schedule_many(map(P2PBuffer, bulk), wire.bulk_places(bulk, scratch.view))
        try:
            yield from until_begun(upload, deadline=deadline)
        except TimeoutError as error:
            raise Full(f"nothing was sent: {error}") from None
        yield from until_copied(upload)
        yield from self._connection.call(
            remote_ref, owner.put, contents, scratch.remote_ref.number, seconds_until(deadline)
        )
        self._keep(scratch)

    def receive_many(self, most: int, deadline: float) -> Steps[Any]:
        """Returns a list, or an array of records. With `most=0`, the one message stays."""
        self._connection.check_open()
        # First, since a GPU that this process lacks must not cost it a message.
        device = registry.device(self.spec.destinations[self.reader or 0].device)
        try:
            return (yield from self._getting.take(self._open(most, device, deadline), deadline))
        except TimeoutError:
            raise Empty("no message came in time, while another thread was waiting") from None

    def _open(self, most: int, device: Device, deadline: float) -> Steps[Any]:
        arrived = self._arrived or (yield from self._fetch(most, deadline))
        if (dtype := self.spec.options.dtype) is not None:
            batch = records.from_bytes(P2PBuffer(arrived[0].views[0]).numpy(), dtype)
            if most:
                arrived.popleft()
                if len(batch) > most:
                    arrived.appendleft(
                        WireMessage(packing.RECORD, [bytes_view(batch[most:].tobytes())])
                    )
            return batch[: most or 1].copy()
        opened: list[Any] = []
        upload = None
        if not device.capabilities.host_accessible:
            create = (yield from self._buffers()).create
            upload = lambda buffer: create(buffer, device)  # noqa: E731
        for kind, (payload, *arrays) in list(itertools.islice(arrived, most or 1)):
            builders = [
                ArrayBuilder(P2PBuffer(array).numpy(), device, upload, copies=not most)
                for array in arrays
            ]
            unpack = packing.unpack, kind, P2PBuffer(payload).numpy().data, builders
            copied = arrays if upload or not most else []
            size = sum(each.nbytes for each in [payload, *copied])
            try:
                opened.append((yield from _aside_if_large(size, *unpack)))
            except Exception as error:
                if opened:  # the next call meets it again
                    break
                if most and not isinstance(error, MemoryError):
                    arrived.popleft()
                raise
        for _ in opened if most else ():  # only now, so that Ctrl-C has cost none
            arrived.popleft()
        return opened

    def _fetch(self, most: int, deadline: float) -> Steps[collections.deque[WireMessage]]:
        if self._is_drained:
            raise ShutDown("the queue has been shut down")
        remote_ref = yield from self._connection.remote_ref(deadline)
        # A batch has to leave room within the fabric's limit.
        most_bytes = remote_ref.peer.node.context.buffers.pool("cpu").limit // 4
        request = owner.take, most, most_bytes, self._received, seconds_until(deadline)
        try:
            number, contents = yield from self._connection.call(
                remote_ref, *request, deadline=deadline
            )
        except ShutDown:
            self._is_drained = True
            raise
        messages = wire.decode(contents, (yield from self._fetch_bulk(remote_ref, contents)))
        if number:
            self._arrived, self._received = collections.deque(messages), number
        remote_ref.call(owner.acknowledge, self._received)
        return self._arrived if number else collections.deque(messages)

    def _fetch_bulk(self, remote_ref: RemoteRef, contents: Contents) -> Steps[list[View]]:
        """Gives each part memory of its own, so that an array that is kept holds no other."""
        if not (size := wire.bulk_size(contents)):
            return []
        buffers, scheduler = remote_ref.peer.node.context
        allocations = map(functools.partial(buffers.create_empty, "cpu"), wire.bulk_sizes(contents))
        parts = yield from _aside_if_large(size, list, allocations)
        scratch = yield from self._scratch(remote_ref, size)
        yield from self._connection.call(remote_ref, owner.unload, scratch.remote_ref.number)
        sources = map(P2PBuffer, wire.bulk_in(scratch.view, contents))
        yield from until_copied(scheduler.schedule_many(sources, parts))
        self._keep(scratch)
        return list(map(view_of, parts))
