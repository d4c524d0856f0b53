"""A handle's standing claim on another host, which is made again if its connection ends."""

import math
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from typing import Any, cast

from peerlane._errors import ClosedError
from peerlane._network.client import Claim
from peerlane._network.server import Service
from peerlane._runtime.waiting import Steps, Turns, result_of
from peerlane._sharing import hosts, rendezvous
from peerlane._sharing.offers import Ticket


class Line:
    def __init__(
        self, ticket: Ticket, subject: str, attach: Service, identity: Callable[[], tuple[Any, ...]]
    ) -> None:
        """Each new claim begins with a call of `attach`, with the ticket's key and `identity()`."""
        rendezvous.check_version(ticket.version, subject)
        self._ticket, self._subject, self._attach = ticket, subject, attach
        self._identity = identity
        self.closed = False
        self.greeting: Any = None
        """What `attach` has answered."""
        self._claim: Claim | None = None
        self._replies: set[Future[Any]] = set()
        self._connecting = Turns()

    @property
    def ending(self) -> str | None:
        """Why its last connection has ended, if it has."""
        return claim.peer.fate if (claim := self._claim) else None

    def check_open(self) -> None:
        if self.closed:
            raise ClosedError(f"this handle of {self._subject} is closed")

    def claim(self, deadline: float = math.inf) -> Steps[Claim]:
        self.check_open()
        if (claim := self._claim) and not claim.has_lapsed:
            return claim
        return (yield from self._connecting.take(self._connect(deadline)))

    def call(
        self, claim: Claim, service: Service, *arguments: Any, deadline: float = math.inf
    ) -> Steps[Any]:
        """The service keeps the deadline. Here it counts only for a host that is lost already."""
        reply = claim.call(service, *arguments, seconds=deadline - time.monotonic())
        self._replies.add(reply)
        try:
            self.check_open()
            return (yield from result_of(reply, "another host"))
        except CancelledError:
            self.check_open()
            raise
        finally:
            self._replies.discard(reply)

    def close(self) -> None:
        self.closed, self._claim = True, None
        for reply in list(self._replies):
            reply.cancel()

    def _connect(self, deadline: float) -> Steps[Claim]:
        if (claim := self._claim) is None or claim.has_lapsed:
            network = hosts.network_to(address := self._ticket.address, self._subject)
            claim = cast(Claim, network.claim(cast(hosts.Address, address)))
            identity = self._ticket.key, *self._identity()
            self.greeting = yield from self.call(claim, self._attach, *identity, deadline=deadline)
            self.check_open()
            self._claim = claim
        return claim
