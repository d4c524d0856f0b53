"""Queues between processes, and what the end of one does."""

import asyncio
import contextlib
import dataclasses
import itertools
import os
import pickle
import queue
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import workers
from helpers import IN_GVISOR, LIMIT, MIB, pattern, same, wait_until

import peerlane as pl

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
METHODS = ["fork", "spawn", "forkserver"]


@pytest.mark.parametrize("method", METHODS)
def test_a_queue_passes_into_a_process(fabric, start, method):
    requests, replies = fabric.queues.create_bidirectional("cpu:0", "cpu:1")
    start(workers.echo, requests, replies, method=method)
    for message in (b"bytes", pattern(5 * MIB), {"a": pattern(9)}):
        requests.put(message)
        assert pickle.dumps(replies.get(timeout=LIMIT)) == pickle.dumps(message)
    requests.shutdown()


@pytest.mark.parametrize("method", METHODS)
def test_a_sender_may_exit_at_once_and_that_is_no_death(make, start, method):
    channel = make()
    start(workers.send, channel, pattern(MIB), method=method).join(LIMIT)
    assert same(channel.get_nowait(), pattern(MIB))
    with pytest.raises(queue.Empty):
        channel.get(timeout=0.3)


def test_an_argument_is_held_until_the_child_has_it(make, start):
    requests, replies = make(), make()
    requests.put(1), requests.shutdown()
    start(workers.echo, requests, replies, method="spawn")
    requests.close()
    assert replies.get(timeout=LIMIT) == 1


def test_each_senders_messages_arrive_once_and_in_order(make, start):
    channel, results = make(capacity=16), make()
    for _ in range(3):
        start(workers.collect, channel, results)
    for sender in [start(workers.count_up, channel, number, 3000) for number in range(3)]:
        sender.join(LIMIT)
    channel.shutdown()
    shares = [results.get(timeout=LIMIT) for _ in range(3)]
    assert sorted(itertools.chain(*shares)) == list(itertools.product(range(3), range(3000)))
    for share in shares:
        assert sorted(share, key=lambda message: message[0]) == sorted(share)


@pytest.mark.parametrize("method", METHODS)
def test_each_death_is_reported_once_after_the_messages(make, start, method):
    channel = make()
    for process in (
        start(workers.send_and_die, channel, 1, pattern(MIB), method=method),
        start(workers.die, channel, method=method),  # before its first call
    ):
        process.join(LIMIT)
    assert (channel.get(), same(channel.get(), pattern(MIB))) == (1, True)
    with pytest.raises(pl.PeerLostError, match="sending end"):
        channel.get(timeout=LIMIT)
    with pytest.raises(pl.PeerLostError):
        asyncio.run(channel.aget(LIMIT))
    with pytest.raises(queue.Empty):
        channel.get(timeout=0.3)
    start(workers.send, channel, 2)
    assert channel.get(timeout=LIMIT) == 2


def test_a_task_that_is_already_waiting_hears_of_a_death(make, start):
    async def main():
        task = asyncio.ensure_future(channel.aget(LIMIT))
        await asyncio.sleep(0)
        start(workers.die, channel)
        await task

    channel = make()
    with pytest.raises(pl.PeerLostError):
        asyncio.run(main())


def test_a_dead_receiver_is_reported_to_senders_and_its_memory_returns(make, start):
    channel = make(capacity=2)
    channel.put_many([pattern(MIB)] * 2)
    start(workers.take_and_die, channel, 2).join(LIMIT)
    channel.put_many([1, 2])
    with pytest.raises(pl.PeerLostError, match="receiving end"):
        channel.put(3, timeout=LIMIT)
    assert (channel.cleanup(), channel.get_many(5)) == (0 if IN_GVISOR else 2 * MIB, [1, 2])
    with pytest.raises(queue.Empty):
        channel.get(timeout=0.01)


@pytest.mark.parametrize("end", [workers.take_and_die, workers.take])
def test_a_reader_that_has_gone_holds_up_nobody(fabric, start, end):
    sender = fabric.queues.create_broadcast("cpu:0", ["cpu:1", "cpu:1"], capacity=2)
    sender.put(0)
    start(end, sender.reader(1)).join(LIMIT)
    sender.reader(0).get()
    for number in range(50):
        sender.put(np.full(MIB, number, np.uint8), timeout=LIMIT)
        assert sender.reader(0).get()[0] == number
    assert [array[0] for array in sender.reader(1).get_many(9)] == [48, 49]


