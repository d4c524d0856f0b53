"""`BorrowedVersion`: a version that the ranks on other hosts keep for this process."""

import asyncio
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from peerlane._network.client import RemoteRef
from peerlane._network.versions import checks, origins
from peerlane._network.versions.origins import LentChanges, LentVersion
from peerlane._network.versions.pages import Mask
from peerlane._network.versions.sparse import NOTHING
from peerlane._transfer.bundles import Bundle, Numbers
from peerlane._versions.manifest import Manifest
from peerlane._versions.slot import Stamp


class BorrowedPart(NamedTuple):
    """One rank's part, and the remote reference that keeps it."""

    stamp: Stamp
    lent: LentVersion
    remote_ref: RemoteRef


class BorrowedVersion:
    def __init__(self, manifest: Manifest, parts: list[BorrowedPart]) -> None:
        self._manifest, self._parts = manifest, parts
        self.stamp, self.meta = parts[0].stamp, parts[0].lent.meta
        self._block_ranks = np.repeat(range(len(parts)), [len(each.lent.blocks) for each in parts])
        self._ranks: dict[RemoteRef, list[int]] = {}
        for rank, part in enumerate(parts):
            self._ranks.setdefault(part.remote_ref, []).append(rank)

    def give_back_others(self) -> None:
        """Lets the ranks reuse the snapshots of the other versions that they have lent with it."""
        for remote_ref in self._ranks:
            remote_ref.tell(origins.narrow, self.stamp.step)

    def close(self) -> None:
        for remote_ref in self._ranks:
            remote_ref.close()

    def blocks(self) -> Bundle:
        return Bundle([p.remote_ref.view(*block) for p in self._parts for block in p.lent.blocks])

    def blocks_of(self, chosen_ranks: Sequence[bool]) -> Mask:
        return np.array(chosen_ranks, bool).take(self._block_ranks)

    async def changes(self, base: int, needed: Numbers) -> list[LentChanges]:
        """Borrows each rank's changes, if they are at most half of the bytes `needed` of it."""
        most = np.bincount(self._block_ranks, needed, len(self._parts)).astype(np.int64) // 2
        replies = await asyncio.gather(
            *(
                remote_ref.acall(origins.lend_changes, self.stamp.step, base, most[ranks].tolist())
                for remote_ref, ranks in self._ranks.items()
            )
        )
        found = dict(
            zip(*map(itertools.chain.from_iterable, (self._ranks.values(), replies)), strict=True)
        )
        lent: list[LentChanges] = [found[rank] for rank in range(len(self._parts))]
        sizes = np.split(self._manifest.sizes, self._manifest.firsts[1:])
        for each, own_sizes in zip(lent, sizes, strict=True):
            if each.copied is not None:
                checks.check_changes(own_sizes, each.deltas, each.copied, each.size)
        return lent

    def packed(self, lent: list[LentChanges]) -> Bundle:
        """Returns the bytes of each rank's changes."""
        return Bundle(
            [
                part.remote_ref.view(each.region, "cpu:0") if each.region else NOTHING
                for part, each in zip(self._parts, lent, strict=True)
            ]
        )
