"""Loads the GPU kernels. `kernels.ptx` is compiled from `native/kernels/copies.cu`."""

import enum
import functools
import importlib.resources
import threading
import time
from concurrent.futures import Future
from typing import NamedTuple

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


class _Loading(NamedTuple):
    start: float
    handles: Future[dict[KernelName, int]]


_modules: dict[CudaBackend, _Loading] = {}
process.on(process.InChild.MODULES, _modules.clear)


@functools.cache
def ptx() -> bytes:
    return importlib.resources.files(__package__).joinpath("kernels.ptx").read_bytes()


def functions(backend: CudaBackend, seconds: float = 0) -> Future[dict[KernelName, int]]:
    """Returns the kernels' handles on a GPU, once they are loaded or that has taken `seconds`.

    The driver may load them only when the running kernels have ended, and one of those, such as a
    collective, may be waiting for the caller. So they load on a thread. Like the context, the
    module is never released.
    """
    if backend not in _modules:
        loading = _Loading(time.monotonic(), Future())
        loader = threading.Thread(target=_load, args=(backend, loading), name="peerlane-load")
        loader.daemon = True
        with starting_threads():
            loader.start()
        _modules[backend] = loading
    start, handles = _modules[backend]
    if poll(handles.done, start + seconds - time.monotonic()) and handles.exception():
        _modules.pop(backend, None)  # the cause may pass, as when memory is short
    return handles


def multiprocessors(backend: CudaBackend) -> int:
    attribute = driver.api().CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT
    return int(driver.call("cuDeviceGetAttribute", attribute, backend.facts.index))


def _load(backend: CudaBackend, loading: _Loading) -> None:
    try:
        module = backend.call("cuModuleLoadData", ptx() + b"\0")
        handles = {
            name: int(backend.call("cuModuleGetFunction", module, name.encode()))
            for name in KernelName
        }
    except Exception as error:
        loading.handles.set_exception(error)
    else:
        loading.handles.set_result(handles)
