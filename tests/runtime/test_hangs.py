"""Calls that could wait for ever, or hold others up, end or make way."""

import asyncio
import contextlib
import threading
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import pytest
from helpers import LIMIT, MIB

from peerlane._channels.channel import MappedChannel
from peerlane._channels.endpoint import Endpoint


def test_a_blocking_update_beside_a_task_s_raises(fabric):
    weights = [np.zeros(32 * MIB, "u1")]
    publisher = fabric.coherence.publish(weights)

    async def main():
        task = asyncio.create_task(publisher.aupdate())
        await asyncio.sleep(0)
        with pytest.raises(RuntimeError, match="asynchronous twin"):
            publisher.update()
        return await asyncio.gather(task, publisher.aupdate())

    assert asyncio.run(main()) == [2, 3]


GEVENT = """
from gevent import monkey
monkey.patch_all(thread={})
try:
    print(pl.Fabric().buffers.create(np.ones(MIB), "cpu:1").numpy().sum() / MIB)
except pl.DeviceError as error:
    print(error)
"""


def test_gevent_s_threads_are_refused_and_the_remedy_works(run_program):
    quiet = {"PYTHONWARNINGS": "ignore"}
    assert "thread=False" in run_program(GEVENT.format(True), **quiet)
    assert run_program(GEVENT.format(False), **quiet) == "1.0"


def test_no_task_faults_large_memory_in_on_its_loop(fabric, monkeypatch):
    back, threads, array = MappedChannel._back, [], np.ones(8 * MIB, "u1")

    def noting(channel, address, size):
        threads.extend([threading.current_thread()] * (size > MIB))
        back(channel, address, size)

    async def main():
        await queue.aput(array)
        await queue.aput_many([array])
        async with queue.aloan(array.shape):
            pass
        await publisher.aupdate()
        await queue.aput_stream({"array": array})

    queue, publisher = fabric.queues.create_queue("cpu", "cpu"), fabric.coherence.publish([array])
    monkeypatch.setattr(MappedChannel, "_back", noting)
    asyncio.run(main())
    assert len(threads) == 5
    assert threading.current_thread() not in threads


def test_looking_at_the_latest_version_takes_no_lock(fabric, monkeypatch):
    publisher = fabric.coherence.publish([np.zeros(9)])
    subscriber = fabric.coherence.subscribe(publisher.handle)
    for number in (2, 3, 9, 2**63):
        publisher.update(version=number)
        with monkeypatch.context() as patch:
            patch.setattr(Endpoint, "peek", None)
            assert subscriber.latest_version == number
    publisher.update(version=2**70)
    publisher.close()
    assert subscriber.latest_version == 2**70


def interrupt():
    raise KeyboardInterrupt


class Interrupting:
    def __reduce__(self):
        return interrupt, ()


def test_an_interrupted_get_many_loses_one_message_at_most(fabric):
    queue = fabric.queues.create_queue("cpu", "cpu")
    queue.put_many([b"0", [1], 2, Interrupting(), 3])
    with pytest.raises(KeyboardInterrupt):
        queue.get_many(9, LIMIT)
    assert (queue.qsize(), queue.get_nowait()) == (4, b"0")
    queue.peek().clear()
    assert queue.get_many(9, LIMIT) == [[1], 2, 3]


def queue_memory():
    total = 0
    for entry in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            total += entry.stat().st_blocks * 512 * ("peerlane-queue" in entry.readlink().name)
    return total


@pytest.mark.counts_pages
def test_small_arrays_of_many_sizes_keep_no_more_memory_than_their_peak(fabric):
    queue, kept = fabric.queues.create_queue("cpu", "cpu", backpressure="grow"), []
    queue.put(0), queue.get()
    before = queue_memory()
    for number, size in enumerate(range(1024, 4096, 256)):
        count = 4 * MIB // size
        queue.put_many([np.full(size, number, "u1")] * count)
        kept.append([queue.get() for _ in range(count)][count // 2])
    grown = queue_memory() - before
    freed = queue.cleanup()
    assert [np.unique(each).tolist() for each in kept] == [[number] for number in range(12)]
    assert grown < 32 * MIB
    assert freed > MIB


def test_pending_reads_against_writes_take_memory_in_proportion(run_program):
    code = """
        import resource
        from concurrent.futures import Future
        peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        schedule, gate = pl.Fabric().scheduler.schedule, Future()
        rows, read = np.zeros((2, 2000, 64), "u1")
        schedule(read.copy(), rows, after=gate)
        before = peak()
        pending = [schedule(rows, read) for _ in rows] + [schedule(row + 1, row) for row in rows]
        gate.set_result(None)
        [each.result() for each in pending]
        print(read.max(), rows.min(), peak() - before < 50_000)
    """
    assert run_program(code) == "0 1 True"


@pytest.mark.parametrize("seed", range(5))
def test_writes_wait_for_every_one_of_many_reads_and_for_no_other_write(fabric, seed):
    random, schedule = np.random.default_rng(seed), fabric.scheduler.schedule
    rows, model = np.zeros((2, 20, 64), "u1")
    gates, reads = [Future() for _ in range(200)], []
    for number, gate in enumerate(gates):
        if number % 40 < 30:
            target = np.empty_like(rows)
            reads.append((schedule(rows, target, after=gate), target, model.copy()))
        else:
            model[row := random.integers(19)] = number
            schedule(model[row].copy(), rows[row])
    schedule(np.ones(64, "u1"), rows[19], after=(never := Future()))
    last = schedule(np.ones(64, "u1"), rows[0])
    for number in random.permutation(200):
        gates[number].set_result(None)
    last.result(LIMIT)
    never.cancel()
    for transfer, target, expected in reads:
        transfer.result(LIMIT)
        assert np.array_equal(target, expected)
