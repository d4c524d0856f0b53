"""`RemoteSlot`: this host's copy of the latest version of a publisher that is on another.

The host's subscribers share it. Whichever first wants a version fetches and publishes it, and then
all go on as if the publisher were here. So a pull that the network breaks has touched no array.
"""

import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Iterable
from typing import Any

import numpy as np

from peerlane._arrays.buffer import P2PBuffer, view_of
from peerlane._buffers.context import Context
from peerlane._channels import file, locks
from peerlane._channels.options import Destination, QueueMode
from peerlane._channels.watcher import SWEEP_SECONDS, Notification
from peerlane._errors import PeerLostError, ShutDown, StaleHandleError, TransferError
from peerlane._native import BlockRef, Lease, Refusal, Role
from peerlane._network.client import CLOSED_THERE, RemoteRef
from peerlane._network.connection import Connection
from peerlane._network.remote import version_services as owner
from peerlane._runtime.waiting import Steps, seconds_until
from peerlane._sharing import offers
from peerlane._sharing.rendezvous import Server
from peerlane._transfer.bundles import Bundle, Numbers, Starts
from peerlane._transfer.scheduler import copy_runs
from peerlane._transfer.transfer import until_copied
from peerlane._versions import deltas
from peerlane._versions.changes import Runs
from peerlane._versions.deltas import Changes
from peerlane._versions.manifest import Manifest
from peerlane._versions.slot import PublisherHandle, Version, VersionSlot

_KIND = "remote publisher"
_DELTAS_BELOW_GB_PER_S = 3.0  # finding them has about that pace
_HOST = Destination("cpu:0", True, QueueMode.DIRECT)


