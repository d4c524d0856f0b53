"""Threads and tasks that wait."""

import asyncio
import queue
import sys
import threading
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import pytest
from helpers import LIMIT, MIB, pattern, same, wait_until

import peerlane as pl
from peerlane._channels import watcher

BLOCK = watcher.ExclusiveNotification.block.__code__


@pytest.fixture(autouse=True)
def no_second_chance(monkeypatch):
    """Waits wake up now and then to look for deaths, which would hide a lost wake-up."""
    monkeypatch.setattr(watcher, "SWEEP_SECONDS", 2 * LIMIT)


def in_threads(*calls):
    outcomes = [None] * len(calls)

    def run(number, call):
        try:
            outcomes[number] = call()
        except Exception as error:
            outcomes[number] = type(error)

    threads = [threading.Thread(target=run, args=each, daemon=True) for each in enumerate(calls)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(LIMIT)
        assert not thread.is_alive()
    return outcomes


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, LIMIT))


def test_no_wake_up_is_lost_among_threads(make):
    channel, count = make(capacity=1), 3000

    def send(sender):
        for number in range(count):
            channel.put(bytes([sender]) + b"%d" % number)

    senders = [lambda sender=sender: send(sender) for sender in range(3)]
    outcomes = in_threads(*senders, *[lambda: [channel.get() for _ in range(count)]] * 3)
    assert len({message for messages in outcomes[3:] for message in messages}) == 3 * count


@pytest.mark.parametrize(("end", "error"), [("close", pl.ClosedError), ("shutdown", pl.ShutDown)])
def test_the_end_wakes_those_who_wait(make, end, error):
    empty, full = make(), make(capacity=1)
    full.put(0)

    def finish():
        with pytest.raises(queue.Empty):
            empty.get(timeout=0.05)
        getattr(empty, end)(), getattr(full, end)()

    assert in_threads(empty.get, lambda: full.put(1), finish) == [error, error, None]


def test_a_batch_larger_than_the_queue_goes_through(make):
    channel, batch = make(dtype="i8", capacity=7), np.arange(5000)

    def send():
        channel.put_many(batch)
        channel.shutdown()

    assert in_threads(send, lambda: list(channel))[1] == batch.tolist()


def test_every_coroutine_gives_what_its_blocking_call_gives(fabric):
    async def main():
        assert (await fabric.queues.ainitialize_topology(["cpu:0", "cpu:1"])).link(0, 1).p2p
        assert (await fabric.queues.aconnection_info("cpu:0", "cpu:1")).direct
        async with fabric.queues.create_queue("cpu:0", "cpu:1", capacity=1) as channel:

            async def send():
                await channel.aput(pattern(8 * MIB))
                async with channel.aloan(3, meta="loan") as buffer:
                    buffer.numpy()[:] = 1
                await channel.aput_many(range(500))
                channel.shutdown()

            sender = asyncio.ensure_future(send())
            assert same(await channel.apeek(), await channel.aget())
            assert (await channel.aget_many(1))[0][1] == "loan"
            assert [number async for number in channel] == list(range(500))
            await sender

    run(main())


def test_a_cancelled_aget_loses_no_message(make):
    async def main():
        channel, arrived = make(), []
        with pytest.raises(queue.Empty):
            await channel.aget(0.01)
        for number in range(300):
            task = asyncio.ensure_future(channel.aget())
            await asyncio.sleep(0)
            channel.put(number)
            for _ in range(number % 5):
                await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])
            arrived.append(channel.get_nowait() if task.cancelled() else task.result())
        assert arrived == list(range(300))

    run(main())


@pytest.mark.parametrize("queues", [1, 10, 200])  # the kernel waits for 128 at once
def test_many_tasks_wait_on_one_thread(make, queues):
    async def main():
        channels, before = [make() for _ in range(queues)], threading.active_count()
        tasks = [asyncio.ensure_future(channels[each % queues].aget()) for each in range(200)]
        for _ in range(2):
            await asyncio.sleep(0)
        assert threading.active_count() <= before + 1
        for number in reversed(range(200)):
            channels[number % queues].put(number)
            await asyncio.wait(tasks[number % queues :: queues], return_when="FIRST_COMPLETED")
        assert sorted(await asyncio.gather(*tasks)) == list(range(200))

    run(main())


@pytest.mark.parametrize("wait", ["empty.get()", "full.put(b'')", "list(empty)", "empty.peek()"])
def test_ctrl_c_interrupts_every_wait(run_program, wait):
    code = f"""
        signal.signal(signal.SIGINT, signal.default_int_handler)
        def interrupt_once_waiting(main=threading.get_ident()):
            while sys._current_frames()[main].f_code.co_name != "block":
                os.sched_yield()
            os.kill(os.getpid(), signal.SIGINT)
        empty, full = pl.Queue(), pl.Queue(1)
        full.put(0)
        threading.Thread(target=interrupt_once_waiting).start()
        try:
            {wait}
        except KeyboardInterrupt:
            print(full.qsize())
    """
    assert run_program(code) == "1"


