"""The RPC messages that two processes exchange.

A client calls, and a server answers. All that a client has been given belongs to one of its remote
references, and is kept until it drops that reference or its session ends.

Each message is signed with its receiver's secret, which only that process's `Address` carries.
"""

import enum
import hmac
import io
import pickle
from typing import Any, NamedTuple

from peerlane._errors import PeerlaneError

_SIGNATURE_BYTES = 32


class Kind(enum.Enum):
    # From a client
    HELLO = enum.auto()
    CALL = enum.auto()
    CANCEL = enum.auto()
    DROP = enum.auto()
    CLIENT_PING = enum.auto()
    GOODBYE = enum.auto()
    # From a server
    REPLY = enum.auto()
    SERVER_PING = enum.auto()
    DISMISSAL = enum.auto()

    @property
    def is_from_client(self) -> bool:
        return self.value < Kind.REPLY.value


class Message(NamedTuple):
    kind: Kind
    session: int
    """Names one session of a client with a server. Connecting again begins a new one."""
    number: int = 0
    """Of a call or a remote reference."""
    body: Any = None
    """An error, if it could not be unpickled."""

    def encode(self, secret: bytes) -> bytes:
        head = self.kind.value, self.session, self.number
        content = pickle.dumps(head, 5) + pickle.dumps(self.body, 5)
        return _signature(secret, content) + content

    @classmethod
    def decode(cls, packet: bytes, secret: bytes) -> "Message":
        signature, content = packet[:_SIGNATURE_BYTES], packet[_SIGNATURE_BYTES:]
        if not hmac.compare_digest(signature, _signature(secret, content)):
            raise ValueError("its sender has no handle from this process")
        kind, session, number = pickle.load(stream := io.BytesIO(content))
        try:
            body = pickle.load(stream)
        except Exception as error:  # somebody is waiting, and must be told
            body = undecodable(error)
        return cls(Kind(kind), session, number, body)


def undecodable(cause: Exception) -> PeerlaneError:
    return PeerlaneError(
        f"what one host has sent cannot be unpickled on the other ({cause!r}); give both the same "
        "modules"
    )


def _signature(secret: bytes, content: bytes) -> bytes:
    return hmac.new(secret, content, "sha256").digest()
