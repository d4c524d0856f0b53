"""Every tracked copy of the process, by address, and the one lock that guards them all.

A transfer may touch the copies of several managers, so they share both. Nobody waits for a transfer
while holding the lock.
"""

import bisect
import functools
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from typing import TypeAlias

from peerlane import _native
from peerlane._arrays import tracking
from peerlane._arrays.buffer import P2PBuffer, SharedState, last_view_of, leave_shared_state
from peerlane._arrays.tracking import Observer, Region
from peerlane._coherence.copies import Copy, CopyRange
from peerlane._coherence.group import Group, Move
from peerlane._coherence.ranges import RangeMap, Span
from peerlane._errors import PeerlaneError
from peerlane._native import View
from peerlane._runtime import interrupts, process
from peerlane._runtime.jobs import until_done
from peerlane._runtime.waiting import Steps, block
from peerlane._transfer.transfer import Transfer, job_of

_DeferredAction: TypeAlias = Callable[[], list[Transfer]]


class Lock:
    """The directory's lock. What a dropped buffer asks for while it is held is deferred."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock, self._depth = threading.RLock(), 0
        self._deferred_actions: deque[_DeferredAction] = deque()

    def __enter__(self) -> None:
        interrupts.hold()
        try:
            self.acquire()
        except BaseException:
            interrupts.release()
            raise

    def __exit__(self, *exception: object) -> None:
        try:
            self.release()
        finally:
            interrupts.release()

    def acquire(self) -> None:
        self._lock.acquire()
        self._depth += 1
        if self._deferred_actions:
            try:
                self._do_deferred_actions()
            except BaseException:
                self._leave()
                raise

    def release(self) -> None:
        self._leave()
        if self._deferred_actions:
            self._attend()

    def do(self, deferred_action: _DeferredAction, *, patience: float = 0) -> None:
        """Runs `deferred_action` under the lock and waits for its transfers.

        If the lock stays taken for `patience` seconds, the deferred action is left to its holder.
        """
        started = []
        with interrupts.Held():
            if self._lock.acquire(timeout=patience):  # first, or another thread might take it
                try:
                    self.defer(deferred_action)
                    started = self._attend()
                finally:
                    self._lock.release()
            else:
                self.defer(deferred_action)
            started += self._attend()
        block(until_ended(started))

    def defer(self, deferred_action: _DeferredAction) -> None:
        self._deferred_actions.append(deferred_action)

    def _attend(self) -> list[Transfer]:
        started: list[Transfer] = []
        while self._deferred_actions and self._lock.acquire(blocking=False):
            self._depth += 1
            try:
                if self._depth > 1:
                    break
                started += self._do_deferred_actions()
            finally:
                self._leave()
        return started

    def _do_deferred_actions(self) -> list[Transfer]:
        started = []
        while self._depth == 1 and self._deferred_actions:
            started += self._deferred_actions.popleft()()
        return started

    def _leave(self) -> None:
        self._depth -= 1
        self._lock.release()


lock = Lock()
_by_address: RangeMap[frozenset[Copy]] = RangeMap()
_NONE: frozenset[Copy] = frozenset()


class _Hulls:
    """The copies' starts and ends, each sorted. They are read without the lock."""

    def __init__(self) -> None:
        self._starts: list[int] = []
        self._ends: list[int] = []
        self._steps = 0  # odd during a change

    def may_touch(self, view: View) -> bool:
        """Quick, since every transfer of the process asks."""
        steps, (low, high) = self._steps, view.hull
        touches = bisect.bisect_left(self._starts, high) > bisect.bisect(self._ends, low)
        return touches or steps % 2 == 1 or steps != self._steps

    def add(self, hull: Span) -> None:
        self._steps += 1
        bisect.insort(self._starts, hull[0])
        bisect.insort(self._ends, hull[1])
        self._steps += 1

    def remove(self, hull: Span) -> None:
        self._steps += 1
        del self._starts[bisect.bisect_left(self._starts, hull[0])]
        del self._ends[bisect.bisect_left(self._ends, hull[1])]
        self._steps += 1


_hulls = _Hulls()
is_near = _hulls.may_touch


def near(view: View) -> frozenset[Copy]:
    entries = _by_address.touching(*view.hull)
    return entries[0][2] if len(entries) == 1 else _NONE.union(*(entry[2] for entry in entries))


def locate(region: Region) -> list[CopyRange]:
    """The tracked bytes of a region. Their groups are settled."""
    copy_ranges = []
    for copy in near(region.view) if region.view.size else ():
        if copy.storage_ref and copy.storage_ref.has_moved:
            lock.defer(functools.partial(leave, copy))
        elif spans := copy.footprint.find(region, copy.span[0]):
            copy.group.settle()
            copy_ranges.append((copy, spans))
            if copy.group.leaving:  # the caller may be about to fetch what they are kept for
                lock.defer(functools.partial(tidy, copy.group))
    return copy_ranges


