"""Checks the arrays and ranges of a request, which the core trusts. `blocks.py` checks lists."""

import bisect
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from peerlane._arguments import at_least
from peerlane._arrays.exports import described
from peerlane._native import View

_Span = tuple[int, int, int]
"""Where a view begins and ends, and its index."""
_FEW = 8


def check_pair(source: View, target: View) -> None:
    if source.dtype != target.dtype:
        raise TypeError(
            f"the source is {source.dtype} and the target is {target.dtype}; "
            "a transfer does not convert, so convert first or use .view()"
        )
    if not target.writable:
        raise ValueError(
            f"the target, of shape {target.shape}, is read-only; pass a writable array"
        )
    if not target.contiguous and _repeats_bytes(target):
        raise ValueError(
            f"elements of the target share memory (shape {target.shape}, "
            f"strides {target.strides}); pass an array that is not broadcast"
        )


def checked_range(side: str, size: int, offset: Any, count: Any) -> tuple[int, int]:
    """Returns `offset` and `count`, checked against `size`. No count means all the rest."""
    offset = at_least(0, f"the {side} offset", offset)
    count = max(0, size - offset) if count is None else at_least(0, "count", count)
    if offset + count > size:
        raise IndexError(
            f"elements {offset} to {offset + count} are out of bounds "
            f"for a {side} of {size} elements"
        )
    return offset, count


def check_apart(targets: Sequence[View]) -> None:
    for i, j in sharing_pairs(targets):
        raise ValueError(f"targets {i} and {j} share memory; list each target once")


def check_pairs(sources: Sequence[View], targets: Sequence[View]) -> None:
    if len(sources) != len(targets):
        raise ValueError(f"there are {len(sources)} sources for {len(targets)} targets")
    for number, (source, target) in enumerate(zip(sources, targets, strict=True)):
        try:
            check_pair(source, target)
            checked_range("target", target.size, 0, source.size)
        except (TypeError, ValueError, IndexError) as error:
            raise type(error)(f"in pair {number}, {error}") from None
    check_apart(targets)
    for i, j in sharing_pairs([*sources, *targets], across=len(sources)):
        raise ValueError(
            f"source {i} and target {j - len(sources)} share memory; use schedule() for those"
        )


def sharing_pairs(views: Sequence[View], *, across: int | None = None) -> Iterator[tuple[int, int]]:
    """The views with a byte in common. With `across`, only pairs that this index separates."""
    for spans in _chains(views):
        if len(spans) > _FEW:  # such as the columns of a matrix, which only a period tells apart
            members = [index for _, _, index in spans]
            samples = members[:: len(members) // _FEW]
            periods = {abs(step) for index in samples for step in views[index].strides if step}
            spans = min([spans, *(_folded(views, members, each) for each in periods)], key=_depth)
        found = set()
        for pair in _meeting(spans, across):
            if pair not in found and share_bytes(views[pair[0]], views[pair[1]]):
                found.add(pair)
                yield pair


def _chains(views: Sequence[View]) -> Iterator[list[_Span]]:
    """The hulls that touch others, directly or by way of more."""
    chain: list[_Span] = []
    reach = 0
    for span in sorted((*view.hull, index) for index, view in enumerate(views) if view.size):
        if span[0] >= reach:
            if chain[1:]:
                yield chain
            chain = []
        chain.append(span)
        reach = max(reach, span[1])
    if chain[1:]:
        yield chain


def _folded(views: Sequence[View], members: list[int], period: int) -> list[_Span]:
    """Where the views' addresses lie, modulo `period`."""
    spans = []
    for index in members:
        view = views[index]
        axes = zip(view.shape, view.strides, strict=True)
        size = view.dtype.itemsize + sum((n - 1) * abs(step) for n, step in axes if step % period)
        begin = view.hull[0] % period
        spans.append((begin, min(begin + size, period), index))
        if begin and begin + size > period:
            spans.append((0, min(begin + size - period, begin), index))
    return sorted(spans)


def _depth(spans: list[_Span]) -> int:
    """How many pairs of them meet."""
    ends = sorted(end for _, end, _ in spans)
    return sum(nth - bisect.bisect(ends, span[0]) for nth, span in enumerate(spans))


def _meeting(spans: list[_Span], across: int | None) -> Iterator[tuple[int, int]]:
    reaching: dict[bool, list[tuple[int, int]]] = {False: [], True: []}  # by side
    for begin, end, j in spans:
        side = across is not None and j < across
        others = reaching[across is not None and not side]
        others[:] = [(reach, i) for reach, i in others if reach > begin]
        yield from ((min(i, j), max(i, j)) for _, i in others)
        reaching[side].append((end, j))


def share_bytes(a: View, b: View) -> bool:
    try:
        return np.shares_memory(described(a), described(b), max_work=100_000)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _repeats_bytes(view: View) -> bool:
    span = view.dtype.itemsize
    for stride, extent in sorted(zip(map(abs, view.strides), view.shape, strict=True)):
        if extent > 1 and stride < span:
            return True
        span += (extent - 1) * stride
    return False
