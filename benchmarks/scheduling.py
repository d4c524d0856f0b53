"""The scheduler under load, against itself at rest."""

import functools
import os
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future

import numpy as np

import peerlane as pl
from benchmarks.timing import GIB, MIB, ROUNDS, Row, duration, in_turns


def urgent(fabric: pl.Fabric) -> Iterator[Row]:
    schedule, create = fabric.scheduler.schedule, fabric.buffers.create_empty
    source, target = create("cpu:0", 8 * MIB), create("cpu:1", 8 * MIB)
    bulk, sinks = create("cpu:0", GIB), [create("cpu:1", GIB) for _ in range(4)]

    def critical() -> float:
        time.sleep(0.01)  # background copies get under way; idle workers go to sleep
        start = time.perf_counter()
        schedule(source, target, priority="critical").result()
        return time.perf_counter() - start

    idle, loaded = [], []
    for _ in range(ROUNDS):
        idle += [critical() for _ in range(5)]
        background = [schedule(bulk, sink, priority="background") for sink in sinks]
        loaded += [critical() for _ in range(5)]
        assert not background[-1].done()
        for transfer in background:
            transfer.result()
    ours, alone = statistics.median(loaded), statistics.median(idle)
    work = "8 MiB critical copy behind 4 GiB of background copies"
    yield Row(work, duration(ours), "the same when idle", duration(alone), ours / alone, at_most=2)


def _scaling(work: str, seconds: Callable[[int], float]) -> Row:
    timers = {count: functools.partial(seconds, count) for count in (100_000, 10_000)}
    many, few = (spent / count for count, spent in in_turns(timers, warm_ups=1).items())
    return Row(work, duration(many), "each of 10,000", duration(few), many / few, at_most=1.5)


def time_pending(fabric: pl.Fabric, count: int) -> float:
    """Each transfer is scheduled while all before it are pending; then all of them run."""
    size, schedule = 256, fabric.scheduler.schedule
    source, target = (fabric.buffers.create_empty(id, count * size) for id in ("cpu:0", "cpu:1"))
    places = (np.random.default_rng(0).permutation(count) * size).tolist()
    gate: Future[None] = Future()
    start = time.perf_counter()
    transfers = [schedule(source, target, i, i, size, after=gate) for i in places]
    assert fabric.scheduler.pending_count == count
    gate.set_result(None)
    for transfer in transfers:
        transfer.result()
    return time.perf_counter() - start


def time_live_buffers(fabric: pl.Fabric, count: int, shuffled: bool = True) -> float:
    """Buffers of mixed sizes are allocated, and then closed."""
    allocate, rng = fabric.pool("cpu:0").allocate, np.random.default_rng(0)
    sizes = rng.integers(1, 4096, count).tolist()
    order = rng.permutation(count).tolist() if shuffled else range(count)
    start = time.perf_counter()
    buffers = list(map(allocate, sizes))
    for index in order:
        buffers[index].close()
    allocate(1)  # the pool merges freed blocks on its next allocation
    return time.perf_counter() - start


def pending(fabric: pl.Fabric) -> Iterator[Row]:
    yield _scaling("each of 100,000 pending transfers", functools.partial(time_pending, fabric))


def live_buffers(fabric: pl.Fabric) -> Iterator[Row]:
    for shuffled, order in ((False, "in order"), (True, "in random order")):
        work = f"each of 100,000 live buffers, closed {order}"
        yield _scaling(work, functools.partial(time_live_buffers, fabric, shuffled=shuffled))


def tracing(fabric: pl.Fabric) -> Iterator[Row]:
    source, target = (fabric.buffers.create_empty(device, MIB) for device in fabric.devices)

    def seconds_each() -> float:
        start = time.perf_counter()
        for _ in range(1000):
            fabric.scheduler.schedule(source, target).result()
        return (time.perf_counter() - start) / 1000

    def traced() -> float:
        with fabric.trace(os.devnull):
            return seconds_each()

    samples = [(traced(), seconds_each()) for _ in range(2 * ROUNDS)]
    on, off = map(statistics.median, zip(*samples, strict=True))
    work = "a 1 MiB transfer while tracing"
    yield Row(work, duration(on), "without", duration(off), on / off, at_most=1.1)
