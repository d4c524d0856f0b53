"""`Mirror`: this host's copies of the versions of a publisher that is on others.

The host's subscribers share it. Whichever first wants a version fetches the pages that any of them
wants, and then all go on as if the publisher were here. So a pull that the network breaks has
touched no array. Only the holder of the lease `FETCHING` writes it.
"""

from __future__ import annotations

import asyncio
import collections
import contextlib
import functools
import time
import weakref
from typing import TYPE_CHECKING

import numpy as np

from peerlane._arguments import MIB
from peerlane._channels import file, locks
from peerlane._channels.options import Spec
from peerlane._errors import PeerLostError, StaleHandleError
from peerlane._native import Lease, Role
from peerlane._network.versions import sparse
from peerlane._network.versions.borrowed import BorrowedVersion
from peerlane._network.versions.download import Download, Introduce, Subject
from peerlane._network.versions.pages import PAGE, Mask, Pages
from peerlane._network.versions.patch import Patch
from peerlane._network.versions.sparse import SparseCopy, State
from peerlane._runtime.waiting import Steps, block, in_a_thread, once, suspend
from peerlane._sharing import offers
from peerlane._transfer.bundles import Bundle, Starts
from peerlane._transfer.scheduler import copy_runs
from peerlane._transfer.transfer import until_copied
from peerlane._versions.manifest import Manifest
from peerlane._versions.slot import Slot, Table, Version, new_memory_number

if TYPE_CHECKING:
    from peerlane._network.node import Node

_KIND = "mirror"
_BATCH_SECONDS = 0.008  # each host in a chain lags by about one batch
_BEAT, _ROUND, _FIRST_WANT = range(3)


