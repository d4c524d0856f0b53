"""`put_stream` and `get_stream`."""

import asyncio
import itertools
import os
import queue
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import pytest
import torch
import workers
from faults.footprint import queue_memory
from helpers import KIB, LIMIT, MIB, numpy_types, pattern, same
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import peerlane as pl

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
BUCKET = 64 * KIB


@pytest.fixture
def behind():
    """Runs a call on another thread."""
    with ThreadPoolExecutor(4) as threads:
        yield threads.submit


def weights(count=40, seed=0):
    """Many buckets of them, of which some have to be split."""
    sizes = itertools.islice(itertools.cycle([100, 9000, 30_000, 150_000]), count)
    return {f"w{i}": pattern(size, seed=seed + i) for i, size in enumerate(sizes)}


def send(channel, arrays, bucket_bytes=BUCKET):
    channel.put_stream(arrays, bucket_bytes, timeout=LIMIT)


def is_stream_of(pairs, arrays):
    pairs = list(pairs)
    names = [name for name, _ in pairs]
    return names == list(arrays) and all(same(array, arrays[name]) for name, array in pairs)


def still_works(channel, behind):
    arrays = weights(seed=77)
    sending = behind(send, channel, arrays)
    return is_stream_of(channel.get_stream(LIMIT), arrays) and sending.result(LIMIT) is None


def then(pairs, action):
    yield from pairs.items()
    action()


def endless():
    return (("w", pattern(20 * KIB)) for _ in itertools.count())


PICKS = [lambda a: a, lambda a: a.T, lambda a: a[::2], lambda a: a[::-1, 1:]]
ARRAYS = st.builds(
    lambda rows, columns, dtype, pick: pick(pattern((rows, columns), dtype, rows)),
    st.integers(0, 90),
    st.integers(0, 90),
    st.sampled_from(numpy_types()),
    st.sampled_from(PICKS),
)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=60)
@given(st.lists(ARRAYS, max_size=12), st.integers(1, 100 * KIB), st.booleans(), st.booleans())
def test_any_arrays_arrive_in_order_and_can_be_kept(make, behind, listed, bucket, lazy, verify):
    arrays = dict(enumerate(listed))
    with make(verify=verify) as channel:
        sending = behind(send, channel, iter(arrays.items()) if lazy else arrays, bucket)
        assert is_stream_of(channel.get_stream(LIMIT), arrays)
        sending.result(LIMIT)


@pytest.mark.parametrize("bucket", [1, MIB])
def test_arrays_arrive_as_the_type_that_was_sent(fabric, make, behind, bucket):
    image = torch.randn(2, 3, 40, 50)
    tensors = {
        "bfloat16": image.bfloat16(),
        "channels last": image.to(memory_format=torch.channels_last),
        "strided": image[:, 1],
        "parameter": torch.nn.Parameter(image),
        "scalar": torch.tensor(True),
        "empty": torch.empty(0, 3),
    }
    others = {
        "buffer": fabric.buffers.create(pattern((70, 90), "f4"), "cpu:0"),
        "fortran": np.asfortranarray(pattern((70, 90), "i2")),
        "wide": pattern(3, "V10000"),
    }
    channel = make()
    behind(send, channel, tensors | others, bucket)
    arrived = dict(channel.get_stream(LIMIT))
    assert all(type(arrived[name]) is type(sent) for name, sent in (tensors | others).items())
    for name, sent in tensors.items():
        assert (arrived[name].dtype, arrived[name].requires_grad) == (
            sent.dtype,
            sent.requires_grad,
        )
        assert torch.equal(arrived[name], sent)
    assert all(same(arrived[name], sent) for name, sent in others.items())
    assert arrived["channels last"].stride() == tensors["channels last"].stride()
    assert (arrived["buffer"].device, arrived["fortran"].flags.f_contiguous) == ("cpu:1", True)


