"""A peer's memory, as devices that the scheduler can copy to and from.

Each chunk passes through a staging slot. NIXL cannot stop one that a cut link holds up. It lands
once the link is mended: in a slot that is kept for it, and never in the user's array.
"""

from __future__ import annotations

import itertools
import os
import threading
import weakref
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from peerlane import _native
from peerlane._arguments import MIB
from peerlane._arrays.buffer import P2PBuffer, view_of
from peerlane._devices.device import Device, DeviceCapabilities
from peerlane._devices.host import host_device
from peerlane._errors import DeviceError, TransferError
from peerlane._native import NetworkQueue, Staging, Stream, View
from peerlane._network.agent import DisconnectedError, Region

if TYPE_CHECKING:
    from peerlane._network.client import ClientSession, RemoteRef

SLOT_SIZE = 4 * MIB
_WINDOW = 3  # chunks on the network; also the most that can be in quarantine
_SLOTS = _WINDOW + 2

# Transfers are ordered by address, so each region gets some that no local memory can have.
_REGION_BITS, _FIRST_WINDOW, _WINDOWS = 44, 1 << 18, 1 << 18
_BYTE = np.dtype(np.uint8)


@dataclass(eq=False)
class _Lent:
    remote_ref: RemoteRef
    region: Region
    is_known: bool = False  # to NIXL


_lent: weakref.WeakValueDictionary[int, _Lent] = weakref.WeakValueDictionary()
_windows = itertools.cycle(range(_FIRST_WINDOW, _FIRST_WINDOW + _WINDOWS))


@dataclass
class _NetworkRequest:
    number: int
    request: int
    lent: list[_Lent]
    is_abandoned: bool = False


class RemoteMemory:
    """The back end of a peer's devices. `view`, `staging` and `download` are for any thread."""

    pinned_memory = None
    slot_size = SLOT_SIZE

    def __init__(self, peer: ClientSession) -> None:
        self._peer, self._node = peer, peer.node
        self.network_queue, agent = NetworkQueue(peer.node.event_fd), peer.node.agent
        self.transport, self.gb_per_s = agent.transport, agent.gb_per_s
        self._lock = threading.Lock()
        self._devices: dict[str, Device] = {}
        self._stagings: dict[tuple[bool, bool], Staging] = {}
        self._network_requests: list[_NetworkRequest] = []
        self._next: tuple[int, bool, bytes] | None = None  # taken, to start its clock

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
                pool = self._node.staging_pool
                memory = view_of(pool.allocate(_SLOTS * SLOT_SIZE, pinned=pinned, pooled=False))
                self._node.register_staging(self._peer, memory)
                # Routes outlive a lost peer, and must not keep its memory.
                self._stagings[inward, pinned] = Staging(memory.owned_by(None), SLOT_SIZE)
            return self._stagings[inward, pinned]

    def download(self, view: View) -> NDArray[Any]:
        buffers = self._node.context.buffers
        return buffers.create(P2PBuffer(view), host_device(0), asynchronous=False).numpy()

    def view(self, remote_ref: RemoteRef, region: Region, device: str) -> View:
        if not (0 < region.address < 1 << 63 and 0 < region.size < 1 << _REGION_BITS):
            raise TransferError(f"{self._peer.address.name} has described impossible memory")
        with self._lock:
            window = next(each for each in _windows if each not in _lent)
            _lent[window] = lent = _Lent(remote_ref, region)
            if device not in self._devices:
                self._devices[device] = self._device(device)
        layout = _BYTE, window << _REGION_BITS, [region.size], [1]
        return _native.make_view(lent, self._devices[device], *layout, True, -1)

    def _device(self, own_id: str) -> Device:
        offers = DeviceCapabilities(
            memory_bytes=0, host_accessible=False, shareable=False, remote=True
        )
        id = f"{own_id}@{self._peer.name}"
        return Device(id, f"{own_id} on another host", "remote", offers, self)

    # On the network's thread

    @property
    def is_busy(self) -> bool:
        return self._next is not None or any(
            not each.is_abandoned for each in self._network_requests
        )

    @property
    def has_chunks_out(self) -> bool:
        return bool(self._network_requests)

    def advance(self) -> bool:
        """Whether anything has begun or ended."""
        ended = [each for each in list(self._network_requests) if self._has_ended(each)]
        started = False
        while True:
            if self._next is None:
                self._peer.expect()
                self._next = self.network_queue.take()
            if self._next is not None and self._peer.close_reason:
                self.give_up()
            if self._next is None or len(self._network_requests) >= _WINDOW:
                return bool(ended) or started
            self._start(*self._next)
            started = True

    def give_up(self) -> None:
        """Fails every transfer that is waiting for the network."""
        for network_request in self._network_requests:
            if not network_request.is_abandoned:
                network_request.is_abandoned = True
                self.network_queue.end(network_request.number, False, True)
        while waiting := self._next or self.network_queue.take():
            self._next = None
            self.network_queue.end(waiting[0], False, False)

    def close(self) -> None:
        """Chunks that are under way stay in quarantine until `advance` sees their end."""
        self.network_queue.close()
        for job in self.pending():
            job.lose()
        self.give_up()

    def pending(self) -> list[_native.Job]:
        devices = list(self._devices.values())
        return [job for device in devices for job in _native.pending(device=device.id)]

    def _start(self, number: int, writes: bool, packed: bytes) -> None:
        local, places, sizes = np.frombuffer(packed, np.int64).reshape(-1, 3).T
        windows, which = np.unique(places >> _REGION_BITS, return_inverse=True)
        lent = [_lent[window] for window in windows.tolist()]
        starts, _, tags = np.array([each.region[:3] for each in lent])[which].T
        remote = np.stack([starts + places % (1 << _REGION_BITS), sizes, tags], axis=1)
        tag = self._node.staging_tag(int(local[0]))
        here = np.stack([local, sizes, np.full_like(sizes, tag)], axis=1)
        agent, name = self._node.agent, self._peer.address.agent
        try:
            for each in lent:
                if not each.is_known:
                    agent.learn(each.region.metadata)
                    each.is_known = True
            request = agent.start(name, writes, here, remote, lent[0].region.on_gpu)
        except DisconnectedError as error:
            self._node.disconnect(name, error)
            return
        self._next = None
        self._network_requests.append(_NetworkRequest(number, request, lent))

    def _has_ended(self, network_request: _NetworkRequest) -> bool:
        try:
            if not self._node.agent.has_ended(network_request.request):
                return False
        except DisconnectedError as error:
            self._end(network_request, arrived=False)
            if not self._peer.close_reason:
                self._node.disconnect(self._peer.address.agent, error)
            return True
        self._peer.note_life()
        self._end(network_request, arrived=True)
        return True

    def _end(self, network_request: _NetworkRequest, *, arrived: bool) -> None:
        self._network_requests.remove(network_request)
        if network_request.is_abandoned:
            self.network_queue.release(network_request.number)
        else:
            self.network_queue.end(network_request.number, arrived, False)
