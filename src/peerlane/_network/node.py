"""This process's end of the network: one agent, and one thread that serves it."""

import asyncio
import collections
import contextlib
import logging
import os
import threading
import time
import weakref
import zlib
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from typing import Any

from peerlane._buffers.context import Context, ContextUser
from peerlane._memory.pool import DeviceBufferPool
from peerlane._native import View
from peerlane._network.agent import Agent, DisconnectedError, Region
from peerlane._network.client import CLOSED_HERE, CLOSED_THERE, ClientSession, RemoteRef
from peerlane._network.messages import Kind, Message
from peerlane._network.remote import buffers, queues, versions
from peerlane._network.server import ServerSession
from peerlane._sharing.blocks import OpenedBlock
from peerlane._sharing.hosts import Address
from peerlane._sharing.offers import Ticket
from peerlane._versions.ranks import PublisherHandle
from peerlane._versions.roster import SubscriberInfo

# NIXL has nothing to wait on, so the thread polls: without a pause at first, then ever more slowly.
_EAGER_SECONDS, _SHORTEST_PAUSE, _LONGEST_PAUSE = 3e-4, 1e-3, 0.05
_FAREWELL_SECONDS = 0.05  # for the last messages to leave

_connections: collections.Counter[str] = collections.Counter()  # to each process so far


