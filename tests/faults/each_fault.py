"""Runs the scenario again and again, each time in a new process in which another request fails.

A refusal may be absorbed, or raise an error that names its cause. Then the same step must succeed,
every byte must be right, and nothing may be left at the end. `test_shortages.py` starts this with
`shortage.cpp` preloaded, or on the stand-in driver.
"""

import argparse
import contextlib
import ctypes
import faulthandler
import gc
import logging
import mmap
import os
import random
import re
import sys
import threading
import traceback

import numpy as np
import stand_in
from faults.footprint import Footprint
from faults.scenario import use_everything
from helpers import LIMIT, wait_until

import peerlane as pl

# In the order of `Resource` in shortage.cpp, each with what its errors have to say.
CAUSES = {
    "memory": "ulimit|No space left",
    "heap": "bad_alloc|ulimit",
    "mapping": "ulimit",
    "descriptor": "(?i)open files.*ulimit",
    "thread": "thread.*ulimit",
    "driver": "CUDA_ERROR|room",
}


class SystemShortage:
    devices = "cpu:0", "cpu:1"

    def __init__(self, resource):
        self._shim, self._number = ctypes.CDLL(None), 1 + list(CAUSES).index(resource)
        self._shim.shortage_refused.restype = ctypes.c_char_p

    def begin(self, first, count):
        self._shim.shortage_begin(self._number, ctypes.c_long(first), ctypes.c_long(count))

    def end(self):
        return self._shim.shortage_end()

    def refused(self):
        return (self._shim.shortage_refused() or b"").decode()

    def holdings(self):
        return Footprint.of()


class DriverShortage:
    devices = "cuda:0", "cuda:1"

    def __init__(self):
        self._refused = ""
        pl.P2PCapabilityDetector().matrix([*self.devices, "cpu:0"])  # scouts, once for all trials

    def begin(self, first, count):
        stand_in.fail_call(first)

    def end(self):
        self._refused = self.refused()
        stand_in.fail_call(0)
        return stand_in.calls()

    def refused(self):
        return self._refused or stand_in.failed_call() or ""

    def holdings(self):
        return stand_in.live()


def trial(shortage, cause, first, count):
    """Returns the number of requests, up to the first error."""

    def insist(step):
        try:
            return step()
        except (pl.PeerlaneError, MemoryError) as error:
            shortage.end()
            if not shortage.refused() or not re.search(cause, str(error)):
                raise
        return step()

    unheard = []
    sys.unraisablehook = threading.excepthook = unheard.append
    before = shortage.holdings()
    use_everything(shortage.devices, insist, begin=lambda: shortage.begin(first, count))
    requests = shortage.end()
    gc.collect()
    with contextlib.suppress(AssertionError):  # a thread takes a moment to end
        wait_until(lambda: shortage.holdings() == before, 5)
    assert shortage.holdings() == before, f"{before} became {shortage.holdings()}"
    if unheard:
        raise unheard[0].exc_value
    return requests


def in_a_child(shortage, cause, first, count):
    """The trial's result, or None if it has failed."""
    requests = np.frombuffer(mmap.mmap(-1, 8), np.int64)
    if pid := os.fork():
        if status := os.waitpid(pid, 0)[1]:
            print(f"^ refusing {count} from request {first}: status {status}", file=sys.stderr)
        return None if status else int(requests[0])
    try:
        faulthandler.enable()
        faulthandler.dump_traceback_later(2 * LIMIT, exit=True)
        requests[0] = trial(shortage, cause, first, count)
        print(shortage.refused(), flush=True)
        os._exit(0)
    except BaseException:
        shortage.end()
        traceback.print_exc()
        os._exit(1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("resource", choices=CAUSES)
    parser.add_argument("--sample", type=int, help="how many trials; by default, all")
    parser.add_argument("--first", type=int, default=1, help="the first request to refuse")
    parser.add_argument("--last", type=int, default=sys.maxsize, help="and the last")
    arguments = parser.parse_args()
    logging.disable()
    # nanobind aborts if its table of objects cannot grow, so that is given its size beforehand.
    list(map(pl.wrap, np.empty((2000, 1))))
    resource = arguments.resource
    shortage = DriverShortage() if resource == "driver" else SystemShortage(resource)
    gc.freeze()

    requests = in_a_child(shortage, CAUSES[resource], 0, 0) or sys.exit("no request was counted")
    # A shortage that lasts also defeats retries, and meets the code that cleans up.
    lengths = [1] if resource == "driver" else [1, 8]
    firsts = range(arguments.first, min(arguments.last, requests) + 1)
    trials = [(first, count) for first in firsts for count in lengths]
    if arguments.sample:
        trials = random.Random(0).sample(trials, min(arguments.sample, len(trials)))
    failures = sum(in_a_child(shortage, CAUSES[resource], *each) is None for each in trials)
    sys.exit(f"{failures} of {len(trials)} trials have failed" if failures else 0)


if __name__ == "__main__":
    main()
