"""`to` and `prefetch`: a pytree of arrays goes to a device as one transfer."""

import copy
import functools
import warnings
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import torch

from peerlane._arguments import member
from peerlane._arrays import dtypes, pytrees, views
from peerlane._arrays.buffer import P2PBuffer, view_of
from peerlane._arrays.tensors import is_dense
from peerlane._devices.callers import Caller, in_thread, on_callers_streams
from peerlane._devices.device import Device
from peerlane._fabric import Fabric
from peerlane._native import View
from peerlane._transfer.strategy import Priority, PriorityLike
from peerlane._transfer.transfer import cancelling
from peerlane.integrations.torch._tensors import (
    Allocator,
    DeviceLike,
    as_tensor,
    device_of,
)

_END = object()


def to(
    nest: Any,
    device: DeviceLike,
    *,
    priority: PriorityLike = "normal",
    fabric: Fabric | None = None,
    dataclasses: bool = False,
) -> Any:
    """Copies all arrays in a batch or a state dict to a device, as one transfer.

    It returns when the copy has finished. Each array becomes a plain tensor outside autograd, and
    is a copy even if it was on that device already. Tied weights stay tied, and channels-last
    tensors keep their layout.

    Args:
        nest: A pytree: nested dicts, lists and tuples. Its tensors, `P2PBuffer`s, and NumPy, CuPy
            and JAX arrays are copied, if PyTorch has their dtype. Other leaves are passed through.
        device: The target device. As in PyTorch, a bare number means a GPU.
        priority: The transfer's `Priority`, or its name, such as `"high"`.
        fabric: The fabric whose pools hold the results. By default, tensors on a GPU are in
            PyTorch's own memory, and tensors on the host are in a pool of this module's
            `default_fabric()`. A tensor in a pool cannot be resized.
        dataclasses: Whether to copy the fields of dataclasses too. Otherwise a dataclass is passed
            through, with a warning if it holds a tensor on another device.

    Returns:
        A pytree with the same structure and types of containers. On a GPU that this build of
        PyTorch cannot use, its leaves are `P2PBuffer`s.

    Raises:
        UnknownDeviceError: There is no such device.
        OutOfMemoryError: The device has no room for the tensors.
        TransferError: The copy failed.

    Example:
        ```python
        import torch

        from peerlane.integrations.torch import to

        device = "cuda:0" if torch.cuda.is_available() else "cpu"
        batch = to({"tokens": torch.ones(2, 16), "names": ["a", "b"]}, device, priority="high")
        assert batch["tokens"].shape == (2, 16) and batch["names"] == ["a", "b"]
        ```
    """
    move = _Move(nest, device_of(device), Allocator(fabric), dataclasses)
    move.start(priority)
    return move.finish()


@on_callers_streams
async def ato(
    nest: Any,
    device: DeviceLike,
    *,
    priority: PriorityLike = "normal",
    fabric: Fabric | None = None,
    dataclasses: bool = False,
) -> Any:
    """This is the async version of `to`. Cancelling it cancels the transfer."""
    move = await in_thread(_Move, nest, device_of(device), Allocator(fabric), dataclasses)
    move.start(priority)
    return await move.afinish()


