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
    """This queue replaces `multiprocessing.Queue`, under every start method.

    It needs no fabric, and has every method of `P2PMessageQueue`. There is no feeder thread, so a
    message is safe once `put` returns, and an object that cannot be pickled raises in `put`.

    The reducers of `multiprocessing` apply: connections can be sent, and tensors in shared or GPU
    memory go by reference. NumPy arrays are copied out of the queue when they are received, so that
    a later fork does not share them.

    Args:
        maxsize: The most messages that can wait. With 0 or less there is no limit.
        peer_lost: Whether a call that would block raises `PeerLostError` when a process at the
            other end has been killed.
        ctx: Ignored. It is accepted because `multiprocessing` has it.

    Example:
        ```python
        queue = pl.Queue[int](maxsize=8)  # the type is optional
        queue.put(1)
        assert queue.get() == 1
        ```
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
        """Sends a copy of a message, and waits for room if the queue is full.

        You may change the message as soon as `put` returns.

        Args:
            message: Any picklable object.
            block: Whether to wait for room.
            timeout: The most seconds to wait, or None for no limit.
            obj: The message, under the name that `multiprocessing` gives it.

        Raises:
            queue.Full: No room came in time. Nothing was sent.
            ShutDown: The queue has been shut down.
            PeerLostError: The queue has `peer_lost=True` and is full, and a receiving process has
                been killed.
        """
        if (message is _NOT_GIVEN) == (obj is _NOT_GIVEN):
            raise TypeError("put() takes one message")
        super().put(obj if message is _NOT_GIVEN else message, block, timeout)

    def put_nowait(self, obj: Message) -> None:
        """Sends a message as `put` does, but raises `queue.Full` instead of waiting for room."""
        self.put(obj, False)

    def join_thread(self) -> None:
        """Does nothing, because a message is in the queue once `put` returns."""

    def cancel_join_thread(self) -> None:
        """Does nothing, because no process ever waits for its messages to be read."""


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
    """Returns a `multiprocessing` context whose `Queue` is `peerlane.Queue`.

    Everything else in the context is standard. Pass it to code that makes its own queues, such as a
    `DataLoader` with `multiprocessing_context=`.

    Args:
        method: `"fork"`, `"spawn"` or `"forkserver"`, or None for the default start method.

    Raises:
        ValueError: There is no such start method.
    """
    import multiprocessing  # too slow for `import peerlane`

    return cast("_Context", _context_like(multiprocessing.get_context(method)))


@functools.cache
def _context_like(standard: "BaseContext") -> "BaseContext":
    class Context(type(standard)):  # type: ignore[misc]
        def __repr__(self) -> str:
            return f"<Context for {self.get_start_method()!r}, with Peerlane's Queue>"

        def Queue(self, maxsize: int = 0, *, peer_lost: bool = False) -> Queue:  # noqa: N802
            return Queue(maxsize, peer_lost=peer_lost)

        def get_context(self, method: str | None = None) -> "BaseContext":
            return self if method is None else get_context(method)

        def __reduce__(self) -> tuple[object, tuple[str]]:
            return get_context, (self.get_start_method(),)

    return Context()
