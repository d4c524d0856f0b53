"""`P2PMessageQueue`: what it is, its streams, and the calls that concern all of it."""

import contextlib
import math
from dataclasses import dataclass
from typing import Any

from peerlane._arguments import MIB
from peerlane._channels.channel import Attachment
from peerlane._channels.options import Backpressure, P2PMessageQueueOptions, QueueMode
from peerlane._devices import registry
from peerlane._devices.callers import on_callers_streams
from peerlane._devices.device import Device
from peerlane._devices.quarantine import BRIEFLY
from peerlane._queues.receiving import TwoWayHandle
from peerlane._queues.streams import sender
from peerlane._queues.streams.receiver import ArrayStream


@dataclass(frozen=True)
class QueueStatistics:
    """Of all processes together. For the sending end of a broadcast, of all readers too."""

    sent: int
    received: int
    dropped: int
    """By the back-pressure policy, by `clear`, or for a reader that has gone."""
    bytes: int
    """Of the messages that were sent."""
    direct: int
    staged: int
    latency: float
    """The mean seconds from `put` to `get`, over every 64th message."""


class P2PMessageQueue(TwoWayHandle):
    """A queue in shared memory, for any number of threads and processes at each end.

    It comes from a `P2PMessageQueueFactory`, `peerlane.open_queue` or a pickle. `put` and `get`
    take `block` and `timeout`, and raise `queue.Full` and `queue.Empty`, as the standard ones do.
    """

    _last_statistics = QueueStatistics(0, 0, 0, 0, 0, 0, 0.0)
    _beside: "P2PMessageQueue | None" = None

    def __repr__(self) -> str:
        spec = self._spec
        ends = spec.destinations if self._number is None else [spec.destinations[self._number]]
        name = f" {self.name!r}" if self.name else ""
        route = f"from {spec.source} to {', '.join(end.device for end in ends)}"
        return f"<{type(self).__name__}{name} {route}{', closed' * self.closed}>"

    @property
    def source(self) -> Device:
        return registry.device(self._spec.source)

    @property
    def destination(self) -> Device:
        """For the sending end of a broadcast, the first reader's."""
        return registry.device(self._spec.destinations[self._number or 0].device)

    @property
    def mode(self) -> QueueMode:
        return self._spec.destinations[self._number or 0].mode

    @property
    def options(self) -> P2PMessageQueueOptions:
        return self._spec.options

    @property
    def name(self) -> str | None:
        return self._spec.options.name

    @property
    def capacity(self) -> int:
        grows = self.options.backpressure is Backpressure.GROW and not self.closed
        return self._join()[0].state().capacity if grows else self.options.capacity

    def reader(self, number: int) -> "P2PMessageQueue":
        """The receiving end of a broadcast for the destination with this number."""
        spec, number = self._spec, self._spec.reader(number)
        made: dict[int, P2PMessageQueue] = vars(self).setdefault("_readers", {})
        if number not in made or made[number].closed:
            made[number] = P2PMessageQueue(self._open_file(), spec, number, self._buffers)
            made[number]._deaths_seen = self._deaths_seen.copy()
        return made[number]

    # Streams

    def put_stream(
        self, named_arrays: Any, bucket_bytes: int = 256 * MIB, *, timeout: float | None = None
    ) -> None:
        """Sends a dict, or an iterable of `(name, array)`, of any size through two buckets.

        Each array has been read when the next is asked for. `timeout` is for each wait for room.
        """
        sender.put_stream(self, named_arrays, bucket_bytes, timeout)

    @on_callers_streams
    async def aput_stream(
        self, named_arrays: Any, bucket_bytes: int = 256 * MIB, *, timeout: float | None = None
    ) -> None:
        """It takes an asynchronous iterable too."""
        await sender.aput_stream(self, named_arrays, bucket_bytes, timeout)

    def get_stream(self, timeout: float | None = None) -> ArrayStream:
        """Iterates over the next stream. One that breaks off raises; it never just ends.

        `timeout` is for each wait, and raises `queue.Empty`.
        """
        return ArrayStream(self, timeout)

    def aget_stream(self, timeout: float | None = None) -> ArrayStream:
        """For `async for`."""
        return ArrayStream(self, timeout)

    def _pieces(self) -> "P2PMessageQueue":
        """The queue beside this one that carries its streams: see `lane.py`."""
        made = self._beside or P2PMessageQueue(
            self._open_file(), self._spec.for_pieces(), self._number, self._buffers
        )
        self._beside = pieces = self._beside or made  # in one step, for another thread's sake
        return pieces

    # The whole queue

    def qsize(self) -> int:
        return self._backlog()[0]

    def empty(self) -> bool:
        return self.qsize() == 0

    def full(self) -> bool:
        """Whether one of its bounds has been reached. A queue that grows is never full."""
        count, nbytes = self._backlog()
        options = self.options
        reached = count >= options.capacity or (count > 0 and nbytes >= options.max_bytes)
        return reached and options.backpressure is not Backpressure.GROW

    def clear(self) -> int:
        """Drops the waiting messages and streams, and returns the number of messages."""
        channel, pieces = self._channels()
        for reader in self._own_readers():
            pieces.clear(reader)
        pieces.trim()
        return max(map(channel.clear, self._own_readers()))

    def shutdown(self, immediate: bool = False) -> None:
        """Ends the queue for every process. `put` raises `ShutDown`, and `get` once it is drained.

        With `immediate`, the waiting messages are dropped.
        """
        for channel in self._channels():
            channel.shut_down()
            if immediate:
                for reader in range(len(self._spec.destinations)):
                    channel.clear(reader)

    def cleanup(self) -> int:
        """Gives its unused memory back to the system, and returns the size of that.

        Other processes let go of GPU memory in the next call that they make, or are waiting in.
        """
        freed = 0
        for channel in self._channels():
            channel.reclaim(now=True)
            freed += channel.segments.trim() + channel.trim() + channel.fit_ring(0, math.inf)
        return freed

    def statistics(self) -> QueueStatistics:
        if self.closed:
            return self._last_statistics
        state = self._join()[0].state()
        readers = [state.readers[i] for i in self._own_readers()]
        dropped = sum(reader.dropped for reader in readers)
        samples = sum(reader.latency_samples for reader in readers)
        return QueueStatistics(
            sent=state.sent,
            received=sum(reader.taken for reader in readers) - dropped,
            dropped=dropped + state.refused,
            bytes=state.sent_bytes,
            direct=state.sent - state.staged,
            staged=state.staged,
            latency=sum(reader.latency_nanoseconds for reader in readers) / (samples or 1) / 1e9,
        )

    def close(self) -> None:
        """Detaches this handle alone. Messages stay in the queue, and received arrays valid."""
        if self._roles and not self.closed:
            with contextlib.suppress(ValueError):  # another thread has closed it
                self._last_statistics = self.statistics()
        if joined := self._joined:
            joined[0].segments.recall(0, BRIEFLY)
        super().close()
        if self._beside:
            self._beside.close()

    def _channels(self) -> tuple[Attachment, Attachment]:
        """Those of its messages and of its streams."""
        return self._join()[0], self._open_file().attach(self._spec.for_pieces())

    def _own_readers(self) -> range:
        if self._number is None:
            return range(len(self._spec.destinations))
        return range(self._number, self._number + 1)

    def _backlog(self) -> tuple[int, int]:
        """Of the slowest reader that holds senders up."""
        state = self._join()[0].state()
        number = state.slowest() if self._number is None else self._number
        return (0, 0) if number is None else state.backlog(number)
