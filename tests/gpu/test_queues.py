"""Messages and shared buffers whose arrays are on GPUs."""

import multiprocessing
import os
import pickle
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cuda_helpers import Consumed
from helpers import LIMIT, MIB, address, pattern, same

import peerlane as pl

pytestmark = pytest.mark.gpu


def start(work, *arguments):
    process = multiprocessing.get_context("spawn").Process(target=work, args=arguments, daemon=True)
    process.start()
    return process


def as_tensor(array):
    import torch  # only here, since each spawned process imports this module

    return torch.tensor(array)


def as_numpy(array):
    return array.cpu().numpy() if hasattr(array, "cpu") else np.asarray(array)


@pytest.mark.parametrize("mode", ["adaptive", "host_staged"])
@pytest.mark.parametrize("route", ["gpu gpu", "gpu peer", "gpu cpu", "cpu gpu"])
def test_arrays_arrive_on_the_destination(fabric, gpus, route, mode):
    source, end = ({"gpu": gpus[-1], "peer": gpus[0]}.get(name, "cpu:1") for name in route.split())
    channel = fabric.queues.create_queue(source, end, mode=mode, verify=True)
    expected = [pattern((300, 70), "f4"), pattern(20 * MIB), pattern(0)]
    buffers = [fabric.buffers.create(array, source) for array in expected]
    for _ in range(2):
        channel.put([*buffers, np.asfortranarray(expected[0]), as_tensor(expected[0]), "tag"])
    for *arrived, tag in (channel.peek(), channel.get(), channel.get()):
        assert all(map(same, map(as_numpy, arrived), [*expected, expected[0], expected[0]]))
        assert ({array.device for array in arrived[:3]}, tag) == ({pl.device(end)}, "tag")
    direct = mode == "adaptive" and fabric.queues.connection_info(source, end).mode == "direct"
    assert channel.statistics().direct == 2 * direct


def test_a_direct_message_is_copied_once_and_a_loan_never(fabric, gpu):
    channel = fabric.queues.create_queue(gpu, gpu)
    source = fabric.buffers.create(pattern(MIB), gpu)
    before = fabric.scheduler.statistics().bytes
    channel.put(source)
    with channel.loan(MIB, meta=1) as buffer:
        place = address(buffer)
        fabric.scheduler.schedule(channel.get(), buffer)
    arrived, _ = channel.get()
    assert (address(arrived), same(arrived, source)) == (place, True)
    assert fabric.scheduler.statistics().bytes - before == 2 * MIB


def test_messages_wait_for_streams_at_both_ends(fabric, gpu, tools, stream):
    channel = fabric.queues.create_queue(gpu, gpu)
    array, seen = tools.array(np.zeros(MIB, "u1"), stream), tools.pinned(np.zeros(MIB, "u1"))
    stream.hold()
    array.fill(7)
    threading.Timer(0.05, stream.release).start()
    channel.put(pl.wrap(array))
    received = Consumed(channel.get(), stream)
    stream.hold()
    stream.copy(seen.ctypes.data, received.address, MIB)
    del received  # only the work that is queued by now may still read it
    channel.put_many([np.zeros(MIB, "u1")] * 4)
    stream.finish()
    assert set(seen) == {7}


def test_a_broadcast_reaches_every_device(fabric, gpus):
    ends = [gpus[0], "cpu:1", gpus[-1], gpus[0]]
    sender = fabric.queues.create_broadcast(gpus[0], ends)
    sender.put({"a": fabric.buffers.create(pattern(MIB), gpus[0])})
    with sender.loan(MIB) as buffer:
        fabric.scheduler.schedule(pattern(MIB), buffer)
    first, loaned = ([sender.reader(number).get() for number in range(4)] for _ in range(2))
    for arrived in ([message["a"] for message in first], loaned):
        assert [buffer.device for buffer in arrived] == ends
        assert all(same(buffer, pattern(MIB)) for buffer in arrived)
        assert address(arrived[0]) == address(arrived[3])


def send_and_die(channel):
    factory = pl.P2PBufferFactory()
    for seed in range(3):
        channel.put(factory.create(pattern(12 * MIB, seed=seed), channel.source))
    os.kill(os.getpid(), signal.SIGKILL)


def test_gpu_memory_outlives_a_sender_that_is_killed(fabric, gpus):
    channel = fabric.queues.create_queue(gpus[0], gpus[-1])
    start(send_and_die, channel).join(2 * LIMIT)
    assert all(same(channel.get_nowait(), pattern(12 * MIB, seed=seed)) for seed in range(3))
    with pytest.raises(pl.PeerLostError):
        channel.get(timeout=LIMIT)


