"""The arrays of a publication, their places in a snapshot, and the check that a user's match."""

import contextlib
import functools
import importlib
import pickle
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from peerlane._arguments import round_up
from peerlane._arrays import nests, views
from peerlane._arrays.buffer import P2PBuffer
from peerlane._arrays.tensors import can_live_on, is_tensor, tensor_over
from peerlane._devices import registry
from peerlane._devices.device import Device
from peerlane._native import View
from peerlane._transfer.bundles import Bundle, Numbers, Starts
from peerlane._versions.nest import Nest, name

_ALIGNMENT = 256
_MOST_LISTED = 12


class Manifest:
    """A snapshot has one block on each of its `places`, and holds each array in C order."""

    def __init__(self, given: Any, nest: Nest, homes: Sequence[Device]) -> None:
        self.paths = nest.paths
        self.types = [(view.dtype, view.shape) for view in nest.views]
        self.itemsizes: Numbers = np.array([dtype.itemsize for dtype, _ in self.types], np.int64)
        self.sizes, self.aliases = nest.bundle.sizes, nest.aliases()
        self.stored: Numbers = np.flatnonzero(self.aliases == np.arange(len(self.paths)))
        self.overlaps = nest.overlaps(self.aliases)
        self._libraries = list(map(_library, nest.arrays))
        self._skeletons = _skeletons(given, len(self.paths))
        numbers = {device: number for number, device in enumerate(dict.fromkeys(homes))}
        self.places = [device.uuid or device.id for device in numbers]
        self.block_sizes = [0] * len(numbers)
        self.blocks: Numbers = np.array([numbers[home] for home in homes], np.int64)
        offsets = np.zeros_like(self.sizes)
        for array in self.stored.tolist():
            offsets[array] = start = self.block_sizes[block := self.blocks[array]]
            self.block_sizes[block] = round_up(start + int(self.sizes[array]), _ALIGNMENT)
        self.offsets: Numbers = offsets[self.aliases]

    @property
    def nbytes(self) -> int:
        return int(self.sizes[self.stored].sum())

    @functools.cached_property
    def has_tensors(self) -> bool:
        return "torch" in self._libraries

    def devices(self) -> list[Device]:
        return list(map(registry.device, self.places))

    def starts(self, snapshot: Bundle, arrays: Numbers, offsets: Numbers) -> Starts:
        return Starts(snapshot, self.blocks[arrays], self.offsets[arrays] + offsets)

    def view(self, snapshot: Bundle, array: int) -> View:
        block = snapshot.views[self.blocks[array]]
        return views.dense(block, *self.types[array], int(self.offsets[array]))

    def rebuild(self, snapshot: Bundle, for_tensors: Bundle, *, writable: bool) -> Any:
        """The nest, with each array as the type that was published where that can live there."""

        @functools.cache
        def array(alias: int, library: str) -> Any:
            memory = for_tensors if library == "torch" else snapshot
            return _as_library(self.view(memory, alias), library, writable)

        leaves = map(array, self.aliases.tolist(), self._libraries)
        try:
            skeleton = pickle.loads(self._skeletons[0])
        except (ImportError, AttributeError):  # this process lacks the publisher's classes
            skeleton = pickle.loads(self._skeletons[-1])
        return nests.rebuild(skeleton, leaves)

    def check(self, nest: Nest, subject: str) -> None:
        if differences := list(self._differences(nest)):
            more = len(differences) - _MOST_LISTED
            listed = "; ".join(differences[:_MOST_LISTED]) + f"; and {more} more" * (more > 0)
            raise ValueError(f"{subject} must match what was published, but {listed}")

    def _differences(self, nest: Nest) -> Iterator[str]:
        found = dict(zip(nest.paths, nest.views, strict=True))
        for path, (dtype, shape) in zip(self.paths, self.types, strict=True):
            if (view := found.pop(path, None)) is None:
                yield f"{name(path)} is missing"
            elif (view.dtype, view.shape) != (dtype, shape):
                yield f"{name(path)} is {view.dtype} {view.shape} instead of {dtype} {shape}"
        yield from (f"{name(path)} is unexpected" for path in found)


def _library(array: Any) -> str:
    return "torch" if is_tensor(array) else "numpy" if isinstance(array, np.ndarray) else ""


def _skeletons(nest: Any, count: int) -> list[bytes]:
    """Pickles the nest without its arrays: with its own containers if it can, and with built-in."""
    found = [pickle.dumps(nests.rebuild(nest, [None] * count, plain=True))]
    places = [object() for _ in range(count)]  # a read-only mapping is rebuilt by their identity
    # Such as a class within a function, or a container that takes nothing but tensors.
    with contextlib.suppress(Exception):
        found.insert(0, pickle.dumps(nests.rebuild(nest, places)))
    return found


def _as_library(view: View, library: str, writable: bool) -> Any:
    on_host = view.device.capabilities.host_accessible
    if library == "torch":
        importlib.import_module("torch")
        if can_live_on(view.device):
            return tensor_over(P2PBuffer(view))  # which has no read-only tensors
    view = view if writable else views.read_only(view)
    return P2PBuffer(view).numpy() if library == "numpy" and on_host else P2PBuffer(view)
