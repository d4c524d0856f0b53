"""`Manifest`: the keys of a publication, their shards, and where those lie in a snapshot."""

import contextlib
import functools
import importlib
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from peerlane._arrays import pytrees, views
from peerlane._arrays.buffer import P2PBuffer
from peerlane._arrays.dtypes import DType
from peerlane._arrays.pytrees import Path
from peerlane._arrays.tensors import can_live_on, is_tensor, tensor_over
from peerlane._devices import registry
from peerlane._devices.device import Device
from peerlane._native import View
from peerlane._transfer.bundles import Bundle, Numbers, Starts
from peerlane._versions import shards
from peerlane._versions.boxes import Boxes
from peerlane._versions.pytree import Pytree, Relations, name

_ALIGNMENT = 256


class Keys(NamedTuple):
    """The arrays that are published, whichever way they are cut."""

    paths: list[Path]
    types: list[tuple[DType, tuple[int, ...]]]
    libraries: list[str]
    are_plain: list[bool]
    """Plain arrays may differ between ranks, as BatchNorm's buffers do. Shards may not."""
    skeletons: list[bytes]
    """The pytree without its arrays, pickled in one or two ways; or none, if ranks differ in it."""

    def rebuild(self, arrays: Sequence[Any]) -> Any:
        """Returns a pytree like the publisher's, with these arrays."""
        if not self.skeletons:
            return _nested(self.paths, arrays)
        try:
            skeleton = pickle.loads(self.skeletons[0])
        except (ImportError, AttributeError):  # this process lacks the publisher's classes
            skeleton = pickle.loads(self.skeletons[-1])
        return pytrees.rebuild(skeleton, arrays)


