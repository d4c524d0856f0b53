"""Has a disposable process do what this one must not risk. `probe_process.py` is its program.

Initializing CUDA would spoil `fork`, a context costs hundreds of megabytes, and a copy that hangs
cannot be taken back.
"""

import contextlib
import json
import os
import selectors
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from peerlane._devices.cuda import facts
from peerlane._errors import DeviceError

# A machine without the persistence daemon takes seconds for each of its GPUs.
START_SECONDS = 120.0
REPORT_MARK = "peerlane-report "  # anything else that it prints is a library's chatter


class ProbeProcess:
    def __init__(
        self, process: "subprocess.Popen[bytes]", selector: selectors.BaseSelector
    ) -> None:
        assert process.stdout is not None
        self._process, self._fd, self._selector = process, process.stdout.fileno(), selector
        selector.register(self._fd, selectors.EVENT_READ)
        self._unread = b""
        self._last_words = "nothing"

    def report(self, seconds: float) -> Any:
        """Waits for its next report. Raises `TimeoutError`, or `DeviceError` if it has failed."""
        deadline = time.monotonic() + seconds
        while True:
            chatter, mark, report = self._line(deadline).partition(REPORT_MARK)
            self._last_words = chatter.strip() or self._last_words
            if mark:
                value, error = json.loads(report)
                if error:
                    raise DeviceError(error)
                return value

    def _line(self, deadline: float) -> str:
        while b"\n" not in self._unread:
            if not self._selector.select(deadline - time.monotonic()):
                raise TimeoutError
            if not (more := os.read(self._fd, 1 << 16)):
                raise DeviceError(f"a helper process ended early, and said {self._last_words!r}")
            self._unread += more
        line, _, self._unread = self._unread.partition(b"\n")
        return line.decode(errors="replace")


@contextlib.contextmanager
def probe_process(*arguments: str) -> Iterator[ProbeProcess]:
    """Raises `OSError` if no process can be started."""
    if not sys.executable or getattr(sys, "frozen", False):
        raise OSError("this program has no Python interpreter to start")
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", "peerlane._devices.cuda.probe_process", *arguments],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.fspath, sys.path))},
        stdin=subprocess.PIPE,  # it ends when this closes
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,  # Ctrl-C is ours to act on
    )
    try:
        with selectors.PollSelector() as selector:
            yield ProbeProcess(process, selector)
    finally:
        process.kill()
        try:
            process.communicate(timeout=2)
        except subprocess.TimeoutExpired:  # stuck in the driver
            threading.Thread(target=process.communicate, daemon=True).start()


def device_list() -> list[facts.GpuFacts]:
    try:
        with probe_process() as helper:
            return [facts.GpuFacts(**gpu) for gpu in helper.report(START_SECONDS)]
    except TimeoutError:
        raise DeviceError(
            f"the CUDA driver did not start within {START_SECONDS:g} s; check nvidia-smi and dmesg"
        ) from None
    except OSError:
        return facts.device_list()
