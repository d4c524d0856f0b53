"""Stand-ins for `multiprocessing.Queue` and `multiprocessing.get_context`."""

import functools
from typing import TYPE_CHECKING, Any, cast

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
from peerlane._queues.local import LocalQueue
from peerlane._queues.queue import REPLACEABLE, Message, P2PMessageQueue, backend_of

if TYPE_CHECKING:
    from multiprocessing.context import BaseContext, DefaultContext

    class _Context(DefaultContext):
        """What a type checker needs to know of a context from `get_context`."""

        def Queue(self, maxsize: int = 0) -> "Queue[Any]": ...  # type: ignore[override]  # noqa: N802


class _NotGiven:
    def __repr__(self) -> str:
        return "..."


_NOT_GIVEN: Any = _NotGiven()


class Queue(P2PMessageQueue[Message]):
    """Does what `multiprocessing.Queue` does, under every start method, without a feeder thread.

    So an object that cannot be pickled raises in `put`. With `peer_lost`, a call that would block
    raises `PeerLostError` when a process at the other end has been killed.
    """

    def __init__(self, maxsize: int = 0, *, peer_lost: bool = False, ctx: object = None) -> None:
        spec = _spec(max(0, integer("maxsize", maxsize)) or UNBOUNDED, peer_lost, copies=True)
        super().__init__(file.create(1, for_gpus=False), spec)
        cast(LocalQueue, self._backend).endpoint.join()

    @property
    def _maxsize(self) -> int:  # programs read it, since there is no public way
        return self.capacity

    def put(
        self,
        message: Message = _NOT_GIVEN,
        block: bool = True,
        timeout: float | None = None,
        *,
        obj: Message = _NOT_GIVEN,
    ) -> None:
        """Sends the message, which `multiprocessing` calls `obj`."""
        if (message is _NOT_GIVEN) == (obj is _NOT_GIVEN):
            raise TypeError("put() takes one message")
        super().put(obj if message is _NOT_GIVEN else message, block, timeout)

    def put_nowait(self, obj: Message) -> None:
        self.put(obj, False)

    def join_thread(self) -> None:
        """Does nothing: a message is in the queue once `put` returns."""

    def cancel_join_thread(self) -> None:
        """Does nothing: no process ever waits for its messages to be read."""


REPLACEABLE.append(Queue.put)


def _spec(capacity: int, peer_lost: bool, *, copies: bool) -> Spec:
    options = P2PMessageQueueOptions(capacity=capacity, max_bytes=UNBOUNDED)
    host = Destination("cpu:0", True, QueueMode.DIRECT)
    return Spec(0, "cpu:0", (host,), False, options, peer_lost, True, copies_ndarrays=copies)


def queue_for_tasks() -> P2PMessageQueue:
    """Returns a queue like `Queue()`, but that large NumPy arrays arrive uncopied."""
    return P2PMessageQueue(file.create(1, for_gpus=False), _spec(UNBOUNDED, False, copies=False))


def lend(queue: Queue, nbytes: int) -> NDArray[np.uint8]:
    """Returns memory of the queue, in which an array that is later `put` travels uncopied."""
    return cast(LocalQueue, backend_of(queue)).lend_for_put(nbytes)


def get_context(method: str | None = None) -> "_Context":
    """A context of `multiprocessing` in which `Queue`, and nothing else, is Peerlane's."""
    import multiprocessing  # too slow for `import peerlane`

    return cast("_Context", _context_like(multiprocessing.get_context(method)))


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
