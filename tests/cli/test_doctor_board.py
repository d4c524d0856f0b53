"""The doctor's reading of sysfs, on machines made of files."""

import os
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from peerlane._cli.doctor import board, host, links
from peerlane._cli.doctor.pci import PciDevice
from peerlane._devices.cuda.facts import Ports
from peerlane._devices.links import Probe

ROOT_PORT, SWITCH = "0000:00:01.0", "0000:01:00.0"
PORTS, GPUS = ("0000:02:08.0", "0000:02:10.0"), ("0000:03:00.0", "0000:04:00.0")


def config(acs_control):
    """Error reporting comes first in the list of extended capabilities, and then ACS."""
    space = bytearray(4096)
    struct.pack_into("<I", space, 0x100, 0x148 << 20 | 1 << 16 | 0x0001)
    struct.pack_into("<IHH", space, 0x148, 1 << 16 | 0x000D, 0x7F, acs_control)
    return bytes(space)


class Machine:
    """Two GPUs below one switch, with nothing wrong."""

    def __init__(self, root):
        self.root, self.devices = root, root / "sys/bus/pci/devices"
        self.devices.mkdir(parents=True)
        for port, gpu in zip(PORTS, GPUS, strict=True):
            self.plug(ROOT_PORT, SWITCH, port, gpu)
            self.set(gpu, vendor="0x10de", numa_node=0, **{"class": "0x030200"})
        self.cards = {f"cuda:{n}": PciDevice.at(gpu, root) for n, gpu in enumerate(GPUS)}

    def plug(self, *path):
        folder = self.root / "sys/devices/pci0000:00"
        for name in path:
            if not (folder := folder / name).exists():
                folder.mkdir(parents=True)
                (self.devices / name).symlink_to(folder)
                self.set(name, current_link_width=16, max_link_width=16, config=config(0))
                self.set(name, max_link_speed="16.0 GT/s PCIe", current_link_speed="2.5 GT/s PCIe")

    def set(self, device, **files):
        for name, value in files.items():
            self.write(self.devices / device / name, value)

    def write(self, path, value):
        (path := self.root / path).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(value if isinstance(value, bytes) else f"{value}\n".encode())


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def says(check, status, words):
    assert check.status == status
    assert words in f"{check.detail} {check.fix}"
    assert bool(check.fix) == (status != "ok")


@pytest.mark.parametrize(
    ("changes", "status", "words"),
    [
        ({}, "ok", "x16 of x16, generation 4"),
        ({GPUS[0]: {"current_link_width": 4}}, "warning", "reseat"),
        ({GPUS[0]: {"current_link_width": 8}, PORTS[0]: {"max_link_width": 8}}, "warning", "bifur"),
        ({GPUS[0]: {"current_link_width": 8, "max_link_width": 8}}, "ok", "x8 of x8"),
        ({SWITCH: {"current_link_width": 4}}, "warning", f"({SWITCH}) has an uplink of x4"),
        ({PORTS[0]: {"max_link_speed": "Unknown"}}, "ok", "generation 4"),
        ({ROOT_PORT: {"max_link_speed": "8 GT/s"}}, "warning", "generation 3; the card can do"),
        ({GPUS[0]: {"current_link_width": 63, "max_link_width": 255}}, "unknown", "unknown"),
    ],
)
def test_the_narrowest_link_above_a_gpu_counts(machine, changes, status, words):
    for device, files in changes.items():
        machine.set(device, **files)
    says(board.pcie("cuda:0", machine.cards["cuda:0"], None), status, words)


def test_nvml_answers_where_sysfs_is_hidden(tmp_path):
    cards = {gpu: PciDevice.at(gpu, tmp_path) for gpu in GPUS}
    says(board.pcie("cuda:0", cards[GPUS[0]], Ports([], 5, 4, 16, {})), "warning", "x4 of x16")
    says(board.iommu(cards, tmp_path), "unknown", "unknown")
    says(board.acs(cards, tmp_path), "unknown", "unknown")


@pytest.mark.parametrize(
    ("kind", "status", "words"),
    [
        (None, "ok", "off"),
        ("identity", "ok", "pass-through"),
        ("DMA", "warning", "iommu=pt"),
        ("DMA-FQ", "warning", "translating for cuda:1,"),
        ("unknown", "unknown", "unknown"),
    ],
)
def test_the_iommu_is_read_from_each_gpus_group(machine, kind, status, words):
    if kind:
        machine.write("sys/kernel/iommu_groups/7/type", kind)
        group = machine.root / "sys/kernel/iommu_groups/7"
        (machine.devices / GPUS[1] / "iommu_group").symlink_to(group)
    says(board.iommu(machine.cards, machine.root), status, words)


