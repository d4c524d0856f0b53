"""Which host a handle comes from, and how its process is reached from another one."""

import functools
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from peerlane._errors import DeviceError, StaleHandleError, naming_limits

if TYPE_CHECKING:
    from peerlane._sharing.blocks import OpenedBlock
    from peerlane._sharing.offers import Ticket


@dataclass(frozen=True)
class Address:
    """The address of a process whose network is on."""

    name: str
    """For people: its host's address, and its process."""
    agent: str
    metadata: bytes = field(repr=False)
    checksum: int = field(repr=False)
    secret: bytes = field(default=b"", repr=False)
    """The process reads no message that has not been signed with it."""

    def check(self) -> None:
        """NIXL is given only what it has made."""
        if not isinstance(self.metadata, bytes) or zlib.crc32(self.metadata) != self.checksum:
            raise StaleHandleError(f"the handle from {self.name} is damaged; ask for it again")


class Closable(Protocol):
    def close(self) -> None: ...


class Names(Protocol):
    """Where the processes of all hosts enter what has a name. Its calls block."""

    def enter(self, kind: str, name: str, value: object, is_live: Callable[[], bool]) -> Closable:
        """Keeps the name until the result is closed or dropped, or `is_live` says no."""

    def look_up(self, kind: str, name: str) -> Any: ...


class Network(Protocol):
    """What the layers below `_network` need of it."""

    address: Address

    @property
    def names(self) -> Names | None: ...

    def link_ranks(self, own: Any, place: Any, handle: Any) -> Any:
        """Returns a rank's `Link` to those on other hosts."""

    def remote_ref(self, address: Address) -> Any:
        """Returns a new remote reference on the process at `address`."""

    def open_block(self, ticket: "Ticket", place: str) -> "OpenedBlock": ...

    def open_group(self, handle: Any, info: Any) -> Any:
        """Returns a subscriber's view of the ranks that the handle of a publisher leads to."""

    @staticmethod
    def reopen_queue(kind: Any, ticket: "Ticket", spec: Any, reader: int | None) -> Any:
        """Unpickles a queue, on any host."""


network: Network | None = None
"""This process's, while some fabric has it on."""


def names() -> Names | None:
    return network.names if network else None


def this_host() -> str:
    """Processes can pass descriptors if they share a kernel and a network namespace."""
    try:
        return f"{_boot()}/{Path('/proc/self/ns/net').stat().st_ino}"
    except (FileNotFoundError, PermissionError):
        return ""


@functools.cache
def _boot() -> str:
    with naming_limits():
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def out_of_reach(subject: str) -> StaleHandleError:
    return StaleHandleError(
        f"{subject} is on another host, or in another network namespace, and its process had no "
        "network on when it made the handle; give both sides Fabric(network=...)"
    )


def network_to(address: Address | None, subject: str) -> Network:
    """Returns the network that reaches a handle from another host, or raises."""
    if address is None:
        raise out_of_reach(subject)
    if network is None:
        raise DeviceError(
            f"{subject} is on another host ({address.name}); open a Fabric(network=...) first, "
            "on a trusted network"
        )
    address.check()
    return network
