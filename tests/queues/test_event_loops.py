"""A coroutine leaves long work to other threads, and a cancelled one loses nothing."""

import asyncio
import threading

import pytest
from helpers import KIB, LIMIT, MIB, pattern, same

import peerlane as pl
from peerlane._channels import endpoint

LARGE = pattern(2 * MIB)


def run(coroutine, *, needs_a_thread=True):
    """Runs a call that has nothing to wait for, and checks whether it starts a thread."""
    threads = set()
    threading.setprofile(lambda *_: threads.add(threading.get_ident()))
    try:
        result = asyncio.run(coroutine)
    finally:
        threading.setprofile(None)
    assert bool(threads) == needs_a_thread
    return result


@pytest.fixture
def own(fabric):
    return fabric.queues.create_queue("cpu", "cpu", backpressure="grow")


@pytest.fixture
def no_time_slice(monkeypatch):
    """A task makes way wherever it may."""
    monkeypatch.setattr(endpoint, "_YIELD_SECONDS", -1)


@pytest.mark.parametrize(
    "message", [LARGE, LARGE.tobytes(), [LARGE.tobytes()], [*LARGE.reshape(8, -1)]], ids=type
)
def test_large_messages_are_copied_out_in_another_thread(message):
    with pl.Queue() as own:
        own.put_many([message] * 3)
        received = [run(own.apeek(LIMIT)), run(own.aget(LIMIT)), *run(own.aget_many(9, LIMIT))]
    assert [type(each) is type(message) and same(each, message) for each in received] == [True] * 4


@pytest.mark.parametrize("message", [b"short", LARGE], ids=type)
def test_what_needs_no_large_copy_needs_no_thread(own, message):
    own.put(message)
    assert same(run(own.aget(LIMIT), needs_a_thread=False), message)


def test_a_stream_s_arrays_are_copied_out_in_another_thread():
    async def main():
        return [array async for _, array in own.aget_stream(LIMIT)]

    with pl.Queue() as own:
        own.put_stream({"large": LARGE}, timeout=LIMIT)
        assert same(run(main()), [LARGE])


def test_many_small_arrays_are_copied_in_by_another_thread(own):
    message = [*pattern((32, 512 * KIB))]
    run(own.aput(message, LIMIT))
    run(own.aput_many([message], LIMIT))
    assert same(own.get_many(9, LIMIT), [message] * 2)


def test_large_messages_are_verified_in_another_thread(fabric):
    own = fabric.queues.create_queue("cpu", "cpu", verify=True)
    own.put(LARGE), own.get()  # or new memory would take a thread as well
    run(own.aput(LARGE, LIMIT))
    assert same(run(own.aget(LIMIT)), LARGE)


class Held:
    """A large message, whose unpickling waits until the test lets it go on."""

    def __init__(self):
        self.begun, self.released, self.unpickled = threading.Event(), threading.Event(), 0
        HELD.append(self)

    def __reduce__(self):
        return when_released, (HELD.index(self), LARGE.tobytes())


HELD = []


def when_released(number, ballast):
    held = HELD[number]
    held.unpickled += 1
    held.begun.set()
    assert held.released.wait(LIMIT)
    return held


async def begun_with(held, receiving):
    task = asyncio.create_task(receiving)
    assert await asyncio.to_thread(held.begun.wait, LIMIT)
    return task


async def cancel(task):
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_messages_stay_in_order_when_their_tasks_are_cancelled_half_way(own, order):
    async def main():
        tasks = [await begun_with(each, own.aget(LIMIT)) for each in held]
        for number in order:
            await cancel(tasks[number])
            held[number].released.set()

    held = Held(), Held()
    own.put_many([*held, b"last"])
    asyncio.run(main())
    assert own.qsize() == 3
    assert [own.get_nowait() for _ in range(3)] == [*held, b"last"]
    assert [each.unpickled for each in held] == [1, 1]


def test_a_batch_stays_when_its_task_is_cancelled_half_way(own):
    async def main():
        await cancel(await begun_with(held, own.aget_many(9, LIMIT)))
        held.released.set()
        return await own.aget_many(9, LIMIT)

    own.put_many(messages := [b"0", [1], held := Held(), 3])
    assert asyncio.run(main()) == messages
    assert held.unpickled == 1


def test_closing_a_handle_names_the_messages_that_a_cancelled_task_has_left_with_it(own, caplog):
    async def main():
        await cancel(await begun_with(held, own.aget_many(9, LIMIT)))
        held.released.set()

    own.put_many([b"0", held := Held()])
    asyncio.run(main())
    own.close(), own.close()
    assert [each.partition(" that")[0] for each in caplog.messages] == [
        "closing this handle drops 2 message(s)"
    ]


def test_a_large_message_that_cannot_be_unpickled_costs_no_other(own):
    class Bad:
        def __reduce__(self):
            return int, ("no number",)

    own.put_many([0, [LARGE.tobytes(), Bad()], 2])
    assert asyncio.run(own.aget_many(9, LIMIT)) == [0]
    with pytest.raises(ValueError, match="no number"):
        asyncio.run(own.aget(LIMIT))
    assert own.get_nowait() == 2


@pytest.mark.parametrize("dtype", [None, "int64"])
def test_a_long_batch_makes_way_for_other_tasks(fabric, no_time_slice, dtype):
    async def half_way(coroutine):
        task = asyncio.create_task(coroutine)
        while not 0 < own.qsize() < len(numbers):
            assert not task.done()
            await asyncio.sleep(0)
        return task

    async def main():
        await (await half_way(own.aput_many(numbers, LIMIT)))
        await cancel(await half_way(own.aget_many(len(numbers), LIMIT)))
        assert own.qsize() == len(numbers)
        return list(await own.aget_many(len(numbers), LIMIT))

    own = fabric.queues.create_queue("cpu", "cpu", dtype=dtype, backpressure="grow")
    numbers = list(range(10_000))
    assert asyncio.run(main()) == numbers
