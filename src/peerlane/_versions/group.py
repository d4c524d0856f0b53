"""`Group`: the slots of all ranks of a publisher, from which a subscriber takes whole versions."""

import abc
import contextlib
import dataclasses
import itertools
import math
import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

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
    slots: list[Slot]
    parts: list[Version]
    """One for each slot."""
    pins: list[object]
    """They let others find it by its number, too."""
    wanted: object = None
    """What it has been fetched for, if it comes from another host."""

    @property
    def number(self) -> int:
        return self.parts[0].stamp.number

    @property
    def meta(self) -> bytes | None:
        """Its pickle."""
        return None if (blob := self.parts[0].meta) is None else cast(bytes, read_blob(blob)[0])

    def snapshot(self, *, private: bool = False) -> Bundle:
        """Returns views of its blocks. With `private`, those on the host are copy-on-write."""
        ends = zip(self.slots, self.parts, strict=True)
        blocks = [(slot, block) for slot, part in ends for block in part.blocks]
        listed = zip(blocks, self.group.devices, self.group.manifest.block_sizes, strict=True)
        return Bundle([slot.view(block, on, size, private) for (slot, block), on, size in listed])

    def changes_since(self, number: int) -> Changes | None:
        """Returns what has changed since an earlier version, if any rank knows."""
        manifest = self.group.manifest
        found = [part.changes_since(number) for part in self.parts]
        if len(found) == 1 or not any(found):
            return found[0]
        return Changes.of_ranks(manifest, found)


class Group(abc.ABC):
    """All ranks of one run of a publisher, as a subscriber sees them."""

    name: str | None
    identity: str
    """Tells the run from all others."""
    manifest: Manifest
    devices: list[Device]
    """Those of the manifest's places."""
    bytes_fetched = 0
    """From other hosts."""

    @abc.abstractmethod
    def connect(self) -> Steps[None]:
        """Reads the manifest, and signs in."""

    @abc.abstractmethod
    def close(self) -> None: ...

    @abc.abstractmethod
    def report(self, version: int) -> None:
        """Tells the publisher which version this subscriber has."""

    @abc.abstractmethod
    def ask_for_deltas(self) -> None: ...

    @abc.abstractmethod
    def recall(self, seconds: float = 0) -> None:
        """Lets the publisher reuse the snapshots on GPUs whose arrays have been dropped."""

    @abc.abstractmethod
    def want(self, runs: Callable[[int], Runs]) -> None:
        """Says that only some bytes are read. `runs` is as `Reading.source_runs`."""

    @abc.abstractmethod
    def suffices(self, held: Held) -> bool:
        """Tells whether a version that has been taken has all that is wanted now."""

    @abc.abstractmethod
    def ending(self, deadline: float) -> Steps[Exception | None]:
        """Returns why there will be no further version, if so."""

    @abc.abstractmethod
    def is_fetched(self, number: int, deadline: float) -> Steps[bool]:
        """Tells whether any subscriber holds this version by `fetch`."""

    @abc.abstractmethod
    def latest(self, least: int = 0, deadline: float = math.inf) -> Steps[Stamp]:
        """Waits until the latest whole version is at least `least`, and returns it."""

    @abc.abstractmethod
    def take(self, least: int, exactly: bool, pinned: bool, deadline: float) -> Steps[Held]:
        """Waits as `latest` does, and holds that version, or with `exactly` version `least`."""

    def find_devices(self) -> None:
        try:
            self.devices = self.manifest.devices()
        except DeviceError as error:
            raise type(error)(
                f"the publisher keeps its snapshots on a GPU that this process cannot use "
                f'({error}); make that visible, or publish with snapshot_device="cpu"'
            ) from None

    @abc.abstractmethod
    def _versions(self, deadline: float) -> Steps[Sequence[Mapping[int, Any]]]:
        """Holds the versions that each rank keeps. They are by step, and have a `stamp`."""

    @abc.abstractmethod
    def _is_pinned(self, version: Any) -> bool:
        """Tells whether one of rank 0's versions is pinned."""

    @abc.abstractmethod
    def _pin(self, step: int) -> Steps[object | None]:
        """Has all ranks keep a version while the result lives. It is None if one has not."""

    def _choose(
        self, first: Stamp, least: int, exactly: bool, pinned: bool, deadline: float
    ) -> Steps[tuple[list[Any], list[object]]]:
        """Returns the parts of the version that `take` is for, and their pins, after `latest`.

        The tables are read one by one, so a fast trainer can retire a version in between. Each such
        miss pins a step twice as far ahead, so that the subscriber soon gets there first.
        """
        pins: dict[int, object] = {}
        newest, give_up = first, max(deadline, time.monotonic() + LOCK_SECONDS)
        for misses in itertools.count():
            tables = yield from self._versions(deadline)
            common = [
                version.stamp
                for step, version in tables[0].items()
                if step <= newest.step and all(step in table for table in tables)
            ]
            if exactly and newest.number != least:
                fit = [
                    s for s in common if s.number == least and self._is_pinned(tables[0][s.step])
                ]
                if not fit:
                    raise gone(least, newest.number)
            else:
                fit = [s for s in common if s >= first and (s.number == least or not exactly)]
            if ready := [stamp.step for stamp in fit if stamp.step in pins or not pinned]:
                return [table[max(ready)] for table in tables], [pins[max(ready)]] if pinned else []
            del tables
            for step in {max(fit, default=newest).step, newest.step + min(2**misses - 1, 1024)}:
                if (pin := (yield from self._pin(step))) is not None:
                    pins[step] = pin
            if misses > 1:
                if time.monotonic() > give_up:
                    raise TimeoutError(STOPPED_HOLDER)
                yield Pause(1e-3)
            newest = yield from self.latest()
        raise AssertionError


