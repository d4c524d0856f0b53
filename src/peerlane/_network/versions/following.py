"""The services by which other hosts follow a publisher, and learn of each other.

Where the ranks are on several hosts, rank 0 gives them. Otherwise any rank can.
"""

import itertools
import time
import weakref
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from peerlane._errors import StaleHandleError
from peerlane._network.server import ReferenceState
from peerlane._network.versions.download import Subject
from peerlane._network.versions.ranks import Hub
from peerlane._runtime.waiting import deadline_of, suspend
from peerlane._sharing import offers
from peerlane._sharing.hosts import Address
from peerlane._sharing.offers import Ticket
from peerlane._versions import progress
from peerlane._versions.ranks import PublisherHandle, Ranks, all_up, identity_of
from peerlane._versions.roster import Seat, SubscriberInfo
from peerlane._versions.slot import AnySlot, Slot, Stamp

_MOST_SUBJECTS, _MOST_INTRODUCED = 16, 8


class Greeting(NamedTuple):
    identity: str
    origins: list[Ticket | None]
    """For each rank, the process that lends its snapshots. None is the one that answers."""
    generation: int


@dataclass
class Position:
    """How far a subscriber has come. It says so again after each new connection."""

    info: SubscriberInfo
    host: str
    on_its_host: int = 0
    """The last version that it has taken, whether or not it has pulled that yet."""
    generation: int = 0
    """Of its mirror."""
    wants_deltas: bool = False


class _Downloader(NamedTuple):
    host: str
    address: Address
    digest: bytes
    """Of the pages that it is going to have."""


@dataclass
class _Hosts:
    """What is known of the hosts that follow one publisher."""

    generations: dict[str, int] = field(default_factory=lambda: defaultdict(int))
    """For each host, how often its subscribers have had to give up their mirror."""
    downloaders: dict[Subject, dict[str, _Downloader]] = field(default_factory=dict)
    """By agent, in the order in which they have begun."""


_hosts: "weakref.WeakValueDictionary[str, _Hosts]" = weakref.WeakValueDictionary()


@dataclass
class _Follower:
    """Stands for a subscriber on another host."""

    slots: list[AnySlot]
    seat: Seat
    position: Position
    hosts: _Hosts

    def is_behind(self) -> bool:
        seen = progress.Progress(self.slots)
        newest = seen.whole.number if seen.ending() else newest_in(self.slots)
        return self.position.on_its_host < newest


def may_come(state: ReferenceState) -> bool:
    """Tells whether closing should still wait for a subscriber to begin a fetch."""
    return time.monotonic() < state.node.patient_until


def newest_in(slots: list[AnySlot] | list[Slot]) -> int:
    """Returns the last version that is whole, or that the ranks on this host have all made."""
    statuses = [slot.status() for slot in slots if isinstance(slot, Slot)]
    return min(max(each.whole, each.pending).number for each in statuses)


def ranks_at(key: str) -> Ranks:
    if not isinstance(ranks := offers.own(key), Ranks):
        raise StaleHandleError("the handle of a publisher is stale: that publisher has closed")
    return ranks


async def attach(state: ReferenceState, key: str, position: Position) -> Greeting | PublisherHandle:
    """Signs a subscriber in, or returns the handle of the rank that has to do that."""
    ranks = ranks_at(key)
    if ranks.rank and ranks.span_hosts and ranks.link and ranks.link.first_handle:
        return ranks.link.first_handle
    found = list(map(ranks.reader_of, range(len(ranks.slots))))
    for slot in filter(None, found):
        state.cleanup.callback(slot.close)
    slots = all_up(found, ranks.own.endpoint.spec.options.name)
    assert isinstance(slots[0], Slot)
    known = _hosts.setdefault(key, _Hosts())
    state.thing = follower = _Follower(slots, Seat(slots[0], position.info), position, known)
    state.is_busy = lambda: state.is_in_use and may_come(state) and follower.is_behind()
    tickets = ranks.link.tickets() if isinstance(ranks.link, Hub) else {}
    origins = list(map(tickets.get, range(len(slots))))
    return Greeting(identity_of(slots[0].endpoint.file), origins, known.generations[position.host])


async def wait(state: ReferenceState, least: int, seconds: float | None) -> tuple[Stamp, int]:
    """Waits until the latest version is at least `least`. Returns it, and the host's generation."""
    follower: _Follower = state.thing
    stamp = await suspend(progress.latest(follower.slots, least, deadline_of(True, seconds)))
    return stamp, follower.hosts.generations[follower.position.host]


async def ending(state: ReferenceState) -> Exception | None:
    return progress.Progress(state.thing.slots).ending()


def note(state: ReferenceState, position: Position) -> None:
    follower: _Follower = state.thing
    follower.position, generations = position, follower.hosts.generations
    generations[position.host] = max(generations[position.host], position.generation)
    follower.seat.report(position.info.version)


async def introduce(
    state: ReferenceState, subject: Subject, digest: bytes, avoided: list[str]
) -> list[Address]:
    """Notes a download, and returns the last earlier host for each digest, its own first."""
    follower: _Follower = state.thing
    subjects, address = follower.hosts.downloaders, state.server_session.address
    downloaders = subjects.setdefault(subject, {})
    downloaders[address.agent] = _Downloader(host := follower.position.host, address, digest)
    if len(subjects) > _MOST_SUBJECTS:
        del subjects[next(iter(subjects))]
    earlier = itertools.takewhile(lambda agent: agent != address.agent, downloaders)
    others = (downloaders[agent] for agent in earlier if agent not in avoided)
    last = {each.digest: each.address for each in others if each.host != host}
    return [last[each] for each in sorted(last, key=digest.__ne__)[:_MOST_INTRODUCED]]
