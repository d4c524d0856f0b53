"""How a transfer travels, and why."""

import enum
from dataclasses import dataclass


class TransferKind(enum.StrEnum):
    """Names the ways in which a transfer can travel. Pass a member or its string as `strategy`."""

    AUTO = enum.auto()
    """Peerlane chooses among the other kinds. This is the default."""
    DIRECT = enum.auto()
    """The bytes are copied once, over the link between the two devices."""
    HOST_STAGED = enum.auto()
    """The bytes are copied twice, in a pipeline through a few chunks of host memory."""
    STREAMING = enum.auto()
    """The chunks land in order, and each part of the target is usable once it has landed."""
    MEMORY_MAPPED = enum.auto()
    """The bytes go to, from or through a mapped file, without making the file resident."""
    MULTIPATH = enum.auto()
    """The bytes take several routes at once, or are relayed by other GPUs."""


@dataclass(frozen=True)
class Route:
    """A route is one path of a `Plan`, or one tree of a broadcast, with its share of the rate."""

    edges: tuple[tuple[str, str, str], ...]
    """The hops as `(source id, target id, kind of link)`, each after the hop that feeds it."""
    gb_per_s: float
    """The rate that this route contributes to the plan, in GB/s."""


@dataclass(frozen=True)
class Plan:
    """A plan says which routes a transfer takes, how fast it should be, and why.

    Get one from `plan_transfer`, `plan_broadcast` or `Transfer.plan`. Its rates are estimates from
    the rates of the links, and not measurements of the transfer.
    """

    kind: TransferKind
    """The way in which the bytes travel."""
    routes: tuple[Route, ...]
    """The routes that share the bytes, in proportion to their rates."""
    gb_per_s: float
    """The estimated rate over all routes together, in GB/s."""
    bound_gb_per_s: float
    """The rate that no plan can exceed on this topology, in GB/s."""
    chunk_size: int
    """The size of a chunk in bytes. It is 0 in plans from `plan_transfer` and `plan_broadcast`."""
    reason: str
    """An explanation of why this plan was chosen, for people to read."""
    nbytes: int = 0
    """The number of bytes that the plan was made for, or 0 if it does not depend on the size."""
    latency: float = 0.0
    """The estimated seconds that it takes to start the routes and to fill their pipelines."""
    bottleneck: tuple[tuple[str, str], ...] = ()
    """The saturated links that limit the rate, each by the names of its two `Topology.nodes`."""
    baseline_gb_per_s: float = 0.0
    """The rate of a plain copy, or of a chain through a broadcast's targets; 0 if there is none."""
    widest_gb_per_s: float = 0.0
    """The rate that a large transfer would get. A small one may take fewer routes."""
    attainable_gb_per_s: float = 0.0
    """The bound, or a lower proven limit if a broadcast's targets have to share links."""

    @property
    def seconds(self) -> float:
        """The estimated time for `nbytes`, including `latency`. It is 0 if `nbytes` is 0."""
        return self.latency + self.nbytes / self.gb_per_s / 1e9 if self.nbytes else 0.0
