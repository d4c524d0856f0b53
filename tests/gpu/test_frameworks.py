"""PyTorch, CuPy and JAX on a GPU. Of these, only PyTorch runs on the stand-in, with few kernels."""

import numpy as np
import pytest
import stand_in
import torch
from helpers import LIMIT, MIB, pattern, same

import peerlane as pl

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("default")]
needs_hardware = pytest.mark.skipif(stand_in.active(), reason="it needs a real GPU")
needs_torch = pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="a CPU-only PyTorch")

HALF_A_SECOND = 1_000_000_000  # in clock cycles


@needs_torch
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize("view", [lambda t: t, lambda t: t.T, lambda t: t[::2, 8:]])
def test_tensors_come_back_bit_for_bit(fabric, gpu, dtype, view):
    original = torch.from_numpy(pattern((64, 256))).view(dtype)
    for device in (gpu, "cpu:0"):
        copy = fabric.buffers.create(view(original.to(gpu.id)), device)
        assert same(pl.wrap(torch.from_dlpack(copy).cpu()), pl.wrap(view(original)))


@needs_torch
def test_a_tensor_is_copied_once_it_is_ready_and_other_streams_go_on(scheduler, gpu):
    tensor, target = torch.zeros(MIB, device=gpu.id), torch.zeros(MIB, pin_memory=True)
    unrelated, current = torch.cuda.Stream(gpu.id), torch.cuda.Stream(gpu.id)
    tensor.add_(1)  # loading a kernel for the first time waits for all others
    torch.cuda.synchronize(gpu.id)
    with torch.cuda.stream(unrelated):
        torch.cuda._sleep(4 * HALF_A_SECOND)
    with torch.cuda.stream(current):
        torch.cuda._sleep(HALF_A_SECOND // 10)
        transfer = scheduler.schedule(tensor.add_(1), target)
    transfer.result(LIMIT)
    assert (transfer.plan.kind, unrelated.query()) == ("direct", False)
    assert (target == 2).all()


@needs_torch
def test_pytorch_may_change_a_tensor_after_create_and_use_one_after_order_before(fabric, gpu):
    tensor, target = (torch.ones(64 * MIB, device=gpu.id) for _ in range(2))
    copy = fabric.buffers.create(tensor.add_(1), "cpu:0", pinned=True)
    tensor.zero_()
    fabric.scheduler.schedule(copy, target).order_before(torch.cuda.current_stream(gpu.id))
    assert (target.cpu() == 2).all()


@needs_torch
def test_a_dropped_tensor_keeps_its_block_until_its_kernels_have_run(fabric, gpu):
    tensor = torch.from_dlpack(fabric.buffers.create(np.ones(MIB, "f4"), gpu))
    tensor + 1
    with torch.cuda.stream(torch.cuda.Stream(gpu.id)):
        torch.cuda._sleep(HALF_A_SECOND)
        total = tensor + 1
        del tensor
        later = [fabric.buffers.create(np.zeros(MIB, "f4"), gpu) for _ in range(3)]
        assert (total.cpu().sum(), len(later)) == (2 * MIB, 3)


@needs_hardware
def test_cupy_arrays_go_in_and_out(fabric, gpu):
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Device(int(gpu.id[5:])), cupy.cuda.Stream(non_blocking=True) as stream:
        array = cupy.ones((2048, 2048), "f4")
        for _ in range(20):
            array = (array @ array) / 2048
        copy = fabric.buffers.create(array[:, ::2], gpu)
        array[:] = 0
        assert cupy.asarray(copy).min() == cupy.from_dlpack(copy).max() == 1
        fabric.scheduler.schedule(copy, array, stream=stream).order_before(stream)
        assert array.sum() == copy.size


@needs_hardware
def test_jax_arrays_go_in_and_out(fabric, gpu):
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("a CPU-only JAX")
    array = jax.numpy.ones((2048, 2048), "bfloat16", device=jax.devices()[int(gpu.id[5:])])
    for _ in range(20):
        array = (array @ array) / 2048
    copy = fabric.buffers.create(array, gpu)
    assert (copy.numpy() == 1).all()
    assert (jax.numpy.from_dlpack(copy) == 1).all()
