"""How ranks on several hosts learn each other's statuses.

Each `Member` tells its own to rank 0, the `Hub`, and hears all others from there. A status only
ever moves on, so one that is out of date delays a decision and cannot falsify it.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from peerlane._errors import PeerlaneError, PeerLostError, StaleHandleError
from peerlane._native import Role
from peerlane._network.agent import Silence
from peerlane._network.client import CLOSED_THERE, RemoteRef
from peerlane._network.server import ReferenceState
from peerlane._runtime.waiting import in_a_thread, once, suspend
from peerlane._sharing import offers
from peerlane._sharing.hosts import Address
from peerlane._sharing.offers import Ticket
from peerlane._versions import roster
from peerlane._versions.ranks import Place, PublisherHandle, Ranks, given_twice
from peerlane._versions.slot import RemoteSlot, Slot, Status

if TYPE_CHECKING:
    from peerlane._network.node import Node

_RETRY_SECONDS = 0.05


class _Report(NamedTuple):
    """What is known of one rank."""

    host: str
    status: Status
    is_heard: bool


class _News(NamedTuple):
    serial: int
    reports: dict[int, _Report]
    """Those that have changed since the serial that the member has."""
    subscribers: roster.Roster | None
    """Likewise."""


@dataclass
class _Joined:
    ticket: Ticket
    silence: Silence


class Hub:
    """Rank 0's link. But for `report`, it runs on the network's thread."""

    is_looking = False

    def __init__(self, node: Node, ranks: Ranks, place: Place, handle: PublisherHandle) -> None:
        self._node, self._ranks, self._place = node, ranks, place
        self.first_handle: PublisherHandle | None = handle
        self._name, self._host = handle.spec.options.name, handle.ticket.host
        self._joined: dict[int, _Joined] = {}
        self._reports = {
            0: (1, _Report(self._host, ranks.own.status(), True))
        }  # with their serials
        self._subscribers = 0, roster.Roster([], [])
        self.serial, self._change = 1, asyncio.Event()
        self._watcher: asyncio.Task[None] | None = None

    def report(self, status: Status) -> None:
        self._node.soon(self.hear, 0, _Report(self._host, status, True))

    def tickets(self) -> dict[int, Ticket]:
        return {rank: each.ticket for rank, each in self._joined.items()}

    async def admit(self, place: Place, first: int, ticket: Ticket, status: Status) -> None:
        """Raises `StaleHandleError` at a rank of another run, which will find its own rank 0."""
        known = self._joined.get(place.rank)
        if known and known.ticket == ticket:
            return
        another_run = StaleHandleError("rank 0 is of another run")
        if place.run != self._place.run:
            raise another_run
        self._ranks.check_agreement(place.rank, place.ranks, first)
        if known:
            with contextlib.suppress(PeerLostError):
                if await _ref_to(self._node, known.ticket).acall(
                    _is_open, known.ticket.key, seconds=0
                ):
                    raise given_twice(place.rank, self._name)
            raise another_run
        if not self._ranks.is_running():
            raise another_run
        if ticket.host != self._host and not self._ranks.remote_slot(place.rank):
            raise given_twice(place.rank, self._name)
        self._joined[place.rank] = _Joined(ticket, _silence_of(self._node, ticket))
        self.hear(place.rank, _Report(ticket.host, status, True))
        if self._ranks.span_hosts and not self._watcher:
            own = self._ranks.reader_of(0)
            assert isinstance(own, Slot)
            self._watcher = asyncio.create_task(self._watch(own))

    def hear(self, rank: int, report: _Report) -> None:
        if rank not in self._reports or self._reports[rank][1] != report:
            self._reports[rank] = self._advance(), report
            if isinstance(slot := self._ranks.slots[rank], RemoteSlot):
                slot.update(report.status, report.is_heard)

    async def news(self, since: int, seconds: float) -> _News:
        if self.serial <= since:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._change.wait(), seconds)
        reports = {rank: each for rank, (serial, each) in self._reports.items() if serial > since}
        serial, subscribers = self._subscribers
        return _News(self.serial, reports, subscribers if serial > since else None)

    def _advance(self) -> int:
        self.serial += 1
        self._change.set()
        self._change = asyncio.Event()
        return self.serial

    async def _watch(self, own: Slot) -> None:
        """Looks for silent ranks and for the subscribers' progress, until all ranks have ended."""
        with contextlib.closing(own):
            while any(r.is_heard and not r.status.is_closed for _, r in self._reports.values()):
                change = own.next_notification(Role.SENDS, self._node.timeout / 8)
                for rank, joined in self._joined.items():
                    report = self._reports[rank][1]
                    self.hear(rank, report._replace(is_heard=not joined.silence.is_long))
                if (subscribers := roster.read(own)) != self._subscribers[1]:
                    self._subscribers = self._advance(), subscribers
                await suspend(once(change))


