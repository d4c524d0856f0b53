"""Transfers, queues, replicas and versions together, under signals: `make soak`.

Four workers are stopped and interrupted at random, and cancel and fork by themselves. Two of them
are also killed. The other two live throughout, and what they hold must stay flat.
Run it from `tests/`, as `python -m faults.soak`.
"""

import argparse
import itertools
import os
import random
import re
import signal
import sys
import time
from pathlib import Path

import numpy as np
from faults.footprint import Footprint, shared_bytes
from faults.worker import COUNTS, SEATS, Books, Worker, as_a_process
from helpers import LIMIT, MIB

import peerlane as pl

VETERANS, MORTALS = range(2), range(2, SEATS)
PATIENCE = 3 * LIMIT
WARM_SECONDS = 60  # a shorter run is still filling its caches, so its growth is only shown
# How far the median of the last quarter of the run may exceed that of the second.
SLACK = {"threads": 1, "descriptors": 4, "mappings": 16, "private MiB": 8, "shared MiB": 64}


def measure(pid):
    private = re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return *Footprint.of(pid), int(private[1]) / 1024, shared_bytes(pid) / MIB


class Soak:
    def __init__(self, seed):
        self.random, self.books, self.factory = random.Random(seed), Books(), pl.Fabric().queues
        create = self.factory.create_queue
        self.inboxes = [create("cpu:0", "cpu:1", capacity=8) for _ in range(SEATS)]
        self.pids, self.lives = {}, itertools.count(seed << 32)
        self.progress = {}  # each seat's steps, and when it was first seen to have made so many
        self.samples, self.kills, self.stops = [], 0, 0

    def start(self, seat):
        life = next(self.lives)
        if pid := os.fork():
            self.pids[seat] = pid
            return
        with as_a_process(self.books):
            Worker(seat, life, self.inboxes, self.books).run()

    def run(self, seconds, pause):
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # until a worker is ready for it
        for seat in range(SEATS):
            self.start(seat)
        end, mishaps = time.monotonic() + seconds, [self.interrupt, self.stop, self.kill]
        while time.monotonic() < end:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            time.sleep(self.random.uniform(0, pause))
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            self.check_health()
            self.samples.append([measure(self.pids[seat]) for seat in VETERANS])
            self.random.choices(mishaps, weights=[7, 2, 1])[0]()
        self.books.ending[0] = True
        while self.pids:
            time.sleep(0.05)
            self.check_health()

    def interrupt(self):
        os.kill(self.pids[self.random.randrange(SEATS)], signal.SIGINT)

    def stop(self):
        os.kill(pid := self.pids[self.random.randrange(SEATS)], signal.SIGSTOP)
        time.sleep(self.random.uniform(0, 0.3))
        os.kill(pid, signal.SIGCONT)
        self.stops += 1

    def kill(self):
        os.kill(self.pids[seat := self.random.choice(MORTALS)], signal.SIGKILL)
        assert os.waitpid(self.pids.pop(seat), 0)[1] == signal.SIGKILL, "a worker has ended"
        self.books.taken[seat] += 1  # it may have been within `aget`
        self.kills += 1
        self.start(seat)

    def check_health(self):
        for seat, pid in list(self.pids.items()):
            steps, now = self.books.counts["steps"][seat], time.monotonic()
            if self.progress.get(seat, [None])[0] != steps:
                self.progress[seat] = steps, now
            if now > self.progress[seat][1] + PATIENCE:
                os.kill(pid, signal.SIGUSR1), time.sleep(1)  # it prints its stacks
                raise AssertionError(f"worker {seat} hangs")
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                del self.pids[seat]
                assert self.books.ending[0], f"worker {seat} has ended, with status {status}"
                assert status == 0, f"worker {seat} has crashed, with status {status}"
        assert not self.books.failed[0], "a worker has failed"

    def check_messages(self):
        for inbox, sent, taken in zip(self.inboxes, self.books.sent, self.books.taken, strict=True):
            assert taken + inbox.clear() >= sent.sum(), "a message is lost"

    def check_flatness(self):
        quarters = np.array_split(np.array(self.samples), 4)
        early, late = (np.median(quarters[each], axis=0).T for each in (1, 3))
        grown = []
        for (name, slack), before, after in zip(SLACK.items(), early, late, strict=True):
            changes = ", ".join(map("{:.0f} -> {:.0f}".format, before, after))
            print(f"{name:12} {changes}")
            grown += [name] * any(after > before + slack)
        return grown


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--pause", type=float, default=0.3, help="at most, between two signals")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    soak = Soak(arguments.seed)
    try:
        soak.run(arguments.seconds, arguments.pause)
    finally:
        for pid in soak.pids.values():
            os.kill(pid, signal.SIGKILL)
    soak.check_messages()
    counts = (f"{soak.books.counts[name].sum()} {name}" for name in COUNTS)
    print(*counts, f"{soak.stops} stops", f"{soak.kills} kills", sep=", ")
    if (grown := soak.check_flatness()) and arguments.seconds >= WARM_SECONDS:
        sys.exit(f"these have grown: {', '.join(grown)}")


if __name__ == "__main__":
    main()
