"""What the calls share: their fabric, and tensors over its buffers."""

import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch.utils.dlpack import from_dlpack

from peerlane._devices import registry
from peerlane._devices.device import Device
from peerlane._fabric import Fabric
from peerlane._memory import views
from peerlane._memory.buffer import P2PBuffer, view_of
from peerlane._native import View

DeviceLike: TypeAlias = registry.DeviceLike | int


def default_fabric() -> Fabric:
    """The fabric of the calls that are given none. Closing it frees its cache, and starts anew."""
    if _shared_fabric().closed:
        _shared_fabric.cache_clear()
    return _shared_fabric()


@functools.cache
def _shared_fabric() -> Fabric:
    return Fabric(["cpu:0"])  # any device serves in it, and this way no GPU is looked for


def chosen(fabric: Fabric | None) -> Fabric:
    if fabric is not None and not isinstance(fabric, Fabric):
        raise TypeError(f"fabric must be a peerlane.Fabric or None, not {fabric!r}")
    return fabric or default_fabric()


def device_of(device: DeviceLike) -> Device:
    """As in PyTorch, a bare number is a GPU's."""
    return registry.device(f"cuda:{device}" if isinstance(device, int) else device)


def allocate(fabric: Fabric, device: Device, likes: Sequence[View]) -> list[P2PBuffer]:
    """A buffer of the type and shape of each, with the links from them made ready."""
    for origin in {like.device for like in likes}:
        fabric.detector.connect(origin, device)
    pool, nbytes = fabric.pool(device), sum(like.nbytes for like in likes)
    if pool.statistics().cached_bytes < nbytes:
        pool.allocate(nbytes).close()  # one step of growth costs far less than a step for each
    return [
        P2PBuffer(views.dense(view_of(pool.allocate(like.nbytes)), like.dtype, like.shape))
        for like in likes
    ]


def is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)


def as_tensor(buffer: P2PBuffer) -> Any:
    """As from a queue, it stays a buffer on a GPU that this build of PyTorch cannot use."""
    if buffer.device.capabilities.host_accessible or torch.cuda.is_available():
        return from_dlpack(buffer)
    return buffer
