import logging
import pickle
from pathlib import Path

import pytest
import torch
from helpers import GIB, MIB, pattern, same

import peerlane as pl
from peerlane import _native
from peerlane._devices import host, system


def test_every_way_to_name_a_device_gives_the_same_one():
    first, second, *_ = (device for device in pl.devices() if device.kind == "cpu")
    names = ["cpu", "cpu:0", torch.device("cpu"), torch.device("cpu", 0), first]
    assert {pl.device(name) for name in names} == {first, pickle.loads(pickle.dumps(first))}
    assert (first.id, first.kind, str(first)) == ("cpu:0", "cpu", "cpu:0")
    assert first.capabilities.host_accessible
    assert first != second


def test_any_host_device_serves_in_every_fabric():
    with pl.Fabric(["cpu:1"]) as fabric:
        buffer = fabric.buffers.create(pattern(10), "cpu:41")
        assert fabric.devices == [pl.device("cpu:1")]
    assert buffer.device.id == "cpu:41"
    assert same(buffer, pattern(10))


@pytest.mark.parametrize("id", ["", "gpu", "cpu:", "cpu:-1", "cpu:1 ", "tpu:0", "cuda:99"])
def test_an_unknown_device_is_named(id):
    with pytest.raises(ValueError, match=repr(id)):
        pl.device(id)


@pytest.mark.parametrize(
    ("devices", "error"),
    [([], ValueError), (["cpu", "cpu:0"], ValueError), ("cpu:0", TypeError), ([0], TypeError)],
)
def test_a_fabric_refuses_a_wrong_list_of_devices(devices, error):
    with pytest.raises(error, match="device"):
        pl.Fabric(devices)


def test_host_links_are_probed_once_and_found_direct():
    with pl.P2PCapabilityDetector() as detector:
        link = detector.capability("cpu:0", "cpu:1")
        matrix = detector.matrix(["cpu:0", "cpu:1"])
    assert (link.direct, link.verified) == (True, True)
    assert link.gb_per_s > 0
    assert matrix["cpu:0"]["cpu:1"] is link
    assert [list(row) for row in matrix.values()] == [["cpu:0", "cpu:1"]] * 2


def test_direct_links_can_be_turned_off(monkeypatch, fabric):
    monkeypatch.setenv("PEERLANE_P2P", "0")
    buffer = fabric.buffers.create(pattern(MIB), "cpu:1")
    assert same(buffer, pattern(MIB))
    assert buffer.transfer.plan.kind == "host_staged"
    assert "PEERLANE_P2P" in buffer.transfer.plan.reason
    assert not fabric.buffers.connect("cpu:0", "cpu:1")
    with pytest.raises(ValueError, match="PEERLANE_P2P"):
        fabric.scheduler.schedule(pattern(MIB), buffer, strategy="direct")


def test_a_link_that_nothing_can_replace_is_an_error_if_it_drops_its_pattern(monkeypatch):
    monkeypatch.setattr(_native, "stream_copy", lambda *_: None)
    with pytest.raises(pl.DeviceError, match="arrived damaged"):
        pl.P2PCapabilityDetector().capability("cpu:0", "cpu:0")


@pytest.mark.skipif(not system.numa_nodes(), reason="the kernel has no NUMA support")
def test_an_arena_is_bound_to_its_node(caplog):
    node = system.numa_nodes()[0]
    with caplog.at_level(logging.INFO, "peerlane"):
        arena = host.HostMemory(node).reserve(MIB)
    if "not permitted" in caplog.text:
        pytest.skip("this container forbids mbind")
    assert f"{arena.address:x} prefer:{node} " in Path("/proc/self/numa_maps").read_text()


def machine(root, files):
    meminfo = f"MemTotal: {16 * MIB} kB\nMemFree: 1 kB\nMemAvailable:   {8 * MIB} kB\n"
    for name, text in {"proc/meminfo": meminfo, **files}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


def test_without_a_cgroup_the_machine_sets_the_bounds(tmp_path):
    root = machine(tmp_path, {})
    assert system.memory_limit(root) == 16 * GIB
    assert system.memory_headroom(root)[0] == 8 * GIB