@dataclass(eq=False)
class Manifest:
    """A snapshot has one block on each of its `places`, and holds each shard in C order."""

    keys: Keys
    boxes: Boxes
    """Those of the shards. The following arrays have an entry for each, too."""
    aliases: Numbers
    """The first shard with the same memory, which is the one that is stored."""
    blocks: Numbers
    offsets: Numbers
    places: list[str]
    block_sizes: list[int]
    relations: Relations = field(default_factory=dict)
    firsts: list[int] = field(default_factory=lambda: [0])
    """The number of each rank's first shard."""
    is_remote: bool = False
    """All readers then take the first of equal shards, so that their host fetches only that one."""

    @classmethod
    def of(cls, pytree: Pytree, dtypes: Sequence[DType], homes: Sequence[Device]) -> "Manifest":
        """Lays out a pytree, with a type for each key and a device for each shard."""
        known: dict[object, Any] = {}  # equal types as one object, which a pickle has but once
        types = [
            (dtype, shape) for dtype, (_, shape) in zip(dtypes, pytree.layout.types, strict=True)
        ]
        for path, (_, shape) in zip(pytree.paths, types, strict=True):
            if shape is None:
                raise ValueError(f"{name(path)}: give a Shard that is published the whole's shape")
        keys = Keys(
            pytree.paths,
            [known.setdefault(each, each) for each in types],
            list(map(_library, pytree.leaves)),
            [not shards.is_sharded(leaf) for leaf in pytree.leaves],
            _skeletons(pytree.given, len(pytree.paths)),
        )
        aliases = pytree.aliases([dtypes[key] for key in pytree.layout.keys])
        made = cls._laid_out(keys, pytree.boxes, aliases, homes)
        made.relations = pytree.relations(made.stored.tolist())
        return made

    @classmethod
    def _laid_out(
        cls, keys: Keys, boxes: Boxes, aliases: Numbers, homes: Sequence[Device]
    ) -> "Manifest":
        numbers = {device: number for number, device in enumerate(dict.fromkeys(homes))}
        blocks = np.array([numbers[home] for home in homes], np.int64)
        places = [device.uuid or device.id for device in numbers]
        made = cls(keys, boxes, aliases, blocks, np.zeros_like(blocks), places, [])
        for block in range(len(places)):
            members = made.stored[blocks[made.stored] == block]
            rooms = -(-made.sizes[members] // _ALIGNMENT) * _ALIGNMENT
            made.offsets[members] = np.cumsum(rooms) - rooms
            made.block_sizes.append(int(rooms.sum()))
        made.offsets = made.offsets[aliases]
        return made

    def unsharded(self, device: Device) -> "Manifest":
        """Lays out the whole arrays in one block."""
        return self._laid_out(self.keys, self.wholes, self.ties, [device] * len(self.ties))

    def packed(self) -> tuple[bytes, tuple[Any, ...]]:
        """Gives what `join` takes. Ranks mostly have the same keys, which it reads once."""
        places = self.blocks, self.offsets, self.places, self.block_sizes
        return pickle.dumps(self.keys, 5), (self.boxes, self.aliases, *places, self.relations)

    @classmethod
    def join(cls, packed: Sequence[tuple[bytes, tuple[Any, ...]]]) -> "Manifest":
        """Makes one manifest of all ranks', whose blocks follow each other."""
        load: Callable[[bytes], Keys] = functools.cache(pickle.loads)
        ranks = [cls(load(keys), *rest) for keys, rest in packed]
        if len(ranks) == 1:
            return ranks[0]
        keys, numbers = _joined_keys([each.keys for each in ranks])
        firsts = np.cumsum([0, *(len(each.aliases) for each in ranks[:-1])]).tolist()
        first_blocks = np.cumsum([0, *(len(each.places) for each in ranks[:-1])]).tolist()
        boxes = [
            each.boxes._replace(keys=numbers[id(each.keys)][each.boxes.keys]) for each in ranks
        ]
        return cls(
            keys,
            Boxes.join(boxes),
            np.concatenate([each.aliases + n for each, n in zip(ranks, firsts, strict=True)]),
            np.concatenate([each.blocks + n for each, n in zip(ranks, first_blocks, strict=True)]),
            np.concatenate([each.offsets for each in ranks]),
            [place for each in ranks for place in each.places],
            [size for each in ranks for size in each.block_sizes],
            {
                (a + first, b + first): relation
                for each, first in zip(ranks, firsts, strict=True)
                for (a, b), relation in each.relations.items()
            },
            firsts,
        )

    # For each shard

    @functools.cached_property
    def itemsizes(self) -> Numbers:
        return np.array([dtype.itemsize for dtype, _ in self.keys.types], np.int64)[self.boxes.keys]

    @functools.cached_property
    def sizes(self) -> Numbers:
        return self.boxes.volumes * self.itemsizes

    @functools.cached_property
    def stored(self) -> Numbers:
        return np.flatnonzero(self.aliases == np.arange(len(self.aliases)))

    def distinct(self) -> Numbers:
        """Returns the shards that do not have the same box as an earlier one."""
        return np.unique(np.vstack(self.boxes), axis=1, return_index=True)[1]

    def name(self, shard: int) -> str:
        return name(self.keys.paths[self.boxes.keys[shard]])

    def starts(self, snapshot: Bundle, shards: Numbers, offsets: Numbers) -> Starts:
        return Starts(snapshot, self.blocks[shards], self.offsets[shards] + offsets)

    def view(self, snapshot: Bundle, shard: int) -> View:
        dtype, whole = self.keys.types[self.boxes.keys[shard]]
        shape = tuple(self.boxes.extents[: len(whole), shard].tolist())
        return views.dense(
            snapshot.views[self.blocks[shard]], dtype, shape, int(self.offsets[shard])
        )

    # For each key

    @functools.cached_property
    def wholes(self) -> Boxes:
        return Boxes.whole([shape for _, shape in self.keys.types]).with_axes(self.axes)

    @functools.cached_property
    def whole_shards(self) -> Numbers:
        """The first shard that is the whole array, or -1."""
        found, keys = np.full(len(self.keys.paths), -1), self.boxes.keys
        extents = self.boxes.with_axes(self.axes).extents
        candidates = np.flatnonzero((extents == self.wholes.extents.take(keys, 1)).all(axis=0))
        numbers, firsts = np.unique(keys[candidates], return_index=True)
        found[numbers] = candidates[firsts]
        return found

    @functools.cached_property
    def ties(self) -> Numbers:
        return ties_of(self.boxes, self.aliases, self.keys.types)

    # For all

    @functools.cached_property
    def axes(self) -> int:
        """The most that any array has, and at least 1."""
        return max(len(self.boxes.starts), *(len(shape) for _, shape in self.keys.types), 1)

    @property
    def nbytes(self) -> int:
        return int(self.sizes[self.stored].sum())

    @functools.cached_property
    def has_tensors(self) -> bool:
        return "torch" in self.keys.libraries

    def devices(self) -> list[Device]:
        return list(map(registry.device, self.places))

    def rebuild(self, snapshot: Bundle, for_tensors: Bundle, *, writable: bool) -> Any:
        """Returns the pytree over a snapshot in which each array is whole."""

        @functools.cache
        def array(shard: int, library: str) -> Any:
            memory = for_tensors if library == "torch" else snapshot
            return as_library(self.view(memory, shard), library, writable)

        stored = self.aliases[self.whole_shards].tolist()
        return self.keys.rebuild(list(map(array, stored, self.keys.libraries)))


def ties_of(boxes: Boxes, aliases: Numbers, types: Sequence[object]) -> Numbers:
    """Returns for each key the one whose memory all its shards have, for the same boxes."""
    ties, keys = np.arange(len(types)), boxes.keys
    tied = np.flatnonzero(aliases != np.arange(len(aliases)))
    tied = tied[(boxes.starts[:, tied] == boxes.starts[:, aliases[tied]]).all(axis=0)]
    ties[keys[tied]] = keys[aliases[tied]]
    tied = tied[ties[keys[tied]] == keys[aliases[tied]]]
    counts = np.bincount(keys[boxes.extents.all(axis=0)], minlength=len(types))
    is_tied = np.bincount(keys[tied], minlength=len(types)) == counts
    for key in np.flatnonzero(ties != np.arange(len(types))).tolist():
        if not is_tied[key] or ties[key] > key or types[key] != types[ties[key]]:
            ties[key] = key
        ties[key] = ties[ties[key]]
    return ties


def as_library(view: View, library: str, writable: bool) -> Any:
    """Returns an array of the type that was published, where that can live in this memory."""
    on_host = view.device.capabilities.host_accessible
    if library == "torch":
        importlib.import_module("torch")
        if can_live_on(view.device):
            return tensor_over(P2PBuffer(view))  # which has no read-only tensors
    view = view if writable else views.read_only(view)
    return P2PBuffer(view).numpy() if library == "numpy" and on_host else P2PBuffer(view)


def _joined_keys(ranks: list[Keys]) -> tuple[Keys, dict[int, Numbers]]:
    """Returns the keys of all ranks, and by the id of each rank's keys their new numbers."""
    joined, positions, first_ranks = Keys([], [], [], [], []), dict[Path, int](), list[int]()
    numbers: dict[int, Numbers] = {}
    for rank, keys in enumerate(ranks):
        if id(keys) in numbers:
            continue
        for entry in zip(keys.paths, keys.types, keys.libraries, keys.are_plain, strict=True):
            path, (dtype, shape) = entry[:2]
            if (position := positions.setdefault(path, len(positions))) == len(first_ranks):
                first_ranks.append(rank)
                for column, value in zip(joined, entry, strict=False):
                    column.append(value)  # type: ignore[attr-defined]
            elif (other := joined.types[position]) != (dtype, shape):
                raise ValueError(
                    f"the ranks disagree on {name(path)}: it is {other[0]} {other[1]} on rank "
                    f"{first_ranks[position]}, and {dtype} {shape} on rank {rank}; publish the "
                    "same type on all, and each part of an array as a Shard"
                )
        numbers[id(keys)] = np.array([positions[path] for path in keys.paths], np.int64)
    is_alike = joined.paths == ranks[0].paths
    return joined._replace(skeletons=ranks[0].skeletons if is_alike else []), numbers


def _nested(paths: list[Path], arrays: Sequence[Any]) -> dict[Any, Any]:
    pytree: dict[Any, Any] = {}
    for path, array in zip(paths, arrays, strict=True):
        *outer, last = path or (None,)
        functools.reduce(lambda inner, key: inner.setdefault(key, {}), outer, pytree)[last] = array
    return pytree


def _library(leaf: Any) -> str:
    shard = leaf.shards[0] if isinstance(leaf, shards.Shards) else leaf
    array = shard.array if isinstance(shard, shards.Shard) else shard
    return "torch" if is_tensor(array) else "numpy" if isinstance(array, np.ndarray) else ""


def _skeletons(pytree: Any, count: int) -> list[bytes]:
    """Pickles the pytree without its arrays, in its own containers and in built-in ones."""
    found = [pickle.dumps(pytrees.rebuild(pytree, [None] * count, plain=True))]
    places = [object() for _ in range(count)]  # a read-only mapping is rebuilt by their identity
    # Such as a class within a function, or a container that takes nothing but tensors.
    with contextlib.suppress(Exception):
        found.insert(0, pickle.dumps(pytrees.rebuild(pytree, places)))
    return found