def test_a_stalled_reader_is_named(fabric, make, start):
    sender = fabric.queues.create_broadcast("cpu:0", ["cpu:1"], capacity=2)
    sender.put((0, 0))
    process = start(workers.collect, sender.reader(0), make())
    wait_until(sender.empty)
    os.kill(process.pid, signal.SIGSTOP)
    with pytest.raises(queue.Full, match=rf"reader 0 \(process {process.pid}\) is 2 messages"):
        sender.put_many([(0, 0)] * 9, timeout=0.3)
    process.kill()


def test_an_unrelated_process_attaches_by_name(fabric, make, start):
    name, replies = f"news-{os.getpid()}", make()
    sender = fabric.queues.create_broadcast("cpu:0", ["cpu:1", "cpu:1"], name=name)
    sender.put("hello")
    start(workers.by_name, name, 1, replies, method="spawn")
    assert (replies.get(timeout=LIMIT), sender.reader(0).get()) == ("hello", "hello")
    with pytest.raises(IndexError, match="no reader 2"):
        pl.open_queue(name, 2)


def test_a_name_is_free_once_its_process_is_killed_though_its_child_lives(run_program):
    code = """
        name, make_factory = f"again-{os.getpid()}", pl.P2PMessageQueueFactory
        make_factory().create_queue("cpu", "cpu").close()  # so that no child has to import
        for _ in range(50):
            ready, go = os.pipe()
            if not (pid := os.fork()):
                queue = make_factory().create_queue("cpu", "cpu", name=name)
                forked, done = os.pipe()
                if not os.fork():
                    os.close(go), os.write(done, b"."), os.read(ready, 1), os._exit(0)
                os.read(forked, 1), os.kill(os.getpid(), signal.SIGKILL)
            assert os.waitpid(pid, 0)[1] == 9
        print("named")
    """
    assert run_program(code) == "named"


def test_a_stale_or_foreign_handle_is_refused(make):
    with make() as channel:
        stale = pickle.dumps(channel)
        redeem, (ticket,) = channel.__reduce__()[1][1].__reduce__()
    with pytest.raises(pl.StaleHandleError, match="queue is stale"):
        pickle.loads(stale)
    with pytest.raises(pl.StaleHandleError, match="layout version 0"):
        redeem(dataclasses.replace(ticket, version=0))


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
@pytest.mark.parametrize("stranger", ["client", "server"])
def test_both_sides_check_the_user(run_program, stranger):
    """The stranger checks nothing, and pretends to have the owner's id so as to find the name."""
    code = f"""
        factory, name = pl.P2PMessageQueueFactory(), f"private-{{os.getpid()}}"
        factory.create_queue("cpu", "cpu").put(np.ones(1))
        (ready, go), (listening, said) = os.pipe(), os.pipe()
        def serve():
            queue = factory.create_queue("cpu", "cpu", name=name)
            os.write(said, b"."), os.read(ready, 1)
        def attach():
            os.read(listening, 1)
            try:
                pl.open_queue(name)
            except (ValueError, PermissionError) as error:
                print(type(error).__name__, flush=True)
            os.write(go, b".")
        own, other = (serve, attach) if {stranger == "client"} else (attach, serve)
        if not (pid := os.fork()):
            os.setuid(65534)
            os.geteuid = lambda: 0
            rendezvous = sys.modules["peerlane._sharing.rendezvous"]
            rendezvous._receive_from_same_user = lambda line, size, *_: line.recv(size)
            other(), os._exit(0)
        own(), os.waitpid(pid, 0)
    """
    assert run_program(code) == ("StaleHandleError" if stranger == "client" else "PermissionError")


@pytest.mark.parametrize("parent", ["lives", "dies"])
def test_a_forked_child_keeps_the_arrays_that_it_has_inherited(run_program, parent):
    code = f"""
        (ready, go), (ended, alive), (dropped, said) = os.pipe(), os.pipe(), os.pipe()
        queue = pl.Queue()
        queue.put(np.ones(MIB))
        if not os.fork():
            array = queue.get()
            if not os.fork():
                os.read(ready, 1), print(np.unique(array), flush=True), os._exit(0)
            del array
            if {parent == "lives"}:
                os.write(said, b"."), os.close(alive), os.read(ended, 1)
            os._exit(0)
        os.close(alive)
        os.read(dropped, 1) if {parent == "lives"} else os.wait()
        queue.cleanup(), queue.put(np.zeros(MIB))
        os.write(go, b"."), os.read(ended, 1)
    """
    assert run_program(code) == "[1.]"


