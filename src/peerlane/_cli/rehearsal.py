"""Times a transfer and a broadcast on a rehearsed machine, beside the usual ways of doing each."""

import functools
import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from peerlane._arguments import MIB
from peerlane._arrays.buffer import P2PBuffer
from peerlane._fabric import Fabric
from peerlane._planning.planner import plan_broadcast, plan_transfer
from peerlane._topology.graph import Topology
from peerlane._transfer.strategy import StrategyLike
from peerlane._transfer.transfer import Transfer

_CHAIN_PIECES = 256
_SECONDS = 1.0  # for a copy at the bound, at the default pace
_MOST_BYTES_A_SECOND = 1e9  # of all links together: one thread moves them


@dataclass(frozen=True)
class Rehearsed:
    name: str
    gb_per_s: float
    """On the real machine's scale: the measured rate over the pace."""
    bound_gb_per_s: float
    intact: bool


class Stage:
    """A buffer on each device of a rehearsal, of which the first holds a pattern."""

    def __init__(self, fabric: Fabric, pace: float, nbytes: int) -> None:
        self._scheduler, self._pace = fabric.scheduler, pace
        self.buffers = [fabric.buffers.create_empty(device, nbytes) for device in fabric.devices]
        self.buffers[0].numpy()[:] = np.random.default_rng(0).integers(1, 256, nbytes, np.uint8)

    def transfer(self, strategy: StrategyLike = "auto", share: float = 1) -> tuple[float, bool]:
        """Times a transfer from the first device to the last."""
        schedule = functools.partial(self._scheduler.schedule, strategy=strategy)
        return self._time(self.buffers[-1:], share, lambda source, to: [schedule(source, to[0])])

    def broadcast(self, strategy: StrategyLike = "auto", share: float = 1) -> tuple[float, bool]:
        broadcast = functools.partial(self._scheduler.broadcast, strategy=strategy)
        return self._time(self.buffers[1:], share, lambda source, to: [broadcast(source, to)])

    def chain(self, order: Sequence[int], share: float = 1) -> tuple[float, bool]:
        """Piece by piece from each device to the next."""

        def send(source: P2PBuffer, targets: list[P2PBuffer]) -> list[Transfer]:
            step = -(-source.size // _CHAIN_PIECES)
            return [
                self._scheduler.schedule(a[at : at + step], b, 0, at, None, "direct")
                for at in range(0, source.size, step)
                for a, b in itertools.pairwise([source, *targets])
            ]

        return self._time([self.buffers[number] for number in order[1:]], share, send)

    def _time(
        self,
        buffers: list[P2PBuffer],
        share: float,
        send: Callable[[P2PBuffer, list[P2PBuffer]], list[Transfer]],
    ) -> tuple[float, bool]:
        """GB/s for a `share` of the bytes, and whether each has arrived."""
        size = max(1, int(self.buffers[0].size * share))
        source, targets = self.buffers[0][:size], [buffer[:size] for buffer in buffers]
        for target in targets:
            target.numpy()[:] = 0
        start = time.perf_counter()
        for transfer in send(source, targets):
            transfer.result()
        rate = size / (time.perf_counter() - start) / 1e9 / self._pace
        return rate, all(np.array_equal(target, source) for target in targets)


def fastest_chain(topology: Topology) -> list[int]:
    """Each device is followed by the one that it reaches fastest, of those that are left."""
    order, left = [0], set(range(1, len(topology.devices)))
    while left:
        order.append(max(sorted(left), key=functools.partial(topology.rate, order[-1])))
        left.remove(order[-1])
    return order


def measure(topology: Topology, pace: float | None) -> tuple[float, int, list[Rehearsed]]:
    """Rehearses a machine. Returns the pace, the bytes of each copy, and the results."""
    last = len(topology.devices) - 1
    if last < 1:
        raise ValueError("a rehearsal needs a machine with at least two GPUs")
    nbytes = min(128 * MIB, 2048 * MIB // (last + 1))
    pair = plan_transfer(topology, 0, last, 1 << 36).bound_gb_per_s
    all_ = plan_broadcast(topology, 0, 1 << 36).bound_gb_per_s
    if pace is None:
        pace = min(nbytes / _SECONDS / pair, _MOST_BYTES_A_SECOND / (all_ * last)) / 1e9
    order = fastest_chain(topology)
    plain = topology.rate(0, last)
    chained = min(itertools.starmap(topology.rate, itertools.pairwise(order)))
    with Fabric.rehearse(topology, pace) as fabric:
        stage = Stage(fabric, pace, nbytes)
        stage.transfer(share=1 / 16)  # which makes the relays' buffers
        # The slow ways move less, and so take about as long.
        runs = [
            (f"GPU 0 to {last}", pair, stage.transfer()),
            (
                f"GPU 0 to {last}, a plain copy",
                pair,
                stage.transfer("direct", min(1, plain / pair)),
            ),
            ("broadcast", all_, stage.broadcast()),
            ("broadcast, a pipelined chain", all_, stage.chain(order, min(1, chained / all_))),
        ]
    return (
        pace,
        nbytes,
        [Rehearsed(name, rate, bound, intact) for name, bound, (rate, intact) in runs],
    )
