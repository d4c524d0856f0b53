"""Checks what `Fabric(network=)` needs. They open no socket that listens."""

import ctypes
import os
import resource
from collections.abc import Iterator
from pathlib import Path

from peerlane._cli.doctor.check import Check, Status
from peerlane._devices.system import read_text
from peerlane._errors import DeviceError
from peerlane._network import interfaces
from peerlane._network.agent import find_library


def cluster(root: Path) -> Iterator[Check]:
    """Without NIXL there is nothing to check, and the list of extras says that it is missing."""
    try:
        library = find_library()
    except DeviceError:
        return
    yield _nixl(library)
    yield _interfaces()
    yield _rdma(root)


def _nixl(library: Path) -> Check:
    try:
        ctypes.CDLL(str(library))
    except OSError as error:
        fix = 'reinstall it: pip install --upgrade "peerlane[cluster]"'
        return Check("NIXL", Status.FAILED, f"it does not load: {error}", fix)
    return Check("NIXL", Status.OK, f"{library.parent.name.split('.')[1]} loads")


def _interfaces() -> Check:
    """People paste the output in public, so it shows no address."""
    usable = [name for name in interfaces.all_names() if interfaces.addresses_of(name)]
    if others := [name for name in usable if name != "lo"]:
        return Check("interfaces", Status.OK, f"network= can be {', '.join(others)}")
    fix = "for other hosts, give one an address, or run the container on the host's network"
    return Check("interfaces", Status.WARNING, "none but loopback has an address", fix)


def _rdma(root: Path) -> Check:
    if not (ports := interfaces.rdma_ports(root)):
        return Check("RDMA", Status.OK, "no adapter, so other hosts are reached over TCP")
    active = [name for name, folder in ports.items() if "ACTIVE" in read_text(folder / "state")]
    if not active:
        detail, fix = f"none of {', '.join(ports)} is active", "check the cables and the switch"
    elif not any(os.access(each, os.W_OK) for each in root.glob("dev/infiniband/uverbs*")):
        detail = "this process cannot open /dev/infiniband, so UCX uses TCP"
        fix = "pass it to the container: docker run --device=/dev/infiniband"
    elif resource.getrlimit(resource.RLIMIT_MEMLOCK)[0] != resource.RLIM_INFINITY:
        detail, fix = (
            "locked memory is limited",
            "RDMA locks what it moves; set ulimit -l unlimited",
        )
    else:
        return Check("RDMA", Status.OK, f"UCX_NET_DEVICES can choose from {', '.join(active)}")
    return Check("RDMA", Status.WARNING, detail, fix)
