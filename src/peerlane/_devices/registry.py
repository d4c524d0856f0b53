"""Finds devices by id."""

import copyreg
import functools
import logging
import re
from collections.abc import Iterable
from typing import Protocol, TypeAlias

from peerlane._devices import system
from peerlane._devices.cuda import gpus
from peerlane._devices.device import Device
from peerlane._devices.host import host_device
from peerlane._errors import DeviceError, UnknownDeviceError

_DLPACK_HOST = 1, 3  # ordinary and pinned memory
_DLPACK_CUDA = 2, 13  # ordinary and managed memory


class _TorchDevice(Protocol):
    @property
    def type(self) -> str: ...


DeviceLike: TypeAlias = Device | str | _TorchDevice


def devices() -> list[Device]:
    """Returns the GPUs, followed by the host devices, without touching a GPU.

    There is one host device for each NUMA node, and at least two. If the CUDA driver does not work,
    a warning is logged and the GPUs are left out.
    """
    return _working_gpus() + _hosts()


def select(ids: Iterable[DeviceLike] | None) -> list[Device]:
    """The devices for a list of ids, or else every GPU, or else the host devices."""
    if ids is None:
        return _working_gpus() or _hosts()
    if isinstance(ids, str) or not isinstance(ids, Iterable):
        raise TypeError(f"devices must be a list, such as ['cpu:0', 'cpu:1'], not {ids!r}")
    chosen = [device(id) for id in ids]
    if not chosen or len(set(chosen)) < len(chosen):
        raise ValueError(f"devices must name at least one device, and each once, not {chosen}")
    return chosen


def device(id: DeviceLike) -> Device:
    """Returns the device that an id names.

    Host devices are logical: every `cpu:N` exists, and they take the NUMA nodes in turn. `"cpu"`
    means `cpu:0`.

    Args:
        id: An id such as `"cpu:1"`, `"cuda:0"` or `"GPU-<uuid>"`, a `torch.device`, or a `Device`.

    Raises:
        UnknownDeviceError: This process can use no such device.
    """
    if isinstance(id, Device):
        return id
    if not isinstance(id, str) and type(id).__module__ != "torch":
        raise TypeError(
            f"a device is a Device, an id such as 'cpu:0' or a torch.device, not {id!r}"
        )
    name = str(id)
    if host := _host_by_id(name):
        return host
    if re.fullmatch(r"cuda(:[0-9]+)?|(GPU|MIG)-.+", name):
        return gpus.by_id(name)
    if is_remote(name):
        raise UnknownDeviceError(f"{name} is on another host; pass a remote buffer's .device")
    raise UnknownDeviceError(f"unknown device {name!r}: ids are like 'cpu:0' and 'cuda:0'")


def is_remote(id: str) -> bool:
    """Tells whether an id names a host and a process, as "cpu:0@192.0.2.1/4711" does."""
    return "@" in id


def from_dlpack(device_type: int, index: int) -> Device:
    if device_type in _DLPACK_HOST:
        return host_device(0)
    if device_type in _DLPACK_CUDA:
        return gpus.by_id(f"cuda:{index}")
    raise TypeError(
        f"the array is on DLPack device type {int(device_type)}; "
        "only arrays on the host and on CUDA devices can be moved"
    )


def holding(address: int) -> Device:
    """The device of an array with `__cuda_array_interface__`."""
    return gpus.holding(address)


@functools.lru_cache(maxsize=1024)
def _host_by_id(id: str) -> Device | None:
    match = re.fullmatch(r"cpu(?::([0-9]+))?", id)
    return host_device(int(match[1] or 0)) if match else None


def _hosts() -> list[Device]:
    return [host_device(index) for index in range(max(2, len(system.numa_nodes())))]


def _working_gpus() -> list[Device]:
    try:
        return list(gpus.visible())
    except DeviceError as error:
        logging.getLogger("peerlane.devices").warning("using no GPU, because %s", str(error))
        return []


copyreg.pickle(Device, lambda each: (device, (each.uuid or each.id,)))
