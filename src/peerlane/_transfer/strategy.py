"""What a caller can ask of a transfer."""

import enum
from dataclasses import dataclass
from typing import Literal

from peerlane._arguments import at_least, member
from peerlane._planning.plan import TransferKind


class Priority(enum.IntEnum):
    """A priority says how urgent a transfer is. Arguments also take the names in lower case.

    Transfers move in chunks, and the most urgent transfer's chunk goes next. A priority that has
    been passed over 32 times gets one chunk, so no transfer starves. A transfer lends its priority
    to the transfers that it waits for.
    """

    BACKGROUND = 0
    """This is the lowest priority, for bulk traffic that nobody is waiting for."""
    LOW = 1
    """This priority goes ahead of `BACKGROUND` only."""
    NORMAL = 2
    """This is the default."""
    HIGH = 3
    """This priority goes ahead of all but `CRITICAL`."""
    CRITICAL = 4
    """This is the highest priority."""


PriorityLike = Priority | Literal["background", "low", "normal", "high", "critical"]
TransferKindLike = (
    TransferKind
    | Literal["auto", "direct", "host_staged", "streaming", "memory_mapped", "multipath"]
)


@dataclass(frozen=True, init=False)
class TransferStrategy:
    """A strategy says how a transfer moves its bytes.

    Pass one as `strategy=` to the scheduler. To choose only the kind, pass just its name.

    Args:
        kind: `"auto"`, `"direct"`, `"host_staged"`, `"streaming"`, `"memory_mapped"` or
            `"multipath"`. `TransferKind` describes each.
        chunk_size: The most bytes that move before a more urgent transfer gets its chance. By
            default Peerlane chooses.
        verify: Whether to compare each chunk with its source after the copy. A difference fails the
            transfer.

    Example:
        ```python
        checked = pl.TransferStrategy("host_staged", verify=True)
        target = fabric.buffers.create_empty("cpu:1", 1000, "float64")
        fabric.scheduler.schedule(np.ones(1000), target, strategy=checked).result()
        ```
    """

    kind: TransferKind
    """This is the kind of route that the transfer takes."""
    chunk_size: int | None
    """A chunk has at most this many bytes. With None, Peerlane chooses."""
    verify: bool
    """If this is true, each chunk is compared with its source after the copy."""

    def __init__(
        self,
        kind: TransferKindLike = "auto",
        *,
        chunk_size: int | None = None,
        verify: bool = False,
    ) -> None:
        if chunk_size is not None:
            chunk_size = at_least(1, "chunk_size", chunk_size)
        object.__setattr__(self, "kind", member(TransferKind, "the kind of transfer", kind))
        object.__setattr__(self, "chunk_size", chunk_size)
        object.__setattr__(self, "verify", bool(verify))


StrategyLike = TransferStrategy | TransferKindLike | None
