"""`Download`: brings pages from other hosts, and passes them on as they land.

Rank 0 notes in which order hosts begin a download, and names earlier ones to each. A host takes
what it can from those, its *relays*, and only the rest from the ranks. So hosts that need the same
form a chain, and none ever waits for a later one.
"""

from __future__ import annotations

import asyncio
import collections
import contextlib
import functools
import hashlib
import weakref
import zlib
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from peerlane._arguments import KIB
from peerlane._errors import PeerLostError, TransferError
from peerlane._network.agent import Region
from peerlane._network.client import RemoteRef
from peerlane._network.server import ReferenceState, Service
from peerlane._network.versions.pages import PAGE, Mask
from peerlane._network.versions.sparse import NOTHING, SparseCopy
from peerlane._runtime.waiting import in_a_thread, suspend
from peerlane._sharing.hosts import Address
from peerlane._transfer.bundles import Bundle, Numbers, Starts
from peerlane._transfer.scheduler import copy_runs
from peerlane._transfer.transfer import Transfer, until_cancelled, until_copied

if TYPE_CHECKING:
    from peerlane._network.node import Node

_LEAST_RELAYED = 256 * KIB  # for less, finding a relay costs the trainer more than it saves
_BATCHES_AHEAD = 32
_MOST_ATTEMPTS_WITH_RELAYS = 8


class Subject(NamedTuple):
    """What is downloaded."""

    run: str
    step: int
    base: int
    """The number of the version from which the changes lead, or 0 for the snapshots."""


Introduce = Callable[[Subject, bytes, list[str]], Awaitable[list[Address]]]
"""Signs in with rank 0, as `following.introduce` has it, and returns earlier hosts."""

_downloads: weakref.WeakValueDictionary[Subject, Download] = weakref.WeakValueDictionary()


