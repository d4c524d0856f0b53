"""`Ranks`: how the ranks of a publisher find each other, and subscribers find them all.

Each rank serves a name of its own, and then greets all others. So of any two, the later one greets
the earlier, and they swap their slots' descriptors. Any rank can then give out all slots.

Ranks on other hosts are known through a `Link`, if the network has `names`.
"""

import contextlib
import json
import os
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

from peerlane._arguments import at_least
from peerlane._arrays import dtensors
from peerlane._channels import file
from peerlane._channels.options import Spec
from peerlane._errors import ClosedError, NotUpError, PeerLostError, starting_threads
from peerlane._native import Role
from peerlane._runtime.waiting import Pause, Steps, calling
from peerlane._sharing import hosts, offers, rendezvous
from peerlane._sharing.offers import Offer, Ticket
from peerlane._versions.progress import Progress
from peerlane._versions.slot import AnySlot, RemoteSlot, Slot, Status

_Found = TypeVar("_Found")

_GREETING_SECONDS = 0.5  # after which `publish` leaves a rank that is stopped to answer later


@dataclass(frozen=True, repr=False)
class PublisherHandle:
    """A handle is a small, picklable reference to a publisher.

    Take it from `Publisher.handle`, send it to another process, and pass it to `peerlane.subscribe`
    there. It works for as long as the publisher is open, and does not keep the publisher alive.
    Treat its fields as opaque.
    """

    ticket: Ticket
    """Tells `subscribe` how to reach the publisher's process."""
    spec: Spec
    """Describes the shared memory through which the publisher announces its versions."""

    def __repr__(self) -> str:
        return f"<PublisherHandle {self.ticket.key[:8]}>"


class Place(NamedTuple):
    """Which rank of which run a process is."""

    rank: int
    ranks: int
    run: str

    @classmethod
    def of(cls, rank: Any, ranks: Any, run: Any, has_dtensors: bool) -> "Place | None":
        """Checks the arguments of `publish`. Returns None for a publisher that has no ranks."""
        if has_dtensors:
            default = dtensors.default_rank()
            rank, ranks = (
                default[0] if rank is None else rank,
                default[1] if ranks is None else ranks,
            )
        if rank is None and ranks is None:
            return None
        if rank is None or ranks is None:
            raise ValueError("pass both rank and ranks, or neither")
        if at_least(0, "rank", rank) >= at_least(1, "ranks", ranks):
            raise ValueError(f"there is no rank {rank} among {ranks} ranks, which count from 0")
        if run is None:
            run = [os.environ.get(f"TORCHELASTIC_{each}") for each in ("RUN_ID", "RESTART_COUNT")]
        return cls(int(rank), int(ranks), str(run))


class Link(Protocol):
    """Exchanges a rank's status with those on other hosts, and keeps their slots up to date."""

    first_handle: PublisherHandle | None
    """Rank 0's, once it is known. Subscribers reach all ranks through that one."""
    is_looking: bool
    """Whether its first attempt to find rank 0 is still under way."""

    def report(self, status: Status) -> None: ...


