"""`Group`: the slots of all ranks of a publisher, from which a subscriber takes whole versions."""

import contextlib
import dataclasses
import itertools
import math
import os
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

from peerlane._channels.channel import LOCK_SECONDS, STOPPED_HOLDER
from peerlane._channels.file import ChannelFile
from peerlane._channels.options import Spec
from peerlane._devices.device import Device
from peerlane._errors import (
    DeviceError,
    NotUpError,
    PeerLostError,
    StaleHandleError,
    VersionGoneError,
)
from peerlane._native import Lease, Role
from peerlane._runtime.waiting import Pause, Steps, calling
from peerlane._sharing import hosts, offers
from peerlane._sharing.rendezvous import PATIENCE_SECONDS
from peerlane._transfer.bundles import Bundle
from peerlane._versions import progress, ranks
from peerlane._versions.changes import Changes, Runs
from peerlane._versions.manifest import Manifest
from peerlane._versions.progress import Progress
from peerlane._versions.ranks import PublisherHandle
from peerlane._versions.roster import Seat, SubscriberInfo
from peerlane._versions.slot import Slot, Stamp, Table, Version, read_blob

POLL_SECONDS = 0.02
"""How often a name is looked up while it is awaited."""


class Held(NamedTuple):
    """A whole version, whose snapshots stay as they are while this lives."""

    group: "Group"
    parts: list[Version]
    """One for each rank."""
    pins: list[object]
    """They let others find it by its number, too."""

    @property
    def number(self) -> int:
        return self.parts[0].stamp.number

    @property
    def meta(self) -> bytes | None:
        """Its pickle."""
        return None if (blob := self.parts[0].meta) is None else cast(bytes, read_blob(blob)[0])

    def snapshot(self, *, private: bool = False) -> Bundle:
        """Returns views of its blocks. With `private`, those on the host are copy-on-write."""
        ends = zip(self.group.slots, self.parts, strict=True)
        blocks = [(slot, block) for slot, part in ends for block in part.blocks]
        listed = zip(blocks, self.group.devices, self.group.manifest.block_sizes, strict=True)
        return Bundle([slot.view(block, on, size, private) for (slot, block), on, size in listed])

    def changes_since(self, number: int) -> Changes | None:
        """Returns what has changed since an earlier version, if any rank knows."""
        manifest = self.group.manifest
        found = [part.changes_since(number) for part in self.parts]
        if len(found) == 1 or not any(found):
            return found[0]
        stored, edges = manifest.stored, [*manifest.firsts, len(manifest.aliases)]
        of_ranks = [
            changes.shifted(first)
            if changes
            else Changes([], Runs.whole(manifest, stored[(first <= stored) & (stored < stop)]))
            for changes, (first, stop) in zip(found, itertools.pairwise(edges), strict=True)
        ]
        return Changes.in_turn(of_ranks)


