"""A user's arrays: a pytree, or a module or a function that gives one anew each time."""

import functools
import itertools
import operator
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from peerlane._arrays import dtensors, modules, pytrees, views
from peerlane._arrays.buffer import view_of
from peerlane._arrays.dtypes import DType, from_torch
from peerlane._arrays.pytrees import Path
from peerlane._arrays.tensors import count_writes, is_tensor, layout_guard
from peerlane._devices.device import Device
from peerlane._errors import UnknownDeviceError
from peerlane._native import View
from peerlane._transfer import checks
from peerlane._transfer.bundles import Bundle, Numbers
from peerlane._versions import shards
from peerlane._versions.boxes import Boxes

Relations: TypeAlias = dict[tuple[int, int], object]
"""For two shards with bytes in common, how they lie over each other."""


class Layout(NamedTuple):
    """All that two pytrees must have in common for one plan to serve both."""

    paths: list[Path]
    types: list[tuple[DType, Any]]
    """For each path, the type, and the shape of the whole array or None."""
    keys: list[int]
    """For each shard, the number of its path."""
    offsets: list[tuple[int, ...]]
    memory: list[tuple[int, DType, tuple[int, ...], tuple[int, ...], Device]]
    """For each shard, its address, type, shape, strides and device."""


class Pytree:
    """Holds a pytree's leaves and the memory of their shards. A plain array is one shard."""

    def __init__(
        self, pytree: Any, order: Sequence[Path] = (), device: Device | None = None
    ) -> None:
        """Flattens a pytree. If it has the paths of `order`, its leaves come in that order.

        `device` is where they are known to be: an array cannot tell one host device from another.
        """
        self.given = pytree
        self._flattened = self.leaves, outline = pytrees.flatten(pytree)
        self.paths = pytrees.paths(outline)
        if self.paths != order and set(self.paths) == set(order):
            by_path = dict(zip(self.paths, self.leaves, strict=True))
            self.paths, self.leaves = list(order), [by_path[path] for path in order]
        self.arrays: list[Any] = []
        self.views: list[View] = []
        self.layout = Layout(self.paths, [], [], [], [])
        for key, leaf in enumerate(self.leaves):
            try:
                self._add(key, leaf)
            except (TypeError, ValueError) as error:
                raise type(error)(f"{name(self.paths[key])}: {error}") from None
        if device is not None:
            self.views = [views.on(device, view) for view in self.views]
        self.layout.memory.extend(
            (v.address, v.dtype, v.shape, v.strides, v.device) for v in self.views
        )
        self.bundle = Bundle(self.views)

    def _add(self, key: int, leaf: Any) -> None:
        if is_tensor(leaf) and leaf.is_meta:
            raise UnknownDeviceError(
                "it is on the meta device, and so has no memory; load the model, or give it memory "
                "with to_empty()"
            )
        if shards.is_sharded(leaf):
            shape, parts = shards.parts_of(leaf)
        else:
            shape, parts = (view := view_of(leaf)).shape, [shards.Part(leaf, view, ())]
        self.layout.types.append((parts[0].view.dtype if parts else from_torch(leaf.dtype), shape))
        for array, view, offset in parts:
            self.arrays.append(array)
            self.views.append(view)
            self.layout.keys.append(key)
            self.layout.offsets.append(offset)

    @functools.cached_property
    def boxes(self) -> Boxes:
        return Boxes.of(self.layout.keys, self.layout.offsets, [view.shape for view in self.views])

    def name(self, shard: int) -> str:
        return name(self.paths[self.layout.keys[shard]])

    def watch(self) -> Callable[[], bool]:
        """Returns a test that no array has been replaced, or given other memory or layout."""
        tensors = list(filter(is_tensor, self.arrays))
        ndarrays = [each for each in self.arrays if isinstance(each, np.ndarray)]
        sharded = list(filter(dtensors.is_dtensor, self.leaves))
        watches = [
            _watch(ndarrays, operator.attrgetter("shape", "strides", "dtype")),
            _watch(sharded, lambda each: (id(dtensors.local_tensor(each)), each.placements)),
        ]
        if tensors:
            data_ptr = sys.modules["torch"].Tensor.data_ptr
            watches += [_watch(tensors, data_ptr), _watch_layouts(tensors)]

        def holds() -> bool:
            (leaves, outline), (seen, outline_seen) = pytrees.flatten(self.given), self._flattened
            is_same = outline == outline_seen and all(map(operator.is_, leaves, seen))
            return is_same and all(each() for each in watches)

        return holds

    def edits(self) -> list[int]:
        """Returns the version counters of its tensors. Many kinds of write do not raise them."""
        return list(map(operator.attrgetter("_version"), itertools.chain(*self._counted)))

    def count_writes(self, written: Numbers) -> None:
        count_writes([each for shard in set(written.tolist()) for each in self._counted[shard]])

    @functools.cached_property
    def _counted(self) -> list[list[Any]]:
        """For each shard, the tensors that count writes to it. A DTensor keeps its own count."""
        owners = zip(self.arrays, map(self.leaves.__getitem__, self.layout.keys), strict=True)
        return [
            [each for each in pair[: 1 + (pair[0] is not pair[1])] if _has_counter(each)]
            for pair in owners
        ]

    def aliases(self, traits: Sequence[object]) -> Numbers:
        """Returns for each shard the first that is the very same memory, as tied weights are.

        Shards whose `traits` differ count as different memory.
        """
        first: dict[object, int] = {}
        listed = enumerate(zip(self.layout.memory, self.views, traits, strict=True))
        found = [first.setdefault((m[:4], t), i) if v.size else i for i, (m, v, t) in listed]
        return np.array(found, np.int64)

    def relations(self, distinct: list[int]) -> Relations:
        """Finds which of these shards have bytes in common, as a fused weight and its parts do."""
        pairs = checks.sharing_pairs([self.views[shard] for shard in distinct])
        return {(pair := (distinct[i], distinct[j])): self.relation(*pair) for i, j in pairs}

    def relation(self, first: int, second: int) -> object:
        """Says it in elements, so that it holds for the arrays' casts too."""
        a, b = self.views[first], self.views[second]
        return [n / a.dtype.itemsize for n in (b.address - a.address, *a.strides, *b.strides)]


