"""Ctrl-C, cancellation and deadlines, in versions and in streams."""

import _thread
import asyncio
import math
import sys
import threading
import time
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor

import numpy as np
import pytest
from helpers import LIMIT, same

import peerlane as pl
from peerlane._runtime import waiting

FILES = (
    "waiting.py",
    "publisher.py",
    "subscriber.py",
    "commit.py",
    "snapshots.py",
    "slot.py",
    "records.py",
    "group.py",
    "endpoint.py",
    "streams/channel.py",
    "receiver.py",
    "sender.py",
)


def interruptions(call):
    """Calls it with Ctrl-C at each place in turn where one lands: after a call, or as one begins.

    Yields each time while the traceback is still alive.
    """
    tried = set()

    def interrupt(frame, event, _):
        code = frame.f_code
        is_new = (place := (code, frame.f_lasti)) not in tried
        if event in ("call", "c_return") and is_new and code.co_filename.endswith(FILES):
            tried.add(place)
            raise KeyboardInterrupt

    while True:
        sys.setprofile(interrupt)
        try:
            call()
            return
        except KeyboardInterrupt:
            sys.setprofile(None)
            yield
        finally:
            sys.setprofile(None)


@pytest.mark.parametrize("delta", [False, True])
def test_an_interrupted_update_loses_no_change_and_reports_what_is_seen(fabric, delta):
    live, into = np.zeros((2, 99)), np.zeros((2, 99))
    publisher = fabric.coherence.publish([live], delta=delta)
    subscriber = fabric.coherence.subscribe(publisher.handle, [into])
    for _ in interruptions(lambda: publisher.update({0: [0]})):
        assert publisher.version == subscriber.latest_version
        live[1] += 1
        assert publisher.update({0: [1]}) == subscriber.pull(LIMIT)
        assert same(into, live)
    assert publisher.version > 20


def test_the_update_after_a_cancelled_one_ignores_its_hints(fabric, gate):
    live = {"a": fabric.buffers.create(np.zeros(9), "cpu:0"), "b": np.zeros(9)}
    publisher = fabric.coherence.publish(live)
    subscriber = fabric.coherence.subscribe(publisher.handle)
    fabric.scheduler.schedule(np.ones(9), live["a"], after=gate)
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(publisher.aupdate(["a"]), 0.01))
    gate.set_result(None)
    assert publisher.update(["b"]) == subscriber.pull(LIMIT) == 2
    assert subscriber.arrays["a"].numpy().all()


def test_an_interrupted_pull_gives_up_its_turn(fabric):
    live, into = np.zeros(99), np.zeros(99)
    publisher = fabric.coherence.publish(live, delta=True)
    subscriber = fabric.coherence.subscribe(publisher.handle, into)
    for _ in interruptions(lambda: subscriber.pull(0)):
        live += 1
        assert publisher.update() == subscriber.pull(0)
        assert same(into, live)
        publisher.update()
    assert publisher.version > 20


def test_an_interrupted_pull_leaves_shared_arrays_with_their_own_number(fabric):
    publisher = fabric.coherence.publish(live := np.ones(9), meta=1)
    (subscriber := fabric.coherence.subscribe(publisher.handle)).pull(0)
    for _ in interruptions(lambda: subscriber.pull(0, whole=True)):
        assert subscriber.arrays[0] == subscriber.version == subscriber.meta
        live += 1
        publisher.update(meta=live[0])
    assert publisher.version > 20


def test_a_pull_waits_for_its_turn_no_longer_than_its_timeout(fabric, gate):
    into = fabric.buffers.create(np.zeros(9), "cpu:0")
    publisher = fabric.coherence.publish(np.ones(9))
    subscriber = fabric.coherence.subscribe(publisher.handle, into)
    fabric.scheduler.schedule(np.zeros(9), into, after=gate)

    async def main():
        first = asyncio.create_task(subscriber.apull())
        with pytest.raises(TimeoutError, match="another thread's or task's pull"):
            await asyncio.create_task(subscriber.apull(0.01))
        gate.set_result(None)
        return await first

    assert asyncio.run(asyncio.wait_for(main(), LIMIT)) == 1


