"""PyTorch's CUDA tensors, on hardware or by `tests/stand_in/run --torch`.

The stand-in has few kernels, so values are made and compared on the host.
"""

import asyncio
import gc
import os
import threading

import numpy as np
import pytest
import stand_in
import torch
from helpers import GIB, LIMIT, MIB, pattern, same
from safetensors.torch import save_file

import peerlane as pl
from peerlane.integrations.torch import ato, default_fabric, load, prefetch, to

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="a CPU-only PyTorch"),
]

A_MOMENT = 200_000_000  # clock cycles: a tenth of a second
ONES = torch.ones(1024)


@pytest.fixture(autouse=True)
def fresh_caches():
    yield
    for index in range(torch.cuda.device_count()):
        torch.cuda.synchronize(index)
    gc.collect()
    default_fabric().close()
    torch.cuda.empty_cache()


@pytest.fixture
def second():
    if torch.cuda.device_count() < 2:
        pytest.skip("there is only one GPU")
    return torch.device("cuda:1")


def late_ones(tensor=None):
    """Zeros, which the current stream turns into ones in a moment."""
    tensor = torch.zeros(1024).cuda() if tensor is None else tensor
    torch.cuda._sleep(A_MOMENT)
    return tensor.add_(1)


def are_ones(*tensors):
    return all(torch.equal(tensor.cpu(), ONES) for tensor in tensors)


def side_stream():
    return torch.cuda.stream(torch.cuda.Stream())


# Streams and devices


def test_both_kinds_of_loop_over_prefetch_wait_for_the_callers_stream():
    def batches():
        return (late_ones() for _ in range(2))

    async def awaited():
        with side_stream():
            return [batch async for batch in prefetch(batches(), "cpu")]

    to(ONES.cuda(), "cpu")
    with side_stream():
        assert are_ones(*prefetch(batches(), "cpu"))
    assert are_ones(*asyncio.run(awaited()))


@pytest.mark.parametrize("call", ["ato", "acreate", "aput"])
def test_a_task_waits_for_the_stream_that_was_current_when_it_was_made(fabric, call):
    channel = fabric.queues.create_queue("cuda:0", "cpu:0")

    async def main():
        calls = {
            "ato": lambda tensor: ato(tensor, "cpu"),
            "acreate": lambda tensor: fabric.buffers.acreate(tensor, "cpu:0"),
            "aput": channel.aput,
        }
        await calls[call](ONES.cuda())  # a new link waits for all streams
        with side_stream():
            task = asyncio.ensure_future(calls[call](late_ones()))
        copy = await task
        return channel.get_many(2)[1] if call == "aput" else torch.from_dlpack(copy)

    assert are_ones(asyncio.run(main()))


def test_a_replica_waits_for_the_stream_on_which_its_source_was_written(fabric):
    table = torch.zeros(1024).cuda()
    replica = fabric.coherence.replicate(table, "cpu:0")
    fabric.coherence.synchronize(table)
    with side_stream(), fabric.coherence.write(table) as part:
        late_ones(torch.from_dlpack(part))
    with fabric.coherence.read(replica) as part:
        assert same(part, ONES)


def test_a_bare_cuda_is_pytorchs_current_gpu_in_any_thread(second):
    torch.empty(1, device=second)  # this leaves the driver on that GPU
    assert to(ONES, "cuda").device == torch.device("cuda:0")
    with torch.cuda.device(second):
        assert to(ONES, "cuda").device == asyncio.run(ato(ONES, "cuda")).device == second
    assert torch.cuda.current_device() == 0


def test_block_numbers_may_be_a_cuda_tensor(scheduler):
    source, target = torch.rand(8, 256), torch.zeros(8, 256).cuda()
    scheduler.schedule_blocks(source, target, torch.tensor([5, 2]).cuda(), [0, 7]).result(LIMIT)
    assert torch.equal(target.cpu()[[0, 7]], source[[5, 2]])


def test_tensors_cross_between_gpus_as_the_plan_says(fabric, second):
    """With expandable segments too, which PyTorch does not open to peers by itself."""
    fabric.buffers.create(fabric.buffers.create(ONES, "cuda:0"), second).wait()
    source, target = ONES.cuda(), torch.zeros(1024).to(second)
    fabric.scheduler.schedule(source, target).result(LIMIT)
    before = stand_in.peer_copies() if stand_in.active() else None
    transfer = fabric.scheduler.schedule(source, target.fill_(0))
    transfer.result(LIMIT)
    assert before is None or stand_in.peer_copies() - before == (transfer.plan.kind == "direct")
    assert are_ones(target)


