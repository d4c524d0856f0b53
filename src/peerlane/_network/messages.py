"""What two processes say to each other, in NIXL's notifications.

A *peer* calls, and the other process answers it as its *guest*. All that a guest has been given
belongs to one of its *claims*, and is kept until it drops that claim or its connection ends.
"""

import enum
import pickle
from typing import Any, NamedTuple

from peerlane._sharing import rendezvous

_GREETING = b"peerlane" + rendezvous.VERSION.to_bytes(4, "little")


class Kind(enum.Enum):
    # From a peer
    HELLO = enum.auto()
    CALL = enum.auto()
    CANCEL = enum.auto()
    DROP = enum.auto()
    GOODBYE = enum.auto()
    # To a peer
    REPLY = enum.auto()
    DISMISSAL = enum.auto()
    # Either way
    PING = enum.auto()
    PONG = enum.auto()


class Message(NamedTuple):
    kind: Kind
    session: int
    """Names one peer and its guest. A new connection begins a new one."""
    number: int = 0
    """Of a call or a claim."""
    body: Any = None

    def encode(self) -> bytes:
        return _GREETING + pickle.dumps((self.kind.value, *self[1:]), 5)

    @classmethod
    def decode(cls, packet: bytes) -> "Message":
        if not packet.startswith(_GREETING):
            raise ValueError("it is not from this version of Peerlane")
        kind, *rest = pickle.loads(memoryview(packet)[len(_GREETING) :])
        return cls(Kind(kind), *rest)
