"""`Snapshots`: the copies of its shards that a publisher holds, and which of them is free."""

import itertools
import math
from dataclasses import dataclass, field

from peerlane._devices import pinning
from peerlane._native import BlockRef
from peerlane._runtime.waiting import Steps
from peerlane._transfer.bundles import Bundle
from peerlane._versions.manifest import Manifest
from peerlane._versions.slot import Slot, Stamp, new_memory_number


@dataclass(eq=False)
class Snapshot:
    blocks: list[BlockRef]
    memory: Bundle
    stamp: Stamp = field(default_factory=Stamp)
    """Of the version that it holds, if it holds one."""
    number: int = field(default_factory=new_memory_number)


class Snapshots:
    def __init__(self, slot: Slot, manifest: Manifest, pinned: bool) -> None:
        """Prepares to allocate in a slot. With `pinned`, GPUs can write its host memory."""
        self._slot, self._manifest, self._pinned = slot, manifest, pinned
        self._all: list[Snapshot] = []

    def __len__(self) -> int:
        return len(self._all)

    def of(self, stamp: Stamp) -> Snapshot:
        # A rank whose shards are all empty has one snapshot, without blocks, for all versions.
        (found,) = (each for each in self._all if each.stamp == stamp or not each.blocks)
        return found

    def spare(self) -> Steps[Snapshot]:
        """Returns one that nobody reads, and that nobody can begin to read."""
        if not self._free() and self._all[1:]:
            self._slot.channel.reclaim(now=True)  # their readers may have died
        if free := self._free():
            return free[-1]
        devices, sizes = self._manifest.devices(), self._manifest.block_sizes
        on_host = [each.capabilities.host_accessible for each in devices]
        yield from self._slot.channel.warm(itertools.compress(sizes, on_host), math.inf)
        blocks = list(map(self._slot.allocate, devices, sizes))
        views = list(map(self._slot.view, blocks, devices, sizes))
        if self._pinned:
            views = [
                pinning.pin(view) if host else view
                for view, host in zip(views, on_host, strict=True)
            ]
        self._all.append(made := Snapshot(blocks, Bundle(views)))
        return made

    def drop_surplus(self, has_spare: bool) -> None:
        """Frees those that nobody reads, but for one unless the table `has_spare`."""
        if self._all[2:]:
            self._slot.channel.reclaim(now=True)
            surplus = self._free()[: None if has_spare else -1]
            self._all = [each for each in self._all if each not in surplus]
            surplus.clear()
        self._slot.channel.trim()

    def clear(self) -> None:
        self._all = []

    def _free(self) -> list[Snapshot]:
        """Returns those that nothing else holds, the newest last."""
        free = [each for each in self._all if all(map(BlockRef.is_sole, each.blocks))]
        return sorted(free, key=lambda each: each.stamp)
