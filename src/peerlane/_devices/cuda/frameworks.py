"""What Peerlane asks of the frameworks with which it shares GPUs. It never imports one."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

# PyTorch has a pool of streams for each priority, and programs use 0 and -1.
_UNUSUAL_PRIORITY = -2


def imported(package: str, part: str) -> Any:
    """The package, if the program has imported it as far as this subpackage, and otherwise None.

    Another thread may be half-way through importing it.
    """
    module = sys.modules.get(package)
    return module if hasattr(module, part) else None


def pytorch() -> Any:
    """The module `torch`, if it has initialized CUDA in this process, and otherwise None."""
    torch = imported("torch", "cuda")
    return torch if torch is not None and torch.cuda.is_initialized() else None


def has_cuda_build_of_pytorch() -> bool:
    """Whether the program has imported one, which need not have used a GPU yet."""
    return getattr(sys.modules.get("torch.version"), "cuda", None) is not None


@functools.cache
def stream_getter(torch: Any) -> Callable[[int], int]:
    """A function from a GPU's index to the handle of PyTorch's current stream on it."""
    # The public way makes a Stream object, which takes as long as launching a small copy.
    quick: Callable[[int], int] | None = getattr(torch._C, "_cuda_getCurrentRawStream", None)  # noqa: SLF001
    return quick or (lambda index: torch.cuda.current_stream(index).cuda_stream)


def current_streams(index: int) -> list[int]:
    """The handles of the streams on which the frameworks would now put this thread's work."""
    handles = []
    if torch := pytorch():
        handles.append(stream_getter(torch)(index))
    if cupy := imported("cupy", "cuda"):
        handles.append(cupy.cuda.get_current_stream(index).ptr)
    return handles


def permanent_stream(index: int) -> int | None:
    """The handle of PyTorch's current stream, if it is one of its own, which it never destroys."""
    if not (torch := pytorch()):
        return None
    current = torch.cuda.current_stream(index)
    is_external = current.cuda_stream and current.stream_id == current.cuda_stream
    return None if is_external else int(current.cuda_stream)


@functools.cache
def side_stream(index: int) -> Any:
    """A PyTorch stream on which the program is unlikely to put any work."""
    return sys.modules["torch"].cuda.Stream(index, priority=_UNUSUAL_PRIORITY)


@contextlib.contextmanager
def on_side_stream(index: int) -> Iterator[None]:
    # Leaving `stream` alone would go back to the thread's GPU, and make a context on that.
    cuda = sys.modules["torch"].cuda
    with cuda.device(index), cuda.stream(side_stream(index)):
        yield


def empty_cache() -> None:
    """Has PyTorch give its unused GPU memory back to the driver."""
    if torch := pytorch():
        torch.cuda.empty_cache()


def enable_peer_access(first: int, second: int) -> None:
    """Has PyTorch open its memory on each of two GPUs to the other.

    The driver's peer access does not cover expandable segments, so it would stage their copies
    through the host. PyTorch opens them at its own first copy over a link.
    """
    if (torch := pytorch()) and (pair := frozenset((first, second))) not in _peers:
        with contextlib.suppress(torch.OutOfMemoryError), on_side_stream(first):
            here = torch.empty(1, device=first)
            with on_side_stream(second):
                here.copy_(here.to(second))
            _peers.add(pair)


_peers: set[frozenset[int]] = set()
