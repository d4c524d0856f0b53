"""How the layers that copy memory tell coherence of it, without knowing that layer."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from peerlane._arrays.buffer import view_of
from peerlane._native import Fence, View

if TYPE_CHECKING:
    from peerlane._transfer.transfer import Transfer


class Elements(NamedTuple):
    """A range of a flattened array."""

    view: View
    offset: int
    size: int


class BlocksOf(NamedTuple):
    view: View
    axis: int
    numbers: NDArray[np.int64]


Region: TypeAlias = Elements | BlocksOf
Flow: TypeAlias = tuple[Region, Region]
"""What a transfer reads, and where it writes that."""
Start: TypeAlias = "Callable[[list[Transfer], list[Fence]], Transfer]"
"""Schedules a transfer behind other transfers, and behind work on streams."""


class Observer(Protocol):
    def concerns(self, view: View) -> bool: ...

    def collect(self) -> None: ...

    def submit(self, flows: Iterable[Flow], start: Start) -> Transfer:
        """Has `start` schedule a transfer, after those that bring its sources up to date."""


observer: Observer | None = None
"""None while nothing is tracked, so that a transfer then pays for one look-up."""


def concerns(buffer: Any) -> bool:
    """Whether a buffer or a `View` may be tracked, so that only a scheduler may copy it."""
    watching = observer
    return watching is not None and watching.concerns(
        buffer if type(buffer) is View else view_of(buffer)
    )


def collect() -> None:
    """Frees the closed copies whose transfers have ended, for a pool that is full."""
    if watching := observer:
        watching.collect()


def whole(view: View) -> Elements:
    return Elements(view, 0, view.size)
