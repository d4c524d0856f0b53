"""`RemoteGroup`: a publisher that has ranks on other hosts, as a subscriber sees it."""

import asyncio
import contextlib
import dataclasses
import math
import queue
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np

from peerlane._channels.options import Destination, QueueMode
from peerlane._errors import PeerLostError, ShutDown, StaleHandleError
from peerlane._native import Lease
from peerlane._network.client import CLOSED_THERE, RemoteRef
from peerlane._network.connection import Connection
from peerlane._network.messages import undecodable
from peerlane._network.server import Service
from peerlane._network.versions import checks, following, origins
from peerlane._network.versions.borrowed import BorrowedPart, BorrowedVersion
from peerlane._network.versions.download import Subject
from peerlane._network.versions.mirror import Mirror
from peerlane._network.versions.pages import PAGE, Mask, Pages
from peerlane._runtime.waiting import Event, Steps, calling, in_a_thread, seconds_until, suspend
from peerlane._sharing import hosts
from peerlane._sharing.hosts import Address
from peerlane._sharing.offers import Ticket
from peerlane._versions.changes import Runs
from peerlane._versions.group import Group, Held
from peerlane._versions.manifest import Manifest
from peerlane._versions.ranks import PublisherHandle
from peerlane._versions.roster import SubscriberInfo
from peerlane._versions.slot import Stamp, Version

_HOST = Destination("cpu:0", True, QueueMode.DIRECT)
_DELTAS_BELOW_GB_PER_S = 3.0  # finding them has about that pace
_GRACE_SECONDS = 0.5  # a call that must not wait still gives a fetch this long
_STALLS = TimeoutError, queue.Full  # of a mirror


