"""Decides which copies need a kernel, and gets each link's kernels ready."""

import logging
import threading
from collections.abc import Callable, Iterable
from typing import NamedTuple

from peerlane import _native
from peerlane._arguments import KIB, MIB
from peerlane._arrays.buffer import view_of
from peerlane._arrays.foreign import Foreign
from peerlane._devices import kernel_trials, links, pinning
from peerlane._devices.cuda import gpus, kernels
from peerlane._devices.cuda.kernels import KernelName
from peerlane._devices.host import host_device
from peerlane._errors import DeviceError, OutOfMemoryError
from peerlane._memory.pools import Pools
from peerlane._native import Kernel, View
from peerlane._transfer.machine import Link

# vLLM's developers measured that a kernel beats a batch of copies from about here on.
_LONG_RUN, _FEWEST_RUNS = 28 * KIB, 64
_SHORTEST_HOST_RUN = 256  # a processor packs shorter ones faster than PCIe carries them
_TABLE_BYTES = 8 * MIB
# Enough blocks to keep a link full, which leaves the other multiprocessors to the user's kernels.
_BLOCKS_FOR_HOST, _BLOCKS_FOR_PEER = 16, 32
_BLOCKS_ON_A_MULTIPROCESSOR = 2  # within a GPU, only all of them together reach its memory's rate

STILL_LOADING = "the kernels are still loading"


class ListedRuns(NamedTuple):
    """The runs of a request that lists them, as blocks or as addresses."""

    number: int
    nbytes: int
    sources: Iterable[View]
    """The arrays in which they lie. These are read only if a kernel is wanted."""
    targets: Iterable[View]


class Need(NamedTuple):
    """The kernel that would speed up a copy."""

    name: KernelName
    at_source: bool
    """Whether the source has the short runs. Both ends may."""
    at_target: bool
    reaches: bool
    """Whether the GPU that runs it can use the array at the other end of a direct link."""


class Kernels:
    """A scheduler's kernels, and the pinned memory for their tables."""

    def __init__(self, pools: Pools, log: logging.Logger) -> None:
        self._pools, self._log = pools, log
        self._known: dict[tuple[Link, KernelName], Kernel | str] = {}
        self._tables: _native.Tables | None = None
        self._lock = threading.RLock()

    def on(self, link: Link, name: KernelName) -> Kernel | str:
        """Returns the kernel for a direct link, or why there is none. It may take seconds."""
        if (link, name) not in self._known:
            obstacle, is_fault = kernel_trials.verdict(*link)
            if is_fault and not any(link == known for known, _ in list(self._known)):
                self._log.warning("short runs from %s to %s are slow, since %s", *link, obstacle)
            try:
                outcome = obstacle or self._make(link, name)
            except (DeviceError, OutOfMemoryError) as error:
                outcome = f"the kernel could not be set up ({error})"
            if outcome is None:
                return STILL_LOADING
            self._known[link, name] = outcome
        return self._known[link, name]

    def clear(self) -> None:
        self._known.clear()
        self._tables = None

    def _make(self, link: Link, name: KernelName) -> Kernel | None:
        source, target = link
        backend = gpus.backend_of(source if source.kind == "cuda" else target)
        blocks = _BLOCKS_FOR_PEER if source.kind == target.kind else _BLOCKS_FOR_HOST
        if source == target:
            blocks = _BLOCKS_ON_A_MULTIPROCESSOR * kernels.multiprocessors(backend)
        if not (loading := kernels.functions(backend, links.probe_seconds())).done():
            return None
        function = loading.result()[name]
        return Kernel(function, blocks, self._own_tables() if name is KernelName.RUNS else None)

    def _own_tables(self) -> _native.Tables:
        with self._lock:
            if self._tables is None:
                pool = self._pools.on(host_device(0))
                memory = view_of(pool.allocate(_TABLE_BYTES, pinned=True))
                if not pinning.is_pinned(memory):
                    raise DeviceError("the memory for its tables cannot be pinned")
                self._tables = _native.Tables(memory)
            return self._tables


def need_of(
    source: View,
    target: View,
    nbytes: int,
    listed: ListedRuns | None,
    open_peers: Callable[[Link], bool],
) -> Need | None:
    """Returns None where copy calls do as well. One array at least is on a GPU, and none remote.

    `open_peers` enables a direct link between two GPUs, if there is one.
    """
    if listed:
        at_source = at_target = _are_short(listed.number, listed.nbytes)
    else:
        at_source, at_target = (has_short_runs(end, nbytes) for end in (source, target))
    if not (at_source or at_target):
        return None
    is_strided = not listed and max(len(source.shape), len(target.shape)) < Kernel.MOST_AXES
    sources, targets = listed[2:] if listed else ([source], [target])
    here, there, far = (
        (source, target, targets) if source.device.kind == "cuda" else (target, source, sources)
    )
    if there.device.kind != "cuda":
        is_wide = there.contiguous or there.run >= _SHORTEST_HOST_RUN
        asks, reaches = True, there.fd < 0 and is_wide and pinning.is_pinned(there)
    else:  # another library's allocator may not have opened its memory to peers
        asks = there.device != here.device and type(there.owner) is Foreign
        reaches = not asks or open_peers((source.device, target.device))
    if asks and reaches:
        reaches = gpus.backend_of(here.device).open().can_address(list(far))
    return Need(
        KernelName.STRIDED if is_strided else KernelName.RUNS, at_source, at_target, reaches
    )


def has_short_runs(array: View, nbytes: int) -> bool:
    """Tells whether `nbytes` of an array lie in so many short runs that they need a kernel."""
    return not array.contiguous and _are_short(nbytes // array.run, nbytes)


def _are_short(runs: int, nbytes: int) -> bool:
    return runs >= _FEWEST_RUNS and 0 < nbytes < runs * _LONG_RUN
