"""`Subscriber`: follows a publisher, one whole version at a time."""

import logging
import time
import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np

from peerlane import _tracing
from peerlane._arguments import at_least
from peerlane._arrays.buffer import P2PBuffer, view_of
from peerlane._buffers.factory import P2PBufferFactory
from peerlane._devices import registry
from peerlane._devices.callers import on_callers_streams
from peerlane._devices.device import Device
from peerlane._devices.quarantine import BRIEFLY
from peerlane._devices.registry import DeviceLike
from peerlane._errors import DeviceError, VersionGoneError
from peerlane._native import from_numpy
from peerlane._runtime.component import Component, live_components
from peerlane._runtime.waiting import Steps, Turns, block, deadline_of, suspend
from peerlane._transfer.bundles import Bundle
from peerlane._versions.changes import Runs
from peerlane._versions.deltas import Changes
from peerlane._versions.manifest import Manifest
from peerlane._versions.nest import name
from peerlane._versions.slot import PublisherHandle, Version, VersionSlot, read_blob
from peerlane._versions.target import PullTarget

# Finding and applying a delta takes about as long as sending everything at twice this rate.
_DELTAS_BELOW_GB_PER_S = 1.0


@dataclass(frozen=True)
class SubscriberStatistics:
    pulls: int
    partial_pulls: int
    """Those that fetched the changes alone."""
    bytes_moved: int
    """Into its arrays."""
    bytes_fetched: int
    """From another host, for all the subscribers on this one."""


