"""The topology of this machine."""

import itertools

from peerlane._devices import registry
from peerlane._devices.cuda import facts, gpus
from peerlane._devices.device import Device
from peerlane._topology.detector import P2PCapabilityDetector
from peerlane._topology.generations import PCIE_LANE
from peerlane._topology.model import Graph
from peerlane._topology.probed import probed
from peerlane._topology.survey import Survey
from peerlane._topology.wiring import Overrides, wired


def detect(overrides: Overrides) -> Graph:
    devices = registry.select(None)
    if devices[0].capabilities.host_accessible:
        with P2PCapabilityDetector() as detector:
            return probed(devices, detector)
    return wired(_survey(devices), overrides)


def _survey(devices: list[Device]) -> Survey:
    cards = [gpus.backend_of(device).facts for device in devices]
    survey = Survey(gpus=[card.index for card in cards], model=cards[0].name)
    for card, device in zip(cards, devices, strict=True):
        if device.capabilities.numa_node is not None:
            survey.sockets[card.index] = str(device.capabilities.numa_node)
    for a, b in itertools.permutations(cards, 2):
        survey.p2p[a.index, b.index] = a.reaches(b)

    ports = facts.ports(cards)
    if ports is None:
        survey.notes.append(
            "NVML does not answer, so NVLinks and PCIe switches are unknown; "
            "it needs the package nvidia-ml-py and the driver's libnvidia-ml.so.1"
        )
        return survey
    survey.switched = any(None in port.nvlink_ends for port in ports)
    for card, port in zip(cards, ports, strict=True):
        if port.c2c_gb_per_s:
            survey.pcie_rates[card.index] = port.c2c_gb_per_s
        elif port.pcie_version in PCIE_LANE and port.pcie_lanes:
            survey.pcie_rates[card.index] = port.pcie_lanes * PCIE_LANE[port.pcie_version]
        survey.pcie_paths |= {(card.index, other): path for other, path in port.pcie_paths.items()}
    for (a, ours), (b, theirs) in itertools.permutations(zip(cards, ports, strict=True), 2):
        if kind := ours.kind_to(b, theirs):
            survey.kinds[a.index, b.index] = kind
    return survey
