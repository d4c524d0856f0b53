"""What holds for every queue: a local one, one on another host, and a Ray actor's.

Each check takes a handle of a new queue, made with the check's `options`. `tests/queues` and
`tests/cluster` run all of them, on each kind.
"""

import asyncio
import pickle
import queue
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import pytest
from helpers import KIB, LIMIT, MIB, pattern, same

import peerlane as pl

CHECKS = {}


def check(**options):
    def register(function):
        CHECKS[function.__name__] = options
        return function

    return register


@check(capacity=7, name=None)
def it_is_a_queue_that_knows_its_options(q):
    assert isinstance(q, pl.P2PMessageQueue)
    assert (q.capacity, q.options.capacity, q.name, q.closed) == (7, 7, None, False)
    assert (q.source.id, q.destination.id, q.mode in list(pl.QueueMode)) == ("cpu:0", "cpu:0", True)


@check()
def messages_arrive_whole_and_in_order(q):
    arrays = [pattern((3, 5), "f2"), pattern(100 * KIB), pattern(5 * MIB)]
    q.put(b"bytes"), q.put_nowait({"a": None}), q.put_many(arrays), q.put_many(iter([1, 2]))
    assert (q.qsize(), q.empty(), q.peek()) == (7, False, b"bytes")
    assert (q.get(), q.get_nowait()) == (b"bytes", {"a": None})
    assert all(same(q.get(timeout=LIMIT), array) for array in arrays)
    assert (q.get_many(5), q.empty()) == ([1, 2], True)


@check(capacity=2)
def its_bounds_and_timeouts_hold(q):
    for wait in (
        q.get_nowait,
        lambda: q.get(timeout=0.01),
        lambda: q.get_many(2, 0),
        lambda: q.peek(False),
    ):
        with pytest.raises(queue.Empty):
            wait()
    with pytest.raises(queue.Full) as full:
        q.put_many([0, 1, 2], timeout=0.2)
    assert (full.value.sent, q.full()) == (2, True)
    with pytest.raises(queue.Full):
        q.put_nowait(2)
    assert (q.clear(), q.qsize(), q.statistics().dropped, q.cleanup() >= 0) == (2, 0, 2, True)


@check()
def a_timeout_holds_while_an_array_waits_for_a_future(q):
    with pl.Fabric(["cpu:0"]) as fabric:
        buffer, gate = fabric.buffers.create_empty("cpu:0", MIB), Future()
        fabric.scheduler.schedule(pattern(MIB), buffer, after=gate)
        with pytest.raises(queue.Full, match="future"):
            q.put(buffer, timeout=0.2)
        gate.set_result(None)
        assert q.empty()


@check()
def wrong_arguments_are_refused(q):
    for error, call in [
        (TypeError, lambda: q.get(timeout="soon")),
        (ValueError, lambda: q.get_many(0)),
        (TypeError, lambda: q.reader(0)),
        ((pickle.PicklingError, AttributeError), lambda: q.put(lambda: None)),
    ]:
        with pytest.raises(error):
            call()
    assert q.empty()


@check(dtype="i4")
def records_travel_in_batches(q):
    q.put(-1), q.put_many(np.arange(5, dtype="i4"))
    assert (q.peek(), q.get(), q.get_many(9).tolist()) == (-1, -1, [0, 1, 2, 3, 4])
    with pytest.raises(TypeError, match="no loans"), q.loan(1):
        pass


@check()
def a_loan_is_sent_unless_its_block_raises(q):
    with pytest.raises(KeyError), q.loan(3):
        raise KeyError
    with q.loan(3, "i2", meta="note") as buffer:
        buffer.numpy()[:] = 1, 2, 3
    ((arrived, meta),) = q.get_many(2)
    assert (arrived.numpy().tolist(), meta) == ([1, 2, 3], "note")


@check()
def coroutines_do_the_same_and_a_cancelled_one_loses_nothing(q):
    async def main():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(q.aget(), 0.2)
        await q.aput(0), await q.aput_many([1, 2])
        async with q.aloan(1) as buffer:
            buffer.numpy()[:] = 3
        first = await q.apeek(), await q.aget(LIMIT), await q.aget_many(2)
        q.shutdown()
        return first, [each.numpy().item() async for each in q]

    assert asyncio.run(main()) == ((0, 0, [1, 2]), [3])


@check(capacity=3)
def threads_share_a_handle(q):
    with ThreadPoolExecutor(4) as threads:
        puts = [threads.submit(q.put_many, range(start, 40, 2)) for start in range(2)]
        gets = [threads.submit(lambda: [q.get(timeout=LIMIT) for _ in range(20)]) for _ in puts]
        assert sorted(number for each in gets for number in each.result(LIMIT)) == [*range(40)]


@check()
def it_ends_for_all_at_shutdown_and_for_one_handle_at_close(q):
    with pickle.loads(pickle.dumps(q)) as other:
        other.put_many([1, 2])
    with pytest.raises(pl.ClosedError):
        other.get()
    q.shutdown()
    with pytest.raises(pl.ShutDown):
        q.put(3)
    assert (type(other), other.closed, list(q)) == (type(q), True, [1, 2])
