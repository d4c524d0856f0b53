"""What a caller can ask of coherence."""

import enum
from collections.abc import Callable
from typing import Any, TypeAlias

from numpy.typing import ArrayLike, NDArray

from peerlane._arguments import member


class SyncMode(enum.StrEnum):
    LAZY = "lazy"
    """Bytes move when they are read."""
    EAGER = "eager"
    """Every write to another copy is pushed to this one."""
    WRITE_THROUGH = "write_through"
    """Every write to this copy is pushed to its source."""


class AccessKind(enum.StrEnum):
    READ = "read"
    WRITE = "write"
    READ_WRITE = "read_write"


class ConflictPolicy(enum.StrEnum):
    RAISE = "raise"
    LAST = "last"
    FIRST = "first"
    SOURCE = "source"


Merge: TypeAlias = Callable[[NDArray[Any], NDArray[Any]], ArrayLike]
Policy: TypeAlias = ConflictPolicy | Merge


def as_policy(on_conflict: Policy | str) -> Policy:
    if callable(on_conflict):
        return on_conflict
    return member(ConflictPolicy, "on_conflict, unless it is a function,", on_conflict)