class Node:
    is_in_haste = False
    """Closing waits for no client."""

    def __init__(self, interface: str, timeout: float, log: logging.Logger) -> None:
        self.interface, self.timeout, self._log = interface, timeout, log
        self.process, name = os.getpid(), os.urandom(12).hex()
        self.agent = agent = Agent(interface, name)
        self.address = Address(
            f"{agent.ip}/{self.process}", name, agent.metadata, zlib.crc32(agent.metadata)
        )
        self.context_user = ContextUser()
        self.staging_pool = DeviceBufferPool("cpu:0")  # as all staging, outside `memory_limit`
        self.event_fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        weakref.finalize(self, os.close, self.event_fd).atexit = False
        self._lock = threading.RLock()
        self._leaving: Future[None] | None = None
        self._is_closing = False
        self._peers: dict[str, ClientSession] = {}
        self._lost: list[ClientSession] = []  # until their transfers have ended
        self._server_sessions: dict[int, ServerSession] = {}
        self._stagings: dict[Region, tuple[ClientSession, View]] = {}
        self._active_at = time.monotonic()
        self._timer: asyncio.TimerHandle | None = None
        self.loop = asyncio.new_event_loop()
        self.loop.add_reader(self.event_fd, self._answer_event_fd)
        self.loop.call_soon(self._poll)
        self._thread = threading.Thread(
            target=self.loop.run_forever, name="peerlane-network", daemon=True
        )
        self._thread.start()

    # For any thread

    @property
    def context(self) -> Context:
        return self.context_user.get()

    def soon(self, action: Callable[..., object], *arguments: Any) -> bool:
        """Has the network's thread do it, unless that has been told to end."""
        if self.process != os.getpid():
            return False
        with self._lock:
            if not self._is_closing:
                self.loop.call_soon_threadsafe(action, *arguments)
            return not self._is_closing

    def remote_ref(self, address: Address) -> RemoteRef:
        with self._lock:
            if (peer := self._peers.get(address.agent)) is None:
                # Routes are kept by their devices' ids, so each connection gets new ones.
                _connections[address.name] += 1
                nth = _connections[address.name]
                name = address.name + f"#{nth}" * (nth > 1)
                peer = self._peers[address.agent] = ClientSession(self, address, name)
                self.soon(peer.greet)
        return RemoteRef(peer)

    def open_block(self, ticket: Ticket, place: str) -> OpenedBlock:
        assert ticket.address is not None
        return buffers.open_block(self.remote_ref(ticket.address), ticket, place)

    def open_group(self, handle: PublisherHandle, info: SubscriberInfo) -> versions.RemoteGroup:
        return versions.RemoteGroup(handle, info)

    reopen_queue = staticmethod(queues.reopen_anywhere)

    def register_staging(self, peer: ClientSession, view: View) -> None:
        """Registers staging, until the peer is lost and the network has finished with it."""
        # Not through the network's thread, which may be waiting for the caller's router.
        with self._lock:
            if self._is_closing:
                raise peer.error(CLOSED_HERE)
            if self._peers.get(peer.address.agent) is peer:
                self._stagings[self.agent.register(view)] = peer, view

    def close(self) -> None:
        """Serves those who are still busy, and ends the thread. After Ctrl-C, call it again."""
        with self._lock:
            if self._leaving is None:
                self._leaving = asyncio.run_coroutine_threadsafe(self._take_leave(), self.loop)
        while not futures.wait([self._leaving], _LONGEST_PAUSE).done:
            pass
        if not self.loop.is_closed():
            self.loop.call_soon_threadsafe(self.loop.stop)
            self._thread.join()
            self.loop.close()
        self.context_user.close()
        self.staging_pool.close()
        self._leaving.result()

    # For the network's thread

    def connect(self, address: Address) -> bool:
        try:
            self.agent.learn(address.metadata)
        except DisconnectedError as error:
            self.disconnect(address.agent, error)
            return False
        return True

    def send(self, agent: str, message: Message) -> None:
        packet = message.encode()
        try:
            self.agent.send(agent, packet)
        except DisconnectedError as error:
            self.disconnect(agent, error)
        if message.kind not in (Kind.PING, Kind.PONG):
            self._wake()

    def disconnect(self, agent: str, cause: object) -> None:
        self._log.debug("the connection to agent %s has ended: %s", agent, str(cause))
        self._lose(agent, "has ended, or its connection has; get new handles from its successor")
        self.agent.forget(agent)
        for server_session in [
            each for each in self._server_sessions.values() if each.address.agent == agent
        ]:
            self._server_sessions.pop(server_session.session).end(died=True)

    def staging_tag(self, address: int) -> int:
        return next(r.tag for r in list(self._stagings) if 0 <= address - r.address < r.size)

    def _lose(self, agent: str, close_reason: str) -> None:
        with self._lock:
            peer = self._peers.pop(agent, None)
        if peer:
            self._lost.append(peer)
            peer.end(close_reason)

    def _answer_event_fd(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.eventfd_read(self.event_fd)
        self._wake()

    def _wake(self) -> None:
        self._active_at = time.monotonic()
        self._poll_in(0)

    def _poll_in(self, seconds: float) -> None:
        if self._timer:
            self._timer.cancel()
        if self.agent.is_open:
            self._timer = self.loop.call_later(seconds, self._poll)

    def _poll(self) -> None:
        try:
            self._serve()
        finally:
            idle = time.monotonic() - self._active_at
            pause = min(max(idle / 16, _SHORTEST_PAUSE), _LONGEST_PAUSE, self.timeout / 8)
            self._poll_in(0 if idle < _EAGER_SECONDS else pause)

    def _serve(self) -> None:
        for agent, packets in self.agent.receive().items():
            for packet in packets:
                try:
                    self._hear(agent, Message.decode(packet))
                except Exception as error:
                    self._log.warning("ignoring a message from another host: %r", error)
        now = time.monotonic()
        for peer in list(self._peers.values()):
            if peer.memory.advance():
                self._active_at = now - _EAGER_SECONDS  # a chunk takes longer than that
            peer.watch(now)
        for server_session in list(self._server_sessions.values()):
            server_session.watch(now)
        for peer in list(self._lost):
            peer.memory.advance()
            if not (peer.memory.has_chunks_out or peer.memory.pending()):
                self._lost.remove(peer)
                for region, (owner, _) in self._stagings.copy().items():
                    if owner is peer:
                        self.agent.deregister(region)
                        del self._stagings[region]

    def _hear(self, agent: str, message: Message) -> None:
        kind, session, peer = message.kind, message.session, self._peers.get(agent)
        if kind not in (Kind.PING, Kind.PONG):
            self._active_at = time.monotonic()
        if peer and peer.session == session:
            if kind is Kind.DISMISSAL:
                self._lose(agent, message.body)
            else:
                peer.hear(message)
        elif kind is Kind.HELLO:
            message.body.check()
            if any(each.address.agent == agent for each in self._server_sessions.values()):
                self.disconnect(agent, "it has begun another")  # or answers would take the old one
            if self.connect(message.body):
                self._server_sessions[session] = ServerSession(
                    self, session, message.body, message.number
                )
        elif kind is Kind.GOODBYE and session in self._server_sessions:
            self._server_sessions.pop(session).end(died=False)
        elif server_session := self._server_sessions.get(session):
            server_session.hear(message)
        elif kind in (Kind.CALL, Kind.PING):
            if isinstance(message.body, Address):  # which has been forgotten with its connection
                self.connect(message.body)
            ending = Kind.DISMISSAL, Kind.GOODBYE  # it was one or the other
            for each in ending:
                self.send(agent, Message(each, session, 0, "has lost its connection to this one"))

    async def _take_leave(self) -> None:
        for server_session in (server_sessions := self._server_sessions.values()):
            server_session.note_waiting_calls()
        await _poll_until(
            lambda: self.is_in_haste or not any(each.is_busy for each in server_sessions)
        )
        with self._lock:
            self._is_closing = True
        await asyncio.sleep(0)  # for what other threads have asked until now
        has_company = bool(self._server_sessions or self._peers)
        for server_session in list(self._server_sessions.values()):
            self.send(
                server_session.address.agent,
                Message(Kind.DISMISSAL, server_session.session, 0, CLOSED_THERE),
            )
        for agent, peer in list(self._peers.items()):
            if not peer.memory.has_chunks_out:  # which the other process must go on expecting
                peer.send(Kind.GOODBYE)
            self._lose(agent, CLOSED_HERE)
        await asyncio.sleep(_FAREWELL_SECONDS * has_company)
        await _poll_until(lambda: not any(peer.memory.pending() for peer in self._lost))
        self.agent.close()
        self._poll_in(0)  # that is, never again
        self.loop.remove_reader(self.event_fd)
        while self._server_sessions:
            self._server_sessions.popitem()[1].end(died=False)
        others = asyncio.all_tasks() - {asyncio.current_task()}
        await asyncio.gather(*others, return_exceptions=True)
        self._stagings.clear()
        self._lost.clear()


async def _poll_until(condition: Callable[[], bool]) -> None:
    while not condition():  # noqa: ASYNC110
        await asyncio.sleep(_SHORTEST_PAUSE)
