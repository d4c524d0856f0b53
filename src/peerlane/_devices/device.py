"""What a device is, and what each kind of device has to provide."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol, cast

from peerlane._native import Gpu, NetworkQueue, Staging, Stream, View


@dataclass(frozen=True, kw_only=True)
class DeviceCapabilities:
    """What a device offers. A pool takes its limit and its alignment from here."""

    memory_bytes: int
    alignment: int = 256
    copy_engines: int = 1
    numa_node: int | None = None
    host_accessible: bool = True
    shareable: bool = True
    remote: bool = False
    """Whether it is on another host."""


class Arena(Protocol):
    """Address space on a device, which lasts as long as this object."""

    address: int
    size: int


class Memory(Protocol):
    """Where a pool gets its memory. A lack of it raises `OSError` or `OutOfMemoryError`."""

    page_size: int
    """The unit of `commit` and `discard`."""
    large_page_size: int
    """The unit in which they are cheapest. Arenas are aligned to it."""
    divisible: bool
    """Whether a part of what one `commit` gave can be discarded."""
    discardable: bool
    """Whether `discard` frees the memory. If not, that goes back only with its whole arena."""
    joinable: bool
    """Whether a buffer may span what two of them gave."""
    inherited: bool
    """Whether a forked child can use it."""

    def reserve(self, size: int) -> Arena:
        """Address space with no memory behind it."""

    def commit(self, address: int, size: int) -> None:
        """Puts memory behind part of an arena. Discard it also if this fails."""

    def discard(self, address: int, size: int) -> None:
        """Gives that memory back to the system."""

    def headroom(self) -> tuple[int, str]:
        """The bytes that may still be committed, and what sets that bound."""

    def watch_streams(self) -> Callable[[], bool]:
        """A test of whether the work so far has ended, on every stream that can reach it."""

    def export(self, arena: Arena, address: int, size: int, fds: list[int]) -> Any:
        """Adds new descriptors of a block to `fds`, and returns what `adopt` needs besides."""

    def adopt(self, extent: Any, fds: list[int]) -> tuple[Arena, int]:
        """Maps what another process has exported, and gives the block's address too."""


class Backend(Protocol):
    @property
    def memory(self) -> Memory: ...

    @property
    def pinned_memory(self) -> Memory | None:
        """The memory for `pinned=True`, or None where that makes no difference."""

    @property
    def dlpack_device(self) -> tuple[int, int]: ...

    def open(self) -> Gpu | None:
        """What the core needs to have the device copy. `None` where processors do that."""

    def current_streams(self) -> list[Stream]:
        """Where the frameworks in this thread would now put their work for the device."""


class RemoteBackend(Backend, Protocol):
    """The back end of the devices of one process on another host."""

    network_queue: NetworkQueue
    slot_size: int
    transport: str
    gb_per_s: float
    """As the interface is labelled."""

    def staging(self, *, inward: bool, pinned: bool) -> Staging:
        """Slots that the network can reach."""

    def download(self, view: View) -> Any:
        """A NumPy array with its contents."""


@dataclass(frozen=True, eq=False, slots=True)
class Device:
    """A place for buffers. Get one from `peerlane.device`. Equal by id, and to its id."""

    id: str
    name: str
    kind: str
    capabilities: DeviceCapabilities
    backend: Backend = field(repr=False)
    uuid: str | None = None
    """A GPU's name in every process, as `nvidia-smi -L` prints it."""

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Device):
            return self.id == other.id
        return self.id == other if isinstance(other, str) else NotImplemented

    def __hash__(self) -> int:
        return hash(self.id)

    def __str__(self) -> str:
        return self.id

    def __repr__(self) -> str:
        return f"Device({self.id!r})"


def remote_among(*devices: Device) -> RemoteBackend | None:
    """The back end of the first of them that is on another host."""
    for each in devices:
        if each.capabilities.remote:
            return cast(RemoteBackend, each.backend)
    return None
