"""`Publisher`: makes versions of a pytree of arrays, alone or as one of several ranks."""

import contextlib
import logging
import math
import os
import pickle
import time
import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple, TypedDict, Unpack

from peerlane import _tracing
from peerlane._arguments import at_least, integer
from peerlane._arrays import dtensors
from peerlane._devices.callers import on_callers_streams
from peerlane._devices.registry import DeviceLike
from peerlane._errors import ClosedError
from peerlane._native import BlockRef, Role
from peerlane._runtime.component import Component
from peerlane._runtime.waiting import Steps, Turns, block, deadline_of, suspend
from peerlane._transfer.scheduler import P2PTransferScheduler
from peerlane._transfer.transfer import cancelling, until_copied
from peerlane._versions import deltas, roster
from peerlane._versions.changes import Changes, Runs
from peerlane._versions.commit import Committer
from peerlane._versions.hints import Hints
from peerlane._versions.pytree import Arrays
from peerlane._versions.ranks import Place, PublisherHandle, Ranks
from peerlane._versions.roster import SubscriberInfo
from peerlane._versions.slot import Slot, Stamp, Version
from peerlane._versions.snapshots import Snapshot, Snapshots
from peerlane._versions.writing import DeltaMode, Writer


@dataclass(frozen=True)
class PublisherStatistics:
    """A publisher's counters, as `Publisher.statistics` returns them. They cover one rank."""

    versions: int
    """The number of versions that this rank has made, including the first."""
    bytes: int
    """The size in bytes of one version, or of this rank's part of it."""
    bytes_moved: int
    """The total number of bytes that have been written into snapshots."""
    snapshots: int
    """The number of snapshots held now: the latest, a spare, and any that are still being read."""


class PublishOptions(NamedTuple):
    """The further keywords of `publish`."""

    dtype: Any = None
    rank: int | None = None
    ranks: int | None = None
    run: object = None
    version: int = 1
    meta: Any = None


class PublishKeywords(TypedDict, total=False):
    """The fields of `PublishOptions`, with which a type checker checks a call."""

    dtype: Any
    rank: int | None
    ranks: int | None
    run: object
    version: int
    meta: Any


