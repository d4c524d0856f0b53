"""The client's side of RPC: its session with another host's process, and its remote references."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import math
import os
import time
import weakref
from concurrent.futures import Future, InvalidStateError
from typing import TYPE_CHECKING, Any, NamedTuple

from peerlane._errors import PeerLostError
from peerlane._native import View
from peerlane._network.agent import Region, Silence
from peerlane._network.memory import RemoteMemory
from peerlane._network.messages import Kind, Message
from peerlane._network.server import Service
from peerlane._runtime.waiting import block, result_of
from peerlane._sharing.hosts import Address

if TYPE_CHECKING:
    from peerlane._network.node import Node

CLOSED_HERE = "cannot be reached: this process has closed its network, or has been forked"
CLOSED_THERE = "has closed its fabric, or exited"
_numbers = itertools.count(1)


class RemoteRef:
    """What the peer gives for this is kept there while this lives. Any thread may use it."""

    def __init__(self, peer: ClientSession) -> None:
        self.peer, self.number = peer, next(_numbers)
        self._drop = weakref.finalize(self, peer.node.soon, peer.drop, self.number)
        self._drop.atexit = False

    def close(self) -> None:
        """Ends it now, though an error's traceback may still hold it."""
        self._drop()

    @property
    def has_lapsed(self) -> bool:
        """Whether it has ended with its session. A new one may succeed."""
        return self.peer.close_reason is not None or self.peer.node.process != os.getpid()

    def call(self, service: Service, *arguments: Any, seconds: float = math.inf) -> Future[Any]:
        """Runs it there. Cancelling the future cancels that.

        `seconds` is the longest that the service should take. A peer that is known to be silent
        gets no more than that, and any other `network_timeout` more.
        """
        reply: Future[Any] = Future()
        request = self.number, service, arguments
        if not self.peer.node.soon(self.peer.call, reply, request, seconds):
            raise self.peer.error(CLOSED_HERE)
        return reply

    async def acall(self, service: Service, *arguments: Any, seconds: float = math.inf) -> Any:
        """Calls, and awaits the answer."""
        return await asyncio.wrap_future(self.call(service, *arguments, seconds=seconds))

    def tell(self, service: Service, *arguments: Any) -> None:
        """Calls, and does not care what comes of it."""
        with contextlib.suppress(PeerLostError):
            self.call(service, *arguments, seconds=0)

    def ask(self, service: Service, *arguments: Any) -> Any:
        """Calls, and blocks for the answer."""
        return block(result_of(self.call(service, *arguments), "another host"))

    def view(self, region: Region, device: str) -> View:
        """Returns a view of memory that a service has lent. The view keeps this reference."""
        return self.peer.memory.view(self, region, device)


class _Awaited(NamedTuple):
    reply: Future[Any]
    end_if_silent: float
    end: float


class ClientSession:
    """This process's session with a peer that it calls. It runs on the network's thread."""

    def __init__(self, node: Node, address: Address, name: str) -> None:
        self.node, self.address, self.name = node, address, name
        self.session = int.from_bytes(os.urandom(8))
        self.memory = RemoteMemory(self)
        self.close_reason: str | None = None
        """Why it is gone for good."""
        self._replies: dict[int, _Awaited] = {}
        self._dropped: list[int] = []
        self._silence = Silence(node.agent, address.agent, node.timeout)
        self._is_given_up = False
        self._pinged = time.monotonic()

    def error(self, what: str) -> PeerLostError:
        return PeerLostError(f"the process at {self.address.name} {what}")

    def greet(self) -> None:
        if self.close_reason is None:
            self.node.connect(self.address)
            self.node.agent.core.attach(self.memory.network_queue, self.address.agent)
            self.send(Kind.HELLO, os.getpid(), self.node.address)

    def send(self, kind: Kind, number: int = 0, body: object = None) -> None:
        if self.close_reason is None:
            self.node.send(self.address, Message(kind, self.session, number, body))

    def call(self, reply: Future[Any], body: object, seconds: float) -> None:
        if reply.cancelled():
            return
        number, timeout = next(_numbers), self.node.timeout
        self._is_given_up = self._is_given_up and self._silence.is_long
        patience = min(seconds, timeout) if self._is_given_up else timeout
        start = time.monotonic()
        self._replies[number] = _Awaited(reply, start + patience, start + max(seconds, 0) + timeout)
        reply.add_done_callback(
            lambda done: done.cancelled() and self.node.soon(self._recall, number)
        )
        try:
            self.send(Kind.CALL, number, body)
        except Exception as error:  # it cannot be pickled
            self._settle(number, None, error)
        if self.close_reason:
            self._settle(number, None, self.error(self.close_reason))
        elif patience < timeout:
            self.node.loop.call_later(patience, self.watch)

    def drop(self, remote_ref: int) -> None:
        self._dropped.append(remote_ref)
        self._send_drops()

    def hear(self, message: Message) -> None:
        if message.kind is Kind.REPLY:
            body = message.body
            self._settle(message.number, *((None, body) if isinstance(body, Exception) else body))

    def watch(self) -> None:
        now, timeout, is_silent = time.monotonic(), self.node.timeout, self._silence.is_long
        if now - self._pinged > timeout / 4:  # the peer may have forgotten this session
            self._pinged = now
            self.send(Kind.CLIENT_PING, 0, self.node.address)
        for number, awaited in list(self._replies.items()):
            if now >= (awaited.end_if_silent if is_silent else awaited.end):
                self._is_given_up = is_silent
                silence = f"has not answered for {timeout:g} s; try again when it is back"
                self._settle(number, None, self.error(silence))
                self.send(Kind.CANCEL, number)
        self._send_drops()

    def end(self, close_reason: str) -> None:
        self.close_reason = close_reason
        for number in list(self._replies):
            self._settle(number, None, self.error(close_reason))
        self.memory.close()

    def _send_drops(self) -> None:
        """The peer has to keep its memory for as long as an abandoned write may land in it."""
        has_abandoned_chunks = self.node.agent.core.has_abandoned_chunks
        if self._dropped and not has_abandoned_chunks(self.memory.network_queue):
            while self._dropped:
                self.send(Kind.DROP, self._dropped.pop(0))

    def _recall(self, number: int) -> None:
        if self._replies.pop(number, None):
            self.send(Kind.CANCEL, number)

    def _settle(self, number: int, result: object, error: BaseException | None) -> None:
        if awaited := self._replies.pop(number, None):
            reply = awaited.reply
            with contextlib.suppress(InvalidStateError):  # it has just been cancelled
                reply.set_exception(error) if error else reply.set_result(result)
