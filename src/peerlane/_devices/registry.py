"""Finds devices by id."""

import functools
import re
from collections.abc import Iterable
from typing import Protocol, TypeAlias

from peerlane._devices import system
from peerlane._devices.device import Device
from peerlane._devices.host import host_device
from peerlane._errors import UnknownDeviceError


class _TorchDevice(Protocol):
    @property
    def type(self) -> str: ...


DeviceLike: TypeAlias = Device | str | _TorchDevice


def devices() -> list[Device]:
    """The devices of this machine: one host device for each NUMA node, and at least two."""
    return [host_device(index) for index in range(max(2, len(system.numa_nodes())))]


def select(ids: Iterable[DeviceLike] | None) -> list[Device]:
    """The devices for a list of ids, or else all."""
    if ids is None:
        return devices()
    if isinstance(ids, str) or not isinstance(ids, Iterable):
        raise TypeError(f"devices must be a list, such as ['cpu:0', 'cpu:1'], not {ids!r}")
    chosen = [device(id) for id in ids]
    if not chosen or len(set(chosen)) < len(chosen):
        raise ValueError(f"devices must name at least one device, and each once, not {chosen}")
    return chosen


def device(id: DeviceLike) -> Device:
    """The device for an id such as `"cpu:1"`, or for a `torch.device`."""
    if isinstance(id, Device):
        return id
    if not isinstance(id, str) and type(id).__module__ != "torch":
        raise TypeError(
            f"a device is a Device, an id such as 'cpu:0' or a torch.device, not {id!r}"
        )
    return _by_id(str(id))


@functools.cache
def _by_id(id: str) -> Device:
    if match := re.fullmatch(r"cpu(?::([0-9]+))?", id):
        return host_device(int(match[1] or 0))
    if re.fullmatch(r"cuda(:[0-9]+)?|GPU-.+", id):
        raise UnknownDeviceError(
            f"cannot use {id!r}: this version of Peerlane has no CUDA back end; "
            "use a host device such as 'cpu:0'"
        )
    raise UnknownDeviceError(f"unknown device {id!r}: the ids are 'cpu:0', 'cpu:1' and so on")
