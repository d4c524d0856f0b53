"""Loads the GPU kernels. `kernels.ptx` is compiled from `native/kernels/copies.cu`."""

import enum
import functools
import importlib.resources
import threading
from concurrent.futures import Future

from peerlane._devices.cuda import driver
from peerlane._devices.cuda.backend import CudaBackend
from peerlane._devices.polling import poll
from peerlane._errors import starting_threads
from peerlane._runtime import process


class KernelName(enum.StrEnum):
    RUNS = "copy_runs"
    """It copies a table of runs, which can describe any two layouts."""
    STRIDED = "copy_strided"
    """It computes the addresses of two strided arrays, and so needs no table."""


_loaded: dict[CudaBackend, dict[KernelName, int]] = {}
process.on(process.InChild.MODULES, _loaded.clear)


@functools.cache
def ptx() -> bytes:
    return importlib.resources.files(__package__).joinpath("kernels.ptx").read_bytes()


def function(backend: CudaBackend, name: KernelName) -> int:
    """Returns a kernel's handle on a GPU. Like the context, the module is never released."""
    if backend not in _loaded:
        # Loading may wait for running kernels, past any Ctrl-C.
        outcome: Future[None] = Future()
        loader = threading.Thread(target=_load, args=(backend, outcome), name="peerlane-load")
        loader.daemon = True
        with starting_threads():
            loader.start()
        poll(outcome.done)
        outcome.result()
    return _loaded[backend][name]


def multiprocessors(backend: CudaBackend) -> int:
    attribute = driver.api().CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT
    return int(driver.call("cuDeviceGetAttribute", attribute, backend.facts.index))


def _load(backend: CudaBackend, outcome: Future[None]) -> None:
    try:
        module = backend.call("cuModuleLoadData", ptx() + b"\0")
        _loaded[backend] = {
            name: int(backend.call("cuModuleGetFunction", module, name.encode()))
            for name in KernelName
        }
    except Exception as error:
        outcome.set_exception(error)
    else:
        outcome.set_result(None)
