"""`Slot`: the shared memory in which one rank keeps its versions, and others find them.

Its *table* lists the versions that it keeps, and is the one message in a channel, at which others
only peek. The message's blocks are the snapshots, so each outlives its publisher, and lasts exactly
as long as somebody holds it. Its *status* says which versions count, and writing that commits one.
"""

import contextlib
import math
import os
import pickle
import queue
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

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
from peerlane._channels.watcher import SWEEP_SECONDS, Notification
from peerlane._devices.device import Device
from peerlane._native import BlockRef, Lease, Refusal, Role, View, make_view
from peerlane._runtime.waiting import Event, Steps, Waitable
from peerlane._versions import records
from peerlane._versions.changes import Changes
from peerlane._versions.manifest import Manifest

_Result = TypeVar("_Result")

_BYTE = np.dtype(np.uint8)
_STATUS_RECORD = 0
_LONGEST_HISTORY = 16


class Stamp(NamedTuple):
    """What a version is known by."""

    step: int = 0
    """Counts the calls of `publish` and `update`, failed ones too. Ranks pair up by it."""
    number: int = 0
    """What users call it."""


class Status(NamedTuple):
    """How far a rank has come."""

    passed: Stamp = Stamp()
    """Its last update, whether that has made a version or failed."""
    whole: Stamp = Stamp()
    """The last version that it knows all ranks to have made."""
    pending: Stamp = Stamp()
    """A later one that it has made, if any."""
    is_closed: bool = False
    pid: int = 0


