"""Loads the driver through `cuda-bindings`, and turns its status codes into exceptions."""

import ctypes
import functools
import importlib
import sys
import threading
from collections.abc import Callable
from typing import Any

from peerlane import _native
from peerlane._errors import DeviceError
from peerlane._runtime import process

OUT_OF_MEMORY = 2
NOT_INITIALIZED = 3
NO_DEVICE = 100
PEER_ALREADY_ENABLED = 704
TOO_MANY_PEERS = 711
CAPTURING = 900

_OLDEST_VERSION = 12000
_SHUTTING_DOWN = 4
_STICKY = (214, 226, 700, 702, 710, *range(714, 720), 721, 810)
_REMEDIES = {
    OUT_OF_MEMORY: "free some of the GPU's memory, as torch.cuda.empty_cache() does",
    NOT_INITIALIZED: "CUDA does not work in a process that was forked after its parent had used "
    "it, so start the process with 'spawn', or fork earlier",
    **dict.fromkeys(
        _STICKY,
        "this or earlier GPU work has ruined the context; find that fault (compute-sanitizer, "
        "dmesg), and restart the process",
    ),
    34: "this libcuda.so.1 is the toolkit's stub, so take its folder out of LD_LIBRARY_PATH",
    46: "the GPU admits one process at a time, so call detector.matrix() before using any GPU",
    712: "part of it is pinned already, so pin the whole array once",
    802: "start nvidia-fabricmanager, of the driver's version",
    **dict.fromkeys(
        (803, 804),
        "libcuda.so.1 does not fit the kernel's driver; reboot after an update, and in a container "
        "take any cuda/compat folder off the library path",
    ),
    **dict.fromkeys(
        (CAPTURING, 906), "a transfer cannot be part of a CUDA graph; end the capture first"
    ),
}


# For the books of mapped and of pinned memory. Destructors take it, so two locks could deadlock.
lock = threading.RLock()


def _renew_lock() -> None:
    """Replaces the lock where its holder will never run again: after a fork, and at shutdown."""
    global lock
    lock = threading.RLock()


process.on(process.InChild.MODULES, _renew_lock)


class DriverError(DeviceError):
    def __init__(self, code: int, call: str = "a call of the CUDA driver") -> None:
        self.code = code
        super().__init__(f"{call} failed with {describe(code)}")

    @property
    def is_final(self) -> bool:
        """Whether nothing will run in the context any more."""
        return self.code in (*_STICKY, NOT_INITIALIZED, _SHUTTING_DOWN)

    def __reduce__(self) -> tuple[object, ...]:
        return DeviceError, self.args


@functools.cache
def missing() -> str | None:
    """What keeps this installation from using GPUs, with its remedy."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return (
            "there is no NVIDIA driver (libcuda.so.1); install one, or give the container its "
            'GPUs, and pip install "peerlane[cuda]"'
        )
    try:
        status, newest = api().cuDriverGetVersion()
    except ImportError as error:
        return f'the CUDA extra is missing ({error}); pip install "peerlane[cuda]"'
    except RuntimeError as error:
        return f"cuda-bindings cannot load the driver ({error}); update both"
    if status:
        return f"the driver fails with {describe(status)}"
    if newest < _OLDEST_VERSION:
        return f"the driver is for CUDA {newest // 1000}; install version 525 or later"
    _native.load_driver(functools.partial(_find, newest), DriverError)
    return None


@functools.cache
def api() -> Any:
    return importlib.import_module("cuda.bindings.driver")


@functools.cache
def version() -> int:
    """The newest CUDA that the driver supports, such as 12080."""
    return int(call("cuDriverGetVersion"))


def call(name: str, *arguments: object) -> Any:
    """The results of a function of the driver: none, one or a tuple."""
    status, *results = getattr(api(), name)(*arguments)
    if status:
        raise DriverError(int(status), name)
    return results[0] if len(results) == 1 else tuple(results)


def insist(name: str, *arguments: object) -> int:
    """The status of a call that cannot be left out. An error that repeats is there to stay."""
    function = getattr(api(), name)
    status = function(*arguments)[0]
    return int(function(*arguments)[0] if status else status)


def destructor(release: Callable[[Any], None]) -> Callable[[Any], None]:
    """Wraps a destructor that calls the driver, which may run after Python has emptied modules."""

    def run(self: object, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        try:
            if is_finalizing():
                _renew_lock()
            release(self)
        except (AttributeError, TypeError):
            if not is_finalizing():
                raise

    return run


def is_initialized() -> bool:
    """Whether any library has initialized CUDA in this very process."""
    return missing() is None and not insist("cuDeviceGetCount")


def describe(code: int) -> str:
    try:
        name = api().CUresult(code).name
    except ValueError:  # newer than the bindings
        name = "error"
    return f"{name} ({int(code)}): {_REMEDIES.get(code, 'check nvidia-smi and dmesg')}"


def _find(driver_version: int, name: str, version: int) -> int:
    if version > driver_version:
        return 0
    legacy_default_stream = 1
    return int(call("cuGetProcAddress", name.encode(), version, legacy_default_stream)[0] or 0)
