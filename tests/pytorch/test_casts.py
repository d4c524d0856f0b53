"""Casts between floating-point types, against PyTorch's own on the host."""

import asyncio
import itertools
import math
import time

import numpy as np
import pytest
import torch
from helpers import MIB, pattern

import peerlane as pl
from peerlane import _native
from peerlane._arrays import dtypes
from peerlane._arrays.buffer import view_of
from peerlane._runtime.waiting import block, suspend
from peerlane._transfer.bundles import Bundle, Starts
from peerlane._transfer.casts import cast_runs, is_floating

IN_THE_CORE = "float32", "bfloat16", "float16"
needs_cuda = pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="a CPU-only PyTorch")


def edges(name):
    """Every pattern of a short type, or those of a long one that lie around each tie."""
    dtype = dtypes.resolve(name)
    if dtype.itemsize <= 2:
        return np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype)
    ties = np.arange(1 << 20, dtype=np.uint32) << 12
    ties = ties[(ties & 0x7000 == 0) | (abs((ties >> 23 & 0xFF).astype(int) - 127) < 27)]
    with np.errstate(invalid="ignore"):
        bits = ties.view(np.float32).astype(dtype).view(f"u{dtype.itemsize}")
    return np.concatenate([bits - 1, bits, bits + 1]).view(dtype)


def tensor_of(array):
    return torch.from_numpy(np.array(array).view("u1")).view(getattr(torch, array.dtype.name))


def agrees(result, source):
    """Tells whether it has the bits of PyTorch's cast, whose NaNs differ among themselves."""
    got = tensor_of(result)
    wanted = tensor_of(source).to(got.dtype)
    equal = got.view(torch.uint8).numpy().view(bits := f"u{result.itemsize}")
    equal = equal == wanted.view(torch.uint8).numpy().view(bits)
    return np.all(equal | (got.float().isnan() & wanted.float().isnan()).numpy())


def casting(scheduler, source, target, runs=None, types=None, deadline=math.inf):
    """Each run is the source's offset, the target's, and a count. The default is all of it."""
    source, target = view_of(source), view_of(target)
    *offsets, counts = np.array([(0, 0, source.size)] if runs is None else runs).T
    sides = zip((source, target), offsets, strict=True)
    starts = (Starts(Bundle([view]), np.zeros_like(counts), at) for view, at in sides)
    types = map(dtypes.resolve, types or (source.dtype, target.dtype))
    return cast_runs(scheduler, *starts, counts, *types, deadline)


def cast(*arguments, **options):
    block(casting(*arguments, **options))


def bfloat16s(shape):
    return np.zeros(shape, dtypes.resolve("bfloat16"))


def test_only_real_floating_point_types_are_floating():
    floating = [*IN_THE_CORE, "float64", "float8_e4m3fn", "float8_e5m2"]
    others = ["int8", "int4", "bool", "complex64", "V2", [(dtypes.FLOAT4_PAIR, "u1")]]
    assert [each for each in floating + others if is_floating(dtypes.resolve(each))] == floating


@pytest.mark.parametrize(("given", "wanted"), list(itertools.permutations(IN_THE_CORE, 2)))
def test_each_form_of_the_kernel_gives_pytorchs_bits(given, wanted):
    source, dtype, results = edges(given), dtypes.resolve(wanted), []
    types = _native.Floating[given.upper()], _native.Floating[wanted.upper()]
    for skew, bypass_cache, portable in (0, True, False), (1, True, False), (4, False, True):
        target = np.zeros(skew + source.size * dtype.itemsize, "u1")[skew:].view(dtype)
        runs = np.array([[source.ctypes.data], [target.ctypes.data], [source.size]])
        _native.cast(*runs, *types, 3, bypass_cache, portable)
        results.append(target.tobytes())
    assert agrees(target, source)
    assert len(set(results)) == 1


@pytest.mark.parametrize("other", ["float64", "float8_e4m3fn", "float8_e5m2"])
def test_other_types_get_pytorchs_bits(scheduler, other):
    for name in IN_THE_CORE:
        for source, wanted in (edges(other), name), (edges(name), other):
            cast(scheduler, source, target := np.empty(source.shape, dtypes.resolve(wanted)))
            assert agrees(target, source)


