"""`Writer`: copies a publisher's arrays into a snapshot, cast and as sparingly as it can."""

import math
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeAlias

import numpy as np

from peerlane._arrays import dtypes
from peerlane._arrays.dtypes import DType
from peerlane._devices import registry
from peerlane._devices.device import Device
from peerlane._devices.host import host_near
from peerlane._devices.registry import DeviceLike
from peerlane._runtime.waiting import Steps
from peerlane._transfer.bundles import Bundle, Starts
from peerlane._transfer.casts import is_floating
from peerlane._transfer.scheduler import P2PTransferScheduler, copy_runs
from peerlane._transfer.transfer import Transfer
from peerlane._versions.changes import Runs
from peerlane._versions.manifest import Manifest
from peerlane._versions.matching import Rules, Side, match
from peerlane._versions.pytree import Arrays, Layout, Pytree, key_of, name
from peerlane._versions.reading import Casts

DeltaMode: TypeAlias = bool | Literal["auto"]

NEAREST_HOST: Any = object()
"""As a `snapshot_device`, it keeps each GPU's snapshots in the host memory that is nearest."""


class Writer:
    def __init__(
        self,
        scheduler: P2PTransferScheduler,
        arrays: Arrays,
        pytree: Pytree,
        dtype: Any,
        snapshot_device: DeviceLike | None,
        delta: DeltaMode,
    ) -> None:
        """Lays out the snapshots for `pytree`, which is what `arrays` gives at present."""
        self._scheduler, self._arrays, self._layout = scheduler, arrays, pytree.layout
        buffers = arrays.module.buffers(pytree.given) if arrays.module else set()
        published = list(map(_caster(dtype, buffers), pytree.paths, pytree.layout.types))
        homes = [_home(view.device, snapshot_device, delta) for view in pytree.views]
        self.manifest = Manifest.of(pytree, published, homes)
        listed = zip(pytree.views, pytree.layout.keys, strict=True)
        self._casts = Casts([(view.dtype, published[key]) for view, key in listed])
        self.reads_gpus = not all(view.device.capabilities.host_accessible for view in pytree.views)
        self.everything = Runs.whole(self.manifest, self.manifest.stored)
        self.bytes_moved = 0

    def present(self) -> Pytree:
        """Returns the arrays as they are now, if they still are what was published."""
        pytree = self._arrays.present(self._layout.paths)
        if pytree.layout is not self._layout and pytree.layout != self._layout:
            self._check(pytree)
        self._layout = pytree.layout
        return pytree

    def unwrapped(self, key: str) -> str:
        return module.unwrapped(key) if (module := self._arrays.module) else key

    def write(self, pytree: Pytree, snapshot: Bundle, runs: Runs) -> Steps[Transfer]:
        self.bytes_moved += runs.nbytes
        read, written = self._casts.read[runs.arrays], self._casts.written[runs.arrays]
        taken = Starts(pytree.bundle, runs.arrays, runs.offsets // written * read)
        ends = taken, self.manifest.starts(snapshot, *runs[:2])
        return self._casts.move(
            self._scheduler, *ends, runs.arrays, runs.sizes // written, math.inf
        )

    def catch_up(self, latest: Bundle, snapshot: Bundle, runs: Runs) -> Transfer:
        self.bytes_moved += runs.nbytes
        taken, placed = (self.manifest.starts(each, *runs[:2]) for each in (latest, snapshot))
        return copy_runs(self._scheduler, taken, placed, runs.sizes)

    def close(self) -> None:
        self._arrays = Arrays(())

    def _check(self, pytree: Pytree) -> None:
        manifest, layouts = self.manifest, (self._layout, pytree.layout)
        first, present = (Side(e.paths, e.types, np.arange(len(e.paths))) for e in layouts)
        match(first, present, Rules(), "the arrays of an update")
        before, now = map(_boxes_by_key, layouts)
        for path in (path for path in before if before[path] != now[path]):
            raise ValueError(f"the shards of {name(path)} are cut in another way; publish anew")
        aliases = pytree.aliases([None] * len(pytree.views))
        untied = np.flatnonzero(aliases != aliases[manifest.aliases])
        parted = [(int(manifest.aliases[shard]), int(shard)) for shard in untied]
        parted += [
            pair for pair, how in manifest.relations.items() if pytree.relation(*pair) != how
        ]
        for pair in parted[:1]:
            names = " and ".join(map(manifest.name, pair))
            raise ValueError(f"{names} are no longer tied; publish them anew")


def _boxes_by_key(layout: Layout) -> dict[Any, list[object]]:
    boxes: dict[Any, list[object]] = {path: [] for path in layout.paths}
    for key, offset, (_, _, shape, _, _) in zip(
        layout.keys, layout.offsets, layout.memory, strict=True
    ):
        boxes[layout.paths[key]].append((offset, shape))
    return boxes


def _caster(dtype: Any, buffers: set[str]) -> Callable[[Any, tuple[DType, Any]], DType]:
    """Returns a function from a leaf's path and its type and shape to the type to publish."""
    is_function = callable(dtype) and not isinstance(dtype, type)
    if isinstance(dtype, Mapping):
        raise TypeError("dtype is a type, or a function from a key to one; pass the dict's .get")
    fixed = None if is_function else floating(dtype)

    def published(path: Any, own: tuple[DType, Any]) -> DType:
        if dtype is None or not is_castable(own[0]):
            return own[0]
        if is_function:
            chosen = floating(dtype(key_of(path)))
        else:
            chosen = None if key_of(path) in buffers else fixed
        return own[0] if chosen is None else chosen

    return published


def is_castable(dtype: DType) -> bool:
    """Tells whether `dtype=` applies to it. Narrower types are quantized, and come with scales."""
    return is_floating(dtype) and dtype.itemsize >= 2


def floating(dtype: Any) -> DType | None:
    """Checks a type to cast to."""
    if dtype is not None and not is_floating(dtype := dtypes.resolve(dtype)):
        raise TypeError(f"dtype must be a floating-point type, such as bfloat16, not {dtype}")
    return dtype  # type: ignore[no-any-return]


def _home(device: Device, asked: DeviceLike | None, delta: DeltaMode) -> Device:
    """Returns where the snapshots of an array on `device` are kept."""
    if asked is NEAREST_HOST:
        return device if device.capabilities.host_accessible else host_near(device)
    home = device if asked is None else registry.device(asked)
    if home.capabilities.host_accessible or (home.capabilities.shareable and delta is not True):
        return home
    if asked is None:
        return host_near(home)
    cause = "deltas are found on the host" if delta is True else "it cannot share memory"
    raise ValueError(f"snapshots cannot be kept on {home}, since {cause}; use 'cpu'")
