"""A peer's memory, as devices that the scheduler can copy to and from.

Each chunk of a user's array passes through a staging slot. Nothing can stop one that a cut link
holds up. It lands when the link is back: in a slot that is kept for it, and never in that array.
"""

from __future__ import annotations

import itertools
import os
import threading
import weakref
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from peerlane import _native
from peerlane._arguments import MIB
from peerlane._arrays.buffer import P2PBuffer, view_of
from peerlane._devices.device import Device, DeviceCapabilities
from peerlane._devices.host import host_device
from peerlane._errors import DeviceError, TransferError
from peerlane._native import WINDOW_BITS, NetworkQueue, Staging, Stream, View
from peerlane._network.agent import Region, Registration

if TYPE_CHECKING:
    from peerlane._network.client import ClientSession, RemoteRef

SLOT_SIZE = MIB
_SLOTS = 12  # the transport has up to 8 chunks on the network

_FIRST_WINDOW, _WINDOWS = 1 << 18, 1 << 18  # their addresses are beyond any process's
_BYTE = np.dtype(np.uint8)


class _Window:
    """The owner of a view of a remote region."""

    def __init__(self, remote_ref: RemoteRef, region: Region) -> None:
        self._remote_ref, self._agent = remote_ref, remote_ref.peer.node.agent
        self.number = next(each for each in _numbers if _windows.setdefault(each, self) is self)
        self._agent.core.open_window(self.number, *region)

    def __del__(self) -> None:
        if self._agent.is_open_here():
            self._agent.core.close_window(self.number)


_windows: weakref.WeakValueDictionary[int, _Window] = weakref.WeakValueDictionary()
_numbers = itertools.cycle(range(_FIRST_WINDOW, _FIRST_WINDOW + _WINDOWS))


class RemoteMemory:
    """The back end of a peer's devices. Any thread may use it."""

    pinned_memory = None
    slot_size = SLOT_SIZE

    def __init__(self, peer: ClientSession) -> None:
        self._name, self._node, agent = peer.name, peer.node, peer.node.agent
        self.network_queue = NetworkQueue(agent.wake_fd)
        self.transport, self.gb_per_s = agent.transport, agent.gb_per_s
        self._lock = threading.Lock()
        self._devices: dict[str, Device] = {}
        self._stagings: dict[tuple[bool, bool], Staging] = {}
        self._registered: list[tuple[Registration, View]] = []
        self._is_closed = False

    # As a back end

    @property
    def memory(self) -> NoReturn:
        raise DeviceError("memory on another host is allocated there, and opened with its handle")

    @property
    def dlpack_device(self) -> NoReturn:
        raise BufferError("a buffer on another host cannot be exported; copy it with create()")

    def open(self) -> None:
        return None

    def current_streams(self) -> list[Stream]:
        return []

    def staging(self, *, inward: bool, pinned: bool) -> Staging:
        if self._node.process != os.getpid():
            raise DeviceError(
                "a remote buffer is of no use in a forked child; open its handle anew"
            )
        with self._lock:
            if (inward, pinned) not in self._stagings:
                # Routes outlive a lost peer, and must not keep its memory.
                memory = self._new_staging_memory(pinned).owned_by(None)
                self._stagings[inward, pinned] = Staging(memory, SLOT_SIZE)
            return self._stagings[inward, pinned]

    def download(self, view: View) -> NDArray[Any]:
        buffers = self._node.context.buffers
        return buffers.create(P2PBuffer(view), host_device(0), asynchronous=False).numpy()

    def view(self, remote_ref: RemoteRef, region: Region, device: str) -> View:
        if not (0 < region.address < 1 << 63 and 0 < region.size < 1 << WINDOW_BITS):
            raise TransferError(f"{self._name} has described impossible memory")
        with self._lock:
            if device not in self._devices:
                self._devices[device] = self._device(device)
        window = _Window(remote_ref, region)
        layout = _BYTE, window.number << WINDOW_BITS, [region.size], [1]
        return _native.make_view(window, self._devices[device], *layout, True, -1)

    def close(self) -> None:
        """Fails its transfers, and all later ones."""
        self.network_queue.close()
        self._is_closed = True
        for job in self._pending():
            job.lose()

    def let_go(self) -> bool:
        """Frees the staging memory after `close`. Returns False while transfers still use it."""
        if self._pending():
            return False
        self._node.agent.core.detach(self.network_queue)
        with self._lock:
            self._registered.clear()
        return True

    def _new_staging_memory(self, pinned: bool) -> View:
        if self._is_closed:  # a transfer fails before it would use any
            return view_of(np.empty(0, np.uint8))
        pool = self._node.staging_pool
        memory = view_of(pool.allocate(_SLOTS * SLOT_SIZE, pinned=pinned, pooled=False))
        self._registered.append((Registration(self._node.agent, memory, is_staging=True), memory))
        return memory

    def _device(self, own_id: str) -> Device:
        offers = DeviceCapabilities(
            memory_bytes=0, host_accessible=False, shareable=False, remote=True
        )
        return Device(f"{own_id}@{self._name}", f"{own_id} on another host", "remote", offers, self)

    def _pending(self) -> list[_native.Job]:
        devices = list(self._devices.values())
        return [job for device in devices for job in _native.pending(device=device.id)]
