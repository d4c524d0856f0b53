"""Between a simulated GPU here and another host's memory."""

import pytest
import stand_in

import peerlane as pl

# The stand-in lacks much that UCX would ask of a driver.
SIMULATED = {"launcher": [stand_in.RUN], "UCX_MODULES": "none"}


def test_buffers_versions_and_queues_reach_a_gpu(a, b):
    home = a.member(**SIMULATED, CUDA_VISIBLE_DEVICES="0,1")
    away = b.member(**SIMULATED, CUDA_VISIBLE_DEVICES="1")
    home.run("""
        x = fabric.buffers.create(pattern(9 * MIB), "cpu")
        on_gpu = fabric.buffers.create(x, "cuda:0")
        publisher = fabric.coherence.publish([on_gpu], snapshot_device="cpu")
        q = fabric.queues.create_queue("cuda:0", "cuda:0", mode="rdma")
        q.put(on_gpu)
    """)
    away.run("remote, handle, q = things", things=home.pickled("x, publisher, q"))
    away.run("""
        weights = fabric.coherence.subscribe(handle, device="cuda:0")
        weights.pull(LIMIT)
        arrived = fabric.buffers.create(remote, "cuda:0"), weights.arrays[0], q.get(timeout=LIMIT)
    """)
    checks = "[(each.device.id, same(each.numpy(), pattern(9 * MIB))) for each in arrived]"
    assert away.run(checks) == [("cuda:0", True)] * 3

    away.run("""
        other = fabric.buffers.create(pattern(9 * MIB, seed=1), "cuda:0")
        transfer = fabric.scheduler.schedule(other, remote)
        transfer.order_before(0, LIMIT)
        transfer.result(LIMIT)
        q.put(other)
    """)
    assert home.run("all(same(each.numpy(), pattern(9 * MIB, seed=1)) for each in (x, q.get()))")


def test_a_message_that_finds_no_room_on_the_gpu_is_kept(a, b):
    home = a.member(**SIMULATED, CUDA_VISIBLE_DEVICES="0")
    away = b.member(**SIMULATED, CUDA_VISIBLE_DEVICES="0", STAND_IN_MEMORY=str(64 << 20))
    home.run(
        "q = fabric.queues.create_queue('cpu', 'cuda:0', mode='rdma'); q.put(pattern(40 * MIB))"
    )
    away.run("held = fabric.buffers.create_empty('cuda:0', 40 * MIB)", q=home.pickled("q"))
    with pytest.raises(pl.OutOfMemoryError):
        away.run("q.get()")
    assert away.run("held.close(); same(q.get(timeout=LIMIT).numpy(), pattern(40 * MIB))")
