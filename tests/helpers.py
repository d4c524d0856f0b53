import ctypes
import mmap
import os
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
LIMIT = 30  # seconds, for any wait that should end at once
# It neither counts the pages of a memory file, nor frees a part of one.
IN_GVISOR = "RssShmem" not in Path("/proc/self/status").read_text()

RECORD = np.dtype([("id", "<u2"), ("position", "<f4", (3,)), ("tag", "S3")])


def numpy_types():
    import ml_dtypes  # it takes over a second, which most child processes need not pay

    return [
        *["?", "u1", "i2", "f2", ">i4", "f8", "g", "c16", "S5", "U2", "V3", "M8[ns]", "m8[s]"],
        RECORD,
        np.dtype({"names": ["padded"], "formats": ["u1"], "offsets": [1], "itemsize": 5}),
        ml_dtypes.bfloat16,
        ml_dtypes.float8_e4m3fn,
        ml_dtypes.float8_e5m2,
    ]


def pattern(shape, dtype="uint8", seed=0):
    """Random bits."""
    dtype = np.dtype(dtype)
    nbytes = int(np.prod(shape)) * dtype.itemsize
    raw = np.frombuffer(bytearray(np.random.default_rng(seed).bytes(nbytes)), np.uint8)
    return raw.view(dtype).reshape(shape)


def same(a, b):
    """Bit for bit, so NaN equals itself."""
    a, b = np.asarray(a), np.asarray(b)
    raw = f"V{a.itemsize}"  # or a record's padding would be left out
    return (a.shape, a.dtype) == (b.shape, b.dtype) and a.view(raw).tobytes() == b.view(
        raw
    ).tobytes()


def address(buffer):
    if buffer.device.capabilities.host_accessible:
        return buffer.numpy().ctypes.data
    return buffer.__cuda_array_interface__["data"][0]


def strided(buffer, pick):
    """Whatever view `pick` takes of a NumPy array, of a buffer on any device."""
    if buffer.device.capabilities.host_accessible:
        return pick(buffer.numpy())
    interface = buffer.__cuda_array_interface__
    picked = pick(np.asarray(SimpleNamespace(__array_interface__=interface)))  # never read
    picked = picked.__array_interface__ | ({} if picked.size else {"data": (0, False)})
    return SimpleNamespace(owner=buffer, __cuda_array_interface__=picked)


def wait_until(condition, seconds=LIMIT):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        os.sched_yield()


def leaky_array():
    """Two pages that are secretly one, so that what is written to the first does not stay."""
    page, map_fixed = mmap.PAGESIZE, 0x10
    with os.fdopen(ctypes.CDLL(None).memfd_create(b"leaky", 0), "wb") as file:
        file.truncate(2 * page)
        array = np.frombuffer(mmap.mmap(file.fileno(), 2 * page), np.uint8)
        second = ctypes.c_void_p(array.ctypes.data + page)
        protection, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | map_fixed
        size, offset = ctypes.c_size_t(page), ctypes.c_long(0)
        ctypes.CDLL(None).mmap(second, size, protection, flags, file.fileno(), offset)
    return array
