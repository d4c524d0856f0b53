import array
import copy
import ctypes
import gc
import io
import struct
import weakref

import ml_dtypes
import numpy as np
import pytest
import torch
from helpers import LIMIT, MIB, RECORD, pattern, same
from hypothesis import given
from hypothesis import strategies as st

import peerlane as pl

HAS_DLPACK_1 = np.lib.NumpyVersion(np.__version__) >= "2.1.0"
TORCH_TYPES = [
    getattr(torch, name)
    for name in [
        "uint8",
        "int8",
        "int16",
        "uint32",
        "int64",
        "float16",
        "bfloat16",
        "float32",
        "float64",
        "complex64",
        "float8_e4m3fn",
        "float8_e4m3fnuz",
        "float8_e5m2",
        "float8_e5m2fnuz",
        "float8_e8m0fnu",
    ]
    if hasattr(torch, name)
]


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize("dtype", TORCH_TYPES, ids=str)
def test_tensors_come_back_bit_for_bit(fabric, dtype):
    if "float8" in str(dtype) and torch.__version__ < "2.10":
        pytest.skip("this PyTorch has no float8 in DLPack")
    original = torch.from_numpy(pattern((6, 32))).view(dtype)
    for source in (original, OnlyDLPack(original)):
        back = torch.from_dlpack(fabric.buffers.create(source, "cpu:1"))
        assert back.dtype == dtype
        assert torch.equal(back.view(torch.uint8), original.view(torch.uint8))
    assert torch.from_dlpack(fabric.buffers.create_empty("cpu:0", 2, dtype)).dtype == dtype


def test_a_parameter_is_updated_in_place(scheduler):
    layer = torch.nn.Linear(4, 3)
    scheduler.schedule(torch.ones(3, 4), layer.weight).result(LIMIT)
    assert layer.weight.requires_grad
    assert layer.weight.sum() == 12


@pytest.mark.parametrize(
    "source", [b"abcd", bytearray(b"abcd"), array.array("h", [1, 2]), np.int32(7)]
)
def test_anything_with_the_buffer_protocol_is_a_source(fabric, source):
    assert bytes(fabric.buffers.create(source, "cpu:0")) == bytes(memoryview(source))


def freed_tensor():
    tensor = torch.ones(8)
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: [1, 2], "list"),
        (lambda: np.array([None]), "object"),
        (lambda: np.zeros(1, [("a", "O")]), "plain bytes"),
        (lambda: torch.ones(2).to_sparse(), "to_dense"),
        (lambda: torch.ones(2, dtype=torch.complex64).conj(), "resolve_conj"),
        (lambda: np.ma.array([1], mask=[True]), "mask"),
        (freed_tensor, "no memory"),
    ],
)
def test_what_is_not_plain_memory_is_refused(make, message):
    with pytest.raises(TypeError, match=message):
        pl.wrap(make())


def test_a_dtensor_is_refused_with_the_remedy(run_program):
    code = """
        import torch
        from torch.distributed.tensor import DTensor, Replicate, init_device_mesh
        from torch.testing._internal.distributed.fake_pg import FakeStore
        torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
        tensor = DTensor.from_local(torch.ones(4), init_device_mesh("cpu", (1,)), [Replicate()])
        try:
            pl.wrap(tensor)
        except TypeError as error:
            print(error, pl.wrap(tensor.to_local()).size)
    """
    assert run_program(code).endswith("to_local() 4")


def test_every_export_shares_the_memory(fabric):
    buffer = fabric.buffers.create(np.zeros(4, np.float32), "cpu:1")
    buffer.numpy()[0] = 1
    np.asarray(buffer)[1] = 2
    torch.from_dlpack(buffer)[2] = 3
    memoryview(buffer)[3] = 4
    torch.from_dlpack(buffer.__dlpack__(copy=True))[:] = 9
    np.array(buffer)[:] = 9
    assert buffer.numpy().tolist() == [1, 2, 3, 4]
    assert np.shares_memory(np.from_dlpack(buffer), buffer.numpy())


@pytest.mark.parametrize(("copy", "flags"), [(None, 0), (False, 0), (True, 2)])
def test_dlpack_flags_a_copy_as_one(fabric, copy, flags):
    buffer = fabric.buffers.create_empty("cpu:0", 4, "bfloat16")
    capsule = buffer.__dlpack__(max_version=(1, 0), copy=copy)
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    tensor = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor_versioned")
    assert struct.unpack("IIPPQ", ctypes.string_at(tensor, 32))[-1] == flags


