"""Host devices: `cpu:0`, `cpu:1`, ... over shared memory that has no name in the file system."""

import errno
import functools
import logging
import mmap
import os
import weakref
from collections.abc import Callable
from typing import Any

from peerlane import _native
from peerlane._arguments import MIB, round_up, setting
from peerlane._devices import system
from peerlane._devices.cuda import driver
from peerlane._devices.device import Device, DeviceCapabilities
from peerlane._devices.mapping import (
    HUGE_PAGE,
    MADV_POPULATE_WRITE,
    PAGE,
    Mapping,
    advise,
    bytes_at,
    can_discard,
    memory_file,
    prefer_node,
)
from peerlane._devices.pinning import PinnedMemory
from peerlane._errors import naming_limits
from peerlane._native import Stream

_MOST_THREADS = 8  # more add little to a socket's memory bandwidth
_SPARE_MEMORY = 64 * MIB  # left to the interpreter and to page tables


def copy_threads() -> int:
    """How many threads copy between host devices."""
    return setting("PEERLANE_THREADS", 1) or min(system.processors(), _MOST_THREADS)


@functools.cache
def host_device(index: int) -> Device:
    nodes = system.numa_nodes()
    node = nodes[index % len(nodes)] if nodes else None
    capabilities = DeviceCapabilities(
        memory_bytes=system.memory_limit(), copy_engines=copy_threads(), numa_node=node
    )
    name = "host memory" if node is None else f"host memory, NUMA node {node}"
    # "cpu" means cpu:0, and a preference for its node would overrule the user's own binding.
    prefers = len(nodes) > 1 and not (index == 0 and system.is_bound_to_numa_nodes())
    return Device(f"cpu:{index}", name, "cpu", capabilities, HostBackend(node if prefers else None))


def host_near(device: Device) -> Device:
    """The device itself if it is a host device, or else the one on its NUMA node."""
    if device.capabilities.host_accessible:
        return device
    nodes, node = system.numa_nodes(), device.capabilities.numa_node
    return host_device(nodes.index(node) if node in nodes else 0)


class HostBackend:
    dlpack_device = 1, 0

    def __init__(self, bound_node: int | None) -> None:
        self.memory = HostMemory(bound_node)

    @functools.cached_property
    def pinned_memory(self) -> PinnedMemory | None:
        return None if driver.missing() else PinnedMemory(self.memory)

    def open(self) -> None:
        return None

    def current_streams(self) -> list[Stream]:
        return []


class HostMemory:
    page_size = PAGE
    large_page_size = HUGE_PAGE
    joinable = inherited = True

    def __init__(self, bound_node: int | None) -> None:
        self._bound_node = bound_node
        self.divisible = self.discardable = can_discard()

    def reserve(self, size: int) -> Mapping:
        arena = Mapping(memory_file("peerlane"), size)
        os.ftruncate(arena.fd, size)
        self.place(arena.address, size)
        return arena

    def place(self, address: int, size: int) -> None:
        """Has the pages of a mapping come from this device's NUMA node."""
        if self._bound_node is not None:
            try:
                prefer_node(address, size, self._bound_node)
            except OSError as error:  # containers often forbid it
                logging.getLogger("peerlane.devices").info(
                    "cannot bind memory to NUMA node %d: %s", self._bound_node, str(error)
                )

    def commit(self, address: int, size: int) -> None:
        first = round_up(address, HUGE_PAGE)
        if (whole := (address + size - first) // HUGE_PAGE * HUGE_PAGE) > 0:
            _native.collapse(first, whole, copy_threads())
        try:
            advise(address, size, MADV_POPULATE_WRITE)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            bytes_at(address, size)[::PAGE] = 0  # an older kernel

    def discard(self, address: int, size: int) -> None:
        if self.discardable:
            advise(address, size, mmap.MADV_REMOVE)

    def headroom(self) -> tuple[int, str]:
        available, bound = system.memory_headroom()
        return max(0, available - _SPARE_MEMORY), bound

    def watch_streams(self) -> Callable[[], bool]:
        return lambda: True  # the driver has finished with pageable memory when its call returns

    def export(self, arena: Any, address: int, size: int, fds: list[int]) -> tuple[int, int]:
        fds.append(os.dup(arena.fd))
        return arena.size, address - arena.address

    @naming_limits()
    def adopt(self, extent: tuple[int, int], fds: list[int]) -> tuple[Mapping, int]:
        (size, offset), inode = extent, os.fstat(fds[0]).st_ino
        if (arena := _adopted.get(inode)) is None:
            arena = _adopted.setdefault(inode, Mapping(os.dup(fds[0]), size))
        return arena, arena.address + offset


_adopted: "weakref.WeakValueDictionary[int, Mapping]" = weakref.WeakValueDictionary()