def test_a_tiny_dev_shm_and_few_descriptors_do_not_matter(run_program, own_mounts):
    code = """
        import resource
        assert os.system("mount -t tmpfs -o size=1m tiny /dev/shm") == 0
        resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))
        queue = pl.P2PMessageQueueFactory().create_queue("cpu", "cpu")
        queue.put([np.ones(25 * MIB), *(np.ones(9) for _ in range(20_000))])
        print(len(queue.get()), os.listdir("/dev/shm"))
    """
    assert run_program(code, launcher=own_mounts) == "20001 []"


@pytest.mark.parametrize("shape", ["queue", "broadcast"])
def test_a_short_soak_with_random_kills(shape):
    soak = [sys.executable, Path(__file__).with_name("soak.py"), "--kills", "100", "--shape", shape]
    soak += ["--ignore-memory"] * IN_GVISOR
    ended = subprocess.run(soak, capture_output=True, text=True, timeout=100)
    assert (ended.returncode, ended.stderr) == (0, "")


@pytest.mark.slow
def test_the_ring_is_clean_under_threadsanitizer(tmp_path):
    native, program = Path(__file__).parents[2] / "native", tmp_path / "race"
    sources = [Path(__file__).with_name("race.cpp"), *native.glob("channels/*.cpp")]
    whole = "".join(f'#include "{source}"\n' for source in sources)
    flags = ["-std=c++20", "-O1", "-g", "-w", "-fsanitize=thread", f"-I{native}", "-o", program]
    built = subprocess.run(
        ["c++", *flags, "-xc++", "-"], input=whole, text=True, capture_output=True
    )
    if "tsan" in built.stderr:
        pytest.skip("ThreadSanitizer is not installed")
    assert built.stderr == ""
    ended = subprocess.run([program], capture_output=True, text=True, timeout=100)
    if "unexpected memory mapping" in ended.stderr:
        pytest.skip("this kernel's address layout is too random for ThreadSanitizer")
    assert (ended.returncode, ended.stderr) == (0, "")


def test_a_reader_on_a_thread_that_outlasts_its_target_misses_nothing(fabric, make, start):
    sender, replies = fabric.queues.create_broadcast("cpu:0", ["cpu:1"], capacity=2), make()
    start(workers.receive_on_a_thread, sender.reader(0), replies)
    sender.put_many(range(2000), timeout=LIMIT), sender.shutdown()
    assert replies.get(timeout=LIMIT) == list(range(2000))


def test_a_process_ends_whose_thread_first_uses_a_queue_during_its_exit(make, start):
    messages, replies = make(), make()
    messages.put(1)
    process = start(workers.receive_once_the_process_is_ending, messages, replies)
    assert replies.get(timeout=LIMIT) == 1
    process.join(LIMIT / 3)
    assert process.exitcode == 0


def test_others_that_merely_hold_a_dead_reader_do_not_keep_it(fabric, make, start):
    sender, go = fabric.queues.create_broadcast("cpu:0", ["cpu:1"], capacity=1), make()
    sender.put(0)
    assert sender.reader(0).qsize() == 1
    start(workers.wait_with, [sender.reader(0)], go)
    start(workers.die_with_one_of, [sender.reader(0)], 0).join(LIMIT)
    sender.put_many(range(5), timeout=LIMIT), go.put(None)


def test_a_death_counts_for_a_handle_that_has_not_been_used_yet(fabric, start):
    channel = fabric.queues.create_mesh(["cpu:0", "cpu:1"])["cpu:0", "cpu:1"]
    start(workers.die, {"nested": [channel]}, method="fork").join(LIMIT)
    with pytest.raises(pl.PeerLostError):
        channel.get(timeout=LIMIT)


def test_timeouts_hold_wherever_another_process_is_stopped(make, start):
    channel = make(backpressure="drop_oldest")
    channel.put(np.ones(9))
    process = start(workers.churn, channel, method="fork")
    try:
        for _ in range(20):
            received = channel.statistics().received
            wait_until(lambda before=received: channel.statistics().received > before)
            os.kill(process.pid, signal.SIGSTOP), os.waitid(os.P_PID, process.pid, os.WSTOPPED)
            with contextlib.suppress(queue.Full):
                channel.put_nowait(np.ones(9))
            os.kill(process.pid, signal.SIGCONT)
    finally:
        process.kill()