def test_float64_is_rounded_twice_also_without_pytorch(run_program):
    code = """
        from peerlane._arrays.buffer import view_of
        from peerlane._runtime.waiting import block
        from peerlane._transfer.bundles import Bundle, Starts
        from peerlane._transfer.casts import cast_runs
        arrays = np.array([1 + 2**-11 + 2**-40, 1e300]), np.zeros(2, "f2")
        starts = (Starts.of_each(Bundle([view_of(each)])) for each in arrays)
        with pl.Fabric(["cpu:0"]) as fabric:
            block(cast_runs(fabric.scheduler, *starts, np.array([2]), *(a.dtype for a in arrays)))
        print(*arrays[1], "torch" in sys.modules)
    """
    assert run_program(code) == "1.0 inf False"


@pytest.mark.parametrize("strided", [(), (0,), (1,), (0, 1)])
def test_runs_of_any_length_land_in_their_places_and_nowhere_else(scheduler, strided):
    counts = np.array([0, *np.random.default_rng(0).integers(0, 700, 300), 3 * MIB, 0, 1])
    firsts, size = np.cumsum(counts + 3) - counts, int((counts + 3).sum()) + 5
    source = pattern(2 * size, "f4")[:: 2 if 0 in strided else 1][:size]
    target = bfloat16s(2 * size)[:: -2 if 1 in strided else 1][:size]
    cast(scheduler, source, target, np.stack([firsts * 4, (firsts + 5) * 2, counts], axis=1))
    expected = np.zeros(size, "f4")
    for first, count in zip(firsts, counts, strict=True):
        expected[first + 5 :][:count] = source[first:][:count]
    assert agrees(target, expected)


@pytest.mark.parametrize("rows", [1, 100])
def test_a_file_is_read_at_any_offset_and_one_that_has_shrunk_is_an_error(
    scheduler, pool, tmp_path, rows
):
    source, target, path = pattern((rows, 90), "f4"), bfloat16s(rows * 50), tmp_path / "weights"
    path.write_bytes(b"odd" + source.tobytes())
    file = pool.allocate_memory_mapped(3 + source.nbytes, path)
    runs = [(3 + row * 90 * 4, row * 50 * 2, 50) for row in range(rows)]
    cast(scheduler, file, target, runs, ("float32", "bfloat16"))
    assert agrees(target, source[:, :50].ravel())
    path.write_bytes(b"")
    with pytest.raises(pl.TransferError, match="truncated"):
        cast(scheduler, file, target, runs, ("float32", "bfloat16"))


@pytest.mark.parametrize("held", ["source", "target"])
def test_a_cast_keeps_its_place_among_transfers(scheduler, gate, held):
    source, target = np.ones(99, "f4"), np.zeros(99, "f2")
    array = source if held == "source" else target
    scheduler.schedule(np.full_like(array, 2), array, after=gate)

    async def main():
        with pytest.raises(TimeoutError):
            await suspend(casting(scheduler, source, target, deadline=time.monotonic()))
        task = asyncio.ensure_future(suspend(casting(scheduler, source, target)))
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        assert (scheduler.pending_count, target.any()) == (1, False)
        asyncio.get_running_loop().call_soon(gate.set_result, None)
        await suspend(casting(scheduler, source, target))

    asyncio.run(main())
    assert set(target) == {2 if held == "source" else 1}


def test_a_cast_reads_and_writes_replicas_as_a_transfer_does(fabric):
    source, target = np.arange(99, dtype="f4"), np.zeros(99, "f2")
    stale, written = (fabric.coherence.replicate(each, "cpu:1") for each in (source, target))
    cast(fabric.scheduler, stale, written)
    fabric.coherence.record_access(target, "read")
    assert agrees(target, source)


@pytest.mark.gpu
@pytest.mark.parametrize("ends", [("cuda:0", "cpu:0"), ("cpu:0", "cuda:0"), ("cuda:0", "cuda:0")])
def test_buffers_on_a_gpu_are_cast(fabric, ends):
    source = edges("float32")
    with fabric.buffers.create_empty(ends[1], source.shape, "bfloat16") as target:
        cast(fabric.scheduler, fabric.buffers.create(source, ends[0]), target)
        assert agrees(target.numpy(), source)


@pytest.mark.gpu
@needs_cuda
def test_pytorch_casts_on_the_gpu_after_the_current_stream_in_bounded_memory(scheduler):
    source, target = torch.zeros(9 * MIB).cuda(), bfloat16s(9 * MIB)
    cast(scheduler, source[:1], target)  # a new link waits for all streams
    torch.cuda.reset_peak_memory_stats()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        cast(scheduler, source.add_(1), target)
    assert agrees(target, np.ones(9 * MIB, "f4"))
    assert 0 < torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= 32 * MIB
