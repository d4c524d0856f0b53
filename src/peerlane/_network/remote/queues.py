"""`RemoteQueue`: a handle of a queue that lies on another host."""

import collections
import contextlib
import functools
import math
import os
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from queue import Empty, Full
from typing import Any, NoReturn, Self

import numpy as np

from peerlane._arguments import MIB, at_least
from peerlane._arrays import views
from peerlane._arrays.buffer import P2PBuffer, view_of
from peerlane._arrays.dtypes import DType
from peerlane._buffers.factory import P2PBufferFactory
from peerlane._channels import file, packing
from peerlane._channels.endpoint import Handle, reopen
from peerlane._channels.options import P2PMessageQueueOptions, QueueMode, Spec
from peerlane._devices import registry
from peerlane._devices.callers import on_callers_streams
from peerlane._devices.device import Device
from peerlane._errors import ShutDown, TransferError
from peerlane._native import View
from peerlane._network.client import Claim
from peerlane._network.connection import Line
from peerlane._network.remote import queue_services as home
from peerlane._network.remote import wire
from peerlane._network.remote.wire import Manifest, Pieces, bytes_view
from peerlane._queues import records
from peerlane._queues.queue import QueueStatistics
from peerlane._runtime import waiting
from peerlane._runtime.waiting import Steps, Turns, deadline_of, seconds_until
from peerlane._sharing import hosts
from peerlane._sharing.offers import Ticket
from peerlane._transfer.transfer import until_begun, until_copied

_SMALLEST_SCRATCH, _LARGEST_KEPT_SCRATCH = MIB, 256 * MIB


def reopen_anywhere(kind: type[Handle], ticket: Ticket, spec: Spec, reader: int | None) -> Any:
    """Unpickles a queue whose process had its network on."""
    if not ticket.is_remote:
        return reopen(kind, file.redeem(ticket), spec, reader)
    queue = RemoteQueue(kind, ticket, spec, reader)
    if hosts.network:  # Ray unpickles an actor's arguments before it can turn that on
        waiting.block(queue._line.claim())
    return queue


@dataclass
class _Scratch:
    claim: Claim
    view: View


