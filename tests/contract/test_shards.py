"""Arrays that are cut in one way by their publisher's ranks, and in another by each subscriber."""

import contextlib
import itertools
import uuid

import ml_dtypes
import numpy as np
import pytest
from helpers import LIMIT, same, strided
from hypothesis import given, settings
from hypothesis import strategies as st

import peerlane as pl

SHAPES = st.lists(st.integers(0, 7), max_size=3).map(tuple)
LAYOUTS = {
    "dense": lambda array: array[0, ...],
    "gaps": lambda array: array[1, ...][..., ::-1] if array.ndim > 1 else array[1, ...],
}


@st.composite
def boxes(draw, shape):
    return tuple(slice(*sorted(draw(st.integers(0, n)) for _ in "ab")) for n in shape)


@st.composite
def tilings(draw, shape):
    """Boxes that cover an array: a grid, and then some that repeat or overlap its cells."""
    edges = [[0, *sorted(draw(st.lists(st.integers(0, n), max_size=2))), n] for n in shape]
    grid = list(itertools.product(*([slice(*p) for p in itertools.pairwise(e)] for e in edges)))
    return grid + draw(st.lists(st.sampled_from(grid) | boxes(shape), max_size=2))


class Piece:
    """One box of an array, in memory of its own."""

    def __init__(self, fabric, device, box, whole, layout):
        self.fabric, self.box, self.pick = fabric, (*box, ...), LAYOUTS[layout]
        self.memory = fabric.buffers.create(
            np.zeros((2, *whole[self.box].shape), whole.dtype), device
        )
        self.array = self.memory[0] if layout == "dense" else strided(self.memory, self.pick)
        self.shard = pl.Shard(self.array, [side.start for side in box], whole.shape)

    def write(self, whole):
        self.fabric.scheduler.schedule(whole[self.box].copy(), self.array).result(LIMIT)

    def holds(self, whole):
        expected = np.zeros_like(self.memory.numpy())
        self.pick(expected)[...] = whole[self.box]
        return same(self.memory, expected)


def as_pytree(pieces):
    return {key: pl.Shards(*(each.shard for each in own)) for key, own in pieces.items() if own}


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_any_cuts_on_both_sides_give_the_plain_arrays(fabric, device, dtype):
    is_cast, on_host = dtype is not np.float32, device.capabilities.host_accessible
    if is_cast and not on_host:
        pytest.importorskip("torch").cuda.is_available() or pytest.skip("a GPU's cast is PyTorch's")
    # The array interface has no name for bfloat16.
    target_layouts = ["dense"] if is_cast and not on_host else list(LAYOUTS)

    @settings(max_examples=settings().max_examples // 2)
    @given(st.data())
    def follow(data):
        draw, random, name = data.draw, np.random.default_rng(0), uuid.uuid4().hex
        shapes = draw(st.dictionaries(st.sampled_from("abc"), SHAPES, min_size=1))
        plain = {key: np.array(random.normal(size=shape), "f4") for key, shape in shapes.items()}
        ranks = [{key: [] for key in plain} for _ in range(draw(st.integers(1, 3)))]
        for key, whole in plain.items():
            for box in draw(tilings(whole.shape)):
                piece = Piece(fabric, device, box, whole, draw(st.sampled_from(list(LAYOUTS))))
                piece.write(whole)
                ranks[draw(st.integers(0, len(ranks) - 1))][key].append(piece)
        wanted = {
            key: [
                Piece(
                    fabric, device, box, whole.astype(dtype), draw(st.sampled_from(target_layouts))
                )
                for box in draw(st.lists(boxes(whole.shape), min_size=1, max_size=2))
            ]
            for key, whole in plain.items()
        }
        options = {"ranks": len(ranks), "dtype": dtype, "delta": draw(st.booleans())}
        with contextlib.ExitStack() as stack:
            publishers = [
                stack.enter_context(
                    pl.publish(as_pytree(own), name, rank=n, fabric=fabric, **options)
                )
                for n, own in enumerate(ranks)
            ]
            cut = stack.enter_context(pl.subscribe(name, as_pytree(wanted), fabric=fabric))
            joined = stack.enter_context(pl.subscribe(name, fabric=fabric))
            for steps in [0, *draw(st.lists(st.integers(1, 3), max_size=2))]:
                for _ in range(steps):
                    changed = change_rows(draw, plain, ranks)
                    for publisher in publishers:
                        publisher.update(changed if draw(st.booleans()) else None, timeout=LIMIT)
                assert cut.pull(LIMIT) == joined.pull(LIMIT) == publishers[0].version
                for key, whole in plain.items():
                    assert all(piece.holds(whole.astype(dtype)) for piece in wanted[key])
                    assert same(joined.arrays[key], whole.astype(dtype))

    follow()


def change_rows(draw, plain, ranks):
    key = draw(st.sampled_from(sorted(plain)))
    count = plain[key].shape[0] if plain[key].shape else 0
    rows = sorted(draw(st.sets(st.integers(0, count - 1)))) if count else None
    plain[key][... if rows is None else rows] += 1
    for piece in (piece for own in ranks for piece in own[key]):
        piece.write(plain[key])
    return {key: rows}


def test_a_pull_reads_only_what_a_fused_weight_needs(fabric, device):
    q, k = (np.arange(n * 6, dtype="f4").reshape(n, 6) + n for n in (8, 4))
    fused = fabric.buffers.create(np.zeros((6, 6), "f4"), device)
    into = {"q": pl.Shard(fused[:4], (4, 0)), "k": pl.Shard(fused[4:], (2, 0))}
    with pl.publish({"q": q, "k": k}, fabric=fabric) as publisher:
        subscriber = pl.subscribe(publisher.handle, into, fabric=fabric)
        subscriber.pull(LIMIT)
        assert same(fused, np.vstack([q[4:], k[2:]]))
        q[[0, 5]] = -1
        publisher.update({"q": [0, 5]})
        subscriber.pull(LIMIT)
        assert same(fused, np.vstack([q[4:], k[2:]]))
        assert subscriber.statistics().bytes_moved == fused.nbytes + q[5].nbytes
