"""Puts a message's arrays into the queue's memory, and makes arrays of that memory again."""

import functools
import logging
import pickle
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from peerlane import _native
from peerlane._arguments import MIB
from peerlane._arrays import tracking, views
from peerlane._arrays.buffer import P2PBuffer, family_of, view_of
from peerlane._arrays.dtypes import DType
from peerlane._buffers.context import Context, ContextUser
from peerlane._channels import packing
from peerlane._channels.channel import Attachment
from peerlane._channels.options import QueueMode, Spec
from peerlane._channels.segments import FIRST_SEGMENT
from peerlane._devices import registry
from peerlane._devices.device import Device
from peerlane._errors import DeviceError, TransferError
from peerlane._native import Channel, Parcel, View
from peerlane._transfer.strategy import TransferStrategy
from peerlane._transfer.transfer import Transfer, cancelling

# Flags beside a message's kind.
_PLACED = 0x40  # the payload also names the places that have a copy of the arrays; else, the host
_SPILLED = 0x80  # the payload is too long for the ring, and lies in the last parcel
_HOST = ""

SCHEDULED_FROM = 4 * MIB  # from here on, the scheduler's threads repay their waking
# Until it has dropped so much, a receiver leaves the other half of the first segment to senders.
_RECALL_FROM = FIRST_SEGMENT // 2
_BYTE = np.dtype(np.uint8)


@dataclass(slots=True)
class Letter:
    """Messages on their way into the ring: one, or `count` records."""

    kind: int
    payload: bytes
    weight: int
    staged: bool
    deadline: float
    parcels: list[Parcel] = field(default_factory=list)
    transfers: list[Transfer] = field(default_factory=list)
    """They fill the parcels."""
    checksum: int = 0
    count: int = 1
    sent: int = 0


class Loaned(NamedTuple):
    place: str
    parcel: Parcel
    view: View


