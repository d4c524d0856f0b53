"""Copies that convert between floating-point types, to the same bits as PyTorch's cast.

The core's kernel uses contiguous host arrays where they lie, unless they are tracked or a transfer
has a claim on them. All others reach it, or a library's cast, through scratch memory, by transfers
that are ordered as any are.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from peerlane import _native
from peerlane._arguments import MIB
from peerlane._arrays import tensors, tracking
from peerlane._arrays.buffer import view_of
from peerlane._arrays.dtypes import DType
from peerlane._devices.cuda import frameworks
from peerlane._devices.device import Device
from peerlane._devices.host import copy_threads, host_device
from peerlane._native import Floating
from peerlane._runtime.waiting import Pause, Steps
from peerlane._transfer.bundles import LOOSE, Bundle, Numbers, Starts
from peerlane._transfer.scheduler import P2PTransferScheduler, copy_runs, scratch_on
from peerlane._transfer.transfer import until_begun, until_copied

# Each of these counts the bytes of both types.
_BATCH = 96 * MIB  # between two chances for Ctrl-C and for other tasks
_HOST_SCRATCH, _GPU_SCRATCH = 12 * MIB, 24 * MIB
_FOR_A_THREAD = 3 * MIB

_BYPASS_CACHE_FROM = 8 * MIB
_LARGEST_E4M3 = 448  # PyTorch 2.13 saturates there, where ml_dtypes would give a NaN
_RUN_WEIGHT = 512  # in elements. It bounds the number of runs in a batch


class _Runs(NamedTuple):
    taken: Starts
    placed: Starts
    counts: Numbers

    def pick(self, which: Any) -> "_Runs":
        taken, placed = (Starts(s.bundle, s.arrays[which], s.offsets[which]) for s in self[:2])
        return _Runs(taken, placed, self.counts[which])


def is_floating(dtype: DType) -> bool:
    """Tells whether it is a real floating-point type, of NumPy or of ml_dtypes."""
    return dtype.kind == "f" or dtype.type.__name__.startswith(("float", "bfloat"))


def cast_runs(
    scheduler: P2PTransferScheduler,
    taken: Starts,
    placed: Starts,
    counts: Numbers,
    source_type: DType,
    target_type: DType,
    deadline: float = math.inf,
) -> Steps[None]:
    """Converts runs of `counts` elements, which the caller has checked, as for `copy_runs`.

    Each array is of its side's type, or is contiguous bytes. No byte is in flight once this has
    ended, in any way. `deadline` bounds only the wait for transfers that wait for a future.
    """
    runs = _Runs(taken, placed, counts).pick(counts > 0)
    cast = _Cast(scheduler, source_type, target_type, deadline)
    _native.reap()  # or transfers that have ended would still have their claims
    devices = [host_device(0)]
    source_gpus, reads = _examine(runs.taken, devices, writes=False)
    target_gpus, writes = _examine(runs.placed, devices, writes=True)
    places = np.zeros_like(runs.counts)
    if cast.torch_types:
        # A target's GPU converts only if that makes fewer bytes travel.
        widens = target_type.itemsize > source_type.itemsize
        places = np.where(source_gpus > 0, source_gpus, target_gpus * widens)
    by_kernel = (places == 0) & (cast.kernel_types is not None)
    choices = len(devices), 2, 2
    ways = np.ravel_multi_index((places, reads & by_kernel, writes & by_kernel), choices)
    for way in np.flatnonzero(np.bincount(ways)):
        place, read, written = np.unravel_index(way, choices)
        chosen = runs.pick(ways == way)
        yield from cast.run(chosen, devices[place], gathers=not read, scatters=not written)


def _examine(starts: Starts, devices: list[Device], *, writes: bool) -> tuple[Numbers, Numbers]:
    """Returns, for each run, its GPU and whether the kernel may use its array where that lies.

    A GPU is given by its number in `devices`, to which it is added, if PyTorch can work there.
    Any other device is 0, the host.
    """
    bundle, has_cuda = starts.bundle, frameworks.pytorch() is not None
    gpus, in_place = np.zeros((2, len(bundle.views)), np.int64)
    for array in np.flatnonzero(np.bincount(starts.arrays)).tolist():
        view = bundle.views[array]
        if view.device.capabilities.host_accessible:
            is_claimed = any(writes or written for _, written in _native.blockers(view))
            in_place[array] = not (is_claimed or tracking.concerns(view))
        elif has_cuda and view.device.kind == "cuda" and not view.device.capabilities.remote:
            if view.device not in devices:
                devices.append(view.device)
            gpus[array] = devices.index(view.device)
    in_place[bundle.kinds == LOOSE] = False
    return gpus[starts.arrays], in_place[starts.arrays]


class _Cast:
    """Converts from one type to another, batch by batch."""

    def __init__(
        self, scheduler: P2PTransferScheduler, source: DType, target: DType, deadline: float
    ) -> None:
        self._scheduler, self._types, self._deadline = scheduler, (source, target), deadline
        self._width = source.itemsize + target.itemsize
        self.kernel_types = _kernel_types(source, target)
        self.torch_types = _torch_types(tensors.pytorch(), source, target)

    def run(self, runs: _Runs, device: Device, *, gathers: bool, scatters: bool) -> Steps[None]:
        """Converts on `device`. A side that it `gathers` or `scatters` goes through scratch."""
        source, target = self._types
        on_host, total = device.capabilities.host_accessible, int(runs.counts.sum())
        room = (_HOST_SCRATCH if gathers or scatters else _BATCH) if on_host else _GPU_SCRATCH
        most = room // self._width
        inward = self._scratch(device, 0, min(most, total)) if gathers else None
        outward = self._scratch(device, 1, min(most, total)) if scatters else None
        bypass_cache = not scatters and total * target.itemsize >= _BYPASS_CACHE_FROM
        for taken, placed, counts in self._batches(runs, most):
            read = taken if inward is None else _packed(inward, counts)
            written = placed if outward is None else _packed(outward, counts)
            count = int(counts.sum())
            if gathers:
                yield from self._copy(taken, read, counts * source.itemsize)
            if on_host and self.kernel_types:
                threads = max(1, min(copy_threads(), count * self._width // _FOR_A_THREAD))
                addresses = read.addresses(), written.addresses()
                _native.cast(*addresses, counts, *self.kernel_types, threads, bypass_cache)
            else:
                self._by_library(inward, outward, count)
            if scatters:
                yield from self._copy(written, placed, counts * target.itemsize)
            yield Pause(0)

    def _batches(self, runs: _Runs, most: int) -> Iterator[_Runs]:
        """Cuts the runs into batches of up to `most` elements."""
        ends = np.cumsum(runs.counts + _RUN_WEIGHT) - _RUN_WEIGHT
        starts = ends - runs.counts
        for begin in range(0, int(ends[-1]), most):
            which = slice(ends.searchsorted(begin, "right"), starts.searchsorted(begin + most))
            batch, skipped = runs.pick(which), (begin - starts[which]).clip(0)
            taken, placed = (
                side._replace(offsets=side.offsets + skipped * dtype.itemsize)
                for side, dtype in zip(batch[:2], self._types, strict=True)
            )
            counts = np.minimum(batch.counts, begin + most - starts[which]) - skipped
            yield _Runs(taken, placed, counts)

    def _scratch(self, device: Device, side: int, count: int) -> Any:
        """Returns an array of the library that will convert it."""
        if not device.capabilities.host_accessible:
            assert self.torch_types
            # PyTorch's allocator keeps this from others while a cancelled cast's kernel runs.
            return tensors.pytorch().empty(count, dtype=self.torch_types[side], device=device.id)
        dtype = self._types[side]
        return scratch_on(self._scheduler, device, count * dtype.itemsize).numpy().view(dtype)

    def _by_library(self, source: Any, target: Any, count: int) -> None:
        source, target = source[:count], target[:count]
        if tensors.is_tensor(source):
            target.copy_(source)  # on the current stream, for which the next transfer waits
        elif self.torch_types and target.itemsize == 1:
            # Whether a float8 saturates depends on PyTorch's version.
            given, result = (tensors.pytorch().from_numpy(a.view("u1")) for a in (source, target))
            result.view(self.torch_types[1]).copy_(given.view(self.torch_types[0]))
        else:
            with np.errstate(all="ignore"):
                if min(source.itemsize, target.itemsize) < 4:
                    source = source.astype(np.float32, copy=False)  # PyTorch too rounds twice
                if target.dtype.name == "float8_e4m3fn":
                    source = source.clip(-_LARGEST_E4M3, _LARGEST_E4M3)
                np.copyto(target, source, "unsafe")

    def _copy(self, taken: Starts, placed: Starts, sizes: Numbers) -> Steps[None]:
        transfer = copy_runs(self._scheduler, taken, placed, sizes)
        yield from until_begun(transfer, deadline=self._deadline, any_cause=False)
        yield from until_copied(transfer)


def _packed(scratch: Any, counts: Numbers) -> Starts:
    """Returns the starts of runs that follow each other in `scratch`."""
    view = view_of(scratch)
    offsets = (np.cumsum(counts) - counts) * view.dtype.itemsize
    return Starts(Bundle([view]), np.zeros_like(counts), offsets)


@functools.cache
def _kernel_types(source: DType, target: DType) -> tuple[Floating, Floating] | None:
    first, second = (Floating.__members__.get(each.name.upper()) for each in (source, target))
    if first is None or second is None or first is second:
        return None
    return (first, second) if source.isnative and target.isnative else None


@functools.cache
def _torch_types(torch: Any, source: DType, target: DType) -> tuple[Any, Any] | None:
    if not all(each.isnative and hasattr(torch, each.name) for each in (source, target)):
        return None
    return getattr(torch, source.name), getattr(torch, target.name)
