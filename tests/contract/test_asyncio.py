import asyncio

import numpy as np
import pytest
from helpers import LIMIT, MIB, pattern, same

import peerlane as pl


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, LIMIT))


async def started(awaitable):
    task = asyncio.ensure_future(awaitable)
    await asyncio.sleep(0)  # one turn of the loop, in which the task reaches its wait
    assert not task.done()
    return task


def test_every_coroutine_gives_what_its_blocking_call_gives(device, tmp_path):
    async def main():
        async with pl.Fabric() as fabric:
            buffers, pool = fabric.buffers, fabric.pool(device)
            assert await buffers.aconnect("cpu:0", device.id)
            assert (await fabric.detector.acapability("cpu:0", device.id)).direct
            assert list(await fabric.detector.amatrix([device.id])) == [device.id]
            source = await buffers.acreate(pattern(4 * MIB), device.id)
            assert same(
                await (await buffers.acreate_slice(source, "cpu:0", 1, 2)).anumpy(), source[1:3]
            )
            targets = [
                await buffers.acreate_empty(device, source.shape),
                await pool.aallocate(source.size),
                await pool.aallocate_streaming(source.size, MIB),
                await pool.aallocate_memory_mapped(source.size, tmp_path / "file"),
            ]
            await asyncio.gather(*(fabric.scheduler.schedule(source, each) for each in targets))
            await targets[-1].aflush()
            assert [same(await target, source) for target in targets] == [True] * 4
            targets.clear()
            assert await pool.acleanup() >= 8 * MIB
        assert fabric.closed

    run(main())


def test_waits_leave_the_loop_free(pool, scheduler, gate):
    async def main():
        buffer = pool.allocate(MIB)
        transfer = scheduler.schedule(pattern(MIB), buffer, after=gate)
        waits = [transfer, transfer, buffer, scheduler.await_for_device(pool.device)]
        tasks = [await started(wait) for wait in waits]
        gate.set_result(None)
        assert await asyncio.gather(*tasks) == [None, None, buffer, None]

    run(main())


def test_cancelling_the_task_cancels_the_transfer_and_other_waits_do_not(pool, scheduler, gate):
    async def main():
        buffer = pool.allocate(8)
        transfer = scheduler.schedule(pattern(8), buffer, after=gate)
        for timed in (transfer.aresult(0.01), scheduler.await_for_device(pool.device, 0.01)):
            with pytest.raises(TimeoutError):
                await timed
        for wait in (buffer, scheduler.await_for_device(pool.device), transfer):
            assert not transfer.done()
            task = await started(wait)
            task.cancel()
            await asyncio.wait([task])
        assert transfer.cancelled()

    run(main())


def test_a_transfer_cancelled_elsewhere_raises_in_its_task(scheduler, gate):
    async def main():
        transfer = scheduler.schedule(pattern(8), np.zeros(8, np.uint8), after=gate)
        task = await started(transfer)
        transfer.cancel()
        with pytest.raises(pl.TransferCancelledError):
            await task

    run(main())


def test_a_cancelled_create_leaves_nothing_behind(fabric, pool, gate):
    async def main():
        source = pattern(8)
        fabric.scheduler.schedule(pattern(8), source, after=gate)
        pool.allocate(8).close()
        fabric.buffers.connect("cpu:0", pool.device)
        task = await started(fabric.buffers.acreate(source, pool.device))
        task.cancel()
        await asyncio.wait([task])
        assert (pool.statistics().active_buffers, fabric.scheduler.pending_count) == (0, 1)

    run(main())


def test_cancelling_aclose_cancels_what_is_left(fabric):
    async def main():
        source, target = np.zeros(256 * MIB, np.uint8), np.zeros(256 * MIB, np.uint8)
        slow = fabric.scheduler.schedule(source, target, strategy=pl.TransferStrategy(chunk_size=1))
        task = await started(fabric.aclose())
        task.cancel()
        await asyncio.wait([task])
        assert isinstance(await slow.aexception(), pl.TransferCancelledError)
        assert fabric.closed

    run(main())
