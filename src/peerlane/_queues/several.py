"""`wait`: waits for a message on any of several queues."""

import time
from collections.abc import Iterable
from queue import Empty
from typing import TypeVar

from peerlane import _native
from peerlane._channels.watcher import SWEEP_SECONDS
from peerlane._errors import PeerlaneError, refuse_green_threads
from peerlane._native import Role
from peerlane._queues.local import LocalQueue
from peerlane._queues.queue import P2PMessageQueue, backend_of
from peerlane._runtime.waiting import deadline_of

_Queue = TypeVar("_Queue", bound=P2PMessageQueue)

_POLL_SECONDS = 5e-3  # a queue on another host has to be asked


def wait(queues: Iterable[_Queue], timeout: float | None = None) -> list[_Queue]:
    """Waits until `get` would not block on at least one of several queues.

    The `get` that follows can still raise, for example after a shutdown or a sender's death. It can
    also block, if another receiver takes the message first.

    Args:
        queues: Peerlane queues of any kind.
        timeout: The most seconds to wait, or None for no limit.

    Returns:
        The queues that are ready, or an empty list after the timeout.

    Raises:
        ValueError: There is neither a queue nor a timeout.

    Example:
        ```python
        requests, commands = pl.Queue(), pl.Queue()
        commands.put("stop")
        assert pl.wait([requests, commands], timeout=10) == [commands]
        ```
    """
    listed, deadline = list(queues), deadline_of(True, timeout)
    for each in (each for each in listed if not isinstance(each, P2PMessageQueue)):
        raise TypeError(f"wait takes Peerlane's queues, not {each!r}")
    if not listed and timeout is None:
        raise ValueError("there is no queue to wait for; pass some, or a timeout")
    local = [each for each in map(backend_of, listed) if isinstance(each, LocalQueue)]
    while True:
        channels = [each.endpoint.join(Role.RECEIVES, deadline).channel for each in local]
        awaited = [(each, Role.RECEIVES, each.arm(Role.RECEIVES)) for each in channels]
        if (ready := list(filter(_is_ready, listed))) or (left := deadline - time.monotonic()) <= 0:
            return ready
        refuse_green_threads()
        most = SWEEP_SECONDS if len(local) == len(listed) else _POLL_SECONDS
        _native.sleep_on_all(awaited, _native.arm_watcher(), min(left, most))


def _is_ready(queue: P2PMessageQueue) -> bool:
    if isinstance(backend := backend_of(queue), LocalQueue):
        return backend.endpoint.has_news() or not queue.empty()
    try:
        if queue.empty():
            queue.peek(False)  # which tells of a shutdown
    except Empty:
        return False
    except PeerlaneError:
        pass
    return True