class Subscriber(Component):
    """Follows a publisher's versions. It comes from `fabric.coherence.subscribe`."""

    _pull_target: PullTarget | None = None
    _is_inherited = False

    def __init__(
        self,
        buffers: P2PBufferFactory,
        source: str | PublisherHandle,
        into: Any,
        device: DeviceLike | None,
        logger: logging.Logger | None,
    ) -> None:
        if into is not None and device is not None:
            raise ValueError("pass into or device, not both: the arrays of into have their devices")
        self._device = None if device is None else registry.device(device)
        super().__init__(logger, "versions")
        self._buffers, self._slot, self._turns = buffers, VersionSlot.open(source), Turns()
        weakref.finalize(self, self._slot.close).atexit = False
        self._name = self._slot.name
        self._version = self._pulls = self._partial_pulls = self._bytes_moved = 0
        self._arrays = into
        # A snapshot that has yet to be made into arrays, and its mapping for tensors
        self._shared: tuple[Bundle, Bundle] | None = None
        try:
            self._manifest = block(self._slot.manifest())
            self._places = _places(self._manifest)
            if into is not None:
                self._pull_target = PullTarget(self._manifest, into, None, buffers)
        except BaseException:
            self.close()
            raise

    def __repr__(self) -> str:
        named = f" to {self._name!r}" if self._name else ""
        return f"<Subscriber{named}, {'closed' if self._closed else f'at version {self._version}'}>"

    @property
    def arrays(self) -> Any:
        """The nest `into`; or else one like the publisher's, or None before the first pull."""
        with self._lock:
            if self._shared is not None:
                self._arrays = self._manifest.rebuild(*self._shared, writable=False)
                self._shared = None
            return self._arrays

    @property
    def version(self) -> int:
        """The version of `.arrays`. It is 0 while they are no whole version."""
        return self._version

    @property
    def latest_version(self) -> int:
        return block(self._slot.latest_number())

    def pull(
        self, timeout: float | None = None, *, version: int | None = None, whole: bool = False
    ) -> int:
        """Waits for a newer version, makes `.arrays` the newest, and returns its number.

        With `version` it waits for that one, and raises `VersionGoneError` if there is a later one.
        `whole` is for arrays that other code has written: it copies all of the newest version, and
        does not wait for a newer one.
        """
        return block(self._pull(timeout, version, whole))

    @on_callers_streams
    async def apull(
        self, timeout: float | None = None, *, version: int | None = None, whole: bool = False
    ) -> int:
        return await suspend(self._pull(timeout, version, whole))

    def statistics(self) -> SubscriberStatistics:
        counts = self._pulls, self._partial_pulls, self._bytes_moved, self._slot.bytes_fetched
        return SubscriberStatistics(*counts)

    def _pull(self, timeout: float | None, asked: int | None, whole: bool) -> Steps[int]:
        self._check_open()
        deadline = deadline_of(True, timeout)
        least = 1 if whole else self._version + 1
        if asked is not None:
            least = asked = at_least(1, "version", asked)
            if asked == self._version and not whole:
                return asked
        self._slot.recall()
        found = yield from self._slot.latest(least, deadline)
        if asked is not None and found.header.version != asked:
            raise VersionGoneError(
                f"version {asked} is gone, or was skipped: the latest is {found.header.version}; "
                "pull that, or have the publisher wait for its subscribers"
            )
        return (yield from self._turns.take(self._adopt(found, whole, deadline), deadline))

    def _adopt(self, found: Version, whole: bool, deadline: float) -> Steps[int]:
        number, start = found.header.version, time.monotonic()
        if number < self._version + (not whole):  # another thread has been quicker
            return self._version
        blocks = found.blocks, self._places, self._manifest.block_sizes
        snapshot = private = self._slot.snapshot(*blocks)
        if self._pull_target is None and (self._device is None or self._places == [self._device]):
            if self._manifest.has_tensors:  # PyTorch has no read-only ones
                private = self._slot.snapshot(*blocks, private=True)
            with self._lock:
                self._arrays, self._shared = None, (snapshot, private)
        else:
            yield from self._copy(found, snapshot, whole, deadline)
        self._slot.recall()
        self._version, self._pulls = number, self._pulls + 1
        _tracing.note("versions", f"pull of {number}", start, publisher=self._name)
        return number

    def _copy(self, found: Version, snapshot: Bundle, whole: bool, deadline: float) -> Steps[None]:
        pull_target = self._present_pull_target()
        pull_target.check_ties(snapshot)
        follows = found.header.base == self._version and not whole and pull_target.is_untouched()
        changes, codes = Changes.of_runs(Runs.whole(self._manifest, self._manifest.stored)), None
        if follows and found.changes:
            changes, further = read_blob(found.changes)
            code = np.frombuffer(further, np.uint8, int(changes.lengths.sum()))
            codes = P2PBuffer(from_numpy(code, self._slot.channel.host, code.dtype))
        for each in live_components():  # this one, and any other that follows into these arrays
            if isinstance(each, Subscriber) and each._follows_into(pull_target):
                each._version = 0
        transfer, fetched = yield from pull_target.fill(snapshot, changes, codes, deadline)
        self._bytes_moved += fetched
        if codes is not None and not (yield from pull_target.matches(snapshot)):
            return (yield from self._copy(found, snapshot, True, deadline))
        self._partial_pulls += codes is not None
        could_use_deltas = codes is None and pull_target.takes_deltas.any()
        if could_use_deltas and 0 < transfer.plan.gb_per_s < _DELTAS_BELOW_GB_PER_S:
            self._slot.ask_for_deltas()

    def _follows_into(self, pull_target: PullTarget) -> bool:
        return (own := self._pull_target) is not None and (
            own is pull_target or pull_target.shares_memory(own)
        )

    def _present_pull_target(self) -> PullTarget:
        if self._pull_target is None:
            assert self._device is not None
            empty, sizes = self._buffers.create_empty, self._manifest.block_sizes
            blocks = Bundle([view_of(empty(self._device, size)) for size in sizes])
            self._arrays = self._manifest.rebuild(blocks, blocks, writable=True)
        if self._pull_target is None or not self._pull_target.nest.is_current():
            self._pull_target = PullTarget(
                self._manifest, self._arrays, self._device, self._buffers
            )
        if self._is_inherited and self._device is None:
            for array in self._pull_target.in_shared_memory[:1]:
                raise ValueError(
                    f"in into, {name(self._manifest.paths[array])} is in shared memory, so a pull "
                    "in this forked child would write its parent's array; subscribe anew here"
                )
        return self._pull_target

    def _after_fork(self) -> None:
        super()._after_fork()
        self._turns, self._is_inherited = Turns(), True
        if self._pull_target is not None and self._device is not None:  # it is in the parent's pool
            self._pull_target, self._arrays, self._version = None, None, 0

    def _release(self) -> None:
        self._pull_target = None
        self._slot.recall(BRIEFLY)
        self._slot.close()


def _places(manifest: Manifest) -> list[Device]:
    try:
        return manifest.devices()
    except DeviceError as error:
        raise type(error)(
            f"the publisher keeps its snapshots on a GPU that this process cannot use ({error}); "
            'make that visible, or publish with snapshot_device="cpu"'
        ) from None


def pulling(
    subscriber: Subscriber,
    timeout: float | None,
    *,
    version: int | None = None,
    whole: bool = False,
) -> Steps[int]:
    """Returns the steps of a `pull`, for the layers above."""
    return subscriber._pull(timeout, version, whole)
