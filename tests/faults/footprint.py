"""What a process holds of the system."""

import contextlib
import os
from pathlib import Path
from typing import NamedTuple


class Footprint(NamedTuple):
    threads: int
    descriptors: int
    mappings: int
    """Of memory that has no name: Peerlane's arenas, queues and leases."""

    @classmethod
    def of(cls, pid="self"):
        process = Path(f"/proc/{pid}")
        counts = (len(list((process / part).iterdir())) for part in ("task", "fd"))
        return cls(*counts, (process / "maps").read_text().count("/memfd:peerlane"))


def memory_files(name="peerlane", pid="self"):
    """The bytes behind each of a process's memory files whose name begins so, by inode."""
    sizes = {}
    for fd in list(Path(f"/proc/{pid}/fd").iterdir()):
        with contextlib.suppress(FileNotFoundError):  # another thread has closed it
            status = fd.stat()
            if f"memfd:{name}" in str(fd.readlink()) and fd.stat().st_ino == status.st_ino:
                sizes[status.st_ino] = status.st_blocks * 512
    return sizes


def shared_bytes(*pids):
    """The memory behind Peerlane's descriptors in these processes, counted once."""
    sizes = {}
    for pid in pids or [os.getpid()]:
        sizes |= memory_files(pid=pid)
    return sum(sizes.values())


def queue_memory():
    """The bytes behind this process's queues and versions."""
    return sum(memory_files("peerlane-queue").values())
