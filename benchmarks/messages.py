"""Message queues beside their rivals: `python -m benchmarks.messages [CASE...] [--write FILE]`."""

import argparse
import fcntl
import os
import signal
import socket
import statistics
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from importlib import metadata
from multiprocessing import connection
from pathlib import Path

import numpy as np

from benchmarks import peers
from benchmarks.peers import BATCH, FORK, MESSAGE, PEERS, Peer, Standard
from benchmarks.timing import HEADER, KIB, MIB, Row, duration, rewrite

_STOP = bytes(len(MESSAGE))
_DICT = {"id": 7, "method": "generate", "temperature": 0.8, "tokens": [1, 2, 3]}
_BURST = 10_000
_WARM_SECONDS, _TIMED_SECONDS, _LIMIT_SECONDS = 0.1, 0.3, 30
# Unless malloc keeps freed memory, rivals that pickle pay for new pages with every 1 MiB array.
_WARM_HEAP = {"MALLOC_MMAP_THRESHOLD_": str(32 * MIB), "MALLOC_TRIM_THRESHOLD_": str(1024 * MIB)}
_UNSHARE = "unshare --map-root-user --net"
_NETWORK, _OUTER_NETWORK = Path("/proc/self/ns/net"), "PEERLANE_BENCH_OUTER_NETWORK"


# The work. Every process runs it, and side 0 returns the figure: seconds for each message.


def _exchange(
    peer: Peer, side: int, give: Callable[[], object], take: Callable[[], object], ask=MESSAGE
) -> float | None:
    """The median seconds from when side 0 asks until it has taken what side 1 gives."""
    send, receive, now = peer.send, peer.receive, time.perf_counter
    if side:
        while (request := receive()) == ask:
            give()
        assert request == _STOP
        return None
    for seconds, fewest in (_WARM_SECONDS, 1), (_TIMED_SECONDS, 3):
        samples, end = [], now() + seconds
        while (start := now()) < end or len(samples) < fewest:
            send(ask)
            take()
            samples.append(now() - start)
    send(_STOP)
    return statistics.median(samples)


def round_trip(peer: Peer, side: int, message=MESSAGE) -> float | None:
    def take() -> None:
        assert peer.receive() == message

    return _exchange(peer, side, partial(peer.send, message), take, message)


