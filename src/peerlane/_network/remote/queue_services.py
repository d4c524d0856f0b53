"""The services by which a queue's owner, the process that pickled it, acts for other hosts."""

import asyncio
import contextlib
import functools
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from peerlane._arguments import MIB
from peerlane._arrays.buffer import P2PBuffer, view_of
from peerlane._buffers.context import Context
from peerlane._channels.endpoint import Endpoint
from peerlane._channels.file import ChannelFile
from peerlane._channels.options import Spec
from peerlane._channels.packing import RECORD
from peerlane._errors import ClosedError, PeerLostError, ShutDown, StaleHandleError
from peerlane._native import Role
from peerlane._network.agent import Region, Registration
from peerlane._network.remote import wire
from peerlane._network.remote.wire import Contents, WireMessage, bytes_view
from peerlane._network.server import ReferenceState
from peerlane._queues.local import LocalQueue
from peerlane._runtime.waiting import deadline_of, in_a_thread, suspend
from peerlane._sharing import offers

_LARGE = 32 * MIB


@dataclass
class _Delivery:
    """Messages that have left the queue, and are kept until the other host has them."""

    number: int
    messages: list[WireMessage]


# Those that a session's end has interrupted, by their handle, which may connect again.
_stranded: "weakref.WeakKeyDictionary[ChannelFile, dict[bytes, _Delivery]]"
_stranded = weakref.WeakKeyDictionary()


class _Proxy:
    def __init__(
        self, file: ChannelFile, spec: Spec, reader: int | None, token: bytes, context: Context
    ) -> None:
        self._file, self._token = file, token
        self._reopen = functools.partial(Endpoint.reopen, file, spec, reader, context)
        self._queue = LocalQueue(self._reopen())
        self._roles: set[Role] = set() if reader is None else {Role.RECEIVES}
        self._knows_of_shutdown = False
        self.taking = asyncio.Lock()
        self.delivery = _stranded.get(file, {}).pop(token, None)

    @contextlib.contextmanager
    def acting(self, role: Role | None = None) -> Iterator[LocalQueue]:
        if self._queue.closed:
            self._queue = LocalQueue(self._reopen())
        self._roles |= {role} if role else set()
        try:
            yield self._queue
        except ClosedError:
            raise PeerLostError("this reader was given up for silent; call again") from None
        except ShutDown:
            self._knows_of_shutdown = True
            raise

    def report_death(self, pid: int) -> None:
        if self._queue.closed:
            return
        for role in self._roles or Role:
            self._queue.endpoint.count_remote_death(role, pid)
        if self._queue.reader is not None:
            self._queue.close()  # so that it holds up no broadcast

    def is_draining(self) -> bool:
        """Whether a receiver is still coming for what this process has left."""
        queue, only_sends = self._queue, self._roles == {Role.SENDS}
        if only_sends or queue.closed:
            return False
        has_news = queue.endpoint.is_shut_down() and not self._knows_of_shutdown
        return bool(self.delivery or queue.qsize() or has_news)

    def close(self, state: ReferenceState) -> None:
        if self.delivery and state.server_session.is_missed:
            # Copies, since block references would keep the file.
            for _, parts in self.delivery.messages:
                parts[:] = [view_of(P2PBuffer(part).numpy().copy()) for part in parts]
            _stranded.setdefault(self._file, {})[self._token] = self.delivery
        self._queue.close()


async def attach(
    state: ReferenceState, key: str, spec: Spec, reader: int | None, token: bytes
) -> None:
    if not isinstance(file := offers.own(key), ChannelFile):
        raise StaleHandleError(
            "the handle of a queue is stale: the process that made it has closed the queue; keep "
            "it until the other host has opened the handle"
        )
    state.thing = proxy = _Proxy(file, spec, reader, token, state.context)
    state.on_silence = functools.partial(proxy.report_death, state.server_session.pid)
    state.is_busy = lambda: state.is_in_use and proxy.is_draining()
    state.cleanup.callback(proxy.close, state)


async def lend_scratch(state: ReferenceState, size: int) -> Region:
    """Memory for the bulk of messages. Other calls name it by its remote reference."""
    allocate = functools.partial(state.node.staging_pool.allocate, size, pooled=False)
    state.thing = view_of(await in_a_thread(allocate))  # this thread has others to serve
    return state.lend(Registration(state.node.agent, state.thing))


async def put(
    state: ReferenceState, contents: Contents, scratch: int, seconds: float | None
) -> None:
    bulk = wire.bulk_in(state.other(scratch).thing, contents) if scratch else []
    messages = wire.decode(contents, bulk)
    with state.thing.acting(Role.SENDS) as queue:
        deadline = deadline_of(True, seconds)
        codec = queue.endpoint.join(Role.SENDS, deadline).codec
        for sent, (kind, (payload, *arrays)) in enumerate(messages):
            data = bytes(P2PBuffer(payload))
            try:
                if kind == RECORD:
                    records = np.frombuffer(data, queue.spec.options.dtype)
                    await suspend(queue.send_many(records, deadline))
                    continue
                load = functools.partial(codec.load, (kind, data, arrays), deadline)
                # Backing a large message's memory takes long, and this thread has others to serve.
                is_large = len(data) + sum(array.nbytes for array in arrays) >= _LARGE
                outgoing = await in_a_thread(load) if is_large else load()
                await suspend(queue.endpoint.send(outgoing))
            except Exception as error:
                vars(error).setdefault("sent", sent)
                raise


async def take(
    state: ReferenceState, most: int, most_bytes: int, received: int, seconds: float | None
) -> tuple[int, Contents]:
    """Gives the delivery's number, or 0 for a mere look, which `most=0` asks for."""
    proxy: _Proxy = state.thing
    async with proxy.taking:  # a call may come before the cancellation of the last
        await acknowledge(state, received)
        with proxy.acting(Role.RECEIVES) as queue:
            if proxy.delivery is None or not proxy.delivery.number:
                messages = await _take(queue, most, most_bytes, seconds)
                proxy.delivery = _Delivery(received + 1 if most else 0, messages)
        return proxy.delivery.number, wire.encode(proxy.delivery.messages)[0]


async def unload(state: ReferenceState, scratch: int) -> None:
    """Copies the bulk of the delivery to where the other host can read it."""
    _, bulk = wire.encode(state.thing.delivery.messages)
    bulk_places = wire.bulk_places(bulk, state.other(scratch).thing)
    await state.context.scheduler.schedule_many(map(P2PBuffer, bulk), bulk_places)


async def acknowledge(state: ReferenceState, received: int) -> None:
    if state.thing.delivery and state.thing.delivery.number <= received:
        state.thing.delivery = None


async def ask(state: ReferenceState, name: str, *arguments: Any) -> Any:
    """Calls one of the methods that concern the whole queue."""
    with state.thing.acting() as queue:
        return getattr(queue, name)(*arguments)


async def _take(
    queue: LocalQueue, most: int, most_bytes: int, seconds: float | None
) -> list[WireMessage]:
    deadline = deadline_of(True, seconds)
    if queue.spec.options.dtype is not None:
        taking = queue.receive_many(most, deadline) if most else queue.receive_one(deadline, True)
        return [WireMessage(RECORD, [bytes_view((await suspend(taking)).tobytes())])]
    messages = await suspend(queue.receive_packed(most, most_bytes, deadline))
    return [WireMessage(kind, [bytes_view(body), *arrays]) for kind, body, arrays in messages]