class RemoteSlot(VersionSlot):
    _manifest: Manifest
    _wants_deltas = False

    def __init__(self, handle: PublisherHandle) -> None:
        self._connection = Connection(
            handle.ticket, "a publisher", owner.attach, lambda: (handle.spec,)
        )
        self._key = handle.ticket.key
        memory, server = _find_or_make(self._key)
        super().__init__(memory, dataclasses.replace(handle.spec, destinations=(_HOST,)))
        self._endpoint.name_server = server
        self._endpoint.join(Role.SENDS)

    def manifest(self) -> Steps[Manifest]:
        yield from self._connection.remote_ref()
        manifest: Manifest = self._connection.greeting
        self._manifest = manifest
        _check_manifest(manifest)
        manifest.places = [_HOST.device] * len(manifest.places)
        return manifest

    def latest_number(self) -> Steps[int]:
        return self._wait(1, math.inf)

    def latest(self, least: int, deadline: float = math.inf) -> Steps[Version]:
        self._keep_findable()
        try:
            wanted = yield from self._wait(least, deadline)
            while not (found := (yield from self._obtain(wanted, deadline))):
                yield from self._wait(least, deadline)  # so as to notice a loss, too
        except (PeerLostError, ShutDown):
            if found := self._held(least):
                return found
            raise
        with contextlib.suppress(PeerLostError, ShutDown):
            remote_ref = yield from self._remote_ref(deadline)
            remote_ref.call(owner.note, found.header.version, self._wants_deltas)
        return found

    def ask_for_deltas(self) -> None:
        self._wants_deltas = True

    def close(self) -> None:
        self._connection.close()
        super().close()

    def _keep_findable(self) -> None:
        """The subscriber that has served its name may have gone."""
        if self._endpoint.name_server is None:
            with contextlib.suppress(ValueError):
                self._endpoint.name_server = self._endpoint.file.serve(_KIND, self._key, None)

    def _remote_ref(self, deadline: float) -> Steps[RemoteRef]:
        if self._connection.ending == CLOSED_THERE:
            raise ShutDown(f"the publisher's process {CLOSED_THERE}")
        try:
            return (yield from self._connection.remote_ref(deadline))
        except StaleHandleError:
            raise ShutDown("the publisher has closed") from None

    def _wait(self, least: int, deadline: float) -> Steps[int]:
        remote_ref = yield from self._remote_ref(deadline)
        request = owner.wait, least, seconds_until(deadline)
        try:
            return int((yield from self._connection.call(remote_ref, *request, deadline=deadline)))
        except PeerLostError as error:
            raise (
                ShutDown(str(error)) if remote_ref.peer.close_reason == CLOSED_THERE else error
            ) from None

    def _held(self, least: int) -> Version | None:
        self._endpoint.join(Role.RECEIVES)
        found = self._peek()
        return None if isinstance(found, Refusal) or found.header.version < least else found

    def _obtain(self, least: int, deadline: float) -> Steps[Version | None]:
        """Fetches a version, or returns None after waiting a while for a subscriber that does."""
        channel, leases = self.channel, list[Lease]()
        epoch = channel.arm(Role.RECEIVES)
        if found := self._held(least):
            return found
        try:
            if Lease.add_to(leases, self._endpoint.file.fd, locks.FETCHING, only=True):
                yield from self.settle()
                return self._held(least) or (yield from self._fetch())
        finally:
            leases.clear()
        if (left := deadline - time.monotonic()) <= 0:
            raise TimeoutError(f"another subscriber on this host is still fetching version {least}")
        yield Notification(channel, Role.RECEIVES, epoch, min(left, SWEEP_SECONDS))
        return None

    def _fetch(self) -> Steps[Version]:
        standing = yield from self._remote_ref(math.inf)
        remote_ref, context, last = (
            RemoteRef(standing.peer),
            standing.peer.node.context,
            self._held(1),
        )
        request = owner.lend, standing.number, last.header.version if last else 0
        shared: owner.SharedVersion = yield from self._connection.call(remote_ref, *request)
        far = Bundle([remote_ref.view(*block) for block in shared.blocks])
        if last and shared.changes:
            codes = P2PBuffer(remote_ref.view(*shared.codes)) if shared.codes else None
            blocks, changes = yield from self._patch(last, shared.changes, codes, far, context)
        else:
            blocks, changes = (yield from self._fetch_whole(far, context)), None
        header = shared.header._replace(base=shared.header.base if changes else 0, is_last=False)
        version = Version(header, last.manifest if last else self.write_blob(None), blocks, changes)
        yield from self.publish(version)
        return version

    def _fetch_whole(self, far: Bundle, context: Context) -> Steps[list[BlockRef]]:
        self._check_blocks(far)
        blocks = self._new_blocks()
        start = time.monotonic()
        yield from self._copy_all(far, self._snapshot(blocks), context)
        self.bytes_fetched += (nbytes := sum(self._manifest.block_sizes))
        self._wants_deltas |= nbytes < _DELTAS_BELOW_GB_PER_S * 1e9 * (time.monotonic() - start)
        return blocks

    def _patch(
        self,
        last: Version,
        changes: Changes,
        far_codes: P2PBuffer | None,
        far: Bundle,
        context: Context,
    ) -> Steps[tuple[list[BlockRef], BlockRef]]:
        """The last version changes in place if nobody reads it, once all has crossed the link."""
        manifest, (copied, coded, lengths) = self._manifest, changes
        _check_changes(manifest, changes, far_codes.nbytes if far_codes else 0)
        codes, runs = (
            context.buffers.create_empty("cpu", n) for n in (lengths.sum(), copied.nbytes)
        )
        fetched = Starts(
            Bundle([view_of(runs)]), np.zeros_like(copied.sizes), _starts(copied.sizes)
        )
        copy = functools.partial(copy_runs, context.scheduler)
        if far_codes:
            yield from until_copied(context.scheduler.schedule(far_codes, codes))
        if runs.nbytes:
            self._check_blocks(far)
            yield from until_copied(copy(manifest.starts(far, *copied[:2]), fetched, copied.sizes))
        self.bytes_fetched += codes.nbytes + runs.nbytes

        blocks = last.blocks
        self._endpoint.take()  # from here on, nobody can begin to read it
        self.channel.reclaim(now=True)
        if not all(map(BlockRef.is_sole, blocks)):
            blocks = self._new_blocks()
            yield from self._copy_all(self._snapshot(last.blocks), self._snapshot(blocks), context)
        snapshot = self._snapshot(blocks)
        yield from until_copied(copy(fetched, manifest.starts(snapshot, *copied[:2]), copied.sizes))
        targets = manifest.starts(snapshot, *coded[:2]).addresses()
        places = view_of(codes).address + _starts(lengths)
        yield from deltas.apply(manifest, coded, places, lengths, targets)
        return blocks, self.write_blob(changes, codes.numpy().data)

    def _copy_all(self, source: Bundle, target: Bundle, context: Context) -> Steps[None]:
        sizes = np.array(self._manifest.block_sizes, np.int64)
        yield from until_copied(
            copy_runs(context.scheduler, Starts.of_each(source), Starts.of_each(target), sizes)
        )

    def _new_blocks(self) -> list[BlockRef]:
        self.channel.reclaim(now=True)
        return list(map(self.allocate, self._manifest.devices(), self._manifest.block_sizes))

    def _snapshot(self, blocks: list[BlockRef]) -> Bundle:
        return self.snapshot(blocks, self._manifest.devices(), self._manifest.block_sizes)

    def _check_blocks(self, far: Bundle) -> None:
        sizes = self._manifest.block_sizes
        _insist("snapshot", [len(far.sizes) == len(sizes) and far.sizes >= sizes])


