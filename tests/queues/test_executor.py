"""`ProcessPoolExecutor`, and `wait`. `make test-executor` adds CPython's own tests."""

import asyncio
import dataclasses
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import numpy as np
import pytest
from faults.footprint import shared_bytes
from helpers import LIMIT, MIB, pattern, same, wait_until
from queues import executor_soak

import peerlane as pl


def pool_of(workers, method="fork", *arguments, **options):
    context = multiprocessing.get_context(method)
    return pl.ProcessPoolExecutor(workers, context, *arguments, **options)


@pytest.fixture
def pool():
    with pool_of(2) as pool:
        yield pool


def meet(arrived, leave):
    arrived.put(os.getpid())
    return leave.get(timeout=LIMIT)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def exit_at(number):
    signal.signal(number, lambda *_: sys.exit())


class BadReplyError(Exception):
    def __init__(self, needs, two):
        super().__init__(needs)


@dataclasses.dataclass(frozen=True)
class FrozenError(Exception):
    pass


def fail(how):
    if how == "frozen":
        raise FrozenError
    raise BadReplyError(1, 2) if how == "unpickling" else ValueError(threading.Lock())


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_it_runs_tasks_under_every_start_method(method):
    async def in_a_loop():
        return await asyncio.get_running_loop().run_in_executor(pool, abs, -3)

    ours, theirs = multiprocessing.Pipe()
    with pool_of(1, method) as pool:
        assert same(pool.submit(np.negative, large := pattern(5 * MIB)).result(LIMIT), -large)
        assert list(pool.map(pow, range(7), range(9), chunksize=3)) == [n**n for n in range(7)]
        assert asyncio.run(in_a_loop()) == 3
        pool.submit(type(theirs).send, theirs, "by reference").result(LIMIT)
        assert ours.recv() == "by reference"
    assert not multiprocessing.active_children()
    with pytest.raises(RuntimeError, match="after shutdown"):
        pool.submit(abs, 1)


def test_errors_reach_their_own_task_alone(pool):
    error = pool.submit(fail, "pickling").exception(LIMIT)
    assert "cannot be sent back" in str(error)
    assert "in fail" in str(error.__cause__)
    assert isinstance(pool.submit(fail, "frozen").exception(LIMIT), FrozenError)
    assert "result cannot be unpickled" in str(pool.submit(fail, "unpickling").exception(LIMIT))
    assert "task cannot be unpickled" in str(pool.submit(id, BadReplyError(1, 2)).exception(LIMIT))
    assert isinstance(pool.submit(id, threading.Lock()).exception(LIMIT), TypeError)
    assert isinstance(pool.submit(threading.Lock).exception(LIMIT), TypeError)
    assert pool.submit(abs, -1).result(LIMIT) == 1


def test_a_killed_worker_costs_its_one_task(pool):
    arrived, leave = pl.Queue(), pl.Queue()
    other = pool.submit(meet, arrived, leave)
    error = pool.submit(die).exception(LIMIT)
    assert isinstance(error, pl.PeerLostError)
    assert isinstance(error, BrokenProcessPool)
    idle = pool.submit(os.getpid).result(LIMIT)
    os.kill(idle, signal.SIGKILL)
    wait_until(lambda: idle not in [each.pid for each in multiprocessing.active_children()])
    assert pool.submit(os.getpid).result(LIMIT) not in (idle, arrived.get(timeout=LIMIT))
    leave.put("done")
    assert other.result(LIMIT) == "done"


def test_waiting_tasks_can_be_cancelled_and_hold_no_shared_memory():
    arrived, leave, large = pl.Queue(), pl.Queue(), np.ones(4 * MIB, "u1")
    with pool_of(1) as pool:
        first, before = pool.submit(meet, arrived, leave), shared_bytes()
        arrived.get(timeout=LIMIT)
        rest = [pool.submit(len, large) for _ in range(50)]
        assert (first.cancel(), rest[0].cancel()) == (False, True)
        leave.put(None)
        assert [each.result(LIMIT) for each in rest[1:]] == [len(large)] * 49
        assert shared_bytes() - before < 4 * large.nbytes


@pytest.mark.parametrize("initializer", [die, int.bit_length, os.abort])
def test_an_initializer_that_fails_breaks_the_pool(initializer, monkeypatch):
    monkeypatch.setattr("peerlane._queues.executor.pool._MOST_KILLED_STARTING", 1)
    with pool_of(1, "spawn" if initializer is os.abort else "fork", initializer) as pool:
        with pytest.raises(BrokenProcessPool, match=r"initializer has raised|as it started"):
            pool.submit(abs, 1).result(LIMIT)
        with pytest.raises(BrokenProcessPool):
            pool.submit(abs, 1)


