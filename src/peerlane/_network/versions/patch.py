"""`Patch`: the changes that have been fetched from all ranks, for a mirror's older version."""

import numpy as np

from peerlane._native import BlockRef
from peerlane._network.versions.origins import LentChanges
from peerlane._network.versions.pages import Mask
from peerlane._network.versions.sparse import SparseCopy
from peerlane._runtime.waiting import Steps
from peerlane._transfer.bundles import Numbers, Starts
from peerlane._transfer.scheduler import P2PTransferScheduler, copy_runs
from peerlane._transfer.transfer import until_copied
from peerlane._versions import deltas
from peerlane._versions.changes import Changes, Delta, Runs
from peerlane._versions.manifest import Manifest


class Patch:
    def __init__(
        self,
        manifest: Manifest,
        lent: list[LentChanges],
        packed: SparseCopy,
        pages: Mask,
        is_complete: bool,
    ) -> None:
        """`packed` has a block with the bytes of each rank's changes."""
        self._manifest, self._packed, self.pages = manifest, packed, pages
        self.is_complete = is_complete
        """Whether `pages`, which it brings up to date, are all that the older version has."""
        self._of_ranks = list(map(_unpacked, lent, packed.blocks))
        self.changes = Changes.of_ranks(manifest, self._of_ranks)

    def apply(self, copy: SparseCopy, scheduler: P2PTransferScheduler) -> Steps[None]:
        """Changes a copy of the older version, but for the runs that lie on none of its pages."""
        manifest, target = self._manifest, copy.bundle()

        def matter(runs: Runs) -> Mask:
            blocks, offsets = manifest.starts(target, *runs[:2])[1:]
            return copy.pages.count_under(self.pages, Runs(blocks, offsets, runs.sizes)) > 0

        for runs, lengths, code in self.changes.deltas:
            codes, kept = np.frombuffer(code, np.uint8).ctypes.data + _starts(lengths), matter(runs)
            places = manifest.starts(target, *runs[:2]).addresses()
            yield from deltas.apply(
                manifest, runs.pick(kept), codes[kept], lengths[kept], places[kept]
            )
        for rank, changes in enumerate(self._of_ranks):
            if changes and changes.copied.nbytes:
                runs = changes.copied.shifted(manifest.firsts[rank])
                offsets = changes.nbytes - runs.nbytes + _starts(runs.sizes)
                taken = Starts(self._packed.bundle(), np.full_like(offsets, rank), offsets)
                placed, sizes = manifest.starts(target, *runs[:2]), runs.sizes * matter(runs)
                yield from until_copied(copy_runs(scheduler, taken, placed, sizes))


def _unpacked(lent: LentChanges, block: BlockRef) -> Changes | None:
    if lent.copied is None:
        return None
    memory, found, start = memoryview(block), [], 0
    for runs, lengths in lent.deltas:
        found.append(Delta(runs, lengths, memory[start : (start := start + int(lengths.sum()))]))
    return Changes(found, lent.copied)


def _starts(sizes: Numbers) -> Numbers:
    return np.cumsum(sizes) - sizes
