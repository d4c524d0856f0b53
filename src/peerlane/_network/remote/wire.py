"""Packed messages between two hosts: small parts inside a call, and the *bulk* through memory."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from peerlane._arguments import KIB, round_up
from peerlane._arrays import tracking, views
from peerlane._arrays.buffer import P2PBuffer, view_of
from peerlane._errors import TransferError
from peerlane._native import View

_LONGEST_INLINE, _MOST_INLINE = 64 * KIB, 256 * KIB
_ALIGNMENT = 256
_BYTE = np.dtype(np.uint8)


class WireMessage(NamedTuple):
    """One message, or a batch of records."""

    kind: int
    views: list[View]
    """Its payload, and then its arrays."""


Contents = list[tuple[int, list[bytes | int]]]
"""Each message's kind and parts. A number is the size of the next part of the bulk."""


def bytes_view(data: bytes | bytearray | memoryview) -> View:
    return view_of(np.frombuffer(data, _BYTE))


def encode(messages: Sequence[WireMessage]) -> tuple[Contents, list[View]]:
    """Returns the messages' contents for a call, and their bulk."""
    bulk, room = [], _MOST_INLINE

    def listed(view: View) -> bytes | int:
        nonlocal room
        is_plain = view.device.capabilities.host_accessible and not tracking.concerns(view)
        if not view.nbytes or (is_plain and view.nbytes <= min(room, _LONGEST_INLINE)):
            room -= view.nbytes
            return bytes(P2PBuffer(view))
        bulk.append(view)
        return view.nbytes

    return [(kind, list(map(listed, parts))) for kind, parts in messages], bulk


def bulk_sizes(contents: Contents) -> list[int]:
    sizes = [part for _, parts in contents for part in parts if isinstance(part, int)]
    if min(sizes, default=1) <= 0:
        raise TransferError("a message from another host is damaged: it has an impossible size")
    return sizes


def bulk_size(contents: Contents) -> int:
    return sum(round_up(size, _ALIGNMENT) for size in bulk_sizes(contents))


def bulk_places(bulk: Sequence[View], memory: View) -> list[P2PBuffer]:
    """Where in `memory` each part of the bulk goes."""
    found, offset = [], 0
    for part in bulk:
        found.append(P2PBuffer(views.dense(memory, part.dtype, part.shape, offset)))
        offset += round_up(part.nbytes, _ALIGNMENT)
    return found


def bulk_in(memory: View, contents: Contents) -> list[View]:
    """Returns the parts of the bulk, which `bulk_places` has put into `memory`."""
    if bulk_size(contents) > memory.nbytes:
        raise TransferError("a message from another host is damaged: it exceeds its memory")
    found, offset = [], 0
    for size in bulk_sizes(contents):
        found.append(views.dense(memory, _BYTE, (size,), offset))
        offset += round_up(size, _ALIGNMENT)
    return found


def decode(contents: Contents, bulk: Sequence[View]) -> list[WireMessage]:
    """Makes messages from the contents of a call, and from the parts of their bulk."""
    remaining = iter(bulk)

    def found(part: bytes | int) -> View:
        return next(remaining) if isinstance(part, int) else bytes_view(bytearray(part))

    return [WireMessage(kind, list(map(found, parts))) for kind, parts in contents]
