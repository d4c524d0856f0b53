"""The memory file of the channels that one call has made. Each has a sparse region of it."""

import contextlib
import os
import socket
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from peerlane._channels.channel import MappedChannel
from peerlane._channels.descriptors import DescriptorStore
from peerlane._channels.options import Spec
from peerlane._devices.mapping import memory_file
from peerlane._errors import OutOfMemoryError
from peerlane._native import Channel
from peerlane._runtime import process
from peerlane._sharing import rendezvous
from peerlane._sharing.offers import Offer, Ticket, process_being_started

_lock = threading.RLock()
_files: "weakref.WeakValueDictionary[str, ChannelFile]" = weakref.WeakValueDictionary()


class ChannelFile(Offer):
    """Owns `fds`: the memory's, and for queues to GPUs, both ends of their descriptor store."""

    def __init__(self, fds: list[int], key: str | None = None) -> None:
        super().__init__(key)
        self.fds, self.fd = fds, fds[0]
        weakref.finalize(self, os.close, self.fd).atexit = False
        self.descriptor_store = DescriptorStore(*fds) if fds[1:] else None
        self._mapped_channels: weakref.WeakValueDictionary[int, MappedChannel]
        self._mapped_channels = weakref.WeakValueDictionary()
        _files[self.key] = self

    def __reduce__(self) -> tuple[object, ...]:
        if process_being_started():  # its child needs nothing more of this process
            from multiprocessing.reduction import DupFd

            return _inherit, (rendezvous.VERSION, self.key, list(map(DupFd, self.fds)))
        return redeem, (self.ticket(self),)

    @contextlib.contextmanager
    def answer(self) -> Iterator[tuple[object, list[int]]]:
        yield self.key, self.fds

    def attach(self, spec: Spec) -> MappedChannel:
        with _lock:
            mapped_channel = self._mapped_channels.get(spec.region)
            if mapped_channel is None:
                mapped_channel = self._mapped_channels[spec.region] = MappedChannel(self, spec)
            return mapped_channel


def create(queues: int, *, for_gpus: bool) -> ChannelFile:
    fds: list[int] = []
    try:
        fds.append(memory_file("peerlane-queue"))
        os.ftruncate(fds[0], 2 * queues * Channel.SPAN)  # see `Spec.region`
        if for_gpus:
            fds += [end.detach() for end in socket.socketpair(type=socket.SOCK_SEQPACKET)]
    except OSError as error:
        for fd in fds:
            os.close(fd)
        raise OutOfMemoryError(f"cannot make a queue: {error.strerror}; see ulimit -a") from None
    return ChannelFile(fds)


def adopt(key: str, fds: list[int]) -> ChannelFile:
    """A process has one mapping of a queue, however many handles it opens."""
    with _lock:
        if (known := _files.get(key)) is None:
            return ChannelFile(fds, key)
    for fd in fds:
        os.close(fd)
    return known


def redeem(ticket: Ticket) -> ChannelFile:
    rendezvous.check_version(ticket.version, "a queue")
    return _files.get(ticket.key) or adopt(*ticket.redeem("a queue"))


def _inherit(version: int, key: str, duplicates: list[Any]) -> ChannelFile:
    rendezvous.check_version(version, "a queue")
    fds = [duplicate.detach() for duplicate in duplicates]
    for fd in fds:
        os.set_inheritable(fd, False)
    return adopt(key, fds)


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


process.on(process.InChild.MODULES, _renew_lock)