class prefetch:  # noqa: N801  (it is used as `enumerate` is)
    """Iterates over a loader's batches on a device, and copies the next while you use this one.

    Use it in `for` or `async for`. Each batch is moved as by `to`. The loader runs one batch ahead,
    and may reuse its memory. If the loader raises, you first get the batches that it has made.
    Copies from pageable memory overlap with compute too, so leave `pin_memory` off. The object has
    a length if `loader` has one, and can be iterated again if `loader` can.

    Args:
        loader: Any iterable of batches, such as a `DataLoader`.
        device: The target device. As in PyTorch, a bare number means a GPU.
        priority: The `Priority` of the transfers, or its name.
        fabric: The fabric whose pools hold the batches, as for `to`.
        dataclasses: Whether to copy the fields of dataclasses too, as for `to`.

    Raises:
        TypeError: `loader` is not iterable.
        UnknownDeviceError: There is no such device.

    Example:
        ```python
        import torch
        from torch.utils.data import DataLoader, TensorDataset

        from peerlane.integrations.torch import prefetch

        device = "cuda:0" if torch.cuda.is_available() else "cpu"
        loader = DataLoader(TensorDataset(torch.rand(256, 8), torch.arange(256)), 64)
        for features, labels in prefetch(loader, device):
            print(features.mean(), labels[0])
        ```
    """

    def __init__(
        self,
        loader: Iterable[Any],
        device: DeviceLike,
        *,
        priority: PriorityLike = "normal",
        fabric: Fabric | None = None,
        dataclasses: bool = False,
    ) -> None:
        if not (hasattr(loader, "__iter__") or hasattr(loader, "__getitem__")):
            raise TypeError(f"loader must be an iterable of batches, not a {type(loader).__name__}")
        self.loader = loader
        """The iterable that the batches come from."""
        self.device = device_of(device)
        """The device that the batches are copied to."""
        self._priority = member(Priority, "priority", priority)
        self._allocator, self._dataclasses = Allocator(fabric), dataclasses

    def __repr__(self) -> str:
        return f"<prefetch of a {type(self.loader).__name__} to {self.device}>"

    def __len__(self) -> int:
        return len(self.loader)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        batches = iter(self.loader)
        move = self._started(self._prepare(batches))
        while move:
            batch = move.finish()  # first, since the loader may reuse its memory for the next
            try:
                move = self._started(self._prepare(batches))
            except Exception:  # it belongs behind this batch
                yield batch
                raise
            yield batch

    async def __aiter__(self) -> AsyncIterator[Any]:
        caller = Caller()
        batches = await in_thread(iter, self.loader)
        move = await caller.resume(self._astart_next(batches))
        while move:
            batch = await caller.resume(move.afinish())
            try:
                move = await caller.resume(self._astart_next(batches))
            except Exception:
                yield batch
                raise
            yield batch
            caller = Caller()

    async def _astart_next(self, batches: Iterator[Any]) -> "_Move | None":
        return self._started(await in_thread(self._prepare, batches))

    def _prepare(self, batches: Iterator[Any]) -> "_Move | None":
        batch = next(batches, _END)
        return (
            None if batch is _END else _Move(batch, self.device, self._allocator, self._dataclasses)
        )

    def _started(self, move: "_Move | None") -> "_Move | None":
        if move:
            move.start(self._priority)
        return move


class _Slot(int):
    """Stands in a pytree for the array with this number."""


class _Move:
    """Making one does all that can block. `start` is for the thread whose CUDA streams count."""

    def __init__(
        self, pytree: Any, device: Device, allocator: Allocator, dataclasses: bool
    ) -> None:
        self._pytree = _open_dataclasses(pytree) if dataclasses else pytree
        self._scheduler, self._has_dataclasses = allocator.fabric.scheduler, dataclasses
        self._leaves = pytrees.flatten(self._pytree)[0]
        self._sources: list[View] = []
        slots: dict[object, _Slot] = {}
        for position, leaf in enumerate(self._leaves):
            if (view := _memory_of(leaf)) is not None:
                key = view.device, view.address, view.dtype, view.shape, view.strides
                if key not in slots:
                    slots[key] = _Slot(len(self._sources))
                    self._sources.append(view)
                self._leaves[position] = slots[key]
            elif isinstance(leaf, torch.Tensor):
                place = "cpu" if device.capabilities.host_accessible else device.id
                self._leaves[position] = leaf.detach().to(place, copy=True)
            elif _is_dataclass(leaf):
                _warn_of_tensors_in(leaf, device)
        self._targets = allocator.allocate(device, self._sources)

    def start(self, priority: PriorityLike) -> None:
        sources = [
            P2PBuffer(views.dense(view, view.dtype, view.shape) if _is_permuted(view) else view)
            for view in self._sources
        ]
        self._transfer = self._scheduler.schedule_many(sources, self._targets, priority=priority)

    def finish(self) -> Any:
        with cancelling([self._transfer]):
            self._transfer.result()
        tensors = list(map(_tensor_like, self._sources, self._targets))
        leaves = (tensors[leaf] if type(leaf) is _Slot else leaf for leaf in self._leaves)
        moved = pytrees.rebuild(self._pytree, leaves)
        return _close_dataclasses(moved) if self._has_dataclasses else moved

    async def afinish(self) -> Any:
        await self._transfer
        return self.finish()


