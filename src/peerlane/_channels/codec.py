"""`Codec`: copies a message's arrays into a channel's blocks, and makes arrays of those again."""

import functools
import logging
import pickle
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from peerlane import _native
from peerlane._arguments import KIB, MIB
from peerlane._arrays import tracking, views
from peerlane._arrays.buffer import P2PBuffer, shared_state_of, view_of
from peerlane._arrays.dtypes import DType
from peerlane._arrays.forms import ArrayBuilder
from peerlane._buffers.context import Context, ContextUser
from peerlane._channels import packing
from peerlane._channels.channel import MappedChannel
from peerlane._channels.options import QueueMode, Spec
from peerlane._channels.segments import FIRST_SEGMENT
from peerlane._devices import registry
from peerlane._devices.callers import aside
from peerlane._devices.device import Device
from peerlane._errors import DeviceError, TransferError
from peerlane._native import BlockRef, Channel, View
from peerlane._runtime.waiting import Steps
from peerlane._transfer.strategy import TransferStrategy
from peerlane._transfer.transfer import Transfer, cancelling

# Flags beside a message's kind.
_PLACED = 0x40  # the payload also names the places that have a copy of the arrays; else, the host
_SPILLED = 0x80  # the payload is too long for the ring, and lies in the last block reference
_HOST = ""

SCHEDULED_FROM = 4 * MIB  # from here on, the scheduler's threads repay their waking
# Until it has dropped so much, a receiver leaves the other half of the first segment to senders.
_RECALL_FROM = FIRST_SEGMENT // 2
_COST_OF_AN_ARRAY = 4 * KIB  # making one takes as long as copying so much
_BYTE = np.dtype(np.uint8)


@dataclass(slots=True)
class OutgoingMessage:
    """Messages on their way into the ring: one, or `count` records."""

    kind: int
    payload: bytes
    weight: int
    staged: bool
    deadline: float
    block_refs: list[BlockRef] = field(default_factory=list)
    transfers: list[Transfer] = field(default_factory=list)
    """They fill the block references."""
    checksum: int = 0
    count: int = 1
    sent: int = 0


class Loaned(NamedTuple):
    place: str
    block_ref: BlockRef
    view: View


