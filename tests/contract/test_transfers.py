"""What each kind of request copies, and what it refuses."""

import tracemalloc
from itertools import product

import numpy as np
import pytest
import torch
from helpers import KIB, LIMIT, MIB, pattern, same, strided

import peerlane as pl

KINDS = ["direct", "host_staged", "streaming", "memory_mapped"]


@pytest.mark.parametrize("kind", ["auto", *KINDS])
def test_every_kind_copies_its_range_and_nothing_else(fabric, scheduler, ends, kind):
    here, there = ends
    if kind == "direct" and not fabric.buffers.connect(here.device, there.device):
        with pytest.raises(ValueError, match="not possible"):
            scheduler.schedule(here.empty(1), there.empty(1), strategy=kind)
        return
    for size, verify in product([0, 1, 4 * KIB + 1, 200 * KIB, 9 * MIB + 13], [False, True]):
        sent, expected = pattern(size + 10), pattern(size + 20, seed=1)
        source, target = here.create(sent), there.create(expected)
        strategy = pl.TransferStrategy(kind.upper(), verify=verify)
        transfer = scheduler.schedule(source, target, 3, 7, size, strategy)
        assert transfer.result(LIMIT) is None
        expected[7 : 7 + size] = sent[3 : 3 + size]
        assert same(target, expected)
        assert (transfer.done(), transfer.progress) == (True, 1)
        assert kind in ("auto", transfer.plan.kind)
        assert target.transfer is transfer


def test_strided_arrays_give_what_contiguous_ones_give(scheduler, ends):
    picks = [
        lambda array: array[:40, :30],
        lambda array: array[::2, ::2],
        lambda array: array[:30, :40].swapaxes(0, 1),
        lambda array: array[::-2, 30:],
    ]
    for width, taken, placed in product([1, 1500], picks, picks):
        sent, expected = pattern((80, 60, width), "u2"), np.zeros((80, 60, width), "u2")
        source, target = ends[0].create(sent), ends[1].create(expected)
        scheduler.schedule(strided(source, taken), strided(target, placed))
        placed(expected)[:] = taken(sent)
        assert same(target, expected)


def test_a_plan_shows_its_route(fabric, scheduler):
    source, target = (fabric.buffers.create_empty(id, MIB) for id in ("cpu:1", "cpu:2"))
    direct = scheduler.schedule(source, target).plan
    staged = scheduler.schedule(source, target, strategy=pl.TransferKind.HOST_STAGED).plan
    assert [edge[:2] for edge in direct.routes[0].edges] == [("cpu:1", "cpu:2")]
    assert [edge[:2] for edge in staged.routes[0].edges] == [("cpu:1", "cpu:0"), ("cpu:0", "cpu:2")]
    assert direct.seconds == pytest.approx(MIB / direct.gb_per_s / 1e9)
    assert staged.gb_per_s <= staged.bound_gb_per_s


def test_a_small_copy_is_done_when_the_call_returns(scheduler):
    for size in (4 * KIB, 4 * KIB, 128 * KIB):
        target = np.zeros(size, np.uint8)
        assert scheduler.schedule(pattern(size), target).done()
        assert same(target, pattern(size))


def test_a_strided_array_is_not_copied_whole_first(scheduler):
    source, target = pattern((2048, 2048), "u4").T, np.zeros((2048, 4096), "u4")[::-1, ::2]
    tracemalloc.start()
    scheduler.schedule(source, target).result(LIMIT)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < source.nbytes / 4
    assert np.array_equal(target, source)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shift", [-5 * MIB, -1, 0, 1, 5 * MIB])
def test_a_copy_onto_itself_behaves_like_memmove(fabric, scheduler, device, shift, kind):
    expected = pattern(20 * MIB)
    buffer, start, count = fabric.buffers.create(expected, device).wait(), 5 * MIB, 10 * MIB - 3
    before = scheduler.statistics().bytes
    transfer = scheduler.schedule(buffer, buffer, start, start + shift, count, kind)
    expected[start + shift :][:count] = expected[start:][:count].copy()
    assert same(buffer, expected)
    assert "overlap" in transfer.plan.reason
    assert scheduler.statistics().bytes - before == count


