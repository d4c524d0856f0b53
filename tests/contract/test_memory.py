"""Pools and buffers."""

import threading

import numpy as np
import pytest
import torch
from helpers import GIB, IN_GVISOR, KIB, LIMIT, MIB, address, numpy_types, pattern, same
from hypothesis import given
from hypothesis import strategies as st

import peerlane as pl


def fill(scheduler, buffer, value):
    scheduler.schedule(np.full(buffer.size, value, np.uint8), buffer).result(LIMIT)
    return buffer


@pytest.mark.parametrize("nbytes", [0, 1, 255, 4097, np.int64(3 * MIB + 1)])
def test_a_buffer_has_exactly_its_size_and_is_aligned(pool, nbytes):
    buffer = pool.allocate(nbytes)
    assert (buffer.shape, buffer.dtype, buffer.device) == ((nbytes,), np.uint8, pool.device)
    assert address(buffer) % 256 == 0


def test_blocks_are_split_and_merged_without_new_memory(pool):
    pool.allocate(8 * MIB).close()
    pieces = [pool.allocate(MIB) for _ in range(8)]
    for index in (1, 5, 3, 7, 0, 2, 6, 4):
        pieces[index].close()
    whole = pool.allocate(8 * MIB)
    assert pool.statistics() == pl.PoolStatistics(
        device=pool.device,
        allocated_bytes=whole.nbytes,
        cached_bytes=0,
        reserved_bytes=8 * MIB,
        peak_bytes=8 * MIB,
        mapped_bytes=0,
        active_buffers=1,
        allocations=10,
        deallocations=9,
        hit_rate=0.9,
    )


@pytest.mark.parametrize("limit", [1, 1000, 10**6, 3 * MIB + 1])
def test_all_of_any_limit_can_be_used(device, limit):
    with pl.Fabric(memory_limit=limit) as fabric:
        assert fabric.pool(device).allocate(limit).nbytes == limit
        with pytest.raises(MemoryError):
            fabric.pool(device).allocate(limit + 1)


@pytest.mark.parametrize("nbytes", [2**45, 2**63, 10**30])
@pytest.mark.parametrize("limit", [None, 10**40])
def test_a_request_beyond_the_machine_is_an_error_with_the_sizes(device, nbytes, limit):
    with pl.DeviceBufferPool(device, limit=limit) as pool:
        with pytest.raises(pl.OutOfMemoryError, match=rf"{nbytes} bytes.* bytes"):
            pool.allocate(nbytes)
        assert pool.statistics().reserved_bytes == 0


def test_a_block_is_not_reused_while_a_transfer_needs_it(pool, scheduler, gate):
    source, target = pool.allocate(MIB), np.zeros(MIB, np.uint8)
    fill(scheduler, source, 1)
    transfer = scheduler.schedule(source, target, after=gate)
    source.close()
    fill(scheduler, pool.allocate(MIB), 2)
    assert pool.statistics().active_buffers == 1
    gate.set_result(None)
    transfer.result(LIMIT)
    assert pool.statistics().active_buffers == 0
    assert set(target) == {1}


sizes = st.one_of(st.integers(0, 9000), st.integers(0, 3 * MIB))


@given(st.lists(st.tuples(st.integers(0, 7), sizes, st.booleans(), st.booleans()), max_size=40))
def test_live_buffers_keep_their_bytes_and_the_books_balance(scheduler, device, steps):
    with pl.DeviceBufferPool(device, limit=12 * MIB) as pool:
        live = {}
        for slot, nbytes, pooled, cleanup in steps:
            live.pop(slot, None)
            in_use = sum(buffer.nbytes for buffer in live.values())
            try:
                live[slot] = pool.allocate(nbytes, pooled=pooled)
                fill(scheduler, live[slot], slot + 1)
            except pl.OutOfMemoryError:
                # Part pages aside; and a GPU's memory goes back only in whole pieces.
                assert in_use + nbytes > pool.limit - 8 * 128 * KIB or (
                    device.kind == "cuda" and live
                )
            if cleanup:
                pool.cleanup()
            counts = pool.statistics()
            assert counts.allocated_bytes == sum(buffer.nbytes for buffer in live.values())
            assert (
                counts.allocated_bytes + counts.cached_bytes <= counts.reserved_bytes <= pool.limit
            )
        assert all((buffer.numpy() == slot + 1).all() for slot, buffer in live.items())
        live.clear()
        pool.cleanup()
        assert pool.statistics().reserved_bytes == 0