@pytest.mark.parametrize(
    ("device", "space", "status", "words"),
    [
        (PORTS[1], config(0x1D), "warning", f"pci=disable_acs_redir={PORTS[1]}"),
        (PORTS[1], config(0x01), "ok", "off"),  # source validation redirects nothing
        (ROOT_PORT, config(0x1D), "ok", "off"),
        (PORTS[1], bytes(256), "ok", "off"),
        (PORTS[1], config(0x1D)[:64], "unknown", "root"),
    ],
    ids=range(5),
)
def test_acs_counts_at_the_switches_between_gpus(machine, device, space, status, words):
    machine.set(device, config=space)
    says(board.acs(machine.cards, machine.root), status, words)


def test_acs_is_harmless_where_gpus_share_no_switch(machine):
    machine.set(PORTS[0], config=config(0x1D))
    machine.plug("0000:00:02.0", "0000:09:00.0")
    machine.cards["cuda:1"] = PciDevice.at("0000:09:00.0", machine.root)
    says(board.acs(machine.cards, machine.root), "ok", "no two GPUs share")


@given(links=st.lists(st.sampled_from([0, 0x100, 0x104, 0x108, 0xFFC, 0xFFF]), max_size=4))
def test_a_list_of_capabilities_that_loops_or_leaves_the_space_ends(tmp_path, links):
    headers = b"".join(struct.pack("<I", link << 20 | 1) for link in links)
    (tmp_path / "config").write_bytes((bytes(256) + headers).ljust(4096, b"\xff"))
    assert PciDevice(tmp_path).redirects is False


def test_a_virtual_machine_cannot_vouch_for_its_host(machine):
    machine.write("proc/cpuinfo", "processor\t: 0\nflags\t\t: fpu hypervisor lahf_lm")
    says(board.iommu(machine.cards, machine.root), "unknown", "off in this virtual machine")
    says(board.acs(machine.cards, machine.root), "unknown", "unknown")


@pytest.mark.parametrize(
    ("allowed", "node", "near", "findings"),
    [
        ("0-1", 1, "0-9999", []),
        ("0", 1, "0-9999", [("warning", "whose memory")]),
        ("0-1", 1, str(max(os.sched_getaffinity(0)) + 1), [("warning", "numactl -N 1 -m 1")]),
        ("0-1", -1, "0-9999", [("unknown", "firmware")]),
    ],
)
def test_a_gpu_far_from_the_process_is_named(machine, allowed, node, near, findings):
    for name in "has_cpu", "has_memory":
        machine.write(f"sys/devices/system/node/{name}", "0-1")
    machine.write("proc/self/status", f"Mems_allowed_list:\t{allowed}")
    machine.set(GPUS[1], numa_node=node, local_cpulist=near)
    summary, *checks = board.numa(machine.cards, machine.root)
    says(summary, "ok", "cuda:0 on node 0")
    for check, finding in zip(checks, findings, strict=True):
        assert check.name == "cuda:1 NUMA"
        says(check, *finding)


def test_gpus_on_the_bus_that_cannot_be_used_are_noticed(machine, run_program):
    code = f"""
        from pathlib import Path
        from peerlane._cli.doctor.examination import examine
        for check in examine(Path({str(machine.root)!r})):
            print(check.name, check.status)
    """
    machine.write("proc/meminfo", "MemTotal: 9000000 kB\nMemAvailable: 8000000 kB")
    machine.set(GPUS[1], current_link_width=1)
    wanted = {"driver warning", f"{GPUS[0]} PCIe ok", f"{GPUS[1]} PCIe warning", "ACS ok"}
    assert wanted <= set(run_program(code).splitlines())


def test_little_memory_is_a_warning(machine):
    machine.write("proc/meminfo", "MemTotal: 4194304 kB\nMemAvailable: 102400 kB")
    says(next(host.memory(machine.root)), "warning", "100 MiB of 4.0 GiB")


def test_a_sound_link_that_is_far_slower_than_staging_is_a_warning():
    says(links.judge_peers("a pair", "", Probe((1.0, 22.0)), 20.0), "warning", "ACS")
    says(links.judge_peers("a pair", "", Probe((19.0, 22.0)), 20.0), "ok", "19.0 GB/s, 22.0 back")
