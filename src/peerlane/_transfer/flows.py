"""What each kind of request reads and writes, for the observer of tracked memory.

These are generators, which do no work while nothing is tracked. The requests have been checked.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from peerlane._arrays.buffer import view_of
from peerlane._arrays.tracking import BlocksOf, Elements, Flow, whole
from peerlane._transfer.blocks import BlockRequest
from peerlane._transfer.bundles import Numbers, Starts
from peerlane._transfer.checks import checked_range


def of_range(
    source: Any, target: Any, source_offset: int, target_offset: int, count: int | None
) -> Iterator[Flow]:
    taken, placed = view_of(source), view_of(target)
    read = Elements(taken, *checked_range("source", taken.size, source_offset, count))
    yield read, Elements(placed, *checked_range("target", placed.size, target_offset, read.size))


def of_pairs(sources: Iterable[Any], targets: Iterable[Any]) -> Iterator[Flow]:
    for source, target in zip(sources, targets, strict=True):
        read = whole(view_of(source))
        yield read, Elements(view_of(target), 0, read.size)


def of_blocks(request: BlockRequest) -> Iterator[Flow]:
    for source, target, source_axis, target_axis, _ in request.layers:
        read = BlocksOf(source, source_axis, request.taken.array)
        yield read, BlocksOf(target, target_axis, request.placed.array)


def of_runs(taken: Starts, placed: Starts, sizes: Numbers) -> Iterator[Flow]:
    yield from zip(_elements(taken, sizes), _elements(placed, sizes), strict=True)


def _elements(starts: Starts, sizes: Numbers) -> Iterator[Elements]:
    runs = zip(starts.arrays.tolist(), starts.offsets.tolist(), sizes.tolist(), strict=True)
    for array, offset, size in runs:
        view = starts.bundle.views[array]
        yield Elements(view, offset // view.dtype.itemsize, size // view.dtype.itemsize)