def test_threads_never_get_the_same_block(scheduler, pool):
    intact = []

    def churn(seed):
        for nbytes in np.random.default_rng(seed).integers(1, 2 * MIB, 100):
            contents = fill(scheduler, pool.allocate(int(nbytes)), seed)
            pool.cleanup()
            intact.append((contents.numpy() == seed).all())

    threads = [threading.Thread(target=churn, args=[seed]) for seed in range(1, 5)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(LIMIT)
    assert intact == [True] * 400


def test_all_three_strategies_count_as_allocations(pool):
    buffers = [pool.allocate(10), pool.allocate_streaming(20, 5), pool.allocate_memory_mapped(GIB)]
    counts = pool.statistics()
    assert (counts.allocations, counts.allocated_bytes, counts.mapped_bytes) == (3, 30, GIB)
    buffers.clear()
    counts = pool.statistics()
    assert (counts.deallocations, counts.active_buffers, counts.mapped_bytes) == (3, 0, 0)


def test_buffers_outlive_a_pool_that_is_dropped(scheduler, device):
    buffer = pl.DeviceBufferPool(device).allocate(MIB)
    scheduler.schedule(pattern(MIB), buffer)
    assert same(buffer, pattern(MIB))


def test_a_full_pool_waits_for_the_transfers_that_hold_closed_buffers(device):
    with pl.Fabric(memory_limit=32 * MIB) as fabric:
        source = fabric.buffers.create(pattern(16 * MIB), "cpu:0")
        for _ in range(30):
            fabric.buffers.create(source, device).close()
        assert fabric.pool(device).statistics().allocations == 30


def test_closing_the_only_view_frees_the_block(pool):
    with pool.allocate(MIB).view("float32") as typed:
        assert pool.statistics().allocated_bytes == typed.nbytes
    assert pool.statistics().allocated_bytes == 0


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (7,), (4, 5, 3)], ids=str)
def test_numpy_arrays_come_back_bit_for_bit(fabric, device, shape):
    for original in (pattern(shape, dtype) for dtype in numpy_types()):
        buffer = fabric.buffers.create(original, device)
        assert (buffer.shape, buffer.dtype) == (shape, original.dtype)
        assert (buffer.size, buffer.nbytes) == (original.size, original.nbytes)
        assert same(buffer.numpy(), original)
        assert same(np.asarray(buffer), original)


@pytest.mark.parametrize(
    "tensor",
    [
        torch.tensor(2.5),
        torch.empty(0, 3),
        torch.tensor([True, False]),
        torch.arange(24.0).reshape(2, 3, 4).permute(2, 0, 1)[1:, :, ::2],
        torch.arange(3).expand(4, 3),
        torch.nn.Parameter(torch.ones(3)),
    ],
    ids=["0-d", "empty", "bool", "strided", "expanded", "parameter"],
)
def test_unusual_tensors_are_copied(fabric, device, tensor):
    back = fabric.buffers.create(fabric.buffers.create(tensor, device), "cpu:0")
    assert torch.equal(torch.from_dlpack(back), tensor)


def test_sizes_and_offsets_go_past_4_gib(fabric, scheduler, device):
    size = 4 * GIB + 3 * MIB
    source = np.zeros(size, np.uint8)  # the untouched pages cost nothing
    source[:MIB], source[-MIB:] = pattern(MIB, seed=1), pattern(MIB, seed=2)
    buffer = fabric.buffers.create(source, device)
    if device.capabilities.host_accessible:
        assert torch.from_dlpack(buffer).numel() == memoryview(buffer).nbytes == size
    assert same(buffer[:MIB], source[:MIB])
    assert same(fabric.buffers.create_slice(buffer, "cpu:0", size - MIB, MIB), source[-MIB:])
    rows = buffer.reshape(-1, MIB)
    scheduler.schedule_blocks(rows, rows, [0], [len(rows) - 2])
    assert same(rows[-2], source[:MIB])


def test_a_file_keeps_its_contents_and_receives_writes(pool, scheduler, tmp_path):
    path = tmp_path / "weights"
    path.write_bytes(b"abcdef")
    with pool.allocate_memory_mapped(3, path) as shorter:
        assert bytes(shorter) == b"abc"
    with pool.allocate_memory_mapped(9, str(path)) as longer:
        transfer = scheduler.schedule(b"XY", longer, target_offset=5)
        longer.numpy()[0] = ord("Z")
        longer.flush()
    assert path.read_bytes() == b"ZbcdeXY\0\0"
    assert transfer.plan.kind == "memory_mapped"


@pytest.mark.parametrize("verify", [False, True])
def test_a_file_streams_to_a_device_and_back(fabric, pool, tmp_path, verify):
    expected, strategy = pattern(9 * MIB + 1), pl.TransferStrategy(verify=verify)
    expected.tofile(tmp_path / "in")
    source, target = (
        pool.allocate_memory_mapped(expected.size, tmp_path / n) for n in ("in", "out")
    )
    middle = pool.allocate(expected.size)
    fabric.scheduler.schedule(source, middle, strategy=strategy)
    assert fabric.scheduler.schedule(middle, target, strategy=strategy).plan.kind == "memory_mapped"
    target.flush()
    assert (tmp_path / "out").read_bytes() == expected.tobytes()


@pytest.mark.parametrize("pinned", [False, True])
def test_a_small_buffer_keeps_little_memory_from_the_rest(device, pinned):
    if IN_GVISOR and (pinned or device.capabilities.host_accessible):
        pytest.skip("an arena that is partly in use stays whole there")
    with pl.DeviceBufferPool(device, limit=128 * MIB) as pool:
        pool.allocate(100 * MIB, pinned=pinned).close()
        with pool.allocate(KIB, pinned=pinned):
            pool.allocate(101 * MIB, pinned=pinned).close()
            pool.cleanup()
            assert pool.statistics().reserved_bytes <= 4 * MIB
