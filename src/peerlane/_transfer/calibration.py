"""Measures links with real transfers, one at a time."""

import contextlib
import itertools
import time
from collections.abc import Callable, Sequence

from peerlane._arguments import KIB, MIB
from peerlane._arrays.buffer import P2PBuffer
from peerlane._devices import links
from peerlane._devices.device import Device
from peerlane._devices.host import host_near
from peerlane._memory.pool import DeviceBufferPool
from peerlane._transfer.machine import Link, Machine
from peerlane._transfer.transfer import Transfer

Copy = Callable[[P2PBuffer, P2PBuffer, str], Transfer]

_LARGEST = 64 * MIB
_ENOUGH_SECONDS = 0.01
_CLEARLY_FASTER = 1.2


def calibrate(machine: Machine, devices: Sequence[Device], copy: Copy) -> None:
    pairs = list(itertools.permutations(devices, 2))
    pairs += [
        link
        for device in devices
        if not device.capabilities.host_accessible
        for link in ((host_near(device), device), (device, host_near(device)))
    ]
    machine.detector.capabilities(pairs)
    rates: dict[Link, float] = {}
    faster_staged: dict[Link, str] = {}
    with contextlib.ExitStack() as stack:
        ends = dict.fromkeys(itertools.chain(*pairs))
        pools = [stack.enter_context(DeviceBufferPool(end)) for end in ends]
        buffers = {
            pool.device: stack.enter_context(pool.allocate(_LARGEST, pinned=True)) for pool in pools
        }
        for a, b in pairs:
            if not machine.detector.connect(a, b).direct:
                continue
            rates[a, b] = direct = _rate(copy, buffers[a], buffers[b], "direct")
            if links.are_peers(a, b) and not a.capabilities.host_accessible:
                staged = _rate(copy, buffers[a], buffers[b], "host_staged")
                if staged > _CLEARLY_FASTER * direct:
                    rates[a, b] = staged
                    faster_staged[a, b] = (
                        f"staging measured {staged:.3g} GB/s, and the direct link {direct:.3g}"
                    )
    machine.learn(rates, faster_staged)


def _rate(copy: Copy, source: P2PBuffer, target: P2PBuffer, kind: str) -> float:
    """The size grows until a copy takes long enough to be timed. The best of three counts."""

    def seconds(nbytes: int) -> float:
        start = time.perf_counter()
        copy(source[:nbytes], target, kind).result()
        return time.perf_counter() - start

    nbytes = 64 * KIB
    seconds(1)  # which builds the route
    while (first := seconds(nbytes)) < _ENOUGH_SECONDS and nbytes < _LARGEST:
        nbytes *= 4
    return nbytes / min(first, seconds(nbytes), seconds(nbytes)) / 1e9
