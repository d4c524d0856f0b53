"""Whichever request is refused: a clear error, no leak, and a fabric that still works."""

import os
import subprocess
import sys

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


@pytest.mark.parametrize("resource", CALLS)
@pytest.mark.timeout(0)  # each trial has a limit of its own
def test_any_request_may_be_refused(request, build_shim, resource):
    if resource == "driver":
        launcher = [stand_in.RUN, "env", "CUDA_VISIBLE_DEVICES=0,1"]
    else:
        preloaded = f"{os.environ.get('LD_PRELOAD', '')} {build_shim('shortage')}"
        launcher = ["env", "CUDA_VISIBLE_DEVICES=", f"LD_PRELOAD={preloaded}"]
    every = request.config.getoption("--every-fault")
    command = [*launcher, sys.executable, "-Wignore", "-m", "faults.each_fault", resource]
    ended = subprocess.run(
        command if every else [*command, f"--sample={SAMPLE}"], capture_output=True, text=True
    )
    assert ended.returncode == 0, ended.stderr
    refused = set(ended.stdout.split())
    assert refused >= set(CALLS[resource].split()) if every else refused
