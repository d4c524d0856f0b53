"""What a scheduler has done."""

from dataclasses import dataclass

from peerlane._devices.device import Device


@dataclass(frozen=True)
class LinkStatistics:
    """The traffic on one direction of one link. Each hop of a staged transfer counts."""

    source: Device
    target: Device
    bytes: int
    utilization: float
    """The share of the scheduler's life in which the link was copying, from 0 to 1."""
    busy_seconds: float = 0.0
    """The time in which it was copying."""


@dataclass(frozen=True)
class PairStatistics:
    """The transfers that succeeded from one device to another, by whatever route."""

    source: Device
    target: Device
    direct: bool
    """Whether the two have a direct link."""
    transfers: int
    bytes: int


@dataclass(frozen=True)
class TransferStatistics:
    transfers: int
    """Those that succeeded."""
    bytes: int
    """Landed in targets, also by transfers that are still running or did not finish."""
    active: int
    queued: int
    failed: int
    cancelled: int
    average_gb_per_s: float
    """`bytes` over the time in which any transfer was active."""
    peak_gb_per_s: float
    """The best 10 ms of that time."""
    links: tuple[LinkStatistics, ...]
    pairs: tuple[PairStatistics, ...]
    busy_seconds: float = 0.0
    """The time in which any transfer was active."""
