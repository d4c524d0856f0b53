"""Host memory that GPUs can copy to and from without staging."""

import contextlib
import logging
import os
import weakref
from collections.abc import Callable
from typing import Any

from peerlane._arguments import setting, size_text
from peerlane._devices import system
from peerlane._devices.cuda import driver, gpus
from peerlane._devices.cuda.backend import CudaBackend
from peerlane._devices.cuda.memory import watch_all
from peerlane._devices.device import Arena, Memory
from peerlane._devices.mapping import MADV_DOFORK, advise
from peerlane._devices.quarantine import Quarantine
from peerlane._errors import DeviceError
from peerlane._native import View
from peerlane._runtime import process

_HOST_MEMORY = 1
_PORTABLE, _MAPPED, _READ_ONLY = 1, 2, 8

_waiting: "weakref.WeakSet[Registration]" = weakref.WeakSet()
_of_arrays: "weakref.WeakValueDictionary[int, Registration]" = weakref.WeakValueDictionary()
_of_pools: dict[int, "Registration"] = {}


class Registration:
    """Keeps a range pinned for as long as it lives. If that fails, the range is merely slower.

    Pinning needs a context. So as not to make one on some GPU, it waits until one is in use.
    """

    def __init__(self, address: int, size: int, array: View | None = None) -> None:
        self.address, self.size = address, size
        self.array = array  # its memory has to outlive the registration
        self._backend: CudaBackend | None = None
        self._pid = os.getpid()
        _waiting.add(self)
        _catch_up()

    def register(self, backend: CudaBackend) -> None:
        is_writable = self.array is None or self.array.writable
        flags = _PORTABLE | _MAPPED | (0 if is_writable else _READ_ONLY)
        try:
            backend.call("cuMemHostRegister", self.address, self.size, flags)
        except DeviceError as error:
            logging.getLogger("peerlane.devices").warning(
                "cannot pin %s, so GPUs copy it more slowly: %s", size_text(self.size), str(error)
            )
            return
        self._backend = backend
        if self.array is not None:
            _of_arrays[self.address] = self
        else:  # drivers have hidden pinned pages from children, and these are shared anyway
            with contextlib.suppress(OSError):
                advise(self.address, self.size, MADV_DOFORK)

    @property
    def is_made(self) -> bool:
        return self._backend is not None

    def covers(self, begin: int, end: int) -> bool:
        return self.address <= begin and end <= self.address + self.size

    def close(self, getpid: Callable[[], int] = os.getpid) -> None:
        backend, self._backend = self._backend, None
        if backend is not None and self._pid == getpid():
            backend.insist("cuMemHostUnregister", self.address)

    __del__ = driver.destructor(close)


class PinnedOwner:
    """The owner of a view that `pin` has made."""

    export_state = 0

    def __init__(self, registration: Registration, owner: object) -> None:
        self.registration, self._owner = registration, owner

    def __del__(self) -> None:
        if self.export_state and self.registration.is_made:
            _dropped.add(self.registration.size, [self.registration, self._owner].clear)


def pin(view: View) -> View:
    """The same host array, pinned for as long as the result lives."""
    if not view.nbytes or view.fd >= 0 or driver.missing():
        return view
    begin, end = view.hull
    _dropped.recall_in_background()
    with driver.lock:
        _catch_up()
        known = [each for each in (*_of_arrays.values(), *_waiting) if each.covers(begin, end)]
        if known:
            array = known[0].array
            if array is None or view.writable > array.writable:
                return view
        elif _in_one_registration(begin, end):
            return view
        registration = known[0] if known else Registration(begin, end - begin, view)
    return view.owned_by(PinnedOwner(registration, view.owner))


def is_pinned(view: View) -> bool:
    """Whether a host array is pinned, and will stay so for as long as `view` lives."""
    _catch_up()
    begin, end = view.hull
    if isinstance(view.owner, PinnedOwner):
        return view.owner.registration.is_made
    return _in_one_registration(begin, end) and not (
        _of_arrays and any(each.covers(begin, end) for each in list(_of_arrays.values()))
    )


def can_spare(nbytes: int) -> bool:
    """Tells whether so much may be pinned just for speed. Half of the cap is kept for pools."""
    room, cap = _room_and_cap()
    return room - nbytes >= cap // 2


def pin_arena(arena: Arena) -> Arena:
    """Pins all of a shared mapping for as long as the result lives. It counts against the cap."""
    pinned = _PinnedArena(arena)
    _of_pools[arena.address] = Registration(arena.address, arena.size)
    return pinned


def _room_and_cap() -> tuple[int, int]:
    cap = setting("PEERLANE_PINNED_LIMIT", 0)
    if cap is None:
        cap = system.memory_limit() // 2
    return max(0, cap - sum(each.size for each in list(_of_pools.values()))), cap


def _watch_streams() -> Callable[[], bool]:
    return watch_all(gpus.in_use())


_dropped = Quarantine(_watch_streams)


def _in_one_registration(begin: int, end: int) -> bool:
    first = gpus.locate(begin)
    return first[0] == _HOST_MEMORY and gpus.locate(max(begin, end - 1)) == first


def _catch_up() -> None:
    if _waiting:
        with driver.lock, contextlib.suppress(DeviceError):  # they go on waiting
            for backend in gpus.in_use()[:1]:
                for registration in list(_waiting):
                    if registration in _waiting:  # a destructor may have run meanwhile
                        _waiting.discard(registration)
                        registration.register(backend)


class PinnedMemory:
    """A host device's memory, pinned as it is committed."""

    divisible = False
    joinable = False  # the driver refuses a copy that spans two registrations
    inherited = True

    def __init__(self, plain: Memory) -> None:
        self._plain, self.discardable = plain, plain.discardable
        self.page_size, self.large_page_size = plain.page_size, plain.large_page_size

    def reserve(self, size: int) -> Arena:
        return _PinnedArena(self._plain.reserve(size))

    def commit(self, address: int, size: int) -> None:
        self._plain.commit(address, size)
        _of_pools[address] = Registration(address, size)

    def discard(self, address: int, size: int) -> None:
        _unpin([address])
        self._plain.discard(address, size)

    def headroom(self) -> tuple[int, str]:
        room, cap = _room_and_cap()
        bound = f"the cap of {size_text(cap)} on pinned memory (PEERLANE_PINNED_LIMIT)"
        return min(self._plain.headroom(), (room, bound))

    watch_streams = staticmethod(_watch_streams)

    def export(self, arena: Any, address: int, size: int, fds: list[int]) -> Any:
        return self._plain.export(arena.plain, address, size, fds)

    def adopt(self, extent: Any, fds: list[int]) -> tuple[Arena, int]:
        return self._plain.adopt(extent, fds)


class _PinnedArena:
    """Unpins what is left before its mapping goes."""

    def __init__(self, plain: Arena) -> None:
        self.plain, self.address, self.size = plain, plain.address, plain.size

    @driver.destructor
    def __del__(self) -> None:
        if _of_pools:
            _unpin([start for start in list(_of_pools) if 0 <= start - self.address < self.size])


def _unpin(addresses: list[int]) -> None:
    with driver.lock:
        for address in addresses:
            if registration := _of_pools.pop(address, None):
                _waiting.discard(registration)
                registration.close()


def _start_afresh() -> None:
    _of_pools.clear()
    _of_arrays.clear()


process.on(process.InChild.MODULES, _start_afresh)
