"""A GPU's memory, through the driver's virtual memory calls.

Unlike what `cuMemAlloc` gives, it can be sent to another process as a descriptor, and outlives
its exporter.
"""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple

from peerlane._arguments import MIB
from peerlane._devices.cuda import driver, facts
from peerlane._devices.quarantine import Quarantine
from peerlane._errors import DeviceError, OutOfMemoryError

if TYPE_CHECKING:
    from peerlane._devices.cuda.backend import CudaBackend

Extent = tuple[list[int], int]  # the sizes of pieces, and the offset of a block in the first


class _Mapping(NamedTuple):
    size: int
    handle: object
    """It is kept for exports: whether one can be had again once all are released is not stated."""


class GpuMemory:
    divisible = False
    discardable = joinable = True
    inherited = False

    def __init__(self, backend: CudaBackend) -> None:
        self._backend, self._facts = backend, backend.facts
        self.page_size = self.large_page_size = self._facts.page_size or 2 * MIB
        self._mappings: dict[int, _Mapping] = {}  # by address
        self.quarantine = Quarantine(self.watch_streams)
        """For what belongs to no pool or queue of this process."""
        self.users = {backend}
        """The GPUs that can reach it."""
        self.refused: set[CudaBackend] = set()
        """Those to which the driver would not open it."""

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
            self._map(address, size, self._create(size))
        except driver.DriverError as error:
            raise _clarified(error) from None

    def discard(self, address: int, size: int) -> None:
        with driver.lock:
            for start in self._mappings_in(address, size):
                if mapping := self._mappings.pop(start, None):
                    self._backend.insist("cuMemUnmap", start, mapping.size)
                    driver.insist("cuMemRelease", mapping.handle)

    def headroom(self) -> tuple[int, str]:
        return self._backend.call("cuMemGetInfo")[0], "the GPU's free memory"

    def watch_streams(self) -> Callable[[], bool]:
        return watch_all(self.users.copy())

    def export(self, arena: object, address: int, size: int, fds: list[int]) -> Extent:
        if not self._facts.shareable:
            raise DeviceError(f"cuda:{self._facts.index} cannot share memory between processes")
        mappings = sorted(self._mappings.copy().items())
        pieces = [(at, each) for at, each in mappings if -each.size < at - address < size]
        for _, mapping in pieces:
            fds.append(self._descriptor(mapping.handle))
        return [mapping.size for _, mapping in pieces], address - pieces[0][0]

    def create_shared(self, size: int) -> int:
        """The descriptor of new memory, for `adopt`."""
        try:
            handle = self._create(size)
            try:
                return self._descriptor(handle)
            finally:
                driver.insist("cuMemRelease", handle)
        except driver.DriverError as error:
            raise _clarified(error) from None

    def adopt(self, extent: Extent, fds: list[int]) -> tuple[AddressRange, int]:
        sizes, offset = extent
        arena = self.reserve(sum(sizes))
        address = arena.address
        for size, fd in zip(sizes, fds, strict=True):
            handle = self._backend.call("cuMemImportFromShareableHandle", fd, facts.as_descriptor())
            self._map(address, size, handle)
            address += size
        return arena, arena.address + offset

    def _create(self, size: int) -> object:
        gpu = self._facts
        properties = facts.allocation_properties(gpu.index, gpu.shareable, gpu.takes_rdma)
        return self._backend.call("cuMemCreate", size, properties, 0)

    def _descriptor(self, handle: object) -> int:
        export = "cuMemExportToShareableHandle", handle, facts.as_descriptor(), 0
        fd = int(self._backend.call(*export))
        os.set_inheritable(fd, False)
        return fd

    def grant(self, user: CudaBackend) -> None:
        """Opens all of it, present and future, to another GPU."""
        with driver.lock:
            if user not in self.users:
                for address in list(self._mappings):
                    if mapping := self._mappings.get(address):  # a destructor may run meanwhile
                        self._set_access(address, mapping.size, {user})
                self.users.add(user)

    def _map(self, address: int, size: int, handle: object) -> None:
        """Takes the handle over."""
        with contextlib.ExitStack() as undo, driver.lock:
            undo.callback(driver.insist, "cuMemRelease", handle)
            self._backend.call("cuMemMap", address, size, 0, handle, 0)
            undo.pop_all()
            self._mappings[address] = _Mapping(size, handle)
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
        if (mapping := self._mappings.get(address)) and mapping.size == size:
            return [address]
        return [start for start in list(self._mappings) if address <= start < address + size]

    def free(self, address: int, size: int, is_exiting: bool) -> None:
        # Until then, a quarantine keeps every range that a stream may be using.
        if is_exiting and self._mappings_in(address, size):
            self._backend.insist("cuCtxSynchronize")  # unmapping need not wait for kernels
        self.discard(address, size)
        self._backend.insist("cuMemAddressFree", address, size + self.page_size)


class AddressRange:
    def __init__(self, memory: GpuMemory, address: int, size: int) -> None:
        self._memory, self.address, self.size = memory, address, size
        self._pid = os.getpid()

    @driver.destructor
    def __del__(
        self,
        getpid: Callable[[], int] = os.getpid,
        is_finalizing: Callable[[], bool] = sys.is_finalizing,
    ) -> None:
        if self._pid == getpid():
            self._memory.free(self.address, self.size, is_finalizing())


def watch_all(backends: Iterable[CudaBackend]) -> Callable[[], bool]:
    tests = [backend.watch_streams() for backend in backends]
    return lambda: all(has_ended() for has_ended in tests)


def _clarified(error: driver.DriverError) -> Exception:
    return OutOfMemoryError(str(error)) if error.code == driver.OUT_OF_MEMORY else error
