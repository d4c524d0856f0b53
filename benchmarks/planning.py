"""How long a broadcast takes to plan, against the time allowed for it."""

import statistics
import time
from collections.abc import Iterator

import peerlane as pl
from benchmarks import machines
from benchmarks.timing import GIB, ROUNDS, Row, duration


def broadcast_planning(fabric: pl.Fabric) -> Iterator[Row]:
    """Each round has a new topology, so no plan is cached. The first loads the solver."""

    def seconds(text: str) -> float:
        topology = pl.Topology.parse(text)
        start = time.perf_counter()
        pl.plan_broadcast(topology, 0, GIB)
        return time.perf_counter() - start

    for name, text, allowed in (
        ("a DGX-1's 8 GPUs", machines.dgx1(), 0.05),
        ("72 GPUs behind switches", machines.switched(72), 1.0),
    ):
        seconds(text)
        ours = statistics.median(seconds(text) for _ in range(ROUNDS))
        work, limit = f"planning a broadcast to {name}", f"{allowed * 1e3:g} ms"
        yield Row(work, duration(ours), "the time allowed", limit, ours / allowed, at_most=1)
