"""The services by which a rank's process lends its snapshots, and their changes, to other hosts."""

import asyncio
import contextlib
import functools
import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from peerlane._arguments import MIB
from peerlane._arrays.buffer import P2PBuffer, view_of
from peerlane._native import Lease, View
from peerlane._network.agent import Agent, Region, Registration
from peerlane._network.server import ReferenceState
from peerlane._network.versions.following import Position, may_come, newest_in, ranks_at
from peerlane._network.versions.ranks import Member
from peerlane._runtime.waiting import in_a_thread, suspend
from peerlane._transfer.bundles import Bundle, Numbers, Starts
from peerlane._transfer.scheduler import copy_runs
from peerlane._transfer.transfer import until_copied
from peerlane._versions.changes import Changes, Runs
from peerlane._versions.manifest import Manifest
from peerlane._versions.slot import Slot, Stamp, Version, read_blob

_MOST_POOLED = 16 * MIB


class LentVersion(NamedTuple):
    """One rank's part of a version."""

    stamp: Stamp
    meta: bytes | None
    is_pinned: bool
    blocks: list[tuple[Region, str]]
    """Each with its device."""


class LentChanges(NamedTuple):
    """One rank's changes. Their bytes are the codes of the deltas, and then the copied runs."""

    size: int
    """Of those bytes. It is the same for every client."""
    copied: Runs | None = None
    """It is None if the changes are unknown, or more than the client has asked for."""
    deltas: list[tuple[Runs, Numbers]] = []  # noqa: RUF012
    region: Region | None = None


class _Origin:
    """What all clients of one rank have in common."""

    def __init__(self, packed: Any) -> None:
        self.packed, self.manifest = packed, Manifest.join([packed])
        self._registered: dict[object, list[Registration]] = {}
        self._packing = asyncio.Lock()
        self._changes: dict[tuple[int, int], tuple[Registration, P2PBuffer]] = {}

    def snapshot(self, slot: Slot, version: Version) -> list[View]:
        places = self.manifest.devices(), self.manifest.block_sizes
        return list(map(slot.view, version.blocks, *places))

    def register(
        self, agent: Agent, memory: int, views: list[View], most: int
    ) -> list[Registration]:
        """Registers a snapshot, unless it is among the last `most`."""
        key = memory, *(view.address for view in views)
        found = self._registered.pop(key, None) or [Registration(agent, view) for view in views]
        self._registered[key] = found
        while len(self._registered) > most:
            del self._registered[next(iter(self._registered))]
        return found

    async def pack(
        self, state: ReferenceState, key: tuple[int, int], changes: Changes, snapshot: Bundle
    ) -> tuple[Registration, P2PBuffer]:
        """Returns the bytes of the changes, which most hosts ask for one after another."""
        async with self._packing:
            if key not in self._changes:
                self._changes.clear()
                pooled = changes.nbytes <= _MOST_POOLED
                allocate = functools.partial(state.node.staging_pool.allocate, pooled=pooled)
                memory, start = await in_a_thread(allocate, changes.nbytes), 0
                for delta in changes.deltas:
                    memory.numpy()[start : (start := start + len(delta.code))] = delta.code
                runs, view = changes.copied, view_of(memory)
                offsets = start + np.cumsum(runs.sizes) - runs.sizes
                placed = Starts(Bundle([view]), np.zeros_like(offsets), offsets)
                taken = self.manifest.starts(snapshot, *runs[:2])
                copy = copy_runs(state.context.scheduler, taken, placed, runs.sizes)
                await suspend(until_copied(copy))
                self._changes[key] = Registration(state.node.agent, view), memory
            return self._changes[key]


_origins: "weakref.WeakValueDictionary[tuple[str, str], _Origin]" = weakref.WeakValueDictionary()


@dataclass
class _Borrower:
    """Stands for a subscriber on another host."""

    slots: list[Slot]
    origins: list[_Origin]
    on_its_host: int


@dataclass
class _Loan:
    """One rank's versions, while a client has them."""

    slot: Slot
    origin: _Origin
    versions: dict[int, Version]
    registrations: list[object]


