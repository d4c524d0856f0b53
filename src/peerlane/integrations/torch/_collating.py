"""A `collate_fn` that builds each batch in the memory of the queue that will carry it."""

import functools
import multiprocessing
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.data import default_collate, get_worker_info
from torch.utils.data._utils import collate as standard  # where PyTorch's manual says to extend it

from peerlane._arrays.tensors import is_dense
from peerlane._queues.drop_in import Queue, lend


def collate(batch: Any) -> Any:
    """Collates samples as `torch.utils.data.default_collate` does, but without a further copy.

    In a worker of a `DataLoader` with `multiprocessing_context=peerlane.get_context()`, it stacks
    tensors directly in the queue's shared memory, which is reused from batch to batch. Anywhere
    else, it calls `default_collate`. It also leaves to PyTorch the samples that are subclasses of
    `Tensor`, are on a GPU, require a gradient or differ in dtype.

    It honours the types that you have added to `default_collate_fn_map`. Your own `collate_fn` can
    call it, and change the result in place.

    Args:
        batch: The list of samples.

    Returns:
        The same batch that `default_collate` returns.

    Example:
        ```python
        import torch
        from torch.utils.data import DataLoader, TensorDataset

        import peerlane as pl
        from peerlane.integrations.torch import collate

        data, context = TensorDataset(torch.rand(256, 3, 32, 32)), pl.get_context("fork")
        loader = DataLoader(
            data, 64, num_workers=1, multiprocessing_context=context, collate_fn=collate
        )
        for (images,) in loader:
            assert images.shape == (64, 3, 32, 32)
        ```
    """
    rules, outbox = standard.default_collate_fn_map, _outbox()
    if outbox is None or rules[torch.Tensor] is not standard.collate_tensor_fn:
        return default_collate(batch)
    stack = functools.partial(_stack, outbox)
    return standard.collate(batch, collate_fn_map={**rules, torch.Tensor: stack})


def _outbox() -> Queue | None:
    """A worker is started with two queues: one for its orders, and then one for its batches."""
    if get_worker_info() is None:
        return None
    arguments = getattr(multiprocessing.current_process(), "_args", ())
    return next((each for each in reversed(arguments) if isinstance(each, Queue)), None)


def _stack(outbox: Queue, samples: Sequence[Any], *, collate_fn_map: Any) -> Any:
    first = samples[0]
    is_plain = is_dense(first) and first.is_cpu and first.numel() > 0
    if not (is_plain and all(_is_like(first, sample) for sample in samples)):
        return standard.collate_tensor_fn(samples, collate_fn_map=collate_fn_map)
    memory = torch.from_numpy(lend(outbox, len(samples) * first.nbytes))
    out = memory.view(first.dtype).view(len(samples), *first.shape)
    return torch.stack(tuple(samples), out=out)


def _is_like(first: torch.Tensor, sample: Any) -> bool:
    """Subclasses, gradients and mixed types are left to PyTorch."""
    return type(sample) is torch.Tensor and sample.dtype is first.dtype and not sample.requires_grad
