"""`load`: from a safetensors file straight into device memory."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias, overload

import numpy as np
import torch

from peerlane import _native
from peerlane._arguments import MIB, extents
from peerlane._arrays import dtypes, tensor_files, views
from peerlane._arrays.buffer import P2PBuffer
from peerlane._arrays.tensor_files import BadFileError, Entry
from peerlane._devices import mapping, registry
from peerlane._devices.callers import in_thread, on_callers_streams
from peerlane._devices.device import Device
from peerlane._devices.host import host_device
from peerlane._errors import TransferError
from peerlane._fabric import Fabric
from peerlane._native import View
from peerlane._transfer.transfer import Transfer, cancelling
from peerlane.integrations.torch._tensors import Allocator, DeviceLike, as_tensor, device_of

File: TypeAlias = str | os.PathLike[str]
Placement: TypeAlias = DeviceLike | Mapping[str, DeviceLike]
Replicas: TypeAlias = list[Any] | tuple[DeviceLike, ...]
StateDict: TypeAlias = dict[str, torch.Tensor]

_BYTE = np.dtype(np.uint8)
_GROUP_BYTES = 32 * MIB


@overload
def load(file: File, device: Placement = ..., *, fabric: Fabric | None = ...) -> StateDict: ...
@overload
def load(file: File, device: Replicas, *, fabric: Fabric | None = ...) -> list[StateDict]: ...
def load(file: File, device: Any = "cpu", *, fabric: Fabric | None = None) -> Any:
    """The tensors of a safetensors file, by name. On their way they take a few MiB of host memory.

    `device` is one device; or a dict from the names of modules or tensors to devices, in which
    `""` stands for the rest; or a list of devices, which gives a list of copies from one reading.
    """
    loading = _Loading(Path(file), device, Allocator(fabric))
    with cancelling(loading.transfers):
        for group in loading.groups():
            loading.allocate(group)
            loading.start(group)
        for transfer in loading.transfers:
            loading.check(transfer.exception())
    return loading.result()


@on_callers_streams
async def aload(file: File, device: Any = "cpu", *, fabric: Fabric | None = None) -> Any:
    loading = await in_thread(_Loading, Path(file), device, Allocator(fabric))
    with cancelling(loading.transfers):
        for group in loading.groups():
            await in_thread(loading.allocate, group)
            loading.start(group)
        for transfer in loading.transfers:
            loading.check(await transfer.aexception())
    return loading.result()


class _Loading:
    """Tensors go in groups, so that each group is read while the next is allocated."""

    def __init__(self, path: Path, device: Any, allocator: Allocator) -> None:
        self._path, self._allocator, self._fabric = path, allocator, allocator.fabric
        with tensor_files.opened(path) as (file, self._entries):
            # The mapping only gives the bytes addresses. The engine reads the descriptor, so no
            # page of the file is touched, and a file that shrinks is an error and not a SIGBUS.
            size = max((entry.offset + entry.nbytes for entry in self._entries), default=0)
            self._file = mapping.Mapping(os.dup(file.fileno()), size, writable=False)
        whole = _BYTE, self._file.address, [size], [1], False, self._file.fd
        self._whole = _native.make_view(self._file, host_device(0), *whole)
        self._sources = {entry.name: self._view(entry) for entry in self._entries}
        self._places = _places(device, list(self._sources))
        self._replicas = len(device) if isinstance(device, list | tuple) else None
        self._buffers: dict[tuple[str, Device], P2PBuffer] = {}
        self.transfers: list[Transfer] = []

    def groups(self) -> Iterator[list[Entry]]:
        group: list[Entry] = []
        for entry in self._entries:
            group.append(entry)
            if entry.offset + entry.nbytes - group[0].offset >= _GROUP_BYTES:
                yield group
                group = []
        if group:
            yield group

    def allocate(self, group: list[Entry]) -> None:
        for place in dict.fromkeys(each for entry in group for each in self._places[entry.name]):
            names = [entry.name for entry in group if place in self._places[entry.name]]
            buffers = self._allocator.allocate(place, [self._sources[name] for name in names])
            self._buffers |= {
                (name, place): each for name, each in zip(names, buffers, strict=True)
            }

    def start(self, group: list[Entry]) -> None:
        """The first copy comes from the file, and the others from the first."""
        scheduler, copies = self._fabric.scheduler, list(map(self._copies, group))
        sources = [P2PBuffer(self._sources[entry.name]) for entry in group]
        self.transfers.append(scheduler.schedule_many(sources, [first for first, *_ in copies]))
        self.transfers += [scheduler.broadcast(first, rest) for first, *rest in copies if rest]

    def check(self, error: TransferError | None) -> None:
        if error is None:
            return
        if os.fstat(self._file.fd).st_size < self._file.size:
            raise BadFileError(f"{self._path} was truncated while it was being read") from error
        raise type(error)(f"cannot load {self._path}: {error}")

    def result(self) -> Any:
        copies = [
            {entry.name: self._tensor(entry, replica) for entry in self._entries}
            for replica in range(self._replicas or 1)
        ]
        return copies if self._replicas else copies[0]

    def _copies(self, entry: Entry) -> list[P2PBuffer]:
        return [self._buffers[entry.name, place] for place in self._places[entry.name]]

    def _tensor(self, entry: Entry, replica: int) -> Any:
        tensor = as_tensor(self._buffers[entry.name, self._places[entry.name][replica]])
        in_pairs = entry.code == "F4" and isinstance(tensor, torch.Tensor)
        return tensor.view(torch.float4_e2m1fn_x2) if in_pairs else tensor

    def _view(self, entry: Entry) -> View:
        name = dtypes.FLOAT4_PAIR if entry.code == "F4" else entry.dtype_name
        if name and not hasattr(torch, name):
            raise BadFileError(
                f"{self._path} holds {entry.name!r} as {entry.code}, which PyTorch "
                f"{torch.__version__} does not have; upgrade PyTorch"
            )
        with contextlib.suppress(ValueError):  # an empty tensor can claim any extents
            shape = extents(entry.shape)
            if entry.dtype_name:
                dtype = dtypes.resolve(entry.dtype_name)
                return views.dense(self._whole, dtype, shape, entry.offset)
            if entry.code == "F4" and shape[-1] % 2 == 0:
                return views.dense(self._whole, _BYTE, (*shape[:-1], shape[-1] // 2), entry.offset)
        raise BadFileError(
            f"{self._path} holds {entry.name!r} as {entry.code} of shape {entry.shape}, which no "
            "PyTorch tensor can be; export it with another type or shape"
        )


def _places(device: Any, names: list[str]) -> dict[str, list[Device]]:
    if isinstance(device, Mapping):
        by_module = {module: device_of(place) for module, place in device.items()}
        return {name: [_place_of(name, by_module)] for name in names}
    listed = device if isinstance(device, list | tuple) else [device]
    return dict.fromkeys(names, registry.select(map(device_of, listed)))


def _place_of(name: str, by_module: dict[str, Device]) -> Device:
    """Returns the device of the innermost module that has one."""
    module = name
    while module and module not in by_module:
        module = module.rpartition(".")[0]
    if module not in by_module:
        raise ValueError(f'no device is given for {name!r}; add its module, or "" for all the rest')
    return by_module[module]
