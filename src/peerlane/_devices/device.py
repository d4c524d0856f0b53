"""What a device is, and what each kind of device has to provide."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol, cast

from peerlane._native import Gpu, NetworkQueue, Staging, Stream, View


@dataclass(frozen=True, kw_only=True)
class DeviceCapabilities:
    """These are the properties of a device. A pool takes its limit and alignment from them."""

    memory_bytes: int
    """The device has this much memory. On the host, the cgroup's limit applies too."""
    alignment: int = 256
    """Buffers start at a multiple of this many bytes."""
    copy_engines: int = 1
    """The device has this many copy engines, or on the host this many copying threads."""
    numa_node: int | None = None
    """The device is on this NUMA node, or None if that is unknown."""
    host_accessible: bool = True
    """This is true if the CPU can read and write the device's memory directly."""
    shareable: bool = True
    """This is true if other processes can map the device's memory."""
    remote: bool = False
    """This is true if the device is on another host."""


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
    """A device is a place for buffers: a GPU, or host memory.

    Get one from `peerlane.device` or `peerlane.devices`. Every argument that takes a device also
    takes its id or a `torch.device`. A device compares equal to its id.
    """

    id: str
    """The id names the device in this process, as `"cpu:0"` or `"cuda:1"` does."""
    name: str
    """This is a description for people, such as the model of a GPU."""
    kind: str
    """The kind is `"cpu"`, `"cuda"`, or `"remote"` for a device on another host."""
    capabilities: DeviceCapabilities
    """These are the device's memory size, NUMA node and other properties."""
    backend: Backend = field(repr=False)
    """Peerlane drives the device through this object, which is not meant for other code."""
    uuid: str | None = None
    """This names a GPU in every process, as `nvidia-smi -L` prints it. Others have None."""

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
