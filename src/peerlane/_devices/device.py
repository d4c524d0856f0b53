"""What a device is, and what each kind of device has to provide."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Protocol


@dataclass(frozen=True, kw_only=True)
class DeviceCapabilities:
    """What a device offers. A pool takes its limit and its alignment from here."""

    memory_bytes: int
    alignment: int = 256
    copy_engines: int = 1
    numa_node: int | None = None
    host_accessible: bool = True
    shareable: bool = True


class Arena(Protocol):
    """Address space on a device, which lasts as long as this object."""

    address: int
    size: int


@dataclass(frozen=True)
class Probe:
    """What happened to a pattern that was sent over a link."""

    intact: bool
    gb_per_s: float
    link: str


class Backend(Protocol):
    page_size: int
    """The unit of `commit` and `discard`."""
    large_page_size: int
    """The unit in which they are cheapest. Arenas are aligned to it."""

    def reserve(self, size: int) -> Arena:
        """Address space with no memory behind it. Raises `OSError`."""

    def commit(self, address: int, size: int) -> None:
        """Puts memory behind part of an arena. Raises `OSError`."""

    def discard(self, address: int, size: int) -> None:
        """Gives that memory back to the system."""

    def headroom(self) -> tuple[int, str]:
        """The bytes that may still be committed, and what sets that bound."""

    def probe(self, target: Device) -> Probe:
        """Sends a fresh pattern to `target` and compares what arrives."""


@dataclass(frozen=True, eq=False, slots=True)
class Device:
    """A place for buffers. Get one from `peerlane.device`. Equal by id, and to its id."""

    id: str
    name: str
    kind: str
    capabilities: DeviceCapabilities
    backend: Backend = field(repr=False)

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

    def __reduce__(self) -> tuple[object, tuple[str]]:
        from peerlane._devices.registry import device

        return device, (self.id,)
