"""Between hosts that are network namespaces, over TCP: `make bench-cluster`, as root."""

import argparse
import contextlib
import signal
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import ray_nodes
from hosts import ENVIRONMENT, Host, Network, Python

from benchmarks.timing import (
    GIB,
    HEADER,
    Row,
    against_fastest,
    duration,
    in_turns,
    machine,
    rewrite,
)
from benchmarks.two_hosts import BLOCK, BLOCKS, MODEL_BYTES, SIZE

PATIENCE = 120
PATHS = {"PYTHONPATH": f"{ENVIRONMENT['PYTHONPATH']}:{Path(__file__).parent.parent}"}
NIXLS = {"NIXL, as it comes": False, "NIXL, tuned": True}


class Rival:
    """A process on each host, with a `side`. Both are stopped between turns, as NIXL spins."""

    def __init__(self, hosts: list[Host], side: str, *, stops: bool = False, **environment: str):
        self._stops, self._receiver = stops, hosts[1]
        self.owner, self.reader = self._both = [
            host.python(**PATHS, **environment) for host in hosts
        ]
        for rank, each in enumerate(self._both):
            each.begin(f"from benchmarks.two_hosts import *; side = {side}", rank=rank)
        for each in self._both:
            each.result(PATIENCE)
        self.reader.run("side.meet(card)", card=self.owner.pickled("side.card()"))
        self._signal(signal.SIGSTOP)

    def time(self, call: str) -> float:
        """Of a call in the reader."""
        with self._running():
            return self.reader.run(f"timed(lambda: side.{call})", seconds=PATIENCE)

    def time_update(self, share: float) -> float:
        """From after a training step until the reader's model has it."""
        with self._running():
            self.owner.run(f"side.train({share})", seconds=PATIENCE)
            before, start = self._receiver.received, time.perf_counter()
            self.reader.begin("side.receive()")
            self.owner.run("side.send()")
            self.reader.result()
            seconds = time.perf_counter() - start
            assert self.owner.run("side.digest()") == self.reader.run("side.digest()")
            assert self._receiver.received - before > share * 250e6, "it has taken a short cut"
            return seconds

    def kill(self) -> None:
        for each in self._both:
            each.kill()

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        self._signal(signal.SIGCONT)
        yield
        self._signal(signal.SIGSTOP)

    def _signal(self, number: int) -> None:
        for each in self._both if self._stops else []:
            each.process.send_signal(number)


def with_nixl(hosts: list[Host], side: str) -> dict[str, Rival]:
    return {
        name: Rival(hosts, f"{side}(rank, {tuned})", stops=True, NIXL_LOG_LEVEL="ERROR")
        for name, tuned in NIXLS.items()
    }


def race(rivals: dict[str, Rival], turn: Callable[[Rival], float]) -> dict[str, float]:
    return in_turns({name: partial(turn, rival) for name, rival in rivals.items()})


def transfers(hosts: list[Host]) -> Iterator[Row]:
    rivals = {"": Rival(hosts, "PeerlaneBuffer()")} | with_nixl(hosts, "NixlBuffer")
    for work, call, nbytes, target in [
        ("a 64 MiB read", "read()", SIZE, 1),
        ("a 64 MiB write", "write()", SIZE, 1),
        ("10,000 blocks of 16 KiB, half of them adjacent", "gather()", BLOCKS * BLOCK, None),
    ]:
        seconds = race(rivals, partial(Rival.time, call=call))
        for name, tuned in NIXLS.items():
            peer = {name: seconds[name]}
            yield against_fastest(
                work, seconds[""], peer, nbytes=nbytes, at_least=target if tuned else None
            )
    for name in NIXLS:
        rivals[name].kill()
    yield from beside_busy_threads(rivals[""])
    calls = {way: partial(rivals[""].time, f"kv_blocks({way!r})") for way in ("layers", "one")}
    many, one = in_turns(calls, 31).values()
    work = "1.4 MB of KV blocks from 30 layers"
    yield Row(work, duration(many), "from one buffer", duration(one), many / one, at_most=1.5)


def beside_busy_threads(rival: Rival) -> Iterator[Row]:
    def read(busy: Python | None) -> float:
        if busy:
            busy.run("side.begin_spinning()")
        seconds = rival.time("read()")
        if busy:
            busy.run("side.end_spinning()")
        return seconds

    places = {"": None, "reader": rival.reader, "owner": rival.owner}
    seconds = in_turns({place: partial(read, busy) for place, busy in places.items()})
    alone = seconds.pop("")
    for place, each in seconds.items():
        work = f"a 64 MiB read beside a busy Python thread in the {place}"
        yield Row(work, duration(each), "without it", duration(alone), each / alone, at_most=2)


