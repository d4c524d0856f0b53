"""Keeps descriptors of GPU memory that belongs to a channel, and not to any process.

They lie in one unread packet, in a socket that all its processes hold and only peek at.
A change sends a new packet before it removes the old, so a death at any point loses no descriptor.
"""

import contextlib
import errno
import os
import socket
import struct
import time
import weakref
from collections.abc import Iterator
from typing import NamedTuple

from peerlane._channels import locks
from peerlane._native import Lease
from peerlane._sharing.rendezvous import MOST_AT_ONCE, receive_fds

_TOKEN_BYTES = 8  # a packet starts with these, by which its sender knows it
_LABEL = struct.Struct("<QQQ40s")
_LONGEST_PACKET = _TOKEN_BYTES + MOST_AT_ONCE * _LABEL.size


class Segment(NamedTuple):
    """One allocation of GPU memory, in which a queue places the arrays of its messages."""

    queue: int
    space: int
    """Its number in the queue's shared heap. No later segment gets the same."""
    size: int
    gpu: str


class DescriptorStore:
    def __init__(self, file_fd: int, posting_fd: int, reading_fd: int) -> None:
        self._file_fd = file_fd
        self._posting, self._reading = ends = [
            socket.socket(fileno=fd) for fd in (posting_fd, reading_fd)
        ]
        for end in ends:
            end.setblocking(False)
            weakref.finalize(self, end.close).atexit = False

    def segments(self) -> list[Segment]:
        return _segments_in(self._peek())

    @contextlib.contextmanager
    def opened(self) -> Iterator[dict[Segment, int]]:
        """Gives a descriptor of each segment, for as long as the block lasts."""
        try:
            packet, fds = receive_fds(self._reading, _LONGEST_PACKET, socket.MSG_PEEK)
        except BlockingIOError:
            packet, fds = b"", []
        try:
            yield dict(zip(_segments_in(packet), fds, strict=True))
        finally:
            for fd in fds:
                os.close(fd)

    @contextlib.contextmanager
    def locked(self, deadline: float) -> Iterator[None]:
        """Keeps other processes and threads from calling `replace`. Raises `TimeoutError`."""
        while (locked := Lease.lock(self._file_fd, locks.CHANGING_SEGMENTS, True)) < 0:
            if time.monotonic() > deadline:
                raise TimeoutError
            time.sleep(1e-4)
        lease = Lease(locked, False)
        try:
            yield
        finally:
            del lease

    def replace(self, segments: dict[Segment, int]) -> None:
        """Makes these all the segments that there are. Raises `OSError` if they are too many."""
        if len(segments) > MOST_AT_ONCE:
            raise OSError(errno.ENOSPC, f"queues of one call share {MOST_AT_ONCE} GPU allocations")
        labels = (_LABEL.pack(*each[:-1], each.gpu.encode()) for each in segments)
        packet = os.urandom(_TOKEN_BYTES) + b"".join(labels)
        socket.send_fds(self._posting, [packet], list(segments.values()))
        while self._peek() != packet:  # a process that died here may have left one of its own
            self._reading.recv(_LONGEST_PACKET)

    def _peek(self) -> bytes:
        try:
            return self._reading.recv(_LONGEST_PACKET, socket.MSG_PEEK)
        except BlockingIOError:
            return b""


def _segments_in(packet: bytes) -> list[Segment]:
    labels = _LABEL.iter_unpack(packet[_TOKEN_BYTES:])
    return [Segment(queue, space, size, gpu.decode()) for queue, space, size, gpu in labels]
