"""How a transfer travels, and why."""

import enum
from dataclasses import dataclass


class TransferKind(enum.StrEnum):
    AUTO = enum.auto()
    """The best of the others."""
    DIRECT = enum.auto()
    """One copy over the link between the two devices."""
    HOST_STAGED = enum.auto()
    """Two copies, pipelined through a few chunks of host memory."""
    STREAMING = enum.auto()
    """In order, with each part of the target usable as soon as it has landed."""
    MEMORY_MAPPED = enum.auto()
    """To, from or through a mapped file, none of which becomes resident."""
    MULTIPATH = enum.auto()
    """Over several routes at once. No pair of devices has them yet."""


@dataclass(frozen=True)
class Route:
    """A chain of links, each as `(source id, target id, kind of link)`."""

    edges: tuple[tuple[str, str, str], ...]
    gb_per_s: float


@dataclass(frozen=True)
class Plan:
    """The routes of a transfer. Its rates are estimates, from the probes of their links."""

    kind: TransferKind
    routes: tuple[Route, ...]
    gb_per_s: float
    bound_gb_per_s: float
    """The rate of the best route there is."""
    chunk_size: int
    reason: str
    nbytes: int = 0

    @property
    def seconds(self) -> float:
        return self.nbytes / self.gb_per_s / 1e9 if self.nbytes else 0.0
