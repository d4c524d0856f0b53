"""One process of the soak. It does everything, in random order, and checks every byte."""

import asyncio
import contextlib
import faulthandler
import logging
import os
import random
import signal
import sys
import traceback
from collections import deque
from queue import Empty, Full

import numpy as np
from helpers import LIMIT, MIB, pattern
from queues.soak import shared

import peerlane as pl

SEATS = 4
ROWS = 64
BRIEFLY = 0.02
NOISE = pattern(9 * MIB)
SIZES = 8, 3000, 70_000, 300_000, MIB, 5 * MIB
STRATEGIES = "auto", "host_staged", "streaming", "memory_mapped", pl.TransferStrategy(verify=True)
PRIORITIES = "background", "normal", "critical"
# What a peer that is stopped, interrupted or killed may cost a call.
SETBACKS = Empty, Full, TimeoutError, pl.PeerLostError, pl.StaleHandleError
COUNTS = "steps", "messages", "streams", "versions", "cancellations", "interrupts", "forks"


class Books:
    """Shared by all, so they outlive their writers."""

    def __init__(self):
        self.counts = shared(SEATS, [(name, np.int64) for name in COUNTS])
        self.sent = shared((SEATS, SEATS), np.int64)  # puts that have returned, by inbox and sender
        self.taken = shared(SEATS, np.int64)  # gets that have, or may have, taken a message
        self.ending, self.failed = shared((2, 1), bool)


def noise(number):
    """Any number names some bytes."""
    return NOISE[number % (4 * MIB) :][: SIZES[number % len(SIZES)]]


def check(array, expected):
    assert np.array_equal(np.asarray(array), expected), "wrong bytes"


def weights_of(version):
    """Each version changes one row."""
    last_changes = version - (version - np.arange(ROWS)) % ROWS
    return last_changes[:, None] + np.arange(2048)


@contextlib.contextmanager
def as_a_process(books):
    """Ends this process, which a fork has made, as a program would."""
    try:
        yield
    except BaseException:
        traceback.print_exc()
        books.failed[0] = True
    os._exit(0)