def test_a_matrix_can_be_transposed_in_place(fabric, scheduler, device):
    matrix = fabric.buffers.create(pattern((700, 700), "u2"), device)
    scheduler.schedule(strided(matrix, np.transpose), matrix)
    assert same(matrix, pattern((700, 700), "u2").T)


def test_blocks_move_for_each_layer_along_a_pair_of_axes(scheduler, ends):
    layers = [pattern((2, 40, 64), dtype, seed) for seed, dtype in enumerate(["i2", "i8"])]
    sources = [ends[0].create(layer) for layer in layers]
    targets = [ends[1].create(np.zeros((30, 2, 64), layer.dtype)) for layer in layers]
    taken, placed = torch.tensor([5, 6, 7, 39, 5]), [10, 11, 12, 0, 29]
    before = scheduler.statistics().transfers
    scheduler.schedule_blocks(sources, targets, taken, placed, axis=(-2, 0)).result(LIMIT)
    for layer, target in zip(layers, targets, strict=True):
        expected = np.zeros(target.shape, target.dtype)
        expected[placed] = layer[:, taken].swapaxes(0, 1)
        assert same(target, expected)
    assert scheduler.statistics().transfers == before + 1


def test_a_hundred_thousand_blocks_are_one_call(scheduler, ends, gate):
    source, target = ends[0].create(pattern((100_000, 24))), ends[1].empty((100_000, 24))
    taken = np.random.default_rng(0).permutation(100_000)
    expected = source.numpy()[taken]
    transfer = scheduler.schedule_blocks(source, target, taken, range(100_000), after=gate)
    taken[:] = 0  # the lists were read at the call
    gate.set_result(None)
    transfer.result(LIMIT)
    assert same(target, expected)


def test_blocks_can_be_swapped_within_a_buffer(fabric, scheduler, device):
    cache = fabric.buffers.create(pattern((4, 1000)), device)
    swap = scheduler.schedule_blocks(cache, cache, [0, 1], [1, 0])
    apart = scheduler.schedule_blocks(cache, cache, [0], [3])
    assert same(cache, pattern((4, 1000))[[1, 0, 2, 1]])
    assert ("overlap" in swap.plan.reason, "overlap" in apart.plan.reason) == (True, False)


def test_a_broadcast_is_one_transfer(fabric, scheduler, device):
    source = fabric.buffers.create(pattern(3 * MIB), device)
    columns = np.zeros((3 * MIB, 2), np.uint8)
    devices = [each for each in pl.devices() if each.kind in ("cpu", device.kind)]
    targets = [fabric.buffers.create_empty(each, source.shape) for each in devices]
    transfer = scheduler.broadcast(source, [*targets, *columns.T, source])
    transfer.result(LIMIT)
    assert all(same(target, pattern(3 * MIB)) for target in [*targets, *columns.T, source])
    assert {target.transfer for target in targets} == {transfer}
    counts = scheduler.statistics()
    assert (counts.transfers, counts.bytes) == (2, (len(targets) + 4) * 3 * MIB)


def test_nothing_to_move_is_done_at_once(scheduler):
    array = pattern((2, 2))
    for transfer in (
        scheduler.broadcast(array, []),
        scheduler.schedule_blocks(array, array, [], []),
    ):
        assert (transfer.done(), transfer.progress, transfer.plan.seconds) == (True, 1, 0)


def closed():
    buffer = pl.wrap(np.ones((4, 2), "i4"))
    buffer.close()
    return buffer


def repeating(target):
    return np.lib.stride_tricks.as_strided(target, (4, 2), (4, 4))


