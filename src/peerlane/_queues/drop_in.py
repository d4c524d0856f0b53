"""Stand-ins for `multiprocessing.Queue` and `multiprocessing.get_context`."""

import functools
import math
import numbers
import os
import weakref
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from peerlane._arguments import integer
from peerlane._channels import file
from peerlane._channels.options import (
    UNBOUNDED,
    Destination,
    P2PMessageQueueOptions,
    QueueMode,
    Spec,
)
from peerlane._native import Parcel, Role, View
from peerlane._queues.queue import P2PMessageQueue

if TYPE_CHECKING:
    from multiprocessing.context import BaseContext


class Queue(P2PMessageQueue):
    """Does what `multiprocessing.Queue` does, under every start method, without a feeder thread.

    So an object that cannot be pickled raises in `put`. With `peer_lost`, a call that would block
    raises `PeerLostError` when a process at the other end has been killed.
    """

    def __init__(self, maxsize: int = 0, *, peer_lost: bool = False, ctx: object = None) -> None:
        capacity = max(0, integer("maxsize", maxsize)) or UNBOUNDED
        options = P2PMessageQueueOptions(capacity=capacity, max_bytes=UNBOUNDED)
        host = Destination("cpu:0", True, QueueMode.DIRECT)
        spec = Spec(
            0, "cpu:0", (host,), False, options, reports_deaths=peer_lost, like_multiprocessing=True
        )
        super().__init__(file.create(1, for_gpus=False), spec)
        self._join()

    @property
    def _maxsize(self) -> int:  # programs read it, since there is no public way
        return self.capacity

    def put_nowait(self, obj: Any) -> None:
        self.put(obj, False)

    def join_thread(self) -> None:
        """Does nothing: a message is in the queue once `put` returns."""

    def cancel_join_thread(self) -> None:
        """Does nothing: no process ever waits for its messages to be read."""

    def _deadline(self, block: object, timeout: Any) -> float:
        overdue = isinstance(timeout, numbers.Real) and timeout < 0
        return super()._deadline(block, 0 if overdue else timeout)

    # For a sender that cannot use `loan`, because other code calls `put`.

    def _lend(self, nbytes: int) -> NDArray[np.uint8]:
        """Memory of the queue. The first array to be put that covers it exactly goes uncopied."""
        parcel = self._join(Role.SENDS)[0].new_parcel(nbytes, math.inf)
        memory = np.ndarray(nbytes, np.uint8, parcel)
        self._lent[os.getpid(), parcel.address, nbytes] = memory
        return memory

    @functools.cached_property
    def _lent(self) -> "weakref.WeakValueDictionary[tuple[int, int, int], Any]":
        """By process, since a forked child does not hold its parent's blocks."""
        return weakref.WeakValueDictionary()

    def _take_back(self, array: View) -> Parcel | None:
        key = os.getpid(), array.address, array.nbytes
        memory = self._lent.pop(key, None) if array.contiguous else None
        return None if memory is None else memory.base

    def _put(self, message: Any, block: object, timeout: Any) -> None:
        if not self._lent:
            super()._put(message, block, timeout)
            return
        kind, payload, arrays = self._pack(message)
        in_place = list(map(self._take_back, arrays))
        copied = [array for array, parcel in zip(arrays, in_place, strict=True) if parcel is None]
        cargo = self._join(Role.SENDS)[1]
        letter = cargo.load((kind, payload, copied), self._deadline(block, timeout))
        for position, parcel in enumerate(in_place):
            if parcel is not None:
                letter.parcels.insert(position, parcel)
                letter.weight += arrays[position].nbytes
        self._post(letter)


def get_context(method: str | None = None) -> "BaseContext":
    """A context of `multiprocessing` in which `Queue`, and nothing else, is Peerlane's."""
    import multiprocessing  # too slow for `import peerlane`

    return _context_like(multiprocessing.get_context(method))


@functools.cache
def _context_like(standard: "BaseContext") -> "BaseContext":
    class Context(type(standard)):  # type: ignore[misc]
        def __repr__(self) -> str:
            return f"<Context for {self.get_start_method()!r}, with Peerlane's Queue>"

        def Queue(self, maxsize: int = 0) -> Queue:  # noqa: N802
            return Queue(maxsize)

        def get_context(self, method: str | None = None) -> "BaseContext":
            return self if method is None else get_context(method)

        def __reduce__(self) -> tuple[object, tuple[str]]:
            return get_context, (self.get_start_method(),)

    return Context()
