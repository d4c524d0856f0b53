"""A pool's buffers in other processes."""

import dataclasses
import pickle

import numpy as np
import pytest
import workers
from helpers import LIMIT, MIB, pattern, same

import peerlane as pl

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def full(fabric, value):
    return fabric.buffers.create(np.full(MIB, value, np.uint8), "cpu:0")


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_an_argument_of_a_process_is_the_same_memory(fabric, start, method):
    buffer = fabric.buffers.create(np.arange(12).reshape(4, 3), "cpu:1")
    start(workers.double, buffer[1::2], method=method).join(LIMIT)
    assert buffer.numpy()[:, 0].tolist() == [0, 6, 6, 18]


def test_an_argument_is_held_until_it_is_opened_and_no_longer(fabric, pool, start):
    process = start(workers.double, full(fabric, 1), method="spawn")
    process.join(LIMIT)
    assert (process.exitcode, pool.cleanup()) == (0, MIB)


def test_a_handle_is_small_and_opens_while_its_owner_holds_the_buffer(fabric, scheduler, gate):
    buffer = fabric.buffers.create(pattern((1000, 8), "f4"), "cpu:1")
    handle = pickle.dumps(fabric.share(buffer[10:]))
    opened = fabric.open(pickle.loads(handle))
    assert (len(handle) < 500, opened.device, same(opened, buffer[10:])) == (True, "cpu:1", True)
    scheduler.schedule(np.zeros(buffer.shape, "f4"), buffer, after=gate)
    with pytest.raises(TimeoutError):
        opened.wait(0)
    gate.set_result(None)
    buffer.wait().close()
    with pytest.raises(pl.StaleHandleError, match="buffer on cpu:1 is stale"):
        fabric.open(pickle.loads(handle))
    fabric.buffers.create(pattern((1000, 8), "f4"), "cpu:1")
    assert not opened.numpy().any()


def test_what_is_open_elsewhere_is_kept_and_returns_when_its_holder_is_killed(
    fabric, pool, make, start
):
    handles, replies = make(), make()
    holder = start(workers.hold_buffers, handles, replies)
    for value in range(1, 1001):
        with full(fabric, value % 256) as buffer:
            handle = pickle.dumps(buffer)  # most are never opened
            if value % 250 == 1:
                handles.put(handle), replies.get(timeout=LIMIT)
    handles.put(None)
    assert replies.get(timeout=LIMIT) == [1, 251, 501 % 256, 751 % 256]
    assert pool.statistics().reserved_bytes <= 6 * MIB
    holder.kill(), holder.join(LIMIT)
    pool.cleanup()
    assert pool.statistics().reserved_bytes == 0


def test_a_buffer_outlives_its_owner(make, start):
    replies, go = make(), make()
    owner = start(workers.offer_and_wait, replies, go)
    handle = replies.get(timeout=LIMIT)
    buffer = pickle.loads(handle)
    go.put(None), owner.join(LIMIT)
    assert set(buffer.numpy()) == {5}
    with pytest.raises(pl.StaleHandleError):
        pickle.loads(handle)


def test_descriptors_follow_arenas_and_go_with_the_last_buffer(run_program):
    code = """
        import pickle, time
        def footprint():
            return len(os.listdir("/proc/self/fd")), threading.active_count()
        before = footprint()
        with pl.DeviceBufferPool("cpu:0") as pool:
            buffers = [pool.allocate(100) for _ in range(500)]
            handles = pickle.dumps(buffers)
            if not (pid := os.fork()):
                inherited = footprint()[0]
                opened = pickle.loads(handles)
                print(footprint()[0] - inherited, flush=True), os._exit(0)
            os.waitpid(pid, 0)
            buffers.clear()
        pl.DeviceBufferPool("cpu:0").cleanup()
        deadline = time.monotonic() + 30
        while footprint() != before and time.monotonic() < deadline:
            os.sched_yield()
        print(footprint() == before or (before, footprint()))
    """
    assert run_program(code).split() == ["1", "True"]


def test_only_a_pools_memory_can_be_shared(fabric, pool):
    for other in (pl.wrap(np.ones(1)), pool.allocate_memory_mapped(1)):
        with pytest.raises(TypeError, match="wrapped array"):
            pickle.dumps(other)
    for call in (fabric.share, fabric.open):
        with pytest.raises(TypeError, match="share"):
            call(np.ones(1))


@pytest.mark.parametrize(
    ("shape", "strides", "offset"),
    [
        ((2,), (1 << 40,), 0),
        ((1,), (1 << 64,), 0),
        ((0,), (1,), -1 << 63),
        ((0, 1 << 63), (1, 1), 0),
        ((1 << 32, 1 << 32), (0, 0), 0),
    ],
)
def test_a_handle_with_an_impossible_layout_is_refused(fabric, shape, strides, offset):
    buffer = full(fabric, 1)
    handle = dataclasses.replace(fabric.share(buffer), shape=shape, strides=strides, offset=offset)
    with pytest.raises(pl.StaleHandleError, match="damaged"):
        fabric.open(handle)