def enter(copy: Copy, observer: Observer) -> None:
    """Lists a copy until its user closes or drops it."""
    _by_address.update(*copy.footprint.hull, lambda copies: copies | {copy}, _NONE)
    _hulls.add(copy.footprint.hull)
    tracking.observer = observer
    if copy.placed:
        return
    if (owner := copy.storage_ref.referent if copy.storage_ref else copy.shared_state) is not None:
        _when_dropped(owner, copy, functools.partial(leave, copy))


def lend(copy: Copy) -> P2PBuffer:
    """A handle for the user. It keeps a placed copy, and with that its group, from going."""
    is_new = copy.placed and copy.shared_state is None
    buffer = copy.buffer()
    if is_new:
        _when_dropped(copy.shared_state, copy, lambda: tidy(copy.group))
    return buffer


def leave(copy: Copy) -> list[Transfer]:
    """Untracks a copy. Returns the transfers that its caller has to wait for."""
    if copy.departed:
        return []
    copy.group.settle()
    _strike(copy)
    copy.group.depart(copy)
    return hand_over(copy)


def hand_over(copy: Copy) -> list[Transfer]:
    """Saves the bytes that an untracked copy alone has."""
    group, started = copy.group, []
    if any(each.is_wanted for each in group.copies):
        try:
            started = push(group.plan_rescue(copy))
        except (PeerlaneError, ValueError) as error:
            group.domain.log.warning("an untracked copy is kept for its bytes: %s", str(error))
    return started + tidy(group)


def collect() -> None:
    """Frees the closed copies whose bytes have been handed over, ahead of the notifier thread."""

    def tidy_all() -> list[Transfer]:
        return [transfer for group in _groups() for transfer in tidy(group)]

    # A pool calls this, perhaps under a lock that the holder of ours is waiting for.
    lock.do(tidy_all, patience=1)


def dissolve(group: Group) -> None:
    for copy in group.state.stale:
        _strike(copy)
        copy.release()
    group.domain.groups.pop(group, None)


def push(moves: list[Move]) -> list[Transfer]:
    """Starts moves that nobody has asked for. Returns their transfer if it must be waited for."""
    if not moves:
        return []
    transfer = moves[0].target.group.domain.send(moves)
    return [transfer] if any(move.target.is_exposed for move in moves) else []


def until_ended(transfers: Iterable[Transfer]) -> Steps[None]:
    """Waits for transfers, but not for those behind a future, which this thread may resolve."""
    if serials := {job_of(each).serial for each in transfers if not job_of(each).done}:
        yield from until_done(job for job in _native.pending(gated=False) if job.serial in serials)


def tidy(group: Group) -> list[Transfer]:
    """Lets go of what a group no longer needs."""
    if not group.is_tracked:
        return []
    group.settle()
    if not any(copy.is_wanted for copy in group.copies):
        dissolve(group)
    elif len(group.state.stale) == 1:
        group.home.loosen()
    elif group.leaving and group.journal.running:
        oldest = next(iter(group.journal.running)).transfer
        if oldest is not None and oldest is not group.awaited:
            group.awaited = oldest
            oldest.add_done_callback(lambda _: lock.do(functools.partial(tidy, group)))
    return []


def _groups() -> set[Group]:
    return {copy.group for _, _, copies in _by_address for copy in copies}


def _strike(copy: Copy) -> None:
    if copy.departed:
        return
    copy.departed = True
    _hulls.remove(copy.footprint.hull)
    for watcher in copy.watchers:
        watcher.detach()
    _by_address.update(*copy.footprint.hull, lambda copies: copies - {copy}, _NONE)
    if not _by_address:
        tracking.observer = None


def _when_dropped(owner: object, copy: Copy, deferred_action: _DeferredAction) -> None:
    if isinstance(owner, SharedState):
        owner.on_close = _closing
    watcher = weakref.finalize(owner, lock.do, deferred_action)
    watcher.atexit = False
    copy.watchers = [*(each for each in copy.watchers if each.alive), watcher]


def _closing(buffer: P2PBuffer) -> None:
    """Closing a copy's own handle untracks it. Closing any other view is like dropping that."""

    def leave_closed() -> list[Transfer]:
        closed = [
            copy for copy in near(last_view_of(buffer)) if copy.handle is buffer and not copy.placed
        ]
        started = [transfer for copy in closed for transfer in leave(copy)]
        leave_shared_state(buffer)
        return started

    lock.do(leave_closed, patience=threading.TIMEOUT_MAX)


def _forget_parents_copies() -> None:
    """Pooled memory is shared with the parent, which goes on keeping the books for it."""
    lock.reset()
    with lock:
        for group in _groups():
            dissolve(group)


process.on(process.BeforeFork.REPLICAS, lock.acquire)
process.on(process.InParent.REPLICAS, lock.release)
process.on(process.InChild.USERS, _forget_parents_copies)