def _bursts(peer: Peer, message) -> tuple[Callable[[], None], Callable[[], None]]:
    def give(send=peer.send) -> None:
        for _ in range(_BURST):
            send(message)

    def take(receive=peer.receive) -> None:
        for _ in range(_BURST):
            assert receive() == message

    def give_batches() -> None:
        for _ in range(_BURST // BATCH):
            peer.send_many(peer.batch)

    def take_batches() -> None:
        left = _BURST
        while left:
            left -= len(batch := peer.receive_many())
        assert bytes(batch[-1]) == message

    return (give, take) if peer.batch is None else (give_batches, take_batches)


def rate(peer: Peer, side: int, message=MESSAGE) -> float | None:
    seconds = _exchange(peer, side, *_bursts(peer, message))
    return seconds and seconds / _BURST


def steps(peer: Peer, side: int) -> float | None:
    def give(send=peer.send) -> None:
        for _ in range(_BURST):
            send(peers.STEP)

    def take(receive=peer.receive) -> None:
        for _ in range(_BURST):
            assert (step := receive())["info"]["t"] == 3
        assert all(np.array_equal(step[key], value) for key, value in peers.STEP.items())

    seconds = _exchange(peer, side, give, take)
    return seconds and seconds / _BURST


def arrays(peer: Peer, side: int, count: int) -> float | None:
    """Two arrays alternate, so that the receiver can tell a stale one by its ends."""
    last = peer.nbytes // 8 - 1
    sources = [np.arange(odd, odd + last + 1) for odd in (0, 1)] if side else []

    def give() -> None:
        for index in range(count):
            peer.send_array(sources[index % 2])

    def take() -> None:
        for index in range(count):
            array = peer.receive_array()
            assert (array[0], array[last]) == (index % 2, last + index % 2)

    seconds = _exchange(peer, side, give, take)
    return seconds and seconds / count


def crowd(peer: Peer, side: int, barrier) -> float:
    """Each process sends, or receives, one burst between two barriers."""
    give, take = _bursts(peer, MESSAGE)
    ends = []
    for _ in range(4):
        give() if side else take()
        barrier.wait()
        ends.append(time.perf_counter())
    return float(np.median(np.diff(ends))) / (_BURST * barrier.parties // 2)


def blocked(peer: Peer, side: int) -> float | None:
    """The share of a core in a wait of one second, just after traffic that rewards spinning."""
    round_trip(peer, side)
    if side:
        time.sleep(1)
        return peer.send(MESSAGE)
    start, used = time.perf_counter(), time.process_time()
    assert peer.receive() == MESSAGE
    return (time.process_time() - used) / (time.perf_counter() - start)


# The cases.


def _per_second(seconds: float) -> str:
    return f"{1e-6 / seconds:.3g} M/s"


@dataclass(frozen=True)
class Case:
    title: str
    work: Callable[..., float | None]
    show: Callable[[float], str]
    at_least: float | None = None
    ours: type[Peer] = peers.Peerlane
    rivals: tuple[type[Peer], ...] = (Standard,)
    nbytes: int = len(MESSAGE)
    cores: int | None = None
    processes: int = 2


def _arrays(size: str, nbytes: int, count: int, at_least: float) -> Case:
    def show(seconds: float) -> str:
        return f"{nbytes / seconds / 1e9:.3g} GB/s"

    work = partial(arrays, count=count)
    return Case(f"{size} arrays", work, show, at_least, rivals=peers.RIVALS, nbytes=nbytes)


_TRIP = Case("64-byte round trip", round_trip, duration, 1.5, rivals=peers.RIVALS)
_RATE = Case("64-byte messages, one call each", rate, _per_second, 2.5, rivals=peers.RIVALS)
CASES = {
    "steps": Case(
        "Steps between two processes", steps, _per_second, 4, rivals=peers.PICKLING_RIVALS
    ),
    "round_trip": _TRIP,
    "rate": _RATE,
    "batches": replace(
        _RATE,
        title=f"64-byte records, in batches of {BATCH}",
        at_least=20,
        ours=peers.Records,
        rivals=peers.RIVALS + peers.BATCHING_RIVALS,
    ),
    "64KiB": _arrays("64 KiB", 64 * KIB, 200, 1.2),
    "1MiB": _arrays("1 MiB", MIB, 64, 1),
    "64MiB": _arrays("64 MiB", 64 * MIB, 4, 1.3),
    "loan": Case(
        "64 MiB `loan`, not counting the filling",
        round_trip,
        lambda seconds: duration(seconds / 2),  # one loan goes each way
        ours=peers.Loan,
        rivals=(peers.SmallLoan,),
        nbytes=64 * MIB,
    ),
    "one_core_round_trip": Case("Round trip on one core", round_trip, duration, 1, cores=1),
    "one_core_rate": Case("Messages on one core", rate, _per_second, 1, cores=1),
    "crowd": Case(
        "Messages, 8 processes on two cores", crowd, _per_second, 1, cores=2, processes=8
    ),
    "blocked": Case("Processor time of a blocked `get`", blocked, "{:.3%}".format, rivals=()),
    "dict_round_trip": Case(
        "`pl.Queue`: a small dict's round trip",
        partial(round_trip, message=_DICT),
        duration,
        ours=peers.DropIn,
    ),
    "dict_rate": Case(
        "`pl.Queue`: small dicts", partial(rate, message=_DICT), _per_second, ours=peers.DropIn
    ),
}


def _rows(case: Case, figures: dict[type[Peer], float]) -> Iterator[Row]:
    if (ours := figures.get(case.ours)) is None:
        return
    row = partial(Row, case.title, case.show(ours))
    if case.work is blocked:
        yield row("one core", "100%", ours, at_most=0.01)
    elif theirs := figures.get(peers.SmallLoan):
        yield row("a 64 KiB `loan`", case.show(theirs), ours / theirs, at_most=2)
    elif rivals := [peer for peer in case.rivals if peer in figures]:
        targets = [(min(rivals, key=figures.__getitem__), case.at_least)]
        if case is _TRIP and Standard in figures:
            targets.append((Standard, 30))
        for peer, at_least in targets:
            yield row(peer.name, case.show(figures[peer]), figures[peer] / ours, at_least)


def _every_figure(results: dict[Case, dict[type[Peer], float]]) -> Iterator[str]:
    """The cases whose row names only the best of several rivals."""
    cases = [case for case in results if len(case.rivals) > 1]
    if not cases:
        return
    yield from ("", f"| | {' | '.join(case.title for case in cases)} |")
    yield "|---|" + "--:|" * len(cases)
    for peer in peers.Peerlane, *peers.ALL_RIVALS:
        ours = peer is peers.Peerlane
        found = {case: results[case].get(case.ours if ours else peer) for case in cases}
        if any(found.values()):
            cells = (case.show(figure) if figure else "" for case, figure in found.items())
            yield f"| {peer.name} | {' | '.join(cells)} |"


# The driver.


def isolated() -> bool:
    network = str(_NETWORK.readlink())
    return os.environ.get(_OUTER_NETWORK, network) != network


def isolate() -> None:
    """Starts over in a network namespace that has only loopback, where that is allowed."""
    if isolated():
        with socket.socket() as handle:  # SIOCSIFFLAGS, with IFF_UP
            fcntl.ioctl(handle, 0x8914, struct.pack("16sH22x", b"lo", 1))
    elif subprocess.getstatusoutput(f"{_UNSHARE} true")[0] == 0:
        os.environ[_OUTER_NETWORK] = str(_NETWORK.readlink())
        os.execvp("unshare", [*_UNSHARE.split(), sys.executable, *sys.orig_argv[1:]])


def _launch(case: Case, kind: type[Peer], folder: Path) -> None:
    """Runs in an interpreter of its own, and prints one figure for each process on side 0."""
    if kind.opens_sockets and not isolated():
        sys.exit(f"{kind.name} runs only in a network namespace of its own")
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: case.cores])
    peer, barrier = kind(case.nbytes, folder), FORK.Barrier(case.processes)
    work = partial(crowd, barrier=barrier) if case.work is crowd else case.work

    def run(side: int) -> None:
        signal.alarm(_LIMIT_SECONDS)
        peer.open(side)
        figure = work(peer, side)
        if not kind.launcher:
            barrier.wait()
        peer.close()
        if side == 0:
            os.write(1, f"{figure}\n".encode())  # one write, so that no two lines mix

    if kind.launcher:
        return run(int(os.environ["PMI_RANK"]))
    running = {}
    for rank in range(case.processes):
        process = FORK.Process(target=run, args=(rank % 2,), daemon=True)
        process.start()
        running[process.sentinel] = process
    while running:
        process = running.pop(connection.wait(running)[0])
        process.join()
        if process.exitcode:
            sys.exit("it ran out of time" if process.exitcode == -signal.SIGALRM else 1)
    return None


