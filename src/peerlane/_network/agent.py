"""NIXL's agent, set up for one interface. Nothing else here knows NIXL."""

import contextlib
import fcntl
import importlib
import itertools
import os
import socket
import struct
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from peerlane._errors import DeviceError
from peerlane._native import View
from peerlane._transfer.bundles import Numbers

_SIOCGIFADDR = 0x8915
_USUAL_GB_PER_S = 1.25
_IDLE_MICROSECONDS = 1_000_000  # at 0, NIXL's thread spins
_UCX_SETTINGS = {
    "TLS": "^sm",  # processes of one host share memory by themselves
    "RCACHE_ENABLE": "n",  # it would not notice that a queue has given pages back
    "TCP_CONN_NB": "y",  # or connecting over a cut link blocks for minutes, with the GIL
    # Over TCP, reads travel as messages, by default of 8 KiB.
    "TCP_TX_SEG_SIZE": "256K",
    "TCP_RX_SEG_SIZE": "1M",
}
_QUIET = {"NIXL_LOG_LEVEL": "FATAL", "UCX_LOG_LEVEL": "fatal"}  # errors are raised instead


class DisconnectedError(Exception):
    """The connection to an agent has ended, or could not be made."""


class Region(NamedTuple):
    """Registered memory, as another host has to know it."""

    address: int
    size: int
    tag: int
    on_gpu: bool
    metadata: bytes


class Agent:
    """One thread at a time may use it, though any may `register`."""

    def __init__(self, interface: str, name: str) -> None:
        self.ip, adapter = ip_of(interface), _rdma_adapter(interface)
        self.transport, self.gb_per_s = "RDMA" if adapter else "TCP", _rate_of(interface)
        settings = {key: os.environ.get(f"UCX_{key}", v) for key, v in _UCX_SETTINGS.items()}
        settings = {key: value for key, value in settings.items() if "," not in value}
        quiet = {key: os.environ.get(key, value) for key, value in _QUIET.items()}
        # NIXL lets a variable overrule a setting, and this one decides where UCX listens.
        with _environment(quiet | {"UCX_NET_DEVICES": adapter or interface}):
            self._nixl = nixl = _bindings()
            self._errors = tuple(kind for key, kind in vars(nixl).items() if key.endswith("Error"))
            config = nixl.nixlAgentConfig()
            config.useProgThread, config.pthrDelay = True, _IDLE_MICROSECONDS
            config.syncMode = nixl.NIXL_THREAD_SYNC_RW
            try:
                self._agent: Any = nixl.nixlAgent(name, config)
                listed = ",".join(map("=".join, settings.items()))
                self._agent.createBackend("UCX", {"engine_config": listed})
            except self._errors as error:
                raise DeviceError(
                    f"UCX cannot use {interface!r} ({error}); the interface must be up, and "
                    "UCX_LOG_LEVEL=info says more"
                ) from None
        self.metadata: bytes = self._agent.getLocalPartialMD(nixl.nixlRegDList(nixl.DRAM_SEG), True)
        self._tags, self._requests = itertools.count(1), set[int]()

    @property
    def is_open(self) -> bool:
        return self._agent is not None

    def close(self) -> None:
        """Closes the agent. Once this returns, the network touches no memory."""
        for request in list(self._requests):
            self._release(request)
        self._agent = None

    def register(self, view: View) -> Region:
        # A host's tag is ours to choose. A new one keeps a peer from mistaking it for an old one.
        on_gpu = not view.device.capabilities.host_accessible
        tag = view.device.backend.dlpack_device[1] if on_gpu else next(self._tags)
        region = Region(view.address, view.nbytes or 1, tag, on_gpu, b"")
        try:
            self._agent.registerMem(listed := self._listed(region))
        except self._errors as error:
            raise DeviceError(
                f"UCX cannot register memory on {view.device} ({error}); see ulimit -l, or keep "
                "what is shared on the host"
            ) from None
        return region._replace(metadata=self._agent.getLocalPartialMD(listed, True))

    def deregister(self, region: Region) -> None:
        if self._agent is not None:
            self._agent.deregisterMem(self._listed(region))

    def learn(self, metadata: bytes) -> None:
        """Connects to an agent, or takes in one of its regions."""
        with self._connected():
            self._agent.loadRemoteMD(metadata)

    def forget(self, peer: str) -> None:
        with contextlib.suppress(*self._errors):
            self._agent.invalidateRemoteMD(peer)

    def send(self, peer: str, message: bytes) -> None:
        with self._connected():
            self._agent.genNotif(peer, message)

    def receive(self) -> dict[str, list[bytes]]:
        return self._agent.getNotifs({})  # type: ignore[no-any-return]

    def start(self, peer: str, writes: bool, local: Numbers, remote: Numbers, on_gpu: bool) -> int:
        """Each row is an address, a size and a tag."""
        nixl = self._nixl
        here = nixl.nixlXferDList(nixl.DRAM_SEG, local.view(np.uint64))
        there = nixl.nixlXferDList(self._kind(on_gpu), remote.view(np.uint64))
        with self._connected():
            operation = nixl.NIXL_WRITE if writes else nixl.NIXL_READ
            request: int = self._agent.createXferReq(operation, here, there, peer)
        self._requests.add(request)
        with self._releasing(request):
            self._agent.postXferReq(request)
        return request

    def has_ended(self, request: int) -> bool:
        """Tells whether a request has ended. After a yes or an error, it is released."""
        with self._releasing(request):
            if self._agent.getXferStatus(request) == self._nixl.NIXL_IN_PROG:
                return False
        self._release(request)
        return True

    def _release(self, request: int) -> None:
        """Releases a request, which does not stop its bytes."""
        self._requests.discard(request)
        with contextlib.suppress(*self._errors):
            self._agent.releaseXferReq(request)

    def _kind(self, on_gpu: bool) -> Any:
        return self._nixl.VRAM_SEG if on_gpu else self._nixl.DRAM_SEG

    def _listed(self, region: Region) -> Any:
        return self._nixl.nixlRegDList(self._kind(region.on_gpu), [(*region[:3], "")])

    @contextlib.contextmanager
    def _connected(self) -> Iterator[None]:
        try:
            yield
        except self._errors as error:
            raise DisconnectedError(str(error)) from None

    @contextlib.contextmanager
    def _releasing(self, request: int) -> Iterator[None]:
        try:
            with self._connected():
                yield
        except DisconnectedError:
            self._release(request)
            raise