def test_a_kernel_reaches_tensors_on_both_gpus(fabric, second):
    whole = torch.rand(128, 256)
    source, target = whole.cuda(), torch.zeros(256, 128).to(second)
    transfer = fabric.scheduler.schedule(source.T, target)
    transfer.result(LIMIT)
    assert torch.equal(target.cpu(), whole.T)
    assert ("a kernel copies" in transfer.plan.reason) == (os.getenv("PEERLANE_KERNELS") != "0")


# Whose memory


def loaded(tensor, folder):
    save_file({"weight": tensor}, folder / "model.safetensors")
    return load(folder / "model.safetensors", "cuda:0")["weight"]


@pytest.mark.parametrize(
    "move",
    [lambda host, _: to(host, 0), lambda host, _: next(iter(prefetch([host], 0))), loaded],
    ids=["to", "prefetch", "load"],
)
def test_a_result_is_pytorchs_own_memory(move, tmp_path):
    host, before = torch.rand(MIB), torch.cuda.memory_allocated()
    tensor = move(host, tmp_path)
    assert torch.cuda.memory_allocated() - before == host.nbytes
    assert (torch.equal(tensor.cpu(), host), tensor.untyped_storage().resizable()) == (True, True)
    del tensor
    assert torch.cuda.memory_allocated() == before


def test_a_call_with_a_fabric_keeps_to_its_pool(fabric):
    before = torch.cuda.memory_allocated()
    tensor = to(ONES, 0, fabric=fabric)
    assert fabric.pool("cuda:0").statistics().allocated_bytes == ONES.nbytes
    assert (torch.cuda.memory_allocated(), are_ones(tensor)) == (before, True)


def test_a_copy_overlaps_with_the_current_streams_kernels():
    to(ONES, 0)
    with side_stream():
        torch.cuda._sleep(20 * A_MOMENT)
        tensor = to(ONES, 0)
        assert not torch.cuda.current_stream().query()
    assert are_ones(tensor)


def test_a_dropped_result_is_not_overwritten_while_a_kernel_reads_it():
    with side_stream():
        tensor, seen = to(ONES, 0), torch.zeros(1024).cuda()
        torch.cuda._sleep(A_MOMENT)
        seen.copy_(tensor)
        del tensor
        to([torch.zeros(1024) for _ in range(4)], 0)
        assert are_ones(seen)


@pytest.mark.parametrize("pooled", [False, True])
def test_pytorch_on_another_gpu_can_write_a_result(fabric, second, pooled):
    if pooled and not torch.cuda.can_device_access_peer(0, 1):
        pytest.skip("without peer access, PyTorch copies only between its own allocations")
    tensor = to(torch.zeros(1024), second, fabric=fabric if pooled else None)
    assert are_ones(tensor.copy_(ONES.cuda()))


def test_running_out_is_peerlanes_error():
    larger_than_any_gpu = np.broadcast_to(np.uint8(0), 1024 * GIB)
    with pytest.raises(pl.OutOfMemoryError, match="cuda:0"):
        to(larger_than_any_gpu, 0)
    assert are_ones(to(ONES, 0))


def test_each_allocator_gives_way_to_the_other(run_program):
    code = """
        import torch
        from peerlane.integrations.torch import default_fabric, to
        with default_fabric() as fabric:
            most = torch.cuda.mem_get_info()[0] * 2 // 3
            torch.empty(most, dtype=torch.uint8, device=0)
            fabric.pool("cuda:0").allocate(most).close()
            print(torch.cuda.memory_reserved() < most)
            print(to(np.broadcast_to(np.zeros(MIB, "u1"), (most // MIB, MIB)), 0).is_cuda)
    """
    if not stand_in.active():
        pytest.skip("it fills the GPU, which other tests are using")
    assert run_program(code, STAND_IN_MEMORY=str(256 * MIB)).split() == ["True", "True"]


@pytest.mark.parametrize("dtype", ["int16", "bfloat16"])
def test_asarray_gives_a_buffers_values_and_keeps_its_memory(fabric, dtype):
    expected = torch.from_numpy(pattern((4, 256))).view(getattr(torch, dtype))
    tensor = torch.asarray(fabric.buffers.create(expected, "cuda:0"))
    fabric.buffers.create(torch.zeros_like(expected), "cuda:0").wait()
    assert tensor.is_cuda
    assert same(pl.wrap(tensor.cpu()), pl.wrap(expected))


