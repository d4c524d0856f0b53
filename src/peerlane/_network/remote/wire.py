"""Packed messages between two hosts: small pieces inside a call, and the *bulk* through memory."""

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


class Pieces(NamedTuple):
    """One message, or a batch of records."""

    kind: int
    views: list[View]
    """Its payload, and then its arrays."""


Manifest = list[tuple[int, list[bytes | int]]]
"""Each message's kind and pieces. A number is the size of the next piece of the bulk."""


def bytes_view(data: bytes | bytearray | memoryview) -> View:
    return view_of(np.frombuffer(data, _BYTE))


def stow(messages: Sequence[Pieces]) -> tuple[Manifest, list[View]]:
    """Also gives the bulk."""
    bulk, room = [], _MOST_INLINE

    def listed(view: View) -> bytes | int:
        nonlocal room
        is_plain = view.device.capabilities.host_accessible and not tracking.concerns(view)
        if not view.nbytes or (is_plain and view.nbytes <= min(room, _LONGEST_INLINE)):
            room -= view.nbytes
            return bytes(P2PBuffer(view))
        bulk.append(view)
        return view.nbytes

    return [(kind, list(map(listed, pieces))) for kind, pieces in messages], bulk


def bulk_size(manifest: Manifest) -> int:
    sizes = [piece for _, pieces in manifest for piece in pieces if isinstance(piece, int)]
    if min(sizes, default=1) <= 0:
        raise TransferError("a message from another host is damaged: it has an impossible size")
    return sum(round_up(size, _ALIGNMENT) for size in sizes)


def berths(bulk: Sequence[View], memory: View) -> list[P2PBuffer]:
    """Where in `memory` each piece of the bulk goes."""
    found, offset = [], 0
    for piece in bulk:
        found.append(P2PBuffer(views.dense(memory, piece.dtype, piece.shape, offset)))
        offset += round_up(piece.nbytes, _ALIGNMENT)
    return found


def unstow(manifest: Manifest, memory: View | None) -> list[Pieces]:
    """`memory` has the bulk."""
    if bulk_size(manifest) > (memory.nbytes if memory else 0):
        raise TransferError("a message from another host is damaged: it exceeds its memory")
    offset = 0

    def found(piece: bytes | int) -> View:
        nonlocal offset
        if not isinstance(piece, int):
            return bytes_view(bytearray(piece))
        assert memory is not None
        start, offset = offset, offset + round_up(piece, _ALIGNMENT)
        return views.dense(memory, _BYTE, (piece,), start)

    return [Pieces(kind, list(map(found, pieces))) for kind, pieces in manifest]
