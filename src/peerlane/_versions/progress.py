"""`Progress`: what the statuses of all ranks say together. No rank decides for the others.

A version is *whole* once every rank has it pending or any knows it to be whole, and *void* once any
rank has passed its step without it. Each rank keeps the last whole one until it has seen the next.
"""

import math
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from peerlane._errors import PeerlaneError, PeerLostError, ShutDown
from peerlane._native import Role
from peerlane._runtime.waiting import Steps
from peerlane._versions.slot import AnySlot, Stamp, Status

_Result = TypeVar("_Result")


class Progress:
    """One look at the slots. Those of ranks that have not started are None."""

    def __init__(self, slots: Sequence[AnySlot | None]) -> None:
        self._slots = slots
        self.statuses = [slot.status() if slot else Status() for slot in slots]
        self.whole: Stamp = max(each.whole for each in self.statuses)
        pending = self.statuses[0].pending
        if all(each.pending == pending for each in self.statuses):
            self.whole = max(self.whole, pending)

    def is_void(self, stamp: Stamp) -> bool:
        return self.whole < stamp and any(
            each.passed.step >= stamp.step and each.pending != stamp for each in self.statuses
        )

    def behind(self, step: int) -> list[int]:
        """Returns the ranks that have not passed a step."""
        return [rank for rank, each in enumerate(self.statuses) if each.passed.step < step]

    def ending(self, step: int | None = None) -> PeerlaneError | None:
        """Returns why the run has ended before this step, or by default before any further one."""
        last = f"version {self.whole.number} is its last"
        # A death comes first, since it is why the other ranks then close.
        for rank in sorted(range(len(self._slots)), key=lambda n: self.statuses[n].is_closed):
            slot, status = self._slots[rank], self.statuses[rank]
            who = f"rank {rank} of the publisher" if self._slots[1:] else "the publisher"
            if status.is_closed:  # the others may yet complete the version that it has pending
                pending = status.pending
                is_open = self.whole < pending and not self.is_void(pending)
                if not is_open if step is None else status.passed.step < step:
                    return ShutDown(f"{who} has closed, and {last}")
            elif slot and not slot.has_publisher() and slot.status() == status:
                return PeerLostError(
                    f"{who} (process {status.pid}) {slot.FATE}, and {last}; restart the trainer, "
                    "and a subscriber with reconnect=True, such as vLLM's, will follow it"
                )
        return None

    def raise_ending(self, step: int | None = None) -> None:
        """Raises what `ending` returns, if anything."""
        if ending := self.ending(step):
            try:
                raise ending
            finally:  # or a cycle would keep the run's snapshots until a garbage collection
                del ending

    def slowest(self) -> AnySlot | None:
        """Returns a slot whose status has to change before another version is whole."""
        ranks = range(len(self._slots))
        return self._slots[min(ranks, key=lambda rank: self.statuses[rank].passed.step)]


def latest(slots: Sequence[AnySlot], least: int, deadline: float) -> Steps[Stamp]:
    """Waits until the latest whole version is at least `least`, and returns it."""

    def attempt(seen: Progress) -> Stamp | None:
        if seen.whole.number >= least:
            return seen.whole
        # A rank may have completed a version between the look at it and the look at the end.
        if seen.ending() and Progress(slots).whole == seen.whole:
            seen.raise_ending()
        return None

    if stamp := (yield from until(slots, slots[0], attempt, deadline)):
        return stamp
    newest = Progress(slots).whole.number
    wanted = f", and version {least} was asked for" if least > newest + 1 else ""
    raise TimeoutError(f"no version after {newest} was published in time{wanted}")


def until(
    slots: Sequence[AnySlot | None],
    own: AnySlot,
    attempt: Callable[[Progress], _Result | None],
    deadline: float = math.inf,
) -> Steps[_Result | None]:
    """Repeats `attempt` at each change until it has a result, or returns None at the deadline.

    While a rank is missing it waits for `own` to be notified.
    """
    awaited = notification = None
    while (outcome := attempt(progress := Progress(slots))) is None:
        if (left := deadline - time.monotonic()) <= 0:
            return None
        slowest = progress.slowest() or own
        if notification and slowest is awaited:
            yield notification
            notification = None
        else:  # and look once more, before sleeping on it
            awaited, notification = slowest, slowest.next_notification(Role.RECEIVES, left)
    return outcome
