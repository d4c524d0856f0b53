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
    """Over several routes at once, or through other GPUs."""


@dataclass(frozen=True)
class Route:
    """A path or a tree of `(source id, target id, kind of link)`, parents first, and its share."""

    edges: tuple[tuple[str, str, str], ...]
    gb_per_s: float


@dataclass(frozen=True)
class Plan:
    """The routes of a transfer. Its rates are estimates, from those of their links."""

    kind: TransferKind
    routes: tuple[Route, ...]
    gb_per_s: float
    bound_gb_per_s: float
    """The rate that no schedule can beat on this wiring."""
    chunk_size: int
    reason: str
    nbytes: int = 0
    latency: float = 0.0
    """The seconds that it takes to start the routes and to fill their pipelines."""
    bottleneck: tuple[tuple[str, str], ...] = ()
    """The full wires that hold the rate down, each by the names of its two nodes."""
    baseline_gb_per_s: float = 0.0
    """The rate of a plain copy, or of a chain through a broadcast's targets; 0 if there is none."""
    widest_gb_per_s: float = 0.0
    """The rate of the plan that a large transfer gets."""
    attainable_gb_per_s: float = 0.0
    """The bound, or less where it is proved that targets which share wires cannot all have it."""

    @property
    def seconds(self) -> float:
        return self.latency + self.nbytes / self.gb_per_s / 1e9 if self.nbytes else 0.0
