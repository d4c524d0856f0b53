"""`Publisher`: makes whole versions of a nest of arrays."""

import itertools
import logging
import math
import os
import time
import weakref
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from peerlane import _tracing
from peerlane._arguments import at_least
from peerlane._devices import registry
from peerlane._devices.callers import on_callers_streams
from peerlane._devices.device import Device
from peerlane._devices.host import host_near
from peerlane._devices.registry import DeviceLike
from peerlane._native import BlockRef
from peerlane._runtime.component import Component
from peerlane._runtime.waiting import Steps, Turns, block, suspend
from peerlane._transfer.bundles import Bundle, Starts
from peerlane._transfer.scheduler import P2PTransferScheduler, copy_runs
from peerlane._transfer.transfer import Transfer, cancelling, until_copied
from peerlane._versions import deltas
from peerlane._versions.changes import Hints, Runs
from peerlane._versions.deltas import Changes
from peerlane._versions.manifest import Manifest
from peerlane._versions.nest import Nest, name
from peerlane._versions.slot import PublisherHandle, Version, VersionHeader, VersionSlot

Delta = bool | Literal["auto"]

_LONGEST_BACKLOG = 16  # of versions, beyond which a spare snapshot is copied whole


@dataclass(frozen=True)
class PublisherStatistics:
    versions: int
    bytes: int
    """Of one version."""
    bytes_moved: int
    """Into snapshots."""
    snapshots: int
    """That it holds now: the latest, a spare, and any that subscribers are still reading."""


@dataclass(eq=False)
class _Snapshot:
    blocks: list[BlockRef]
    memory: Bundle
    dirty: list[Runs] | None = None
    """What has changed since it was the latest. None if anything may have."""


