"""Turns a message into bytes and the arrays that travel beside them, and back."""

import functools
import pickle
import sys
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from peerlane import _native
from peerlane._arrays import dtypes, exports, views
from peerlane._arrays.buffer import P2PBuffer, view_of
from peerlane._arrays.dtypes import DType
from peerlane._devices.cuda import frameworks, gpus
from peerlane._devices.device import Device
from peerlane._devices.host import host_device
from peerlane._native import View

BYTES, RECORD, ARRAY, PICKLE = range(4)
"""Kinds of message. A lone NumPy array is spared the pickler."""

Packed = tuple[int, bytes, list[View]]
Form = tuple[Callable[..., Any], tuple[Any, ...]]
"""`rebuild, details`: `rebuild(builder, *details)` makes an array of the type that was sent."""

_ATOMS = frozenset((int, float, str, bool, type(None)))
_INTEGERS = {size: np.dtype(f"i{size}") for size in (1, 2, 4, 8)}


class ArrayBuilder(Protocol):
    """An array's memory, at the destination."""

    device: Device

    @property
    def private_ndarrays(self) -> bool: ...

    def array(self, dtype: DType, shape: tuple[int, ...], *, must_write: bool = False) -> Any:
        """A NumPy array on the host, and a `P2PBuffer` elsewhere."""


def pack(message: Any, with_reducers: bool, *, for_another_host: bool = False) -> Packed:
    """Packs a message. `with_reducers` honours those that are registered with `multiprocessing`.

    PyTorch's reducers share memory, so they are left out `for_another_host`.
    """
    kind = type(message)
    if kind is bytes:
        return BYTES, message, []
    if kind in _ATOMS:
        return PICKLE, pickle.dumps(message, 5), []
    if kind is np.ndarray and (label := lone_label(message)):
        return ARRAY, label, [view_of(message)]
    if not with_reducers and (taken := _take_apart_tensor(message)):
        return PICKLE, _pickled_alone(taken[1]), [taken[0]]
    try:
        pickler = _idle_picklers.pop()
    except IndexError:
        pickler = _Pickler()
    packed = pickler.pack(message, with_reducers, with_reducers and not for_another_host)
    _idle_picklers.append(pickler)  # making one takes longer than most messages
    return packed


def take_apart(array: Any) -> tuple[View, Form]:
    """Returns an array's elements, in the order of their travel, and how to rebuild it.

    A subclass comes back as its base, and another library's array as a `P2PBuffer`.
    """
    details: tuple[Any, ...]
    rebuild: Callable[..., Any]
    torch = frameworks.imported("torch", "nn")
    if torch is not None and isinstance(array, torch.Tensor):
        if type(array) is torch.Tensor and (plain := _take_apart_plain(array, torch)):
            return plain
        view, order = view_of(array), None
        if not view.contiguous:
            # It travels in the order of its memory, so that a channels-last tensor stays one.
            axes = sorted(range(array.ndim), key=lambda axis: -array.stride(axis))
            if (permuted := _permuted_view(view, axes)).contiguous:
                view, order = permuted, tuple(axes)
        is_parameter = type(array) is not torch.Tensor and isinstance(array, torch.nn.Parameter)
        rebuild = _rebuild_parameter if is_parameter else _rebuild_tensor
        details = array.dtype, array.requires_grad, order
    elif isinstance(array, np.ndarray | np.generic):
        flipped = array.flags.fnc
        view, rebuild, details = (
            view_of(array.T if flipped else array),
            _rebuild_ndarray,
            (flipped,),
        )
    else:
        view, rebuild, details = view_of(array), _rebuild_buffer, ()
    label = _label if _is_cacheable(dtype := view.dtype) else _label.__wrapped__
    return view, (rebuild, (label(dtype, view.shape), *details))


def _take_apart_tensor(thing: Any) -> tuple[View, Form] | None:
    """Takes a plain `torch.Tensor` apart, and returns None for anything else."""
    torch = frameworks.imported("torch", "nn")
    if torch is None or type(thing) is not torch.Tensor:
        return None
    if vars(thing) or not (thing.is_cuda or thing.is_cpu):
        return None
    try:
        return take_apart(thing)
    except TypeError:  # sparse, quantized and the like
        return None


def _take_apart_plain(tensor: Any, torch: Any) -> tuple[View, Form] | None:
    """A third of the time, for a dense tensor on the host: a model may have tens of thousands."""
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
    """Others compare equal to a dtype that they differ from."""
    return dtype.metadata is None and dtype.type is not np.record


def unpack(kind: int, payload: Any, builders: Sequence[ArrayBuilder]) -> Any:
    if kind == PICKLE:
        return pickle.loads(payload, buffers=builders)
    return _rebuild_ndarray(builders[0], bytes(payload), False) if kind == ARRAY else bytes(payload)


