"""What arrives, and what is refused."""

import collections
import queue
import threading
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from helpers import IN_GVISOR, KIB, LIMIT, MIB, RECORD, numpy_types, pattern, same

import peerlane as pl


@dataclass
class Sample:
    image: object
    label: str


class Unopenable:
    def __reduce__(self):
        return int, ("not a number",)


@pytest.fixture(params=[False, True], ids=["plain", "verified"])
def through(request, make):
    channel = make(verify=request.param)

    def through(message):
        channel.put(message)
        return channel.get_nowait()

    return through


def test_objects_of_any_size_arrive_equal(through):
    blobs = [pattern(size).tobytes() for size in (0, 1, 8 * KIB, 8 * KIB + 1, 5 * MIB + 3)]
    others = [None, 1.5, "é" * 20_000, bytearray(b"ab"), {"a": [1, (2,)]}, list(range(50_000))]
    for message in blobs + others:
        arrived = through(message)
        assert (type(arrived), arrived) == (type(message), message)


@pytest.mark.parametrize("pytree", [False, True])
def test_arrays_arrive_bit_for_bit_and_are_the_receivers_own(through, pytree):
    arrays = [pattern((3, 4), dtype) for dtype in numpy_types()]
    arrays += [pattern(()), pattern((0, 2)), pattern((50, 60), "f4")[::-2, ::3], pattern(9 * MIB)]
    arrays += [np.asfortranarray(pattern((5, 7), "i2")), np.broadcast_to(np.int8(3), (4, 4))]
    kept = [through([array])[0] if pytree else through(array) for array in arrays]
    for arrived, array in zip(kept, arrays, strict=True):
        assert type(arrived) is np.ndarray
        assert same(arrived, array)
        assert (arrived.flags.writeable, arrived.flags.fnc) == (True, array.flags.fnc)


def test_each_array_arrives_as_the_type_that_was_sent(fabric, through):
    tensor, shared = torch.arange(12.0).reshape(3, 4), pattern(5)
    sent = {
        "tensors": [tensor, tensor.T, tensor.bfloat16(), torch.tensor(True), torch.empty(0, 2)],
        "parameter": torch.nn.Parameter(tensor),
        "buffer": fabric.buffers.create(pattern((2, 3), "i8"), "cpu:0"),
        "twice": (shared, Sample(shared, "cat")),
        "odd": [np.array([None, 1]), np.ma.array([1, 2], mask=[0, 1]), tensor.to_sparse()],
    }
    arrived = through(sent)
    for copy, original in zip(arrived["tensors"], sent["tensors"], strict=True):
        assert (copy.dtype, torch.equal(copy, original)) == (original.dtype, True)
    assert type(arrived["parameter"]) is torch.nn.Parameter
    arrived["parameter"].sum().backward()
    assert (arrived["buffer"].device, same(arrived["buffer"], sent["buffer"])) == ("cpu:1", True)
    assert arrived["twice"][0] is arrived["twice"][1].image
    objects, masked, sparse = arrived["odd"]
    assert (objects.tolist(), masked.tolist()) == ([None, 1], [1, None])
    assert torch.equal(sparse.to_dense(), tensor)


def test_a_message_is_copied_at_put_and_after_the_transfers_that_write_it(fabric, make, gate):
    channel, array = make(), np.zeros(100, np.uint8)
    fabric.scheduler.schedule(pattern(100), array, after=gate)
    sender = threading.Thread(target=channel.put, args=[array])
    sender.start()
    gate.set_result(None)
    sender.join(LIMIT)
    array[:] = 0
    assert same(channel.get_nowait(), pattern(100))


def test_received_arrays_outlive_later_messages_and_the_queue(fabric, make):
    channel, kept = make(), []
    for seed in range(50):
        channel.put({"a": pattern(70 * KIB, seed=seed)})
        kept.append(channel.get()["a"])
        del kept[1::2]
    fabric.close()
    assert same(kept[0], pattern(70 * KIB, seed=0))


def test_memory_is_reused_and_can_be_given_back(make):
    channel, places = make(), set()
    for _ in range(20):
        channel.put(pattern(MIB))
        places.add(channel.get().ctypes.data)
    assert (len(places), channel.cleanup(), channel.cleanup()) == (1, 0 if IN_GVISOR else MIB, 0)


def test_memory_that_is_kept_for_reuse_follows_the_peak(make):
    channel = make()
    for size in np.geomspace(MIB, 32 * MIB, 40).astype(int):
        channel.put(np.zeros(size, np.uint8))
        channel.get()
    assert channel.cleanup() <= 48 * MIB


def test_a_loan_is_filled_in_place_and_sent_unless_the_block_raises(make):
    channel = make()
    with channel.loan((2, 3), "i4", meta={"tag": pattern(4)}) as buffer:
        filled = buffer.numpy()
        filled[:] = 7
    with pytest.raises(KeyError), channel.loan(5):
        raise KeyError
    with channel.loan(0, torch.bfloat16):
        pass
    arrived, meta = channel.get_nowait()
    assert buffer.closed
    assert np.shares_memory(arrived.numpy(), filled)
    assert (arrived.device, same(meta["tag"], pattern(4))) == ("cpu:1", True)
    assert (channel.get_nowait().dtype.name, channel.qsize()) == ("bfloat16", 0)


def test_peek_gives_a_copy(make):
    channel = make()
    channel.put([pattern(10)])
    channel.peek()[0][:] = 0
    assert same(channel.get_nowait()[0], pattern(10))
    with pytest.raises(queue.Empty):
        channel.peek(timeout=0.01)


