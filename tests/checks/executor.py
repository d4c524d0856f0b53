"""Runs CPython's own tests of executors on Peerlane's: `make test-executor`.

They are read from Debian's `libpython3.11-testsuite`.
"""

import concurrent.futures
import importlib
import sys
import types
import unittest

import peerlane as pl

DEBIANS = "/usr/lib/python3.11/test"
LEFT_OUT = {
    "test_killed_child": "a death does not break this pool",
    "test_traceback": "it names a private class",
    "test_del_shutdown": "it reads the private queue",
    "test_saturation": "it counts processes straight after `submit`",
    "test_idle_process_reuse_multiple": "the same",
    "test_processes_terminate": "the same",
    "test_interpreter_shutdown": "it runs the standard pool in another interpreter",
    "test_submit_after_interpreter_shutdown": "the same",
    "test_hang_gh83386": "the same",
}


class Inspected(pl.ProcessPoolExecutor):
    """Shows what many of the tests peek at on their way."""

    _broken = property(lambda self: self._pool._broken)
    _mp_context = property(lambda self: self._pool._context)
    _executor_manager_thread = property(lambda self: self._pool._thread)
    _call_queue = types.SimpleNamespace(join_thread=lambda: None)  # ours has no thread

    @property
    def _processes(self):
        return {each.process.pid: each.process for each in list(self._pool._workers.values())}


importlib.import_module("test").__path__.append(DEBIANS)
concurrent.futures.ProcessPoolExecutor = Inspected
tests = importlib.import_module("test.test_concurrent_futures")


def cases(suite):
    for each in suite:
        yield from cases(each) if isinstance(each, unittest.TestSuite) else [each]


if __name__ == "__main__":
    chosen = [
        case
        for case in cases(unittest.defaultTestLoader.loadTestsFromModule(tests))
        if "ProcessPool" in type(case).__name__ and case._testMethodName not in LEFT_OUT
    ]
    assert chosen
    sys.exit(
        not unittest.TextTestRunner(verbosity=2).run(unittest.TestSuite(chosen)).wasSuccessful()
    )
