"""`Hints`: reads the `changed` of an update."""

import functools
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from peerlane._arrays.dtypes import from_torch
from peerlane._arrays.pytrees import Path
from peerlane._arrays.tensors import is_tensor
from peerlane._transfer.bundles import Numbers
from peerlane._versions.changes import Runs
from peerlane._versions.manifest import Manifest

_IN_PLACE = "update() takes no new values: write them into the published arrays, and then call it"


class Hints:
    """Turns keys, and rows of their whole arrays, into runs in one rank's shards."""

    def __init__(self, manifest: Manifest, unwrapped: Callable[[str], str]) -> None:
        """`unwrapped` gives the key for a name from a module's `named_parameters()`."""
        self._unwrapped = unwrapped
        self._manifest, self._aliases = manifest, manifest.aliases.tolist()
        self._types = [manifest.keys.types[key] for key in manifest.boxes.keys.tolist()]
        self._whole_rows = np.array([(*shape, 0)[0] for _, shape in self._types], np.int64)
        self._starts, self._rows = manifest.boxes.starts[0], manifest.boxes.extents[0]
        # Each row of each shard gets a number, with a gap between two shards.
        self._first_rows = np.cumsum(self._rows + 1) - self._rows - 1

    def runs(self, changed: Any, is_elsewhere: Callable[[object], bool]) -> Runs:
        """Returns what has changed. `is_elsewhere` tells whether other ranks have a key."""
        if isinstance(changed, str):
            changed = [changed]
        if not isinstance(changed, Iterable):
            raise TypeError(f"changed must be a list of keys, or {{key: rows}}, not {changed!r}")
        hints = changed.items() if isinstance(changed, Mapping) else ((k, None) for k in changed)
        whole, partial, rows = set[int](), list[int](), list[Numbers]()
        for named, given in hints:
            is_wrapped = isinstance(named, str) and named not in self._by_key
            key = self._unwrapped(named) if is_wrapped else named
            if key not in self._by_key and not is_elsewhere(key):
                raise ValueError(f"changed names {named!r}, which is not among the published keys")
            shards = self._by_key.get(key, [])
            if given is None:
                whole.update(map(self._aliases.__getitem__, shards))
                continue
            partial += shards
            rows += [self._row_numbers(shard, given) for shard in shards]
        if relations := self._manifest.relations:  # what changes one shard changes those over it
            named = {*whole, *map(self._aliases.__getitem__, partial)}
            whole.update(b for pair in relations for a, b in (pair, pair[::-1]) if a in named)
        runs = Runs.whole(self._manifest, np.array(sorted(whole), np.int64))
        return Runs.join(runs, self._merged(partial, rows, whole)) if rows else runs

    @functools.cached_property
    def _by_key(self) -> dict[object, list[int]]:
        paths = self._manifest.keys.paths
        found: dict[object, list[int]] = {key: [] for key in keys_to(paths)}
        for shard, number in enumerate(self._manifest.boxes.keys.tolist()):
            for key in set(keys_to([paths[number]])):
                found[key].append(shard)
        return found

    def _row_numbers(self, shard: int, given: Any) -> Numbers:
        count = int(self._whole_rows[shard])
        if isinstance(given, slice):
            return np.arange(*given.indices(count))
        if is_tensor(given) and given.is_floating_point():
            given = np.broadcast_to(np.zeros((), from_torch(given.dtype)), given.shape)  # refused
        elif is_tensor(given):  # several times as quick as NumPy's own way
            given = (given if given.is_cpu else given.cpu()).numpy()
        rows = np.asarray(given)
        if rows.dtype.kind in "iub" and (rows.dtype, rows.shape) == self._types[shard]:
            warnings.warn(
                f"changed gives {self._manifest.name(shard)} an array of its own shape and type, "
                f"which is taken for rows. {_IN_PLACE}",
                stacklevel=2,
            )
        if rows.dtype.kind == "b" and rows.shape == (count,):
            return np.flatnonzero(rows)
        if rows.size and rows.dtype.kind not in "iu":
            raise TypeError(
                f"the rows of {self._manifest.name(shard)} must be integers, a slice or a mask of "
                f"{count}, not {rows.dtype} {rows.shape}. {_IN_PLACE}"
            )
        return rows.astype(np.int64, copy=False).reshape(-1)

    def _merged(self, partial: list[int], listed: list[Numbers], whole: set[int]) -> Runs:
        shards, rows = np.repeat(partial, list(map(len, listed))), np.concatenate(listed)
        counts = self._whole_rows[shards]
        for wrong in np.flatnonzero((rows < -counts) | (rows >= counts))[:1]:
            subject = self._manifest.name(shards[wrong])
            raise IndexError(f"{subject} has {counts[wrong]} rows, and no row {rows[wrong]}")
        rows = np.where(rows < 0, rows + counts, rows) - self._starts[shards]
        shards = self._manifest.aliases[shards]
        kept = (rows >= 0) & (rows < self._rows[shards])
        if whole:
            kept &= ~np.isin(shards, list(whole))
        numbers = np.sort((self._first_rows[shards] + rows)[kept])
        firsts = numbers[np.diff(numbers, prepend=-2) > 1]
        lasts = numbers[np.diff(numbers, append=np.iinfo(np.int64).max) > 1]
        shards = np.searchsorted(self._first_rows, firsts, "right") - 1
        width = self._manifest.sizes[shards] // self._rows[shards]
        return Runs(
            shards, (firsts - self._first_rows[shards]) * width, (lasts - firsts + 1) * width
        )


def keys_to(paths: Sequence[Path]) -> Iterator[object]:
    """Yields each path and each start of one: as a tuple, with dots, or as its only step."""
    for path in filter(None, paths):
        names = ".".join(map(str, path)).split(".")  # a state_dict has dots within its keys
        yield path[0]
        yield from (path[:length] for length in range(1, len(path) + 1))
        yield from (".".join(names[:length]) for length in range(1, len(names) + 1))