class Cargo:
    def __init__(
        self, channel: Attachment, spec: Spec, reader: int, context: Context | None
    ) -> None:
        self._channel, self._spec, self._context = channel, spec, ContextUser(context)
        self.has_private_ndarrays = spec.like_multiprocessing
        self._find = functools.cache(registry.device)  # a GPU's UUID takes a search
        self.host = channel.host
        self._destination = spec.destinations[reader]
        self._strategy = TransferStrategy(verify=True) if spec.options.verify else None
        direct = [each for each in spec.destinations if each.mode is QueueMode.DIRECT]
        self.staged = len(direct) < len(spec.destinations)
        self._gpus = list(dict.fromkeys(each.device for each in direct if not each.on_host))
        self._needs_host = self.staged or any(each.on_host for each in direct)
        self.places = len(self._gpus) + self._needs_host
        """How many copies of each array a message has."""

    # Sending

    def load(self, packed: packing.Packed, deadline: float, loaned: Loaned | None = None) -> Letter:
        """Wait for the letter's transfers, and then `seal` it. A loan is the first array."""
        kind, payload, arrays = packed
        letter = Letter(kind, payload, len(payload), self.staged, deadline)
        with cancelling(letter.transfers):
            if arrays:
                self._load_arrays(letter, arrays, loaned)
            if kind != packing.RECORD and len(letter.payload) > Channel.LONGEST_INLINE:
                self._spill(letter)
        return letter

    def seal(self, letter: Letter) -> None:
        if self._strategy:
            letter.checksum = _checksum(letter.payload, letter.parcels)

    def loan(self, dtype: DType, shape: tuple[int, ...], nbytes: int, deadline: float) -> Loaned:
        for place in self._gpus[:1]:
            if made := self._on_gpu(place, [nbytes], deadline):
                return Loaned(place, made[0][0], views.dense(made[0][1], dtype, shape))
        parcel = self._channel.new_parcel(nbytes, deadline, trims=self._spec.of_pieces)
        return Loaned(_HOST, parcel, views.dense(self._host_view(parcel), dtype, shape))

    def copy(self, source: P2PBuffer, target: P2PBuffer, start: int, count: int | None) -> Transfer:
        return self.context.scheduler.schedule(source, target, start, 0, count, self._strategy)

    def _load_arrays(self, letter: Letter, arrays: list[View], loaned: Loaned | None) -> None:
        places: list[str] = []
        for place in [*self._gpus, _HOST]:
            in_place = [loaned.parcel] if loaned and loaned.place == place else []
            copied = arrays[len(in_place) :]
            if place == _HOST and (self._needs_host or letter.staged):
                letter.parcels += in_place + [self._to_host(array, letter) for array in copied]
            elif place == _HOST:
                continue
            elif (
                made := self._on_gpu(place, [each.nbytes for each in copied], letter.deadline)
            ) is None:
                letter.staged = True
                continue
            else:
                letter.parcels += in_place + [parcel for parcel, _ in made]
                for array, (_, target) in zip(copied, made, strict=True):
                    self._schedule(array, target, letter)
            places.append(place)
        letter.weight += sum([array.nbytes for array in arrays])
        if places != [_HOST]:
            letter.kind |= _PLACED
            letter.payload = pickle.dumps((places, letter.payload), 5)

    def _to_host(self, array: View, letter: Letter) -> Parcel:
        parcel = self._channel.new_parcel(nbytes := array.nbytes, letter.deadline)
        is_small = nbytes < SCHEDULED_FROM and array.device.capabilities.host_accessible
        if not (is_small and not tracking.concerns(array) and parcel.fill(array)):
            self._schedule(array, self._host_view(parcel), letter)
        return parcel

    def _on_gpu(
        self, place: str, sizes: list[int], deadline: float
    ) -> list[tuple[Parcel, View]] | None:
        """None if this process cannot reach that GPU's memory."""
        try:
            gpu = self._find(place)
            parcels = self._channel.new_gpu_parcels(gpu, sizes, deadline) if sizes else []
            return [(parcel, self.gpu_view(parcel, gpu)) for parcel in parcels]
        except (DeviceError, OSError) as error:
            logging.getLogger("peerlane.queues").info("staging for %s: %s", place, str(error))
            return None

    def _schedule(self, array: View, memory: View, letter: Letter) -> None:
        target = P2PBuffer(views.dense(memory, array.dtype, array.shape))
        letter.transfers.append(self.copy(P2PBuffer(array), target, 0, None))

    def _spill(self, letter: Letter) -> None:
        spilled = _native.from_numpy(
            np.frombuffer(letter.payload, _BYTE), self._channel.host, _BYTE
        )
        letter.parcels.append(self._to_host(spilled, letter))
        letter.kind |= _SPILLED
        letter.payload = spilled.nbytes.to_bytes(8, "little")

    # Receiving

    def unload(self, kind: int, payload: bytes, parcels: list[Parcel], *, copy: bool) -> Any:
        kind, body, parcels = self._sort_out(kind, payload, parcels)
        device = self.device() if parcels else self._channel.host
        if parcels and not self._destination.on_host:
            self._channel.segments.refresh()
            self._channel.segments.recall(_RECALL_FROM)
        shared = self._spec.broadcast
        landings = [_Landing(self, parcel, device, shared, copy) for parcel in parcels]
        return packing.unpack(kind, body, landings)

    def contents(self, kind: int, payload: bytes, parcels: list[Parcel]) -> packing.Packed:
        """A message as it was packed, though each array is bytes, with some to spare."""
        kind, body, parcels = self._sort_out(kind, payload, parcels)
        arrays = [
            self.gpu_view(parcel, self.device()) if parcel.space else self._host_view(parcel)
            for parcel in parcels
        ]
        return kind, body, arrays

    def _sort_out(
        self, kind: int, payload: bytes, parcels: list[Parcel]
    ) -> tuple[int, Any, list[Parcel]]:
        """Gives the kind and the payload as they were packed, and this reader's arrays."""
        body: Any = payload
        if kind & _SPILLED:
            *parcels, spilled = parcels
            body = memoryview(spilled)[: int.from_bytes(payload, "little")]
        if kind & _PLACED:
            places, body = pickle.loads(body)
            own = self._destination.device
            each = len(parcels) // len(places)
            first = each * places.index(own if own in places else _HOST)
            parcels = parcels[first : first + each]
        return kind & ~(_SPILLED | _PLACED), body, parcels

    def device(self) -> Device:
        return self._find(self._destination.device)

    # Both

    def gpu_view(self, parcel: Parcel, gpu: Device, *, writable: bool = True) -> View:
        segments = self._channel.segments
        address, owner = (
            segments.address_of(parcel, gpu),
            segments.owner_of(parcel, parcel.nbytes, gpu),
        )
        return _native.make_view(owner, gpu, _BYTE, address, [parcel.nbytes], [1], writable, -1)

    def counted(self, buffer: P2PBuffer) -> P2PBuffer:
        """A buffer of the receiver's pool, which counts against the queue's bounds once dropped."""
        view = view_of(buffer)
        if view.device.capabilities.host_accessible:
            return buffer
        owner = self._channel.segments.owner_of(view.owner, view.nbytes, view.device)
        return P2PBuffer(view.owned_by(owner), family_of(buffer))

    def _host_view(self, parcel: Parcel) -> View:
        layout = _BYTE, parcel.address, [parcel.nbytes], [1]
        return _native.make_view(parcel, self._channel.host, *layout, True, -1)

    @property
    def context(self) -> Context:
        return self._context.get()

    def close(self) -> None:
        self._context.close()


@dataclass(slots=True)
class _Landing:
    cargo: Cargo
    parcel: Parcel
    device: Device
    shared: bool
    """With other readers."""
    copy: bool

    @property
    def private_ndarrays(self) -> bool:
        return self.cargo.has_private_ndarrays

    def array(self, dtype: DType, shape: tuple[int, ...], *, must_write: bool = False) -> Any:
        writable = must_write or not self.shared
        if self.parcel.space:
            memory = self.cargo.gpu_view(self.parcel, self.device, writable=writable)
            buffer = P2PBuffer(views.dense(memory, dtype, shape))
            if not self.copy:
                return buffer
        else:
            raw = self.parcel if writable else memoryview(self.parcel).toreadonly()
            array = np.ndarray(shape, dtype, raw)
            if self.device.capabilities.host_accessible:
                return array.copy() if self.copy else array
            buffer = P2PBuffer(_native.from_numpy(array, self.cargo.host, dtype))
        return self.cargo.counted(self.cargo.context.buffers.create(buffer, self.device))


def check(payload: bytes, parcels: list[Parcel], checksum: int) -> None:
    if _checksum(payload, parcels) != checksum:
        raise TransferError(
            "a message failed verification, and is dropped: its memory changed after it was "
            "sent. Leave a loan's buffer, and arrays that readers share, alone"
        )


def _checksum(payload: bytes, parcels: Sequence[Parcel]) -> int:
    """Copies to a GPU are verified as they are made."""
    checksum = zlib.crc32(payload)
    for parcel in parcels:
        checksum = zlib.crc32(parcel, checksum)
    return checksum
