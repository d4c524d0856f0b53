"""What Peerlane raises, besides `ValueError`, `TypeError` and `IndexError` for wrong arguments."""

import contextlib
import errno
import os
import queue
import threading
import types
from collections.abc import Iterator
from concurrent.futures import CancelledError

_REMEDIES = {
    errno.EMFILE: "close queues and buffers, or raise the limit (ulimit -n)",
    errno.ENFILE: "close queues and buffers, or raise the machine's limit (fs.file-max)",
    errno.ENOMEM: "free memory, or raise the limit on it (ulimit -v, vm.max_map_count)",
}


class PeerlaneError(Exception):
    """This is the base class of Peerlane's errors.

    Wrong arguments raise the built-in `TypeError`, `ValueError` and `IndexError` instead.
    """


class OutOfMemoryError(PeerlaneError, MemoryError):
    """A request exceeds a pool's limit, the free memory, the disk or a limit of the system.

    The message names the limit. The call can be repeated once there is room.
    """


class SystemLimitError(OSError, OutOfMemoryError):
    """The system has refused a descriptor or a mapping. Callers know it by either base."""

    def __str__(self) -> str:
        return f"{self.strerror}; {_REMEDIES[self.errno or 0]}"


class TransferError(PeerlaneError):
    """A transfer did not deliver all of its bytes, or a stream or a message is damaged."""


class TransferCancelledError(TransferError, CancelledError):
    """A transfer was cancelled. This is also a `concurrent.futures.CancelledError`."""


class ConflictError(PeerlaneError):
    """Two replicas of the same bytes have been written, each without seeing the other's write."""


class ClosedError(PeerlaneError, ValueError):
    """A buffer, a queue or another object was used after its `close`."""


class DeviceError(PeerlaneError):
    """A device cannot do what was asked of it."""


class UnknownDeviceError(DeviceError, ValueError):
    """A device id names no device that this process can use."""


class TopologyError(PeerlaneError, ValueError):
    """A topology report cannot be read, or this machine's topology cannot be detected."""


class PeerLostError(PeerlaneError):
    """A process at the other end has been killed, or does not answer."""


class TransferLostError(TransferError, PeerLostError):
    """A transfer's other host has ended, or does not answer."""


class StaleHandleError(PeerlaneError, ValueError):
    """A handle, a pickle or a name refers to nothing, or comes from an incompatible release."""


class NotUpError(StaleHandleError, TimeoutError):
    """A publisher, or a rank of it, has not appeared in time. Callers know it by either base."""


class VersionGoneError(PeerlaneError, ValueError):
    """The version that a pull asked for has been replaced by a later one."""


class ShutDown(PeerlaneError, getattr(queue, "ShutDown", Exception)):  # type: ignore[misc]  # noqa: N818
    """A queue has been shut down, or a publisher has been closed.

    From Python 3.13 on, this is also a `queue.ShutDown`.
    """


def os_error(number: int) -> OSError:
    return (SystemLimitError if number in _REMEDIES else OSError)(number, os.strerror(number))


@contextlib.contextmanager
def naming_limits() -> Iterator[None]:
    """Gives the remedy for a limit that a system call has met."""
    try:
        yield
    except OSError as error:
        if error.errno is None or error.errno not in _REMEDIES:
            raise
        raise os_error(error.errno) from None


def refuse_green_threads() -> None:
    """Raises if threads have been made greenlets: one that slept in native code would stop all."""
    if not isinstance(threading.get_ident, types.BuiltinFunctionType):
        raise DeviceError(
            "Peerlane needs real threads, and gevent or eventlet has replaced them; "
            "patch with thread=False, or use Peerlane in a process of its own"
        )


@contextlib.contextmanager
def starting_threads() -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:
        raise DeviceError(
            f"cannot start a thread ({error}); raise the limit on processes (ulimit -u)"
        ) from error
