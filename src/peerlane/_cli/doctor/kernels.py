"""Tries the GPU kernels afresh, which also renews what other processes know of them."""

from peerlane._cli.doctor.check import Check, Status
from peerlane._devices import kernel_trials, links
from peerlane._devices.device import Device
from peerlane._devices.host import host_device

_COST = "small blocks and strided arrays take the driver's copy calls, which are slower"


def check(found: list[Device]) -> Check:
    """Comes after the links' probes, so that it knows which peers to try."""
    if kernel_trials.are_turned_off():
        return Check("kernels", Status.WARNING, f"turned off; {_COST}", "unset PEERLANE_KERNELS")
    pairs = [(gpu, end) for gpu in found for end in (gpu, host_device(0))] + links.sound_peers()
    for (a, b), (obstacle, is_fault) in kernel_trials.try_afresh(pairs).items():
        detail = f"between {a} and {b}, {obstacle}; {_COST}"
        if is_fault:
            return Check("kernels", Status.FAILED, detail, "update the driver, and report this")
        if obstacle:
            fix = "free the GPU, and unset CUDA_DISABLE_PTX_JIT if it is set"
            return Check("kernels", Status.UNKNOWN, detail, fix)
    return Check("kernels", Status.OK, f"they agree with the copy calls on {len(pairs)} links")
