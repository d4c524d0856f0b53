"""The services by which a publisher's process gives its versions to other hosts."""

import contextlib
import math
from typing import NamedTuple

from peerlane._channels.options import Spec
from peerlane._errors import StaleHandleError
from peerlane._native import View
from peerlane._network.agent import Region
from peerlane._network.remote.wire import bytes_view
from peerlane._network.server import ReferenceState
from peerlane._runtime.waiting import block, deadline_of, suspend
from peerlane._sharing import offers
from peerlane._transfer.bundles import Numbers
from peerlane._versions.changes import Runs
from peerlane._versions.group import Group, connected
from peerlane._versions.manifest import Manifest
from peerlane._versions.ranks import Ranks
from peerlane._versions.roster import SubscriberInfo
from peerlane._versions.slot import Stamp

Lent = tuple[Region, str]  # with its device


class LentDelta(NamedTuple):
    runs: Runs
    lengths: Numbers
    code: Lent


class SharedVersion(NamedTuple):
    """One version, which is kept until the remote reference that asked for it ends."""

    stamp: Stamp
    meta: bytes | None
    deltas: list[LentDelta]
    copied: Runs | None
    """With the deltas, it leads from the version that the client has. None means everything."""
    blocks: list[Lent]
    """None of them, if the deltas say it all."""


class _Follower:
    """Stands for a subscriber on another host."""

    def __init__(self, group: Group) -> None:
        self.group, self.on_its_host = group, 0

    def is_behind(self) -> bool:
        return self.on_its_host < block(self.group.latest()).number


async def attach(state: ReferenceState, key: str, spec: Spec, info: SubscriberInfo) -> Manifest:
    if not isinstance(ranks := offers.own(key), Ranks):
        raise StaleHandleError("the handle of a publisher is stale: that publisher has closed")
    group = await suspend(connected(Group(ranks.files(), spec, info)))
    state.cleanup.enter_context(contextlib.closing(group))
    state.thing = follower = _Follower(group)
    state.is_busy = lambda: state.is_in_use and follower.is_behind()
    return group.manifest


async def wait(state: ReferenceState, least: int, seconds: float | None) -> Stamp:
    """Waits until the latest version is at least `least`, and returns it."""
    follower: _Follower = state.thing
    return await suspend(follower.group.latest(least, deadline_of(True, seconds)))


async def note(state: ReferenceState, pulled: int, on_host: int, wants_deltas: bool) -> None:
    """Learns which version the client has pulled, and which it has brought to its host."""
    follower: _Follower = state.thing
    follower.on_its_host = on_host
    follower.group.report(pulled)
    if wants_deltas:
        follower.group.ask_for_deltas()


async def hold(
    state: ReferenceState, follower: int, least: int, exactly: bool, seconds: float | None
) -> Stamp:
    """Pins a version until this remote reference ends."""
    group: Group = state.other(follower).thing.group
    state.thing = held = await suspend(group.take(least, exactly, True, deadline_of(True, seconds)))
    return held.parts[0].stamp


async def lend(
    state: ReferenceState, follower: int, least: int, exactly: bool, base: int
) -> SharedVersion:
    """Lends a version, and its changes since the version `base` if they are worth it."""

    def lent(view: View) -> Lent:
        return state.lend(view), view.device.id

    group: Group = state.other(follower).thing.group
    state.thing = held = await suspend(group.take(least, exactly, False, math.inf))
    state.is_busy = lambda: True
    shared = SharedVersion(held.parts[0].stamp, held.meta, [], None, [])
    changes = held.changes_since(base)
    if changes and changes.nbytes <= group.manifest.nbytes // 2:
        deltas = [LentDelta(*each[:2], lent(bytes_view(each.code))) for each in changes.deltas]
        shared = shared._replace(deltas=deltas, copied=changes.copied)
        if not changes.copied.nbytes:
            return shared
    return shared._replace(blocks=list(map(lent, held.snapshot().views)))
