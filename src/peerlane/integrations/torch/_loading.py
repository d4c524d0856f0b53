"""`load`: from safetensors files straight into device memory."""

import math
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias, TypeVar, overload

import torch

from peerlane import _native
from peerlane._arguments import MIB
from peerlane._arrays.buffer import P2PBuffer, view_of
from peerlane._arrays.dtypes import DType
from peerlane._devices import registry
from peerlane._devices.callers import Caller, on_callers_streams
from peerlane._devices.device import Device
from peerlane._fabric import Fabric
from peerlane._native import View
from peerlane._runtime.waiting import Steps, block, calling, suspend
from peerlane._transfer.bundles import Bundle, Starts
from peerlane._transfer.transfer import Transfer, cancelling, until_copied
from peerlane._versions.matching import Rules
from peerlane._versions.pytree import Arrays
from peerlane._versions.reading import Casts
from peerlane._versions.target import PullTarget, check_own_memory
from peerlane._versions.writing import floating, is_castable
from peerlane.integrations.torch._checkpoint import Checkpoint
from peerlane.integrations.torch._tensors import Allocator, DeviceLike, as_tensor, device_of

File: TypeAlias = str | os.PathLike[str]
Placement: TypeAlias = DeviceLike | Mapping[str, DeviceLike]
Replicas: TypeAlias = list[Any] | tuple[DeviceLike, ...]
StateDict: TypeAlias = dict[str, torch.Tensor]
Rename: TypeAlias = Callable[[str], Any]

_Target = TypeVar("_Target")

_GROUP_BYTES = 32 * MIB


@overload
def load(
    file: File, device: Placement = ..., *, dtype: Any = ..., fabric: Fabric | None = ...
) -> StateDict: ...
@overload
def load(
    file: File, device: Replicas, *, dtype: Any = ..., fabric: Fabric | None = ...
) -> list[StateDict]: ...
@overload
def load(
    file: File,
    *,
    into: _Target,
    dtype: Any = ...,
    rename: Rename | None = ...,
    strict: bool = ...,
    fabric: Fabric | None = ...,
) -> _Target: ...
def load(
    file: File,
    device: Any = "cpu",
    *,
    dtype: Any = None,
    into: Any = None,
    rename: Rename | None = None,
    strict: bool = True,
    fabric: Fabric | None = None,
) -> Any:
    """Loads a safetensors checkpoint straight onto devices, or into a model.

    The file is read directly into the tensors. For a GPU it passes through a few MiB of pinned
    memory, whatever its size. The tensors do not depend on the file afterwards.

    Args:
        file: A safetensors file, a model's directory, or its `model.safetensors.index.json`.
        device: Where to put the tensors. As in PyTorch, a bare number means a GPU. A dict from the
            names of modules or tensors to devices splits the model, and its key `""` stands for all
            the rest. A list of devices gives a copy on each, from one read of the file.
        dtype: The dtype that floating-point tensors of 16 bits or more are cast to.
        into: A module or a pytree to fill instead, as for `peerlane.subscribe`. It may have
            `DTensor`s and `Shard`s, and only the bytes that it needs are read. Each of its arrays
            must have the file's dtype, or `dtype`.
        rename: With `into`, a function from a name in the file to the key in `into`, or to None to
            skip that tensor.
        strict: With `into`, whether the file and `into` must have the same keys.
        fabric: The fabric that allocates and copies, as for `to`.

    Returns:
        A dict of tensors by name, or a list of such dicts if `device` is a list. With `into`, it
        returns `into`.

    Raises:
        BadFileError: The file is damaged, or is not a safetensors file. The message names the
            cause, such as a truncated download or a Git LFS pointer.
        OSError: The file cannot be opened.
        ValueError: `into` does not match the file, both `into` and `device` are given, or a dict of
            devices leaves a tensor out.
        OutOfMemoryError: A device has no room for the tensors.

    Example:
        ```python
        import safetensors.torch
        import torch

        from peerlane.integrations.torch import load

        model = torch.nn.Linear(8, 8)
        safetensors.torch.save_file(model.state_dict(), "model.safetensors")

        state = load("model.safetensors", "cpu", dtype=torch.bfloat16)
        assert state["weight"].dtype == torch.bfloat16
        load("model.safetensors", into=model)
        ```
    """
    return block(_load(Path(file), device, into, _rules(rename, strict, dtype), Allocator(fabric)))


@on_callers_streams
async def aload(
    file: File,
    device: Any = "cpu",
    *,
    dtype: Any = None,
    into: Any = None,
    rename: Rename | None = None,
    strict: bool = True,
    fabric: Fabric | None = None,
) -> Any:
    """This is the async version of `load`.

    Cancelling it cancels the reads, and may leave `into` partly filled.
    """
    rules = _rules(rename, strict, dtype)
    return await suspend(_load(Path(file), device, into, rules, Allocator(fabric)))