class RemoteGroup(Group):
    """Brings versions into this host's `Mirror`. A fetch runs on the network's thread.

    One that outlasts its call goes on, so that calls with short timeouts make progress.
    """

    _mirror: Mirror
    _chosen: Mask | None = None
    _fetched_before = 0  # the bytes, into mirrors that it has given up
    _unclaimed: Future[Held] | None = None

    def __init__(self, handle: PublisherHandle, info: SubscriberInfo) -> None:
        self.name, self.identity = handle.spec.options.name, handle.ticket.key
        self._spec = dataclasses.replace(handle.spec, destinations=(_HOST,))
        self._position = following.Position(info, hosts.this_host())
        self._ticket, self._connection = handle.ticket, self._connection_to(handle.ticket)
        self._origins: list[tuple[Connection, list[int]]] = []  # each with its ranks
        self._fetches: set[Future[Held]] = set()

    @property
    def bytes_fetched(self) -> int:  # type: ignore[override]
        return self._fetched_before + self._mirror.bytes_fetched

    def connect(self) -> Steps[None]:
        self._node = (yield from self._connection.remote_ref()).peer.node
        if isinstance(first := self._connection.greeting, PublisherHandle):
            self._ticket, self._connection = first.ticket, self._connection_to(first.ticket)
            yield from self._connection.remote_ref()
        self.identity, tickets, generation = self._connection.greeting
        ranks_at: dict[Ticket, list[int]] = {}
        for rank, ticket in enumerate(tickets):
            ranks_at.setdefault(ticket or self._ticket, []).append(rank)
        for ticket, ranks in ranks_at.items():
            identity = [ranks, self._position].copy
            self._origins.append((Connection(ticket, "a rank", origins.attach, identity), ranks))
            yield from self._origins[-1][0].remote_ref()
        try:
            self.manifest = Manifest.join(self._by_rank([o.greeting for o, _ in self._origins]))
        except (ImportError, AttributeError) as error:  # for the class of a key
            raise undecodable(error) from None
        checks.check_manifest(self.manifest)
        self.manifest.places = [_HOST.device] * len(self.manifest.places)
        self.manifest.is_remote = True
        self._mirror = yield from calling(self._open_mirror, generation)

    def close(self) -> None:
        for connection in self._connection, *(each for each, _ in self._origins):
            connection.close()
        for fetch in list(self._fetches):
            fetch.cancel()
        self._unclaimed = None
        if hasattr(self, "_mirror"):
            self._mirror.close()

    def report(self, version: int) -> None:
        self._position.info = dataclasses.replace(self._position.info, version=version)
        self._note()

    def ask_for_deltas(self) -> None:
        self._position.wants_deltas = True

    def recall(self, seconds: float = 0) -> None:
        pass

    def want(self, runs: Callable[[int], Runs]) -> None:
        wanted = self._pages_under(runs(PAGE))
        self._mirror.want(wanted)
        if self._chosen is None or not np.array_equal(wanted, self._chosen):
            self._chosen = wanted

    def suffices(self, held: Held) -> bool:
        return held.wanted is self._wanted

    def ending(self, deadline: float) -> Steps[Exception | None]:
        try:
            for origin, _ in self._origins:
                yield from self._standing(origin, deadline)
            ending: Exception | None = yield from self._ask(following.ending, deadline=deadline)
        except (PeerLostError, ShutDown) as error:
            return error.with_traceback(None)
        return ending

    def is_fetched(self, number: int, deadline: float) -> Steps[bool]:
        found = yield from self._here(number, True)
        return bool(found and found.slots[0].is_pinned(found.parts[0].stamp.step))

    def latest(self, least: int = 0, deadline: float = math.inf) -> Steps[Stamp]:
        request = following.wait, least, seconds_until(deadline)
        stamp, generation = yield from self._ask(*request, deadline=deadline)
        if generation > self._mirror.generation:
            self._move_to((yield from calling(self._open_mirror, generation)))
        return Stamp(*stamp)

    def take(self, least: int, exactly: bool, pinned: bool, deadline: float) -> Steps[Held]:
        self._connection.check_open()
        self._mirror.keep_findable()
        self._mirror.want(self._wanted)
        held = None
        if exactly and not pinned and (yield from self.is_fetched(least, deadline)):
            held = yield from self._here(least, True)
        try:
            held = held or (yield from self._bring(least, exactly, pinned, deadline))
        except (PeerLostError, ShutDown):
            if (held := (yield from self._here(least, exactly))) is None:
                raise
            if pinned:
                held.pins.append(leases := list[Lease]())
                held.slots[0].pin(held.parts[0].stamp.step, leases)
        position = self._position
        position.on_its_host = max(position.on_its_host, held.number)
        is_slow = (self._mirror.bytes_per_second or math.inf) < _DELTAS_BELOW_GB_PER_S * 1e9
        position.wants_deltas |= is_slow
        self._note()
        for origin, _ in self._origins:
            if standing := origin.standing:
                standing.tell(origins.note, position)
        return held

    # Bringing a version

    def _bring(self, least: int, exactly: bool, pinned: bool, deadline: float) -> Steps[Held]:
        newest = yield from self.latest(least, deadline)
        end, earlier = max(deadline, time.monotonic() + _GRACE_SECONDS), None
        if fetch := self._unclaimed:
            yield from self._until_done(fetch, end)
            if not (fetch.cancelled() or fetch.exception()):
                earlier = fetch.result()
            fetch = None
        is_plain = not pinned and (newest.number == least or not exactly)
        if is_plain and (held := (yield from self._here(newest.number, exactly))):
            return held
        parts, pins = yield from self._choose(newest, least, exactly, pinned, deadline)
        (source := BorrowedVersion(self.manifest, parts)).give_back_others()
        self._fetches.add(fetch := self._node.spawn(self._fetch(source, pins)))
        fetch.add_done_callback(self._fetches.discard)
        try:
            yield from self._until_done(fetch, end)
        except TimeoutError:
            is_fit = earlier and (
                earlier.number == least or (earlier.number > least and not exactly)
            )
            if not (earlier and is_fit and (earlier.pins or not pinned)):
                raise
            return earlier
        if fetch.cancelled():
            self._connection.check_open()
            raise PeerLostError("this process has closed its network")
        try:
            return fetch.result()
        finally:  # or a cycle through its error would keep the version until a garbage collection
            del fetch

    def _until_done(self, fetch: Future[Held], deadline: float) -> Steps[None]:
        self._unclaimed, done = fetch, Event()
        fetch.add_done_callback(lambda _: done.set())
        while not fetch.done():
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError("a version is still on its way to this host; call again to wait")
            yield done.within(left)
        self._unclaimed = None

    async def _fetch(self, source: BorrowedVersion, pins: list[object]) -> Held:
        with contextlib.closing(source):
            return await self._fetch_into_a_mirror(source, pins)

    async def _fetch_into_a_mirror(self, source: BorrowedVersion, pins: list[object]) -> Held:
        wanted, leases = self._wanted, list[Lease]()
        while True:
            mirror = self._mirror
            try:
                deadline = time.monotonic() + self._node.timeout / 4
                while pins and not mirror.slot.pin(source.stamp.step, leases):
                    if time.monotonic() > deadline:
                        raise TimeoutError
                    await asyncio.sleep(1e-3)
                version = await mirror.obtain(source, wanted, self._introduce)
                return self._held(mirror, version, [*pins, leases] if pins else [], wanted)
            except _STALLS:
                self._move_to(await in_a_thread(self._open_mirror, mirror.generation + 1))
                self._note()

    async def _introduce(
        self, subject: Subject, digest: bytes, avoided: list[str]
    ) -> list[Address]:
        return list(await suspend(self._ask(following.introduce, subject, digest, avoided)))

    def _versions(self, deadline: float) -> Steps[list[dict[int, BorrowedPart]]]:
        return self._by_rank(
            [
                [{step: BorrowedPart(v.stamp, v, keeper) for step, v in t.items()} for t in tables]
                for keeper, tables in (
                    yield from self._ask_origins(origins.lend, deadline=deadline)
                )
            ]
        )

    def _is_pinned(self, version: BorrowedPart) -> bool:
        return version.lent.is_pinned

    def _pin(self, step: int) -> Steps[object | None]:
        replies = yield from self._ask_origins(origins.pin, step)
        return replies if all(is_pinned for _, is_pinned in replies) else None

    # The mirror

    @property
    def _wanted(self) -> Mask:
        """The pages that `want` has chosen, or else all that any reader could need."""
        if self._chosen is None:
            self._chosen = self._pages_under(Runs.whole(self.manifest, self.manifest.distinct()))
        return self._chosen

    def _here(self, least: int, exactly: bool) -> Steps[Held | None]:
        mirror, wanted = self._mirror, self._wanted
        with contextlib.suppress(*_STALLS):
            if version := (yield from mirror.find(least, exactly, wanted)):
                return self._held(mirror, version, [], wanted)
        return None

    def _held(self, mirror: Mirror, version: Version, pins: list[object], wanted: Mask) -> Held:
        return Held(
            self, [mirror.slot], [version._replace(blocks=version.blocks[:-1])], pins, wanted
        )

    def _open_mirror(self, generation: int) -> Mirror:
        """Opens the first one from this generation on that no stopped process holds up."""
        while True:
            with contextlib.suppress(*_STALLS):
                return Mirror(self._node, self.identity, generation, self._spec, self.manifest)
            generation += 1

    def _move_to(self, mirror: Mirror) -> None:
        if mirror.generation > self._mirror.generation:
            self._fetched_before, self._mirror = self.bytes_fetched, mirror

    def _pages_under(self, runs: Runs) -> Mask:
        manifest, shards = self.manifest, runs.arrays
        in_blocks = Runs(
            manifest.blocks[shards], manifest.offsets[shards] + runs.offsets, runs.sizes
        )
        return Pages(manifest.block_sizes).under(in_blocks)

    # Calls

    def _connection_to(self, ticket: Ticket) -> Connection:
        return Connection(ticket, "a publisher", following.attach, [self._position].copy)

    def _note(self) -> None:
        self._position.generation = self._mirror.generation
        if standing := self._connection.standing:
            standing.tell(following.note, self._position)

    def _ask(self, service: Service, *arguments: Any, deadline: float = math.inf) -> Steps[Any]:
        standing = yield from self._standing(self._connection, deadline)
        with _closing_as_shutdown(standing):
            call = self._connection.call(standing, service, *arguments, deadline=deadline)
            return (yield from call)

    def _ask_origins(
        self, service: Service, *arguments: Any, deadline: float = math.inf
    ) -> Steps[list[tuple[RemoteRef, Any]]]:
        """Calls all at once. Returns each reply, with a new remote reference that keeps it."""
        calls = []
        for origin, _ in self._origins:
            standing = yield from self._standing(origin, deadline)
            keeper, seconds = RemoteRef(standing.peer), deadline - time.monotonic()
            calls.append(
                (origin, keeper, keeper.call(service, standing.number, *arguments, seconds=seconds))
            )
        replies = []
        for origin, keeper, reply in calls:
            with _closing_as_shutdown(keeper):
                replies.append((keeper, (yield from origin.outcome(reply))))
        return replies

    def _standing(self, connection: Connection, deadline: float) -> Steps[RemoteRef]:
        """Returns the remote reference that stands for this subscriber."""
        if connection.ending == CLOSED_THERE:
            raise ShutDown(f"the publisher's process {CLOSED_THERE}")
        try:
            return (yield from connection.remote_ref(deadline))
        except StaleHandleError:
            raise ShutDown("the publisher has closed") from None

    def _by_rank(self, replies: Sequence[Sequence[Any]]) -> list[Any]:
        """Orders the origins' replies, which have an entry for each of their ranks."""
        found: dict[int, Any] = {}
        for (_, ranks), entries in zip(self._origins, replies, strict=True):
            found |= zip(ranks, entries, strict=True)
        return [found[rank] for rank in range(len(found))]


@contextlib.contextmanager
def _closing_as_shutdown(remote_ref: RemoteRef) -> Iterator[None]:
    try:
        yield
    except PeerLostError as error:
        if remote_ref.peer.close_reason == CLOSED_THERE:
            raise ShutDown(str(error)) from None
        raise
