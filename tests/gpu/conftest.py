"""What only GPUs have. All of it runs on hardware, and on the stand-in driver."""

import numpy as np
import pytest
from cuda_helpers import Toolbox

import peerlane as pl


@pytest.fixture
def gpus():
    return [device for device in pl.devices() if device.kind == "cuda"]


@pytest.fixture
def gpu(fabric, gpus):
    """With its links probed and its pools warm: both can wait for a stream that a test holds."""
    gpu, create = gpus[-1], fabric.buffers.create
    there = create(np.zeros(8 << 20, np.uint8), gpu)
    for device, pinned in ((gpu, False), ("cpu:0", False), ("cpu:0", True)):
        create(there, device, pinned=pinned).wait()
    return gpu


@pytest.fixture
def tools(gpu):
    tools = Toolbox(gpu)
    yield tools
    tools.close()


@pytest.fixture
def stream(tools):
    return tools.stream()