def overwrite(buffer):
    with pl.P2PTransferScheduler() as scheduler:
        scheduler.schedule(pattern(buffer.size), buffer)
    buffer.close()


def test_a_buffer_on_a_gpu_is_shared_across_its_pieces(fabric, gpu):
    with pl.DeviceBufferPool(gpu, limit=64 * MIB) as pool:
        buffer = pool.allocate(9 * MIB)[MIB:]
        start(overwrite, buffer).join(2 * LIMIT)
        assert same(pickle.loads(pickle.dumps(buffer)), pattern(8 * MIB))


def streamed(fabric, source):
    """Whole and split, from a generator that overwrites what it has given."""
    for seed, shape in enumerate([(300, 70), (0,), (700, 900), (5,), (200, 300)]):
        buffer = fabric.buffers.create(pattern(shape, "f4", seed), source)
        yield (seed, shape), buffer
        fabric.scheduler.schedule(np.zeros(shape, "f4"), buffer).result()
    yield (8, (30, 50)), np.asfortranarray(pattern((30, 50), "f4", 8))
    yield (9, (600, 500)), as_tensor(pattern((600, 500), "f4", 9))


def is_streamed(arrived, end):
    return (
        len(arrived) == 7
        and all(same(as_numpy(got), pattern(key[1], "f4", key[0])) for key, got in arrived.items())
        and {array.device for array in list(arrived.values())[:5]} == {pl.device(end)}
    )


@pytest.mark.parametrize("mode", ["adaptive", "host_staged"])
@pytest.mark.parametrize("route", ["gpu peer", "gpu cpu", "cpu gpu"])
def test_a_stream_arrives_on_the_destination(fabric, gpus, route, mode):
    source, end = ({"gpu": gpus[-1], "peer": gpus[0]}.get(name, "cpu:1") for name in route.split())
    channel = fabric.queues.create_queue(source, end, mode=mode)
    with ThreadPoolExecutor() as threads:
        receiving = threads.submit(dict, channel.get_stream(LIMIT))
        channel.put_stream(streamed(fabric, source), MIB, timeout=LIMIT)
        assert is_streamed(receiving.result(LIMIT), end)


def test_a_stream_is_broadcast_to_every_device(fabric, gpus):
    ends = [gpus[0], "cpu:1", gpus[-1], gpus[0]]
    sender = fabric.queues.create_broadcast(gpus[0], ends, verify=True)
    with ThreadPoolExecutor(len(ends)) as threads:
        receiving = [threads.submit(dict, sender.reader(i).get_stream(LIMIT)) for i in range(4)]
        sender.put_stream(streamed(fabric, gpus[0]), MIB, timeout=LIMIT)
        assert all(map(is_streamed, [each.result(LIMIT) for each in receiving], ends))


def test_a_piece_is_not_reused_while_a_stream_reads_it(fabric, gpu, tools, stream):
    channel = fabric.queues.create_queue(gpu, gpu)
    seen = tools.pinned(np.zeros(MIB, "u1"))
    channel.put_stream({"sevens": np.full(MIB, 7, "u1")})
    stream.hold()
    for _, array in channel.get_stream(LIMIT):
        stream.copy(seen.ctypes.data, Consumed(array, stream).address, MIB)
    del array
    channel.put_stream({"zeros": np.zeros(MIB, "u1")})
    stream.finish()
    assert set(seen) == {7}


class Meeting:
    """Unpickling one waits at the next of the barriers, if there is any."""

    barriers = ()

    def __reduce__(self):
        return Meeting.attend, ()

    @staticmethod
    def attend():
        return Meeting.barriers and Meeting.barriers.pop().wait(LIMIT)


def test_threads_that_find_no_room_on_the_gpu_lose_no_message(gpu):
    with pl.Fabric([gpu], memory_limit=4 * MIB) as fabric:
        channel = fabric.queues.create_queue("cpu:0", gpu)
        channel.put_many([(Meeting(), np.full(MIB, number, "u1")) for number in range(2)])
        Meeting.barriers = [threading.Barrier(2)] * 2
        with fabric.pool(gpu).allocate(4 * MIB), ThreadPoolExecutor(2) as threads:
            errors = [each.exception(LIMIT) for each in [threads.submit(channel.get) for _ in "ab"]]
        assert list(map(type, errors)) == [pl.OutOfMemoryError] * 2
        assert sorted(channel.get_nowait()[1].numpy()[0] for _ in errors) == [0, 1]
