"""Kills a pool's workers at random. Every other task must run exactly once: `make soak`.

Run it from `tests/`, as `python -m queues.executor_soak`.
"""

import collections
import contextlib
import multiprocessing
import os
import random
import signal
import time

import numpy as np
from helpers import LIMIT
from queues.soak import shared

import peerlane as pl

RUNS = shared(1 << 24, np.uint8)


def task(number, array):
    RUNS[number] += 1
    time.sleep(number % 3 * 1e-3)  # so that many kills fall in a task
    return array + 1


def run(kills):
    chance, in_flight, submitted, lost, killed = random.Random(0), collections.deque(), 0, 0, set()
    with pl.ProcessPoolExecutor(3, multiprocessing.get_context("fork")) as pool:
        next_kill = time.monotonic() + 0.1
        while len(killed) < kills or in_flight:
            while len(killed) < kills and len(in_flight) < 20:
                array = np.full(chance.choice([1, 1, 3000, 100_000]), submitted)
                in_flight.append((submitted, pool.submit(task, submitted, array)))
                submitted += 1
            number, future = in_flight.popleft()
            try:
                assert (future.result(LIMIT) == number + 1).all()
                assert RUNS[number] == 1
            except pl.PeerLostError:
                lost += 1
                assert RUNS[number] <= 1
            if time.monotonic() > next_kill and len(killed) < kills:
                next_kill = time.monotonic() + chance.uniform(0, 0.2)
                with contextlib.suppress(IndexError, ProcessLookupError):
                    pid = chance.choice(multiprocessing.active_children()).pid
                    os.kill(pid, signal.SIGKILL)
                    killed.add(pid)
    assert lost <= kills < submitted
    return f"{kills} workers killed, {lost} of {submitted} tasks lost, and the others ran once"


if __name__ == "__main__":
    print(run(kills=1000))
