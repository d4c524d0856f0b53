"""Replicas: the cost of keeping the books, and the gain from placement."""

import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterator

import numpy as np

import peerlane as pl
from benchmarks import machines
from benchmarks.timing import MIB, Row, duration, race

PACE = 0.002
_PROBES = 1000


def stale_ranges(fabric: pl.Fabric) -> Iterator[Row]:
    """Every other element of a replica is stale, and accesses fall at random among them."""
    coherence = fabric.coherence

    def accesses(ranges: int) -> dict[str, Callable[[], None]]:
        source = fabric.buffers.create_empty("cpu:0", 2 * ranges, "int64")
        replica = coherence.replicate(source, "cpu:1")
        coherence.synchronize(source)
        for index in range(ranges):
            coherence.record_access(source, "write", 2 * index, 1)
        places = itertools.cycle(
            (2 * np.random.default_rng(0).integers(ranges, size=_PROBES)).tolist()
        )
        return {
            "read": lambda: coherence.record_access(replica, "read", next(places) + 1, 1),
            "write": lambda: coherence.record_access(source, "write", next(places), 1),
        }

    many, few = accesses(100_000), accesses(100)
    moved = coherence.statistics().bytes_moved
    for kind in many:
        ours, base = race({"many": many[kind], "few": few[kind]}).values()
        work = f"`record_access`, a {kind} among 100,000 stale ranges"
        yield Row(work, duration(ours), "among 100", duration(base), ours / base, at_most=2)
    assert coherence.statistics().bytes_moved == moved


def placement(_: pl.Fabric) -> Iterator[Row]:
    """All GPUs use 16 tables by Zipf's law. One access in 20 writes a sixteenth of a table."""
    rng, tables, size = np.random.default_rng(0), 16, MIB // 2
    popularity = 1 / np.arange(1, tables + 1) ** 1.2

    def workload() -> list[tuple[int, int, bool]]:
        chosen = rng.choice(tables, 1200, p=popularity / popularity.sum())
        return [(table, rng.integers(8), rng.random() < 0.05) for table in chosen]

    with pl.Fabric.rehearse(pl.Topology.parse(machines.dgx1()), PACE) as fabric:
        coherence, schedule, devices = fabric.coherence, fabric.scheduler.schedule, fabric.devices
        model = rng.integers(256, size=(tables, size), dtype=np.uint8)
        homes = [fabric.buffers.create(row, devices[i % 8]) for i, row in enumerate(model)]
        sinks = [fabric.buffers.create_empty(device, size) for device in devices]
        patches = [fabric.buffers.create(model[i, : size // 16], d) for i, d in enumerate(devices)]
        for home in homes:
            coherence.track(home)

        def run(accesses: list[tuple[int, int, bool]]) -> None:
            for table, gpu, writes in accesses:
                copy = coherence.replica(homes[table], devices[gpu])
                if writes:
                    schedule(patches[gpu], copy, 0, gpu * patches[gpu].size)
                else:
                    schedule(copy, sinks[gpu])
            for device in devices:
                fabric.scheduler.wait_for_device(device)

        def seconds(prepare: Callable[[], object] = list) -> float:
            accesses, start = workload(), time.perf_counter()
            prepare()
            run(accesses)
            elapsed = time.perf_counter() - start
            for table, gpu, writes in accesses:
                if writes:
                    model[table].reshape(16, -1)[gpu] = patches[gpu].numpy()
            return elapsed

        # Each run has accesses of its own, and the first after the call pays for the call.
        before = seconds()
        first = seconds(coherence.optimize_placement)
        later = statistics.median(seconds() for _ in range(3))
        for home, expected in zip(homes, model, strict=True):
            coherence.synchronize(home)
            assert all(np.array_equal(coherence.replica(home, d), expected) for d in devices)
    row = functools.partial(Row, peer="before", theirs=f"{before:.2f} s", at_least=3)
    work = "rehearsed DGX-1, 1,200 skewed accesses after `optimize_placement`"
    yield row(f"{work}, with its copies", f"{first:.2f} s", ratio=before / first)
    yield row(f"{work}, later", f"{later:.2f} s", ratio=before / later)
