"""What Linux lets this process use: memory, processors, NUMA nodes and PCI devices."""

import functools
import io
import math
import os
import re
import resource
import sys
from pathlib import Path

from peerlane._errors import naming_limits

ROOT = Path("/")

# The files that give a cgroup's limit and usage, and the prefix of its counts in memory.stat.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def memory_limit(root: Path = ROOT) -> int:
    """The machine's memory, or the tightest cgroup's limit if that is less."""
    limits = [_number(limit) for limit, _, _ in _memory_limits(root)]
    total = _counts(root / "proc/meminfo")["MemTotal"] * 1024
    return min([total, *(limit for limit in limits if limit is not None)])


def memory_headroom(root: Path = ROOT) -> tuple[int, str]:
    """The bytes that can be taken before something gets killed, and what sets that bound."""
    meminfo = _counts(root / "proc/meminfo")
    bounds = [(meminfo["MemAvailable"] * 1024, "the machine's available memory")]
    if (reserved := _reserved_under_strict_overcommit(root)) is not None:
        left = meminfo["CommitLimit"] - meminfo["Committed_AS"] - reserved
        bounds.append((max(0, left) * 1024, "the commit limit of vm.overcommit_memory=2"))
    for limit_file, usage_file, prefix in _memory_limits(root):
        limit = _number(limit_file)
        if limit is None or limit >= meminfo["MemTotal"] * 1024:
            continue
        stat = _counts(limit_file.with_name("memory.stat"))
        page_cache = sum(stat.get(f"{prefix}{age}_file", 0) for age in ("active", "inactive"))
        used = (_number(usage_file) or 0) - page_cache
        bounds.append((max(0, limit - used), f"the cgroup's limit of {limit} bytes"))
    return min(bounds)


def address_space() -> int:
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    return sys.maxsize if limit == resource.RLIM_INFINITY else limit


def processors(root: Path = ROOT) -> int:
    """How many threads can run at once, by affinity and by cgroup quota."""
    counts = [len(os.sched_getaffinity(0))]
    for group in _cgroups("cpu", root):
        words = read_text(group / "cpu.max").split() or [
            read_text(group / f"cpu.cfs_{name}_us") for name in ("quota", "period")
        ]
        if all(word.isdigit() for word in words):
            counts.append(math.ceil(int(words[0]) / int(words[1])))
    return min(counts)


def numa_nodes(root: Path = ROOT) -> list[int]:
    """The nodes whose memory this process may use."""
    allowed = re.search(r"^Mems_allowed_list:\s*(\S+)", read_text(root / "proc/self/status"), re.M)
    nodes = machine_numa_nodes(root)
    return sorted(nodes & number_set(allowed[1]) if allowed else nodes)


def is_bound_to_numa_nodes(root: Path = ROOT) -> bool:
    """Tells whether this process has a memory policy, or may run on only some of the nodes."""
    if re.match(r"\S+ (?!default)", read_text(root / "proc/self/numa_maps")):
        return True
    folder, own = root / "sys/devices/system/node", os.sched_getaffinity(0)
    lists = (read_text(folder / f"node{node}/cpulist") for node in numa_nodes(root))
    return any(own.isdisjoint(number_set(each)) for each in lists)


def machine_numa_nodes(root: Path = ROOT) -> set[int]:
    # A node without processors is slow memory, or a GPU's.
    folder = root / "sys/devices/system/node"
    return number_set(read_text(folder / "has_cpu")) & number_set(read_text(folder / "has_memory"))


def numa_node_of(bus_id: str, root: Path = ROOT) -> int | None:
    return _number(root / "sys/bus/pci/devices" / bus_id / "numa_node")


def iommu_translates(bus_id: str, root: Path = ROOT) -> bool:
    return read_text(root / "sys/bus/pci/devices" / bus_id / "iommu_group/type").startswith("DMA")


@functools.cache
def _reserved_under_strict_overcommit(root: Path) -> int | None:
    """Returns the KiB that the kernel keeps back from the commit limit, if it enforces one."""
    folder = root / "proc/sys/vm"
    if _number(folder / "overcommit_memory") != 2:
        return None
    return sum(_number(folder / f"{whose}_reserve_kbytes") or 0 for whose in ("admin", "user"))


@functools.cache
def _memory_limits(root: Path) -> list[tuple[Path, Path, str]]:
    return [
        (group / limit, group / usage, prefix)
        for group in _cgroups("memory", root)
        for limit, usage, prefix in _MEMORY_FILES
        if read_text(group / limit)
    ]


@functools.cache
def _cgroups(controller: str, root: Path) -> tuple[Path, ...]:
    """Returns this process's cgroups and their ancestors, in hierarchies of version 1 and 2."""
    membership = read_text(root / "proc/self/cgroup")
    paths = {
        name: Path(path)
        for _, names, path in (line.split(":", 2) for line in membership.splitlines())
        for name in names.split(",")
    }
    folders = []
    for line in read_text(root / "proc/self/mountinfo").splitlines():
        _, _, _, mounted, mount_point, *_, kind, _, options = line.split(" ")
        if kind == "cgroup2":
            path = paths.get("")
        elif kind == "cgroup" and controller in options.split(","):
            path = paths.get(controller)
        else:
            continue
        # A container mounts its own cgroup as the top of the tree.
        below = path.relative_to(mounted) if path and path.is_relative_to(mounted) else Path()
        folders += [root / mount_point.lstrip("/") / part for part in (below, *below.parents)]
    return tuple(folders)


@naming_limits()
def read_text(path: Path) -> str:
    # As few system calls as can be: in a busy program, each costs 5 ms to get the GIL back.
    try:
        with io.FileIO(path) as file:  # unlike a bare descriptor, Ctrl-C cannot strand it
            return os.fsdecode(b"".join(iter(lambda: file.read(1 << 16), b""))).strip()
    except (FileNotFoundError, PermissionError):
        return ""


def _number(path: Path) -> int | None:
    text = read_text(path)
    return int(text) if text.isdigit() else None


def _counts(path: Path) -> dict[str, int]:
    return {
        name: int(count) for name, count in re.findall(r"^(\w+):? +(\d+)", read_text(path), re.M)
    }


def number_set(text: str) -> set[int]:
    """The numbers in a list such as `0-2,5`."""
    spans = re.findall(r"(\d+)(?:-(\d+))?", text)
    return {number for first, last in spans for number in range(int(first), int(last or first) + 1)}