# Queues


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool], ids=str)
@pytest.mark.parametrize("shape", [(), (0, 3), (3, 5), (2, 3, 4, 5)], ids=str)
@pytest.mark.parametrize("alone", [False, True])
def test_a_tensor_arrives_as_one(fabric, dtype, shape, alone):
    channel, host = (
        fabric.queues.create_queue("cuda:0", "cuda:0"),
        (torch.rand(shape) * 2).to(dtype),
    )
    if len(shape) == 4:
        host = host.to(memory_format=torch.channels_last)
    sent = host.cuda().requires_grad_(dtype.is_floating_point)
    channel.put(sent if alone else [sent])
    for arrived in (channel.peek(), channel.get()):
        tensor = arrived if alone else arrived[0]
        assert (tensor.device, tensor.requires_grad) == (sent.device, sent.requires_grad)
        assert (tensor.is_leaf, tensor._base, tensor.dtype) == (True, None, dtype)
        assert not host.numel() or tensor.stride() == host.stride()
        assert torch.equal(tensor.cpu(), host)


def test_a_queue_waits_for_the_senders_stream_and_the_receivers(fabric):
    channel, seen = fabric.queues.create_queue("cuda:0", "cuda:0"), torch.zeros(1024).cuda()
    zeros = torch.zeros(1024).cuda()
    channel.put(zeros), channel.get()
    with side_stream():
        channel.put(late_ones())
    with side_stream():
        received = channel.get()
        torch.cuda._sleep(A_MOMENT)
        seen.copy_(received)
        del received
        with side_stream():
            channel.put_many([zeros] * 4)
        assert are_ones(seen)


def report(tensors, replies):
    replies.put([tensors.get(timeout=LIMIT).cpu().tolist() for _ in range(2)])


def test_moved_and_received_tensors_go_on_through_the_drop_in_queue(fabric):
    context, channel = pl.get_context("spawn"), fabric.queues.create_queue("cuda:0", "cuda:0")
    tensors, replies = context.Queue(), context.Queue()
    process = context.Process(target=report, args=(tensors, replies), daemon=True)
    process.start()
    channel.put(ONES)
    tensors.put(to(ONES, 0)), tensors.put(channel.get())
    assert replies.get(timeout=2 * LIMIT) == [ONES.tolist()] * 2
    process.join(LIMIT)


def test_a_thread_that_drops_tensors_spoils_no_capture(fabric):
    channel, tensor = fabric.queues.create_queue("cuda:0", "cuda:0"), ONES.cuda()
    channel.put(tensor)
    held = [channel.get(), to(ONES, 0), to(ONES, 0, fabric=fabric)]
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        dropper = threading.Thread(target=held.clear)
        dropper.start(), dropper.join(LIMIT)
        tensor.add_(1)
        assert torch.cuda.is_current_stream_capturing()


@pytest.mark.parametrize("snapshot_device", [None, "cuda:0"])
@pytest.mark.parametrize("cast_by", ["publisher", "subscriber"])
def test_shards_on_gpus_are_cast_and_cut_anew(fabric, second, snapshot_device, cast_by):
    whole, name = torch.randn(64, 32), f"{threading.get_native_id()} {snapshot_device} {cast_by}"
    halves = [half.to(on) for half, on in zip(whole.chunk(2), ("cuda:0", second), strict=True)]
    options = {"dtype": torch.bfloat16} if cast_by == "publisher" else {}
    options |= {"ranks": 2, "snapshot_device": snapshot_device, "fabric": fabric}
    ranks = [
        pl.publish({"w": pl.Shard(half, (32 * rank, 0), whole.shape)}, name, rank=rank, **options)
        for rank, half in enumerate(halves)
    ]
    fused = torch.zeros(128, 16, dtype=torch.bfloat16).to(second)
    subscriber = pl.subscribe(name, {"w": pl.Shard(fused[64:], (0, 16))}, cast=True, fabric=fabric)
    for changed in None, {"w": slice(32)}, {"w": slice(32)}:
        late_ones(halves[0]), whole[:32].add_(1)
        assert {rank.update(changed) for rank in ranks} == {subscriber.pull(LIMIT)}
        assert torch.equal(fused.cpu()[64:], whole[:, 16:].bfloat16())
    assert not fused.cpu()[:64].any()
    assert subscriber.statistics().partial_pulls == 2


def test_a_module_on_a_gpu_is_loaded_with_a_cast(tmp_path):
    save_file(state := torch.nn.Linear(64, 32).state_dict(), tmp_path / "model.safetensors")
    model = load(tmp_path, into=torch.nn.Linear(64, 32).bfloat16().cuda(), dtype=torch.bfloat16)
    for tensors in model.state_dict(), load(tmp_path, "cuda", dtype=torch.bfloat16):
        assert all(torch.equal(tensors[key].cpu(), state[key].bfloat16()) for key in state)