def _find_or_make(key: str) -> tuple[file.ChannelFile, Server | None]:
    """Opens this host's slot for a publisher, or makes it. Another process may be quicker."""
    for _ in range(3):
        with contextlib.suppress(StaleHandleError):
            (file_key, _), fds = offers.look_up(_KIND, key)
            return file.adopt(file_key, fds), None
        memory = file.create(1, for_gpus=False)
        with contextlib.suppress(ValueError):
            return memory, memory.serve(_KIND, key, None)
    return memory, None


def _starts(sizes: Numbers) -> Numbers:
    return np.cumsum(sizes) - sizes


def _check_manifest(manifest: Manifest) -> None:
    sizes = [dtype.itemsize * math.prod(shape) for dtype, shape in manifest.types]
    itemsizes = [dtype.itemsize for dtype, _ in manifest.types]
    stated = manifest.sizes.tolist(), manifest.itemsizes.tolist(), len(manifest.places)
    _insist("manifest", [stated == (sizes, itemsizes, len(manifest.block_sizes))])
    _insist("manifest", [np.array_equal(manifest.sizes[manifest.aliases], sizes)])
    _check_within(Runs(manifest.blocks, manifest.offsets, manifest.sizes), manifest.block_sizes)


def _check_changes(manifest: Manifest, changes: Changes, code_bytes: int) -> None:
    _check_within(changes.copied, manifest.sizes)
    _check_within(changes.coded, manifest.sizes)
    lengths = changes.lengths
    are_sound = len(lengths) == len(changes.coded.sizes) and sum(lengths.tolist()) == code_bytes
    _insist("delta", [are_sound, lengths > 0])


def _check_within(runs: Runs, sizes: Any) -> None:
    which, offsets, lengths = runs
    _insist(
        "position", [len(which) == len(offsets) == len(lengths), which >= 0, which < len(sizes)]
    )
    room = np.asarray(sizes, np.int64)[which]
    _insist("position", [offsets >= 0, lengths >= 0, offsets <= room, lengths <= room - offsets])


def _insist(subject: str, conditions: Iterable[Any]) -> None:
    if not all(map(np.all, conditions)):
        raise TransferError(
            f"a {subject} from the publisher's host is out of bounds, so nothing was written; "
            "check that both hosts run the same release"
        )
