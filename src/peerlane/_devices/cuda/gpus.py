"""The GPUs that this process can see, found without initializing CUDA in it."""

import functools
import os
from typing import cast

from peerlane._devices import system
from peerlane._devices.cuda import driver, facts, frameworks, probing
from peerlane._devices.cuda.backend import CudaBackend, any_open
from peerlane._devices.device import Device, DeviceCapabilities
from peerlane._errors import DeviceError, UnknownDeviceError

_DEVICE_MEMORY = 2
_HAS_GREEN_CONTEXTS = 12050

_found: dict[object, list[Device]] = {}  # by the settings that decide it, or None once it is final


def visible() -> list[Device]:
    """Raises `DeviceError` if a driver is there and does not work."""
    if None in _found:
        return _found[None]
    if driver.missing():
        return []
    if driver.is_initialized():
        return _found.setdefault(None, list(map(_device, facts.device_list())))
    settings = os.environ.get("CUDA_VISIBLE_DEVICES"), os.environ.get("CUDA_DEVICE_ORDER")
    if settings not in _found:
        _found[settings] = list(map(_device, probing.device_list()))
    return _found[settings]


def in_use() -> list[CudaBackend]:
    backends = map(backend_of, visible()) if driver.is_initialized() else ()
    return [backend for backend in backends if backend.is_in_use()]


def backend_of(gpu: Device) -> CudaBackend:
    return cast(CudaBackend, gpu.backend)


def by_id(id: str) -> Device:
    """Finds a GPU by `cuda:N`, by the start of a UUID, or as `cuda`: the current or the first."""
    if cause := driver.missing():
        raise UnknownDeviceError(f"cannot use {id!r}: {cause}")
    gpus = visible()
    if id.startswith("cuda"):
        index = int(id[len("cuda:") :] or _current_index())
        matches = gpus[index : index + 1]
    else:
        start = id[len("GPU-") :].lower()
        matches = [gpu for gpu in gpus if str(gpu.uuid).startswith(f"GPU-{start}")]
    if len(matches) == 1:
        return matches[0]
    listed = ", ".join(f"{gpu} ({gpu.uuid})" for gpu in gpus) or "no GPU"
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    raise UnknownDeviceError(
        f"{id!r} {'names several GPUs' if matches else 'is not there'}: the driver shows {listed}"
        + ("" if setting is None else f", with CUDA_VISIBLE_DEVICES={setting!r}")
    )


def locate(address: int) -> tuple[int, int, int]:
    """What the driver knows of an address: its kind of memory, its GPU, and its range's start."""
    gpu = any_open() or next((backend.open() for backend in in_use()), None)
    return gpu.locate(address) if gpu else (0, 0, 0)


def holding(address: int) -> Device:
    """The GPU whose memory this is."""
    if not address:  # an empty array's
        return by_id("cuda")
    by_id("cuda:0")  # says what is missing
    memory, index, _ = locate(address)
    if memory != _DEVICE_MEMORY:
        raise ValueError(f"the array's address, {address:#x}, is in no GPU's memory")
    return visible()[index]


def open_to_pytorch(gpu: Device) -> None:
    """Lets PyTorch reach Peerlane's memory on this GPU from the others that it uses.

    PyTorch expects that of every tensor, once it has enabled peer access.
    """
    backend = backend_of(gpu)
    if backend.facts.peers and frameworks.pytorch():
        for peer in map(backend_of, visible()):
            is_new = peer not in backend.memory.users and peer not in backend.memory.refused
            if is_new and peer.facts.reaches(backend.facts) and peer.is_in_use():
                try:
                    backend.memory.grant(peer)
                except driver.DriverError:  # such as a ninth peer, which PyTorch cannot have either
                    backend.memory.refused.add(peer)


def owning_stream(handle: int) -> Device:
    if driver.version() >= _HAS_GREEN_CONTEXTS:  # this form names a green one's primary context
        context = int(driver.call("cuStreamGetCtx_v2", handle)[0])
    else:
        context = int(driver.call("cuStreamGetCtx", handle))
    for backend in in_use():
        backend.open()
        if int(backend.context) == context:
            return visible()[backend.facts.index]
    raise DeviceError(
        f"stream {handle:#x} is not in a GPU's primary context; "
        "pass a stream of PyTorch, CuPy or the CUDA runtime"
    )


def _current_index() -> int:
    # PyTorch puts off switching to a GPU that has no context yet, so the driver may not know.
    if torch := frameworks.pytorch():
        return int(torch.cuda.current_device())
    if not driver.is_initialized() or not int(driver.call("cuCtxGetCurrent")):
        return 0
    return int(driver.call("cuCtxGetDevice"))


@functools.cache
def _device(gpu: facts.GpuFacts) -> Device:
    capabilities = DeviceCapabilities(
        memory_bytes=gpu.memory_bytes,
        copy_engines=gpu.copy_engines,
        numa_node=system.numa_node_of(gpu.bus_id),
        host_accessible=False,
        shareable=gpu.shareable,
    )
    return Device(f"cuda:{gpu.index}", gpu.name, "cuda", capabilities, CudaBackend(gpu), gpu.uuid)