def weights(hosts: list[Host], ray_environment: dict[str, str]) -> Iterator[Row]:
    addresses = [host.address for host in hosts]
    gloo = f"GlooModel(rank, {addresses[0]!r})"
    rivals = {
        "": Rival(hosts, "PeerlaneModel(rank)"),
        "gloo broadcast": Rival(hosts, gloo, GLOO_SOCKET_IFNAME="eth0"),
        "Ray's object store": Rival(hosts, f"RayModel(rank, {addresses})", **ray_environment),
    }

    def few_changed(link: str) -> Row:
        seconds = race(rivals, partial(Rival.time_update, share=0.01))
        work = f"GPT-2 in bfloat16, 1% of the elements changed{link}"
        return against_fastest(work, seconds.pop(""), seconds, at_least=None if link else 3)

    yield few_changed("")
    with hosts[0].slowed("5gbit"):
        yield few_changed(", on a link shaped to 5 Gbit/s")
    del rivals["Ray's object store"]
    seconds = race(rivals | with_nixl(hosts, "NixlModel"), partial(Rival.time_update, share=1))
    for name in [*NIXLS, "gloo broadcast"]:
        work, target = "GPT-2 in bfloat16, everything changed", None if name in NIXLS else 1.25
        yield against_fastest(work, seconds[""], {name: seconds[name]}, at_least=target)


def many_hosts(hosts: list[Host]) -> Iterator[Row]:
    trainer, *workers = everyone = [host.python(**PATHS) for host in hosts]
    for each in everyone:
        each.run("from benchmarks.two_hosts import *; side = PeerlaneModel(0)", seconds=PATIENCE)
    card, sent = trainer.pickled("side.card()"), []
    for worker in workers:
        worker.run("side.meet(card)", card=card)

    def update(count: int) -> float:
        trainer.run("side.train(1)")
        before, start = hosts[0].sent, time.perf_counter()
        for worker in workers[:count]:
            worker.begin("side.receive()")
        trainer.run("side.send()")
        for worker in workers[:count]:
            worker.result(PATIENCE)
        seconds = time.perf_counter() - start
        sent.append((hosts[0].sent - before) / MODEL_BYTES)
        assert len({str(each.run("side.digest()")) for each in everyone[: count + 1]}) == 1
        return seconds

    with contextlib.ExitStack() as stack:
        for host in hosts:
            stack.enter_context(host.slowed("500mbit"))
        # Those that have been left out of a turn would not wait for the next version.
        many = statistics.median([update(len(workers)) for _ in range(4)][1:])
        models = max(sent)
        one = statistics.median(update(1) for _ in range(3))
    work = f"GPT-2 to {len(workers)} worker hosts, every link shaped to 500 Mbit/s"
    yield Row(work, duration(many), "to one", duration(one), many / one, at_most=2)
    work = "what the trainer's link carries for those"
    shown = f"{models * MODEL_BYTES / 1e6:.0f} MB", "the model", f"{MODEL_BYTES / 1e6:.0f} MB"
    yield Row(work, *shown, models, at_most=1.5)


def idle(hosts: list[Host]) -> Iterator[Row]:
    rival = Rival(hosts, "PeerlaneBuffer()")
    rival.owner.run("time.sleep(2); start = time.process_time(); time.sleep(5)")
    share = rival.owner.run("time.process_time() - start") / 5
    work = "processor time of an idle, connected process"
    yield Row(work, f"{share:.2%}", "one core", "100%", share)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help="transfers, weights, many_hosts, idle"
    )
    parser.add_argument("--write", type=Path, help="a page whose marked table is replaced")
    arguments = parser.parse_args()
    lines = [machine(), "", *HEADER]
    for name in arguments.names or ["transfers", "weights", "many_hosts", "idle"]:
        with ray_nodes.settings() as environment, Network() as network:
            hosts = [network.add_host() for _ in range(9 if name == "many_hosts" else 2)]
            if name == "weights":
                for node, host in zip("ab", hosts, strict=True):
                    ray_nodes.start(host, node, environment, 2 * GIB)
                rows = weights(hosts, environment)
            else:
                rows = {"transfers": transfers, "many_hosts": many_hosts, "idle": idle}[name](hosts)
            for row in rows:
                lines.append(str(row))
                print(lines[-1], flush=True)
    if arguments.write:
        rewrite(arguments.write, "make bench-cluster", lines)


if __name__ == "__main__":
    main()
