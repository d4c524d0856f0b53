"""What a scheduler has done."""

from dataclasses import dataclass

from peerlane._devices.device import Device


@dataclass(frozen=True)
class LinkStatistics:
    """These are the counters of one direction of one link. Each hop of a transfer counts."""

    source: Device
    """The link starts at this device."""
    target: Device
    """The link ends at this device."""
    bytes: int
    """This many bytes have crossed the link."""
    utilization: float
    """The link was copying for this share of the scheduler's life, from 0 to 1."""
    busy_seconds: float = 0.0
    """The link was copying for this many seconds."""


@dataclass(frozen=True)
class PairStatistics:
    """These are the counters of the transfers from one device to another, by any route."""

    source: Device
    """The transfers read from this device."""
    target: Device
    """The transfers wrote to this device."""
    direct: bool
    """This is true if the two devices have a direct link."""
    transfers: int
    """This many transfers have succeeded."""
    bytes: int
    """Those transfers have moved this many bytes."""


@dataclass(frozen=True)
class TransferStatistics:
    """These are the counters of a scheduler, since it was made."""

    transfers: int
    """This many transfers have succeeded."""
    bytes: int
    """This many bytes have reached targets, also in transfers that are running or have failed."""
    active: int
    """This many transfers are running now."""
    queued: int
    """This many transfers are waiting to start."""
    failed: int
    """This many transfers have failed."""
    cancelled: int
    """This many transfers have been cancelled."""
    average_gb_per_s: float
    """This is `bytes` divided by `busy_seconds`, in GB/s."""
    peak_gb_per_s: float
    """This is the rate of the best 10 ms, in GB/s."""
    links: tuple[LinkStatistics, ...]
    """There is one entry for each direction of each link that was used."""
    pairs: tuple[PairStatistics, ...]
    """There is one entry for each source and target device that were used."""
    busy_seconds: float = 0.0
    """At least one transfer was running for this many seconds."""