def _measure(name: str, entrants: list[type[Peer]], launches: int, left_out: list[str]) -> dict:
    """The median figure of each peer. They take turns, so that drift treats them alike."""
    samples = {peer: [] for peer in entrants}
    for _ in range(launches):
        for peer in list(samples):
            with tempfile.TemporaryDirectory() as folder:
                command = [*peer.launcher, peer.python, "-m", __spec__.name, name]
                command += ["--launch", peer.name, folder]
                try:
                    done = subprocess.run(command, capture_output=True, text=True, check=True)
                    samples[peer].append(float(done.stdout.split()[-1]))
                except (OSError, subprocess.CalledProcessError) as error:
                    cause = getattr(error, "stderr", "").strip() or str(error)
                    print(f"{peer.name}, {name}: {cause}", file=sys.stderr)
                    left_out.append(f"{peer.name}, from `{name}`: {cause.splitlines()[-1]}")
                    del samples[peer]
    return {peer: statistics.median(figures) for peer, figures in samples.items()}


def _entrants(chosen: list[str], left_out: list[str]) -> list[type[Peer]]:
    installed = {package.name.replace("_", "-") for package in metadata.distributions()}
    entrants = []
    for peer in PEERS.values():
        if peer in peers.ALL_RIVALS and peer.name not in chosen:
            left_out.append(f"{peer.name}: not chosen")
        elif (peer.package and peer.package not in installed) or not Path(peer.python).exists():
            left_out.append(f"{peer.name}: not installed")
        elif peer.opens_sockets and not isolated():
            left_out.append(f"{peer.name}: it opens sockets, and `{_UNSHARE}` fails here")
        else:
            entrants.append(peer)
    return entrants


def main() -> None:
    rivals = [peer.name for peer in peers.ALL_RIVALS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--peers", default=",".join(rivals), help=", ".join(rivals))
    parser.add_argument("--launches", type=int, default=3, help="of each peer in each case")
    parser.add_argument("--write", type=Path, help="a page whose marked tables are replaced")
    parser.add_argument("--launch", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    chosen, marker = arguments.peers.split(","), "<!-- make bench-queues -->\n"
    if unknown := (set(arguments.names) - set(CASES)) | (set(chosen) - set(rivals)):
        parser.error(f"no case or peer is called {', '.join(unknown)}")
    if arguments.launches < 1:
        parser.error("--launches must be at least 1")
    if arguments.write and arguments.write.read_text().count(marker) != 2:
        parser.error(f"{arguments.write} needs two lines of {marker.strip()}")
    if arguments.launch:
        peer, folder = arguments.launch
        _launch(CASES[arguments.names[0]], PEERS[peer], Path(folder))
        return
    isolate()
    os.environ.update(_WARM_HEAP)
    lines, left_out, results = [], [], {}

    def say(*more: object) -> None:
        for line in more:
            lines.append(str(line))
            print(line, flush=True)

    available = _entrants(chosen, left_out)
    say(*HEADER)
    for name in arguments.names or CASES:
        case = CASES[name]
        entrants = [peer for peer in (case.ours, *case.rivals) if peer in available]
        results[case] = _measure(name, entrants, arguments.launches, left_out)
        say(*_rows(case, results[case]))
    say(*_every_figure(results))
    if left_out:
        say("", "Left out:", "", *(f"- {reason}" for reason in left_out))
    if any(case.ours not in figures for case, figures in results.items()):
        sys.exit("Peerlane failed")
    if arguments.write:
        rewrite(arguments.write, "make bench-queues", lines)


if __name__ == "__main__":
    main()