class Download:
    """It runs on the network's thread. Other hosts can use it for as long as it lives."""

    def __init__(
        self, node: Node, subject: Subject, find: Callable[[], Awaitable[SparseCopy | None]]
    ) -> None:
        """`find` returns the copy, if this host still has it."""
        self._node, self._subject, self.find = node, subject, find
        self.planned: Mask | None = None
        """While it runs, the pages that it is to bring."""
        self.frontier = 0
        """All of those before this one have landed."""
        self.progress = asyncio.Event()

    async def run(
        self,
        copy: SparseCopy,
        missing: Mask,
        origins: Bundle,
        introduce: Introduce,
        batch_bytes: int,
    ) -> None:
        """Brings pages, `batch_bytes` at a time. `origins` are the blocks in the ranks' memory."""
        if (unbacked := copy.unbacked(missing)).any():
            await in_a_thread(copy.back, unbacked)
        # A peer never forgets a region that it has written, and changes have a new one each time.
        is_direct = not self._subject.base
        register = functools.partial(copy.register, self._node.agent, missing, to_relay=False)
        self.planned, _downloads[self._subject] = missing, self
        digest = hashlib.sha256(np.packbits(missing | copy.present).data).digest()
        strikes = collections.Counter[str]()
        try:
            for attempt in range(_MOST_ATTEMPTS_WITH_RELAYS + 1):
                if not len(numbers := np.flatnonzero(missing & ~copy.present)):
                    break
                relays = []
                if len(numbers) * PAGE >= _LEAST_RELAYED and attempt < _MOST_ATTEMPTS_WITH_RELAYS:
                    relays = await self._find_relays(numbers, introduce, digest, strikes)
                target = copy.landing(register()) if is_direct else copy.bundle()
                try:
                    await self._bring(copy, numbers, origins, relays, target, batch_bytes // PAGE)
                except PeerLostError:
                    if not relays:
                        raise
                    strikes.update(relay.agent for relay in relays)
                finally:
                    for relay in relays:
                        relay.close()
            self.frontier = copy.pages.count
        finally:
            self.planned = None
            self._announce()

    async def _find_relays(
        self,
        numbers: Numbers,
        introduce: Introduce,
        digest: bytes,
        strikes: collections.Counter[str],
    ) -> list[_Relay]:
        """One failure is no reason to avoid a relay, which may just be going round another."""
        relays, earlier = list[_Relay](), None
        while len(numbers) and earlier != []:
            asked = [relay.agent for relay in relays]
            avoided = [*asked, *(agent for agent, count in strikes.items() if count > 1)]
            earlier = await introduce(self._subject, digest, avoided)
            for address in earlier:
                relay = _Relay(self._node.remote_ref(address))
                with contextlib.suppress(PeerLostError):
                    numbers = await relay.share_out(self._subject, numbers)
                if len(relay.numbers):
                    relays.append(relay)
                else:
                    strikes[relay.agent] = 2
                if not len(numbers):
                    break
            if len(strikes) + len(relays) > 2 * _MOST_ATTEMPTS_WITH_RELAYS:
                break
        return relays

    async def _bring(
        self,
        copy: SparseCopy,
        numbers: Numbers,
        origins: Bundle,
        relays: list[_Relay],
        target: Bundle,
        batch_pages: int,
    ) -> None:
        batches = np.split(numbers, range(batch_pages, len(numbers), batch_pages))
        under_way = asyncio.Queue[list[Transfer]]()
        room, begun = asyncio.Semaphore(_BATCHES_AHEAD), set[Transfer]()

        def begin(source: Bundle, pages: Numbers) -> Transfer:
            blocks, offsets, sizes = copy.pages.runs(pages)
            if (
                len(source.sizes) != len(target.sizes)
                or (source.sizes[blocks] < offsets + sizes).any()
            ):
                raise TransferError("another host's blocks are too small; run one release on all")
            ends = Starts(source, blocks, offsets), Starts(target, blocks, offsets)
            begun.add(transfer := copy_runs(self._node.context.scheduler, *ends, sizes))
            return transfer

        async def ask() -> None:
            for batch in batches:
                await room.acquire()
                shares = [(relay, relay.share_of(batch)) for relay in relays]
                rest = np.setdiff1d(
                    batch, np.concatenate([batch[:0], *(s for _, s in shares)]), True
                )
                transfers = [begin(origins, rest)] if len(rest) else []
                for relay, share in shares:
                    if len(share):
                        await relay.until_landed(int(share[-1]))
                        transfers.append(begin(relay.blocks, share))
                under_way.put_nowait(transfers)

        async def collect() -> None:
            for batch in batches:
                await suspend(until_copied(*(transfers := await under_way.get())))
                begun.difference_update(transfers)
                copy.mark_present(batch)
                self.frontier = int(batch[-1]) + 1
                self._announce()
                room.release()

        tasks = [asyncio.create_task(each()) for each in (ask, collect)]
        try:
            await asyncio.gather(*tasks)
        finally:
            await _end_all(tasks)
            await suspend(until_cancelled(list(begun)))
            while begun:  # a failure that nobody has asked for would be logged
                begun.pop().exception()

    def _announce(self) -> None:
        self.progress.set()
        self.progress = asyncio.Event()


async def _end_all(tasks: list[asyncio.Task[None]]) -> None:
    """Cancels the tasks and forgets them, since their errors would keep the caller's frame."""
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    tasks.clear()


class _Relay:
    """An earlier host, and the pages that are taken from it."""

    blocks: Bundle

    def __init__(self, remote_ref: RemoteRef) -> None:
        self._remote_ref, self.agent = remote_ref, remote_ref.peer.address.agent
        self.numbers: Numbers = np.zeros(0, np.int64)
        self._frontier = 0

    async def share_out(self, subject: Subject, numbers: Numbers) -> Numbers:
        """Takes those of the pages that it has or will have, and returns the others."""
        if offer := await self._ask(_offer, subject, seconds=0):
            bits, regions, self._frontier = offer
            offered = np.unpackbits(np.frombuffer(zlib.decompress(bits), np.uint8))[numbers] > 0
            view = self._remote_ref.view
            self.blocks = Bundle([view(each, "cpu:0") if each else NOTHING for each in regions])
            self.numbers, numbers = numbers[offered], numbers[~offered]
        return numbers

    def share_of(self, batch: Numbers) -> Numbers:
        return self.numbers[slice(*np.searchsorted(self.numbers, [batch[0], batch[-1] + 1]))]

    async def until_landed(self, page: int) -> None:
        seconds = self._remote_ref.peer.node.timeout / 4
        while self._frontier <= page:
            self._frontier = await self._ask(_wait, page, seconds, seconds=seconds)

    def close(self) -> None:
        self._remote_ref.close()

    async def _ask(self, service: Service, *arguments: object, seconds: float) -> Any:
        """Whatever goes wrong there is that host's trouble, and this one goes round it."""
        try:
            return await self._remote_ref.acall(service, *arguments, seconds=seconds)
        except Exception as error:
            raise PeerLostError(f"a host that passes this version on has failed: {error}") from None


async def _offer(
    state: ReferenceState, subject: Subject
) -> tuple[bytes, list[Region | None], int] | None:
    """Lends this host's copy. Returns the pages that it has or will have, and the frontier."""
    if not ((download := _downloads.get(subject)) and (copy := await download.find())):
        return None
    pages, frontier = copy.present, copy.pages.count
    if download.planned is not None:
        pages, frontier = pages | download.planned, download.frontier
    registered = copy.register(state.node.agent, pages, to_relay=True)
    state.thing = download, registered, copy
    regions = [each.region if each else None for each in registered]
    return zlib.compress(np.packbits(pages).data, 1), regions, frontier


async def _wait(state: ReferenceState, page: int, seconds: float) -> int:
    """Waits a while for a page to land, and returns the frontier."""
    download: Download = state.thing[0]
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while download.frontier <= page and download.planned is not None:
                await download.progress.wait()
    if download.frontier <= page and download.planned is None:
        raise PeerLostError("it has given up its own fetch")
    return download.frontier
