"""`to` and `prefetch`."""

import asyncio

import numpy as np
import pytest
import torch
from helpers import LIMIT, MIB, pattern, same, wait_until
from hypothesis import given
from hypothesis import strategies as st
from samples import Pair, Varied, assert_same
from torch.utils.data import DataLoader

import peerlane as pl
from peerlane.integrations.torch import ato, default_fabric, prefetch, to

BLOCK = torch.from_numpy(pattern((4, 3, 5, 16)))
VIEWS = [
    lambda t: t,
    lambda t: t.permute(0, 2, 3, 1),
    lambda t: t[1:, ::2],
    lambda t: t[0, 0, 0].expand(3, -1),
    lambda t: t[0, 1, 2, 1],
    lambda t: t[:0],
]
tensors = st.builds(
    lambda dtype, view: view(BLOCK.view(dtype)),
    st.sampled_from([torch.uint8, torch.int64, torch.bfloat16, torch.float8_e5m2, torch.cfloat]),
    st.sampled_from(VIEWS),
)
pytrees = st.recursive(
    tensors | st.sampled_from([None, 1, "text", b"bytes"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner)
        | st.builds(Pair, inner, inner)
        | st.dictionaries(st.sampled_from(["a", "b", 0]), inner)
    ),
    max_leaves=8,
)


@given(pytrees)
def test_a_pytree_comes_back_the_same(pytree):
    assert_same(to(pytree, "cpu:1"), pytree)


def test_elements_that_overlap_in_the_source_do_not_in_the_copy():
    windows = torch.arange(9).as_strided((3, 3), (2, 2))  # it spans as many elements as it has
    assert torch.equal(to(windows, "cpu:1").add_(1), windows + 1)


def test_a_bare_number_is_a_gpus():
    with pytest.raises(pl.DeviceError, match="cuda:99"):
        to(BLOCK, 99)


def test_a_state_dict_is_one_transfer_and_keeps_its_ties_and_formats(fabric):
    model = torch.nn.Sequential(*(torch.nn.Conv2d(4, 4, 3) for _ in "ab"), torch.nn.BatchNorm2d(4))
    model.to(memory_format=torch.channels_last)[1].weight = model[0].weight
    state = model.state_dict()
    moved = to(state, "cpu:1", fabric=fabric)
    assert_same(moved, state)
    assert (fabric.scheduler.statistics().transfers, moved._metadata) == (1, state._metadata)
    assert moved["0.weight"] is moved["1.weight"]
    assert moved["0.weight"].is_contiguous(memory_format=torch.channels_last)
    assert fabric.pool("cpu:1").statistics().active_buffers == len(state) - 1
    del moved
    assert fabric.pool("cpu:1").statistics().active_buffers == 0


def test_the_result_is_a_copy_outside_autograd():
    weight = torch.nn.Parameter(torch.ones(3))
    moved = to(weight, torch.device("cpu")).zero_()
    assert (type(moved), moved.requires_grad, weight.sum()) == (torch.Tensor, False, 3)


def test_other_arrays_become_tensors_where_pytorch_has_their_type(fabric):
    numbers, words = np.arange(6.0).reshape(2, 3), np.array(["a", "b"])
    arrays = numbers.T, numbers[::-1], numbers.astype(">f8"), fabric.buffers.create(numbers, "cpu")
    *moved, kept = to([*arrays, words], "cpu:1")
    assert_same(moved, [torch.tensor(np.array(each, "f8", order="C")) for each in arrays])
    assert kept is words


def test_tensors_that_are_not_plain_memory_come_along():
    sparse, conjugate = to([torch.eye(3).to_sparse(), torch.tensor([1j]).conj()], "cpu")
    assert (sparse.is_sparse, sparse.to_dense().trace(), conjugate) == (True, 3, -1j)


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2", "float4_e2m1fn_x2"])
def test_narrow_floats_keep_their_type_and_bits(fabric, name):
    if not hasattr(torch, name):
        pytest.skip("this PyTorch lacks the type")
    tensor = BLOCK.view(getattr(torch, name))
    queue = fabric.queues.create_queue("cpu:0", "cpu:1")
    queue.put(tensor)
    for moved in to(tensor, "cpu:1"), *prefetch([tensor], "cpu:1"), queue.get():
        assert moved.dtype == tensor.dtype
        assert torch.equal(moved.view(torch.uint8), BLOCK)