@pytest.mark.parametrize("size", [100, 3 * MIB])
def test_a_generator_may_reuse_its_array(make, behind, size):
    def reusing(array):
        for number in range(20):
            array[:] = number
            yield number, array

    channel = make()
    behind(send, channel, reusing(np.empty(size, "u1")), 8 * MIB)
    arrived = dict(channel.get_stream(LIMIT))
    assert [(array.min(), array.max()) for array in arrived.values()] == [(n, n) for n in range(20)]


def test_a_stream_reaches_another_process(make, start):
    channel, replies = make(), make()
    start(workers.add_up_stream, channel, replies)
    send(channel, arrays := weights())
    assert replies.get(timeout=LIMIT) == sum(int(array.sum()) for array in arrays.values())


@pytest.mark.counts_pages
def test_it_holds_two_buckets_and_gives_them_back(make, behind):
    channel, array, bucket = make(), pattern(MIB), 8 * MIB
    send(channel, {}), list(channel.get_stream(LIMIT))
    before, most = queue_memory(), 0
    sending = behind(send, channel, ((number, array) for number in range(100)), bucket)
    for _, arrived in channel.get_stream(LIMIT):  # noqa: B007
        most = max(most, queue_memory() - before)
    sending.result(LIMIT)
    assert bucket <= most <= 2 * bucket + 64 * KIB
    assert same(arrived, array)
    del arrived
    assert queue_memory() - before <= 64 * KIB


def test_the_memory_of_a_joined_array_serves_the_next_stream(fabric, make, behind):
    channel, arrays, reserved = make(), {"w": pattern(MIB)}, []
    for _ in range(3):
        sending = behind(send, channel, arrays)
        assert is_stream_of(channel.get_stream(LIMIT), arrays)
        sending.result(LIMIT)
        reserved.append(fabric.pool(channel.destination).statistics().reserved_bytes)
    assert 0 < reserved[0] == reserved[-1] == fabric.pool(channel.destination).cleanup()


def test_short_streams_wait_for_their_receiver_in_little_memory(make):
    channel, before = make(), queue_memory()
    for seed in range(3):
        channel.put_stream(weights(3, seed))
    assert queue_memory() - before < 2 * MIB
    streams = [channel.get_stream(0) for _ in range(3)]
    assert all(is_stream_of(stream, weights(3, seed)) for seed, stream in enumerate(streams))
    assert (list(streams[0]), "3 arrays so far, ended" in repr(streams[0])) == ([], True)


@pytest.mark.parametrize("backpressure", ["block", "drop_oldest", "drop_new"])
def test_streams_and_messages_never_meet(make, behind, backpressure):
    channel = make(capacity=1, max_bytes=100, backpressure=backpressure)
    channel.put("message")
    assert still_works(channel, behind)
    send(channel, weights(1))
    assert channel.get_nowait() == "message"
    with pytest.raises(queue.Empty):
        channel.get_nowait()
    assert is_stream_of(channel.get_stream(0), weights(1))


def test_senders_and_receivers_take_turns(make, behind):
    channel = make()
    receiving = [behind(lambda: dict(channel.get_stream(LIMIT))) for _ in range(2)]
    for seed in range(2):
        behind(send, channel, weights(seed=seed))
    arrived = [each.result(LIMIT).items() for each in receiving]
    matches = [[is_stream_of(each, weights(seed=seed)) for each in arrived] for seed in range(2)]
    assert sorted(matches) == [[False, True], [True, False]]


def test_the_drop_in_queue_streams_too(behind):
    with pl.Queue(1) as channel:
        assert still_works(channel, behind)


def test_a_small_buffer_is_read_after_the_transfer_that_fills_it(fabric, make):
    def gathered():
        yield from weights(2).items()
        threading.Timer(0.02, ready.set_result, [None]).start()
        yield "late", buffer

    channel, ready = make(), Future()
    buffer = fabric.buffers.create(np.zeros(100, "u1"), "cpu:0")
    fabric.scheduler.schedule(pattern(100), buffer, after=ready)
    send(channel, gathered())
    assert same(dict(channel.get_stream(0))["late"], pattern(100))


