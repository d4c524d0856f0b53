"""What holds on every kind of device. Each fixture here has cases on the host, and on GPUs."""

from dataclasses import dataclass

import pytest

import peerlane as pl


@dataclass
class Place:
    fabric: pl.Fabric
    device: pl.Device
    pinned: bool = False

    def create(self, array, **options):
        return self.fabric.buffers.create(array, self.device, pinned=self.pinned, **options)

    def empty(self, shape, dtype="uint8", **options):
        make = self.fabric.buffers.create_empty
        return make(self.device, shape, dtype, pinned=self.pinned, **options)


def on_gpus(*cases):
    return [pytest.param(case, marks=pytest.mark.gpu) for case in cases]


def find(name):
    """A host device, the last GPU, or another one."""
    if name.startswith("cpu"):
        return pl.device(name)
    gpus = [device for device in pl.devices() if device.kind == "cuda"]
    if name == "peer" and len(gpus) < 2:
        pytest.skip("there is only one GPU")
    return gpus[-1 if name == "gpu" else 0]


@pytest.fixture(params=["cpu:1", *on_gpus("gpu")])
def device(request):
    return find(request.param)


@pytest.fixture
def pool(fabric, device):
    return fabric.pool(device)


@pytest.fixture(
    params=[
        "cpu:1 to cpu:2",
        *on_gpus("cpu to gpu", "pinned to gpu", "gpu to cpu", "gpu to pinned"),
        *on_gpus("gpu to gpu", "gpu to peer"),
    ]
)
def ends(request, fabric):
    """Where a transfer's source is, and its target."""
    return [
        Place(fabric, find("cpu" if name == "pinned" else name), name == "pinned")
        for name in request.param.split(" to ")
    ]
