"""GPU arrays in and out, and pinned memory."""

import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from cuda_helpers import Array, Consumed
from helpers import KIB, LIMIT, MIB, RECORD, address, pattern, same

import peerlane as pl

pytestmark = pytest.mark.gpu


def test_every_way_to_name_a_gpu_gives_the_same_one(gpus):
    gpu = gpus[-1]
    names = [gpu.id, gpu.uuid, gpu.uuid[:-2], pickle.loads(pickle.dumps(gpu))]
    assert {pl.device(name) for name in names} == {gpu}
    assert not gpu.capabilities.host_accessible
    with pl.Fabric() as fabric:
        assert fabric.devices == gpus
    with pytest.raises(ValueError, match=f"not there.*{gpu.uuid}"):
        pl.device(f"cuda:{len(gpus)}")


def test_the_host_gets_only_copies(fabric, gpu):
    buffer = fabric.buffers.create(pattern((4, 6), "i2"), gpu)
    assert not buffer.numpy().flags.writeable
    assert same(np.from_dlpack(buffer[::2], device="cpu"), pattern((4, 6), "i2")[::2])
    assert bytes(buffer) == pattern(48).tobytes()
    # Beside PyTorch's CUDA build it has no buffer protocol at all, for the sake of `torch.asarray`.
    error, text = (TypeError, "bytes-like") if torch.version.cuda else (BufferError, r"\.numpy\(\)")
    with pytest.raises(error, match=text):
        memoryview(buffer)
    with pytest.raises(ValueError, match="copy"):
        np.asarray(buffer, copy=False)
    with pytest.raises(BufferError, match="create"):
        buffer.__dlpack__(copy=True)


def test_jax_takes_a_buffer_by_dlpack_which_keeps_its_memory(fabric, gpu, monkeypatch):
    """`jnp.asarray` would otherwise take the array interface, and keep no reference."""
    monkeypatch.setattr(pytest.importorskip("jax.dlpack"), "from_dlpack", Consumed)
    taken = fabric.buffers.create(pattern(MIB), gpu).__jax_array__()
    later = [fabric.buffers.create(np.zeros(MIB, "u1"), gpu) for _ in range(3)]
    fabric.pool(gpu).cleanup()
    assert taken.address not in map(address, later)
    assert same(pl.wrap(Array(taken.address, MIB, None)), pattern(MIB))


@pytest.mark.parametrize("dtype", ["f4", ">i2", "M8[s]", RECORD], ids=str)
def test_the_array_interface_leads_back_to_the_same_memory(fabric, gpu, dtype):
    expected = pattern((6, 5), dtype)
    buffer = fabric.buffers.create(expected, gpu)
    for key in (slice(None), slice(None, None, -2), slice(0)):
        interface = buffer[key].__cuda_array_interface__
        again = pl.wrap(SimpleNamespace(__cuda_array_interface__=interface))
        assert same(again, expected[key])
    assert Consumed(buffer.view("u1")).address == address(buffer)
    assert Consumed(buffer.view("u1")).device == (2, int(gpu.id[5:]))


def test_dlpack_carries_the_types_that_the_interface_cannot(fabric, gpu):
    buffer = fabric.buffers.create(pattern(8, "u2"), gpu).view("bfloat16")
    assert not hasattr(buffer, "__cuda_array_interface__")
    assert not hasattr(pl.wrap(pattern(8)), "__cuda_array_interface__")
    producer = SimpleNamespace(
        __dlpack__=buffer.__dlpack__,
        __dlpack_device__=buffer.__dlpack_device__,
        __cuda_array_interface__={"typestr": "<V2", "stream": 1, "data": (0, True)},
    )
    again = pl.wrap(producer)
    assert (again.device, same(again, buffer)) == (gpu, True)
    with pytest.raises(ValueError, match="read-only"):
        fabric.scheduler.schedule(buffer[:1], again[1:])