class Arrays:
    """What a publisher reads, or a subscriber writes.

    Between two calls it keeps none of the memory of a module or a function, so that an offload
    frees that.
    """

    def __init__(self, given: Any, device: Device | None = None) -> None:
        self.given, self._device = given, device
        self.module = modules.ModuleReader(given) if modules.is_module(given) else None
        self._read = self.module or (given if callable(given) else None)
        self._pytree: Pytree | None = None
        self._holds: Callable[[], bool] = bool
        self._left: Callable[[], str | None] | None = None

    def present(self, order: Sequence[Path] = ()) -> Pytree:
        if self._read:
            return Pytree(self._read(), order, self._device)
        if self._pytree is None or not self._holds():
            pytree = Pytree(self.given, order, self._device)
            self._pytree, self._holds, self._left = (
                pytree,
                pytree.watch(),
                _watch_state_dict(pytree),
            )
        if self._left and (key := self._left()):
            self._left = None
            warnings.warn(
                f"since state_dict() was called, the model has let go of the memory of {key}, as "
                "in an offload or a cast, so that tensor no longer is its weight; pass the module "
                "itself, or a function that returns its state_dict()",
                stacklevel=2,
            )
        return self._pytree


def key_of(path: Path) -> Any:
    """Returns what users call a leaf: its one key, or its path with dots."""
    return path[0] if len(path) == 1 else ".".join(map(str, path))


def name(path: Path) -> str:
    return repr(".".join(map(str, path))) if path else "the array"


def _has_counter(array: Any) -> bool:
    return is_tensor(array) and not array.is_inference()


def _watch_state_dict(pytree: Pytree) -> Callable[[], str | None] | None:
    """A `state_dict()` is known by its `_metadata`, and a part of one by its keys."""
    has_weights = any(path and str(path[-1]).endswith("weight") for path in pytree.paths)
    if not (has_weights or hasattr(pytree.given, "_metadata")):
        return None
    tensors = [(pytree.name(n), each) for n, each in enumerate(pytree.arrays) if is_tensor(each)]
    return modules.watch_for_leaving(tensors) if tensors else None


def _watch(arrays: list[Any], trait: Callable[[Any], object]) -> Callable[[], bool]:
    """Tells whether each array's trait is still what it is now."""
    seen = list(map(trait, arrays))
    return lambda: all(map(operator.eq, map(trait, arrays), seen))


def _watch_layouts(tensors: list[Any]) -> Callable[[], bool]:
    holds = _watch(tensors, lambda tensor: (tensor.shape, tensor.stride(), tensor.dtype))
    quickly = layout_guard(tensors)  # in a third of the time
    return lambda: quickly() or holds()
