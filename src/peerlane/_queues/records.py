"""The messages of a queue with a `dtype`."""

from typing import Any

import numpy as np

from peerlane._memory.dtypes import DType

_NUMBERS = "buifc"  # each kind holds the values of those before it, but for signs


def to_bytes(values: Any, dtype: DType, *, batch: bool) -> bytes:
    """One record, or a `batch` of them."""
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


def _convert(value: Any, dtype: DType) -> Any:
    """NumPy alone would spread a number over all fields, and turn None into NaN."""
    try:
        if dtype.names:
            fits = isinstance(value, tuple)
        elif dtype.kind in _NUMBERS:
            given = np.asarray(value).dtype.kind.replace("i", "u")
            fits = given in _NUMBERS[: _NUMBERS.index(dtype.kind) + 1]
        else:
            fits = True
        if fits:
            return np.array(value, dtype)
    except (ValueError, OverflowError) as error:
        raise ValueError(f"{value!r} is no record of {dtype}: {error}") from None
    wanted = "a tuple or a record" if dtype.names else "a value"
    raise TypeError(f"a message of this queue is {wanted} of {dtype}, not {value!r}")
