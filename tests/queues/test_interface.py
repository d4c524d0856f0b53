"""The interface that all queues share, on a local one, and what is particular to its handles."""

import functools
import multiprocessing
import os
import pickle
import signal

import pytest
import queue_contract
from helpers import LIMIT

import peerlane as pl


@pytest.mark.parametrize("name", queue_contract.CHECKS)
def test_the_contract_holds(fabric, name):
    channel = fabric.queues.create_queue("cpu", "cpu", **queue_contract.CHECKS[name])
    getattr(queue_contract, name)(channel)


def test_a_subclass_can_override_put_and_get():
    class Doubling(pl.Queue):
        @functools.wraps(pl.Queue.put)
        def put(self, obj, block=True, timeout=None):
            super().put(obj=obj * 2, block=block, timeout=timeout)

        def get(self, block=True, timeout=None):
            return [super().get(block, timeout)]

    with Doubling() as channel:
        channel.put_nowait(b"a")
        assert channel.get_nowait() == [b"aa"]


def test_an_unpickled_queue_works_in_the_processs_fabric(run_program):
    code = """
        import pickle
        with pl.P2PMessageQueueFactory() as factory, pl.Fabric(["cpu:0"]) as fabric:
            channel = pickle.loads(pickle.dumps(made := factory.create_queue("cpu", "cpu")))
            channel.put(np.ones(8 * MIB, "u1"))
            print(fabric.scheduler.statistics().bytes // MIB)
            fabric.close()
            channel.put(np.ones(8 * MIB, "u1"))
            print(len(channel.get_many(2)))
    """
    assert run_program(code).split() == ["8", "2"]


def test_a_queue_outlasts_the_fabrics_that_it_works_in(run_program):
    code = """
        import pickle
        with pl.P2PMessageQueueFactory() as factory:
            channel = pickle.loads(pickle.dumps(made := factory.create_queue("cpu", "cpu")))
            schedule, fabrics = pl.P2PTransferScheduler.schedule, [pl.Fabric(), pl.Fabric()]
            def too_late(*arguments):
                fabrics and fabrics.pop(0).close()
                return schedule(*arguments)
            pl.P2PTransferScheduler.schedule = too_late
            channel.put(np.ones(8 * MIB, "u1"))
            print(channel.get().all(), fabrics)
    """
    assert run_program(code) == "True []"


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("given", ["in a closure", "as a default", "in a large mesh"])
def test_a_forked_child_that_is_killed_before_its_first_call_is_reported(fabric, given):
    mesh = fabric.queues.create_mesh([f"cpu:{number}" for number in range(20)])
    channel = mesh["cpu:19", "cpu:18"]

    def die(*_):
        os.kill(os.getpid(), signal.SIGKILL)

    target, arguments = {
        "in a closure": (lambda: die(channel), ()),
        "as a default": (lambda own=channel: die(), ()),
        "in a large mesh": (die, [mesh]),
    }[given]
    process = multiprocessing.get_context("fork").Process(target=target, args=arguments)
    process.start(), process.join(LIMIT)
    with pytest.raises(pl.PeerLostError):
        channel.get(timeout=5)


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("_memory.buffer", "open_shared"),
        ("_memory.handles", "BufferHandle"),
        ("_network.queues", "reopen_anywhere"),
        ("_queues.file", "redeem"),
        ("_queues.handle", "reopen"),
        ("_queues.options", "P2PMessageQueueOptions"),
        ("_queues.queue", "QueueStatistics"),
        ("_versions.board", "PublisherHandle"),
    ],
)
def test_what_the_first_releases_pickles_name_is_found(module, name):
    assert pickle.loads(f"cpeerlane.{module}\n{name}\n.".encode()).__name__ == name
