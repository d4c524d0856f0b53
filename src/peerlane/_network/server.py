"""The server's side of RPC: what it keeps for each client. It all runs on the network's thread."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from peerlane._buffers.context import Context
from peerlane._errors import PeerlaneError
from peerlane._network.agent import Region, Registration, Silence
from peerlane._network.messages import Kind, Message
from peerlane._sharing.hosts import Address

if TYPE_CHECKING:
    from peerlane._network.node import Node

Service = Callable[..., Awaitable[Any] | None]
"""A module's function, called with a `ReferenceState` and the client's arguments.

A coroutine function runs as a task. A plain one runs at once, and returns nothing.
"""


class ReferenceState:
    """What belongs to one remote reference."""

    def __init__(self, server_session: ServerSession) -> None:
        self.server_session = server_session
        self.thing: Any = None
        """For the services of this remote reference."""
        self.on_silence: Callable[[], None] | None = None
        self.is_busy: Callable[[], bool] = bool
        """Whether closing the network should wait for the client."""
        self.cleanup = contextlib.ExitStack()
        self.used_at = time.monotonic()
        self.writable: list[Registration] = []

    @property
    def node(self) -> Node:
        return self.server_session.node

    @property
    def is_in_use(self) -> bool:
        return time.monotonic() < self.used_at + self.node.timeout

    @property
    def context(self) -> Context:
        return self.node.context

    def other(self, remote_ref: int) -> ReferenceState:
        return self.server_session.states[remote_ref]

    def lend(self, registration: Registration) -> Region:
        """Lets the client write registered memory, which `thing` has to keep."""
        self.writable.append(registration)
        return registration.region


class ServerSession:
    """Silence frees nothing: a write that a cut link holds up will land when it is back."""

    def __init__(self, node: Node, session: int, address: Address, pid: int) -> None:
        self.node, self.session, self.address, self.pid = node, session, address, pid
        self.states: dict[int, ReferenceState] = {}
        self._calls: dict[int, tuple[int, asyncio.Task[None]]] = {}
        self.silence = Silence(node.agent, address.agent, node.timeout)
        self._pinged = time.monotonic()
        self.is_missed = False

    @property
    def is_busy(self) -> bool:
        return not self.is_missed and any(each.is_busy() for each in self.states.values())

    def hear(self, message: Message) -> None:
        self.is_missed = False
        match message.kind:
            case Kind.CALL if isinstance(message.body, Exception):
                self._send(Kind.REPLY, message.number, (None, message.body))
            case Kind.CALL:
                remote_ref, service, arguments = message.body
                state = self.states.setdefault(remote_ref, ReferenceState(self))
                state.used_at = time.monotonic()
                if not inspect.iscoroutinefunction(service):
                    # As a task it might not begin before the client's next message cancels it.
                    self._answer_at_once(message.number, state, service, arguments)
                    return
                answer = self._answer(message.number, state, service, arguments)
                self._calls[message.number] = remote_ref, self.node.loop.create_task(answer)
            case Kind.CANCEL if message.number in self._calls:
                self._calls.pop(message.number)[1].cancel()
            case Kind.DROP:
                self._drop(message.number)

    def note_waiting_calls(self) -> None:
        """However long ago they began, their remote references are in use."""
        for remote_ref, _ in self._calls.values():
            self.states[remote_ref].used_at = time.monotonic()

    def watch(self) -> None:
        if (now := time.monotonic()) - self._pinged > self.node.timeout / 4:
            self._pinged = now
            self._send(Kind.SERVER_PING)  # the client may have forgotten this session
        if self.silence.is_long:
            self._miss()

    def end(self, *, died: bool) -> None:
        if died:
            self._miss()
            for state in self.states.values():
                for registration in state.writable:
                    registration.is_in_doubt = True
        for remote_ref in list(self.states):
            self._drop(remote_ref)

    def _miss(self) -> None:
        for state in [] if self.is_missed else self.states.values():
            if state.on_silence:
                state.on_silence()
        self.is_missed = True

    def _drop(self, remote_ref: int) -> None:
        for number in [number for number, call in self._calls.items() if call[0] == remote_ref]:
            self._calls.pop(number)[1].cancel()
        if state := self.states.pop(remote_ref, None):
            state.writable.clear()  # before the memory
            state.cleanup.close()
            state.thing, state.on_silence, state.is_busy = None, None, bool

    def _answer_at_once(
        self, number: int, state: ReferenceState, service: Service, arguments: Any
    ) -> None:
        try:
            service(state, *arguments)
        except Exception as error:
            self._reply(number, (None, error.with_traceback(None)))
        else:
            self._reply(number, (None, None))

    async def _answer(
        self,
        number: int,
        state: ReferenceState,
        service: Callable[..., Awaitable[Any]],
        arguments: Any,
    ) -> None:
        reply: tuple[object, Exception | None]
        try:
            reply = await service(state, *arguments), None
        except Exception as error:
            reply = None, error.with_traceback(None)
        self._calls.pop(number, None)
        state.used_at = time.monotonic()
        self._reply(number, reply)

    def _reply(self, number: int, reply: tuple[object, Exception | None]) -> None:
        try:
            self._send(Kind.REPLY, number, reply)
        except Exception as error:  # it cannot be pickled
            self._send(Kind.REPLY, number, (None, PeerlaneError(repr(reply[1] or error))))

    def _send(self, kind: Kind, number: int = 0, body: object = None) -> None:
        self.node.send(self.address, Message(kind, self.session, number, body))