def test_an_interface_keeps_the_memory_for_as_long_as_its_object_lives(fabric, gpu):
    buffer = fabric.buffers.create(pattern(MIB), gpu)
    consumer = SimpleNamespace(__cuda_array_interface__=buffer.__cuda_array_interface__)
    buffer.close()
    fabric.pool(gpu).cleanup()
    assert same(pl.wrap(consumer), pattern(MIB))
    del buffer
    assert fabric.pool(gpu).statistics().active_buffers == 0


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"data": (pattern(8).ctypes.data, False)}, ValueError, "no GPU's memory"),
        ({"data": (0, False)}, ValueError, "address 0"),
        ({"data": ()}, TypeError, "malformed"),
        ({"shape": (-1,)}, ValueError, "shape"),
        ({"typestr": "|O"}, TypeError, "object"),
        ({"mask": 1}, TypeError, "mask"),
    ],
)
def test_a_wrong_interface_is_refused(fabric, gpu, change, error, message):
    buffer = fabric.pool(gpu).allocate(8)
    with pytest.raises(error, match=message):
        pl.wrap(SimpleNamespace(__cuda_array_interface__=buffer.__cuda_array_interface__ | change))


def test_only_pinned_memory_goes_without_staging(fabric, gpu, tools):
    expected, target = pattern((64, 64 * KIB)), fabric.pool(gpu).allocate(4 * MIB)
    pooled, array = fabric.buffers.create(expected, "cpu:1", pinned=True), expected.copy()
    wrapped = pl.wrap(array, pin=True)
    kinds = {
        "direct": [
            pooled,
            pooled[::2],
            pooled.numpy(),
            wrapped[3:],
            pl.wrap(array[5:], pin=True),
            tools.pinned(expected.ravel()),
        ],
        "host_staged": [expected, pooled.numpy().T, array],
    }
    for kind, sources in kinds.items():
        for source in sources:
            assert fabric.scheduler.schedule(source, target).plan.kind == kind
            sent = np.asarray(source).ravel()
            assert same(target[: sent.size], sent)


def test_arrays_that_cannot_be_pinned_still_arrive(fabric, gpu, caplog):
    array = pattern(MIB)
    halves = pl.wrap(array[: 600 * KIB], pin=True), pl.wrap(array[400 * KIB :], pin=True)
    for source in (*halves, array):
        assert same(fabric.buffers.create(source, gpu), source)
    assert caplog.text.count("cannot pin") == 1


def test_pinned_buffers_count_in_their_pool_and_can_be_released(fabric, gpu):
    pool, size = fabric.pool("cpu:1"), 129_500_000
    buffers = [pool.allocate(size, pinned=True), pool.allocate(1000)]
    counts = pool.statistics()
    assert (counts.allocated_bytes, counts.active_buffers) == (size + 1000, 2)
    assert size <= counts.pinned_bytes <= size + 2 * MIB
    buffers.clear()
    assert pool.cleanup() == counts.reserved_bytes
    assert pool.statistics().pinned_bytes == 0


def test_neighbouring_pinned_blocks_never_join(fabric, gpu):
    pool = fabric.pool("cpu:1")
    halves = [pool.allocate(16 * MIB, pinned=True) for _ in range(2)]
    halves.clear()
    whole = fabric.buffers.create(pattern(20 * MIB), "cpu:1", pinned=True)
    assert fabric.buffers.create(whole, gpu).wait(LIMIT).transfer.plan.kind == "direct"


def test_pinned_memory_has_a_cap_that_does_not_stop_transfers(gpus, monkeypatch, caplog):
    monkeypatch.setenv("PEERLANE_PINNED_LIMIT", str(8 * MIB))
    with pl.Fabric() as fabric:
        pool = fabric.pool("cpu:0")
        kept = pool.allocate(6 * MIB, pinned=True)
        with pytest.raises(pl.OutOfMemoryError, match="PEERLANE_PINNED_LIMIT"):
            pool.allocate(kept.nbytes, pinned=True)
        there = fabric.buffers.create(pattern(9 * MIB), gpus[0])
        assert same(fabric.buffers.create(there, "cpu:0"), pattern(9 * MIB))
    assert "without pinned staging" in caplog.text
