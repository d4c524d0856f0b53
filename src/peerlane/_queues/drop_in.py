"""Stand-ins for `multiprocessing.Queue` and `multiprocessing.get_context`."""

import functools
import numbers
from typing import TYPE_CHECKING, Any

from peerlane._arguments import integer
from peerlane._queues import file
from peerlane._queues.options import (
    UNBOUNDED,
    Destination,
    P2PMessageQueueOptions,
    QueueMode,
    Spec,
)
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


def get_context(method: str | None = None) -> "BaseContext":
    """A context of `multiprocessing` in which `Queue`, and nothing else, is Peerlane's."""
    import multiprocessing  # too slow for `import peerlane`

    return _context_like(multiprocessing.get_context(method))


@functools.cache
def _context_like(standard: "BaseContext") -> "BaseContext":
    class Context(type(standard)):  # type: ignore[misc]
        def Queue(self, maxsize: int = 0) -> Queue:  # noqa: N802
            return Queue(maxsize)

        def get_context(self, method: str | None = None) -> "BaseContext":
            return self if method is None else get_context(method)

        def __reduce__(self) -> tuple[object, tuple[str]]:
            return get_context, (self.get_start_method(),)

    return Context()
