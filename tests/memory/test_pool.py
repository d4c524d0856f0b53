import pytest
from helpers import IN_GVISOR, KIB, MIB, address

import peerlane as pl
from peerlane._devices import system


def test_capabilities_set_the_limit_and_the_alignment():
    offer = pl.DeviceCapabilities(memory_bytes=MIB, alignment=16 * KIB)
    with pl.DeviceBufferPool("cpu:0", offer) as pool:
        buffers = [pool.allocate(100) for _ in range(3)]
        assert [address(buffer) % (16 * KIB) for buffer in buffers] == [0, 0, 0]
        with pytest.raises(pl.OutOfMemoryError, match=str(MIB)):
            pool.allocate(MIB)


@pytest.mark.skipif(IN_GVISOR, reason="an arena that is partly in use stays whole there")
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


@pytest.mark.skipif(not IN_GVISOR, reason="other kernels take back any page")
def test_memory_that_cannot_be_given_back_is_reported_as_held():
    with pl.DeviceBufferPool("cpu:0", limit=128 * MIB) as pool:
        pool.allocate(100 * MIB).close()
        with pool.allocate(KIB):
            assert (pool.cleanup(), pool.statistics().reserved_bytes) == (0, 100 * MIB)
            with pytest.raises(pl.OutOfMemoryError, match="cannot take back"):
                pool.allocate(101 * MIB)
        assert (pool.cleanup(), pool.statistics().reserved_bytes) == (100 * MIB, 0)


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


@pytest.mark.counts_pages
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


@pytest.mark.counts_pages
def test_scratch_memory_goes_back_to_the_system(run_program):
    code = """
        scheduler, gate, array = pl.P2PTransferScheduler(), Future(), np.ones(8 * MIB, "u1")
        shifts = [scheduler.schedule(array[1:], array, after=gate) for _ in range(40)]
        gate.set_result(None)
        shifts[-1].result()
        print(int(open("/proc/self/status").read().split("RssShmem:")[1].split()[0]) // 1024)
    """
    assert int(run_program(code)) <= 40
