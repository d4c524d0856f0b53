"""`VersionSlot`: where a publisher puts its latest version, and subscribers find it.

A version is a message in a channel, at which subscribers only peek. Its blocks are the snapshot, so
that outlives its publisher, and lasts exactly as long as somebody holds it. The publisher puts the
next version behind the last, and then retires that one.
"""

import contextlib
import math
import os
import pickle
import queue
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np

from peerlane._arrays.foreign import Borrowed
from peerlane._channels import file, locks, packing
from peerlane._channels.channel import STOPPED_HOLDER, MappedChannel
from peerlane._channels.codec import OutgoingMessage
from peerlane._channels.endpoint import Endpoint
from peerlane._channels.options import (
    UNBOUNDED,
    Destination,
    P2PMessageQueueOptions,
    QueueMode,
    Spec,
)
from peerlane._channels.watcher import SWEEP_SECONDS
from peerlane._devices.device import Device
from peerlane._errors import ClosedError, PeerLostError, ShutDown
from peerlane._native import BlockRef, Lease, Refusal, Role, make_view
from peerlane._runtime.waiting import Steps, block
from peerlane._sharing import hosts, offers
from peerlane._sharing.offers import Ticket
from peerlane._transfer.bundles import Bundle
from peerlane._versions.manifest import Manifest

_BYTE = np.dtype(np.uint8)


@dataclass(frozen=True, repr=False)
class PublisherHandle:
    """Small and picklable. Subscribing with it works for as long as the publisher is open."""

    ticket: Ticket
    spec: Spec

    def __repr__(self) -> str:
        return f"<PublisherHandle {self.ticket.key[:8]}>"


class VersionHeader(NamedTuple):
    version: int
    base: int
    """The version that its changes start from, or 0 if it has none."""
    is_last: bool = False


class Version(NamedTuple):
    header: VersionHeader
    manifest: BlockRef
    blocks: list[BlockRef]
    changes: BlockRef | None


