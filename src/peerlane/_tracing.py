"""A timeline of this process's transfers, waits and coherence events, in Chrome's JSON format."""

import collections
import heapq
import itertools
import json
import logging
import os
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

from peerlane import _native
from peerlane._arguments import size_text
from peerlane._runtime import process

MOST_EVENTS = 1_000_000
_PRIORITIES = "background", "low", "normal", "high", "critical"


class Event(NamedTuple):
    begin: float
    end: float
    track: str
    name: str
    details: dict[str, Any]


active: "set[Trace]" = set()
"""Whoever has an event looks here first, so that nothing is spent while it is empty."""

_events: collections.deque[Event] = collections.deque(maxlen=MOST_EVENTS)
_tracks: dict[str, int] = {}
_numbers = itertools.count(1)


def track_number(name: str) -> int:
    """Returns a number for a track, since the core keeps no names."""
    return _tracks.setdefault(name, next(_numbers))


def note(track: str, name: str, since: float | None = None, /, **details: Any) -> None:
    """Something that has just happened, or that began `since` on the monotonic clock."""
    if active:
        now = time.monotonic()
        _events.append(Event(now if since is None else since, now, track, name, details))


class Trace:
    """A trace records what this process does within a `with` block, as a timeline for Perfetto.

    `Fabric.trace` returns one. The timeline shows the transfers on each link, the waits on each
    queue, and the events of replicas and versions. It keeps the latest million transfers and the
    latest million other events, and leaves out a transfer that is still running at the end. To
    trace a whole program, set `PEERLANE_TRACE` to a path instead.

    Args:
        path: The JSON file to write when the block ends. If it cannot be opened, entering the block
            raises `OSError`.
    """

    path: Path
    """The trace is written to this file."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"a trace needs the path of a file, such as 'run.json', not {path!r}")
        self.path = Path(path).absolute()
        self._start = 0.0

    def __repr__(self) -> str:
        return f"<Trace into {str(self.path)!r}{', recording' * (self in active)}>"

    def __enter__(self) -> Self:
        self.path.open("a").close()  # better now than after the work
        self._begin()
        return self

    def __exit__(self, *exception: object) -> None:
        if self in active:  # not in a forked child
            self._write(self._end())

    def _begin(self) -> None:
        self._start = time.monotonic()
        active.add(self)
        _native.keep_trace_spans(MOST_EVENTS)

    def _end(self) -> list[Event]:
        events = [each for each in (*_events.copy(), *_trace_spans()) if each.end >= self._start]
        active.discard(self)
        if not active:
            _forget()
        return events

    def _write(self, events: list[Event]) -> None:
        with self.path.open("w") as file:
            file.write('{"displayTimeUnit": "ns", "traceEvents": [')
            for number, record in enumerate(_records(events)):
                file.write(",\n"[not number :] + json.dumps(record, default=str))
            file.write("\n]}\n")


def _trace_spans() -> Iterator[Event]:
    names = {number: name for name, number in _tracks.items()}
    for track, begin, end, nbytes, job, priority, failed in _native.trace_spans():
        details = {"bytes": nbytes, "transfer": job, "priority": _PRIORITIES[priority]}
        name = f"transfer of {size_text(nbytes)}" + ", not completed" * failed
        yield Event(begin, end, names[track], name, details)


def _records(events: Iterable[Event]) -> Iterator[dict[str, Any]]:
    """A viewer wants a row's events to nest, so those that overlap get further rows."""
    process = {"pid": os.getpid()}
    yield {"ph": "M", "name": "process_name", "args": {"name": "Peerlane"}} | process
    threads = itertools.count(1)
    rows: dict[str, list[tuple[float, int]]] = {}  # each with the time from which it is free
    for begin, end, track, name, details in sorted(events, key=lambda event: event.begin):
        heap = rows.setdefault(track, [])
        if heap and heap[0][0] <= begin:
            row = heapq.heappop(heap)[1]
        else:
            row, title = next(threads), f"{track} ({len(heap) + 1})" if heap else track
            yield {"ph": "M", "name": "thread_name", "tid": row, "args": {"name": title}} | process
        heapq.heappush(heap, (end, row))
        times = {"ts": round(begin * 1e6, 3), "dur": round((end - begin) * 1e6, 3)}
        yield {"ph": "X", "name": name, "tid": row, "args": details} | times | process


def _forget() -> None:
    _events.clear()
    _native.keep_trace_spans(0)


# PEERLANE_TRACE

_whole_run: Trace | None = None
_first_process = os.getpid()


def _trace_whole_run() -> None:
    global _whole_run
    active.clear()
    _forget()
    if path := os.environ.get("PEERLANE_TRACE"):
        _whole_run = Trace(path)
        _whole_run._begin()
        process.on(process.AtExit.TRACE, _write_whole_run)


def _write_whole_run() -> None:
    if (trace := _whole_run) is None or trace not in active:
        return
    events, pid, path = trace._end(), os.getpid(), trace.path
    multiprocessing = sys.modules.get("multiprocessing")
    is_child = pid != _first_process or (multiprocessing and multiprocessing.parent_process())
    name = (
        f"{path.stem}.{{pid}}{path.suffix}" if is_child and "{pid}" not in path.name else path.name
    )
    trace.path = path.with_name(name.replace("{pid}", str(pid)))
    try:
        if events or not is_child:
            trace._write(events)
    except OSError as error:
        logging.getLogger("peerlane.trace").error("PEERLANE_TRACE cannot be written: %s", error)


_trace_whole_run()
process.on(process.InChild.MODULES, _trace_whole_run)
