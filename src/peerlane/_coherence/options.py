"""What a caller can ask of coherence."""

import enum
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

from numpy.typing import ArrayLike, NDArray

from peerlane._arguments import member


class SyncMode(enum.StrEnum):
    """Says when bytes move to and from a replica. Pass a member or its string as `sync`."""

    LAZY = "lazy"
    """Stale bytes are fetched when they are read. This is the default."""
    EAGER = "eager"
    """The replica is filled at once, and every write to another copy is pushed to it."""
    WRITE_THROUGH = "write_through"
    """Every write to the replica is pushed to its source."""


class AccessKind(enum.StrEnum):
    """Says what kind of access `record_access` records. Pass a member or its string."""

    READ = "read"
    """You are about to read the range, so it is brought up to date."""
    WRITE = "write"
    """You have written the range, so the other copies of it become stale."""
    READ_WRITE = "read_write"
    """You have read and written the range. It acts as `WRITE`, and also counts as a read."""


class ConflictPolicy(enum.StrEnum):
    """Says which bytes win a conflict. Pass a member or its string as `on_conflict`.

    A conflict arises when `record_access` records a write to bytes that another copy has written
    and this copy has not seen. The policy applies when those bytes are next read, synchronized or
    pushed.
    """

    RAISE = "raise"
    """Every copy keeps its bytes, and `ConflictError` is raised. This is the default."""
    LAST = "last"
    """The write that was recorded last wins."""
    FIRST = "first"
    """The write that was recorded first wins."""
    SOURCE = "source"
    """The copy from which the others descend wins. Between siblings, the original's bytes stay."""


Merge: TypeAlias = Callable[[NDArray[Any], NDArray[Any]], ArrayLike]
Policy: TypeAlias = ConflictPolicy | Merge

SyncModeLike: TypeAlias = SyncMode | Literal["lazy", "eager", "write_through"]
AccessKindLike: TypeAlias = AccessKind | Literal["read", "write", "read_write"]
PolicyLike: TypeAlias = Policy | Literal["raise", "last", "first", "source"]


def as_policy(on_conflict: PolicyLike) -> Policy:
    if callable(on_conflict):
        return on_conflict
    return member(ConflictPolicy, "on_conflict, unless it is a function,", on_conflict)
