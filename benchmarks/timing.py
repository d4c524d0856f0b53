"""Times rivals in turns, so that a machine that drifts treats them alike."""

import os
import platform
import re
import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
ROUNDS = 15
HEADER = ["| Work | Peerlane | Against | Theirs | Ratio | Target |", "|---|--:|---|--:|--:|---|"]
_TURN_SECONDS = 0.06
_REST_SECONDS = 0.02  # PyTorch's threads spin for a while after their work


@dataclass(frozen=True)
class Row:
    work: str
    ours: str
    peer: str
    theirs: str
    ratio: float
    at_least: float | None = None
    at_most: float | None = None

    def __str__(self) -> str:
        cells = self.work, self.ours, self.peer, self.theirs, f"{self.ratio:.2f}", self.target
        return f"| {' | '.join(cells)} |"

    @property
    def target(self) -> str:
        if self.at_least is not None:
            return f"≥ {self.at_least:g}" + ("" if self.ratio >= self.at_least else ", missed")
        if self.at_most is not None:
            return f"≤ {self.at_most:g}" + ("" if self.ratio <= self.at_most else ", missed")
        return ""


def race(calls: dict[str, Callable[[], object]], rounds: int = ROUNDS) -> dict[str, float]:
    """The median seconds of each call."""
    repeats = {}
    for name, call in calls.items():
        _seconds_each(call, 2)
        repeats[name] = max(2, int(_TURN_SECONDS / _seconds_each(call, 3)))
    samples = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            time.sleep(_REST_SECONDS)
            samples[name].append(_seconds_each(call, repeats[name]))
    return {name: statistics.median(seconds) for name, seconds in samples.items()}


def in_turns(
    timers: dict[Any, Callable[[], float]], rounds: int = 7, *, warm_ups: int = 2
) -> dict[Any, float]:
    """The medians of calls that time themselves."""
    timed = [{name: timer() for name, timer in timers.items()} for _ in range(warm_ups + rounds)]
    return {name: statistics.median(each[name] for each in timed[warm_ups:]) for name in timers}


def machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    kernel = ".".join(platform.release().split(".")[:2])
    return (
        f"Measured on {len(os.sched_getaffinity(0))} cores of "
        f"{model[1] if model else platform.machine()}, with no GPU in use: Linux {kernel}, "
        f"Python {platform.python_version()}, NumPy {version('numpy')}, PyTorch {version('torch')}."
    )


def rewrite(page: Path, command: str, lines: Iterable[str]) -> None:
    """Replaces what stands between the two comments that name `command`."""
    marker = f"<!-- {command} -->\n"
    before, _, after = page.read_text().split(marker)
    page.write_text(marker.join([before, "".join(f"{line}\n" for line in lines), after]))


def against_fastest(
    work: str,
    ours: float,
    peers: dict[str, float],
    *,
    nbytes: int | None = None,
    at_least: float | None = None,
) -> Row:
    """A row whose ratio says how many times as fast Peerlane is."""
    peer = min(peers, key=peers.__getitem__)

    def show(seconds: float) -> str:
        return (
            duration(seconds)
            if nbytes is None
            else f"{nbytes / seconds / 1e9:.{1 if nbytes > 2e9 * seconds else 2}f} GB/s"
        )

    return Row(work, show(ours), peer, show(peers[peer]), peers[peer] / ours, at_least)


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds * 1e3:.0f} ms"
    return f"{seconds * 1e6:.3g} µs" if seconds < 1e-3 else f"{seconds * 1e3:.3g} ms"


def _seconds_each(call: Callable[[], object], repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats
