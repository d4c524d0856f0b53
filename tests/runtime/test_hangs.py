"""Calls that could wait for ever, or hold others up, end or make way."""

import asyncio
import gc
import threading
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import pytest
from faults.footprint import queue_memory
from helpers import KIB, LIMIT, MIB, pattern

from peerlane._channels.channel import MappedChannel
from peerlane._channels.endpoint import Endpoint


def test_a_blocking_update_beside_a_task_s_raises(fabric):
    weights = [np.zeros(32 * MIB, "u1")]
    publisher = fabric.coherence.publish(weights)

    async def main():
        task = asyncio.create_task(publisher.aupdate())
        await asyncio.sleep(0)
        with pytest.raises(RuntimeError, match="async version"):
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
    back, threads, array = MappedChannel.back, [], np.ones(8 * MIB, "u1")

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
    monkeypatch.setattr(MappedChannel, "back", noting)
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


def queue_addresses():
    lines = Path("/proc/self/maps").read_text().splitlines()
    spans = [line.split()[0].split("-") for line in lines if "peerlane-queue" in line]
    return sum(int(end, 16) - int(begin, 16) for begin, end in spans)


@pytest.mark.counts_pages
def test_arrays_of_one_size_take_the_addresses_that_others_have_left(fabric):
    queue, source, kept = fabric.queues.create_queue("cpu", "cpu"), pattern(4 * MIB), []
    queue.put(0), queue.get()
    gc.collect()
    before = queue_addresses()
    for size in np.geomspace(32 * KIB, 4 * MIB, 56).astype(int):
        sent = [source[:size], source[size - 8 : size]] * (4 * MIB // size)
        queue.put_many(sent)
        received = queue.get_many(len(sent), LIMIT)
        assert all(map(np.array_equal, received, sent))
        kept += zip(received[1::2], sent[1::2], strict=True)
        del received
    assert all(np.array_equal(*pair) for pair in kept)
    assert queue_addresses() - before < 100 * MIB


@pytest.mark.parametrize(
    "order",
    [
        "[*map(read, whole), *map(write, rows)]",
        "[*map(write, rows), *map(read, whole)]",
        "[*map(read, windows), *map(write, rows), *map(read, windows)]",
        "[each for pair in zip(map(read, windows), map(write, rows)) for each in pair]",
    ],
    ids=["reads first", "writes first", "overlapping reads", "in turns"],
)
def test_pending_reads_against_writes_take_memory_in_proportion(run_program, order):
    code = f"""
        peak = lambda: int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
        schedule, gate = pl.Fabric().scheduler.schedule, Future()
        rows, target = np.zeros((2, 3000, 8), "u1")
        whole, windows = [rows] * 3000, [rows[i // 4 : i // 4 + 2000] for i in range(3000)]
        read, write = lambda part: schedule(part, target), lambda row: schedule(row + 1, row)
        schedule(target.copy(), rows, after=gate)
        before = peak()
        pending = {order}
        gate.set_result(None)
        [each.result() for each in pending]
        print(rows.min(), peak() - before < 100_000)
    """
    assert run_program(code) == "1 True"


@pytest.mark.parametrize("seed", range(5))
def test_many_overlapping_transfers_wait_for_just_those_in_their_way(fabric, seed):
    random, schedule = np.random.default_rng(seed), fabric.scheduler.schedule
    memory, model = np.zeros((2, 500), "i2")
    first, last = Future(), Future()
    read_late, written_late = np.zeros((2, len(memory)), bool)
    transfers = []
    for number in range(600):
        writes = random.random() < (0.9 if number % 200 < 100 else 0.1)
        start = random.integers(len(memory))
        part = slice(start, start + random.integers(1, 6 if writes else 300))
        gate = last if random.random() < 0.01 else first
        is_late = gate is last or written_late[part].any() or (writes and read_late[part].any())
        (written_late if writes else read_late)[part] |= is_late
        model[part] = number if writes else model[part]
        own = model[part].copy() if writes else np.full_like(model[part], -1)
        ends = (own, memory[part]) if writes else (memory[part], own)
        transfers.append((schedule(*ends, after=gate), is_late, own, model[part].copy()))
    first.set_result(None)
    [each.result(LIMIT) for each, is_late, _, _ in transfers if not is_late]
    assert not any(each.done() for each, is_late, _, _ in transfers if is_late)
    last.set_result(None)
    for each, _, own, expected in transfers:
        each.result(LIMIT)
        assert np.array_equal(own, expected)
    assert np.array_equal(memory, model)


def test_one_of_many_writes_fails_just_its_own_pending_readers(fabric, gate):
    schedule, rows = fabric.scheduler.schedule, np.zeros((200, 64), "u1")
    writes = [schedule(row + 1, row, after=gate) for row in rows]
    reads = [schedule(rows[i : i + 100], np.empty_like(rows)) for i in range(100)]
    writes[50].cancel()
    later = schedule(rows, target := np.empty_like(rows))
    gate.set_result(None)
    assert [each.exception(LIMIT) is None for each in reads] == [i > 50 for i in range(100)]
    later.result(LIMIT)
    assert target[:, 0].tolist() == [i != 50 for i in range(200)]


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
