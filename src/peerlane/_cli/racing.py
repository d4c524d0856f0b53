"""Times Peerlane and its rivals in turns, for the jobs that `peerlane bench` shows."""

import contextlib
import multiprocessing
import signal
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from multiprocessing import resource_tracker

OURS = "Peerlane"
PATIENCE_SECONDS = 120


class RivalError(Exception):
    """A rival cannot run on this machine. The message is a sentence for the user."""


@dataclass(frozen=True)
class Figure:
    """One piece of work, as done by Peerlane and by the fastest of its rivals."""

    name: str
    unit: str
    values: dict[str, float]
    """The figure of every way that ran, Peerlane's included."""
    intact: bool
    notes: tuple[str, ...] = ()

    @property
    def ours(self) -> float:
        return self.values[OURS]

    @property
    def rival(self) -> str | None:
        return min((way for way in self.values if way != OURS), key=self._cost, default=None)

    @property
    def theirs(self) -> float | None:
        return self.values[self.rival] if self.rival else None

    @property
    def ratio(self) -> float | None:
        """Above 1 if Peerlane is the faster."""
        return self._cost(self.rival) / self._cost(OURS) if self.rival else None

    def _cost(self, way: str) -> float:
        return 1 / self.values[way] if self.unit.endswith("/s") else self.values[way]


def race(
    ways: Mapping[str, Callable[[], float]], notes: list[str], *, warm_up: int, rounds: int
) -> dict[str, float]:
    """Returns the median of the seconds that each way returns.

    A way that raises `RivalError` is left out, and its reason is added to `notes`.
    """
    samples: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(warm_up + rounds):
        for name in list(samples):
            try:
                samples[name].append(ways[name]())
            except RivalError as error:
                notes.append(str(error))
                del samples[name]
    return {name: statistics.median(seconds[warm_up:]) for name, seconds in samples.items()}


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def gb_per_s(nbytes: int, seconds: dict[str, float]) -> dict[str, float]:
    return {way: nbytes / each / 1e9 for way, each in seconds.items()}


@contextlib.contextmanager
def second_process(target: Callable[..., None], *arguments: object) -> Iterator[None]:
    """Runs `target` until the block ends. Ctrl-C is left to this process, which kills the other.

    Its early end raises `ChildProcessError` in the block, since a rival's queue would not notice.
    """

    def notice_its_end(*_: object) -> None:
        if process.exitcode is not None:
            raise ChildProcessError(
                f"the second process has ended with status {process.exitcode}; "
                "if memory ran out, try a smaller file"
            )

    context = multiprocessing.get_context("spawn")
    process = context.Process(target=target, args=arguments, daemon=True)
    resource_tracker.ensure_running()  # its start would unblock the signal
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])  # the child inherits this
    earlier = signal.signal(signal.SIGCHLD, notice_its_end)
    try:
        try:
            process.start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        yield
    finally:
        signal.signal(signal.SIGCHLD, earlier)
        if process.pid:
            process.kill()
            process.join()
