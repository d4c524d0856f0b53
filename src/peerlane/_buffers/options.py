"""How the factory makes a buffer."""

from dataclasses import dataclass
from typing import TypedDict

from peerlane._arguments import at_least


@dataclass(frozen=True, kw_only=True)
class P2PBufferOptions:
    """These are the options with which the buffer factory makes a buffer.

    Each field can also be passed as a keyword to `create`, `create_empty` and `create_slice`.
    """

    direct: bool = True
    """If this is false, the copy is staged through host memory even where a direct link exists."""
    pooled: bool = True
    """If this is false, the memory is new, and goes back to the system instead of the pool."""
    pinned: bool = False
    """If this is true, GPUs (if there are any) copy to and from a host buffer without staging."""
    asynchronous: bool = True
    """If this is false, `create` always waits for the copy, and not only where it has to."""
    chunk_size: int | None = None
    """If this is set, the buffer is a streaming one whose `chunks` have this many bytes."""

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