def test_an_ancestor_in_cgroup_version_2_sets_the_bounds(tmp_path):
    files = {
        "proc/self/cgroup": "0::/pod/job",
        "proc/self/mountinfo": "30 1 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw",
        "sys/fs/cgroup/pod/job/memory.max": "max",
        "sys/fs/cgroup/pod/job/cpu.max": "max 100000",
        "sys/fs/cgroup/pod/cpu.max": "50000 100000",
        "sys/fs/cgroup/pod/memory.max": 4 * GIB,
        "sys/fs/cgroup/pod/memory.current": 3 * GIB,
        "sys/fs/cgroup/pod/memory.stat": f"shmem {GIB}\ninactive_file {GIB}\nactive_file 0",
    }
    root = machine(tmp_path, files)
    assert system.memory_limit(root) == 4 * GIB
    assert system.memory_headroom(root) == (2 * GIB, f"the cgroup's limit of {4 * GIB} bytes")
    assert system.processors(root) == 1


def test_a_container_in_cgroup_version_1_sees_its_own_group_at_the_top(tmp_path):
    files = {
        "proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc",
        "proc/self/mountinfo": "9 1 0:3 /docker/abc /cg/memory ro - cgroup cgroup rw,memory\n"
        "8 1 0:4 /docker/abc /cg/cpu ro - cgroup cgroup rw,cpu,cpuacct",
        "cg/memory/memory.limit_in_bytes": 2 * GIB,
        "cg/memory/memory.usage_in_bytes": GIB,
        "cg/memory/memory.stat": f"inactive_file 1\ntotal_inactive_file {MIB}",
        "cg/cpu/cpu.cfs_quota_us": 100000,
        "cg/cpu/cpu.cfs_period_us": 100000,
    }
    root = machine(tmp_path, files)
    assert system.memory_limit(root) == 2 * GIB
    assert system.memory_headroom(root)[0] == GIB + MIB
    assert system.processors(root) == 1


def test_numa_nodes_are_those_with_processors_and_allowed_memory(tmp_path):
    files = {
        "sys/devices/system/node/has_cpu": "0-3",
        "sys/devices/system/node/has_memory": "0,2-5",
        "proc/self/status": "Name:\tpython\nMems_allowed_list:\t0-2,4",
    }
    assert system.numa_nodes(machine(tmp_path, files)) == [0, 2]


def test_strict_overcommit_sets_a_bound(tmp_path):
    counts = {"MemTotal": 9000, "MemAvailable": 8000, "CommitLimit": 5000, "Committed_AS": 3000}
    files = {
        "proc/meminfo": "\n".join(f"{name}: {count} kB" for name, count in counts.items()),
        "proc/sys/vm/overcommit_memory": 2,
        "proc/sys/vm/admin_reserve_kbytes": 8,
        "proc/sys/vm/user_reserve_kbytes": 128,
    }
    left, bound = system.memory_headroom(machine(tmp_path, files))
    assert (left, "overcommit" in bound) == (1864 * 1024, True)


@pytest.mark.parametrize(
    ("policy", "processors", "is_bound"),
    [("default", {0, 5}, False), ("bind:1", {0, 5}, True), ("default", {4, 5}, True)],
)
def test_cpu_follows_the_process_s_binding(tmp_path, monkeypatch, policy, processors, is_bound):
    files = {
        "sys/devices/system/node/has_cpu": "0-1",
        "sys/devices/system/node/has_memory": "0-1",
        "sys/devices/system/node/node0/cpulist": "0-3",
        "sys/devices/system/node/node1/cpulist": "4-7",
        "proc/self/numa_maps": f"400000 {policy} file=/python\n500000 prefer:0 anon=1",
    }
    root, preferred = machine(tmp_path, files), []
    for function in (system.numa_nodes, system.is_bound_to_numa_nodes):
        monkeypatch.setattr(function, "__defaults__", (root,))
    monkeypatch.setattr("os.sched_getaffinity", lambda _: processors)
    monkeypatch.setattr(host, "prefer_node", lambda address, size, node: preferred.append(node))
    for index in range(3):
        host.host_device.__wrapped__(index).backend.memory.reserve(MIB)
    assert preferred == [0, 1, 0][is_bound:]
