"""The memory in which chunks rest between two hops."""

import logging
import os
from collections.abc import Iterable
from dataclasses import dataclass

from peerlane import _native
from peerlane._arguments import KIB, MIB, size_text
from peerlane._arrays.buffer import P2PBuffer, view_of
from peerlane._devices.device import Device, RemoteBackend, remote_among
from peerlane._devices.host import host_device, host_near
from peerlane._errors import OutOfMemoryError
from peerlane._memory.pools import Pools

HOST_CHUNK_SIZE = 512 * KIB
_GPU_SLOT_SIZE = 2 * MIB  # some 40 µs of PCIe 5, against a few for launching its copy
_SLOTS_ON_A_LINK = 4
MOST_RELAYS = 4  # in one route
_RELAY_BYTES = 64 * MIB // MOST_RELAYS


@dataclass(frozen=True)
class Rest:
    """A kind of staging. Each direction of each GPU has its own, so that none starves another."""

    name: str
    device: Device
    pinned: bool = False
    in_file: bool = False
    is_relay: bool = False
    far: RemoteBackend | None = None
    """The other host, whose slots these are."""

    @property
    def slot_size(self) -> int:
        if self.far:
            return self.far.slot_size
        on_host = self.device.capabilities.host_accessible
        return HOST_CHUNK_SIZE if on_host and not self.pinned else _GPU_SLOT_SIZE


def relay(device: Device, depth: int) -> Rest:
    """A chunk only ever waits for a slot at a greater depth, so no routes can lock each other."""
    return Rest(f"relay {depth}", device, is_relay=True)


def has_gpu(ends: Iterable[Device]) -> bool:
    return not all(end.capabilities.host_accessible or end.capabilities.remote for end in ends)


def rests_between(source: Device, target: Device, *, through_file: bool) -> list[Rest]:
    """Where the chunks of a staged transfer stop."""
    if far := remote_among(source, target):
        way = "from" if source.capabilities.remote else "to"
        return [Rest(way, host_device(0), pinned=has_gpu((source, target)), far=far)]
    pinned = [
        [] if end.capabilities.host_accessible else [Rest(f"{way} {end}", host_near(end), True)]
        for way, end in (("from", source), ("to", target))
    ]
    if through_file:
        return [*pinned[0], Rest("file", host_device(0), in_file=True), *pinned[1]]
    return pinned[0] or pinned[1] or [Rest("memory", host_device(0))]


class Stagings:
    """A scheduler's staging buffers. The router's lock guards them."""

    def __init__(self, pools: Pools, log: logging.Logger) -> None:
        self._pools, self._log = pools, log
        self._made: dict[Rest, _native.Staging] = {}

    def __getitem__(self, rest: Rest) -> _native.Staging:
        if rest.far:
            return rest.far.staging(inward=rest.name == "from", pinned=rest.pinned)
        if rest not in self._made:
            slots = 2 * rest.device.capabilities.copy_engines + rest.pinned * _SLOTS_ON_A_LINK
            memory = self._allocate(rest, _RELAY_BYTES if rest.is_relay else slots * rest.slot_size)
            self._made[rest] = _native.Staging(view_of(memory), rest.slot_size)
        return self._made[rest]

    def clear(self) -> None:
        self._made.clear()

    def _allocate(self, rest: Rest, nbytes: int) -> P2PBuffer:
        pool = self._pools.on(rest.device)
        if rest.in_file:
            memory = pool.allocate_memory_mapped(nbytes)
            try:  # slots are written through the mapping, where a full disk is fatal
                os.posix_fallocate(view_of(memory).fd, 0, nbytes)
            except OSError as error:
                raise OutOfMemoryError(
                    f"no room for a staging file of {size_text(nbytes)}: {error.strerror}"
                ) from None
            return memory
        if rest.pinned:
            try:
                return pool.allocate(nbytes, pinned=True)
            except OutOfMemoryError as error:
                self._log.warning(
                    "copies %s are slower without pinned staging: %s", rest.name, str(error)
                )
        return pool.allocate(nbytes)
