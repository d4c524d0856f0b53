"""Probes links, each in the place where that is safe, and enables them."""

import contextlib
import itertools
import os
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import TypeAlias

from peerlane._arguments import setting
from peerlane._devices import pattern, system
from peerlane._devices.cuda import driver, facts, gpus, probing
from peerlane._devices.device import Device
from peerlane._devices.polling import poll
from peerlane._devices.probe_cache import ProbeCache
from peerlane._errors import DeviceError, OutOfMemoryError, starting_threads

Pair: TypeAlias = tuple[Device, Device]

_COPY_SECONDS = 5
_GUESSED_RATES = 10.0, 10.0


@dataclass(frozen=True)
class Probe:
    """What happened to the patterns that were sent over a link, both ways."""

    gb_per_s: tuple[float, float] = (0.0, 0.0)
    fault: str | None = None
    """Why the link must not be used, and the remedy."""
    offered: bool = True
    """If not, the fault is no surprise."""
    untested: str | None = None
    """Why no pattern was sent. That is no fault: the link is used, and its rate is a guess."""


TRUSTED = Probe(_GUESSED_RATES, untested="PEERLANE_P2P=trust skips the probe")

_probed: dict[Pair, Probe] = {}  # a probe process takes a second or more, so its findings are kept


def is_trusted(a: Device, b: Device) -> bool:
    """Whether the user takes the driver's word for the link between these two."""
    return os.environ.get("PEERLANE_P2P") == "trust" and is_offered(a, b)


def is_offered(a: Device, b: Device) -> bool:
    """Whether they are two GPUs between which the driver offers peer access."""
    if not are_peers(a, b) or a.kind != "cuda":
        return False
    first, second = gpus.backend_of(a).facts, gpus.backend_of(b).facts
    return first.reaches(second) and second.reaches(first)


def sound_peers() -> list[Pair]:
    """Returns the pairs of GPUs whose link is known to carry patterns, each pair once."""
    sound = [pair for pair, probe in _probed.copy().items() if not (probe.fault or probe.untested)]
    return [(a, b) for a, b in sound if is_offered(a, b) and a.id < b.id]


def probe_seconds() -> int:
    return setting("PEERLANE_PROBE_TIMEOUT", 1) or _COPY_SECONDS


def are_peers(a: Device, b: Device) -> bool:
    """Whether the two have a link of their own, around which staging can lead."""
    return a != b and a.kind == b.kind


def kind(source: Device, target: Device) -> str:
    ends = [None if _is_host(end) else gpus.backend_of(end).facts for end in (source, target)]
    return facts.link_kind(*ends) if any(ends) else "host memory"


def probe(pairs: Sequence[Pair], *, afresh: bool = False) -> list[Probe]:
    """Raises `DeviceError` only for a link that nothing can replace.

    `afresh` probes these pairs alone, whatever other processes have found.
    """
    found: dict[Pair, Probe] = {}
    alike: dict[object, Probe | None] = {}
    for a, b in pairs:
        # Host devices on the same NUMA nodes have the same link.
        key = tuple(end.capabilities.numa_node if _is_host(end) else end for end in (a, b))
        if probe := alike.setdefault(key, alike.get(key) or _probe_here(a, b)):
            found[a, b] = probe
    if left := [pair for pair in pairs if pair not in found]:
        found |= _probe_elsewhere(left, afresh)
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


def probe_enabled(a: Device, b: Device) -> Probe:
    """Probes peers in this process, as a last resort: a copy that hangs here never ends."""
    outcome: Future[Probe] = Future()
    is_copying = threading.Event()

    def send_patterns() -> None:
        try:
            with pattern.Range(a, b) as test_range:
                is_copying.set()
                probe = _judge(a, b, test_range.rates())
        except Exception as error:
            probe = _failed(error) if is_copying.is_set() else _untested(error)
        outcome.set_result(probe)

    with starting_threads():
        threading.Thread(target=send_patterns, name="peerlane-probe", daemon=True).start()
    poll(lambda: is_copying.is_set() or outcome.done())
    probe = outcome.result() if poll(outcome.done, probe_seconds()) else _hung(a, b)
    _keep((a, b), probe, {})
    return probe


def _is_host(device: Device) -> bool:
    return device.capabilities.host_accessible


