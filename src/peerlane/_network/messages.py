"""The RPC messages that two processes exchange, in NIXL's notifications.

A client calls, and a server answers. All that a client has been given belongs to one of its remote
references, and is kept until it drops that reference or its session ends.
"""

import enum
import io
import pickle
from typing import Any, NamedTuple

from peerlane._errors import PeerlaneError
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
    """Names one session of a client with a server. Connecting again begins a new one."""
    number: int = 0
    """Of a call or a remote reference."""
    body: Any = None
    """An error, if it could not be unpickled."""

    def encode(self) -> bytes:
        head = self.kind.value, self.session, self.number
        return _GREETING + pickle.dumps(head, 5) + pickle.dumps(self.body, 5)

    @classmethod
    def decode(cls, packet: bytes) -> "Message":
        if not packet.startswith(_GREETING):
            raise ValueError("it is not from this version of Peerlane")
        (stream := io.BytesIO(packet)).seek(len(_GREETING))
        kind, session, number = pickle.load(stream)
        try:
            body = pickle.load(stream)
        except Exception as error:  # somebody is waiting, and must be told
            body = PeerlaneError(
                f"what one host has sent cannot be unpickled on the other ({error!r}); "
                "give both the same modules"
            )
        return cls(Kind(kind), session, number, body)
