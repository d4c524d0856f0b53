"""What Peerlane costs besides copying: allocation, memory, import time and idle time."""

import compileall
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

import peerlane as pl
from benchmarks.timing import KIB, MIB, ROUNDS, Row, against_fastest, duration, race

_TIME_IMPORT = """
import time, numpy
start = time.perf_counter()
{}
print(time.perf_counter() - start)
"""


def allocate(fabric: pl.Fabric) -> Iterator[Row]:
    pool = fabric.pool("cpu:0")
    seconds = race(
        {
            "ours": lambda: pool.allocate(MIB),
            "`torch.empty`": lambda: torch.empty(MIB, dtype=torch.uint8),
        }
    )
    yield against_fastest("allocate and free 1 MiB", seconds.pop("ours"), seconds, at_least=1)


def churn(fabric: pl.Fabric) -> Iterator[Row]:
    """200 live buffers of 1 KiB to 32 MiB, of which a random one is replaced 20,000 times."""
    pool, rng = fabric.pool("cpu:0"), np.random.default_rng(0)
    live, most_reserved = [None] * 200, 0
    for size in np.exp(rng.uniform(np.log(KIB), np.log(32 * MIB), 20_000)).astype(int).tolist():
        slot = rng.integers(len(live))
        live[slot] = None
        live[slot] = pool.allocate(size)
        most_reserved = max(most_reserved, pool.statistics().reserved_bytes)
    counts = pool.statistics()
    yield Row(
        f"most memory reserved under churn ({counts.hit_rate:.1%} cache hits)",
        f"{most_reserved / MIB:.0f} MiB",
        "the peak in use",
        f"{counts.peak_bytes / MIB:.0f} MiB",
        most_reserved / counts.peak_bytes,
        at_most=1.25,
    )


def importing(_: pl.Fabric) -> Iterator[Row]:
    compileall.compile_dir(Path(pl.__file__).parent, quiet=1)  # as an installation does
    for statement, at_most in (("import peerlane", 1), ("from peerlane import Fabric", None)):
        command = [sys.executable, "-c", _TIME_IMPORT.format(statement)]
        seconds = statistics.median(float(subprocess.check_output(command)) for _ in range(ROUNDS))
        work = f"`{statement}` after NumPy"
        yield Row(
            work, duration(seconds), "the import budget", "50 ms", seconds / 0.05, at_most=at_most
        )


def idle(fabric: pl.Fabric) -> Iterator[Row]:
    fabric.buffers.create(np.ones(8 * MIB, np.uint8), "cpu:1")
    time.sleep(0.5)
    start = time.process_time()
    time.sleep(1)
    used = time.process_time() - start
    yield Row(
        "processor time of an idle fabric", duration(used), "the time that passed", "1 s", used
    )
