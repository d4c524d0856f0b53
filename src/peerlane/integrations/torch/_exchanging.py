"""Trades handles over a group of `torch.distributed`."""

import functools
import pickle
from typing import Any

import torch.distributed as dist

from peerlane._devices.callers import in_thread
from peerlane.integrations.torch._together import gather, together


def exchange(obj: Any, group: "dist.ProcessGroup | None" = None) -> list[Any]:
    """Gives every rank of a `torch.distributed` group the object of every other rank.

    It is like `all_gather_object`, for Peerlane's objects: buffers and queues arrive open, and a
    publisher arrives as its handle. Every rank of the group must call it, and none returns before
    all have opened what they were sent. A rank that dies or never calls is left to the group's own
    timeout. With NCCL, call `torch.cuda.set_device` first.

    Args:
        obj: Any picklable object. A rank that has nothing to offer passes None.
        group: The process group. The default is all ranks.

    Returns:
        A list of the objects, in the order of the group's ranks. This rank's entry is `obj` itself.

    Raises:
        ValueError: `torch.distributed` is not initialized, or this rank is not in the group.
        PeerlaneError: Another rank could not pickle or open an object. That rank raises the
            original error, and the group stays usable.

    Example:
        ```python
        import torch
        import torch.distributed as dist

        import peerlane as pl
        from peerlane.integrations.torch import exchange

        dist.init_process_group("gloo")  # under torchrun
        model = torch.nn.Linear(8, 8)
        if dist.get_rank() == 0:
            publisher = pl.publish(model)
            exchange(publisher)
        else:
            pl.subscribe(exchange(None)[0], into=model).pull()
        dist.barrier()  # keeps the publisher open until all have subscribed
        dist.destroy_process_group()
        ```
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
    """This is the async version of `exchange`.

    If it is cancelled, the exchange goes on in its thread, so that the other ranks can finish.
    """
    return await in_thread(exchange, obj, group)  # NCCL uses the caller's GPU