def test_verify_catches_a_message_that_changed_after_it_was_sent(make):
    channel = make(verify=True)
    with channel.loan(100) as buffer:
        contents = buffer.numpy()
    contents[50] ^= 1
    channel.put(b"next")
    with pytest.raises(pl.TransferError, match="verification"):
        channel.get()
    assert channel.get_nowait() == b"next"


@pytest.mark.parametrize("verify", [False, True])
@pytest.mark.parametrize("dtype", [RECORD, np.dtype("f4"), np.dtype("3i2"), "V20000"], ids=str)
def test_records_go_singly_and_in_batches(make, dtype, verify):
    channel, dtype = make(dtype=dtype, verify=verify), np.dtype(dtype)
    batch = pattern((9, *dtype.shape), dtype.base)
    channel.put(batch[0])
    channel.put_many(batch[1:])
    channel.put_many([])
    assert same(channel.peek(), batch[0])
    assert same(channel.get(), batch[0])
    parts = [channel.get_many(count) for count in (1, 3, 100)]
    assert [len(part) for part in parts] == [1, 3, 4]
    assert same(np.concatenate(parts), batch[1:])


def test_a_record_may_be_a_tuple(make):
    channel = make(dtype=RECORD)
    channel.put((7, (1, 2, 3), b"abc"))
    channel.put_many([(8, 0, b"")])
    assert (channel.get()["tag"], channel.get_many(5)["id"].tolist()) == (b"abc", [8])


HUGE = np.broadcast_to(np.uint8(0), 1 << 46)
REFUSALS = [
    (None, lambda q: q.put([pattern(9), threading.Lock()]), TypeError, "pickle"),
    (None, lambda q: q.put_many([b"fine", threading.Lock()]), TypeError, "pickle"),
    (None, lambda q: q.put([pattern(9), HUGE]), pl.OutOfMemoryError, str(HUGE.size)),
    (None, lambda q: q.loan(1 << 70).__enter__(), pl.OutOfMemoryError, str(1 << 70)),
    (None, lambda q: q.loan((-1, -1)).__enter__(), ValueError, "negative"),
    (None, lambda q: q.put(b"", timeout=-1), ValueError, "timeout"),
    (None, lambda q: q.get(timeout="1"), TypeError, "timeout"),
    (None, lambda q: q.get(timeout=float("nan")), ValueError, "nan"),
    (None, lambda q: q.get_many(0), ValueError, "max_count"),
    (None, lambda q: q.reader(0), TypeError, "broadcast"),
    (RECORD, lambda q: q.put(5), TypeError, "tuple"),
    (RECORD, lambda q: q.put(b"x" * RECORD.itemsize), TypeError, "tuple"),
    (RECORD, lambda q: q.put((1, 2)), ValueError, "no record"),
    (RECORD, lambda q: q.put((1 << 20, 0, b"")), ValueError, "no record"),
    (RECORD, lambda q: q.put((np.int64(-1), 0, b"")), ValueError, "out of bounds"),
    ([("in", [("n", "u1")], 2)], lambda q: q.put(([(1,), (256,)],)), ValueError, "out of bounds"),
    (RECORD, lambda q: q.put(np.zeros(2, RECORD)), ValueError, "one record"),
    (RECORD, lambda q: q.put_many(np.zeros(2, "i8")), TypeError, "int64"),
    (RECORD, lambda q: q.put_many([(1, 0, b""), None]), TypeError, "None"),
    (RECORD, lambda q: q.loan(1).__enter__(), TypeError, "records"),
    (RECORD, lambda q: q.put((1.9, 0, b"")), TypeError, "1.9"),
    (RECORD, lambda q: q.put((1, 0, b"long")), TypeError, "long"),
    ("i4", lambda q: q.put(1.5), TypeError, "1.5"),
    ("f4", lambda q: q.put(None), TypeError, "None"),
]


@pytest.mark.parametrize(("dtype", "call", "error", "message"), REFUSALS)
def test_bad_input_raises_and_leaves_the_queue_as_it_was(make, dtype, call, error, message):
    channel, first = make(dtype=dtype), np.zeros((), dtype)[()] if dtype else b"first"
    channel.put(first)
    with pytest.raises(error, match=message):
        call(channel)
    assert (channel.qsize(), channel.statistics().sent) == (1, 1)


def test_a_message_that_cannot_be_unpickled_costs_no_other(make):
    channel = make()
    channel.put_many([Unopenable(), 1, 2, Unopenable(), b"3"])
    outcomes = collections.deque()
    for call in (channel.get, lambda: channel.get_many(9), channel.get, channel.get):
        try:
            outcomes.append(call())
        except ValueError:
            outcomes.append("error")
    assert list(outcomes) == ["error", [1, 2], "error", b"3"]


def test_a_generator_may_reuse_its_array(make):
    channel, frame = make(), np.zeros(2)
    channel.put_many({"frame": np.add(frame, 1, out=frame)} for _ in range(3))
    assert [message["frame"][0] for message in channel.get_many(3)] == [1, 2, 3]


def test_a_tensor_keeps_its_memory_format(through):
    tensor = torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last)
    arrived = through(tensor)
    assert (arrived.stride(), torch.equal(arrived, tensor)) == (tensor.stride(), True)


@pytest.mark.counts_pages
def test_the_ring_shrinks_after_a_burst(make):
    channel, burst = make(backpressure="grow"), [bytes(8000)] * 5000
    channel.put_many(burst), channel.get_many(len(burst))
    assert channel.cleanup() > 32 * MIB
    channel.put_many(burst), channel.get_many(len(burst))
    for message in burst * 2:
        channel.put(message), channel.get()
    assert channel.cleanup() == 0
