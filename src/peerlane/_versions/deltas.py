"""Finds and applies changes by element, on the host. `native/copy/delta.hpp` has their code."""

from collections.abc import Iterator

import numpy as np

from peerlane import _native
from peerlane._arguments import MIB
from peerlane._devices.host import copy_threads
from peerlane._errors import TransferError
from peerlane._runtime.waiting import Pause, Steps
from peerlane._transfer.bundles import Bundle, Numbers
from peerlane._versions.boxes import repeated
from peerlane._versions.changes import Changes, Delta, Runs
from peerlane._versions.manifest import Manifest

_CHUNK = 4 * MIB  # gets a code of its own, or goes whole if too much of it has changed
_BATCH = 64 * MIB  # between two chances for Ctrl-C and for other tasks
_LONGEST_ENTRY = 18  # the room that the encoder wants for one more element


def encode(manifest: Manifest, old: Bundle, new: Bundle, suspects: Runs) -> Steps[Changes]:
    """Compares two snapshots within some runs, and returns their changes."""
    runs = _chunks(manifest, suspects)
    before, after = (manifest.starts(each, *runs[:2]).addresses() for each in (old, new))
    room = runs.sizes // 4 + _LONGEST_ENTRY
    rows = np.stack([before, after, runs.sizes, _widths(manifest, runs), room], axis=1)
    codes, batches = [], list(_batches(rows))
    code = np.empty(max(batch[:, 4].sum() for batch in batches), np.uint8)
    for batch in batches:
        _native.encode_deltas(batch, code.ctypes.data, _threads(batch))
        codes.append(code[: batch[:, 4].clip(0).sum()].copy())
        yield Pause(0)
    lengths = rows[:, 4]
    delta = Delta(runs.pick(lengths > 0), lengths[lengths > 0], np.concatenate(codes).data)
    return Changes([delta] if len(delta.code) else [], runs.pick(lengths < 0))


def apply(
    manifest: Manifest, runs: Runs, codes: Numbers, lengths: Numbers, targets: Numbers
) -> Steps[None]:
    """Applies the codes of runs. `codes` and `targets` are each run's addresses."""
    rows = np.stack([codes, targets, runs.sizes, _widths(manifest, runs), lengths], axis=1)
    for batch in _batches(rows):
        if not _native.apply_deltas(batch, _threads(batch)):
            raise TransferError("a version's delta is damaged; pull again to get all of it")
        yield Pause(0)


def _widths(manifest: Manifest, runs: Runs) -> Numbers:
    """An element that is wider than 8 bytes, or no power of two, counts as several."""
    itemsizes = manifest.itemsizes[runs.arrays]
    return (itemsizes & -itemsizes).clip(max=8)


def _chunks(manifest: Manifest, runs: Runs) -> Runs:
    """Cuts between elements, so that each can also be copied into a strided array."""
    itemsizes = manifest.itemsizes[runs.arrays]
    longest = np.maximum(_CHUNK // itemsizes, 1) * itemsizes
    parents, nth = repeated(-(-runs.sizes // longest))
    skipped = nth * longest[parents]
    arrays, offsets, sizes = runs.pick(parents)
    return Runs(arrays, offsets + skipped, np.minimum(sizes - skipped, longest[parents]))


def _threads(batch: Numbers) -> int:
    return max(1, min(copy_threads(), int(batch[:, 2].sum()) // _CHUNK))


def _batches(rows: Numbers) -> Iterator[Numbers]:
    numbers = np.cumsum(rows[:, 2]) // _BATCH
    yield from np.split(rows, np.flatnonzero(np.diff(numbers)) + 1)
