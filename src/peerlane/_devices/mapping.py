"""Shared mappings of a descriptor. Python's `mmap` can neither align one nor bind it to a node."""

import ctypes
import errno
import functools
import mmap
import os
import weakref
from typing import NoReturn

import numpy as np
from numpy.ctypeslib import as_array  # now: a child forked amid its lazy import would hang on it
from numpy.typing import NDArray

from peerlane._arguments import MIB, round_up

PAGE = mmap.PAGESIZE
HUGE_PAGE = 2 * MIB

MADV_DOFORK = 11
MADV_POPULATE_WRITE = 23  # Linux 5.14
F_ADD_SEALS, F_SEAL_WRITE = 1033, 8  # which conda's Python lacks

_PROT_NONE, _MAP_FIXED, _MAP_FAILED = 0, 0x10, ctypes.c_size_t(-1).value
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_MPOL_PREFERRED = 1
_SYS_MBIND = {"x86_64": 237, "aarch64": 235}

_IPC_PRIVATE, _IPC_RMID, _IPC_STAT = 0, 0, 2
_GONE = errno.EINVAL, errno.EIDRM

_libc = ctypes.CDLL(None, use_errno=True)
_word, _int = ctypes.c_size_t, ctypes.c_int
_libc.mmap.argtypes, _libc.mmap.restype = (_word, _word, _int, _int, _int, ctypes.c_long), _word
_libc.shmat.restype, _libc.shmdt.argtypes = ctypes.c_long, (_word,)
_libc.munmap.argtypes = (_word, _word)
_libc.madvise.argtypes = (_word, _word, _int)


class Mapping:
    """Maps the first `size` bytes of `fd` on a huge-page boundary, and takes `fd` over."""

    def __init__(self, fd: int, size: int, *, writable: bool = True) -> None:
        self.fd, self.size, self.writable = fd, size, writable
        weakref.finalize(self, os.close, fd).atexit = False
        # The slack also keeps two mappings apart, so that their free ranges never merge.
        span = round_up(size, PAGE) + HUGE_PAGE
        start = _map(0, span, _PROT_NONE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)
        weakref.finalize(self, _libc.munmap, start, span).atexit = False
        self.address = round_up(start, HUGE_PAGE)
        if size:
            protection = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
            _map(self.address, size, protection, mmap.MAP_SHARED | _MAP_FIXED, fd)
            advise(self.address, size, mmap.MADV_DONTDUMP)  # a core dump would fill every hole


class SystemVSegment:
    """A byte of shared memory that takes no descriptor, and exists while some process has it."""

    def __init__(self) -> None:
        self.id: int = _libc.shmget(_IPC_PRIVATE, _word(1), 0o600)
        address = _libc.shmat(self.id, None, 0)
        _libc.shmctl(self.id, _IPC_RMID, None)
        if address == -1:
            raise OSError("no System V segment can be made")
        weakref.finalize(self, _libc.shmdt, address).atexit = False

    @staticmethod
    def exists(number: int) -> bool:
        status = ctypes.create_string_buffer(256)  # more than a `shmid_ds`
        return _libc.shmctl(number, _IPC_STAT, status) == 0 or ctypes.get_errno() not in _GONE


def memory_file(name: str, *, sealable: bool = False) -> int:
    """Returns a new memfd. conda's Python is built without `os.memfd_create`."""
    fd: int = _libc.memfd_create(name.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING * sealable)
    if fd < 0:
        _raise_errno()
    return fd


def prefer_node(address: int, size: int, node: int) -> None:
    """Has pages come from one NUMA node for as long as that has any. Raises `OSError`."""
    words = node // 64 + 1
    mask = (ctypes.c_uint64 * words)()
    mask[-1] = 1 << node % 64
    numbers = (_SYS_MBIND[os.uname().machine], address, size, _MPOL_PREFERRED)
    if _libc.syscall(*map(_word, numbers), mask, _word(words * 64 + 1), _word(0)) != 0:
        _raise_errno()


def advise(address: int, size: int, advice: int) -> None:
    if _libc.madvise(address, size, advice) != 0:
        _raise_errno()


@functools.cache
def can_discard() -> bool:
    """Whether the kernel can free a part of shared memory. gVisor cannot."""
    with mmap.mmap(-1, PAGE) as page:
        try:
            page.madvise(mmap.MADV_REMOVE)
        except OSError:
            return False
    return True


def bytes_at(address: int, size: int) -> NDArray[np.uint8]:
    anchor = as_array((ctypes.c_uint8 * 1).from_address(address))
    return np.lib.stride_tricks.as_strided(anchor, (size,), (1,))


def _map(address: int, size: int, protection: int, flags: int, fd: int) -> int:
    mapped: int = _libc.mmap(address, size, protection, flags, fd, 0)
    if mapped == _MAP_FAILED:
        _raise_errno()
    return mapped


def _raise_errno() -> NoReturn:
    number = ctypes.get_errno()
    raise OSError(number, os.strerror(number))
