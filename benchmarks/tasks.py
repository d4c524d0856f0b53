"""Pools of two processes, beside their rivals: `python -m benchmarks.tasks [--write FILE]`."""

import argparse
import concurrent.futures
import contextlib
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import joblib
import numpy as np

import peerlane as pl
from benchmarks.messages import isolate, isolated
from benchmarks.peers import FORK
from benchmarks.timing import HEADER, MIB, Row, against_fastest, in_turns, rewrite

RunAll = Callable[[list[Any]], list[Any]]
"""Has a pool run `echo` on each argument, as a task of its own."""

WORKS = {
    "a task that returns its 32 MiB argument": ([np.arange(4 * MIB)], 2, 30),
    "an empty task's round trip": ([None], 300, 3),
    "each of 2,000 empty tasks": ([None] * 2000, 1, 3),
}


def echo(argument: Any) -> Any:
    return argument


def _submitting(pool: concurrent.futures.Executor) -> RunAll:
    return lambda arguments: [each.result() for each in [pool.submit(echo, a) for a in arguments]]


def _seconds(run_all: RunAll, arguments: list[Any], repeats: int) -> float:
    time.sleep(0.02)
    start = time.perf_counter()
    for _ in range(repeats):
        results = run_all(arguments)
    seconds = (time.perf_counter() - start) / repeats / len(arguments)
    assert np.array_equal(results[-1], arguments[-1])
    return seconds


def _race(pools: dict[str, RunAll]) -> Iterator[tuple[str, float, dict[str, float], int]]:
    for work, (arguments, repeats, at_least) in WORKS.items():
        timers = {
            name: lambda run=run, a=arguments, n=repeats: _seconds(run, a, n)
            for name, run in pools.items()
        }
        seconds = in_turns(timers, warm_ups=1)
        yield work, seconds.pop("Peerlane"), seconds, at_least


@contextlib.contextmanager
def _ray() -> Iterator[RunAll]:
    import ray_nodes

    with ray_nodes.settings() as environment:
        os.environ.update(environment)
        import ray

        ray.init(num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1")
        remote = ray.remote(lambda argument: argument)
        try:
            yield lambda arguments: ray.get([remote.remote(each) for each in arguments])
        finally:
            ray.shutdown()


def rows() -> Iterator[Row]:
    with pl.ProcessPoolExecutor(2, FORK) as ours:
        pools = {"Peerlane": _submitting(ours)}
        with (
            FORK.Pool(2) as pool,
            concurrent.futures.ProcessPoolExecutor(2, FORK) as standard,
            joblib.Parallel(2, batch_size=1) as parallel,
        ):
            rivals: dict[str, RunAll] = {
                "the standard executor": _submitting(standard),
                "`multiprocessing.Pool`": lambda arguments: pool.map(echo, arguments, 1),
                "joblib": lambda arguments: parallel(map(joblib.delayed(echo), arguments)),
            }
            for work, seconds, theirs, at_least in _race(pools | rivals):
                yield against_fastest(work, seconds, theirs, at_least=at_least)
        if isolated():  # Ray opens ports, and its idle processes would slow the others down
            with _ray() as on_ray:
                for work, seconds, theirs, _ in _race(pools | {"Ray, by its object store": on_ray}):
                    yield against_fastest(work, seconds, theirs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", type=Path, help="a page whose marked table is replaced")
    page = parser.parse_args().write
    isolate()
    print(*(lines := [*HEADER, *map(str, rows())]), sep="\n")
    if page:
        rewrite(page, "make bench-tasks", lines)


if __name__ == "__main__":
    main()