def _rules(rename: Rename | None, strict: bool, dtype: Any) -> Rules:
    return Rules(rename, strict, cast_to=floating(dtype), remedy="pass its type as dtype=")


def _load(path: Path, device: Any, into: Any, rules: Rules, allocator: Allocator) -> Steps[Any]:
    if into is None and (rules.rename or not rules.strict):
        raise ValueError("rename and strict are about the keys of into; pass that too")
    if into is not None and device != "cpu":
        raise ValueError("pass into or device, not both: the arrays of into have their devices")
    checkpoint = yield from calling(Checkpoint, path)
    with checkpoint.reading():
        if into is None:
            return (yield from _Loading(checkpoint, device, rules.cast_to, allocator).run())
        arrays, (manifest, files) = Arrays(into), checkpoint.as_snapshot()
        pytree = yield from calling(Caller().call, arrays.present)
        by_dotted_keys = rules._replace(rename=rules.rename or str)
        target = yield from calling(
            PullTarget, manifest, pytree, by_dotted_keys, allocator.fabric.buffers
        )
        check_own_memory(arrays, pytree, target.skipped)
        yield from target.check_ties(files)
        yield from target.fill(pytree, files, None, math.inf)
    return into


class _Loading:
    """Tensors go in groups, so that each group is read while the next is allocated."""

    def __init__(
        self, checkpoint: Checkpoint, device: Any, dtype: DType | None, allocator: Allocator
    ) -> None:
        self._tensors, self._dtype, self._allocator = checkpoint.tensors, dtype, allocator
        self._scheduler = allocator.fabric.scheduler
        self._places = _places(device, list(self._tensors))
        self._replicas = len(device) if isinstance(device, list | tuple) else None
        self._buffers: dict[tuple[str, Device], P2PBuffer] = {}
        self._transfers: list[Transfer] = []

    def run(self) -> Steps[Any]:
        with cancelling(self._transfers):
            for group in self._groups():
                yield from calling(Caller().call, self._allocate, group)
                yield from self._start(group)
        yield from until_copied(*self._transfers)
        copies = [
            {name: self._tensor(name, replica) for name in self._tensors}
            for replica in range(self._replicas or 1)
        ]
        return copies if self._replicas else copies[0]

    def _groups(self) -> Iterator[list[str]]:
        group, nbytes = [], 0
        for name, stored in self._tensors.items():
            group.append(name)
            if (nbytes := nbytes + stored.entry.nbytes) >= _GROUP_BYTES:
                yield group
                group, nbytes = [], 0
        if group:
            yield group

    def _allocate(self, group: list[str]) -> None:
        for place in dict.fromkeys(each for name in group for each in self._places[name]):
            names = [name for name in group if place in self._places[name]]
            buffers = self._allocator.allocate(place, list(map(self._like, names)))
            self._buffers |= {
                (name, place): each for name, each in zip(names, buffers, strict=True)
            }

    def _like(self, name: str) -> View:
        """Returns a view with a result's type and shape, which must never be read."""
        view = self._tensors[name].view
        if self._dtype is None or not is_castable(view.dtype):
            return view
        layout = self._dtype, view.address, view.shape, [0] * len(view.shape)
        return _native.make_view((), view.device, *layout, False, -1)

    def _start(self, group: list[str]) -> Steps[None]:
        """The first copy comes from the file, and the others from the first."""
        copies = [[self._buffers[name, place] for place in self._places[name]] for name in group]
        sources = [self._tensors[name].view for name in group]
        firsts = [first for first, *_ in copies]
        if self._dtype is None:
            self._transfers.append(
                self._scheduler.schedule_many(list(map(P2PBuffer, sources)), firsts)
            )
        else:
            targets = list(map(view_of, firsts))
            casts = Casts([(a.dtype, b.dtype) for a, b in zip(sources, targets, strict=True)])
            taken, placed = Starts.of_each(Bundle(sources)), Starts.of_each(Bundle(targets))
            counts = taken.bundle.sizes // casts.read
            yield from casts.move(self._scheduler, taken, placed, taken.arrays, counts, math.inf)
        self._transfers += [
            self._scheduler.broadcast(first, rest) for first, *rest in copies if rest
        ]

    def _tensor(self, name: str, replica: int) -> Any:
        tensor = as_tensor(self._buffers[name, self._places[name][replica]])
        in_pairs = self._tensors[name].entry.code == "F4" and isinstance(tensor, torch.Tensor)
        return tensor.view(torch.float4_e2m1fn_x2) if in_pairs else tensor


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
