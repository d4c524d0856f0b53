"""`Copy`: one tracked array."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeAlias

from peerlane._arrays.buffer import (
    P2PBuffer,
    SharedState,
    last_view_of,
    shared_state_of,
    view_of,
    wrap,
)
from peerlane._arrays.foreign import users_of
from peerlane._arrays.tensors import watch_storage
from peerlane._coherence.addresses import Footprint
from peerlane._coherence.options import SyncMode
from peerlane._coherence.ranges import Spans
from peerlane._coherence.storage_refs import StorageRef
from peerlane._coherence.stream_work import StreamWork
from peerlane._devices import streams
from peerlane._native import Fence, View
from peerlane._topology.detector import P2PConnectionCapability

if TYPE_CHECKING:
    from peerlane._coherence.group import Group


class Copy:
    """One tracked array. It holds the memory but not the user's buffer, and so outlasts a drop.

    Another library's array is its memory, so that is held for as long as it has a fellow copy.
    """

    group: Group
    source: Copy | None = None
    capability: P2PConnectionCapability | None = None
    """Of the link to its source, as the user has described it."""
    sync = SyncMode.LAZY
    is_original = False
    declared = False
    """Tracked by itself at the user's request, and not just as somebody's source or replica."""
    departed = False
    """Untracked. It stays in its group for as long as others need bytes that it alone has."""
    placed = False
    """Made by `optimize_placement`, and so kept though the user has no handle of it."""
    written_unannounced = False
    """Its user calls `record_access`, and so may have written bytes that are yet to be recorded."""

    def __init__(self, buffer: Any, start: int) -> None:
        view = view_of(buffer)
        self.footprint, self.device = Footprint(view), view.device
        self.span = start, start + view.nbytes
        """Its bytes, as positions in the group's original."""
        self.open_writes: list[Spans] = []
        self.stream_work = StreamWork()
        self.watchers: list[weakref.finalize[Any, Any]] = []
        self.storage_ref = None if isinstance(buffer, P2PBuffer) else StorageRef(buffer, view)
        self._handle: weakref.ref[Any] | None = None
        with contextlib.suppress(TypeError):  # a bytearray has no weak references
            self._handle = weakref.ref(buffer)
        self._shared_state = None if self.storage_ref else weakref.ref(shared_state_of(buffer))
        wrapped = wrap(buffer)
        self.version_counter = shared_state_of(wrapped).version_counter
        self._memory: P2PBuffer | None = _private(wrapped)

    @property
    def view(self) -> View:
        return view_of(self._memory)

    @property
    def handle(self) -> Any:
        """The object that the user knows it by, if that still exists."""
        return self._handle() if self._handle else None

    @property
    def shared_state(self) -> SharedState | None:
        """The state of the user's buffers, or None if they have no buffer, view or export of it."""
        return self._shared_state() if self._shared_state else None

    @property
    def is_wanted(self) -> bool:
        return not self.departed and (not self.placed or self.shared_state is not None)

    @property
    def is_exposed(self) -> bool:
        """Whether other code can reach the memory without waiting for transfers."""
        shared_state = self.shared_state
        return self.storage_ref is not None or (
            shared_state is not None and shared_state.exports > 0
        )

    @property
    def is_writable(self) -> bool:
        return self.footprint.view.writable

    def covers(self, start: int, end: int) -> bool:
        return self.span[0] <= start and end <= self.span[1]

    def ancestors(self) -> Iterator[Copy]:
        copy = self.source
        while copy is not None:
            yield copy
            copy = copy.source

    def buffer(self) -> P2PBuffer:
        """Returns a buffer for the user: the one that they have, or else a new one."""
        if self.storage_ref:
            return _foreign(self.view)
        handle = self.handle
        if handle is None or handle.closed:
            handle = P2PBuffer(self.view, self.shared_state)
            self._handle, self._shared_state = (
                weakref.ref(handle),
                weakref.ref(shared_state_of(handle)),
            )
        return handle  # type: ignore[no-any-return]

    def note_streams(self) -> None:
        """Has later transfers wait for what an access that is ending has put on streams."""
        if self.device.kind != "cuda":
            return
        if self._memory is None:
            self.stream_work.note(self.device.backend.current_streams())
        else:
            self.stream_work.note(
                users_of([(self.device, last_view_of(self._memory).owner)]).streams
            )

    def expect_streams(self) -> None:
        """Remembers the streams of a read that is announced, and whose end nobody will tell."""
        if self.device.kind == "cuda":
            self.stream_work.expect(streams.current_of_pytorch(self.device))

    def loosen(self) -> None:
        """Lets another library's array go when its user does."""
        if self.storage_ref and self.storage_ref.loosen():
            self._memory = None

    def tighten(self) -> bool:
        """Holds the memory strongly again. Returns False if its user has let it go meanwhile."""
        if (
            self._memory is None
            and self.storage_ref
            and (owner := self.storage_ref.tighten()) is not None
        ):
            self._memory = _foreign(self.footprint.view.owned_by(owner))
        return self._memory is not None

    def release(self) -> None:
        self.storage_ref = self._memory = None
        self.stream_work = StreamWork()


CopyRange: TypeAlias = tuple[Copy, Spans]


def fences_of(copies: Iterable[Copy]) -> list[Fence]:
    """What a transfer of these copies has to wait for, besides the streams that are current."""
    return [fence for copy in set(copies) for fence in copy.stream_work.pending()]


def _private(buffer: P2PBuffer) -> P2PBuffer:
    """Returns a buffer that is apart from the user's, but also notices a resized tensor."""
    shared_state = SharedState()
    shared_state.still_there = shared_state_of(buffer).still_there
    return P2PBuffer(view_of(buffer), shared_state)


def _foreign(view: View) -> P2PBuffer:
    """What `wrap` would give, if the array that the user passed were still there."""
    shared_state = SharedState()
    shared_state.exports, shared_state.still_there = 1, watch_storage(view)
    return P2PBuffer(view, shared_state)
