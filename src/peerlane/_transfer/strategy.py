"""What a caller can ask of a transfer."""

import enum
from dataclasses import dataclass
from typing import Literal

from peerlane._arguments import at_least, member
from peerlane._planning.plan import TransferKind


class Priority(enum.IntEnum):
    BACKGROUND = 0
    LOW = 1
    NORMAL = 2
    HIGH = 3
    CRITICAL = 4


PriorityLike = Priority | Literal["background", "low", "normal", "high", "critical"]
TransferKindLike = (
    TransferKind
    | Literal["auto", "direct", "host_staged", "streaming", "memory_mapped", "multipath"]
)


@dataclass(frozen=True, init=False)
class TransferStrategy:
    """How to move the bytes.

    `chunk_size` is the most bytes that move without a chance for something more urgent.
    `verify` compares each chunk with its source after it has landed.
    """

    kind: TransferKind
    chunk_size: int | None
    verify: bool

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
