"""Views of other libraries' arrays, and arrays for other libraries, all without a copy."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from peerlane import _native
from peerlane._devices.host import host_device
from peerlane._devices.registry import device
from peerlane._memory import dtypes
from peerlane._native import View

_DLPACK_HOST_DEVICES = (1, 3)  # ordinary and pinned memory
DLPACK_HOST = (1, 0)


def import_array(array: Any) -> View:
    """A view that keeps `array`'s memory alive."""
    if isinstance(array, np.ndarray):
        if type(array) is not np.ndarray and isinstance(array, np.ma.MaskedArray):
            raise TypeError("a masked array would lose its mask; pass its .data, or .filled()")
        dtype = array.dtype
        dtypes.check_plain(dtype)
        return _native.from_numpy(array, host_device(0), dtype)
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(array, torch.Tensor):
        return _import_tensor(array, torch)
    if isinstance(array, np.generic):
        return import_array(np.broadcast_to(array, ()))
    # The buffer protocol comes first, since old DLPack cannot say that an array is read-only.
    try:
        return import_array(np.asarray(memoryview(array)))
    except (TypeError, ValueError, BufferError) as error:
        if hasattr(array, "__dlpack__"):
            return _import_dlpack(array)
        raise TypeError(
            f"cannot use a {type(array).__name__} as a buffer ({error}); "
            "pass a P2PBuffer, or an array with DLPack or the buffer protocol"
        ) from None


def _import_tensor(tensor: Any, torch: Any) -> View:
    """DLPack would refuse parameters, and take several times as long."""
    if hasattr(tensor, "to_local"):
        raise TypeError("a DTensor is spread over processes; pass this one's shard, to_local()")
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise TypeError("only dense tensors can be moved; pass to_dense() or the tensor's parts")
    if tensor.is_quantized:
        raise TypeError("a quantized tensor would lose its scale; pass int_repr() or dequantize()")
    if tensor.is_conj() or tensor.is_neg():
        raise TypeError(
            "the tensor's memory does not hold its values; pass resolve_conj().resolve_neg()"
        )
    place = host_device(0) if tensor.is_cpu else device(tensor.device)
    dtype = dtypes.from_torch(tensor.dtype)
    address = tensor.data_ptr()
    storage = tensor.untyped_storage()
    if tensor.numel() and not (address and storage.data_ptr()):
        raise TypeError(
            f"the {type(tensor).__name__} has no memory of its own; pass a plain tensor"
        )
    strides = [stride * dtype.itemsize for stride in tensor.stride()]
    return _native.make_view(storage, place, dtype, address, tensor.shape, strides, True, -1)


def watch_storage(view: View) -> Callable[[], bool] | None:
    """For a view of a tensor: tells whether its storage still has the memory that it has now."""
    storage: Any = view.owner
    if not type(storage).__module__.startswith("torch."):
        return None
    seen = storage.data_ptr(), storage.nbytes()
    return lambda: (storage.data_ptr(), storage.nbytes()) == seen


def _import_dlpack(array: Any) -> View:
    device_type, _ = array.__dlpack_device__()
    if device_type not in _DLPACK_HOST_DEVICES:
        raise TypeError(
            f"the {type(array).__name__} is on DLPack device type {int(device_type)}; "
            "only arrays in host memory can be moved"
        )
    try:
        capsule = array.__dlpack__(max_version=(1, 1))
    except TypeError:  # a producer from before DLPack 1.0
        capsule = array.__dlpack__()
    owner, code, address, shape, strides, writable = _native.unpack_dlpack(capsule)
    dtype = dtypes.from_dlpack(code)
    strides = [stride * dtype.itemsize for stride in strides]
    return _native.make_view(owner, host_device(0), dtype, address, shape, strides, writable, -1)


class _Described:
    def __init__(self, view: View, owner: object) -> None:
        self._owners = view, owner
        self.__array_interface__ = {
            "version": 3,
            "data": (view.address, not view.writable),
            "shape": view.shape,
            "strides": view.strides,
            "typestr": f"|V{view.dtype.itemsize}",
        }


def to_numpy(view: View, owner: object = None) -> NDArray[Any]:
    """An array over `view` that keeps `owner` alive too."""
    return np.asarray(_Described(view, owner)).view(view.dtype)


def to_dlpack(view: View, owner: object, max_version: tuple[int, int] | None) -> object:
    code = dtypes.dlpack_code(view.dtype)
    steps = [stride for extent, stride in zip(view.shape, view.strides, strict=True) if extent > 1]
    # PyTorch ends the process when it is given a negative stride.
    if any(step < 0 or step % view.dtype.itemsize for step in steps):
        raise BufferError(
            f"cannot export strides {view.strides} by DLPack; use .numpy(), or a copy"
        )
    if not view.writable and (max_version is None or max_version[0] < 1):
        raise BufferError("a read-only buffer needs DLPack 1.0 or later; use .numpy(), or a copy")
    return view.to_dlpack((view, owner), code).__dlpack__(max_version=max_version)
