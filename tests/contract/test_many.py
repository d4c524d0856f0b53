"""`schedule_many`: any number of arrays as one transfer."""

import itertools

import numpy as np
import pytest
from helpers import KIB, LIMIT, MIB, pattern, same, strided
from hypothesis import given
from hypothesis import strategies as st

import peerlane as pl
from peerlane._arrays.buffer import view_of
from peerlane._transfer import checks


@pytest.mark.parametrize("strategy", [None, pl.TransferStrategy(chunk_size=1001, verify=True)])
def test_each_array_reaches_its_target(scheduler, ends, strategy):
    here, there = ends
    kinds = [((), "f8"), (0, "u1"), (3, "i2"), ((5, 7), "c16"), (70 * KIB + 1, "u1")]
    sent = [pattern(*kind, seed=seed) for seed, kind in enumerate(kinds * 3)]
    sources = list(map(here.create, sent))
    targets = [there.empty(array.shape, array.dtype) for array in sent]
    wide = pattern((8, 8), "u2")
    sources += [strided(here.create(wide), lambda array: array[:, ::2]), wide]
    targets += [there.empty((8, 4), "u2"), np.zeros((8, 16), "u2")[:, ::2]]
    transfer = scheduler.schedule_many(sources, iter(targets), strategy=strategy)
    transfer.result(LIMIT)
    assert all(map(same, targets, [*sent, wide[:, ::2], wide]))
    assert targets[0].transfer is transfer


def test_it_is_ordered_by_the_bytes_of_each_array(scheduler, ends, gate):
    here, there = ends
    sources = [here.create(pattern(KIB, seed=seed)) for seed in range(3)]
    whole = there.create(np.zeros(5 * KIB, "u1")).wait(LIMIT)
    first, gap, last = whole[:KIB], whole[2 * KIB : 3 * KIB], whole[4 * KIB :]
    many = scheduler.schedule_many(sources[:2], [first, last], after=gate)
    scheduler.schedule(sources[2], gap).result(LIMIT)
    copy = here.create(last)
    assert (many.done(), copy.transfer.done()) == (False, False)
    gate.set_result(None)
    assert same(copy, sources[1])


def test_it_keeps_every_array_alive(scheduler, gate):
    targets = [np.zeros(MIB, "u1") for _ in range(4)]
    transfer = scheduler.schedule_many(
        (pattern(MIB, seed=n) for n in range(4)), targets, after=gate
    )
    litter = [np.ones(MIB, "u1") for _ in range(8)]
    gate.set_result(litter)
    transfer.result(LIMIT)
    assert all(same(target, pattern(MIB, seed=n)) for n, target in enumerate(targets))


def test_wrong_pairs_are_refused_before_a_byte_moves(scheduler):
    ones, a, b = np.ones(4), np.zeros(4), np.zeros(4)
    for sources, targets, error, message in [
        ([ones], [a, b], ValueError, "1 sources for 2 targets"),
        ([ones, ones.astype("f4")], [a, b], TypeError, "in pair 1, the source is float32"),
        ([ones, ones], [a, b[:3]], IndexError, "in pair 1"),
        ([ones, ones], [a, a], ValueError, "targets 0 and 1 share"),
        ([ones, a], [a, b], ValueError, "source 1 and target 0 share"),
        (ones, [a], TypeError, "sources must be a list"),
    ]:
        with pytest.raises(error, match=message):
            scheduler.schedule_many(sources, targets)
    assert not a.any()
    assert scheduler.schedule_many([], []).result(LIMIT) is None


def test_a_repeated_source_and_columns_need_no_look_at_each_pair(scheduler, monkeypatch):
    looks, matrix = [], np.zeros((8, 500))
    monkeypatch.setattr(checks, "share_bytes", lambda *pair: looks.append(pair))
    scheduler.schedule_many([np.arange(8.0)] * 500, list(matrix.T)).result(LIMIT)
    assert (looks, matrix.sum()) == ([], 28 * 500)


@given(st.integers(0, 1 << 30), st.none() | st.integers(0, 24))
def test_shared_bytes_are_found_among_any_slices(seed, across):
    random, cube = np.random.default_rng(seed), np.zeros((7, 6, 40), "u2")

    def cut(extent):
        start = random.integers(extent)
        return slice(start, random.choice([start + 1, start + 3, extent]), random.integers(1, 4))

    shapes = [cube, cube[::-1], cube[..., ::-1], cube.reshape(-1)[20:-20].reshape(41, 1, 40)]
    arrays = [(each := shapes[n])[tuple(map(cut, each.shape))] for n in random.integers(4, size=24)]
    expected = [
        (i, j)
        for i, j in itertools.combinations(range(24), 2)
        if (across is None or i < across <= j) and np.shares_memory(arrays[i], arrays[j])
    ]
    assert sorted(checks.sharing_pairs(list(map(view_of, arrays)), across=across)) == expected
