"""Steps that succeed on all ranks of some groups of `torch.distributed`, or raise on all."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import torch.distributed as dist

from peerlane._errors import PeerlaneError, PeerLostError
from peerlane._runtime.waiting import block
from peerlane._versions.subscriber import Subscriber, fetching_now

Groups: TypeAlias = Sequence["dist.ProcessGroup | None"]
"""The axes of a grid of ranks, such as a tensor-parallel and a pipeline-parallel group."""

_Result = TypeVar("_Result")


def together(whole: str, task: str, step: Callable[[], _Result], groups: Groups) -> _Result:
    """Takes a step on every rank. One that fails says so, or the others would wait for it."""
    try:
        result = step()
    except Exception as error:
        gather(f"rank {dist.get_rank()} could not {task}: {type(error).__name__}: {error}", groups)
        raise
    if failures := [failure for failure in gather(None, groups) if failure]:
        more = f" (and {len(failures) - 1} more failed)" if failures[1:] else ""
        raise PeerlaneError(f"{whole} is off, since {failures[0]}{more}")
    return result


def gather(value: object, groups: Groups) -> list[Any]:
    """Returns every rank's value."""
    values = [value]
    for group in groups:
        if (size := dist.get_world_size(group)) > 1:
            lists: list[Any] = [None] * size
            dist.all_gather_object(lists, values, group)
            values = [each for part in lists for each in part]
    return values


def fetch_together(
    subscriber: Subscriber, groups: Groups, version: int | None, timeout: float | None
) -> int:
    """Has all ranks hold one version of one run, by default the newest. Returns its number."""

    def fetch(number: int | None) -> list[tuple[object, int]]:
        steps = fetching_now(subscriber, timeout, number)
        return gather(together("the update", "fetch it", lambda: block(steps), groups), groups)

    held = fetch(version)
    if len({run for run, _ in held}) > 1:  # the trainer has restarted between two ranks' looks
        held = fetch(version)
    if len(set(held)) > 1:  # whichever rank has the newest keeps it for the others
        held = fetch(max(number for _, number in held))
    if len(set(held)) > 1:
        raise PeerLostError("the publisher has restarted while the ranks fetched; try again")
    return held[0][1]