class RemoteQueue:
    """Has the calls of a `P2PMessageQueue`, but for streams. Each is a round trip to its home."""

    mode = QueueMode.RDMA

    def __init__(self, kind: type[Handle], ticket: Ticket, spec: Spec, reader: int | None) -> None:
        self._kind, self._ticket, self._spec, self._number = kind, ticket, spec, reader
        token = functools.cache(lambda _: os.urandom(12))  # one for each process
        self._line = Line(
            ticket, "a queue", home.attach, lambda: (spec, reader, token(os.getpid()))
        )
        self._scratches: list[_Scratch] = []
        self._getting = Turns()
        self._arrived: collections.deque[Pieces] = collections.deque()
        self._received, self._is_drained = 0, False

    def __reduce__(self) -> tuple[object, ...]:
        self._line.check_open()
        return reopen_anywhere, (self._kind, self._ticket, self._spec, self._number)

    def __repr__(self) -> str:
        place = self._ticket.address.name if self._ticket.address else "another host"
        named = f" {self.name!r}" if self.name else ""
        return f"<RemoteQueue{named} at {place}{', closed' * self._line.closed}>"

    @property
    def source(self) -> Device:
        return registry.device(self._spec.source)

    @property
    def destination(self) -> Device:
        return registry.device(self._spec.destinations[self._number or 0].device)

    @property
    def options(self) -> P2PMessageQueueOptions:
        return self._spec.options

    @property
    def name(self) -> str | None:
        return self._spec.options.name

    @property
    def closed(self) -> bool:
        return self._line.closed

    def reader(self, number: int) -> "RemoteQueue":
        self._line.check_open()
        reader = RemoteQueue(self._kind, self._ticket, self._spec, self._spec.reader(number))
        waiting.block(reader._line.claim())
        return reader

    # Sending

    def put(self, message: Any, block: bool = True, timeout: float | None = None) -> None:
        waiting.block(self._put(self._pack(message), deadline_of(block, timeout)))

    def put_nowait(self, message: Any) -> None:
        self.put(message, False)

    def put_many(self, messages: Any, block: bool = True, timeout: float | None = None) -> None:
        waiting.block(self._put_many(messages, deadline_of(block, timeout)))

    @on_callers_streams
    async def aput(self, message: Any, timeout: float | None = None) -> None:
        await waiting.suspend(self._put(self._pack(message), deadline_of(True, timeout)))

    @on_callers_streams
    async def aput_many(self, messages: Any, timeout: float | None = None) -> None:
        await waiting.suspend(self._put_many(messages, deadline_of(True, timeout)))

    @contextlib.contextmanager
    def loan(
        self, shape: Any, dtype: Any = "uint8", meta: Any = None, *, timeout: float | None = None
    ) -> Iterator[P2PBuffer]:
        """Between hosts it saves no copy."""
        with waiting.block(self._buffers()).create_empty(self.source, shape, dtype) as buffer:
            yield buffer
            self.put(buffer if meta is None else (buffer, meta), True, timeout)

    @contextlib.asynccontextmanager
    async def aloan(
        self, shape: Any, dtype: Any = "uint8", meta: Any = None, *, timeout: float | None = None
    ) -> AsyncIterator[P2PBuffer]:
        with (await waiting.suspend(self._buffers())).create_empty(
            self.source, shape, dtype
        ) as buffer:
            yield buffer
            await self.aput(buffer if meta is None else (buffer, meta), timeout)

    # Receiving

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        return waiting.block(self._get(1, deadline_of(block, timeout)))[0]

    def get_nowait(self) -> Any:
        return self.get(False)

    def get_many(self, max_count: int, timeout: float | None = None) -> Any:
        return waiting.block(
            self._get(at_least(1, "max_count", max_count), deadline_of(True, timeout))
        )

    def peek(self, block: bool = True, timeout: float | None = None) -> Any:
        return waiting.block(self._get(0, deadline_of(block, timeout)))[0]

    async def aget(self, timeout: float | None = None) -> Any:
        return (await waiting.suspend(self._get(1, deadline_of(True, timeout))))[0]

    async def aget_many(self, max_count: int, timeout: float | None = None) -> Any:
        most = at_least(1, "max_count", max_count)
        return await waiting.suspend(self._get(most, deadline_of(True, timeout)))

    async def apeek(self, timeout: float | None = None) -> Any:
        return (await waiting.suspend(self._get(0, deadline_of(True, timeout))))[0]

    def __iter__(self) -> Iterator[Any]:
        with contextlib.suppress(ShutDown):
            while True:
                yield self.get()

    async def __aiter__(self) -> AsyncIterator[Any]:
        with contextlib.suppress(ShutDown):
            while True:
                yield await self.aget()

    def put_stream(self, *arguments: Any, **options: Any) -> NoReturn:
        raise TypeError("streams do not cross hosts; publish() the arrays, or put() each")

    aput_stream = get_stream = aget_stream = put_stream

    # The whole queue

    @property
    def capacity(self) -> int:
        return int(self._ask("capacity"))

    def qsize(self) -> int:
        return int(self._ask("qsize")) + len(self._arrived)

    def empty(self) -> bool:
        return self.qsize() == 0

    def full(self) -> bool:
        return bool(self._ask("full"))

    def clear(self) -> int:
        return int(self._ask("clear"))

    def shutdown(self, immediate: bool = False) -> None:
        self._ask("shutdown", immediate)

    def cleanup(self) -> int:
        self._scratches.clear()
        return int(self._ask("cleanup"))

    def statistics(self) -> QueueStatistics:
        return self._ask("statistics")  # type: ignore[no-any-return]

    def close(self) -> None:
        self._line.close()
        self._scratches.clear()

    async def aclose(self) -> None:
        self.close()

    def __enter__(self) -> Self:
        self._line.check_open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *exception: object) -> None:
        self.close()

    # Calls

    def _ask(self, *question: Any) -> Any:
        return waiting.block(
            self._line.call(waiting.block(self._line.claim()), home.ask, *question)
        )

    def _buffers(self) -> Steps[P2PBufferFactory]:
        return (yield from self._line.claim()).peer.node.buffers

    def _scratch(self, claim: Claim, size: int) -> Steps[_Scratch]:
        """`_keep` it only after a success, since the network may still reach it after a failure."""
        while self._scratches:
            with contextlib.suppress(IndexError):  # another thread has been quicker
                kept = self._scratches.pop()
                if kept.claim.peer is claim.peer and kept.view.nbytes >= size:
                    return kept
        if size <= _LARGEST_KEPT_SCRATCH:
            size = max(_SMALLEST_SCRATCH, 1 << (size - 1).bit_length())
        own = Claim(claim.peer)
        view = own.view((yield from self._line.call(own, home.lend_scratch, size)), "cpu:0")
        if view.nbytes < size:
            raise TransferError(f"{claim.peer.name} has lent less memory than was asked for")
        return _Scratch(own, view)

    def _keep(self, scratch: _Scratch) -> None:
        if scratch.view.nbytes <= _LARGEST_KEPT_SCRATCH and not self._line.closed:
            self._scratches.append(scratch)

    def _pack(self, message: Any) -> list[Pieces]:
        if (dtype := self.options.dtype) is not None:
            return [
                Pieces(packing.RECORD, [bytes_view(records.to_bytes(message, dtype, batch=False))])
            ]
        kind, payload, arrays = packing.pack(message, False)
        return [Pieces(kind, [bytes_view(payload), *arrays])]

    def _put_many(self, messages: Any, deadline: float) -> Steps[None]:
        sent = 0
        try:
            if (dtype := self.options.dtype) is not None:
                batch = bytes_view(records.to_bytes(messages, dtype, batch=True))
                yield from self._put([Pieces(packing.RECORD, [batch])], deadline)
            elif isinstance(messages, list | tuple):
                yield from self._put([self._pack(each)[0] for each in messages], deadline)
            else:  # a generator may reuse its arrays
                for message in messages:
                    yield from self._put(self._pack(message), deadline)
                    sent += 1
        except BaseException as error:
            vars(error)["sent"] = sent + vars(error).get("sent", 0)
            raise

    def _put(self, messages: list[Pieces], deadline: float) -> Steps[None]:
        claim = yield from self._line.claim(deadline)
        manifest, bulk = wire.stow(messages)
        if not bulk:
            yield from self._line.call(
                claim, home.put, manifest, 0, seconds_until(deadline), deadline=deadline
            )
            return
        scratch = yield from self._scratch(claim, wire.bulk_size(manifest))
        scheduler = claim.peer.node.buffers._scheduler
        upload = scheduler.schedule_many(map(P2PBuffer, bulk), wire.berths(bulk, scratch.view))
        try:
            yield from until_begun(upload, deadline=deadline)
        except TimeoutError as error:
            raise Full(f"nothing was sent: {error}") from None
        yield from until_copied(upload)
        yield from self._line.call(
            claim, home.put, manifest, scratch.claim.number, seconds_until(deadline)
        )
        self._keep(scratch)

    def _get(self, most: int, deadline: float) -> Steps[Any]:
        """A list, or an array of records. With `most=0`, of the next one, which stays."""
        self._line.check_open()
        device = self.destination  # a GPU that this process lacks must not cost it a message
        try:
            return (yield from self._getting.take(self._open(most, device, deadline), deadline))
        except TimeoutError:
            raise Empty("no message came in time, while another thread was waiting") from None

    def _open(self, most: int, device: Device, deadline: float) -> Steps[Any]:
        arrived = self._arrived or (yield from self._fetch(most, deadline))
        if (dtype := self.options.dtype) is not None:
            batch = np.frombuffer(P2PBuffer(arrived[0].views[0]).numpy(), dtype)
            if most:
                arrived.popleft()
                if len(batch) > most:
                    arrived.appendleft(Pieces(packing.RECORD, [bytes_view(batch[most:].tobytes())]))
            return batch[: most or 1].copy()
        opened: list[Any] = []
        buffers = None if device.capabilities.host_accessible else (yield from self._buffers())
        while arrived and len(opened) < (most or 1):
            kind, (payload, *arrays) = arrived[0]
            landings = [_Landing(array, device, buffers, not most) for array in arrays]
            try:
                opened.append(packing.unpack(kind, P2PBuffer(payload).numpy().data, landings))
            except Exception:
                if opened:  # the next call meets it again
                    break
                if most:
                    arrived.popleft()
                raise
            if most:
                arrived.popleft()
        return opened

    def _fetch(self, most: int, deadline: float) -> Steps[collections.deque[Pieces]]:
        if self._is_drained:
            raise ShutDown("the queue has been shut down")
        claim = yield from self._line.claim(deadline)
        request = home.take, most, self._received, seconds_until(deadline)
        try:
            number, manifest = yield from self._line.call(claim, *request, deadline=deadline)
        except ShutDown:
            self._is_drained = True
            raise
        messages = wire.unstow(manifest, (yield from self._fetch_bulk(claim, manifest)))
        if number:
            self._arrived, self._received = collections.deque(messages), number
        claim.call(home.acknowledge, self._received)
        return self._arrived if number else collections.deque(messages)

    def _fetch_bulk(self, claim: Claim, manifest: Manifest) -> Steps[View | None]:
        if not (size := wire.bulk_size(manifest)):
            return None
        buffers = claim.peer.node.buffers
        memory, scratch = buffers.create_empty("cpu", size), (yield from self._scratch(claim, size))
        yield from self._line.call(claim, home.unload, scratch.claim.number)
        yield from until_copied(
            buffers._scheduler.schedule(P2PBuffer(scratch.view), memory, 0, 0, size)
        )
        self._keep(scratch)
        return view_of(memory)


@dataclass
class _Landing:
    memory: View
    device: Device
    buffers: P2PBufferFactory | None
    """For a GPU."""
    is_peeked: bool

    @property
    def private_ndarrays(self) -> bool:
        return self.is_peeked and not self.buffers

    def array(self, dtype: DType, shape: tuple[int, ...], *, must_write: bool = False) -> Any:
        if math.prod(shape) * dtype.itemsize > self.memory.nbytes:
            raise TransferError("a message from another host is damaged: an array lacks bytes")
        buffer = P2PBuffer(views.dense(self.memory, dtype, shape))
        return self.buffers.create(buffer, self.device) if self.buffers else buffer.numpy()