class Version(NamedTuple):
    """One rank's part of a version."""

    stamp: Stamp
    blocks: list[BlockRef]
    meta: BlockRef | None
    history: list[tuple[int, BlockRef]]
    """The changes that have led to it, oldest first, each with the number that it starts from."""
    memory: int
    """Tells its blocks from any that had their addresses before. It stays when they are reused."""

    def changes_since(self, number: int) -> Changes | None:
        bases = [*(base for base, _ in self.history), self.stamp.number]
        if number not in bases:
            return None
        blobs = [blob for _, blob in self.history[bases.index(number) :]]
        return Changes.in_turn([Changes.unpacked(*read_blob(blob)) for blob in blobs])

    def history_with(self, changes: BlockRef, manifest: Manifest) -> list[tuple[int, BlockRef]]:
        """Returns the next version's history. It is bounded, at a quarter of a snapshot."""
        history = [*self.history[1 - _LONGEST_HISTORY :], (self.stamp.number, changes)]
        most = max(sum(manifest.block_sizes) // 4, 1 << 20)
        while history[1:] and sum(blob.nbytes for _, blob in history) > most:
            del history[0]
        return history


class Table(NamedTuple):
    manifest: BlockRef
    versions: dict[int, Version]
    """By their steps."""


class Slot:
    """One rank's slot, as that rank, another rank or a subscriber sees it."""

    FATE = "was killed"
    on_status: Callable[[Status], None] | None = None

    def __init__(self, memory: file.ChannelFile, spec: Spec, role: Role, subject: str) -> None:
        """Opens it to write, with `Role.SENDS`, or else to read. Errors name `subject`."""
        self.endpoint, self._role = Endpoint(memory, spec, subject=subject), role
        self._mapped: MappedChannel | None = None
        self._leases: list[Lease] = []

    @classmethod
    def create(cls, devices: Sequence[Device], name: str | None) -> "Slot":
        on_host = [device.id for device in devices if device.capabilities.host_accessible]
        end = Destination(on_host[0] if on_host else "cpu:0", True, QueueMode.DIRECT)
        options = P2PMessageQueueOptions(capacity=2, max_bytes=UNBOUNDED, name=name)
        memory = file.create(1, for_gpus=len(on_host) < len(devices))
        spec = Spec(0, end.device, (end,), False, options, reports_deaths=False)
        slot = cls(memory, spec, Role.SENDS, "Publisher")
        slot.endpoint.join(Role.SENDS)
        Lease.add_to(slot._leases, memory.fd, locks.PUBLISHING, only=True)
        slot.set_status(Status(pid=os.getpid()))
        return slot

    def close(self) -> None:
        self.endpoint.close()
        self._mapped = None
        self._leases.clear()

    @property
    def fd(self) -> int:
        return self.endpoint.file.fd

    @property
    def channel(self) -> MappedChannel:
        return self.endpoint.join(self._role).channel

    # Without a lock, in which a process that is stopped would stall the others

    def status(self) -> Status:
        if (record := records.read(self.fd, _STATUS_RECORD)) is None:
            return Status()
        return Status(Stamp(*record[0]), Stamp(*record[1]), Stamp(*record[2]), *record[3:])

    def set_status(self, status: Status) -> None:
        record = *map(tuple, status[:3]), *status[3:]  # a class is slow to unpickle
        try:
            records.write(self.fd, _STATUS_RECORD, record)
        finally:
            self.notify(Role.RECEIVES)
            if self.on_status:
                self.on_status(self.status())

    def has_publisher(self) -> bool:
        return Lease.is_held(self.fd, locks.PUBLISHING)

    def notify(self, waiters: Role) -> None:
        """Wakes those who wait for the status, with `RECEIVES`, or else for the subscribers."""
        self._unjoined().notify(waiters)

    def next_notification(self, waiters: Role, seconds: float) -> Notification:
        """Returns a wait for what is notified from now on. It is short, since deaths are not."""
        channel = self._unjoined()
        return Notification(channel, waiters, channel.arm(waiters), min(seconds, SWEEP_SECONDS))

    def pin(self, step: int, leases: list[Lease]) -> bool:
        """Has the table keep a version while `leases` lives. Returns False if it is leaving it."""
        return Lease.add_to(leases, self.fd, locks.of_pin(step), only=False)

    def is_pinned(self, step: int) -> bool:
        return Lease.is_held(self.fd, locks.of_pin(step))

    def ask_for_deltas(self) -> None:
        with contextlib.suppress(OSError):
            if not self._leases:
                Lease.add_to(self._leases, self.fd, locks.WANTS_DELTAS, only=False)

    def deltas_are_wanted(self) -> bool:
        return Lease.is_held(self.fd, locks.WANTS_DELTAS)

    def _unjoined(self) -> MappedChannel:
        memory = self.endpoint.file
        self._mapped = channel = self._mapped or memory.attach(self.endpoint.spec)
        return channel

    # The table

    def table(self, deadline: float = math.inf) -> Steps[Table | None]:
        """Returns the table, which holds its versions' snapshots; or None before there is one."""

        def peek() -> Table | Refusal | None:
            if isinstance(found := self.endpoint.peek(), Refusal):
                return None if found == Refusal.NONE else found
            return _unpacked(found[1], found[2])

        self.endpoint.join(self._role).channel.segments.refresh()
        return self._insist(peek, deadline)

    def set_table(self, table: Table, deadline: float = math.inf) -> Steps[None]:
        """Puts the next table behind the present one, and then takes that out."""
        payload, block_refs = _packed(table)
        outgoing = OutgoingMessage(packing.BYTES, payload, 1, False, math.inf, block_refs)
        yield from self._insist(lambda: self.endpoint.offer(outgoing), deadline)
        yield from self.settle(deadline)

    def settle(self, deadline: float = math.inf) -> Steps[None]:
        """Completes a `set_table` that was interrupted. A writer calls this before it reads."""

        def take_older() -> Refusal | None:
            if self.channel.state().backlog(0)[0] < 2:
                return None
            return Refusal.BUSY if isinstance(self.endpoint.take(), Refusal) else None

        return self._insist(take_older, deadline)

    def retire(self, table: Table, steps: list[int], deadline: float = math.inf) -> Steps[Table]:
        """Takes versions out of the table, but not pinned ones. Returns the new table."""
        leases = list[Lease]()
        try:
            gone = [s for s in steps if Lease.add_to(leases, self.fd, locks.of_pin(s), only=True)]
            if gone:
                kept = {step: each for step, each in table.versions.items() if step not in gone}
                yield from self.set_table(table := table._replace(versions=kept), deadline)
        finally:
            leases.clear()
        return table

    def _insist(self, attempt: Callable[[], _Result | Refusal], deadline: float) -> Steps[_Result]:
        if not isinstance(outcome := attempt(), Refusal):
            return outcome
        try:
            return (yield from self.endpoint.until(self._role, attempt, deadline))
        except (queue.Empty, queue.Full):
            raise TimeoutError(STOPPED_HOLDER) from None

    # Memory

    def allocate(self, device: Device, size: int) -> BlockRef:
        if device.capabilities.host_accessible:
            return self.channel.new_block_ref(size, math.inf)
        return self.channel.new_gpu_block_refs(device, [size], math.inf)[0]

    def write_blob(self, value: object, *more: memoryview) -> BlockRef:
        """Stores a pickle, and after it any further bytes."""
        parts = [memoryview(pickle.dumps(value, 5)), *more]
        block_ref = self.channel.new_block_ref(8 + sum(map(len, parts)), math.inf)
        memory, start = memoryview(block_ref), 0
        for part in (memoryview(len(parts[0]).to_bytes(8, "little")), *parts):
            memory[start : (start := start + len(part))] = part
        return block_ref

    def view(self, block_ref: BlockRef, device: Device, size: int, private: bool = False) -> View:
        """Returns a view of a snapshot's block. With `private`, on the host it is copy-on-write."""
        address, owner = block_ref.address, Borrowed(block_ref, size, None)
        if block_ref.space:
            segments = self.channel.segments
            address = segments.address_of(block_ref, device)
            owner = segments.owner_of(block_ref, size, device)
        elif private and size:
            mapping = self.channel.map_privately(address, size, block_ref)
            assert mapping is not None
            address, owner = mapping.address, Borrowed(mapping, size, None)
        return make_view(owner, device, _BYTE, address, [size], [1], True, -1)

    def recall(self, seconds: float = 0) -> None:
        """Lets the publisher reuse the snapshots on GPUs whose arrays have been dropped."""
        if member := self.endpoint.member:
            member.channel.segments.recall(seconds=seconds)


class RemoteSlot:
    """Stands for the slot of a rank on another host, with what has last been heard of that."""

    FATE = "has ended or is out of reach"

    def __init__(self) -> None:
        self._status, self._is_heard, self._change = Status(), True, Event()
        self.roster: tuple[list[Any], list[Any]] = [], []

    def update(self, status: Status, is_heard: bool) -> None:
        self._status, self._is_heard = status, is_heard
        change, self._change = self._change, Event()
        change.set()

    def status(self) -> Status:
        return self._status

    def has_publisher(self) -> bool:
        return self._is_heard

    def next_notification(self, waiters: Role, seconds: float) -> Waitable:
        return self._change.within(min(seconds, SWEEP_SECONDS))

    def close(self) -> None:
        pass


AnySlot: TypeAlias = Slot | RemoteSlot


def new_memory_number() -> int:
    """Returns a value for `Version.memory`."""
    return int.from_bytes(os.urandom(8))


def read_blob(block_ref: BlockRef) -> tuple[Any, memoryview]:
    """Returns what `write_blob` has pickled, and the further bytes."""
    memory = memoryview(block_ref)
    end = 8 + int.from_bytes(memory[:8], "little")
    return pickle.loads(memory[8:end]), memory[end:]


def _packed(table: Table) -> tuple[bytes, list[BlockRef]]:
    entries, block_refs = [], [table.manifest]
    for stamp, blocks, meta, history, memory in table.versions.values():
        bases = [base for base, _ in history]
        entries.append((*stamp, len(blocks), meta is not None, bases, memory))
        block_refs += [*blocks, *filter(None, [meta]), *(blob for _, blob in history)]
    return pickle.dumps(entries, 5), block_refs


def _unpacked(payload: bytes, block_refs: list[BlockRef]) -> Table:
    remaining = iter(block_refs)
    table = Table(next(remaining), {})
    for step, number, count, has_meta, bases, memory in pickle.loads(payload):
        blocks = [next(remaining) for _ in range(count)]
        meta = next(remaining) if has_meta else None
        history = [(base, next(remaining)) for base in bases]
        table.versions[step] = Version(Stamp(step, number), blocks, meta, history, memory)
    return table
