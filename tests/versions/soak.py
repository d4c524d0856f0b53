"""Three ranks publish as fast as they can, and three workers check every pull: `make soak`.

All of them are stopped, interrupted and killed at random, but for the first worker, which is never
killed and must hold no more at the end. Run it from `tests/`, as `python -m versions.soak`.
"""

import argparse
import contextlib
import faulthandler
import inspect
import itertools
import os
import random
import signal
import time

import numpy as np
from faults.footprint import Footprint
from faults.worker import as_a_process
from helpers import LIMIT
from queues.soak import shared

import peerlane as pl

RANKS = WORKERS = 3
ROWS, COLUMNS = 48, 3 * 1024


def model(run, version):
    """Each version changes one row of "rows", and all of "cast". No two runs share a value."""
    last_changes = version - (version - np.arange(ROWS)) % ROWS
    return {
        "rows": (run << 40) + (last_changes[:, None] << 12) + np.arange(COLUMNS),
        "cast": np.full((ROWS, COLUMNS), (run * 101 + version) % 2048, np.float32),
    }


def cut(array, axis, nth):
    """Returns a third of an array, as a shard."""
    part = np.split(array, 3, axis)[nth]
    return pl.Shard(part, np.roll((nth * part.shape[axis], 0), axis).tolist(), array.shape)


def interrupt_within(*calls):
    """Has SIGINT raise only inside these, so that the caller knows what has been interrupted."""

    def handle(_, frame):
        frame = frame or inspect.currentframe()  # a signal that was put off comes without one
        while frame := frame.f_back:
            if any(frame.f_code is call.__code__ for call in calls):
                raise KeyboardInterrupt

    signal.signal(signal.SIGINT, handle)


