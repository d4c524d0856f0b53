"""Probes links, each in the place where that is safe, and enables them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from peerlane._arguments import setting
from peerlane._devices import pattern, system
from peerlane._devices.cuda import driver, facts, gpus, scouting
from peerlane._devices.device import Device
from peerlane._errors import DeviceError, OutOfMemoryError

Pair: TypeAlias = tuple[Device, Device]

_COPY_SECONDS = 5


@dataclass(frozen=True)
class Probe:
    """What happened to the patterns that were sent over a link, both ways."""

    gb_per_s: tuple[float, float] = (0.0, 0.0)
    fault: str | None = None
    """Why the link must not be used, and the remedy."""
    offered: bool = True
    """If not, the fault is no surprise."""
    tested: bool = True


_UNTESTED = Probe((10.0, 10.0), tested=False)


_scouted: dict[Pair, Probe] = {}  # a scout takes a second or more, so its findings are kept


def probe_seconds() -> int:
    return setting("PEERLANE_PROBE_TIMEOUT", 1) or _COPY_SECONDS


def are_peers(a: Device, b: Device) -> bool:
    """Whether the two have a link of their own, around which staging can lead."""
    return a != b and a.kind == b.kind


def kind(source: Device, target: Device) -> str:
    ends = [None if _is_host(end) else gpus.backend_of(end).facts for end in (source, target)]
    return facts.link_kind(*ends) if any(ends) else "host memory"


def probe(pairs: Sequence[Pair]) -> list[Probe]:
    """Raises `DeviceError` only for a link that nothing can replace."""
    found: dict[Pair, Probe] = {}
    alike: dict[object, Probe | None] = {}
    for a, b in pairs:
        # Host devices on the same NUMA nodes have the same link.
        key = tuple(end.capabilities.numa_node if _is_host(end) else end for end in (a, b))
        if probe := alike.setdefault(key, alike.get(key) or _probe_here(a, b)):
            found[a, b] = probe
    while left := [pair for pair in pairs if pair not in found]:
        _scout(left, found)
    for (a, b), probe in found.items():
        if probe.fault and not are_peers(a, b):
            raise DeviceError(f"cannot copy between {a} and {b}: {probe.fault}")
    return [found[pair] for pair in pairs]


def enable(a: Device, b: Device) -> str | None:
    """Opens a sound link both ways, or says why it stays shut."""
    if not are_peers(a, b) or _is_host(a):
        return None
    try:
        gpus.backend_of(a).reach(gpus.backend_of(b))
        gpus.backend_of(b).reach(gpus.backend_of(a))
    except driver.DriverError as error:
        if error.code == driver.TOO_MANY_PEERS:
            return "one of the two has as many peers as the driver allows; connect busy pairs first"
        return f"peer access cannot be enabled: {error}"
    return None


def _is_host(device: Device) -> bool:
    return device.capabilities.host_accessible


def _probe_here(a: Device, b: Device) -> Probe | None:
    backends = [gpus.backend_of(end) for end in (a, b) if not _is_host(end)]
    if (a, b) in _scouted:
        return _scouted[a, b]
    if backends and are_peers(a, b):
        first, second = (backend.facts for backend in backends)
        if first.reaches(second) and second.reaches(first):
            return None
        return Probe(fault="the driver offers no peer access between them", offered=False)
    if not all(backend.is_in_use() for backend in backends):
        return None
    try:
        with pattern.Range(a, b) as test_range:
            return _judge(a, b, test_range.rates())
    except OSError as error:
        raise DeviceError(
            f"cannot probe the link between {a} and {b}: {error.strerror}; "
            "check the limits on memory and open files (ulimit -a)"
        ) from error
    except OutOfMemoryError:
        if not backends:
            raise
        return _UNTESTED  # a full GPU is just the one from which people want to offload


def _scout(pairs: list[Pair], found: dict[Pair, Probe]) -> None:
    """Adds at least one of the pairs to `found`. A scout that meets trouble is not used again."""
    seconds = probe_seconds()
    pair, copying = pairs[0], False
    try:
        with scouting.scout(*(end.uuid or end.id for pair in pairs for end in pair)) as scout:
            for pair in pairs:
                copying = False
                scout.report(scouting.START_SECONDS)
                copying = True
                _keep(pair, _judge(*pair, scout.report(seconds)), found)
    except TimeoutError:
        if copying:
            hang = f"a test copy did not end within {seconds} s (PEERLANE_PROBE_TIMEOUT)"
            _keep(pair, Probe(fault=f"{hang}. {_likely_cause(*pair)}"), found)
        else:
            found[pair] = Probe(fault="the driver hung before the probe; see nvidia-smi and dmesg")
    except (DeviceError, OSError) as error:
        found[pair] = Probe(fault=f"the link could not be probed: {error}")


def _keep(pair: Pair, probe: Probe, found: dict[Pair, Probe]) -> None:
    found[pair] = _scouted[pair] = probe
    _scouted[pair[::-1]] = Probe(probe.gb_per_s[::-1], probe.fault)


def _judge(a: Device, b: Device, rates: list[float | None]) -> Probe:
    there, back = rates
    if there is None or back is None:
        return Probe(fault=f"a test pattern arrived damaged. {_likely_cause(a, b)}")
    return Probe((there, back))


def _likely_cause(a: Device, b: Device) -> str:
    if _is_host(a) or not are_peers(a, b):
        return "Suspect the hardware, and see dmesg"
    if any(system.iommu_translates(gpus.backend_of(end).facts.bus_id) for end in (a, b)):
        return "The IOMMU translates their addresses, which is the likely cause: boot with iommu=pt"
    return (
        "Likely causes are an IOMMU (boot with iommu=pt), PCIe ACS (turn it off in the firmware) "
        "or a driver that offers peer access on cards without it (update it)"
    )
