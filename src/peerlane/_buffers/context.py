"""The scheduler and the pools through which queues, versions and the network do their work.

A fabric passes its own down. What has come without one, such as an unpickled queue, uses that of
the oldest fabric that is open, so that the fabric's limits and statistics hold for it too.
"""

import weakref
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from peerlane._buffers.factory import P2PBufferFactory
from peerlane._errors import ClosedError
from peerlane._topology.detector import P2PCapabilityDetector
from peerlane._transfer.scheduler import P2PTransferScheduler

_Result = TypeVar("_Result")


class Context(NamedTuple):
    buffers: P2PBufferFactory
    scheduler: P2PTransferScheduler

    @classmethod
    def of(cls, buffers: P2PBufferFactory) -> "Context":
        return cls(buffers, buffers._scheduler)

    @property
    def detector(self) -> P2PCapabilityDetector:
        return self.buffers._detector


class ContextUser:
    """Finds a context that is open, each time that one is needed."""

    def __init__(self, preferred: Context | None = None, *, borrows: bool = True) -> None:
        """Prefers one context. After that it takes a fabric's if it `borrows`, and else a spare."""
        self.preferred, self._borrows = preferred, borrows
        self._spare: Context | None = None

    def get(self) -> Context:
        if self.preferred and not self.preferred.buffers.closed:
            return self.preferred
        for buffers in list(_of_fabrics) if self._borrows else ():
            if not buffers.closed:
                return Context.of(buffers)
        if self._spare is None:  # all users share it, and the last one closes it
            shared = next(filter(None, (each._spare for each in list(_users_of_spare))), None)
            self._spare = shared or Context.of(P2PBufferFactory())
            _users_of_spare.add(self)
        return self._spare

    def run(self, work: Callable[[Context], _Result]) -> _Result:
        """Does work in a context, and again in the next if another thread closes that meanwhile."""
        while True:
            context = self.get()
            try:
                return work(context)
            except ClosedError:
                if self.get() == context:
                    raise

    def close(self) -> None:
        spare, self._spare = self._spare, None
        _users_of_spare.discard(self)
        if spare and not any(each._spare is spare for each in list(_users_of_spare)):
            spare.buffers.close()


def offer(buffers: P2PBufferFactory) -> None:
    """Lets those who have no context use this fabric's."""
    _of_fabrics[buffers] = None


def withdraw(buffers: P2PBufferFactory) -> None:
    _of_fabrics.pop(buffers, None)


_of_fabrics: "weakref.WeakKeyDictionary[P2PBufferFactory, None]" = weakref.WeakKeyDictionary()
_users_of_spare: "weakref.WeakSet[ContextUser]" = weakref.WeakSet()
