"""Trades handles over a group of `torch.distributed`."""

import pickle
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from peerlane._devices.callers import in_thread
from peerlane._errors import PeerlaneError

_Result = TypeVar("_Result")


def exchange(obj: Any, group: "dist.ProcessGroup | None" = None) -> list[Any]:
    """Every rank's `obj`, in the group's order. All its ranks call this; one may offer None.

    Buffers and queues in `obj` arrive open, and a publisher as its handle. No rank returns before
    all have opened theirs, and if one cannot, all raise. A rank's own entry is `obj` itself.
    """
    if not (dist.is_available() and dist.is_initialized()):
        raise ValueError("exchange needs a group; call torch.distributed.init_process_group first")
    own = dist.get_rank(group)
    if own < 0:
        raise ValueError(f"rank {dist.get_rank()} is not in this group; only members may exchange")

    offer = _together("pickle its object", lambda: pickle.dumps(obj), group)
    offers = _gather(offer, group)
    return _together(
        "open what it was sent",
        lambda: [obj if rank == own else pickle.loads(each) for rank, each in enumerate(offers)],
        group,
    )


async def aexchange(obj: Any, group: "dist.ProcessGroup | None" = None) -> list[Any]:
    """Awaits `exchange`. If it is cancelled, the exchange goes on for the other ranks' sake."""
    return await in_thread(exchange, obj, group)  # NCCL uses the caller's GPU


def _together(task: str, step: Callable[[], _Result], group: "dist.ProcessGroup | None") -> _Result:
    """Takes a step on every rank. One that fails says so, or the others would wait for it."""
    try:
        result = step()
    except Exception as error:
        _gather(f"rank {dist.get_rank()} could not {task}: {type(error).__name__}: {error}", group)
        raise
    if failures := [failure for failure in _gather(None, group) if failure]:
        more = f" (and {len(failures) - 1} more failed)" if failures[1:] else ""
        raise PeerlaneError(f"the exchange is off, since {failures[0]}{more}")
    return result


def _gather(value: object, group: "dist.ProcessGroup | None") -> list[Any]:
    values = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values