@pytest.mark.parametrize("call", [to, prefetch])
@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"device": "tpu"}, ValueError, "unknown device 'tpu'"),
        ({"device": "cpu", "priority": "now"}, ValueError, "priority must be one of"),
        ({"device": "cpu", "fabric": "cpu"}, TypeError, "must be a peerlane.Fabric"),
    ],
)
def test_wrong_arguments_are_refused(call, arguments, error, message):
    with pytest.raises(error, match=message):
        call([torch.ones(1)], **arguments)


def test_a_pytree_that_does_not_fit_leaves_nothing_allocated():
    with pl.Fabric(["cpu:1"], memory_limit=3 * MIB) as small:
        with pytest.raises(pl.OutOfMemoryError):
            to([torch.ones(MIB // 4) for _ in range(4)], "cpu:1", fabric=small)
        assert small.pool("cpu:1").statistics().allocated_bytes == 0


def test_closing_the_default_fabric_spares_its_tensors_and_later_calls():
    ones = to(torch.ones(MIB), "cpu:1")
    default_fabric().close()
    assert to(ones, "cpu:1").sum() == MIB


def test_prefetch_stands_in_for_its_loader():
    loader = DataLoader(Varied(), 4, collate_fn=lambda items: [item["image"] for item in items])
    ahead = prefetch(loader, "cpu:1")
    assert (len(ahead), repr(ahead)) == (3, "<prefetch of a DataLoader to cpu:1>")
    assert_same([list(ahead), list(ahead)], [list(loader)] * 2)
    assert list(prefetch([], "cpu:1")) == []


def test_the_next_batch_moves_while_this_one_is_in_use(fabric, gate):
    late = fabric.buffers.create(np.zeros(MIB), "cpu:0")
    fabric.scheduler.schedule(np.ones(MIB), late, after=gate)
    batches = iter(prefetch([torch.ones(1), late], "cpu:1", fabric=fabric))
    assert next(batches) == 1  # which has not waited for the second
    assert fabric.scheduler.pending_count == 2
    gate.set_result(None)
    wait_until(lambda: fabric.scheduler.pending_count == 0)
    assert next(batches).sum() == MIB


def reusing_and_failing():
    batch = torch.empty(MIB)
    for number in range(3):
        yield batch.fill_(number)
    raise KeyError("the disk has gone")


@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_loader_may_reuse_its_memory_and_its_error_costs_no_batch(asynchronous):
    ahead, seen = prefetch(reusing_and_failing(), "cpu:1"), []

    async def drain():
        async for batch in ahead:
            seen.append(batch)

    with pytest.raises(KeyError, match="the disk has gone"):
        asyncio.run(drain()) if asynchronous else seen.extend(ahead)
    assert [batch.unique().tolist() for batch in seen] == [[0], [1], [2]]


def test_ato_leaves_the_loop_free_and_can_be_cancelled(fabric, gate):
    late = fabric.buffers.create(np.zeros(MIB), "cpu:0")
    fabric.scheduler.schedule(np.ones(MIB), late, after=gate)

    async def main():
        doomed, spared = (asyncio.create_task(ato(late, "cpu:1", fabric=fabric)) for _ in "ab")
        async with asyncio.timeout(LIMIT):
            await asyncio.to_thread(wait_until, lambda: fabric.scheduler.pending_count == 3)
            doomed.cancel()
            await asyncio.wait([doomed])
            gate.set_result(None)
            return await spared

    assert asyncio.run(main()).sum() == MIB
    assert fabric.scheduler.statistics().cancelled == 1


@pytest.mark.gpu
def test_batches_go_to_a_gpu_and_back(fabric):
    batches = [[view(BLOCK + number) for view in VIEWS] for number in range(3)]
    for there, batch in zip(prefetch(batches, 0, fabric=fabric), batches, strict=True):
        assert {pl.wrap(each).device.id for each in there if each.nbytes} == {"cuda:0"}
        assert same(pl.wrap(there[1]), batch[1])
        assert_same(to(there, "cpu", fabric=fabric), batch)
