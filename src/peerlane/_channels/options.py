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
    """A queue's mode says how its arrays travel. Arguments also take the names in lower case."""

    ADAPTIVE = enum.auto()
    """Peerlane chooses the best mode for the two devices."""
    DIRECT = enum.auto()
    """The sender writes arrays into the destination's memory."""
    HOST_STAGED = enum.auto()
    """The sender writes arrays into host memory, and a receiver on a GPU uploads them."""
    RDMA = enum.auto()
    """The receiver is on another host, and the destination names a device of that host."""


class Backpressure(enum.StrEnum):
    """This policy says what `put` does when the queue is full.

    Arguments also take the names in lower case, such as `"drop_oldest"`.
    """

    BLOCK = enum.auto()
    """`put` waits for room."""
    DROP_OLDEST = enum.auto()
    """`put` drops the oldest waiting messages to make room."""
    DROP_NEW = enum.auto()
    """`put` drops the new message."""
    GROW = enum.auto()
    """`put` doubles whichever of `capacity` and `max_bytes` is in the way."""


QueueModeLike = QueueMode | Literal["adaptive", "direct", "host_staged", "rdma"]
BackpressureLike = Backpressure | Literal["block", "drop_oldest", "drop_new", "grow"]


@dataclass(frozen=True, kw_only=True)
class P2PMessageQueueOptions:
    """These are the options of a queue.

    Each field can also be passed as a keyword to `create_queue` and the factory's other `create_`
    methods.

    Raises:
        ValueError: A bound is below 1, the name is empty, or a mode or a policy does not exist.
    """

    capacity: int = 1024
    """At most this many messages can wait."""
    max_bytes: int = GIB
    """The waiting messages can take this many bytes. An empty queue admits one of any size."""
    dtype: Any = None
    """If this is set, each message is one fixed-size record of this dtype."""
    mode: QueueModeLike = QueueMode.ADAPTIVE
    """This is how arrays travel: `"adaptive"`, `"direct"`, `"host_staged"` or `"rdma"`."""
    backpressure: BackpressureLike = Backpressure.BLOCK
    """This is the policy of a full queue: `"block"`, `"drop_oldest"`, `"drop_new"` or `"grow"`."""
    verify: bool = False
    """If this is true, `get` raises `TransferError` for a message that fails its checksum."""
    name: str | None = None
    """`peerlane.open_queue` finds the queue by this name."""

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
