import os
import queue

import numpy as np
import pytest
from helpers import MIB

import peerlane as pl

DEVICES = [f"cpu:{number}" for number in range(16)]


def ends(channel):
    return channel.source.id, channel.destination.id


def test_every_shape_connects_the_right_devices(fabric):
    factory = fabric.queues
    pair, ring = factory.create_bidirectional("cpu:0", "cpu:2"), factory.create_ring(DEVICES[:3])
    mesh = factory.create_mesh(DEVICES[:3], capacity=5)
    assert list(map(ends, pair)) == [("cpu:0", "cpu:2"), ("cpu:2", "cpu:0")]
    assert list(map(ends, ring)) == [("cpu:0", "cpu:1"), ("cpu:1", "cpu:2"), ("cpu:2", "cpu:0")]
    assert (list(mesh), len(mesh)) == (list(map(ends, mesh.values())), 6)
    everything = [*pair, *ring, *mesh.values()]
    for number, channel in enumerate(everything):
        channel.put(number)
    assert [channel.get_nowait() for channel in everything] == list(range(11))
    pair[0].close()
    assert (factory.active_queue_count, mesh["cpu:2", "cpu:1"].capacity) == (10, 5)
    fabric.close()
    assert (factory.active_queue_count, ring[0].statistics().received) == (0, 1)
    for use in (ring[0].get, lambda: ring[0].put(b""), lambda: factory.create_ring(DEVICES)):
        with pytest.raises(pl.ClosedError, match="is closed"):
            use()


@pytest.mark.counts_pages
def test_a_mesh_costs_next_to_nothing_until_it_is_used(run_program):
    code = """
        def footprint():
            shared = int(open("/proc/self/status").read().split("RssShmem:")[1].split()[0])
            return len(os.listdir("/proc/self/fd")), shared
        with pl.P2PMessageQueueFactory() as factory:
            before = footprint()
            mesh = factory.create_mesh([f"cpu:{number}" for number in range(16)])
            print(*np.subtract(footprint(), before))
            for queue in mesh.values():
                queue.put(b"hello")
            descriptors, kib = np.subtract(footprint(), before)
            print(descriptors, kib < 240 * 64)
        print(*np.subtract(footprint(), before))
    """
    assert run_program(code).splitlines() == ["1 0", "1 True", "0 0"]


def test_the_topology_is_detected_once_on_first_need():
    with pl.P2PMessageQueueFactory(None, pl.P2PMessageQueueOptions(capacity=3)) as factory:
        assert not factory.is_topology_initialized
        assert factory.create_queue("cpu:0", "cpu:1").capacity == 3
        assert factory.is_topology_initialized
        topology = factory.initialize_topology(["cpu:0", "cpu:1"])
        assert factory.initialize_topology(topology.devices) is topology
        assert topology.link(0, 1) == topology.link("cpu:0", "cpu:1")
        assert topology.link(1, 0).p2p


@pytest.mark.parametrize(("p2p", "mode"), [("1", "direct"), ("0", "host_staged")])
def test_the_mode_is_chosen_explained_and_counted(monkeypatch, fabric, make, p2p, mode):
    monkeypatch.setenv("PEERLANE_P2P", p2p)
    info, channel = fabric.queues.connection_info("cpu:0", "cpu:1"), make()
    channel.put_many([b"x" * 10, b"y" * MIB])
    channel.get_many(2)
    counts = channel.statistics()
    assert (info.mode, channel.mode, info.direct) == (mode, mode, mode == "direct")
    assert ("PEERLANE_P2P" in info.reason) == (mode != "direct")
    assert min(info.gb_per_s, info.latency, counts.latency) > 0
    assert (counts.direct, counts.staged) == ((2, 0) if info.direct else (0, 2))
    assert counts.bytes == 10 + MIB


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda f: f.create_ring(["cpu:0"]), ValueError, "at least two"),
        (lambda f: f.create_ring(["cpu:0", "cpu:1", "cpu"]), ValueError, "each once"),
        (lambda f: f.create_mesh([]), ValueError, "at least"),
        (lambda f: f.create_mesh("cpu:0"), TypeError, "list"),
        (lambda f: f.create_broadcast("cpu:0", []), ValueError, "1 to 256"),
        (lambda f: f.create_queue("cpu:0", "tpu:0"), ValueError, "tpu"),
        (lambda f: f.create_queue("cpu", "cpu", capacity=0), ValueError, "capacity"),
        (lambda f: f.create_queue("cpu", "cpu", backpressure="wait"), ValueError, "drop_new"),
        (lambda f: f.create_queue("cpu", "cpu", mode="rdma"), ValueError, "hosts"),
        (lambda f: f.create_queue("cpu", "cpu", dtype=object), TypeError, "object"),
        (lambda f: f.create_queue("cpu", "cpu", name=""), ValueError, "name"),
        (lambda f: f.create_queue("cpu", "cpu", size=1), TypeError, "size"),
        (lambda f: f.create_queue("cpu", "cpu", {}), TypeError, "Options"),
        (lambda f: pl.open_queue("nobody's"), ValueError, "nobody's"),
    ],
)
def test_a_wrong_order_makes_no_queue(fabric, call, error, message):
    with pytest.raises(error, match=message):
        call(fabric.queues)
    assert fabric.queues.active_queue_count == 0


def test_a_name_is_taken_until_its_queue_is_closed(make):
    name = f"ünusual/{os.getpid()}" * 30
    for _ in range(20):
        with make(name=name) as first, pl.open_queue(name) as second:
            first.put(1)
            with pytest.raises(ValueError, match="taken"):
                make(name=name)
            assert second.get_nowait() == 1


def test_readers_of_a_broadcast_share_one_read_only_copy(fabric):
    sender = fabric.queues.create_broadcast("cpu:0", ["cpu:1", "cpu:2"], capacity=1)
    sender.put(np.arange(5))
    first = sender.reader(0).get()
    with pytest.raises(queue.Full, match="reader 1 is 1 messages behind"):
        sender.put(b"", timeout=0.01)
    second = sender.reader(1).get()
    assert np.shares_memory(first, second)
    assert not first.flags.writeable
    assert sender.reader(1).destination == "cpu:2"
    for wrong in (sender.get, lambda: sender.reader(0).put(b"")):
        with pytest.raises(TypeError, match="reader"):
            wrong()
    with pytest.raises(IndexError, match="2"):
        sender.reader(2)
