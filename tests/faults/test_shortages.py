"""Whichever request is refused: a clear error, no leak, and a fabric that still works."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import stand_in

SAMPLE = 2

# The calls that a whole run has to have refused.
CALLS = {
    "memory": "madvise ftruncate64",
    "heap": "new",
    "mapping": "mmap",
    "descriptor": "open open64 memfd_create socket accept4 fcntl64 recvmsg",
    "thread": "pthread_create",
    "driver": "cuMemCreate cuMemMap cuMemcpyAsync cuMemImportFromShareableHandle",
}


@pytest.fixture(scope="module")
def shim(tmp_path_factory):
    source, built = Path(__file__).with_name("shortage.cpp"), tmp_path_factory.mktemp("shim")
    subprocess.run(["c++", "-shared", "-fPIC", source, "-o", built / "shortage.so"], check=True)
    return built / "shortage.so"


@pytest.mark.parametrize("resource", CALLS)
@pytest.mark.timeout(0)  # each trial has a limit of its own
def test_any_request_may_be_refused(request, resource):
    if resource == "driver":
        launcher = [stand_in.RUN, "env", "CUDA_VISIBLE_DEVICES=0,1"]
    else:
        preloaded = f"{os.environ.get('LD_PRELOAD', '')} {request.getfixturevalue('shim')}"
        launcher = ["env", "CUDA_VISIBLE_DEVICES=", f"LD_PRELOAD={preloaded}"]
    every = request.config.getoption("--every-fault")
    command = [*launcher, sys.executable, "-Wignore", "-m", "faults.each_fault", resource]
    ended = subprocess.run(
        command if every else [*command, f"--sample={SAMPLE}"], capture_output=True, text=True
    )
    assert ended.returncode == 0, ended.stderr
    refused = set(ended.stdout.split())
    assert refused >= set(CALLS[resource].split()) if every else refused