class Publisher(Component):
    """A publisher makes numbered versions of a model's weights, for subscribers to pull.

    Get one from `peerlane.publish`, and call `update` after each training step. Each version is
    kept in a snapshot, which is a copy of the weights that subscribers read while training goes on.
    A publisher holds two snapshots, and one more for each older version that a subscriber is still
    reading.

    If several ranks publish together, each has its own `Publisher`. A version is complete once
    every rank has made it, and subscribers see only complete versions.

    Calling `close`, leaving a `with` block or dropping the publisher ends the run and frees its
    name. Existing subscribers can still pull the last complete version. A pickled publisher arrives
    as its `handle`.
    """

    handle: PublisherHandle
    """A picklable handle, which `peerlane.subscribe` takes in place of a name."""

    def __init__(
        self,
        scheduler: P2PTransferScheduler,
        arrays: Any,
        name: str | None,
        delta: DeltaMode,
        snapshot_device: DeviceLike | None,
        logger: logging.Logger | None,
        **keywords: Unpack[PublishKeywords],
    ) -> None:
        # This only prepares the publisher. `_begin` makes its first version.
        self._delta, options = delta, PublishOptions(**keywords)
        if delta is not True and delta is not False and delta != "auto":
            raise ValueError(f"delta must be True, False or 'auto', not {delta!r}")
        if (first := integer("version", options.version)) < 1:
            raise ValueError(
                f"version must be at least 1, not {first}, since 0 means that a subscriber has no "
                "version; if your steps count from 0, pass step + 1"
            )
        if isinstance(arrays, str):
            raise TypeError("publish takes the arrays first, and then the name")
        super().__init__(logger, "versions")
        pytree = (source := Arrays(arrays)).present()
        has_dtensors = any(map(dtensors.is_dtensor, pytree.leaves))
        place = Place.of(options.rank, options.ranks, options.run, has_dtensors)
        if place and place.ranks > 1 and not name:
            raise ValueError("the ranks of a publisher find each other by its name; pass one")
        self._writer = Writer(scheduler, source, pytree, options.dtype, snapshot_device, delta)
        self._manifest, self._name = self._writer.manifest, name
        self._hints = Hints(self._manifest, self._writer.unwrapped)
        self._slot = Slot.create(self._manifest.devices(), name)
        self._ranks = Ranks(self._slot, place, first)
        weakref.finalize(self, self._ranks.close).atexit = False
        self._committer = Committer(self._ranks, self._manifest)
        self._snapshots = Snapshots(self._slot, self._manifest, self._writer.reads_gpus)
        self._turns, self._process = Turns(), os.getpid()
        self._steps = self._versions = self._last_version = 0
        self._first = first, options.meta

    def __repr__(self) -> str:
        named = f" {self.name!r}" if self.name else ""
        rank = f", rank {self.rank} of {self.ranks}" if self.ranks > 1 else ""
        state = "closed" if self._closed else f"at version {self.version}"
        return f"<Publisher{named} of {len(self._manifest.keys.paths)} arrays{rank}, {state}>"

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Pickles it as its handle."""
        return PublisherHandle, (self.handle.ticket, self.handle.spec)

    @property
    def name(self) -> str | None:
        """The name that was given to `publish`, or None."""
        return self._name

    @property
    def rank(self) -> int:
        """This process's number among the ranks. It is 0 for a publisher without ranks."""
        return self._ranks.rank

    @property
    def ranks(self) -> int:
        """The number of ranks that publish together. It is 1 for a publisher without ranks."""
        return len(self._ranks.slots)

    @property
    def version(self) -> int:
        """The last version that this rank has made. Subscribers see it once all ranks have."""
        with contextlib.suppress(ClosedError):
            status = self._slot.status()
            self._last_version = max(status.whole, status.pending).number
        return self._last_version

    def update(
        self,
        changed: Any = None,
        *,
        version: int | None = None,
        meta: Any = None,
        timeout: float | None = None,
    ) -> int:
        """Publishes the arrays' present contents as the next version.

        You may write to the arrays again as soon as `update` returns. Their keys, shapes, dtypes,
        sharding and ties must stay as they were published. `update` does not wait for subscribers
        to pull: use `wait` for that.

        If there are several ranks, every rank calls `update`. A call waits for the other ranks only
        if this rank's previous version is not complete yet. Ranks match their calls by counting
        them, so a call that fails or is interrupted uses up its number, and that version is never
        complete. If a rank might miss a call, pass `version=step` on all ranks.

        Args:
            changed: A promise that only these arrays have changed, so that nothing else is copied.
                It is a list of keys, or a dict from keys to rows. A key is a name, a path (as a
                tuple, or joined with dots) or the start of a path, such as a submodule's name. Rows
                are a list of indices, a slice or a mask, and count along the first axis of the
                unsharded array. The first update with `changed` after a full update still makes one
                full copy. The update after a failed one ignores `changed`.
            version: The number of the new version, which must be higher than the last. The default
                is the next number.
            meta: Any picklable object, which subscribers get with this version as
                `Subscriber.meta`. Only rank 0's is used.
            timeout: How many seconds to wait for the other ranks. None waits without a limit.

        Returns:
            The number of the new version.

        Raises:
            ValueError: The arrays no longer match what was published, `changed` has an unknown key,
                or `version` is too low or differs between the ranks.
            IndexError: `changed` names a row that does not exist.
            TimeoutError: The previous version was not completed in time. The message names the
                ranks that lag.
            PeerLostError: Another rank has died, which ends the run, or its host is silent.
            ShutDown: Another rank has closed its publisher.
            ClosedError: This publisher is closed.

        Example:
            ```python
            import numpy as np

            import peerlane as pl

            weights = {"embedding": np.zeros((1000, 64)), "head": np.zeros((64, 64))}
            publisher = pl.publish(weights)

            weights["head"] += 1
            assert publisher.update() == 2

            weights["embedding"][[3, 7]] = 1
            assert publisher.update({"embedding": [3, 7]}, version=10) == 10
            ```
        """
        step = self._steps = self._steps + 1  # before any call, which Ctrl-C could interrupt
        try:
            return block(self._update_in_turn(step, changed, version, meta, timeout))
        except BaseException:
            self._give_up(step, version)
            raise

    @on_callers_streams
    async def aupdate(
        self,
        changed: Any = None,
        *,
        version: int | None = None,
        meta: Any = None,
        timeout: float | None = None,
    ) -> int:
        """This is the async version of `update`.

        A cancelled call counts as a failed update, and subscribers never see a partly written
        version. Do not write to the arrays until the call has ended.
        """
        step = self._steps = self._steps + 1
        try:
            return await suspend(self._update_in_turn(step, changed, version, meta, timeout))
        except BaseException:
            self._give_up(step, version)
            raise

    def subscribers(self) -> list[SubscriberInfo]:
        """Returns the subscribers that are connected, each with the version that it has pulled.

        Raises:
            ClosedError: This publisher is closed.
        """
        self._check_open()
        return roster.read(self._ranks.slots[0]).present

    def wait(
        self,
        version: int | None = None,
        *,
        subscribers: int | None = None,
        timeout: float | None = None,
    ) -> None:
        """Waits until subscribers have pulled a version, as an on-policy trainer has to.

        Args:
            version: The version to wait for. A subscriber that has a later one counts too. The
                default is the latest version.
            subscribers: How many subscribers must have the version. The default is all that are
                connected, so the call returns at once if there are none. Pass a number to wait for
                workers that have yet to subscribe. Subscribers that pulled the version and have
                since closed or exited also count, as long as every connected subscriber has the
                version too. A worker that restarts is a new subscriber.
            timeout: How many seconds to wait. None waits without a limit.

        Raises:
            TimeoutError: Too few subscribers pulled in time. The message names those that lag.
            PeerLostError: Another rank of the publisher has died.
            ClosedError: This publisher is closed.
        """
        block(self._wait(version, subscribers, timeout))

    async def await_subscribers(
        self,
        version: int | None = None,
        *,
        subscribers: int | None = None,
        timeout: float | None = None,
    ) -> None:
        """This is the async version of `wait`. Cancelling it only ends the wait."""
        await suspend(self._wait(version, subscribers, timeout))

    def statistics(self) -> PublisherStatistics:
        """Returns this rank's counts of versions, bytes and snapshots."""
        nbytes = self._manifest.nbytes, self._writer.bytes_moved
        return PublisherStatistics(self._versions, *nbytes, len(self._snapshots))

    def _begin(self) -> Steps["Publisher"]:
        try:
            self._steps = 1
            yield from self._update(1, None, *self._first, math.inf)
            self.handle = yield from self._ranks.announce()
        except BaseException:
            self.close()
            raise
        return self

    def _update_in_turn(
        self, step: int, changed: Any, version: int | None, meta: Any, timeout: float | None
    ) -> Steps[int]:
        if self._process != os.getpid():
            raise ValueError("a Publisher belongs to the process that made it; publish anew here")
        deadline = deadline_of(True, timeout)
        return self._turns.take(self._update(step, changed, version, meta, deadline), deadline)

    def _give_up(self, step: int, version: Any) -> None:
        if self._process == os.getpid():
            with contextlib.suppress(ClosedError):
                self._committer.give_up(step, version)

    def _update(
        self, step: int, changed: Any, version: int | None, meta: Any, deadline: float
    ) -> Steps[int]:
        self._check_open()
        start, stamp = time.monotonic(), self._committer.stamp(step, version)
        notes = None if meta is None or self.rank else self._slot.write_blob(pickle.dumps(meta, 5))
        latest = yield from self._committer.prepare(stamp, deadline)
        spare = yield from self._snapshots.spare()
        # What changed for an update that has made no whole version is not among these hints.
        base = latest if latest and latest.stamp.step == stamp.step - 1 else None
        hinted = yield from self._write(spare, changed, base)
        changes = yield from self._changes(spare, hinted, latest)
        history = latest.history_with(changes, self._manifest) if latest and changes else []
        spare.stamp = stamp
        self._check_open()
        del latest, base  # or their snapshot would not count as free
        fresh = Version(stamp, spare.blocks, notes, history, spare.number)
        is_whole = yield from self._committer.commit(fresh, deadline)
        self._versions += 1
        self._snapshots.drop_surplus(has_spare=not is_whole)
        _tracing.note("versions", f"update to {stamp.number}", start, publisher=self.name)
        return stamp.number

    def _write(self, spare: Snapshot, changed: Any, base: Version | None) -> Steps[Runs | None]:
        """Fills a snapshot. Returns the runs in which it may differ from `base`, if it knows."""
        writer, (held, spare.stamp) = self._writer, (spare.stamp, Stamp())
        catching_up = []  # meanwhile, the hints are read
        if base and changed is not None:
            missed = base.changes_since(held.number)
            behind = missed.touched() if missed else writer.everything
            latest = self._snapshots.of(base.stamp).memory
            catching_up = [writer.catch_up(latest, spare.memory, behind)]
        with cancelling(catching_up):
            is_elsewhere = self._committer.is_elsewhere
            hinted = None if changed is None else self._hints.runs(changed, is_elsewhere)
            pytree = writer.present()
        yield from until_copied(*catching_up)
        hinted = hinted if catching_up else None
        yield from writer.write(pytree, spare.memory, hinted or writer.everything)
        return hinted

    def _changes(
        self, fresh: Snapshot, hinted: Runs | None, latest: Version | None
    ) -> Steps[BlockRef | None]:
        """Stores what turns the latest version into a fresh one, if that is known or wanted."""
        changes = hinted and Changes([], hinted)
        if latest and self._wants_delta():
            snapshots = self._snapshots.of(latest.stamp).memory, fresh.memory
            suspects = hinted or self._writer.everything
            changes = yield from deltas.encode(self._manifest, *snapshots, suspects)
        return self._slot.write_blob(*changes.packed()) if changes else None

    def _wants_delta(self) -> bool:
        if self._delta != "auto":
            return self._delta
        on_host = all(each.capabilities.host_accessible for each in self._manifest.devices())
        return on_host and self._slot.deltas_are_wanted()

    def _wait(self, version: int | None, count: int | None, timeout: float | None) -> Steps[None]:
        self._check_open()
        deadline = deadline_of(True, timeout)
        count = None if count is None else at_least(0, "subscribers", count)
        least = None if version is None else at_least(0, "version", version)
        whole = yield from self._committer.decide(deadline)
        least = whole.number if least is None else least
        while True:
            left = deadline - time.monotonic()
            change = (self._ranks.slots[0] or self._slot).next_notification(Role.SENDS, left)
            self._check_open()
            present = (known := roster.read(self._ranks.slots[0])).present
            lagging = [each for each in present if each.version < least]
            ready = known.have_pulled(least)
            if ready >= (len(present) if count is None else count):
                return
            self._committer.check_no_death()
            if left <= 0:
                lags = f"these lag: {'; '.join(map(str, lagging))}"
                lags = lags if lagging else "the others have not subscribed"
                raise TimeoutError(
                    f"{ready} of {len(present) if count is None else count} subscribers have "
                    f"version {least}, and {lags}"
                )
            yield change

    def _release(self) -> None:
        self._last_version = self.version
        self._snapshots.clear()
        self._writer.close()
        self._ranks.close()
