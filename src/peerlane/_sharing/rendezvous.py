"""Passes descriptors over sockets that are not in the file system, and end with their process."""

import contextlib
import errno
import hashlib
import os
import pickle
import socket
import struct
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

from peerlane._errors import (
    PeerLostError,
    StaleHandleError,
    naming_limits,
    os_error,
    starting_threads,
)
from peerlane._runtime import process

VERSION = 4
"""Of this protocol, and of all that travels by it."""

Answer: TypeAlias = AbstractContextManager[tuple[object, list[int]]]
"""A reply and its descriptors, which stay open within the context."""
Answerer: TypeAlias = Callable[[str, list[int]], Answer]
"""It is given a request and the descriptors that came with it, which are closed afterwards."""

_GREETING = struct.Struct("<8sII")  # a magic, the version, and how many descriptors follow
_MAGIC = b"peerlane"
_CREDENTIALS = struct.Struct("iII")  # a process, a user and a group
MOST_AT_ONCE = 253  # descriptors in one packet, by the kernel's limit
_LONGEST_PACKET = 1 << 17
_BIND_TRIES = 200
PATIENCE_SECONDS = 30.0


class Server:
    """Answers at `name` while it lives. `answer` raises `LookupError` for what it lacks."""

    def __init__(self, name: str, answer: Answerer) -> None:
        self.name = name
        with naming_limits():
            listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        try:
            _bind(listener, _address(name))
            listener.listen(socket.SOMAXCONN)
            thread = threading.Thread(target=_serve, args=[listener, answer], daemon=True)
            thread.name = "peerlane-sharing"
            with starting_threads():
                thread.start()
        except BaseException:
            listener.close()
            raise
        self._thread = thread
        self._stop = weakref.finalize(self, _stop, listener, os.getpid())
        self._stop.atexit = False  # a child that is still starting may need it
        _servers.add(self)

    def close(self) -> None:
        """Stops answering. Once this returns, the name is free."""
        self._stop()
        if self._thread is not threading.current_thread():
            self._thread.join(PATIENCE_SECONDS)


@naming_limits()
def ask(
    name: str,
    request: str,
    subject: str,
    enclosed: Sequence[int] = (),
    patience: float = PATIENCE_SECONDS,
) -> tuple[Any, list[int]]:
    """Raises `LookupError` if nobody is there, or if they no longer have it."""
    fds: list[int] = []
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as line:
            # Only a blocking socket waits for room in a full backlog.
            line.connect(_address(name))
            line.settimeout(patience)
            line.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, True)
            if enclosed:
                socket.send_fds(line, [request.encode()], enclosed)
            else:
                line.send(request.encode() or b" ")
            packet = _receive_from_same_user(line, _LONGEST_PACKET, subject, fds)
            if not packet:
                raise LookupError(subject)
            magic, version, count = _GREETING.unpack_from(packet)
            check_version(version if magic == _MAGIC else None, subject)
            while len(fds) < count:
                fds += _receive_fds(line, subject)
        reply, error = pickle.loads(packet[_GREETING.size :])
        if error is not None:
            raise error
        return reply, fds
    except BaseException as error:
        for fd in fds:
            os.close(fd)
        if isinstance(error, ConnectionError):
            raise LookupError(subject) from None
        if isinstance(error, TimeoutError):
            raise PeerLostError(
                f"the process that has {subject} did not answer within {patience:.3g} s; "
                "it may be stopped"
            ) from None
        raise


def check_version(version: int | None, subject: str) -> None:
    if version != VERSION:
        raise StaleHandleError(
            f"{subject} has layout version {version}, and this Peerlane has {VERSION}; "
            "install the same release for both processes"
        )


def receive_fds(line: socket.socket, size: int, flags: int = 0) -> tuple[bytes, list[int]]:
    """Raises `OSError` if the descriptors did not fit. `socket.recv_fds` drops its flags."""
    room = socket.CMSG_SPACE(4 * MOST_AT_ONCE)
    packet, extras, outcome, _ = line.recvmsg(size, room, flags | socket.MSG_CMSG_CLOEXEC)
    fds = _descriptors_in(extras)
    if outcome & socket.MSG_CTRUNC:
        for fd in fds:
            os.close(fd)
        raise os_error(errno.EMFILE)
    return packet, fds


