"""What Peerlane knows about PyTorch's tensors. `_devices/cuda/frameworks.py` has its streams."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from peerlane import _native
from peerlane._arrays import dtypes
from peerlane._arrays.foreign import Foreign, Users
from peerlane._devices import registry, streams
from peerlane._devices.cuda import frameworks
from peerlane._devices.device import Device
from peerlane._devices.host import host_device
from peerlane._native import View

pytorch = functools.partial(frameworks.imported, "torch", "nn")
"""Returns the module `torch` if the program has imported it, and otherwise None."""


def is_tensor(array: object) -> bool:
    return (torch := pytorch()) is not None and isinstance(array, torch.Tensor)


def is_dense(tensor: Any) -> bool:
    return tensor.layout is pytorch().strided and not (tensor.is_nested or tensor.is_quantized)


def is_shared(thing: Any) -> bool:
    """Tells whether a tensor or a storage is in shared memory or on a GPU already."""
    if is_tensor(thing):
        return bool(thing.layout is pytorch().strided and not thing.is_nested and thing.is_shared())
    return bool(getattr(thing, "_untyped_storage", thing).is_shared())  # the public way warns


def bytes_of(storage: Any) -> Any:
    torch = pytorch()
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def storage_of(tensor: Any, typed: bool) -> Any:
    """Undoes `bytes_of`. A tensor that pickles an untyped storage wants a `typed` one back."""
    own = tensor.clone()  # since a storage has to be resizable
    return own._typed_storage() if typed else own.untyped_storage()  # noqa: SLF001


def count_writes(written: list[Any]) -> None:
    """Raises the version counters of tensors, so that autograd sees a write as with `copy_`."""
    if written:
        pytorch().autograd.graph.increment_version(written)


def version_counter(array: Any) -> Any:
    """Returns a tensor without memory that has the same version counter, if `array` has one."""
    if not is_tensor(array) or array.is_inference():
        return None
    alias = array.detach()
    alias.data = array.new_empty(0)
    return alias


def can_live_on(device: Device) -> bool:
    """Tells whether this build of PyTorch, which must have been imported, can use the device."""
    cuda = sys.modules["torch"].cuda
    return bool(device.capabilities.host_accessible or cuda.is_initialized() or cuda.is_available())


def torch_dtype(name: str) -> Any:
    torch = pytorch()
    if not hasattr(torch, name):
        raise TypeError(
            f"PyTorch {torch.__version__} has no type {name}; upgrade it, or use another type"
        )
    return getattr(torch, name)


def tensor_over(buffer: Any) -> Any:
    """Returns a tensor over a `P2PBuffer`. Before 2.10, PyTorch takes no float8 by DLPack."""
    torch, dtype = pytorch(), buffer.dtype
    if dtype.itemsize > 1 or dtypes.is_numpy_number(dtype):
        return torch.from_dlpack(buffer)
    return torch.from_dlpack(buffer.view("uint8")).view(torch_dtype(dtypes.torch_name(dtype)))


def import_tensor(tensor: Any, torch: Any) -> View:
    """Returns a tensor's view. DLPack would refuse parameters, and take several times as long."""
    if type(tensor) is not torch.Tensor and hasattr(tensor, "to_local"):
        raise TypeError("a DTensor is spread over processes; pass this one's shard, to_local()")
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise TypeError("only dense tensors can be moved; pass to_dense() or the tensor's parts")
    if tensor.is_quantized:
        raise TypeError("a quantized tensor would lose its scale; pass int_repr() or dequantize()")
    if tensor.is_conj() or tensor.is_neg():
        raise TypeError(
            "the tensor's memory does not hold its values; pass resolve_conj().resolve_neg()"
        )
    place, users = (host_device(0), None) if tensor.is_cpu else _gpu_of(torch, tensor.device)
    dtype = dtypes.from_torch(tensor.dtype)
    address, storage = tensor.data_ptr(), tensor.untyped_storage()
    if not (address and storage.data_ptr()) and tensor.numel():
        raise TypeError(
            f"the {type(tensor).__name__} has no memory of its own; pass a plain tensor, or if an "
            "offload has freed its storage, bring it back first"
        )
    owner = Foreign(storage, users) if users else storage
    strides = _in_bytes(tensor.stride(), dtype.itemsize)
    return _native.make_view(owner, place, dtype, address, tensor.shape, strides, True, -1)


@functools.lru_cache(maxsize=1024)
def _in_bytes(strides: tuple[int, ...], itemsize: int) -> list[int]:
    return [stride * itemsize for stride in strides]


@functools.cache
def _gpu_of(torch: Any, device: Any) -> tuple[Device, Callable[[], Users]]:
    """Returns the GPU, and a function that gives PyTorch's current stream there as its user."""
    gpu, current_stream = registry.device(device), frameworks.stream_getter(torch)
    users_on = functools.lru_cache(maxsize=64)(lambda handle: Users([streams.on(gpu, handle)]))
    index = device.index
    return gpu, lambda: users_on(current_stream(index))


def watch_storage(view: View) -> Callable[[], bool] | None:
    """Returns a test of whether a tensor's storage still has the memory that it has now."""
    storage: Any = view.owner.memory if isinstance(view.owner, Foreign) else view.owner
    if not type(storage).__module__.startswith("torch."):
        return None
    seen = storage.data_ptr(), storage.nbytes()
    return lambda: (storage.data_ptr(), storage.nbytes()) == seen


def in_pytorchs_memory(tensor: Any, torch: Any) -> Any:
    """Copies a GPU tensor from a queue or from DLPack, whose memory PyTorch cannot share."""
    copy = tensor.detach().clone()
    if type(tensor) is torch.nn.Parameter:
        return torch.nn.Parameter(copy, tensor.requires_grad)
    return copy.requires_grad_(tensor.requires_grad)


def layout_guard(tensors: list[Any]) -> Callable[[], bool]:
    """Returns a quick test that the tensors' layouts are unchanged, which may wrongly say no.

    It uses the guards of PyTorch's compiler, which are private, and also mind autocast and such.
    """
    distinct = tuple({id(tensor): tensor for tensor in tensors}.values())
    try:
        kind = sys.modules["torch"]._C._dynamo.guards.TensorGuards  # noqa: SLF001
        guards = kind(*distinct, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    except (AttributeError, TypeError, RuntimeError):
        return bool
    return lambda: guards.check(*distinct)
