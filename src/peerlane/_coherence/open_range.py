"""`OpenRange`: what `read` and `write` return."""

import functools

from peerlane._arrays.buffer import P2PBuffer, view_of
from peerlane._arrays.tracking import Elements
from peerlane._buffers.factory import P2PBufferFactory
from peerlane._coherence import access, directory
from peerlane._coherence.addresses import as_bytes
from peerlane._coherence.copies import Copy, CopyRange, fences_of
from peerlane._coherence.directory import lock
from peerlane._coherence.group import Domain
from peerlane._coherence.journal import Change
from peerlane._errors import ClosedError
from peerlane._native import View
from peerlane._runtime.interrupts import InsistentExit
from peerlane._runtime.jobs import until_done
from peerlane._runtime.waiting import Steps
from peerlane._transfer.parts import Ranges
from peerlane._transfer.scheduler import copy_ranges
from peerlane._transfer.strategy import Priority
from peerlane._transfer.transfer import job_of


class OpenRange:
    """A context manager, for `with` or `async with`. It gives the range, flat and up to date."""

    def __init__(
        self,
        domain: Domain,
        buffers: P2PBufferFactory,
        buffer: P2PBuffer,
        region: Elements,
        find: access.Finder,
        *,
        writes: bool,
        timeout: float | None,
    ) -> None:
        self._domain, self._buffers, self._buffer = domain, buffers, buffer
        self._region, self._find, self._writes, self._timeout = region, find, writes, timeout
        self._copy_ranges: list[CopyRange] | None = None
        self._copies: list[Copy] = []
        self._is_noted = False
        self._gathered: View | None = None

    def __repr__(self) -> str:
        _, offset, size = self._region
        verb = "write" if self._writes else "read"
        return f"<{verb} of elements {offset} to {offset + size} of {self._buffer!r}>"

    def __enter__(self) -> P2PBuffer:
        try:
            self._domain.run(self._until_open(), self._timeout)
        except BaseException:
            self._shut()
            raise
        return self._part

    @InsistentExit
    def __exit__(self, *exception: object) -> None:
        self._domain.run(self._until_recorded())
        self.exit_watch = None

    async def __aenter__(self) -> P2PBuffer:
        try:
            await self._domain.arun(self._until_open(), self._timeout)
        except BaseException:
            self._shut()
            raise
        return self._part

    async def __aexit__(self, *exception: object) -> None:
        await self._domain.arun(self._until_recorded())

    @property
    def is_open(self) -> bool:
        """Whether a write has begun and is yet to be recorded."""
        return self._copy_ranges is not None

    def _until_open(self) -> Steps[None]:
        self._is_noted = False
        yield from access.until_current(self._find, self._start)
        view, offset, size = self._region
        if not view.contiguous and len(view.shape) > 1:  # no view of such an array is flat
            self._part = self._buffers.create_empty(view.device, size, view.dtype)
            self._gathered = view_of(self._part)
            yield from self._until_exchanged(self._gathered, outward=False)
        else:
            self._part = self._buffer.reshape(-1)[offset : offset + size]
        yield from access.until_landed(self._find, view_of(self._part), readers=self._writes)

    def _start(self, copy_ranges: list[CopyRange]) -> list[Change]:
        self._shut()
        self._copies = [copy for copy, _ in copy_ranges]
        changes = access.hasten(
            access.fetch(copy_ranges, counted=not self._writes and not self._is_noted)
        )
        if self._writes:
            self._copy_ranges = copy_ranges
            for copy, spans in copy_ranges:
                copy.open_writes.append(spans)
        for copy, spans in () if self._is_noted else copy_ranges:
            copy.group.note(copy.device, spans, reads=not self._writes, writes=self._writes)
            copy.group.prefetch_ahead(copy)
        self._is_noted = True
        return changes

    def _until_recorded(self) -> Steps[None]:
        """Records the access, also after an exception: the block may have written before it."""
        if not self._writes:
            self._note_streams()
            return
        try:
            self._note_streams()
            if self._gathered is not None:
                yield from self._until_exchanged(self._gathered, outward=True)
        finally:
            with lock:
                copy_ranges = [each for each in self._copy_ranges or () if each[0].group.is_tracked]
                for copy, spans in copy_ranges:
                    copy.group.settle()
                    copy.group.overwrite(copy, spans)
                is_lost = (
                    any(copy.source for copy, _ in self._copy_ranges or ()) and self._is_too_late()
                )
                self._shut()
                left = [copy for copy, _ in copy_ranges if copy.departed]  # closed inside the block
                started = [transfer for copy in left for transfer in directory.hand_over(copy)]
        if is_lost:
            raise ClosedError(
                "the P2PMemoryCoherenceManager is closed, so this write stays in the replica; "
                "leave the block before closing it"
            )
        yield from directory.until_ended(started)
        yield from access.until_pushed(copy_ranges)

    def _note_streams(self) -> None:
        """A fetch must neither read what a stream has yet to write, nor overwrite what it reads."""
        if self._buffer.device.kind == "cuda":
            with lock:
                for copy in self._copies:
                    if copy.group.is_tracked:
                        copy.note_streams()

    def _is_too_late(self) -> bool:
        manager = self._domain.manager()
        return manager is not None and manager.closed

    def _shut(self) -> None:
        with lock:
            copy_ranges, self._copy_ranges = self._copy_ranges or [], None
            for copy, spans in copy_ranges:
                copy.open_writes.remove(spans)
                if copy.departed:
                    lock.defer(functools.partial(directory.tidy, copy.group))

    def _until_exchanged(self, gathered: View, *, outward: bool) -> Steps[None]:
        view, offset, size = self._region
        array, part = as_bytes(view), as_bytes(gathered)
        start, nbytes = offset * view.dtype.itemsize, size * view.dtype.itemsize
        if outward:
            ranges = Ranges(part, array, [(0, start, nbytes)])
        else:
            ranges = Ranges(array, part, [(start, 0, nbytes)])
        with lock:
            fences = fences_of(self._copies)
        transfer = copy_ranges(self._domain.scheduler, [ranges], Priority.NORMAL, [], fences)
        yield from until_done([job_of(transfer)])
        transfer.result()
