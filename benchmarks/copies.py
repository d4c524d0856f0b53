"""Copies, against NumPy, PyTorch, a thread pool and the hardware."""

import ctypes
import functools
import os
import platform
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch

import peerlane as pl
from benchmarks.timing import KIB, MIB, Row, against_fastest, duration, race


def _random(nbytes: int) -> np.ndarray:
    return np.random.default_rng(0).integers(1, 1 << 31, nbytes // 4, dtype=np.int32)


def _torch_ways(name: str, call: Callable[[], object]) -> dict[str, Callable[[], object]]:
    """With one thread, and with as many as there are processors."""

    def with_threads(threads: int) -> None:
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        call()

    return {
        f"`{name}`, {threads} thread{'s' * (threads > 1)}": functools.partial(with_threads, threads)
        for threads in {1, len(os.sched_getaffinity(0))}
    }


def _limit(target: np.ndarray, source: np.ndarray) -> Callable[[], object] | None:
    cpus = sorted(os.sched_getaffinity(0))[:2]
    if platform.machine() != "x86_64" or len(cpus) < 2:
        return None
    with tempfile.TemporaryDirectory() as folder:
        library, code = Path(folder, "limit.so"), Path(__file__).with_name("limit.cpp")
        flags = ["-std=c++20", "-O3", "-shared", "-fPIC", "-pthread"]
        subprocess.run(["c++", *flags, code, "-o", library], check=True)
        copy = ctypes.CDLL(str(library)).copy_at_the_limit
    sizes = map(ctypes.c_size_t, (target.ctypes.data, source.ctypes.data, source.nbytes))
    return functools.partial(copy, *sizes, (ctypes.c_int * 2)(*cpus), 2)


def into_existing(fabric: pl.Fabric) -> Iterator[Row]:
    """Every rival copies between the same two buffers."""
    for nbytes in (256 * MIB, 16 * MIB, MIB):
        source = fabric.buffers.create(_random(nbytes), "cpu:0")
        target = fabric.buffers.create(np.zeros(source.shape, source.dtype), "cpu:1")
        fabric.scheduler.schedule(source, target)
        arrays = target.numpy(), source.numpy()
        assert np.array_equal(*arrays)
        calls = {
            "ours": lambda s=source, t=target: fabric.scheduler.schedule(s, t).result(),
            "`numpy.copyto`": functools.partial(np.copyto, *arrays),
            **_torch_ways(
                "torch.copy_", functools.partial(torch.Tensor.copy_, *map(torch.from_numpy, arrays))
            ),
        }
        headline = nbytes == 256 * MIB
        if headline and (limit := _limit(*arrays)):
            calls["limit"] = limit
        seconds = race(calls)
        ours, at_limit = seconds.pop("ours"), seconds.pop("limit", None)
        work = f"{nbytes // MIB} MiB into an existing buffer"
        yield against_fastest(
            work, ours, seconds, nbytes=nbytes, at_least=1.15 if headline else None
        )
        if at_limit:
            peers = {"two threads of bare non-temporal stores": at_limit}
            yield against_fastest(work, ours, peers, nbytes=nbytes, at_least=0.9)


def create(fabric: pl.Fabric) -> Iterator[Row]:
    array = _random(256 * MIB)
    assert np.array_equal(fabric.buffers.create(array, "cpu:1"), array)

    peers = {
        "`ndarray.copy`": array.copy,
        **_torch_ways("torch.clone", torch.from_numpy(array).clone),
    }
    for memory, pooled, at_least in (("warm pool", True, 2), ("new memory", False, 1.1)):
        ours = functools.partial(
            fabric.buffers.create, array, "cpu:1", pooled=pooled, asynchronous=False
        )
        seconds = race({"ours": ours, **peers})
        work = f"`create` of 256 MiB, {memory}"
        yield against_fastest(
            work, seconds.pop("ours"), seconds, nbytes=array.nbytes, at_least=at_least
        )


def blocks(fabric: pl.Fabric) -> Iterator[Row]:
    """Half of the blocks of one cache go to random places in another."""
    count, size = 4096, 16 * KIB
    source = fabric.buffers.create(_random(2 * count * size).reshape(2 * count, -1), "cpu:0")
    target = fabric.buffers.create(np.zeros(source.shape, source.dtype), "cpu:1")
    rng = np.random.default_rng(1)
    taken, placed = (rng.permutation(2 * count)[:count] for _ in range(2))

    def ours() -> None:
        fabric.scheduler.schedule_blocks(source, target, taken, placed).result()

    ours()
    a, b = source.numpy(), target.numpy()
    assert np.array_equal(b[placed], a[taken])
    packed, pairs = a[taken], list(zip(taken.tolist(), placed.tolist(), strict=True))
    t_a, t_b, t_taken, t_placed, t_packed = map(torch.from_numpy, (a, b, taken, placed, packed))

    def numpy_indexing() -> None:
        b[placed] = np.take(a, taken, 0, packed, "clip")

    def torch_indexing() -> None:
        t_b.index_copy_(0, t_placed, torch.index_select(t_a, 0, t_taken, out=t_packed))

    def loop() -> None:
        for i, j in pairs:
            b[j] = a[i]

    seconds = race(
        {
            "ours": ours,
            "NumPy indexing": numpy_indexing,
            "a loop over NumPy rows": loop,
            **_torch_ways("index_select + index_copy_", torch_indexing),
        }
    )
    work = "4,096 random 16 KiB blocks to random places"
    yield against_fastest(work, seconds.pop("ours"), seconds, nbytes=count * size, at_least=2)


def medium(fabric: pl.Fabric) -> Iterator[Row]:
    """The time allowed is 1.25 times that of `numpy.copyto`, and 5 µs."""
    for kib in 128, 512, 4096:
        arrays = _random(kib * KIB), _random(kib * KIB)
        ends = {"arrays": arrays, "tensors": tuple(map(torch.from_numpy, arrays))}
        calls = {
            kind: lambda e=e: fabric.scheduler.schedule(*e).result() for kind, e in ends.items()
        }
        seconds = race(calls | {"plain": functools.partial(np.copyto, *arrays[::-1])})
        plain = seconds.pop("plain")
        for kind, ours in seconds.items():
            work, allowed = f"{kib:,} KiB `schedule(...).result()`, {kind}", 1.25 + 5e-6 / plain
            shown = duration(ours), "`numpy.copyto`", duration(plain)
            yield Row(work, *shown, ours / plain, at_most=round(allowed, 2))


def small(fabric: pl.Fabric) -> Iterator[Row]:
    source, target = _random(4 * KIB), np.zeros(KIB, np.int32)
    schedule = fabric.scheduler.schedule
    with ThreadPoolExecutor(1) as threads:
        seconds = race(
            {
                "ours": lambda: schedule(source, target).result(),
                "`ThreadPoolExecutor`": lambda: threads.submit(np.copyto, target, source).result(),
            }
        )
    yield against_fastest(
        "4 KiB `schedule(...).result()`", seconds.pop("ours"), seconds, at_least=10
    )
