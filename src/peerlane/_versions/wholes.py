"""`Wholes`: gives a version's arrays whole: shared if they are not sharded, or else joined."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from peerlane._arrays import views
from peerlane._arrays.buffer import view_of
from peerlane._buffers.context import Context
from peerlane._buffers.factory import P2PBufferFactory
from peerlane._devices.device import Device
from peerlane._devices.host import host_device
from peerlane._runtime.waiting import Steps, block
from peerlane._transfer.bundles import Bundle
from peerlane._versions.group import Held
from peerlane._versions.manifest import Manifest, as_library
from peerlane._versions.reading import Reading, Targets


class Wholes:
    def __init__(self, manifest: Manifest, buffers: P2PBufferFactory) -> None:
        self.manifest, self._buffers = manifest, buffers

    def lie_on(self, device: Device) -> bool:
        """Tells whether a snapshot has all arrays whole, and on this device."""
        return not self._are_sharded and set(self.manifest.devices()) == {device}

    def check_for_holes(self) -> None:
        if self._are_sharded:
            _ = self._reading

    def allocate(self, device: Device) -> Any:
        """Returns a pytree of empty arrays."""
        unsharded, memory = self._allocated(device)
        return unsharded.rebuild(memory, memory, writable=True)

    def all_at_once(self, held: Held, deadline: float) -> Steps[tuple[Callable[[], Any], int]]:
        """Returns a function that makes the pytree, and the bytes that had to be copied for it."""
        if not self._are_sharded:
            snapshots = self._shared(held)
            return functools.partial(self.manifest.rebuild, *snapshots, writable=False), 0
        reading, (unsharded, memory) = self._reading, self._allocated(host_device(0))
        keys = np.arange(len(unsharded.aliases))
        targets = Targets(Bundle([unsharded.view(memory, key) for key in keys.tolist()]), keys)
        runs = reading.whole(np.flatnonzero((unsharded.aliases == keys)[reading.targets]))
        yield from reading.copy(held.snapshot(), targets, runs, deadline)
        make = functools.partial(unsharded.rebuild, memory, memory, writable=False)
        return make, reading.nbytes(runs)

    def one_by_one(self, held: Held, device: Device | None) -> Callable[[int], Any]:
        """Returns a function from a key's number to its array, which it joins if need be."""
        manifest, (snapshot, for_tensors) = self.manifest, self._shared(held)

        def array(key: int) -> Any:
            library, shard = manifest.keys.libraries[key], manifest.whole_shards[key]
            if shard >= 0:
                view = manifest.view(for_tensors if library == "torch" else snapshot, shard)
                if device in (None, view.device):
                    return as_library(view, library, False)
            dtype, shape = manifest.keys.types[key]
            nbytes = math.prod(shape) * dtype.itemsize
            memory = self._buffers.create_empty(device or host_device(0), nbytes)
            reading, view = self._reading, views.dense(view_of(memory), dtype, shape)
            block(reading.copy(snapshot, reading.alone(view), reading.all_of(key), math.inf))
            return as_library(view, library, False)

        return array

    @functools.cached_property
    def _are_sharded(self) -> bool:
        return bool((self.manifest.whole_shards < 0).any())

    @functools.cached_property
    def _reading(self) -> Reading:
        manifest, scheduler = self.manifest, Context.of(self._buffers).scheduler
        return Reading(scheduler, manifest, manifest.wholes, [t for t, _ in manifest.keys.types])

    def _shared(self, held: Held) -> tuple[Bundle, Bundle]:
        """Returns the snapshot, and a mapping of it for tensors, which cannot be read-only."""
        snapshot = held.snapshot()
        return snapshot, held.snapshot(private=True) if self.manifest.has_tensors else snapshot

    def _allocated(self, device: Device) -> tuple[Manifest, Bundle]:
        unsharded = self.manifest.unsharded(device)
        sizes = unsharded.block_sizes
        return unsharded, Bundle([view_of(self._buffers.create_empty(device, n)) for n in sizes])
