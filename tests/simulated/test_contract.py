"""Runs the GPU tests on simulated machines. `--every-machine` runs all of them on each."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import stand_in

ROOT = Path(__file__).parents[2]
# Collecting the other files would take longer than most of these runs do.
EVERYTHING = [
    str(path.relative_to(ROOT))
    for path in sorted(ROOT.glob("tests/**/test_*.py"))
    if path.parent.name == "contract" or re.search(r"mark\.gpu", path.read_text())
]
ACROSS_GPUS = [
    *EVERYTHING,
    "-k",
    "peer or broadcast or model or any_route or context or test_queues",
]
# Once it has been probed, a link that is absent or hangs is avoided just as one that loses bytes.
AROUND_A_LINK = [
    *(f"tests/contract/test_{name}.py" for name in ("many", "model", "replica_model")),
    "tests/gpu/test_queues.py::test_a_broadcast_reaches_every_device",
]
MACHINES = {
    "--gpus 2": EVERYTHING,
    "--gpus 1 --driver 12000 env PEERLANE_KERNELS=0": [
        *EVERYTHING,
        "-k",
        "blocks or strided_arrays or test_streams",
    ],
    "--gpus 8 --driver 12080": ACROSS_GPUS,
    "--p2p zeros": ACROSS_GPUS,
    "--p2p none": AROUND_A_LINK,
    "--p2p hang": AROUND_A_LINK,
}
USUAL, *OTHERS = MACHINES


@pytest.mark.parametrize(
    "machine", [USUAL, *(pytest.param(each, marks=pytest.mark.slow) for each in OTHERS)]
)
@pytest.mark.timeout(600)
def test_the_gpu_tests_pass(request, machine):
    command = [sys.executable, "-m", "pytest", "-qx", "-mgpu", "-pno:cacheprovider"]
    if request.config.getoption("--every-machine"):
        command += EVERYTHING
    else:
        command += ["--hypothesis-profile=brief", *MACHINES[machine]]
    ended = subprocess.run(
        [stand_in.RUN, *machine.split(), *command],
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=580,
    )
    assert (ended.returncode, ended.stderr) == (0, ""), ended.stdout
    assert " passed" in ended.stdout


@pytest.mark.slow
def test_the_gpu_benchmarks_run_and_show_no_speed():
    command = [stand_in.RUN, sys.executable, "-m", "benchmarks.gpu"]
    ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=100)
    assert (ended.returncode, ended.stderr) == (0, "")
    assert (ended.stdout.count("ran: "), "GB/s" in ended.stdout) == (55, False)