def test_wrong_arguments_begin_no_stream(make, behind):
    channel = make()
    for wrong in (3, "ab", pattern(4), [pattern(2)], [("a", None)], {"a": np.array([None])}):
        with pytest.raises(TypeError):
            channel.put_stream(wrong)
    with pytest.raises(ValueError, match="bucket_bytes"):
        channel.put_stream({}, 0)
    with pytest.raises(ValueError, match="timeout"):
        channel.get_stream(-1)
    with pytest.raises(TypeError, match="records"):
        make(dtype="i4").put_stream({})
    assert still_works(channel, behind)


# Breaking off


@pytest.mark.parametrize("count", [0, 1, 40])
def test_a_senders_error_reaches_both_ends(make, behind, count):
    channel, arrived = make(), []
    sending = behind(send, channel, then(weights(count), lambda: 1 / 0))
    stream = channel.get_stream(LIMIT)
    for cause in ("ZeroDivisionError", "raised before"):
        with pytest.raises(pl.TransferError, match=cause):
            arrived.extend(stream)
    assert isinstance(sending.exception(LIMIT), ZeroDivisionError)
    assert is_stream_of(arrived, weights(count))
    assert still_works(channel, behind)


@pytest.mark.parametrize("count", [0, 1, 40])
def test_a_sender_that_is_killed_is_reported_once(make, start, behind, count):
    channel = make()
    start(send, channel, then(weights(count), workers.die), method="fork")
    with pytest.raises(pl.PeerLostError):
        list(channel.get_stream(LIMIT))
    assert still_works(channel, behind)


def test_a_sender_that_exits_breaks_its_stream_off(make, start):
    def send_on_a_daemon_thread(channel):
        stuck = threading.Event()
        pairs = then(weights(), lambda: (stuck.set(), threading.Event().wait()))
        threading.Thread(target=send, args=(channel, pairs), daemon=True).start()
        stuck.wait(LIMIT)

    channel = make()
    start(send_on_a_daemon_thread, channel, method="fork")
    with pytest.raises(pl.PeerLostError, match="has gone"):
        list(channel.get_stream(LIMIT))
    start(send, channel, then(weights(), sys.exit), method="fork")
    with pytest.raises(pl.TransferError, match="SystemExit"):
        list(channel.get_stream(LIMIT))


def test_a_broken_stream_leaves_the_one_behind_it(make, start):
    channel = make()
    start(send, channel, then(weights(1), workers.die), method="fork").join(LIMIT)
    send(channel, weights(2), MIB)
    with pytest.raises(pl.PeerLostError):
        list(channel.get_stream(LIMIT))
    assert is_stream_of(channel.get_stream(0), weights(2))


@pytest.mark.parametrize(("end", "error"), [("shutdown", pl.ShutDown), ("close", pl.ClosedError)])
def test_the_end_of_the_queue_stops_both_ends(make, behind, end, error):
    channel = make()
    sending, stream = behind(send, channel, endless()), channel.get_stream(LIMIT)
    next(stream)
    getattr(channel, end)()
    assert isinstance(sending.exception(LIMIT), error)
    with pytest.raises(error):
        list(stream)


def test_clearing_the_queue_breaks_a_stream_off(make, behind):
    channel = make()
    send(channel, weights(), 16 * MIB)
    stream = channel.get_stream(LIMIT)
    next(stream)
    channel.clear()
    with pytest.raises(pl.TransferError, match="cleared"):
        list(stream)
    assert still_works(channel, behind)


