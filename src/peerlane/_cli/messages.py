"""Sends messages to another process, through Peerlane's queues and through `multiprocessing`'s."""

import multiprocessing
import signal
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from peerlane._arguments import MIB
from peerlane._queues.drop_in import Queue

_MESSAGE = bytes(range(64))
_ARRAY = np.arange(MIB // 8)
_ROUNDS = 3
_PATIENCE_SECONDS = 60


@dataclass(frozen=True)
class Figure:
    name: str
    unit: str
    ours: float
    theirs: float
    gain: float
    intact: bool


@dataclass(frozen=True)
class _Case:
    name: str
    unit: str
    message: Any
    burst: int
    """Messages for each reply."""
    replies: int
    figure: Callable[[float], float]
    """From the seconds for each message."""


_CASES = (
    _Case("64-byte round trip", "µs", _MESSAGE, 1, 500, lambda seconds: seconds * 1e6),
    _Case("64-byte messages", "M/s", _MESSAGE, 5000, 1, lambda seconds: 1e-6 / seconds),
    _Case("1 MiB arrays", "GB/s", _ARRAY, 32, 1, lambda seconds: MIB / seconds / 1e9),
)


def measure() -> list[Figure]:
    context = multiprocessing.get_context("spawn")
    lines: list[Any] = [(Queue(1024, peer_lost=True), Queue(peer_lost=True))]
    lines.append((context.Queue(1024), context.Queue()))
    process = context.Process(target=_answer, args=[lines], daemon=True)
    process.start()
    try:
        return [_race(case, lines) for case in _CASES]
    finally:
        process.kill()
        process.join()
        for there, back in lines:
            there.cancel_join_thread()
            there.close()
            back.close()


def _race(case: _Case, lines: list[Any]) -> Figure:
    samples: list[list[float]] = [[] for _ in lines]
    intact = True
    for _ in range(_ROUNDS + 1):  # the first one warms up
        for seconds, (there, back) in zip(samples, lines, strict=True):
            start = time.perf_counter()
            for _ in range(case.replies):
                for _ in range(case.burst):
                    there.put(case.message, True, _PATIENCE_SECONDS)
                last = back.get(True, _PATIENCE_SECONDS)
            seconds.append((time.perf_counter() - start) / (case.burst * case.replies))
            intact &= np.array_equal(last, case.message)
    ours, theirs = (statistics.median(seconds[1:]) for seconds in samples)
    return Figure(
        case.name, case.unit, case.figure(ours), case.figure(theirs), theirs / ours, intact
    )


def _answer(lines: list[Any]) -> None:
    """Sends the last message of each burst back."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends this process
    for case in _CASES:
        for _ in range(_ROUNDS + 1):
            for there, back in lines:
                for _ in range(case.replies):
                    for _ in range(case.burst):
                        last = there.get(True, _PATIENCE_SECONDS)
                    back.put(last)
    time.sleep(_PATIENCE_SECONDS)  # an exit would take time from the last round
