"""`RemoteGroup`: a publisher that is on another host, as a subscriber sees it."""

import contextlib
import dataclasses
import functools
import math
from typing import Any

from peerlane._channels import file
from peerlane._channels.options import Destination, QueueMode
from peerlane._errors import PeerLostError, ShutDown, StaleHandleError
from peerlane._native import Lease, Role
from peerlane._network.client import CLOSED_THERE, RemoteRef
from peerlane._network.connection import Connection
from peerlane._network.remote import version_services as owner
from peerlane._network.remote.mirror import Mirror
from peerlane._network.remote.version_checks import check_manifest
from peerlane._network.server import Service
from peerlane._runtime.waiting import Pause, Steps, seconds_until
from peerlane._sharing import offers
from peerlane._sharing.rendezvous import Server
from peerlane._versions.group import Group, Held
from peerlane._versions.ranks import PublisherHandle
from peerlane._versions.roster import SubscriberInfo
from peerlane._versions.slot import Stamp, Version

_KIND = "remote publisher"
_HOST = Destination("cpu:0", True, QueueMode.DIRECT)


class RemoteGroup(Group):
    """Its one slot is that of this host's `Mirror`, in which a version has all ranks' blocks."""

    _mirror: Mirror
    _wants_deltas = False
    _on_host = 0  # the last version that it has taken

    def __init__(self, handle: PublisherHandle, info: SubscriberInfo) -> None:
        self._key, self._greeting = handle.ticket.key, [handle.spec, info]
        identity = functools.partial(tuple, self._greeting)
        self._connection = Connection(handle.ticket, "a publisher", owner.attach, identity)
        memory, server = _find_or_make(self._key)
        super().__init__([memory], dataclasses.replace(handle.spec, destinations=(_HOST,)), info)
        self._slot = self.slots[0]
        self._slot.endpoint.name_server = server
        self._slot.endpoint.join(Role.SENDS)

    def connect(self) -> Steps[None]:
        yield from self._connection.remote_ref()
        self.manifest = self._connection.greeting
        check_manifest(self.manifest)
        self.manifest.places = [_HOST.device] * len(self.manifest.places)
        self._mirror = Mirror(self._slot, self.manifest)

    def close(self) -> None:
        self._connection.close()
        super().close()

    @property
    def bytes_fetched(self) -> int:
        return self._mirror.bytes_fetched

    def report(self, version: int) -> None:
        self._greeting[1] = self._info = dataclasses.replace(self._info, version=version)
        self._note()

    def ask_for_deltas(self) -> None:
        self._wants_deltas = True

    def latest(self, least: int = 0, deadline: float = math.inf) -> Steps[Stamp]:
        standing = yield from self._standing(deadline)
        request = owner.wait, least, seconds_until(deadline)
        return Stamp(*(yield from self._call(standing, *request, deadline=deadline)))

    def take(self, least: int, exactly: bool, pinned: bool, deadline: float) -> Steps[Held]:
        self._keep_findable()
        pins: list[Any] = []
        found = (yield from self._mirror.find(least, exactly)) if exactly and not pinned else None
        if not (found and self._slot.is_pinned(found.stamp.step)):
            found = None  # which would keep its snapshot from being patched in place
            try:
                found = yield from self._bring(least, exactly, pinned, pins, deadline)
            except (PeerLostError, ShutDown):
                if (found := (yield from self._mirror.find(least, exactly))) is None:
                    raise
                self._slot.pin(found.stamp.step, pins)
        self._on_host = max(self._on_host, found.stamp.number)
        self._note()
        return Held(self, [found], pins if pinned else [])

    def _bring(
        self, least: int, exactly: bool, pinned: bool, pins: list[Any], deadline: float
    ) -> Steps[Version]:
        """Has the mirror hold a version. One that must be exact is first pinned on both hosts."""
        if exactly or pinned:
            standing = yield from self._standing(deadline)
            pins.append(keeper := RemoteRef(standing.peer))
            request = owner.hold, standing.number, least, exactly, seconds_until(deadline)
            stamp = yield from self._call(keeper, *request, deadline=deadline)
            pins.append(leases := list[Lease]())
            while not self._slot.pin(stamp.step, leases):
                yield Pause(1e-3)
        else:
            stamp = yield from self.latest(least, deadline)
        wanted = stamp.number, bool(pins)
        borrow = functools.partial(self._borrow, *wanted)
        while not (found := (yield from self._mirror.obtain(*wanted, borrow, deadline))):
            yield from self.latest(least, deadline)  # so as to notice a loss, too
        return found

    def _borrow(
        self, least: int, exactly: bool, base: int
    ) -> Steps[tuple[RemoteRef, owner.SharedVersion]]:
        standing = yield from self._standing(math.inf)
        remote_ref, request = RemoteRef(standing.peer), (standing.number, least, exactly, base)
        return remote_ref, (yield from self._call(remote_ref, owner.lend, *request))

    def _note(self) -> None:
        """Tells the publisher how far it has come, and waits for no answer."""
        wants_deltas = self._wants_deltas or self._mirror.is_slow
        with contextlib.suppress(PeerLostError, ShutDown):
            if standing := self._connection.standing:
                standing.call(owner.note, self._info.version, self._on_host, wants_deltas)

    def _standing(self, deadline: float) -> Steps[RemoteRef]:
        """Returns the remote reference that stands for this subscriber."""
        if self._connection.ending == CLOSED_THERE:
            raise ShutDown(f"the publisher's process {CLOSED_THERE}")
        try:
            return (yield from self._connection.remote_ref(deadline))
        except StaleHandleError:
            raise ShutDown("the publisher has closed") from None

    def _call(
        self, remote_ref: RemoteRef, service: Service, *arguments: Any, deadline: float = math.inf
    ) -> Steps[Any]:
        try:
            call = self._connection.call(remote_ref, service, *arguments, deadline=deadline)
            return (yield from call)
        except PeerLostError as error:
            if remote_ref.peer.close_reason == CLOSED_THERE:
                raise ShutDown(str(error)) from None
            raise

    def _keep_findable(self) -> None:
        """The subscriber that has served the mirror's name may have gone."""
        if (endpoint := self._slot.endpoint).name_server is None:
            with contextlib.suppress(ValueError):
                endpoint.name_server = endpoint.file.serve(_KIND, self._key, None)


def _find_or_make(key: str) -> tuple[file.ChannelFile, Server | None]:
    """Opens this host's mirror of a publisher, or makes it. Another process may be quicker."""
    for _ in range(3):
        with contextlib.suppress(StaleHandleError):
            (file_key, _), fds = offers.look_up(_KIND, key)
            return file.adopt(file_key, fds), None
        memory = file.create(1, for_gpus=False)
        with contextlib.suppress(ValueError):
            return memory, memory.serve(_KIND, key, None)
    return memory, None
