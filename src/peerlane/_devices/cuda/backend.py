"""One GPU: its primary context, made on first use, and the streams that other code has on it."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

from peerlane import _native
from peerlane._devices.cuda import driver, facts, frameworks
from peerlane._devices.cuda.memory import GpuMemory
from peerlane._errors import DeviceError
from peerlane._native import Gpu, Stream
from peerlane._runtime import process

LEGACY_STREAM, PER_THREAD_STREAM = 1, 2
_DLPACK_CUDA = 2

_opened: "dict[CudaBackend, Gpu]" = {}
process.on(process.InChild.MODULES, _opened.clear)


def any_open() -> Gpu | None:
    """One of the GPUs that Peerlane has used in this process."""
    return next(iter(_opened.values()), None)


class CudaBackend:
    pinned_memory = None

    def __init__(self, gpu: facts.GpuFacts) -> None:
        self.facts = gpu
        self.memory = GpuMemory(self)
        self.dlpack_device = _DLPACK_CUDA, gpu.index
        self.context: Any = None
        self.export_streams: set[int] = set()
        """PyTorch's side streams to which any buffer has been exported."""

    def open(self) -> Gpu:
        if (gpu := _opened.get(self)) is None:
            # The context is never released: making one takes up to seconds, and its peer grants
            # and its pinned memory may be serving other libraries.
            self.context = self._retain_context()
            gpu = _native.open_gpu(int(self.context), self.facts.takes_batches)
            gpu = _opened.setdefault(self, gpu)
        return gpu

    def is_in_use(self) -> bool:
        """Whether any library in this process has a context on it."""
        if self in _opened:
            return True
        return driver.is_initialized() and bool(
            driver.call("cuDevicePrimaryCtxGetState", self.facts.index)[1]
        )

    def call(self, name: str, *arguments: object) -> Any:
        """Calls the driver in this GPU's context."""
        return self.open().run(driver.call, name, *arguments)

    def insist(self, name: str, *arguments: object) -> None:
        with contextlib.suppress(DeviceError):
            self.open().run(driver.insist, name, *arguments)

    def current_streams(self) -> list[Stream]:
        current = frameworks.current_streams(self.facts.index)
        handles = {LEGACY_STREAM, *(handle or LEGACY_STREAM for handle in current)}
        return list(map(self.open().stream, handles))

    def watch_streams(self) -> Callable[[], bool]:
        """A test of whether all work so far has ended. It invalidates other threads' captures."""
        self.refuse_during_capture()
        if fence := self.open().mark_all_streams():
            return fence.has_passed
        waiter = threading.Thread(target=self.insist, args=["cuCtxSynchronize"], daemon=True)
        waiter.start()  # before CUDA 12.5, there is no other way
        return lambda: not waiter.is_alive()

    def refuse_during_capture(self) -> None:
        """Raises if this thread is capturing a graph. The captures of others cannot be seen."""
        if any(stream.is_capturing() for stream in self.current_streams()):
            raise driver.DriverError(driver.CAPTURING)

    def reach(self, peer: "CudaBackend") -> None:
        """Lets this GPU read and write the peer's memory. It is never undone: others share it."""
        peer.open()
        try:
            self.call("cuCtxEnablePeerAccess", peer.context, 0)
        except driver.DriverError as error:
            if error.code != driver.PEER_ALREADY_ENABLED:
                raise
        peer.memory.grant(self)

    def _retain_context(self) -> Any:
        index = self.facts.index
        driver.call("cuInit", 0)
        if index >= driver.call("cuDeviceGetCount") or facts.uuid_of(index) != self.facts.uuid:
            raise DeviceError(
                f"cuda:{index} is no longer {self.facts.uuid}, as it was when it was looked up; "
                "set CUDA_VISIBLE_DEVICES before making a Fabric or naming a GPU"
            )
        return driver.call("cuDevicePrimaryCtxRetain", index)
