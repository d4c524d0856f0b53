"""A user's nest of arrays, looked at once and then only watched for replacements."""

import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from peerlane._arrays import nests, views
from peerlane._arrays.buffer import view_of
from peerlane._arrays.nests import Path
from peerlane._arrays.tensors import count_writes, is_tensor, layout_guard
from peerlane._devices.device import Device
from peerlane._native import View
from peerlane._transfer import checks
from peerlane._transfer.bundles import Bundle, Numbers

Overlaps: TypeAlias = dict[tuple[int, int], object]
"""For two arrays with bytes in common, how they lie over each other."""


class Nest:
    def __init__(self, nest: Any, order: Sequence[Path] = (), device: Device | None = None) -> None:
        """Flattens a nest. If it has the paths of `order`, its arrays come in that order.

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
        tensors = list(filter(is_tensor, self.arrays))
        self._counted = [each for each in tensors if not each.is_inference()]
        self._counted_ids = set(map(id, self._counted))
        ndarrays = [each for each in self.arrays if isinstance(each, np.ndarray)]
        self._watches = [_watch(ndarrays, operator.attrgetter("shape", "strides", "dtype"))]
        if tensors:
            data_ptr = sys.modules["torch"].Tensor.data_ptr
            self._watches += [_watch(tensors, data_ptr), _watch_layouts(tensors)]

    def is_current(self) -> bool:
        """Tells whether no array has been replaced, or given other memory or another layout."""
        leaves, outline = nests.flatten(self._nest)
        is_same = outline == self._outline and all(map(operator.is_, leaves, self._leaves))
        return is_same and all(holds() for holds in self._watches)

    def edits(self) -> list[int]:
        """Returns the version counters of its tensors. Many kinds of write do not raise them."""
        return list(map(operator.attrgetter("_version"), self._counted))

    def count_writes(self, arrays: Numbers) -> None:
        if self._counted:
            written = map(self.arrays.__getitem__, np.unique(arrays).tolist())
            count_writes([each for each in written if id(each) in self._counted_ids])

    def aliases(self) -> Numbers:
        """Returns for each array the first that is the very same memory, as tied weights are."""
        first: dict[object, int] = {}
        keys = ((v.address, v.dtype, v.shape, v.strides) if v.size else v for v in self.views)
        return np.array([first.setdefault(key, i) for i, key in enumerate(keys)], np.int64)

    def overlaps(self, aliases: Numbers) -> Overlaps:
        """Other than ties, as between a fused weight and its parts."""
        distinct = np.unique(aliases).tolist()
        pairs = checks.sharing_pairs([self.views[array] for array in distinct])
        return {(pair := (distinct[i], distinct[j])): self.relation(*pair) for i, j in pairs}

    def relation(self, first: int, second: int) -> object:
        a, b = self.views[first], self.views[second]
        return b.address - a.address, a.strides, b.strides


def _watch(arrays: list[Any], trait: Callable[[Any], object]) -> Callable[[], bool]:
    """Tells whether each array's trait is still what it is now."""
    seen = list(map(trait, arrays))
    return lambda: all(map(operator.eq, map(trait, arrays), seen))


def _watch_layouts(tensors: list[Any]) -> Callable[[], bool]:
    holds = _watch(tensors, lambda tensor: (tensor.shape, tensor.stride(), tensor.dtype))
    quickly = layout_guard(tensors)  # in a third of the time
    return lambda: quickly() or holds()


def name(path: Path) -> str:
    return repr(".".join(map(str, path))) if path else "the array"


def _view(path: Path, array: Any) -> View:
    try:
        return view_of(array)
    except TypeError as error:
        raise TypeError(f"{name(path)}: {error}") from None