def _descriptors_in(extras: list[tuple[int, int, bytes]]) -> list[int]:
    rights = (data for _, kind, data in extras if kind == socket.SCM_RIGHTS)
    return [fd for data in rights for fd in memoryview(data).cast("i")]


def _receive_fds(line: socket.socket, subject: str) -> list[int]:
    _, fds = receive_fds(line, 1)
    if not fds:
        raise LookupError(subject)
    return fds


def _address(name: str) -> str:
    return f"\0peerlane-{os.geteuid()}-{hashlib.sha256(os.fsencode(name)).hexdigest()[:48]}"


def _bind(listener: socket.socket, address: str) -> None:
    """A child that has just been forked holds, for a moment, a name that its parent has closed."""
    for _ in range(_BIND_TRIES):
        with contextlib.suppress(OSError):
            return listener.bind(address)
        if _knock(address) != errno.ECONNREFUSED:
            break
        time.sleep(0.01)
    return listener.bind(address)


def _knock(address: str) -> int:
    """Connects and hangs up. Returns 0, or the number of the error."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK) as line:
        return line.connect_ex(address)


def _receive_from_same_user(line: socket.socket, size: int, subject: str, fds: list[int]) -> bytes:
    """Receives the first packet of a line that has `SO_PASSCRED` set, and clears that option.

    Its descriptors are added to `fds`.

    The line knows its peer's effective user, but gVisor reports the caller's own there. A packet
    carries its sender's real user everywhere.
    """
    peer = line.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    if _CREDENTIALS.unpack(peer)[1] == os.geteuid():
        room = socket.CMSG_SPACE(_CREDENTIALS.size) + socket.CMSG_SPACE(4 * MOST_AT_ONCE)
        packet, extras, outcome, _ = line.recvmsg(size, room, socket.MSG_CMSG_CLOEXEC)
        fds += _descriptors_in(extras)
        if outcome & socket.MSG_CTRUNC:
            raise os_error(errno.EMFILE)
        line.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, False)
        senders = {
            _CREDENTIALS.unpack(data)[1]
            for _, kind, data in extras
            if kind == socket.SCM_CREDENTIALS
        }
        if not packet or senders & {os.getuid(), os.geteuid()}:
            return packet
    raise PermissionError(f"{subject} belongs to another user, so it cannot be opened")


def _serve(listener: socket.socket, answer: Answerer) -> None:
    while True:
        try:
            line, _ = listener.accept()
        except OSError as error:
            if error.errno in (errno.EINVAL, errno.EBADF):  # it has been stopped
                return
            time.sleep(0.05)  # out of descriptors
            continue
        fds: list[int] = []
        with line, contextlib.suppress(OSError, LookupError, UnicodeError):
            line.settimeout(PATIENCE_SECONDS / 6)
            line.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, True)
            if request := _receive_from_same_user(line, _LONGEST_PACKET, "the request", fds):
                _reply(line, answer, request.decode(), fds)
        for fd in fds:
            os.close(fd)


def _reply(line: socket.socket, answer: Answerer, request: str, enclosed: list[int]) -> None:
    with contextlib.ExitStack() as stack:
        try:
            (reply, fds), failure = stack.enter_context(answer(request, enclosed)), None
        except LookupError:
            raise
        except Exception as error:
            reply, fds, failure = None, [], error.with_traceback(None)
        line.send(_GREETING.pack(_MAGIC, VERSION, len(fds)) + pickle.dumps((reply, failure)))
        for first in range(0, len(fds), MOST_AT_ONCE):
            socket.send_fds(line, [b"."], fds[first : first + MOST_AT_ONCE])


def _stop(listener: socket.socket, pid: int) -> None:
    with listener, contextlib.suppress(OSError):
        if pid == os.getpid():
            try:
                listener.shutdown(socket.SHUT_RDWR)
            except OSError:  # gVisor refuses it, so only a caller can wake the thread in `accept`
                address = listener.getsockname()
                listener.close()
                _knock(address)


_servers: "weakref.WeakSet[Server]" = weakref.WeakSet()


def _let_go_of_parents_names() -> None:
    for server in list(_servers):
        server._stop()  # noqa: SLF001


process.on(process.InChild.MODULES, _let_go_of_parents_names)
