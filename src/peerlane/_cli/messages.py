"""Sends messages to another process, through Peerlane's queues and through `multiprocessing`'s."""

import contextlib
import functools
import itertools
import multiprocessing
import operator
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from peerlane._arguments import MIB
from peerlane._cli.racing import OURS, PATIENCE_SECONDS, Figure, race, second_process, timed
from peerlane._queues.drop_in import Queue

RIVAL = "multiprocessing.Queue"
ARRAYS = "1 MiB arrays"

_WARM_UP, _ROUNDS = 1, 3
_VARIANTS = 61  # a prime, so that a queue's reused memory does not already hold the next message
_BYTES = [bytes(range(first, first + 64)) for first in range(_VARIANTS)]
_NUMBERS = np.arange(MIB // 8 + 8 * _VARIANTS)
_ARRAYS = [_NUMBERS[8 * first :][: MIB // 8] for first in range(_VARIANTS)]
_INTACT, _DAMAGED = _BYTES[:2]


@dataclass(frozen=True)
class _Case:
    name: str
    unit: str
    messages: Sequence[Any]
    burst: int
    """Messages for each reply."""
    replies: int
    figure: Callable[[float], float]
    """From the seconds for each message."""
    equal: Callable[[Any, Any], bool] = operator.eq


_CASES = (
    _Case("64-byte round trip", "µs", _BYTES, 1, 200, lambda seconds: seconds * 1e6),
    _Case("64-byte messages", "M/s", _BYTES, 5000, 1, lambda seconds: 1e-6 / seconds),
    _Case(ARRAYS, "GB/s", _ARRAYS, 32, 1, lambda seconds: MIB / seconds / 1e9, np.array_equal),
)


def measure() -> list[Figure]:
    with contextlib.ExitStack() as stack:

        def closing(queue: Any) -> Any:
            stack.callback(queue.close)
            queue.cancel_join_thread()
            return queue

        lines = {OURS: [closing(Queue(size, peer_lost=True)) for size in (1024, 0)]}
        notes = []
        try:
            context = multiprocessing.get_context("spawn")
            lines[RIVAL] = [closing(context.Queue(size)) for size in (1024, 0)]
        except (OSError, ImportError) as error:
            notes.append(f"{RIVAL} was not measured, because it needs /dev/shm ({error}).")
        with second_process(_answer, list(lines.values())):
            return [_race(case, lines, notes) for case in _CASES]


def _race(case: _Case, lines: dict[str, list[Any]], notes: list[str]) -> Figure:
    verdicts = set()

    def send(line: list[Any], messages: Any) -> None:
        there, back = line
        for _ in range(case.replies):
            for _ in range(case.burst):
                there.put(next(messages), True, PATIENCE_SECONDS)
            verdicts.add(back.get(True, PATIENCE_SECONDS))

    ways = {
        way: functools.partial(timed, functools.partial(send, line, itertools.cycle(case.messages)))
        for way, line in lines.items()
    }
    seconds = race(ways, notes, warm_up=_WARM_UP, rounds=_ROUNDS)
    values = {way: case.figure(each / (case.burst * case.replies)) for way, each in seconds.items()}
    return Figure(case.name, case.unit, values, verdicts == {_INTACT}, tuple(notes))


def _answer(lines: list[Any]) -> None:
    """Compares every message with what was sent, and replies to each burst with a verdict."""
    for case in _CASES:
        ends = [(line, itertools.cycle(case.messages)) for line in lines]
        for (there, back), expected in ends * (_WARM_UP + _ROUNDS):
            for _ in range(case.replies):
                intact = True
                for _ in range(case.burst):
                    intact &= case.equal(there.get(True, PATIENCE_SECONDS), next(expected))
                back.put(_INTACT if intact else _DAMAGED)
    time.sleep(PATIENCE_SECONDS)  # an exit would take time from the last round
