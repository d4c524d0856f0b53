import threading

import numpy as np
import pytest
from helpers import GIB, KIB, LIMIT, MIB, pattern, same
from hypothesis import given
from hypothesis import strategies as st

import peerlane as pl
from peerlane._devices import system


def address(buffer):
    return buffer.numpy().ctypes.data


@pytest.mark.parametrize("nbytes", [0, 1, 255, 4097, np.int64(3 * MIB + 1)])
def test_a_buffer_has_exactly_its_size_and_is_aligned(pool, nbytes):
    buffer = pool.allocate(nbytes)
    assert (buffer.shape, buffer.dtype, buffer.device) == ((nbytes,), np.uint8, pool.device)
    assert address(buffer) % 256 == 0


def test_capabilities_set_the_limit_and_the_alignment():
    offer = pl.DeviceCapabilities(memory_bytes=MIB, alignment=16 * KIB)
    with pl.DeviceBufferPool("cpu:0", offer) as pool:
        buffers = [pool.allocate(100) for _ in range(3)]
        assert [address(buffer) % (16 * KIB) for buffer in buffers] == [0, 0, 0]
        with pytest.raises(pl.OutOfMemoryError, match=str(MIB)):
            pool.allocate(MIB)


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


def test_the_cache_is_trimmed_before_an_allocation_fails():
    with pl.DeviceBufferPool("cpu:0", limit=8 * MIB) as pool:
        pieces = [pool.allocate(MIB) for _ in range(8)]
        del pieces[::2]
        pieces[0].numpy()[:] = 7
        large = pool.allocate(4 * MIB)
        assert pool.statistics().reserved_bytes == 8 * MIB
        assert pieces[0].numpy().min() == 7
        with pytest.raises(pl.OutOfMemoryError, match=rf"1 bytes on cpu:0.*{8 * MIB}"):
            pool.allocate(1)
        large.close()
        assert pool.allocate(1).nbytes == 1


@pytest.mark.parametrize("limit", [1, 1000, 10**6, 3 * MIB + 1])
def test_all_of_any_limit_can_be_used(limit):
    with pl.Fabric(memory_limit=limit) as fabric:
        assert fabric.pool("cpu:1").allocate(limit).nbytes == limit
        with pytest.raises(MemoryError):
            fabric.pool("cpu:1").allocate(limit + 1)


@pytest.mark.parametrize("nbytes", [2**45, 2**63, 10**30])
@pytest.mark.parametrize("limit", [None, 10**40])
def test_a_request_beyond_the_machine_is_an_error_with_the_sizes(nbytes, limit):
    with pl.DeviceBufferPool("cpu:0", limit=limit) as pool:
        with pytest.raises(pl.OutOfMemoryError, match=rf"{nbytes} bytes.* bytes"):
            pool.allocate(nbytes)
        assert pool.statistics().reserved_bytes == 0


def test_one_pool_takes_memory_that_another_only_caches(fabric, monkeypatch):
    def headroom():
        reserved = sum(each.reserved_bytes for each in fabric.buffers.pool_statistics())
        return (64 + 40) * MIB - reserved, "a small machine"

    monkeypatch.setattr(system, "memory_headroom", headroom)
    fabric.pool("cpu:0").allocate(32 * MIB).close()
    with fabric.pool("cpu:1").allocate(32 * MIB):
        assert fabric.pool("cpu:0").statistics().reserved_bytes == 0
        with pytest.raises(pl.OutOfMemoryError, match=f"small machine leaves room for {8 * MIB}"):
            fabric.pool("cpu:0").allocate(32 * MIB)


@pytest.mark.parametrize(
    ("nbytes", "error"), [(-1, ValueError), (1.0, TypeError), (None, TypeError)]
)
def test_a_wrong_size_is_named(pool, nbytes, error):
    for allocate in (pool.allocate, pool.allocate_memory_mapped):
        with pytest.raises(error, match=f"nbytes.*{nbytes}"):
            allocate(nbytes)