@pytest.mark.parametrize(
    "export", [pl.P2PBuffer.numpy, np.asarray, memoryview, torch.from_dlpack, lambda b: b[:]]
)
def test_an_export_keeps_the_memory_past_every_close(fabric, pool, export):
    buffer = fabric.buffers.create(pattern(MIB), "cpu:0")
    exported = export(buffer)
    buffer.close()
    pool.allocate(MIB).numpy()[:] = 0
    fabric.close()
    assert same(exported, pattern(MIB))
    assert pool.statistics().active_buffers == 1
    del exported
    assert (pool.statistics().active_buffers, pool.statistics().reserved_bytes) == (0, 0)


def test_a_type_that_an_export_cannot_express_has_another_way(fabric):
    buffer = fabric.buffers.create(pattern(4, ml_dtypes.bfloat16), "cpu:0")
    file = io.BytesIO()
    file.write(buffer)
    assert file.getvalue() == bytes(buffer) == pattern(8).tobytes()
    for unusual in (pattern(2, RECORD), pattern(2, ">i4"), pattern(4)[::-1]):
        with pytest.raises(BufferError, match=r"\.numpy\(\)"):
            torch.from_dlpack(pl.wrap(unusual))


@pytest.mark.parametrize("disguise", [lambda a: a, memoryview] + [OnlyDLPack] * HAS_DLPACK_1)
def test_read_only_stays_read_only(scheduler, disguise):
    original = pattern(16)
    original.flags.writeable = False
    buffer = pl.wrap(disguise(original))
    assert not buffer.numpy().flags.writeable
    assert not (HAS_DLPACK_1 and np.from_dlpack(buffer).flags.writeable)
    assert memoryview(buffer).readonly
    with pytest.raises(ValueError, match="read-only"):
        scheduler.schedule(np.zeros(8, np.uint8), buffer[8:])
    assert same(original, pattern(16))


def test_a_wrapped_array_lives_exactly_as_long_as_it_is_needed(scheduler, gate):
    source, target = pattern(MIB).copy(), np.zeros(MIB, np.uint8)
    alive = weakref.ref(source)
    transfer = scheduler.schedule(pl.wrap(source), target, after=gate)
    del source
    gc.collect()
    assert alive() is not None
    gate.set_result(None)
    transfer.result(LIMIT)
    assert alive() is None
    assert same(target, pattern(MIB))


@given(st.lists(st.slices(9), max_size=3), st.sampled_from(["u1", "u2", "f4", "c8"]))
def test_views_agree_with_numpy(keys, dtype):
    expected = pattern((9, 4), "u2")
    buffer = pl.wrap(expected)
    for key in keys:
        expected, buffer = expected[key], buffer[key]
    assert same(buffer.view(dtype).numpy(), expected.view(dtype))
    assert all(same(row, wanted) for row, wanted in zip(buffer, expected, strict=True))
    if len(expected):
        assert np.shares_memory(buffer[-1].numpy(), expected[-1])


def test_reshaping_makes_views_and_never_copies(pool):
    buffer = pool.allocate(24)
    buffer.view("int16").reshape(2, -1, 3).numpy()[:] = -1
    assert buffer.reshape((4, 6)).numpy().min() == 255
    for wrong in ((5, -1), (-1, -1), (-2, -12), 25):
        with pytest.raises(ValueError, match="24 elements"):
            buffer.reshape(wrong)
    with pytest.raises(ValueError, match="strided"):
        buffer[::2].reshape(3, 4)
    with pytest.raises(ValueError, match="contiguous"):
        buffer[::2].view("int16")
    with pytest.raises(ValueError, match="23 bytes"):
        buffer[1:].view("int16")
    with pytest.raises(IndexError, match="24"):
        buffer[24]


@pytest.mark.parametrize(
    "use", [pl.P2PBuffer.numpy, pl.P2PBuffer.wait, memoryview, np.asarray, pl.wrap, lambda b: b[:1]]
)
def test_a_closed_buffer_says_so(pool, use):
    with pool.allocate(8) as buffer:
        pass
    buffer.close()
    assert buffer.nbytes == 8
    with pytest.raises(pl.ClosedError, match="is closed"):
        use(buffer)


def test_a_buffer_is_not_shared_in_place_of_a_copy(pool):
    with pytest.raises(TypeError, match="create"):
        copy.deepcopy(pool.allocate(1))


def test_a_wrapped_tensor_that_has_moved_its_memory_is_refused(fabric):
    tensor = torch.ones(MIB)
    view = pl.wrap(tensor)[1:]
    tensor.resize_(8 * MIB)
    with pytest.raises(ValueError, match="wrap it again"):
        fabric.buffers.create(view, "cpu:1")
