"""How a buffer becomes a copy, and how a group ends."""

from typing import Any

from peerlane._arguments import member
from peerlane._arrays.buffer import view_of
from peerlane._arrays.tracking import whole
from peerlane._coherence import directory
from peerlane._coherence.access import observer, until_agreed
from peerlane._coherence.copies import Copy, CopyRange
from peerlane._coherence.directory import lock
from peerlane._coherence.group import Domain, Group
from peerlane._coherence.options import SyncMode
from peerlane._native import View
from peerlane._runtime.waiting import Steps
from peerlane._topology.detector import P2PConnectionCapability
from peerlane._transfer import checks
from peerlane._transfer.transfer import Transfer


def until_tracked(
    domain: Domain,
    buffer: Any,
    source: Any,
    offset: int,
    count: int | None,
    capability: object,
    sync: object,
) -> Steps[None]:
    view, mode = view_of(buffer), member(SyncMode, "sync", sync)
    if capability is not None and not isinstance(capability, P2PConnectionCapability):
        raise TypeError(f"capability must be a P2PConnectionCapability, not {capability!r}")
    if source is not None:
        offset = _checked_offset(view, view_of(source), offset, count, mode)
    elif (offset, count, capability, mode) != (0, None, None, SyncMode.LAZY):
        raise ValueError("offset, count, capability and sync describe a replica; pass its source")
    if not view.size:
        return
    with lock:
        _make_way(domain, view, joins=source is not None)
        if source is None:
            copy = _adopt(domain, buffer)[0]
            copy.declared = True
            copy.note_streams()
            return
        _make_way(domain, view_of(source), joins=False)
        known = _check_can_join(domain, view, view_of(source))
        origin, start = _adopt(domain, source)
        start += offset * view.dtype.itemsize
        if known is None:
            join(copy := Copy(buffer, start), origin)
        else:
            _graft(copy := known, origin, start)
        origin.note_streams()
        copy.note_streams()
        copy.sync, copy.capability = mode, capability
        eager = [each for each in copy.group.copies if each.sync is SyncMode.EAGER]
        started = directory.push(copy.group.plan_for(eager, [copy.span]))
    yield from directory.until_ended(started)


def until_written_back(group: Group) -> Steps[None]:
    """Brings the copies that are nobody's replica up to date, conflicts last."""

    def find() -> list[CopyRange]:
        group.settle()
        return [(copy, [copy.span]) for copy in group.copies if copy.source is None]

    def write_back(copy_ranges: list[CopyRange]) -> None:
        if moves := [move for copy, spans in copy_ranges for move in group.plan_for([copy], spans)]:
            started.append(group.domain.send(moves))

    started: list[Transfer] = []
    with lock:
        write_back(find())
    yield from directory.until_ended(started)
    yield from until_agreed(find, write_back, None)
    yield from directory.until_ended(started)


def _checked_offset(
    view: View, source: View, offset: int, count: int | None, mode: SyncMode
) -> int:
    checks.check_pair(source, view)
    count = view.size if count is None else count
    offset, count = checks.checked_range("source", source.size, offset, count)
    if count != view.size:
        raise ValueError(
            f"the buffer has {view.size} elements and the range of its source has {count}; "
            "pass a count, or a view of the buffer, that fits"
        )
    if view.near(source) and checks.share_bytes(view, source):
        raise ValueError("the buffer shares memory with its source, so this would make a cycle")
    if mode is SyncMode.WRITE_THROUGH and not source.writable:
        raise ValueError("the source is read-only, so nothing can be written through to it")
    return offset


# The rest runs under the directory's lock.


def holder(domain: Domain, view: View) -> tuple[Copy, int] | None:
    """The copy of which `view` is a range, and where that starts in the group."""
    for copy, _ in directory.locate(whole(view)):
        if copy.group.domain is not domain:
            raise ValueError(
                f"the buffer on {view.device} is tracked by another P2PMemoryCoherenceManager; "
                "use that one, or untrack it there"
            )
        offset = copy.footprint.offset_of(view)
        if offset is None:
            raise ValueError(
                f"the buffer on {view.device} overlaps a tracked one without being a range of it; "
                "track the whole array, and name its ranges with offset= and count="
            )
        return copy, copy.span[0] + offset
    return None


def _make_way(domain: Domain, view: View, *, joins: bool) -> None:
    """What is left over from earlier tracking is no reason to refuse a buffer."""
    for copy, _ in directory.locate(whole(view)):
        group = copy.group
        if group.domain.manager() is None:
            del group.domain.groups[group]
            group.domain, domain.groups[group] = domain, None
        is_left_over = group.copies == [copy] and not copy.declared and not copy.placed
        serves = group.domain is domain and copy.footprint.offset_of(view) is not None
        if is_left_over and group.state.is_coherent(copy) and (joins or not serves):
            directory.leave(copy)


def _adopt(domain: Domain, source: Any) -> tuple[Copy, int]:
    """Like `holder`. A source that is not yet tracked starts a group."""
    if found := holder(domain, view_of(source)):
        return found
    original = Copy(source, 0)
    Group(domain, original)
    directory.enter(original, observer)
    original.loosen()
    return original, 0


def _check_can_join(domain: Domain, view: View, source: View) -> Copy | None:
    """Returns the buffer's copy if it has replicas already, which it then brings along."""
    found, origin = holder(domain, view), holder(domain, source)
    if found is None:
        return None
    copy = found[0]
    if origin is not None and copy in (origin[0], *origin[0].ancestors()):
        raise ValueError("the source is a replica of the buffer, so this would make a cycle")
    if not copy.is_original or view.nbytes != copy.footprint.view.nbytes:
        raise ValueError(
            f"the buffer on {view.device} is a replica already, or a part of a tracked array; "
            "untrack that first"
        )
    return copy


def join(copy: Copy, source: Copy) -> None:
    source.tighten()
    copy.source = source
    source.group.add(copy)
    directory.enter(copy, observer)


def _graft(original: Copy, source: Copy, start: int) -> None:
    """Makes a whole group replicas of `source`, all of them yet to be filled."""
    source.tighten()
    original.tighten()
    old = original.group
    del old.domain.groups[old]
    original.is_original, original.source = False, source
    for copy in old.copies:
        copy.span = copy.span[0] + start, copy.span[1] + start
        source.group.add(copy)
    for copy in old.leaving:
        copy.release()
