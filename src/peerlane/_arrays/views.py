"""New views of the same memory. None of this reads the memory, so it serves every device."""

import math
import operator
from collections.abc import Sequence

from peerlane._arguments import integer
from peerlane._arrays.dtypes import DType
from peerlane._devices.device import Device
from peerlane._native import View, make_view


def dense(view: View, dtype: DType, shape: tuple[int, ...], offset: int = 0) -> View:
    """A C-ordered array that starts `offset` bytes into `view`."""
    return view.derive(dtype, offset, shape, dense_strides(shape, dtype.itemsize))


def on(device: Device, view: View) -> View:
    """Host memory, as that of another host device."""
    if not (device.capabilities.host_accessible and view.device.capabilities.host_accessible):
        return view
    layout = view.dtype, view.address, view.shape, view.strides
    return make_view(view.owner, device, *layout, view.writable, -1)


def dense_strides(shape: tuple[int, ...], itemsize: int) -> list[int]:
    strides, stride = [], itemsize
    for extent in reversed(shape):
        strides.append(stride)
        stride *= extent or 1
    return strides[::-1]


def indexed(view: View, key: object) -> View:
    if not view.shape:
        raise IndexError("a 0-d buffer has no axis to index; reshape(-1) gives it one")
    (extent, *shape), (stride, *strides) = view.shape, view.strides
    if isinstance(key, slice):
        rows = range(extent)[key]
        step = rows.step if len(rows) > 1 else 1
        offset = rows.start * stride if rows else 0
        return view.derive(view.dtype, offset, (len(rows), *shape), (step * stride, *strides))
    if not hasattr(key, "__index__"):
        raise TypeError(
            f"a buffer's index must be an integer or a slice, not {key!r}; index its numpy(), or "
            "use schedule_blocks"
        )
    index = integer("a buffer's index", key)
    if not -extent <= index < extent:
        raise IndexError(f"index {index} is out of bounds for a first axis of {extent}")
    return view.derive(view.dtype, index % extent * stride, shape, strides)


def box(view: View, offset: Sequence[int], shape: Sequence[int]) -> View:
    """Returns the box of an array that starts at `offset`. The caller has checked its bounds."""
    strides = view.strides
    return view.derive(view.dtype, sum(map(operator.mul, offset, strides)), shape, strides)


def reshaped(view: View, shape: tuple[int, ...]) -> View:
    known = math.prod(extent for extent in shape if extent != -1)
    full = shape
    if shape.count(-1) == 1 and known:
        full = tuple(view.size // known if extent == -1 else extent for extent in shape)
    if min(full, default=0) < 0 or math.prod(full) != view.size:
        raise ValueError(f"cannot reshape a buffer of {view.size} elements into {shape}")
    if full == view.shape:
        return view
    if not view.contiguous:
        raise ValueError("a strided buffer cannot be reshaped in place; copy it with create()")
    return dense(view, view.dtype, full)


def retyped(view: View, dtype: DType) -> View:
    """Views the bytes as another type. As in NumPy, the last axis takes up a change of size."""
    shape, strides, itemsize = view.shape, view.strides, view.dtype.itemsize
    if dtype.subdtype:
        raise TypeError(f"cannot view as {dtype}; view as {dtype.base}, then reshape")
    if dtype.itemsize == itemsize:
        return view.derive(dtype, 0, shape, strides)
    if not shape or (view.size and shape[-1] > 1 and strides[-1] != itemsize):
        raise ValueError(f"viewing {view.dtype} as {dtype} needs a contiguous last axis")
    extent, rest = divmod(shape[-1] * itemsize, dtype.itemsize)
    if rest:
        raise ValueError(
            f"the last axis has {shape[-1] * itemsize} bytes, "
            f"which is no multiple of the {dtype.itemsize} of {dtype}"
        )
    return view.derive(dtype, 0, (*shape[:-1], extent), (*strides[:-1], dtype.itemsize))


def read_only(view: View) -> View:
    layout = view.dtype, view.address, view.shape, view.strides
    return make_view(view.owner, view.device, *layout, False, -1)


def permuted(view: View, axes: Sequence[int]) -> View:
    shape, strides = ([numbers[axis] for axis in axes] for numbers in (view.shape, view.strides))
    return view.derive(view.dtype, 0, shape, strides)
