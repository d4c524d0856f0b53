"""The services by which a publisher's process gives its versions to other hosts."""

import contextlib
from typing import NamedTuple

from peerlane._channels.file import ChannelFile
from peerlane._channels.options import Spec
from peerlane._errors import StaleHandleError
from peerlane._native import View
from peerlane._network.agent import Region
from peerlane._network.remote.wire import bytes_view
from peerlane._network.server import ReferenceState
from peerlane._runtime.waiting import block, deadline_of, suspend
from peerlane._sharing import offers
from peerlane._versions.deltas import Changes
from peerlane._versions.manifest import Manifest
from peerlane._versions.slot import VersionHeader, VersionSlot, read_blob

Lent = tuple[Region, str]  # with its device


class SharedVersion(NamedTuple):
    """One version, which is kept until the remote reference that asked for it ends."""

    header: VersionHeader
    changes: Changes | None
    """If they lead from the version that the client has, and are worth it."""
    codes: Lent | None
    blocks: list[Lent]
    """None of them, if the codes say it all."""


class _Follower:
    def __init__(self, slot: VersionSlot, manifest: Manifest) -> None:
        self.slot, self.manifest, self.version = slot, manifest, 0

    def is_behind(self) -> bool:
        return self.version < block(self.slot.latest_number())


async def attach(state: ReferenceState, key: str, spec: Spec) -> Manifest:
    if not isinstance(memory := offers.own(key), ChannelFile):
        raise StaleHandleError("the handle of a publisher is stale: that publisher has closed")
    slot = state.cleanup.enter_context(contextlib.closing(VersionSlot(memory, spec)))
    manifest = await suspend(slot.manifest())
    state.thing = follower = _Follower(slot, manifest)
    state.is_busy = lambda: state.is_in_use and follower.is_behind()
    return manifest


async def wait(state: ReferenceState, least: int, seconds: float | None) -> int:
    """Waits until the latest version is at least `least`, and returns its number."""
    follower: _Follower = state.thing
    found = await suspend(follower.slot.latest(least, deadline_of(True, seconds)))
    return found.header.version


async def note(state: ReferenceState, version: int, wants_deltas: bool) -> None:
    """The client has this version."""
    state.thing.version = version
    if wants_deltas:
        state.thing.slot.ask_for_deltas()


async def lend(
    state: ReferenceState, follower_remote_ref: int, version_there: int
) -> SharedVersion:
    def lent(view: View) -> Lent:
        return state.lend(view), view.device.id

    follower: _Follower = state.other(follower_remote_ref).thing
    slot, manifest = follower.slot, follower.manifest
    state.thing = found = await suspend(slot.latest(1))
    state.is_busy = lambda: True
    changes = codes = None
    if found.changes and found.header.base == version_there:
        changes, further = read_blob(found.changes)
        if changes.copied.nbytes > manifest.nbytes // 2:
            changes = None
        elif length := int(changes.lengths.sum()):
            codes = lent(bytes_view(further[:length]))
    if changes and not changes.copied.nbytes:
        return SharedVersion(found.header, changes, codes, [])
    snapshot = slot.snapshot(found.blocks, manifest.devices(), manifest.block_sizes)
    return SharedVersion(found.header, changes, codes, list(map(lent, snapshot.views)))
