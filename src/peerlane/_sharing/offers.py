"""Tickets, with which another process can fetch a thing for as long as this one has it."""

import contextlib
import errno
import os
import sys
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from peerlane._errors import StaleHandleError
from peerlane._runtime import process
from peerlane._sharing import hosts, rendezvous
from peerlane._sharing.hosts import Address
from peerlane._sharing.rendezvous import PATIENCE_SECONDS, Answer, Answerer, Server


@dataclass(frozen=True)
class Ticket:
    version: int
    server: str
    key: str
    host: str
    address: Address | None
    """For other hosts, if the network was on."""
    hold: str = ""
    """Ends the hold on an argument of a `Process`."""

    @property
    def is_remote(self) -> bool:
        return self.host != hosts.this_host()

    def redeem(self, subject: str) -> tuple[Any, list[int]]:
        rendezvous.check_version(self.version, subject)
        if self.is_remote:
            raise hosts.out_of_reach(subject)
        try:
            return rendezvous.ask(self.server, f"{self.key} {self.hold}", subject)
        except LookupError:
            raise StaleHandleError(
                f"the handle of {subject} is stale: the process that made it has closed that, or "
                "has ended; keep it until the other process has opened the handle"
            ) from None


class Offer:
    """A thing that can be fetched, from its first ticket until it is withdrawn or dropped."""

    def __init__(self, key: str | None = None) -> None:
        self.key = key or os.urandom(12).hex()
        self._server: Server | None = None

    def answer(self) -> Answer:
        raise NotImplementedError

    def ticket(self, holder: object) -> Ticket:
        """While a `Process` is being started, `holder` is kept until its child has the thing."""
        self._server = _own_server()
        _offers[self.key] = self
        hold = ""
        if starting := process_being_started():
            _holds[hold := os.urandom(8).hex()] = holder
            weakref.finalize(starting, _holds.pop, hold, None).atexit = False
        place = hosts.this_host(), hosts.network.address if hosts.network else None
        return Ticket(rendezvous.VERSION, self._server.name, self.key, *place, hold)

    def serve(self, kind: str, name: str, extra: object) -> Server:
        """Lets `look_up` find the thing, with `extra`, for as long as the server lives."""

        @contextlib.contextmanager
        def answer(*_: object) -> Iterator[tuple[object, list[int]]]:
            with self.answer() as (reply, fds):
                yield (reply, extra), fds

        return serve(kind, name, answer)

    def withdraw(self) -> None:
        _offers.pop(self.key, None)
        self._server = None


_lock = threading.RLock()
_offers: "weakref.WeakValueDictionary[str, Offer]" = weakref.WeakValueDictionary()
_holds: dict[str, object] = {}
_servers: "weakref.WeakValueDictionary[int, Server]" = weakref.WeakValueDictionary()


def own(key: str) -> Offer | None:
    return _offers.get(key)


def process_being_started() -> object:
    """What stands for the `Process` whose arguments this thread is pickling, if it is."""
    context = sys.modules.get("multiprocessing.context")
    return context and context.get_spawning_popen()


def serve(kind: str, name: str, answer: Answerer) -> Server:
    try:
        return Server(f"{kind} {name}", answer)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        raise ValueError(f"the name {name!r} is taken by a {kind}; choose another") from None


def look_up(kind: str, name: str, patience: float = PATIENCE_SECONDS) -> tuple[Any, list[int]]:
    try:
        return rendezvous.ask(f"{kind} {name}", "", f"the {kind} {name!r}", patience=patience)
    except LookupError:
        raise StaleHandleError(f"no {kind} is named {name!r}; {remedy_for_absent(kind)}") from None


def remedy_for_absent(kind: str) -> str:
    patience = ", or subscribe with a longer wait=" if kind == "publisher" else ""
    return f"check the name, and that its process is running and still holds it{patience}"


def _own_server() -> Server:
    with _lock:
        server = _servers.get(os.getpid())
        if server is None:
            server = _servers[os.getpid()] = Server(f"process {os.urandom(12).hex()}", _answer)
        return server


@contextlib.contextmanager
def _answer(request: str, fds: list[int]) -> Iterator[tuple[object, list[int]]]:
    key, _, hold = request.partition(" ")
    try:
        with _offers[key].answer() as reply:
            yield reply
    finally:
        _holds.pop(hold, None)


def _start_afresh() -> None:
    global _lock
    _lock = threading.RLock()
    _offers.clear()
    _holds.clear()


process.on(process.InChild.MODULES, _start_afresh)
