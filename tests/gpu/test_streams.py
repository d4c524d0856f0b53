"""Order between transfers and the streams of other code."""

import asyncio
import contextlib
import threading

import numpy as np
import pytest
from cuda_helpers import Array, Consumed, DLPackArray, Toolbox, cu, current, let_others_run
from helpers import KIB, LIMIT, MIB, address, pattern, same, wait_until

import peerlane as pl

pytestmark = pytest.mark.gpu

ZEROS = np.zeros(MIB, np.uint8)


@pytest.mark.parametrize("disguise", [lambda array: array, DLPackArray])
@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("handle", [None, 1, 2], ids=["own", "legacy", "per-thread"])
def test_an_array_is_read_once_its_stream_has_computed_it(
    fabric, gpu, tools, disguise, wrapped, handle
):
    stream, target = tools.stream(handle), ZEROS.copy()
    array = disguise(tools.array(ZEROS, stream))
    source = pl.wrap(array) if wrapped else array
    stream.hold()
    array.fill(7)
    transfer = fabric.scheduler.schedule(source, target)
    let_others_run(fabric, gpu)
    assert not transfer.done()
    stream.release()
    transfer.result(LIMIT)
    assert set(target) == {7}


def test_an_array_is_written_once_its_stream_has_read_it(fabric, gpu, tools, stream):
    array, seen = tools.array(pattern(MIB), stream), tools.pinned(ZEROS)
    stream.hold()
    stream.copy(seen.ctypes.data, array.address, MIB)
    transfer = fabric.scheduler.schedule(ZEROS, array)
    let_others_run(fabric, gpu)
    stream.finish()
    transfer.result(LIMIT)
    assert same(seen, pattern(MIB))
    assert same(pl.wrap(array), ZEROS)


def test_a_given_stream_replaces_the_current_one(scheduler, fabric, gpu, tools, stream):
    given, target = tools.stream(), ZEROS.copy()
    array = tools.array(ZEROS, stream)
    stream.hold(), given.hold()
    given.fill(array.address, 7, MIB)
    transfer = scheduler.schedule(array, target, stream=given)
    let_others_run(fabric, gpu)
    given.release()
    transfer.result(LIMIT)
    assert set(target) == {7}


def test_a_given_stream_leaves_the_wait_on_another_gpu(scheduler, fabric, gpus, tools, stream):
    if len(gpus) < 2:
        pytest.skip("there is only one GPU")
    source, target = tools.array(ZEROS, stream), fabric.buffers.create(ZEROS, gpus[0])
    scheduler.schedule(source, target).result(LIMIT)
    with contextlib.closing(Toolbox(gpus[0])) as others:
        given = others.stream()
        stream.hold()
        source.fill(7)
        transfer = scheduler.schedule(source, target, stream=given)
        with pytest.raises(TimeoutError):
            transfer.result(0.05)
        stream.release()
        assert set(target.numpy()) == {7}


@pytest.mark.parametrize("given", [False, True])
def test_block_numbers_on_a_gpu_are_read_once_they_are_computed(
    scheduler, fabric, gpu, tools, stream, given
):
    source, target = pattern((4, KIB)), np.zeros((1, KIB), np.uint8)
    numbers = tools.array(np.zeros(1, np.uint8), None if given else stream)
    stream.hold()
    stream.fill(numbers.address, 3, 1)
    threading.Timer(0.05, stream.release).start()
    blocks = scheduler.schedule_blocks(
        source, target, numbers, [0], stream=stream if given else None
    )
    blocks.result(LIMIT)
    assert same(target[0], source[3])


def test_a_copy_on_the_host_can_follow_a_stream(scheduler, fabric, gpu, tools, stream):
    array, landing, target = tools.array(pattern(KIB), stream), tools.pinned(ZEROS), ZEROS.copy()
    stream.hold()
    stream.copy(landing.ctypes.data, array.address, KIB)
    transfer = scheduler.schedule(landing, target, count=KIB, stream=stream.ptr)
    stream.release()
    transfer.result(LIMIT)
    assert same(target[:KIB], pattern(KIB))


def test_a_transfer_holds_up_no_stream_unless_it_is_asked_to(scheduler, tools, stream, gate):
    scheduler.schedule(ZEROS, tools.array(ZEROS, stream), after=gate)
    assert stream.is_idle()


def test_a_transfer_that_waits_for_a_stream_can_be_cancelled(scheduler, tools, stream):
    target = ZEROS.copy()
    array = tools.array(pattern(MIB), stream)
    stream.hold()
    assert scheduler.schedule(array, target).cancel()
    stream.finish()
    scheduler.close()
    assert not target.any()


