"""Streams of other code, and the fences that order a transfer behind them."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

from peerlane._devices.cuda import driver, frameworks, gpus
from peerlane._devices.cuda.backend import LEGACY_STREAM as LEGACY_STREAM
from peerlane._devices.cuda.backend import PER_THREAD_STREAM
from peerlane._devices.device import Device
from peerlane._devices.polling import poll
from peerlane._native import Fence, Stream

_HANDLE_NAMES = "cuda_stream", "native_handle", "ptr"  # PyTorch has two
_LOWEST_POINTER = 1 << 16


def resolve(stream: Any, devices: Iterable[Device]) -> list[Stream]:
    """A user's stream. A default stream that names no GPU means that of each GPU in `devices`."""
    handle = handle_of(stream)
    if not driver.is_initialized():
        raise ValueError(f"stream={stream!r} needs a CUDA device; on host devices leave it out")
    if handle > PER_THREAD_STREAM:
        devices = [gpus.owning_stream(handle)]
    elif hasattr(stream, "device_index"):
        devices = [gpus.by_id(f"cuda:{stream.device_index}")]
    opened = [gpu for device in dict.fromkeys(devices) if (gpu := device.backend.open())]
    if not opened:
        raise ValueError(
            f"stream={stream!r} is the default stream of no CUDA device, since both ends are on "
            "the host; pass a stream object, or leave it out"
        )
    return [gpu.stream(handle) for gpu in opened]


def on(gpu: Device, handle: int) -> Stream:
    """A stream that is known to be this GPU's."""
    return gpus.backend_of(gpu).open().stream(handle or LEGACY_STREAM)


def current_of_pytorch(gpu: Device) -> list[Stream]:
    """PyTorch's current stream, if it has one whose handle stays valid for good."""
    handle = frameworks.permanent_stream(gpus.backend_of(gpu).facts.index)
    return [] if handle is None else [on(gpu, handle)]


def note_export(gpu: Device, stream: Stream) -> bool:
    """Remembers a consumer's stream. Returns False for one that may be destroyed at any time."""
    backend = gpus.backend_of(gpu)
    if stream.handle not in backend.export_streams:
        if stream.handle != frameworks.permanent_stream(backend.facts.index):
            return False
        backend.export_streams.add(stream.handle)
    return True


def of_exports(gpu: Device) -> list[Stream]:
    """The streams that `note_export` has remembered, but for those that only capture work now."""
    known = [on(gpu, handle) for handle in gpus.backend_of(gpu).export_streams.copy()]
    return [stream for stream in known if not stream.is_capturing()]


def handle_of(stream: Any) -> int:
    if hasattr(stream, "__cuda_stream__"):
        stream = stream.__cuda_stream__()[1]
    elif hasattr(stream, "getPtr"):  # cuda-bindings
        stream = int(stream)
    name = next((name for name in _HANDLE_NAMES if hasattr(stream, name)), None)
    try:
        handle = operator.index(getattr(stream, name) if name else stream)
    except TypeError:
        raise TypeError(
            f"a stream is a CUDA stream of PyTorch, CuPy or cuda.core, or a handle, not {stream!r}"
        ) from None
    # The driver follows any other number as a pointer.
    if not (0 <= handle <= PER_THREAD_STREAM or _LOWEST_POINTER <= handle < 1 << 63):
        raise ValueError(f"{handle} is no handle of a CUDA stream")
    return handle or LEGACY_STREAM


def mark(streams: Sequence[Stream]) -> list[Fence]:
    """Fences behind the work that is on these streams."""
    if len(streams) == 1:
        return [fence] if (fence := streams[0].mark()) else []
    distinct = {stream.identity: stream for stream in streams}
    return [fence for stream in distinct.values() if (fence := stream.mark())]


def mark_all(gpu: Device) -> list[Fence]:
    """A fence behind all of a GPU's work. Before CUDA 12.5 there is none, and this waits."""
    backend = gpus.backend_of(gpu)
    backend.refuse_during_capture()
    if fence := backend.open().mark_all_streams():
        return [fence]
    poll(backend.watch_streams())
    return []


def wait(fences: Iterable[Fence]) -> None:
    for fence in fences:
        poll(fence.has_passed)
