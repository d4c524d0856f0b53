"""How the factory makes a buffer."""

from dataclasses import dataclass
from typing import TypedDict

from peerlane._arguments import at_least


@dataclass(frozen=True, kw_only=True)
class P2PBufferOptions:
    direct: bool = True
    """Use a direct link where there is one. If not set, the copy is staged through the host."""
    pooled: bool = True
    """Reuse the pool's memory. If not set, it is new, and goes back to the system afterwards."""
    pinned: bool = False
    """Let GPUs copy to and from a host buffer without staging. It does nothing without a GPU."""
    asynchronous: bool = True
    """Return before the copy has landed, where that is safe."""
    chunk_size: int | None = None
    """Make a streaming buffer, whose `chunks()` have this many bytes."""

    def __post_init__(self) -> None:
        if self.chunk_size is not None:
            object.__setattr__(self, "chunk_size", at_least(1, "chunk_size", self.chunk_size))


class BufferKeywords(TypedDict, total=False):
    """The fields of `P2PBufferOptions`, as the keywords of a call."""

    direct: bool
    pooled: bool
    pinned: bool
    asynchronous: bool
    chunk_size: int | None
