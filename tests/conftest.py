import os
import subprocess
import sys
import textwrap
from concurrent.futures import Future

import pytest
from hypothesis import HealthCheck, settings

import peerlane as pl

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile(
    "long", settings.get_profile("quick"), derandomize=False, max_examples=5000
)
settings.load_profile("quick")

PRELUDE = """
import os, signal, sys, threading
from concurrent.futures import Future
import numpy as np, peerlane as pl
MIB = 1 << 20
"""


@pytest.fixture
def fabric():
    with pl.Fabric() as fabric:
        yield fabric


@pytest.fixture
def scheduler(fabric):
    return fabric.scheduler


@pytest.fixture
def pool(fabric):
    return fabric.pool("cpu:0")


@pytest.fixture
def gate():
    """Holds back the transfers that come `after=` it, until the test sets its result."""
    return Future()


@pytest.fixture
def run_program():
    """Runs code in a new interpreter, which has to end well and silently, and gives its output."""

    def run(code, *, launcher=(), **environment):
        ended = subprocess.run(
            [
                *launcher,
                sys.executable,
                "-Wignore::DeprecationWarning",
                "-c",
                PRELUDE + textwrap.dedent(code),
            ],
            env=os.environ | environment,
            capture_output=True,
            text=True,
            timeout=90,
        )
        assert (ended.returncode, ended.stderr) == (0, "")
        return ended.stdout.strip()

    return run
