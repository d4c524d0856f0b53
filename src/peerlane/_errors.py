"""What Peerlane raises, besides `ValueError`, `TypeError` and `IndexError` for wrong arguments."""

import queue
from concurrent.futures import CancelledError


class PeerlaneError(Exception):
    """The base of every error below."""


class OutOfMemoryError(PeerlaneError, MemoryError):
    """A request exceeds a pool's limit, the memory that is left or the disk."""


class TransferError(PeerlaneError):
    """A transfer did not deliver all of its bytes."""


class TransferCancelledError(TransferError, CancelledError):
    """A transfer was cancelled. Also a `concurrent.futures.CancelledError`."""


class ConflictError(PeerlaneError):
    """Two copies of the same bytes have been written, each without seeing the other."""


class ClosedError(PeerlaneError, ValueError):
    """A buffer or a component was used after `close()`."""


class DeviceError(PeerlaneError):
    """A device cannot do what was asked of it."""


class UnknownDeviceError(DeviceError, ValueError):
    """An id names no device that this process can use."""


class TopologyError(PeerlaneError, ValueError):
    """A print-out cannot be read, or a machine's wiring cannot be found out."""


class PeerLostError(PeerlaneError):
    """A process at the other end has been killed, or does not answer."""


class StaleHandleError(PeerlaneError, ValueError):
    """A handle or a pickle names what is no longer there, or comes from another layout version."""


class VersionGoneError(PeerlaneError, ValueError):
    """The version that a pull asked for has been replaced by a later one."""


class ShutDown(PeerlaneError, getattr(queue, "ShutDown", Exception)):  # type: ignore[misc]  # noqa: N818
    """A queue has been shut down, or a publisher closed. From Python 3.13, a `queue.ShutDown`."""
