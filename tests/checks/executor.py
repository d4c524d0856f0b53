"""Runs CPython's own tests of executors on Peerlane's: `make test-executor`.

They are read from Debian's `libpython3.11-testsuite`.
"""

import concurrent.futures
import importlib
import sys
import unittest

import peerlane as pl

DEBIANS = "/usr/lib/python3.11/test"
LEFT_OUT = {}

importlib.import_module("test").__path__.append(DEBIANS)
concurrent.futures.ProcessPoolExecutor = pl.ProcessPoolExecutor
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
