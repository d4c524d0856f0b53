"""Puts copies where the history says that they pay. It runs under the directory's lock."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from peerlane._arguments import size_text
from peerlane._arrays.buffer import P2PBuffer
from peerlane._buffers.factory import P2PBufferFactory
from peerlane._coherence import directory, membership
from peerlane._coherence.copies import Copy
from peerlane._coherence.group import Domain, Group
from peerlane._coherence.history import Usage
from peerlane._coherence.ranges import Span
from peerlane._devices.device import Device
from peerlane._errors import OutOfMemoryError
from peerlane._transfer.strategy import Priority

Action: TypeAlias = Literal["replicate", "migrate", "partition", "evict"]
Rate: TypeAlias = Callable[[Device, Device], float]


@dataclass(frozen=True)
class Placement:
    """Describes one change that `P2PMemoryCoherenceManager.optimize_placement` has made."""

    action: Action
    """Says what was done.

    - `"replicate"`: the device got a copy, because it had moved more bytes than a copy costs to
      fill and to keep up to date.
    - `"partition"`: the device got a copy of a range that no other device uses.
    - `"migrate"`: the device makes most of the writes, so its copy became the home copy, which is
      never evicted.
    - `"evict"`: an unused copy that an earlier call had made was freed.
    """
    buffer: P2PBuffer
    """Your own copy of the array concerned, which you can pass to `replica`."""
    device: Device
    """The device whose copy was made, promoted or evicted."""
    reason: str
    """An explanation of the decision, for people to read."""


class _Proposal(NamedTuple):
    action: Action
    group: Group
    device: Device
    span: Span
    gain: float
    """The seconds that it would have saved, for each byte of memory that it takes."""
    reason: str


class Placer:
    """Decides where copies belong, from the usage and the present copies. It is used once."""

    def __init__(
        self, domain: Domain, buffers: P2PBufferFactory, devices: list[Device] | None, rate: Rate
    ) -> None:
        self._domain, self._buffers, self._devices, self._rate = domain, buffers, devices, rate

    def optimize(self) -> list[Placement]:
        groups = list(self._domain.groups)
        for group in groups:
            group.settle()
        done = [placement for group in groups for placement in self._evict(group)]
        proposals = [proposal for group in groups for proposal in self._propose(group)]
        for proposal in sorted(proposals, key=lambda each: -each.gain):
            if self._carry_out(proposal):
                action, group, device, _, _, reason = proposal
                done.append(Placement(action, _users_buffer(group), device, reason))
        done += [placement for group in groups for placement in self._evict(group)]  # old homes
        self._domain.end_period()
        return done

    def _may_use(self, device: Device) -> bool:
        return self._devices is None or device in self._devices

    def _evict(self, group: Group) -> Iterator[Placement]:
        for copy in group.copies:
            is_idle = copy.placed and not copy.is_wanted and copy is not group.home
            is_cold = copy.device not in group.history.usage and self._may_use(copy.device)
            if is_idle and is_cold and not group.state.only_in(copy):
                buffer = _users_buffer(group)  # first, since it may go with its last replica
                directory.leave(copy)
                reason = f"{copy.device} has not used it lately, and it has no bytes of its own"
                yield Placement("evict", buffer, copy.device, reason)

    def _propose(self, group: Group) -> Iterator[_Proposal]:
        usage = group.history.usage
        hulls = sorted(each.hull for each in usage.values())
        apart = len(hulls) > 1 and all(a[1] <= b[0] for a, b in itertools.pairwise(hulls))
        written = sum(each.written for each in usage.values())
        for device, use in usage.items():
            if not self._may_use(device):
                continue
            if apart:
                why = "no other device uses that range"
                yield from self._weigh("partition", group, device, use, use.hull, 0, why)
                continue
            span, refetched = group.home.span, written - use.written
            if 2 * use.written > written and device != group.home.device:
                why = f"it made {use.written / written:.0%} of the writes"
                if _local(group, device, span):
                    yield _Proposal(
                        "migrate", group, device, span, 0.0, f"{device} has a copy, and {why}"
                    )
                    continue
                if moving := list(self._weigh("migrate", group, device, use, span, refetched, why)):
                    yield from moving
                    continue
            why = f"others wrote {size_text(refetched)}"
            # A whole copy serves any range, so it is worth a little more memory than a part.
            wanted = span if 2 * _size(use.hull) > _size(span) else use.hull
            yield from self._weigh("replicate", group, device, use, wanted, refetched, why)

    def _weigh(
        self,
        action: Action,
        group: Group,
        device: Device,
        use: Usage,
        span: Span,
        refetched: int,
        why: str,
    ) -> Iterator[_Proposal]:
        """A new copy pays if its filling and refilling move less than the device has."""
        itemsize = group.dtype.itemsize
        span = span[0] - span[0] % itemsize, span[1] + -span[1] % itemsize
        sources = [copy for copy in group.copies if copy.covers(*span)]
        traffic = use.read + use.written or use.asked
        saved = traffic - _size(span) - refetched
        if (
            saved > 0
            and sources
            and not _local(group, device, use.hull if action != "migrate" else span)
        ):
            rate = max(self._rate(copy.device, device) for copy in sources)
            gain = saved / max(rate * 1e9, 1.0) / _size(span)
            reason = f"{device} used {size_text(traffic)} over a link of {rate:.3g} GB/s, and {why}"
            if gain > 0:
                yield _Proposal(action, group, device, span, gain, reason)

    def _carry_out(self, proposal: _Proposal) -> bool:
        action, group, device, span, _, _ = proposal
        copy = _local(group, device, span) or self._place(group, device, span)
        if copy is not None and action == "migrate":
            group.home = copy
            self._domain.counts.migrations += 1
        return copy is not None

    def _place(self, group: Group, device: Device, span: Span) -> Copy | None:
        """Makes a copy. Returns None if there is no room, or the range's copies have gone."""
        pool = self._buffers.pool(device)
        if pool.statistics().allocated_bytes + _size(span) > pool.limit:
            return None
        try:
            buffer = pool.allocate(_size(span)).view(group.dtype)
        except OutOfMemoryError:
            return None
        source = next((each for each in group.copies if each.covers(*span)), None)
        if source is None or not source.tighten():
            return None
        copy = Copy(buffer, span[0])
        copy.placed = True
        membership.join(copy, source)
        self._domain.send(group.plan(copy, [span]), Priority.LOW)
        return copy


def _size(span: Span) -> int:
    return span[1] - span[0]


def _local(group: Group, device: Device, span: Span) -> Copy | None:
    return next((c for c in group.copies if c.device == device and c.covers(*span)), None)


def _users_buffer(group: Group) -> P2PBuffer:
    return directory.lend(
        next(copy for copy in group.copies if copy.is_wanted or copy is group.home)
    )
