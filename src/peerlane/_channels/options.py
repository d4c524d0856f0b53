"""The options of a queue, and the `Spec` by which every process opens a channel."""

import enum
import numbers
from dataclasses import dataclass, replace
from typing import Any, Literal, TypedDict

from peerlane._arguments import GIB, at_least, integer, member
from peerlane._arrays import dtypes
from peerlane._runtime.waiting import deadline_of

UNBOUNDED = 1 << 62


class QueueMode(enum.StrEnum):
    ADAPTIVE = enum.auto()
    """The best of the others."""
    DIRECT = enum.auto()
    """The sender writes arrays into the destination's memory."""
    HOST_STAGED = enum.auto()
    """The sender writes them into host memory, and a receiver on a GPU takes them from there."""
    RDMA = enum.auto()
    """For a receiver on another host, where the destination names a device of that host."""


class Backpressure(enum.StrEnum):
    """What `put` does when the queue is full."""

    BLOCK = enum.auto()
    DROP_OLDEST = enum.auto()
    DROP_NEW = enum.auto()
    GROW = enum.auto()
    """Doubles the bound that is in the way."""


QueueModeLike = QueueMode | Literal["adaptive", "direct", "host_staged", "rdma"]
BackpressureLike = Backpressure | Literal["block", "drop_oldest", "drop_new", "grow"]


@dataclass(frozen=True, kw_only=True)
class P2PMessageQueueOptions:
    capacity: int = 1024
    """In messages."""
    max_bytes: int = GIB
    """Of all waiting messages together. An empty queue admits one message of any size."""
    dtype: Any = None
    """Makes the messages fixed-size records."""
    mode: QueueModeLike = QueueMode.ADAPTIVE
    backpressure: BackpressureLike = Backpressure.BLOCK
    verify: bool = False
    """Check each message against a checksum when it is taken."""
    name: str | None = None
    """Lets `peerlane.open_queue` find it."""

    def __post_init__(self) -> None:
        if self.name is not None and not (isinstance(self.name, str) and self.name):
            error = ValueError if isinstance(self.name, str) else TypeError
            raise error(f"name must be a string that is not empty, not {self.name!r}")
        checked = {
            "capacity": min(at_least(1, "capacity", self.capacity), UNBOUNDED),
            "max_bytes": min(at_least(1, "max_bytes", self.max_bytes), UNBOUNDED),
            "dtype": None if self.dtype is None else dtypes.resolve(self.dtype),
            "mode": member(QueueMode, "mode", self.mode),
            "backpressure": member(Backpressure, "backpressure", self.backpressure),
        }
        for field, value in checked.items():
            object.__setattr__(self, field, value)


class QueueKeywords(TypedDict, total=False):
    """The fields of `P2PMessageQueueOptions`, as the keywords of a call."""

    capacity: int
    max_bytes: int
    dtype: Any
    mode: QueueModeLike
    backpressure: BackpressureLike
    verify: bool
    name: str | None


@dataclass(frozen=True)
class Destination:
    device: str
    """An id that means the same in every process."""
    on_host: bool
    mode: QueueMode


@dataclass(frozen=True)
class Spec:
    index: int
    """Of the queue in its file."""
    source: str
    destinations: tuple[Destination, ...]
    broadcast: bool
    options: P2PMessageQueueOptions
    reports_deaths: bool = True
    like_multiprocessing: bool = False
    """Its reducers apply, and it takes no fabric's memory or threads."""
    copies_ndarrays: bool = False
    """NumPy arrays arrive in memory that a fork does not share."""
    of_pieces: bool = False
    """It carries the streams of the queue that has its index."""

    @property
    def region(self) -> int:
        """The number of the channel's region of its file."""
        return 2 * self.index + self.of_pieces

    def deadline(self, block: object, timeout: Any) -> float:
        """Returns a call's deadline. `multiprocessing` takes a negative timeout for 0."""
        is_overdue = self.like_multiprocessing and isinstance(timeout, numbers.Real) and timeout < 0
        return deadline_of(block, 0 if is_overdue else timeout)

    def reader(self, number: int) -> int:
        """The number, checked."""
        number = integer("a reader's number", number)
        if not self.broadcast:
            raise TypeError("only a broadcast has readers; call get() on the queue itself")
        if not 0 <= number < len(self.destinations):
            raise IndexError(f"there is no reader {number} among {len(self.destinations)}")
        return number

    def for_pieces(self) -> "Spec":
        """A stream keeps its own pace, so this has no bounds."""
        options = P2PMessageQueueOptions(
            capacity=UNBOUNDED, max_bytes=UNBOUNDED, verify=self.options.verify
        )
        plain = {"reports_deaths": False, "like_multiprocessing": False, "copies_ndarrays": False}
        return replace(self, options=options, of_pieces=True, **plain)  # type: ignore[arg-type]
