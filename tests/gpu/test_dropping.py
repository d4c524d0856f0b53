"""Arrays that are dropped while other code's streams run kernels, or capture a graph."""

import gc
import multiprocessing
import pickle
import queue
import threading

import numpy as np
import pytest
from cuda_helpers import Consumed
from helpers import LIMIT, MIB, address, pattern, same, wait_until

import peerlane as pl

pytestmark = pytest.mark.gpu

MESSAGE = 4 * MIB


def from_a_queue(fabric, gpu):
    channel = fabric.queues.create_queue(gpu, gpu)
    channel.put(pattern(MIB))
    return channel.get()


def from_a_handle(fabric, gpu):
    with fabric.pool(gpu).allocate(MIB) as buffer:
        return pickle.loads(pickle.dumps(buffer))


EXPORTED = {
    "pooled": lambda fabric, gpu: fabric.pool(gpu).allocate(MIB),
    "unpooled": lambda fabric, gpu: fabric.pool(gpu).allocate(MIB, pooled=False),
    "pinned": lambda fabric, gpu: fabric.pool("cpu:0").allocate(MIB, pinned=True),
    "wrapped": lambda fabric, gpu: pl.wrap(pattern(MIB), pin=True),
    "shared": from_a_handle,
    "received": from_a_queue,
}


@pytest.mark.parametrize("kind", EXPORTED)
def test_a_drop_spoils_no_capture_and_starts_no_thread(fabric, gpu, stream, kind, monkeypatch):
    buffer, started = EXPORTED[kind](fabric, gpu), []
    export = Consumed(buffer, stream if buffer.device == gpu else None)
    monkeypatch.setattr(threading.Thread, "start", lambda thread: started.append(thread.name))
    with stream.capturing():
        del buffer, export
        gc.collect()
    assert started == []


def take(channel, stream, timeout=LIMIT):
    """Receives a message as a framework would, and drops it."""
    return Consumed(channel.get(timeout=timeout), stream).address


def warm_queue(fabric, gpu, **options):
    """It has all the memory that its bounds allow, since mapping more may wait for a stream."""
    channel = fabric.queues.create_queue(gpu, gpu, capacity=4, **options)
    message, held = fabric.buffers.create(pattern(MESSAGE), gpu), []
    for _ in range(12):
        channel.put(message)
        held.append(channel.get())
    return channel, message


@pytest.mark.parametrize("mode", ["adaptive", "host_staged"])
def test_put_waits_at_the_bound_while_a_kernel_may_use_dropped_messages(fabric, gpu, stream, mode):
    channel, message = warm_queue(fabric, gpu, mode=mode)
    stream.hold()
    places = []

    def pass_many():
        for _ in range(100):
            channel.put(message, timeout=0.2)
            places.append(take(channel, stream))

    with pytest.raises(queue.Full, match="fill the queue's bounds"):
        pass_many()
    assert 4 <= len(places) == len(set(places)) <= 8
    stream.release()
    channel.put(message, timeout=LIMIT)
    assert same(channel.get(), message)


@pytest.mark.parametrize("policy", ["drop_oldest", "drop_new"])
def test_a_queue_that_drops_holds_up_its_receiver_instead(fabric, gpu, stream, policy):
    channel, message = warm_queue(fabric, gpu, backpressure=policy)
    stream.hold()

    def pass_many():
        for _ in range(9):
            channel.put(message)
            take(channel, stream, timeout=0.2)

    with pytest.raises(queue.Empty, match="fill the queue's bounds"):
        pass_many()
    for _ in range(9):
        channel.put_nowait(message)
    stream.release()
    assert same(channel.get(timeout=LIMIT), message)


def send_until_full(channel, replies):
    with pl.Fabric([channel.source]) as fabric:
        message, sent = fabric.buffers.create(pattern(MESSAGE), channel.source), 0
        try:
            while sent < 100:
                channel.put(message, timeout=1)
                sent += 1
        except queue.Full:
            replies.put(sent)
        channel.put(None, timeout=LIMIT)
        channel.put(message, timeout=LIMIT)


def test_a_sender_in_another_process_waits_too_and_goes_on_by_itself(fabric, gpu, stream):
    (channel, message), replies = warm_queue(fabric, gpu), fabric.queues.create_queue("cpu", "cpu")
    stream.hold()
    sender = multiprocessing.get_context("spawn").Process(
        target=send_until_full, args=(channel, replies), daemon=True
    )
    sender.start()

    def has_stopped():
        if not channel.empty() and (arrived := channel.get()) is not None:
            Consumed(arrived, stream)
        return not replies.empty()

    wait_until(has_stopped, 2 * LIMIT)
    assert replies.get() <= 12
    stream.release()
    sender.join(LIMIT)
    assert (sender.exitcode, same(channel.get_many(2)[-1], message)) == (0, True)


def test_cleanup_gives_back_a_queues_gpu_memory_but_not_what_is_held(fabric, gpu, stream):
    channel, message = warm_queue(fabric, gpu)
    channel.put(message)
    kept = channel.get()
    place = address(kept)
    assert channel.cleanup() >= 32 * MIB
    assert (address(kept), same(kept, message)) == (place, True)
    del kept
    assert channel.cleanup() >= 16 * MIB
    channel.put(message)
    assert same(channel.get(), message)


def test_a_stream_of_arrays_waits_while_a_kernel_may_use_its_pieces(fabric, gpu, stream):
    channel, taken, failures = fabric.queues.create_queue(gpu, gpu), [], []
    arrays = [(number, np.full(MIB, number, "u1")) for number in range(100)]

    def send():
        try:
            channel.put_stream(arrays, MIB, timeout=LIMIT)
        except Exception as error:
            failures.append(error)

    def receive():
        for number, array in channel.get_stream(LIMIT):
            taken.append((number, Consumed(array, stream).address))

    channel.put_stream(arrays[:1]), list(channel.get_stream(LIMIT))
    stream.hold()
    threads = [threading.Thread(target=work) for work in (send, receive)]
    for thread in threads:
        thread.start()
    wait_until(lambda: taken)
    threads[1].join(0.3)
    assert len(taken) == len({place for _, place in taken}) <= 4
    stream.release()
    for thread in threads:
        thread.join(LIMIT)
    assert ([number for number, _ in taken], failures) == (list(range(100)), [])


def test_cleanup_waits_for_no_kernel_and_leaks_nothing(fabric, gpu, stream):
    channel, _ = warm_queue(fabric, gpu)
    stream.hold()
    assert channel.cleanup() >= 48 * MIB
    stream.release()


def consume(channel, replies):
    with channel:
        while (arrived := channel.get(timeout=LIMIT)) is not None:
            Consumed(arrived)
            del arrived
            replies.put("dropped")


def test_cleanup_frees_what_a_waiting_receiver_has_dropped(fabric, gpu):
    channel, replies = (fabric.queues.create_queue(end, end) for end in (gpu, "cpu"))
    receiver = multiprocessing.get_context("spawn").Process(
        target=consume, args=(channel, replies), daemon=True
    )
    receiver.start()
    channel.put(pattern(MIB)), replies.get(timeout=2 * LIMIT)
    wait_until(channel.cleanup)
    channel.put(None), receiver.join(LIMIT)


def test_closing_an_opened_buffer_gives_it_back_to_its_owner(gpu):
    with pl.DeviceBufferPool(gpu, limit=4 * MIB) as pool:
        with pool.allocate(4 * MIB) as buffer:
            opened = pickle.loads(pickle.dumps(buffer))
        Consumed(opened)
        opened.close()
        wait_until(lambda: pool.statistics().cached_bytes == 4 * MIB)
