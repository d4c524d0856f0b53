"""What the core's encoding of small messages, in `native/python/trees.cpp`, asks of Python."""

import functools
import importlib
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from peerlane import _native
from peerlane._arrays import tracking as tracking
from peerlane._arrays.dtypes import DType

DTYPES = [*map(np.dtype, "fdl?BibhHILqQeFD"), np.dtype(np.int16)]
"""A message names its arrays' types by their places here. The last stands for bfloat16 tensors."""

_BFLOAT16 = len(DTYPES) - 1
_NUMBERS = {dtype.type: number for number, dtype in enumerate(DTYPES[:_BFLOAT16])}


def number_of(dtype: DType) -> int | None:
    is_plain = dtype.isnative and dtype.metadata is None and dtype.names is None
    return _NUMBERS.get(dtype.type) if is_plain else None


def describe_tensor(thing: Any) -> tuple[int, int, tuple[int, ...]] | None:
    """Returns the type, address and shape of a tensor that is all in those, and else None."""
    torch = sys.modules.get("torch")
    if torch is None or type(thing) is not getattr(torch, "Tensor", None):
        return None
    if not thing.is_cpu or thing.layout is not torch.strided or thing.is_nested:
        return None
    if thing.requires_grad or thing.is_neg() or thing.is_conj() or vars(thing):
        return None
    number = _tensor_types(torch).get(thing.dtype)
    # `pl.Queue` sends a shared tensor by reference.
    if number is None or not thing.is_contiguous() or thing.is_shared():
        return None
    return (number, address, thing.shape) if (address := thing.data_ptr()) else None


def tensor_of(array: NDArray[Any], number: int) -> Any:
    torch = _pytorch()
    tensor = torch.from_numpy(array)
    return tensor.view(torch.bfloat16) if number == _BFLOAT16 else tensor


@functools.cache
def _pytorch() -> Any:
    return importlib.import_module("torch")


@functools.cache
def _tensor_types(torch: Any) -> dict[object, int]:
    numbers = {getattr(torch, each.name): _NUMBERS[np.dtype(each.name).type] for each in DTYPES}
    return numbers | {torch.bfloat16: _BFLOAT16}


_NUMPY_CORE: Any = np.empty.__self__  # type: ignore[attr-defined]  # its name differs in 1.x
_native.set_tree_types(sys.modules[__name__], _NUMPY_CORE._ARRAY_API)  # noqa: SLF001
encode, decode = _native.encode_tree, _native.decode_tree
