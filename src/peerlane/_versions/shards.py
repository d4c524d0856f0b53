"""`Shard` and `Shards`: leaves of a pytree that are only parts of a larger array."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from peerlane._arguments import at_least, extents
from peerlane._arrays import dtensors, views
from peerlane._arrays.buffer import view_of
from peerlane._native import View


@dataclass(frozen=True, eq=False)
class Shard:
    """A shard says that an array is a rectangular slice of a larger, unsharded array.

    Use it as a leaf in the arrays of `publish`, or in the `into` of `subscribe`, for a layout that
    is not made of `DTensor`s. The two sides may be sharded differently. `array` may be any view, so
    a fused weight is described as several shards under several keys.

    Raises:
        ValueError: A number in `offset` or `shape` is negative. A shard that lies outside its array
            is refused later, by the call that it is passed to.

    Example:
        ```python
        import numpy as np

        import peerlane as pl

        q, k = np.random.rand(8, 8), np.random.rand(4, 8)
        publisher = pl.publish({"q": q, "k": k})

        # This worker keeps the second half of each weight's rows, fused into one array.
        fused = np.empty((6, 8))
        into = {"q": pl.Shard(fused[:4], (4, 0)), "k": pl.Shard(fused[4:], (2, 0))}
        pl.subscribe(publisher.handle, into).pull()
        assert (fused == np.concatenate([q[4:], k[2:]])).all()
        ```
    """

    array: Any
    """The array or view that holds the slice's elements."""
    offset: tuple[int, ...]
    """The index in the unsharded array at which the slice starts, with a number for each axis."""
    shape: tuple[int, ...] | None = None
    """The shape of the unsharded array. A publisher must give it, and a subscriber need not."""

    def __post_init__(self) -> None:
        for field in ("offset", "shape") if self.shape is not None else ("offset",):
            numbers = extents(getattr(self, field))
            for number in numbers:
                at_least(0, f"each number of a shard's {field}", number)
            object.__setattr__(self, field, numbers)


@dataclass(frozen=True, eq=False, init=False)
class Shards:
    """Groups several `Shard`s of the same unsharded array, as one leaf under one key.

    Use it if a process holds slices that are not adjacent, such as every other attention head.

    Args:
        *shards: The slices. They must agree on their dtype and on the unsharded shape.

    Raises:
        TypeError: There is no argument, or an argument is not a `Shard`.
    """

    shards: tuple[Shard, ...]
    """The slices, in the order in which they were given."""

    def __init__(self, *shards: Shard) -> None:
        if not shards or not all(isinstance(shard, Shard) for shard in shards):
            kinds = ", ".join(type(shard).__name__ for shard in shards) or "nothing"
            raise TypeError(f"Shards takes one or more Shard objects, not {kinds}")
        object.__setattr__(self, "shards", shards)


class Part(NamedTuple):
    """The memory of one box of a leaf."""

    array: Any
    """What owns that memory."""
    view: View
    offset: tuple[int, ...]


def is_sharded(leaf: Any) -> bool:
    return isinstance(leaf, Shard | Shards) or dtensors.is_dtensor(leaf)


def parts_of(leaf: Any) -> tuple[tuple[int, ...] | None, list[Part]]:
    """Returns the shape of a sharded leaf's whole array, if it says, and its boxes."""
    if not isinstance(leaf, Shard | Shards):
        local = dtensors.local_tensor(leaf)
        view = view_of(local)
        parts = [
            Part(local, views.box(view, box.local_offset, box.shape), box.offset)
            for box in dtensors.boxes_of(leaf)
        ]
        return tuple(leaf.shape), parts
    shards = [leaf] if isinstance(leaf, Shard) else leaf.shards
    parts = [Part(shard.array, view_of(shard.array), shard.offset) for shard in shards]
    shapes = {shard.shape for shard in shards} - {None}
    if len(shapes) > 1 or len({(part.view.dtype, len(part.offset)) for part in parts}) > 1:
        raise ValueError("its shards differ in their type or in the whole's shape; make them agree")
    shape = shapes.pop() if shapes else None
    for part in parts:
        check_inside(part.offset, part.view.shape, shape)
    return shape, parts


def check_inside(offset: Any, shape: tuple[int, ...], whole: tuple[int, ...] | None) -> None:
    if len(offset) != len(shape):
        raise ValueError(f"a shard of shape {shape} needs an offset for each axis, not {offset}")
    if whole is not None and (
        len(whole) != len(shape)
        or any(start + n > end for start, n, end in zip(offset, shape, whole, strict=True))
    ):
        raise ValueError(
            f"a shard of shape {shape} at {offset} lies outside its array, of shape {whole}"
        )
