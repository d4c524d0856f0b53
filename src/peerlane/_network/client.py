"""The client's side of RPC: its session with another host's process, and its remote references."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import time
import weakref
from concurrent.futures import Future, InvalidStateError
from typing import TYPE_CHECKING, Any

from peerlane._errors import PeerLostError
from peerlane._native import View
from peerlane._network.agent import Region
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
        weakref.finalize(self, peer.node.soon, peer.send, Kind.DROP, self.number).atexit = False

    @property
    def has_lapsed(self) -> bool:
        """Whether it has ended with its session. A new one may succeed."""
        return self.peer.close_reason is not None or self.peer.node.process != os.getpid()

    def call(self, service: Service, *arguments: Any, seconds: float = math.inf) -> Future[Any]:
        """Runs it there. Cancelling the future cancels that.

        A peer that has been given up for silent is waited for no longer than `seconds`.
        """
        reply: Future[Any] = Future()
        request = self.number, service, arguments
        if not self.peer.node.soon(self.peer.call, reply, request, seconds):
            raise self.peer.error(CLOSED_HERE)
        return reply

    def ask(self, service: Service, *arguments: Any) -> Any:
        """Calls, and blocks for the answer."""
        return block(result_of(self.call(service, *arguments), "another host"))

    def view(self, region: Region, device: str) -> View:
        """Returns a view of memory that a service has lent. The view keeps this reference."""
        return self.peer.memory.view(self, region, device)


class ClientSession:
    """This process's session with a peer that it calls. It runs on the network's thread."""

    def __init__(self, node: Node, address: Address, name: str) -> None:
        self.node, self.address, self.name = node, address, name
        self.session = int.from_bytes(os.urandom(8))
        self.memory = RemoteMemory(self)
        self.close_reason: str | None = None
        """Why it is gone for good."""
        self._replies: dict[int, Future[Any]] = {}
        self._is_silent = False
        self._heard = self._pinged = time.monotonic()

    @property
    def is_awaited(self) -> bool:
        return bool(self._replies) or self.memory.is_busy

    def error(self, what: str) -> PeerLostError:
        return PeerLostError(f"the process at {self.address.name} {what}")

    def greet(self) -> None:
        if self.node.connect(self.address):
            self.send(Kind.HELLO, os.getpid(), self.node.address)

    def send(self, kind: Kind, number: int = 0, body: object = None) -> None:
        if self.close_reason is None:
            self.node.send(self.address.agent, Message(kind, self.session, number, body))

    def call(self, reply: Future[Any], body: object, seconds: float) -> None:
        if reply.cancelled():
            return
        self.expect()
        self._replies[number := next(_numbers)] = reply
        reply.add_done_callback(
            lambda done: done.cancelled() and self.node.soon(self._recall, number)
        )
        try:
            self.send(Kind.CALL, number, body)
        except Exception as error:  # it cannot be pickled
            self._settle(number, None, error)
        if self.close_reason:
            self._settle(number, None, self.error(self.close_reason))
        elif self._is_silent and seconds < self.node.timeout:
            self.node.loop.call_later(seconds, self._give_up, number)

    def expect(self) -> None:
        """Silence counts from the moment when something is first awaited."""
        if not self.is_awaited:
            self._heard = time.monotonic()

    def note_life(self) -> None:
        self._heard, self._is_silent = time.monotonic(), False

    def hear(self, message: Message) -> None:
        self.note_life()
        if message.kind is Kind.REPLY:
            body = message.body
            self._settle(message.number, *((None, body) if isinstance(body, Exception) else body))
        elif message.kind is Kind.PING:
            self.send(Kind.PONG)

    def watch(self, now: float) -> None:
        timeout = self.node.timeout
        # Even when idle: an end shows only in sending, and a process that has stalled must find
        # signs of life when it goes on.
        if now - self._pinged > timeout / 4:
            self._pinged = now
            self.send(Kind.PING, 0, self.node.address)
        if self.is_awaited and now - self._heard > timeout:
            self._is_silent = True
            for number in list(self._replies):
                self._give_up(number)
            self.memory.give_up()

    def end(self, close_reason: str) -> None:
        self.close_reason = close_reason
        for number in list(self._replies):
            self._settle(number, None, self.error(close_reason))
        self.memory.close()

    def _give_up(self, number: int) -> None:
        if self._is_silent and number in self._replies:
            silence = f"has not answered for {self.node.timeout:g} s; try again when it is back"
            self._settle(number, None, self.error(silence))
            self.send(Kind.CANCEL, number)

    def _recall(self, number: int) -> None:
        if self._replies.pop(number, None):
            self.send(Kind.CANCEL, number)

    def _settle(self, number: int, result: object, error: BaseException | None) -> None:
        if reply := self._replies.pop(number, None):
            with contextlib.suppress(InvalidStateError):  # it has just been cancelled
                reply.set_exception(error) if error else reply.set_result(result)