class Ranks(Offer):
    """The slots of all ranks, as one of them knows them."""

    link: Link | None = None

    def __init__(self, own: Slot, place: Place | None, first: int) -> None:
        """Prepares to meet the others, whose first version must have the number `first` too."""
        super().__init__(identity_of(own.endpoint.file))
        self.own, self._place, self.first = own, place, first
        self.rank, count, _ = place or (0, 1, "")
        self.slots: list[AnySlot | None] = [own if n == self.rank else None for n in range(count)]
        self.failure: Exception | None = None
        """What a greeting has met with."""
        self._spec, self._process = own.endpoint.spec, os.getpid()
        self.lock, self._servers = threading.RLock(), list[hosts.Closable]()
        self._has_left = False
        own.endpoint.before_leaving = self._mark_closed

    @property
    def span_hosts(self) -> bool:
        return any(isinstance(slot, RemoteSlot) for slot in self.slots)

    @property
    def has_silent_rank(self) -> bool:
        return any(isinstance(s, RemoteSlot) and not s.has_publisher() for s in self.slots)

    def announce(self) -> Steps[PublisherHandle]:
        name, handle = self._spec.options.name, PublisherHandle(self.ticket(self), self._spec)
        if name and self._place:
            self._serve_own_name()
        if name and self.rank == 0:
            self._servers.append(self.serve("publisher", name, self._spec))
        if name and (network := hosts.network) and network.names:
            if self._place and self._place.ranks > 1:
                self.link = link = network.link_ranks(self, self._place, handle)
                self.own.on_status = link.report
            if self.rank == 0:
                entry = "publisher", name, handle, self.is_running
                self._servers.append((yield from calling(network.names.enter, *entry)))
        if name and self._place:
            yield from self._greet_all()
        return handle

    @contextlib.contextmanager
    def answer(self) -> Iterator[tuple[object, list[int]]]:
        """Gives what `open_files` takes; or if the ranks are on several hosts, rank 0's handle."""
        if self.span_hosts and self.link:
            yield self.link.first_handle, []
            return
        try:
            files = [slot.endpoint.file if isinstance(slot, Slot) else None for slot in self.slots]
        except ClosedError:
            raise LookupError from None
        listed = [memory and (memory.key, len(memory.fds)) for memory in files]
        yield listed, [fd for memory in files if memory for fd in memory.fds]

    def reader_of(self, rank: int) -> AnySlot | None:
        """Returns a rank's slot as a subscriber sees it, which outlasts `close`."""
        if not isinstance(slot := self.slots[rank], Slot):
            return slot
        return Slot(slot.endpoint.file, self._spec, Role.RECEIVES, "Subscriber")

    def remote_slot(self, rank: int) -> RemoteSlot | None:
        """Returns the slot of a rank on another host, unless one on this host has that number."""
        with self.lock:
            if self.slots[rank] is None:
                self.slots[rank] = RemoteSlot()
                with contextlib.suppress(ClosedError):
                    self.own.notify(Role.RECEIVES)
            return slot if isinstance(slot := self.slots[rank], RemoteSlot) else None

    def check_agreement(self, rank: int, count: int, first: int) -> None:
        for what, theirs, own in ("ranks", count, len(self.slots)), ("version", first, self.first):
            if theirs != own:
                raise ValueError(
                    f"rank {rank} publishes with {what}={theirs}, and rank {self.rank} with "
                    f"{what}={own}; pass the same on all"
                )

    def is_running(self) -> bool:
        try:
            return Progress(self.slots).ending() is None
        except ClosedError:
            return False

    def leave(self) -> None:
        """Frees its names for another run."""
        self._has_left = True
        while self._servers:
            self._servers.pop().close()

    def close(self) -> None:
        if self._process != os.getpid():  # another thread may have held it at the fork
            self.lock = threading.RLock()
        self.own.close()
        self.leave()
        self.link = self.own.on_status = None
        with self.lock:
            for slot in filter(None, self.slots):
                slot.close()

    def _mark_closed(self) -> None:
        if self._process == os.getpid():
            self.withdraw()
            with (
                self.lock,
                contextlib.suppress(ClosedError),
            ):  # by another thread, which has done this
                self.own.set_status(self.own.status()._replace(is_closed=True))

    # Meeting

    def _address(self, rank: int) -> str:
        assert self._place is not None
        return json.dumps([self._spec.options.name, self._place.run, rank])

    def _serve_own_name(self) -> None:
        try:
            self._servers.append(offers.serve("rank", self._address(self.rank), self._welcome))
        except ValueError:
            raise given_twice(self.rank, self._spec.options.name) from None

    def _greet_all(self) -> Steps[None]:
        # One more than there should be, which would show that the ranks disagree on their number.
        others = [rank for rank in range(len(self.slots) + 1) if rank != self.rank]
        threads = [
            threading.Thread(target=self._greet, args=[rank], name="peerlane-ranks", daemon=True)
            for rank in others
        ]
        with starting_threads():
            for thread in threads:
                thread.start()
        deadline = time.monotonic() + _GREETING_SECONDS
        while time.monotonic() < deadline and (
            any(map(threading.Thread.is_alive, threads)) or (self.link and self.link.is_looking)
        ):
            yield Pause(1e-3)
        if self.failure:
            raise self.failure

    def _greet(self, rank: int) -> None:
        while not self._has_left:
            try:
                memory = self.own.endpoint.file
                greeting = json.dumps([self.rank, len(self.slots), self.first, memory.key])
                address, subject = f"rank {self._address(rank)}", f"rank {rank}"
                key, fds = rendezvous.ask(address, greeting, subject, memory.fds)
                self._admit(rank, file.adopt(key, fds))
            except PeerLostError:  # it is stopped
                continue
            except (LookupError, ClosedError):  # it will greet this one when it starts
                pass
            except Exception as error:
                self.failure = error.with_traceback(None)
            return

    @contextlib.contextmanager
    def _welcome(self, greeting: str, fds: list[int]) -> Iterator[tuple[object, list[int]]]:
        rank, count, first, key = json.loads(greeting)
        memory = file.adopt(key, list(map(os.dup, fds)))
        self.check_agreement(rank, count, first)
        self._admit(rank, memory)
        with self.own.endpoint.file.answer() as reply:
            yield reply

    def _admit(self, rank: int, memory: file.ChannelFile) -> None:
        """Raises `LookupError` once a rank has been killed: a newcomer is then of another run."""
        with self.lock:
            if self._has_left or self.own.endpoint.closed:
                raise LookupError(rank)
            if isinstance(known := self.slots[rank], Slot) and known.endpoint.file is memory:
                return
            met = filter(None, self.slots)
            if known or any(not (s.has_publisher() or s.status().is_closed) for s in met):
                raise LookupError(rank)
            self.slots[rank] = Slot(memory, self._spec, Role.RECEIVES, "Publisher")
            self.own.notify(Role.RECEIVES)


def open_files(listed: list[Any], fds: list[int]) -> list[file.ChannelFile | None]:
    """Adopts the files that `Ranks.answer` has given."""
    remaining = iter(fds)
    return [
        entry and file.adopt(entry[0], [next(remaining) for _ in range(entry[1])])
        for entry in listed
    ]


def identity_of(memory: file.ChannelFile) -> str:
    """Returns the key of the rank that has this slot. Rank 0's tells its run from all others."""
    return f"{memory.key}-ranks"


def all_up(found: list[_Found | None], name: str | None) -> list[_Found]:
    """Returns what has been found of each rank, or raises if any has not started."""
    if missing := [rank for rank, each in enumerate(found) if each is None]:
        raise NotUpError(
            f"the publisher {name!r} still lacks {named(missing)} of {len(found)}; start all its "
            "ranks, or subscribe with wait="
        )
    return [each for each in found if each is not None]


def given_twice(rank: int, name: str | None) -> ValueError:
    return ValueError(
        f"rank {rank} of {name!r} is given twice; give each process its own rank, and end those "
        "of an earlier run, or pass another run="
    )


def named(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"
