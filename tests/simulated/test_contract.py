"""Runs the GPU tests on simulated machines. `--every-machine` runs all of them on each."""

import subprocess
import sys
from pathlib import Path

import pytest
import stand_in

ROOT = Path(__file__).parents[2]
ACROSS_GPUS = "peer or broadcast or model or any_route or context or test_queues"
MACHINES = {
    "--gpus 2": "",
    "--gpus 1 --driver 12000": "blocks or strided_arrays or test_streams",
    "--gpus 8 --driver 12080": ACROSS_GPUS,
    "--p2p none": ACROSS_GPUS,
    "--p2p zeros": ACROSS_GPUS,
    "--p2p hang": ACROSS_GPUS,
}


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.timeout(600)
def test_the_gpu_tests_pass(request, machine):
    command = [sys.executable, "-m", "pytest", "-qx", "-mgpu", "-pno:cacheprovider"]
    if not request.config.getoption("--every-machine"):
        command += ["--hypothesis-profile=brief", "-k", MACHINES[machine]]
    ended = subprocess.run(
        [stand_in.RUN, *machine.split(), *command],
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=580,
    )
    assert (ended.returncode, ended.stderr) == (0, ""), ended.stdout
    assert " passed" in ended.stdout


def test_the_gpu_benchmarks_run_and_show_no_speed():
    command = [stand_in.RUN, sys.executable, "-m", "benchmarks.gpu"]
    ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=100)
    assert (ended.returncode, ended.stderr) == (0, "")
    assert (ended.stdout.count("ran: "), "GB/s" in ended.stdout) == (9, False)