@functools.lru_cache(maxsize=1024)
def _label(dtype: DType, shape: tuple[int, ...]) -> bytes | None:
    return None if dtype.hasobject or not dtype.itemsize else pickle.dumps((dtype, shape), 5)


@functools.lru_cache(maxsize=1024)
def read_label(label: bytes) -> tuple[DType, tuple[int, ...]]:
    return pickle.loads(label)  # type: ignore[no-any-return]


# An array is pickled as a call whose first argument is this marker, as an out-of-band buffer.
# The unpickler puts the array's `ArrayBuilder` in its place.
_MARKER = bytearray(1)


def _builder_call(form: Form) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    rebuild, details = form
    return rebuild, (pickle.PickleBuffer(_MARKER), *details)


@functools.lru_cache(maxsize=1024)
def _pickled_alone(form: Form) -> bytes:
    """The pickle of a message that is just one array, which is the same for all of a form."""

    class Array:
        def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
            return _builder_call(form)

    return pickle.dumps(Array(), 5, buffer_callback=_is_in_band)


def _is_in_band(buffer: pickle.PickleBuffer) -> bool:
    return memoryview(buffer).obj is not _MARKER


class _Pickler(pickle.Pickler):
    def __init__(self) -> None:
        self._written: list[bytes] = []
        super().__init__(
            SimpleNamespace(write=self._written.append), 5, buffer_callback=_is_in_band
        )

    def pack(self, message: object, with_reducers: bool, shares: bool) -> Packed:
        self.arrays: list[View] = []
        self.originals: list[Any] = []
        self.with_reducers, self.shares, self.has_reduced = with_reducers, shares, False
        self.dump(message)
        if self.has_reduced:  # PyTorch's reducer moves a storage, from under the views taken so far
            self.arrays = [take_apart(array)[0] for array in self.originals]
        packed = PICKLE, b"".join(self._written), self.arrays
        self._written.clear()
        del self.arrays, self.originals
        self.memo = {}  # `clear_memo` would keep, and sweep each time, the largest table so far
        return packed

    def reducer_override(self, thing: Any) -> Any:
        kind = type(thing)
        if kind is np.ndarray and _is_cacheable(thing.dtype) and _label(thing.dtype, thing.shape):
            return self._beside(thing, *take_apart(thing))
        if issubclass(kind, P2PBuffer):
            return self._beside(thing, *take_apart(thing))
        torch = frameworks.imported("torch", "nn")
        if torch is not None and kind in (torch.Tensor, torch.nn.Parameter):
            by_reference = self.shares and thing.layout is torch.strided and thing.is_shared()
            if not by_reference:  # a parameter pickles itself as a call with its tensor
                taken = _take_apart_tensor(thing)
                return self._beside(thing, *taken) if taken else NotImplemented
            if thing.is_cuda and not thing.untyped_storage().resizable():
                thing = _in_pytorchs_memory(thing, torch)
        applies = self.shares or (self.with_reducers and not kind.__module__.startswith("torch"))
        if applies and (module := sys.modules.get("multiprocessing.reduction")):
            reducer = module.ForkingPickler._extra_reducers.get(kind)  # noqa: SLF001
            self.has_reduced |= reducer is not None
            return reducer(thing) if reducer else NotImplemented
        return NotImplemented

    def _beside(self, array: Any, view: View, form: Form) -> Any:
        self.arrays.append(view)
        self.originals.append(array)
        return _builder_call(form)


def _in_pytorchs_memory(tensor: Any, torch: Any) -> Any:
    """A copy of a GPU tensor from a queue or from DLPack, whose memory PyTorch cannot share."""
    copy = tensor.detach().clone()
    if type(tensor) is torch.nn.Parameter:
        return torch.nn.Parameter(copy, tensor.requires_grad)
    return copy.requires_grad_(tensor.requires_grad)


_idle_picklers: list[_Pickler] = []


def _rebuild_ndarray(builder: ArrayBuilder, label: bytes, flipped: bool) -> Any:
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
    return P2PBuffer(_permuted_view(view_of(buffer), axes))


def _permuted_view(view: View, axes: Sequence[int]) -> View:
    shape, strides = ([numbers[axis] for axis in axes] for numbers in (view.shape, view.strides))
    return view.derive(view.dtype, 0, shape, strides)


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
    if not (on_host or torch.cuda.is_initialized() or torch.cuda.is_available()):
        return _permuted(
            builder.array(dtype, shape), np.argsort(order or range(len(shape))).tolist()
        )
    if 0 in shape:
        device = "cpu" if on_host else builder.device.id
        return torch.empty(shape, dtype=torch_dtype, device=device, requires_grad=requires_grad)
    carrier = dtype if dtype.type.__module__ == "numpy" else _INTEGERS[dtype.itemsize]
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