def test_cleanup_and_unpooled_buffers_give_memory_back_to_the_system(run_program):
    code = """
        def resident():
            return int(open("/proc/self/status").read().split("RssShmem:")[1].split()[0]) // 1024
        pool = pl.DeviceBufferPool("cpu:0")
        kept, dropped = pool.allocate(2 * MIB), pool.allocate(64 * MIB)
        del dropped
        print(resident(), pool.cleanup() // MIB, resident(), pool.cleanup())
        with pool.allocate(64 * MIB, pooled=False):
            print(resident())
        print(resident())
    """
    assert run_program(code).split() == ["66", "64", "2", "0", "66", "2"]


def test_limits_on_address_space_and_descriptors_are_errors_that_pass(run_program):
    code = """
        import resource
        pool = pl.DeviceBufferPool("cpu:0")
        def refused(nbytes):
            try:
                pool.allocate(nbytes)
            except pl.OutOfMemoryError as error:
                return "ulimit" in str(error)
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 200 * MIB, -1))
        print(refused(300 * MIB), pool.allocate(MIB).nbytes == MIB)
        before = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, before[1]))
        print(refused(50 * MIB))
        resource.setrlimit(resource.RLIMIT_NOFILE, before)
        print(pool.allocate(50 * MIB).nbytes == 50 * MIB)
    """
    assert run_program(code).split() == ["True"] * 4


def test_a_block_is_not_reused_while_a_transfer_needs_it(pool, scheduler, gate):
    source, target = pool.allocate(MIB), np.zeros(MIB, np.uint8)
    source.numpy()[:] = 1
    transfer = scheduler.schedule(source, target, after=gate)
    source.close()
    pool.allocate(MIB).numpy()[:] = 2
    assert pool.statistics().active_buffers == 1
    gate.set_result(None)
    transfer.result(LIMIT)
    assert pool.statistics().active_buffers == 0
    assert set(target) == {1}


sizes = st.one_of(st.integers(0, 9000), st.integers(0, 3 * MIB))


@given(st.lists(st.tuples(st.integers(0, 7), sizes, st.booleans(), st.booleans()), max_size=40))
def test_live_buffers_keep_their_bytes_and_the_books_balance(steps):
    with pl.DeviceBufferPool("cpu:0", limit=12 * MIB) as pool:
        live = {}
        for slot, nbytes, pooled, cleanup in steps:
            live.pop(slot, None)
            in_use = sum(buffer.nbytes for buffer in live.values())
            try:
                live[slot] = pool.allocate(nbytes, pooled=pooled)
                live[slot].numpy()[:] = slot + 1
            except pl.OutOfMemoryError:
                assert in_use + nbytes > pool.limit - 8 * 128 * KIB  # part pages aside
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


def test_threads_never_get_the_same_block(pool):
    intact = []

    def churn(seed):
        for nbytes in np.random.default_rng(seed).integers(1, 2 * MIB, 100):
            contents = pool.allocate(int(nbytes)).numpy()
            contents[:] = seed
            pool.cleanup()
            intact.append((contents == seed).all())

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


def test_buffers_outlive_a_pool_that_is_dropped(scheduler):
    buffer = pl.DeviceBufferPool("cpu:0").allocate(MIB)
    scheduler.schedule(pattern(MIB), buffer)
    assert same(buffer, pattern(MIB))


def test_a_full_pool_waits_for_the_transfers_that_hold_closed_buffers():
    with pl.Fabric(memory_limit=32 * MIB) as fabric:
        source = fabric.buffers.create(pattern(16 * MIB), "cpu:0")
        for _ in range(30):
            fabric.buffers.create(source, "cpu:1").close()
        assert fabric.pool("cpu:1").statistics().allocations == 30


def test_closing_the_only_view_frees_the_block(pool):
    with pool.allocate(MIB).view("float32") as typed:
        assert pool.statistics().allocated_bytes == typed.nbytes
    assert pool.statistics().allocated_bytes == 0


def test_scratch_memory_goes_back_to_the_system(run_program):
    code = """
        scheduler, gate, array = pl.P2PTransferScheduler(), Future(), np.ones(8 * MIB, "u1")
        shifts = [scheduler.schedule(array[1:], array, after=gate) for _ in range(40)]
        gate.set_result(None)
        shifts[-1].result()
        print(int(open("/proc/self/status").read().split("RssShmem:")[1].split()[0]) // 1024)
    """
    assert int(run_program(code)) <= 40
