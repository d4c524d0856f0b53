"""This process's end of the network: one agent, and one thread for its calls and services."""

import asyncio
import collections
import contextlib
import logging
import math
import os
import threading
import time
import weakref
import zlib
from collections.abc import Callable, Coroutine
from concurrent import futures
from concurrent.futures import Future
from typing import Any, Protocol, TypeVar

from peerlane._buffers.context import Context, ContextUser
from peerlane._errors import PeerLostError
from peerlane._memory.pool import DeviceBufferPool
from peerlane._network import interfaces
from peerlane._network.agent import Agent
from peerlane._network.client import CLOSED_HERE, CLOSED_THERE, ClientSession, RemoteRef
from peerlane._network.messages import Kind, Message
from peerlane._network.names import Names
from peerlane._network.remote import buffers, queues
from peerlane._network.server import ServerSession
from peerlane._network.versions import group, ranks
from peerlane._sharing.blocks import OpenedBlock
from peerlane._sharing.hosts import Address
from peerlane._sharing.offers import Ticket
from peerlane._versions.ranks import Place, PublisherHandle, Ranks
from peerlane._versions.roster import SubscriberInfo

_Result = TypeVar("_Result")

_WATCH_SECONDS = 0.25
_FAREWELL_SECONDS = 0.05  # for the last messages to leave
_NOT_IN_ORDER = "writes may still land"  # the body of a goodbye

_connections: collections.Counter[str] = collections.Counter()  # to each process so far


class Obligation(Protocol):
    @property
    def is_busy(self) -> bool:
        """Whether closing the network should wait for it."""


