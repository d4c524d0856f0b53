"""Puts `peerlane bench`'s arrays on a device, in the form in which a program would hold them."""

import functools
import importlib.util
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from peerlane._arrays.buffer import P2PBuffer
from peerlane._devices.device import Device
from peerlane._fabric import Fabric


@functools.cache
def pytorch_for(device: Device) -> Any:
    """The module `torch`, if `device` is a GPU that it can use, and otherwise None."""
    if device.kind != "cuda" or importlib.util.find_spec("torch") is None:
        return None
    import torch

    return torch if torch.cuda.is_available() else None


def place(fabric: Fabric, arrays: Sequence[NDArray[Any]], device: Device) -> list[Any]:
    """Returns copies on `device`: PyTorch's tensors where there can be any, or else buffers."""
    if not (torch := pytorch_for(device)):
        return [fabric.buffers.create(array, device) for array in arrays]
    from peerlane.integrations.torch import to

    known = [each if hasattr(torch, each.dtype.name) else each.view(np.uint8) for each in arrays]
    return list(to(known, device))


def give_back(fabric: Fabric) -> None:
    """Frees the memory that is cached for `place`."""
    for device in fabric.devices:
        fabric.pool(device).cleanup()
    if torch := pytorch_for(fabric.devices[0]):
        from peerlane.integrations.torch import default_fabric

        default_fabric().close()
        torch.cuda.empty_cache()


def bytes_of(array: Any) -> NDArray[np.uint8]:
    """Returns an array's bytes on the host. PyTorch fetches those of its own tensors."""
    if isinstance(array, np.ndarray | P2PBuffer):
        return np.asarray(array).reshape(-1).view(np.uint8)
    import torch

    return np.asarray(array.cpu().reshape(-1).view(torch.uint8))