@pytest.mark.parametrize("size", [KIB, 40 * MIB])
def test_order_before_returns_at_once_and_keeps_both_streams_in_order(
    fabric, gpu, tools, stream, size
):
    zeros = np.zeros(size, np.uint8)
    array, seen = tools.array(zeros, stream), [tools.pinned(zeros) for _ in range(2)]
    target, readers = fabric.buffers.create(zeros, gpu), [tools.stream() for _ in seen]
    landing = address(target)
    stream.hold()
    array.fill(7)
    transfer = fabric.scheduler.schedule(array, target)
    for reader, copy in zip(readers, seen, strict=True):
        transfer.order_before(reader, LIMIT)
        reader.copy(copy.ctypes.data, landing, size)
    let_others_run(fabric, gpu)
    assert not transfer.cancel()
    stream.release()
    for reader, copy in zip(readers, seen, strict=True):
        reader.finish()
        assert (copy == 7).all()
    transfer.result(LIMIT)


@pytest.mark.parametrize("pinned", [False, True])
def test_order_before_covers_a_transfer_that_is_under_way(fabric, gpu, tools, stream, pinned):
    expected = pattern(16 * MIB)
    source = fabric.buffers.create(expected, "cpu:0", pinned=pinned)
    seen, target = tools.pinned(expected), tools.array(expected, None)
    for chunk_size in (64 * KIB, MIB, None) * 3:
        stream.fill(target.address, 0, target.size)
        stream.finish()
        strategy = pl.TransferStrategy(chunk_size=chunk_size)
        transfer = fabric.scheduler.schedule(source, target, strategy=strategy)
        wait_until(lambda t=transfer: t.progress > 0)
        transfer.order_before(stream, LIMIT)
        stream.copy(seen.ctypes.data, target.address, target.size)
        stream.finish()
        assert same(seen, expected)


def test_order_before_waits_for_what_no_stream_can_wait_for(fabric, gpu, tools, stream, gate):
    source, held = fabric.buffers.create(pattern(MIB), gpu), tools.stream()
    target, seen = tools.array(ZEROS, held), tools.pinned(ZEROS)
    held.hold()
    transfer = fabric.scheduler.schedule(source, target, after=gate)
    with pytest.raises(TimeoutError):
        transfer.order_before(stream, 0.01)

    async def order():
        ordering = asyncio.ensure_future(transfer.aorder_before(stream, LIMIT))
        await asyncio.sleep(0)
        gate.set_result(None)
        await ordering

    asyncio.run(order())
    stream.copy(seen.ctypes.data, target.address, MIB)
    held.release()
    stream.finish()
    assert same(seen, pattern(MIB))


def test_order_before_raises_for_a_transfer_that_has_failed(scheduler, tools, stream, gate):
    transfer = scheduler.schedule(ZEROS, tools.array(ZEROS, None), after=gate)
    gate.cancel()
    with pytest.raises(pl.TransferError, match="needed a future"):
        transfer.order_before(stream)


@pytest.mark.parametrize("destination", ["same GPU", "pinned"])
def test_create_makes_the_sources_stream_wait_and_not_the_caller(
    fabric, gpu, tools, stream, destination
):
    array, pinned = tools.array(ZEROS, stream), destination == "pinned"
    stream.hold()
    copies = []
    for value in range(1, 4):
        array.fill(value)
        copies.append(fabric.buffers.create(array, "cpu:0" if pinned else gpu, pinned=pinned))
    array.fill(9)
    stream.release()
    assert [set(copy.numpy()) for copy in copies] == [{1}, {2}, {3}]


@pytest.mark.parametrize("disguise", [lambda array: array, DLPackArray])
def test_the_source_may_change_after_create_by_any_route(fabric, gpus, tools, stream, disguise):
    array = disguise(tools.array(np.zeros(8 * MIB, np.uint8), stream))
    copies = []
    for value, device in enumerate(["cpu:0", gpus[0], gpus[-1]] * 2):
        array.fill(value)
        copies.append(fabric.buffers.create(array, device))
    assert [set(np.unique(copy)) for copy in copies] == [{value} for value in range(6)]


@pytest.mark.parametrize("handle", [None, 1], ids=["own", "legacy"])
@pytest.mark.parametrize("look", ["numpy", "anumpy", "transfer", "interface"])
def test_what_a_consumer_has_queued_is_waited_for(fabric, gpu, tools, handle, look):
    stream, buffer = tools.stream(handle), fabric.buffers.create(ZEROS, gpu)
    target, seen = Consumed(buffer, stream).address, []
    stream.hold()
    stream.fill(target, 7, MIB)
    looks = {
        "numpy": buffer.numpy,
        "anumpy": lambda: asyncio.run(buffer.anumpy()),
        "transfer": lambda: fabric.buffers.create(buffer, "cpu:0").numpy(),
        "interface": lambda: pl.wrap(Array(address(buffer), MIB, None)).numpy(),
    }
    looker = threading.Thread(target=lambda: seen.append(looks[look]()))
    looker.start()
    let_others_run(fabric, gpu)
    stream.release()
    looker.join(LIMIT)
    assert set(seen[0]) == {7}