class Codec:
    def __init__(
        self, channel: MappedChannel, spec: Spec, reader: int, context: Context | None
    ) -> None:
        self._channel, self._spec = channel, spec
        # A program that uses the drop-in queue expects no fabric to bear on it.
        self.context = ContextUser(context, borrows=not spec.like_multiprocessing)
        self._find = functools.cache(registry.device)  # a GPU's UUID takes a search
        self._destination = spec.destinations[reader]
        self._strategy = TransferStrategy(verify=True) if spec.options.verify else None
        direct = [each for each in spec.destinations if each.mode is QueueMode.DIRECT]
        self.staged = len(direct) < len(spec.destinations)
        self._gpus = list(dict.fromkeys(each.device for each in direct if not each.on_host))
        self._needs_host = self.staged or any(each.on_host for each in direct)
        self.places = len(self._gpus) + self._needs_host
        """How many copies of each array a message has."""

    # Sending

    def load(
        self, packed: packing.Packed, deadline: float, loaned: Loaned | None = None
    ) -> OutgoingMessage:
        """Wait for the message's transfers, and then `seal` it. A loan is the first array."""
        kind, payload, arrays = packed
        outgoing = OutgoingMessage(kind, payload, len(payload), self.staged, deadline)
        with cancelling(outgoing.transfers):
            if arrays:
                self._load_arrays(outgoing, arrays, loaned)
            if kind != packing.RECORD and len(outgoing.payload) > Channel.LONGEST_INLINE:
                self._spill(outgoing)
        return outgoing

    def load_in_steps(self, packed: packing.Packed, deadline: float) -> Steps[OutgoingMessage]:
        """Does what `load` does, and spares a task the slow parts."""
        _, payload, arrays = packed
        if len(payload) < MIB and (not arrays or (len(arrays) == 1 and _is_quick(arrays[0]))):
            return self.load(packed, deadline)
        sizes = [array.nbytes for array in arrays]
        cost = sum([_COST_OF_AN_ARRAY + size * (size < SCHEDULED_FROM) for size in sizes])
        may_pin = self._needs_host and any(each.device.kind == "cuda" for each in arrays)
        if may_pin or any(map(_may_need_a_kernel, arrays)) or cost >= 2 * SCHEDULED_FROM:
            return (yield from aside(self.load, packed, deadline))
        on_host = [len(payload), *sizes] if self._needs_host else [len(payload)]
        yield from self._channel.warm(on_host, deadline)
        return self.load(packed, deadline)

    def warm(self, sizes: Iterable[int], deadline: float) -> Steps[None]:
        """Spares a task the slow part of `loan`."""
        return self._channel.warm(
            sizes if self._needs_host else (), deadline, trims=self._spec.of_pieces
        )

    def seal(self, outgoing: OutgoingMessage) -> None:
        if self._strategy:
            outgoing.checksum = _checksum(outgoing.payload, outgoing.block_refs)

    def loan(self, dtype: DType, shape: tuple[int, ...], nbytes: int, deadline: float) -> Loaned:
        for place in self._gpus[:1]:
            if made := self._on_gpu(place, [nbytes], deadline):
                return Loaned(place, made[0][0], views.dense(made[0][1], dtype, shape))
        block_ref = self._channel.new_block_ref(nbytes, deadline, trims=self._spec.of_pieces)
        is_from_gpu = self._spec.of_pieces and not self._spec.source.startswith("cpu")
        return Loaned(
            _HOST, block_ref, views.dense(self._host_view(block_ref, is_from_gpu), dtype, shape)
        )

    def copy(self, source: P2PBuffer, target: P2PBuffer, start: int, count: int | None) -> Transfer:
        arguments = source, target, start, 0, count, self._strategy
        return self.context.run(lambda context: context.scheduler.schedule(*arguments))

    def _load_arrays(
        self, outgoing: OutgoingMessage, arrays: list[View], loaned: Loaned | None
    ) -> None:
        places: list[str] = []
        for place in [*self._gpus, _HOST]:
            in_place = [loaned.block_ref] if loaned and loaned.place == place else []
            copied = arrays[len(in_place) :]
            if place == _HOST and (self._needs_host or outgoing.staged):
                outgoing.block_refs += in_place + [
                    self._to_host(array, outgoing) for array in copied
                ]
            elif place == _HOST:
                continue
            elif (
                made := self._on_gpu(place, [each.nbytes for each in copied], outgoing.deadline)
            ) is None:
                outgoing.staged = True
                continue
            else:
                outgoing.block_refs += in_place + [block_ref for block_ref, _ in made]
                for array, (_, target) in zip(copied, made, strict=True):
                    self._schedule(array, target, outgoing)
            places.append(place)
        outgoing.weight += sum([array.nbytes for array in arrays])
        if places != [_HOST]:
            outgoing.kind |= _PLACED
            outgoing.payload = pickle.dumps((places, outgoing.payload), 5)

    def _to_host(self, array: View, outgoing: OutgoingMessage) -> BlockRef:
        block_ref = self._channel.new_block_ref(nbytes := array.nbytes, outgoing.deadline)
        is_small = nbytes < SCHEDULED_FROM and array.device.capabilities.host_accessible
        if not (is_small and not tracking.concerns(array) and block_ref.fill(array)):
            self._schedule(array, self._host_view(block_ref, array.device.kind == "cuda"), outgoing)
        return block_ref

    def _on_gpu(
        self, place: str, sizes: list[int], deadline: float
    ) -> list[tuple[BlockRef, View]] | None:
        """Allocates blocks on a GPU, or returns None if this process cannot reach its memory."""
        try:
            gpu = self._find(place)
            block_refs = self._channel.new_gpu_block_refs(gpu, sizes, deadline) if sizes else []
            return [(block_ref, self.gpu_view(block_ref, gpu)) for block_ref in block_refs]
        except (DeviceError, OSError) as error:
            logging.getLogger("peerlane.queues").info("staging for %s: %s", place, str(error))
            return None

    def _schedule(self, array: View, memory: View, outgoing: OutgoingMessage) -> None:
        target = P2PBuffer(views.dense(memory, array.dtype, array.shape))
        outgoing.transfers.append(self.copy(P2PBuffer(array), target, 0, None))

    def _spill(self, outgoing: OutgoingMessage) -> None:
        spilled = _native.from_numpy(
            np.frombuffer(outgoing.payload, _BYTE), self._channel.host, _BYTE
        )
        outgoing.block_refs.append(self._to_host(spilled, outgoing))
        outgoing.kind |= _SPILLED
        outgoing.payload = spilled.nbytes.to_bytes(8, "little")

    # Receiving

    def unload(self, kind: int, payload: bytes, block_refs: list[BlockRef], *, copy: bool) -> Any:
        kind, body, block_refs = self._sort_out(kind, payload, block_refs)
        device = self.device() if block_refs else self._channel.host
        if block_refs and not self._destination.on_host:
            self._channel.segments.refresh()
            self._channel.segments.recall(_RECALL_FROM)
        on_host = device.capabilities.host_accessible
        how = self._channel if self._spec.broadcast else None, copy, self._spec.copies_ndarrays
        builders = [
            ArrayBuilder(
                self.gpu_view(each, device) if each.space else each,
                device,
                None if on_host else functools.partial(self._upload, each),
                *how,
            )
            for each in block_refs
        ]
        return packing.unpack(kind, body, builders)

    def is_slow_to_unload(self, kind: int, block_refs: list[BlockRef], *, copy: bool) -> bool:
        spec, on_host = self._spec, self._destination.on_host
        reads_all = copy or spec.copies_ndarrays or spec.options.verify
        cost = block_refs[-1].nbytes if kind & _SPILLED else 0
        for each in block_refs:
            is_read = reads_all or not (on_host or each.space)  # the latter is uploaded
            cost += _COST_OF_AN_ARRAY + is_read * each.nbytes
        return cost >= packing.SLOW_FROM

    def _upload(self, block_ref: BlockRef, buffer: P2PBuffer) -> P2PBuffer:
        """Starts to copy an array that lies in the block, and does not wait for that."""
        if not block_ref.space and (pinned := self._channel.pinned.view_of(block_ref)):
            view = view_of(buffer)
            offset = view.address - block_ref.address
            buffer = P2PBuffer(views.dense(pinned, view.dtype, view.shape, offset))
        return self.counted(self.context.run(lambda own: own.buffers.create(buffer, self.device())))

    def contents(self, kind: int, payload: bytes, block_refs: list[BlockRef]) -> packing.Packed:
        """A message as it was packed, though each array is bytes, with some to spare."""
        kind, body, block_refs = self._sort_out(kind, payload, block_refs)
        arrays = [
            self.gpu_view(block_ref, self.device())
            if block_ref.space
            else self._host_view(block_ref)
            for block_ref in block_refs
        ]
        return kind, body, arrays

    def _sort_out(
        self, kind: int, payload: bytes, block_refs: list[BlockRef]
    ) -> tuple[int, Any, list[BlockRef]]:
        """Gives the kind and the payload as they were packed, and this reader's arrays."""
        body: Any = payload
        if kind & _SPILLED:
            *block_refs, spilled = block_refs
            body = memoryview(spilled)[: int.from_bytes(payload, "little")]
        if kind & _PLACED:
            places, body = pickle.loads(body)
            own = self._destination.device
            each = len(block_refs) // len(places)
            first = each * places.index(own if own in places else _HOST)
            block_refs = block_refs[first : first + each]
        return kind & ~(_SPILLED | _PLACED), body, block_refs

    def device(self) -> Device:
        return self._find(self._destination.device)

    # Both

    def gpu_view(self, block_ref: BlockRef, gpu: Device) -> View:
        segments = self._channel.segments
        address, owner = (
            segments.address_of(block_ref, gpu),
            segments.owner_of(block_ref, block_ref.nbytes, gpu),
        )
        return _native.make_view(owner, gpu, _BYTE, address, [block_ref.nbytes], [1], True, -1)

    def counted(self, buffer: P2PBuffer) -> P2PBuffer:
        """A buffer of the receiver's pool, which counts against the queue's bounds once dropped."""
        view = view_of(buffer)
        if view.device.capabilities.host_accessible:
            return buffer
        owner = self._channel.segments.owner_of(view.owner, view.nbytes, view.device)
        return P2PBuffer(view.owned_by(owner), shared_state_of(buffer))

    def _host_view(self, block_ref: BlockRef, for_gpu: bool = False) -> View:
        if for_gpu and (pinned := self._channel.pinned.view_of(block_ref)):
            return pinned
        layout = _BYTE, block_ref.address, [block_ref.nbytes], [1]
        return _native.make_view(block_ref, self._channel.host, *layout, True, -1)

    def close(self) -> None:
        self.context.close()


def _is_quick(array: View) -> bool:
    return array.nbytes < MIB and not _may_need_a_kernel(array)


def _may_need_a_kernel(array: View) -> bool:
    """The first use of a kernel takes seconds."""
    return not array.contiguous and array.device.kind == "cuda"


def check(payload: bytes, block_refs: list[BlockRef], checksum: int) -> None:
    if _checksum(payload, block_refs) != checksum:
        raise TransferError(
            "a message failed verification, and is dropped: its memory changed after it was "
            "sent. Leave a loan's buffer, and arrays that readers share, alone"
        )


def _checksum(payload: bytes, block_refs: Sequence[BlockRef]) -> int:
    """Copies to a GPU are verified as they are made."""
    checksum = zlib.crc32(payload)
    for block_ref in block_refs:
        checksum = zlib.crc32(block_ref, checksum)
    return checksum
