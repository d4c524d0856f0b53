"""`optimize_placement`, and the choice among links."""

import numpy as np
import pytest
from helpers import KIB, LIMIT, pattern, same, wait_until

import peerlane as pl
from benchmarks import machines

DATA = pattern(64 * KIB)


def tracked(fabric):
    buffer = fabric.buffers.create(DATA, "cpu:0")
    fabric.coherence.track(buffer)
    return buffer


def read_from(fabric, buffer, device, times):
    for _ in range(times):
        copy = fabric.buffers.create(fabric.coherence.replica(buffer, device), device).wait(LIMIT)
    return copy


def optimized(fabric, *arguments):
    placements = fabric.coherence.optimize_placement(*arguments)
    assert fabric.coherence.optimize_placement(*arguments) == []
    return [(each.action, each.device) for each in placements]


def test_what_is_read_from_afar_is_replicated(fabric, device):
    buffer = tracked(fabric)
    read_from(fabric, buffer, device, 5)
    read_from(fabric, buffer, "cpu:2", 1)
    assert optimized(fabric, ["cpu:2"]) == []
    assert optimized(fabric) == [("replicate", device)]
    assert fabric.coherence.replica(buffer, device).device == device
    fabric.scheduler.schedule(DATA[::-1], buffer)
    assert same(read_from(fabric, buffer, device, 1), DATA[::-1])
    buffer.close()
    wait_until(lambda: fabric.pool(device).statistics().allocated_bytes == 0)


def test_what_changes_between_reads_is_not(fabric):
    buffer = tracked(fabric)
    for _ in range(5):
        fabric.scheduler.schedule(DATA, buffer)
        read_from(fabric, buffer, "cpu:1", 1)
    assert optimized(fabric) == []


def test_the_home_migrates_to_its_main_writer(fabric, device):
    buffer, news = tracked(fabric), fabric.buffers.create(DATA[::-1], device)
    for _ in range(4):
        fabric.scheduler.schedule(news, buffer)
    assert optimized(fabric) == [("migrate", device)]
    assert fabric.coherence.statistics().migrations == 1
    fabric.scheduler.schedule(DATA, fabric.coherence.replica(buffer, device))
    with fabric.coherence.read(buffer) as part:
        assert same(part, DATA)


def test_disjoint_ranges_are_partitioned(fabric, device):
    buffer = tracked(fabric)
    shares = {device: slice(0, 1000), pl.device("cpu:2"): slice(5000, 9000)}
    for user, share in shares.items():
        read_from(fabric, buffer[share], user, 3)
    assert set(optimized(fabric)) == {("partition", user) for user in shares}
    for user, share in shares.items():
        part = fabric.coherence.replica(buffer[share], user)
        assert (part.device, same(part, DATA[share])) == (user, True)
        assert fabric.pool(user).statistics().allocated_bytes == part.nbytes


def test_only_cold_clean_copies_that_nobody_holds_are_evicted(fabric):
    buffer, coherence = tracked(fabric), fabric.coherence
    users_own = coherence.replicate(buffer, "cpu:4")
    for number in (1, 2, 3):
        read_from(fabric, buffer, f"cpu:{number}", 6)
    assert len(optimized(fabric)) == 3
    held = coherence.replica(buffer, "cpu:2")
    fabric.scheduler.schedule(DATA[:1], coherence.replica(buffer, "cpu:3"))
    read_from(fabric, buffer[1:], "cpu:0", 20)
    assert optimized(fabric) == [("evict", "cpu:1")]
    read_from(fabric, buffer[1:], "cpu:0", 20)
    assert optimized(fabric) == []
    coherence.synchronize(buffer)
    assert all(same(copy, DATA) for copy in (buffer, held, users_own))
    assert optimized(fabric) == [("evict", "cpu:3")]


def test_an_eviction_lets_a_dropped_array_go(fabric):
    other, array = tracked(fabric), DATA.copy()
    fabric.coherence.track(array)
    read_from(fabric, array, "cpu:1", 20)
    assert optimized(fabric) == [("replicate", "cpu:1")]
    fabric.scheduler.wait_for_device("cpu:1", LIMIT)
    del array
    fabric.coherence.record_access(other, "read")
    assert optimized(fabric) == [("evict", "cpu:1")]
    assert fabric.coherence.statistics().tracked == 1


def test_scarce_memory_goes_to_the_slowest_link():
    with pl.Fabric(memory_limit=DATA.nbytes * 5 // 2) as fabric:
        near, far = (fabric.buffers.create(DATA, id) for id in ("cpu:0", "cpu:2"))
        sink = fabric.buffers.create_empty("cpu:1", DATA.size)
        for buffer in (near, far):
            fabric.coherence.track(buffer)
            for _ in range(4):
                fabric.scheduler.schedule(buffer, sink)
        matrix = {
            id: {"cpu:1": pl.P2PConnectionCapability(True, "host", rate, True, "")}
            for id, rate in (("cpu:0", 50), ("cpu:2", 5))
        }
        assert optimized(fabric, None, matrix) == [("replicate", "cpu:1")]
        assert [fabric.coherence.replica(each, "cpu:1").device for each in (near, far)] == [
            "cpu:0",
            "cpu:1",
        ]


@pytest.mark.parametrize("holder", ["cpu:6", "cpu:3"])
def test_stale_bytes_come_over_the_best_link(holder):
    with pl.Fabric.rehearse(pl.Topology.parse(machines.dgx1()), 1) as fabric:
        source, coherence = np.arange(1000), fabric.coherence
        valid = [coherence.replicate(source, id, sync="eager") for id in ("cpu:1", holder, "cpu:2")]
        replica = coherence.replicate(valid[0], "cpu:7")
        coherence.record_access(replica, "read")
        pairs = fabric.scheduler.statistics().pairs
        assert [pair.source for pair in pairs if pair.target == "cpu:7"] == [holder]
        assert same(replica, source)
