"""Keeps what probes of GPU links have found, for this user's other processes.

There is a file for each link, and it counts until the driver or the boot changes. The cache only
saves time, so whatever cannot be read or written is passed over.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from peerlane._devices import system
from peerlane._devices.cuda import facts
from peerlane._devices.device import Device
from peerlane._devices.polling import poll

_FORMAT = 1


class ProbeCache:
    def __init__(self, subject: str = "links", revision: int = 0) -> None:
        """`subject` is what was probed on each link. Findings count only for its `revision`."""
        # `Path.expanduser` would raise for a container's user who has no home.
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
        self._folder = Path(home, "peerlane", subject)
        self._boot = system.read_text(system.ROOT / "proc/sys/kernel/random/boot_id")
        self._stamp = [_FORMAT, self._boot, facts.driver_release()]
        self._is_usable = all(self._stamp) and self._folder.is_absolute()
        self._stamp.append(revision)

    def read(self, a: Device, b: Device) -> Any:
        """What was written for the link from `a` to `b`, or None."""
        with contextlib.suppress(OSError, ValueError, TypeError):
            stamp, finding = json.loads(self._path(a, b).read_bytes())
            if self._is_usable and stamp == self._stamp:
                return finding
        return None

    def write(self, a: Device, b: Device, finding: object) -> None:
        """A reader that meets half a file finds no JSON, so this needs no renaming."""
        if self._is_usable:
            with contextlib.suppress(OSError):
                self._folder.mkdir(parents=True, exist_ok=True)
                self._path(a, b).write_text(json.dumps([self._stamp, finding]))

    @contextlib.contextmanager
    def turn(self, seconds: float) -> Iterator[None]:
        """Waits up to `seconds` for the other processes of this host that are probing."""
        with contextlib.ExitStack() as stack:
            if self._is_usable:
                with contextlib.suppress(OSError):
                    self._folder.mkdir(parents=True, exist_ok=True)
                    lock = stack.enter_context((self._folder / "lock").open("ab"))
                    byte = zlib.crc32(self._boot.encode())  # hosts may share a home folder
                    poll(lambda: _try_to_lock(lock.fileno(), byte), seconds)
            yield

    def _path(self, a: Device, b: Device) -> Path:
        ends = f"{a.uuid or a.id} {b.uuid or b.id}"
        return self._folder / f"{hashlib.sha256(ends.encode()).hexdigest()[:32]}.json"


def _try_to_lock(fd: int, byte: int) -> bool:
    try:
        fcntl.lockf(fd, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
    except (BlockingIOError, PermissionError):
        return False
    return True
