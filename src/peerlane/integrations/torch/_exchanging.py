"""Trades handles over a group of `torch.distributed`."""

import functools
import pickle
from typing import Any

import torch.distributed as dist

from peerlane._devices.callers import in_thread
from peerlane.integrations.torch._together import gather, together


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

    step = functools.partial(together, "the exchange", groups=[group])
    offers = gather(step("pickle its object", lambda: pickle.dumps(obj)), [group])
    return step(
        "open what it was sent",
        lambda: [obj if rank == own else pickle.loads(each) for rank, each in enumerate(offers)],
    )


async def aexchange(obj: Any, group: "dist.ProcessGroup | None" = None) -> list[Any]:
    """Awaits `exchange`. If it is cancelled, the exchange goes on for the other ranks' sake."""
    return await in_thread(exchange, obj, group)  # NCCL uses the caller's GPU
