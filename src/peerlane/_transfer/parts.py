"""Turns each kind of request into the parts of a native job.

Where a request would overwrite bytes that it has yet to read, they go through scratch memory first,
so the result is as if the whole source had been read before any of it was written.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from peerlane._arguments import MIB
from peerlane._arrays import views
from peerlane._arrays.buffer import is_streaming, view_of
from peerlane._arrays.foreign import Several
from peerlane._devices.device import remote_among
from peerlane._devices.host import host_device
from peerlane._memory.pools import Pools
from peerlane._native import Blocks, Part, View, block_part, joined_part, range_part, runs_part
from peerlane._transfer import checks
from peerlane._transfer.blocks import BlockRequest
from peerlane._transfer.bundles import LOOSE, Bundle, Numbers, Starts
from peerlane._transfer.kernels import ListedRuns
from peerlane._transfer.router import Router, unforced
from peerlane._transfer.routes import PlannedRoute
from peerlane._transfer.staging import has_gpu
from peerlane._transfer.strategy import StrategyLike, TransferStrategy

_WINDOW = 4 * MIB  # the scratch memory of a contiguous copy onto itself
_MANY_RUNS = 16  # from one file. They share a part, where fewer get one each
_SHORTEST_JOINED_RUN = 256  # a joined part lists each run
_MOST_CACHED = 32 * MIB  # beyond this, scratch memory goes back to the system after its transfer


class Ranges(NamedTuple):
    """Ranges to copy between two arrays of bytes."""

    source: View
    target: View
    rows: list[tuple[int, int, int]]
    """For each: the source's offset, the target's, and the size."""
    strategy: StrategyLike = None


class PartBuilder:
    def __init__(self, router: Router, scratch_pools: Pools) -> None:
        self._router, self._scratch_pools = router, scratch_pools

    def for_range(
        self,
        source_buffer: Any,
        target_buffer: Any,
        source_offset: int,
        target_offset: int,
        count: int | None,
        strategy: StrategyLike,
    ) -> list[Part]:
        source, target = view_of(source_buffer), view_of(target_buffer)
        checks.check_pair(source, target)
        source_offset, count = checks.checked_range("source", source.size, source_offset, count)
        target_offset, count = checks.checked_range("target", target.size, target_offset, count)
        incremental = is_streaming(target_buffer)
        if source.near(target):
            shift = target.address - source.address
            shift += (target_offset - source_offset) * source.dtype.itemsize
            if window := _scratch_elements(source, target, shift, count):
                scratch = self._scratch(source, (window,))
                inward = self._inward(source, scratch, strategy)
                outward = self._router.route(scratch, target, strategy, incremental)
                parts: list[Part] = []
                # As memmove does, start at the end that is moving away.
                for start in range(0, count, window)[:: -1 if shift > 0 else 1]:
                    n = min(window, count - start)
                    gather = range_part(inward, source, scratch, source_offset + start, 0, n)
                    deliver = range_part(outward, scratch, target, 0, target_offset + start, n)
                    parts += _in_sequence([gather], [deliver], first_phase=len(parts))
                return parts
        route = self._router.route(
            source, target, strategy, incremental, count * source.dtype.itemsize
        )
        return [range_part(route, source, target, source_offset, target_offset, count)]

    def for_broadcast(
        self, source_buffer: Any, target_buffers: Sequence[Any], strategy: StrategyLike
    ) -> list[Part]:
        source, targets = view_of(source_buffer), [view_of(each) for each in target_buffers]
        for target in targets:
            checks.check_pair(source, target)
            checks.checked_range("target", target.size, 0, source.size)
        checks.check_apart(targets)
        gathers = []
        if any(source.near(target) and checks.share_bytes(source, target) for target in targets):
            scratch = self._scratch(source, source.shape)
            route = self._inward(source, scratch, strategy)
            gathers.append(range_part(route, source, scratch, 0, 0, source.size))
            source = scratch
        streaming = {i for i, each in enumerate(target_buffers) if is_streaming(each)}
        routes = self._router.trees(source, targets, strategy, streaming)
        # Relays would gain nothing for several copies, which compete for the source's links.
        nbytes = source.nbytes if len(targets) == 1 else 0
        for_others = unforced(strategy) if routes else strategy
        for i, target in enumerate(targets):
            if i not in routes:
                routes[i] = self._router.route(source, target, for_others, i in streaming, nbytes)
        deliveries = [
            range_part(route, source, targets[i], 0, 0, source.size) for i, route in routes.items()
        ]
        return _in_sequence(gathers, deliveries)

    def for_blocks(self, request: BlockRequest, strategy: StrategyLike) -> list[Part]:
        taken, placed = Blocks(request.taken.array), Blocks(request.placed.array)
        length = len(request.taken.array)
        in_order = Blocks(np.arange(length)) if request.overwrites_its_source() else None
        gathers, deliveries = [], []
        for layer in request.layers:
            source, target, source_axis, target_axis, block_shape = layer
            count, blocks = length * math.prod(block_shape), taken
            runs = request.runs_like(layer) if has_gpu((source.device, target.device)) else None
            if in_order is not None:
                scratch = self._scratch(source, (length, *block_shape))
                listed = runs and ListedRuns(*runs, [source], [scratch])
                route = self._inward(source, scratch, strategy, listed)
                gathers.append(
                    block_part(route, source, scratch, source_axis, 0, taken, in_order, count)
                )
                source, source_axis, blocks = scratch, 0, in_order
            nbytes, listed = (
                count * source.dtype.itemsize,
                runs and ListedRuns(*runs, [source], [target]),
            )
            route = self._router.route(source, target, strategy, False, nbytes, listed)
            deliveries.append(
                block_part(route, source, target, source_axis, target_axis, blocks, placed, count)
            )
        if deliveries[1:] and not gathers and _are_small_and_remote(request, deliveries):
            sources = Several([each.source_owner for each in deliveries])
            targets = Several([each.target_owner for each in deliveries])
            deliveries = [joined_part(deliveries, sources, targets)]
        return _in_sequence(gathers, deliveries)

    def for_pairs(
        self, source_buffers: Sequence[Any], target_buffers: Sequence[Any], strategy: StrategyLike
    ) -> list[Part]:
        sources, targets = list(map(view_of, source_buffers)), list(map(view_of, target_buffers))
        checks.check_pairs(sources, targets)
        taken, placed = Starts.of_each(Bundle(sources)), Starts.of_each(Bundle(targets))
        return self.for_runs(taken, placed, taken.bundle.sizes, strategy)

    def for_ranges(self, ranges: Ranges) -> list[Part]:
        source, target, rows, strategy = ranges
        if len(rows) == 1:
            route = self._router.route(source, target, strategy, False, rows[0][2])
            return [range_part(route, source, target, *rows[0])]
        source_offsets, target_offsets, sizes = np.array(rows, np.int64).T
        first = np.zeros_like(sizes)
        taken = Starts(Bundle([source]), first, source_offsets)
        return self.for_runs(
            taken, Starts(Bundle([target]), first, target_offsets), sizes, strategy
        )

    def for_runs(
        self, taken: Starts, placed: Starts, sizes: Numbers, strategy: StrategyLike
    ) -> list[Part]:
        """The caller has checked the runs, of which no target overlaps a source."""
        sources, targets, parts = taken.bundle, placed.bundle, []
        source_kinds, files = _with_files(taken)
        samples, stand_ins = sources.samples + files, sources.stand_ins + files
        kinds = np.stack([source_kinds[taken.arrays], targets.kinds[placed.arrays]])
        is_loose = (kinds == LOOSE).any(axis=0)
        for run in np.flatnonzero(is_loose & (sizes > 0)).tolist():
            source, target = sources.views[taken.arrays[run]], targets.views[placed.arrays[run]]
            start, nbytes, itemsize = (
                int(taken.offsets[run]),
                int(sizes[run]),
                source.dtype.itemsize,
            )
            first = int(placed.offsets[run]) // target.dtype.itemsize
            route = self._router.route(source, target, strategy, False, nbytes)
            parts.append(
                range_part(route, source, target, start // itemsize, first, nbytes // itemsize)
            )
        pairings = np.where(is_loose | (sizes == 0), -1, kinds[0] * len(targets.samples) + kinds[1])
        for pairing in np.flatnonzero(np.bincount(pairings + 1)[1:]).tolist():
            (i, j), chosen = divmod(pairing, len(targets.samples)), pairings == pairing
            runs = taken.addresses()[chosen], placed.addresses()[chosen], sizes[chosen]
            nbytes = int(runs[2].sum())
            listed = ListedRuns(len(runs[2]), nbytes, taken.views(chosen), placed.views(chosen))
            route = self._router.route(
                samples[i], targets.samples[j], strategy, False, nbytes, listed
            )
            parts.append(runs_part(route, stand_ins[i], targets.stand_ins[j], *runs))
        return parts

    def _inward(
        self, source: View, scratch: View, strategy: StrategyLike, listed: ListedRuns | None = None
    ) -> PlannedRoute:
        """The way into scratch memory: the quickest, but verified if the transfer is."""
        verify = isinstance(strategy, TransferStrategy) and strategy.verify
        return self._router.route(
            source, scratch, TransferStrategy(verify=verify), False, 0, listed
        )

    def _scratch(self, like: View, shape: tuple[int, ...]) -> View:
        nbytes = math.prod(shape) * like.dtype.itemsize
        pool = self._scratch_pools.on(
            host_device(0) if like.device.capabilities.remote else like.device
        )
        counts = pool.statistics()
        pooled = counts.allocated_bytes - counts.pinned_bytes + nbytes <= _MOST_CACHED
        memory = view_of(pool.allocate(nbytes, pooled=pooled))
        return views.dense(memory, like.dtype, shape)


def _are_small_and_remote(request: BlockRequest, parts: list[Part]) -> bool:
    """Tells whether layers should share chunks, since each costs a round trip to another host."""
    route = parts[0].route
    if not (far := remote_among(*route.ends)) or any(each.route is not route for each in parts):
        return False
    for source, target, source_axis, target_axis, block_shape in request.layers:
        nbytes = len(request.taken.array) * math.prod(block_shape) * source.dtype.itemsize
        rows = (
            math.prod(source.shape[source_axis + 1 :]),
            math.prod(target.shape[target_axis + 1 :]),
        )
        shortest = min(min(rows) * source.dtype.itemsize, source.run, target.run)
        is_plain = (
            source.fd < 0 and target.fd < 0 and target.managed == request.layers[0][1].managed
        )
        if not (is_plain and 0 < nbytes < far.slot_size and shortest >= _SHORTEST_JOINED_RUN):
            return False
    return True


def _with_files(taken: Starts) -> tuple[Numbers, list[View]]:
    """Makes a kind of each file that gives many runs. Returns all arrays' kinds, and the files."""
    bundle, files = taken.bundle, list[View]()
    if len(taken.arrays) < _MANY_RUNS:
        return bundle.kinds, files
    kinds, runs = bundle.kinds.copy(), np.bincount(taken.arrays, minlength=len(bundle.kinds))
    for array in np.flatnonzero((runs >= _MANY_RUNS) & (kinds == LOOSE)).tolist():
        if (view := bundle.views[array]).fd >= 0 and view.contiguous:
            kinds[array] = len(bundle.samples) + len(files)
            files.append(view)
    return kinds, files


def _scratch_elements(source: View, target: View, shift: int, count: int) -> int:
    """How many elements a copy by `shift` bytes has to hold back at a time; 0 if none."""
    itemsize = source.dtype.itemsize
    if not (source.contiguous and target.contiguous):
        return count if checks.share_bytes(source, target) else 0
    return min(count, _WINDOW // itemsize or 1) if abs(shift) < count * itemsize else 0


def _in_sequence(gathers: list[Part], deliveries: list[Part], first_phase: int = 0) -> list[Part]:
    for part in gathers:
        part.sequence(first_phase, False)
    for part in deliveries:
        part.sequence(first_phase + 1, True)
    return gathers + deliveries
