"""Arrays for other libraries. The caller has waited for the transfers that concern them."""

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

from peerlane import _native
from peerlane._arguments import MIB
from peerlane._arrays import dtypes
from peerlane._arrays.foreign import ExportState, fences_for, lend
from peerlane._devices import streams
from peerlane._devices.cuda import gpus
from peerlane._devices.device import remote_among
from peerlane._native import View

NO_ORDERING = -1  # as a DLPack stream
_READ_STEP = 64 * MIB  # between two steps, Ctrl-C works
_READ_STEP_RUNS = 1 << 16
_IS_COPIED = 1 << 1
_FLAGS_OFFSET = 8 + 2 * ctypes.sizeof(ctypes.c_void_p)  # in DLManagedTensorVersioned
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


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


def described(view: View, owner: object = None) -> NDArray[Any]:
    """An array over `view` that keeps `owner` alive too. Only host memory can be read this way."""
    return np.asarray(_Described(view, owner)).view(view.dtype)


def to_numpy(view: View, owner: object) -> NDArray[Any]:
    """Host memory itself, or a read-only copy of any other."""
    if view.device.capabilities.host_accessible:
        lend(view, ExportState.CURRENT_STREAMS)
        return described(view, owner)
    copy = download(view)
    copy.flags.writeable = False
    return copy


def download(view: View) -> NDArray[Any]:
    if far := remote_among(view.device):
        return far.download(view)  # type: ignore[no-any-return]
    gpu, copy = view.device.backend.open(), np.empty(view.shape, view.dtype)
    streams.wait(fences_for(view))
    step = min(_READ_STEP, _READ_STEP_RUNS * view.run) or 1
    for done in range(0, view.nbytes, step):
        size = min(step, view.nbytes - done)
        _native.copy_now(gpu, None, copy.ctypes.data + done, view, done, size)
    return copy


def to_dlpack(
    view: View, owner: object, stream: object, max_version: tuple[int, int] | None, *, copied: bool
) -> object:
    code = dtypes.dlpack_code(view.dtype)
    steps = [stride for extent, stride in zip(view.shape, view.strides, strict=True) if extent > 1]
    # PyTorch ends the process when it is given a negative stride.
    if any(step < 0 or step % view.dtype.itemsize for step in steps):
        raise BufferError(
            f"cannot export strides {view.strides} by DLPack; use .numpy(), or a copy"
        )
    has_flags = max_version is not None and max_version[0] >= 1
    if not (view.writable or has_flags):
        raise BufferError("a read-only buffer needs DLPack 1.0 or later; use .numpy(), or a copy")
    lend(view, _hand_over(view, stream))
    exporter = view.to_dlpack((view, owner), code, view.device.backend.dlpack_device)
    capsule = exporter.__dlpack__(max_version=max_version)
    if copied and has_flags:  # nanobind has no way to say so
        tensor = _capsule_pointer(capsule, b"dltensor_versioned")
        ctypes.c_uint64.from_address(tensor + _FLAGS_OFFSET).value |= _IS_COPIED
    return capsule


def _hand_over(view: View, stream: object) -> ExportState:
    """Orders the consumer's stream behind the other code that is working on the array."""
    if stream == NO_ORDERING:
        return ExportState.CURRENT_STREAMS
    if view.device.capabilities.host_accessible:
        if stream is not None:
            raise BufferError(f"a buffer on {view.device} cannot be exported with stream={stream}")
        return ExportState.CURRENT_STREAMS
    view.device.backend.open()
    gpus.open_to_pytorch(view.device)
    (consumer,) = streams.resolve(stream or 0, [view.device])
    if consumer.gpu is not view.device.backend.open():
        raise BufferError(f"stream {stream} is not on {view.device}; copy the buffer with create()")
    for fence in fences_for(view):
        consumer.wait_for(fence)
    if consumer.handle == streams.LEGACY_STREAM:
        return ExportState.CURRENT_STREAMS
    is_known = streams.note_export(view.device, consumer)
    return ExportState.PYTORCH_SIDE_STREAM if is_known else ExportState.ANY_STREAM


def cuda_array_interface(view: View) -> dict[str, Any]:
    # PyTorch ignores the interface's stream, so the data has to be ready.
    streams.wait(fences_for(view))
    gpus.open_to_pytorch(view.device)
    lend(view, ExportState.CURRENT_STREAMS)
    return {
        "version": 3,
        "data": (view.address if view.size else 0, not view.writable),
        "shape": view.shape,
        "strides": None if view.contiguous else view.strides,
        "typestr": view.dtype.str,
        "descr": view.dtype.descr,
        "stream": None,
    }