class Publisher(Component):
    """Makes versions of arrays. It comes from `fabric.coherence.publish`. Dropping it closes it."""

    handle: PublisherHandle

    def __init__(
        self,
        scheduler: P2PTransferScheduler,
        arrays: Any,
        name: str | None,
        delta: Delta,
        snapshot_device: DeviceLike | None,
        logger: logging.Logger | None,
    ) -> None:
        """Prepares a publisher, whose first version `_begin` makes."""
        if delta is not True and delta is not False and delta != "auto":
            raise ValueError(f"delta must be True, False or 'auto', not {delta!r}")
        super().__init__(logger, "versions")
        self._scheduler, self._arrays, self._delta = scheduler, arrays, delta
        self._nest = Nest(arrays)
        homes = [_home(view.device, snapshot_device, delta) for view in self._nest.views]
        self._manifest = Manifest(arrays, self._nest, homes)
        self._hints = Hints(self._manifest)
        self._slot = VersionSlot.create(self._manifest.devices(), name)
        self._manifest_blob: BlockRef | None = self._slot.write_blob(self._manifest)
        self._snapshots: list[_Snapshot] = []  # the latest last
        self._turns, self._process = Turns(), os.getpid()
        self._versions = self._bytes_moved = 0
        self._base = 0  # the version in the latest snapshot, or 0 if that may not be published
        self._has_lost_hints = False
        weakref.finalize(self, self._slot.close).atexit = False

    def __repr__(self) -> str:
        named = f" {self.name!r}" if self.name else ""
        state = "closed" if self._closed else f"at version {self.version}"
        return f"<Publisher{named} of {len(self._manifest.paths)} arrays, {state}>"

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Pickles it as its handle."""
        return PublisherHandle, (self.handle.ticket, self.handle.spec)

    @property
    def name(self) -> str | None:
        return self._slot.name

    @property
    def version(self) -> int:
        return self._slot.shown

    def update(self, changed: Any = None, *, version: int | None = None) -> int:
        """Makes the next version from the arrays' present contents, and returns its number.

        `changed` is a list of keys, or `{key: rows}`, and promises that nothing else has changed.
        The arrays may be written again as soon as this returns.
        """
        return block(self._update_in_turn(changed, version))

    @on_callers_streams
    async def aupdate(self, changed: Any = None, *, version: int | None = None) -> int:
        return await suspend(self._update_in_turn(changed, version))

    def statistics(self) -> PublisherStatistics:
        counts = self._versions, self._manifest.nbytes, self._bytes_moved, len(self._snapshots)
        return PublisherStatistics(*counts)

    def _begin(self) -> Steps["Publisher"]:
        try:
            yield from self._update(None, None)
            self.handle = self._slot.announce()
        except BaseException:
            self.close()
            raise
        return self

    def _update_in_turn(self, changed: Any, version: int | None) -> Steps[int]:
        try:
            if self._process != os.getpid():
                raise ValueError(
                    "a Publisher belongs to the process that made it; publish anew here"
                )
            return (yield from self._turns.take(self._update(changed, version)))
        except BaseException:
            self._has_lost_hints = True
            raise

    def _update(self, changed: Any, version: int | None) -> Steps[int]:
        self._check_open()
        yield from self._slot.settle()
        manifest, base, start = self._manifest, self._base, time.monotonic()
        least = self.version + 1
        number = least if version is None else at_least(least, "version", version)
        takes_hints, self._has_lost_hints = not self._has_lost_hints, False
        latest, spare = self._snapshots[-1] if base else None, (yield from self._spare())
        dirty, spare.dirty = spare.dirty, None  # in case this is interrupted
        catching_up = []  # meanwhile, the hints are read
        if latest and takes_hints and changed is not None:
            behind = Runs.whole(manifest, manifest.stored)
            if dirty:
                behind = Runs.join(*dirty).merged(manifest) if dirty[1:] else dirty[0]
            catching_up = [self._copy(manifest.starts(latest.memory, *behind[:2]), spare, behind)]
        with cancelling(catching_up):
            hinted = None if changed is None else self._hints.runs(changed)
            arrays = self._present_arrays()
        yield from until_copied(*catching_up)
        hinted = hinted if catching_up else None
        runs = hinted or Runs.whole(manifest, manifest.stored)
        yield from until_copied(self._copy(Starts(arrays, *runs[:2]), spare, runs))

        changes = None
        if latest and self._wants_delta():
            found, codes = yield from deltas.encode(manifest, latest.memory, spare.memory, runs)
            changes = self._slot.write_blob(found, *(code.data for code in codes))
        elif hinted:
            changes = self._slot.write_blob(Changes.of_runs(hinted))
        self._check_open()
        self._base = 0
        self._promote(spare, hinted)
        assert self._manifest_blob is not None
        header = VersionHeader(number, base if changes else 0)
        fresh = Version(header, self._manifest_blob, spare.blocks, changes)
        yield from self._slot.publish(fresh)
        self._base, self._versions = number, self._versions + 1
        self._drop_surplus()
        _tracing.note("versions", f"update to {number}", start, publisher=self.name)
        return number

    def _present_arrays(self) -> Bundle:
        if not self._nest.is_current():
            nest, manifest = Nest(self._arrays, self._manifest.paths), self._manifest
            manifest.check(nest, "the arrays of an update")
            aliases = nest.aliases()
            untied = np.flatnonzero(aliases != aliases[manifest.aliases])
            parted = [(int(manifest.aliases[array]), int(array)) for array in untied]
            parted += [
                pair for pair, how in manifest.overlaps.items() if nest.relation(*pair) != how
            ]
            for pair in parted[:1]:
                names = " and ".join(name(manifest.paths[each]) for each in pair)
                raise ValueError(f"{names} are no longer tied; publish them anew")
            self._nest = nest
        return self._nest.bundle

    def _spare(self) -> Steps[_Snapshot]:
        """A snapshot that nobody reads, and that nobody can begin to read."""
        free = self._free_snapshots()
        if not free and self._snapshots[1:]:
            self._slot.channel.reclaim(now=True)  # their readers may have died
            free = self._free_snapshots()
        if free:
            return free[-1]
        devices, sizes = self._manifest.devices(), self._manifest.block_sizes
        on_host = [each.capabilities.host_accessible for each in devices]
        yield from self._slot.channel.warm(itertools.compress(sizes, on_host), math.inf)
        blocks = list(map(self._slot.allocate, devices, sizes))
        self._snapshots.insert(0, _Snapshot(blocks, self._slot.snapshot(blocks, devices, sizes)))
        return self._snapshots[0]

    def _free_snapshots(self) -> list[_Snapshot]:
        return [each for each in self._snapshots[:-1] if all(map(BlockRef.is_sole, each.blocks))]

    def _copy(self, taken: Starts, snapshot: _Snapshot, runs: Runs) -> Transfer:
        placed = self._manifest.starts(snapshot.memory, *runs[:2])
        self._bytes_moved += runs.nbytes
        return copy_runs(self._scheduler, taken, placed, runs.sizes)

    def _wants_delta(self) -> bool:
        if self._delta != "auto":
            return self._delta
        on_host = all(each.capabilities.host_accessible for each in self._manifest.devices())
        return on_host and self._slot.deltas_are_wanted()

    def _promote(self, fresh: _Snapshot, hinted: Runs | None) -> None:
        others = [each for each in self._snapshots if each is not fresh]
        for each in others:
            if hinted and each.dirty is not None and len(each.dirty) < _LONGEST_BACKLOG:
                each.dirty.append(hinted)
            else:
                each.dirty = None
        fresh.dirty, self._snapshots = [], [*others, fresh]

    def _drop_surplus(self) -> None:
        if self._snapshots[2:]:
            self._slot.channel.reclaim(now=True)
        surplus = self._free_snapshots()[:-1]
        self._snapshots = [each for each in self._snapshots if each not in surplus]
        surplus.clear()
        self._slot.channel.trim()

    def _release(self) -> None:
        self._snapshots, self._manifest_blob, self._arrays = [], None, None
        self._nest = Nest(())
        self._slot.close()


def _home(device: Device, asked: DeviceLike | None, delta: Delta) -> Device:
    """Where the snapshots of an array on `device` are kept."""
    home = device if asked is None else registry.device(asked)
    if home.capabilities.host_accessible or (home.capabilities.shareable and delta is not True):
        return home
    if asked is None:
        return host_near(home)
    cause = "deltas are found on the host" if delta is True else "it cannot share memory"
    raise ValueError(f"snapshots cannot be kept on {home}, since {cause}; use 'cpu'")
