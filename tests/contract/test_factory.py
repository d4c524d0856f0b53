import dataclasses

import numpy as np
import pytest
from helpers import LIMIT, MIB, pattern, same, wait_until

import peerlane as pl


def test_empty_buffers_take_any_shape_and_type(fabric, device):
    make = fabric.buffers.create_empty
    assert (make(device, 5).shape, make(device, 5).dtype) == ((5,), np.uint8)
    assert make(device, [2, 3], "bfloat16").nbytes == 12
    assert make(device, (), np.float64).size == 1
    assert make(device, 2, "3f4").shape == (2, 3)


@pytest.mark.parametrize(
    ("arguments", "keywords", "error", "message"),
    [
        (("cpu:0", (2, -3)), {}, ValueError, "-3"),
        (("cpu:0", (-2, -3)), {}, ValueError, "-2"),
        (("cpu:0", 2.5), {}, TypeError, "2.5"),
        (("cpu:0", 2, object), {}, TypeError, "object"),
        (("cpu:0", 2, "float7"), {}, TypeError, "float7"),
        (("cpu:0", (2**40, 2**40)), {}, pl.OutOfMemoryError, str(2**80)),
        (("cpu:0", (0, 2**70)), {}, ValueError, str(2**70)),
        (("npu:0", 2), {}, ValueError, "npu:0"),
        (("cpu:0", 2), {"polled": True}, TypeError, "polled"),
        (("cpu:0", 2), {"chunk_size": 0}, ValueError, "chunk_size"),
        (("cpu:0", 2), {"options": {}}, TypeError, "P2PBufferOptions"),
    ],
)
def test_a_wrong_order_allocates_nothing(fabric, arguments, keywords, error, message):
    with pytest.raises(error, match=message):
        fabric.buffers.create_empty(*arguments, **keywords)
    assert fabric.pool("cpu:0").statistics().allocations == 0


@pytest.mark.parametrize("way", ["array", "wrapped", "exported"])
def test_the_source_may_change_as_soon_as_create_returns(fabric, device, way):
    array = pattern(32 * MIB)
    source = pl.wrap(array) if way == "wrapped" else array
    if way == "exported":
        source = fabric.buffers.create(array, "cpu:0")
        array = source[:].numpy()
    copy = fabric.buffers.create(source, device)
    assert copy.transfer.done()
    array[::-4096] = 0
    assert same(copy, pattern(32 * MIB))


def test_a_copy_of_a_buffer_runs_behind_the_call(fabric, device, gate):
    source = fabric.buffers.create_empty(device, MIB)
    source.numpy()  # an export that has gone is no reason to wait
    fabric.scheduler.schedule(pattern(MIB), source, after=gate)
    copy = fabric.buffers.create(source, device)
    assert not copy.transfer.done()
    gate.set_result(None)
    assert same(copy, pattern(MIB))


def test_a_slice_is_flat(fabric, device):
    source = pattern((6, 5), "i4").T
    assert same(fabric.buffers.create_slice(source, device, 4, 9), source.ravel()[4:13])
    with pytest.raises(IndexError, match="25 to 31"):
        fabric.buffers.create_slice(source, device, 25, 6)


def test_keywords_override_options(fabric, device):
    source = fabric.buffers.create(pattern(16 * MIB), "cpu:0")
    options = pl.P2PBufferOptions(direct=False, pinned=True)
    copy = fabric.buffers.create(source, device, options, asynchronous=False, pooled=False)
    assert (copy.transfer.done(), copy.transfer.plan.kind) == (True, "host_staged")
    assert same(copy, source)
    copy.close()
    # With a GPU present, pinned memory that NumPy has seen goes back on a thread.
    wait_until(lambda: fabric.pool(device).statistics().reserved_bytes == 0)


def test_connections_count_traffic_between_different_devices(fabric):
    buffers = fabric.buffers
    assert buffers.connect("cpu:2", "cpu:0")
    here = buffers.create(pattern(1000), "cpu:0")
    buffers.create(buffers.create(here, "cpu:1"), "cpu:0").wait(LIMIT)
    counts = buffers.connection_statistics()
    assert dataclasses.astuple(counts)[:4] == (2, 2, 2, 2000)
    assert {(c.a.id, c.b.id, c.transfers) for c in counts.connections} == {
        ("cpu:0", "cpu:2", 0),
        ("cpu:0", "cpu:1", 2),
    }
    assert [entry.device for entry in buffers.pool_statistics()] == fabric.devices
    fabric.close()
    assert buffers.connection_statistics().active_connections == 0


def test_the_scheduler_counts_what_happened(fabric, scheduler, gate):
    source, target = (fabric.buffers.create_empty(id, 4 * MIB) for id in ("cpu:1", "cpu:2"))
    for _ in range(3):
        scheduler.schedule(source, target, count=100)
    scheduler.schedule(source, target, after=gate)
    last = scheduler.schedule(source, target, strategy="host_staged")
    waiting = scheduler.statistics()
    assert (waiting.transfers, waiting.bytes, waiting.queued, waiting.active) == (3, 300, 2, 0)
    gate.set_result(None)
    last.result(LIMIT)
    counts = scheduler.statistics()
    assert (counts.transfers, counts.bytes, scheduler.pending_count) == (5, 300 + 8 * MIB, 0)
    assert {(link.source.id, link.target.id): link.bytes for link in counts.links} == {
        ("cpu:1", "cpu:2"): 300 + 4 * MIB,
        ("cpu:1", "cpu:0"): 4 * MIB,
        ("cpu:0", "cpu:2"): 4 * MIB,
    }
    assert all(0 < link.utilization < 1 for link in counts.links)
    assert 0 < counts.average_gb_per_s <= counts.peak_gb_per_s
    assert (
        scheduler.statistics().average_gb_per_s == counts.average_gb_per_s
    )  # idle time is left out