class LocalGroup(Group):
    """A publisher whose ranks are all on this host."""

    _seat: Seat | None = None

    def __init__(self, files: list[ChannelFile | None], spec: Spec, info: SubscriberInfo) -> None:
        self.name, self._info = spec.options.name, info
        found = ranks.all_up(files, self.name)
        self._slots = [Slot(memory, spec, Role.RECEIVES, "Subscriber") for memory in found]
        self.identity = ranks.identity_of(found[0])

    def connect(self) -> Steps[None]:
        tables = yield from self._tables(math.inf)
        self.manifest = Manifest.join([read_blob(table.manifest)[0] for table in tables])
        self.report(self._info.version)

    def close(self) -> None:
        self._seat = None
        for slot in self._slots:
            slot.close()

    def report(self, version: int) -> None:
        if self._seat and self._seat.process == os.getpid():
            return self._seat.report(version)
        if self._seat:  # it has been forked
            self._info = SubscriberInfo.here(self._info.label)
        self._seat = Seat(self._slots[0], dataclasses.replace(self._info, version=version))
        return None

    def recall(self, seconds: float = 0) -> None:
        for slot in self._slots:
            slot.recall(seconds)

    def ask_for_deltas(self) -> None:
        for slot in self._slots:
            slot.ask_for_deltas()

    def want(self, runs: Callable[[int], Runs]) -> None:
        pass

    def suffices(self, held: Held) -> bool:
        return True

    def ending(self, deadline: float) -> Steps[Exception | None]:
        yield from ()
        return Progress(self._slots).ending()

    def is_fetched(self, number: int, deadline: float) -> Steps[bool]:
        versions = (yield from self._versions(deadline))[0].values()
        return any(each.stamp.number == number and self._is_pinned(each) for each in versions)

    def latest(self, least: int = 0, deadline: float = math.inf) -> Steps[Stamp]:
        return progress.latest(self._slots, least, deadline)

    def take(self, least: int, exactly: bool, pinned: bool, deadline: float) -> Steps[Held]:
        first = yield from self.latest(least, deadline)
        chosen = yield from self._choose(first, least, exactly, pinned, deadline)
        return Held(self, self._slots, *chosen)

    def _versions(self, deadline: float) -> Steps[list[dict[int, Version]]]:
        return [table.versions for table in (yield from self._tables(deadline))]

    def _is_pinned(self, version: Version) -> bool:
        return self._slots[0].is_pinned(version.stamp.step)

    def _pin(self, step: int) -> Steps[object | None]:
        yield from ()
        leases = list[Lease]()
        return leases if all(slot.pin(step, leases) for slot in self._slots) else None

    def _tables(self, deadline: float) -> Steps[list[Table]]:
        tables = []
        for slot in self._slots:
            table = yield from slot.table(deadline)
            assert table is not None  # a rank makes its first before it can be found
            tables.append(table)
        return tables


def gone(asked: int, latest: int) -> VersionGoneError:
    return VersionGoneError(
        f"version {asked} is gone, or was skipped: the latest is {latest}; ask for the latest, "
        "or have the trainer call publisher.wait() before its next update"
    )


def find(source: str | PublisherHandle, info: SubscriberInfo, patience: float) -> Group:
    """Opens the slots that a name or a handle leads to. The caller has to `connect` them."""
    if isinstance(source, str):
        try:
            (found, spec), fds = offers.look_up("publisher", source, patience)
        except StaleHandleError:
            if (names := hosts.names()) is None:
                raise
            found = names.look_up("publisher", source)
    elif not isinstance(source, PublisherHandle):
        raise TypeError(f"subscribe to a name or a publisher's .handle, not to {source!r}")
    elif source.ticket.is_remote:
        found = source
    else:
        (found, fds), spec = source.ticket.redeem("a publisher"), source.spec
    if isinstance(found, PublisherHandle):
        network = hosts.network_to(found.ticket.address, "the publisher, or one of its ranks,")
        return cast(Group, network.open_group(found, info))
    return LocalGroup(ranks.open_files(found, fds), spec, info)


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
