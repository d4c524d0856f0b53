"""Takes an array of any library apart into bytes and a form, and makes an array of those again."""

import functools
import pickle
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from peerlane import _native
from peerlane._arguments import KIB
from peerlane._arrays import dtypes, exports, tensors, views
from peerlane._arrays.buffer import P2PBuffer, view_of
from peerlane._arrays.dtypes import DType
from peerlane._devices.cuda import gpus
from peerlane._devices.device import Device
from peerlane._devices.host import host_device
from peerlane._errors import TransferError
from peerlane._native import Channel, View

Form = tuple[Callable[..., Any], tuple[Any, ...]]
"""`rebuild, details`: `rebuild(builder, *details)` makes an array of the type that was sent."""

_MAPPED_FROM = 256 * KIB  # less is cheap to copy, and a process may have only 65,530 mappings
_INTEGERS = {size: np.dtype(f"i{size}") for size in (1, 2, 4, 8)}


@dataclass(slots=True)
class ArrayBuilder:
    """Makes an array on `device` of bytes that have arrived."""

    memory: Any
    """A `View` on a GPU, and on the host an object with the buffer protocol."""
    device: Device
    upload: Callable[[P2PBuffer], P2PBuffer] | None = None
    """It copies to a GPU: from the host, or within it for a caller that wants a copy."""
    shared_in: Channel | None = None
    """Its other readers have the same bytes, so an array is read-only, or else private."""
    copies: bool = False
    private_ndarrays: bool = False
    """NumPy arrays are copies, which a forked child does not share."""
    offset: int = 0

    def array(self, dtype: DType, shape: tuple[int, ...], *, must_write: bool = False) -> Any:
        """Returns a NumPy array on the host, and a `P2PBuffer` elsewhere."""
        memory, writable = self.memory, must_write or not self.shared_in
        if type(memory) is View:
            view = views.dense(memory, dtype, shape, self.offset)
            buffer = P2PBuffer(view if writable else views.read_only(view))
            return self.upload(buffer) if self.upload and self.copies else buffer
        raw = memory if writable else memoryview(memory).toreadonly()
        try:
            array = np.ndarray(shape, dtype, raw, self.offset)
        except TypeError:
            raise TransferError("a message is damaged: an array lacks bytes") from None
        if self.upload:
            return self.upload(P2PBuffer(_native.from_numpy(array, host_device(0), dtype)))
        if self.copies:
            return array.copy()
        return _private(array, self.shared_in) if must_write and self.shared_in else array


def _private(array: NDArray[Any], channel: Channel) -> NDArray[Any]:
    """Returns an equal array, whose writes reach no other reader of the channel."""
    if array.nbytes < _MAPPED_FROM:
        return array.copy()
    mapping = channel.map_privately(array.ctypes.data, array.nbytes, array)
    return array if mapping is None else np.ndarray(array.shape, array.dtype, mapping)


def take_apart(array: Any) -> tuple[View, Form]:
    """Returns an array's elements, in the order of their travel, and how to rebuild it.

    A subclass comes back as its base, and another library's array as a `P2PBuffer`.
    """
    details: tuple[Any, ...]
    rebuild: Callable[..., Any]
    torch = tensors.pytorch()
    if torch is not None and isinstance(array, torch.Tensor):
        if type(array) is torch.Tensor and (plain := _take_apart_plain(array, torch)):
            return plain
        view, order = view_of(array), None
        if not view.contiguous:
            # It travels in the order of its memory, so that a channels-last tensor stays one.
            axes = sorted(range(array.ndim), key=lambda axis: -array.stride(axis))
            if (permuted := views.permuted(view, axes)).contiguous:
                view, order = permuted, tuple(axes)
        is_parameter = type(array) is not torch.Tensor and isinstance(array, torch.nn.Parameter)
        rebuild = _rebuild_parameter if is_parameter else _rebuild_tensor
        details = array.dtype, array.requires_grad, order
    elif isinstance(array, np.ndarray | np.generic):
        flipped = array.flags.fnc
        view, rebuild, details = (
            view_of(array.T if flipped else array),
            rebuild_ndarray,
            (flipped,),
        )
    else:
        view, rebuild, details = view_of(array), _rebuild_buffer, ()
    label = _label if _is_cacheable(dtype := view.dtype) else _label.__wrapped__
    return view, (rebuild, (label(dtype, view.shape), *details))


def take_apart_tensor(thing: Any) -> tuple[View, Form] | None:
    """Takes a plain `torch.Tensor` apart, and returns None for anything else."""
    torch = tensors.pytorch()
    if torch is None or type(thing) is not torch.Tensor:
        return None
    if vars(thing) or not (thing.is_cuda or thing.is_cpu):
        return None
    try:
        return take_apart(thing)
    except TypeError:  # sparse, quantized and the like
        return None


