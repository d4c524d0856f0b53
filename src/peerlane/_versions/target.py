"""`PullTarget`: a subscriber's own arrays, into which a pull copies a version."""

import functools
import weakref
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from peerlane import _native
from peerlane._arrays import tracking, views
from peerlane._arrays.buffer import P2PBuffer, view_of
from peerlane._arrays.hazards import until_unclaimed
from peerlane._buffers.context import Context
from peerlane._buffers.factory import P2PBufferFactory
from peerlane._devices.device import Device
from peerlane._native import View
from peerlane._runtime.waiting import Steps
from peerlane._transfer import checks
from peerlane._transfer.bundles import LOOSE, Bundle, Numbers, Starts
from peerlane._transfer.scheduler import copy_runs
from peerlane._transfer.transfer import (
    Transfer,
    until_begun,
    until_copied,
    until_released,
)
from peerlane._versions import deltas
from peerlane._versions.changes import Runs, repeated
from peerlane._versions.deltas import Changes
from peerlane._versions.manifest import Manifest
from peerlane._versions.nest import Nest, name

_SAMPLES, _SAMPLE_BYTES = 4, 64


class PullTarget:
    """Copies versions into arrays, and refuses those that cannot hold one. It lasts as they do."""

    def __init__(
        self, manifest: Manifest, arrays: Any, device: Device | None, buffers: P2PBufferFactory
    ) -> None:
        self._manifest, self._buffers = manifest, buffers
        self.nest = nest = Nest(arrays, manifest.paths, device)
        manifest.check(nest, "into")
        aliases = nest.aliases()
        distinct = np.flatnonzero(aliases == np.arange(len(aliases)))
        _check_writable(nest, distinct.tolist())
        self._layers = _layers(manifest, nest, aliases)
        # Ties may differ between the two sides, so a stored array has any number of targets.
        self._targets = distinct[np.argsort(manifest.aliases[distinct], kind="stable")]
        self._counts = np.bincount(manifest.aliases[distinct], minlength=len(aliases))
        self._must_agree = [
            (int(aliases[array]), array)
            for array in np.flatnonzero(manifest.aliases != manifest.aliases[aliases]).tolist()
        ]
        on_host = np.array([view.device.capabilities.host_accessible for view in nest.views], bool)
        self.takes_deltas: NDArray[np.bool] = on_host & (nest.bundle.kinds != LOOSE)
        self._edits: list[int] | None = None
        self._met = weakref.WeakKeyDictionary[PullTarget, bool]()

    def shares_memory(self, other: "PullTarget") -> bool:
        if other not in self._met:
            both, count = [*self.nest.views, *other.nest.views], len(self.nest.views)
            self._met[other] = any(checks.sharing_pairs(both, across=count))
        return self._met[other]

    @functools.cached_property
    def in_shared_memory(self) -> list[int]:
        """The arrays that a fork does not copy, such as those from a pool."""
        lines = map(bytes.split, Path("/proc/self/maps").read_bytes().splitlines())
        spans = [fields[0].split(b"-") for fields in lines if fields[1].endswith(b"s")]
        edges = np.array([int(edge, 16) for span in spans for edge in span], np.int64)
        inside = np.searchsorted(edges, self.nest.bundle.addresses, "right") % 2
        return list(np.flatnonzero(inside * self.nest.bundle.sizes))

    def is_untouched(self) -> bool:
        """Tells whether PyTorch has counted no write to it since it was last filled."""
        return self._edits == self.nest.edits()

    def matches(self, snapshot: Bundle) -> Steps[bool]:
        """Compares samples of each array with a version's. That finds any write to a whole one."""
        runs, scheduler = self._samples, Context.of(self._buffers).scheduler
        places = np.cumsum(runs.sizes) - runs.sizes
        own, theirs = np.empty((2, runs.nbytes), np.uint8)
        sources = Starts(self.nest.bundle, *runs[:2]), self._manifest.starts(snapshot, *runs[:2])
        for source, target in zip(sources, (own, theirs), strict=True):
            placed = self._places_in(target, places)
            yield from until_copied(copy_runs(scheduler, source, placed, runs.sizes))
        return np.array_equal(own, theirs)

    def _places_in(self, memory: NDArray[np.uint8], places: Numbers) -> Starts:
        """Returns where the samples go. A strided array needs a target of its own type."""
        whole, arrays = view_of(memory), self._samples.arrays
        loose = np.flatnonzero(self.nest.bundle.kinds[arrays] == LOOSE).tolist()
        targets, offsets, typed = np.zeros_like(places), places.copy(), [whole]
        for run in loose:
            dtype = self.nest.views[arrays[run]].dtype
            count = int(self._samples.sizes[run]) // dtype.itemsize
            targets[run], offsets[run] = len(typed), 0
            typed.append(views.dense(whole, dtype, (count,), int(places[run])))
        return Starts(Bundle(typed), targets, offsets)

    @functools.cached_property
    def _samples(self) -> Runs:
        """A few runs of whole elements, evenly spread over each array."""
        arrays = self._targets.repeat(_SAMPLES)
        sizes, itemsizes = self._manifest.sizes[arrays], self._manifest.itemsizes[arrays]
        lengths = np.minimum(sizes, np.maximum(_SAMPLE_BYTES // itemsizes, 1) * itemsizes)
        steps = (sizes - lengths) // itemsizes // (_SAMPLES - 1) * itemsizes
        return Runs(arrays, np.arange(len(arrays)) % _SAMPLES * steps, lengths)

    def check_ties(self, snapshot: Bundle) -> None:
        for pair in self._must_agree:
            first, second = (_bytes(self._manifest.view(snapshot, array)) for array in pair)
            if not np.array_equal(first, second):
                names = " and ".join(name(self._manifest.paths[array]) for array in pair)
                raise ValueError(
                    f"{names} are tied in into, but differ in this version; untie them"
                )

    def fill(
        self, snapshot: Bundle, changes: Changes, codes: P2PBuffer | None, deadline: float
    ) -> Steps[tuple[Transfer, int]]:
        """Gives the transfer from the snapshot, and all the bytes that were fetched."""
        self._edits = None
        copied, into = self._fan_out(changes.copied)
        coded, coded_into = self._fan_out(changes.coded)
        self.nest.count_writes(np.concatenate([into, coded_into]))
        takes = self.takes_deltas[coded_into]
        if tracking.observer:  # which hears of transfers alone
            takes &= np.array([not tracking.concerns(self.nest.views[i]) for i in coded_into], bool)
        runs = Runs.join(changes.copied.pick(copied), changes.coded.pick(coded[~takes]))
        into = np.concatenate([into, coded_into[~takes]])
        for layer in reversed(range(self._layers.max(initial=0) + 1)):
            part = runs.pick(chosen := self._layers[into] == layer)
            taken = self._manifest.starts(snapshot, *part[:2])
            placed = Starts(self.nest.bundle, into[chosen], part.offsets)
            transfer = copy_runs(Context.of(self._buffers).scheduler, taken, placed, part.sizes)
            yield from until_begun(transfer, deadline=deadline, any_cause=False)
            yield from until_copied(transfer)
        fetched = runs.nbytes
        if codes is not None and takes.any():
            yield from self._apply(changes, coded[takes], coded_into[takes], codes, deadline)
            fetched += codes.nbytes
        self._edits = self.nest.edits()
        return transfer, fetched

    def _apply(
        self, changes: Changes, which: Numbers, targets: Numbers, codes: P2PBuffer, deadline: float
    ) -> Steps[None]:
        touched = [self.nest.views[array] for array in np.unique(targets).tolist()]
        if (device := touched[0].device) != codes.device:
            codes = self._buffers.create(codes, device)
        for view in (view_of(codes), *touched):  # the deltas are applied outside the hazard tracker
            yield from until_released((job for job, _ in _native.blockers(view)), deadline, False)
            yield from until_unclaimed(view)
        runs, lengths = changes.coded.pick(which), changes.lengths
        starts = view_of(codes).address + (np.cumsum(lengths) - lengths)[which]
        addresses = Starts(self.nest.bundle, targets, runs.offsets).addresses()
        yield from deltas.apply(self._manifest, runs, starts, lengths[which], addresses)

    def _fan_out(self, runs: Runs) -> tuple[Numbers, Numbers]:
        """Each run's number, once for each of its targets, and those targets."""
        which, nth = repeated(self._counts[runs.arrays])
        firsts = np.cumsum(self._counts) - self._counts
        return which, self._targets[firsts[runs.arrays[which]] + nth]


def _check_writable(nest: Nest, distinct: list[int]) -> None:
    targets = [nest.views[array] for array in distinct]
    for array, target in zip(distinct, targets, strict=True):
        try:
            checks.check_pair(target, target)
        except ValueError as error:
            raise ValueError(f"in into, {name(nest.paths[array])}: {error}") from None


def _layers(manifest: Manifest, nest: Nest, aliases: Numbers) -> Numbers:
    """Arrays that overlap as the publisher's do get the same bytes, but in separate transfers."""
    layers = np.zeros_like(aliases)
    for first, second in sorted(nest.overlaps(aliases)):
        a, b = sorted((first, second), key=lambda array: int(manifest.aliases[array]))
        if manifest.overlaps.get((manifest.aliases[a], manifest.aliases[b])) != nest.relation(a, b):
            raise ValueError(
                f"in into, {name(nest.paths[first])} and {name(nest.paths[second])} overlap, and "
                "not as the publisher's do; give each array its own memory, or tie them"
            )
        layers[second] = max(layers[second], layers[first] + 1)
    return layers


def _bytes(view: View) -> NDArray[np.uint8]:
    return P2PBuffer(views.dense(view, np.dtype(np.uint8), (view.nbytes,))).numpy()
