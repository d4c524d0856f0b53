"""`OpenRange`: what `read` and `write` return."""

from peerlane._buffers.factory import P2PBufferFactory
from peerlane._coherence import access
from peerlane._coherence.addresses import as_bytes
from peerlane._coherence.copies import Piece
from peerlane._coherence.directory import lock
from peerlane._coherence.group import Domain
from peerlane._coherence.journal import Change
from peerlane._memory.buffer import P2PBuffer, view_of
from peerlane._memory.tracking import Elements
from peerlane._memory.waiting import Wait, until_done
from peerlane._transfer.parts import Ranges
from peerlane._transfer.strategy import Priority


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
        self._pieces: list[Piece] | None = None
        self._is_noted = False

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

    def __exit__(self, *exception: object) -> None:
        self._domain.run(self._until_recorded())

    async def __aenter__(self) -> P2PBuffer:
        try:
            await self._domain.arun(self._until_open(), self._timeout)
        except BaseException:
            self._shut()
            raise
        return self._part

    async def __aexit__(self, *exception: object) -> None:
        await self._domain.arun(self._until_recorded())

    def _until_open(self) -> Wait:
        self._is_noted = False
        yield from access.until_current(self._find, self._start)
        view, offset, size = self._region
        self._is_gathered = not view.contiguous and len(view.shape) > 1
        if self._is_gathered:  # no view of such an array is flat
            self._part = self._buffers.create_empty(view.device, size, view.dtype)
            yield from self._until_exchanged(outward=False)
        else:
            self._part = self._buffer.reshape(-1)[offset : offset + size]
        yield from access.until_landed(self._find, view_of(self._part), readers=self._writes)

    def _start(self, pieces: list[Piece]) -> list[Change]:
        self._shut()
        changes = access.hasten(
            access.fetch(pieces, counted=not self._writes and not self._is_noted)
        )
        if self._writes:
            self._pieces = pieces
            for copy, spans in pieces:
                copy.open_writes.append(spans)
        for copy, spans in () if self._is_noted else pieces:
            copy.group.note(copy.device, spans, reads=not self._writes, writes=self._writes)
            copy.group.prefetch_ahead(copy)
        self._is_noted = True
        return changes

    def _until_recorded(self) -> Wait:
        """Also after an exception, since the block may have written before it raised."""
        if not self._writes:
            return
        try:
            if self._is_gathered:
                yield from self._until_exchanged(outward=True)
        finally:
            with lock:
                pieces = [(copy, spans) for copy, spans in self._shut() if not copy.departed]
                for copy, spans in pieces:
                    copy.group.settle()
                    copy.group.overwrite(copy, spans)
        yield from access.until_pushed(pieces)

    def _shut(self) -> list[Piece]:
        with lock:
            pieces, self._pieces = self._pieces or [], None
            for copy, spans in pieces:
                copy.open_writes.remove(spans)
        return pieces

    def _until_exchanged(self, *, outward: bool) -> Wait:
        view, offset, size = self._region
        array, part = as_bytes(view), as_bytes(view_of(self._part))
        start, nbytes = offset * view.dtype.itemsize, size * view.dtype.itemsize
        if outward:
            ranges = Ranges(part, array, [(0, start, nbytes)])
        else:
            ranges = Ranges(array, part, [(start, 0, nbytes)])
        transfer = self._domain.scheduler._copy_ranges([ranges], Priority.NORMAL, [])
        yield from until_done([transfer._job])
        transfer.result()
