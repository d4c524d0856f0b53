"""What the calls share: their fabric, and the memory of the tensors that they return."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, TypeAlias, cast

import torch

from peerlane._arguments import size_text
from peerlane._arrays import views
from peerlane._arrays.buffer import P2PBuffer, view_of
from peerlane._arrays.foreign import Foreign, Users
from peerlane._arrays.tensors import can_live_on, tensor_over
from peerlane._buffers import context
from peerlane._devices import registry, streams
from peerlane._devices.cuda import frameworks
from peerlane._devices.device import Device
from peerlane._errors import OutOfMemoryError
from peerlane._fabric import Fabric
from peerlane._memory.pool import empty_caches
from peerlane._native import View
from peerlane._runtime import process

DeviceLike: TypeAlias = registry.DeviceLike | int


def default_fabric() -> Fabric:
    """Returns the fabric that `to`, `prefetch` and `load` use when they are given none.

    It is not the same fabric as `peerlane.default_fabric()`. Its pools keep the host memory of
    dropped tensors for reuse. To give that memory back, call
    `default_fabric().pool("cpu").cleanup()`, or close the fabric, after which the next call makes a
    new one.
    """
    if _shared_fabric().closed:
        _shared_fabric.cache_clear()
    return _shared_fabric()


@functools.cache
def _shared_fabric() -> Fabric:
    fabric = Fabric(["cpu:0"])  # any device serves in it, and this way no GPU is looked for
    context.withdraw(fabric.buffers)  # users close it at any time, to free its cache
    return fabric


def device_of(device: DeviceLike) -> Device:
    """Returns the device. As in PyTorch, a bare number is a GPU's."""
    return registry.device(f"cuda:{device}" if isinstance(device, int) else device)


class Allocator:
    """Gives the memory of results: PyTorch's own on a GPU, unless the caller has named a fabric."""

    def __init__(self, fabric: Fabric | None) -> None:
        if fabric is not None and not isinstance(fabric, Fabric):
            raise TypeError(f"fabric must be a peerlane.Fabric or None, not {fabric!r}")
        self._given = fabric

    @property
    def fabric(self) -> Fabric:
        return self._given or default_fabric()

    def allocate(self, device: Device, likes: Sequence[View]) -> list[P2PBuffer]:
        """A buffer of the type and shape of each, with the links from them made ready."""
        fabric = self.fabric
        for origin in {like.device for like in likes}:
            fabric.detector.connect(origin, device)
        if device.kind == "cuda" and self._given is None and torch.cuda.is_available():
            return _from_pytorch(device, likes)
        pool, nbytes = fabric.pool(device), sum(like.nbytes for like in likes)
        if pool.statistics().cached_bytes < nbytes:
            pool.allocate(nbytes).close()  # one step of growth costs far less than a step for each
        return [
            P2PBuffer(views.dense(view_of(pool.allocate(like.nbytes)), like.dtype, like.shape))
            for like in likes
        ]


def as_tensor(buffer: P2PBuffer) -> Any:
    """The tensor for a filled buffer from an `Allocator`, or for a view of all of one.

    As from a queue, it stays a buffer on a GPU that this build of PyTorch cannot use.
    """
    view = view_of(buffer)
    if not isinstance(view.owner, Foreign):
        return tensor_over(buffer) if can_live_on(view.device) else buffer
    tensor = cast(torch.Tensor, view.owner.memory)
    # Once it is freed, PyTorch then waits for these streams before it reuses the memory.
    tensor.record_stream(torch.cuda.current_stream(tensor.device))
    tensor.record_stream(torch.cuda.default_stream(tensor.device))
    if view.contiguous:
        return tensor
    strides = [stride // view.dtype.itemsize for stride in view.strides]
    return tensor.as_strided(view.shape, strides).detach()


def _from_pytorch(gpu: Device, likes: Sequence[View]) -> list[P2PBuffer]:
    """Allocates on a side stream.

    Memory of the current stream may still be in use by its kernels, for which the copy would have
    to wait.
    """
    index = gpu.backend.dlpack_device[1]
    side = streams.on(gpu, frameworks.side_stream(index).cuda_stream)
    users = functools.partial(Users, [side])  # in deterministic mode, `empty` fills the memory
    with frameworks.on_side_stream(index):
        tensors = [_empty(gpu, like) for like in likes]
    return [P2PBuffer(view_of(each).owned_by(Foreign(each, users))) for each in tensors]


def _free_shared_tensors() -> None:
    """Frees the dropped tensors that other processes have finished with.

    PyTorch would do so after CUDA has shut down, when `record_stream`'s events abort the process.
    """
    if loaded := frameworks.pytorch():
        with contextlib.suppress(RuntimeError):  # the GPU has failed
            loaded.cuda.ipc_collect()


process.on(process.AtExit.INTERPRETER, _free_shared_tensors)


def _empty(gpu: Device, like: View) -> torch.Tensor:
    if not hasattr(torch, like.dtype.name):
        raise TypeError(f"PyTorch has no type for {like.dtype}; view the array as another")
    make = functools.partial(
        torch.empty, like.shape, dtype=getattr(torch, like.dtype.name), device=gpu.id
    )
    with contextlib.suppress(torch.OutOfMemoryError):
        return make()
    empty_caches(gpu)
    try:
        return make()
    except torch.OutOfMemoryError as error:
        raise OutOfMemoryError(
            f"cannot allocate {size_text(like.nbytes)} on {gpu}; drop other tensors, or move less "
            f"at a time. PyTorch says: {error}"
        ) from None
