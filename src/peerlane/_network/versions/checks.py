"""Checks the positions that come from a publisher's host, before any memory is touched by them."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from peerlane._errors import TransferError
from peerlane._transfer.bundles import Numbers
from peerlane._versions.changes import Runs
from peerlane._versions.manifest import Manifest


def check_manifest(manifest: Manifest) -> None:
    (keys, starts, extents), types = manifest.boxes, manifest.keys.types
    largest = max((dtype.itemsize * math.prod(shape) for dtype, shape in types), default=0)
    _insist("manifest", [largest < 1 << 62, len(manifest.places) == len(manifest.block_sizes)])
    wholes = manifest.wholes.extents
    for axis, (firsts, counts) in enumerate(zip(starts, extents, strict=True)):
        check_runs(Runs(keys, firsts, counts), wholes[axis])
    sizes, aliases = manifest.sizes, manifest.aliases
    check_runs(Runs(aliases, np.zeros_like(aliases), sizes), sizes)
    check_runs(Runs(manifest.blocks, manifest.offsets, sizes), manifest.block_sizes)


def check_changes(
    sizes: Numbers, deltas: list[tuple[Runs, Numbers]], copied: Runs, nbytes: int
) -> None:
    """Checks the changes of the shards that have these sizes, which travel in `nbytes`."""
    for runs, lengths in [*deltas, (copied, copied.sizes)]:
        check_runs(runs, sizes)
        _insist("delta", [len(lengths) == len(runs.sizes), lengths >= 0])
        nbytes -= sum(lengths.tolist())
    _insist("delta", [nbytes == 0])


def check_runs(runs: Runs, sizes: Any) -> None:
    which, offsets, lengths = runs
    is_table = len(which) == len(offsets) == len(lengths)
    _insist("position", [is_table, which >= 0, which < len(sizes)])
    room = np.asarray(sizes, np.int64)[which]
    _insist("position", [offsets >= 0, lengths >= 0, offsets <= room, lengths <= room - offsets])


def _insist(subject: str, conditions: Iterable[Any]) -> None:
    if not all(map(np.all, conditions)):
        raise TransferError(
            f"a {subject} from the publisher's host is out of bounds, so nothing was written; "
            "check that both hosts run the same release"
        )
