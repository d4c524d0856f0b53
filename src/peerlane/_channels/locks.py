"""The table of the bytes of a channel's file on which processes hold leases.

A lease is an open-file-description lock, so it ends with its holder. Each channel has a region
of `Channel.SPAN` bytes, and `native/channels/channel.hpp` leases the first 2,048 for its members.
"""

from peerlane._native import Channel

# In the first region, for the whole file
WANTS_DELTAS = 1 << 29
"""Subscribers on slow links share it."""
FETCHING = WANTS_DELTAS + 1
"""The subscriber that fetches a version from another host has it."""
PUBLISHING = WANTS_DELTAS + 2
"""A publisher has it for as long as it lives."""
SEATS = 1024
CLAIMED = WANTS_DELTAS + SEATS
"""A subscriber has the byte of its seat from here on, and once it has signed in, from `SEATED`."""
SEATED = CLAIMED + SEATS
CHANGING_SEGMENTS = 1 << 30

SENDER = Channel.MOST_READERS
"""As a party to a stream. The other parties are the readers' numbers."""

_FIRST_OF_STREAMS = 1 << 20  # in the region of a queue's streams, which is never the first
_STREAMS = 1 << 24  # before their bytes repeat

_FIRST_OF_PINS, _PINS = 1 << 32, 1 << 32


def of_pin(step: int) -> int:
    """Returns the byte that subscribers share to keep a version, and a rank takes to end it."""
    return _FIRST_OF_PINS + step % _PINS


def of_stream(region: int, party: int, stream: int | None) -> int:
    """Returns the byte for a party's part in a stream, or for its turn if `stream` is None."""
    row = 0 if stream is None else 1 + stream % _STREAMS
    return region * Channel.SPAN + _FIRST_OF_STREAMS + row * (SENDER + 1) + party