ONES = np.ones((4, 2), "i4")
OBJECTS = np.array([None, None])
REFUSALS = [
    (lambda s, t: s.schedule(ONES, t, 1, 0, 8), IndexError, "1 to 9.*source of 8"),
    (lambda s, t: s.schedule(ONES, t, 9), IndexError, "9.*source of 8"),
    (lambda s, t: s.schedule(ONES, t, 0, 1), IndexError, "1 to 9.*target of 8"),
    (lambda s, t: s.schedule(ONES, t, 0, 2**64, 1), IndexError, str(2**64)),
    (lambda s, t: s.schedule(ONES, t, -1), ValueError, "source offset.*-1"),
    (lambda s, t: s.schedule(ONES, t, count=-1), ValueError, "count.*-1"),
    (lambda s, t: s.schedule(ONES, t, count=1.0), TypeError, "count.*1.0"),
    (lambda s, t: s.schedule(ONES, t, None), TypeError, "source offset.*None"),
    (lambda s, t: s.schedule(ONES.view("f4"), t), TypeError, "float32.*int32"),
    (lambda s, t: s.schedule(ONES.astype(">i4"), t), TypeError, ">i4.*int32"),
    (lambda s, t: s.schedule(OBJECTS, OBJECTS.copy()), TypeError, "object"),
    (lambda s, t: s.schedule(ONES, np.broadcast_to(t, t.shape)), ValueError, "read-only"),
    (lambda s, t: s.schedule(ONES, repeating(t)), ValueError, "share memory"),
    (lambda s, t: s.schedule(closed(), t), pl.ClosedError, "is closed"),
    (lambda s, t: s.schedule(None, t), TypeError, "NoneType"),
    (lambda s, t: s.schedule(ONES, t, priority="urgent"), ValueError, "critical.*urgent"),
    (lambda s, t: s.schedule(ONES, t, strategy="fast"), ValueError, "direct.*fast"),
    (lambda s, t: s.schedule(ONES, t, strategy=[]), TypeError, "kind"),
    (lambda s, t: s.schedule(ONES, t, strategy="multipath"), ValueError, "several routes"),
    (lambda s, t: s.schedule(ONES, t, after=[3]), TypeError, "after=.*3"),
    (lambda s, t: s.schedule(ONES, t, after=ONES), TypeError, "after="),
    (lambda s, t: s.schedule(ONES, t, after=pl.wrap(t)), TypeError, "after=.*P2PBuffer"),
    (lambda s, t: s.schedule(ONES, t, stream=1), ValueError, "CUDA"),
    (lambda s, t: s.schedule_blocks(ONES, t, [0, 1], [2, 2]), ValueError, "block 2 is repeated"),
    (lambda s, t: s.schedule_blocks(ONES, t, [0, 4], [0, 1]), IndexError, "source block 4"),
    (lambda s, t: s.schedule_blocks(ONES, t, [0, 1], [0, -1]), IndexError, "target block -1"),
    (lambda s, t: s.schedule_blocks(ONES, t, [0], [0, 1]), ValueError, "1 source.*2 target"),
    (lambda s, t: s.schedule_blocks(ONES, t, [0.0], [0]), TypeError, "float64"),
    (lambda s, t: s.schedule_blocks(ONES, t, [True], [0]), TypeError, "bool"),
    (lambda s, t: s.schedule_blocks(ONES, t, [0], [0], axis=2), IndexError, "axis 2"),
    (lambda s, t: s.schedule_blocks(ONES, t, [0], [0], axis=(1, 0)), ValueError, r"\(4,\).*\(2,\)"),
    (lambda s, t: s.schedule_blocks([ONES] * 2, [t], [0], [0]), ValueError, "2 sources for 1"),
    (lambda s, t: s.schedule_blocks([ONES] * 2, [t, t], [0], [0]), ValueError, "0 and 1 share"),
    (lambda s, t: s.broadcast(ONES, [t, np.ones(7, "i4")]), IndexError, "target of 7"),
    (lambda s, t: s.broadcast(ONES, [t, t]), ValueError, "0 and 1 share"),
    (lambda s, t: s.broadcast(ONES[0], t), TypeError, "list of buffers"),
]


@pytest.mark.parametrize(("call", "error", "message"), REFUSALS, ids=[row[2] for row in REFUSALS])
def test_a_wrong_request_is_refused_before_a_byte_moves(scheduler, call, error, message):
    scheduler.schedule(ONES, ONES.copy())  # from now on, tiny copies take their short way
    target = np.zeros((4, 2), "i4")
    with pytest.raises(error, match=message):
        call(scheduler, target)
    assert (scheduler.pending_count, scheduler.statistics().transfers) == (0, 1)
    assert not target.any()
