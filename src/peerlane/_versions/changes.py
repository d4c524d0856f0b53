"""What differs between two versions, as runs of bytes within the arrays."""

import functools
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from peerlane._arrays.dtypes import from_torch
from peerlane._arrays.tensors import is_tensor
from peerlane._transfer.bundles import Numbers
from peerlane._versions.manifest import Manifest
from peerlane._versions.nest import name

_IN_PLACE = "update() takes no new values: write them into the published arrays, and then call it"


class Runs(NamedTuple):
    arrays: Numbers
    offsets: Numbers
    sizes: Numbers

    @classmethod
    def whole(cls, manifest: Manifest, arrays: Numbers) -> "Runs":
        return cls(arrays, np.zeros_like(arrays), manifest.sizes[arrays])

    @classmethod
    def join(cls, *several: "Runs") -> "Runs":
        return cls(*map(np.concatenate, zip(*several, strict=True)))

    def merged(self, manifest: Manifest) -> "Runs":
        """The same bytes, in order and once each: the targets of a transfer must not overlap."""
        firsts = np.cumsum(manifest.sizes + 1) - manifest.sizes - 1  # with a gap between two arrays
        starts = firsts[self.arrays] + self.offsets
        order = np.argsort(starts, kind="stable")
        starts, reach = starts[order], np.maximum.accumulate((starts + self.sizes)[order])
        begins = starts > np.append(-1, reach)[:-1]
        heads = self.pick(order[begins])
        return heads._replace(sizes=reach[np.roll(begins, -1)] - starts[begins])

    def pick(self, which: Any) -> "Runs":
        return Runs(self.arrays[which], self.offsets[which], self.sizes[which])

    @property
    def nbytes(self) -> int:
        return int(self.sizes.sum())


def repeated(counts: Numbers) -> tuple[Numbers, Numbers]:
    """Each index as often as its count says, and which of its repeats each is."""
    indices = np.repeat(np.arange(len(counts)), counts)
    return indices, np.arange(len(indices)) - (np.cumsum(counts) - counts)[indices]


class Hints:
    """Reads the `changed` of an update."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._rows = np.array([shape[0] if shape else 0 for _, shape in manifest.types], np.int64)
        # Each row of each array gets a number, with a gap between two arrays.
        self._first_rows = np.cumsum(self._rows + 1) - self._rows - 1

    def runs(self, changed: Any) -> Runs:
        if isinstance(changed, str):
            changed = [changed]
        if not isinstance(changed, Iterable):
            raise TypeError(f"changed must be a list of keys, or {{key: rows}}, not {changed!r}")
        hints = changed.items() if isinstance(changed, Mapping) else ((k, None) for k in changed)
        whole, partial, rows = set[int](), [], []
        for key, given in hints:
            arrays = self._arrays(key)
            if given is None:
                whole.update(arrays)
                continue
            partial += arrays
            rows += [self._row_numbers(array, given) for array in arrays]
        if overlaps := self._manifest.overlaps:  # what changes one array changes those over it
            named = {*whole, *partial}
            whole.update(b for pair in overlaps for a, b in (pair, pair[::-1]) if a in named)
        runs = Runs.whole(self._manifest, np.array(sorted(whole), np.int64))
        return Runs.join(runs, self._merged(partial, rows, whole)) if rows else runs

    @functools.cached_property
    def _by_key(self) -> dict[object, list[int]]:
        """A key is a path or the start of one: as a tuple, with dots, or as its only step."""
        found: dict[object, list[int]] = {}
        for path, alias in zip(self._manifest.paths, self._manifest.aliases.tolist(), strict=True):
            starts = [path[:length] for length in range(1, len(path) + 1)]
            names = ".".join(map(str, path)).split(".")  # a state_dict has dots within its keys
            dotted = (".".join(names[:length]) for length in range(1, len(names) + 1))
            for key in {*path[:1], *starts, *(dotted if path else ())}:
                found.setdefault(key, []).append(alias)
        return found

    def _arrays(self, key: object) -> list[int]:
        if (arrays := self._by_key.get(key)) is None:
            raise ValueError(f"changed names {key!r}, which is not among the published keys")
        return arrays

    def _row_numbers(self, array: int, given: Any) -> Numbers:
        count = int(self._rows[array])
        if isinstance(given, slice):
            return np.arange(*given.indices(count))
        if is_tensor(given) and given.is_floating_point():
            given = np.broadcast_to(np.zeros((), from_torch(given.dtype)), given.shape)  # refused
        elif is_tensor(given):  # several times as quick as NumPy's own way
            given = (given if given.is_cpu else given.cpu()).numpy()
        rows, subject = np.asarray(given), self._manifest.paths[array]
        if rows.dtype.kind in "iub" and (rows.dtype, rows.shape) == self._manifest.types[array]:
            warnings.warn(
                f"changed gives {name(subject)} an array of its own shape and type, which is taken "
                f"for rows. {_IN_PLACE}",
                stacklevel=2,
            )
        if rows.dtype.kind == "b" and rows.shape == (count,):
            return np.flatnonzero(rows)
        if rows.size and rows.dtype.kind not in "iu":
            raise TypeError(
                f"the rows of {name(subject)} must be integers, a slice or a mask of {count}, not "
                f"{rows.dtype} {rows.shape}. {_IN_PLACE}"
            )
        return rows.astype(np.int64, copy=False).reshape(-1)

    def _merged(self, partial: list[int], listed: list[Numbers], whole: set[int]) -> Runs:
        arrays, rows = np.repeat(partial, list(map(len, listed))), np.concatenate(listed)
        counts = self._rows[arrays]
        for wrong in np.flatnonzero((rows < -counts) | (rows >= counts))[:1]:
            subject = name(self._manifest.paths[arrays[wrong]])
            raise IndexError(f"{subject} has {counts[wrong]} rows, and no row {rows[wrong]}")
        numbers = self._first_rows[arrays] + np.where(rows < 0, rows + counts, rows)
        numbers = np.sort(numbers[~np.isin(arrays, list(whole))] if whole else numbers)
        firsts = numbers[np.diff(numbers, prepend=-2) > 1]
        lasts = numbers[np.diff(numbers, append=np.iinfo(np.int64).max) > 1]
        arrays = np.searchsorted(self._first_rows, firsts, "right") - 1
        width = self._manifest.sizes[arrays] // self._rows[arrays]
        return Runs(
            arrays, (firsts - self._first_rows[arrays]) * width, (lasts - firsts + 1) * width
        )
