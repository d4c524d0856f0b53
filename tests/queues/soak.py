"""Kills senders and receivers at random, and checks every message: `make soak`.

Each process keeps its books in shared memory, where they outlive it. A message may be missing only
if a receiver was killed between taking it and writing it down.
"""

import argparse
import contextlib
import mmap
import os
import random
import signal
import sys
import time
from pathlib import Path

import numpy as np

import peerlane as pl

SENDERS, RECEIVERS, BATCH = 3, 3, 4
MOST_MESSAGES = 1 << 20  # from one sender's life
PATIENCE = 30
MAP_NORESERVE = 0x4000
SIZES = (3, 9, 500, 1100, 5000, 40_000)  # in words


def shared(shape, dtype):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer(mmap.mmap(-1, size, mmap.MAP_SHARED | MAP_NORESERVE), dtype).reshape(shape)


def words(life, number):
    body = np.full(SIZES[(life + number // 3) % len(SIZES)], life * MOST_MESSAGES + number)
    body[-1] = ~body[0]
    return body


def identify(message):
    """Its sender's life and its number; it has to be whole."""
    if isinstance(message, bytes):
        parts = [np.frombuffer(message, np.int64)]
    else:
        parts = list(map(np.asarray, message if isinstance(message, list | tuple) else [message]))
    identity = divmod(int(parts[0][0]), MOST_MESSAGES)
    assert all(np.array_equal(part, words(*identity)) for part in parts), "a torn message"
    return identity


class Soak:
    def __init__(self, kills, broadcast):
        factory, lives = pl.P2PMessageQueueFactory(), kills + SENDERS + RECEIVERS
        if broadcast:
            self.queue = factory.create_broadcast("cpu:0", ["cpu:1"] * RECEIVERS, capacity=32)
        else:
            self.queue = factory.create_queue("cpu:0", "cpu:1", capacity=32)
        self.factory, self.broadcast = factory, broadcast
        self.confirmed = shared(lives, np.int64)  # how many of each life's puts have returned
        self.arrivals = shared((RECEIVERS, lives, MOST_MESSAGES), np.uint8)
        self.progress = shared(SENDERS + RECEIVERS, np.int64)
        self.pids, self.lives = {}, iter(range(lives))

    def send(self, seat, life):
        for number in range(MOST_MESSAGES):
            while not self.send_one(words(life, number), number % 4):
                pass
            self.confirmed[life] = number + 1
            self.progress[seat] += 1

    def send_one(self, body, way):
        with contextlib.suppress(pl.PeerLostError):
            if way == 3:
                with self.queue.loan(body.shape, body.dtype, timeout=PATIENCE) as buffer:
                    buffer.numpy()[:] = body
            else:
                message = (body.tobytes(), body, [body, body.copy()])[way]
                self.queue.put(message, timeout=PATIENCE)
            return True
        return False

    def receive(self, seat, life):
        queue = self.queue.reader(seat - SENDERS) if self.broadcast else self.queue
        kept, latest = [], {}
        while True:
            with contextlib.suppress(pl.PeerLostError):
                for message in queue.get_many(1 + life % BATCH, PATIENCE):
                    sender, number = identify(message)
                    assert number > latest.get(sender, -1), "out of order"
                    latest[sender] = number
                    self.arrivals[seat - SENDERS, sender, number] += 1
                    self.progress[seat] += 1
                    kept.append(message)
                    if len(kept) > 8:
                        identify(kept.pop(0))  # nothing may have reused its memory

    def start(self, seat):
        life = next(self.lives)
        if pid := os.fork():
            self.pids[seat] = pid
            return
        try:
            with contextlib.suppress(pl.ShutDown):
                (self.send if seat < SENDERS else self.receive)(seat, life)
            os._exit(0)
        except BaseException:
            sys.excepthook(*sys.exc_info())
            os._exit(1)

    def await_progress(self, seat):
        before, deadline = self.progress[seat], time.monotonic() + PATIENCE
        while self.progress[seat] == before:
            assert time.monotonic() < deadline, "a hang"
            time.sleep(0.0005)

    def memory(self):
        files = [fd for fd in Path("/proc/self/fd").iterdir() if "queue" in str(fd.resolve())]
        return sum(file.stat().st_blocks * 512 for file in files)

    def run(self, kills, rng):
        for seat in range(SENDERS + RECEIVERS):
            self.start(seat)
        peak = lost_receivers = 0
        for _ in range(kills):
            seat = rng.randrange(SENDERS + RECEIVERS)
            if rng.random() < 0.9:  # the others may be killed while they attach
                self.await_progress(seat)
            time.sleep(rng.uniform(0, 0.004))
            os.kill(self.pids[seat], signal.SIGKILL)
            assert os.waitpid(self.pids.pop(seat), 0)[1] == signal.SIGKILL, "a process has failed"
            lost_receivers += seat >= SENDERS
            peak = max(peak, self.memory())
            self.start(seat)
        self.queue.shutdown()
        while self.pids:
            assert os.waitpid(self.pids.popitem()[1], 0)[1] == 0, "a process has failed"
        self.queue.cleanup()
        return peak, self.check(lost_receivers)

    def check(self, lost_receivers):
        missing = 0
        for life, confirmed in enumerate(self.confirmed):
            each = self.arrivals[:, life, : confirmed + 1]
            counts = each if self.broadcast else each.sum(axis=0, keepdims=True)
            assert counts.max() <= 1, "a duplicate"
            missing += int((counts[:, :confirmed] == 0).sum())
        counts = self.queue.statistics()
        assert counts.received + counts.dropped == counts.sent * (
            RECEIVERS if self.broadcast else 1
        )
        assert missing <= lost_receivers * BATCH + counts.dropped, f"{missing} messages are lost"
        return missing


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shape", choices=["queue", "broadcast"], action="append")
    parser.add_argument("--ignore-memory", action="store_true", help="gVisor cannot measure it")
    arguments = parser.parse_args()
    for shape in arguments.shape or ["queue", "broadcast"]:
        soak = Soak(arguments.kills, shape == "broadcast")
        try:
            peak, missing = soak.run(arguments.kills, random.Random(arguments.seed))
        finally:
            for pid in soak.pids.values():
                os.kill(pid, signal.SIGKILL)
        if not arguments.ignore_memory:
            assert peak < 128 << 20, f"it has grown to {peak} bytes"
            assert soak.memory() < 2 << 20, f"{soak.memory()} bytes are left"
        print(
            f"{shape}: {arguments.kills} kills, {soak.confirmed.sum()} messages, "
            f"{missing} missed by dead receivers; "
            f"at most {peak >> 20} MiB, and {soak.memory() >> 10} KiB at the end"
        )
        soak.factory.close()


if __name__ == "__main__":
    main()
