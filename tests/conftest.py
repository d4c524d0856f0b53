import contextlib
import gc
import os
import shutil
import signal
import subprocess
import sys
import textwrap
from concurrent.futures import Future

import pytest
import stand_in
from helpers import IN_GVISOR, wait_until
from hypothesis import HealthCheck, settings

import peerlane as pl

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile(
    "long", settings.get_profile("quick"), derandomize=False, max_examples=5000
)
settings.register_profile("brief", settings.get_profile("quick"), max_examples=10)
settings.load_profile("quick")

PRELUDE = """
import os, signal, sys, threading
from concurrent.futures import Future
import numpy as np, peerlane as pl
MIB = 1 << 20
"""


os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Tests start hundreds of interpreters. None should compile again, or have idle threads that spin.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# A shell's background job ignores Ctrl-C, and so would its children.
signal.signal(signal.SIGINT, signal.default_int_handler)
if os.environ.get("STAND_IN_P2P") == "hang":
    os.environ.setdefault("PEERLANE_PROBE_TIMEOUT", "1")


def pytest_addoption(parser):
    parser.addoption(
        "--every-machine", action="store_true", help="run all GPU tests on each simulated machine"
    )
    parser.addoption(
        "--every-fault", action="store_true", help="refuse each request in turn, not a sample"
    )


def pytest_collection_modifyitems(items):
    """Tests that ask for more time go first, so that the workers end together."""

    def time_limit(item):
        return mark.args[0] if (mark := item.get_closest_marker("timeout")) else 0

    items.sort(key=time_limit, reverse=True)


def pytest_runtest_setup(item):
    if IN_GVISOR and item.get_closest_marker("counts_pages"):
        pytest.skip("gVisor does not count the pages of a memory file")


@pytest.fixture(autouse=True, scope="session")
def own_probe_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def gpu_guard(request):
    """A GPU test needs a GPU, and on the stand-in it must leave nothing on it."""
    if not request.node.get_closest_marker("gpu"):
        yield
        return
    try:
        pl.device("cuda:0")
    except pl.DeviceError as error:
        if stand_in.active():
            raise
        pytest.skip(str(error))
    yield
    if stand_in.active():
        if stand_in.live():
            gc.collect()
            pl.Fabric(["cpu:0"]).close()  # recalls the exports that have outlived their fabric
        with contextlib.suppress(AssertionError):  # exported blocks go back on a thread
            wait_until(lambda: not stand_in.live(), seconds=5)
        assert stand_in.live() == {}


@pytest.fixture
def fabric():
    with pl.Fabric(["cpu:0", "cpu:1"]) as fabric:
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
def own_mounts():
    """A launcher for a program that may mount file systems, which only it sees."""
    launcher = ["unshare", "--map-root-user", "--mount"]
    if (
        not shutil.which("unshare")
        or subprocess.run([*launcher, "true"], capture_output=True).returncode
    ):
        pytest.skip("this needs a mount namespace")
    return launcher


@pytest.fixture
def run_program(request):
    """Runs code in a new interpreter, which has to end well and silently, and gives its output."""
    hidden = {} if request.node.get_closest_marker("gpu") else {"CUDA_VISIBLE_DEVICES": ""}

    def run(code, *, launcher=(), seconds=90, **environment):
        ended = subprocess.run(
            [
                *launcher,
                sys.executable,
                "-Wignore::DeprecationWarning",
                "-c",
                PRELUDE + textwrap.dedent(code),
            ],
            env=os.environ | hidden | environment,
            capture_output=True,
            text=True,
            timeout=seconds,
        )
        assert (ended.returncode, ended.stderr) == (0, "")
        return ended.stdout.strip()

    return run
