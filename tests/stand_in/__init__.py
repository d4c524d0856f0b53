"""Controls for the stand-in CUDA driver, in a process that `run` started.

Each process reads these variables when it loads the driver:

    STAND_IN_GPUS      how many GPUs there are, up to 16
    STAND_IN_P2P       what peer links do: ok, none (absent), zeros (lose the data) or hang
    STAND_IN_DRIVER    the driver's CUDA version, such as 12080; newer functions are absent
    STAND_IN_MEMORY    bytes for each GPU; 8 GiB if unset
    STAND_IN_NVLINKS   links from each GPU to a switch; if unset, PCIe with 8 peers at most
    STAND_IN_WIRING    dgx1: 8 GPUs in a hybrid cube mesh on PCIe 3, whatever GPUS and NVLINKS say;
                       only NVLink neighbours and the GPUs of one socket are peers
    STAND_IN_MIG       1: CUDA's first call for a UUID names one card for all GPUs, as under MIG
    STAND_IN_GRACE     1: NVLink-C2C leads to the host, PCIe has one lane, and NVML cannot tell
                       what is at the other end of an NVLink
    STAND_IN_FAIL      the number of the one call that fails
    STAND_IN_BAD_COPY  the number of the one copy over a peer link that delivers zeros
    STAND_IN_IGNORE    a function that reports success and does nothing
    STAND_IN_JIT       0: the driver refuses to compile PTX
    STAND_IN_KERNELS   a library from `build-kernels`, to run in place of the usual one
    STAND_IN_SEED      seeds the order and the delays of stream work

Processes share device memory by exporting and importing file descriptors. Each process counts
against STAND_IN_MEMORY what it has created or imported, for as long as any process or socket holds
that. Shared memory costs the process one descriptor meanwhile, and another while it is mapped.

What PyTorch does through the stand-in runtime is not in `calls`, `fail_call` or `live`.
"""

import ctypes
import functools
import os
from pathlib import Path

RUN = Path(__file__).resolve().with_name("run")

_BUILT = RUN.parents[2] / "build" / "stand_in"
_KINDS = ("allocations", "mappings", "address ranges", "host registrations", "streams", "events")


def active() -> bool:
    """Whether the stand-in is the driver that this process would load."""
    return str(_BUILT) in os.environ.get("LD_LIBRARY_PATH", "").split(":")


@functools.cache
def _library():
    if not active():
        raise RuntimeError(f"this process is not on the stand-in driver: start it with {RUN}")
    return ctypes.CDLL("libcuda.so.1")


def _control(name, *arguments, returns=ctypes.c_uint64):
    function = getattr(_library(), f"stand_in_{name}")
    function.restype = returns
    return function(*(ctypes.c_uint64(a) if isinstance(a, int) else a for a in arguments))


def calls(name: str | None = None) -> int:
    """Calls so far, of one function (named without any "_v2") or of all.

    Look-ups of functions, versions and error texts do not count, nor do queries that answer "not
    ready", whose number would depend on timing.
    """
    return _control("calls", name.encode() if name else None)


def fail_call(n: int) -> None:
    """Makes the nth counted call from now fail without effect. 0 calls that off."""
    _control("fail_call", n)


def failed_call() -> str | None:
    """The function that the last `fail_call` hit, if it has hit one."""
    name = _control("failed_call", returns=ctypes.c_char_p)
    return name.decode() if name else None


def live() -> dict[str, int]:
    """What would be reported as leaked if the process ended now, by kind."""
    return {kind: count for kind in _KINDS if (count := _control("live", kind.encode()))}


def contexts() -> list[int]:
    """The ordinals of the GPUs whose primary context is active."""
    bits = _control("context_bits")
    return [ordinal for ordinal in range(bits.bit_length()) if bits >> ordinal & 1]


def initialized() -> bool:
    """Whether `cuInit` has succeeded in this process."""
    return bool(_control("initialized"))


def set_p2p(mode: str) -> None:
    """Changes what peer links do to the calls that this process makes from now on."""
    _control("set_p2p", mode.encode())


def break_link(source: int, target: int) -> None:
    """Fails each later call that copies from one ordinal to the other with 999, not sticky."""
    _control("break_link", source, target)


def poison(ordinal: int, code: int = 700) -> None:
    """Gives a GPU's context a sticky error, and drops its queued work."""
    _control("poison", ordinal, code)


def pause() -> None:
    """Holds back all stream work until `resume`. A copy that has begun ends first."""
    _control("pause")


def resume() -> None:
    _control("resume")


def queued_bytes() -> int:
    """The bytes of the copies that are queued and not finished."""
    return _control("queued_bytes")


def pinned_bytes() -> int:
    """The bytes of host memory that are allocated by the driver or registered with it."""
    return _control("pinned_bytes")


def busy_waits() -> int:
    """How many of the events recorded so far have been polled in a loop that does not sleep."""
    return _control("busy_waits")


def launches() -> int:
    """The kernels and the copies queued so far. Each entry of a batch counts as a copy."""
    return calls("cuLaunchKernel") + _control("copy_entries")


def pageable_copies() -> int:
    """How many of the copies queued so far had a pageable end."""
    return _control("pageable_copies")


def urgent_copies() -> int:
    """How many of the copies and kernels so far were on a stream with a raised priority."""
    return _control("urgent_copies")


def green_context(ordinal: int) -> int:
    """The handle of a green context of that GPU, as `cuCtxFromGreenCtx` would give it."""
    return _control("green_context", ordinal)


def peer_copies() -> int:
    """How many of the copies queued so far went over a peer link, rather than through the host."""
    return _control("peer_copies")
