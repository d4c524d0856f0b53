"""A GPU's memory, through the driver's virtual memory calls.

Unlike what `cuMemAlloc` gives, it can be sent to another process as a descriptor, and outlives
its exporter.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from peerlane._arguments import MIB
from peerlane._devices.cuda import driver, facts
from peerlane._errors import DeviceError, OutOfMemoryError

if TYPE_CHECKING:
    from peerlane._devices.cuda.backend import CudaBackend

Extent = tuple[list[int], int]  # the sizes of pieces, and the offset of a block in the first


class GpuMemory:
    divisible = False
    joinable = True
    inherited = False

    def __init__(self, backend: CudaBackend) -> None:
        self._backend, self._facts = backend, backend.facts
        self.page_size = self.large_page_size = self._facts.page_size or 2 * MIB
        self._mappings: dict[int, int] = {}
        self.users = {backend}
        """The GPUs that can reach it."""

    def reserve(self, size: int) -> AddressRange:
        if not self._facts.page_size:
            raise DeviceError(
                f"cuda:{self._facts.index} offers no virtual memory management, which Peerlane "
                "needs; on a virtual GPU, have unified memory turned on"
            )
        try:  # the slack keeps two ranges apart, so that no mapping can span them
            address = self._backend.call(
                "cuMemAddressReserve", size + self.page_size, self.page_size, 0, 0
            )
        except driver.DriverError as error:
            raise _clarified(error) from None
        return AddressRange(self, int(address), size)

    def commit(self, address: int, size: int) -> None:
        try:
            handle = self._create(size)
            try:
                self._map(address, size, handle)
            finally:
                driver.insist("cuMemRelease", handle)  # the mapping keeps the memory
        except driver.DriverError as error:
            raise _clarified(error) from None

    def discard(self, address: int, size: int) -> None:
        with driver.lock:
            for start in self._mappings_in(address, size):
                if length := self._mappings.pop(start, 0):
                    self._backend.insist("cuMemUnmap", start, length)

    def headroom(self) -> tuple[int, str]:
        return self._backend.call("cuMemGetInfo")[0], "the GPU's free memory"

    def watch_streams(self) -> Callable[[], bool]:
        return watch_all(self.users.copy())

    def export(self, arena: object, address: int, size: int, fds: list[int]) -> Extent:
        if not self._facts.shareable:
            raise DeviceError(f"cuda:{self._facts.index} cannot share memory between processes")
        mappings = sorted(self._mappings.copy().items())
        pieces = [
            (at, length) for at, length in mappings if at < address + size and address < at + length
        ]
        for start, _ in pieces:
            fds.append(self._descriptor(self._backend.call("cuMemRetainAllocationHandle", start)))
        return [length for _, length in pieces], address - pieces[0][0]

    def create_shared(self, size: int) -> int:
        """The descriptor of new memory, for `adopt`."""
        try:
            return self._descriptor(self._create(size))
        except driver.DriverError as error:
            raise _clarified(error) from None

    def adopt(self, extent: Extent, fds: list[int]) -> tuple[AddressRange, int]:
        sizes, offset = extent
        arena = self.reserve(sum(sizes))
        arena.may_be_in_use = False  # the owners of its views wait for streams
        address = arena.address
        for size, fd in zip(sizes, fds, strict=True):
            handle = self._backend.call("cuMemImportFromShareableHandle", fd, facts.as_descriptor())
            try:
                self._map(address, size, handle)
            finally:
                driver.insist("cuMemRelease", handle)
            address += size
        return arena, arena.address + offset

    def _create(self, size: int) -> object:
        gpu = self._facts
        properties = facts.allocation_properties(gpu.index, gpu.shareable, gpu.takes_rdma)
        return self._backend.call("cuMemCreate", size, properties, 0)

    def _descriptor(self, handle: object) -> int:
        """Also releases the handle."""
        try:
            export = "cuMemExportToShareableHandle", handle, facts.as_descriptor(), 0
            fd = int(self._backend.call(*export))
        finally:
            driver.insist("cuMemRelease", handle)
        os.set_inheritable(fd, False)
        return fd

    def grant(self, user: CudaBackend) -> None:
        """Opens all of it, present and future, to another GPU."""
        with driver.lock:
            if user not in self.users:
                for address in list(self._mappings):
                    if size := self._mappings.get(address):  # a destructor may run meanwhile
                        self._set_access(address, size, {user})
                self.users.add(user)

    def _map(self, address: int, size: int, handle: object) -> None:
        with driver.lock:
            self._backend.call("cuMemMap", address, size, 0, handle, 0)
            self._mappings[address] = size
            self._set_access(address, size, self.users)

    def _set_access(self, address: int, size: int, users: set[CudaBackend]) -> None:
        api = driver.api()
        grants = [api.CUmemAccessDesc() for _ in users]
        for grant, user in zip(grants, users, strict=True):
            grant.location.type = api.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
            grant.location.id = user.facts.index
            grant.flags = api.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        self._backend.call("cuMemSetAccess", address, size, grants, len(grants))

    def _mappings_in(self, address: int, size: int) -> list[int]:
        if self._mappings.get(address) == size:
            return [address]
        return [start for start in list(self._mappings) if address <= start < address + size]

    def _free(self, address: int, size: int, may_be_in_use: bool) -> None:
        if may_be_in_use and self._mappings_in(address, size):
            self._backend.insist("cuCtxSynchronize")  # unmapping need not wait for kernels
        self.discard(address, size)
        self._backend.insist("cuMemAddressFree", address, size + self.page_size)


class AddressRange:
    may_be_in_use = True

    def __init__(self, memory: GpuMemory, address: int, size: int) -> None:
        self._memory, self.address, self.size = memory, address, size
        self._pid = os.getpid()

    @driver.destructor
    def __del__(self, getpid: Callable[[], int] = os.getpid) -> None:
        if self._pid == getpid():
            self._memory._free(self.address, self.size, self.may_be_in_use)


def watch_all(backends: Iterable[CudaBackend]) -> Callable[[], bool]:
    tests = [backend.watch_streams() for backend in backends]
    return lambda: all(has_ended() for has_ended in tests)


def _clarified(error: driver.DriverError) -> Exception:
    return OutOfMemoryError(str(error)) if error.code == driver.OUT_OF_MEMORY else error
