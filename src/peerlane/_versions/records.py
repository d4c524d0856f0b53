"""Small records in a slot's file, each with one writer, which anybody reads without a lock.

A record is written by one system call within one page, so neither a signal nor a kill leaves half
of it. A reader can still meet a write that is under way, which the checksum shows.
"""

import os
import pickle
import struct
import zlib
from typing import Any

from peerlane._native import Channel

_BYTES = 2048
_HEAD = struct.Struct("<II")  # a checksum and a length


def write(fd: int, number: int, value: tuple[Any, ...]) -> None:
    data = pickle.dumps(value, 5)
    if _HEAD.size + len(data) > _BYTES:
        raise ValueError("a version's number or a subscriber's label is too long; shorten it")
    os.pwrite(fd, _HEAD.pack(zlib.crc32(data), len(data)) + data, _offset(number))


def read(fd: int, number: int) -> Any:
    """Returns a record, or None if it has never been written."""
    while True:
        page = os.pread(fd, _BYTES, _offset(number))
        checksum, length = _HEAD.unpack_from(page)
        if zlib.crc32(data := page[_HEAD.size : _HEAD.size + length]) == checksum:
            return pickle.loads(data) if length else None


def _offset(number: int) -> int:
    return Channel.SPAN + number * _BYTES  # in the region where a queue would have its streams
