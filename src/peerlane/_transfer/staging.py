"""The memory in which chunks rest between two hops."""

import logging
import math
import os
from collections.abc import Iterable
from dataclasses import dataclass

from peerlane import _native
from peerlane._arguments import KIB, MIB, size_text
from peerlane._arrays.buffer import P2PBuffer, view_of
from peerlane._devices import pinning
from peerlane._devices.device import Device, RemoteBackend, remote_among
from peerlane._devices.host import host_device, host_near
from peerlane._errors import OutOfMemoryError
from peerlane._memory.pools import Pools
from peerlane._planning.chunks import RELAY_SLOTS

HOST_CHUNK_SIZE = 512 * KIB
_GPU_SLOT_SIZE = 2 * MIB  # some 40 µs of PCIe 5, against a few for launching its copy
_SLOTS_ON_A_LINK = 4


@dataclass(frozen=True)
class StagingKind:
    """A kind of staging. Each direction of each GPU has its own, so that none starves another."""

    name: str
    device: Device
    pinned: bool = False
    in_file: bool = False
    relay_depth: int | None = None
    far: RemoteBackend | None = None
    """The other host, whose slots these are."""

    @property
    def slot_size(self) -> int:
        if self.far:
            return self.far.slot_size
        on_host = self.device.capabilities.host_accessible
        if on_host and not self.pinned:
            return HOST_CHUNK_SIZE
        return _GPU_SLOT_SIZE if self.relay_depth is None else RELAY_SLOTS[self.relay_depth][0]

    @property
    def nbytes(self) -> int:
        if self.relay_depth is not None:
            return math.prod(RELAY_SLOTS[self.relay_depth])
        slots = 2 * self.device.capabilities.copy_engines + self.pinned * _SLOTS_ON_A_LINK
        return slots * self.slot_size


def relay(device: Device, depth: int) -> StagingKind:
    """A chunk only ever waits for a slot at a greater depth, so no routes can lock each other."""
    return StagingKind(f"relay {depth}", device, relay_depth=depth)


def has_gpu(ends: Iterable[Device]) -> bool:
    return not all(end.capabilities.host_accessible or end.capabilities.remote for end in ends)


def staging_kinds_between(
    source: Device, target: Device, *, through_file: bool
) -> list[StagingKind]:
    """Where the chunks of a staged transfer stop."""
    if far := remote_among(source, target):
        way = "from" if source.capabilities.remote else "to"
        return [StagingKind(way, host_device(0), pinned=has_gpu((source, target)), far=far)]
    pinned = [
        []
        if end.capabilities.host_accessible
        else [StagingKind(f"{way} {end}", host_near(end), True)]
        for way, end in (("from", source), ("to", target))
    ]
    if through_file:
        return [*pinned[0], StagingKind("file", host_device(0), in_file=True), *pinned[1]]
    return pinned[0] or pinned[1] or [StagingKind("memory", host_device(0))]


class Stagings:
    """A scheduler's staging buffers. The router's lock guards them."""

    def __init__(self, pools: Pools, log: logging.Logger) -> None:
        self._pools, self._log = pools, log
        self._made: dict[StagingKind, _native.Staging] = {}
        self._memories: dict[StagingKind, _native.View] = {}

    def __getitem__(self, staging_kind: StagingKind) -> _native.Staging:
        if staging_kind.far:
            return staging_kind.far.staging(
                inward=staging_kind.name == "from", pinned=staging_kind.pinned
            )
        if staging_kind not in self._made:
            memory = self._allocate(staging_kind, staging_kind.nbytes)
            self._memories[staging_kind] = view = view_of(memory)
            self._made[staging_kind] = _native.Staging(view, staging_kind.slot_size)
        return self._made[staging_kind]

    def is_pinned(self, staging_kind: StagingKind) -> bool:
        """Makes staging of this host, and tells whether pinning it has worked."""
        self[staging_kind]
        return pinning.is_pinned(self._memories[staging_kind])

    def clear(self) -> None:
        self._made.clear()
        self._memories.clear()

    def _allocate(self, staging_kind: StagingKind, nbytes: int) -> P2PBuffer:
        pool = self._pools.on(staging_kind.device)
        if staging_kind.in_file:
            memory = pool.allocate_memory_mapped(nbytes)
            try:  # slots are written through the mapping, where a full disk is fatal
                os.posix_fallocate(view_of(memory).fd, 0, nbytes)
            except OSError as error:
                raise OutOfMemoryError(
                    f"no room for a staging file of {size_text(nbytes)}: {error.strerror}"
                ) from None
            return memory
        if staging_kind.pinned:
            try:
                return pool.allocate(nbytes, pinned=True)
            except OutOfMemoryError as error:
                self._log.warning(
                    "copies %s are slower without pinned staging: %s", staging_kind.name, str(error)
                )
        return pool.allocate(nbytes)
