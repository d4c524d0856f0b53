"""`Agent`: the core's transport, set up for one interface, and the memory registered with it."""

import contextlib
import importlib.util
import os
import runpy
import sys
import time
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from peerlane import _native
from peerlane._errors import DeviceError
from peerlane._native import Transport, View
from peerlane._network import interfaces

_VARIANTS = "nixl_cu12", "nixl_cu13"
_UCX_SETTINGS = {  # the user's variables overrule them
    "TLS": "^sm",  # processes of one host share memory by themselves
    "RCACHE_ENABLE": "n",  # it would not notice that a queue has given pages back
    "TCP_CONN_NB": "y",  # or connecting over a cut link blocks for minutes
}
_QUIET = {"NIXL_LOG_LEVEL": "FATAL", "UCX_LOG_LEVEL": "fatal"}  # errors are raised instead


class Region(NamedTuple):
    """Registered memory, as another host has to know it."""

    key: int
    address: int
    size: int
    on_gpu: bool
    metadata: bytes


class Agent:
    """Any thread may use it."""

    def __init__(self, interface: str, name: str, timeout: float) -> None:
        interfaces.check(interface)
        self._process: int | None = os.getpid()
        self.gb_per_s = interfaces.gb_per_s_of(interface)
        self.wake_fd, self.news_fd = self._event_fd(), self._event_fd()
        self.core, self.metadata = self._open(name, [interface], timeout)
        self.transport = "TCP"
        if ports := interfaces.chosen_rdma_ports(interface):
            self.core.close()
            over_tcp = self.metadata
            self.core, self.metadata = self._open(name, [*ports, interface], timeout)
            # NIXL does not say what UCX could open, but an address lists each of its transports.
            self.transport = "RDMA" if len(self.metadata) > len(over_tcp) else "TCP"

    def is_open_here(self) -> bool:
        """Tells whether it is open, and was not inherited through a fork."""
        return self._process is not None and self._process == os.getpid()

    def close(self) -> None:
        """Closes the transport. Once this returns, the network touches no memory."""
        self._process = None
        self.core.close()

    def _event_fd(self) -> int:
        made = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        weakref.finalize(self, os.close, made).atexit = False
        return made

    def _open(self, name: str, devices: list[str], timeout: float) -> tuple[Transport, bytes]:
        settings = ",".join(map("=".join, _UCX_SETTINGS.items()))
        parameters = {"engine_config": settings, "ucx_ep_close_force": "true"}
        # The levels hold for the whole process, so they are left to any other user of NIXL.
        is_shared = any(each in sys.modules for each in (*_VARIANTS, "vllm"))
        quiet = {} if is_shared else {k: os.environ.get(k, level) for k, level in _QUIET.items()}
        library = str(find_library())
        with _environment(quiet | {"UCX_NET_DEVICES": ",".join(devices)}):
            try:
                return _native.open_transport(
                    library, name, parameters, timeout, self.wake_fd, self.news_fd
                )
            except RuntimeError as error:
                raise DeviceError(
                    f"UCX cannot use {devices[-1]!r} ({error}); the interface must be up, and "
                    "UCX_LOG_LEVEL=info says more"
                ) from None


class Registration:
    """Lets the network reach contiguous memory while this lives. It does not keep the memory."""

    is_in_doubt = False
    """Whether a write may still be on its way. `native/network/registration.hpp` says what then."""

    def __init__(self, agent: Agent, view: View, *, is_staging: bool = False) -> None:
        on_gpu = not view.device.capabilities.host_accessible
        try:
            self.region = Region(*agent.core.register_memory(view, on_gpu, is_staging))
        except RuntimeError as error:
            raise DeviceError(
                f"UCX cannot register memory on {view.device} ({error}); see ulimit -l, or keep "
                "what is shared on the host. If a firewall has ended this process's connection to "
                "its own address, which NIXL needs, close the fabric and open another"
            ) from None
        self._agent = agent

    @property
    def is_usable(self) -> bool:
        return not self.is_in_doubt and self._agent.core.is_registered(self.region.key)

    def __del__(self) -> None:
        if hasattr(self, "_agent") and self._agent.is_open_here():
            self._agent.core.deregister_memory(self.region.key, self.is_in_doubt)


class Silence:
    """Tells whether a peer's process has given no sign of life for `timeout` seconds.

    Those signs come from the core's thread, so a peer that is busy, or holds its GIL, gives them.
    """

    def __init__(self, agent: Agent, peer: str, timeout: float) -> None:
        self._core, self._peer, self._timeout = agent.core, peer, timeout
        self._heard = time.monotonic()

    @property
    def is_long(self) -> bool:
        listened, heard = self._core.last_heard(self._peer)
        self._heard = max(self._heard, heard)
        return listened - self._heard > self._timeout


def find_library() -> Path:
    """Returns NIXL's C library. Importing its package would reconfigure Python's logging.

    Its variants cannot share a process, so it takes the one that is loaded, or else the one that
    NIXL itself would choose for PyTorch.
    """
    loaded = [each for each in _VARIANTS if sys.modules.get(each)]
    for variant in *loaded, f"nixl_cu{_cuda_of_pytorch()}", *_VARIANTS:
        if folder := _folder_of(variant):
            return folder.with_name(f".{variant}.mesonpy.libs") / "libnixl_capi.so"
    raise DeviceError('Fabric(network=) needs NIXL: pip install "peerlane[cluster]"')


def _cuda_of_pytorch() -> str:
    """Returns the major version, without the seconds that importing PyTorch takes."""
    if (folder := _folder_of("torch")) is None:
        return ""
    return str(runpy.run_path(str(folder / "version.py"))["cuda"]).split(".")[0]


def _folder_of(package: str) -> Path | None:
    found = importlib.util.find_spec(package)
    return Path(found.origin).parent if found and found.origin else None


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