class Mirror:
    """Any call raises `TimeoutError` if a subscriber that is stopped keeps it from going on.

    The first block of its table holds counters: the fetcher's heartbeat, the number of versions
    that have been begun, and for each page the round in which it was last wanted.
    """

    def __init__(
        self, node: Node, run: str, generation: int, spec: Spec, manifest: Manifest
    ) -> None:
        """Opens the mirror of this name, or makes it. That blocks for a moment."""
        self._node, self._run, self.generation, self._manifest = node, run, generation, manifest
        self._name, self._patience = f"{run} {generation}", node.timeout / 4
        self.pages = Pages(manifest.block_sizes)
        self._registrations: sparse.Registrations = {}
        self._downloads = collections.deque[Download](maxlen=3)  # which other hosts may ask for
        self._changes: Download | None = None
        self.bytes_fetched = 0
        self.bytes_per_second: float | None = None
        """The rate of its last fetch of whole pages."""
        self.slot = self._find_or_make(spec)
        self._counters = np.frombuffer(block(self._table()).manifest, np.uint32)

    def close(self) -> None:
        self.slot.close()
        self._downloads.clear()
        self._registrations.clear()
        self._counters, self._changes = self._counters[:_FIRST_WANT].copy(), None

    def keep_findable(self) -> None:
        """Serves its name, if the subscriber that did has gone."""
        if (endpoint := self.slot.endpoint).name_server is None:
            with contextlib.suppress(ValueError):
                endpoint.name_server = endpoint.file.serve(_KIND, self._name, None)

    def want(self, pages: Mask) -> None:
        """Has these pages of the next two versions fetched, by whichever subscriber."""
        self._counters[_FIRST_WANT:][: len(pages)][pages] = self._counters[_ROUND] + 1

    def find(self, least: int, exactly: bool, wanted: Mask) -> Steps[Version | None]:
        """Returns the newest version from `least` on, or with `exactly` that one, if it is here."""
        versions = (yield from self._table()).versions.values()
        for version in sorted(versions, key=lambda each: each.stamp, reverse=True):
            number, states = version.stamp.number, sparse.states_in(version.blocks, self.pages)
            is_fit = number == least or (number > least and not exactly)
            if is_fit and not (wanted & (states != State.PRESENT.value)).any():
                return version
        return None

    async def obtain(self, source: BorrowedVersion, wanted: Mask, introduce: Introduce) -> Version:
        """Fetches a version, or waits for the subscriber that does."""
        slot, leases, number = self.slot, list[Lease](), source.stamp.number
        beat, beaten = None, 0.0
        self.want(wanted)
        while not Lease.add_to(leases, slot.fd, locks.FETCHING, only=True):
            change = slot.next_notification(Role.RECEIVES, self._patience)
            if found := await suspend(self.find(number, True, wanted)):
                return found
            if beat != (beat := int(self._counters[_BEAT])):
                beaten = time.monotonic()
            elif time.monotonic() > beaten + self._patience:
                raise TimeoutError("the subscriber that fetches for this host is stopped")
            if Lease.is_held(slot.fd, locks.FETCHING):
                await suspend(once(change))
        heartbeat = asyncio.create_task(self._beat())
        try:
            await suspend(slot.settle(self._deadline()))
            found = await suspend(self.find(number, True, wanted))
            return found or await self._fetch(source, wanted, introduce)
        finally:
            heartbeat.cancel()
            leases.clear()
            if not slot.endpoint.closed:
                slot.notify(Role.RECEIVES)

    async def _beat(self) -> None:
        while True:
            self._counters[_BEAT:_ROUND] += 1
            await asyncio.sleep(self._patience / 8)

    async def _fetch(self, source: BorrowedVersion, own: Mask, introduce: Introduce) -> Version:
        table, step = await suspend(self._table()), source.stamp.step
        self._counters[_ROUND] += step not in table.versions
        rounds = self._counters[_FIRST_WANT:][: len(own)]
        wanted = own | (rounds >= max(int(self._counters[_ROUND]) - 1, 1))
        version = table.versions.get(step) or await self._begin(table, source, wanted, introduce)
        in_use = {each.memory for each in table.versions.values()}
        for key in [key for key in self._registrations if key[0] not in in_use]:
            del self._registrations[key]
        del table
        copy, start = self._copy_of(version), time.monotonic()
        if (missing := wanted & ~copy.present).any():
            find = functools.partial(_copy_in, weakref.ref(self), step)
            self._downloads.append(download := Download(self._node, self._subject(step, 0), find))
            nbytes = await self._download(download, copy, missing, source.blocks(), introduce)
            self.bytes_per_second = nbytes / (time.monotonic() - start)
        return version

    async def _begin(
        self, table: Table, source: BorrowedVersion, wanted: Mask, introduce: Introduce
    ) -> Version:
        """Enters a version into the table, with those pages that an earlier one can give."""

        def worth(version: Version) -> tuple[int, int]:
            return int((self._copy_of(version).present & wanted).sum()), version.stamp.step

        best, patch = max(table.versions.values(), key=worth, default=None), None
        if best and best.stamp < source.stamp:
            patch = await self._fetch_patch(best, source, introduce)
        # The best one stays until its successor is whole, in case the publisher is lost meanwhile.
        if best and patch and patch.is_complete and await self._take_out(table, best):
            copy = self._copy_of(best)
        else:
            copy = await self._spare(table, best)
            if best and patch:
                await self._copy_pages(self._copy_of(best), copy, patch.pages)
        history = []
        if best and patch:
            await suspend(patch.apply(copy, self._node.context.scheduler))
            history = best.history_with(
                self.slot.write_blob(*patch.changes.packed()), self._manifest
            )
        meta = None if source.meta is None else self.slot.write_blob(source.meta)
        version = Version(source.stamp, copy.blocks, meta, history, copy.memory)
        table.versions[source.stamp.step] = version
        await suspend(self.slot.set_table(table, self._deadline()))
        others = [
            step
            for step, each in table.versions.items()
            if each is not best and each is not version
        ]
        await suspend(self.slot.retire(table, others, self._deadline()))
        return version

    async def _fetch_patch(
        self, base: Version, source: BorrowedVersion, introduce: Introduce
    ) -> Patch | None:
        present = self._copy_of(base).present
        lent = await source.changes(base.stamp.number, self.pages.count_in_blocks(present) * PAGE)
        known = source.blocks_of([each.copied is not None for each in lent])
        if not (patched := present & self.pages.of_blocks(known)).any():
            return None
        pages = Pages([each.size for each in lent])
        packed = self._new_copy(pages)

        async def find() -> SparseCopy:
            return packed

        subject = self._subject(source.stamp.step, base.stamp.number)
        self._changes = Download(self._node, subject, find)
        missing = pages.of_blocks([each.region is not None for each in lent])
        await self._download(self._changes, packed, missing, source.packed(lent), introduce)
        return Patch(self._manifest, lent, packed, patched, np.array_equal(patched, present))

    async def _download(
        self,
        download: Download,
        copy: SparseCopy,
        missing: Mask,
        origins: Bundle,
        introduce: Introduce,
    ) -> int:
        batch_bytes = np.clip((self.bytes_per_second or 0) * _BATCH_SECONDS, 2 * MIB, 64 * MIB)
        try:
            await download.run(copy, missing, origins, introduce, int(batch_bytes))
        finally:
            nbytes = copy.pages.runs(np.flatnonzero(missing & copy.present)).nbytes
            self.bytes_fetched += nbytes
        return nbytes

    async def _spare(self, table: Table, kept: Version | None) -> SparseCopy:
        """Returns a copy that nobody reads. An old one has its memory, and is registered."""
        for version in [each for each in table.versions.values() if each is not kept]:
            if await self._take_out(table, version):
                (copy := self._copy_of(version)).mark_all_stale()
                return copy
        return self._new_copy(self.pages)

    async def _take_out(self, table: Table, version: Version) -> bool:
        """Takes a version out of the table, if nobody else holds it."""
        step = version.stamp.step
        if step in (await suspend(self.slot.retire(table, [step], self._deadline()))).versions:
            return False
        for _ in range(3):  # subscribers hold it for a moment when they look at the table
            self.slot.channel.reclaim(now=True)
            if all(each.is_sole() for each in version.blocks):
                del table.versions[step]
                return True
            await asyncio.sleep(1e-3)
        await suspend(self.slot.set_table(table, self._deadline()))
        return False

    async def _copy_pages(self, source: SparseCopy, target: SparseCopy, pages: Mask) -> None:
        await in_a_thread(target.back, target.unbacked(pages))
        blocks, offsets, sizes = self.pages.runs(np.flatnonzero(pages))
        ends = Starts(source.bundle(), blocks, offsets), Starts(target.bundle(), blocks, offsets)
        await suspend(until_copied(copy_runs(self._node.context.scheduler, *ends, sizes)))
        target.mark_present(pages)

    async def find_copy(self, step: int) -> SparseCopy | None:
        with contextlib.suppress(TimeoutError):
            if version := (await suspend(self._table())).versions.get(step):
                return self._copy_of(version)
        return None

    def _copy_of(self, version: Version) -> SparseCopy:
        return SparseCopy(
            self.slot, self.pages, version.blocks, version.memory, self._registrations
        )

    def _new_copy(self, pages: Pages) -> SparseCopy:
        blocks = sparse.allocate(self.slot, pages, self._deadline())
        return SparseCopy(self.slot, pages, blocks, new_memory_number(), self._registrations)

    def _subject(self, step: int, base: int) -> Subject:
        return Subject(self._run, step, base)

    def _deadline(self) -> float:
        return time.monotonic() + self._patience

    def _table(self) -> Steps[Table]:
        table = yield from self.slot.table(self._deadline())
        assert table is not None  # it is made before the mirror can be found
        return table

    def _find_or_make(self, spec: Spec) -> Slot:
        """Another process may be quicker at making it."""
        for _ in range(3):
            try:
                (key, _), fds = offers.look_up(_KIND, self._name, self._patience)
                return self._opened(file.adopt(key, fds), spec)
            except PeerLostError as error:
                raise TimeoutError(str(error)) from None
            except StaleHandleError:
                slot = self._opened(file.create(1, for_gpus=False), spec)
            size = 4 * (_FIRST_WANT + self.pages.count)
            block(slot.set_table(Table(slot.channel.new_block_ref(size, self._deadline()), {})))
            with contextlib.suppress(ValueError):
                slot.endpoint.name_server = slot.endpoint.file.serve(_KIND, self._name, None)
                break
        return slot

    def _opened(self, memory: file.ChannelFile, spec: Spec) -> Slot:
        slot = Slot(memory, spec, Role.RECEIVES, "Subscriber")
        slot.endpoint.join(Role.SENDS, self._deadline())
        return slot


async def _copy_in(mirror: weakref.ref[Mirror], step: int) -> SparseCopy | None:
    """A mirror keeps its downloads, so they must not keep it."""
    return await found.find_copy(step) if (found := mirror()) else None
