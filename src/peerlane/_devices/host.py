"""Host devices: `cpu:0`, `cpu:1`, ... over shared memory that has no name in the file system."""

import contextlib
import ctypes
import errno
import functools
import logging
import mmap
import os
import time

import numpy as np
from numpy.typing import NDArray

from peerlane import _native
from peerlane._arguments import MIB, round_up
from peerlane._devices import system
from peerlane._devices.device import Device, DeviceCapabilities, Probe
from peerlane._devices.mapping import (
    HUGE_PAGE,
    MADV_COLLAPSE,
    MADV_POPULATE_WRITE,
    PAGE,
    Mapping,
    advise,
)

_MOST_THREADS = 8  # more add little to a socket's memory bandwidth
_SPARE_MEMORY = 64 * MIB  # left to the interpreter and to page tables


def copy_threads() -> int:
    """How many threads copy between host devices."""
    setting = os.environ.get("PEERLANE_THREADS")
    if not setting:
        return min(system.processors(), _MOST_THREADS)
    if not setting.isdecimal() or int(setting) < 1:
        raise ValueError(f"PEERLANE_THREADS must be a whole number from 1 up, not {setting!r}")
    return int(setting)


@functools.cache
def host_device(index: int) -> Device:
    nodes = system.numa_nodes()
    node = nodes[index % len(nodes)] if nodes else None
    capabilities = DeviceCapabilities(
        memory_bytes=system.memory_limit(), copy_engines=copy_threads(), numa_node=node
    )
    name = "host memory" if node is None else f"host memory, NUMA node {node}"
    return Device(
        f"cpu:{index}", name, "cpu", capabilities, HostBackend(node if len(nodes) > 1 else None)
    )


class HostBackend:
    page_size = PAGE
    large_page_size = HUGE_PAGE

    def __init__(self, bound_node: int | None) -> None:
        self._bound_node = bound_node

    def reserve(self, size: int) -> Mapping:
        arena = Mapping(os.memfd_create("peerlane"), size)
        os.ftruncate(arena.fd, size)
        if self._bound_node is not None:
            try:
                arena.prefer_node(self._bound_node)
            except OSError as error:  # containers often forbid it
                logging.getLogger("peerlane.devices").info(
                    "cannot bind memory to NUMA node %d: %s", self._bound_node, error
                )
        return arena

    def commit(self, address: int, size: int) -> None:
        # Collapsing gives huge pages even where they are off for shared memory, in a fraction of
        # the time that small ones take. It wants one small page in each to start from.
        first = round_up(address, HUGE_PAGE)
        whole = (address + size - first) // HUGE_PAGE * HUGE_PAGE
        if whole > 0:
            _bytes_at(first, whole)[::HUGE_PAGE] = 0
            with contextlib.suppress(OSError):
                advise(first, whole, MADV_COLLAPSE)
        try:
            advise(address, size, MADV_POPULATE_WRITE)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            _bytes_at(address, size)[::PAGE] = 0  # an older kernel

    def discard(self, address: int, size: int) -> None:
        advise(address, size, mmap.MADV_REMOVE)

    def headroom(self) -> tuple[int, str]:
        available, bound = system.memory_headroom()
        return max(0, available - _SPARE_MEMORY), bound

    def probe(self, target: Device) -> Probe:
        size = HUGE_PAGE
        here, there = self.reserve(size), target.backend.reserve(size)
        self.commit(here.address, size)
        target.backend.commit(there.address, size)
        sent, landed = _bytes_at(here.address, size), _bytes_at(there.address, size)
        sent.reshape(-1, 4096)[:] = np.frombuffer(os.urandom(4096), np.uint8)
        seconds = []
        for _ in range(3):
            start = time.perf_counter()
            _native.stream_copy(there.address, here.address, size)
            seconds.append(time.perf_counter() - start)
        return Probe(np.array_equal(sent, landed), size / min(seconds) / 1e9, "host memory")


def _bytes_at(address: int, size: int) -> NDArray[np.uint8]:
    anchor = np.ctypeslib.as_array((ctypes.c_uint8 * 1).from_address(address))
    return np.lib.stride_tricks.as_strided(anchor, (size,), (1,))