def _bindings() -> ModuleType:
    """Imports NIXL's bindings, since its Python wrapper cannot set the thread's pause."""
    for package in ("nixl_cu12", "nixl_cu13"):
        with contextlib.suppress(ModuleNotFoundError):
            return importlib.import_module(f"{package}._bindings")
    raise DeviceError('Fabric(network=) needs NIXL: pip install "peerlane[cluster]"')


def ip_of(interface: str) -> str:
    names = [name for _, name in socket.if_nameindex()]
    if interface not in names:
        raise ValueError(f"there is no network interface {interface!r}; choose one of {names}")
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        try:
            reply = fcntl.ioctl(handle, _SIOCGIFADDR, struct.pack("40s", interface.encode()))
        except OSError:  # it may have another kind of address
            return socket.gethostname()
    return socket.inet_ntoa(reply[20:24])


def _rate_of(interface: str) -> float:
    """Returns an interface's GB/s. Many virtual ones name none."""
    with contextlib.suppress(OSError, ValueError):
        if (megabits := int(Path("/sys/class/net", interface, "speed").read_text())) > 0:
            return megabits / 8000
    return _USUAL_GB_PER_S


def _rdma_adapter(interface: str) -> str | None:
    """Returns UCX's name for the RDMA port behind an interface, if there is one."""
    folder = Path("/sys/class/net", interface)
    if set(os.environ.get("UCX_TLS", "all").split(",")) <= {"tcp", "cuda_copy", "self", "sm"}:
        return None
    with contextlib.suppress(OSError, ValueError):
        for adapter in (folder / "device" / "infiniband").iterdir():
            return f"{adapter.name}:{int((folder / 'dev_port').read_text()) + 1}"
    return None


@contextlib.contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    """Sets variables meanwhile, for libraries that read them once, as they load."""
    former = {key: os.environ[key] for key in variables if key in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for key in variables.keys() - former.keys():
            del os.environ[key]
        os.environ.update(former)
