"""`Mirror`: this host's copies of the versions of a publisher that is on another.

The host's subscribers share it. Whichever first wants a version fetches it, and then all go on as
if the publisher were here. So a pull that the network breaks has touched no array.
"""

import contextlib
import functools
import time
from collections.abc import Callable

import numpy as np

from peerlane._arrays.buffer import P2PBuffer, view_of
from peerlane._buffers.context import Context
from peerlane._channels import locks
from peerlane._errors import ClosedError
from peerlane._native import BlockRef, Lease, Role
from peerlane._network.client import RemoteRef
from peerlane._network.remote import version_checks as checks
from peerlane._network.remote.version_services import LentDelta, SharedVersion
from peerlane._runtime.waiting import Steps
from peerlane._transfer.bundles import Bundle, Numbers, Starts
from peerlane._transfer.scheduler import copy_runs
from peerlane._transfer.transfer import until_copied
from peerlane._versions import deltas
from peerlane._versions.changes import Changes, Delta
from peerlane._versions.manifest import Manifest
from peerlane._versions.slot import Slot, Table, Version

_DELTAS_BELOW_GB_PER_S = 3.0  # finding them has about that pace

Borrow = Callable[[int], Steps[tuple[RemoteRef, SharedVersion]]]
"""Borrows a version from the publisher, given the number of the newest one on this host."""


class Mirror:
    def __init__(self, slot: Slot, manifest: Manifest) -> None:
        self._slot, self._manifest = slot, manifest
        self.bytes_fetched, self.is_slow = 0, False

    def find(self, least: int, exactly: bool) -> Steps[Version | None]:
        """Returns the newest version from `least` on, or with `exactly` that one, if it is here."""
        table = yield from self._slot.table()
        fit = [
            version
            for version in (table.versions.values() if table else ())
            if version.stamp.number == least or (version.stamp.number > least and not exactly)
        ]
        return max(fit, key=lambda version: version.stamp, default=None)

    def obtain(
        self, least: int, exactly: bool, borrow: Borrow, deadline: float
    ) -> Steps[Version | None]:
        """Fetches a version, or returns None after waiting a while for a subscriber that does."""
        slot, leases = self._slot, list[Lease]()
        change = slot.next_notification(Role.RECEIVES, deadline - time.monotonic())
        if found := (yield from self.find(least, exactly)):
            return found
        try:
            if Lease.add_to(leases, slot.fd, locks.FETCHING, only=True):
                yield from slot.settle()
                found = yield from self.find(least, exactly)
                return found or (yield from self._fetch(borrow))
        finally:
            if leases:
                leases.clear()
                with contextlib.suppress(ClosedError):
                    slot.notify(Role.RECEIVES)
        if time.monotonic() >= deadline:
            raise TimeoutError(f"another subscriber on this host is still fetching version {least}")
        yield change
        return None

    def _fetch(self, borrow: Borrow) -> Steps[Version]:
        slot = self._slot
        table = (yield from slot.table()) or Table(slot.write_blob(None), {})
        last = table.versions.get(max(table.versions, default=0))
        remote_ref, shared = yield from borrow(last.stamp.number if last else 0)
        far = Bundle([remote_ref.view(*block) for block in shared.blocks])
        context, history = remote_ref.peer.node.context, []
        if last and shared.copied is not None:
            received = []
            for delta in shared.deltas:
                received.append((yield from self._receive(delta, remote_ref)))
            changes = Changes(received, shared.copied)
            copied = yield from self._receive_runs(changes, far, context)
            table = yield from slot.retire(table, list(table.versions))
            blocks = yield from self._patch(last.blocks, changes, copied, context)
            history = last.history_with(slot.write_blob(*changes.packed()), self._manifest)
        else:
            blocks = yield from self._receive_all(far, context)
        meta = None if shared.meta is None else slot.write_blob(shared.meta)
        step = shared.stamp.step
        table.versions[step] = version = Version(shared.stamp, blocks, meta, history)
        yield from slot.set_table(table)
        yield from slot.retire(table, [older for older in table.versions if older < step])
        return version

    def _receive_all(self, far: Bundle, context: Context) -> Steps[list[BlockRef]]:
        checks.check_blocks(self._manifest, far)
        blocks, start = self._new_blocks(), time.monotonic()
        yield from self._copy_all(far, self._snapshot(blocks), context)
        self.bytes_fetched += (nbytes := sum(self._manifest.block_sizes))
        self.is_slow |= nbytes < _DELTAS_BELOW_GB_PER_S * 1e9 * (time.monotonic() - start)
        return blocks

    def _receive(self, delta: LentDelta, remote_ref: RemoteRef) -> Steps[Delta]:
        far, context = P2PBuffer(remote_ref.view(*delta.code)), remote_ref.peer.node.context
        checks.check_delta(self._manifest, delta.runs, delta.lengths, far.nbytes)
        code = context.buffers.create_empty("cpu", far.nbytes)
        yield from until_copied(context.scheduler.schedule(far, code))
        self.bytes_fetched += code.nbytes
        return Delta(delta.runs, delta.lengths, code.numpy().data)

    def _receive_runs(self, changes: Changes, far: Bundle, context: Context) -> Steps[Starts]:
        """Brings the copied runs to this host, one after another."""
        manifest, runs = self._manifest, changes.copied
        checks.check_runs(runs, manifest.sizes)
        memory = Bundle([view_of(context.buffers.create_empty("cpu", runs.nbytes))])
        here = Starts(memory, np.zeros_like(runs.sizes), _starts(runs.sizes))
        if runs.nbytes:
            checks.check_blocks(manifest, far)
            there = manifest.starts(far, *runs[:2])
            yield from until_copied(copy_runs(context.scheduler, there, here, runs.sizes))
        self.bytes_fetched += runs.nbytes
        return here

    def _patch(
        self, old: list[BlockRef], changes: Changes, copied: Starts, context: Context
    ) -> Steps[list[BlockRef]]:
        """Changes a snapshot in place if nobody else holds it, and else a copy of it."""
        manifest, blocks, runs = self._manifest, old, changes.copied
        self._slot.channel.reclaim(now=True)
        if not all(map(BlockRef.is_sole, old)):
            blocks = self._new_blocks()
            yield from self._copy_all(self._snapshot(old), self._snapshot(blocks), context)
        starts = functools.partial(manifest.starts, self._snapshot(blocks))
        for coded, lengths, code in changes.deltas:
            codes = np.frombuffer(code, np.uint8).ctypes.data + _starts(lengths)
            yield from deltas.apply(manifest, coded, codes, lengths, starts(*coded[:2]).addresses())
        yield from until_copied(copy_runs(context.scheduler, copied, starts(*runs[:2]), runs.sizes))
        return blocks

    def _copy_all(self, source: Bundle, target: Bundle, context: Context) -> Steps[None]:
        sizes = np.array(self._manifest.block_sizes, np.int64)
        ends = Starts.of_each(source), Starts.of_each(target)
        yield from until_copied(copy_runs(context.scheduler, *ends, sizes))

    def _new_blocks(self) -> list[BlockRef]:
        self._slot.channel.reclaim(now=True)
        return list(map(self._slot.allocate, self._manifest.devices(), self._manifest.block_sizes))

    def _snapshot(self, blocks: list[BlockRef]) -> Bundle:
        places = self._manifest.devices(), self._manifest.block_sizes
        return Bundle(list(map(self._slot.view, blocks, *places)))


def _starts(sizes: Numbers) -> Numbers:
    return np.cumsum(sizes) - sizes