class Worker:
    def __init__(self, seat, seed, inboxes, books):
        self.seat, self.inboxes, self.books = seat, inboxes, books
        self.random, self.interruptible = random.Random(seed), False
        self.names = [f"soak {os.getppid()} {each}" for each in range(SEATS)]
        self.fabric, self.loop = pl.Fabric(["cpu:0", "cpu:1"]), asyncio.new_event_loop()
        self.schedule, self.coherence = self.fabric.scheduler.schedule, self.fabric.coherence
        self.life, self.number, self.latest = seed, 0, {}
        self.lent, self.kept, self.child = deque(maxlen=4), deque(maxlen=4), None

        self.model = NOISE[: 2 * MIB].copy()
        source = self.fabric.buffers.create(self.model, "cpu:0")
        replicate = self.coherence.replicate
        self.copies = [source, replicate(source, "cpu:1"), replicate(source, "cpu:2", sync="eager")]

        self.version, self.weights, self.subscribers = 1, weights_of(1), {}
        self.publisher = self.coherence.publish(
            [self.weights], self.names[seat], delta=seat % 2 > 0
        )
        self.unsettled = set()  # the steps that Ctrl-C has cut short

    def count(self, name):
        self.books.counts[name][self.seat] += 1

    def run(self):
        logging.disable()
        faulthandler.enable(), faulthandler.register(signal.SIGUSR1)
        sys.unraisablehook = self.complain
        signal.signal(signal.SIGINT, self.interrupt)
        steps = [self.copy, self.move_blocks, self.replicate, self.publish, self.pull]
        steps += [self.send, self.receive, self.send_stream, self.receive_stream]
        while not self.books.ending[0]:
            self.take(self.random.choice(steps))
            if self.random.random() < 0.02:
                self.await_in_vain()
            if self.random.random() < 0.005:
                self.fork()
            self.count("steps")
        self.reap()
        self.fabric.close()
        # This handle may hold a message that a cancelled `aget` had begun to receive.
        self.books.taken[self.seat] += self.inboxes[self.seat].clear()
        for inbox in self.inboxes:
            inbox.close()

    def take(self, step):
        try:
            try:
                self.interruptible = True
                step()
            finally:
                self.interruptible = False
        except KeyboardInterrupt:
            self.unsettled.add(step)
            self.count("interrupts")
        except SETBACKS:
            pass

    def interrupt(self, *_):
        if self.interruptible:
            raise KeyboardInterrupt

    def complain(self, unraisable):
        """Python drops a Ctrl-C that comes within a destructor."""
        if unraisable.exc_type is not KeyboardInterrupt:
            traceback.print_exception(unraisable.exc_value)
            self.books.failed[0] = True

    def some_noise(self):
        return noise(self.random.getrandbits(40))

    def is_cancelled(self, transfer):
        if cancelled := self.random.random() < 0.2 and transfer.cancel():
            assert isinstance(transfer.exception(0), pl.TransferCancelledError)
            self.count("cancellations")
        return cancelled

    # Transfers and replicas

    def copy(self):
        """A block that a cancelled transfer still wrote would spoil a later step."""
        sent, choice = self.some_noise(), self.random.choice
        first, second = (self.fabric.pool(f"cpu:{n}").allocate(sent.size) for n in range(2))
        self.schedule(sent, first, priority=choice(PRIORITIES))
        onward = self.schedule(
            first, second, strategy=choice(STRATEGIES), priority=choice(PRIORITIES)
        )
        check(first if self.is_cancelled(onward) else second, sent)

    def move_blocks(self):
        sent, order = NOISE[:MIB].reshape(256, -1), self.random.sample(range(256), 256)
        source = self.fabric.buffers.create(sent, "cpu:0")
        targets = [self.fabric.buffers.create_empty("cpu:1", sent.shape) for _ in range(2)]
        self.fabric.scheduler.broadcast(source, targets)
        moving = self.fabric.scheduler.schedule_blocks(source, targets[0], order, range(256))
        if not self.is_cancelled(moving):
            check(targets[0], sent[order])
        check(targets[1], sent)

    def replicate(self):
        written, read = self.random.choices(self.copies, k=2)
        fresh = self.some_noise()[: self.model.size // 2]
        start = self.random.randrange(self.model.size - fresh.size)
        if self.replicate in self.unsettled:
            fresh, start = self.model.copy(), 0
        self.model[start : start + fresh.size] = fresh
        if self.random.random() < 0.5:
            with self.coherence.write(written, start, fresh.size, timeout=LIMIT) as part:
                part.numpy()[:] = fresh
        else:
            while self.is_cancelled(self.schedule(fresh, written, target_offset=start)):
                pass
        with self.coherence.read(read, timeout=LIMIT) as whole:
            check(whole, self.model)
        self.unsettled.discard(self.replicate)

    # Versions

    def publish(self):
        self.version += 1
        self.weights[:] = weights_of(self.version)
        is_hinted = self.publish not in self.unsettled and self.random.random() < 0.7
        changed = {0: [self.version % ROWS]} if is_hinted else None
        self.publisher.update(changed, version=self.version)
        self.unsettled.discard(self.publish)

    def pull(self):
        seat = self.random.randrange(SEATS)
        if seat not in self.subscribers:
            into = [np.empty_like(self.weights)] if self.random.random() < 0.7 else None
            self.subscribers[seat] = self.coherence.subscribe(self.names[seat], into)
        subscriber = self.subscribers[seat]
        try:
            version = subscriber.pull(0)
        except (pl.PeerLostError, pl.ShutDown):
            self.subscribers.pop(seat).close()
            return
        check(subscriber.arrays[0], weights_of(version))
        self.count("versions")

    # Queues

    def send(self):
        self.number += 1
        seat, name = self.random.randrange(SEATS), self.random.getrandbits(40)
        body, way = noise(name), self.random.randrange(3)
        if way == 0:
            body = body[:MIB].tobytes()
        elif way == 1:
            self.lent.append(buffer := self.fabric.buffers.create(body, "cpu:0"))
            body = self.fabric.share(buffer)
        self.inboxes[seat].put((self.seat, self.life, self.number, name, body), timeout=0)
        self.books.sent[seat, self.seat] += 1

    def receive(self):
        for _ in range(3):
            self.books.taken[self.seat] += 1  # first, in case this is the end of the process
            try:
                message = self.inboxes[self.seat].get(timeout=0)
            except SETBACKS:
                self.books.taken[self.seat] -= 1
                raise
            self.open(*message)

    def open(self, seat, life, number, name, body):
        assert (life, number) > self.latest.get(seat, ()), "a duplicate, or out of order"
        self.latest[seat], expected = (life, number), noise(name)
        if isinstance(body, bytes):
            body, expected = np.frombuffer(body, np.uint8), expected[:MIB]
        elif isinstance(body, pl.BufferHandle):
            body = self.fabric.open(body)
        check(body, expected)
        self.kept.append((body, expected))
        check(*self.kept[0])  # nothing may have reused its memory
        self.count("messages")

    def send_stream(self):
        names = [self.random.getrandbits(40) for _ in range(3)]
        arrays = (((name, names), noise(name)) for name in names)
        with contextlib.suppress(pl.TransferError):  # its receiver was interrupted
            self.random.choice(self.inboxes).put_stream(
                arrays, bucket_bytes=8 * MIB, timeout=BRIEFLY
            )

    def receive_stream(self):
        arrived, names = [], None
        with contextlib.suppress(pl.TransferError):  # its sender was
            for (name, names), array in self.inboxes[self.seat].get_stream(timeout=BRIEFLY):  # noqa: B007
                check(array, noise(name))
                arrived.append(name)
            assert arrived == names, "a stream has ended early"
            self.count("streams")

    def await_in_vain(self):
        """Out of Ctrl-C's reach, which asyncio itself does not survive."""

        async def give_up():
            with contextlib.suppress(pl.PeerLostError, TimeoutError):
                async with asyncio.timeout(self.random.uniform(0, 0.002)):
                    while True:
                        message = await self.inboxes[self.seat].aget()
                        self.books.taken[self.seat] += 1
                        self.open(*message)

        with contextlib.suppress(*SETBACKS):
            self.loop.run_until_complete(give_up())
        self.count("cancellations")

    # Forks

    def fork(self):
        """In mid-transfer. The child works on, while this process drops what the child sees."""
        self.reap()
        sent = self.some_noise()
        buffer = self.fabric.pool("cpu:1").allocate(sent.size)
        self.schedule(sent, buffer, strategy="host_staged")
        if pid := os.fork():
            self.child = pid
            self.count("forks")
            return
        with as_a_process(self.books):
            self.books.counts = np.zeros_like(self.books.counts)
            for _ in range(3):
                self.copy(), self.move_blocks()
                for inherited in [(buffer, sent), *self.kept]:
                    check(*inherited)

    def reap(self):
        child, self.child = self.child, None
        assert not child or os.waitpid(child, 0)[1] == 0, "a forked child has crashed"