class Node:
    is_in_haste = False
    """Closing waits for no client."""
    names: Names | None = None
    patient_until = math.inf
    """Once it is closing, the time until which a subscriber may begin to fetch."""

    def __init__(self, interface: str, timeout: float, log: logging.Logger) -> None:
        self.interface, self.timeout, self.log = interface, timeout, log
        self.process, name = os.getpid(), os.urandom(12).hex()
        self.agent = agent = Agent(interface, name, timeout)
        host = next(iter(interfaces.addresses_of(interface)), os.uname().nodename)
        metadata = agent.metadata, zlib.crc32(agent.metadata)
        self.address = Address(f"{host}/{self.process}", name, *metadata, os.urandom(32))
        self.context_user = ContextUser()
        self.staging_pool = DeviceBufferPool("cpu:0")  # as all staging, outside `memory_limit`
        self.obligations: weakref.WeakSet[Obligation] = weakref.WeakSet()
        self._lock = threading.RLock()
        self._leaving: Future[None] | None = None
        self._is_closing = False
        self._links: dict[str, Address] = {}  # by agent, as the next one is
        self._peers: dict[str, ClientSession] = {}
        self._lost: list[ClientSession] = []  # until their transfers have ended
        self._server_sessions: dict[int, ServerSession] = {}
        self.loop = asyncio.new_event_loop()
        self.loop.add_reader(agent.news_fd, self._read_news)
        self._thread = threading.Thread(
            target=self.loop.run_forever, name="peerlane-services", daemon=True
        )
        self._thread.start()
        self.spawn(self._watch())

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

    def spawn(self, work: Coroutine[Any, Any, _Result]) -> Future[_Result]:
        """Runs a task on the network's thread. Closing the network cancels it."""
        if self.process == os.getpid():
            with self._lock:
                if not self._is_closing:
                    return asyncio.run_coroutine_threadsafe(work, self.loop)
        work.close()
        raise PeerLostError(f"another host {CLOSED_HERE}")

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

    def open_group(self, handle: PublisherHandle, info: SubscriberInfo) -> group.RemoteGroup:
        return group.RemoteGroup(handle, info)

    def link_ranks(self, own: Ranks, place: Place, handle: PublisherHandle) -> object:
        return (ranks.Member if place.rank else ranks.Hub)(self, own, place, handle)

    reopen_queue = staticmethod(queues.reopen_anywhere)

    def close(self) -> None:
        """Serves those who are still busy, and ends the thread. After Ctrl-C, call it again."""
        with self._lock:
            if self._leaving is None:
                self._leaving = asyncio.run_coroutine_threadsafe(self._take_leave(), self.loop)
        while not futures.wait([self._leaving], _FAREWELL_SECONDS).done:
            pass
        if not self.loop.is_closed():
            self.loop.call_soon_threadsafe(self.loop.stop)
            self._thread.join()
            self.loop.close()
        self.context_user.close()
        self.staging_pool.close()
        self._leaving.result()

    # For the network's thread

    def connect(self, address: Address) -> None:
        self._links[address.agent] = address
        self.agent.core.connect(address.agent, address.metadata)

    def send(self, address: Address, message: Message) -> None:
        self.agent.core.send(address.agent, message.encode(address.secret))

    def _disconnect(self, agent: str) -> None:
        """Ends the link to a process, and the sessions in both directions."""
        if address := self._links.pop(agent, None):
            self.log.debug("the connection to %s has ended", address.name)
        self._lose(agent, "has ended, or its connection has; get new handles from its successor")
        self.agent.core.forget(agent)
        for each in list(self._server_sessions.values()):
            if each.address.agent == agent:
                self._server_sessions.pop(each.session).end(died=True)

    def _lose(self, agent: str, close_reason: str) -> None:
        with self._lock:
            peer = self._peers.pop(agent, None)
        if peer:
            self._lost.append(peer)
            peer.end(close_reason)
            self._free_the_lost()

    def _free_the_lost(self) -> bool:
        self._lost = [peer for peer in self._lost if not peer.memory.let_go()]
        return not self._lost

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(min(_WATCH_SECONDS, self.timeout / 8))
            self._read_news()
            for peer in list(self._peers.values()):
                peer.watch()
            for server_session in list(self._server_sessions.values()):
                server_session.watch()
            self._free_the_lost()

    def _read_news(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.eventfd_read(self.agent.news_fd)
        broken = set(self.agent.core.broken_links())  # first, since their last messages count
        for sender, packet in self.agent.core.take_messages():
            try:
                self._hear(sender.decode(), Message.decode(packet, self.address.secret))
            except Exception as error:
                self.log.warning("ignoring a message from another host: %r", error)
        for agent in broken.intersection(self.agent.core.broken_links()):
            self._disconnect(agent)

    def _hear(self, agent: str, message: Message) -> None:
        kind, session, peer = message.kind, message.session, self._peers.get(agent)
        if not kind.is_from_client:
            if peer and peer.session == session:
                self._lose(agent, message.body) if kind is Kind.DISMISSAL else peer.hear(message)
            elif kind is Kind.SERVER_PING and agent in self._links:
                self.send(self._links[agent], Message(Kind.GOODBYE, session, 0, _NOT_IN_ORDER))
        elif kind is Kind.HELLO:
            self._welcome(session, message.body, message.number)
        elif kind is Kind.GOODBYE and session in self._server_sessions:
            self._server_sessions.pop(session).end(died=message.body == _NOT_IN_ORDER)
        elif server_session := self._server_sessions.get(session):
            server_session.hear(message)
        elif kind in (Kind.CALL, Kind.CLIENT_PING):
            if isinstance(message.body, Address):  # which has been forgotten with its link
                self.connect(message.body)
            if address := self._links.get(agent):
                reason = "has lost its connection to this one"
                self.send(address, Message(Kind.DISMISSAL, session, 0, reason))

    def _welcome(self, session: int, address: Address, pid: int) -> None:
        address.check()
        known = [each.address.agent for each in self._server_sessions.values()]
        if address.agent in (*known, *self.agent.core.broken_links()):
            self._disconnect(address.agent)  # as the client has, or answers would take the old link
        self.connect(address)
        self._server_sessions[session] = ServerSession(self, session, address, pid)

    async def _take_leave(self) -> None:
        self.patient_until = time.monotonic() + self.timeout
        for server_session in (server_sessions := self._server_sessions.values()):
            server_session.note_waiting_calls()
        await _poll_until(
            lambda: (
                self.is_in_haste
                or not any(each.is_busy for each in (*server_sessions, *self.obligations))
            )
        )
        with self._lock:
            self._is_closing = True
        await asyncio.sleep(0)  # for what other threads have asked until now
        has_company = bool(self._server_sessions or self._peers)
        for each in list(self._server_sessions.values()):
            self.send(each.address, Message(Kind.DISMISSAL, each.session, 0, CLOSED_THERE))
        for agent, peer in list(self._peers.items()):
            is_writing = self.agent.core.has_chunks_out(peer.memory.network_queue)
            peer.send(Kind.GOODBYE, 0, _NOT_IN_ORDER if is_writing else None)
            self._lose(agent, CLOSED_HERE)
        await asyncio.sleep(_FAREWELL_SECONDS * has_company)
        await _poll_until(self._free_the_lost)
        self.loop.remove_reader(self.agent.news_fd)
        self.agent.close()
        while self._server_sessions:
            self._server_sessions.popitem()[1].end(died=False)
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)


async def _poll_until(condition: Callable[[], bool]) -> None:
    while not condition():  # noqa: ASYNC110
        await asyncio.sleep(1e-3)
