import asyncio

import numpy as np
import pytest
from helpers import KIB, LIMIT, MIB, pattern, same

import peerlane as pl

SLOWLY = pl.TransferStrategy(chunk_size=1)  # seconds for each megabyte


@pytest.mark.parametrize("kind", ["auto", "direct", "host_staged"])
def test_chunks_come_whole_and_in_order(pool, scheduler, kind):
    source = pattern(20 * MIB + 5)
    buffer = pool.allocate_streaming(source.size, 3 * MIB)
    scheduler.schedule(source, buffer, strategy=kind)
    chunks = [chunk.numpy().copy() for chunk in buffer.chunks(LIMIT)]
    assert [chunk.size for chunk in chunks] == [3 * MIB] * 6 + [2 * MIB + 5]
    assert same(np.concatenate(chunks), source)


def test_early_chunks_are_usable_while_later_ones_arrive(fabric, pool, scheduler):
    source = pattern(64 * MIB)
    buffer = pool.allocate_streaming(source.size, KIB)
    transfer = scheduler.schedule(source, buffer, strategy=SLOWLY)
    chunks = buffer.chunks(LIMIT)
    assert same(next(chunks), source[:KIB])
    assert same(fabric.buffers.create(next(chunks), "cpu:1").wait(LIMIT), source[KIB : 2 * KIB])
    assert transfer.plan.kind == "streaming"
    assert transfer.cancel()
    with pytest.raises(pl.TransferError, match="cancelled"):
        list(chunks)


def test_chunks_can_be_awaited(pool, scheduler):
    source = pattern(64 * MIB)
    buffer = pool.allocate_streaming(source.size, KIB)
    transfer = scheduler.schedule(source, buffer, strategy=SLOWLY)

    async def first_chunks():
        seen = []
        async for chunk in buffer.chunks(LIMIT):
            seen.append(chunk.numpy())
            if len(seen) == 5:
                break
        return np.concatenate(seen)

    assert same(asyncio.run(first_chunks()), source[: 5 * KIB])
    assert transfer.cancel()


def test_each_target_of_a_broadcast_streams(fabric, pool, scheduler):
    source = pattern(64 * MIB)
    targets = [each.allocate_streaming(source.size, KIB) for each in (pool, fabric.pool("cpu:0"))]
    transfer = scheduler.broadcast(source, targets, strategy=SLOWLY)
    assert all(same(next(target.chunks(LIMIT)), source[:KIB]) for target in targets)
    assert transfer.cancel()


def test_a_chunk_waits_for_whichever_transfer_fills_it(pool, scheduler, gate):
    buffer = pool.allocate_streaming(16, 8).view("int32")
    scheduler.schedule(np.int32([1, 2]), buffer)
    scheduler.schedule(np.int32([3, 4]), buffer[2:], after=gate)
    scheduler.schedule(buffer, np.zeros(4, np.int32))  # a pending reader holds up no chunk
    chunks = buffer.chunks(timeout=0.01)
    first = next(chunks)
    with pytest.raises(TimeoutError):
        next(chunks)
    gate.set_result(None)
    buffer.wait(LIMIT)
    assert [chunk.numpy().tolist() for chunk in (first, *chunks)] == [[1, 2], [3, 4]]


def test_create_makes_a_streaming_buffer_from_a_chunk_size(fabric, device):
    buffer = fabric.buffers.create(pattern((5, 2), "f4"), device, chunk_size=16)
    assert [chunk.shape for chunk in buffer.chunks()] == [(4,), (4,), (2,)]


def test_chunks_that_can_never_come_are_an_error(pool):
    with pytest.raises(ValueError, match="no transfer"):
        list(pool.allocate_streaming(8, 4).chunks())
    with pytest.raises(ValueError, match="allocate_streaming"):
        pool.allocate(8).chunks()
    with pytest.raises(ValueError, match="chunk_size"):
        pool.allocate_streaming(8, 0)