def test_exit_survives_daemon_threads_inside_queues(run_program):
    code = """
        queue = pl.Queue(2)
        def send():
            while True:
                queue.put_many([b"x", np.ones(MIB), {}])
        for work in (send, send, lambda: all(iter(lambda: [queue.get()], None)), pl.Queue().get):
            threading.Thread(target=work, daemon=True).start()
        while queue.statistics().received < 300:
            os.sched_yield()
        print("leaving")
    """
    assert {run_program(code) for _ in range(3)} == {"leaving"}


def test_a_busy_queue_lets_other_tasks_run(make):
    async def main():
        channel, other = make(), asyncio.ensure_future(asyncio.sleep(0.01))
        channel.put(0)
        while not other.done():
            await channel.aput(await channel.aget())

    run(main())


def test_a_crowd_of_senders_all_get_through_beside_one_that_never_stops(make):
    channel, missing = make(capacity=1), set(range(8))

    def flood():
        while True:
            channel.put(None, timeout=LIMIT)

    def receive():
        while missing:
            missing.discard(channel.get(timeout=LIMIT))
        channel.shutdown()

    crowd = [lambda number=number: channel.put(number, timeout=LIMIT) for number in missing]
    assert in_threads(flood, receive, *crowd) == [pl.ShutDown, *[None] * 9]


def test_a_coroutine_sends_while_another_thread_is_importing_pytorch(run_program):
    code = """
        import asyncio, types
        sys.modules["torch"] = types.ModuleType("torch")
        with pl.P2PMessageQueueFactory() as factory:
            channel = factory.create_queue("cpu", "cpu")
            for message in (b"bytes", {"a": np.ones(1)}):
                asyncio.run(channel.aput(message))
            print(len(channel.get_many(2)))
    """
    assert run_program(code) == "2"


@pytest.mark.parametrize("put", ["put", "aput", "put_nowait"])
def test_put_gives_up_on_an_array_that_waits_for_a_future(fabric, make, gate, put):
    channel, buffer = make(), fabric.buffers.create_empty("cpu:0", 1 << 20)
    fabric.scheduler.schedule(np.ones(1 << 20, "u1"), buffer, after=gate)
    calls = {
        "put": lambda: channel.put(buffer, timeout=0.01),
        "aput": lambda: run(channel.aput(buffer, timeout=0.01)),
        "put_nowait": lambda: channel.put_nowait(buffer),
    }
    with pytest.raises(queue.Full, match="still waiting for a transfer, a future"):
        calls[put]()
    gate.set_result(None)
    calls[put]()
    assert [message.numpy().min() for message in channel.get_many(2)] == [1]


def asleep(call):
    """Starts a call in a thread, and returns its future once the kernel has put that to sleep."""
    future = Future()

    def run():
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    def is_asleep():
        is_blocking = sys._current_frames()[thread.ident].f_code is BLOCK
        return is_blocking and ") S " in Path(f"/proc/{thread.native_id}/stat").read_text()

    (thread := threading.Thread(target=run, daemon=True)).start()
    wait_until(is_asleep)
    return future


def test_a_woken_receiver_that_is_interrupted_wakes_the_next(make, monkeypatch):
    channel, block, lock = make(), watcher.ExclusiveNotification.block, threading.Lock()

    def interrupted_once(*arguments):
        block(*arguments)
        if not channel.empty() and lock.acquire(blocking=False):
            raise InterruptedError

    channel.put(0), channel.get()  # so that no joining wakes the receivers
    monkeypatch.setattr(watcher.ExclusiveNotification, "block", interrupted_once)
    receivers = [asleep(channel.get) for _ in range(2)]
    channel.put("one")
    outcomes = {each.exception(LIMIT) is None and each.result() for each in receivers}
    assert outcomes == {False, "one"}


def test_one_batch_wakes_as_many_receivers_as_it_serves(make):
    channel = make()
    receivers = [asleep(channel.get) for _ in range(4)]
    channel.put_many(range(4))
    assert sorted(each.result(LIMIT) for each in receivers) == [0, 1, 2, 3]


def test_a_woken_sender_that_lacks_bytes_wakes_one_that_fits(make):
    channel = make(capacity=2, max_bytes=1000)
    channel.put_many([b"", bytes(500)])
    large, small = (asleep(lambda n=n: channel.put(bytes(n))) for n in (900, 1))
    channel.get()
    small.result(LIMIT)
    assert [len(channel.get(timeout=LIMIT)) for _ in range(3)] == [500, 1, 900]
    large.result(LIMIT)
