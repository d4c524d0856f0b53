"""A block-list request, checked."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from peerlane._arguments import integer
from peerlane._arrays.buffer import view_of, wrap
from peerlane._devices import streams
from peerlane._native import View
from peerlane._transfer import checks


class Layer(NamedTuple):
    source: View
    target: View
    source_axis: int
    target_axis: int
    block_shape: tuple[int, ...]


class BlockRequest:
    def __init__(
        self,
        sources: Sequence[Any],
        targets: Sequence[Any],
        source_blocks: Any,
        target_blocks: Any,
        axes: Sequence[Any],
        stream: object,
    ) -> None:
        if len(axes) != 2:
            raise ValueError(f"axis must be one axis, or the source's and the target's, not {axes}")
        if len(sources) != len(targets):
            raise ValueError(f"there are {len(sources)} sources for {len(targets)} targets")
        self.taken = BlockNumbers("source", _on_host(source_blocks, stream))
        self.placed = BlockNumbers("target", _on_host(target_blocks, stream))
        if len(self.taken.array) != len(self.placed.array):
            raise ValueError(
                f"there are {len(self.taken.array)} source blocks "
                f"for {len(self.placed.array)} target blocks"
            )
        self.placed.check_distinct()
        self.layers = [
            self._layer(view_of(source), view_of(target), axes)
            for source, target in zip(sources, targets, strict=True)
        ]
        checks.check_apart([layer.target for layer in self.layers])

    def overwrites_its_source(self) -> bool:
        count = len(self.layers)
        arrays = [layer.source for layer in self.layers] + [layer.target for layer in self.layers]
        sharing = list(checks.sharing_pairs(arrays, across=count))
        if not sharing:
            return False
        # Within one array, as in a cache that copies its own blocks, the numbers tell.
        within_arrays = all(
            _geometry(arrays[i], self.layers[i].source_axis)
            == _geometry(arrays[j], self.layers[j - count].target_axis)
            for i, j in sharing
        )
        return not within_arrays or bool(np.isin(self.taken.array, self.placed.array).any())

    def runs_like(self, layer: Layer) -> tuple[int, int]:
        """Returns the number of runs and their bytes, as if all layers were like this one."""
        ends = (layer.source, layer.source_axis), (layer.target, layer.target_axis)
        block_bytes = math.prod(layer.block_shape) * layer.source.dtype.itemsize
        run = min(_run_of_block(view, axis, layer.block_shape) for view, axis in ends)
        runs = len(self.taken.array) * block_bytes // (run or 1)
        if all(view.strides[axis] == run == block_bytes for view, axis in ends):
            runs -= self._neighbours
        return runs * len(self.layers), len(self.taken.array) * block_bytes * len(self.layers)

    @functools.cached_property
    def _neighbours(self) -> int:
        """The number of blocks that follow the one before them at both ends."""
        steps = np.diff(self.taken.array), np.diff(self.placed.array)
        return int(np.count_nonzero((steps[0] == 1) & (steps[1] == 1)))

    def _layer(self, source: View, target: View, axes: Sequence[Any]) -> Layer:
        checks.check_pair(source, target)
        source_axis, source_block = self.taken.along(source, axes[0])
        target_axis, target_block = self.placed.along(target, axes[1])
        if source_block != target_block:
            raise ValueError(
                f"source blocks have shape {source_block}, and target blocks {target_block}"
            )
        return Layer(source, target, source_axis, target_axis, source_block)


def _on_host(blocks: Any, stream: object) -> Any:
    """Block numbers that are on a GPU are read once the streams that compute them have run."""
    if isinstance(blocks, np.ndarray) or not hasattr(blocks, "__cuda_array_interface__"):
        return blocks
    numbers = wrap(blocks)
    if stream is not None:
        streams.wait(streams.mark(streams.resolve(stream, [numbers.device])))
    return numbers.numpy()


def _run_of_block(view: View, axis: int, block_shape: tuple[int, ...]) -> int:
    strides = view.strides
    return view.derive(view.dtype, 0, block_shape, strides[:axis] + strides[axis + 1 :]).run


def _geometry(view: View, axis: int) -> tuple[object, ...]:
    return view.address, view.dtype, view.shape, view.strides, axis


class BlockNumbers:
    """One side's list of blocks, as a private copy."""

    def __init__(self, side: str, blocks: Any) -> None:
        given = np.asarray(blocks)
        if given.ndim != 1:
            raise ValueError(f"{side}_blocks must be a flat list, not one of shape {given.shape}")
        if given.size and given.dtype.kind not in "iu":
            raise TypeError(f"{side}_blocks must be 64-bit integers, not {given.dtype}")
        self._side = side
        self.array: NDArray[np.int64] = given.astype(np.int64)
        self._extremes = (int(self.array.min()), int(self.array.max())) if given.size else ()

    def along(self, view: View, axis: Any) -> tuple[int, tuple[int, ...]]:
        """The axis, counted from the front, and the shape of one block."""
        shape, index = view.shape, integer("axis", axis)
        if not -len(shape) <= index < len(shape):
            raise IndexError(f"axis {index} is out of bounds for a {self._side} of shape {shape}")
        index %= len(shape)
        for block in self._extremes:
            if not 0 <= block < shape[index]:
                raise IndexError(
                    f"{self._side} block {block} is out of bounds "
                    f"for an axis of {shape[index]} blocks"
                )
        return index, shape[:index] + shape[index + 1 :]

    def check_distinct(self) -> None:
        ordered = np.sort(self.array)
        repeated = ordered[1:][ordered[1:] == ordered[:-1]]
        if repeated.size:
            raise ValueError(f"{self._side} block {repeated[0]} is repeated; list each block once")
