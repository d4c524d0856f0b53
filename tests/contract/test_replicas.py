"""Replicas, case by case."""

import asyncio
import logging
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import LIMIT, MIB, leaky_array, pattern, same, wait_until

import peerlane as pl
from benchmarks import machines

DATA = np.arange(100)


@pytest.fixture
def coherence(fabric):
    return fabric.coherence


@pytest.fixture
def source():
    return DATA.copy()


def write(coherence, buffer, where, value):
    """As a kernel would: Peerlane hears of it afterwards."""
    array = buffer if isinstance(buffer, np.ndarray) else buffer.numpy()
    array[where] = value
    coherence.record_access(buffer, "write", where.start, where.stop - where.start)


def read(coherence, buffer):
    coherence.record_access(buffer, "read", timeout=LIMIT)
    return np.array(buffer)


def changed(*writes):
    expected = DATA.copy()
    for where, value in writes:
        expected[where] = value
    return expected


def test_only_stale_ranges_move_and_as_one_transfer(coherence, scheduler, source, device):
    replica = coherence.replicate(source, device)
    assert coherence.statistics().bytes_moved == 0
    assert same(read(coherence, replica), DATA)
    for start in range(0, 90, 9):
        write(coherence, source, slice(start, start + 1 + start // 18), -1)
    before = scheduler.statistics()
    assert same(read(coherence, replica), source)
    assert same(read(coherence, replica), source)
    after, counts = scheduler.statistics(), coherence.statistics()
    assert (after.transfers - before.transfers, after.bytes - before.bytes) == (1, 30 * 8)
    assert (counts.reads, counts.writes, counts.hits, counts.misses) == (3, 10, 1, 2)
    assert (counts.bytes_moved, counts.invalidations, counts.coherent) == (130 * 8, 10, 2)
    assert 0 < coherence.overhead_percentage <= 100


def test_eager_and_write_through_copies_need_no_read(coherence, scheduler, source, device):
    through = coherence.replicate(source, device, 10, 20, sync="write_through")
    eager, lazy = (coherence.replicate(source, device, sync=mode) for mode in ("eager", "lazy"))
    assert same(eager, DATA)
    with coherence.write(through, 5, 3) as part:
        scheduler.schedule(np.full(3, -1), part)
    assert same(source, changed((slice(15, 18), -1)))
    assert same(eager, source)
    assert coherence.statistics().incoherent == 2  # `through` has been filled in part
    assert same(read(coherence, lazy), source)


@pytest.mark.parametrize("way", ["schedule", "blocks", "broadcast", "many", "create"])
def test_any_schedulers_transfers_are_reads_and_writes(fabric, coherence, source, device, way):
    first, second = coherence.replicate(source, device), np.zeros_like(DATA)
    coherence.track(second, other := np.zeros_like(DATA))
    with pl.P2PTransferScheduler() as scheduler:
        match way:
            case "schedule":
                scheduler.schedule(first.view("u1"), second.view("u1"))
            case "blocks":
                rows = first.reshape(10, 10), second.reshape(10, 10)
                scheduler.schedule_blocks(*rows, range(10), range(10), axis=1)
            case "broadcast":
                scheduler.broadcast(first, [np.empty_like(DATA), second])
            case "many":
                scheduler.schedule_many([first[:30], first[30:]], [second[:30], second[30:]])
            case "create":
                scheduler.schedule(fabric.buffers.create(first, device), second)
        assert coherence.statistics().bytes_moved == DATA.nbytes  # `second` needed no filling
        assert same(read(coherence, other), DATA)


def test_a_cancelled_write_loses_nothing(coherence, scheduler, source, device, gate):
    replica = coherence.replicate(source, device)
    transfer = scheduler.schedule(-DATA, replica, after=gate)
    with pytest.raises(TimeoutError):
        coherence.record_access(source, "read", timeout=0.01)
    assert transfer.cancel()
    assert same(read(coherence, source), DATA)
    assert same(read(coherence, replica), DATA)
    assert coherence.statistics().bytes_moved == DATA.nbytes


def test_a_write_that_fails_half_way_is_repaired(coherence, scheduler):
    replica = leaky_array()
    source = np.zeros_like(replica)
    coherence.track(replica, source)
    strategy = pl.TransferStrategy(verify=True)
    with pytest.raises(pl.TransferError, match="verification"):
        scheduler.schedule(pattern(replica.size), replica, strategy=strategy).result(LIMIT)
    assert not read(coherence, source).any()
    assert not read(coherence, replica).any()


def test_a_failed_write_to_the_only_valid_copy_is_reported(fabric, coherence, device, gate):
    source = fabric.buffers.create(DATA, device)
    replica = coherence.replicate(source, "cpu:2")
    transfer = fabric.scheduler.schedule(-DATA, source, after=gate)
    gate.set_exception(RuntimeError())
    with pytest.raises(pl.TransferError, match="cannot be brought up to date"):
        read(coherence, replica)
    assert transfer.exception(LIMIT)
    assert same(read(coherence, replica), DATA)


def test_cancelled_writes_with_a_push_between_leave_no_trace(fabric, coherence, device, gate):
    source = fabric.buffers.create(DATA, device)
    eager = coherence.replicate(source, "cpu:2", sync="eager").wait(LIMIT)
    writes = [fabric.scheduler.schedule(-DATA, copy, after=gate) for copy in (source, eager)]
    assert all(transfer.cancel() for transfer in writes)
    assert all(same(read(coherence, copy), DATA) for copy in (eager, source))


def test_a_large_stale_replica_is_fetched_for_a_queue(fabric, coherence):
    source = pattern(4 * MIB)
    with fabric.queues.create_queue("cpu:1", "cpu:0") as queue:
        queue.put(coherence.replicate(source, "cpu:1"))
        assert same(queue.get(timeout=LIMIT), source)


@pytest.mark.parametrize("how", ["close", "drop", "untrack", "close the manager"])
def test_a_replica_that_leaves_hands_over_its_bytes(fabric, coherence, source, device, how):
    replica = coherence.replicate(source, device)
    fabric.scheduler.schedule(-DATA, replica, 40, 40, 10)
    match how:
        case "close":
            replica.close()
        case "untrack":
            coherence.untrack(replica)
        case "close the manager":
            coherence.close()
    del replica
    assert same(source, changed((slice(40, 50), -DATA[40:50])))
    assert coherence.statistics().tracked == (0 if coherence.closed else 1)
    wait_until(lambda: fabric.pool(device).statistics().allocated_bytes == 0)


def test_replicas_outlive_their_source_and_then_go(fabric, coherence, device):
    source = fabric.buffers.create(DATA, device)
    left, right = (coherence.replicate(source, "cpu:0", offset, 60) for offset in (0, 40))
    del source
    wait_until(lambda: fabric.pool(device).statistics().allocated_bytes == 0)
    assert same(read(coherence, left), DATA[:60])
    write(coherence, left, slice(50, 60), -1)
    assert same(read(coherence, right), changed((slice(50, 60), -1))[40:])
    del left, right
    assert coherence.statistics().tracked == 0
    wait_until(lambda: fabric.pool("cpu:0").statistics().allocated_bytes == 0)


def test_another_librarys_array_is_let_go_with_its_last_replica(coherence):
    replica = coherence.replicate(source := DATA.copy(), "cpu:1")
    replica.close()
    assert same(read(coherence, coherence.replicate(source, "cpu:1")), DATA)
    del source
    assert coherence.statistics().tracked == 0


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_an_array_is_tracked_for_as_long_as_its_memory_lives(coherence, device, library):
    array = pytest.importorskip(library).asarray(DATA.copy())
    coherence.track(array[:])  # a view that is gone at once, as those of a state_dict are
    coherence.replicate(array[:], device).close()
    assert same(read(coherence, coherence.replicate(array[10:], device)), DATA[10:])
    coherence.synchronize(array)
    del array
    assert coherence.statistics().tracked == 0


def test_a_tensor_with_other_memory_can_be_tracked_again(coherence):
    torch = pytest.importorskip("torch")
    weight = torch.nn.Parameter(torch.zeros(100))
    coherence.replicate(weight, "cpu:1").close()
    old, weight.data = weight.data, torch.ones(100)
    assert same(read(coherence, coherence.replicate(old, "cpu:1")), np.zeros(100, "f4"))

    replica = coherence.replicate(weight, "cpu:1")
    storage, weight.data = weakref.ref(weight.untyped_storage()), torch.empty(100)
    coherence.untrack(weight)
    assert same(read(coherence, replica), np.ones(100, "f4"))
    wait_until(lambda: storage() is None)


def test_a_resized_tensor_does_not_claim_its_old_address(coherence):
    torch = pytest.importorskip("torch")
    memory = DATA.copy()
    tensor = torch.from_numpy(memory)
    coherence.track(tensor)
    tensor.share_memory_()  # which moves the storage, and here leaves the old memory in use
    assert same(read(coherence, coherence.replicate(memory, "cpu:1")), DATA)


def test_what_is_left_of_earlier_tracking_is_not_in_the_way(fabric, coherence, source):
    coherence.replicate(source[:50], "cpu:1").close()
    coherence.replicate(source, "cpu:1").close()
    with pl.P2PMemoryCoherenceManager() as other:
        orphan = other.replicate(source, "cpu:1")
        other.untrack(source)
        coherence.track(orphan, -DATA)
    assert same(read(coherence, orphan), -DATA)


def test_a_dropped_managers_copies_pass_to_the_next(coherence, source):
    dropped = pl.P2PMemoryCoherenceManager()
    early = dropped.replicate(source, "cpu:1")
    write(dropped, early, slice(0, 5), -1)
    del dropped
    assert same(read(coherence, coherence.replicate(source, "cpu:2")), changed((slice(0, 5), -1)))
    assert same(read(coherence, early), changed((slice(0, 5), -1)))


def test_closing_a_view_is_like_dropping_it(coherence, source):
    replica = coherence.replicate(source, "cpu:1").reshape(10, 10)
    with coherence.write(replica) as part, part:
        part.numpy()[:5] = -1
    assert coherence.statistics().tracked == 2
    replica.close()
    assert coherence.statistics().tracked == 1
    assert same(source, changed((slice(0, 5), -1)))


def test_a_gathered_part_may_be_closed(coherence, source):
    replica = coherence.replicate(transposed := source.reshape(10, 10).T, "cpu:1")
    with coherence.write(transposed) as part, part:
        part.numpy()[:] = -1
    assert (read(coherence, replica) == -1).all()


@pytest.mark.parametrize("how", ["close", "untrack"])
def test_a_copy_that_leaves_inside_a_write_loses_none_of_it(fabric, coherence, source, device, how):
    replica = coherence.replicate(source, device)
    with coherence.write(replica, 10, 5) as part:
        replica.close() if how == "close" else coherence.untrack(replica)
        fabric.scheduler.schedule(np.full(5, -1), part)
    assert same(source, changed((slice(10, 15), -1)))
    del replica, part
    wait_until(lambda: fabric.pool(device).statistics().allocated_bytes == 0)


def test_a_write_that_outlasts_its_manager_says_so(coherence, source):
    replica = coherence.replicate(source, "cpu:1")
    with pytest.raises(pl.ClosedError, match="stays in the replica"), coherence.write(replica):
        coherence.close()


@pytest.fixture
def slow():
    """Its links take tens of milliseconds for a MiB."""
    with pl.Fabric.rehearse(pl.Topology.parse(machines.dgx1()), 2e-3) as fabric:
        yield fabric


def congest(fabric, source, target):
    ends = (fabric.buffers.create_empty(device, MIB) for device in (source, target))
    fabric.scheduler.schedule(*ends, priority="critical")


def test_a_transfer_is_not_overtaken_by_a_write_two_fetches_away(slow, source):
    coherence = slow.coherence
    near = coherence.replicate(source, "cpu:1")
    congest(slow, "cpu:0", "cpu:1")
    coherence.prefetch(near)
    snapshot = slow.buffers.create(coherence.replicate(near, "cpu:1"), "cpu:1")
    write(coherence, source, slice(0, 100), -1)
    assert same(snapshot, DATA)


@pytest.mark.parametrize(("where", "merges"), [(slice(0, 1), 2), (slice(50, 51), 1)])
def test_only_a_write_to_its_own_bytes_restarts_a_merge(coherence, source, where, merges):
    replica, seen = coherence.replicate(source, "cpu:1"), []
    write(coherence, source, slice(0, 100), 1)
    write(coherence, replica, slice(0, 1), 2)

    def merge(older, newer):
        seen.append(newer[0])
        if len(seen) == 1:
            write(coherence, replica, where, 5)  # as another thread might
        return older + newer

    coherence.on_conflict = merge
    coherence.record_access(source, "read", 0, 1)
    assert (len(seen), source[0]) == (merges, 1 + seen[-1])


def test_a_source_can_become_a_replica_with_its_own(coherence, source):
    middle, last = np.zeros(50, DATA.dtype), np.zeros(10, DATA.dtype)
    coherence.track(last, middle, 5, 10)
    coherence.track(middle, source, 50)
    assert same(read(coherence, last), DATA[55:65])


@pytest.fixture
def rivals(coherence, source):
    """Elements 15 to 20 are in conflict. The replica wrote them first."""
    replica = coherence.replicate(source, "cpu:1")
    read(coherence, replica)
    write(coherence, replica, slice(10, 20), -1)
    write(coherence, source, slice(15, 25), -2)
    return source, replica


@pytest.mark.parametrize("by_default", [False, True])
@pytest.mark.parametrize(
    ("policy", "value"),
    [("last", -2), ("FIRST", -1), ("source", -2), (lambda a, b: 9 * a + b, -11)],
)
def test_a_policy_ends_a_conflict(coherence, rivals, device, policy, value, by_default):
    bystander = coherence.replicate(rivals[0], device)
    expected = changed((slice(10, 15), -1), (slice(15, 20), value), (slice(20, 25), -2))
    if by_default:
        coherence.on_conflict = policy
    else:
        coherence.synchronize(bystander, policy)
    assert all(same(read(coherence, copy), expected) for copy in (bystander, *rivals))
    assert (coherence.statistics().conflicts, coherence.statistics().incoherent) == (1, 0)


def test_a_conflict_raises_and_both_versions_stay(fabric, coherence, rivals):
    source, replica = rivals
    for attempt in (
        lambda: coherence.synchronize(source),
        lambda: coherence.record_access(replica, "read", 19, 5),
        lambda: fabric.buffers.create(replica, "cpu:0"),
    ):
        with pytest.raises(pl.ConflictError, match=r"elements 15 to 20 .* on cpu:1 and on cpu:0"):
            attempt()
    with pytest.raises(ValueError, match="must return an array of shape"):
        coherence.synchronize(source, lambda older, newer: None)
    coherence.record_access(source, "read", 0, 15)
    assert (source[14], source[15], replica.numpy()[15]) == (-1, -2, -1)
    replica.close()
    coherence.synchronize(source, "first")
    assert same(source, changed((slice(10, 20), -1), (slice(20, 25), -2)))
    wait_until(lambda: fabric.pool("cpu:1").statistics().allocated_bytes == 0)


def test_a_transfer_overwrites_a_conflict(coherence, scheduler, rivals):
    scheduler.schedule(DATA, rivals[1])
    assert same(read(coherence, rivals[0]), DATA)


@pytest.mark.parametrize(
    ("policy", "value"), [("last", 8), ("first", 8), ("source", 0), (np.subtract, 2 - 4 - 8)]
)
def test_three_siblings_conflict(coherence, source, policy, value):
    a, b, c = (coherence.replicate(source, f"cpu:{n}") for n in range(3))
    for replica, written in ((a, 1), (b, 2), (c, 4), (a, 8)):
        write(coherence, replica, slice(0, 1), written)
    coherence.synchronize(source, policy)
    assert all(same(copy, changed((0, value))) for copy in (source, a, b, c))


def test_closing_with_a_conflict_says_so(coherence, rivals, caplog):
    with caplog.at_level(logging.WARNING, "peerlane.coherence"):
        coherence.close()
    assert "conflicting versions" in caplog.text
    assert rivals[0][10] == -1


@pytest.mark.parametrize(("name", "step"), [("sequential", 4), ("strided", 9)])
def test_a_regular_reader_is_prefetched(coherence, source, device, name, step):
    replica = coherence.replicate(source, device)
    for start in range(0, 10 * step, step):
        with coherence.read(replica, start, 4) as part:
            assert same(part, DATA[start : start + 4])
    counts = coherence.statistics()
    assert counts.misses <= 3
    assert counts.patterns[name] >= 8
    assert counts.prefetched_bytes > 0


def test_no_prefetch_overwrites_a_write_that_is_yet_to_be_recorded(coherence, source):
    replica = coherence.replicate(source, "cpu:1")
    replica.numpy()[12] = -1
    for start in (0, 4, 8):
        coherence.record_access(replica, "read", start, 4)
    coherence.record_access(replica, "write", 12, 1)
    assert same(read(coherence, source), changed((12, -1)))


def test_no_push_overwrites_an_open_write(coherence, source):
    eager = coherence.replicate(source, "cpu:1", sync="eager")
    with coherence.write(eager, 0, 10) as part:
        part.numpy()[:] = -1
        write(coherence, source, slice(5, 15), -2)
    assert same(read(coherence, source), changed((slice(0, 10), -1), (slice(10, 15), -2)))


def test_patterns_of_several_devices_are_recognized(coherence, source):
    replicas = [coherence.replicate(source, f"cpu:{n}") for n in range(4)]
    for replica in replicas:
        read(coherence, replica)
    for replica in replicas:
        with coherence.write(replica, 0, 10) as part:
            part.numpy()[:] += 1
    patterns = coherence.statistics().patterns
    assert (patterns["broadcast"], patterns["reduction"], patterns["random"]) == (3, 3, 2)
    assert read(coherence, source)[0] == 4


def test_prefetch_fills_the_chosen_devices(coherence, source, device):
    chosen, other = coherence.replicate(source, device), coherence.replicate(source, "cpu:2")
    coherence.prefetch(source, [device]).result(LIMIT)
    assert same(chosen, DATA)
    assert coherence.statistics().incoherent == 1
    coherence.prefetch(other).result(LIMIT)
    assert same(other, DATA)


def test_wrong_arguments_are_refused_at_the_call(fabric, coherence, source):
    replica, spare = coherence.replicate(source, "cpu:1"), np.empty_like(DATA)
    chained = coherence.replicate(replica, "cpu:2")
    with pl.P2PMemoryCoherenceManager() as other:
        for error, words, call in (
            (IndexError, "out of bounds", lambda: coherence.replicate(source, "cpu:1", 90, 11)),
            (IndexError, "out of bounds", lambda: coherence.read(replica, 101)),
            (ValueError, "at least 0", lambda: coherence.record_access(replica, "read", -1)),
            (ValueError, "not tracked", lambda: coherence.write(spare)),
            (ValueError, "not tracked", lambda: coherence.synchronize(spare)),
            (ValueError, "not tracked", lambda: other.replica(source, "cpu:1")),
            (ValueError, "another", lambda: other.track(spare, source)),
            (ValueError, "cycle", lambda: coherence.track(source, chained)),
            (ValueError, "cycle", lambda: coherence.track(spare, spare)),
            (ValueError, "replica already", lambda: coherence.track(replica, spare)),
            (ValueError, "has 100 elements", lambda: coherence.track(spare, source, 1, 99)),
            (TypeError, "convert", lambda: coherence.track(spare.view("f8"), source)),
            (TypeError, "capability", lambda: coherence.track(spare, source, capability=3)),
            (ValueError, "one of lazy", lambda: coherence.track(spare, source, sync="soon")),
            (ValueError, "one of read", lambda: coherence.record_access(source, "peek")),
            (ValueError, "one of raise", lambda: pl.P2PMemoryCoherenceManager(on_conflict="no")),
            (TypeError, "must be a list", lambda: coherence.prefetch(source, "cpu:1")),
            (TypeError, "matrix must be", lambda: coherence.optimize_placement(None, [1])),
        ):
            with pytest.raises(error, match=words):
                call()
    assert (coherence.statistics().tracked, coherence.statistics().bytes_moved) == (3, 0)
    coherence.close()
    with pytest.raises(pl.ClosedError, match="is closed"):
        coherence.record_access(replica, "read")


def test_the_coroutines_wait_without_holding_up_the_loop(
    coherence, scheduler, source, device, gate
):
    async def main():
        replica = await coherence.areplicate(source, device)
        scheduler.schedule(-DATA, source, after=gate)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(coherence.arecord_access(replica, "read"), 0.01)
        asyncio.get_running_loop().call_soon(gate.set_result, None)
        async with coherence.write(replica, 0, 10) as part:
            assert same(await part.anumpy(), -DATA[:10])
            await scheduler.schedule(DATA[:10], part)
        await coherence.asynchronize(source)
        assert await coherence.aoptimize_placement() == []
        await replica.aclose()

    asyncio.run(main())
    assert same(source, np.r_[DATA[:10], -DATA[10:]])


def test_threads_that_write_their_own_ranges_lose_nothing(coherence):
    source, start = np.zeros(4, int), threading.Barrier(4, timeout=LIMIT)

    def count(index):
        start.wait()
        for _ in range(40):
            with coherence.write(coherence.replicate(source, f"cpu:{index}"), index, 1) as part:
                part.numpy()[0] += 1

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(count, range(4)))
    assert read(coherence, source).tolist() == [40] * 4


def test_closing_waits_for_its_hand_over_while_another_thread_is_busy(slow, source):
    coherence, stop = slow.coherence, threading.Event()
    others = [coherence.replicate(DATA.copy(), "cpu:1") for _ in range(100)]

    def watch():
        while not stop.is_set():
            assert coherence.statistics().tracked >= len(others)

    with ThreadPoolExecutor() as pool:
        watching = pool.submit(watch)
        try:
            for value in range(8):
                with coherence.replicate(source, "cpu:1") as replica:
                    with coherence.write(replica) as part:
                        part.numpy()[:] = value
                    congest(slow, "cpu:1", "cpu:0")
                assert source[-1] == value
        finally:
            stop.set()
        watching.result(LIMIT)


def test_a_forked_child_leaves_its_parents_copies_alone(run_program):
    code = """
        fabric = pl.Fabric()
        source = fabric.buffers.create(np.zeros(8), "cpu:0")
        replica = fabric.coherence.replicate(source, "cpu:1")
        fabric.scheduler.schedule(np.ones(8), replica).result()
        if not (child := os.fork()):
            replica.close()
            with fabric.coherence.read(fabric.coherence.replicate(np.full(1, 7), "cpu:1")) as part:
                os._exit(part.numpy()[0])
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), source.numpy().sum())
        fabric.coherence.synchronize(source)
        print(source.numpy().sum())
    """
    assert run_program(code).split() == ["7", "0.0", "8.0"]


def test_a_full_pool_gets_the_memory_of_a_closed_replica_ahead_of_the_notifier(gate):
    with pl.Fabric(["cpu:0"], memory_limit=8 * MIB) as fabric:
        source, resume = fabric.buffers.create(np.zeros(8 * MIB, "u1"), "cpu:0"), threading.Event()
        stalling = fabric.scheduler.schedule(pattern(8), np.zeros(8, "u1"), after=gate)
        stalling.add_done_callback(lambda _: resume.wait(LIMIT))
        gate.set_result(None)
        try:
            with fabric.coherence.replicate(source, "cpu:1") as replica:
                fabric.scheduler.schedule(pattern(8 * MIB), replica).result(LIMIT)
            assert fabric.pool("cpu:1").allocate(8 * MIB).nbytes == 8 * MIB
        finally:
            resume.set()
        assert same(source, pattern(8 * MIB))