class Member:
    """The link of any other rank."""

    first_handle: PublisherHandle | None = None
    is_looking = True
    _silence: Silence | None = None

    def __init__(self, node: Node, ranks: Ranks, place: Place, handle: PublisherHandle) -> None:
        self._node, self._ranks, self._place, self._handle = node, ranks, place, handle
        self._status, self._told = ranks.own.status(), Status()
        self._reported_at, self._change = time.monotonic(), asyncio.Event()
        node.obligations.add(self)
        self._task = node.spawn(self._run())

    @property
    def is_busy(self) -> bool:
        is_in_touch = self._silence and not (self._task.done() or self._silence.is_long)
        return bool(is_in_touch and self._told != self._status)

    @property
    def has_just_reported(self) -> bool:
        return self._ranks.span_hosts and time.monotonic() < self._reported_at + self._node.timeout

    def report(self, status: Status) -> None:
        self._status, self._reported_at = status, time.monotonic()
        self._node.soon(self._change.set)

    async def _run(self) -> None:
        while not self._told.is_closed:
            remote_ref = None
            try:
                handle = self.first_handle or await self._look_up()
                remote_ref = _ref_to(self._node, handle.ticket)
                greeting = self._place, self._ranks.first, self._handle.ticket, self._status
                await remote_ref.acall(_join, handle.ticket.key, *greeting)
                self.first_handle = handle
                self._silence = self._silence or _silence_of(self._node, handle.ticket)
                await self._exchange(remote_ref)
            except (PeerLostError, StaleHandleError) as error:
                self.is_looking = False
                has_closed = remote_ref and remote_ref.peer.close_reason == CLOSED_THERE
                if self._silence and (has_closed or isinstance(error, StaleHandleError)):
                    return self._hear_no_more()
                is_lost = not self._silence or self._silence.is_long
                if is_lost and self._status.is_closed:
                    return None
                if is_lost and isinstance(slot := self._ranks.slots[0], RemoteSlot):
                    slot.update(slot.status(), is_heard=False)
                await asyncio.sleep(_RETRY_SECONDS)
            except (PeerlaneError, ValueError, OSError) as error:
                self._ranks.failure, self.is_looking = error.with_traceback(None), False
                return None
        return None

    async def _look_up(self) -> PublisherHandle:
        assert self._node.names is not None
        name = self._handle.spec.options.name
        handle: PublisherHandle = await in_a_thread(self._node.names.look_up, "publisher", name)
        return handle

    async def _exchange(self, remote_ref: RemoteRef) -> None:
        serial, seconds = 0, self._node.timeout / 4
        while not self._told.is_closed:
            self._change.clear()
            status = self._status
            request = _exchange, self._place.rank, status, serial, seconds
            reply = asyncio.ensure_future(remote_ref.acall(*request, seconds=seconds))
            changed = asyncio.ensure_future(self._change.wait())
            try:
                await asyncio.wait([reply, changed], return_when=asyncio.FIRST_COMPLETED)
                if reply.done():
                    serial, self._told = self._take_in(reply.result()), status
                    self.is_looking = False
            finally:
                reply.cancel()
                changed.cancel()

    def _take_in(self, news: _News) -> int:
        for rank, (host, status, is_heard) in news.reports.items():
            if host != self._handle.ticket.host and (slot := self._ranks.remote_slot(rank)):
                slot.update(status, is_heard)
        if news.subscribers is not None and isinstance(first := self._ranks.slots[0], RemoteSlot):
            first.roster = news.subscribers
            first.update(first.status(), first.has_publisher())
        return news.serial

    def _hear_no_more(self) -> None:
        """Counts the ranks on other hosts as closed, since rank 0 has."""
        for slot in self._ranks.slots:
            if isinstance(slot, RemoteSlot):
                slot.update(slot.status()._replace(is_closed=True), is_heard=True)


def _address_of(ticket: Ticket) -> Address:
    assert ticket.address is not None  # its rank has a link
    return ticket.address


def _ref_to(node: Node, ticket: Ticket) -> RemoteRef:
    return node.remote_ref(_address_of(ticket))


def _silence_of(node: Node, ticket: Ticket) -> Silence:
    return Silence(node.agent, _address_of(ticket).agent, node.timeout)


@dataclass
class _Session:
    hub: Hub
    host: str
    told: int = 0


async def _join(
    state: ReferenceState, key: str, place: Place, first: int, ticket: Ticket, status: Status
) -> None:
    if not (isinstance(ranks := offers.own(key), Ranks) and isinstance(hub := ranks.link, Hub)):
        raise StaleHandleError("rank 0 has closed")
    await hub.admit(place, first, ticket, status)
    state.thing = session = _Session(hub, ticket.host)
    state.is_busy = lambda: state.is_in_use and session.told < hub.serial


async def _exchange(
    state: ReferenceState, rank: int, status: Status, serial: int, seconds: float
) -> _News:
    """Takes a member's status, and waits a while for news."""
    session: _Session = state.thing
    session.told = serial
    session.hub.hear(rank, _Report(session.host, status, True))
    return await session.hub.news(serial, seconds)


async def _is_open(state: ReferenceState, key: str) -> bool:
    return offers.own(key) is not None
