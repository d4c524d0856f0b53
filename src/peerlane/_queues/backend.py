"""What `P2PMessageQueue` needs of a queue: a local one, another host's, or a Ray actor's."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from peerlane._arrays.buffer import P2PBuffer
from peerlane._channels.endpoint import Endpoint
from peerlane._channels.options import QueueMode, Spec
from peerlane._runtime.waiting import Steps

NO_LOANS = "a queue of records has no loans; use put_many()"


@dataclass(frozen=True)
class QueueStatistics:
    """These are the counters of a queue, over all processes.

    A broadcast's sending end adds up the counts of all its readers.
    """

    sent: int
    """This many messages have been sent."""
    received: int
    """This many messages have been received."""
    dropped: int
    """This many were dropped: by `backpressure`, by `clear`, or for a reader that has gone."""
    bytes: int
    """This is the total size of the messages that were sent."""
    direct: int
    """This many messages were sent without staging."""
    staged: int
    """This many messages were staged through host memory."""
    latency: float
    """This is the mean time from `put` to `get` in seconds, sampled at every 64th message."""
    latency_samples: int = 0
    """`latency` is the mean of this many samples."""


class Loan(NamedTuple):
    """A buffer for a sender to fill."""

    buffer: P2PBuffer
    send: Callable[[Any, float], Steps[None]]
    """Sends it once it is filled, with its `meta`, by a deadline."""


class Backend(Protocol):
    """The calls from which all others are derived. A deadline of 0 means not to wait."""

    @property
    def spec(self) -> Spec: ...
    @property
    def reader(self) -> int | None: ...
    @property
    def mode(self) -> QueueMode: ...
    @property
    def closed(self) -> bool: ...
    @property
    def identity(self) -> object:
        """What all handles of this queue have in common, and those of no other."""

    @property
    def deadline(self) -> Callable[[object, Any], float]:
        """Turns a call's `block` and `timeout` into its deadline."""

    def describe(self) -> str:
        """Returns the text for a `repr`, without waiting for anything."""

    def check_open(self) -> None: ...
    def open_reader(self, number: int) -> "Backend": ...
    def stream_endpoints(self) -> tuple[Endpoint, Endpoint]:
        """Returns the endpoint of its messages, and that of its streams."""

    def send_one(self, message: Any, deadline: float) -> Steps[None]: ...
    def send_many(self, messages: Any, deadline: float) -> Steps[None]:
        """Sends messages in order. If it raises, the error's `sent` counts those that have gone."""

    def lend(self, shape: Any, dtype: Any, deadline: float) -> Steps[Loan]: ...
    def receive_one(self, deadline: float, peek: bool) -> Steps[Any]: ...
    def receive_many(self, most: int, deadline: float) -> Steps[Any]: ...

    def capacity(self) -> int: ...
    def qsize(self) -> int: ...
    def full(self) -> bool: ...
    def clear(self) -> int: ...
    def shutdown(self, immediate: bool) -> None: ...
    def cleanup(self) -> int: ...
    def statistics(self) -> QueueStatistics: ...
    def close(self) -> None: ...


class Forwarding:
    """The base of a backend that passes calls on to another: those on the whole queue, by name."""

    def reduce(self, kind: type) -> tuple[object, ...]:
        """Returns the `__reduce__` of a handle of this class."""
        raise NotImplementedError

    def ask(self, name: str, *arguments: Any) -> Any:
        raise NotImplementedError

    def capacity(self) -> int:
        return int(self.ask("capacity"))

    def qsize(self) -> int:
        return int(self.ask("qsize"))

    def full(self) -> bool:
        return bool(self.ask("full"))

    def clear(self) -> int:
        return int(self.ask("clear"))

    def shutdown(self, immediate: bool) -> None:
        self.ask("shutdown", immediate)

    def cleanup(self) -> int:
        return int(self.ask("cleanup"))

    def statistics(self) -> QueueStatistics:
        return self.ask("statistics")  # type: ignore[no-any-return]
