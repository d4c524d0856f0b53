import ctypes
import mmap
import os
import time

import numpy as np

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
LIMIT = 30  # seconds, for any wait that should end at once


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


def wait_until(condition):
    deadline = time.monotonic() + LIMIT
    while not condition():
        assert time.monotonic() < deadline
        os.sched_yield()


def leaky_array():
    """Two pages that are secretly one, so that what is written to the first does not stay."""
    page, map_fixed = mmap.PAGESIZE, 0x10
    with os.fdopen(os.memfd_create("leaky"), "wb") as file:
        file.truncate(2 * page)
        array = np.frombuffer(mmap.mmap(file.fileno(), 2 * page), np.uint8)
        second = ctypes.c_void_p(array.ctypes.data + page)
        protection, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | map_fixed
        size, offset = ctypes.c_size_t(page), ctypes.c_long(0)
        ctypes.CDLL(None).mmap(second, size, protection, flags, file.fileno(), offset)
    return array
