"""Which transfer waits for which, and which goes first."""

import threading

import numpy as np
import pytest
from helpers import KIB, LIMIT, MIB, pattern, same, wait_until

import peerlane as pl


def test_only_transfers_that_conflict_wait(scheduler, gate):
    source, target, other = pattern(64), np.zeros(64, np.uint8), np.zeros(64, np.uint8)
    scheduler.schedule(source[:32], target[:32], after=gate)
    free = [
        scheduler.schedule(source[:32], other[:32]),
        scheduler.schedule(source[32:], target[32:]),
    ]
    held = [
        scheduler.schedule(target[31:33], np.zeros(2, np.uint8)),
        scheduler.schedule(other[:1], target.view("u2")[2:].view("u1")),
        scheduler.schedule(other[40:41], source[5:]),
    ]
    assert [transfer.done() for transfer in free + held] == [True, True, False, False, False]


def test_block_lists_conflict_by_block(scheduler, gate):
    source, cache = pattern((8, 16)), np.zeros((8, 16), np.uint8)
    scheduler.schedule_blocks(source, cache, [0, 1], [0, 7], after=gate)
    assert scheduler.schedule_blocks(source, cache, [2, 3], [1, 6]).done()
    assert same(pl.wrap(cache)[1].wait(0), source[2])
    assert not scheduler.schedule_blocks(source, cache, [2], [7]).done()


def test_components_built_alone_order_their_work_together(device, gate):
    with pl.P2PTransferScheduler() as scheduler, pl.P2PBufferFactory() as factory:
        middle = pl.DeviceBufferPool(device).allocate(MIB)
        scheduler.schedule(pattern(MIB), middle, after=gate)
        copy = factory.create(middle, "cpu:1")
        assert not copy.transfer.done()
        gate.set_result(None)
        assert same(copy, pattern(MIB))


@pytest.mark.parametrize("role", ["source", "target"])
def test_a_buffer_waits_for_its_readers_and_writers(pool, scheduler, gate, role):
    buffer, other = pool.allocate(8), np.zeros(8, np.uint8)
    ends = (buffer, other) if role == "source" else (other, buffer)
    transfer = scheduler.schedule(*ends, after=gate)
    with pytest.raises(TimeoutError):
        buffer.wait(0.01)
    with pytest.raises(TimeoutError):
        transfer.result(0)
    gate.set_result(None)
    assert buffer.wait(LIMIT) is buffer
    assert transfer.done()


def test_after_orders_unrelated_transfers(scheduler, gate):
    first = scheduler.schedule(pattern(8), np.zeros(8, np.uint8), after=gate)
    second = scheduler.schedule(pattern(8), np.zeros(8, np.uint8), after=[first])
    assert not second.done()
    gate.set_result(None)
    second.result(LIMIT)
    assert first.done()


def test_waiting_for_a_device_ignores_other_devices(fabric, scheduler, device, gate):
    source, target = (fabric.buffers.create_empty(id, MIB) for id in (device, "cpu:2"))
    transfer = scheduler.schedule(source, target, after=gate)
    scheduler.wait_for_device("cpu:0", 0)
    for end in (device, "cpu:2"):
        with pytest.raises(TimeoutError):
            scheduler.wait_for_device(end, 0.01)
    gate.set_result(None)
    scheduler.wait_for_device("cpu:2", LIMIT)
    assert transfer.done()


def test_a_long_chain_runs_or_fails_without_recursion(scheduler, gate):
    cells = np.zeros(50_001, np.int64)
    cells[0] = 7
    head = scheduler.schedule(cells, cells, 0, 1, 1, after=gate)
    chain = [scheduler.schedule(cells, cells, i, i + 1, 1) for i in range(1, 50_000)]
    assert scheduler.pending_count == 50_000
    assert head.cancel()
    assert isinstance(chain[-1].exception(LIMIT), pl.TransferError)
    assert scheduler.statistics().failed == len(chain)


def test_many_threads_share_one_scheduler(fabric, scheduler, ends):
    intact = []

    def relay(seed):
        for size in (100, 100 * KIB, 3 * MIB) * 10:
            hop = fabric.buffers.create(pattern(size, seed=seed), "cpu:0")
            for place in ends:
                hop = place.create(hop, direct=seed % 2 == 0)
            intact.append(same(hop, pattern(size, seed=seed)))

    threads = [threading.Thread(target=relay, args=[seed]) for seed in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(LIMIT)
    assert intact == [True] * 120
    assert scheduler.statistics().transfers == 360


# With one worker, the order in which transfers end is not a matter of timing.
WITH_ONE_WORKER = """
    scheduler, gate = pl.P2PTransferScheduler(), Future()
    def copy(chunks, priority, after=gate):
        source = np.zeros(chunks, "u1")
        target = source.copy()
        strategy = pl.TransferStrategy(chunk_size=1)
        return scheduler.schedule(source, target, strategy=strategy, priority=priority, after=after)
    def order_of(**transfers):
        order, ended = [], threading.Semaphore(0)
        for name, transfer in transfers.items():
            transfer.add_done_callback(lambda _, name=name: (order.append(name), ended.release()))
        gate.set_result(None)
        assert all(ended.acquire(timeout=30) for _ in transfers)
        print(*order)
"""


@pytest.mark.parametrize(
    ("transfers", "order"),
    [
        (
            "**{p.name[0]: copy(1000, p) for p in pl.Priority}",
            "C H N L B",
        ),
        ("a=copy(10, 'low'), b=copy(5, 'low'), c=copy(1, 'low')", "a b c"),
        ("flood=copy(10_000, 'critical'), starved=copy(100, 'background')", "starved flood"),
        (
            "bulk=copy(1000, 'normal'), needed=(t := copy(1000, 'background')), "
            "urgent=copy(1000, 'critical', after=t)",
            "needed urgent bulk",
        ),
    ],
    ids=["by priority", "equals in order", "no starvation", "priority is lent"],
)
def test_transfers_end_in_order_of_urgency(run_program, transfers, order):
    code = f"{WITH_ONE_WORKER}    order_of({transfers})"
    assert run_program(code, PEERLANE_THREADS="1") == order


@pytest.mark.parametrize("kind", ["auto", "host_staged"])
def test_an_urgent_transfer_overtakes_one_that_is_running(scheduler, ends, kind):
    bulk, sink = (place.empty(64 * MIB) for place in ends)
    source, target = ends[0].create(pattern(8 * MIB)), ends[1].empty(8 * MIB)
    slow = scheduler.schedule(bulk, sink, strategy=pl.TransferStrategy(kind, chunk_size=1))
    wait_until(lambda: slow.progress > 0)
    scheduler.schedule(source, target, strategy=kind, priority="high").result(LIMIT)
    assert same(target, pattern(8 * MIB))
    assert slow.cancel()


def test_a_flood_of_urgent_chunks_starves_nothing(scheduler, ends):
    slowly = pl.TransferStrategy(chunk_size=1)
    bulk, sink, source, target = (place.empty(size) for size in (64 * MIB, 20) for place in ends)
    flood = scheduler.schedule(bulk, sink, strategy=slowly, priority="critical")
    scheduler.schedule(source, target, strategy=slowly, priority="background").result(LIMIT)
    assert flood.cancel()