class Group:
    """All ranks of one run of a publisher, as a subscriber sees them."""

    manifest: Manifest
    devices: list[Device]
    """Those of the manifest's places."""
    _seat: Seat | None = None

    def __init__(
        self, files: Sequence[ChannelFile | None], spec: Spec, info: SubscriberInfo
    ) -> None:
        self.name, self._info = spec.options.name, info
        if missing := [rank for rank, memory in enumerate(files) if memory is None]:
            raise NotUpError(
                f"the publisher {self.name!r} still lacks {ranks.named(missing)} of {len(files)}; "
                "start all its ranks, or subscribe with wait="
            )
        self.slots = [Slot(memory, spec, Role.RECEIVES, "Subscriber") for memory in files if memory]
        self.identity = self.slots[0].endpoint.file.key

    def connect(self) -> Steps[None]:
        """Reads the manifest, and signs in."""
        tables = yield from self._tables(math.inf)
        self.manifest = Manifest.join([read_blob(table.manifest)[0] for table in tables])
        self.report(self._info.version)

    def find_devices(self) -> None:
        try:
            self.devices = self.manifest.devices()
        except DeviceError as error:
            raise type(error)(
                f"the publisher keeps its snapshots on a GPU that this process cannot use "
                f'({error}); make that visible, or publish with snapshot_device="cpu"'
            ) from None

    def close(self) -> None:
        self._seat = None
        for slot in self.slots:
            slot.close()

    @property
    def bytes_fetched(self) -> int:
        """From another host."""
        return 0

    def report(self, version: int) -> None:
        """Tells the publisher which version this subscriber has."""
        if self._seat and self._seat.process == os.getpid():
            return self._seat.report(version)
        if self._seat:  # it has been forked
            self._info = SubscriberInfo.here(self._info.label)
        self._seat = Seat(self.slots[0], dataclasses.replace(self._info, version=version))
        return None

    def recall(self, seconds: float = 0) -> None:
        for slot in self.slots:
            slot.recall(seconds)

    def ask_for_deltas(self) -> None:
        for slot in self.slots:
            slot.ask_for_deltas()

    def ending(self) -> Exception | None:
        """Returns why there will be no further version, if so."""
        return Progress(self.slots).ending()

    def is_fetched(self, number: int, deadline: float) -> Steps[bool]:
        """Tells whether any subscriber holds this version by `fetch`."""
        steps = (yield from self._tables(deadline))[0].versions.items()
        return any(v.stamp.number == number and self.slots[0].is_pinned(s) for s, v in steps)

    def latest(self, least: int = 0, deadline: float = math.inf) -> Steps[Stamp]:
        """Waits until the latest whole version is at least `least`, and returns it."""

        def attempt(seen: Progress) -> Stamp | None:
            if seen.whole.number >= least:
                return seen.whole
            # A rank may have completed a version between the look at it and the look at the end.
            if seen.ending() and Progress(self.slots).whole == seen.whole:
                seen.raise_ending()
            return None

        if stamp := (yield from progress.until(self.slots, self.slots[0], attempt, deadline)):
            return stamp
        raise TimeoutError(f"no version after {Progress(self.slots).whole.number} came in time")

    def take(self, least: int, exactly: bool, pinned: bool, deadline: float) -> Steps[Held]:
        """Waits as `latest` does, and holds that version; or with `exactly`, the version `least`.

        The tables are read one by one, so a fast trainer can retire a version in between. Each such
        miss pins a step twice as far ahead, so that the subscriber soon gets there first.
        """
        pins: dict[int, list[Lease]] = {}
        first = newest = yield from self.latest(least, deadline)
        give_up = max(deadline, time.monotonic() + LOCK_SECONDS)
        for misses in itertools.count():
            tables = yield from self._tables(deadline)
            common = [
                version.stamp
                for step, version in tables[0].versions.items()
                if step <= newest.step and all(step in table.versions for table in tables)
            ]
            if exactly and newest.number != least:
                is_pinned = self.slots[0].is_pinned
                if not (fit := [s for s in common if s.number == least and is_pinned(s.step)]):
                    raise gone(least, newest.number)
            else:
                fit = [s for s in common if s >= first and (s.number == least or not exactly)]
            if ready := [stamp.step for stamp in fit if stamp.step in pins or not pinned]:
                parts = [table.versions[max(ready)] for table in tables]
                return Held(self, parts, [pins[max(ready)]] if pinned else [])
            del tables
            for step in {max(fit, default=newest).step, newest.step + min(2**misses - 1, 1024)}:
                leases = list[Lease]()
                if all(slot.pin(step, leases) for slot in self.slots):
                    pins[step] = leases
            if misses > 1:
                if time.monotonic() > give_up:
                    raise TimeoutError(STOPPED_HOLDER)
                yield Pause(1e-3)
            newest = Progress(self.slots).whole
        raise AssertionError

    def _tables(self, deadline: float) -> Steps[list[Table]]:
        tables = []
        for slot in self.slots:
            table = yield from slot.table(deadline)
            assert table is not None  # a rank makes its first before it can be found
            tables.append(table)
        return tables


def gone(asked: int, latest: int) -> VersionGoneError:
    return VersionGoneError(
        f"version {asked} is gone, or was skipped: the latest is {latest}; pull that, fetch a "
        "version to hold it, or have the publisher wait for its subscribers"
    )


def find(source: str | PublisherHandle, info: SubscriberInfo, patience: float) -> Group:
    """Opens the slots that a name or a handle leads to. The caller has to `connect` them."""
    if isinstance(source, str):
        (listed, spec), fds = offers.look_up("publisher", source, patience)
    elif not isinstance(source, PublisherHandle):
        raise TypeError(f"subscribe to a name or a publisher's .handle, not to {source!r}")
    elif source.ticket.is_remote:
        network = hosts.network_to(source.ticket.address, "the publisher")
        return cast(Group, network.open_group(source, info))
    else:
        (listed, fds), spec = source.ticket.redeem("a publisher"), source.spec
    return Group(ranks.open_files(listed, fds), spec, info)


def connected(group: Group) -> Steps[Group]:
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(group.close)
        yield from group.connect()
        group.find_devices()
        on_failure.pop_all()
    return group


def patience_until(deadline: float) -> float:
    """Returns the seconds that one look-up of a name may take."""
    return min(max(deadline - time.monotonic(), 1.0), PATIENCE_SECONDS)


def until_found(
    source: str | PublisherHandle,
    info: SubscriberInfo,
    deadline: float,
    check_open: Callable[[], None],
) -> Steps[Group]:
    """Waits for a name, and for all its ranks. A handle that is stale stays so."""
    may_wait, is_name = deadline > time.monotonic(), isinstance(source, str)
    while True:
        check_open()
        patience = patience_until(deadline) if may_wait else PATIENCE_SECONDS
        try:
            return (yield from connected((yield from calling(find, source, info, patience))))
        except PeerLostError:  # whoever has the name is stopped, or busy
            if not is_name or (left := deadline - time.monotonic()) <= 0:
                raise
        except StaleHandleError as error:
            if not (may_wait and (is_name or isinstance(error, NotUpError))):
                raise
            if (left := deadline - time.monotonic()) <= 0:
                raise NotUpError(str(error)) from None
        yield Pause(min(left, POLL_SECONDS))