async def attach(
    state: ReferenceState, key: str, chosen: list[int], position: Position
) -> list[Any]:
    """Opens the slots of some ranks on this host, and returns their packed manifests."""
    ranks, borrower = ranks_at(key), _Borrower([], [], position.on_its_host)
    for slot in map(ranks.reader_of, chosen):
        assert isinstance(slot, Slot)
        borrower.slots.append(state.cleanup.enter_context(contextlib.closing(slot)))
    for slot in borrower.slots:
        table, name = (
            await suspend(slot.table()),
            (state.node.address.agent, slot.endpoint.file.key),
        )
        assert table is not None
        origin = _origins.get(name) or _Origin(read_blob(table.manifest)[0])
        borrower.origins.append(_origins.setdefault(name, origin))
    # While a subscriber waits at rank 0 for the next version, the other ranks hear nothing of it.
    member = ranks.link if isinstance(ranks.link, Member) else None
    state.thing = borrower
    state.is_busy = lambda: (
        (state.is_in_use or bool(member and member.has_just_reported))
        and may_come(state)
        and borrower.on_its_host < newest_in(borrower.slots)
    )
    return [origin.packed for origin in borrower.origins]


async def note(state: ReferenceState, position: Position) -> None:
    borrower: _Borrower = state.thing
    borrower.on_its_host = position.on_its_host
    for slot in borrower.slots if position.wants_deltas else ():
        slot.ask_for_deltas()


async def pin(state: ReferenceState, borrower: int, step: int) -> bool:
    """Pins a version until this remote reference ends."""
    state.thing = leases = list[Lease]()
    return all(slot.pin(step, leases) for slot in state.other(borrower).thing.slots)


async def lend(state: ReferenceState, borrower: int) -> list[dict[int, LentVersion]]:
    """Lends all that the ranks' tables have, until this remote reference ends."""
    own: _Borrower = state.other(borrower).thing
    state.thing, state.is_busy, lent = (loans := list[_Loan]()), lambda: True, []
    for slot, origin in zip(own.slots, own.origins, strict=True):
        table = await suspend(slot.table())
        assert table is not None
        loans.append(loan := _Loan(slot, origin, table.versions, []))
        lent.append({step: _lent(state, loan, each) for step, each in table.versions.items()})
    return lent


async def narrow(state: ReferenceState, step: int) -> None:
    """Takes back all versions but one."""
    for loan in state.thing:
        loan.versions = {step: loan.versions[step]}


async def lend_changes(
    state: ReferenceState, step: int, base: int, most_bytes: list[int]
) -> list[LentChanges]:
    """Lends each rank's changes since the version `base`, unless they are more than that."""
    lent = []
    for loan, most in zip(state.thing, most_bytes, strict=True):
        changes = (version := loan.versions[step]).changes_since(base)
        if changes is None or changes.nbytes > most:
            lent.append(LentChanges(changes.nbytes if changes else 0))
            continue
        region = None
        if changes.nbytes:
            snapshot = Bundle(loan.origin.snapshot(loan.slot, version))
            packed = await loan.origin.pack(state, (step, base), changes, snapshot)
            loan.registrations.append(packed)
            region = packed[0].region
        deltas = [(delta.runs, delta.lengths) for delta in changes.deltas]
        lent.append(LentChanges(changes.nbytes, changes.copied, deltas, region))
    return lent


def _lent(state: ReferenceState, loan: _Loan, version: Version) -> LentVersion:
    views = loan.origin.snapshot(loan.slot, version)
    most = len(loan.versions) + 1  # the rank has a spare, too
    found = loan.origin.register(state.node.agent, version.memory, views, most)
    loan.registrations.append(found)
    blocks = [(each.region, view.device.id) for each, view in zip(found, views, strict=True)]
    meta = None if version.meta is None else read_blob(version.meta)[0]
    return LentVersion(version.stamp, meta, loan.slot.is_pinned(version.stamp.step), blocks)