def test_an_export_orders_the_consumer_behind_the_wrapped_arrays_stream(fabric, gpu, tools, stream):
    array, consumer, seen = tools.array(ZEROS, stream), tools.stream(), tools.pinned(ZEROS)
    stream.hold()
    array.fill(7)
    consumer.copy(seen.ctypes.data, Consumed(pl.wrap(array), consumer).address, MIB)
    let_others_run(fabric, gpu)
    stream.release()
    consumer.finish()
    assert set(seen) == {7}


@pytest.mark.parametrize("free", ["reuse", "cleanup", "close"])
@pytest.mark.parametrize("export", ["dlpack", "interface", "pinned", "wrapped"])
def test_a_block_is_not_reused_while_a_stream_may_touch_it(
    fabric, gpu, tools, stream, export, free
):
    device, pinned = gpu if export in ("dlpack", "interface") else "cpu:0", export == "pinned"
    buffer, seen = fabric.buffers.create(pattern(MIB), device, pinned=pinned), tools.pinned(ZEROS)
    buffer = pl.wrap(buffer, pin=True)
    middle = tools.array(ZEROS, None).address
    source = Consumed(buffer, stream).address if export == "dlpack" else address(buffer)
    stream.hold()
    stream.copy(middle, source, MIB)
    stream.copy(seen.ctypes.data, middle, MIB)
    del buffer
    releaser = threading.Timer(2, stream.release)  # on hardware, mapping can wait for the stream
    releaser.start()
    if free == "reuse":
        later = [fabric.buffers.create(ZEROS, device, pinned=pinned) for _ in range(20)]
        later.clear()
    else:
        getattr(fabric.pool(device), free)()
    releaser.cancel()
    stream.finish()
    assert same(seen, pattern(MIB))


def test_a_full_pool_waits_for_the_stream_that_holds_its_block(gpu, stream):
    with pl.DeviceBufferPool(gpu, limit=2 * MIB) as pool:
        first = Consumed(pool.allocate(2 * MIB), stream).address
        stream.hold()
        stream.fill(first, 7, 2 * MIB)
        again = []
        allocator = threading.Thread(target=lambda: again.append(pool.allocate(2 * MIB)))
        allocator.start()
        allocator.join(0.05)
        assert not again
        stream.release()
        allocator.join(LIMIT)
        assert (address(again[0]), set(again[0].numpy())) == (first, {7})


def test_the_callers_context_is_left_as_found(fabric, gpus):
    def work():
        before = int(cu("CtxGetCurrent"))
        with pl.Fabric() as fresh:
            hop = pl.wrap(pattern(MIB), pin=True)
            for device in (gpus[0], gpus[-1]):
                hop = fresh.buffers.create(hop, device)
            hop.transfer.order_before(0)
            assert same(hop, pattern(MIB))
            Consumed(hop)
        return before, int(cu("CtxGetCurrent"))

    cu("Init", 0)
    assert len(set(work())) == 1
    with current(gpus[-1]):
        assert len(set(work())) == 1
        assert pl.device("cuda") == gpus[-1]


def test_a_capture_is_refused_and_left_whole(scheduler, tools, stream):
    array = tools.array(ZEROS, stream)
    target = ZEROS.copy()
    scheduler.schedule(array, target).result(LIMIT)
    with stream.capturing(), pytest.raises(pl.DeviceError, match="CUDA graph"):
        scheduler.schedule(array, target)


def test_a_capturing_stream_cannot_be_ordered_behind_a_transfer(fabric, gpu, tools, stream):
    held = tools.stream()
    array, target = tools.array(ZEROS, held), fabric.buffers.create(ZEROS, gpu).wait()
    held.hold()
    transfer = fabric.scheduler.schedule(array, target)
    with stream.capturing(), pytest.raises(pl.DeviceError, match="CUDA graph"):
        transfer.order_before(stream)
    held.release()
    transfer.result(LIMIT)


@pytest.mark.parametrize(
    ("stream", "error"), [("fast", TypeError), (1.0, TypeError), (-1, ValueError), (42, ValueError)]
)
def test_what_is_no_stream_is_refused(fabric, gpu, stream, error):
    buffer = fabric.buffers.create(ZEROS, gpu)
    with pytest.raises(error, match="stream"):
        fabric.scheduler.schedule(ZEROS, buffer, stream=stream)
    with pytest.raises(error, match="stream"):
        buffer.transfer.order_before(stream)


def test_an_export_is_for_a_stream_of_the_buffers_own_gpu(fabric, gpus, stream):
    if len(gpus) < 2:
        pytest.skip("there is only one GPU")
    with pytest.raises(BufferError, match="not on cuda:0"):
        Consumed(fabric.buffers.create(ZEROS, gpus[0]), stream)


def test_an_empty_transfer_waits_for_no_stream(scheduler, tools, stream):
    array = tools.array(ZEROS, stream)
    stream.hold()
    assert scheduler.schedule(array, ZEROS.copy(), count=0).done()
