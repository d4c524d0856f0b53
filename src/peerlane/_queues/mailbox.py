"""Descriptors of GPU memory that belong to a queue, and not to any process.

They lie unread in a socket that all the queue's processes hold, and are only ever peeked at.
"""

import contextlib
import socket
import struct
import time
import weakref
from collections.abc import Iterator
from typing import NamedTuple

from peerlane._native import Lease
from peerlane._sharing.rendezvous import receive_fds

_SO_PEEK_OFF = 42
_LABEL = struct.Struct("<QQ40s")
_LOCK_BYTE = 1 << 30  # of the queue's file, clear of the members' leases


class Piece(NamedTuple):
    queue: int
    size: int
    gpu: str


class Mailbox:
    def __init__(self, file_fd: int, posting_fd: int, reading_fd: int) -> None:
        self._file_fd = file_fd
        self._posting, self._reading = ends = [
            socket.socket(fileno=fd) for fd in (posting_fd, reading_fd)
        ]
        for end in ends:
            end.setblocking(False)
            weakref.finalize(self, end.close).atexit = False
        self._posting.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 << 20)
        self._pieces: list[Piece] = []

    def post(self, piece: Piece, fd: int) -> None:
        """Raises `OSError` if it is full."""
        socket.send_fds(
            self._posting, [_LABEL.pack(piece.queue, piece.size, piece.gpu.encode())], [fd]
        )

    def pieces(self, *, fresh: bool) -> list[Piece]:
        if fresh:
            with self._locked(), contextlib.suppress(BlockingIOError):
                while True:
                    self._seek(len(self._pieces))
                    queue, size, gpu = _LABEL.unpack(
                        self._reading.recv(_LABEL.size, socket.MSG_PEEK)
                    )
                    self._pieces.append(Piece(queue, size, gpu.decode()))
        return self._pieces

    def fetch(self, position: int) -> int:
        """A new descriptor of a piece."""
        with self._locked():
            self._seek(position)
            return receive_fds(self._reading, _LABEL.size, socket.MSG_PEEK)[1][0]

    def _seek(self, position: int) -> None:
        self._reading.setsockopt(socket.SOL_SOCKET, _SO_PEEK_OFF, position * _LABEL.size)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """All processes share the socket's offset."""
        while (locked := Lease.lock(self._file_fd, _LOCK_BYTE, True)) < 0:
            time.sleep(1e-4)
        lease = Lease(locked, False)
        try:
            yield
        finally:
            del lease