class Soak:
    def __init__(self, seed):
        self.random, self.name = random.Random(seed), f"soak {os.getpid()}"
        self.failed, self.pulled = shared(1, bool), shared((WORKERS, 2), np.int64)  # run, version
        self.pulls = shared(WORKERS, np.int64)
        self.run, self.ranks, self.workers = 0, [], []

    def fork(self, work, number):
        seed = self.random.random()
        if not (pid := os.fork()):
            faulthandler.register(signal.SIGUSR1)
            expected = pl.PeerLostError if work == self.train else ()
            with as_a_process(self), contextlib.suppress(expected):
                work(number, random.Random(seed))
        return pid

    def train(self, rank, chance):
        interrupt_within(pl.Publisher.update)
        first = 1 + self.run % 3 * 50
        version = first

        def shards():
            whole = model(self.run, version)
            return {"rows": cut(whole["rows"], 1, rank), "cast": cut(whole["cast"], 0, rank)}

        options = {"rank": rank, "ranks": RANKS, "run": self.run, "delta": self.run % 2 == 0}
        meta = self.run, first
        publisher = pl.publish(shards, self.name, dtype="f2", version=first, meta=meta, **options)
        for version in itertools.count(first + 1):
            changed = chance.choice([None, *[{"rows": [version % ROWS], "cast": slice(None)}] * 3])
            with contextlib.suppress(KeyboardInterrupt):
                assert publisher.update(changed, meta=(self.run, version)) == version

    def follow(self, number, chance):
        interrupt_within(pl.Subscriber.pull, pl.Subscriber.fetch)
        arrays = {key: np.zeros_like(array) for key, array in model(0, 0).items()}
        into = {key: cut(array, number, 1) for key, array in arrays.items()} if number < 2 else None
        subscriber = pl.subscribe(self.name, into, cast=True, wait=None, reconnect=True)
        while True:
            with contextlib.suppress(KeyboardInterrupt):
                subscriber.pull(version=subscriber.fetch() if chance.random() < 0.3 else None)
            if not subscriber.version:
                continue
            run, version = subscriber.meta
            assert version == subscriber.version
            for key, whole in model(run, version).items():
                got = into[key].array if into else subscriber.arrays[key]
                expected = cut(whole, number, 1).array if into else whole
                assert np.array_equal(got, expected), f"{key!r} is mixed in {run, version}"
            self.pulled[number] = run, version
            self.pulls[number] += 1

    def until(self, is_done, failure):
        """Without a `failure` to report, it raises `TimeoutError` after a second."""
        deadline = time.monotonic() + (LIMIT if failure else 1)
        while not is_done():
            assert not self.failed[0], "a process has failed"
            if time.monotonic() > deadline:
                if not failure:
                    raise TimeoutError
                for pid in self.ranks + self.workers:
                    os.kill(pid, signal.SIGUSR1), time.sleep(0.2)  # it prints its stacks
                raise AssertionError(failure)
            time.sleep(1e-3)

    def until_pulled(self, workers, failure):
        """Waits until these workers have a version of this run that none had before."""
        newest = max([self.run, 0], *self.pulled.tolist())
        self.until(lambda: min(self.pulled[list(workers)].tolist()) > newest, failure)

    def start_run(self):
        self.run += 1
        self.ranks = [
            self.fork(self.train, rank) for rank in self.random.sample(range(RANKS), RANKS)
        ]

    def kill_rank(self):
        has_begun = self.run in self.pulled[:, 0]
        end(self.ranks.pop(self.random.randrange(RANKS)))
        while self.ranks:
            if has_begun and self.random.random() < 0.2:
                self.until(
                    lambda: os.waitpid(self.ranks[-1], os.WNOHANG)[0], "a death is unnoticed"
                )
            else:
                end(self.ranks[-1])
            self.ranks.pop()
        self.start_run()

    def kill_worker(self):
        end(self.workers[number := self.random.randrange(1, WORKERS)])
        self.workers[number] = self.fork(self.follow, number)

    def stop_rank(self):
        with stopped(self.random.choice(self.ranks)):
            time.sleep(self.random.uniform(0, 0.05))

    def stop_worker(self):
        """One stop in a hundred finds it with a table's lock, and then others may have to wait."""
        number = self.random.randrange(WORKERS)
        for failure in (None, None, None, "a stopped worker holds others up"):
            with stopped(self.workers[number]), contextlib.suppress(TimeoutError):
                for _ in range(3):
                    self.until_pulled(set(range(WORKERS)) - {number}, failure)
                return
            self.until_pulled(range(WORKERS), "a worker starves")

    def interrupt(self):
        os.kill(self.random.choice(self.ranks + self.workers), signal.SIGINT)

    def main(self, count):
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        self.start_run()
        self.workers = [self.fork(self.follow, number) for number in range(WORKERS)]
        footprints = []
        for _ in range(count):
            if self.random.random() < 0.5 or not footprints:  # or else mishaps overlap
                self.until_pulled(range(WORKERS), "a worker starves")
                footprints.append(Footprint.of(self.workers[0]))
            for _ in range(self.random.randrange(4)):
                self.interrupt()
                time.sleep(self.random.uniform(0, 0.01))
            self.random.choice(
                [self.kill_rank, self.kill_worker, self.stop_rank, self.stop_worker]
            )()
        self.until_pulled(range(WORKERS), "a worker starves")
        early, late = (np.median(half, axis=0) for half in np.array_split(footprints, 2))
        print(f"{count} kills and stops, {self.run} runs, {self.pulls.sum()} whole pulls")
        print(f"threads, descriptors and mappings: {early} -> {late}")
        assert (late <= early + 16).all(), "the first worker holds more and more"


def end(pid):
    os.kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)


@contextlib.contextmanager
def stopped(pid):
    os.kill(pid, signal.SIGSTOP)
    os.waitid(os.P_PID, pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
    yield
    os.kill(pid, signal.SIGCONT)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mishaps", type=int, default=1000, help="kills and stops")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    soak = Soak(arguments.seed)
    try:
        soak.main(arguments.mishaps)
    finally:
        for pid in soak.ranks + soak.workers:
            end(pid)