def _take_apart_plain(tensor: Any, torch: Any) -> tuple[View, Form] | None:
    """Takes a dense host tensor apart in a third of the time: a model may have very many."""
    if not tensor.is_cpu or tensor.layout is not torch.strided or tensor.is_nested:
        return None
    if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg() or tensor.is_quantized:
        return None
    if not (storage := tensor.untyped_storage()).data_ptr():
        return None
    host, dtype, shape, strides, form = _plain(tensor.dtype, tensor.shape, tensor.requires_grad)
    view = _native.make_view(storage, host, dtype, tensor.data_ptr(), shape, strides, True, -1)
    return view, form


@functools.lru_cache(maxsize=1024)
def _plain(
    torch_dtype: object, size: Sequence[int], requires_grad: bool
) -> tuple[Device, DType, tuple[int, ...], list[int], Form]:
    dtype, shape = dtypes.from_torch(torch_dtype), tuple(size)
    form = _rebuild_tensor, (_label(dtype, shape), torch_dtype, requires_grad, None)
    return host_device(0), dtype, shape, views.dense_strides(shape, dtype.itemsize), form


def lone_label(array: NDArray[Any]) -> bytes | None:
    """Returns the header of an array that travels alone, or None if it needs the pickler."""
    dtype = array.dtype
    return None if array.flags.fnc or not _is_cacheable(dtype) else _label(dtype, array.shape)


def _is_cacheable(dtype: DType) -> bool:
    """Tells whether a dtype can be a key. Others compare equal to one that they differ from."""
    return dtype.metadata is None and dtype.type is not np.record


@functools.lru_cache(maxsize=1024)
def _label(dtype: DType, shape: tuple[int, ...]) -> bytes | None:
    return None if dtype.hasobject or not dtype.itemsize else pickle.dumps((dtype, shape), 5)


def read_label(label: bytes) -> tuple[DType, tuple[int, ...]]:
    dtype, shape = _read_label(label)
    return dtypes.unshared(dtype) if dtype.names else dtype, shape


@functools.lru_cache(maxsize=1024)
def _read_label(label: bytes) -> tuple[DType, tuple[int, ...]]:
    return pickle.loads(label)  # type: ignore[no-any-return]


def rebuild_ndarray(builder: ArrayBuilder, label: bytes, flipped: bool) -> Any:
    dtype, shape = read_label(label)
    array = builder.array(dtype, shape)
    if builder.private_ndarrays:
        array = array.copy()
    if not flipped:
        return array
    if isinstance(array, np.ndarray):
        return array.T
    return _permuted(array, range(len(shape))[::-1])


def _permuted(buffer: P2PBuffer, axes: Sequence[int]) -> P2PBuffer:
    return P2PBuffer(views.permuted(view_of(buffer), axes))


def _rebuild_buffer(builder: ArrayBuilder, label: bytes) -> P2PBuffer:
    dtype, shape = read_label(label)
    array = builder.array(dtype, shape)
    if isinstance(array, P2PBuffer):
        return array
    return P2PBuffer(_native.from_numpy(array, builder.device, dtype))


def _rebuild_tensor(
    builder: ArrayBuilder,
    label: bytes,
    torch_dtype: Any,
    requires_grad: bool,
    order: Sequence[int] | None,
) -> Any:
    dtype, shape = read_label(label)
    torch = sys.modules["torch"]  # unpickling `torch_dtype` has loaded it
    on_host = builder.device.capabilities.host_accessible
    if not tensors.can_live_on(builder.device):
        return _permuted(
            builder.array(dtype, shape), np.argsort(order or range(len(shape))).tolist()
        )
    if 0 in shape:
        device = "cpu" if on_host else builder.device.id
        return torch.empty(shape, dtype=torch_dtype, device=device, requires_grad=requires_grad)
    carrier = dtype if dtypes.is_numpy_number(dtype) else _INTEGERS[dtype.itemsize]
    raw = builder.array(carrier, shape, must_write=True)  # PyTorch has no read-only tensors
    if on_host:
        tensor = torch.from_numpy(raw)
    else:  # no stream has touched the memory yet, so there is none to wait for
        tensor = torch.from_dlpack(raw.__dlpack__(stream=exports.NO_ORDERING))
        gpus.open_to_pytorch(builder.device)
    if carrier is not dtype:
        tensor = tensor.view(torch_dtype)
    if order:
        tensor = tensor.permute(np.argsort(order).tolist()).detach()
    return tensor.requires_grad_() if requires_grad else tensor


def _rebuild_parameter(builder: ArrayBuilder, *details: Any) -> Any:
    tensor = _rebuild_tensor(builder, *details)
    if isinstance(tensor, P2PBuffer):
        return tensor
    return sys.modules["torch"].nn.Parameter(tensor.detach(), tensor.requires_grad)


def is_plain(array: NDArray[Any]) -> bool:
    """Tells whether a NumPy array is all in its bytes, its type and its shape."""
    return _is_cacheable(array.dtype) and _label(array.dtype, array.shape) is not None
