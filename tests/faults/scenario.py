"""One program that uses every component, and checks every byte.

Each step goes through `insist`, which may run it again after an error. So a step must have lost
nothing by failing, and what it uses must still work.
"""

import asyncio
import importlib
import os
import pickle
from concurrent.futures import Future
from queue import Empty

import numpy as np
from helpers import KIB, LIMIT, MIB, pattern, same

import peerlane as pl

# Those that are loaded on first use: an import that fails is Python's affair.
for module in ("tempfile", "numpy.ma", "peerlane._public", "peerlane._channels.watcher"):
    importlib.import_module(module)

SMALL, LARGE = pattern((64, KIB), seed=1), pattern((2 * KIB, KIB), seed=2)


def at_once(step):
    return step()


def use_everything(devices=("cpu:0", "cpu:1"), insist=at_once, begin=lambda: None):
    """`begin` is called once all that is not Peerlane's has been set up."""
    with asyncio.Runner() as runner:
        begin()
        with insist(lambda: pl.Fabric(devices)) as fabric:
            scenario = Scenario(fabric, insist, runner)
            for part in PARTS:
                part(scenario)


class Scenario:
    def __init__(self, fabric, insist, runner):
        self.fabric, self.insist, self.runner = fabric, insist, runner
        self.a, self.b = fabric.devices

    def filled(self, array, device):
        return self.insist(lambda: self.fabric.buffers.create(array, device).wait(LIMIT))

    def empty(self, like, device):
        return self.insist(lambda: self.fabric.buffers.create_empty(device, like.shape, like.dtype))

    def copy(self, schedule, *arguments, **options):
        self.insist(lambda: schedule(*arguments, **options).result(LIMIT))

    def check(self, array, expected):
        assert same(self.insist(lambda: np.asarray(array)), expected)

    def pools_and_transfers(self):
        pool, schedule = self.fabric.pool(self.a), self.fabric.scheduler.schedule
        source = self.filled(LARGE, self.a)
        for strategy in ("auto", "host_staged", pl.TransferStrategy(verify=True)):
            target = self.empty(LARGE, self.b)
            self.copy(schedule, source, target, strategy=strategy)
            self.check(target, LARGE)
        for allocate in (
            lambda: pool.allocate(SMALL.size, pooled=False),
            lambda: pool.allocate_streaming(SMALL.size, 16 * KIB),
            lambda: pool.allocate_memory_mapped(SMALL.size),
        ):
            target = self.insist(allocate)
            self.copy(schedule, SMALL, target)
            self.check(target, SMALL.ravel())
        self.insist(pool.cleanup)

    def blocks_and_broadcasts(self):
        scheduler, sent = self.fabric.scheduler, SMALL.reshape(KIB, -1)
        source, targets = self.filled(sent, self.a), [self.empty(sent, self.b) for _ in range(2)]
        self.copy(scheduler.broadcast, source, targets)
        order = np.random.default_rng(0).permutation(KIB)
        self.copy(scheduler.schedule_blocks, source, targets[0], order, range(KIB))
        self.check(targets[0], sent[order])
        self.check(targets[1], sent)

    def block_lists_that_meet(self):
        """Only then does the hazard tracker list their blocks."""

        def write_twice():
            gate, move = Future(), self.fabric.scheduler.schedule_blocks
            try:
                move(source, target, range(KIB), order, after=gate)
                second = move(source, target, order, order)
            finally:
                gate.set_result(None)
            second.result(LIMIT)

        sent, order = SMALL.reshape(KIB, -1), np.random.default_rng(0).permutation(KIB)
        source, target = self.filled(sent, self.a), self.empty(sent, self.b)
        self.insist(write_twice)
        self.check(target, sent)

    def shared_buffers(self):
        buffer = self.filled(SMALL, self.a)
        handle = self.insist(lambda: self.fabric.share(buffer))
        self.check(self.insist(lambda: self.fabric.open(handle)), SMALL)

    def queues(self):
        name = f"scenario-{os.getpid()}"
        with self.insist(lambda: self.fabric.queues.create_queue(self.a, self.b, name=name)) as own:
            sender = self.insist(lambda: pl.open_queue(name))
            receiver = self.insist(lambda: pickle.loads(pickle.dumps(own)))
            for message in (SMALL, LARGE, SMALL.tobytes(), b"short"):
                self.insist(lambda message=message: sender.put([message], timeout=LIMIT))
                (received,) = self.insist(lambda: receiver.get(timeout=LIMIT))
                self.check(received, message)
            assert own.empty()

    def broadcast_queues(self):
        ends = [self.a, self.b]
        with self.insist(lambda: self.fabric.queues.create_broadcast(self.a, ends)) as queue:
            readers = [self.insist(lambda n=n: queue.reader(n)) for n in range(2)]
            self.insist(lambda: queue.put(SMALL, timeout=LIMIT))
            for reader in readers:
                self.check(self.insist(lambda reader=reader: reader.get(timeout=LIMIT)), SMALL)

    def waiting_tasks(self):
        async def wait_in_vain():
            try:
                await queue.aget(timeout=0.001)
            except Empty:
                await queue.aput(b"late")

        with self.insist(lambda: self.fabric.queues.create_queue(self.a, self.b)) as queue:
            self.insist(lambda: self.runner.run(wait_in_vain()))
            assert self.insist(lambda: queue.get(timeout=LIMIT)) == b"late"

    def streams(self):
        def send_and_receive():
            queue.clear()  # of a stream that has broken off
            queue.put_stream({"small": SMALL, "large": LARGE}, bucket_bytes=16 * MIB, timeout=LIMIT)
            return dict(queue.get_stream(timeout=LIMIT))

        with self.insist(lambda: self.fabric.queues.create_queue(self.a, self.b)) as queue:
            received = self.insist(send_and_receive)
        self.check(received["small"], SMALL)
        self.check(received["large"], LARGE)

    def replicas(self):
        coherence, expected = self.fabric.coherence, SMALL.copy()
        source = self.filled(SMALL, self.a)
        replica = self.insist(lambda: coherence.replicate(source, self.b))
        expected[8:16] = SMALL[:8]
        self.copy(self.fabric.scheduler.schedule, SMALL[:8], replica[8:16])
        self.insist(lambda: coherence.synchronize(source, timeout=LIMIT))
        self.check(source, expected)
        self.check(replica, expected)

    def versions(self):
        coherence, name = self.fabric.coherence, f"scenario-{os.getpid()}"
        weights = {"there": self.filled(SMALL, self.a), "here": SMALL.copy()}
        for delta in (False, True):
            into = {"there": self.empty(SMALL, self.b), "here": np.empty_like(SMALL)}
            with (
                self.insist(lambda d=delta: coherence.publish(weights, name, delta=d)) as publisher,
                self.insist(lambda into=into: coherence.subscribe(name, into)) as subscriber,
            ):
                for _ in range(2):
                    weights["here"][3] += 1
                    version = self.insist(publisher.update)
                    assert self.insist(lambda: subscriber.pull(LIMIT)) == version
                    self.check(into["there"], SMALL)
                    self.check(into["here"], weights["here"])


PARTS = [
    Scenario.pools_and_transfers,
    Scenario.blocks_and_broadcasts,
    Scenario.block_lists_that_meet,
    Scenario.shared_buffers,
    Scenario.queues,
    Scenario.broadcast_queues,
    Scenario.waiting_tasks,
    Scenario.streams,
    Scenario.replicas,
    Scenario.versions,
]
