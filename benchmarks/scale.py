"""Each kind of work at its usual size and at ten times that: the cost of one item should stay."""

import functools
import multiprocessing
import time
from collections.abc import Callable, Iterator

import numpy as np

import peerlane as pl
from benchmarks import scheduling
from benchmarks.timing import KIB, MIB, Row, duration, in_turns

PATIENCE = 120


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def megabytes(fabric: pl.Fabric, count: int) -> float:
    source, target = (fabric.buffers.create_empty(id, count * MIB) for id in fabric.devices)
    return seconds(lambda: fabric.scheduler.schedule(source, target).result())


def blocks(fabric: pl.Fabric, count: int) -> float:
    ends = [fabric.buffers.create_empty(id, (count, 16 * KIB)) for id in fabric.devices]
    places = [np.random.default_rng(seed).permutation(count) for seed in (0, 1)]
    return seconds(lambda: fabric.scheduler.schedule_blocks(*ends, *places).result())


def shared_buffers(fabric: pl.Fabric, count: int) -> float:
    def share_and_drop() -> None:
        buffers = [fabric.buffers.create_empty("cpu:0", KIB) for _ in range(count)]
        opened = [fabric.open(fabric.share(buffer)) for buffer in buffers]
        del buffers, opened
        fabric.pool("cpu:0").cleanup()

    return seconds(share_and_drop)


def queues(fabric: pl.Fabric, count: int) -> float:
    def make_and_use() -> None:
        made = [fabric.queues.create_queue("cpu:0", "cpu:1") for _ in range(count)]
        for queue in made:
            queue.put(np.zeros(8))
        for queue in made:
            queue.get()
            queue.close()

    return seconds(make_and_use)


def waiting_messages(fabric: pl.Fabric, count: int) -> float:
    message = np.zeros(8)
    with fabric.queues.create_queue("cpu:0", "cpu:1", capacity=count) as queue:
        putting = seconds(lambda: [queue.put(message) for _ in range(count)])
        return putting + seconds(lambda: [queue.get() for _ in range(count)])


def _send(start: pl.P2PMessageQueue, queue: pl.P2PMessageQueue, count: int) -> None:
    queue.put(None)
    start.get(timeout=PATIENCE)
    for _ in range(count):
        queue.put(bytes(64))


def senders(fabric: pl.Fabric, count: int, each: int = 10_000) -> float:
    start, queue = fabric.queues.create_bidirectional("cpu:0", "cpu:1")
    make = functools.partial(multiprocessing.get_context("fork").Process, target=_send)
    processes = [make(args=(start, queue, each)) for _ in range(count)]
    for process in processes:
        process.start()
        queue.get(timeout=PATIENCE)

    def receive() -> None:
        start.put_many([None] * count)
        for _ in range(count * each):
            queue.get(timeout=PATIENCE)

    elapsed = seconds(receive)
    for process in processes:
        process.join(PATIENCE)
    return elapsed


def _tensors(count: int) -> dict[str, np.ndarray]:
    return {f"layer.{number}": np.ones(256, np.float32) for number in range(count)}


def published(fabric: pl.Fabric, count: int) -> float:
    arrays, model = _tensors(count), _tensors(count)

    def publish_and_update() -> None:
        with fabric.coherence.publish(arrays) as publisher:
            subscriber = fabric.coherence.subscribe(publisher.handle, model)
            subscriber.pull(), publisher.update(), subscriber.pull()

    return seconds(publish_and_update)


def streamed(fabric: pl.Fabric, count: int) -> float:
    arrays = _tensors(count)
    with fabric.queues.create_queue("cpu:0", "cpu:1") as queue:
        sending = seconds(lambda: queue.put_stream(arrays, 1024 * MIB))
        return sending + seconds(lambda: list(queue.get_stream()))


def replicas(fabric: pl.Fabric, count: int) -> float:
    def replicate_and_read() -> None:
        sources = [fabric.buffers.create_empty("cpu:0", KIB) for _ in range(count)]
        copies = [fabric.coherence.replicate(source, "cpu:1") for source in sources]
        for copy in copies:
            fabric.coherence.record_access(copy, "read")
        for buffer in (*copies, *sources):
            buffer.close()

    return seconds(replicate_and_read)


def stale_ranges(fabric: pl.Fabric, count: int) -> float:
    coherence, source = fabric.coherence, fabric.buffers.create_empty("cpu:0", 2 * count, "int64")
    coherence.synchronize(replica := coherence.replicate(source, "cpu:1"))

    def write_and_fetch() -> None:
        for index in range(count):
            coherence.record_access(source, "write", 2 * index, 1)
        coherence.record_access(replica, "read")

    return seconds(write_and_fetch)


WORKS = {
    "MiB of a copy": (megabytes, 256),
    "blocks of 16 KiB": (blocks, 4096),
    "pending transfers": (scheduling.time_pending, 100_000),
    "live buffers": (scheduling.time_live_buffers, 100_000),
    "shared buffers": (shared_buffers, 1000),
    "queues": (queues, 240),
    "arrays that wait in a queue": (waiting_messages, 10_000),
    "processes that send 10,000 messages": (senders, 8),
    "tensors, published and pulled twice": (published, 20_000),
    "tensors in a stream": (streamed, 20_000),
    "replicas": (replicas, 1000),
    "stale ranges, recorded and fetched": (stale_ranges, 10_000),
}


def tenfold(fabric: pl.Fabric) -> Iterator[Row]:
    for items, (work, usual) in WORKS.items():
        timers = {count: functools.partial(work, fabric, count) for count in (10 * usual, usual)}
        many, few = (spent / count for count, spent in in_turns(timers, 1, warm_ups=1).items())
        most = 1.5 if work is senders else 2
        name = f"each of {10 * usual:,} {items}"
        yield Row(
            name, duration(many), f"each of {usual:,}", duration(few), many / few, at_most=most
        )
        for device in fabric.devices:
            fabric.pool(device).cleanup()
