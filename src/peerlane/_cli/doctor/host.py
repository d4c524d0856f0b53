"""Checks that need no GPU: versions, settings, limits and shared memory."""

import os
import platform
import re
import resource
import shutil
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

import numpy as np

import peerlane
from peerlane._arguments import GIB, MIB, setting
from peerlane._cli.doctor.check import Check, Status
from peerlane._devices import system
from peerlane._queues.factory import P2PMessageQueueFactory

_EXTRAS = {
    "cuda": ["cuda-bindings", "nvidia-ml-py"],
    "cluster": ["nixl"],
    "metrics": ["prometheus-client"],
}
_LIBRARIES = "numpy", "torch", "jax", "cupy", "cupy-cuda12x", "cupy-cuda13x"
_MINIMUMS = {
    "PEERLANE_KERNELS": 0,
    "PEERLANE_THREADS": 1,
    "PEERLANE_PROBE_TIMEOUT": 1,
    "PEERLANE_PINNED_LIMIT": 0,
}
# People paste the output in public, so it shows no variable that is not listed here.
_SETTINGS = (
    *_MINIMUMS,
    "PEERLANE_P2P",
    "CUDA_VISIBLE_DEVICES",
    "CUDA_DEVICE_ORDER",
    "UCX_NET_DEVICES",
    "UCX_TLS",
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
)
_UUID = re.compile(r"(GPU|MIG)-[^,\s]+")
_USUAL_DESCRIPTORS = 1024


def versions(root: Path) -> Iterator[Check]:
    yield Check(
        "system",
        Status.OK,
        f"Peerlane {peerlane.__version__}, Python {platform.python_version()}, "
        f"Linux {platform.release()} on {platform.machine()}, "
        f"{system.processors(root)} of {os.cpu_count()} processors",
    )
    yield Check("libraries", Status.OK, ", ".join(filter(None, map(_installed, _LIBRARIES))))
    extras = (
        f"{extra}: " + ", ".join(_installed(name) or f"no {name}" for name in packages)
        for extra, packages in _EXTRAS.items()
    )
    yield Check("extras", Status.OK, f"these are optional. {'; '.join(extras)}")


def settings() -> Check:
    detail = " ".join(f"{name}={os.environ[name]}" for name in _SETTINGS if name in os.environ)
    for name, minimum in _MINIMUMS.items():
        try:
            setting(name, minimum)
        except ValueError as error:
            return Check("settings", Status.FAILED, str(error), f"correct or unset {name}")
    return Check("settings", Status.OK, _UUID.sub("<uuid>", detail) or "none")


def memory(root: Path) -> Iterator[Check]:
    free, bound = system.memory_headroom(root)
    detail = f"{_size(free)} of {_size(system.memory_limit(root))} can be used, by {bound}"
    if free < GIB:
        fix = "free some memory, or raise the container's limit (docker run --memory)"
        yield Check("memory", Status.WARNING, detail, fix)
    else:
        yield Check("memory", Status.OK, detail)
    if (shm := root / "dev/shm").is_dir():
        size = shutil.disk_usage(shm).total
        detail = f"{_size(size)}; Peerlane does not use it, but PyTorch's DataLoader and NCCL do"
        if 0 < size < GIB:  # 0 is no limit
            yield Check("/dev/shm", Status.WARNING, detail, "enlarge it: docker run --shm-size=8g")
        else:
            yield Check("/dev/shm", Status.OK, detail)


def limits() -> Iterator[Check]:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    detail = f"{soft} may be open" + f", which can be raised to {hard}" * (hard != soft)
    if soft < _USUAL_DESCRIPTORS:
        fix = "queues and shared buffers need descriptors, so raise the limit with ulimit -n"
        yield Check("descriptors", Status.WARNING, detail, fix)
    else:
        yield Check("descriptors", Status.OK, detail)
    space, files, locked = (
        resource.getrlimit(limit)[0]
        for limit in (resource.RLIMIT_AS, resource.RLIMIT_FSIZE, resource.RLIMIT_MEMLOCK)
    )
    detail = f"address space {_size(space)}, file size {_size(files)}, locked {_size(locked)}"
    if {space, files} != {resource.RLIM_INFINITY}:
        fix = (
            "pools and queues reserve far more than they use, so set ulimit -v and -f to unlimited"
        )
        yield Check("memory limits", Status.WARNING, detail, fix)
    else:
        yield Check("memory limits", Status.OK, detail)


def queues() -> Iterator[Check]:
    """Sandboxes forbid some of the system calls that sharing needs."""
    sent = np.frombuffer(os.urandom(MIB), np.uint8)
    with P2PMessageQueueFactory() as factory:
        queue = factory.create_queue("cpu:0", "cpu:1")
        queue.put_nowait(sent)
        if np.array_equal(queue.get_nowait(), sent):
            yield Check("queues", Status.OK, "an array passed through shared memory intact")
        else:
            yield Check("queues", Status.FAILED, "an array arrived damaged", "test the memory")


def _installed(package: str) -> str | None:
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return None


def _size(nbytes: int) -> str:
    if nbytes == resource.RLIM_INFINITY:
        return "unlimited"
    return f"{nbytes / GIB:.1f} GiB" if nbytes >= GIB else f"{nbytes / MIB:.4g} MiB"
