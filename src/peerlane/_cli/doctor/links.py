"""Sends patterns over each link, and sets what arrives against what the driver advertises."""

import itertools
import os
import time
from collections.abc import Iterator, Mapping

from peerlane._cli.doctor.check import Check, Status, failure
from peerlane._devices import links
from peerlane._devices.cuda import gpus
from peerlane._devices.cuda.facts import Ports
from peerlane._devices.device import Device
from peerlane._devices.host import host_device, host_near
from peerlane._devices.links import Pair, Probe
from peerlane._errors import DeviceError

_LARGEST_BATCH = 8
_HANGS_BORNE = 3
_RETRY = "see nvidia-smi and dmesg, and try again while nothing else uses the GPUs"


def between_hosts(nodes: int) -> Iterator[Check]:
    for a, b in itertools.combinations(map(host_device, range(max(2, nodes))), 2):
        yield _plain(f"{a} <-> {b}", _probes([(a, b)])[a, b])


def of_gpus(found: list[Device], ports: Mapping[Device, Ports]) -> Iterator[Check]:
    uplinks = [(gpu, host_near(gpu)) for gpu in found]
    pairs = list(itertools.combinations(found, 2))
    switched_off = os.environ.get("PEERLANE_P2P") == "0"
    advertised = [pair for pair in pairs if links.is_offered(*pair)]
    probes = _probes(uplinks) | _probes([] if switched_off else advertised)
    for uplink in uplinks:
        yield _plain(f"{uplink[0]} <-> host", probes.get(uplink))
    for a, b in pairs:
        name, kind = f"{a} <-> {b}", _kind(a, b, ports)
        hops = (probes.get((end, host_near(end)), Probe()) for end in (a, b))
        staged = min(rate for hop in hops for rate in hop.gb_per_s)
        if (a, b) not in advertised:
            rate = f", at up to {staged:.1f} GB/s" if staged else ""
            detail = f"{kind}peer access not advertised; staged through the host{rate}"
            fix = (
                "most GeForce cards have no peer access, nor do many pairs across two processors; "
                "give the busiest pairs GPUs that have (see peerlane topo)"
            )
            yield Check(name, Status.WARNING, detail, fix)
        elif switched_off:
            detail = f"{kind}peer access advertised, but turned off and so not tested"
            yield Check(name, Status.WARNING, detail, "unset PEERLANE_P2P")
        else:
            yield judge_peers(name, kind, probes.get((a, b)), staged)


def judge_peers(name: str, kind: str, probe: Probe | None, staged_gb_per_s: float) -> Check:
    plain = _plain(name, probe)
    if probe is None or probe.fault or probe.untested:
        detail = f"{kind}peer access advertised, but {plain.detail}"
        return Check(name, plain.status, detail, plain.fix)
    detail = f"{kind}peer access advertised and {plain.detail}"
    if min(probe.gb_per_s) < staged_gb_per_s / 2:  # one small copy is no finer a measure than this
        fix = "check ACS and the IOMMU; after fabric.calibrate(), transfers take the faster route"
        detail += f", where staging could reach {staged_gb_per_s:.1f}"
        return Check(name, Status.WARNING, detail, fix)
    return Check(name, Status.OK, detail)


def _plain(name: str, probe: Probe | None) -> Check:
    if probe is None:
        fix = "repair the links that failed, or choose the GPUs to test with CUDA_VISIBLE_DEVICES"
        return Check(name, Status.UNKNOWN, "not tested, as too many others failed", fix)
    if probe.fault:
        return failure(name, probe.fault, _RETRY)
    if probe.untested:
        return Check(name, Status.UNKNOWN, f"not tested: {probe.untested}", _RETRY)
    there, back = probe.gb_per_s
    return Check(name, Status.OK, f"verified: {there:.1f} GB/s, {back:.1f} back")


def _probes(pairs: list[Pair]) -> dict[Pair, Probe]:
    """Gives up once broken links have cost a few timeouts: 16 GPUs have 120 pairs to wait for.

    Each batch costs a process, so they start small and grow while all goes well.
    """
    patience: float = _HANGS_BORNE * links.probe_seconds()
    found: dict[Pair, Probe] = {}
    size = 1
    while patience > 0 and (batch := pairs[len(found) : len(found) + size]):
        start = time.monotonic()
        try:
            probes = links.probe(batch, afresh=True)
        except DeviceError as error:  # it does not say whose fault it is
            if len(batch) > 1:
                size = 1
                continue
            probes = [Probe(fault=str(error))]
        found |= zip(batch, probes, strict=True)
        if any(probe.fault for probe in probes):
            patience -= time.monotonic() - start
        else:
            size = min(4 * size, _LARGEST_BATCH)
    return found


def _kind(a: Device, b: Device, ports: Mapping[Device, Ports]) -> str:
    kind = ports[a].kind_to(gpus.backend_of(b).facts, ports[b]) if ports else None
    return f"{kind}, " if kind else ""