@pytest.mark.parametrize("end", ["sender", "receiver"])
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupted_stream_gives_up_its_turn(fabric, end):
    channel, count = fabric.queues.create_queue("cpu:0", "cpu:1"), 0

    def send():
        channel.put_stream({"w": np.ones(3)}, timeout=0)

    def receive():
        with channel.get_stream(0) as stream:
            assert [name for name, _ in stream] == ["w"]

    send()
    for _ in interruptions(send if end == "sender" else receive):
        channel.clear()
        send()
        with ThreadPoolExecutor(1) as elsewhere:  # the same thread could take its turn back
            elsewhere.submit(receive).result(LIMIT)
        send()
        count += 1
    assert count > 20


def test_dropping_an_array_of_a_stream_runs_no_code_that_would_swallow_ctrl_c(fabric):
    channel, calls = fabric.queues.create_queue("cpu:0", "cpu:1"), []
    channel.put_stream({"w": np.ones(3)})
    arrays = list(channel.get_stream(LIMIT))
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
    arrays.clear()
    sys.setprofile(None)
    assert calls == []


@pytest.mark.parametrize("drive", [waiting.block, lambda each: asyncio.run(waiting.suspend(each))])
def test_a_future_is_awaited_until_its_deadline(drive):
    def wait(future, seconds):
        return drive(waiting.result_of(future, "a reply", time.monotonic() + seconds))

    answered, failed, dropped, silent = (Future() for _ in range(4))
    threading.Timer(0.01, answered.set_result, [7]).start()
    assert wait(answered, LIMIT) == 7
    threading.Timer(0.01, failed.set_exception, [pl.PeerLostError("gone")]).start()
    with pytest.raises(pl.PeerLostError):
        wait(failed, math.inf)
    threading.Timer(0.01, dropped.cancel).start()
    with pytest.raises(CancelledError):
        wait(dropped, LIMIT)
    with pytest.raises(TimeoutError, match="a reply"):
        wait(silent, 0.01)
    assert silent.cancelled()


def test_ctrl_c_and_a_cancelled_task_cancel_the_future_that_they_wait_for():
    blocking, awaited = Future(), Future()
    threading.Timer(0.05, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        waiting.block(waiting.result_of(blocking, "a reply", time.monotonic() + LIMIT))
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(waiting.suspend(waiting.result_of(awaited, "a reply")), 0.01))
    assert (blocking.cancelled(), awaited.cancelled()) == (True, True)


@pytest.mark.parametrize("delta", [False, True])
def test_a_pull_gives_up_on_arrays_that_wait_for_a_future(fabric, gate, delta):
    live, into = np.zeros(1 << 20, "u1"), np.zeros(1 << 20, "u1")
    publisher = fabric.coherence.publish(live, delta=delta)
    subscriber = fabric.coherence.subscribe(publisher.handle, into)
    subscriber.pull(LIMIT)
    live[5] = 7
    publisher.update()
    reading = fabric.scheduler.schedule(into, seen := np.ones_like(into), after=gate)
    with pytest.raises(TimeoutError, match="still waiting"):
        subscriber.pull(0.01)
    gate.set_result(None), reading.result(LIMIT)
    assert (seen.any(), subscriber.pull(LIMIT), same(into, live)) == (False, 2, True)


def test_a_waiting_task_sees_the_version_of_an_interrupted_update(fabric):
    publisher = fabric.coherence.publish([np.zeros(9)])
    subscriber = fabric.coherence.subscribe(publisher.handle)

    async def main():
        subscriber.pull(LIMIT)
        pulling = asyncio.ensure_future(subscriber.apull())
        await asyncio.sleep(0)
        for _ in interruptions(publisher.update):
            if publisher.version > subscriber.version:
                assert await asyncio.wait_for(pulling, LIMIT) == publisher.version
                pulling = asyncio.ensure_future(subscriber.apull())
                await asyncio.sleep(0)
        await pulling

    asyncio.run(main())
