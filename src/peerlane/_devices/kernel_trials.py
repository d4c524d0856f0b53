"""Decides whether the kernels may be used on a link, by trying them in the probe process.

A kernel that faults ruins its context, so none is ever tried in this process.
"""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

from peerlane._arguments import setting
from peerlane._devices import links
from peerlane._devices.cuda import gpus, kernels, probing
from peerlane._devices.device import Device
from peerlane._devices.host import host_device
from peerlane._devices.links import Pair
from peerlane._devices.probe_cache import ProbeCache
from peerlane._errors import DeviceError


class Verdict(NamedTuple):
    obstacle: str | None = None
    """Why the kernels must not be used."""
    is_fault: bool = False
    """Whether they were tried and failed."""


_verdicts: dict[Pair, Verdict] = {}


def are_turned_off() -> bool:
    return setting("PEERLANE_KERNELS", 0) == 0


def verdict(source: Device, target: Device) -> Verdict:
    """Judges a direct link with a GPU at one end or both. The first call may take seconds."""
    pair = _pair(source, target)
    if are_turned_off():
        return Verdict("PEERLANE_KERNELS=0 turns kernels off")
    if not all(gpus.backend_of(end).facts.takes_batches for end in pair if end.kind == "cuda"):
        return Verdict("this driver gives kernels other addresses for pinned memory")
    if pair not in _verdicts:
        cache = _cache()
        if not _recall(cache, pair):
            with cache.turn(probing.START_SECONDS):  # the ranks of a job all come here at once
                if not _recall(cache, pair):
                    others = [each for each in _companions(pair) if not _recall(cache, each)]
                    _try(list(dict.fromkeys([pair, *others])), cache)
    return _verdicts[pair]


def try_afresh(pairs: Sequence[Pair]) -> dict[Pair, Verdict]:
    """Tries the pairs whatever is known of them, up to the first that fails."""
    return _try([_pair(*pair) for pair in pairs], _cache())


def _pair(a: Device, b: Device) -> Pair:
    """A trial goes both ways, and to a kernel all pinned memory is alike."""
    first, *second = sorted((end for end in (a, b) if end.kind == "cuda"), key=lambda end: end.id)
    return first, second[0] if second else host_device(0)


def _companions(pair: Pair) -> list[Pair]:
    """Starting the process takes longer than trying what is likely to be asked for later."""
    gpu = pair[0]
    return [(gpu, gpu), (gpu, host_device(0)), *(links.sound_peers() * links.are_peers(*pair))]


def _cache() -> ProbeCache:
    return ProbeCache("kernels", zlib.crc32(kernels.ptx()))


def _recall(cache: ProbeCache, pair: Pair) -> bool:
    match cache.read(*pair):
        case [None]:
            _verdicts.setdefault(pair, Verdict())
        case [str(fault)]:
            again = "an earlier process found that, and peerlane doctor tries again"
            _verdicts.setdefault(pair, Verdict(f"{fault}; {again}", is_fault=True))
    return pair in _verdicts


def _try(pairs: list[Pair], cache: ProbeCache) -> dict[Pair, Verdict]:
    """Judges at least the first pair. A process in which a kernel has failed is not used again."""
    found: dict[Pair, Verdict] = {}
    ids = (end.uuid or end.id for pair in pairs for end in pair)
    try:
        with probing.probe_process("kernels", *ids) as helper:
            for pair in pairs:
                if obstacle := helper.report(probing.START_SECONDS):
                    found[pair] = _untried(obstacle)
                    continue
                try:
                    fault = helper.report(links.probe_seconds())
                    cache.write(*pair, [fault])
                except TimeoutError:  # perhaps only a busy GPU, so it is not kept for others
                    seconds = links.probe_seconds()
                    fault = f"a kernel did not end within {seconds} s (PEERLANE_PROBE_TIMEOUT)"
                found[pair] = Verdict(fault, is_fault=bool(fault))
                if fault:
                    break
    except (DeviceError, OSError) as error:
        cause = "the driver did not start in time" if isinstance(error, TimeoutError) else error
        if len(found) < len(pairs):
            found[pairs[len(found)]] = _untried(cause)
    _verdicts.update(found)
    return found


def _untried(cause: object) -> Verdict:
    return Verdict(f"the kernels could not be tried ({cause})")