def _probe_here(a: Device, b: Device) -> Probe | None:
    backends = [gpus.backend_of(end) for end in (a, b) if not _is_host(end)]
    if (a, b) in _probed:
        return _probed[a, b]
    if backends and are_peers(a, b):
        if is_offered(a, b):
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
        # A full GPU is just the one from which people want to offload.
        return _untested("the GPU has no memory for it")


def _probe_elsewhere(wanted: list[Pair], afresh: bool) -> dict[Pair, Probe]:
    """Takes what other processes have found, and probes the rest in a helper process."""
    cache, found = ProbeCache(), dict[Pair, Probe]()

    def unknown(pairs: list[Pair]) -> list[Pair]:
        for pair in pairs:
            if not afresh and pair not in found and (probe := _recall(cache, *pair)):
                _keep(pair, probe, found)
        return [pair for pair in pairs if pair not in found]

    if unknown(wanted):
        with cache.turn(probing.START_SECONDS):  # the ranks of a job all come here at once
            # Starting a probe process takes longer than probing all that may be asked for later.
            others = _other_peers(wanted) if unknown(wanted) and not afresh else []
            while left := unknown(wanted):
                _probe_process(left + unknown(others), found, cache)
                others = []  # each link that hangs costs a timeout
    return {pair: found[pair] for pair in wanted}


def _other_peers(wanted: list[Pair]) -> list[Pair]:
    if not any(are_peers(*pair) for pair in wanted):
        return []
    known = set(map(frozenset, [*wanted, *_probed]))
    pairs = itertools.combinations(gpus.visible(), 2)
    return [pair for pair in pairs if is_offered(*pair) and frozenset(pair) not in known]


def _probe_process(pairs: list[Pair], found: dict[Pair, Probe], cache: ProbeCache) -> None:
    """Adds at least the first pair to `found`. A process whose copy fails is not used again."""
    try:
        with probing.probe_process(
            "links", *(end.uuid or end.id for pair in pairs for end in pair)
        ) as probe_process:
            for pair in pairs:
                if obstacle := probe_process.report(probing.START_SECONDS):
                    _keep(pair, _untested(obstacle), found)
                    continue
                try:
                    rates = probe_process.report(probe_seconds())
                except TimeoutError:
                    _remember(cache, *pair, [None, None], hung_for=probe_seconds())
                    return _keep(pair, _hung(*pair), found)
                except DeviceError as error:
                    return _keep(pair, _failed(error), found)
                _remember(cache, *pair, rates)
                _keep(pair, _judge(*pair, rates), found)
    except (DeviceError, OSError) as error:
        cause = "the driver did not start in time" if isinstance(error, TimeoutError) else error
        for pair in pairs:
            if pair not in found:
                _keep(pair, _untested(cause), found)


def _keep(pair: Pair, probe: Probe, found: dict[Pair, Probe]) -> None:
    found[pair] = probe
    if not probe.untested or are_peers(*pair):  # others can be probed here, once they are in use
        _probed[pair] = probe
        _probed[pair[::-1]] = replace(probe, gb_per_s=probe.gb_per_s[::-1])


def _remember(
    cache: ProbeCache, a: Device, b: Device, rates: list[float | None], hung_for: int = 0
) -> None:
    if all(rates) or are_peers(a, b):  # a fault of another link would stop every later process
        cache.write(a, b, [rates, hung_for])
        cache.write(b, a, [rates[::-1], hung_for])


def _recall(cache: ProbeCache, a: Device, b: Device) -> Probe | None:
    with contextlib.suppress(TypeError, ValueError):
        rates, hung_for = cache.read(a, b)
        if 0 < hung_for < probe_seconds():  # this process would wait longer
            return None
        rates = [None if rate is None else float(rate) for rate in rates]
        probe = _hung(a, b) if hung_for else _judge(a, b, rates)
        if probe.fault:
            again = "An earlier process found that; peerlane doctor probes again"
            return Probe(fault=f"{probe.fault}. {again}")
        return probe if all(rate > 0 for rate in probe.gb_per_s) else None
    return None


def _untested(cause: object) -> Probe:
    return Probe(_GUESSED_RATES, untested=f"the probe could not run ({cause})")


def _failed(error: Exception) -> Probe:
    return Probe(fault=f"a test copy failed: {error}")


def _hung(a: Device, b: Device) -> Probe:
    hang = f"a test copy did not end within {probe_seconds()} s (PEERLANE_PROBE_TIMEOUT)"
    return Probe(fault=f"{hang}. {_likely_cause(a, b)}")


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
