"""How long routes take: a latency, and then the size at their joint rate.

A copy takes `HOP_SECONDS` to start, and a staged hop is two copies. Routes are started one after
another. A device passes a chunk on only when it has all of it, so depth costs a chunk for each hop.
The figures are assumed, not measured: they only decide where a transfer stops being small.
"""

from typing import NamedTuple

from peerlane._arguments import KIB, MIB
from peerlane._planning.network import Network, Shares, total
from peerlane._topology.graph import Hop

HOP_SECONDS = 5e-6
CHUNK_BYTES = 256 * KIB
LARGE_BYTES = 64 * MIB
"""From here on only the rate counts, since other transfers fill the wires while one starts."""


def latency(hop: Hop) -> float:
    return HOP_SECONDS if hop.direct else 2 * HOP_SECONDS


class Delay(NamedTuple):
    """The latency of some routes, as a function of the size."""

    start: float
    fill: float
    """Seconds for each byte of a chunk."""
    share: float
    """The part of the size that the widest route takes."""

    @classmethod
    def of(cls, network: Network, shares: Shares) -> "Delay":
        topology, start, fill = network.topology, 0.0, 0.0
        for tree in shares:
            # For each node: the starts, the seconds for a byte, and those of the slowest hop.
            at = {network.root: (0.0, 0.0, 0.0)}
            for i, j in tree:
                (starts, byte, slowest), step = at[i], 1e-9 / topology.rate(i, j)
                at[j] = starts + latency(topology.hops[i, j]), byte + step, max(slowest, step)
            start = max(start, *(starts for starts, _, _ in at.values()))
            fill = max(fill, *(byte - slowest for _, byte, slowest in at.values()))
        start += (len(shares) - 1) * HOP_SECONDS
        return cls(start, fill, max(shares.values()) / total(shares))

    def seconds(self, nbytes: int) -> float:
        return self.start + self.fill * min(nbytes * self.share, CHUNK_BYTES) if nbytes else 0.0
