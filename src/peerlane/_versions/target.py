"""`PullTarget`: a subscriber's own arrays, into which a pull copies a version."""

import functools
import math
import weakref
from collections.abc import Container
from pathlib import Path
from typing import Any

import numpy as np

from peerlane import _native
from peerlane._arrays import tracking, views
from peerlane._arrays.buffer import P2PBuffer, view_of
from peerlane._arrays.hazards import until_unclaimed
from peerlane._buffers.context import Context
from peerlane._buffers.factory import P2PBufferFactory
from peerlane._devices.host import host_device
from peerlane._native import View, make_view
from peerlane._runtime.waiting import Steps
from peerlane._transfer import checks
from peerlane._transfer.bundles import LOOSE, Bundle, Numbers
from peerlane._transfer.transfer import Transfer, until_released
from peerlane._versions import deltas, shards
from peerlane._versions.boxes import Boxes
from peerlane._versions.changes import Changes, Delta, Runs
from peerlane._versions.manifest import Manifest, ties_of
from peerlane._versions.matching import Rules, Side, match
from peerlane._versions.pytree import Arrays, Pytree, name
from peerlane._versions.reading import Reading, Targets

_SAMPLES, _SAMPLE_BYTES = 4, 64


class PullTarget:
    """Copies versions into pytrees of one layout, and refuses one that cannot hold them.

    It keeps no array alive, so each call is given the present pytree.
    """

    def __init__(
        self, manifest: Manifest, pytree: Pytree, rules: Rules, buffers: P2PBufferFactory
    ) -> None:
        self.manifest, self.layout, self._buffers = manifest, pytree.layout, buffers
        aliases, types = pytree.aliases([None] * len(pytree.views)), pytree.layout.types
        published = Side(manifest.keys.paths, manifest.keys.types, manifest.ties)
        own = Side(pytree.paths, types, ties_of(pytree.boxes, aliases, types))
        found, self.skipped = match(published, own, rules, "into")
        self._shards = np.flatnonzero(found[pytree.boxes.keys] >= 0)  # for each target
        wanted = pytree.boxes.pick(self._shards)
        wanted = wanted._replace(keys=found[wanted.keys])
        self._check_targets(pytree, wanted)
        dtypes = [pytree.views[shard].dtype for shard in self._shards.tolist()]
        self._reading = reading = Reading(Context.of(buffers).scheduler, manifest, wanted, dtypes)

        # Ties may differ between the two sides. Of tied targets, the first is written.
        _, firsts, numbers = np.unique(
            aliases[self._shards], return_index=True, return_inverse=True
        )
        self._is_written = firsts[numbers] == np.arange(len(numbers))
        self._everything = reading.whole(np.flatnonzero(self._is_written[reading.targets]))
        tied = np.vstack([manifest.ties[wanted.keys], wanted.starts])
        untied = np.flatnonzero((tied != tied[:, firsts[numbers]]).any(axis=0))
        self._must_agree = [(int(firsts[numbers[target]]), int(target)) for target in untied]
        self._layers = self._layers_of(pytree)

        on_host = np.array(
            [view.device.capabilities.host_accessible for view in pytree.views], bool
        )
        is_plain = (on_host & (pytree.bundle.kinds != LOOSE))[self._shards] & (
            reading.casts.kinds < 0
        )
        overlaps = np.arange(len(reading.targets))
        self.takes_deltas = is_plain[reading.targets] & reading.are_unbroken(overlaps)
        self._edits: list[int] | None = None
        self._met = weakref.WeakKeyDictionary[PullTarget, bool]()

    def name(self, target: int) -> str:
        return name(self.layout.paths[self.layout.keys[self._shards[target]]])

    def source_runs(self, least_gap: int) -> Runs:
        return self._reading.source_runs(least_gap)

    def shares_memory(self, other: "PullTarget") -> bool:
        if other not in self._met:
            both = [*self._outlines, *other._outlines]  # noqa: SLF001
            self._met[other] = any(checks.sharing_pairs(both, across=len(self._outlines)))
        return self._met[other]

    @functools.cached_property
    def in_shared_memory(self) -> list[int]:
        """The targets that a fork does not copy, such as those from a pool."""
        lines = map(bytes.split, Path("/proc/self/maps").read_bytes().splitlines())
        spans = [fields[0].split(b"-") for fields in lines if fields[1].endswith(b"s")]
        edges = np.array([int(edge, 16) for span in spans for edge in span], np.int64)
        inside = np.searchsorted(edges, [view.address for view in self._outlines], "right") % 2
        return [target for target, view in enumerate(self._outlines) if inside[target] * view.size]

    def is_untouched(self, pytree: Pytree) -> bool:
        """Tells whether PyTorch has counted no write to it since it was last filled."""
        return self._edits == pytree.edits()

    def differing(self, pytree: Pytree, snapshot: Bundle, *, sampled: bool) -> Steps[int | None]:
        """Returns a target that differs from a version. Samples find any write to a whole array."""
        runs = self._samples if sampled else self._everything
        return self._reading.differing(snapshot, Targets(pytree.bundle, self._shards), runs)

    def check_ties(self, snapshot: Bundle) -> Steps[None]:
        reading = self._reading
        for first, second in self._must_agree:
            like = self._outlines[first]
            memory = view_of(np.empty(like.nbytes, np.uint8))
            scratch = reading.alone(views.dense(memory, like.dtype, like.shape))
            yield from reading.copy(snapshot, scratch, reading.all_of(first), math.inf)
            if (
                yield from reading.differing(snapshot, scratch, reading.all_of(second))
            ) is not None:
                raise ValueError(
                    f"{self.name(first)} and {self.name(second)} are tied in into, but differ in "
                    "this version; untie them"
                )

    def fill(
        self, pytree: Pytree, snapshot: Bundle, changes: Changes | None, deadline: float
    ) -> Steps[tuple[Transfer, int]]:
        """Copies a version, or only its changes. Returns the transfer, and all bytes fetched."""
        self._edits, reading, targets = None, self._reading, Targets(pytree.bundle, self._shards)
        runs, fetched = self._everything, 0
        if changes is not None:
            copied = [self._written(changes.copied)[1]]
            for delta in changes.deltas:
                rest, nbytes = yield from self._apply(pytree, delta, deadline)
                copied.append(rest)
                fetched += nbytes
            runs = Runs.union(copied)
        pytree.count_writes(self._shards[reading.targets[runs.arrays]])
        for layer in reversed(range(self._layers.max(initial=0) + 1)):
            part = runs.pick(self._layers[reading.targets[runs.arrays]] == layer)
            transfer = yield from reading.copy(snapshot, targets, part, deadline)
        self._edits = pytree.edits()
        return transfer, fetched + reading.nbytes(runs)

    def _written(self, changed: Runs) -> tuple[Numbers, Runs]:
        which, runs = self._reading.within(changed)
        kept = self._is_written[self._reading.targets[runs.arrays]]
        return which[kept], runs.pick(kept)

    def _apply(self, pytree: Pytree, delta: Delta, deadline: float) -> Steps[tuple[Runs, int]]:
        """Applies a delta where it can. Returns the runs to copy instead, and the bytes read."""
        which, runs = self._written(delta.runs)
        targets = self._reading.targets[runs.arrays]
        is_uncut = runs.sizes * self._reading.casts.read[targets] == delta.runs.sizes[which]
        takes, written = self.takes_deltas[runs.arrays] & is_uncut, self._shards[targets]
        if tracking.observer:  # which hears of transfers alone
            takes &= np.array([not tracking.concerns(pytree.views[i]) for i in written], bool)
        if not takes.any():
            return runs, 0
        pytree.count_writes(written[takes])
        touched = [pytree.views[shard] for shard in np.unique(written[takes]).tolist()]
        code = P2PBuffer(view_of(np.frombuffer(delta.code, np.uint8)))
        if (device := touched[0].device) != host_device(0):
            code = self._buffers.create(code, device)
        for view in (view_of(code), *touched):  # a delta is applied outside the hazard tracker
            yield from until_released((job for job, _ in _native.blockers(view)), deadline, False)
            yield from until_unclaimed(view)
        which, lengths = which[takes], delta.lengths
        starts = view_of(code).address + (np.cumsum(lengths) - lengths)[which]
        placed = self._reading.placed(Targets(pytree.bundle, self._shards), runs.pick(takes))
        coded = delta.runs.pick(which), starts, lengths[which], placed.addresses()
        yield from deltas.apply(self.manifest, *coded)
        return runs.pick(~takes), int(lengths[np.unique(which)].sum())

    @functools.cached_property
    def _samples(self) -> Runs:
        """A few runs, evenly spread over each overlap."""
        overlaps, _, counts = (each.repeat(_SAMPLES) for each in self._everything)
        itemsizes = self._reading.casts.written[self._reading.targets[overlaps]]
        lengths = np.minimum(counts, np.maximum(_SAMPLE_BYTES // itemsizes, 1))
        steps = (counts - lengths) // (_SAMPLES - 1)
        return Runs(overlaps, np.arange(len(overlaps)) % _SAMPLES * steps, lengths)

    @functools.cached_property
    def _outlines(self) -> list[View]:
        """Views of the targets that own nothing, and so must never be read or written."""
        memory = map(self.layout.memory.__getitem__, self._shards.tolist())
        return [
            make_view((), on, dtype, at, shape, strides, False, -1)
            for at, dtype, shape, strides, on in memory
        ]

    def _check_targets(self, pytree: Pytree, wanted: Boxes) -> None:
        for shard, key in zip(self._shards.tolist(), wanted.keys.tolist(), strict=True):
            view, offset = pytree.views[shard], pytree.layout.offsets[shard]
            try:
                checks.check_pair(view, view)
                if pytree.layout.types[pytree.layout.keys[shard]][1] is None:
                    shards.check_inside(offset, view.shape, self.manifest.keys.types[key][1])
            except ValueError as error:
                raise ValueError(f"in into, {pytree.name(shard)}: {error}") from None

    def _layers_of(self, pytree: Pytree) -> Numbers:
        """Targets that overlap as the publisher's shards do get the same bytes, but in turn."""
        layers, written = np.zeros_like(self._shards), self._shards[self._is_written]
        for pair in sorted(pytree.relations(written.tolist())):
            first, second = np.searchsorted(self._shards, pair).tolist()
            sources = map(self._only_source, (first, second))
            (a, shard_a), (b, shard_b) = sorted(zip(sources, pair, strict=True))
            if self.manifest.relations.get((a, b)) != pytree.relation(shard_a, shard_b):
                raise ValueError(
                    f"in into, {self.name(first)} and {self.name(second)} overlap, and not as the "
                    "publisher's do; give each array its own memory, or tie them"
                )
            layers[second] = max(layers[second], layers[first] + 1)
        return layers

    def _only_source(self, target: int) -> int:
        """Returns the stored shard that a target is a copy of, or -1."""
        runs, manifest = self._reading.all_of(target), self.manifest
        source, *more = self._reading.sources[runs.arrays].tolist()
        is_copy = not more and manifest.sizes[source] == self._reading.nbytes(runs)
        return int(manifest.aliases[source]) if is_copy else -1


def check_own_memory(arrays: Arrays, pytree: Pytree, skipped: Container[Any] = ()) -> None:
    """Refuses a module whose `state_dict()` has copies, which a pull would fill in vain."""
    copies = arrays.module.copies(pytree.given) if arrays.module else []
    for key in (key for key in copies if key not in skipped):
        raise ValueError(
            f"in into, the module's state_dict() gives a copy for {key!r}, and not its own "
            "memory; pass a function that returns the tensors to write, or pull with load="
        )
