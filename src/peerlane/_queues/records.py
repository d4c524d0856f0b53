"""The messages of a queue with a `dtype`."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from peerlane._arguments import MIB
from peerlane._arrays.dtypes import DType, unshared

_MOST_IN_A_BATCH = 4096
_NUMBERS = "buifc"  # each kind holds the values of those before it, but for signs


def to_bytes(values: Any, dtype: DType, *, batch: bool) -> bytes:
    """One record, or a `batch` of them."""
    if type(values) is not np.ndarray and hasattr(values, "recordmask"):
        raise TypeError("a masked array would lose its mask; pass its .data, or .filled()")
    if batch and not isinstance(values, np.ndarray):
        return b"".join([to_bytes(value, dtype, batch=False) for value in values])
    base = dtype.base
    if isinstance(values, np.ndarray | np.generic):
        if values.dtype != base:
            raise TypeError(
                f"the queue's records are {dtype}, not {values.dtype}; convert with astype()"
            )
        array = values
    else:
        array = _convert(values, base)
    if array.shape[batch:] != dtype.shape or array.ndim < batch:
        wanted = "a flat array of records" if batch else "one record"
        raise ValueError(f"expected {wanted} of {dtype}, and got shape {array.shape}")
    return array.tobytes()


def batch_length(dtype: DType) -> int:
    """Returns how many records can be moved without holding up an event loop."""
    return max(1, min(_MOST_IN_A_BATCH, MIB // dtype.itemsize))


def in_batches(values: Any, dtype: DType) -> Iterator[bytes]:
    most = batch_length(dtype)
    if not isinstance(values, np.ndarray):
        rest = iter(values)
        while batch := to_bytes(itertools.islice(rest, most), dtype, batch=True):
            yield batch
    elif values.ndim == 0 or len(values) <= most:
        yield to_bytes(values, dtype, batch=True)
    else:
        for start in range(0, len(values), most):
            yield to_bytes(values[start : start + most], dtype, batch=True)


def from_bytes(data: Any, dtype: DType) -> Any:
    return np.frombuffer(data, unshared(dtype))


def _convert(value: Any, dtype: DType) -> Any:
    try:
        if _fits(value, dtype):
            _check_range(value, dtype)
            return np.array(value, dtype)
    except (ValueError, OverflowError) as error:
        raise ValueError(f"{value!r} is no record of {dtype}: {error}") from None
    wanted = "a tuple or a record" if dtype.names else "a value"
    raise TypeError(f"a message of this queue is {wanted} of {dtype}, not {value!r}")


def _check_range(value: Any, dtype: DType) -> None:
    """NumPy 1 wraps around any integer that is too large, and NumPy 2 those of its own types."""
    if dtype.names and isinstance(value, tuple):
        for part, name in zip(value, dtype.names, strict=False):
            _check_range(part, dtype[name].base)
    elif dtype.names and isinstance(value, list):
        for record in value:
            _check_range(record, dtype)
    elif dtype.kind in "iu":
        for number in [value] if type(value) is int else _extremes(np.asarray(value)):
            if number not in _range_of(dtype):
                raise OverflowError(f"{number} is out of bounds for {dtype}")


def _extremes(array: Any) -> list[int]:
    return [int(array.min()), int(array.max())] if array.size and array.dtype.kind in "iu" else []


@functools.cache
def _range_of(dtype: DType) -> range:
    limits = np.iinfo(dtype)
    return range(limits.min, limits.max + 1)


def _fits(value: Any, dtype: DType) -> bool:
    """NumPy alone would spread a number over all fields, cut 1.9 to 1, and turn None into NaN."""
    if hasattr(value, "recordmask"):  # a masked array, in a field
        return False
    if dtype.names:
        if not isinstance(value, tuple):
            return isinstance(value, np.void) and value.dtype == dtype
        fields = [dtype[name] for name in dtype.names]
        return all(
            each.base.names or _fits(part, each.base)
            for part, each in zip(value, fields, strict=False)
        )
    given = np.asarray(value).dtype
    if dtype.kind in _NUMBERS:
        return given.kind.replace("i", "u") in _NUMBERS[: _NUMBERS.index(dtype.kind) + 1]
    return dtype.kind not in "SU" or (given.kind == dtype.kind and given.itemsize <= dtype.itemsize)