def test_a_worker_is_replaced_after_so_many_tasks():
    with pool_of(1, "forkserver", max_tasks_per_child=2) as pool:
        a, b, c = (pool.submit(os.getpid).result(LIMIT) for _ in range(3))
    assert a == b != c


def test_ctrl_c_interrupts_running_tasks_and_spares_idle_workers(pool):
    arrived, leave = pl.Queue(), pl.Queue()
    both = [pool.submit(meet, arrived, leave) for _ in range(2)]
    workers = {arrived.get(timeout=LIMIT) for _ in both}
    for _ in range(2):
        for pid in workers:
            os.kill(pid, signal.SIGINT)
        assert all(isinstance(each.exception(LIMIT), KeyboardInterrupt) for each in both)
    assert {each.pid for each in multiprocessing.active_children()} == workers


@pytest.mark.parametrize("ending", ["pass", "del pool", "os.kill(os.getpid(), signal.SIGTERM)"])
def test_workers_end_with_their_program(run_program, ending):
    """They have its output open, so the test ends only when they have."""
    code = f"""
        if not os.fork():
            pool = pl.ProcessPoolExecutor(2, __import__("multiprocessing").get_context("fork"))
            pool.submit(abs, 1).result()
            pool.submit(print, "ran", flush=True)
            {ending}
    """
    assert run_program(code) == "ran" or "kill" in ending


def test_a_short_soak_of_killed_workers():
    executor_soak.run(kills=10)


def test_wait_gives_the_queues_that_have_something_to_say(fabric):
    queues = [pl.Queue(), fabric.queues.create_queue("cpu", "cpu"), pl.Queue(peer_lost=True)]
    assert pl.wait(queues, 0) == pl.wait(queues, 0.01) == []
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(pl.wait, queues, LIMIT)
        queues[1].put(1)
        assert waiting.result() == [queues[1]]
    assert queues[1].get_nowait() == 1
    sender = multiprocessing.get_context("fork").Process(target=lambda _: die(), args=[queues[2]])
    sender.start(), sender.join()
    assert pl.wait(queues, LIMIT) == [queues[2]]
    with pytest.raises(pl.PeerLostError):
        queues[2].get()
    queues[0].shutdown()
    assert pl.wait(queues) == [queues[0]]
    with pytest.raises(ValueError, match="no queue"):
        pl.wait([])


class TooLarge:
    def __reduce__(self):
        return bytearray, (1 << 60,)


def test_a_message_that_finds_no_memory_fails_no_later_task():
    with pool_of(1) as pool:
        for call in [(TooLarge,), (id, TooLarge())]:
            assert "no memory" in str(pool.submit(*call).exception(LIMIT))
            assert pool.submit(abs, -1).result(LIMIT) == 1


def test_a_handler_that_ends_an_idle_worker_costs_no_task():
    with pool_of(1, "fork", exit_at, [signal.SIGTERM]) as pool:
        os.kill(idle := pool.submit(os.getpid).result(LIMIT), signal.SIGTERM)
        wait_until(lambda: idle not in [each.pid for each in multiprocessing.active_children()])
        assert pool.submit(abs, -1).result(LIMIT) == 1


def test_a_worker_that_starts_after_the_script_has_ended_knows_its_functions(tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import threading, peerlane\n"
        "def task(): print('ran')\n"
        "if __name__ == '__main__':\n"
        "    pool = peerlane.ProcessPoolExecutor(1, max_tasks_per_child=1)\n"
        "    pool.submit(int).add_done_callback(lambda _: threading.main_thread().join())\n"
        "    pool.submit(task)\n"
    )
    assert subprocess.check_output([sys.executable, script], timeout=LIMIT) == b"ran\n"


def test_an_idle_worker_does_not_wait_for_a_killed_program_s_other_children(run_program):
    code = """
        ours, theirs = os.pipe()
        if not os.fork():
            pool = pl.ProcessPoolExecutor(1, __import__("multiprocessing").get_context("fork"))
            pool.submit(int).result()
            os.close(theirs)
            if os.fork():
                os.kill(os.getpid(), signal.SIGKILL)
            print(__import__("select").select([ours], [], [], 30)[0] == [ours], flush=True)
            os._exit(0)
    """
    assert run_program(code) == "True"
