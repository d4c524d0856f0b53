"""How a handle receives messages. Its `get` is native, and calls in here."""

import contextlib
import functools
import pickle
from collections.abc import AsyncIterator, Iterator
from typing import Any

import numpy as np
from numpy import ndarray

from peerlane._arguments import at_least
from peerlane._channels import packing
from peerlane._channels.channel import Attachment
from peerlane._channels.codec import Cargo, check
from peerlane._channels.packing import ARRAY, PICKLE, RECORD
from peerlane._errors import OutOfMemoryError, ShutDown
from peerlane._native import Parcel, Refusal, Role
from peerlane._queues.sending import SendingHandle
from peerlane._runtime.waiting import Steps, block, suspend

Taken = tuple[int, bytes, list[Parcel], int, Attachment]  # with its kind first, and its checksum

_RECEIVES = Role.RECEIVES


class TwoWayHandle(SendingHandle):  # a native class can have only one line of descent
    def get_nowait(self) -> Any:
        return self.get(False)

    def get_many(self, max_count: int, timeout: float | None = None) -> Any:
        """Waits for one message, and gives up to `max_count`: a list, or an array of records."""
        most, deadline = at_least(1, "max_count", max_count), self._deadline(True, timeout)
        if (
            self._joins_records
            and type(taken := self._receive_joined(most, deadline > 0)) is bytearray
        ):
            return np.frombuffer(taken, self._dtype)
        return self._open_many(self._take(most, deadline), most)

    def peek(self, block: bool = True, timeout: float | None = None) -> Any:
        """A copy of the next message, which stays in the queue."""
        return self._open(self._take(0, self._deadline(block, timeout)), copy=True)

    async def aget(self, timeout: float | None = None) -> Any:
        """Cancelling it loses no message."""
        return self._open(await self._atake(1, self._deadline(True, timeout)))

    async def aget_many(self, max_count: int, timeout: float | None = None) -> Any:
        most, deadline = at_least(1, "max_count", max_count), self._deadline(True, timeout)
        return self._open_many(await self._atake(most, deadline), most)

    async def apeek(self, timeout: float | None = None) -> Any:
        return self._open(await self._atake(0, self._deadline(True, timeout)), copy=True)

    def __iter__(self) -> Iterator[Any]:
        """Ends when the queue has been shut down and is drained."""
        with contextlib.suppress(ShutDown):
            while True:
                yield self.get()

    async def __aiter__(self) -> AsyncIterator[Any]:
        with contextlib.suppress(ShutDown):
            while True:
                yield await self.aget()

    def _get(self, block: object, timeout: Any) -> Any:
        return self._open(self._take(1, self._deadline(block, timeout)))

    def _take(self, most: int, deadline: float) -> Any:
        if earlier := self._deferred_message(most):
            return earlier
        has_spun = self._joins_records or (most == 1 and self._has_shortcuts)
        spin = deadline > 0 and not has_spun
        taken = self._attempt(most, spin)
        if not isinstance(taken, Refusal):
            return taken
        return block(self._until_taken(most, deadline))

    async def _atake(self, most: int, deadline: float) -> Any:
        await self._share_the_loop()
        return self._deferred_message(most) or await suspend(self._until_taken(most, deadline))

    def _until_taken(self, most: int, deadline: float) -> Steps[Any]:
        return self._until(_RECEIVES, lambda: self._attempt(most, False), deadline)

    def _attempt(self, most: int, spin: bool) -> Taken | bytearray | Refusal:
        """Records come together. Others come singly, lest one that cannot be opened cost more."""
        if most and self._held_up_by_streams == _RECEIVES:
            channel = self._join(_RECEIVES)[0]
            if self._awaits_streams(channel) and channel.state().backlog(self._number or 0)[0]:
                return Refusal.QUARANTINE
        if most > 1 and self._joins_records:
            return self._receive_joined(most, spin)
        return self._receive(most > 0, spin)

    def _deferred_message(self, most: int) -> Taken | None:
        self._join(_RECEIVES)
        deferred = self._deferred
        if deferred is not None and (most or isinstance(deferred, Exception)):
            self._defer(None)
        if isinstance(deferred, Exception):
            raise deferred
        return deferred  # type: ignore[no-any-return]

    def _defer(self, outcome: Taken | Exception | None) -> None:
        self._deferred = outcome
        self._allow_shortcuts()

    @functools.cached_property
    def _joins_records(self) -> bool:
        return self._spec.options.dtype is not None and not self._spec.options.verify

    def _open(self, taken: Taken, *, copy: bool = False) -> Any:
        kind, payload, parcels, checksum, channel = taken
        if kind == ARRAY and self._is_plain and not copy:
            dtype, shape = packing.read_label(payload)
            array = ndarray(shape, dtype, parcels[0])
            return array.copy() if self._spec.like_multiprocessing else array
        if kind == PICKLE and not parcels and self._has_shortcuts:
            return pickle.loads(payload)
        if not self._has_shortcuts:
            check(payload, parcels, checksum)
        if kind == RECORD:
            return np.frombuffer(bytearray(payload), self._dtype)[0]
        joined = self._joined  # closing the handle now must not cost the message
        cargo = joined[1] if joined else Cargo(channel, self._spec, self._number or 0, None)
        try:
            return cargo.unload(kind, payload, parcels, copy=copy)
        except OutOfMemoryError:
            if not copy:
                self._defer(taken)
            raise

    def _open_many(self, taken: Taken | bytearray | Refusal, most: int) -> Any:
        dtype = self._spec.options.dtype
        if isinstance(taken, bytearray):
            return np.frombuffer(taken, dtype)
        messages: list[Any] = []
        try:
            while not isinstance(taken, Refusal):
                messages.append(self._open(taken))
                if len(messages) == most:
                    break
                taken = self._receive(True, False)
        except Exception as error:
            if not messages:
                raise
            self._defer(self._deferred or error)
        return messages if dtype is None else np.array(messages, dtype.base)
