"""What the system says of a network interface, and of the RDMA adapters."""

import contextlib
import fcntl
import ipaddress
import os
import socket
import struct
from pathlib import Path

_SIOCGIFADDR = 0x8915
_USUAL_GB_PER_S = 1.25


def check(interface: str) -> None:
    if interface not in (names := all_names()):
        raise ValueError(f"there is no network interface {interface!r}; choose one of {names}")


def all_names() -> list[str]:
    return [name for _, name in socket.if_nameindex()]


def addresses_of(interface: str) -> list[str]:
    """Returns its first IPv4 address, and then those of IPv6 that other links can reach."""
    found = []
    with contextlib.suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        reply = fcntl.ioctl(handle, _SIOCGIFADDR, struct.pack("40s", interface.encode()))
        found.append(socket.inet_ntoa(reply[20:24]))
    with contextlib.suppress(OSError):
        for digits, *_, name in map(str.split, Path("/proc/net/if_inet6").read_text().splitlines()):
            address = ipaddress.IPv6Address(int(digits, 16))
            if name == interface and not address.is_link_local:
                found.append(str(address))
    return found


def gb_per_s_of(interface: str) -> float:
    """Returns the rate that an interface is labelled with. Many virtual ones name none."""
    with contextlib.suppress(OSError, ValueError):
        if (megabits := int(Path("/sys/class/net", interface, "speed").read_text())) > 0:
            return megabits / 8000
    return _USUAL_GB_PER_S


def rdma_ports(root: Path = Path("/")) -> dict[str, Path]:
    """Returns the folder of each RDMA port, by the name that UCX has for it."""
    folders = sorted(root.glob("sys/class/infiniband/*/ports/*"))
    return {f"{each.parent.parent.name}:{each.name}": each for each in folders}


def chosen_rdma_ports(interface: str) -> list[str]:
    """Returns the ports that `UCX_NET_DEVICES` names, or else the one behind the interface."""
    if (setting := os.environ.get("UCX_NET_DEVICES")) is None:
        folder = Path("/sys/class/net", interface)
        adapters = folder.glob("device/infiniband/*")
        return [f"{each.name}:{int((folder / 'dev_port').read_text()) + 1}" for each in adapters]
    listed = setting.removeprefix("^").split(",")
    if setting == "all" or setting.startswith("^"):
        return [port for port in rdma_ports() if not {port, port.split(":")[0]} & set(listed)]
    return [each for each in listed if each and each not in all_names()]
