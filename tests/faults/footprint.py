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


def shared_bytes(*pids):
    """The memory behind Peerlane's descriptors in these processes, counted once."""
    sizes = {}
    for pid in pids or [os.getpid()]:
        for fd in list(Path(f"/proc/{pid}/fd").iterdir()):
            with contextlib.suppress(FileNotFoundError):
                if "memfd:peerlane" in str(fd.readlink()):
                    status = fd.stat()
                    sizes[status.st_ino] = status.st_blocks * 512
    return sum(sizes.values())
