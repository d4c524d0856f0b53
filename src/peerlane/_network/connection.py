"""`Connection`: a handle's remote reference, which is made again after its session has ended."""

import copy
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future
from typing import Any, cast

from peerlane._errors import ClosedError
from peerlane._network.client import RemoteRef
from peerlane._network.server import Service
from peerlane._runtime.waiting import Steps, Turns, result_of
from peerlane._sharing import hosts, rendezvous
from peerlane._sharing.offers import Ticket


class Connection:
    def __init__(
        self, ticket: Ticket, subject: str, attach: Service, identity: Callable[[], Sequence[Any]]
    ) -> None:
        """Begins each new reference by calling `attach`, with the key and `identity()`."""
        rendezvous.check_version(ticket.version, subject)
        self._ticket, self._subject, self._attach = ticket, subject, attach
        self._identity = identity
        self.closed = False
        self.greeting: Any = None
        """What `attach` has answered."""
        self._remote_ref: RemoteRef | None = None
        self._replies: set[Future[Any]] = set()
        self._connecting = Turns()

    @property
    def ending(self) -> str | None:
        """Why its last connection has ended, if it has."""
        return remote_ref.peer.close_reason if (remote_ref := self._remote_ref) else None

    @property
    def standing(self) -> RemoteRef | None:
        """Its remote reference, if it has one that has not lapsed."""
        remote_ref = self._remote_ref
        return remote_ref if remote_ref and not remote_ref.has_lapsed else None

    def check_open(self) -> None:
        if self.closed:
            raise ClosedError(f"this handle of {self._subject} is closed")

    def remote_ref(self, deadline: float = math.inf) -> Steps[RemoteRef]:
        self.check_open()
        return self.standing or (yield from self._connecting.take(self._connect(deadline)))

    def call(
        self, remote_ref: RemoteRef, service: Service, *arguments: Any, deadline: float = math.inf
    ) -> Steps[Any]:
        """The service keeps the deadline. Here it counts only for a host that is lost already."""
        reply = remote_ref.call(service, *arguments, seconds=deadline - time.monotonic())
        return (yield from self.outcome(reply))

    def outcome(self, reply: Future[Any]) -> Steps[Any]:
        """Waits for the reply to a call, until this is closed."""
        self._replies.add(reply)
        try:
            self.check_open()
            return (yield from result_of(reply, "another host"))
        except CancelledError:
            self.check_open()
            raise
        except Exception as error:
            # The reply keeps its error, whose traceback would keep the reply and all callers.
            raise copy.copy(error.with_traceback(None)) from None
        finally:
            self._replies.discard(reply)

    def close(self) -> None:
        self.closed, self._remote_ref = True, None
        for reply in list(self._replies):
            reply.cancel()

    def _connect(self, deadline: float) -> Steps[RemoteRef]:
        if (remote_ref := self.standing) is None:
            network = hosts.network_to(address := self._ticket.address, self._subject)
            remote_ref = cast(RemoteRef, network.remote_ref(cast(hosts.Address, address)))
            identity = self._ticket.key, *self._identity()
            self.greeting = yield from self.call(
                remote_ref, self._attach, *identity, deadline=deadline
            )
            self.check_open()
            self._remote_ref = remote_ref
        return remote_ref
