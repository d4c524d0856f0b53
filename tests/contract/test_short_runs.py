"""Random layouts against NumPy. On GPUs the kernels copy them, unless they are turned off."""

import os

import numpy as np
from helpers import KIB, LIMIT, pattern, same, strided

import peerlane as pl

SIZE = 192 * KIB  # of the memory around each array, all of which is compared
TYPES = ["u1", "u2", "u4", "u8", "c16", "V3", "V6"]


def check_kernel_use(ends, plans):
    on_gpus = any(end.device.kind == "cuda" for end in ends)
    share = np.mean(["a kernel copies" in plan.reason for plan in plans])
    if on_gpus and os.environ.get("PEERLANE_KERNELS") != "0":
        assert share > 0.5, plans[-1].reason
    else:
        assert share == 0


def random_strategy(rng):
    """Chunks of an odd size start and end inside runs, and even inside elements."""
    return pl.TransferStrategy(chunk_size=rng.choice([None, None, 4096, 5000, 7777]))


def random_view(rng, dtype):
    """Returns a function from an array of bytes to a sliced, reversed and permuted view of it."""
    rank = int(rng.choice([1, 2, 2, 2, 3, 3, 4, 9]))
    longest = max(2, int((SIZE / 2 / dtype.itemsize) ** (1 / rank)))
    shape = rng.integers(max(2, longest // 2), longest, rank, endpoint=True)
    is_aligned = rng.random() < 0.5
    shape = np.where(is_aligned & (shape > 16), shape // 16 * 16, shape)
    start = 0 if is_aligned else int(rng.integers(32))
    steps = rng.choice([1, 1, 1, -1, 2, -3] if rank < 9 else [1, -1], rank)
    slices = tuple(slice(None, None, step) for step in steps)
    order = rng.permutation(rank) if rng.random() < 0.6 else range(rank)

    def pick(memory):
        elements = memory[start : start + shape.prod() * dtype.itemsize].view(dtype)
        return elements.reshape(shape)[slices].transpose(order)

    return pick


def test_strided_arrays_of_any_shape_and_alignment(scheduler, ends):
    rng, sent, expected = np.random.default_rng(0), pattern(SIZE), pattern(SIZE, seed=1)
    source, target, plans = ends[0].create(sent).wait(), ends[1].create(expected).wait(), []
    for _ in range(80):
        dtype = np.dtype(rng.choice(TYPES))
        taken, placed = random_view(rng, dtype), random_view(rng, dtype)
        count = min(taken(sent).size, placed(sent).size, 6000)
        first, at = (
            int(rng.integers(pick(sent).size - count + 1) * rng.integers(2))
            for pick in (taken, placed)
        )
        arrays = strided(source, taken), strided(target, placed)
        transfer = scheduler.schedule(*arrays, first, at, count, random_strategy(rng))
        transfer.result(LIMIT)
        plans.append(transfer.plan)
        indices = np.unravel_index(np.arange(at, at + count), placed(sent).shape)
        placed(expected)[indices] = taken(sent).ravel()[first : first + count]
        assert same(target, expected)
    check_kernel_use(ends, plans)


def test_blocks_of_any_size_and_alignment_in_any_number_of_layers(scheduler, ends):
    rng, sent, expected = np.random.default_rng(1), pattern(8 * SIZE), pattern(8 * SIZE, seed=1)
    source, target, plans = ends[0].create(sent).wait(), ends[1].create(expected).wait(), []
    for width in [1, 2, 3, 15, 16, 17, 24, 100, 512, 1000, 2048, 4096, 8193, 9000] * 2:
        layers, halves = int(rng.choice([1, 3, 6])), int(rng.integers(1, 3))
        blocks = min(300, (len(sent) - 16) // (layers * halves * width))
        shape, starts = (layers, halves, blocks, width), rng.choice([0, 0, 1, 2, 4, 8, 13], 2)
        caches = [
            memory[start : start + np.prod(shape)].reshape(shape)
            for memory, start in zip((source, target, sent, expected), [*starts] * 2, strict=True)
        ]
        # The first ten are neighbours at both ends, and merge.
        placed = [*range(10), *10 + rng.permutation(blocks - 10)[: blocks // 2]]
        taken = [*range(10), *rng.integers(blocks, size=len(placed) - 10)]
        arrays = ([cache[layer] for layer in range(layers)] for cache in caches[:2])
        transfer = scheduler.schedule_blocks(
            *arrays, taken, placed, axis=1, strategy=random_strategy(rng)
        )
        transfer.result(LIMIT)
        plans.append(transfer.plan)
        caches[3][:, :, placed] = caches[2][:, :, taken]
        assert same(target, expected)
    check_kernel_use(ends, plans)


def test_many_arrays_of_very_different_sizes(scheduler, ends):
    rng, sent, expected = np.random.default_rng(2), pattern(8 * SIZE), pattern(8 * SIZE, seed=1)
    source, target = ends[0].create(sent), ends[1].create(expected)
    sizes = rng.permutation([*rng.integers(1, 2000, 200), 300 * KIB + 1])
    taken = [slice(at := rng.integers(len(sent) - size), at + size) for size in sizes]
    stops = np.cumsum(sizes + rng.integers(3, size=len(sizes)))
    placed = [slice(stop - size, stop) for stop, size in zip(stops, sizes, strict=True)]
    transfer = scheduler.schedule_many([source[i] for i in taken], [target[i] for i in placed])
    for i, j in zip(taken, placed, strict=True):
        expected[j] = sent[i]
    assert same(target, expected)
    check_kernel_use(ends, [transfer.plan])
