"""What only the stand-in driver can show: other machines, faults, and the calls that are made."""

import os
import textwrap
from pathlib import Path

import pytest
import stand_in

PRELUDE = f"""
sys.path.insert(0, {str(Path(__file__).parent.parent)!r})
import logging, stand_in
from cuda_helpers import *
from helpers import *
logging.basicConfig(stream=sys.stdout, format="%(levelname)s %(message)s")
"""


@pytest.fixture(autouse=True)
def default_machine(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for name in list(os.environ):
        if name.startswith(("STAND_IN_", "PEERLANE_", "CUDA_VISIBLE")):
            monkeypatch.delenv(name)


@pytest.fixture
def simulate(run_program):
    """Runs code on a simulated machine, and gives the lines it prints. A leak fails the test."""

    def run(code, options="", **environment):
        environment.setdefault("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(16))))
        launcher = [stand_in.RUN, *options.split()]
        printed = run_program(PRELUDE + textwrap.dedent(code), launcher=launcher, **environment)
        return printed.splitlines()

    return run
