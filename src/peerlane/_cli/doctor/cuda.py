"""Checks of the driver, and of what it shows. None of them initializes CUDA in this process."""

import ctypes
import os
import queue
import threading
from pathlib import Path

from peerlane._arguments import GIB
from peerlane._cli.doctor.check import Check, Status, failure
from peerlane._devices import system
from peerlane._devices.cuda import driver, facts, gpus
from peerlane._devices.device import Device
from peerlane._errors import DeviceError

_NVML_SECONDS = 30
_INSTALL = (
    "install NVIDIA's driver, or give the container its GPUs (docker run --gpus all), "
    'and pip install "peerlane[cuda]"'
)


def find_gpus(on_the_bus: int, root: Path) -> tuple[Check, list[Device]]:
    """Having no GPU is no fault. Having a driver that does not work is."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        if on_the_bus:
            detail = f"no libcuda.so.1, though the PCI bus has NVIDIA GPUs ({on_the_bus})"
            return Check("driver", Status.WARNING, detail, _INSTALL), []
        return Check("driver", Status.OK, "no NVIDIA driver or GPU, so host devices are used"), []
    if cause := driver.missing():
        return failure("driver", cause, _INSTALL), []
    major, minor = divmod(driver.call("cuDriverGetVersion") // 10, 100)
    release = system.read_text(root / "sys/module/nvidia/version")
    detail = f"{release} for CUDA {major}.{minor}".strip()
    try:
        found = gpus.visible()
    except DeviceError as error:
        fix = (
            "see nvidia-smi and dmesg; reboot after a driver update, and on a machine with "
            "NVSwitches start the nvidia-fabricmanager of the driver's version"
        )
        return Check("driver", Status.FAILED, f"{detail}: {error}", fix), []
    detail += f", shows {len(found)} GPU{'s' * (len(found) != 1)}"
    if on_the_bus > len(found):
        detail += f" of the {on_the_bus} on the PCI bus"
    if found:
        return Check("driver", Status.OK, detail), found
    hidden = "CUDA_VISIBLE_DEVICES" in os.environ
    fix = "correct or unset CUDA_VISIBLE_DEVICES" if hidden else "see nvidia-smi and dmesg"
    return Check("driver", Status.WARNING, detail, fix), []


def describe(gpu: Device) -> Check:
    card = gpus.backend_of(gpu).facts
    detail = f"{card.name}, {card.memory_bytes / GIB:.1f} GiB, at {card.bus_id}"
    if card.shareable:
        return Check(gpu.id, Status.OK, detail)
    detail += "; it cannot share memory between processes, so its queues are staged"
    return Check(gpu.id, Status.WARNING, detail, "update the driver, or use native Linux")


def ask_nvml(found: list[Device]) -> tuple[Check, dict[Device, facts.Ports]]:
    """Asks NVML on a thread that can be left behind, since it waits for a GPU that is stuck."""
    cards = [gpus.backend_of(gpu).facts for gpu in found]
    answer: queue.SimpleQueue[list[facts.Ports] | None] = queue.SimpleQueue()
    threading.Thread(target=lambda: answer.put(facts.ports(cards)), daemon=True).start()
    try:
        ports = answer.get(timeout=_NVML_SECONDS)
    except queue.Empty:
        detail = f"no answer within {_NVML_SECONDS} s"
        return Check("NVML", Status.FAILED, detail, "see nvidia-smi and dmesg"), {}
    if ports is None:
        detail = "it does not answer, so plans know of no NVLinks and PCIe switches"
        fix = "pip install nvidia-ml-py, and check that nvidia-smi works here"
        return Check("NVML", Status.WARNING, detail, fix), {}
    counts = [len(port.nvlink_ends) for port in ports]
    detail = f"live NVLinks for each GPU: {' '.join(map(str, counts))}"
    check = Check("NVML", Status.OK, detail if any(counts) else "no NVLink is live")
    return check, dict(zip(found, ports, strict=True))