@pytest.mark.parametrize("way", ["close", "drop", "ask anew"])
def test_a_receiver_that_stops_frees_the_sender(make, behind, way):
    channel = make()
    sending, streams = behind(send, channel, endless()), [channel.get_stream(LIMIT)]
    _, kept = next(streams[0])
    if way == "ask anew":
        with pytest.raises(queue.Empty):
            next(channel.get_stream(0))
    else:
        streams[0].close() if way == "close" else streams.clear()
    assert "stopped reading" in str(sending.exception(LIMIT))
    assert still_works(channel, behind)
    assert same(kept, pattern(20 * KIB))
    for stream in streams:
        with pytest.raises(pl.ClosedError if way == "close" else pl.TransferError):
            list(stream)


@pytest.mark.parametrize("work", [workers.die, workers.begin_stream_and_die])
def test_a_receiver_that_is_killed_frees_the_sender(make, start, behind, work):
    channel = make()
    start(work, channel, method="fork")
    with pytest.raises(pl.PeerLostError):
        send(channel, endless())
    assert still_works(channel, behind)


def test_timeouts_cost_no_later_stream(make, behind):
    channel = make()
    stream = channel.get_stream(0.01)
    with pytest.raises(queue.Full):
        channel.put_stream(endless(), BUCKET, timeout=0.01)
    with pytest.raises(queue.Empty):
        next(stream)
    send(channel, weights(2))
    assert is_stream_of(stream, weights(2))


def test_a_forked_child_cannot_take_its_parents_pieces(make, start):
    def go_on(stream):
        try:
            list(stream)
        except pl.TransferError as error:
            os._exit("forked" not in str(error))
        os._exit(1)

    channel = make()
    send(channel, weights(), 16 * MIB)
    stream = channel.get_stream(LIMIT)
    first = next(stream)
    start(go_on, stream, method="fork").join(LIMIT)
    assert is_stream_of([first, *stream], weights())


# Broadcasts and asyncio


def test_a_broadcast_goes_on_without_readers_that_leave(fabric, start, behind):
    sender = fabric.queues.create_broadcast("cpu:0", ["cpu:1"] * 5)
    start(workers.begin_stream_and_die, sender.reader(2), method="fork")
    start(workers.die, sender.reader(3), method="fork")
    behind(lambda: next(sender.reader(4).get_stream(LIMIT)) and sender.reader(4).close())
    for seed in range(2):
        receiving = [behind(list, sender.reader(i).get_stream(LIMIT)) for i in range(2)]
        send(sender, weights(seed=seed))
        first, second = (each.result(LIMIT) for each in receiving)
        assert all(is_stream_of(each, weights(seed=seed)) for each in (first, second))
        assert np.shares_memory(first[0][1], second[0][1])
        assert not any(array.flags.writeable for _, array in first)


def test_a_slow_reader_of_a_broadcast_is_named(fabric, behind):
    sender = fabric.queues.create_broadcast("cpu:0", ["cpu:1"] * 2)
    receiving = behind(list, sender.reader(0).get_stream(LIMIT))
    with pytest.raises(queue.Full, match="reader 1"):
        sender.put_stream(endless(), BUCKET, timeout=0.3)
    assert isinstance(receiving.exception(LIMIT), pl.TransferError)


def test_tasks_stream_and_can_be_cancelled(make):
    async def gathered():
        for pair in weights().items():
            yield pair

    async def receive():
        return [pair async for pair in channel.aget_stream(LIMIT)]

    async def main():
        sending = asyncio.create_task(channel.aput_stream(endless(), BUCKET))
        async with channel.aget_stream(LIMIT) as stream:
            await anext(stream)
            sending.cancel()
            with pytest.raises(pl.TransferError, match="CancelledError"):
                [pair async for pair in stream]
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(receive(), 0.01)
        for source in (gathered(), weights()):
            arrived, _ = await asyncio.gather(receive(), channel.aput_stream(source, BUCKET))
            assert is_stream_of(arrived, weights())

    channel = make()
    asyncio.run(asyncio.wait_for(main(), LIMIT))