class _Fields(dict[str, Any]):
    """Stands in a pytree for a dataclass, as the dict of its fields."""

    instance: Any


def _is_dataclass(thing: Any) -> bool:
    return is_dataclass(thing) and not isinstance(thing, type | Mapping)


def _open_dataclasses(pytree: Any) -> Any:
    def opened(leaf: Any) -> Any:
        if not _is_dataclass(leaf):
            return leaf
        names = [field.name for field in fields(leaf) if hasattr(leaf, field.name)]
        found = _Fields({name: _open_dataclasses(getattr(leaf, name)) for name in names})
        found.instance = leaf
        return found

    return pytrees.map_leaves(opened, pytree)


def _close_dataclasses(pytree: Any) -> Any:
    def closed(leaf: Any) -> Any:
        if type(leaf) is not _Fields:
            return leaf
        instance = copy.copy(leaf.instance)  # `replace` would run `__post_init__` again
        for name, value in leaf.items():
            object.__setattr__(instance, name, _close_dataclasses(value))
        return instance

    return pytrees.map_leaves(closed, pytree, _Fields)


def _warn_of_tensors_in(instance: Any, device: Device) -> None:
    """Python shows the warning once for each class."""
    place = "cpu" if device.capabilities.host_accessible else device.id
    leaves = pytrees.flatten(_open_dataclasses(instance))[0]
    if any(isinstance(leaf, torch.Tensor) and str(leaf.device) != place for leaf in leaves):
        warnings.warn(
            f"the tensors in a {type(instance).__name__} stay where they are, and not on {place}; "
            "pass dataclasses=True",
            stacklevel=1,
        )


def _is_permuted(view: View) -> bool:
    """Such an array, as a channels-last one, is copied as it lies and keeps its strides."""
    if view.contiguous:
        return False
    step = view.dtype.itemsize
    for stride, extent in sorted(zip(view.strides, view.shape, strict=True)):
        if extent != 1 and stride != step:
            return False
        step *= extent
    return True


def _tensor_like(source: View, target: P2PBuffer) -> Any:
    if _is_permuted(source):
        strides = list(map(abs, source.strides))  # an axis of one element may have any
        target = P2PBuffer(view_of(target).derive(source.dtype, 0, source.shape, strides))
    return as_tensor(target)


def _memory_of(leaf: Any) -> View | None:
    """Returns a leaf's view, or None if it is no array or only PyTorch can copy it."""
    if isinstance(leaf, torch.Tensor):
        is_plain = is_dense(leaf) and _is_exportable(leaf.dtype)
        return view_of(leaf.resolve_conj().resolve_neg()) if is_plain else None
    if isinstance(leaf, np.ndarray | P2PBuffer) and not hasattr(torch, leaf.dtype.name):
        return None
    if isinstance(leaf, np.ndarray) and not leaf.dtype.isnative:
        leaf = leaf.astype(leaf.dtype.newbyteorder("="))
    is_array = hasattr(leaf, "__dlpack__") and not isinstance(leaf, type)
    return view_of(leaf) if is_array else None


@functools.cache
def _is_exportable(dtype: torch.dtype) -> bool:
    try:
        dtypes.dlpack_code(dtypes.from_torch(dtype))
    except (TypeError, BufferError):  # packed 4-bit floats, for one
        return False
    return True
