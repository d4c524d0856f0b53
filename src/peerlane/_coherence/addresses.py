"""Which bytes of one array a region of another names, where both are views of one memory."""

import functools
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from peerlane._arrays.tracking import BlocksOf, Elements, Region, whole
from peerlane._coherence.ranges import Spans
from peerlane._native import View

_Numbers: TypeAlias = NDArray[np.int64]


class Footprint:
    """Where an array's bytes lie. It keeps no memory alive."""

    def __init__(self, view: View) -> None:
        self.view = view.owned_by(None)
        self.hull = view.hull
        self._contiguous = view.contiguous

    def offset_of(self, view: View) -> int | None:
        """Returns the byte offset of `view`, if it is one range of the flat array, in order."""
        if self._contiguous and view.contiguous:
            low, high = view.hull
            return low - self.hull[0] if self.hull[0] <= low and high <= self.hull[1] else None
        return 0 if _geometry(view) == _geometry(self.view) else None

    def find(self, region: Region, origin: int) -> Spans:
        """The region's bytes, as positions in the flattened array, which starts at `origin`."""
        if isinstance(region, Elements) and (offset := self.offset_of(region.view)) is not None:
            itemsize = region.view.dtype.itemsize
            start = origin + offset + region.offset * itemsize
            return [(start, start + region.size * itemsize)] if region.size else []
        starts, ends = _runs(region)
        addresses, positions = self._sorted_runs
        run = self.view.run
        first = np.searchsorted(addresses, starts - run, "right")
        counts = np.searchsorted(addresses, ends) - first
        # One row for each pair of a run of the region and a run of the array that overlap.
        theirs = np.repeat(np.arange(len(starts)), counts)
        ours = first[theirs] + np.arange(len(theirs)) - (np.cumsum(counts) - counts)[theirs]
        low, high = (np.clip(side[theirs] - addresses[ours], 0, run) for side in (starts, ends))
        return _merged(origin + positions[ours] + low, origin + positions[ours] + high)

    @functools.cached_property
    def _sorted_runs(self) -> tuple[_Numbers, _Numbers]:
        addresses, _ = _runs(whole(self.view))
        order = np.argsort(addresses)
        return addresses[order], order * self.view.run


def as_bytes(view: View) -> View:
    """The same bytes in the same order, so that offsets into it count bytes."""
    if view.contiguous:
        return view.derive(np.dtype(np.uint8), 0, (view.nbytes,), (1,))
    shape, strides = (*view.shape, view.dtype.itemsize), (*view.strides, 1)
    return view.derive(np.dtype(np.uint8), 0, shape, strides)


def _geometry(view: View) -> tuple[object, ...]:
    return view.address, view.dtype.itemsize, view.shape, view.strides


def _runs(region: Region) -> tuple[_Numbers, _Numbers]:
    """The first address of each run of adjacent bytes, and the one after its last."""
    view = region.view
    if isinstance(region, BlocksOf):
        shape, strides = list(view.shape), list(view.strides)
        del shape[region.axis]
        shifts = region.numbers[:, None] * strides.pop(region.axis)
        starts, ends = _runs(whole(view.derive(view.dtype, 0, shape, strides)))
        return (starts + shifts).ravel(), (ends + shifts).ravel()
    if not region.size:
        return np.empty(0, np.int64), np.empty(0, np.int64)
    itemsize, run = view.dtype.itemsize, view.run
    first, last = region.offset * itemsize, (region.offset + region.size) * itemsize
    positions = np.arange(first - first % run, last, run)
    starts, rest = np.full(len(positions), view.address), positions // itemsize
    for extent, stride in zip(view.shape[::-1], view.strides[::-1], strict=True):
        rest, index = np.divmod(rest, extent)
        starts += index * stride
    return starts + np.maximum(first - positions, 0), starts + np.minimum(last - positions, run)


def _merged(starts: _Numbers, ends: _Numbers) -> Spans:
    if not len(starts):
        return []
    order = np.argsort(starts)
    starts, reach = starts[order], np.maximum.accumulate(ends[order])
    gaps = starts[1:] > reach[:-1]
    firsts, lasts = starts[np.r_[True, gaps]], reach[np.r_[gaps, True]]
    return list(zip(firsts.tolist(), lasts.tolist(), strict=True))
