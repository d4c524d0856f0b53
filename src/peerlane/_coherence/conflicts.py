"""Ends conflicts, by a policy."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from peerlane._arrays.buffer import view_of
from peerlane._coherence.addresses import as_bytes
from peerlane._coherence.copies import Copy, CopyRange
from peerlane._coherence.directory import lock
from peerlane._coherence.group import transfers_of
from peerlane._coherence.journal import Change
from peerlane._coherence.options import ConflictPolicy, Merge, Policy
from peerlane._coherence.validity import Validity, Versions
from peerlane._errors import ConflictError
from peerlane._runtime.jobs import until_done
from peerlane._runtime.waiting import Steps
from peerlane._transfer.parts import Ranges
from peerlane._transfer.scheduler import copy_ranges
from peerlane._transfer.strategy import Priority
from peerlane._transfer.transfer import Transfer, job_of


class Conflict(NamedTuple):
    reader: Copy
    start: int
    end: int
    versions: Versions


def resolve(copy_ranges: Iterable[CopyRange], policy: Policy | None = None) -> list[Steps[None]]:
    """Under the lock. Returns the merges, for the caller to run outside it, and to look again."""
    merges = []
    for conflict in _conflicts(copy_ranges):
        group = conflict.reader.group
        chosen = group.domain.policy if policy is None else policy
        if chosen is ConflictPolicy.RAISE:
            raise _error(conflict)
        if isinstance(chosen, ConflictPolicy):
            _, start, end, _ = conflict
            choose = functools.partial(Validity.resolve, start=start, end=end, policy=chosen)
            group.journal.append(Change(choose))
        else:
            merges.append(_until_merged(conflict, chosen))
    return merges


def _conflicts(copy_ranges: Iterable[CopyRange]) -> list[Conflict]:
    found = {
        (copy.group, entry[0]): Conflict(copy, *entry)
        for copy, spans in copy_ranges
        if copy.group.state.conflicts
        for span in spans
        for entry in copy.group.state.conflicts.touching(*span)
    }
    return list(found.values())


def _error(conflict: Conflict) -> ConflictError:
    reader, start, end, versions = conflict
    itemsize = reader.footprint.view.dtype.itemsize
    first = (max(start, reader.span[0]) - reader.span[0]) // itemsize
    last = -((reader.span[0] - min(end, reader.span[1])) // itemsize)
    sides = ("/".join(sorted({copy.device.id for copy in each.holders})) for each in versions)
    return ConflictError(
        f"elements {first} to {last} of the copy on {reader.device} have conflicting versions, on "
        f"{' and on '.join(sides)}: each was written without seeing the other. They are all kept; "
        "choose with synchronize(buffer, on_conflict=...)"
    )


def _until_merged(conflict: Conflict, merge: Merge) -> Steps[None]:
    """Does nothing if the conflict changes meanwhile."""
    reader, start, end, versions = conflict
    group = reader.group
    holders = [next(iter(version.holders)) for version in versions]
    is_aligned = not (start % group.dtype.itemsize or end % group.dtype.itemsize)
    dtype = group.dtype if is_aligned else np.dtype(np.uint8)
    sides = [np.empty((end - start) // dtype.itemsize, dtype) for _ in holders]
    key = object()
    try:
        with lock:
            if not _stands(conflict):
                return
            group.merging[key] = start, end
            downloads = [
                _exchange(copy, start, side, upward=False)
                for copy, side in zip(holders, sides, strict=True)
            ]
        yield from until_done(job_of(each) for each in downloads)
        for download in downloads:
            download.result()
        merged = functools.reduce(functools.partial(_checked, merge), sides)
        with lock:
            if _stands(conflict) and key in group.merging:
                upload = _exchange(holders[-1], start, merged, upward=True)
                group.overwrite(holders[-1], [(start, end)], upload)
    finally:
        with lock:
            group.merging.pop(key, None)


def _stands(conflict: Conflict) -> bool:
    reader, start, end, versions = conflict
    group = reader.group
    if not group.is_tracked:
        return False
    group.settle()
    return group.state.conflicts.touching(start, end) == [(start, end, versions)]


def _exchange(copy: Copy, start: int, array: NDArray[Any], *, upward: bool) -> Transfer:
    """Copies between a host array and the bytes of `copy` from `start` on."""
    ours, theirs, offset = as_bytes(view_of(array)), as_bytes(copy.view), start - copy.span[0]
    if upward:
        ranges, after = Ranges(ours, theirs, [(0, offset, array.nbytes)]), []
    else:
        ranges = Ranges(theirs, ours, [(offset, 0, array.nbytes)])
        after = transfers_of(copy.group.journal.filling(copy, [(start, start + array.nbytes)]))
    return copy_ranges(
        copy.group.domain.scheduler, [ranges], Priority.NORMAL, after, copy.stream_work.pending()
    )


def _checked(merge: Merge, older: NDArray[Any], newer: NDArray[Any]) -> NDArray[Any]:
    merged = merge(older, newer)
    if merged is None or np.shape(merged) != older.shape:
        raise ValueError(
            f"merge(older, newer) must return an array of shape {older.shape}, like its "
            f"arguments, not {'None' if merged is None else np.shape(merged)}; the conflict stands"
        )
    return np.array(merged, older.dtype)
