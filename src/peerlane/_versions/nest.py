"""A user's nest of arrays, looked at once and then only watched for replacements."""

import operator
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from peerlane._devices.device import Device
from peerlane._memory import nests, views
from peerlane._memory.buffer import view_of
from peerlane._memory.nests import Path
from peerlane._native import View
from peerlane._transfer.bundles import Bundle, Numbers


class Nest:
    def __init__(self, nest: Any, order: Sequence[Path] = (), device: Device | None = None) -> None:
        """If it has the paths of `order`, its arrays come in that order.

        `device` is where they are known to be: an array cannot tell one host device from another.
        """
        self._nest = nest
        self._leaves, self._outline = nests.flatten(nest)
        self.paths, self.arrays = nests.paths(self._outline), self._leaves
        by_path = dict(zip(self.paths, self._leaves, strict=True))
        if by_path.keys() == set(order):
            self.paths, self.arrays = list(order), [by_path[path] for path in order]
        self.views = list(map(_view, self.paths, self.arrays))
        if device is not None:
            self.views = [views.on(device, view) for view in self.views]
        self.bundle = Bundle(self.views)
        self._tensors = list(filter(is_tensor, self.arrays))
        self._counted = [each for each in self._tensors if not each.is_inference()]
        self._memory = self._locate()

    def is_current(self) -> bool:
        """False once an array has been replaced, or a tensor has been given other memory."""
        leaves, outline = nests.flatten(self._nest)
        is_same = outline == self._outline and all(map(operator.is_, leaves, self._leaves))
        return is_same and self._locate() == self._memory

    def edits(self) -> list[int]:
        """PyTorch's counts of changes in place, which Peerlane's own writes do not raise."""
        return list(map(operator.attrgetter("_version"), self._counted))

    def twins(self) -> Numbers:
        """For each array, the first that is the very same memory, as tied weights are."""
        first: dict[object, int] = {}
        keys = ((v.address, v.dtype, v.shape, v.strides) if v.size else v for v in self.views)
        return np.array([first.setdefault(key, i) for i, key in enumerate(keys)], np.int64)

    def _locate(self) -> tuple[list[int], list[bool]]:
        if not self._tensors:
            return [], []
        tensor = sys.modules["torch"].Tensor
        return list(map(tensor.data_ptr, self._tensors)), list(
            map(tensor.is_contiguous, self._tensors)
        )


def is_tensor(array: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(array, torch.Tensor)


def name(path: Path) -> str:
    return repr(".".join(map(str, path))) if path else "the array"


def _view(path: Path, array: Any) -> View:
    try:
        return view_of(array)
    except TypeError as error:
        raise TypeError(f"{name(path)}: {error}") from None
