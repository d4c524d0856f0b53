"""A publisher's process shows its board to the subscribers on other hosts."""

import contextlib
from typing import NamedTuple

from peerlane._channels.file import QueueFile
from peerlane._channels.options import Spec
from peerlane._errors import StaleHandleError
from peerlane._native import View
from peerlane._network.agent import Region
from peerlane._network.remote.wire import bytes_view
from peerlane._network.server import Holding
from peerlane._runtime.waiting import block, deadline_of, suspend
from peerlane._sharing import offers
from peerlane._versions.deltas import Changes
from peerlane._versions.manifest import Catalog
from peerlane._versions.slot import Board, Notice, disclose

Lent = tuple[Region, str]  # with its device


class Loan(NamedTuple):
    """One version, which is kept until the claim that asked for it ends."""

    notice: Notice
    changes: Changes | None
    """If they lead from the version that the guest has, and are worth it."""
    codes: Lent | None
    blocks: list[Lent]
    """None of them, if the codes say it all."""


class _Follower:
    def __init__(self, board: Board, catalog: Catalog) -> None:
        self.board, self.catalog, self.version = board, catalog, 0

    def is_behind(self) -> bool:
        return self.version < block(self.board.latest_number())


async def attach(holding: Holding, key: str, spec: Spec) -> Catalog:
    if not isinstance(memory := offers.own(key), QueueFile):
        raise StaleHandleError("the handle of a publisher is stale: that publisher has closed")
    board = holding.cleanup.enter_context(contextlib.closing(Board(memory, spec)))
    catalog = await suspend(board.catalog())
    holding.thing = follower = _Follower(board, catalog)
    holding.is_busy = lambda: holding.is_in_use and follower.is_behind()
    return catalog


async def wait(holding: Holding, least: int, seconds: float | None) -> int:
    """For the latest version's number, once that is at least this."""
    follower: _Follower = holding.thing
    found = await suspend(follower.board.latest(least, deadline_of(True, seconds)))
    return found.notice.version


async def note(holding: Holding, version: int, wants_deltas: bool) -> None:
    """The guest has this version."""
    holding.thing.version = version
    if wants_deltas:
        holding.thing.board.ask_for_deltas()


async def lend(holding: Holding, follower_claim: int, version_there: int) -> Loan:
    def lent(view: View) -> Lent:
        return holding.lend(view), view.device.id

    follower: _Follower = holding.other(follower_claim).thing
    board, catalog = follower.board, follower.catalog
    holding.thing = found = await suspend(board.latest(1))
    holding.is_busy = lambda: True
    changes = codes = None
    if found.changes and found.notice.base == version_there:
        changes, further = disclose(found.changes)
        if changes.copied.nbytes > catalog.nbytes // 2:
            changes = None
        elif length := int(changes.lengths.sum()):
            codes = lent(bytes_view(further[:length]))
    if changes and not changes.copied.nbytes:
        return Loan(found.notice, changes, codes, [])
    snapshot = board.snapshot(found.blocks, catalog.devices(), catalog.block_sizes)
    return Loan(found.notice, changes, codes, list(map(lent, snapshot.views)))