class VersionSlot:
    """The latest version of one publisher, as one publisher or subscriber sees it."""

    bytes_fetched = 0
    """From another host."""
    _publisher = 0  # its process
    _seen = -1, VersionHeader(0, 0)  # with the number of messages that had been taken before it
    _shown = 0
    _coming = 0, 0  # the place in the queue of the version that is being published, and its number

    def __init__(self, memory: file.ChannelFile, spec: Spec, subject: str = "Subscriber") -> None:
        self.name = spec.options.name
        self._endpoint = Endpoint(memory, spec, subject=subject)
        self._wishes: list[Lease] = []

    @classmethod
    def create(cls, devices: Sequence[Device], name: str | None) -> "VersionSlot":
        on_host = [device.id for device in devices if device.capabilities.host_accessible]
        end = Destination(on_host[0] if on_host else "cpu:0", True, QueueMode.DIRECT)
        options = P2PMessageQueueOptions(capacity=2, max_bytes=UNBOUNDED, name=name)
        memory = file.create(1, for_gpus=len(on_host) < len(devices))
        slot = cls(
            memory, Spec(0, end.device, (end,), False, options, reports_deaths=False), "Publisher"
        )
        slot._endpoint.join(Role.SENDS)
        slot._publisher, slot._endpoint.before_leaving = os.getpid(), slot._mark_last
        return slot

    @classmethod
    def open(cls, source: str | PublisherHandle) -> "VersionSlot":
        if isinstance(source, PublisherHandle) and source.ticket.is_remote:
            network = hosts.network_to(source.ticket.address, "the publisher")
            return cast(VersionSlot, network.open_slot(source))
        if isinstance(source, PublisherHandle):
            memory, spec = file.adopt(*source.ticket.redeem("a publisher")), source.spec
        elif isinstance(source, str):
            (key, spec), fds = offers.look_up("publisher", source)
            memory = file.adopt(key, fds)
        else:
            raise TypeError(f"subscribe to a name or a publisher's .handle, not to {source!r}")
        return cls(memory, spec)

    def close(self) -> None:
        self._wishes.clear()
        self._endpoint.close()

    @property
    def channel(self) -> MappedChannel:
        return self._endpoint.join(Role.SENDS if self._publisher else Role.RECEIVES).channel

    def snapshot(
        self,
        blocks: list[BlockRef],
        devices: list[Device],
        sizes: list[int],
        *,
        private: bool = False,
    ) -> Bundle:
        """Gives views of its blocks. With `private`, those on the host are copy-on-write."""
        views = []
        for block_ref, device, size in zip(blocks, devices, sizes, strict=True):
            address, owner = block_ref.address, Borrowed(block_ref, size, None)
            if block_ref.space:
                segments = self.channel.segments
                address, owner = (
                    segments.address_of(block_ref, device),
                    segments.owner_of(block_ref, size, device),
                )
            elif private and size:
                mapping = self.channel.map_privately(address, size, block_ref)
                assert mapping is not None
                address, owner = mapping.address, Borrowed(mapping, size, None)
            views.append(make_view(owner, device, _BYTE, address, [size], [1], True, -1))
        return Bundle(views)

    # The publisher's side

    def announce(self) -> PublisherHandle:
        memory, spec = self._endpoint.file, self._endpoint.spec
        if self.name:
            self._endpoint.serve("publisher", self.name, spec)
        return PublisherHandle(memory.ticket(memory), spec)

    def allocate(self, device: Device, size: int) -> BlockRef:
        if device.capabilities.host_accessible:
            return self.channel.new_block_ref(size, math.inf)
        return self.channel.new_gpu_block_refs(device, [size], math.inf)[0]

    def write_blob(self, value: object, *more: memoryview) -> BlockRef:
        """A pickle, and after it any further bytes."""
        parts = [memoryview(pickle.dumps(value, 5)), *more]
        block_ref = self.channel.new_block_ref(8 + sum(map(len, parts)), math.inf)
        memory, start = memoryview(block_ref), 0
        for part in (memoryview(len(parts[0]).to_bytes(8, "little")), *parts):
            memory[start : (start := start + len(part))] = part
        return block_ref

    def publish(self, version: Version) -> Steps[None]:
        block_refs = [version.manifest, *version.blocks, *filter(None, [version.changes])]
        outgoing = OutgoingMessage(
            packing.BYTES, pickle.dumps(tuple(version.header)), 1, False, math.inf, block_refs
        )
        self._shown = self.shown
        self._coming = place, number = self.channel.state().sent, version.header.version
        self.channel.set_tag(place, number if number < 2**64 else 0)
        try:
            yield from self._insist(lambda: self._endpoint.offer(outgoing))
            yield from self.settle()
            self.channel.notify(Role.RECEIVES)
        except BaseException:
            with contextlib.suppress(ClosedError):
                self._retire()
                self.channel.notify(Role.RECEIVES)
            raise

    def settle(self) -> Steps[None]:
        """Retires the version that an interrupted `publish` may have left before the latest."""
        return self._insist(self._retire)

    @property
    def shown(self) -> int:
        """The version that subscribers see. Only the channel knows how far a `publish` has come."""
        (place, number), member = self._coming, self._endpoint.member
        if member and (state := member.channel.state()).sent > place <= state.readers[0].taken:
            return number
        return self._shown

    def _insist(self, step: Callable[[], Refusal | None]) -> Steps[None]:
        if step() is not None:
            yield from self._endpoint.until(Role.SENDS, step, math.inf)

    def _retire(self) -> Refusal | None:
        if self.channel.state().backlog(0)[0] < 2:
            return None
        return Refusal.BUSY if isinstance(self._endpoint.take(), Refusal) else None

    def deltas_are_wanted(self) -> bool:
        return Lease.is_held(self._endpoint.file.fd, locks.WANTS_DELTAS)

    def _mark_last(self) -> None:
        """Tells subscribers that no version will follow the present one."""
        if self._publisher == os.getpid() and self._endpoint.member:
            self._endpoint.file.withdraw()
            with contextlib.suppress(TimeoutError):
                self._retire()
                if isinstance(last := self._peek(), Version) and not last.header.is_last:
                    final = last._replace(header=last.header._replace(is_last=True))
                    block(self.publish(final))
        self._shown = self.shown

    # The subscribers' side

    def recall(self, seconds: float = 0) -> None:
        """Lets the publisher reuse the snapshots on GPUs whose arrays have been dropped."""
        if member := self._endpoint.member:
            member.channel.segments.recall(seconds=seconds)

    def ask_for_deltas(self) -> None:
        with contextlib.suppress(OSError):
            if not self._wishes:
                Lease.add_to(self._wishes, self._endpoint.file.fd, locks.WANTS_DELTAS, only=False)

    def manifest(self) -> Steps[Manifest]:
        return cast(Manifest, read_blob((yield from self.latest(1)).manifest)[0])

    def latest_number(self) -> Steps[int]:
        """Takes no lock, in which a subscriber that is stopped would stall the publisher."""
        channel, place, number = self.channel, -1, 0
        while place != (place := channel.state().readers[0].taken):
            number = channel.tag(place)
        return number or (yield from self.latest(1)).header.version

    def latest(self, least: int, deadline: float = math.inf) -> Steps[Version]:
        """Waits until the latest version is at least `least`, and returns it."""

        def attempt() -> Version | Refusal:
            deaths, pid = self.channel.deaths(Role.SENDS)  # first: its last version precedes it
            # Peeking takes a lock, in which a subscriber that is stopped would stall the publisher.
            taken, (seen_at, header) = self.channel.state().readers[0].taken, self._seen
            if taken != seen_at or header.version >= least:
                if isinstance(found := self._peek(), Refusal):
                    return found
                self._seen = taken, (header := found.header)
                if header.version >= least:
                    return found
            if header.is_last:
                raise ShutDown(
                    f"the publisher has closed, and version {header.version} is its last"
                )
            if deaths:
                raise PeerLostError(
                    f"the publisher (process {pid}) was killed, and version {header.version} is "
                    "its last; subscribe to its successor"
                )
            return Refusal.NONE

        try:
            return (
                yield from self._endpoint.until(Role.RECEIVES, attempt, deadline, SWEEP_SECONDS)
            )
        except queue.Empty as error:
            late = f"no version after {self._seen[1].version} came in time"
            raise TimeoutError(STOPPED_HOLDER if str(error) == STOPPED_HOLDER else late) from None

    def _peek(self) -> Version | Refusal:
        if isinstance(found := self._endpoint.peek(), Refusal):
            return found
        header, (manifest, *blocks) = VersionHeader(*pickle.loads(found[1])), found[2]
        changes = blocks.pop() if header.base else None
        return Version(header, manifest, blocks, changes)


def read_blob(block_ref: BlockRef) -> tuple[Any, memoryview]:
    """What `write_blob` has pickled, and the further bytes."""
    memory = memoryview(block_ref)
    end = 8 + int.from_bytes(memory[:8], "little")
    return pickle.loads(memory[8:end]), memory[end:]
