"""`pl.Queue` and `pl.get_context` in place of `multiprocessing`'s."""

import multiprocessing
import pickle
import queue

import numpy as np
import pytest
import torch
import workers
from helpers import LIMIT

import peerlane as pl

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@pytest.mark.parametrize("make", [multiprocessing.Queue, pl.Queue], ids=["theirs", "ours"])
def test_the_same_program_gives_the_same_results(make):
    channel = make(maxsize=2)
    channel.put(obj=None), channel.put_nowait([1])
    assert (channel.qsize(), channel.full(), channel._maxsize) == (2, True, 2)
    with pytest.raises(queue.Full):
        channel.put(3, True, 0.01)
    assert [channel.get(), channel.get(True, LIMIT), channel.empty()] == [None, [1], True]
    for late in (channel.get_nowait, lambda: channel.get(timeout=-1)):
        with pytest.raises(queue.Empty):
            late()
    channel.close(), channel.join_thread(), channel.cancel_join_thread()
    for use in (channel.get, lambda: channel.put(1)):
        with pytest.raises(ValueError, match="is closed"):
            use()


@pytest.mark.parametrize("maxsize", [0, -1])
def test_without_a_size_it_has_no_bound(maxsize):
    with pl.Queue(maxsize) as channel:
        channel.put_many(range(50_000), block=False)
        assert not channel.full()


@pytest.mark.parametrize(("peer_lost", "error"), [(False, queue.Empty), (True, pl.PeerLostError)])
def test_a_death_is_reported_only_on_request(start, peer_lost, error):
    with pl.Queue(peer_lost=peer_lost) as channel:
        start(workers.die, channel).join(LIMIT)
        with pytest.raises(error):
            channel.get(timeout=1)


def test_the_reducers_of_multiprocessing_apply(start):
    (here, there), tensor = multiprocessing.Pipe(), torch.zeros(4).share_memory_()
    with pl.Queue() as first, pl.Queue() as second, pl.Queue() as done, here, there:
        start(workers.use_connection, first)
        start(workers.mark_tensor, second, done, method="fork")
        first.put(there), second.put(tensor), done.get(timeout=LIMIT)
        assert (here.poll(LIMIT), here.recv(), tensor.sum()) == (True, "hello", 28)
        done.put(plain := torch.zeros(4))
        done.get().fill_(1)
        assert (plain.is_shared(), plain.sum()) == (False, 0)


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_context_replaces_the_queue_and_nothing_else(method):
    context = pl.get_context(method)
    assert pickle.loads(pickle.dumps(context)) is context is context.get_context()
    assert context.Process is multiprocessing.get_context(method).Process
    with context.Queue() as channel:
        process = context.Process(target=workers.send, args=(channel, "hello"))
        process.start()
        assert (type(channel), channel.get(timeout=LIMIT)) == (pl.Queue, "hello")
        process.join(LIMIT)


def test_a_later_fork_does_not_share_received_arrays(start):
    with pl.Queue() as channel:
        channel.put_many([np.ones(3), [np.ones(3)]])
        for array in (channel.get(), channel.get()[0]):
            start(array.fill, 5, method="fork").join(LIMIT)
            assert array.sum() == 3


def test_a_tensor_survives_a_reducer_that_moves_its_storage():
    """A tensor with attributes goes by PyTorch's reducer, which frees the memory that it was in."""
    tensor = torch.arange(1 << 16)
    (view := tensor[:4]).note = "kept"
    with pl.Queue() as channel:
        channel.put([tensor, view])
        assert torch.equal(channel.get()[0], torch.arange(1 << 16))


def test_a_bound_method_can_be_a_spawned_process_s_target():
    inbox = pl.Queue()
    sender = multiprocessing.get_context("spawn").Process(target=inbox.put, args=["hello"])
    sender.start()
    assert inbox.get(timeout=LIMIT) == "hello"
    sender.join(LIMIT)
