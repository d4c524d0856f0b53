"""Checks of how the GPUs sit in the machine: slots, the IOMMU, ACS and NUMA nodes."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

from peerlane._cli.doctor.check import Check, Status
from peerlane._cli.doctor.pci import PciDevice
from peerlane._devices import system
from peerlane._devices.cuda.facts import Ports

Cards = Mapping[str, PciDevice]
"""GPUs, by the names that findings give them."""

_ASK_THE_HOST = "run peerlane doctor on the host itself, outside any container or virtual machine"
_RESEAT = (
    "look again while the GPU is busy, as some narrow their link when idle; if it stays so, "
    "reseat the card and its riser, and check whether another slot shares its lanes"
)


def pcie(gpu: str, card: PciDevice, ports: Ports | None) -> Check:
    """The narrowest link between a GPU and the processor, against what the GPU can do."""
    name = f"{gpu} PCIe"
    if ports and ports.c2c_gb_per_s:
        detail = f"unused by copies, which take NVLink-C2C at {ports.c2c_gb_per_s:.0f} GB/s"
        return Check(name, Status.OK, detail)
    lanes = card.lanes or (ports and ports.pcie_lanes)
    most = card.most_lanes or (ports and ports.most_pcie_lanes)
    if not lanes or not most:
        return Check(name, Status.UNKNOWN, "the link's width is unknown", _ASK_THE_HOST)
    # A switch is two bridges, with no link between them.
    ends = [card, *card.bridges]
    links = list(zip(ends[::2], ends[1::2], strict=False))
    generations = [end.generation for link in links for end in link if end.generation]
    generation = min(generations, default=card.generation or (ports and ports.pcie_version))
    detail = f"x{lanes} of x{most}" + (f", generation {generation}" if generation else "")
    if lanes < most:
        if links and links[0][1].most_lanes == lanes:
            fix = f"move the card to a slot with {most} lanes, or undo the slot's bifurcation"
            return Check(name, Status.WARNING, f"{detail}; the slot has no more lanes", fix)
        return Check(name, Status.WARNING, detail, _RESEAT)
    for switch, _ in links[1:]:
        if switch.lanes and switch.lanes < lanes:
            detail += f"; the switch above it ({switch}) has an uplink of x{switch.lanes}"
            return Check(name, Status.WARNING, detail, "move the card to a slot of the processor")
    if generation and card.generation and generation < card.generation:
        detail += f"; the card can do generation {card.generation}"
        fix = "use a slot of the card's generation, and check that the firmware does not cap it"
        return Check(name, Status.WARNING, detail, fix)
    return Check(name, Status.OK, detail)


def iommu(cards: Cards, root: Path) -> Check:
    modes = [device.iommu for device in cards.values() or PciDevice.all(root)]
    detail = ", ".join(dict.fromkeys(mode or "unknown" for mode in modes)) or "unknown"
    if len(cards) < 2:
        return Check("IOMMU", Status.OK, f"{detail}; it matters only between GPUs")
    if "translating" in modes:
        affected = ", ".join(gpu for gpu, card in cards.items() if card.iommu == "translating")
        detail = f"translating for {affected}, which can damage or stall peer copies over PCIe"
        fix = (
            "if a link fails or is slow, boot with iommu=pt (on Arm, iommu.passthrough=1); "
            "that gives up the kernel's protection from devices"
        )
        return Check("IOMMU", Status.WARNING, detail, fix)
    if None in modes:
        detail = "unknown, as sysfs does not tell it for every GPU"
        return Check("IOMMU", Status.UNKNOWN, detail, _ASK_THE_HOST)
    if _is_virtual(root):
        detail += " in this virtual machine; the host's is unknown"
        return Check("IOMMU", Status.UNKNOWN, detail, _ASK_THE_HOST)
    return Check("IOMMU", Status.OK, detail)


def acs(cards: Cards, root: Path) -> Check:
    if len(cards) < 2:
        return Check("ACS", Status.OK, "not read; it matters only between GPUs")
    if _is_virtual(root) or not all(card.is_listed for card in cards.values()):
        detail = "unknown, as the machine's PCIe switches cannot be seen from here"
        return Check("ACS", Status.UNKNOWN, detail, _ASK_THE_HOST)
    # Between two root ports, traffic passes through the processor whatever ACS says.
    paths = [card.bridges for card in cards.values() if card.bridges]
    below = Counter(path[-1] for path in paths)
    ports = {port: port.redirects for path in paths if below[path[-1]] > 1 for port in path[:-1]}
    if guilty := [str(port) for port, redirects in ports.items() if redirects]:
        detail = f"on at {', '.join(guilty)}, so peer copies make a detour through the processor"
        fix = (
            "unless virtual machines need it, turn ACS off in the firmware, or boot with "
            f"pci=disable_acs_redir={';'.join(guilty)} (in quotes, for GRUB)"
        )
        return Check("ACS", Status.WARNING, detail, fix)
    if None in ports.values():
        fix = "run peerlane doctor as root, or look for ReqRedir+ under ACSCtl in sudo lspci -vvv"
        return Check("ACS", Status.UNKNOWN, "unknown, as only root can read it", fix)
    detail = "off at the switches between GPUs" if ports else "no two GPUs share a PCIe switch"
    return Check("ACS", Status.OK, detail)


def numa(cards: Cards, root: Path) -> Iterator[Check]:
    nodes, allowed = system.machine_numa_nodes(root), system.numa_nodes(root)
    if len(nodes) < 2:
        yield Check("NUMA", Status.OK, "one node")
        return
    homes = {gpu: system.numa_node_of(str(card), root) for gpu, card in cards.items()}
    detail = f"{len(nodes)} nodes, with memory from {', '.join(map(str, allowed))} allowed"
    for node in sorted(set(homes.values()) - {None}, key=str):
        detail += f"; {', '.join(gpu for gpu in homes if homes[gpu] == node)} on node {node}"
    yield Check("NUMA", Status.OK, detail)
    for gpu, home in homes.items():
        near = cards[gpu].near_processors
        if home is None:
            fix = "update the firmware, or give the virtual machine its host's NUMA layout"
            yield Check(f"{gpu} NUMA", Status.UNKNOWN, "its node is unknown", fix)
        elif home not in allowed or (near and not near & os.sched_getaffinity(0)):
            lacking = "memory" if home not in allowed else "processors"
            detail = f"it is on node {home}, whose {lacking} this process may not use"
            fix = f"start the job with numactl -N {home} -m {home}, or widen its cpuset"
            yield Check(f"{gpu} NUMA", Status.WARNING, detail, fix)


def _is_virtual(root: Path) -> bool:
    return bool(re.search(r"^flags.* hypervisor\b", system.read_text(root / "proc/cpuinfo"), re.M))
